//! Passes that take events away. What depended on them goes too, when the problem repairs the proposal.

use std::ops::Range;

use foldhash::HashSet;
use lmatrace::{Call, Event, Op, Trace, Verb};

use crate::Problem;
use crate::edit::{distinct, indices, remove_at};

/// Removes other processes, and all events after the failure.
pub fn beyond_failure(problem: &mut Problem<'_>) {
    let process = problem.failure().process;
    if let Some(event) = problem.failure().event {
        // The other side of a race, or the end of a cycle, can lie a little later in the file.
        problem.first_of(&[0, 16, 4096], |trace, slack| trace.events.truncate(event as usize + slack));
    }
    problem.attempt(|trace| trace.events.retain(|event| event.process == process && !event.op.is_process_wide()));
}

/// Tries only the events since the last barrier before the failure. For a leak in a steady cycle they are enough.
pub fn earlier_phases(problem: &mut Problem<'_>) {
    let Some(failed) = problem.failure().event else { return };
    problem.attempt(|trace| {
        let mut before = trace.events.iter().take((failed as usize).saturating_sub(1));
        if let Some(start @ 1..) = before.rposition(|event| event.op.is_barrier()) {
            // The first thread is the main one.
            let kept = usize::from(matches!(trace.events[0].op, Op::Attach | Op::Call(Call { verb: Verb::Init, .. })));
            trace.events.drain(kept..start);
        }
    });
}

/// Tries only the objects that the finding names, alone or with those of a similar size.
pub fn unrelated_objects(problem: &mut Problem<'_>) {
    let named = problem.failure().objects.clone();
    let is_named = |event: &Event| event.op.object().is_some_and(|object| named.contains(&object));
    let sizes =
        distinct(problem.best().events.iter().filter(|event| is_named(event)).filter_map(|event| event.op.size()));
    problem.first_of(&[None, Some(0), Some(8), Some(1)], |trace, &share| {
        let is_near = |size: u64, share: u64| {
            sizes.iter().any(|&named| named.abs_diff(size) <= named.checked_div(share).unwrap_or(0))
        };
        let is_alike = |event: &Event| event.op.size().zip(share).is_some_and(|(size, share)| is_near(size, share));
        let kept = trace.events.iter().filter(|event| is_named(event) || is_alike(event));
        let kept: HashSet<_> = kept.filter_map(|event| event.op.object()).collect();
        trace.events.retain(|event| event.op.object().is_none_or(|object| kept.contains(&object)));
    });
}

/// Removes every event of one kind.
pub fn kinds(problem: &mut Problem<'_>) {
    let function = |op: Op| if let Op::Call(call) = op { Some(call.function) } else { None };
    let kind = |op: Op| (op.name(), function(op), op.failed(), op.align().is_some(), op.object().is_some());
    let kinds = distinct(problem.best().events.iter().map(|event| kind(event.op)));
    problem.each_of(&kinds, |trace, &gone| trace.events.retain(|event| kind(event.op) != gone));
}

/// Removes every object of one order of magnitude, and then every object of one size.
pub fn shapes(problem: &mut Problem<'_>) {
    const MOST_SIZES: usize = 64;
    for shape in [|size: u64| size.leading_zeros().into(), |size: u64| size] {
        let shape = |event: &Event| event.op.size().filter(|_| event.op.creates()).map(shape);
        let shapes = distinct(problem.best().events.iter().filter_map(shape));
        if shapes.len() <= MOST_SIZES {
            problem.each_of(&shapes, |trace, &gone| trace.events.retain(|event| shape(event) != Some(gone)));
        }
    }
}

/// Removes the events between two barriers.
pub fn phases(problem: &mut Problem<'_>) {
    let barriers = |trace: &Trace| trace.events.iter().filter(|event| event.op.is_barrier()).count();
    if barriers(problem.best()) > 0 {
        stretches(
            problem,
            |trace| barriers(trace) + 1,
            |trace, gone| {
                let mut phase = 0;
                trace.events.retain(|event| {
                    phase += usize::from(event.op.is_barrier());
                    event.op.is_barrier() || !gone.contains(&phase)
                });
            },
        );
    }
}

