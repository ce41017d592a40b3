//! Looks for the failure in short traces that are drawn at random from a long one.
//!
//! Removal stalls where each call shifts the addresses or the counts that the failure depends on. A few of the same
//! objects, perhaps with other sizes and with more calls after them, often fail in the same way by themselves.

use fastrand::Rng;
use foldhash::HashMap;
use lmatrace::{Concurrency, Event, Op, Profile, Trace};
use rayon::prelude::*;

use super::threads::{self, MOST_THREADS};
use crate::edit::{few, resize};
use crate::{Failure, Problem, continue_at_random};

/// The passes that edit single calls do well enough on a trace with no more than these.
const FEW_CALLS: u64 = 8;
const MOST_OBJECTS: usize = 4000;
/// Only samples with no more objects than this get larger sizes, up to so many bytes.
const MOST_ENLARGED: usize = 100;
const MOST_BYTES: u64 = 4 << 20;
/// So many of the events that have no object, such as faults and exits, go into a sample.
const MOST_OTHERS: usize = 32;
/// For each call of the best trace, and in all: how many samples may pass in a row before no more are drawn. A trace with
/// more calls gets one for each.
const SAMPLES_FOR_A_CALL: u64 = 40;
const MOST_SAMPLES: u64 = 3000;
/// How many samples run in parallel. It is fixed, so that the result does not depend on the machine.
const WIDTH: u64 = 8;

/// The objects of a trace's failing process.
struct Source {
    trace: Trace,
    /// The indices of each object's events, in order of creation.
    lives: Vec<Vec<usize>>,
    /// Indices into `lives`: all of them in order of size, and those that the failure names.
    by_size: Vec<usize>,
    named: Vec<usize>,
    others: Vec<usize>,
}

impl Source {
    fn of(problem: &Problem<'_>) -> Self {
        let (best, failure) = (problem.best(), problem.failure());
        let own = best.events.iter().filter(|event| event.process == failure.process && !event.op.is_process_wide());
        let events: Vec<_> = own.map(|&event| Event { process: 0, after: None, ..event }).collect();
        let (mut lives, mut others, mut latest) = (Vec::<Vec<usize>>::new(), Vec::new(), HashMap::default());
        for (index, Event { op, .. }) in events.iter().enumerate() {
            if op.creates() {
                latest.insert(op.object(), lives.len());
                lives.push(vec![index]);
            } else if let Some(&life) = latest.get(&op.object()).filter(|_| op.object().is_some()) {
                lives[life].push(index);
            } else {
                others.push(index);
            }
        }
        let mut by_size: Vec<_> = (0..lives.len()).collect();
        by_size.sort_by_key(|&life| events[lives[life][0]].op.size());
        let named = failure.objects.iter().filter_map(|&object| latest.get(&Some(object)).copied()).collect();
        Self { trace: Trace { header: best.header.clone(), events }, lives, by_size, named, others }
    }

    /// About `count` objects that are near each other in time or in size, often around one that the failure names.
    fn objects(&self, count: usize, rng: &mut Rng) -> Vec<usize> {
        let (all, is_by_size) = (self.lives.len(), rng.u8(..3) == 0);
        let width = (count * if rng.bool() { 1 } else { few(rng, all / count) }).min(all);
        let rank = |life: usize| if is_by_size { self.by_size.iter().position(|&it| it == life) } else { Some(life) };
        let near = rng.choice(&self.named).filter(|_| rng.bool()).and_then(|&life| rank(life));
        let start = near.map_or(rng.usize(..all), |near| near.saturating_sub(rng.usize(..width))).min(all - width);
        let count = count.min(width);
        let ranks = (0..count).map(|step| start + rng.usize(step * width / count..(step + 1) * width / count));
        ranks.map(|rank| if is_by_size { self.by_size[rank] } else { rank }).collect()
    }

    /// A valid trace with up to `most` of the objects.
    fn sample(&self, most: usize, may_add_threads: bool, rng: &mut Rng) -> Trace {
        let count = few(rng, most).max(few(rng, most));
        let mut lives = self.objects(count, rng);
        lives.extend(self.named.iter().filter(|_| rng.bool()));
        let mut kept: Vec<_> = lives.iter().flat_map(|&life| &self.lives[life]).copied().collect();
        let others = if self.others.len() > MOST_OTHERS && rng.bool() { 0 } else { MOST_OTHERS };
        kept.extend(rng.choose_multiple(&self.others, others).into_iter().filter(|_| rng.u8(..8) > 0));
        kept.sort_unstable();
        kept.dedup();
        let events = kept.into_iter().map(|index| self.trace.events[index]).collect();
        let mut trace = Trace { header: self.trace.header.clone(), events };

        let own_size = rng.choice(trace.sizes().collect::<Vec<_>>()).unwrap_or(0);
        let factor = 2 << rng.u32(..13);
        match rng.u8(..6) {
            0 => resize(&mut trace, |_| own_size),
            1..=3 if count <= MOST_ENLARGED => {
                resize(&mut trace, |size| size.max(size.saturating_mul(factor).min(MOST_BYTES)))
            }
            // Periodic work often takes the size classes in turn, so it gets to a small one in fewer calls.
            1 | 2 => {
                let smaller = 8 << rng.u32(..4);
                resize(&mut trace, |_| smaller)
            }
            _ => {}
        }
        if rng.u8(..4) > 0 {
            trace.events.retain(|event| !matches!(event.op, Op::Attach | Op::Detach));
            trace.events.iter_mut().for_each(|event| event.thread = 0);
        }
        let requests: Vec<_> = trace.ops().filter(Op::creates).collect();
        continue_at_random(&mut trace, &requests, rng.usize(..=4 * count.min(MOST_ENLARGED)), rng);
        let is_plain = trace.ops().all(|op| !matches!(op, Op::Call(_) | Op::Destructor { .. }));
        if may_add_threads && is_plain && count <= MOST_THREADS && rng.u8(..4) == 0 {
            spread_over_threads(&mut trace, rng);
        }
        if trace.header.concurrency != Concurrency::Controlled && crate::threads(&trace).len() > 1 {
            trace.header.concurrency = Concurrency::Serial;
        }
        trace.repair();
        trace
    }
}

