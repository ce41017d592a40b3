//! Checks the collector after each of its steps: applies what it reported to the model, and walks its heap beside the
//! model.
//!
//! The mutator does not run during a step, so the collector had to keep whatever was reachable before it. Objects that
//! finalizers resurrected in the step were not reachable then. They are walked last, and a weak slot that refers to one
//! may rightly be cleared.

use lma_candidate::{Feature, Promises};
use lmatrace::graph::{CLASS, KEY, Slot, VALUE};
use lmatrace::{ObjectId, Pattern};

use super::Judged;
use super::census::{Census, Effects};
use super::changes::Changes;
use super::claims::Claims;
use super::collector::{Collector, Notice, Ref, View};
use super::describe::slot_name;
use super::model::{Graph, Index, Node};
use super::tracer::{Tracer, Via};
use crate::{Finding, Kind, Payload, Signature};

/// Holds the model of the object graph, and compares the collector's heap with it.
pub struct Inspector {
    pub(super) port: &'static dyn Collector,
    pub(super) promises: Promises,
    /// Kinds and signatures of findings to look past, or `None` in a timed replay, which checks nothing.
    pub ignored: Option<Vec<Signature>>,
    pub(super) graph: Graph,
    pub(super) tracer: Tracer,
    pub(super) walk: Walk,
    pub(super) changes: Changes,
    pub(super) claims: Claims,
    pub census: Census,
    pub(super) failed_allocations: u64,
    /// How many objects are among the local variables of any mutator.
    pub(super) in_hand: usize,
    /// The number of the current event, and what it has caused so far.
    pub event: u64,
    pub effects: Effects,
    /// Since the latest full collection, the mutator has obtained a reference to what may have been garbage.
    pub(super) has_revived: bool,
    seed: u64,
}

/// What the latest walk of the collector's heap found.
#[derive(Default)]
pub struct Walk {
    pub inspections: u32,
    pub reachable_bytes: u64,
    /// The objects whose finalizers ran in the step, and those that it freed.
    pub finalized: Vec<Index>,
    pub freed: Vec<Index>,
    was_refused: bool,
    failed_check: Option<Box<str>>,
    /// The reference to each object that was reached, and its view.
    seen: Vec<Option<(Ref, View)>>,
    cleared: Vec<Cleared>,
}

/// A weak slot that the step has emptied.
struct Cleared {
    holder: Index,
    slot: Slot,
    /// The object that must have been unreachable: the target, or an ephemeron's key.
    guard: Index,
    /// The call that found it empty.
    call: u64,
}

impl Inspector {
    pub fn new(port: &'static dyn Collector, promises: Promises, ignored: Option<Vec<Signature>>, seed: u64) -> Self {
        let (graph, walk, census, event, effects, has_revived) = Default::default();
        let tracer = Tracer::new(port.progress());
        let changes = Changes::new(Tracer::new(port.progress()));
        let (claims, failed_allocations, in_hand) = Default::default();
        Self {
            port,
            promises,
            ignored,
            graph,
            tracer,
            walk,
            changes,
            claims,
            census,
            failed_allocations,
            in_hand,
            event,
            effects,
            has_revived,
            seed,
        }
    }

    pub fn payload(&self, object: ObjectId) -> Payload {
        Payload::new(Pattern::Random, self.seed, object, 0)
    }

    fn explain(&self, finding: Finding, index: Index, via: Via) -> Box<Finding> {
        self.graph.explain(&self.tracer, finding, index, via)
    }

    /// Checks the whole heap.
    pub fn inspect(&mut self) -> Judged {
        self.inspect_after(self.port.take_notices(), true).map(drop)
    }

    /// A runtime may collect in any call that changes its heap, or beside the mutators. It has to keep what they hold.
    /// Returns whether it has collected.
    pub fn inspect_if_collected(&mut self) -> Judged<bool> {
        let notices = self.port.take_notices();
        if notices.is_empty() {
            return Ok(false);
        }
        self.effects.collected = true;
        self.inspect_after(notices, false).map(|_| true)
    }

