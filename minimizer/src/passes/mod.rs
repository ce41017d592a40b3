//! The order in which reductions are tried. Each pass is a short function that only proposes.

mod graph;
mod merge;
mod options;
mod remove;
mod resample;
mod simplify;
mod threads;

use crate::Problem;
use resample::Resampler;

type Pass = fn(&mut Problem<'_>);

/// A few attempts each, which often leave next to nothing.
const SHORTCUTS: [Pass; 6] = [
    remove::beyond_failure,
    graph::plain_ways,
    options::remove,
    remove::earlier_phases,
    remove::unrelated_objects,
    merge::consolidate,
];
/// Cheap passes that remove much.
const COARSE: [Pass; 7] = [
    threads::serialise,
    threads::preemptions,
    remove::brief_objects,
    remove::kinds,
    threads::remove,
    remove::phases,
    simplify::all_calls,
];
const BULK: [Pass; 5] = [remove::objects, remove::events, remove::shapes, threads::merge, merge::halve_and_double];
/// A pass first gets the time of this many runs to take a tenth off the trace, so that none keeps a better one waiting.
const FIRST_PATIENCE: u64 = 48;
/// A trace with more calls than this is sampled between the passes too.
const LONG_CALLS: u64 = 5000;
/// If it is flaky, it is sampled only at the start, for the time of so many removals.
const FLAKY_PATIENCE: u64 = 3;
const MOST_FRUITLESS_RESTARTS: u32 = 3;

/// Reduces until no pass helps, or the problem is told to stop.
pub fn minimize(problem: &mut Problem<'_>) {
    let mut resampler = Resampler::new(problem);
    // A long history can fail by chance though the bug is no race. Each removal then takes many slow runs, while a sample
    // has a fixed order and takes one.
    if problem.is_flaky() && problem.best().calls() > LONG_CALLS {
        problem.with_patience(FLAKY_PATIENCE, |problem| resampler.shorten(problem));
        problem.reassess();
    }
    descend(problem, |problem| {
        if !problem.is_flaky() {
            resampler.shorten(problem);
        }
    });
    let mut fruitless = 0;
    while fruitless < MOST_FRUITLESS_RESTARTS
        && !problem.is_flaky()
        && let Some(is_simpler) = resampler.restart(problem, |other| descend(other, |_| ()))
    {
        fruitless = if is_simpler { 0 } else { fruitless + 1 };
    }
    problem.attempt(|trace| trace.renumber());
}

/// Runs the passes and `resample` in rounds, until none helps.
fn descend(problem: &mut Problem<'_>, mut resample: impl FnMut(&mut Problem<'_>)) {
    let mut fine = vec![remove::heaps_and_marks as Pass, merge::reallocs, merge::neighbours, simplify::each_call];
    if !problem.keeps_numbers {
        fine.extend([simplify::shared_sizes as Pass, threads::for_refills, simplify::numbers]);
    }
    let is_collector = problem.best().header.profile == lmatrace::Profile::Collector;
    if is_collector {
        fine.extend([graph::plain_events as Pass, graph::merge_objects, graph::remove_and_compensate]);
    }
    let last_resorts = match (is_collector, problem.keeps_numbers) {
        (true, _) => &[graph::remove_and_perturb as Pass][..],
        (_, true) => &[threads::redistribute as Pass, threads::idle_main],
        _ => &[merge::scale as Pass, threads::redistribute, threads::idle_main, merge::perturb],
    };
    let mut patience = FIRST_PATIENCE;
    loop {
        let (before, events) = (problem.cost(), problem.best().events.len());
        SHORTCUTS.iter().for_each(|pass| pass(problem));
        let mut is_cut_short = problem.with_patience(patience, &mut resample);
        for pass in COARSE.iter().chain(&BULK).chain(&fine) {
            let events = problem.best().events.len();
            is_cut_short |= problem.with_patience(patience, pass);
            // In a long history that resists removal, a sample is the likelier to fail and much the quicker to run.
            if problem.best().calls() > LONG_CALLS && has_gained_little(problem, events) {
                problem.with_patience(patience, &mut resample);
            }
        }
        for last_resort in last_resorts {
            if problem.cost() == before && !is_cut_short {
                last_resort(problem);
            }
        }
        if problem.cost() == before && !is_cut_short || problem.is_over() {
            return;
        }
        if has_gained_little(problem, events) {
            patience = patience.saturating_mul(3).min(u32::MAX.into());
        }
    }
}

/// Whether less than a quarter of so many events has gone.
fn has_gained_little(problem: &Problem<'_>, events: usize) -> bool {
    4 * problem.best().events.len() > 3 * events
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
