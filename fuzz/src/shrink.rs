//! Gives the minimizer its test, and takes a race through the steps that it needs besides.

use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lma_minimizer::{Failure, Problem, Rate};
use lma_replayer::{Exploration, Finding, Kind, Observed, Replayer, Watch};
use lmatrace::{Concurrency, Header, Trace};
use rayon::prelude::*;

use crate::Reduced;
use crate::race::{self, is_preempted};
use crate::reduce::needs_luck;
use crate::reschedule::Schedule;
use crate::search::LIGHT_BYTES;

/// Work is counted in events, and starting a worker takes as long as this many.
const WORK_OF_A_RUN: usize = 300;
/// Removals that can reduce a race at all have mostly done so by then.
const WORK_BEFORE_ANNEALING: usize = 150_000;
/// Spent on finding a schedule for a race that free-running threads have shown.
const WORK_OF_PINNING: usize = 300_000;

/// Such a finding is not worth more effort.
pub fn is_short_enough(calls: u64, threads: usize) -> bool {
    calls <= 5 && threads <= race::FEW_THREADS
}

fn failure(finding: &Finding) -> Failure {
    Failure { process: finding.process, event: finding.event, objects: finding.objects.clone(), revised: None }
}

struct Shrinker<'a> {
    found: &'a Reduced,
    replayer: &'a Replayer,
    go_on: &'a (dyn Fn(&Trace) -> bool + Sync),
    watch: Watch,
    /// A misalignment that shows in any address layout must not be reduced to one that shows only in the lab's.
    stays_robust: bool,
}

