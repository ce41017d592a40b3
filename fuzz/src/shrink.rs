//! Runs the minimizer on a failing trace. For a race it also searches for a schedule, and anneals the result.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use lma_minimizer::race::{self, FEW_CALLS, FEW_THREADS, Race, is_preempted};
use lma_minimizer::{Failure, Problem, Rate, threads};
use lma_replayer::{Exploration, Finding, Kind, Observed, Options, Replayer};
use lmatrace::{At, Concurrency, Header, Op, Trace};
use rayon::prelude::*;

use crate::confirm::{LIGHT_BYTES, Reduced, is_racy};
use crate::generate::contention::{Contention, Features, large_size};

/// Work is counted in events, and starting a worker takes as long as this many.
const WORK_OF_A_RUN: usize = 300;
/// After this much work, removing events has mostly done what it can for a race.
const WORK_BEFORE_ANNEALING: usize = 150_000;
/// Spent on finding a schedule for a race that free-running threads have shown.
const WORK_OF_SCHEDULING: usize = 300_000;

/// Whether a finding is so short that reducing it further is not worth the time.
pub fn is_short_enough(calls: u64, threads: usize) -> bool {
    calls <= 5 && threads <= FEW_THREADS
}

fn failure(finding: &Finding) -> Failure {
    Failure { process: finding.process, event: finding.event, objects: finding.objects.clone() }
}

struct Shrinker<'a> {
    found: &'a Reduced,
    replayer: &'a Replayer,
    go_on: &'a (dyn Fn(&Trace) -> bool + Sync),
    options: Options,
    /// A misalignment that shows in any address layout must not be reduced to one that shows only in the lab's.
    stays_robust: bool,
}

