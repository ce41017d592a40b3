//! Spells out the time that the check for leaks lets pass, for a failure that needs it.
//!
//! That check repeats a steady cycle with the candidate's clocks running fast. A crash in those rounds would otherwise
//! leave a trace without `idle`, whose C program passes.

use lma_replayer::{Finding, Kind, Options, Replayer, Signature};
use lmatrace::{Event, Op, Trace};

const MOST_EVENTS: usize = 30_000;

/// The sample's trace with its cycle written out and with `idle` events, if it fails so and only so. The result has no
/// `snapshot`, so a reduction cannot come to rely on the check again.
pub fn with_idle_time(replayer: &Replayer, trace: &Trace, ignored: &[Signature], wanted: &Signature) -> Option<Trace> {
    let is_of_memory = matches!(wanted.kind, Kind::Leak | Kind::LostCapacity | Kind::MemoryKept);
    if is_of_memory || trace.ops().all(|op| op != Op::Snapshot) {
        return None;
    }
    let failure = |trace: &Trace, more: &[Signature], is_quick| {
        let options = Options { is_quick, ..replayer.options().ignoring(ignored).ignoring(more) };
        replayer.observe(trace, &options).ok()?.verdict.finding.filter(|finding| finding.signature == *wanted)
    };
    if failure(trace, &[Kind::Leak.into()], false).is_some() {
        return None;
    }
    let Finding { cycle_end, .. } = failure(trace, &[], true).or_else(|| failure(trace, &[], false))?;
    let end = cycle_end? as usize - 1;
    let start = trace.events[..end].iter().rposition(|event| event.op == Op::Snapshot)?;
    let (second, long) = (Op::Idle { millis: 1000 }, Op::Idle { millis: 120_000 });
    let ways =
        [(None, &[][..]), (Some(second), &[]), (Some(second), &[long, Op::Maintain]), (None, &[long, Op::Maintain])];
    let unrolled = |(after_call, after_round)| unrolled(trace, start + 1..end, after_call, after_round);
    ways.into_iter().map(unrolled).find(|trace| failure(trace, &[], false).is_some())
}

fn unrolled(trace: &Trace, cycle: std::ops::Range<usize>, after_call: Option<Op>, after_round: &[Op]) -> Trace {
    let mut events: Vec<_> = trace.events[..cycle.start].to_vec();
    let (main, cycle) = (trace.events[0].thread, &trace.events[cycle]);
    let exiting: Vec<_> = cycle.iter().filter(|event| event.op == Op::Detach).map(|event| event.thread).collect();
    let threads = trace.events.iter().map(|event| event.thread + 1).max().unwrap_or(1);
    for round in 0..(MOST_EVENTS / (2 * cycle.len() + 2)).max(2) as u32 {
        // A thread that has exited cannot come back, so each round has its own.
        let renamed = |thread| if exiting.contains(&thread) { thread + round * threads } else { thread };
        for &event in cycle {
            events.push(Event { thread: renamed(event.thread), after: event.after.map(renamed), ..event });
            events.extend(after_call.filter(|_| event.op.is_call()).map(|op| Event::new(main, op)));
        }
        events.extend([Op::Barrier].iter().chain(after_round).map(|&op| Event::new(main, op)));
    }
    events.iter_mut().filter(|event| event.op == Op::Snapshot).for_each(|event| event.op = Op::Barrier);
    let mut unrolled = Trace { header: trace.header.clone(), events };
    unrolled.repair();
    unrolled
}
