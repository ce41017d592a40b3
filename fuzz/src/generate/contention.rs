//! Short traces in which three threads allocate and free blocks, mostly of one size.
//!
//! A race that takes several preemptions needs thousands of schedules, so the trace must be cheap. A thread's cache holds
//! few large blocks, so with those even a few calls reach the shared heap.

use fastrand::Rng;
use lma_replayer::Contract;
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Origin, ThreadId, Trace};

const THREADS: usize = 3;
/// Clearing or copying a larger block would take most of the time.
const MOST_TOUCHED_BYTES: u64 = 4 << 20;

/// The events that a trace may have besides `malloc` and `free`. Each kind hides some races and exposes others, so most
/// traces use only a few.
#[derive(Clone, Copy)]
pub struct Features {
    remote_frees: bool,
    reallocs: bool,
    callocs: bool,
    maintenance: bool,
    forks: bool,
    /// A thread exits with its blocks live, and a new one takes its place.
    exits: bool,
    /// The least chance, in sixteenths, with which each allowed feature is used.
    least_odds: u8,
}

impl Features {
    /// The features that a failing trace uses, and that the failure may therefore need.
    pub fn of(trace: &Trace) -> Self {
        Self {
            remote_frees: trace.events.iter().any(|event| event.after.is_some() && event.op.is_call()),
            reallocs: trace.ops().any(|op| matches!(op, Op::Realloc { .. })),
            callocs: trace.ops().any(|op| matches!(op, Op::Calloc { .. })),
            // A `maintain` event trims the heap at once, which can otherwise take many calls.
            maintenance: true,
            forks: trace.ops().any(|op| op == Op::Fork),
            exits: trace.ops().any(|op| op == Op::Detach),
            least_odds: 6,
        }
    }

    pub fn promised(contract: &Contract) -> Self {
        let (remote_frees, forks) = (contract.remote_free, contract.fork);
        Self { remote_frees, reallocs: true, callocs: true, maintenance: true, forks, exits: true, least_odds: 0 }
    }

    fn some(self, boost: u8, rng: &mut Rng) -> Self {
        let mut keep =
            |is_allowed: bool, in_sixteen: u8| is_allowed && rng.u8(..16) < in_sixteen.max(self.least_odds) * boost;
        Self {
            remote_frees: keep(self.remote_frees, 5),
            reallocs: keep(self.reallocs, 3),
            callocs: keep(self.callocs, 2),
            maintenance: keep(self.maintenance, 3),
            forks: keep(self.forks, 1),
            exits: keep(self.exits, 4),
            ..self
        }
    }
}

pub fn large_size(rng: &mut Rng) -> u64 {
    let most = if rng.u8(..4) == 0 { 22 } else { 17 };
    1 << rng.u32(most - 5..=most)
}

/// The length of one round, and the most live blocks and consecutive calls of a thread in it.
struct Pace {
    events: usize,
    most_live: usize,
    burst: usize,
    /// One event in `rarity` is a `maintain`, and about as many are thread exits.
    rarity: usize,
}

#[derive(Default)]
struct Thread {
    thread: ThreadId,
    blocks: Vec<ObjectId>,
    is_draining: bool,
}

/// Generates one trace. No request in it is larger than twice a size that the caller passes.
pub struct Contention {
    trace: Trace,
    allowed: Features,
    threads: [Thread; THREADS],
    unused_thread: ThreadId,
}

impl Contention {
    pub fn new(allowed: Features) -> Self {
        let mut trace = Trace::new(Header { concurrency: Concurrency::Controlled, ..Header::new(Origin::Generated) });
        // The first thread is the main one, which never exits.
        trace.events.push(Event::new(0, Op::Attach));
        let threads = std::array::from_fn(|index| Thread { thread: index as _, ..Thread::default() });
        Self { trace, allowed, threads, unused_thread: THREADS as _ }
    }

