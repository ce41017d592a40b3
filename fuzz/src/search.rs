//! What an engine does with one input: generate a trace, choose how to run it, and give feedback.

use std::hash::BuildHasher;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use fastrand::Rng;
use foldhash::fast::FixedState;
use lma_replayer::{Candidate, Exploration, Finding, Kind, Observed};
use lmatrace::{Op, Trace};
use strum::IntoEnumIterator;

use crate::account::{Account, Cost};
use crate::balance::Balance;
use crate::config::Config;
use crate::costs::is_costlier;
use crate::feedback::Counters;
use crate::generate::{Generator, weighted};
use crate::method::{Class, Strategy};
use crate::note::Note;
use crate::recipe::Recipe;
use crate::runner::Runner;
use crate::schedules::Schedules;
use crate::vary::Vary;
use crate::{aged, explore};

/// A sweep replays its trace some fifty times, so only traces this quick get one.
const SWEPT_WITHIN: Duration = Duration::from_millis(15);
const SWEEP_TIME: Duration = Duration::from_millis(400);
/// Rounds follow one another for so long, since a worker is slow until it is in the processor's caches.
const STRESS_TIME: Duration = Duration::from_millis(30);
/// Short rounds try more mixes of calls, and long ones keep more blocks live. A round with threads has to start them.
const ROUND_MICROS: [&[(u32, u64)]; 2] = [&[(226, 70), (28, 400), (2, 3000)], &[(3, 1000), (1, 4000)]];
const BURSTS: &[(u32, usize)] = &[(2, 1), (1, 8), (3, 40), (2, 160)];

pub struct Search {
    generator: Generator,
    runner: Runner,
    balance: Balance,
    schedules: Schedules,
    vary: Vary,
    /// For each candidate, the highest ratio so far of its peak memory to the other's.
    worst_costs: [u64; 2],
    charged_at: Instant,
    /// For what does not follow from an input.
    rng: Rng,
}

impl Search {
    /// Without a `session` to tell, failures are only passed over.
    pub fn new(config: &Config, session: Option<UnixDatagram>) -> anyhow::Result<Self> {
        let generator = config.generator()?;
        Ok(Self {
            runner: Runner::new(config, session)?,
            balance: Balance::new(config.scope.controlled, &config.without),
            schedules: Schedules::new(config, generator.contract.remote_free),
            vary: Vary::new(config.candidates[0].vary.clone()),
            worst_costs: [0; 2],
            charged_at: Instant::now(),
            rng: Rng::new(),
            generator,
        })
    }