/// The result is not confirmed. `go_on` sees the best trace so far, and can end the reduction.
pub fn shrink(found: &Reduced, replayer: &Replayer, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Trace {
    let shrinker = Shrinker::new(found, replayer, go_on);
    // Removals are slow while each needs many runs.
    let mut best = match found.is_flaky().then(|| shrinker.pinned(&found.trace)).flatten() {
        Some(pinned) => shrinker.minimize(pinned, Failure::default(), WORK_BEFORE_ANNEALING),
        None => shrinker.minimize(found.trace.clone(), failure(&found.finding), WORK_BEFORE_ANNEALING),
    };
    if let Some(pinned) = shrinker.pinned(&best) {
        best = shrinker.minimize(pinned, Failure::default(), WORK_BEFORE_ANNEALING);
    }
    while is_preempted(&best) && go_on(&best) {
        if !is_short_enough(best.calls(), race::threads(&best)) {
            best = race::anneal(&best, &|trace, exploration| shrinker.explore(trace, exploration), go_on);
        }
        let annealed = best.calls();
        best = shrinker.minimize(best, Failure::default(), usize::MAX);
        // A trace that was too long to anneal may no longer be.
        if 2 * best.calls() >= annealed {
            break;
        }
    }
    best
}

impl<'a> Shrinker<'a> {
    fn new(found: &'a Reduced, replayer: &'a Replayer, go_on: &'a (dyn Fn(&Trace) -> bool + Sync)) -> Self {
        let watch = Watch { ignored: found.ignored.clone(), ..Watch::default() };
        let (mut this, trace) = (Self { found, replayer, go_on, watch, stays_robust: false }, &found.trace);
        // Haste makes hangs and leaks quick to reduce, and can mislead. The result is confirmed without it.
        this.watch.is_hasty = matches!(found.finding.kind, Kind::Hang | Kind::Leak);
        // Light checks are several times as fast. They are too coarse to follow damage to contents as blocks shrink.
        let light = Watch { whole: Some(LIGHT_BYTES), ..this.watch.clone() };
        if found.finding.first_differing_byte.is_none() && this.failing(trace, light.clone()).is_some() {
            this.watch = light;
        }
        this.stays_robust = found.finding.kind == Kind::Misaligned && !needs_luck(trace) && this.is_robust(trace);
        this
    }

    fn failing(&self, trace: &Trace, watch: Watch) -> Option<Observed> {
        let is_same = |finding: &Finding| finding.signature == self.found.finding.signature;
        self.replayer.observe(trace, watch).ok().filter(|run| run.verdict.finding.as_ref().is_some_and(is_same))
    }

    fn explore(&self, trace: &Trace, exploration: Option<Exploration>) -> Option<Observed> {
        // Edits often make a race hang.
        let is_hasty = self.watch.is_hasty || trace.header.concurrency == Concurrency::Controlled;
        self.failing(trace, Watch { exploration, is_hasty, ..self.watch.clone() })
    }

    fn is_robust(&self, trace: &Trace) -> bool {
        (1..=3).all(|shift| self.failing(trace, Watch { shift, ..self.watch.clone() }).is_some())
    }

    /// A schedule under which a trace that needed luck fails every time.
    fn pinned(&self, trace: &Trace) -> Option<Trace> {
        // A controlled trace is not repeated, so it shows no leak.
        let is_leak = self.found.finding.kind == Kind::Leak;
        if !needs_luck(trace) || is_leak || !self.replayer.candidate().is_controllable() {
            return None;
        }
        let header = Header { concurrency: Concurrency::Controlled, ..trace.header.clone() };
        let controlled = Trace { header, events: trace.events.clone() };
        let attempt = |seed| {
            let exploration = race::any_exploration(&mut fastrand::Rng::with_seed(seed));
            let scheduled = self.explore(&controlled, Some(exploration))?.scheduled(&controlled);
            self.explore(&scheduled, None).map(|_| scheduled)
        };
        let seeds = 0..(WORK_OF_PINNING / (WORK_OF_A_RUN + trace.events.len())) as u64;
        seeds.into_par_iter().filter(|_| (self.go_on)(trace)).find_map_any(attempt)
    }

    /// Runs the minimizer's passes. On a trace with preemptions, they end after so much work.
    fn minimize(&self, trace: Trace, place: Failure, most_for_a_race: usize) -> Trace {
        let schedule_of = |trace: &Trace| is_preempted(trace).then(|| Schedule::new(trace, self.explore(trace, None)));
        let (schedule, work) = (RwLock::new(schedule_of(&trace)), AtomicUsize::new(0));
        let test = |trace: &Trace| {
            work.fetch_add(WORK_OF_A_RUN + trace.events.len(), Relaxed);
            if let Some(run) = self.explore(trace, None) {
                let finding = run.verdict.finding.as_ref();
                return finding.filter(|_| !self.stays_robust || self.is_robust(trace)).map(failure);
            }
            let schedule = schedule.read().expect("nothing panics under it");
            let adapted = schedule.as_ref().filter(|_| is_preempted(trace))?.adapt(trace)?;
            let revised = Some(self.explore(&adapted, Some(Exploration::Landmarks))?.scheduled(&adapted));
            Some(Failure { revised, ..Failure::default() })
        };
        let go_on = |best: &Trace| {
            let is_stale = |schedule: &Option<Schedule>| schedule.as_ref().is_some_and(|known| known.of != *best);
            if is_stale(&schedule.read().expect("nothing panics under it")) {
                *schedule.write().expect("nothing panics under it") = schedule_of(best);
            }
            (self.go_on)(best) && (work.load(Relaxed) < most_for_a_race || !is_preempted(best))
        };
        let rate = match (needs_luck(&self.found.trace), needs_luck(&trace), self.found.rate) {
            (true, false, _) => Rate { failures: 1, runs: 1 },
            // A race that showed every time so far is still a race.
            (_, is_lucky, rate) => Rate { runs: rate.runs + u32::from(is_lucky), ..rate },
        };
        let mut problem = Problem::new(trace, place, rate, &test, &go_on);
        // With the smallest sizes, a leak would take the most rounds to show.
        problem.keeps_numbers = self.found.finding.kind == Kind::Leak;
        lma_minimizer::minimize(&mut problem);
        problem.best().clone()
    }
}
