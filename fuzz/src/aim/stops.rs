//! Writes preemptions into a trace.

use fastrand::Rng;
use lma_replayer::MOST_PREEMPTIONS;
use lmatrace::{Event, Op, Trace};

/// Counts the events that belong to another thread than the first event does.
pub fn others(events: &[Event]) -> u32 {
    let is_other = |event: &&Event| event.thread != events[0].thread && !matches!(event.op, Op::Preempt { .. });
    events.iter().filter(is_other).count() as u32
}

/// Each stop comes with the position of its call. A call takes as many as it has room for.
pub fn with_stops(trace: &Trace, stops: &[(usize, Op)]) -> Trace {
    let mut stopped = Trace::new(trace.header.clone());
    for (position, &event) in trace.events.iter().enumerate() {
        let earlier = stopped.events.iter().rev().take_while(|it| matches!(it.op, Op::Preempt { .. })).count();
        let own = stops.iter().filter(|stop| stop.0 == position).take(MOST_PREEMPTIONS.saturating_sub(earlier));
        stopped.events.extend(own.map(|&(_, op)| Event { op, after: None, ..event }));
        stopped.events.push(event);
    }
    stopped.repair();
    stopped
}

/// The size that the event asks for or frees, or else the latest one before it.
pub fn size_at(trace: &Trace, position: usize) -> Option<u64> {
    let object = trace.events[position].op.object();
    let is_like = |event: &&Event| !event.op.failed() && object.is_none_or(|object| event.op.object() == Some(object));
    trace.events[..=position].iter().rev().filter(is_like).find_map(|event| event.op.size())
}

/// Each large block may need a mapping and an entry for each of its pages.
pub fn most_probes(size: u64) -> usize {
    ((32 << 20) / size.max(1)).clamp(2, 1000) as usize
}

/// Mostly a few. A damaged part of the heap may lie behind a thread's cache, which takes hundreds to empty.
pub fn probe_count(size: u64, rng: &mut Rng) -> usize {
    let most = ((4 << 20) / size.max(1)).clamp(8, 1000) as usize;
    most_probes(size).min(if rng.u8(..4) == 0 { rng.usize(8..=most) } else { 8 })
}

/// Adds allocations after the second event, on both events' threads and with the first event's size. They make a
/// damaged free list hand out a bad block.
pub fn with_probes(trace: &Trace, first: usize, second: usize, rng: &mut Rng) -> Trace {
    let (mut probed, size) = (trace.clone(), size_at(trace, first));
    let unused = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0) + 1;
    let threads = [second, first]
        .map(|position| trace.events[position].thread)
        .into_iter()
        .cycle()
        .take(probe_count(size.unwrap_or(0), rng));
    let probes =
        threads.zip(unused..).filter_map(|(thread, object)| Some(Event::new(thread, Op::malloc(object, size?))));
    probed.events.splice(second + 1..second + 1, probes);
    probed
}
