//! Writes preemptions into a trace.

use foldhash::HashMap;
use lmatrace::{Event, Op, Trace};

/// Counts the events that belong to another thread than the first event does.
pub fn others(events: &[Event]) -> u32 {
    let is_other = |event: &&Event| event.thread != events[0].thread && !matches!(event.op, Op::Preempt { .. });
    events.iter().filter(is_other).count() as u32
}

pub fn with_stops(trace: &Trace, stops: &HashMap<usize, Op>) -> Trace {
    let mut stopped = Trace::new(trace.header.clone());
    for (position, &event) in trace.events.iter().enumerate() {
        let is_taken = stopped.events.last().is_some_and(|last| matches!(last.op, Op::Preempt { .. }));
        stopped.events.extend(stops.get(&position).filter(|_| !is_taken).map(|&op| Event { op, after: None, ..event }));
        stopped.events.push(event);
    }
    stopped.repair();
    stopped
}

/// Adds allocations after the second event, on both events' threads and with the first event's size. They make a
/// damaged free list hand out a bad block.
pub fn with_probes(trace: &Trace, first: usize, second: usize) -> Trace {
    let (mut probed, object) = (trace.clone(), trace.events[first].op.object());
    let is_like = |event: &&Event| !event.op.failed() && object.is_none_or(|object| event.op.object() == Some(object));
    let size = trace.events[..=first].iter().rev().filter(is_like).find_map(|event| event.op.size());
    let unused = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0) + 1;
    let threads = [second, first].map(|position| trace.events[position].thread).into_iter().cycle().take(8);
    let probes =
        threads.zip(unused..).filter_map(|(thread, object)| Some(Event::new(thread, Op::malloc(object, size?))));
    probed.events.splice(second + 1..second + 1, probes);
    probed
}
