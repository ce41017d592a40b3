//! Time and memory beside those of an earlier build.

use lma_analysis::bench::gate::{Outcome, SideBySide, Tolerance, side_by_side};
use lma_analysis::units::bytes;
use lma_replayer::{Status, Verdict};

use super::{Runner, Task};
use crate::CaseResult;
use crate::result::Figures;

impl Runner<'_> {
    pub(super) fn against(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        let trace = self.run.trace(&task.case.id)?;
        let checked = self.check(task, &trace)?;
        if !checked.has_passed() {
            return Ok(checked);
        }
        let (builds, options) = ([self.run.against()?, self.candidate().clone()], &self.run.manifest.options);
        // What the earlier build gets wrong or cannot hold is no fault of this one, and its time would mean nothing.
        let earlier = self.replayer_for(builds[0].clone()).replay(&trace)?;
        let cannot_compare = |Verdict { status, reason, .. }| {
            let reason = format!("the earlier build gives {status}: {}", reason.unwrap_or_default());
            CaseResult::of(
                if matches!(status, Status::Blocked | Status::InfraError) { status } else { Status::Unsupported },
                reason,
            )
        };
        match (earlier.refused, checked.verdict.refused) {
            (1.., _) => return Ok(CaseResult::of(Status::Unsupported, "the earlier build cannot hold the workload")),
            _ if earlier.status != Status::Pass => return Ok(cannot_compare(earlier)),
            (0, 1..) => return Ok(CaseResult::of(Status::Fail, "it refuses requests that the earlier build serves")),
            (0, 0) => {}
        }
        let tolerance = self.run.plan.campaign.against;
        Ok(match side_by_side(&trace, &builds, options, tolerance, self.is_stopped)? {
            Outcome::Measured(figures) => judge(figures, tolerance, checked.verdict),
            Outcome::OldFailed(verdict) => cannot_compare(verdict),
            Outcome::NewFailed(verdict) => verdict.into(),
            Outcome::Stopped => CaseResult::of(Status::Incomplete, "it was stopped"),
        })
    }
}

fn judge(figures: SideBySide, tolerance: Tolerance, checked: Verdict) -> CaseResult {
    let sizes = [("at the peak", figures.peak_rss_bytes), ("on average", figures.mean_rss_bytes)];
    let larger = sizes.into_iter().filter_map(|(when, pair)| {
        let [old, new] = pair.filter(|&pair| tolerance.is_larger(pair))?.map(|it| bytes(it.median));
        Some(format!("more than {}% larger {when}, from {old} to {new}", tolerance.larger))
    });
    let slower = tolerance.is_slower(figures.time_ratio).then(|| format!("more than {}% slower", tolerance.slower));
    let faults: Vec<_> = slower.into_iter().chain(larger).collect();
    let (status, reason) = if !faults.is_empty() {
        (Status::Fail, Some(faults.join("; ")))
    } else if tolerance.is_too_noisy(figures.time_ratio) {
        (Status::Incomplete, Some("the machine is too noisy to tell".into()))
    } else if figures.peak_rss_bytes.is_none() {
        (Status::Incomplete, Some("the kernel does not tell the resident memory".into()))
    } else {
        (Status::Pass, None)
    };
    let detail = Some(format!("time {} in {} rounds", figures.time_change(), figures.rounds));
    CaseResult { detail, figures: Some(Figures::Against(figures)), ..Verdict { status, reason, ..checked }.into() }
}
