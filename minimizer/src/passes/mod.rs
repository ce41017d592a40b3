//! The order in which reductions are tried. Each pass is a short function that only proposes.

mod graph;
mod merge;
mod options;
mod remove;
mod simplify;
mod threads;

use crate::Problem;

/// Reduces until no pass helps, or the problem is told to stop. Cheap passes that remove much come first.
pub fn minimize(problem: &mut Problem<'_>) {
    let coarse = [
        remove::beyond_failure,
        graph::plain_ways,
        options::remove,
        remove::earlier_phases,
        remove::unrelated_objects,
        threads::serialise,
        threads::preemptions,
        remove::kinds,
        threads::remove,
        remove::phases,
        simplify::all_calls,
    ];
    let bulk = [remove::objects, remove::events, remove::shapes, threads::merge, merge::halve_and_double];
    let mut fine = vec![remove::heaps_and_marks, merge::reallocs, merge::neighbours, simplify::each_call];
    if !problem.keeps_numbers {
        fine.extend([simplify::shared_sizes, simplify::numbers]);
    }
    coarse.iter().for_each(|pass| pass(problem));
    loop {
        let before = problem.cost();
        bulk.iter().chain(&coarse).chain(&fine).for_each(|pass| pass(problem));
        if problem.best().header.profile == lmatrace::Profile::Collector {
            [graph::plain_events, graph::merge_objects, graph::remove_and_compensate]
                .iter()
                .for_each(|pass| pass(problem));
        } else {
            for last_resort in [merge::scale, threads::redistribute, threads::idle_main, merge::perturb] {
                if problem.cost() == before {
                    last_resort(problem);
                }
            }
        }
        if problem.cost() == before || problem.is_over() {
            break;
        }
    }
    problem.attempt(|trace| trace.renumber());
}

/// Plain delta debugging over events, for comparison. A proposal that is not valid as it stands counts as passing.
pub fn delta_debug(problem: &mut Problem<'_>) {
    let is_valid = |trace: &lmatrace::Trace| trace.validate().is_ok();
    let mut before = None;
    while before.replace(problem.cost()) != Some(problem.cost()) {
        remove::stretches(
            problem,
            |trace| trace.events.len(),
            |trace, stretch| {
                let removed: Vec<_> = trace.events.drain(stretch.clone()).collect();
                if !is_valid(trace) {
                    trace.events.splice(stretch.start..stretch.start, removed);
                }
            },
        );
    }
}
