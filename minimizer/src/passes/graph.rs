//! Passes over the events of a collector trace.

use fastrand::Rng;
use lmatrace::graph::{GraphOp, Hold, Layout, Refusal, WAYS, Work};
use lmatrace::{Event, ObjectId, Op, Profile, Trace};

use crate::Problem;

/// Passes that try pairs of events wait until the trace is this short.
const SHORT: usize = 120;

fn ops(trace: &mut Trace) -> impl Iterator<Item = &mut GraphOp> {
    trace.events.iter_mut().filter_map(|Event { op, .. }| if let Op::Graph(op) = op { Some(op) } else { None })
}

/// Empty for a long trace, and for one of another profile.
fn short_ops(problem: &Problem<'_>) -> Vec<(usize, GraphOp)> {
    let ops = problem.best().ops().enumerate().take_while(|_| problem.best().events.len() <= SHORT);
    ops.filter_map(|(index, op)| if let Op::Graph(op) = op { Some((index, op)) } else { None }).collect()
}

/// Returns every simpler variant of an event, the simplest first.
fn plainer(op: GraphOp) -> Vec<GraphOp> {
    let mut choices = match op {
        GraphOp::New { object, layout, rooted } => {
            let slots = [0, 1, 2, layout.slots / 2].map(|slots| Layout { slots: slots.min(layout.slots), ..layout });
            let sizes = [0, 1, 8].map(|size| Layout { size: size.min(layout.size), ..layout });
            let forms = (0..layout.form.min(32)).map(|form| Layout { form, ..layout });
            let layouts = [Layout { hold: Hold::Strong, ..layout }].into_iter().chain(slots).chain(sizes).chain(forms);
            layouts.map(|layout| GraphOp::New { object, layout, rooted }).collect()
        }
        GraphOp::Init { object, slot, target } => vec![GraphOp::Store { object, slot, target, way: 0 }],
        GraphOp::Store { object, target, way, .. } => {
            [0, 1].map(|slot| GraphOp::Store { object, slot, target, way }).into()
        }
        GraphOp::Copy { object, slot, source, from, count } => {
            let single = |offset| GraphOp::Copy { object, slot: slot + offset, source, from: from + offset, count: 1 };
            (0..count.min(8)).map(single).collect()
        }
        GraphOp::Borrow { object } | GraphOp::Publish { object } => vec![GraphOp::Root { object, way: 0 }],
        GraphOp::Finalizer { object, way, .. } => vec![GraphOp::Finalizer { object, resurrects: false, way }],
        GraphOp::Refuse { refusal, lasting } => {
            let single = (0..32).map(|skip| (Refusal { skip, count: 1, every: 1 }, false));
            let shorter = [(refusal, false), (Refusal { count: 2, ..refusal }, lasting)];
            single.chain(shorter).map(|(refusal, lasting)| GraphOp::Refuse { refusal, lasting }).collect()
        }
        GraphOp::Tune { parameter, .. } => vec![GraphOp::Tune { parameter, value: 1 }],
        GraphOp::Collect { work, steps } => {
            let fewer = (u32::from(work == Work::Mark)..steps.min(32)).chain([steps / 2]);
            fewer.map(|steps| GraphOp::Collect { work, steps }).collect()
        }
        _ => Vec::new(),
    };
    choices.insert(0, op.with_way(0));
    choices.retain(|&choice| choice != op);
    choices
}

/// Makes all events of one way plain at once, and then all objects. A way can take steps of the collector and make
/// garbage, so what is left is easier to reduce.
pub fn plain_ways(problem: &mut Problem<'_>) {
    if problem.best().header.profile != Profile::Collector {
        return;
    }
    problem.attempt(|trace| ops(trace).for_each(|op| *op = op.with_way(0)));
    problem.each_of(&(1..WAYS).collect::<Vec<_>>(), |trace, &way| {
        ops(trace).filter(|op| op.way() == way).for_each(|op| *op = op.with_way(0));
    });
    let plain: [fn(&mut Layout); 3] = [|it| it.form = 0, |it| it.size = 0, |it| it.hold = Hold::Strong];
    problem.each_of(&plain, |trace, make_plain| {
        for op in ops(trace) {
            if let GraphOp::New { layout, .. } = op {
                make_plain(layout);
            }
        }
    });
}

pub fn plain_events(problem: &mut Problem<'_>) {
    remove_and_retime(problem);
    let each =
        short_ops(problem).into_iter().flat_map(|(index, op)| plainer(op).into_iter().map(move |to| (index, op, to)));
    problem.each_of(&each.collect::<Vec<_>>(), |trace, &(index, from, to)| {
        if let Some(event) = trace.events.get_mut(index).filter(|event| event.op == Op::Graph(from)) {
            event.op = Op::Graph(to);
        }
    });
}

/// Removes events, and tries each number of steps for a `mark` near them. An incremental collector takes a step for each
/// object, so the removal of one shifts all later phases.
fn remove_and_retime(problem: &mut Problem<'_>) {
    const MOST_SHIFT: i32 = 6;
    let steps_of = |op| if let GraphOp::Collect { work: Work::Mark, steps } = op { Some(steps) } else { None };
    loop {
        let all = short_ops(problem);
        let marks: Vec<_> = all.iter().filter_map(|&(index, op)| Some((index, steps_of(op)?))).collect();
        let merges = marks.windows(2).flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[0])]);
        let merges = merges.map(|((gone, more), (kept, steps))| (gone, kept, steps.saturating_add(more)));
        let removals = all.iter().filter(|(_, op)| matches!(op, GraphOp::New { .. })).flat_map(|&(gone, _)| {
            let later = marks.iter().filter(move |mark| mark.0 > gone).take(2);
            later.flat_map(move |&(kept, steps)| {
                (1..=MOST_SHIFT).map(move |shift| (gone, kept, steps.saturating_add_signed(-shift).max(1)))
            })
        });
        let found = problem.first_of(&merges.chain(removals).collect::<Vec<_>>(), |trace, &(gone, kept, steps)| {
            trace.events[kept].op = Op::Graph(GraphOp::Collect { work: Work::Mark, steps });
            trace.events.remove(gone);
        });
        if found.is_none() {
            return;
        }
    }
}

