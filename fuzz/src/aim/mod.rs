//! Chooses preemptions from the memory accesses that an earlier run logged. A call is stopped just before an access,
//! and stays stopped until a later call of another thread has touched the same word.
//!
//! Stopping at random points would favour the first instructions of a call, and those in hot loops. Here, instructions
//! that are equally likely to race get the same number of preemptions over the whole search.

mod leads;
mod rival;
mod stale;
mod stops;
mod unordered;

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::Access;
use lmatrace::{At, Op, Point, Trace};

use crate::generate::magnitude;
pub use leads::Leads;
pub use stale::StaleReads;
use stops::{others, with_probes, with_stops};

/// Below this, starting the threads takes most of a run's time.
const SHORT_EVENTS: usize = 16;
/// A run that takes longer counts as several tries, or the few sites that only slow traces reach would get most of the time.
const TRY_TIME: Duration = Duration::from_millis(3);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Site {
    offset: u32,
    /// How unlikely the instruction is to race. A site that costs twice as much is tried half as often.
    cost: u32,
}

/// How often the whole search has preempted at each instruction.
#[derive(Default)]
pub struct Tries {
    aims: HashMap<Site, u64>,
    /// The same for each pair of an instruction and the one that was let go ahead of it.
    pairs: HashMap<[u32; 2], u64>,
    /// For each instruction that writes, the number of runs in which no lock or atomic ordered its write before another
    /// thread's access.
    unordered_runs: HashMap<u32, u32>,
    /// Traces that reach each instruction, with their times: a recent one, and the quickest. Without them, one on a rare path
    /// would get hardly any tries.
    reaching: HashMap<Site, [Rc<(Trace, Duration)>; 2]>,
}

/// The accesses of one trace at which a preemption may expose a race.
pub struct Targets<'a> {
    pub trace: &'a Trace,
    /// How long its run took.
    pub time: Duration,
    /// The accesses of each call are adjacent and in order.
    accesses: &'a [Access],
    /// Both hold indices into `accesses`.
    by_word: HashMap<u64, Vec<usize>>,
    by_site: Vec<(Site, Vec<usize>)>,
    /// Those with a conflict.
    shared_words: HashSet<u64>,
    /// For each access, the first of its conflicts.
    first_conflicts: Vec<Option<usize>>,
    /// For each access, the locks and atomics that its call wrote shortly before, as a Bloom filter of their addresses.
    guards: Vec<u128>,
}

fn is_plain(access: &Access) -> bool {
    matches!(access.location.kind, Point::Read | Point::Write)
}

fn writes(access: &Access) -> bool {
    !matches!(access.location.kind, Point::Read | Point::Load)
}

fn guards(accesses: &[Access]) -> Vec<u128> {
    const STRETCH: usize = 40;
    let mut filters = Vec::with_capacity(accesses.len());
    for call in accesses.chunk_by(|one, next| one.event == next.event) {
        let mut previous = 0;
        for stretch in call.chunks(STRETCH) {
            let mut latest = 0;
            for access in stretch {
                filters.push(previous | latest);
                let is_guard = !is_plain(access) && writes(access) && access.address != 0;
                latest |= u128::from(is_guard) << (access.address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57);
            }
            previous = latest;
        }
    }
    filters
}

impl<'a> Targets<'a> {
    /// The trace has no preemptions, and the accesses are from a run of it.
    pub fn new(trace: &'a Trace, accesses: &'a [Access], time: Duration) -> Self {
        let (by_word, by_site, shared_words, first_conflicts) = Default::default();
        let mut targets =
            Self { trace, time, accesses, by_word, by_site, shared_words, first_conflicts, guards: guards(accesses) };
        for (index, access) in accesses.iter().enumerate().filter(|(_, access)| access.address != 0) {
            targets.by_word.entry(access.address).or_default().push(index);
        }
        targets.first_conflicts = targets.find_first_conflicts();
        let conflicting = accesses.iter().zip(&targets.first_conflicts).filter(|(_, first)| first.is_some());
        targets.shared_words = conflicting.map(|(access, _)| access.address).collect();
        let mut by_site = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (index, access) in accesses.iter().enumerate() {
            let site = targets.cost(index).map(|cost| Site { offset: access.site, cost });
            site.into_iter().for_each(|site| by_site.entry(site).or_default().push(index));
        }
        Self { by_site: by_site.into_iter().collect(), ..targets }
    }

    fn tries_of_a_run(&self) -> u64 {
        self.time.div_duration_f64(TRY_TIME).max(1.0) as u64
    }

