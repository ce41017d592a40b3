//! Reduces a race further than removals can, by simulated annealing over its calls and its schedule together.
//!
//! Removal soon ends where every call is needed to fill or empty some cache at the right moment. A random walk among
//! traces of about that length finds the edits that work only together, and a restart from a new trace may find a
//! shorter form of the race.

mod edits;

use std::hash::BuildHasher;

use fastrand::Rng;
use lmatrace::{Concurrency, Event, Op, Trace};
use rayon::prelude::*;

use crate::edit::threads;

/// A race with no more threads and calls than this is short enough, and annealing does not restart for it.
pub const FEW_THREADS: usize = 3;
pub const FEW_CALLS: u64 = 30;
/// In a longer trace, random edits too rarely hit what matters.
const MOST_EVENTS: usize = 300;
/// A random walk ends after this many runs for each event without finding a simpler trace.
const PATIENCE: usize = 20;
const MOST_FRUITLESS_WALKS: u32 = 16;
/// Runs spent on finding a trace to restart from.
const LEAST_RESTART_RUNS: usize = 400;
const MOST_RESTART_RUNS: usize = 2000;
/// An edit that adds this many calls is accepted with a probability of 1/e.
const TEMPERATURE: f64 = 1.5;
/// How many traces run in parallel. It is fixed, so that the result does not depend on the machine.
const WIDTH: usize = 6;

pub fn is_preempted(trace: &Trace) -> bool {
    trace.header.concurrency == Concurrency::Controlled && trace.ops().any(|op| matches!(op, Op::Preempt { .. }))
}

/// How hard a trace is for a person to follow, measured in calls. Each thread counts as ten, and having more than
/// `FEW_THREADS` adds twenty. Any other event but `resume`, and each use of another thread's block, counts as half.
pub fn complexity(trace: &Trace) -> f64 {
    let mut creators = foldhash::HashMap::default();
    let is_remote = |event: &&Event| {
        event.op.object().is_some_and(|object| *creators.entry(object).or_insert(event.thread) != event.thread)
    };
    let (threads, remote) = (threads(trace).len(), trace.events.iter().filter(is_remote).count());
    let events = trace.events.iter().filter(|event| event.op != Op::Resume).count();
    (10 * threads + if threads > FEW_THREADS { 20 } else { 0 }) as f64
        + (events + trace.calls() as usize + remote) as f64 / 2.0
}

/// Runs traces for [`anneal`]. Each method answers only for the failure that is being reduced, and then gives what ran:
/// the calls up to the failure, in their order and with the preemptions that took place.
pub trait Race: Sync {
    fn replay(&self, trace: &Trace) -> Option<Trace>;
    /// Whether it fails once more, in a run that is to be trusted.
    fn confirms(&self, trace: &Trace) -> bool;
    /// Runs a new short trace under a random schedule. Both may be modelled on the failing trace `like`.
    fn try_another(&self, like: &Trace, rng: &mut Rng) -> Option<Trace>;
    /// Is called with the best trace so far, and returns false to end the reduction.
    fn go_on(&self, best: &Trace) -> bool;
}

struct Annealer<'a> {
    race: &'a dyn Race,
    best: Trace,
    rng: Rng,
    latest_restart: Option<Trace>,
}

pub fn anneal(trace: &Trace, race: &dyn Race) -> Trace {
    let rng = Rng::with_seed(foldhash::fast::FixedState::default().hash_one(trace));
    let mut annealer = Annealer { race, best: trace.clone(), rng, latest_restart: None };
    annealer.walk(trace.clone());
    let is_short = |trace: &Trace| trace.calls() <= FEW_CALLS && threads(trace).len() <= FEW_THREADS;
    let mut fruitless = 0;
    while fruitless < MOST_FRUITLESS_WALKS && !is_short(&annealer.best) && race.go_on(&annealer.best) {
        let before = complexity(&annealer.best);
        let restart = (fruitless == 0 || annealer.latest_restart.is_some()).then(|| annealer.restart()).flatten();
        annealer.walk(restart.unwrap_or_else(|| annealer.best.clone()));
        // Where no new trace has ever failed, more walks would all start from the same place.
        let weight = if annealer.latest_restart.is_some() { 1 } else { MOST_FRUITLESS_WALKS / 3 };
        fruitless = if complexity(&annealer.best) < before { 0 } else { fruitless + weight };
    }
    annealer.best
}

fn simplest(traces: Vec<Trace>) -> Option<Trace> {
    traces.into_iter().min_by(|one, other| complexity(one).total_cmp(&complexity(other)))
}

impl Annealer<'_> {
    /// Makes a few attempts side by side, and gives the simplest trace that failed.
    fn attempt(&mut self, attempt: impl Fn(&mut Rng) -> Option<Trace> + Sync) -> Option<Trace> {
        let rngs: Vec<_> = (0..WIDTH).map(|_| self.rng.fork()).collect();
        let found = simplest(rngs.into_par_iter().filter_map(|mut rng| attempt(&mut rng)).collect())?;
        if complexity(&found) < complexity(&self.best) && self.race.confirms(&found) {
            self.best = found.clone();
        }
        Some(found)
    }

    fn walk(&mut self, mut start: Trace) {
        // Under the controlled scheduler the file's order makes these events unnecessary. One `attach` keeps the main
        // thread first through all edits.
        let (race, main) = (self.race, start.events[0].thread);
        let orders = |op| matches!(op, Op::Attach | Op::Barrier | Op::YieldHint { .. } | Op::Transfer { .. });
        start = race.replay(&start).unwrap_or(start);
        start.events.retain(|event| !orders(event.op));
        start.events.insert(0, Event::new(main, Op::Attach));
        start.repair();
        let Some(mut current) = race.replay(&start) else { return };
        let (mut least, mut idle_runs) = (complexity(&current), 0);
        while current.events.len() <= MOST_EVENTS
            && idle_runs < PATIENCE * current.events.len().clamp(20, 60)
            && race.go_on(&self.best)
        {
            let next = self.attempt(|rng| race.replay(&edits::edited(&current, rng)));
            let bearable = complexity(&current) - TEMPERATURE * self.rng.f64().ln();
            current = next.filter(|next| complexity(next) <= bearable).unwrap_or(current);
            idle_runs = if complexity(&current) < least { 0 } else { idle_runs + WIDTH };
            least = least.min(complexity(&current));
        }
    }

    /// The simplest of several new traces that fail, since a short form of the race is likelier in a short trace.
    fn restart(&mut self) -> Option<Trace> {
        let (race, mut found) = (self.race, Vec::new());
        for runs in (0..MOST_RESTART_RUNS).step_by(WIDTH) {
            if !race.go_on(&self.best) || !found.is_empty() && runs >= LEAST_RESTART_RUNS {
                break;
            }
            let like = self.latest_restart.clone().unwrap_or_else(|| self.best.clone());
            found.extend(self.attempt(|rng| race.try_another(&like, rng)));
            self.latest_restart = found.last().cloned().or(self.latest_restart.take());
        }
        simplest(found)
    }
}
