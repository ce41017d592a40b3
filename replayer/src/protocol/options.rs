//! The configuration of a replay, which is handed down whole from the command line to the worker.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lma_oracle::Signature;
use serde::{Deserialize, Serialize};

use super::exploration::Exploration;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// How long the candidate may go without finishing a call.
    pub timeout: Duration,
    /// The most resident bytes of one worker.
    pub memory: u64,
    /// Blocks are checked in full up to this many bytes, and in samples beyond.
    pub whole: u64,
    /// Findings to look past. A signature without a place stands for its whole kind.
    pub ignored: Vec<Signature>,
    /// Each call on a collector goes into the verdict.
    pub logs_calls: bool,
    /// The verdict on a collector says why these objects are still alive at the end, or if there are none, the largest.
    pub why_alive: Option<Vec<lmatrace::ObjectId>>,
    /// For a controlled trace: the scheduler chooses preemptions itself, in place of the trace's.
    pub exploration: Option<Exploration>,
    /// Moves what the system's heap and `mmap` hand out next, by an amount that grows with this.
    pub shift: u8,
    /// Hangs, livelocks and leaks are declared on little evidence. Such a finding has to be confirmed without this.
    pub is_quick: bool,
    /// The trace may run in a worker that was reset after an earlier one. A finding has to be confirmed without this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resets: bool,
    /// Nothing is observed beside the verdict.
    #[serde(skip)]
    pub only_judges: bool,
    /// A run that is still making progress at this time ends as incomplete.
    #[serde(skip)]
    pub deadline: Option<Instant>,
    /// The same, once another thread has set this.
    #[serde(skip)]
    pub interrupt: Option<Arc<AtomicBool>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            memory: lmatrace::physical_memory() / 4 * 3,
            whole: Self::WHOLE,
            ignored: Vec::new(),
            logs_calls: false,
            why_alive: None,
            exploration: None,
            shift: 0,
            is_quick: false,
            resets: false,
            only_judges: false,
            deadline: None,
            interrupt: None,
        }
    }
}

impl Options {
    /// The default `whole`.
    pub const WHOLE: u64 = 256 << 10;
    /// The `whole` at which nothing is sampled.
    pub const EVERY_BYTE: u64 = u64::MAX;

    pub(crate) fn must_stop(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() > deadline)
            || self.interrupt.as_ref().is_some_and(|interrupt| interrupt.load(Relaxed))
    }

    /// The same, but also looking past these findings.
    pub fn ignoring(&self, more: &[Signature]) -> Self {
        Self { ignored: [&self.ignored, more].concat(), ..self.clone() }
    }
}
