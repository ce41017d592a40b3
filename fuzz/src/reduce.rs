//! Confirms a failure, reduces it, and measures how often the result shows it.

use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lma_minimizer::{Failure, Problem, Rate};
use lma_replayer::{Exploration, Finding, Kind, Replayer, Watch};
use lmatrace::{Concurrency, Trace};

use crate::race::{self, is_preempted};
use crate::reschedule::Schedule;
use crate::search::LIGHT_BYTES;

/// Spent on making a race show, and again on measuring its rate.
const RACE_PATIENCE: Duration = Duration::from_millis(1500);
/// A leak can make an allocator ever slower, and its proof must not hold up the other findings.
const PROOF_TIME: Duration = Duration::from_secs(45);
/// Removals that can reduce a race at all have mostly done so once this many events have run.
const WORK_BEFORE_ANNEALING: usize = 150_000;
/// Starting a worker takes as long as this many events.
const WORK_OF_A_RUN: usize = 300;

#[derive(Clone, Debug)]
pub struct Reduced {
    pub trace: Trace,
    pub finding: Finding,
    pub rate: Rate,
    /// Other findings that come first in this trace, and must be ignored for this one to show.
    pub ignored: Vec<String>,
}

/// Such a finding is not worth more effort.
pub fn is_short_enough(calls: u64, threads: usize) -> bool {
    calls <= 5 && threads <= race::FEW_THREADS
}

/// Whether two runs can differ.
pub fn needs_luck(trace: &Trace) -> bool {
    let is_free = matches!(trace.header.concurrency, Concurrency::Free | Concurrency::Jittered);
    is_free && trace.events.windows(2).any(|pair| pair[0].thread != pair[1].thread)
}

fn failure(finding: &Finding) -> Failure {
    Failure { process: finding.process, event: finding.event, objects: finding.objects.clone(), revised: None }
}

/// Runs the trace in workers that share nothing with earlier ones, not even their address layout.
/// Gives the first finding that `is_wanted`, and how often its signature showed.
pub fn confirm(
    replayer: &Replayer,
    trace: &Trace,
    ignored: &[String],
    is_wanted: impl Fn(&Finding) -> bool,
) -> Option<Reduced> {
    let (start, mut first, mut rate) = (Instant::now(), None::<Finding>, Rate { failures: 0, runs: 0 });
    let mut fresh = replayer.ignoring(ignored);
    loop {
        if rate.runs < 4 || rate.runs.is_multiple_of(16) {
            fresh = fresh.ignoring(&[]);
        }
        let finding = fresh.replay(trace).ok()?.finding.filter(&is_wanted);
        rate.runs += 1;
        if let Some(finding) =
            finding.filter(|finding| first.as_ref().is_none_or(|first| first.signature == finding.signature))
        {
            rate.failures += 1;
            first.get_or_insert(finding);
        }
        let is_steady = !needs_luck(trace) && (rate.failures == rate.runs || rate.failures == 0);
        let enough = if is_steady {
            10
        } else if rate.failures >= 5 {
            50
        } else {
            1000
        };
        if rate.runs >= enough
            || start.elapsed() > RACE_PATIENCE * if is_steady { 1 } else { 2 } / 2
                && (rate.failures > 0 || rate.runs >= 3)
        {
            return first.map(|finding| Reduced { trace: trace.clone(), finding, rate, ignored: ignored.to_vec() });
        }
    }
}

