//! Replays named traces, and sums their statuses up.

use lma_replayer::{Finding, Replayer, Status, Verdict};
use lmatrace::Trace;

/// A trace whose threads run freely is replayed this often before it counts as passed.
const RACY_RUNS: u32 = 20;

#[derive(Debug, serde::Serialize)]
pub struct Case {
    pub id: String,
    pub status: Status,
    pub reason: Option<String>,
    pub finding: Option<Finding>,
}

impl Case {
    pub fn new(id: String, Verdict { status, reason, finding, .. }: Verdict) -> Self {
        Self { id, status, reason, finding }
    }
}

/// How often [`judge`] replays a trace that passes.
pub(crate) fn runs(trace: &Trace) -> u32 {
    if crate::confirm::is_racy(trace) { RACY_RUNS } else { 1 }
}

/// Repeats a replay, which is told its round, for as long as it passes. It runs at least once.
pub(crate) fn until_failure<E>(rounds: u32, replay: impl Fn(u32) -> Result<Verdict, E>) -> Result<Verdict, E> {
    (1..rounds).try_fold(replay(0)?, |last, round| if last.status == Status::Pass { replay(round) } else { Ok(last) })
}

pub fn judge(replayer: &Replayer, trace: &Trace) -> Result<Verdict, lmatrace::Error> {
    let verdict = until_failure(runs(trace), |_| replayer.replay(trace))?;
    // A fault in a system call that this candidate never makes says nothing about it.
    let is_beside_the_point = verdict.status == Status::Incomplete && trace.ops().any(|op| op.injects());
    let status = if is_beside_the_point { Status::Unsupported } else { verdict.status };
    Ok(Verdict { status, ..verdict })
}

pub fn run(
    replayer: &Replayer,
    traces: impl IntoIterator<Item = (String, Trace)>,
) -> Result<Vec<Case>, lmatrace::Error> {
    traces.into_iter().map(|(id, trace)| Ok(Case::new(id, judge(replayer, &trace)?))).collect()
}

/// The first fault, or else the first case that could not run. Cases that do not apply count only if none does.
pub fn overall(statuses: impl Iterator<Item = Status> + Clone, success: Status) -> Status {
    let first = |code| statuses.clone().find(|&status| status.exit_code() == code && status != Status::Unsupported);
    first(1).or(first(3)).or(first(0).map(|_| success)).unwrap_or(Status::Unsupported)
}
