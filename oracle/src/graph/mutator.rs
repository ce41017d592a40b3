//! Performs each event as a real mutator would: across a collection it keeps references only in roots, and it reaches
//! any other object by loading slots.
//!
//! A thread may be stopped inside any call that the collector can interrupt, so the model is unlocked during those.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use foldhash::HashMap;
use lmatrace::ObjectId;
use lmatrace::graph::{CLASS, GraphOp, Hold, KEY, Layout, NULL, Refusal, Slot, VALUE, Work};

use super::Judged;
use super::census::Effects;
use super::collector::{Answer, Collector, Ref};
use super::inspection::Inspector;
use super::model::{Finalizer, Index, Node};
use super::tracer::Via;

/// What a mutator keeps from one event to the next.
#[derive(Default)]
pub struct Locals {
    /// The references that it has obtained since the collector could last move or free anything, like a program's
    /// local variables.
    references: HashMap<Index, Ref>,
    /// The newest object, for as long as it has only been initialised.
    fresh: Option<Index>,
    /// What the latest `refuse` event asks for, and whether that lasts.
    pressure: Option<(Refusal, bool)>,
}

/// A mutator during one event. It dereferences to the model.
pub struct Mutator<'a> {
    model: &'a Mutex<Inspector>,
    guard: Option<MutexGuard<'a, Inspector>>,
    locals: &'a mut Locals,
    own_event: u64,
}

/// An object, and the path to it from a root. That is empty if the object is among the locals.
type Route = (Index, Vec<(Via, Index)>);

/// An object in the model and in the collector's heap.
#[derive(Clone, Copy)]
struct Held {
    index: Index,
    reference: Ref,
}

pub fn lock(model: &Mutex<Inspector>) -> MutexGuard<'_, Inspector> {
    model.lock().expect("a panic ends the worker")
}

impl Deref for Mutator<'_> {
    type Target = Inspector;

    fn deref(&self) -> &Inspector {
        self.guard.as_ref().expect("it is locked outside a call")
    }
}

impl DerefMut for Mutator<'_> {
    fn deref_mut(&mut self) -> &mut Inspector {
        self.guard.as_mut().expect("it is locked outside a call")
    }
}

impl Drop for Mutator<'_> {
    fn drop(&mut self) {
        self.guard.iter_mut().for_each(|model| model.claims.end(self.own_event));
    }
}

impl<'a> Mutator<'a> {
    pub fn begin(model: &'a Mutex<Inspector>, locals: &'a mut Locals, event: u64) -> Self {
        let mut guard = lock(model);
        guard.claims.begin();
        (guard.event, guard.effects) = (event, Effects::default());
        let mut mutator = Self { model, guard: Some(guard), locals, own_event: event };
        // The collector's steps go unchecked until one mutator is left.
        mutator.changes.has_skipped |= !mutator.is_alone();
        mutator
    }

    fn is_alone(&self) -> bool {
        self.claims.under_way() == 1
    }

    fn call<T>(&mut self, call: impl FnOnce(&dyn Collector) -> T) -> T {
        let (port, effects) = (self.port, self.effects);
        self.guard = None;
        let result = call(port);
        let model = self.guard.insert(lock(self.model));
        (model.event, model.effects) = (self.own_event, effects);
        result
    }

    pub fn play(mut self, op: GraphOp) -> Judged<Effects> {
        // A collector that runs beside the mutator may have freed something since the latest event.
        self.catch_up()?;
        self.locals.fresh.take_if(|_| !matches!(op, GraphOp::Init { .. } | GraphOp::Load { .. }));
        let refusal = self.locals.pressure.map_or(Refusal::NONE, |(refusal, _)| refusal);
        self.call(|port| port.prepare(op.way(), refusal));
        self.locals.pressure.take_if(|&mut (_, is_lasting)| !is_lasting);
        let was_made = match op {
            GraphOp::Refuse { refusal, lasting } => {
                self.locals.pressure = Some((refusal, lasting));
                true
            }
            GraphOp::Tune { parameter, value } => {
                self.drop_locals();
                self.call(|port| port.tune(parameter, value));
                true
            }
            GraphOp::New { object, layout, rooted } => self.allocate(object, layout, rooted)?,
            GraphOp::Collect { work, steps } => self.collect(work, steps).map(|()| true)?,
            GraphOp::Unroot { object } => self.graph.index_of(object).is_some_and(|index| self.unroot(index)),
            GraphOp::Handle { object } => self.find(object)?,
            _ => self.edit(op)?,
        };
        self.effects.was_made = was_made;
        self.census.skipped += u64::from(!was_made);
        self.catch_up()?;
        if self.is_alone() {
            self.check_counts()?;
        }
        Ok(self.effects)
    }