    /// Returns whether it has walked the heap.
    pub(super) fn inspect_after(&mut self, notices: Vec<Notice>, must_walk: bool) -> Judged<bool> {
        self.tracer.restart();
        self.apply_notices(notices)?;
        let is_checked = self.ignored.is_some();
        let must_walk = must_walk || self.walk.was_refused || self.changes.can_afford_walk(self.port.calls());
        let walks = is_checked && (must_walk || self.is_suspect());
        if walks {
            self.walk_heap()?;
        } else {
            self.changes.has_skipped = true;
            self.census.partly_checked_steps += u64::from(is_checked);
            self.run_finalizers();
        }
        if self.in_hand > 0 {
            // What only a mutator holds was taken for garbage, and it may yet be stored.
            self.changes.forget_garbage();
        }
        if let Some(&index) = self.walk.freed.iter().find(|&&index| self.graph[index].in_hand > 0) {
            self.identify(index, Via::Local, None)?;
        }
        let failure = self.walk.failed_check.take().filter(|_| is_checked).map(|what| {
            Finding::new(Kind::Corruption, Some("runtime"), "the runtime passes its checks of itself", what)
                .asserting("failed_checks == 0")
        });
        failure.filter(|finding| !self.ignores(finding)).map_or(Ok(walks), |finding| Err(finding.into()))
    }

    /// Whether the step has freed or finalized something that the model can reach.
    fn is_suspect(&mut self) -> bool {
        let Self { graph, tracer, walk, changes, .. } = self;
        let mut undue = walk.finalized.iter().filter(|&&index| graph[index].finalizer.is_some_and(|it| !it.is_due));
        let is_early = undue.any(|&index| tracer.search_back(graph, index, |node| node.is_rooted).is_some());
        tracer.restart();
        // An object that was finalized and then freed no longer waits for its finalizer.
        let finalizers: Vec<_> = walk.finalized.iter().map(|&index| graph[index].finalizer).collect();
        for &index in &walk.finalized {
            graph[index].finalizer.take_if(|finalizer| !finalizer.resurrects);
        }
        let is_lost = changes.is_any_needed(graph, &walk.freed);
        walk.finalized.iter().zip(finalizers).for_each(|(&index, finalizer)| graph[index].finalizer = finalizer);
        is_early || is_lost
    }

    fn walk_heap(&mut self) -> Judged {
        let calls_before = self.port.calls();
        if std::mem::take(&mut self.changes.has_missed_garbage) {
            // No weak slot counts as having been in sight, and any finalizer may have become due.
            self.walk.inspections += 1;
            for index in self.graph.armed.iter().chain(&self.walk.finalized).copied().collect::<Vec<_>>() {
                self.graph[index].finalizer.iter_mut().for_each(|finalizer| finalizer.is_due = true);
            }
        }
        self.changes.has_skipped = false;
        self.walk.inspections += 1;
        self.walk.seen.resize(self.graph.len(), None);
        (self.walk.reachable_bytes, self.census.reachable_objects) = (0, 0);

        self.walk.cleared.clear();
        self.walk_from_roots()?;
        self.judge_cleared_slots()?;
        self.judge_finalizers()?;
        if self.run_finalizers() {
            self.walk_from_roots()?;
        }
        self.changes.walked_calls += self.port.calls() - calls_before + self.graph.armed.len() as u64;
        self.check_what_finalizers_need()
    }

    /// Garbage may have become reachable again.
    pub(super) fn note_revival(&mut self) {
        self.has_revived = true;
        self.changes.note_revival();
    }

    fn apply_notices(&mut self, notices: Vec<Notice>) -> Judged {
        self.walk.finalized.clear();
        self.walk.freed.clear();
        self.walk.was_refused = false;
        for notice in notices {
            match notice {
                Notice::Worked => {}
                Notice::Refused => {
                    // A collection that lacks memory may put off its finalizers.
                    (self.walk.was_refused, self.has_revived) = (true, true);
                    self.census.refusals += 1;
                }
                Notice::Failed(what) => _ = self.walk.failed_check.get_or_insert(what),
                Notice::Freed(object) => self.apply_free(self.reported(object)?)?,
                Notice::Finalized(object) => self.apply_finalization(self.reported(object)?)?,
            }
        }
        Ok(())
    }

    fn apply_free(&mut self, index: Index) -> Judged {
        let Node { id, layout, .. } = self.graph[index];
        if !std::mem::replace(&mut self.graph[index].is_freed, true) {
            self.graph.unfreed_bytes -= layout.bytes();
            self.census.note_freed(self.event, id);
            self.walk.freed.push(index);
            self.effects.freed = true;
        } else if self.promises.has(Feature::Counted) {
            let finding =
                Finding::new(Kind::LostObject, Some("twice"), format!("o{id} is freed once"), "it was freed again");
            return Err(self.explain(finding.asserting(format!("frees[{id}] < 2")), index, Via::Local));
        }
        Ok(())
    }