/// Removes objects with all of their events, in order of creation and then in order of size.
pub fn objects(problem: &mut Problem<'_>) {
    let creations = |trace: &Trace| trace.events.iter().filter(|event| event.op.creates()).count();
    for by_size in [false, true] {
        stretches(problem, creations, |trace, gone| {
            let mut order = indices(trace, |op| op.creates());
            if by_size {
                order.sort_by_key(|&index| trace.events[index].op.size());
            }
            remove_at(trace, &order[gone.clone()]);
        });
    }
}

/// Removes the objects that live for the shortest time. They are most of a program's, and mostly leave its heap as it was.
pub fn brief_objects(problem: &mut Problem<'_>) {
    for shift in
        [2, 5, 8, 11, 14].into_iter().filter(|shift| 4 << shift < problem.best().events.len()).collect::<Vec<_>>()
    {
        problem.attempt(|trace| {
            let mut created = foldhash::HashMap::default();
            let mut gone = Vec::new();
            for (index, Event { op, .. }) in trace.events.iter().enumerate() {
                if op.creates() {
                    created.insert(op.object(), index);
                } else if op.frees() {
                    gone.extend(created.remove(&op.object()).filter(|start| index - start <= 1 << shift));
                }
            }
            remove_at(trace, &gone);
        });
    }
}

/// Removes events that create no object, such as frees, reallocs and preemptions.
pub fn events(problem: &mut Problem<'_>) {
    among(problem, |op| !op.creates());
}

/// Removes a heap or a mark, and keeps the objects that were made in it.
pub fn heaps_and_marks(problem: &mut Problem<'_>) {
    const MOST: usize = 32;
    let is_start = |op: Op| matches!(op, Op::Call(Call { verb: Verb::HeapNew | Verb::Mark, .. }));
    let starts: Vec<_> = indices(problem.best(), is_start).into_iter().rev().take(MOST).collect();
    problem.each_of(&starts, |trace, &start| {
        let Some(Op::Call(first)) = trace.events.get(start).map(|event| event.op).filter(|&op| is_start(op)) else {
            return;
        };
        let earlier = trace.events[..start].iter().rev().find_map(|event| match event.op {
            Op::Call(call) if call.verb == Verb::HeapNew && event.thread == trace.events[start].thread => {
                Some(call.heap)
            }
            _ => None,
        });
        let (mut gone, mut depth) = (vec![start], 1);
        for (index, event) in trace.events.iter_mut().enumerate().skip(start + 1) {
            let Op::Call(call) = &mut event.op else { continue };
            match call.verb {
                _ if call.heap != first.heap => {}
                // Its calls go to the thread's previous heap.
                _ if first.verb == Verb::HeapNew => call.heap = earlier.unwrap_or(call.heap),
                Verb::Mark => depth += 1,
                Verb::Rewind if usize::from(call.count) < depth => depth -= usize::from(call.count),
                Verb::Rewind => {
                    call.count -= 1;
                    gone.extend((call.count == 0).then_some(index));
                    break;
                }
                _ => {}
            }
        }
        remove_at(trace, &gone);
    });
}

/// Removes stretches of the events that `is_wanted`.
pub fn among(problem: &mut Problem<'_>, is_wanted: fn(Op) -> bool) {
    let count = |trace: &Trace| indices(trace, is_wanted).len();
    stretches(problem, count, |trace, gone| remove_at(trace, &indices(trace, is_wanted)[gone.clone()]));
}

/// Removes stretches of whatever `count` counts, from the back, at lengths that halve down to one.
pub fn stretches(
    problem: &mut Problem<'_>,
    count: impl Fn(&Trace) -> usize,
    remove: impl Fn(&mut Trace, &Range<usize>) + Sync,
) {
    /// If this many stretches in a row are all needed, the failure needs many calls, and shorter ones would only cost time.
    const PATIENCE: usize = 200;
    let mut length = count(problem.best()).next_power_of_two();
    while length > 0 && !problem.is_over() {
        let mut end = count(problem.best());
        let mut is_fruitful = false;
        while end > 0 {
            let ends = (1..=end).rev().step_by(length).take(PATIENCE);
            let choices: Vec<_> = ends.map(|end| end.saturating_sub(length)..end).collect();
            match problem.first_of(&choices, &remove) {
                Some(index) => (end, is_fruitful) = (choices[index].start.min(count(problem.best())), true),
                None if choices.len() == PATIENCE && !is_fruitful => return,
                None => end = choices.last().map_or(0, |last| last.start),
            }
        }
        length /= 2;
    }
}