/// Gives `None` if the trace does not fail. `go_on` sees the best trace so far, and can end the reduction.
pub fn reduce(replayer: &Replayer, trace: &Trace, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Option<Reduced> {
    confirm(replayer, trace, &[], |_| true).map(|confirmed| confirmed.reduce(replayer, go_on))
}

/// Proves a leak that a hasty run has suspected. That takes thousands of rounds, so they are first made short, for as
/// long as `go_on` says.
pub fn prove_leak(
    replayer: &Replayer,
    trace: &Trace,
    ignored: &[String],
    go_on: &(dyn Fn(&Trace) -> bool + Sync),
) -> Option<Reduced> {
    let leak_in = |trace: &Trace, watch: Watch| {
        let finding = replayer.ignoring(ignored).observe(trace, watch).ok()?.verdict.finding?;
        let rate = Rate { failures: 1, runs: 1 };
        (finding.kind == Kind::Leak).then(|| Reduced { trace: trace.clone(), finding, rate, ignored: ignored.to_vec() })
    };
    let suspected = leak_in(trace, Watch { whole: Some(LIGHT_BYTES), is_hasty: true, ..Watch::default() });
    // The reduction may have slid from a leak to a cache.
    let shrunk = suspected.map(|suspected| suspected.shrink(replayer, go_on));
    let mut traces = shrunk.iter().filter(|shrunk| shrunk.events != trace.events).chain([trace]);
    traces.find_map(|trace| leak_in(trace, Watch { deadline: Some(Instant::now() + PROOF_TIME), ..Watch::default() }))
}

impl Reduced {
    pub(crate) fn reduce(self, replayer: &Replayer, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Self {
        let best = self.shrink(replayer, go_on);
        // Contents depend on ids, so even renumbering needs confirming.
        let mut renumbered = best.clone();
        renumbered.renumber();
        let mut choices = vec![(&renumbered, &[][..]), (&renumbered, &self.ignored), (&best, &self.ignored)];
        choices.dedup();
        let is_same = |finding: &Finding| finding.signature == self.finding.signature;
        choices
            .into_iter()
            .take_while(|&choice| choice != (&self.trace, &self.ignored))
            .find_map(|(trace, ignored)| confirm(replayer, trace, ignored, is_same))
            .unwrap_or(self.clone())
    }

    /// The result is not confirmed.
    fn shrink(&self, replayer: &Replayer, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Trace {
        let signature = &self.finding.signature;
        let is_same = |finding: &Finding| finding.signature == *signature;
        // Haste makes hangs and leaks quick to reduce, and can mislead. The result is confirmed without it.
        // Edits often make a race hang, too.
        let is_slow = matches!(self.finding.kind, Kind::Hang | Kind::Leak);
        let is_hasty = is_slow || is_preempted(&self.trace);
        let mut watch = Watch { ignored: self.ignored.clone(), is_hasty, ..Watch::default() };
        let failing = |trace: &Trace, watch: Watch| {
            replayer.observe(trace, watch).ok().filter(|run| run.verdict.finding.as_ref().is_some_and(is_same))
        };
        // Light checks are several times as fast. They are too coarse to follow damage to contents as blocks shrink.
        if self.finding.first_differing_byte.is_none() {
            watch.whole = Some(LIGHT_BYTES)
                .filter(|&light| failing(&self.trace, Watch { whole: Some(light), ..watch.clone() }).is_some());
        }
        let observe = |trace: &Trace, exploration| failing(trace, Watch { exploration, ..watch.clone() });
        // A misalignment that shows in any address layout must not be reduced to one that shows only in the lab's.
        let is_robust = |trace: &Trace| (1..=3).all(|shift| failing(trace, Watch { shift, ..watch.clone() }).is_some());
        let stays_robust = self.finding.kind == Kind::Misaligned && !needs_luck(&self.trace) && is_robust(&self.trace);
        let schedule_of = |trace: &Trace| is_preempted(trace).then(|| Schedule::new(trace, observe(trace, None)));
        let (schedule, work) = (RwLock::new(schedule_of(&self.trace)), AtomicUsize::new(0));
        let test = |trace: &Trace| {
            work.fetch_add(WORK_OF_A_RUN + trace.events.len(), Relaxed);
            if let Some(run) = observe(trace, None) {
                return run.verdict.finding.as_ref().filter(|_| !stays_robust || is_robust(trace)).map(failure);
            }
            let schedule = schedule.read().expect("nothing panics under it");
            let adapted = schedule.as_ref().filter(|_| is_preempted(trace))?.adapt(trace)?;
            let revised = Some(observe(&adapted, Some(Exploration::Landmarks))?.scheduled(&adapted));
            Some(Failure { revised, ..Failure::default() })
        };
        // A race that showed every time so far is still a race.
        let rate = Rate { runs: self.rate.runs + u32::from(needs_luck(&self.trace)), ..self.rate };
        let minimize = |trace: Trace, place: Failure, most_for_a_race: usize| {
            let go_on = |best: &Trace| {
                let is_stale = |schedule: &Option<Schedule>| schedule.as_ref().is_some_and(|known| known.of != *best);
                if is_stale(&schedule.read().expect("nothing panics under it")) {
                    *schedule.write().expect("nothing panics under it") = schedule_of(best);
                }
                go_on(best) && (work.load(Relaxed) < most_for_a_race || !is_preempted(best))
            };
            let mut problem = Problem::new(trace, place, rate, &test, &go_on);
            // With the smallest sizes, a leak would take the most rounds to show.
            problem.keeps_numbers = self.finding.kind == Kind::Leak;
            lma_minimizer::minimize(&mut problem);
            problem.best().clone()
        };
        let mut best = minimize(self.trace.clone(), failure(&self.finding), WORK_BEFORE_ANNEALING);
        while is_preempted(&best) && go_on(&best) {
            // Each run of a hang takes too long for that.
            if !is_slow && !is_short_enough(best.calls(), race::threads(&best)) {
                best = race::anneal(&best, &observe, go_on);
            }
            let annealed = best.calls();
            best = minimize(best, Failure::default(), usize::MAX);
            if best.calls() > annealed / 2 || annealed == 0 {
                break;
            }
        }
        best
    }

    pub fn is_flaky(&self) -> bool {
        self.rate.failures < self.rate.runs
    }
}