    fn position(&self, index: usize) -> usize {
        self.accesses[index].event as usize - 1
    }

    fn thread(&self, index: usize) -> lmatrace::ThreadId {
        self.trace.events[self.position(index)].thread
    }

    /// Goes backwards through the accesses to each word. It keeps the next access and the next write, each with the next
    /// one by another thread than that.
    fn find_first_conflicts(&self) -> Vec<Option<usize>> {
        let mut firsts = vec![None; self.accesses.len()];
        for sharers in self.by_word.values() {
            let mut next = [[None::<usize>; 2]; 2];
            for &index in sharers.iter().rev() {
                let is_write = writes(&self.accesses[index]);
                let of_another = |pair: [Option<usize>; 2]| {
                    pair.into_iter().flatten().find(|&it| self.thread(it) != self.thread(index))
                };
                firsts[index] = of_another(next[usize::from(!is_write)]);
                next[..=usize::from(is_write)].iter_mut().for_each(|pair| *pair = [Some(index), of_another(*pair)]);
            }
        }
        firsts
    }

    /// The instructions of each access and of its first conflict.
    pub fn pairs(&self) -> impl Iterator<Item = [u32; 2]> {
        (0..self.accesses.len()).filter_map(|index| self.pair(index))
    }

    fn pair(&self, index: usize) -> Option<[u32; 2]> {
        Some([index, self.first_conflicts[index]?].map(|index| self.accesses[index].site))
    }

    /// The later accesses of other threads to the same word, where one of the two writes.
    fn conflicts(&self, index: usize) -> impl Iterator<Item = usize> {
        let (access, first) = (&self.accesses[index], self.first_conflicts[index]);
        let sharers = first.map_or(&[][..], |_| &self.by_word[&access.address]);
        sharers[sharers.partition_point(|&other| Some(other) < first)..].iter().copied().filter(move |&other| {
            let is_later_call = self.thread(other) != self.thread(index) && self.position(other) > self.position(index);
            is_later_call && (writes(access) || writes(&self.accesses[other]))
        })
    }

    /// Whether another thread uses the same word, earlier or later. A fence has none, and counts as shared.
    fn is_shared(&self, index: usize) -> bool {
        self.shared_words.contains(&self.accesses[index].address) || self.accesses[index].address == 0
    }

    /// The accesses that the same call made before this one, latest first.
    fn before(&self, index: usize) -> impl Iterator<Item = &Access> {
        self.accesses[..index].iter().rev().take(64).take_while(move |it| it.event == self.accesses[index].event)
    }

    /// The less likely an access is to be part of a race, the more it costs. `None` if it is not worth trying.
    fn cost(&self, index: usize) -> Option<u32> {
        let access = &self.accesses[index];
        let is_unguarded = |other: usize| self.guards[index] & self.guards[other] == 0;
        let has_read_it = || self.before(index).find(|it| it.address == access.address).is_some_and(|it| !writes(it));
        let follows_atomic = || {
            self.before(index)
                .next()
                .is_some_and(|it| matches!(it.location.kind, Point::Store | Point::Atomic | Point::CompareAndSwap))
        };
        match access.location.kind {
            // The later rounds of a loop show nothing that the first two do not.
            _ if access.visits > 2 => None,
            // A load and then a store of one word may stand where a single atomic update was needed.
            Point::Store if has_read_it() && self.conflicts(index).any(|it| writes(&self.accesses[it])) => {
                Some(if access.is_relaxed { 3 } else { 1 })
            }
            // No other thread has used it, though one might if it came at the right time.
            Point::Store | Point::Atomic | Point::CompareAndSwap | Point::Load if !self.is_shared(index) => Some(90),
            // Most relaxed atomics are statistics and hints.
            Point::Atomic | Point::CompareAndSwap | Point::Load if access.is_relaxed => Some(60),
            Point::Store | Point::Atomic if has_read_it() => Some(4),
            Point::Store | Point::Atomic | Point::CompareAndSwap | Point::Call | Point::Unlocked => Some(12),
            Point::Load | Point::Yield => Some(30),
            // What an atomic has just published may not be ready yet.
            _ if follows_atomic() => Some(48),
            // Most plain words that two threads touch without a common lock were handed over safely.
            _ => self.conflicts(index).take(2).any(is_unguarded).then_some(150),
        }
    }

