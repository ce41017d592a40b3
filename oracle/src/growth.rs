//! The rule for a leak: a heap outgrows what caches and fragmentation explain, and does not slow down.
//!
//! A replay applies it to a steady cycle, which it repeats for as long as the heap grows.

use foldhash::HashSet;
use lmatrace::{Call, Checked, DESTRUCTOR_ROUNDS, Event, HeapId, Op, ThreadId, Verb};

use crate::{Finding, Kind};

/// A longer stretch between snapshots is not taken for a cycle.
const MAX_EVENTS: usize = 1 << 20;
/// Enough for caches to fill and for addresses to settle.
const FIRST_BURST_EVENTS: u64 = 1024;
/// A heap that grows more slowly than this can show is given the benefit of the doubt.
const MAX_REPEATED_EVENTS: u64 = 1 << 26;
/// A leak first uses up idle memory, so a cycle is repeated for this many events even if the heap does not grow. A
/// quick run stops earlier once the cycle gets no new addresses.
const LEAST_EVENTS: u64 = 1 << 16;
/// Fragmentation may take this many times the cycle's own peak, beside the contract's caches.
const FRAGMENTATION: u64 = 8;
/// A cache that holds a fixed number of small blocks can pin a large free block with each, as glibc's does. So a leak
/// must go on for this many rounds, or take this many times the cycle's largest block.
const PROOF_ROUNDS: u64 = 1024;
const PROOF_BLOCKS: u64 = 512;
/// An allocator may look at its clock only once in so many calls that get past its caches: jemalloc at random, about once in
/// a thousand. So many blocks of up to this size are made and freed before a proof measures the heap.
pub const TICKING_BLOCKS: u64 = 8192;
const TICKING_BYTES: u64 = 64 << 10;
/// A cache that is limited by its number of entries outgrows a contract's bytes only if they are about this large.
const LEAST_CACHED_BYTES: u64 = 16 << 10;

/// The size of those blocks for a request among the `cycle`'s events. A small block with a large alignment gets past the
/// caches as a large one does.
pub fn ticking_bytes(cycle: impl Iterator<Item = Op>) -> impl Fn(Op) -> Option<u64> {
    let frees_many = |op| matches!(op, Op::Call(Call { verb: Verb::HeapReset | Verb::Rewind, heap: 0, .. }));
    // A plain `free` may then give nothing back.
    let may_be_an_arena = { cycle }.any(frees_many);
    move |op| {
        let is_like_malloc = !matches!(op, Op::Call(call) if call.heap != 0 || may_be_an_arena);
        let size = op.size().filter(|_| op.creates() && !op.failed() && is_like_malloc)?;
        Some(size.max(op.align().unwrap_or(0)).min(TICKING_BYTES))
    }
}

/// How far a heap may grow without any question, beside at most `live_bytes` of blocks.
pub fn explained_bytes(cache_bytes: u64, live_bytes: u64) -> u64 {
    cache_bytes.saturating_add(live_bytes.saturating_mul(FRAGMENTATION))
}

/// A leak keeps its rate, and a cache that fills up slows down. The rates are of two stretches of the same work.
pub fn looks_unbounded(grown: u64, explained: u64, earlier_rate: f64, rate: f64) -> bool {
    grown > explained && earlier_rate > 0.0 && rate >= earlier_rate * 0.75
}

/// The events since a snapshot, for as long as they can still be a steady cycle: one that frees all that it creates,
/// touches nothing else, and ends only threads that it started.
#[derive(Default)]
pub struct Cycle {
    pub events: Vec<Checked>,
    pub(crate) live_slots: HashSet<u32>,
    /// The threads that it has started and not yet ended.
    pub(crate) attached: HashSet<ThreadId>,
    /// The heaps that it has made and not ended, and the marks that it has left on the default heap.
    pub(crate) heaps: HashSet<HeapId>,
    marks: u32,
    pub(crate) live_bytes_before: u64,
    pub(crate) peak_bytes: u64,
    largest_block: u64,
}

impl Cycle {
    pub fn after(snapshot: &Checked) -> Self {
        Self { live_bytes_before: snapshot.live_bytes, ..Self::default() }
    }

