//! Rounds of a stress test: each thread makes random calls of every kind and size on a table of blocks, and passes some on.
//!
//! They find bugs by sheer numbers, so a call has to be as cheap to generate as to make. A round draws a few hundred
//! requests first, and its calls only pick among those.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Origin, ThreadId, Trace};

use super::requests::Requests;
use super::{Generator, magnitude, weighted};
use crate::method::{Class, Method};
use crate::recipe::Phase;

const MOST_BYTES: u64 = 8 << 20;
const MOST_LIVE_BYTES: u64 = 256 << 20;
const MOST_REQUESTS: usize = 400;
/// Past the delays after which allocators purge.
const LONGEST_IDLE_MILLIS: u64 = 30_000;
/// Roughly what a checked call takes, and how many of its block's bytes add a nanosecond.
const CALL_NANOS: u64 = 150;
const BYTES_IN_A_NANO: u64 = 64;

/// The chances, in 256, of what happens to a block that is picked. Otherwise it is freed.
#[derive(Clone, Copy)]
struct Odds {
    realloc: u8,
    pass_on: u8,
}

impl Odds {
    fn any(rng: &mut Rng) -> Self {
        Self {
            realloc: weighted(rng.u8(..), &[(1, 0), (3, 25), (2, 90)]),
            pass_on: weighted(rng.u8(..), &[(1, 8), (3, 80), (1, 160)]),
        }
    }
}

#[derive(Clone, Copy)]
struct Pace {
    calls: usize,
    /// The threads that run at a time, and the most blocks that each keeps.
    width: usize,
    slots: usize,
    longest_burst: usize,
    /// The calls that a thread makes in a row, and after how many such turns it exits on average.
    turn: usize,
    turns_of_a_life: usize,
    /// The chance, in 256, that a turn ends by trimming the heap.
    trims: u8,
    /// The same for letting time pass.
    idles: u8,
}

struct Thread {
    id: ThreadId,
    /// An empty slot has 0.
    slots: Vec<ObjectId>,
    /// For the thread before it in the ring.
    passed: Vec<ObjectId>,
    /// The thread whose turn that was, which may have exited since.
    passed_by: ThreadId,
}

struct Round<'a> {
    events: Vec<Event>,
    requests: Vec<Op>,
    odds: Odds,
    pace: Pace,
    latest_object: ObjectId,
    /// The edge that the next event needs.
    after: Option<ThreadId>,
    rng: &'a mut Rng,
}

fn mean_size(requests: &[Op]) -> u64 {
    requests.iter().filter_map(Op::size).sum::<u64>() / requests.len().max(1) as u64
}

/// Half are `malloc`, and the rest `calloc` and requests with an alignment from 16 bytes to 64 KiB, or to `most`.
fn even_request(requests: &mut Requests<'_>, size: u64, most: u64, rng: &mut Rng) -> Op {
    match rng.u8(..4) {
        0 => requests.calloc(size),
        1 => {
            let align = 1 << rng.u32(4..=16).min(most.ilog2());
            // C11 asks for a multiple of the alignment, so that is what many programs pass.
            requests.aligned(if rng.bool() { size.next_multiple_of(align) } else { size }, align)
        }
        _ => Op::malloc(0, size),
    }
}

impl Generator {
    /// Whether the rounds of this class are wanted, and the candidate can run them.
    pub fn can_stress(&self, class: Class) -> bool {
        self.contract.collector.is_none()
            && !self.without.contains(&Method::Class(class))
            && (matches!(class, Class::Stress | Class::LargeStress) || self.has_threads())
            && (class != Class::ControlledStress || self.scope.controlled)
    }