    /// Whether the access is a compare-and-swap that installs a value read from other shared memory, as popping a
    /// lock-free list does. Only such a swap can suffer from an ABA race.
    fn is_pop(&self, index: usize) -> bool {
        let swap = &self.accesses[index];
        let between = || self.before(index).take_while(|it| it.address != swap.address);
        let is_written = |it: &Access| {
            self.by_word.get(&it.address).is_some_and(|all| all.iter().any(|&one| writes(&self.accesses[one])))
        };
        swap.location.kind == Point::CompareAndSwap && !between().any(writes) && between().any(is_written)
    }

    /// For the most contended lock-free list, how often a pop is by another thread than the pop before.
    pub fn contention(&self) -> usize {
        let changes = |sharers: &Vec<usize>| {
            let swaps = sharers.iter().filter(|&&index| self.is_pop(index));
            swaps.collect::<Vec<_>>().chunk_by(|&&one, &&next| self.thread(one) == self.thread(next)).count()
        };
        self.by_word.values().map(changes).max().unwrap_or(0)
    }

    /// Whether the trace reaches a site that has had far fewer tries than the average.
    pub fn is_promising(&self, tries: &Tries) -> bool {
        let mean = tries.aims.keys().map(|&site| tries.spent(site)).sum::<u64>() / tries.aims.len().max(1) as u64;
        self.by_site.iter().any(|&(site, _)| 3 * tries.spent(site) <= mean)
    }

    /// Returns the trace with a few preemptions added, at the sites that have been tried least.
    pub fn aim(&self, tries: &mut Tries, rng: &mut Rng) -> Option<Trace> {
        let (mut stops, count) = (Vec::new(), magnitude(rng.f64().sqrt(), 2 + self.trace.events.len() as u64 / 12));
        for (site, indices) in self.least_tried(count as usize, tries, rng) {
            *tries.aims.entry(*site).or_default() += self.tries_of_a_run();
            // Of a few of its accesses, the one whose conflict has been tried least. That of a rare path is often new.
            let some = (0..1 << rng.u32(..5)).map(|_| indices[rng.usize(..indices.len())]);
            let tries_of =
                |index: &usize| self.pair(*index).map_or(u64::MAX, |pair| *tries.pairs.get(&pair).unwrap_or(&0));
            let index = some.min_by_key(tries_of).expect("there is one");
            self.pair(index).into_iter().for_each(|pair| *tries.pairs.entry(pair).or_default() += 1);
            self.stop_at(index, &mut stops, rng);
        }
        (!stops.is_empty()).then(|| with_stops(self.trace, &stops))
    }

    fn least_tried(&self, count: usize, tries: &Tries, rng: &mut Rng) -> Vec<&(Site, Vec<usize>)> {
        let mut sites: Vec<_> =
            self.by_site.iter().map(|entry| (tries.spent(entry.0) * rng.u64(16..=64), entry)).collect();
        if count < sites.len() {
            sites.select_nth_unstable_by_key(count, |it| it.0);
        }
        sites.into_iter().take(count).map(|it| it.1).collect()
    }

    /// Returns the trace with one preemption, at a site that has been tried least, and with new calls during it.
    pub fn contest(&self, has_remote_frees: bool, tries: &mut Tries, rng: &mut Rng) -> Option<Trace> {
        let (site, indices) = self.least_tried(1, tries, rng).pop().filter(|_| rival::is_possible(self.trace))?;
        *tries.aims.entry(*site).or_default() += self.tries_of_a_run();
        let index = indices[rng.usize(..indices.len())];
        let rest = self.accesses[index + 1..].iter().take_while(|it| it.event == self.accesses[index].event);
        let further = rest.filter(|it| writes(it)).take(magnitude(rng.f64().powi(2), 40) as usize).last();
        let places = [&self.accesses[index], further.unwrap_or(&self.accesses[index])].map(|it| it.location);
        let model = (rng.u8(..3) > 0).then(|| self.model(index, tries, rng)).flatten();
        rival::with_rival(self.trace, self.position(index), places, model, has_remote_frees, rng)
    }

    /// The position of another thread's call, earlier or later, that writes the word of this access or one that was read
    /// shortly before. Of a few, it is the one that has been tried least.
    fn model(&self, index: usize, tries: &mut Tries, rng: &mut Rng) -> Option<usize> {
        let access = &self.accesses[index];
        let draw = |_| {
            let back = magnitude(rng.f64().powi(2), 24) as usize - 1;
            let read = self.before(index).filter(|it| !writes(it) || !is_plain(it));
            let word = [access].into_iter().chain(read).nth(back)?.address;
            let other = *rng.choice(self.by_word.get(&word)?)?;
            (self.thread(other) != self.thread(index) && writes(&self.accesses[other])).then_some(other)
        };
        let pair = |&other: &usize| [access.site, self.accesses[other].site];
        let other = (0..24).filter_map(draw).min_by_key(|other| tries.pairs.get(&pair(other)).copied())?;
        *tries.pairs.entry(pair(&other)).or_default() += 1;
        Some(self.position(other))
    }