    /// Adds an event, and returns whether the events can still be a steady cycle.
    pub fn push(&mut self, checked: &Checked) -> bool {
        self.events.push(*checked);
        self.peak_bytes = self.peak_bytes.max(checked.live_bytes.saturating_sub(self.live_bytes_before));
        let op = checked.event.op;
        self.largest_block = self.largest_block.max(op.size().filter(|_| !op.failed()).unwrap_or(0));
        let is_steady = match op {
            Op::Attach => self.attached.insert(checked.event.thread),
            Op::Detach => self.attached.remove(&checked.event.thread),
            // The block may be neither live nor freed afterwards, which would be the lab's own leak.
            Op::Realloc { size: 0, from_null: false, .. } => false,
            // An allocator gets no chance to clean up after calls in the last round.
            Op::Destructor { round } => round < DESTRUCTOR_ROUNDS && self.attached.contains(&checked.event.thread),
            Op::Unload => false,
            _ if op.injects() => false,
            Op::Call(call) if !call.verb.has_object() => self.follow_heaps(call),
            _ if op.object().is_none() => true,
            _ if op.creates() => self.live_slots.insert(checked.slot),
            _ if op.frees() => self.live_slots.remove(&checked.slot),
            _ => self.live_slots.contains(&checked.slot),
        };
        is_steady && self.events.len() <= MAX_EVENTS
    }

    /// Whether the call leaves the heaps and marks that are older than the cycle as they were.
    fn follow_heaps(&mut self, Call { verb, heap, count, .. }: Call) -> bool {
        match verb {
            Verb::Init | Verb::Extend => false,
            Verb::HeapNew => self.heaps.insert(heap),
            Verb::HeapDelete | Verb::HeapDestroy => self.heaps.remove(&heap),
            Verb::HeapReset | Verb::Mark | Verb::Rewind if heap != 0 => self.heaps.contains(&heap),
            Verb::HeapReset => std::mem::take(&mut self.marks) == 0 && self.empties_heap(),
            Verb::Mark => {
                self.marks += 1;
                true
            }
            Verb::Rewind => self.marks.checked_sub(count.into()).map(|left| self.marks = left).is_some(),
            _ => true,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.live_slots.is_empty() && self.heaps.is_empty() && self.marks == 0 && self.peak_bytes > 0
    }

    /// A `malloc` and a `free` that get an allocator to do its periodic work for each of the cycle's lasting threads.
    pub fn ticking(&self) -> Vec<[Checked; 2]> {
        let brief: HashSet<_> =
            self.events.iter().filter(|it| it.event.op == Op::Attach).map(|it| it.event.thread).collect();
        let bytes = ticking_bytes(self.events.iter().map(|checked| checked.event.op));
        let pair = |checked: &Checked| {
            let Event { thread, op, .. } = checked.event;
            let (object, size) = op.object().zip(bytes(op)).filter(|_| !brief.contains(&thread))?;
            let ops = [Op::malloc(object, size), Op::free(object)];
            Some((thread, size, ops.map(|op| Checked { event: Event::new(thread, op), ..*checked })))
        };
        // The largest block of each thread.
        let mut pairs: Vec<_> = self.events.iter().filter_map(pair).collect();
        pairs.sort_by_key(|&(thread, size, _)| (thread, std::cmp::Reverse(size)));
        pairs.dedup_by_key(|pair| pair.0);
        pairs.into_iter().map(|pair| pair.2).collect()
    }

    /// The sizes with which to ask for what its large blocks have left in caches, the largest first. Splitting leaves
    /// pieces of sizes that the cycle never asks for.
    pub fn cached_sizes(&self) -> impl Iterator<Item = u64> + use<> {
        let ops = || self.events.iter().map(|checked| checked.event.op);
        let bytes = ticking_bytes(ops());
        let largest = ops().filter_map(|op| bytes(op).and(op.size())).max().map(|size| size.max(LEAST_CACHED_BYTES));
        std::iter::successors(largest, |size| Some(size / 6 * 5).filter(|&size| size >= LEAST_CACHED_BYTES))
    }

    /// Whether nothing is live between its rounds.
    pub fn empties_heap(&self) -> bool {
        self.live_bytes_before == 0
    }
}

/// Watches the heap's size over bursts of rounds that double in length.
pub struct Growth {
    rounds: u64,
    burst: u64,
    round_events: u64,
    first: u64,
    highest: u64,
    /// Bytes a round, in the latest burst.
    latest_rate: f64,
    /// Whether the latest burst was shorter than all before it together.
    was_short: bool,
    novel_addresses: u64,
    explained: u64,
    largest_block: u64,
    /// Growth that would not pass `explained` within this many events is not followed.
    patience: u64,
    is_quick: bool,
}

pub enum Trend {
    Level,
    Rising,
    Unbounded(Proof),
}

/// The rounds that confirm a suspected leak. Memory that an allocator returns only after a delay can pile up as fast as
/// a leak. So its clocks run fast in these rounds, and it is asked to return memory after each of the two stretches.
#[derive(Clone, Copy)]
pub struct Proof {
    pub warm_up: u64,
    pub measured: u64,
}

impl Growth {
    /// `resident` is the heap's size after the first round.
    pub fn new(cycle: &Cycle, cache_bytes: u64, is_quick: bool, resident: u64, novel_addresses: u64) -> Self {
        // A quick run asks for faster growth, so that what it accepts is confirmed later with room to spare.
        let (cache_bytes, patience) =
            if is_quick { (cache_bytes / 32, MAX_REPEATED_EVENTS / 128) } else { (cache_bytes, MAX_REPEATED_EVENTS) };
        let round_events: u64 = cycle.events.iter().map(|checked| weight(checked.event.op)).sum();
        Self {
            rounds: 1,
            // The first burst is short if each round could leak much.
            burst: (FIRST_BURST_EVENTS / round_events).min(cache_bytes / cycle.peak_bytes).max(1),
            round_events,
            first: resident,
            highest: resident,
            latest_rate: 0.0,
            was_short: false,
            novel_addresses,
            patience,
            is_quick,
            explained: explained_bytes(cache_bytes, cycle.peak_bytes),
            largest_block: cycle.largest_block,
        }
    }