    /// Checks what the collector has done since the latest check. The model lags behind an event that is under way.
    fn catch_up(&mut self) -> Judged {
        if !self.is_alone() || self.inspect_if_collected()? {
            self.locals.fresh = None;
        }
        Ok(())
    }

    fn allocate(&mut self, object: ObjectId, layout: Layout, rooted: bool) -> Judged<bool> {
        let mut data = vec![0; layout.size as usize];
        self.payload(object).fill(&mut data, 0);
        self.drop_locals();
        let root = rooted.then(|| self.graph.reserve_root());
        let Some(reference) = self.call(|port| port.allocate(object, layout, &data, root)) else {
            root.into_iter().for_each(|root| self.graph.vacate_root(root));
            self.failed_allocations += 1;
            return Ok(false);
        };
        let node = Node::new(object, layout, self.walk.inspections);
        let index = self.graph.add(node);
        if let Some(root) = root {
            self.graph.assign_root(root, index);
            self.graph[index].is_rooted = true;
        }
        self.census.objects += 1;
        self.census.allocated_bytes += layout.bytes();
        self.catch_up()?;
        self.locals.fresh = Some(index);
        self.tracer.restart();
        self.identify(index, Via::Local, Some(reference))?;
        self.add_local(index, reference);
        Ok(true)
    }

    fn collect(&mut self, work: Work, steps: u32) -> Judged {
        self.drop_locals();
        let overlaps = self.claims.overlaps;
        self.call(|port| port.collect(work, steps));
        self.effects.collected = true;
        if !self.is_alone() {
            return Ok(());
        }
        let notices = self.port.take_notices();
        let has_walked = self.inspect_after(notices, work == Work::Full)?;
        // The garbage that other mutators have made meanwhile may float.
        if self.claims.overlaps != overlaps {
            return Ok(());
        }
        if matches!(work, Work::Finish | Work::Minor | Work::Full) && has_walked {
            let retained = self.graph.unfreed_bytes - self.walk.reachable_bytes;
            self.census.note_retained(retained);
        }
        if work == Work::Full { self.count_garbage() } else { Ok(()) }
    }

    fn add_local(&mut self, index: Index, reference: Ref) {
        self.locals.references.insert(index, reference);
        self.graph[index].in_hand += 1;
        self.in_hand += 1;
    }

    pub fn drop_locals(&mut self) {
        let mut references: Vec<_> = self.locals.references.drain().collect();
        // Clearing takes as long as the map has ever been large.
        self.locals.references.shrink_to(64);
        references.sort_unstable_by_key(|(_, reference)| reference.call);
        for (index, reference) in references {
            self.graph[index].in_hand -= 1;
            self.in_hand -= 1;
            if self.port.needs_release() {
                self.call(|port| port.release(reference));
                self.graph.released.push(index);
            }
        }
    }

    fn claim(&mut self, objects: impl Iterator<Item = (Index, bool)>) -> bool {
        let event = self.own_event;
        !self.graph.has_overlapping_mutators || self.claims.take(event, objects)
    }

    fn unroot(&mut self, index: Index) -> bool {
        if !self.claim([(index, true)].into_iter()) {
            return false;
        }
        let node = &mut self.graph[index];
        if let Some(root) = node.root.filter(|_| node.is_rooted) {
            (node.is_rooted, node.is_borrowed) = (false, false);
            self.call(|port| port.set_root(root, None));
            self.graph.release_root(index);
            self.graph.released.push(index);
        }
        true
    }

    fn root(&mut self, Held { index, reference }: Held) {
        let root = self.graph.claim_root(index);
        self.call(|port| port.set_root(root, Some(reference)));
        self.graph[index].is_rooted = true;
    }

    fn find(&mut self, object: ObjectId) -> Judged<bool> {
        let Some(index) = self.graph.index_of(object).filter(|&index| !self.graph[index].is_freed) else {
            return Ok(false);
        };
        let Some(reference) = self.call(|port| port.find(object)) else { return Ok(false) };
        self.note_revival();
        self.take(index, Via::Local, Some(reference)).map(|_| true)
    }