    fn stop_at(&self, index: usize, stops: &mut Vec<(usize, Op)>, rng: &mut Rng) {
        let mut conflicts: Vec<_> = self.conflicts(index).take(32).collect();
        conflicts.dedup_by_key(|&mut conflict| self.position(conflict));
        let nth = magnitude(rng.f64().powi(3), conflicts.len() as u64) as usize - 1;
        let later = &self.trace.events[self.position(index)..];
        // Atomic stores are tried often, so most of their tries can look for the rarer bug: a lock that admits two
        // threads.
        let odds = if self.accesses[index].location.kind == Point::Store { 6 } else { 2 };
        let (other, ahead) = match conflicts.get(nth).filter(|_| rng.u8(..2 * odds) != 0) {
            Some(&other) => (Some(other), &later[..=self.position(other) - self.position(index)]),
            None => (None, &later[..magnitude(rng.f64().sqrt(), later.len() as u64) as usize]),
        };
        let mut events = others(ahead);
        let mut stop = |index: usize, events: u32| {
            let at = At::Location(self.accesses[index].location);
            stops.push((self.position(index), Op::Preempt { at, events: events.max(1) }));
        };
        // The conflicting call may be stopped too, before one of its next writes. Both threads have then passed the
        // same check, or are inside the same lock.
        let next_writes = |other: usize| {
            let call = (other + 1..self.accesses.len()).take_while(|&next| self.position(next) == self.position(other));
            call.take(12).filter(|&next| self.accesses[next].location.kind == Point::Write).take(2).collect::<Vec<_>>()
        };
        match other.filter(|_| rng.u8(..odds) != 0).and_then(|other| rng.choice(next_writes(other))) {
            Some(write) => stop(write, rng.u32(2..=16)),
            // It may take a few more calls than the conflicting one to do damage.
            None => events += rng.u32(..4).saturating_sub(1),
        }
        stop(index, events);
    }
}

impl Tries {
    /// Returns variants of a logged trace with one more preemption, before a write that no lock or atomic orders. An
    /// instruction that makes such writes in many runs is probably harmless, so it is tried ever less often.
    pub fn follow_up(&mut self, trace: &Trace, accesses: &[Access], rng: &mut Rng) -> Vec<Trace> {
        const MOST: usize = 24;
        const FOLLOWED_RUNS: u32 = 8;
        let (mut pairs, mut verdicts) = (unordered::pairs(trace, accesses), HashMap::default());
        pairs.retain(|(write, later)| {
            let site = write.site;
            let is_followed = *verdicts.entry(site).or_insert_with(|| {
                let unordered_runs = self.unordered_runs.entry(site).or_default();
                *unordered_runs += 1;
                rng.u32(..unordered_runs.saturating_pow(2)) < FOLLOWED_RUNS.pow(2)
            });
            is_followed && write.event < later.event
        });
        let chosen = rng.choose_multiple(pairs, MOST);
        let stop = |(write, later): (Access, Access)| {
            let position = write.event as usize - 1;
            let events = others(&trace.events[position..later.event as usize]).max(1);
            let stops = [(position, Op::Preempt { at: At::Location(write.location), events })];
            with_stops(&with_probes(trace, position, later.event as usize - 1, rng), &stops)
        };
        chosen.into_iter().map(stop).collect()
    }

    /// Keeps the trace for the sites that it reaches first or sooner, and for a few others.
    pub fn remember(&mut self, targets: &Targets<'_>, rng: &mut Rng) {
        let trace = Rc::new((targets.trace.clone(), targets.time));
        for (site, _) in &targets.by_site {
            let [recent, quickest] = self.reaching.entry(*site).or_insert_with(|| [trace.clone(), trace.clone()]);
            if trace.1.mul_f64(8.0 * rng.f64()) < recent.1 {
                *recent = trace.clone();
            }
            if trace.1 < quickest.1 {
                *quickest = trace.clone();
            }
        }
    }