    /// How many rounds to run next.
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How far the heap has grown, if caches and fragmentation do not explain that.
    pub fn unexplained(&self) -> Option<u64> {
        Some(self.highest - self.first).filter(|&grown| grown > self.explained && !self.is_quick)
    }

    fn mean_rate(&self) -> f64 {
        (self.highest - self.first) as f64 / self.rounds as f64
    }

    fn proof(&self) -> Proof {
        let for_blocks = (self.largest_block.saturating_mul(PROOF_BLOCKS) as f64 / self.mean_rate()) as u64;
        let least = if self.is_quick { 0 } else { for_blocks.min(PROOF_ROUNDS) };
        let warm_up = self.rounds.div_ceil(8).max(least.saturating_sub(self.rounds));
        Proof { warm_up, measured: self.rounds.max(least).div_ceil(4) }
    }

    /// Takes the heap's size before and after the measured rounds. It leaks if it kept a quarter of its rate.
    pub fn judge(&mut self, proof: Proof, before: u64, after: u64) -> Option<Finding> {
        let least = ((self.mean_rate() * proof.measured as f64 / 4.0) as u64).max(1);
        let (gain, start) = (after.saturating_sub(before), self.rounds + proof.warm_up);
        (self.highest, self.rounds) = (self.highest.max(after), start + proof.measured);
        let (grown, rate) = ((self.highest - self.first) >> 20, gain / proof.measured);
        let seen = format!("it grew by {grown} MiB in {} rounds, and still by about {rate} bytes a round", self.rounds);
        let expected = "a heap that levels off while the events between two snapshots are repeated";
        let finding = Finding::new(Kind::Leak, None, expected, seen).asserting(format!("growth < {least}"));
        (gain >= least).then_some(Finding { rounds: Some([start, self.rounds]), ..finding })
    }