/// Replaces one object by another throughout, which shortens a path. The one that stays gets as many slots as either
/// had.
pub fn merge_objects(problem: &mut Problem<'_>) {
    let slots_of =
        |(_, op)| if let GraphOp::New { object, layout, .. } = op { Some((object, layout.slots)) } else { None };
    let objects: Vec<(ObjectId, u16)> = short_ops(problem).into_iter().filter_map(slots_of).collect();
    let pairs = objects
        .iter()
        .flat_map(|&one| objects.iter().map(move |&other| (one, other)))
        .filter(|(one, other)| one != other);
    problem.each_of(&pairs.collect::<Vec<_>>(), |trace, &((gone, slots), (kept, _))| {
        trace.events.retain(|event| !(event.op.creates() && event.op.object() == Some(gone)));
        let rename =
            |object: Option<&mut ObjectId>| object.filter(|it| **it == gone).into_iter().for_each(|it| *it = kept);
        for op in ops(trace) {
            rename(op.object_mut());
            rename(op.other_mut());
            if let GraphOp::New { object, layout, .. } = op
                && *object == kept
            {
                layout.slots = layout.slots.max(slots);
            }
        }
    });
}

/// Removes an event while it changes another to make up for that: an object starts as a root, a copy reads from
/// elsewhere, or the collector takes other steps.
pub fn remove_and_compensate(problem: &mut Problem<'_>) {
    let substitutes = |op| match op {
        GraphOp::New { object, layout, rooted } => vec![GraphOp::New { object, layout, rooted: !rooted }],
        GraphOp::Collect { work: Work::Mark, steps } => {
            let near = [-2, -1, 1, 2, 4, 8, 16].map(|more| steps.saturating_add_signed(more).max(1));
            near.map(|steps| GraphOp::Collect { work: Work::Mark, steps }).into()
        }
        GraphOp::Copy { object, slot, source, from, count } => {
            let stores =
                (slot..slot + count.min(4)).map(|slot| GraphOp::Store { object, slot, target: source, way: 0 });
            stores.chain((0..from.min(4)).map(|from| GraphOp::Copy { object, slot, source, from, count })).collect()
        }
        GraphOp::Collect { .. } => [Work::Start, Work::Finish, Work::Minor, Work::Full].map(GraphOp::collect).into(),
        _ => Vec::new(),
    };
    while problem.best().events.len() <= SHORT / 2 {
        let all = short_ops(problem);
        let changes = all.iter().flat_map(|&(index, op)| substitutes(op).into_iter().map(move |to| (index, to)));
        let choices: Vec<_> = changes.flat_map(|change| all.iter().map(move |&(gone, _)| (change, gone))).collect();
        let found = problem.first_of(&choices, |trace, &((index, to), gone)| {
            trace.events[index].op = Op::Graph(to);
            trace.events.remove(gone);
        });
        if found.is_none() {
            return;
        }
    }
}

/// Gives one of an event's numbers a random value.
fn perturbed(op: GraphOp, rng: &mut Rng) -> GraphOp {
    match op {
        GraphOp::Tune { parameter, .. } => GraphOp::Tune { parameter, value: rng.u8(1..) },
        GraphOp::Refuse { refusal, lasting } => GraphOp::Refuse {
            refusal: Refusal { skip: rng.u32(..=refusal.skip.saturating_add(16)), ..refusal },
            lasting,
        },
        GraphOp::Collect { work: Work::Mark, steps } => {
            GraphOp::Collect { work: Work::Mark, steps: rng.u32(1..=steps.saturating_add(16)) }
        }
        GraphOp::New { object, layout, rooted } if rng.bool() => {
            let (form, size) = if rng.bool() { (rng.u8(..), layout.size) } else { (layout.form, rng.u32(..200)) };
            GraphOp::New { object, layout: Layout { form, size, ..layout }, rooted }
        }
        _ => op.with_way(rng.u8(..WAYS)),
    }
}

/// Removes a stretch while it changes a few other events at random. Where the collector runs of its own accord, many events
/// only fill the heap or bring a cycle to the right phase, and another speed or a longer way can take their place.
pub fn remove_and_perturb(problem: &mut Problem<'_>) {
    const TRIES: usize = 3000;
    const FEW_EVENTS: usize = 20;
    while (FEW_EVENTS..=SHORT).contains(&problem.best().events.len()) {
        let seeds: Vec<_> = (problem.runs()..).take(TRIES).collect();
        let found = problem.first_of(&seeds, |trace, &seed| {
            let (rng, length) = (&mut Rng::with_seed(seed), trace.events.len());
            let most = length >> rng.u32(1..=3);
            let count = rng.usize(1..=most);
            let start = rng.usize(..length - count);
            trace.events.drain(start..start + count);
            let sets_pace =
                |op: &GraphOp| matches!(op, GraphOp::Tune { .. } | GraphOp::Refuse { .. } | GraphOp::Collect { .. });
            for op in ops(trace) {
                if rng.usize(..if sets_pace(op) { 3 } else { length / 2 }) == 0 {
                    *op = perturbed(*op, rng);
                }
            }
        });
        if found.is_none() {
            return;
        }
    }
}
