//! Adds idle time and the library's end to a trace of any kind.

use fastrand::Rng;
use foldhash::HashSet;
use lma_replayer::Contract;
use lmatrace::{DESTRUCTOR_ROUNDS, Event, Op, ThreadId, Trace};

use super::{magnitude, weighted};

/// Most traces get neither, since a barrier keeps threads from racing.
pub fn extend(trace: &mut Trace, contract: &Contract) {
    let rng = &mut Rng::with_seed(trace.header.seed);
    if rng.u8(..8) == 0 {
        add_idle_time(trace, rng);
    }
    if contract.unload && rng.u8(..8) == 0 && trace.ops().all(|op| op != Op::Snapshot) {
        unload(trace, rng);
    }
    keep_last_round_for_last_threads(trace);
}

/// Many allocators set a thread up anew for a call after their destructor. In the last round they get no chance to undo
/// that, and a later thread with the same stack is then taken for the dead one. So such calls come a round earlier.
fn keep_last_round_for_last_threads(trace: &mut Trace) {
    const LAST: Op = Op::Destructor { round: DESTRUCTOR_ROUNDS };
    if trace.ops().any(|op| op == LAST) {
        let mut seen = HashSet::default();
        let starts = trace.events.iter().enumerate().filter(|(_, event)| seen.insert(event.thread));
        let last_start = starts.last().map_or(0, |(index, _)| index);
        for event in trace.events[..last_start].iter_mut().filter(|event| event.op == LAST) {
            event.op = Op::Destructor { round: DESTRUCTOR_ROUNDS - 1 };
        }
    }
}

/// Up to a few minutes, and now and then long enough to wrap a 32-bit count of microseconds or milliseconds.
fn idle(rng: &mut Rng) -> Op {
    let millis = magnitude(rng.f64(), 200_000) as u32;
    Op::Idle { millis: weighted(rng.u8(..), &[(28, millis), (2, 1 << 23), (1, 1 << 31), (1, u32::MAX)]) }
}

fn add_idle_time(trace: &mut Trace, rng: &mut Rng) {
    let (length, maintains) = (trace.events.len(), rng.u8(..3));
    let odds = length / magnitude(rng.f64(), 30) as usize + 1;
    for (event, index) in std::mem::take(&mut trace.events).into_iter().zip(1..) {
        trace.events.push(event);
        // Timers are mostly set by a free. The end of a trace is left alone, since `idle` has a meaning of its own there.
        if event.op.is_call() && index < length && rng.usize(..odds) < if event.op.frees() { 2 } else { 1 } {
            let ops = [idle(rng)].into_iter().chain((rng.u8(..2) < maintains).then_some(Op::Maintain));
            trace.events.extend(ops.map(|op| Event::new(event.thread, op)));
        }
    }
}

/// Afterwards time passes, the threads that are left exit, and a new one comes and goes.
fn unload(trace: &mut Trace, rng: &mut Rng) {
    let Some(main) = trace.events.first().map(|first| first.thread) else { return };
    let mut running = Vec::<ThreadId>::new();
    for event in trace.events.iter().filter(|event| event.thread != main) {
        match event.op {
            Op::Detach => running.retain(|&thread| thread != event.thread),
            _ if !running.contains(&event.thread) => running.push(event.thread),
            _ => {}
        }
    }
    let new = trace.events.iter().map(|event| event.thread + 1).max().filter(|_| !running.is_empty());
    let closer = rng.choice(running.iter().copied()).filter(|_| rng.u8(..4) == 0).unwrap_or(main);
    trace.events.extend([Event::new(closer, Op::Unload), Event::new(main, idle(rng))]);
    trace.events.extend(running.into_iter().chain(new).map(|thread| Event::new(thread, Op::Detach)));
}