    fn apply_finalization(&mut self, index: Index) -> Judged {
        let node = &self.graph[index];
        if node.is_freed {
            return Err(self.lost_to_finalizer(index, Via::Finalizer));
        }
        if !self.graph.armed.contains(&index) {
            let expected = format!("a finalizer runs at most once, and o{} has none waiting", node.id);
            self.graph[index].finalizations += 1;
            return Err(self.wrongly_finalized(index, Via::Finalizer, "twice", expected));
        }
        if let Some((slot, target)) = node.edges().find(|&(slot, it)| node.is_strong(slot) && self.graph[it].is_freed) {
            self.tracer.reach(index, Via::Finalizer);
            self.tracer.reach(target, Via::Edge(index, slot));
            return Err(self.lost_to_finalizer(target, Via::Edge(index, slot)));
        }
        self.graph[index].finalizations += 1;
        self.graph.armed.remove(&index);
        self.walk.finalized.push(index);
        Ok(())
    }

    fn reported(&self, object: ObjectId) -> Judged<Index> {
        let seen = || format!("o{object}, which it never allocated");
        let finding = || {
            Finding::new(Kind::WrongStatus, Some("notice"), "the id of one of its objects", seen())
                .asserting("unknown_ids == 0")
                .into()
        };
        self.graph.index_of(object).ok_or_else(finding)
    }

    fn walk_from_roots(&mut self) -> Judged {
        for (index, root) in self.graph.rooted().collect::<Vec<_>>() {
            self.arrive(index, Via::Root, self.port.root(root))?;
        }
        while let Some(index) = self.tracer.pop() {
            self.visit(index)?;
            for ephemeron in self.tracer.woken_by(&self.graph, index) {
                self.follow(ephemeron, VALUE)?;
            }
        }
        Ok(())
    }

    fn reached(&self, index: Index) -> (Ref, View) {
        self.walk.seen[index as usize].expect("the walk has come to it")
    }

    fn visit(&mut self, index: Index) -> Judged {
        self.check_in_place(index)?;
        let (inspections, node) = (self.walk.inspections, &mut self.graph[index]);
        // The weak slots of an object that the previous walk did not reach may have been cleared at any time since.
        let was_in_sight = std::mem::replace(&mut node.inspected, inspections) + 1 == inspections;
        let key = node.is_ephemeron().then(|| node.target(KEY));
        self.walk.reachable_bytes += node.layout.bytes();
        self.census.reachable_objects += 1;

        for slot in (0..node.layout.slots).chain(self.promises.has(Feature::Classes).then_some(CLASS)) {
            let Some(target) = self.graph[index].target(slot).filter(|_| !self.graph[index].is_strong(slot)) else {
                self.follow(index, slot)?;
                continue;
            };
            let found = self.port.peek(self.reached(index).0, slot);
            if found.is_some() {
                self.identify(target, Via::Edge(index, slot), found)?;
                continue;
            }
            self.graph.set_target(index, slot, None);
            self.census.weak_slots_cleared += 1;
            self.effects.cleared = true;
            let guard = key.unwrap_or(Some(target)).filter(|_| was_in_sight);
            self.walk.cleared.extend(guard.map(|guard| Cleared {
                holder: index,
                slot,
                guard,
                call: self.port.calls(),
            }));
        }
        Ok(())
    }

    fn follow(&mut self, holder: Index, slot: Slot) -> Judged {
        let found = self.port.peek(self.reached(holder).0, slot);
        match self.graph[holder].target(slot) {
            Some(target) => self.arrive(target, Via::Edge(holder, slot), found),
            None => self.expect_null(holder, slot, found),
        }
    }

    fn arrive(&mut self, index: Index, via: Via, found: Option<Ref>) -> Judged {
        let (reference, view) = self.identify(index, via, found)?;
        if self.tracer.reach(index, via) {
            self.walk.seen[index as usize] = Some((reference, view));
        } else if self.reached(index).1.address != view.address {
            let expected = format!("all references to o{} are the same", view.id);
            let seen = format!("one to {:#x} and one to {:#x}", self.reached(index).1.address, view.address);
            let assertion = format!("{}.address == {view}.address", self.reached(index).1);
            return Err(self.explain(
                Finding::new(Kind::SplitObject, None, expected, seen).asserting(assertion),
                index,
                via,
            ));
        }
        Ok(())
    }