    /// A trace that reaches a site that has been tried least. Some lack a stretch, since a shorter one takes more tries in
    /// the same time.
    pub fn neglected(&mut self, rng: &mut Rng) -> Option<Trace> {
        let (&site, traces) = self.reaching.iter().min_by_key(|&(&site, _)| self.spent(site) * rng.u64(32..=64))?;
        // It counts as a try, since another run may not reach the site.
        *self.aims.entry(site).or_default() += 1;
        let mut trace = traces[usize::from(rng.u8(..3) > 0)].0.clone();
        let length = trace.events.len();
        if length > SHORT_EVENTS && rng.bool() {
            let cut = rng.usize(1..length / 2);
            let start = rng.usize(1..length + cut).saturating_sub(cut / 2).clamp(1, length - cut);
            trace.events.drain(start..start + cut);
            trace.repair();
        }
        Some(trace)
    }

    /// What the site will have cost after one more try.
    fn spent(&self, site: Site) -> u64 {
        (self.aims.get(&site).unwrap_or(&0) + 1) * u64::from(site.cost)
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::{Concurrency, Event, Header, Location, Origin};

    use super::*;

    /// Each call is a thread and its points with their addresses. The nth point of a call is at site n.
    fn logged(calls: &[(u32, &[(Point, u64)])]) -> (Trace, Vec<Access>) {
        let mut trace = Trace::new(Header { concurrency: Concurrency::Controlled, ..Header::new(Origin::Generated) });
        let mut accesses = Vec::new();
        for (&(thread, points), event) in calls.iter().zip(1..) {
            trace.events.push(Event::new(thread, Op::malloc(event, 8)));
            let access = |(&(kind, address), site): (_, u32)| {
                let location = Location { function: Default::default(), line: site, kind, nth: 1 };
                Access { event, location, site, visits: 1, address, is_relaxed: false }
            };
            accesses.extend(points.iter().zip(1..).map(access));
        }
        (trace, accesses)
    }

    fn stops(trace: &Trace) -> impl Iterator<Item = (u32, u32)> {
        trace.events.iter().filter_map(|event| match event.op {
            Op::Preempt { at: At::Location(at), events } => Some((at.line, events)),
            _ => None,
        })
    }

    #[test]
    fn the_last_site_of_a_long_call_is_tried_as_often_as_the_first() {
        let locks: Vec<_> = (1..=40).map(|lock| (Point::Call, lock)).collect();
        let (trace, accesses) = logged(&[(0, &locks), (1, &[])]);
        let (targets, mut tries, rng) =
            (Targets::new(&trace, &accesses, TRY_TIME), Tries::default(), &mut Rng::with_seed(1));
        let mut counts = [0; 40];
        for _ in 0..800 {
            stops(&targets.aim(&mut tries, rng).unwrap()).for_each(|(site, _)| counts[site as usize - 1] += 1);
        }
        assert!(counts.iter().all(|count| (25..=40).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_store_after_a_load_comes_first_and_a_write_under_a_common_lock_never() {
        use Point::*;
        let call: &[_] = &[(Call, 8), (Write, 16), (Unlocked, 8), (Load, 24), (Store, 24)];
        let (trace, accesses) = logged(&[(0, call), (1, call)]);
        let targets = Targets::new(&trace, &accesses, TRY_TIME);
        assert_eq!([0, 1, 4].map(|index| targets.cost(index)), [Some(12), None, Some(1)]);
    }

    #[test]
    fn only_pops_count_as_contention() {
        use Point::*;
        let push: &[_] = &[(Load, 8), (Write, 16), (CompareAndSwap, 8)];
        let pop: &[_] = &[(Load, 8), (Read, 16), (CompareAndSwap, 8)];
        let contention = |calls: &[_]| {
            let (trace, accesses) = logged(calls);
            Targets::new(&trace, &accesses, TRY_TIME).contention()
        };
        assert_eq!(contention(&[(0, push), (1, push), (2, push)]), 0);
        assert_eq!(contention(&[(0, push), (1, pop), (1, pop), (2, pop)]), 2);
    }

    #[test]
    fn an_unordered_write_is_followed_up_until_it_is_common() {
        let (trace, accesses) = logged(&[(0, &[(Point::Write, 8)]), (2, &[]), (1, &[(Point::Read, 8)])]);
        let (mut tries, rng) = (Tries::default(), &mut Rng::with_seed(1));
        let followed: Vec<_> = (0..1000).flat_map(|_| tries.follow_up(&trace, &accesses, rng)).collect();
        assert_eq!(stops(&followed[0]).collect::<Vec<_>>(), [(1, 2)]);
        assert!((8..40).contains(&followed.len()), "{}", followed.len());
    }
}
