//! Cases that search: the fuzzer, each fault in turn, and random schedules.

use std::time::{Duration, Instant};

use lma_analysis::units::count;
use lma_fuzz::engine::Engine;
use lma_fuzz::explore::{self, Strategy};
use lma_fuzz::session::{self, Counts, Observer};
use lma_fuzz::{Reported, minimum};
use lma_replayer::{Candidate, Status, Verdict};
use lmatrace::{Op, Site, Trace};

use super::{Runner, Task};
use crate::CaseResult;
use crate::plan::Target;

const SHORTEST_SEARCH: Duration = Duration::from_millis(400);
/// The least and the most time for the reductions that are left when a search ends.
const AFTERMATH: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(30));
/// Two preemptions, which is enough for most races.
const SCHEDULE_DEPTH: u32 = 3;
const EARLIER_FINDINGS: usize = 30;

struct Timer<'a> {
    end: Instant,
    is_stopped: &'a (dyn Fn() -> bool + Sync),
}

impl Observer for Timer<'_> {
    fn is_cancelled(&self) -> bool {
        Instant::now() > self.end || (self.is_stopped)()
    }
}

impl Runner<'_> {
    pub(super) fn fuzz(&mut self, task: &Task<'_>, target: Target) -> anyhow::Result<CaseResult> {
        if target == Target::Faults && !self.meets_faults()? {
            return Ok(CaseResult::of(Status::Unsupported, "no injected fault reaches it"));
        }
        self.search(task, target, None)
    }

    pub(super) fn differential(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        let earlier = self.run.against()?;
        let has_threads = self.candidate().contract.threads && earlier.contract.threads;
        self.search(task, if has_threads { Target::Threads } else { Target::Calls }, Some(earlier))
    }

    fn search(&mut self, task: &Task<'_>, target: Target, against: Option<Candidate>) -> anyhow::Result<CaseResult> {
        let campaign = &self.run.plan.campaign;
        let fuzz = campaign.fuzz.clone().unwrap_or_default();
        let plan = session::Plan {
            without: Vec::new(),
            candidate: self.candidate().clone(),
            options: self.run.manifest.options.clone(),
            engine: Engine::Libfuzzer,
            time: task.time.max(SHORTEST_SEARCH),
            seed: task.case.seed,
            jobs: self.jobs,
            // A finding that is waived, or is the earlier build's, must not use up the room for a new one.
            max_findings: fuzz.max_findings.get()
                + campaign.waivers.len()
                + against.as_ref().map_or(0, |_| EARLIER_FINDINGS),
            against,
            threads: target != Target::Calls,
            faults: target == Target::Faults,
            out: task.folder.clone(),
            corpus: self.corpus.clone(),
        };
        let end = Instant::now() + plan.time + (plan.time / 2).clamp(AFTERMATH.0, AFTERMATH.1);
        let mut outcome = session::run(&plan, &Timer { end, is_stopped: self.is_stopped })?;
        // A bug that only the earlier build has is one that was fixed.
        let own = &self.candidate().name;
        let fixed: Vec<_> = outcome.findings.extract_if(.., |it| it.allocator != *own).map(|it| it.signature).collect();
        outcome.unconfirmed.retain(|it| it.allocator == *own);
        if !fixed.is_empty() && outcome.findings.is_empty() {
            (outcome.status, outcome.reason) = (Status::Pass, None);
        }
        let Counts { traces, calls, threaded_traces, faults_fired, .. } = outcome.counts;
        let shortfall = minimum::shortfall(&[
            (traces, fuzz.min_traces, "traces"),
            (faults_fired, if target == Target::Faults { minimum::OF_A_KIND } else { 0 }, "faults that fired"),
        ]);
        let verdict = match (outcome.status, outcome.unconfirmed.first()) {
            (Status::Pass | Status::Incomplete, Some(miss)) => {
                Verdict::new(Status::Incomplete, Some(format!("flaky: {} showed and never again", miss.signature)))
            }
            (Status::Pass, None) if shortfall.is_some() => Verdict::new(Status::Incomplete, shortfall),
            (status, _) => Verdict::new(status, outcome.reason),
        };
        let [traces, threaded, fired] = [traces, threaded_traces, faults_fired].map(|it| count(it as f64));
        let mut detail = format!("{traces} traces, {threaded} with threads, {fired} faults fired");
        detail.extend(fixed.iter().map(|signature| format!("; the earlier build has {signature}")));
        Ok(with_findings(Verdict { calls, faults_fired, ..verdict }, outcome.findings, detail))
    }

    /// A heap in a pool of its own never asks the system for memory.
    fn meets_faults(&self) -> anyhow::Result<bool> {
        for injection in [Op::Fault { site: Site::Growth, nth: 1, lasting: true }, Op::Limit { bytes: 0 }] {
            let requests = (4..=26).map(|shift| Op::malloc(shift, 1 << shift));
            let admitted = requests.filter(|op| self.candidate().contract.admits(op.size().unwrap_or(0), 1));
            let verdict = self.replayer.replay(&Trace::of_one_thread([injection].into_iter().chain(admitted)))?;
            if verdict.status != Status::Incomplete {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn schedules(&mut self, task: &Task<'_>, runs: u64) -> anyhow::Result<CaseResult> {
        self.explore(task, Strategy::Pct { depth: SCHEDULE_DEPTH, seed: task.case.seed, runs }, "schedules")
    }

    pub(super) fn explore(&self, task: &Task<'_>, strategy: Strategy, what: &str) -> anyhow::Result<CaseResult> {
        let (trace, is_stopped) = (self.run.trace(&task.case.id)?, self.is_stopped);
        let corpus = lma_corpus::Corpus::at(task.folder.join("corpus"));
        let outcome = explore::explore(&self.replayer, &trace, strategy, &task.folder, &corpus, &|_| !is_stopped())?;
        let mut detail = format!("{} {what} tried", outcome.runs);
        let verdict = match outcome.status {
            Status::Pass => {
                detail = format!("{detail}; {}", outcome.reason);
                Verdict::new(Status::Pass, None)
            }
            Status::Incomplete if outcome.runs == 0 => Verdict::new(Status::Unsupported, Some(outcome.reason)),
            status => Verdict::new(status, Some(outcome.reason)),
        };
        Ok(with_findings(verdict, outcome.findings, detail))
    }
}

fn with_findings(mut verdict: Verdict, findings: Vec<Reported>, detail: String) -> CaseResult {
    if let Some(first) = findings.first() {
        let signatures: Vec<_> = findings.iter().map(|finding| finding.signature.to_string()).collect();
        (verdict.status, verdict.reason) = (first.kind.status(), Some(signatures.join(", ")));
        verdict.finding = Some(first.detail.clone());
    }
    CaseResult { findings, detail: Some(detail), ..verdict.into() }
}
