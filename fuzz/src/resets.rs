//! Decides which of a search's runs get a worker that was reset, and watches that such workers judge as fresh ones do.

use std::time::{Duration, Instant};

use lma_replayer::{Finding, Kind, Observed, Options, Reached, Replayer, Signature, Status, Verdict};
use lmatrace::Trace;
use strum::EnumCount;

use crate::account::Cost;
use crate::confirm::is_racy;

/// One part in so many of the time for traces that could do without goes to fresh processes all the same.
const FRESH_ONE_IN: u32 = 25;
/// A failure can depend on addresses or on the clock, so a few disagreements do not show that resetting is at fault.
const TOLERATED_FALSE_FAILURES: u64 = 8;
const RUNS_FOR_A_FALSE_FAILURE: u64 = 100;
const TOLERATED_MISSES: u64 = 2;

/// The workers of one build.
pub struct Resets {
    pub fresh: Replayer,
    /// One for each [`Cost`]. A reset reads every page that recent traces have touched, which would slow the cheap ones.
    replayers: [Replayer; Cost::COUNT],
    record: Record,
}

#[derive(Default)]
struct Record {
    fresh_time: Duration,
    reset_time: Duration,
    reset_runs: u64,
    /// Traces that failed only after a reset, and only in a fresh process.
    false_failures: u64,
    misses: u64,
    /// The signatures of the former.
    doubted: foldhash::HashSet<Signature>,
}

impl Resets {
    pub fn new(fresh: Replayer) -> Self {
        Self { replayers: std::array::from_fn(|_| fresh.ignoring(&[])), fresh, record: Record::default() }
    }

    pub fn reached(&self) -> impl Iterator<Item = Reached> {
        self.replayers.iter().chain([&self.fresh]).flat_map(Replayer::reached)
    }

    /// Whether a worker that has been reset can be trusted with the trace.
    pub fn suits(&self, trace: &Trace) -> bool {
        self.record.is_trusted() && self.fresh.can_reset(trace)
    }

    /// Runs a trace that [`Replayer::can_reset`]. A failure that `is_news` has shown in a fresh process, unless the trace's
    /// threads run freely, so that a second run would rarely tell anything.
    pub fn observe(
        &mut self,
        cost: Cost,
        trace: &Trace,
        options: Options,
        is_news: impl Fn(&Finding) -> bool,
    ) -> Result<Observed, lmatrace::Error> {
        let Self { fresh, replayers, record } = self;
        let observe = |trace: &Trace, options: &Options| {
            if options.resets { &replayers[cost as usize] } else { &*fresh }.observe(trace, options)
        };
        let (resets, start) = (record.is_due(), Instant::now());
        let options = Options { resets, ..options };
        let run = observe(trace, &options)?;
        record.charge(resets, start.elapsed());
        if resets && matches!(run.verdict.status, Status::ResourceKill | Status::InfraError) {
            return observe(trace, &Options { resets: false, ..options });
        }
        let Some(finding) = run.verdict.finding.as_ref().filter(|finding| is_news(finding)) else { return Ok(run) };
        let needs_second_run = match resets {
            true => !is_racy(trace) || record.doubted.contains(&finding.signature),
            false => !is_racy(trace) && record.is_trusted(),
        };
        if !needs_second_run {
            return Ok(run);
        }
        // Triage gives a hang the whole timeout again.
        let is_quick = options.is_quick || finding.kind == Kind::Hang;
        let other_way = Options { resets: !resets, exploration: None, is_quick, ..options };
        let scheduled = run.scheduled(trace);
        if !resets {
            // The first job of a worker follows no reset, so an empty one goes before.
            observe(&Trace::new(trace.header.clone()), &other_way)?;
        }
        let agrees = observe(&scheduled, &other_way)?.verdict.finding.is_some();
        record.misses += u64::from(!agrees && !resets);
        if agrees || !resets {
            return Ok(run);
        }
        record.false_failures += 1;
        record.doubted.insert(finding.signature.clone());
        let reason = "a failure after a reset did not show in a fresh process";
        Ok(Verdict::new(Status::InfraError, Some(reason.into())).into())
    }
}

impl Record {
    fn is_trusted(&self) -> bool {
        self.misses <= TOLERATED_MISSES
            && self.false_failures <= TOLERATED_FALSE_FAILURES + self.reset_runs / RUNS_FOR_A_FALSE_FAILURE
    }

    /// Whether the next trace that can run after a reset should.
    fn is_due(&self) -> bool {
        self.is_trusted() && self.reset_time <= self.fresh_time * (FRESH_ONE_IN - 1)
    }

    fn charge(&mut self, resets: bool, time: Duration) {
        *if resets { &mut self.reset_time } else { &mut self.fresh_time } += time;
        self.reset_runs += u64::from(resets);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fresh_processes_keep_their_share_of_the_time() {
        let mut resets = Record::default();
        for _ in 0..10_000 {
            let is_due = resets.is_due();
            resets.charge(is_due, Duration::from_micros(if is_due { 100 } else { 2000 }));
        }
        assert!((resets.reset_time.div_duration_f64(resets.fresh_time) - 24.0).abs() < 0.8);
    }
}