/// Gives each of the first requests a thread of its own, and lets some of those exit.
fn spread_over_threads(trace: &mut Trace, rng: &mut Rng) {
    let (mut running, mut thread) = (Vec::new(), 0);
    let (exit_odds, threads) = (rng.u8(..5), rng.u32(2..=MOST_THREADS as u32));
    let requests: Vec<_> = trace.events.drain(..).filter(|event| event.op.creates()).take(3 * MOST_THREADS).collect();
    for event in requests {
        trace.events.push(Event { thread, ..event });
        // The last thread makes all the requests that are left.
        if thread + 1 < threads {
            running.extend((thread > 0).then_some(thread));
            thread += 1;
        }
        while !running.is_empty() && rng.u8(..12) < exit_odds {
            trace.events.push(Event::new(running.swap_remove(rng.usize(..running.len())), Op::Detach));
        }
    }
}

pub struct Resampler {
    /// The trace that the reduction began with still has the sizes that its passes have removed.
    original: Option<Source>,
    drawn: u64,
    /// Since the last one that failed, or since the best trace had twice as many calls.
    passed_in_a_row: u64,
    calls: u64,
}

impl Resampler {
    pub fn new(problem: &Problem<'_>) -> Self {
        let original = Self::applies_to(problem).then(|| Source::of(problem));
        Self { original, drawn: 0, passed_in_a_row: 0, calls: problem.best().calls() }
    }

    /// A sample would keep neither a steady cycle nor a schedule whole.
    fn applies_to(problem: &Problem<'_>) -> bool {
        let trace = problem.best();
        let is_plain = trace.ops().all(|op| op != Op::Snapshot && !op.is_scheduling());
        is_plain && trace.header.profile == Profile::Manual && trace.calls() > FEW_CALLS
    }

    /// Goes on from each failing sample that is shorter than the best trace.
    pub fn shorten(&mut self, problem: &mut Problem<'_>) {
        while let Some((trace, failure)) = self.next_failing(problem, problem.best().calls() as usize / 2) {
            if !problem.offer(trace, failure) {
                return;
            }
        }
    }

    /// Reduces a failing sample by itself, even a longer one, and says whether that has given a simpler trace.
    pub fn restart(&mut self, problem: &mut Problem<'_>, passes: fn(&mut Problem<'_>)) -> Option<bool> {
        let (trace, failure) = self.next_failing(problem, (problem.best().calls() as usize / 2).max(30))?;
        Some(problem.reduce_another(trace, failure, passes))
    }

    /// The shortest of the next few samples that fail, up to its failure.
    fn next_failing(&mut self, problem: &Problem<'_>, most_objects: usize) -> Option<(Trace, Failure)> {
        let calls = problem.best().calls();
        if 2 * calls <= self.calls {
            (self.calls, self.passed_in_a_row) = (calls, 0);
        }
        let is_hopeful =
            |passed| passed < (calls * SAMPLES_FOR_A_CALL).min(MOST_SAMPLES.max(calls)) && !problem.is_over();
        let best = (is_hopeful(self.passed_in_a_row) && Self::applies_to(problem)).then(|| Source::of(problem))?;
        let sources: Vec<_> = self.original.iter().chain([&best]).filter(|source| !source.lives.is_empty()).collect();
        let may_add_threads = threads::may_add(problem.best());
        let attempt = |seed| {
            let rng = &mut Rng::with_seed(seed);
            let mut trace = rng.choice(&sources)?.sample(most_objects.min(MOST_OBJECTS), may_add_threads, rng);
            let failure = problem.run(&trace)?;
            trace.events.truncate(failure.event.map_or(usize::MAX, |event| event as usize));
            let failure = problem.run(&trace)?;
            Some((trace, failure))
        };
        while is_hopeful(self.passed_in_a_row) {
            let failing: Vec<_> = (self.drawn..self.drawn + WIDTH).into_par_iter().filter_map(attempt).collect();
            (self.drawn, self.passed_in_a_row) = (self.drawn + WIDTH, self.passed_in_a_row + WIDTH);
            if let Some(shortest) = failing.into_iter().min_by_key(|(trace, _)| trace.calls()) {
                self.passed_in_a_row = 0;
                return Some(shortest);
            }
        }
        None
    }
}
