//! Short traces in which three threads keep meeting in one size class.
//!
//! A race that takes several preemptions needs thousands of schedules, so the trace must be cheap. Caches hold few large
//! blocks, so with those even low waves reach the shared heap.

use fastrand::Rng;
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Origin, ThreadId, Trace};

const THREADS: usize = 3;

/// What happens beside `malloc` and `free`. Each hides some races and opens others, so most traces have few.
#[derive(Clone, Copy)]
pub struct Mix {
    pub remote_frees: bool,
    pub reallocs: bool,
    pub callocs: bool,
    pub maintenance: bool,
    /// A thread exits with its blocks live, and a new one takes its place.
    pub exits: bool,
}

impl Mix {
    pub fn of(trace: &Trace) -> Self {
        let has = |is_wanted: fn(&Event) -> bool| trace.events.iter().any(is_wanted);
        Self {
            remote_frees: has(|event| event.after.is_some()),
            reallocs: has(|event| matches!(event.op, Op::Realloc { .. })),
            callocs: has(|event| matches!(event.op, Op::Calloc { .. })),
            maintenance: has(|event| event.op == Op::Maintain),
            exits: has(|event| event.op == Op::Detach),
        }
    }

    pub fn all(remote_frees: bool) -> Self {
        Self { remote_frees, reallocs: true, callocs: true, maintenance: true, exits: true }
    }

    fn some(self, rng: &mut Rng) -> Self {
        let mut keep = |is_allowed: bool, in_eight: u8| is_allowed && rng.u8(..8) < in_eight;
        Self {
            remote_frees: keep(self.remote_frees, 3),
            reallocs: keep(self.reallocs, 2),
            callocs: keep(self.callocs, 1),
            maintenance: keep(self.maintenance, 1),
            exits: keep(self.exits, 2),
        }
    }
}

pub fn large_size(rng: &mut Rng) -> u64 {
    let most = if rng.u8(..4) == 0 { 23 } else { 17 };
    1 << rng.u32(most - 6..=most)
}

#[derive(Default)]
struct Member {
    thread: ThreadId,
    blocks: Vec<ObjectId>,
    is_draining: bool,
}

/// Each thread fills and drains, with some of what is `allowed`. No request is for more than twice the `size`.
pub fn generate(size: u64, allowed: Mix, rng: &mut Rng) -> Trace {
    let mix = allowed.some(rng);
    let (calls, height, burst) = (rng.usize(60..=120), rng.usize(3..=10), rng.usize(1..=10));
    let mut members: [Member; THREADS] =
        std::array::from_fn(|index| Member { thread: index as _, ..Member::default() });
    let mut trace = Trace::new(Header { concurrency: Concurrency::Controlled, ..Header::new(Origin::Generated) });
    // The first thread is the main one, which never exits.
    trace.events.push(Event::new(0, Op::Attach));
    let mut unused_thread = THREADS as ThreadId;
    while trace.events.len() < calls {
        let (index, other) = (rng.usize(..THREADS), members[rng.usize(..THREADS)].thread);
        let member = &mut members[index];
        for _ in 0..rng.usize(1..=burst).min(calls - trace.events.len()) {
            let Member { thread, blocks, is_draining } = member;
            *is_draining = blocks.len() >= height || *is_draining && !blocks.is_empty();
            let (object, resized) = (trace.events.len() as ObjectId, rng.choice(&*blocks).copied());
            let (thread, op) = match resized.filter(|_| mix.reallocs && rng.u8(..3) == 0) {
                Some(object) => (*thread, Op::realloc(object, size.saturating_mul(rng.u64(1..=4)) / 2)),
                None if mix.maintenance && rng.u8(..12) == 0 => (*thread, Op::Maintain),
                None => match blocks.pop_if(|_| *is_draining) {
                    Some(object) => (if mix.remote_frees && rng.bool() { other } else { *thread }, Op::free(object)),
                    None => {
                        blocks.push(object);
                        let calloc = Op::Calloc { object, count: 1, size, failed: false };
                        (*thread, if mix.callocs && rng.bool() { calloc } else { Op::malloc(object, size) })
                    }
                },
            };
            trace.events.push(Event::new(thread, op));
        }
        if mix.exits && index > 0 && rng.usize(..16) < burst {
            trace.events.push(Event::new(member.thread, Op::Detach));
            (member.thread, unused_thread) = (unused_thread, unused_thread + 1);
            // Its heir could not free them.
            member.blocks.retain(|_| allowed.remote_frees);
        }
    }
    trace.repair();
    trace
}
