//! Runs a controlled trace again and again, under schedules that are chosen from a log of its accesses.

use std::time::{Duration, Instant};

use fastrand::Rng;
use lma_replayer::{Exploration, Observed};
use lmatrace::{Concurrency, Trace};

use crate::aim::{Leads, StaleReads, Targets, Tries};
use crate::config::Config;
use crate::feedback::Counters;
use crate::method::{Method, Strategy};
use crate::runner::Runner;

/// A longer controlled trace runs only once, with random preemptions.
const LOGGED_EVENTS: usize = 300;
const LEAST_AIMED: usize = 4;
const MOST_AIMED: usize = 12;
/// For each trace, so many runs go to the contests of earlier ones.
const FOLLOWED_LEADS: u32 = 3;
/// What one trace gets for each kind of schedule. Traces differ a hundredfold in cost, and a quick one finds as much.
const AIMING_TIME: Duration = Duration::from_millis(36);
const RANDOM_TIME: Duration = Duration::from_millis(10);

pub struct Schedules {
    tries: Tries,
    leads: Leads,
    stale_reads: Option<StaleReads>,
    has_remote_frees: bool,
    without: Vec<Method>,
}

impl Schedules {
    pub fn new(config: &Config, has_remote_frees: bool) -> Self {
        let ((tries, leads), without) = (Default::default(), config.without.clone());
        let has_stale_reads = config.has_weak_memory && !without.contains(&Method::Strategy(Strategy::StaleReads));
        Self { tries, leads, stale_reads: has_stale_reads.then(StaleReads::default), has_remote_frees, without }
    }

    fn is_on(&self, strategy: Strategy) -> bool {
        !self.without.contains(&Method::Strategy(strategy))
    }

    fn allows(&self, exploration: &Exploration) -> bool {
        Strategy::of(exploration).is_none_or(|strategy| self.is_on(strategy))
    }

    /// For the first run of a trace.
    pub fn first_exploration(&self, trace: &Trace, rng: &mut Rng) -> Option<Exploration> {
        match trace.header.concurrency {
            Concurrency::Controlled if trace.events.len() <= LOGGED_EVENTS => Some(Exploration::LogAccesses),
            Concurrency::Controlled => self.for_long_trace(rng),
            _ => None,
        }
    }

    pub fn for_long_trace(&self, rng: &mut Rng) -> Option<Exploration> {
        let draw = |_| match rng.u8(..16) {
            0 => Exploration::Swaps { seed: rng.u64(..) },
            1..=10 => Exploration::Atomics { seed: rng.u64(..), one_in: 1 << rng.u32(..4) },
            _ => Exploration::random(rng),
        };
        (0..8).map(draw).find(|it| self.allows(it))
    }

    /// `logged` is a run of the trace that has passed in this `time`, and `counters` are those of that run.
    pub fn explore(
        &mut self,
        runner: &mut Runner,
        trace: &Trace,
        (logged, time): (&Observed, Duration),
        counters: &mut Counters,
        rng: &mut Rng,
    ) -> anyhow::Result<()> {
        let targets = Targets::new(trace, &logged.accesses, time);
        counters.add_conflicts(targets.pairs());
        self.tries.remember(&targets, rng);
        let random = random_schedules(&targets, rng);
        for exploration in random.into_iter().filter(|it| self.allows(it)).take(runs_in(RANDOM_TIME, time, rng)) {
            if runner.preempt(Strategy::of(&exploration), trace, Some(exploration))?.verdict.finding.is_some() {
                return Ok(());
            }
        }
        self.aim(runner, &targets, rng)?;
        for _ in 0..FOLLOWED_LEADS * u32::from(self.is_on(Strategy::FurtherRivals)) {
            let Some(mut contest) = self.leads.next(self.has_remote_frees, rng) else { break };
            contest.header.env.clone_from(&trace.header.env);
            let run = runner.preempt(Some(Strategy::FurtherRivals), &contest, Some(Exploration::LogWhileStopped))?;
            run.verdict.finding.is_none().then(|| self.leads.note(contest, &run.accesses, rng));
        }

        let Some(mut earlier) = rng.bool().then(|| self.tries.neglected(rng)).flatten() else { return Ok(()) };
        // Its own options would need another process.
        earlier.header.env.clone_from(&trace.header.env);
        let start = Instant::now();
        let (logged, time) = (runner.run(0, &earlier, Some(Exploration::LogAccesses))?, start.elapsed());
        if logged.verdict.finding.is_none() {
            let targets = Targets::new(&earlier, &logged.accesses, time);
            self.tries.remember(&targets, rng);
            self.aim(runner, &targets, rng)?;
        }
        Ok(())
    }

    fn aim(&mut self, runner: &mut Runner, targets: &Targets<'_>, rng: &mut Rng) -> anyhow::Result<()> {
        let Targets { trace, time, .. } = *targets;
        for round in 0..MOST_AIMED.min(runs_in(AIMING_TIME, time, rng)) {
            if round >= LEAST_AIMED && !targets.is_promising(&self.tries) {
                break;
            }
            let Some((strategy, aimed)) = self.stopped(targets, rng) else { break };
            // Most of a contest is calls that only make damage show.
            let log = if strategy == Strategy::Rival {
                Exploration::LogWhileStopped
            } else {
                Exploration::LogAfterPreemption
            };
            let run = runner.preempt(Some(strategy), &aimed, Some(log))?;
            if run.verdict.finding.is_some() {
                return Ok(());
            }
            let most = if self.is_on(Strategy::UnorderedWrites) { runs_in(AIMING_TIME, time, rng) } else { 0 };
            for further in self.tries.follow_up(&aimed, &run.accesses, rng).iter().take(most) {
                if runner.preempt(Some(Strategy::UnorderedWrites), further, None)?.verdict.finding.is_some() {
                    return Ok(());
                }
            }
            self.leads.note(aimed, &run.accesses, rng);
        }
        // For one trace in three, some reads that lack an ordering see an old value.
        if let Some(tried) =
            self.stale_reads.as_mut().filter(|_| runs_in(AIMING_TIME, time, rng) > 1 && rng.u8(..3) == 0)
        {
            let reads = runner.run(0, trace, Some(Exploration::LogStaleReads))?.accesses;
            for stale in tried.aim(trace, &reads, rng) {
                runner.preempt(Some(Strategy::StaleReads), &stale, None)?;
            }
        }
        Ok(())
    }

    /// The trace with preemptions at the sites that have been tried least.
    fn stopped(&mut self, targets: &Targets<'_>, rng: &mut Rng) -> Option<(Strategy, Trace)> {
        let may_aim = self.is_on(Strategy::Aimed);
        let has_rival = self.is_on(Strategy::Rival) && (rng.bool() || !may_aim);
        match has_rival.then(|| targets.contest(self.has_remote_frees, &mut self.tries, rng)).flatten() {
            Some(contest) => Some((Strategy::Rival, contest)),
            None => Some((Strategy::Aimed, may_aim.then(|| targets.aim(&mut self.tries, rng))??)),
        }
    }
}

/// How many runs of this length fit into the `budget`, on average.
fn runs_in(budget: Duration, run: Duration, rng: &mut Rng) -> usize {
    (budget.div_duration_f64(run) + rng.f64()) as usize
}

fn random_schedules(targets: &Targets<'_>, rng: &mut Rng) -> Vec<Exploration> {
    let (first, swaps) = (Exploration::random(rng), 2 * targets.contention().saturating_sub(2).min(6));
    std::iter::once(first).chain((0..swaps).map(|_| Exploration::Swaps { seed: rng.u64(..) })).collect()
}
