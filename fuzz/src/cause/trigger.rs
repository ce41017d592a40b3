//! What a reduced trace cannot do without.

use std::collections::BTreeSet;

use foldhash::HashSet;
use lma_minimizer::race::{FEW_CALLS, is_preempted};
use lmatrace::{At, Name, Op, Site};

use crate::Reduced;
use crate::confirm::is_racy;

/// Sizes are alike within this factor, and all up to this size are.
const SIZE_FACTOR: u64 = 4;
const SMALL_BYTES: u64 = 64;
const SCALE_FACTOR: u64 = 64;

#[derive(Debug)]
pub struct Trigger {
    /// The kinds of event beyond `malloc` and `free`, but for the last call, which may only reveal the damage.
    events: BTreeSet<&'static str>,
    /// Races and faults. Revealing damage takes neither, so they belong to the cause.
    conditions: BTreeSet<&'static str>,
    /// The functions in which calls are preempted.
    preempted: HashSet<Name>,
    sizes: BTreeSet<u64>,
    is_cut_short: bool,
    pub is_flaky: bool,
}

const RACE: &str = "race";

impl Trigger {
    pub fn of(reduced: &Reduced, is_cut_short: bool) -> Self {
        let trace = &reduced.trace;
        let last_call = trace.events.iter().rposition(|event| event.op.is_call());
        let earlier = trace.ops().enumerate().filter(|&(index, _)| Some(index) != last_call);
        let events = earlier.filter_map(|(_, op)| match op {
            Op::Alloc { align: 17.., .. } => Some("aligned"),
            Op::Alloc { .. } | Op::Free { .. } | Op::Attach | Op::Checkpoint | Op::Barrier | Op::Recover => None,
            _ if op.is_scheduling() || op.injects() => None,
            _ => Some(op.name()),
        });
        let faults = trace.ops().filter_map(|op| match op {
            Op::Fault { site: Site::Munmap, .. } => Some("munmap"),
            Op::Fault { site: Site::Madvise, .. } => Some("madvise"),
            Op::Fault { site: Site::Mprotect, .. } => Some("mprotect"),
            _ => op.injects().then_some("growth"),
        });
        let is_flaky = is_racy(trace) && reduced.is_flaky();
        let function = |op| if let Op::Preempt { at: At::Location(at), .. } = op { Some(at.function) } else { None };
        Self {
            events: events.collect(),
            conditions: faults.chain((is_flaky || is_preempted(trace)).then_some(RACE)).collect(),
            preempted: trace.ops().filter_map(function).collect(),
            sizes: trace.ops().filter_map(|op| op.size()).map(|size| size.max(SMALL_BYTES)).collect(),
            // A trace this short has little to spare, however its reduction ended.
            is_cut_short: is_cut_short && trace.calls() > FEW_CALLS,
            is_flaky,
        }
    }

    /// Whether the other trace has all that this one needs.
    pub fn is_within(&self, other: &Self) -> bool {
        let has_conditions = match other.is_cut_short {
            true => self.conditions.is_subset(&other.conditions),
            false => self.conditions == other.conditions,
        };
        if self.conditions.contains(RACE) {
            // Its calls only bring the threads to the place, and there are many ways to do that.
            let is_unplaced = self.preempted.is_empty() || other.preempted.is_empty();
            return has_conditions && (is_unplaced || !self.preempted.is_disjoint(&other.preempted));
        }
        let is_there =
            |&&size: &&u64| other.sizes.range(size / SIZE_FACTOR..=size.saturating_mul(SIZE_FACTOR)).count() > 0;
        let has_sizes = 2 * self.sizes.iter().filter(is_there).count() >= self.sizes.len();
        // A reduction lowers every size that it can, so a much larger one that is left belongs to another cause.
        let largest = |trigger: &Self| trigger.sizes.last().copied().unwrap_or(SMALL_BYTES);
        let reaches = |one: &Self, other: &Self| largest(one) >= largest(other) / SCALE_FACTOR;
        let has_scale = reaches(other, self) && (other.is_cut_short || reaches(self, other));
        has_conditions && has_sizes && has_scale && self.events.is_subset(&other.events)
    }
}
