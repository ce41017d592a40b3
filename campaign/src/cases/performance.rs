//! Time, memory and percentiles, taken as `compare` takes them.

use std::time::Duration;

use anyhow::Context;
use lma_analysis::{Entry, Settings, units};
use lma_replayer::{Status, Verdict};

use super::{Runner, Task};
use crate::CaseResult;
use crate::evidence::machine;
use crate::result::{Figures, Performance};

const MOST_PATIENCE: Duration = Duration::from_secs(10);

impl Runner<'_> {
    pub(super) fn performance(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        let checked = self.check(task, &self.run.trace(&task.case.id)?)?;
        if !checked.has_passed() {
            return Ok(checked);
        }
        if checked.verdict.refused > 0 {
            return Ok(CaseResult::of(Status::Unsupported, "it cannot hold the workload, so its time would mislead"));
        }
        let settings = Settings {
            options: self.run.manifest.options.clone(),
            touches: true,
            is_detailed: true,
            patience: task.time.min(MOST_PATIENCE),
            idle: Duration::ZERO,
            confirms: false,
        };
        let entries = vec![Entry::from(self.candidate().clone())];
        let mut comparison =
            lma_analysis::compare(&self.run.trace_path(&task.case.id), None, entries, &settings, &|_| {})?;
        let entry = comparison.allocators.pop().context("the comparison lost its candidate")?;
        let Some(seconds) = entry.seconds else {
            return Ok(Verdict { finding: entry.finding, ..Verdict::new(entry.status, entry.reason) }.into());
        };
        if entry.latency_ns.values().all(|latency| latency.status != Status::Pass) {
            return Ok(CaseResult::of(Status::InsufficientSamples, "too few calls for a 99th percentile"));
        }
        let figures = Performance {
            processor: machine::processor(),
            seconds,
            empty_seconds: comparison.method.empty_seconds,
            peak_rss_bytes: entry.memory.map(|memory| memory.peak_rss_bytes),
            latency_ns: entry.latency_ns.into_iter().map(|(call, latency)| (call.to_string(), latency)).collect(),
        };
        let detail =
            format!("{} calls in {}", units::count(checked.verdict.calls as f64), units::seconds(seconds.median));
        Ok(CaseResult { detail: Some(detail), figures: Some(Figures::Performance(figures)), ..checked })
    }
}
