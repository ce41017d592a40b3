//! Reduces a race further than removals can, by simulated annealing over its calls and its schedule together.
//!
//! Removal soon ends where every call is needed to fill or empty some cache at the right moment. A walk among traces of
//! about that length finds the edits that work only together, and a fresh start may find a shorter form of the race.

mod edits;
mod script;

use std::cmp::Ordering;
use std::hash::BuildHasher;

use fastrand::Rng;
use lma_replayer::{Exploration, Observed};
use lmatrace::{Concurrency, Event, Op, Trace};
use rayon::prelude::*;

use crate::generate::skirmish::{self, Mix, Skirmish};
use script::Script;

/// A race within both of these gets no fresh start.
pub const FEW_THREADS: usize = 3;
const FEW_CALLS: u64 = 30;
/// In a longer trace, random edits too rarely hit what matters.
const MOST_LINES: usize = 300;
/// A walk ends after this many runs for each line without a gain.
const PATIENCE: usize = 20;
const MOST_FRUITLESS_WALKS: u32 = 16;
/// Runs spent on finding a fresh start.
const LEAST_SKETCHES: usize = 400;
const MOST_SKETCHES: usize = 2000;
/// A step that adds this many calls is taken one time in `e`.
const TEMPERATURE: f64 = 1.5;
/// With more sites than this, random preemptions at them are too unlikely to fit.
const MOST_SITES: usize = 4;
/// Runs at a time. It is fixed, so that the result does not depend on the machine.
const WIDTH: usize = 6;

pub fn is_preempted(trace: &Trace) -> bool {
    trace.header.concurrency == Concurrency::Controlled
        && trace.events.iter().any(|event| matches!(event.op, Op::Preempt { .. }))
}

pub fn threads(trace: &Trace) -> usize {
    trace.events.iter().map(|event| event.thread).collect::<foldhash::HashSet<_>>().len()
}

/// How much there is to follow in a trace. A thread counts as ten calls, and the first one too many as thirty. Any
/// other event, and each use of another thread's block, counts as half a call.
pub fn burden(trace: &Trace) -> f64 {
    let mut creators = foldhash::HashMap::default();
    let is_remote = |event: &&Event| {
        event.op.object().is_some_and(|object| *creators.entry(object).or_insert(event.thread) != event.thread)
    };
    let (threads, remote) = (threads(trace), trace.events.iter().filter(is_remote).count());
    (10 * threads + if threads > FEW_THREADS { 20 } else { 0 }) as f64
        + (trace.events.len() + trace.calls() as usize + remote) as f64 / 2.0
}

/// A random schedule for a race of which nothing is known.
pub fn any_exploration(rng: &mut Rng) -> Exploration {
    match (rng.u8(..5), rng.u64(..)) {
        (..2, seed) => Exploration::Convoys { seed, one_in: 8 << rng.u32(..7) },
        (_, seed) => Exploration::Sites { seed, one_in: 2 << rng.u32(..4) },
    }
}

/// A failing run.
#[derive(Clone)]
struct State {
    trace: Trace,
    script: Script,
    burden: f64,
    sites: Vec<u32>,
}

impl State {
    fn new(trace: &Trace, run: &Observed) -> Self {
        let mut reached = trace.clone();
        reached.events.truncate(run.observations.last().map_or(0, |last| last.event as usize));
        let (scheduled, script) = (run.scheduled(&reached), Script::of(trace, run));
        Self { burden: burden(&scheduled), trace: scheduled, script, sites: run.preempted_sites() }
    }

    fn by_burden(&self, other: &Self) -> Ordering {
        self.burden.total_cmp(&other.burden)
    }

    /// A short trace from nothing, in which the race may show again. Among small blocks it can take hundreds of calls
    /// to fill the caches, and no edit changes the size, the counts and the schedule at once.
    fn sketch(&self, rng: &mut Rng) -> Trace {
        let served = self.trace.events.iter().filter(|event| !event.op.failed());
        let own = rng.choice(served.filter_map(|event| event.op.size()).collect::<Vec<_>>());
        let size = own.filter(|_| rng.bool()).unwrap_or_else(|| skirmish::large_size(rng));
        let skirmish = Skirmish::new(Mix::of(&self.trace));
        let is_handful = rng.u8(..if self.trace.calls() <= FEW_CALLS / 2 { 2 } else { 5 }) == 0;
        let sketch = if is_handful { skirmish.handfuls(&[size; 3], rng) } else { skirmish.waves(size, rng) };
        Trace { header: self.trace.header.clone(), ..sketch }
    }

