//! Runs the minimizer on a failing trace. For a race it also searches for a schedule, and anneals the result.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use lma_minimizer::race::{self, FEW_CALLS, FEW_THREADS, Race, is_preempted};
use lma_minimizer::{Failure, Problem, Rate, WORK_OF_A_RUN, threads};
use lma_replayer::{Exploration, Finding, Kind, Observed, Options, Replayer};
use lmatrace::{Concurrency, Header, Op, Trace};
use rayon::prelude::*;

use crate::cause::is_damage;
use crate::confirm::{LIGHT_BYTES, Reduced, is_racy, serial};
use crate::generate::contention::{Contention, Features, large_size};
use crate::layouts::Layouts;
use crate::narrow;

/// After this much work, removing events has mostly done what it can for a race.
const WORK_BEFORE_ANNEALING: usize = 150_000;
/// Spent on finding a schedule for a race that free-running threads have shown.
const WORK_OF_SCHEDULING: usize = 300_000;
const NARROWING_ATTEMPTS: u32 = 500;
/// A failure ends its worker, and one that can be reset is slow to start. So resets wait for this many passes in a row.
const PASSES_BEFORE_RESETS: usize = 6;
/// A longer trace is tried under fewer address layouts.
const SHORT_EVENTS: usize = 100;

/// Whether a finding is so short that reducing it further is not worth the time.
pub fn is_short_enough(calls: u64, threads: usize) -> bool {
    calls <= 5 && threads <= FEW_THREADS
}

fn failure(finding: &Finding) -> Failure {
    Failure { process: finding.process, event: finding.event, objects: finding.objects.clone() }
}

type Test<'a> = &'a (dyn Fn(&Trace) -> Option<Failure> + Sync);
type GoOn<'a> = &'a (dyn Fn(&Trace) -> bool + Sync);

const ALWAYS: Rate = Rate { failures: 1, runs: 1 };

/// What an attempt must show.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    SameSignature,
    AnyDamage,
}

impl Goal {
    pub fn is_met(self, original: &Finding, finding: &Finding) -> bool {
        // Each run of a hang would take the whole timeout to confirm.
        let is_other_damage = is_damage(finding.kind) && finding.kind != Kind::Hang;
        finding.signature == original.signature || self == Self::AnyDamage && is_other_damage
    }
}

struct Shrinker<'a> {
    found: &'a Reduced,
    goal: Goal,
    replayer: &'a Replayer,
    go_on: GoOn<'a>,
    options: Options,
    passes_in_a_row: AtomicUsize,
}