    pub fn seeded(self, seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), ..self }
    }

    /// Gives counters only for a trace that passes, so that an engine's corpus stays clear of known failures.
    pub fn test(&mut self, input: &[u8]) -> anyhow::Result<Option<Counters>> {
        let is_searching = self.runner.is_searching();
        // Two candidates are compared trace by trace.
        let may_be_quicker = is_searching && self.runner.candidate(1).is_none();
        if is_searching {
            self.stress()?;
        }
        if is_searching && self.balance.skips_unseen(input) {
            return Ok(self.skip());
        }
        let rng = &mut Rng::with_seed(FixedState::default().hash_one(input));
        self.runner.shapes.clear();
        let mut trace = self.generator.generate_noting(&Recipe::decode(input), &mut self.runner.shapes);
        let fresh = Account::of(&trace);
        let is_due = |&account: &Account| {
            may_be_quicker && !self.balance.is_ahead(account) && (!account.is_aged() || aged::can_continue(&trace))
        };
        let account = fresh.quicker(&trace).filter(is_due).unwrap_or(fresh);
        if is_searching
            && (!trace.ops().any(|op| op.is_call()) || self.balance.skips(account, input, trace.events.len()))
        {
            return Ok(self.skip());
        }
        self.runner.account = account;
        trace.header.env = self.vary.next(rng);
        let counters = match account.is_aged() {
            true => Counters::of(&trace, &mut self.runner.continue_with(0, &trace, rng)?),
            false => self.start_afresh(trace, rng)?,
        };
        let time = self.uncharged_time();
        self.balance.charge(account, time);
        Ok(counters)
    }

    fn skip(&mut self) -> Option<Counters> {
        let time = self.uncharged_time();
        self.balance.charge_skip(time);
        None
    }

    fn uncharged_time(&mut self) -> Duration {
        std::mem::replace(&mut self.charged_at, Instant::now()).elapsed()
    }

    /// Runs rounds of the stress test, if they are due. They give no feedback, so they need no input.
    fn stress(&mut self) -> anyhow::Result<()> {
        for class in Class::iter().filter(|class| class.is_stress()) {
            let account = Account(class, Cost::Medium);
            if self.balance.is_ahead(account) || !self.generator.can_stress(class) {
                continue;
            }
            let start = Instant::now();
            (self.runner.account, self.runner.shapes) = (account, Vec::new());
            let side = if self.runner.candidate(1).is_some() { self.rng.usize(..2) } else { 0 };
            while start.elapsed() < STRESS_TIME {
                self.run_round(side, class)?;
            }
            self.balance.charge(account, start.elapsed());
            self.charged_at += start.elapsed();
        }
        Ok(())
    }

    fn run_round(&mut self, side: usize, class: Class) -> anyhow::Result<Observed> {
        let Self { generator, runner, schedules, vary, rng, .. } = self;
        let mut round = match class {
            Class::ControlledStress => generator.controlled_stress(rng),
            _ => {
                let is_threaded = matches!(class, Class::ThreadedStress | Class::ContendedStress);
                let time = Duration::from_micros(weighted(rng.u8(..), ROUND_MICROS[usize::from(is_threaded)]));
                generator.stress(class, time, weighted(rng.u8(..), BURSTS), rng)
            }
        };
        let has_options = |env: &_| runner.candidate(side).is_some_and(|it| it.has_options(env));
        round.header.env = Some(vary.next(rng)).filter(has_options).unwrap_or_default();
        if class != Class::ControlledStress {
            return runner.continue_with(side, &round, rng);
        }
        let exploration = schedules.for_long_trace(rng);
        runner.preempt_on(side, exploration.as_ref().and_then(Strategy::of), &round, exploration)
    }

    /// Runs the trace on a new heap of each candidate, and then under other schedules and faults.
    fn start_afresh(&mut self, mut trace: Trace, rng: &mut Rng) -> anyhow::Result<Option<Counters>> {
        let (start, exploration) = (Instant::now(), self.schedules.first_exploration(&trace, rng));
        let strategy = exploration.as_ref().and_then(Strategy::of);
        let mut run = self.runner.preempt(strategy, &trace, exploration.clone())?;
        // A fatal bug that is known and shallow would end most traces. Try again without the call that set it off.
        for _ in 0..2 {
            let fatal = run.verdict.finding.as_ref().filter(|finding| !matches!(finding.kind, Kind::Hang | Kind::Leak));
            if !fatal.is_some_and(|finding| avoid(&mut trace, finding)) {
                break;
            }
            run = self.runner.preempt(strategy, &trace, exploration.clone())?;
        }
        let mut counters = Counters::of(&trace, &mut run);
        if let (Some(counters), Some(Exploration::LogAccesses)) = (&mut counters, &exploration) {
            self.schedules.explore(&mut self.runner, &trace, (&run, start.elapsed()), counters, rng)?;
        }
        if self.runner.candidate(1).is_some_and(|other| other.has_options(&trace.header.env)) {
            let is_comparable = exploration.is_none() && !trace.ops().any(|op| op.injects());
            let peaks = [run.peak_bytes, self.runner.run(1, &trace, exploration)?.peak_bytes];
            for side in (0..2).filter(|&side| is_comparable && is_costlier(peaks[side], peaks[1 - side])) {
                let ratio = peaks[side] / peaks[1 - side].max(1);
                if ratio > 2 * self.worst_costs[side] {
                    self.worst_costs[side] = ratio;
                    self.runner.submit(&trace, |trace| Note::Cost { side, trace })?;
                }
            }
        }
        let took = start.elapsed();
        if run.verdict.faults_fired > 0
            && took < SWEPT_WITHIN
            && self.runner.is_searching()
            && !self.balance.is_ahead(Account::SWEEPS)
        {
            self.runner.account.0 = Account::SWEEPS.0;
            let mut fires = |trace: &Trace| anyhow::Ok(self.runner.run(0, trace, None)?.verdict.faults_fired > 0);
            explore::sweep_faults(&trace, 8, |trace| (start.elapsed() < SWEEP_TIME).then(|| fires(trace)).transpose())?;
            let swept_for = start.elapsed() - took;
            self.balance.charge(Account::SWEEPS, swept_for);
            self.charged_at += swept_for;
        }
        Ok(counters)
    }

    /// An input like those that would be run now, and not passed over.
    #[cfg(feature = "libfuzzer")]
    pub fn wanted(&self, rng: &mut Rng) -> Option<&[u8]> {
        self.balance.wanted(rng.f64())
    }

    /// The build of the first candidate that it runs.
    pub fn instrumented(&self) -> &Candidate {
        self.runner.candidate(0).expect("there is one")
    }
}

/// Removes the failing event and those like it. Says whether there is something left to try.
fn avoid(trace: &mut Trace, finding: &Finding) -> bool {
    let Some(failed) = finding.event.and_then(|number| trace.events.get(number as usize - 1)).copied() else {
        return false;
    };
    let is_alike = |op: Op| match failed.op.size() {
        Some(size) => {
            (op.name(), op.align(), op.failed()) == (failed.op.name(), failed.op.align(), failed.op.failed())
                && (op.failed() || op.size() == Some(size))
        }
        None => op == failed.op,
    };
    let has_more = trace.events.len() > finding.event.unwrap_or(0) as usize + 8;
    trace.events.retain(|event| !is_alike(event.op));
    trace.repair();
    has_more
}
