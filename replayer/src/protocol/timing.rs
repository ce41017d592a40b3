//! What a timed worker is asked to measure, and the form in which it writes the time of each call.

use lmatrace::ProcessId;
use serde::{Deserialize, Serialize};

use super::batch::BATCH_STEPS;

/// The batches of a long trace are divided into this many parts, so that a pass can time the single calls of one.
pub const PARTS: usize = 5;

/// A `Survey` step answers in the place of the calls' times, with an address and a usable size for this many cells.
pub const SURVEYED_CELLS: usize = BATCH_STEPS / 2;

/// The batches whose calls are timed one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimedCalls {
    None,
    Part(usize),
    All,
}

impl TimedCalls {
    pub(crate) fn covers(self, part: usize) -> bool {
        self == TimedCalls::All || self == TimedCalls::Part(part)
    }
}

/// The part of a process's batch, by its index.
pub fn part(process: ProcessId, batch: usize) -> usize {
    (process as usize + batch) % PARTS
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// Blocks up to this many bytes are written to, as a program would.
    pub fill_limit: u64,
    pub timed_calls: TimedCalls,
    pub counts_system_calls: bool,
    pub process: ProcessId,
}

/// One call that was timed by itself. The timed loop writes the same form.
pub struct CallTime {
    pub ticks: u64,
    /// It was a `realloc` that moved its block, or a call in which a collector worked.
    pub moved: bool,
}

impl CallTime {
    pub fn encode(self) -> u64 {
        self.ticks << 2 | u64::from(self.moved) << 1 | 1
    }

    /// `None` for a step that made no call.
    #[inline]
    pub fn decode(word: u64) -> Option<Self> {
        (word & 1 != 0).then_some(Self { ticks: word >> 2, moved: word & 2 != 0 })
    }
}
