//! Passes over threads and schedules.

use lmatrace::{Concurrency, Event, Op, ThreadId, Trace};

use super::{distinct, remove};
use crate::Problem;

/// Pairs are tried only among this few threads.
const MOST_PAIRED: usize = 12;

fn threads(trace: &Trace) -> Vec<ThreadId> {
    distinct(trace.events.iter().map(|event| event.thread))
}

/// Gives the calls of each thread that `is_moved` to the thread `to`.
fn reassign(trace: &mut Trace, is_moved: impl Fn(ThreadId) -> bool, to: ThreadId) {
    // Without that event, the main thread might no longer come first.
    if let Some(first) = trace.events.first_mut().filter(|first| first.op == Op::Detach) {
        first.op = Op::Attach;
    }
    // The merged thread exits only if the last of them did.
    let is_merged = |event: &Event| is_moved(event.thread) || event.thread == to;
    let (last, mut index) = (trace.events.iter().rposition(is_merged), 0..);
    trace.events.retain(|event| match (index.next(), event.op) {
        (index, Op::Detach) => !is_merged(event) || index == last,
        (index, Op::Attach) => !is_moved(event.thread) || index == Some(0),
        _ => true,
    });
    for event in &mut trace.events {
        for thread in [Some(&mut event.thread), event.after.as_mut()].into_iter().flatten() {
            if is_moved(*thread) {
                *thread = to;
            }
        }
    }
}

/// Finds out whether the failure needs threads at all, and then whether it needs a race.
pub fn serialise(problem: &mut Problem<'_>) {
    let unschedule = |trace: &mut Trace, concurrency| {
        trace.header.concurrency = concurrency;
        trace.events.retain(|event| !matches!(event.op, Op::Preempt { .. }));
    };
    problem.attempt(|trace| {
        reassign(trace, |_| true, 0);
        unschedule(trace, Concurrency::Free);
    });
    if threads(problem.best()).len() > 1 {
        problem.attempt(|trace| unschedule(trace, Concurrency::Serial));
    }
    problem.reassess();
}

/// Comes early, since every change to the calls can put each remaining preemption in the wrong place.
pub fn preemptions(problem: &mut Problem<'_>) {
    let places = |trace: &Trace| {
        (0..trace.events.len())
            .filter(|&index| matches!(trace.events[index].op, Op::Preempt { .. }))
            .collect::<Vec<_>>()
    };
    remove::stretches(
        problem,
        |trace| places(trace).len(),
        |trace, gone| remove::remove_at(trace, &places(trace)[gone.clone()]),
    );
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

/// The first thread never exits. Where the others must, it has to stay, but it may not need any call.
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
    problem.each_of(&pairs, |trace, &(from, to)| reassign(trace, |thread| thread == from, to));
}

/// Shares one thread's calls among the others at random, where no single one of them can take them all.
pub fn deal_out(problem: &mut Problem<'_>) {
    const DEALS: u64 = 24;
    const MOST_EVENTS: usize = 100;
    let threads = threads(problem.best());
    if !(3..=MOST_PAIRED).contains(&threads.len()) || problem.best().events.len() > MOST_EVENTS || problem.is_flaky() {
        return;
    }
    let deals: Vec<_> = (0..DEALS).flat_map(|seed| threads.iter().map(move |&from| (seed, from))).collect();
    problem.first_of(&deals, |trace, &(seed, from)| {
        let (mut random, mut to) = (fastrand::Rng::with_seed(seed), from);
        trace.events.retain(|event| event.thread != from || !matches!(event.op, Op::Attach | Op::Detach));
        // Backwards, so that a preemption goes with its call.
        for event in trace.events.iter_mut().rev().filter(|event| event.thread == from) {
            let moves_on = !matches!(event.op, Op::Preempt { .. }) && random.u64(..=seed % 4) == 0;
            if moves_on || to == from {
                let others: Vec<_> = threads.iter().filter(|&&thread| thread != from).collect();
                to = *others[random.usize(..others.len())];
            }
            event.thread = to;
        }
    });
}