    /// A round that takes about this long, and makes up to `longest_burst` like calls in a row. It has no calls if the
    /// contract admits none of its requests.
    pub fn stress(&self, class: Class, time: Duration, longest_burst: usize, rng: &mut Rng) -> Trace {
        let nanos = time.as_nanos() as u64;
        let (requests, width) = match class {
            // With so few sizes, threads keep meeting in the same pages and lists. The larger ones fill a page sooner.
            Class::ContendedStress => {
                let least = if rng.u8(..4) == 0 { 4 } else { 8 };
                (self.stress_requests(rng.usize(1..=2), least..=12, 8 << 10, rng), rng.usize(3..=4))
            }
            // These get pages of their own, which an allocator splits, merges, grows into and gives back by the clock.
            Class::LargeStress => {
                let width = if self.has_threads() && rng.bool() { 3 } else { 1 };
                (self.stress_requests(12, 17..=rng.u32(18..=23), MOST_BYTES, rng), width)
            }
            _ => {
                let kinds = (nanos / CALL_NANOS) as usize / (8 + longest_burst / 4) + 2;
                let knee = weighted(rng.u8(..), &[(3, 7), (6, 10), (4, 13), (2, 16), (1, 19)]) + rng.u32(..2);
                let width =
                    if class == Class::Stress { 1 } else { weighted(rng.u8(..), &[(4, 3), (3, 4), (2, 6), (1, 9)]) };
                (self.stress_requests(kinds.min(MOST_REQUESTS), 3..=knee, MOST_BYTES, rng), width)
            }
        };
        let least_calls = if class == Class::LargeStress { 32 * width } else { 16 };
        let calls = ((nanos / (CALL_NANOS + mean_size(&requests) / BYTES_IN_A_NANO)) as usize).max(least_calls);
        let is_contended = class == Class::ContendedStress;
        let most_slots = (calls / 4 / width).min(if is_contended { 64 } else { 1000 });
        let pace = Pace {
            calls,
            width,
            slots: magnitude(rng.f64().powf(0.3), most_slots as u64) as usize + 1,
            longest_burst,
            turn: rng.usize(128..=512).min(calls / width / 3 + 1),
            turns_of_a_life: magnitude(rng.f64().sqrt(), if is_contended { 40 } else { 16 }) as usize,
            trims: 0,
            idles: if class == Class::LargeStress { 64 } else { 0 },
        };
        let odds = if is_contended { Odds { realloc: 4, pass_on: 160 } } else { Odds::any(rng) };
        let concurrency = if width > 1 && rng.bool() { Concurrency::Jittered } else { Concurrency::Free };
        self.stress_round(concurrency, requests, (pace, odds), rng)
    }

    /// A round that keeps a block live for about every eighth call, so that pages, chunks and small heaps fill up.
    pub fn tall_stress(&self, class: Class, calls: usize, rng: &mut Rng) -> Trace {
        let requests = self.stress_requests(MOST_REQUESTS, 3..=rng.u32(8..=14), MOST_BYTES, rng);
        let width = if class == Class::Stress { 1 } else { 4 };
        let slots = calls / 4 / width + 1;
        let pace = Pace { calls, width, slots, longest_burst: 1, turn: 400, turns_of_a_life: 8, trims: 0, idles: 0 };
        self.stress_round(Concurrency::Free, requests, (pace, Odds { realloc: 40, pass_on: 80 }), rng)
    }

    /// A round for the controlled scheduler, in which pages are emptied, abandoned and reused all the time. One run then
    /// preempts at many places, and the later calls show what the earlier ones have damaged.
    pub fn controlled_stress(&self, rng: &mut Rng) -> Trace {
        // Mostly large, so that a few blocks fill a page.
        let least = 16 - magnitude(rng.f64(), 12) as u32;
        let requests = self.stress_requests(rng.usize(2..=8), least..=least + rng.u32(..3), 256 << 10, rng);
        let pace = Pace {
            calls: rng.usize(200..=1000),
            width: rng.usize(3..=6),
            slots: magnitude(rng.f64().sqrt(), 16) as usize + 1,
            longest_burst: rng.usize(1..=4),
            turn: magnitude(rng.f64().sqrt(), 24) as usize + 1,
            turns_of_a_life: magnitude(rng.f64().sqrt(), 12) as usize,
            trims: weighted(rng.u8(..), &[(2, 0), (1, 12), (1, 48)]),
            idles: 0,
        };
        self.stress_round(Concurrency::Controlled, requests, (pace, Odds::any(rng)), rng)
    }

    fn stress_round(
        &self,
        concurrency: Concurrency,
        requests: Vec<Op>,
        (mut pace, mut odds): (Pace, Odds),
        rng: &mut Rng,
    ) -> Trace {
        let header = Header { concurrency, seed: rng.u32(..).into(), ..Header::new(Origin::Generated) };
        let room = self.size_classes.capacity.map_or(MOST_LIVE_BYTES, |capacity| capacity / 2);
        pace.slots = pace.slots.min((room / mean_size(&requests).max(1)) as usize / pace.width + 1);
        if pace.width == 1 || !self.contract.remote_free {
            odds.pass_on = 0;
        }
        let mut events = Vec::with_capacity(pace.calls + pace.width * pace.slots + 64);
        events.push(Event::new(0, Op::Attach));
        let mut round = Round { events, requests, pace, odds, latest_object: 0, after: None, rng };
        (!round.requests.is_empty()).then(|| round.take_turns());
        Trace { header, events: round.events }
    }

