//! Passes over threads and schedules.

use lmatrace::{Concurrency, Event, Op};

use super::remove;
use crate::Problem;
use crate::edit::{merge_threads, reassign, threads, unschedule};

/// Pairs are tried only among this few threads.
const MOST_PAIRED: usize = 12;

/// Finds out whether the failure needs threads at all, and then whether it needs a race.
pub fn serialise(problem: &mut Problem<'_>) {
    problem.attempt(|trace| {
        merge_threads(trace, |_| true, 0);
        unschedule(trace, || false);
        trace.header.concurrency = Concurrency::Free;
    });
    if threads(problem.best()).len() > 1 {
        problem.first_of(&[false, true], |trace, &is_late| unschedule(trace, || is_late));
    }
    problem.reassess();
}

/// Comes early, since a search leaves many preemptions of which the failure needs few.
pub fn preemptions(problem: &mut Problem<'_>) {
    remove::among(problem, |op| matches!(op, Op::Preempt { .. }));
}

pub fn remove(problem: &mut Problem<'_>) {
    remove::stretches(
        problem,
        |trace| threads(trace).len(),
        |trace, gone| {
            let gone: foldhash::HashSet<_> = threads(trace).drain(gone.clone()).collect();
            trace.events.retain(|event| !gone.contains(&event.thread));
        },
    );
}

/// Removes all calls of the main thread. That thread cannot exit, so a failure that needs thread exits cannot be merged
/// into it.
pub fn idle_main(problem: &mut Problem<'_>) {
    if let [main, _, ..] = threads(problem.best())[..] {
        problem.attempt(|trace| {
            trace.events.retain(|event| event.thread != main);
            trace.events.insert(0, Event::new(main, Op::Attach));
        });
    }
}

pub fn merge(problem: &mut Problem<'_>) {
    let threads = threads(problem.best());
    let targets = &threads[..threads.len().min(if threads.len() <= MOST_PAIRED { MOST_PAIRED } else { 1 })];
    let pairs: Vec<_> = threads
        .iter()
        .rev()
        .flat_map(|&from| targets.iter().map(move |&to| (from, to)))
        .filter(|(from, to)| from != to)
        .collect();
    problem.each_of(&pairs, |trace, &(from, to)| merge_threads(trace, |thread| thread == from, to));
}

/// Shares one thread's calls among the others at random, where no single one of them can take them all.
pub fn redistribute(problem: &mut Problem<'_>) {
    const SEEDS: u64 = 24;
    const MOST_EVENTS: usize = 100;
    let threads = threads(problem.best());
    if !(3..=MOST_PAIRED).contains(&threads.len()) || problem.best().events.len() > MOST_EVENTS || problem.is_flaky() {
        return;
    }
    let choices: Vec<_> = (0..SEEDS).flat_map(|seed| threads.iter().map(move |&from| (seed, from))).collect();
    problem.first_of(&choices, |trace, &(seed, from)| {
        let (mut random, mut to) = (fastrand::Rng::with_seed(seed), None);
        trace.events.retain(|event| event.thread != from || !matches!(event.op, Op::Attach | Op::Detach));
        let (events, others): (_, Vec<_>) = (trace.events.clone(), threads.iter().filter(|&&it| it != from).collect());
        reassign(trace, |index| {
            // A few calls in a row go to the same thread.
            if to.is_none() || events[index].thread == from && random.u64(..=seed % 4) == 0 {
                to = random.choice(&others).map(|&&thread| thread);
            }
            to.filter(|_| events[index].thread == from)
        });
    });
}
