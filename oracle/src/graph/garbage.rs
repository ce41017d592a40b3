//! Checks that garbage goes within the number of full collections that the contract states.
//!
//! An object that a collector may keep for any reason, such as a pin or a pending finalizer, does not count as garbage.

use lma_candidate::Feature;

use super::Judged;
use super::inspection::Inspector;
use super::model::{Index, Node};
use super::tracer::Via;
use crate::{Finding, Kind};

impl Inspector {
    /// Is called after the inspection that follows a full collection.
    pub fn count_garbage(&mut self) -> Judged {
        if self.ignored.is_none() {
            return Ok(());
        }
        self.graph.forget_freed();
        self.mark_retainable();
        // A barrier may have marked what the mutator touched, and all that this holds.
        let starts_afresh = std::mem::take(&mut self.has_revived);
        let mut overdue = None;
        for position in 0..self.graph.survivors.len() {
            let index = self.graph.survivors[position];
            let node = &mut self.graph[index];
            node.outlived = if self.tracer.has(index) || starts_afresh { 0 } else { node.outlived + 1 };
            node.is_unsettled &= node.inspected != self.walk.inspections;
            if self.promises.cycles > 0 && node.outlived >= self.promises.cycles {
                overdue.get_or_insert(index);
            }
        }
        let deadline = || format!("within {} full collection(s)", self.promises.cycles);
        overdue.map_or(Ok(()), |index| self.report_overdue(index, None, deadline()))
    }

    /// In a counted heap, checks that whatever has lost its last reference during this event is gone.
    pub(super) fn check_counts(&mut self) -> Judged {
        let mut released = std::mem::take(&mut self.graph.released);
        if self.ignored.is_none() || !self.promises.has(Feature::Counted) {
            return Ok(());
        }
        let Self { graph, walk, .. } = self;
        released.extend(walk.freed.drain(..).flat_map(|index| graph[index].edges().map(|(_, target)| target)));
        for index in released {
            self.graph.trim_holders(index);
            let (graph, node) = (&self.graph, &self.graph[index]);
            let is_counted = |(holder, slot): (Index, _)| graph[holder].may_keep_alive(slot);
            let is_kept = node.is_rooted || node.pinned_at.is_some() || node.in_hand > 0;
            if !node.is_freed && !is_kept && !graph.holders(index).any(is_counted) {
                self.report_overdue(index, Some("unreferenced"), "as soon as nothing refers to it".into())?;
            }
        }
        Ok(())
    }

    fn mark_retainable(&mut self) {
        let Self { graph, tracer, walk, .. } = self;
        tracer.restart();
        for &index in &graph.survivors {
            if graph[index].is_rooted || graph[index].pinned_at.is_some() || graph[index].in_hand > 0 {
                tracer.reach(index, Via::Root);
            }
        }
        walk.finalized.iter().for_each(|&index| _ = tracer.reach(index, Via::Finalizer));
        // An object that waits for its finalizer is overdue like any other, but what it holds has to stay.
        for &index in &graph.armed {
            graph[index].edges().for_each(|(slot, target)| _ = tracer.reach(target, Via::Edge(index, slot)));
        }
        tracer.spread_to_retainable(graph, drop);
    }

    fn report_overdue(&self, index: Index, place: Option<&str>, deadline: String) -> Judged {
        let Node { id, finalizer, finalizations, .. } = self.graph[index];
        let (place, fate) =
            if finalizer.is_some() { (place.or(Some("finalizer")), "finalized") } else { (place, "freed") };
        let expected = format!("o{id}, which is garbage, is {fate} {deadline}");
        let finding =
            Finding::new(Kind::GarbageKept, place, expected, "it is still there").asserting(match finalizer {
                Some(_) => format!("finalizations[{id}] > {finalizations} || freed_at[{id}]"),
                None => format!("freed_at[{id}]"),
            });
        if self.ignores(&finding) {
            return Ok(());
        }
        Err(Box::new(Finding { objects: vec![id], graph: self.graph.listing(&[index]), ..finding }))
    }
}