    /// Sizes with each of these numbers of bits are about equally common. Beyond them each doubling is half as common, so
    /// that it takes about the same time.
    fn stress_requests(&self, count: usize, common_bits: RangeInclusive<u32>, most: u64, rng: &mut Rng) -> Vec<Op> {
        let most = self.size_classes.capacity.map_or(most, |capacity| most.min(capacity / 16)).max(16);
        let mut requests = Requests::new(self, Phase::mixed(rng), 0, rng.fork());
        // A bug that needs several calls of one rare kind shows sooner if some rounds have few others.
        let favourite = rng.u8(..6);
        // One that needs a certain function with a certain size or alignment does if others have all of them evenly.
        let is_even = count > 2 && rng.bool();
        let request = |_| {
            let beyond = if rng.u8(..6) == 0 { 1 + rng.u32(..).trailing_zeros() } else { 0 };
            let bits =
                if beyond > 0 { common_bits.end() + beyond } else { rng.u32(common_bits.clone()) }.min(most.ilog2());
            let size = rng.u64(1 << (bits - 1)..=1 << bits);
            let size = match rng.u8(..8) {
                0 => 1 << bits,
                1 | 2 => requests.near_edge(size),
                _ => size,
            };
            // A large alignment costs as much as a large block.
            requests.ceiling = (size << rng.u32(..).trailing_zeros().min(16)).clamp(256, most.max(256));
            self.contract.fit(match favourite {
                _ if is_even => even_request(&mut requests, size, most, rng),
                0 if rng.u8(..4) > 0 => {
                    let align = requests.align(size);
                    requests.aligned(size, align)
                }
                1 if rng.bool() => requests.calloc(size),
                _ if rng.bool() => Op::malloc(0, size),
                _ => requests.request_of(size),
            })
        };
        (0..count).filter_map(request).collect()
    }
}

impl Round<'_> {
    /// A thread takes blocks from the one whose turn is longest ago, so that it can run beside all the others.
    fn take_turns(&mut self) {
        let Pace { calls, width, slots, turn, turns_of_a_life, .. } = self.pace;
        let first = ThreadId::from(width > 1);
        let start = |id| Thread { id, slots: vec![0; slots], passed: Vec::new(), passed_by: id };
        let mut ring: Vec<_> = (first..).take(width).map(start).collect();
        let mut unused = first + width as ThreadId;
        for index in (0..width).cycle().take(calls / turn + 1) {
            let source = &mut ring[(index + 1) % width];
            let taken = std::mem::take(&mut source.passed);
            self.after = (!taken.is_empty()).then_some(source.passed_by);
            let thread = &mut ring[index];
            self.work(thread, taken, turn);
            if self.rng.u8(..) < self.pace.trims {
                self.push(thread.id, Op::Maintain);
            }
            if self.rng.u8(..) < self.pace.idles {
                let millis = magnitude(self.rng.f64().sqrt(), LONGEST_IDLE_MILLIS) as u32;
                self.push(thread.id, Op::Idle { millis });
            }
            if width > 1 && self.rng.usize(..turns_of_a_life) == 0 {
                self.exit(thread);
                (thread.id, unused) = (unused, unused + 1);
            }
        }
        // The first threads go on in the next round on the same heap.
        let leaves_blocks = self.rng.u8(..4) == 0;
        for thread in &mut ring {
            let is_first = thread.id < first + width as ThreadId;
            self.after = Some(thread.passed_by).filter(|&source| source != thread.id);
            if !(leaves_blocks && is_first) {
                let blocks = thread.slots.iter().chain(&thread.passed).filter(|&&object| object != 0);
                blocks.for_each(|&object| self.push(thread.id, Op::free(object)));
            }
            if !is_first && thread.passed_by == thread.id {
                self.push(thread.id, Op::Detach);
            }
        }
    }

    fn push(&mut self, thread: ThreadId, op: Op) {
        self.events.push(Event { after: self.after.take(), ..Event::new(thread, op) });
    }

    fn create(&mut self, thread: ThreadId, mut request: Op) -> ObjectId {
        self.latest_object += 1;
        *request.object_mut().expect("it creates one") = self.latest_object;
        self.push(thread, request);
        self.latest_object
    }

    fn work(&mut self, thread: &mut Thread, mut taken: Vec<ObjectId>, calls: usize) {
        let end = self.events.len() + calls;
        while self.events.len() < end {
            let (fate, request) = (self.rng.u8(..), self.requests[self.rng.usize(..self.requests.len())]);
            let first = self.rng.usize(..thread.slots.len());
            let is_empty = thread.slots[first] == 0;
            // Programs make and free like blocks in bursts, which is also what fills and empties a cache.
            let burst = thread.slots[first..].iter_mut().take(self.rng.usize(1..=self.pace.longest_burst));
            for slot in burst.filter(|slot| (**slot == 0) == is_empty) {
                match *slot {
                    0 if fate < 200
                        && let Some(object) = taken.pop() =>
                    {
                        *slot = object
                    }
                    0 => *slot = self.create(thread.id, request),
                    object if fate < self.odds.realloc => {
                        self.push(thread.id, Op::realloc(object, request.size().unwrap_or(0).max(1)))
                    }
                    _ if fate - self.odds.realloc < self.odds.pass_on => thread.passed.push(std::mem::take(slot)),
                    _ => self.push(thread.id, Op::free(std::mem::take(slot))),
                }
            }
        }
        taken.into_iter().for_each(|object| self.push(thread.id, Op::free(object)));
        thread.passed_by = thread.id;
    }

    /// It frees all its blocks, or passes some or all of them on.
    fn exit(&mut self, thread: &mut Thread) {
        let passes_on = if self.odds.pass_on > 0 { self.rng.u8(..=2) } else { 0 };
        for object in thread.slots.iter_mut().map(std::mem::take).filter(|&object| object != 0) {
            match self.rng.u8(..2) < passes_on {
                true => thread.passed.push(object),
                false => self.push(thread.id, Op::free(object)),
            }
        }
        self.push(thread.id, Op::Detach);
    }
}