/// The result is not confirmed. `go_on` sees the best trace so far, and can end the reduction.
pub fn shrink(found: &Reduced, goal: Goal, replayer: &Replayer, go_on: GoOn<'_>) -> Trace {
    if !go_on(&found.trace) {
        return found.trace.clone();
    }
    let shrinker = Shrinker::new(found, goal, replayer, go_on);
    // Removals are slow while each needs many runs. A stored schedule may count points and events, which any edit shifts.
    let repeatable = match is_preempted(&found.trace) {
        true => shrinker.scheduled(&found.trace, None).map(|scheduled| shrinker.narrowed(scheduled)),
        false => shrinker.serial().or_else(|| found.is_flaky().then(|| shrinker.find_schedule(&found.trace))?),
    };
    let (trace, place) = repeatable.unwrap_or_else(|| (found.trace.clone(), failure(&found.finding)));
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
    fn new(found: &'a Reduced, goal: Goal, replayer: &'a Replayer, go_on: GoOn<'a>) -> Self {
        let options = replayer.options().ignoring(&found.ignored);
        let mut this = Self { found, goal, replayer, go_on, options, passes_in_a_row: AtomicUsize::new(0) };
        // Hangs and leaks are judged on little evidence here, which is quick and can mislead. The result is confirmed in full.
        this.options.is_quick = matches!(found.finding.kind, Kind::Hang | Kind::Leak | Kind::MemoryKept);
        // Light checks are several times as fast. They are too coarse to follow damage to contents as blocks shrink.
        let light = Options { whole: LIGHT_BYTES, ..this.options.clone() };
        if found.finding.first_differing_byte.is_none() && this.failing(replayer, &found.trace, &light).is_some() {
            this.options = light;
        }
        // The check for leaks is slow, and lets time pass that the trace does not show.
        if found.finding.kind != Kind::Leak && found.trace.ops().any(|op| op == Op::Snapshot) {
            let unchecked = this.options.ignoring(&[Kind::Leak.into()]);
            if this.failing(replayer, &found.trace, &unchecked).is_some() {
                this.options = unchecked;
            }
        }
        this
    }

    /// The trace of free-running threads with one event at a time, if the failure needs no race.
    fn serial(&self) -> Option<(Trace, Failure)> {
        let serial = is_racy(&self.found.trace).then(|| serial(&self.found.trace))?;
        let place = self.fresh(self.replayer, &serial, 0)?;
        Some((serial, place))
    }

    /// A block meets a small alignment by luck, and may or may not move when it grows a little. So these forms of a
    /// misaligned trace have the failing block's alignment raised, and the first its size too.
    fn raised(&self, trace: &Trace) -> Vec<Trace> {
        if self.found.finding.kind != Kind::Misaligned {
            return Vec::new();
        }
        // Where it passes this time, a reduction has still left the failing call last.
        let place = self.fresh(self.replayer, trace, 0).and_then(|place| place.event);
        let failing = place.map_or(trace.events.len(), |event| event as usize);
        let Some(object) = failing.checked_sub(1).and_then(|index| trace.events.get(index)?.op.object()) else {
            return Vec::new();
        };
        let raised = |(least_align, least_size): (u64, u64)| {
            let mut raised = trace.clone();
            let events = raised.events.iter_mut().zip(1..);
            for (event, number) in events.filter(|(event, _)| event.op.object() == Some(object)) {
                let mut op = event.op;
                match &mut op {
                    Op::Alloc { align: align @ 1.., .. } => *align = least_align.max(*align),
                    Op::Realloc { size, .. } if number == failing => *size = least_size.max(*size),
                    Op::Call(call) if call.align().is_some_and(|align| align < least_align) => {
                        *call = call.aligned_to(least_align);
                    }
                    _ => {}
                }
                event.op = self.replayer.candidate().contract.fit(op).unwrap_or(event.op);
            }
            raised
        };
        let is_aligned = trace.ops().any(|op| op.object() == Some(object) && op.align().is_some());
        [(4096, 1 << 20), (4096, 0)].into_iter().filter(|_| is_aligned).map(raised).collect()
    }

    fn failing(&self, replayer: &Replayer, trace: &Trace, options: &Options) -> Option<Observed> {
        // Edits often make a race hang, and so they do with a damaged heap.
        let may_hang = trace.header.concurrency == Concurrency::Controlled || self.goal == Goal::AnyDamage;
        let is_quick = options.is_quick || may_hang;
        let is_same = |finding: &Finding| self.goal.is_met(&self.found.finding, finding);
        let run = replayer.observe(trace, &Options { is_quick, ..options.clone() });
        run.ok().filter(|run| run.verdict.finding.as_ref().is_some_and(is_same))
    }

    /// Runs the trace in a fresh process.
    fn fresh(&self, replayer: &Replayer, trace: &Trace, shift: u8) -> Option<Failure> {
        self.failing(replayer, trace, &Options { shift, only_judges: true, ..self.options.clone() })?
            .verdict
            .finding
            .as_ref()
            .map(failure)
    }

    /// Runs the trace in whichever worker is quickest, so a failure has yet to be confirmed.
    fn explore(&self, trace: &Trace, exploration: Option<Exploration>) -> Option<Observed> {
        let resets = self.passes_in_a_row.fetch_add(1, Relaxed) >= PASSES_BEFORE_RESETS && !is_racy(trace);
        // Only a schedule is taken from the run.
        let only_judges = trace.header.concurrency != Concurrency::Controlled;
        let options = Options { exploration, resets, only_judges, ..self.options.clone() };
        let run = self.failing(self.replayer, trace, &options)?;
        self.passes_in_a_row.store(0, Relaxed);
        Some(run)
    }

    /// The trace with the schedule of one failing run written into it, if it then fails again.
    fn scheduled(&self, trace: &Trace, exploration: Option<Exploration>) -> Option<(Trace, Failure)> {
        let scheduled = self.explore(trace, exploration)?.scheduled(trace);
        let place = self.fresh(self.replayer, &scheduled, 0)?;
        Some((scheduled, place))
    }

    /// Goes on for as long as a stretch of the trace fails under a new schedule.
    fn narrowed(&self, mut best: (Trace, Failure)) -> (Trace, Failure) {
        while narrow::is_worthwhile(&best.0) {
            let attempt = |_| {
                let (stretch, exploration) = narrow::attempt(&best.0, &mut Rng::new());
                self.scheduled(&stretch, Some(exploration)).filter(|it| it.0.events.len() < best.0.events.len())
            };
            let attempts = (0..NARROWING_ATTEMPTS).into_par_iter().filter(|_| (self.go_on)(&best.0));
            let Some(shorter) = attempts.find_map_any(attempt) else { break };
            best = shorter;
        }
        best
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

    /// Runs the minimizer's passes, so that the result fails under the same address layouts as `trace`. On a trace with
    /// preemptions, they end after so much work.
    fn minimize(&self, trace: Trace, place: Failure, most_for_a_race: usize) -> Trace {
        let work = AtomicUsize::new(0);
        let has_time =
            |best: &Trace| (self.go_on)(best) && (work.load(Relaxed) < most_for_a_race || !is_preempted(best));
        let passes = |trace: Trace, place, rate, keeps_numbers, test: Test<'_>, go_on: GoOn<'_>| {
            let counted = |trace: &Trace| {
                work.fetch_add(WORK_OF_A_RUN + trace.events.len(), Relaxed);
                test(trace)
            };
            let mut problem = Problem::new(trace, place, rate, &counted, go_on);
            // With the smallest sizes, a leak would take the most rounds to show, and kept memory would only just show.
            problem.keeps_numbers = keeps_numbers || matches!(self.found.finding.kind, Kind::Leak | Kind::MemoryKept);
            lma_minimizer::minimize(&mut problem);
            problem.best().clone()
        };
        let fresh = |trace: &Trace| self.fresh(self.replayer, trace, 0);
        let by_chance = |trace, place| {
            // A race that showed every time so far is still a race.
            let rate = Rate { runs: self.found.rate.runs + 1, ..self.found.rate };
            passes(trace, place, rate, false, &fresh, &has_time)
        };
        if is_racy(&trace) {
            return by_chance(trace, place);
        }
        // These take long to show, and hardly depend on addresses.
        if self.options.is_quick {
            let rate = if is_racy(&self.found.trace) { ALWAYS } else { self.found.rate };
            return passes(trace, place, rate, false, &fresh, &has_time);
        }

        let is_brief = |trace: &Trace| trace.events.len() > SHORT_EVENTS;
        let layouts_of = |trace: &Trace| {
            let fails = |replayer: &Replayer, shift| self.fresh(replayer, trace, shift).is_some();
            Layouts::find(self.replayer, is_brief(trace), fails)
        };
        let under = |layouts: &Layouts, trace: &Trace| {
            layouts.under_each(is_brief(trace), |replayer, shift| self.fresh(replayer, trace, shift))
        };
        // The smallest alignment that fails under some layouts would just do so by luck, so this keeps its numbers.
        let with_raised_alignment = |trace: &Trace| {
            let mut forms =
                self.raised(trace).into_iter().filter_map(|form| Some((fresh(&form)?, layouts_of(&form), form)));
            let (place, layouts, form) = forms.find(|(_, layouts, _)| layouts.are_all)?;
            Some(passes(form, place, ALWAYS, true, &|trace| under(&layouts, trace), &has_time))
        };
        let mut best = trace;
        if !self.found.is_flaky() || is_racy(&self.found.trace) || is_preempted(&best) {
            // Most failures need no particular layout, so each attempt gets one quick run. If the result has come to need
            // one, the reduction goes back to the latest stage that did not.
            let stages = Mutex::new(vec![best.clone()]);
            let go_on = |best: &Trace| {
                let mut stages = stages.lock().expect("nothing panics under it");
                if stages.last().is_some_and(|latest| 2 * best.events.len() <= latest.events.len()) {
                    stages.push(best.clone());
                }
                has_time(best)
            };
            let quick = |trace: &Trace| self.explore(trace, None)?.verdict.finding.as_ref().map(failure);
            let result = passes(best, place.clone(), ALWAYS, false, &quick, &go_on);
            let is_luck_likely = self.found.finding.kind == Kind::Misaligned;
            let is_robust = |trace: &Trace| match (is_luck_likely || has_time(trace)) && !is_preempted(trace) {
                true => layouts_of(trace).are_all,
                false => fresh(trace).is_some(),
            };
            // Whether a block moves when it grows depends on more than these layouts vary, such as a thread's own arena.
            let ends_in_realloc = result.ops().next_back().is_some_and(|op| op.size().is_some() && !op.creates());
            let is_result_robust = is_robust(&result);
            if let Some(raised) =
                (ends_in_realloc || !is_result_robust).then(|| with_raised_alignment(&result)).flatten()
            {
                return raised;
            }
            if is_result_robust {
                return result;
            }
            let mut stages = stages.into_inner().expect("nothing panics under it");
            best = stages.swap_remove(stages.iter().rposition(is_robust).unwrap_or(0));
        }
        if !has_time(&best) {
            return best;
        }
        with_raised_alignment(&best).unwrap_or_else(|| {
            let layouts = layouts_of(&best);
            match under(&layouts, &best) {
                Some(place) => passes(best, place, ALWAYS, false, &|trace| under(&layouts, trace), &has_time),
                None => by_chance(best, place),
            }
        })
    }
}

impl Race for Shrinker<'_> {
    fn replay(&self, trace: &Trace) -> Option<Trace> {
        Some(self.explore(trace, None)?.scheduled(trace))
    }

    fn confirms(&self, trace: &Trace) -> bool {
        self.fresh(self.replayer, trace, 0).is_some()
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

        let exploration = match rng.u8(..3) {
            0 if !is_short => Exploration::Swaps { seed: rng.u64(..) },
            // A short trace can only lose threads, and a form with fewer threads may need other preemptions.
            0 | 1 if is_short => Exploration::random(rng),
            _ => Exploration::focus(rng.u64(..), &rng.choose_multiple(narrow::places(like), MOST_LOCATIONS)),
        };
        Some(self.explore(&trace, Some(exploration))?.scheduled(&trace))
    }

    fn go_on(&self, best: &Trace) -> bool {
        (self.go_on)(best)
    }
}
