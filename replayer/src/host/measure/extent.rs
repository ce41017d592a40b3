//! How much of a trace's work a timed replay does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lmatrace::ProcessId;

#[derive(Clone, Debug, Default)]
pub struct Extent {
    /// Each page of a block up to this size is written to, and only the first page of a larger one. With 0, none is.
    pub fill_limit: u64,
    /// The exceptions to that in each process, in the order of their events.
    pub fills: BTreeMap<ProcessId, Arc<[Fill]>>,
    /// The processes that are replayed, each with the factor by which its time counts.
    pub processes: BTreeMap<ProcessId, f64>,
    /// How long the program ran, if the trace tells.
    pub duration: Option<Duration>,
    /// The numbers of the events that are left out of each process, in order. With a block goes all that is done to it.
    pub omitted: BTreeMap<ProcessId, Arc<[u64]>>,
}

/// How far a block has been written to, once the event with this number is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fill {
    pub event: u64,
    pub slot: u32,
    /// With 0, the event makes or resizes the block and does not fill it.
    pub bytes: u64,
}