    /// A random schedule of the kind that made it fail.
    fn exploration(&self, rng: &mut Rng) -> Exploration {
        let seed = rng.u64(..);
        match rng.u8(..3) {
            // The compiler may have made other copies of lock-free code than those at which this run stopped.
            0 if self.trace.calls() > FEW_CALLS / 2 => Exploration::Swaps { seed },
            // What is left to gain is threads, and a form with fewer may stop elsewhere.
            0 | 1 if self.trace.calls() <= FEW_CALLS / 2 => any_exploration(rng),
            _ => Exploration::Focus { seed, sites: rng.choose_multiple(self.sites.iter().copied(), MOST_SITES) },
        }
    }
}

struct Annealer<'a> {
    failing: &'a (dyn Fn(&Trace, Option<Exploration>) -> Option<Observed> + Sync),
    go_on: &'a (dyn Fn(&Trace) -> bool + Sync),
    best: State,
    rng: Rng,
    latest_sketch: Option<State>,
}

/// `failing` runs a trace, and answers only for the same failure. `go_on` sees the best trace so far.
pub fn anneal(
    trace: &Trace,
    failing: &(dyn Fn(&Trace, Option<Exploration>) -> Option<Observed> + Sync),
    go_on: &(dyn Fn(&Trace) -> bool + Sync),
) -> Trace {
    let Some(run) = failing(trace, None) else { return trace.clone() };
    let best = State { trace: trace.clone(), burden: burden(trace), ..State::new(trace, &run) };
    let rng = Rng::with_seed(foldhash::fast::FixedState::default().hash_one(trace));
    let mut annealer = Annealer { failing, go_on, best, rng, latest_sketch: None };
    annealer.walk(annealer.best.clone());
    let mut fruitless = 0;
    while fruitless < MOST_FRUITLESS_WALKS && !annealer.is_short() && go_on(&annealer.best.trace) {
        let before = annealer.best.burden;
        let sketch = (fruitless == 0 || annealer.latest_sketch.is_some()).then(|| annealer.sketch()).flatten();
        let start = sketch.unwrap_or_else(|| annealer.best.clone());
        annealer.walk(start);
        // Where no sketch has ever failed, more walks would all start from the same place.
        let weight = if annealer.latest_sketch.is_some() { 1 } else { MOST_FRUITLESS_WALKS / 3 };
        fruitless = if annealer.best.burden < before { 0 } else { fruitless + weight };
    }
    annealer.best.trace
}

impl Annealer<'_> {
    fn is_short(&self) -> bool {
        self.best.trace.calls() <= FEW_CALLS && threads(&self.best.trace) <= FEW_THREADS
    }

    /// Runs a few proposals side by side, and gives the lightest that fails.
    fn lightest(&mut self, mut propose: impl FnMut(&mut Rng) -> (Trace, Exploration)) -> Option<State> {
        let (proposals, failing): (Vec<_>, _) = ((0..WIDTH).map(|_| propose(&mut self.rng)).collect(), self.failing);
        let run = |(trace, exploration): (Trace, _)| Some(State::new(&trace, &failing(&trace, Some(exploration))?));
        let failed: Vec<_> = proposals.into_par_iter().filter_map(run).collect();
        let lightest = failed.into_iter().min_by(State::by_burden)?;
        if lightest.burden < self.best.burden && failing(&lightest.trace, None).is_some() {
            self.best = lightest.clone();
        }
        Some(lightest)
    }

    fn walk(&mut self, mut current: State) {
        // A script stops each call only once, and the failure may need more.
        if (self.failing)(&current.script.trace(), Some(Exploration::Landmarks)).is_none() {
            return;
        }
        let (mut least, mut idle_runs) = (current.burden, 0);
        while current.script.lines.len() <= MOST_LINES
            && idle_runs < PATIENCE * current.script.lines.len().clamp(20, 60)
            && (self.go_on)(&self.best.trace)
        {
            let next = self.lightest(|rng| (current.script.edited(rng).trace(), Exploration::Landmarks));
            let bearable = current.burden - TEMPERATURE * self.rng.f64().ln();
            current = next.filter(|next| next.burden <= bearable).unwrap_or(current);
            (least, idle_runs) = if current.burden < least { (current.burden, 0) } else { (least, idle_runs + WIDTH) };
        }
    }

    /// The lightest of several that fail, since a short form of the race is likelier in a short trace.
    fn sketch(&mut self) -> Option<State> {
        let mut found = Vec::new();
        for runs in (0..MOST_SKETCHES).step_by(WIDTH) {
            if !(self.go_on)(&self.best.trace) || !found.is_empty() && runs >= LEAST_SKETCHES {
                break;
            }
            let like = self.latest_sketch.clone().unwrap_or_else(|| self.best.clone());
            let sketch = self.lightest(|rng| (like.sketch(rng), like.exploration(rng)));
            self.latest_sketch = sketch.clone().or(self.latest_sketch.take());
            found.extend(sketch);
        }
        found.into_iter().min_by(State::by_burden)
    }
}
