//! The figures that two recordings are compared by.

use lmatrace::StackFrame;
use serde::Serialize;

use crate::profile::Usage;
use crate::units;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    #[strum(to_string = "allocations")]
    Allocations,
    #[strum(to_string = "allocated bytes")]
    AllocatedBytes,
    #[strum(to_string = "peak live bytes")]
    PeakLiveBytes,
    #[strum(to_string = "live bytes at the end")]
    LiveBytesAtEnd,
}

impl Measure {
    pub(super) fn of(self, usage: &Usage) -> f64 {
        match self {
            Self::Allocations => usage.allocated.blocks,
            Self::AllocatedBytes => usage.allocated.bytes,
            Self::PeakLiveBytes => usage.at_peak.bytes,
            Self::LiveBytesAtEnd => usage.at_end.bytes,
        }
    }

    /// A figure as a person reads it.
    pub fn show(self, figure: u64) -> String {
        if self == Self::Allocations { units::count(figure as f64) } else { units::bytes(figure as f64) }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub measure: Measure,
    pub old: u64,
    pub new: u64,
    /// A function and its callers, as in `parse < load < main`. `None` for a total.
    pub site: Option<String>,
    /// One of the site's stacks, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<StackFrame>,
}