    /// Each thread allocates a few blocks and frees them, again and again.
    pub fn waves(mut self, size: u64, rng: &mut Rng) -> Trace {
        let pace =
            Pace { events: rng.usize(60..=140), most_live: rng.usize(4..=10), burst: rng.usize(1..=10), rarity: 24 };
        let features = self.allowed.some(u8::from(rng.bool()), rng);
        self.round([size; THREADS], features, &pace, rng);
        self.trace.repair();
        self.trace
    }

    /// Makes a few calls for each size on a nearly empty heap, where any call may map or unmap memory.
    pub fn short_rounds(mut self, sizes: &[u64], rng: &mut Rng) -> Trace {
        for &size in sizes {
            let pace =
                Pace { events: rng.usize(5..=20), most_live: rng.usize(1..=3), burst: rng.usize(1..=4), rarity: 4 };
            // Blocks of different sizes meet only further down, where pages and mappings are handed out.
            let mut own_sizes = [size; THREADS];
            if rng.u8(..4) == 0 {
                own_sizes[rng.usize(..THREADS)] = sizes[rng.usize(..sizes.len())];
            }
            self.round(own_sizes, self.allowed.some(2, rng), &pace, rng);
            let trims = self.allowed.maintenance && rng.bool();
            for index in (0..THREADS).rev() {
                let Thread { thread, blocks, .. } = &mut self.threads[index];
                let ops = blocks.drain(..).map(Op::free).chain(trims.then_some(Op::Maintain));
                self.trace.events.extend(ops.map(|op| Event::new(*thread, op)));
                if self.allowed.exits && index > 0 && rng.u8(..3) != 0 {
                    self.replace(index);
                }
            }
        }
        self.trace.repair();
        self.trace
    }

    fn round(&mut self, sizes: [u64; THREADS], features: Features, pace: &Pace, rng: &mut Rng) {
        let end = self.trace.events.len() + pace.events;
        let touches = |is_wanted| is_wanted && sizes.iter().all(|&size| size <= MOST_TOUCHED_BYTES);
        let features =
            Features { reallocs: touches(features.reallocs), callocs: touches(features.callocs), ..features };
        while self.trace.events.len() < end {
            let (index, burst) = (rng.usize(..THREADS), rng.usize(1..=pace.burst));
            for _ in 0..burst {
                let (other, size) = (self.threads[rng.usize(..THREADS)].thread, sizes[index]);
                let Thread { thread, blocks, is_draining } = &mut self.threads[index];
                *is_draining = blocks.len() >= pace.most_live || *is_draining && !blocks.is_empty();
                let (object, resized) = (self.trace.events.len() as ObjectId, rng.choice(&*blocks).copied());
                let op = match resized.filter(|_| features.reallocs && rng.u8(..3) == 0) {
                    Some(object) => Op::realloc(object, size.saturating_mul(rng.u64(1..=4)) / 2),
                    None if features.maintenance && rng.usize(..pace.rarity) == 0 => Op::Maintain,
                    None if features.forks && rng.usize(..2 * pace.rarity) == 0 => Op::Fork,
                    None if *is_draining => Op::Free { object: blocks.pop() },
                    None if features.callocs && rng.bool() => Op::Calloc { object, count: 1, size, failed: false },
                    None => Op::malloc(object, size),
                };
                blocks.extend(op.creates().then_some(object));
                let is_remote = op.is_call() && !op.creates() && features.remote_frees && rng.bool();
                self.trace.events.push(Event::new(if is_remote { other } else { *thread }, op));
            }
            if features.exits && index > 0 && rng.usize(..pace.rarity) < burst.min(pace.rarity / 2) {
                self.replace(index);
            }
        }
    }

    fn replace(&mut self, index: usize) {
        let old = &mut self.threads[index];
        self.trace.events.push(Event::new(old.thread, Op::Detach));
        (old.thread, self.unused_thread) = (self.unused_thread, self.unused_thread + 1);
        // The new thread frees the old one's blocks, if the contract allows that.
        old.blocks.retain(|_| self.allowed.remote_frees);
    }
}
