//! What the user can choose about a recording.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Under [`Stacks::Sampled`], the mean number of allocated bytes between two call sites.
const SAMPLE_BYTES: u64 = 128 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Ends the recording after this long. The program runs on.
    pub duration: Option<Duration>,
    /// Ends the recording before the trace outgrows this many bytes. The program runs on.
    pub max_size: Option<u64>,
    /// Orders threads by one shared counter, as on machines whose cycle counters are not in step.
    pub shared_counter: bool,
    /// Attaches even to a process whose seccomp filter is not known to allow what the hook does.
    pub despite_seccomp: bool,
    pub stacks: Option<Stacks>,
}

/// Which allocations get a call site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Stacks {
    All,
    Sampled,
}

impl Options {
    /// As [`crate::protocol::Settings`] has it.
    pub(crate) fn sample_bytes(&self) -> u64 {
        self.stacks.map_or(0, |stacks| if stacks == Stacks::All { 1 } else { SAMPLE_BYTES })
    }
}