#[cfg(test)]
mod tests {
    use lma_replayer::Contract;

    use super::super::tests::generator;
    use super::*;

    fn rounds(contract: Contract) -> Vec<Trace> {
        let (generator, rng) = (generator(contract), &mut Rng::with_seed(1));
        let round =
            |index: usize| match [Class::Stress, Class::LargeStress, Class::ThreadedStress, Class::ContendedStress]
                .get(index % 6)
            {
                Some(&class) => generator.stress(class, Duration::from_micros(20 << (index % 5)), 1 + index % 41, rng),
                None => generator.controlled_stress(rng),
            };
        (0..600).map(round).collect()
    }

    fn has_remote_free(round: &Trace) -> bool {
        let mut owners = foldhash::HashMap::default();
        let mut calls = round.events.iter().filter_map(|event| Some((event.op.object()?, event.thread)));
        calls.any(|(object, thread)| *owners.entry(object).or_insert(thread) != thread)
    }

    #[test]
    fn rounds_are_valid_and_pass_blocks_on_from_threads_that_have_exited() {
        let rounds = rounds(Contract::default());
        rounds.iter().for_each(|round| assert_eq!(round.validate().map_err(|cause| cause.to_string()), Ok(())));
        let follows_exit = |round: &Trace| {
            let exits = round.events.iter().enumerate().filter(|(_, event)| event.op == Op::Detach);
            { exits }.any(|(index, exit)| round.events[index..].iter().any(|it| it.after == Some(exit.thread)))
        };
        assert!(rounds.iter().filter(|round| has_remote_free(round) && follows_exit(round)).count() > 100);
    }

    #[test]
    fn contended_rounds_share_few_sizes_and_large_ones_let_time_pass() {
        let (mut generator, rng) = (generator(Contract::default()), &mut Rng::with_seed(1));
        generator.size_classes.capacity = None;
        let mut rounds = |class| [(); 40].map(|()| generator.stress(class, Duration::from_micros(300), 1, rng));
        for round in rounds(Class::ContendedStress) {
            let sizes: foldhash::HashSet<_> = round.sizes().filter(|&size| size > 1).collect();
            assert!(sizes.len() <= 2 && has_remote_free(&round), "{sizes:?}");
        }
        let large = rounds(Class::LargeStress);
        assert!(large.iter().flat_map(Trace::sizes).all(|size| size > 60_000));
        assert!(large.iter().filter(|round| round.ops().any(|op| matches!(op, Op::Idle { .. }))).count() > 10);
    }

    #[test]
    fn tall_rounds_are_valid_and_keep_many_blocks_live() {
        let (mut generator, rng) = (generator(Contract::default()), &mut Rng::with_seed(1));
        generator.size_classes.capacity = None;
        for class in [Class::Stress, Class::ThreadedStress] {
            let round = generator.tall_stress(class, 16_000, rng);
            let live = round.ops().scan(0, |live, op| {
                *live += i32::from(op.creates()) - i32::from(op.frees());
                Some(*live)
            });
            assert!(live.max() > Some(1200) && round.validate().is_ok());
        }
    }

    #[test]
    fn rounds_keep_to_the_contract() {
        let (max_size, max_align) = (Some(300), Some(16));
        let contract = Contract { remote_free: false, zero_size: false, max_size, max_align, ..Contract::default() };
        let rounds = rounds(contract.clone());
        for round in &rounds {
            assert!(round.validate().is_ok() && !has_remote_free(round));
            assert!(round.ops().all(|op| contract.fit(op) == Some(op)));
        }
        // Only these two classes of the six have small blocks as a rule.
        let plain = rounds.chunks(6).flat_map(|classes| [&classes[0], &classes[2]]);
        assert!(plain.filter(|round| round.calls() > 0).count() > 150);
    }
}