    /// Performs an event that needs references to its objects. Returns false if it had to be skipped.
    fn edit(&mut self, op: GraphOp) -> Judged<bool> {
        let lmatrace::graph::Packed { object, other, .. } = op.pack();
        let Some(route) = self.route(object) else { return Ok(false) };
        let other_route = (other != NULL).then(|| self.route(other));
        let paths = route.1.iter().chain(other_route.iter().flatten().flat_map(|route| &route.1));
        let read = paths.map(|&(via, step)| (if let Via::Edge(holder, _) = via { holder } else { step }, false));
        let source = other_route.iter().flatten().filter(|_| matches!(op, GraphOp::Copy { .. }));
        let own = (route.0, !matches!(op, GraphOp::Load { .. }));
        if !self.claim(read.chain(source.map(|route| (route.0, false))).chain([own])) {
            return Ok(false);
        }
        let held = self.acquire(&route)?;
        let other = match other_route {
            None => None,
            Some(None) => return Ok(false),
            Some(Some(route)) => Some(self.acquire(&route)?),
        };
        let Held { index, reference } = held;
        Ok(match (op, other) {
            (GraphOp::Root { .. }, _) => {
                self.root(held);
                true
            }
            (GraphOp::Publish { .. }, _) => {
                (self.call(|port| port.publish(reference)) == Answer::Done).then(|| self.root(held)).is_some()
            }
            (GraphOp::Store { slot, .. }, target) => self.store(held, slot, target, false),
            (GraphOp::Init { slot, .. }, target) => self.store(held, slot, target, self.locals.fresh == Some(index)),
            (GraphOp::Copy { slot, from, count, .. }, Some(source)) => self.copy(held, slot, source, from, count),
            (GraphOp::Load { slot, .. }, _) => self.load(held, slot).map(|()| true)?,
            (GraphOp::Pin { off, .. }, _) => self.pin(held, !off),
            (GraphOp::Borrow { .. }, _) => self.borrow(held),
            (GraphOp::Weak { off, .. }, _) => self.set_hold(held, if off { Hold::Strong } else { Hold::Weak }),
            (GraphOp::Finalizer { resurrects, .. }, _) => self.arm(held, resurrects),
            (GraphOp::Decoy { .. }, Some(target)) => {
                let seen = self.port.view(target.reference);
                self.port.write_address(self.port.view(reference), seen);
                self.graph[index].decoy = Some((seen.address, target.index));
                true
            }
            _ => unreachable!("the other events need no reference to an object"),
        })
    }

    /// Returns `None` if the object is not among the locals and no strong path leads to it from a root.
    fn route(&mut self, object: ObjectId) -> Option<Route> {
        let index = self.graph.index_of(object)?;
        if self.locals.references.contains_key(&index) {
            return Some((index, Vec::new()));
        }
        let Inspector { graph, tracer, .. } = &mut **self;
        Some((index, tracer.path_from_root(graph, index)?))
    }

    /// Obtains a reference to an object.
    fn acquire(&mut self, &(index, ref path): &Route) -> Judged<Held> {
        if let Some(&reference) = self.locals.references.get(&index) {
            return Ok(Held { index, reference });
        }
        self.tracer.retrace(path);
        let mut reference = None;
        for &(via, step) in path {
            let found = match (via, reference) {
                (Via::Edge(_, slot), Some(holder)) => self.call(|port| port.load(holder, slot)),
                _ => self.graph[step].root.and_then(|root| self.port.root(root)),
            };
            reference = Some(self.identify(step, via, found)?.0);
        }
        let reference = reference.expect("a path starts at a root");
        self.hold(index, reference);
        Ok(Held { index, reference })
    }

    /// Checks a reference that the collector returned for this object, and adds it to `locals`.
    fn take(&mut self, index: Index, via: Via, found: Option<Ref>) -> Judged {
        self.tracer.restart();
        let (reference, _) = self.identify(index, via, found)?;
        self.hold(index, reference);
        Ok(())
    }

    fn hold(&mut self, index: Index, reference: Ref) {
        if !self.locals.references.contains_key(&index) {
            self.call(|port| port.retain(reference));
            self.add_local(index, reference);
        }
    }

    fn load(&mut self, Held { index, reference }: Held, slot: Slot) -> Judged {
        let (found, is_strong) = (self.call(|port| port.load(reference, slot)), self.graph[index].is_strong(slot));
        match self.graph[index].target(slot) {
            // The inspection after the collection has judged whether the slot was rightly cleared.
            Some(_) if found.is_none() && !is_strong => Ok(()),
            Some(target) => {
                if !is_strong {
                    self.note_revival();
                }
                self.take(target, Via::Edge(index, slot), found)
            }
            None => self.expect_null(index, slot, found),
        }
    }

