//! Runs a controlled trace again and again, under schedules that are chosen from a log of its accesses.

use std::time::{Duration, Instant};

use fastrand::Rng;
use lma_replayer::{Exploration, Observed};
use lmatrace::{Concurrency, Trace};

use crate::aim::{Leads, StaleReads, Targets, Tries};
use crate::feedback::Counters;
use crate::runner::Runner;

/// A longer controlled trace runs only once, with random preemptions.
const LOGGED_EVENTS: usize = 300;
const LEAST_AIMED: u32 = 4;
const MOST_AIMED: u32 = 12;
/// For each trace, so many runs go to the contests of earlier ones.
const FOLLOWED_LEADS: u32 = 4;
/// On an allocator whose calls are long, the schedules of one trace could take the whole search.
const AIMING_TIME: Duration = Duration::from_millis(400);

/// For the first run of a trace.
pub fn first_exploration(trace: &Trace, rng: &mut Rng) -> Option<Exploration> {
    (trace.header.concurrency == Concurrency::Controlled).then(|| match rng.u8(..4) {
        _ if trace.events.len() <= LOGGED_EVENTS => Exploration::LogAccesses,
        0 => Exploration::Swaps { seed: rng.u64(..) },
        _ => Exploration::random(rng),
    })
}

pub struct Schedules {
    tries: Tries,
    leads: Leads,
    stale_reads: Option<StaleReads>,
    has_remote_frees: bool,
}

fn fails(runner: &mut Runner, trace: &Trace, exploration: Option<Exploration>) -> anyhow::Result<bool> {
    Ok(runner.run(0, trace, exploration)?.verdict.finding.is_some())
}

impl Schedules {
    pub fn new(has_weak_memory: bool, has_remote_frees: bool) -> Self {
        let (tries, leads) = Default::default();
        Self { tries, leads, stale_reads: has_weak_memory.then(StaleReads::default), has_remote_frees }
    }

    /// `logged` is a run of the trace that has passed, and `counters` are those of that run.
    pub fn explore(
        &mut self,
        runner: &mut Runner,
        trace: &Trace,
        logged: &Observed,
        counters: &mut Counters,
        rng: &mut Rng,
    ) -> anyhow::Result<()> {
        let targets = Targets::new(trace, &logged.accesses);
        counters.add_conflicts(targets.pairs());
        self.tries.remember(&targets, rng);
        for exploration in random_schedules(trace, &targets, logged.points(), rng) {
            if fails(runner, trace, Some(exploration))? {
                return Ok(());
            }
        }
        self.aim(runner, trace, &targets, rng)?;
        for _ in 0..FOLLOWED_LEADS {
            let Some((mut contest, depth)) = self.leads.next(self.has_remote_frees, rng) else { break };
            contest.header.env.clone_from(&trace.header.env);
            let run = runner.run(0, &contest, Some(Exploration::LogAfterPreemption))?;
            run.verdict.finding.is_none().then(|| self.leads.note(contest, &run.accesses, depth));
        }

        let Some(mut earlier) = rng.bool().then(|| self.tries.neglected(rng)).flatten() else { return Ok(()) };
        // Its own options would need another process.
        earlier.header.env.clone_from(&trace.header.env);
        let logged = runner.run(0, &earlier, Some(Exploration::LogAccesses))?;
        if logged.verdict.finding.is_none() {
            let targets = Targets::new(&earlier, &logged.accesses);
            self.tries.remember(&targets, rng);
            self.aim(runner, &earlier, &targets, rng)?;
        }
        Ok(())
    }

    fn aim(&mut self, runner: &mut Runner, trace: &Trace, targets: &Targets<'_>, rng: &mut Rng) -> anyhow::Result<()> {
        let start = Instant::now();
        let has_time = || start.elapsed() < AIMING_TIME;
        for round in (0..MOST_AIMED).take_while(|_| has_time()) {
            if round >= LEAST_AIMED && !targets.is_promising(&self.tries) {
                break;
            }
            let contested = rng.bool().then(|| targets.contest(self.has_remote_frees, &mut self.tries, rng)).flatten();
            let Some(aimed) = contested.or_else(|| targets.aim(&mut self.tries, rng)) else { break };
            let run = runner.run(0, &aimed, Some(Exploration::LogAfterPreemption))?;
            if run.verdict.finding.is_some() {
                return Ok(());
            }
            for further in self.tries.follow_up(&aimed, &run.accesses, rng).into_iter().take_while(|_| has_time()) {
                if fails(runner, &further, None)? {
                    return Ok(());
                }
            }
            self.leads.note(aimed, &run.accesses, 0);
        }
        // For one trace in three, some reads that lack an ordering see an old value.
        if let Some(tried) = self.stale_reads.as_mut().filter(|_| rng.u8(..3) == 0) {
            let reads = runner.run(0, trace, Some(Exploration::LogStaleReads))?.accesses;
            tried.aim(trace, &reads, rng).iter().try_for_each(|stale| fails(runner, stale, None).map(drop))?;
        }
        Ok(())
    }
}

fn random_schedules(trace: &Trace, targets: &Targets<'_>, points: u64, rng: &mut Rng) -> Vec<Exploration> {
    let mut schedules = vec![match rng.u8(..4) {
        // Two or three preemptions are wasted on a long trace.
        0 if trace.events.len() < 60 => Exploration::Pct { seed: rng.u64(..), depth: rng.u32(2..=4), points },
        _ => Exploration::random(rng),
    }];
    schedules.extend(
        (0..2 * targets.contention().saturating_sub(2).min(6)).map(|_| Exploration::Swaps { seed: rng.u64(..) }),
    );
    schedules
}