/// The result is not confirmed. `go_on` sees the best trace so far, and can end the reduction.
pub fn shrink(found: &Reduced, replayer: &Replayer, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Trace {
    let mut shrinker = Shrinker::new(found, replayer, go_on);
    let robust = shrinker.robust_misalignment();
    shrinker.stays_robust = robust.is_some();
    // Removals are slow while each needs many runs. A stored schedule may count points and events, which any edit shifts.
    let scheduled = match is_preempted(&found.trace) {
        true => shrinker.scheduled(&found.trace, None),
        false => found.is_flaky().then(|| shrinker.find_schedule(&found.trace)).flatten(),
    };
    let (trace, place) =
        scheduled.unwrap_or_else(|| (robust.unwrap_or_else(|| found.trace.clone()), failure(&found.finding)));
    let mut best = shrinker.minimize(trace, place, WORK_BEFORE_ANNEALING);
    if let Some((trace, place)) = shrinker.find_schedule(&best) {
        best = shrinker.minimize(trace, place, WORK_BEFORE_ANNEALING);
    }
    while is_preempted(&best) && go_on(&best) {
        if !is_short_enough(best.calls(), threads(&best).len()) {
            best = race::anneal(&best, &shrinker);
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
        let options = replayer.options().ignoring(&found.ignored);
        let (mut this, trace) = (Self { found, replayer, go_on, options, stays_robust: false }, &found.trace);
        // Hangs and leaks are judged on little evidence here, which is quick and can mislead. The result is confirmed in full.
        this.options.is_quick = matches!(found.finding.kind, Kind::Hang | Kind::Leak | Kind::MemoryKept);
        // Light checks are several times as fast. They are too coarse to follow damage to contents as blocks shrink.
        let light = Options { whole: LIGHT_BYTES, ..this.options.clone() };
        if found.finding.first_differing_byte.is_none() && this.failing(trace, &light).is_some() {
            this.options = light;
        }
        this
    }

    /// A form of the trace that is misaligned in every address layout. A block meets a small alignment by luck, and may
    /// or may not move when it grows a little, so the failing block's alignment is raised, and then its size too.
    fn robust_misalignment(&self) -> Option<Trace> {
        let Reduced { trace, finding, .. } = self.found;
        let failing = finding.event.filter(|_| finding.kind == Kind::Misaligned && !is_racy(trace))? as usize;
        let object = trace.events.get(failing.checked_sub(1)?)?.op.object();
        let raised = |(least_align, least_size): (u64, u64)| {
            let mut raised = trace.clone();
            for (event, number) in raised.events.iter_mut().zip(1..).filter(|(event, _)| event.op.object() == object) {
                let mut op = event.op;
                match &mut op {
                    Op::Alloc { align: align @ 1.., .. } => *align = least_align.max(*align),
                    Op::Realloc { size, .. } if number == failing => *size = least_size.max(*size),
                    _ => {}
                }
                event.op = self.replayer.candidate().contract.fit(op).unwrap_or(event.op);
            }
            raised
        };
        let mut forms = [(4096, 1 << 20), (4096, 0), (0, 0)].into_iter().map(raised);
        forms.find(|form| self.failing(form, &self.options).is_some() && self.is_robust(form))
    }

    fn failing(&self, trace: &Trace, options: &Options) -> Option<Observed> {
        let is_same = |finding: &Finding| finding.signature == self.found.finding.signature;
        self.replayer.observe(trace, options).ok().filter(|run| run.verdict.finding.as_ref().is_some_and(is_same))
    }

    fn explore(&self, trace: &Trace, exploration: Option<Exploration>) -> Option<Observed> {
        // Edits often make a race hang.
        let is_quick = self.options.is_quick || trace.header.concurrency == Concurrency::Controlled;
        self.failing(trace, &Options { exploration, is_quick, ..self.options.clone() })
    }

    fn is_robust(&self, trace: &Trace) -> bool {
        (1..=5).all(|shift| self.failing(trace, &Options { shift, ..self.options.clone() }).is_some())
    }

    /// The trace with the schedule of one failing run written into it, if it then fails again.
    fn scheduled(&self, trace: &Trace, exploration: Option<Exploration>) -> Option<(Trace, Failure)> {
        let scheduled = self.explore(trace, exploration)?.scheduled(trace);
        let finding = self.explore(&scheduled, None)?.verdict.finding?;
        Some((scheduled, failure(&finding)))
    }

    /// Looks for a schedule under which a trace of free-running threads fails every time.
    fn find_schedule(&self, trace: &Trace) -> Option<(Trace, Failure)> {
        // A controlled trace is not repeated, so it shows no leak.
        let is_leak = self.found.finding.kind == Kind::Leak;
        if !is_racy(trace) || is_leak || !self.replayer.candidate().is_controllable() {
            return None;
        }
        let header = Header { concurrency: Concurrency::Controlled, ..trace.header.clone() };
        let controlled = Trace { header, events: trace.events.clone() };
        let attempt = |seed| self.scheduled(&controlled, Some(Exploration::random(&mut Rng::with_seed(seed))));
        let seeds = 0..(WORK_OF_SCHEDULING / (WORK_OF_A_RUN + trace.events.len())) as u64;
        seeds.into_par_iter().filter(|_| (self.go_on)(trace)).find_map_any(attempt)
    }

    /// Runs the minimizer's passes. On a trace with preemptions, they end after so much work.
    fn minimize(&self, trace: Trace, place: Failure, most_for_a_race: usize) -> Trace {
        let work = AtomicUsize::new(0);
        let test = |trace: &Trace| {
            work.fetch_add(WORK_OF_A_RUN + trace.events.len(), Relaxed);
            let finding = self.explore(trace, None)?.verdict.finding;
            finding.as_ref().filter(|_| !self.stays_robust || self.is_robust(trace)).map(failure)
        };
        let go_on = |best: &Trace| (self.go_on)(best) && (work.load(Relaxed) < most_for_a_race || !is_preempted(best));
        let rate = match (is_racy(&self.found.trace), is_racy(&trace), self.found.rate) {
            (true, false, _) => Rate { failures: 1, runs: 1 },
            // A race that showed every time so far is still a race.
            (_, races, rate) => Rate { runs: rate.runs + u32::from(races), ..rate },
        };
        let mut problem = Problem::new(trace, place, rate, &test, &go_on);
        // With the smallest sizes, a leak would take the most rounds to show.
        problem.keeps_numbers = self.found.finding.kind == Kind::Leak;
        lma_minimizer::minimize(&mut problem);
        problem.best().clone()
    }
}

impl Race for Shrinker<'_> {
    fn replay(&self, trace: &Trace) -> Option<Trace> {
        Some(self.explore(trace, None)?.scheduled(trace))
    }

    /// With small blocks it can take hundreds of calls to fill the caches, and no edit changes the size, the number of
    /// calls and the schedule at once. So half of the new traces have a large size.
    fn try_another(&self, like: &Trace, rng: &mut Rng) -> Option<Trace> {
        /// With more locations than this, random preemptions at them are too unlikely to fit.
        const MOST_LOCATIONS: usize = 4;
        let own_size = rng.choice(like.sizes().collect::<Vec<_>>());
        let size = own_size.filter(|_| rng.bool()).unwrap_or_else(|| large_size(rng));
        let (generator, is_short) = (Contention::new(Features::of(like)), like.calls() <= FEW_CALLS / 2);
        let wants_rounds = rng.u8(..if is_short { 2 } else { 5 }) == 0;
        let trace = if wants_rounds { generator.short_rounds(&[size; 3], rng) } else { generator.waves(size, rng) };
        let trace = Trace { header: like.header.clone(), ..trace };

        let locations =
            like.ops().filter_map(|op| if let Op::Preempt { at: At::Location(at), .. } = op { Some(at) } else { None });
        let exploration = match rng.u8(..3) {
            0 if !is_short => Exploration::Swaps { seed: rng.u64(..) },
            // A short trace can only lose threads, and a form with fewer threads may need other preemptions.
            0 | 1 if is_short => Exploration::random(rng),
            _ => Exploration::focus(rng.u64(..), &rng.choose_multiple(locations, MOST_LOCATIONS)),
        };
        Some(self.explore(&trace, Some(exploration))?.scheduled(&trace))
    }

    fn go_on(&self, best: &Trace) -> bool {
        (self.go_on)(best)
    }
}