    /// Checks that what the collector gave for a root or a slot is this object.
    pub fn identify(&self, index: Index, via: Via, found: Option<Ref>) -> Judged<(Ref, View)> {
        let Node { id, is_freed, .. } = self.graph[index];
        if is_freed {
            // A sound collector may have cleared the slot instead, or have yet to run the finalizer that sets the root.
            let unless_null = found.map(|found| format!("!{found} || ")).unwrap_or_default();
            return Err(self.lost(index, via, format!("{unless_null}!freed_at[{id}]")));
        }
        let viewed = found.map(|reference| (reference, self.port.view(reference)));
        viewed.filter(|(_, view)| view.id == id).ok_or_else(|| {
            let seen = match viewed {
                None => "null".into(),
                Some((_, view)) if self.graph.index_of(view.id).is_some() => format!("a reference to o{}", view.id),
                Some(_) => "a reference to no object".into(),
            };
            let finding = Finding::new(Kind::WrongEdge, Some(self.kind_of(via)), format!("a reference to o{id}"), seen);
            let assertion = match viewed {
                Some((_, view)) => format!("{view}.id == {id}"),
                None => format!("r{} != NULL", self.port.calls()),
            };
            self.explain(finding.asserting(assertion), index, via)
        })
    }

    pub fn expect_null(&self, holder: Index, slot: Slot, found: Option<Ref>) -> Judged {
        let Some(found) = found else { return Ok(()) };
        let expected = format!("null in {} of o{}", slot_name(slot), self.graph[holder].id);
        let finding = Finding::new(Kind::WrongEdge, Some("empty_slot"), expected, "a reference")
            .asserting(format!("{found} == NULL"));
        Err(self.explain(finding, holder, self.tracer.via(holder).unwrap_or(Via::Local)))
    }

    fn wrongly_finalized(&self, index: Index, via: Via, place: &str, expected: String) -> Box<Finding> {
        let Node { id, finalizations, .. } = self.graph[index];
        let finding = Finding::new(Kind::WrongFinalization, Some(place), expected, "it ran");
        self.explain(finding.asserting(format!("finalizations[{id}] < {finalizations}")), index, via)
    }

    /// The object was freed before a finalizer that can reach it ran.
    fn lost_to_finalizer(&self, index: Index, via: Via) -> Box<Finding> {
        let (id, owner) =
            (self.graph[index].id, self.graph[self.tracer.path(index).first().map_or(index, |it| it.1)].id);
        let assertion = format!("!freed_at[{id}] || (finalized_at[{owner}] && finalized_at[{owner}] < freed_at[{id}])");
        self.lost(index, via, assertion)
    }

    fn lost(&self, index: Index, via: Via, assertion: String) -> Box<Finding> {
        let (id, kind) = (self.graph[index].id, self.kind_of(via));
        let is_strong = match via {
            Via::Edge(holder, slot) => self.graph[holder].is_strong(slot),
            _ => true,
        };
        let finding = if is_strong {
            Finding::new(
                Kind::LostObject,
                Some(kind),
                format!("o{id} is kept, since it can be reached"),
                "it was freed",
            )
        } else {
            let expected = format!("o{id} is kept, or the slot that refers to it is cleared");
            Finding::new(Kind::DanglingWeak, Some(kind), expected, "it was freed, and the slot is not null")
        };
        self.explain(finding.asserting(assertion), index, via)
    }

