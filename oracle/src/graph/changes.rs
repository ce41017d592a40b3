//! Keeps the checks of a large heap in proportion to the trace.
//!
//! A walk of the whole heap is made only while the mutator's own calls pay for it. After any other step, the objects
//! that the collector reported as freed or finalized are looked up in the model, and a walk follows at once if one of
//! them may have been reachable. A wrong edge or damaged data shows when the mutator meets it, or in the next walk.

use super::model::{Graph, Index};
use super::tracer::Tracer;

/// Every step of a short trace is followed by a walk.
const FREE_CALLS: u64 = 1 << 18;
const CALLS_PER_MUTATOR_CALL: u64 = 2;

pub struct Changes {
    /// The calls that all walks have made.
    pub walked_calls: u64,
    /// A step has gone without a walk since the latest one.
    pub has_skipped: bool,
    /// Since such a step, garbage may have become reachable again. What the collector did to it meanwhile was right.
    pub has_missed_garbage: bool,
    /// Marks what is known to be garbage, so that no search passes through it twice.
    garbage: Tracer,
}

impl Changes {
    pub fn new(garbage: Tracer) -> Self {
        Self { walked_calls: 0, has_skipped: false, has_missed_garbage: false, garbage }
    }

    pub fn can_afford_walk(&self, calls: u64) -> bool {
        self.walked_calls < FREE_CALLS + CALLS_PER_MUTATOR_CALL * calls.saturating_sub(self.walked_calls)
    }

    pub fn note_revival(&mut self) {
        self.has_missed_garbage |= self.has_skipped;
        self.forget_garbage();
    }

    pub fn forget_garbage(&mut self) {
        self.garbage.restart();
    }

    /// Whether a root or a waiting finalizer leads to one of these objects.
    pub fn is_any_needed(&mut self, graph: &Graph, objects: &[Index]) -> bool {
        let mut start = |&index| self.garbage.search_back(graph, index, |it| it.is_rooted || it.awaits_finalizer());
        let is_needed = objects.iter().any(|index| start(index).is_some());
        if is_needed {
            self.forget_garbage();
        }
        is_needed
    }
}
