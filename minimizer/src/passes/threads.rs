//! Passes over threads and schedules.

use std::ops::RangeInclusive;

use fastrand::Rng;
use foldhash::HashSet;
use lmatrace::{Concurrency, Event, Op, Profile, Trace};

use super::remove;
use crate::Problem;
use crate::edit::{few, indices, merge_threads, reassign, size_mut, threads, unschedule};

/// Pairs are tried only among this few threads.
const MOST_PAIRED: usize = 12;
/// Only a trace of this many calls, or one that has several threads anyway, is traded for one with up to so many threads.
const CALLS_FOR_THREADS: u64 = 100;
pub const MOST_THREADS: usize = 24;

/// A thread's first request fills its cache and its exit empties it, so a few threads can do the work of many calls.
pub fn may_add(trace: &Trace) -> bool {
    trace.calls() >= CALLS_FOR_THREADS || threads(trace).len() > 3
}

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
            let gone: HashSet<_> = threads(trace).drain(gone.clone()).collect();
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
        let (mut random, mut to) = (Rng::with_seed(seed), None);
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

/// Replaces the requests of a size that most calls have by a few, each on a thread of its own. How many it takes, and which of
/// those threads must exit, depends on the allocator's caches, so both are drawn at random.
pub fn for_refills(problem: &mut Problem<'_>) {
    const ATTEMPTS: u64 = 1200;
    const WORTHWHILE_CALLS: RangeInclusive<u64> = 11..=2000;
    let best = problem.best();
    let is_plain = best.header.profile == Profile::Manual && best.ops().all(|op| !op.is_scheduling());
    if !(is_plain && may_add(best) && WORTHWHILE_CALLS.contains(&best.calls())) || problem.is_flaky() {
        return;
    }
    let plain_size = |op: Op| op.size().filter(|_| op.creates() && op.align().is_none());
    let mut sizes: Vec<_> = best.ops().filter_map(plain_size).collect();
    sizes.sort_unstable();
    // A size that most calls have is the median.
    let Some(&median) = sizes.get(sizes.len() / 2) else { return };
    let alike = indices(best, |op| plain_size(op) == Some(median));
    if 2 * alike.len() as u64 > best.calls() {
        let seeds: Vec<_> = (0..ATTEMPTS).collect();
        problem.first_of(&seeds, |trace, &seed| spread(trace, &alike, &mut Rng::with_seed(seed)));
    }
}

/// `alike` are the indices of the requests.
fn spread(trace: &mut Trace, alike: &[usize], rng: &mut Rng) {
    // The last few stay, since they may be the ones that get the damaged blocks.
    let (replaced, _) = alike.split_at(alike.len() - rng.usize(..4));
    let (count, exits) = (few(rng, MOST_THREADS.min(replaced.len())).max(rng.usize(2..=8)), rng.usize(..4));
    // Fewer refills of larger blocks use up a span.
    if rng.bool() {
        let size = 16 * few(rng, 16) as u64;
        alike.iter().for_each(|&index| size_mut(&mut trace.events[index].op).into_iter().for_each(|it| *it = size));
    }
    let kept: HashSet<_> = (0..count).map(|step| replaced[step * replaced.len() / count]).collect();
    let (mut latest, mut running) = (threads(trace).into_iter().max().unwrap_or(0), Vec::new());
    for (index, event) in std::mem::take(&mut trace.events).into_iter().enumerate() {
        if index > 0 && kept.contains(&index) {
            latest += 1;
            running.push(latest);
            trace.events.push(Event::new(latest, event.op));
        } else if index == 0 || replaced.binary_search(&index).is_err() {
            trace.events.push(event);
        }
        // What they hold goes back once all have taken theirs.
        if replaced.last() == Some(&index) {
            let exiting = rng.choose_multiple(&running, exits);
            trace.events.extend(exiting.into_iter().map(|&thread| Event::new(thread, Op::Detach)));
        }
    }
    trace.header.concurrency = Concurrency::Serial;
}