    /// Names the kind of reference, for the signature of a finding.
    fn kind_of(&self, via: Via) -> &'static str {
        match via {
            Via::Root => "root",
            Via::Local => "in_hand",
            Via::Finalizer => "finalizer",
            Via::Edge(_, CLASS) => "class",
            Via::Edge(holder, _) if self.graph[holder].is_ephemeron() => "ephemeron",
            Via::Edge(holder, slot) if self.graph[holder].is_strong(slot) => "slot",
            Via::Edge(..) => "weak_slot",
        }
    }

    /// Checks an object's data, and that it has not moved if it is pinned.
    fn check_in_place(&self, index: Index) -> Judged {
        let (node, (_, view)) = (&self.graph[index], self.reached(index));
        let fail = |finding| Err(self.explain(finding, index, self.tracer.via(index).unwrap_or(Via::Local)));
        let has_moved = |pinned: &View| {
            pinned.address != view.address || node.is_borrowed && node.layout.size > 0 && pinned.data != view.data
        };
        if let Some(pinned) = node.pinned_at.filter(has_moved) {
            let expected = format!("o{} and its data stay where they were pinned", node.id);
            let part = if pinned.address == view.address { "data" } else { "address" };
            let finding = Finding::new(Kind::PinMoved, None, expected, "it has moved");
            return fail(finding.asserting(format!("{view}.{part} == {pinned}.{part}")));
        }
        let payload = self.payload(node.id);
        let difference =
            view.data.read(node.layout.size, |data| match node.decoy.map(|(address, _)| address.to_ne_bytes()) {
                None => payload.compare(data, 0).map(|byte| (byte.offset, byte.expected, byte.seen)),
                Some(decoy) => (0..decoy.len())
                    .map(|offset| (offset, decoy[offset], data[offset]))
                    .find(|(_, expected, seen)| expected != seen)
                    .or_else(|| payload.compare(&data[8..], 8).map(|byte| (byte.offset, byte.expected, byte.seen))),
            });
        let Some((offset, expected, seen)) = difference else { return Ok(()) };
        let expected = format!("{expected:#04x} in byte {offset} of o{} ({} bytes)", node.id, node.layout.size);
        let finding = Finding::new(Kind::Corruption, None, expected, format!("{seen:#04x}"))
            .asserting(format!("has_its_data({view})"));
        if self.ignores(&finding) {
            Ok(())
        } else {
            fail(Finding { first_differing_byte: Some(offset as u64), ..finding })
        }
    }

    pub fn ignores(&self, finding: &Finding) -> bool {
        self.ignored.as_ref().is_some_and(|ignored| finding.is_among(ignored))
    }

    fn judge_cleared_slots(&self) -> Judged {
        let mut cleared = self.walk.cleared.iter();
        let Some((&Cleared { holder, slot, guard, call }, via)) =
            cleared.find_map(|it| Some((it, self.tracer.via(it.guard)?)))
        else {
            return Ok(());
        };
        let (holder_id, id) = (self.graph[holder].id, self.graph[guard].id);
        let expected = format!("{} of o{holder_id} is left alone while o{id} can be reached", slot_name(slot));
        let kind = self.kind_of(Via::Edge(holder, slot));
        let mut finding = self.explain(
            Finding::new(Kind::ClearedEarly, Some(kind), expected, "it was cleared")
                .asserting(format!("r{call} != NULL")),
            guard,
            via,
        );
        finding.objects.push(holder_id);
        Err(finding)
    }

    fn judge_finalizers(&mut self) -> Judged {
        for index in self.graph.armed.iter().copied().filter(|&index| !self.tracer.has(index)).collect::<Vec<_>>() {
            for finalizer in self.graph[index].finalizer.iter_mut() {
                finalizer.is_due = true;
            }
        }
        for index in self.graph.armed.iter().copied().filter(|_| self.walk.was_refused).collect::<Vec<_>>() {
            self.graph[index].finalizer.iter_mut().for_each(|finalizer| finalizer.may_be_dropped |= finalizer.is_due);
        }
        for &index in &self.walk.finalized {
            let Node { id, finalizer, .. } = self.graph[index];
            if let Some(via) = self.tracer.via(index).filter(|_| finalizer.is_some_and(|it| !it.is_due)) {
                let expected = format!("the finalizer of o{id} waits, since it has been reachable all along");
                return Err(self.wrongly_finalized(index, via, "early", expected));
            }
        }
        Ok(())
    }

    /// Applies the finalizers that ran to the model. Returns whether any of them resurrected its object.
    fn run_finalizers(&mut self) -> bool {
        let mut has_resurrected = false;
        for &index in &self.walk.finalized {
            let resurrects = self.graph[index].finalizer.take().is_some_and(|finalizer| finalizer.resurrects);
            self.graph[index].is_rooted |= resurrects;
            has_resurrected |= resurrects;
            self.census.finalizers_run += 1;
            self.effects.finalized = true;
        }
        if has_resurrected {
            self.changes.note_revival();
        }
        has_resurrected
    }

    /// Checks that nothing which a pending finalizer can reach was freed. The mutator has no reference to these
    /// objects, so only the model is searched.
    fn check_what_finalizers_need(&mut self) -> Judged {
        let mut armed = std::mem::take(&mut self.graph.armed);
        armed.retain(|&index| self.graph[index].awaits_finalizer() || !self.graph[index].is_freed);
        for &index in armed.iter().filter(|&&index| self.graph[index].awaits_finalizer()) {
            self.tracer.reach(index, Via::Finalizer);
        }
        self.graph.armed = armed;
        while let Some(index) = self.tracer.pop() {
            if let Some(via) = self.tracer.via(index).filter(|_| self.graph[index].is_freed) {
                return Err(self.lost_to_finalizer(index, via));
            }
            self.tracer.spread(&self.graph, index, Node::is_strong);
        }
        Ok(())
    }
}