    /// Takes the heap's size after a burst.
    pub fn observe(&mut self, resident: u64, novel_addresses: u64) -> Trend {
        let novel = novel_addresses - std::mem::replace(&mut self.novel_addresses, novel_addresses);
        let is_early = (!self.is_quick || novel * 4 > self.burst) && self.rounds * self.round_events < LEAST_EVENTS;
        let gain = resident.saturating_sub(self.highest);
        let rate = gain as f64 / self.burst as f64;
        let earlier_rate = std::mem::replace(&mut self.latest_rate, rate);
        self.highest += gain;
        let burst_events = self.burst * self.round_events;
        let is_short = self.burst < self.rounds - 1;
        let was_short = std::mem::replace(&mut self.was_short, is_short);
        self.rounds += self.burst;
        let grown = self.highest - self.first;
        // A leak can slow an allocator down with every round, so the last burst goes no further than it must.
        let needed = (self.explained.saturating_sub(grown) as f64 / rate * 1.1) as u64;
        let longest = (2 * self.burst).max(self.rounds);
        self.burst = if grown < self.explained { needed.clamp(self.rounds.div_ceil(4), longest) } else { longest };
        // A short burst gives a noisy rate, so the mean rate is taken into account too.
        let usual_rate = if earlier_rate > 0.0 && (is_short || was_short) {
            earlier_rate.max(self.mean_rate())
        } else {
            earlier_rate
        };
        if looks_unbounded(grown, self.explained, usual_rate, rate) {
            return Trend::Unbounded(self.proof());
        }
        let is_too_slow =
            u128::from(gain) * u128::from(self.patience) < u128::from(self.explained) * u128::from(burst_events);
        if is_too_slow && !is_early || self.rounds * self.round_events > 2 * self.patience {
            Trend::Level
        } else {
            Trend::Rising
        }
    }
}

/// About how many plain events take as long as this one.
fn weight(op: Op) -> u64 {
    match op {
        Op::Attach => 200,
        Op::Idle { .. } => 50,
        Op::Fork => 5000,
        _ => 1 + op.size().filter(|_| !op.failed()).map_or(0, |size| size.min(128 << 10) / 512),
    }
}

pub fn lost_capacity(event: u64) -> Finding {
    let expected = "an emptied heap serves again what it has served once";
    let seen = "null, in a later round of the events between two snapshots";
    Finding {
        event: Some(event),
        ..Finding::new(Kind::LostCapacity, None, expected, seen).asserting("!is_refused_again(block)")
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::Event;

    use super::*;

    const MIB: f64 = 1_048_576.0;

    /// Follows a heap whose size is this function of the rounds. Gives the round in which it is taken to leak.
    fn suspected_in(size: impl Fn(f64) -> f64) -> Option<u64> {
        suspected_with(64, size)
    }

    fn suspected_with(block: u64, size: impl Fn(f64) -> f64) -> Option<u64> {
        let checked = |op| Checked { event: Event::new(0, op), number: 1, slot: 0, generation: 0, live_bytes: 0 };
        let mut cycle = Cycle::after(&checked(Op::Snapshot));
        cycle.push(&Checked { live_bytes: block, ..checked(Op::malloc(1, block)) });
        cycle.push(&checked(Op::free(1)));
        let mut growth = Growth::new(&cycle, 128 << 20, false, size(1.0) as u64, 0);
        loop {
            let round = growth.rounds + growth.burst();
            match growth.observe(size(round as f64) as u64, 0) {
                Trend::Level => return None,
                Trend::Rising => {}
                Trend::Unbounded(proof) => {
                    let [before, after] =
                        [proof.warm_up, proof.warm_up + proof.measured].map(|more| size((round + more) as f64) as u64);
                    return growth.judge(proof, before, after).map(|_| round);
                }
            }
        }
    }

    #[test]
    fn a_leak_is_followed_little_further_than_its_bound() {
        for bytes in [16.0, 100.0, 4095.0, 4096.0, 6000.0, 65_536.0] {
            let leaked = suspected_in(|round| round * bytes).expect("it leaks") as f64 * bytes;
            assert!((128.0..=161.0).contains(&(leaked / MIB)), "{bytes} a round: {} MiB", leaked / MIB);
        }
    }

    #[test]
    fn a_leak_shows_behind_a_full_cache() {
        assert!(suspected_in(|round| (round * 8192.0).min(100.0 * MIB) + round * 64.0).is_some());
    }

    #[test]
    fn large_blocks_that_pile_up_and_then_stop_are_no_leak() {
        for most in [300.0, 1000.0] {
            assert_eq!(suspected_with(2_800_000, |round| (round * 2.7 * MIB).min(most * MIB)), None, "{most}");
        }
        assert!(suspected_with(2_800_000, |round| round * 2.7 * MIB).is_some());
    }

    #[test]
    fn growth_that_slows_down_or_stops_is_no_leak() {
        for scale in (2..40).map(|tenths| f64::from(tenths) / 10.0) {
            assert_eq!(suspected_in(|round| round.sqrt() * scale * MIB), None, "{scale}");
            assert_eq!(suspected_in(|round| (round * scale * 4096.0).min(127.0 * MIB)), None, "{scale}");
        }
    }
}
