//! What an engine tells its session.

use std::path::PathBuf;

use lma_replayer::{Observed, Reached, Signature};
use lmatrace::{Concurrency, Trace};
use serde::{Deserialize, Serialize};

use crate::confirm::is_threaded;
use crate::method::Method;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    /// Traces that ran to a verdict, and their calls.
    pub traces: u64,
    pub calls: u64,
    pub threaded_traces: u64,
    pub controlled_traces: u64,
    /// Those that ran in a worker that had been reset, and not in a fresh process.
    pub reset_traces: u64,
    /// Those that ran on an aged heap.
    pub continued_traces: u64,
    pub faults_fired: u64,
    /// Traces that ended with no verdict, such as at the limit on memory.
    pub inconclusive: u64,
}

impl Counts {
    /// For one run that came to a verdict.
    pub(crate) fn of(trace: &Trace, run: &Observed) -> Self {
        Self {
            traces: u64::from(run.served > 0 || run.verdict.finding.is_some()),
            calls: run.verdict.calls + run.repeated_calls,
            threaded_traces: is_threaded(trace).into(),
            controlled_traces: u64::from(trace.header.concurrency == Concurrency::Controlled),
            reset_traces: run.was_reset.into(),
            faults_fired: run.verdict.faults_fired,
            ..Self::default()
        }
    }

    /// The same on an aged heap.
    pub(crate) fn of_continued(trace: &Trace, run: &Observed) -> Self {
        let counts = Self::of(trace, run);
        Self { continued_traces: counts.traces, ..counts }
    }
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            traces: self.traces + more.traces,
            calls: self.calls + more.calls,
            threaded_traces: self.threaded_traces + more.threaded_traces,
            controlled_traces: self.controlled_traces + more.controlled_traces,
            reset_traces: self.reset_traces + more.reset_traces,
            continued_traces: self.continued_traces + more.continued_traces,
            faults_fired: self.faults_fired + more.faults_fired,
            inconclusive: self.inconclusive + more.inconclusive,
        }
    }
}

/// From an engine to its session.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// The counts since the previous note, and the reason of the latest inconclusive trace.
    Progress(Counts, Option<String>),
    /// The places in the first candidate that this engine has not told of before.
    Reached(Vec<Reached>),
    /// `side` is an index into the candidates.
    Failure {
        side: usize,
        signature: Signature,
        ignored: Vec<Signature>,
        found_by: Vec<Method>,
        trace: PathBuf,
    },
    Cost {
        side: usize,
        trace: PathBuf,
    },
}