    fn store(&mut self, held: Held, slot: Slot, target: Option<Held>, is_fresh: bool) -> bool {
        let Held { index, reference } = held;
        if self.graph[index].is_ephemeron() && slot != CLASS {
            let has_key = self.port.peek(reference, KEY).is_some();
            if slot == VALUE && !has_key || slot == KEY && has_key && !self.put(held, VALUE, None, false) {
                return false;
            }
            if slot == KEY {
                self.graph.set_target(index, VALUE, None);
            }
        }
        let node = &self.graph[index];
        let is_first = is_fresh && node.layout.hold == Hold::Strong && node.target(slot).is_none();
        self.locals.fresh.take_if(|_| !is_first);
        self.put(held, slot, target, is_first)
    }

    fn put(&mut self, held: Held, slot: Slot, target: Option<Held>, is_first: bool) -> bool {
        let answer =
            self.call(|port| port.store(held.reference, slot, target.map(|target| target.reference), is_first));
        self.record(answer, held, slot, &[target.map(|target| target.index)])
    }

    fn copy(&mut self, object: Held, slot: Slot, source: Held, from: Slot, count: u16) -> bool {
        let graph = &self.graph;
        let targets: Vec<_> = (from..from + count).map(|from| graph[source.index].target(from)).collect();
        if ![object, source].iter().all(|held| graph[held.index].is_strong(0)) {
            return false;
        }
        let answer = self.call(|port| port.copy(object.reference, slot, source.reference, from, count));
        self.record(answer, object, slot, &targets)
    }

    /// Puts the targets into the model, from slot `first` on, if the call has stored them. One that ran out of memory
    /// may have stored all or none. The inspection that follows it objects to anything else.
    fn record(&mut self, answer: Answer, held: Held, first: Slot, targets: &[Option<Index>]) -> bool {
        let Inspector { graph, port, .. } = &mut **self;
        let edges = (first..=CLASS).zip(targets.iter().copied());
        let is_there = |(slot, target): (Slot, Option<Index>)| {
            port.peek(held.reference, slot).map(|it| port.view(it).id) == target.map(|it| graph[it].id)
        };
        let is_done = answer == Answer::Done || answer == Answer::OutOfMemory && edges.clone().all(is_there);
        if is_done {
            edges.for_each(|(slot, target)| graph.set_target(held.index, slot, target));
        }
        is_done
    }

    fn pin(&mut self, Held { index, reference }: Held, is_pinned: bool) -> bool {
        if self.graph[index].pinned_at.is_some() == is_pinned {
            return true;
        }
        let is_done = self.call(|port| port.pin(reference, is_pinned)) == Answer::Done;
        if is_done {
            let view = is_pinned.then(|| self.port.view(reference));
            let node = &mut self.graph[index];
            (node.pinned_at, node.is_borrowed) = (view, false);
        }
        is_done
    }

    fn borrow(&mut self, held: Held) -> bool {
        let is_done = self.pin(held, true);
        if is_done {
            self.root(held);
            let view = self.port.view(held.reference);
            let node = &mut self.graph[held.index];
            (node.pinned_at, node.is_borrowed) = (Some(view), true);
        }
        is_done
    }

    fn set_hold(&mut self, Held { index, reference }: Held, hold: Hold) -> bool {
        let is_done = self.call(|port| port.set_weak(reference, hold == Hold::Weak)) == Answer::Done;
        if is_done {
            let node = &mut self.graph[index];
            node.is_unsettled |= std::mem::replace(&mut node.layout.hold, hold) != hold;
        }
        is_done
    }

    /// An object has one finalizer at a time. None resurrects among overlapping mutators, since its store to the root
    /// could fall between any two of theirs.
    fn arm(&mut self, Held { index, reference }: Held, resurrects: bool) -> bool {
        if self.graph[index].finalizer.is_some() || resurrects && self.graph.has_overlapping_mutators {
            return false;
        }
        let root = resurrects.then(|| self.graph.claim_root(index));
        let is_done = self.call(|port| port.set_finalizer(reference, root)) == Answer::Done;
        if is_done {
            self.graph[index].finalizer = Some(Finalizer { resurrects, is_due: false, may_be_dropped: false });
            self.graph.armed.insert(index);
        }
        self.graph.release_root(index);
        is_done
    }
}
