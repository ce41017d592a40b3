//! Keeps the traces on which a candidate takes far more memory than it should need.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lma_minimizer::{Failure, Problem, Rate};
use lma_replayer::Replayer;
use lmatrace::Trace;
use serde::Serialize;

/// A trace on which a candidate needs many times the memory of another, or of what is live. That breaks no contract.
#[derive(Clone, Debug, Serialize)]
pub struct Cost {
    pub allocator: String,
    pub peak_bytes: u64,
    /// `None` for a steady cycle that grew the heap by `peak_bytes` without a leak.
    pub against_peak_bytes: Option<u64>,
    pub calls: u64,
    pub trace: PathBuf,
}

pub fn is_costlier(bytes: u64, than: u64) -> bool {
    bytes >= 4 * than && bytes >= than + (16 << 20)
}

pub struct Costs<'a> {
    replayers: &'a [Replayer],
    folder: PathBuf,
    pub all: Vec<Cost>,
}

impl<'a> Costs<'a> {
    pub fn new(replayers: &'a [Replayer], out: &Path) -> Self {
        Self { replayers, folder: out.join("costs"), all: Vec::new() }
    }

    /// Reduces a trace on which this side [`is_costlier`] than the other, and saves it.
    pub fn take(&mut self, side: usize, trace: Trace, budget: Duration) -> anyhow::Result<()> {
        let peaks = |trace: &Trace| {
            let peak = |side: usize| {
                let run = self.replayers[side].observe(trace, self.replayers[side].options()).ok()?;
                (run.verdict.reason.is_none() && run.verdict.refused == 0).then_some(run.peak_bytes)
            };
            Some((peak(side)?, peak(1 - side)?)).filter(|&(ours, theirs)| is_costlier(ours, theirs))
        };
        let Some(first) = peaks(&trace) else { return Ok(()) };
        let deadline = Instant::now() + budget;
        let (test, go_on) =
            (|trace: &Trace| peaks(trace).map(|_| Failure::default()), |_: &Trace| Instant::now() < deadline);
        let mut problem = Problem::new(trace.clone(), Failure::default(), Rate { failures: 1, runs: 1 }, &test, &go_on);
        lma_minimizer::minimize(&mut problem);
        let (trace, (peak_bytes, against_peak_bytes)) =
            peaks(problem.best()).map_or((&trace, first), |peaks| (problem.best(), peaks));
        self.save(side, trace, peak_bytes, Some(against_peak_bytes))
    }

    pub fn save(
        &mut self,
        side: usize,
        trace: &Trace,
        peak_bytes: u64,
        against_peak_bytes: Option<u64>,
    ) -> anyhow::Result<()> {
        let allocator = self.replayers[side].candidate().name.clone();
        std::fs::create_dir_all(&self.folder)?;
        let path = self.folder.join(format!("{}.txt", lma_corpus::file_stem(&allocator, trace)));
        trace.save(&path)?;
        if self.all.iter().all(|cost| cost.trace != path) {
            self.all.push(Cost { allocator, peak_bytes, against_peak_bytes, calls: trace.calls(), trace: path });
        }
        Ok(())
    }
}
