//! Does the work of each kind of case. The verdicts are the replayer's and the fuzzer's.

mod against;
mod coverage;
mod mutants;
mod mutation;
mod performance;
mod replays;
mod searches;
mod soak;
mod topics;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use lma_corpus::{Corpus, Entry};
use lma_fuzz::explore::Strategy;
use lma_replayer::{Candidate, Replayer, Signature, Status, Verdict, candidate};
use lmatrace::Trace;

use crate::evidence::{case_path, files};
use crate::plan::{Case, Work};
use crate::result::relocate;
use crate::{CaseResult, Run};

/// Runs the cases of one shard, one after another.
pub struct Runner<'a> {
    run: &'a Run,
    replayer: Replayer,
    /// The folders of the cases are made under it.
    out: &'a Path,
    /// A copy of the run's corpus, which the searches add to.
    corpus: Corpus,
    jobs: usize,
    is_stopped: &'a (dyn Fn() -> bool + Sync),
    /// The signatures that have been reduced already.
    reduced: BTreeSet<Signature>,
}

/// The case that is running.
struct Task<'a> {
    case: &'a Case,
    folder: PathBuf,
    start: Instant,
    /// The time for those parts of the case that can be cut short, such as a search or a reduction.
    time: Duration,
}

impl Task<'_> {
    fn has_time(&self) -> bool {
        self.start.elapsed() < self.time
    }
}

impl<'a> Runner<'a> {
    pub fn new(
        run: &'a Run,
        candidate: Candidate,
        out: &'a Path,
        own_folder: &Path,
        jobs: usize,
        is_stopped: &'a (dyn Fn() -> bool + Sync),
    ) -> anyhow::Result<Self> {
        let corpus = Corpus::at(own_folder.join("corpus"));
        files::copy_missing(run.corpus().root(), corpus.root())?;
        let replayer = Replayer::new(candidate, run.manifest.options.clone());
        Ok(Self { run, replayer, out, corpus, jobs, is_stopped, reduced: BTreeSet::new() })
    }

    /// Whatever goes wrong is this case's result, and no obstacle to the next one.
    pub fn run(&mut self, case: &Case, time: Duration) -> CaseResult {
        let task = Task { case, folder: self.out.join(case_path(&case.id)), start: Instant::now(), time };
        let mut result = self.work(&task).unwrap_or_else(|cause| {
            let status = if cause.is::<candidate::Error>() { Status::Blocked } else { Status::InfraError };
            CaseResult::of(status, format!("{cause:#}"))
        });
        tracing::debug!(case = case.id, status = %result.verdict.status, "ran");
        relocate(&mut result.findings, |path| path.strip_prefix(self.out).unwrap_or(path).into());
        CaseResult { id: case.id.clone(), seconds: task.start.elapsed().as_secs_f64(), ..result }
    }

    fn work(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        match task.case.work {
            Work::Skip(status, ref reason) => Ok(CaseResult::of(status, reason)),
            Work::Probe(probe) => self.probe(task, probe),
            Work::Replay => self.check(task, &self.run.trace(&task.case.id)?),
            Work::Inputs => self.inputs(task),
            Work::Detector(tool) => self.detector(task, tool),
            Work::Faults => self.explore(task, Strategy::Faults, "faults"),
            Work::Schedules(runs) => self.schedules(task, runs),
            Work::Interleavings(bound) => self.explore(task, Strategy::Interleavings { bound }, "interleavings"),
            Work::StopTheWorld => self.explore(task, Strategy::StopTheWorld, "ways of collecting"),
            Work::Topic(topic) => self.topic(task, topic),
            Work::Fuzz(target) => self.fuzz(task, target),
            Work::Differential => self.differential(task),
            Work::Against => self.against(task),
            Work::Performance => self.performance(task),
            Work::Coverage(thresholds) => self.coverage(task, thresholds),
            Work::Mutation(most) => self.mutation(task, most),
            Work::Soak => self.soak(task),
        }
    }

    fn candidate(&self) -> &Candidate {
        self.replayer.candidate()
    }

    fn sources(&self) -> Result<&candidate::Sources, candidate::Error> {
        let lacking = || candidate::Error::Blocked("it needs the sources that the run began with".into());
        self.candidate().sources.as_ref().ok_or_else(lacking)
    }

    fn replayer_for(&self, candidate: Candidate) -> Replayer {
        Replayer::new(candidate, self.run.manifest.options.clone())
    }
}

/// Repeats a case from the evidence, which stays as it is. `trace` replaces the case's own.
pub fn repeat(run: &Run, id: &str, candidate: Candidate, trace: Option<Trace>) -> anyhow::Result<Verdict> {
    let case = run.plan.cases.iter().find(|case| case.id == id);
    let case = case.with_context(|| format!("run {} has no case {id:?}", run.manifest.id))?;
    let earlier = run.result(id);
    // A search is repeated by what it found. Only one that found nothing is run again.
    let found = earlier.as_ref().and_then(|result| result.findings.first()).filter(|_| case.work != Work::Replay);
    let trace = match (trace, found) {
        (None, Some(finding)) => Some(Entry::open(&run.root.join(&finding.trace))?.trace),
        (trace, _) => trace,
    };
    if let Some(trace) = trace {
        let replayer = match case.work {
            Work::Detector(tool) => replays::under_detector(candidate, tool, &run.manifest.options)?,
            _ => Replayer::new(candidate, run.manifest.options.clone()),
        };
        return Ok(match &case.conditions {
            Some(conditions) => conditions.judge(&replayer, &trace)?.0,
            None => lma_fuzz::suite::judge(&replayer, &trace)?,
        });
    }
    let scratch = tempfile::tempdir()?;
    let time = earlier.and_then(|result| Duration::try_from_secs_f64(result.seconds).ok()).unwrap_or_default();
    let mut runner = Runner::new(run, candidate, scratch.path(), scratch.path(), 1, &|| false)?;
    Ok(runner.run(case, time).verdict)
}
