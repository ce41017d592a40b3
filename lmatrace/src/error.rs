//! Why a trace is bad input, and where.

use std::io;

use crate::{Exceeded, FORMAT_VERSION, ObjectId, ProcessId, ThreadId};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("not an LMA-TRACE file: {0}")]
    Foreign(&'static str),
    #[error("cannot import it: {0}")]
    Log(&'static str),
    #[error("{0} needs a newer lma-lab; this one reads LMA-TRACE/{FORMAT_VERSION}")]
    Newer(String),
    /// The trace is valid as far as it was read, but is too large.
    #[error("{0}")]
    Limit(String),
    #[error("{place}: {cause}")]
    Malformed { place: Place, cause: String },
    #[error("event {number}{}: {violation}", line.map(|line| format!(" (line {line})")).unwrap_or_default())]
    Invalid { number: u64, line: Option<u64>, violation: Violation },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Place {
    #[strum(to_string = "damaged at byte {0}")]
    Byte(u64),
    #[strum(to_string = "line {0}")]
    Line(u64),
}

impl Place {
    pub(crate) fn malformed(self, cause: impl Into<String>) -> Error {
        Error::Malformed { place: self, cause: cause.into() }
    }
}

/// A rule of the format that one event breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("object o{0} is not live")]
    DeadObject(ObjectId),
    #[error("object o{0} is already live")]
    LiveObject(ObjectId),
    #[error("o{object} was last used by t{owner}, and no happens-before path leads from there; add after=t{owner}")]
    Unordered { object: ObjectId, owner: ThreadId },
    #[error("the search for paths through other threads is past its limit; add after=t{owner}")]
    Indirect { owner: ThreadId },
    #[error("after=t{0} points to no earlier event of another thread, so it could only be part of a cycle")]
    Cycle(ThreadId),
    #[error("thread t{0} has detached")]
    DetachedThread(ThreadId),
    #[error("attach is not the first event of thread t{0}")]
    LateAttach(ThreadId),
    #[error("process p{0} has ended")]
    EndedProcess(ProcessId),
    #[error("begin is not the first event of process p{0}")]
    LateBegin(ProcessId),
    #[error("the size overflows, so the call can only have failed")]
    Overflow,
    #[error("alignment {0} is not a power of two, so the call can only have failed")]
    Alignment(u64),
    #[error("{live} live bytes exceed the trace's quota of {quota}")]
    Quota { live: u64, quota: u64 },
    #[error("abuse needs `profile misuse` in the header")]
    Abuse,
    #[error("the round of a destructor is from 1 to {}", crate::DESTRUCTOR_ROUNDS)]
    Round,
    #[error("the allocator has been unloaded, so threads can only wait, start and exit")]
    Unloaded,
    #[error("a collector event needs `profile collector` in the header")]
    CollectorEvent,
    #[error("this event has no meaning under `profile collector`")]
    ManualEvent,
    #[error("o{object} belongs to t{owner}, which has not published it")]
    Unpublished { object: ObjectId, owner: ThreadId },
    #[error("{0}")]
    Layout(&'static str),
    #[error("{0}")]
    Heap(&'static str),
    #[error("its object is older than a mark of its heap, and cannot be used before the rewind")]
    BeforeMark,
    #[error("a barrier must part a call that marks or empties a heap from other threads' uses of its objects")]
    NeedsBarrier,
    #[error("a mark before it is wrong: {0}")]
    Mark(&'static str),
    #[error(transparent)]
    Exceeded(#[from] Exceeded),
}
