//! Cases that replay given traces: one, or a whole suite.

use std::time::{Duration, Instant};

use lma_fuzz::regression::DETECTOR_SLOWDOWN;
use lma_fuzz::{Samples, suite};
use lma_replayer::candidate::{self, Tool};
use lma_replayer::{Candidate, Contract, Options, Replayer, Signature, Status, Verdict};
use lmatrace::{Op, Profile, Trace};

use super::{Runner, Task};
use crate::CaseResult;
use crate::plan::{Probe, Work};

/// The least and the most time for reducing one finding.
const REDUCTION: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(20));
/// Generated traces in a suite, beside those of the corpus's inputs.
const SAMPLES: u64 = 150;
/// A suite ends after this many. They are mostly one bug, and a detector is slow to describe each.
const MOST_FAILURES: usize = 10;

pub fn under_detector(candidate: Candidate, tool: Tool, options: &Options) -> Result<Replayer, candidate::Error> {
    let options = Options { timeout: options.timeout * DETECTOR_SLOWDOWN, ..options.clone() };
    Ok(Replayer::new(lma_replayer::with_detector(candidate, tool)?, options))
}

impl Runner<'_> {
    pub(super) fn probe(&mut self, task: &Task<'_>, probe: Probe) -> anyhow::Result<CaseResult> {
        let has = match self.replayer.probe() {
            Ok(capabilities) => capabilities,
            Err(verdict) => return Ok((*verdict).into()),
        };
        let (is_there, otherwise) = match probe {
            Probe::Malloc => {
                // The one case in which a refusal is not excused, or a heap that serves nothing would pass a run.
                let size = self.candidate().contract.max_size.unwrap_or(u64::MAX).min(16);
                let trace = Trace::of_one_thread([Op::malloc(1, size), Op::free(1)]);
                return self.explain(task, &self.plain(), &trace, self.replayer.replay(&trace)?);
            }
            Probe::Collector => {
                let promised = self.candidate().contract.collector.iter().flat_map(|it| &it.capabilities);
                return Ok(CaseResult::passed(promised.map(ToString::to_string).collect::<Vec<_>>().join(", ")));
            }
            Probe::Calloc => (has.calloc, "the lab emulates it by clearing"),
            Probe::Realloc => (has.realloc, "the lab emulates it by copying"),
            Probe::AlignedAlloc => (has.aligned, "the lab emulates it by asking for more"),
            Probe::UsableSize => (has.usable_size, "only the requested bytes of a block are checked"),
        };
        Ok(if is_there { CaseResult::passed("its own") } else { CaseResult::of(Status::NotImplemented, otherwise) })
    }

    pub(super) fn plain(&self) -> Replayer {
        self.replayer.ignoring(&[])
    }

    /// Replays a trace on the candidate as its users get it.
    pub(super) fn check(&mut self, task: &Task<'_>, trace: &Trace) -> anyhow::Result<CaseResult> {
        let (mut verdict, replayer) = match &task.case.conditions {
            Some(conditions) => conditions.judge(&self.replayer, trace)?,
            None => (suite::judge(&self.replayer, trace)?, self.plain()),
        };
        // A small heap may refuse all of a case's requests.
        if verdict.status == Status::Incomplete && verdict.refused > 0 {
            verdict.status = Status::Unsupported;
        }
        self.explain(task, &replayer, trace, verdict)
    }

    /// Reduces the verdict's finding if it is the first of its signature. The verdict stands, whatever that shows.
    pub(super) fn explain(
        &mut self,
        task: &Task<'_>,
        replayer: &Replayer,
        trace: &Trace,
        verdict: Verdict,
    ) -> anyhow::Result<CaseResult> {
        let mut result = CaseResult::from(verdict);
        let signature = result.verdict.finding.as_ref().map(|finding| finding.signature.clone());
        let Some(signature) = signature.filter(|signature| !self.reduced.contains(signature)) else {
            return Ok(result);
        };
        let deadline = Instant::now() + task.time.clamp(REDUCTION.0, REDUCTION.1);
        let is_stopped = self.is_stopped;
        let Some(reduced) = lma_fuzz::reduce(replayer, trace, &|_| Instant::now() < deadline && !is_stopped()) else {
            std::fs::create_dir_all(&task.folder)?;
            trace.save(&task.folder.join("flaky.lmat"))?;
            return Ok(CaseResult {
                detail: Some("flaky: it failed once, and not in the runs after".into()),
                ..result
            });
        };
        let reported = lma_fuzz::save_finding(&task.folder.join("findings"), replayer.candidate(), &reduced)?;
        trace.save(&reported.trace.with_file_name("original.lmat"))?;
        result.detail =
            reduced.is_flaky().then(|| format!("flaky: {} of {} runs fail", reported.reproduced, reported.runs));
        result.findings.push(reported);
        self.reduced.insert(signature);
        Ok(result)
    }

    /// The traces of the regressions, the catalogue and the smoke test, in whichever shard they are.
    pub(super) fn named_traces(&self) -> anyhow::Result<Vec<Trace>> {
        let cases = self.run.plan.cases.iter().filter(|case| case.work == Work::Replay);
        let mut traces = cases.map(|case| self.run.trace(&case.id)).collect::<anyhow::Result<Vec<_>>>()?;
        traces.retain(|trace| trace.header.profile != Profile::Misuse);
        Ok(traces)
    }

    /// Those of the corpus's inputs, and then `seeds` fresh ones.
    fn traces_from(&self, contract: &Contract, seeds: u64) -> anyhow::Result<impl Iterator<Item = Trace> + use<>> {
        let candidate = Candidate { contract: contract.clone(), ..self.candidate().clone() };
        let samples = Samples::new(candidate, self.run.manifest.options.clone(), &self.run.corpus())?;
        let inputs = self.run.corpus().input_paths()?.iter().map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
        let (first_seed, count) = (self.run.plan.seed, inputs.len());
        Ok((0..count + seeds as usize).map(move |index| match inputs.get(index) {
            Some(input) => samples.of_input(input),
            None => samples.of_seed(first_seed.wrapping_mul(seeds).wrapping_add((index - count) as u64)),
        }))
    }

    pub(super) fn generated_traces(&self, contract: &Contract) -> anyhow::Result<impl Iterator<Item = Trace> + use<>> {
        self.traces_from(contract, SAMPLES)
    }

    pub(super) fn inputs(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        let traces = self.traces_from(&self.candidate().contract, 0)?;
        self.sweep(traces, |runner, trace| runner.check(task, trace))
    }

    pub(super) fn detector(&mut self, task: &Task<'_>, tool: Tool) -> anyhow::Result<CaseResult> {
        let replayer = under_detector(self.candidate().clone(), tool, &self.run.manifest.options)?;
        let further = self.generated_traces(&replayer.candidate().contract)?.take_while(|_| task.has_time());
        let traces = self.named_traces()?.into_iter().chain(further);
        self.sweep(traces, |runner, trace| runner.explain(task, &replayer, trace, replayer.replay(trace)?))
    }

    /// Sums up many traces as one case. Those that gave no verdict are counted, and fail it only if all did.
    pub(super) fn sweep(
        &mut self,
        traces: impl Iterator<Item = Trace>,
        mut judge: impl FnMut(&mut Self, &Trace) -> anyhow::Result<CaseResult>,
    ) -> anyhow::Result<CaseResult> {
        let (mut tried, mut judged, mut calls, is_stopped) = (0, 0, 0, self.is_stopped);
        let (mut failure, mut findings, mut signatures) = (None::<Verdict>, Vec::new(), Vec::new());
        for trace in traces.take_while(|_| !is_stopped()) {
            let result = judge(self, &trace)?;
            let status = result.verdict.status;
            if matches!(status, Status::Blocked | Status::InfraError) && failure.is_none() {
                return Ok(result);
            }
            (tried, calls) = (tried + 1, calls + result.verdict.calls);
            judged += usize::from(result.has_passed() || result.is_fault());
            if result.is_fault() {
                signatures.extend(result.signatures().into_iter().cloned());
                findings.extend(result.findings);
                failure.get_or_insert(result.verdict);
            }
            // A waived failure must not end the suite before a new one. Each further hang would cost the whole timeout.
            let is_waived =
                |signature: &&Signature| self.run.plan.campaign.waivers.iter().any(|it| it.names(signature));
            if status == Status::Timeout || signatures.iter().filter(|it| !is_waived(it)).count() >= MOST_FAILURES {
                break;
            }
        }
        signatures.sort();
        signatures.dedup();
        let verdict = match failure {
            Some(verdict) => Verdict {
                reason: Some(signatures.iter().map(Signature::to_string).collect::<Vec<_>>().join(", ")),
                ..verdict
            },
            None if judged == 0 => Verdict::new(Status::Incomplete, Some("no trace ran to a verdict".into())),
            None => Verdict::new(Status::Pass, None),
        };
        let detail = Some(format!("{judged} of {tried} traces ran to a verdict"));
        Ok(CaseResult {
            findings,
            detail,
            met: signatures.into_iter().collect(),
            ..Verdict { calls, ..verdict }.into()
        })
    }
}
