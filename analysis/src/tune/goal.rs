//! What a tuning is for, and what counts as a gain in it.

use serde::Serialize;

use crate::compare::{Entry, Memory, RealRuns};
use crate::interval::Interval;

/// A gain must be at least this share, and these seconds or bytes.
const WORTHWHILE_SHARE: f64 = 0.05;
const WORTHWHILE_SECONDS: f64 = 0.001;
const WORTHWHILE_BYTES: f64 = 524_288.0;
/// A gap of this multiple of the width of both intervals is clear even after few runs.
const WIDE_GAP: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Time,
    /// Resident memory, averaged over the program's time.
    Memory,
}

impl Goal {
    pub(super) fn other(self) -> Self {
        if self == Self::Time { Self::Memory } else { Self::Time }
    }

    /// Whether the step from one figure to a lower one is large enough to matter.
    pub(super) fn matters(self, before: f64, after: f64) -> bool {
        let least = if self == Self::Time { WORTHWHILE_SECONDS } else { WORTHWHILE_BYTES };
        before - after >= least.max(before * WORTHWHILE_SHARE)
    }

    /// Whether the intervals are apart, and the step matters. Anything else is a tie.
    pub(super) fn is_gain(self, before: Interval, after: Interval) -> bool {
        after.high < before.low && self.matters(before.median, after.median)
    }

    /// In a whole program, a smaller share of time matters. Less CPU time is a gain too, as for a program that mostly waits.
    pub(super) fn is_real_gain(self, before: &RealRuns, after: &RealRuns) -> bool {
        let is_less = |before: Interval, after: Interval| after.high + WORTHWHILE_SECONDS < before.low;
        match (self, real_memory(before, after)) {
            (Self::Memory, [before, after]) => self.is_gain(before, after),
            (Self::Time, _) => {
                is_less(before.seconds, after.seconds)
                    || (is_less(before.cpu_seconds, after.cpu_seconds) && !is_less(after.seconds, before.seconds))
            }
        }
    }

    /// `None` unless it has passed its checked replay.
    pub(super) fn in_replay(self, entry: &Entry) -> Option<Interval> {
        let figure = if self == Self::Time { entry.seconds } else { entry.memory.as_ref().and_then(mean_bytes) };
        figure.filter(|_| entry.is_contender())
    }
}

pub fn is_far_lower(before: Interval, after: Interval) -> bool {
    before.low - after.high > WIDE_GAP * (before.high - before.low + after.high - after.low)
}

/// Whole programs are held against each other by their peaks if a run was too short to be sampled.
pub fn real_memory(before: &RealRuns, after: &RealRuns) -> [Interval; 2] {
    before.mean_rss_bytes.zip(after.mean_rss_bytes).map_or([before.peak_rss_bytes, after.peak_rss_bytes], Into::into)
}

/// Averaged over the program's time, or over its calls if the trace has no times.
pub fn mean_bytes(memory: &Memory) -> Option<Interval> {
    let readings = memory.timeline.iter().map(|reading| reading.rss_bytes as f64);
    let over_calls = || Interval::of(&[readings.reduce(|sum, it| sum + it)? / memory.timeline.len() as f64]);
    memory.mean_rss_bytes.or_else(over_calls)
}
