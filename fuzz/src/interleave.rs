//! Variants of one collector trace that differ in when the collector works, or is short of memory.

use lma_replayer::candidate::Promises;
use lmatrace::graph::{GraphOp, Refusal, Work};
use lmatrace::{Event, Op, Trace};

fn work_of(event: &Event) -> Option<Work> {
    if let Op::Graph(GraphOp::Collect { work, .. }) = event.op { Some(work) } else { None }
}

fn is_in_cycle(events: &[Event]) -> bool {
    matches!(events.iter().rev().find_map(work_of), Some(Work::Start | Work::Mark))
}

/// The first thread is the only one that is sure to be there.
fn step(trace: &Trace, work: Work) -> Event {
    Event::new(trace.events.first().map_or(0, |first| first.thread), Op::Graph(GraphOp::collect(work)))
}

/// With its last cycle finished, and then a full collection, so that whatever the collector got wrong comes out.
pub fn settled(trace: &Trace) -> Trace {
    let mut settled = trace.clone();
    let finish = is_in_cycle(&trace.events).then_some(Work::Finish);
    settled.events.extend(finish.into_iter().chain([Work::Full]).map(|work| step(trace, work)));
    settled.repair();
    settled
}

/// The same mutator, with a full collection wherever a cycle or a minor collection ended.
pub fn stop_the_world(trace: &Trace) -> Trace {
    let mut twin = trace.clone();
    twin.events.retain(|event| !matches!(work_of(event), Some(Work::Start | Work::Mark)));
    for event in twin.events.iter_mut().filter(|event| work_of(event).is_some()) {
        event.op = Op::Graph(GraphOp::collect(Work::Full));
    }
    twin.repair();
    twin
}

/// Runs the trace with up to `bound` more steps of the collector, in every order and at every place from `first` on.
///
/// `run` ends the search by giving false. Gives whether the search was complete.
pub fn each_interleaving(
    trace: &Trace,
    promises: &Promises,
    (first, bound): (usize, u32),
    run: &mut impl FnMut(&Trace) -> anyhow::Result<bool>,
) -> anyhow::Result<bool> {
    if !run(&settled(trace))? {
        return Ok(false);
    }
    for place in (first..=trace.events.len()).filter(|_| bound > 0) {
        let opening = if is_in_cycle(&trace.events[..place]) { Work::Mark } else { Work::Start };
        let finish = (opening == Work::Mark).then_some(Work::Finish);
        for work in [opening, Work::Minor, Work::Full].into_iter().chain(finish) {
            if !promises.admits(GraphOp::collect(work)) {
                continue;
            }
            let mut longer = trace.clone();
            longer.events.insert(place, step(trace, work));
            if !each_interleaving(&longer, promises, (place + 1, bound - 1), run)? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Refuses each request for memory of each event in turn: once, twice, and for good. Then it refuses every request once.
///
/// `run` gives whether anything was refused, or `None` to end the search. Gives whether the search was complete.
pub fn each_refusal(
    trace: &Trace,
    run: &mut impl FnMut(&Trace) -> anyhow::Result<Option<bool>>,
) -> anyhow::Result<bool> {
    let mut plain = settled(trace);
    plain.events.retain(|event| !matches!(event.op, Op::Graph(GraphOp::Refuse { .. })));
    let refuse = |trace: &mut Trace, place: usize, (skip, count, every), lasting| {
        let op = Op::Graph(GraphOp::Refuse { refusal: Refusal { skip, count, every }, lasting });
        trace.events.insert(place, Event { op, ..trace.events[place] });
    };
    for place in (0..plain.events.len()).filter(|&place| matches!(plain.events[place].op, Op::Graph(_))) {
        'requests: for skip in 0.. {
            for count in [1, 2, u16::MAX] {
                let mut variant = plain.clone();
                if count == u16::MAX && plain.events.get(place + 1).is_some_and(|it| matches!(it.op, Op::Graph(_))) {
                    refuse(&mut variant, place + 1, (0, count, 1), true);
                }
                refuse(&mut variant, place, (skip, count, 1), false);
                match run(&variant)? {
                    None => return Ok(false),
                    Some(false) => break 'requests,
                    Some(true) => {}
                }
            }
        }
    }
    let Some(first) = plain.events.iter().position(|event| matches!(event.op, Op::Graph(_))) else { return Ok(true) };
    refuse(&mut plain, first, (0, u16::MAX, 2), true);
    Ok(run(&plain)?.is_some())
}
