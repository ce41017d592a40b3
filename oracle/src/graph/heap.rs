//! The model as the threads of a replay share it.

use std::sync::Mutex;

use lmatrace::graph::GraphOp;

use super::Judged;
use super::census::Effects;
use super::inspection::Inspector;
use super::mutator::{Locals, Mutator, lock};

pub struct Heap(Mutex<Inspector>);

impl Heap {
    /// With `overlaps`, the events of several mutators may be under way at once.
    pub fn new(mut inspector: Inspector, overlaps: bool) -> Self {
        inspector.graph.has_overlapping_mutators = overlaps;
        Self(Mutex::new(inspector))
    }

    /// Gives what the event has caused.
    pub fn play(&self, locals: &mut Locals, op: GraphOp, event: u64) -> Judged<Effects> {
        Mutator::begin(&self.0, locals, event).play(op)
    }

    /// For a mutator that ends.
    pub fn drop_locals(&self, locals: &mut Locals) {
        Mutator::begin(&self.0, locals, 0).drop_locals();
    }

    /// Does nothing while a mutator is inside an event. That one checks the heap when it is done.
    pub fn inspect_between_events(
        &self,
        event: u64,
        inspect: impl FnOnce(&mut Inspector) -> Judged,
    ) -> Judged<Effects> {
        let mut inspector = lock(&self.0);
        if inspector.claims.under_way() > 0 {
            return Ok(Effects::default());
        }
        (inspector.event, inspector.effects) = (event, Effects::default());
        inspect(&mut inspector).map(|()| inspector.effects)
    }

    /// The allocations that succeeded, and those that did not.
    pub fn served_and_refused(&self) -> (u64, u64) {
        let inspector = lock(&self.0);
        (inspector.census.objects, inspector.failed_allocations)
    }
}
