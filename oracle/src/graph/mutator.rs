//! Performs each event as a real mutator would: across a collection it keeps references only in roots, and it reaches
//! any other object by loading slots.

use foldhash::HashMap;
use lmatrace::ObjectId;
use lmatrace::graph::{CLASS, GraphOp, Hold, KEY, Layout, NULL, Refusal, Slot, VALUE, Work};

use super::Judged;
use super::census::Effects;
use super::collector::{Answer, Collector, Ref};
use super::inspection::Inspector;
use super::model::{Finalizer, Index, Node};
use super::tracer::Via;

pub struct Mutator {
    port: &'static dyn Collector,
    pub inspector: Inspector,
    pub refused: u64,
    /// The references that the mutator has obtained since the collector could last move or free anything, like a
    /// program's local variables.
    locals: HashMap<Index, Ref>,
    /// The newest object, for as long as it has only been initialised.
    fresh: Option<Index>,
    /// What the latest `refuse` event asks for, and whether that lasts.
    pressure: Option<(Refusal, bool)>,
}

/// An object in the model and in the collector's heap.
#[derive(Clone, Copy)]
struct Held {
    index: Index,
    reference: Ref,
}

impl Mutator {
    pub fn new(inspector: Inspector) -> Self {
        let (refused, locals, fresh, pressure) = Default::default();
        Self { port: inspector.port, inspector, refused, locals, fresh, pressure }
    }

    pub fn play(&mut self, op: GraphOp) -> Judged {
        self.inspector.effects = Effects::default();
        // A collector that runs beside the mutator may have freed something since the latest event.
        self.inspect_if_collected()?;
        self.fresh.take_if(|_| !matches!(op, GraphOp::Init { .. } | GraphOp::Load { .. }));
        self.port.prepare(op.way(), self.pressure.map_or(Refusal::NONE, |(refusal, _)| refusal));
        self.pressure.take_if(|&mut (_, is_lasting)| !is_lasting);
        self.inspector.effects.was_made = match op {
            GraphOp::Refuse { refusal, lasting } => {
                self.pressure = Some((refusal, lasting));
                true
            }
            GraphOp::Tune { parameter, value } => {
                self.drop_locals();
                self.port.tune(parameter, value);
                true
            }
            GraphOp::New { object, layout, rooted } => self.allocate(object, layout, rooted)?,
            GraphOp::Collect { work, steps } => self.collect(work, steps).map(|()| true)?,
            GraphOp::Unroot { object } => {
                self.inspector.graph.index_of(object).map(|index| self.unroot(index)).is_some()
            }
            GraphOp::Handle { object } => self.find(object)?,
            _ => self.edit(op)?,
        };
        self.inspector.census.skipped += u64::from(!self.inspector.effects.was_made);
        self.inspect_if_collected()?;
        self.inspector.check_counts(|index| self.locals.contains_key(&index))
    }

    /// A runtime may collect in any call that changes its heap. It has to keep what the mutator holds.
    pub fn inspect_if_collected(&mut self) -> Judged {
        let notices = self.port.take_notices();
        if notices.is_empty() {
            return Ok(());
        }
        (self.inspector.effects.collected, self.fresh) = (true, None);
        self.inspector.inspect_after(notices, false)?;
        if !self.locals.is_empty() {
            // What only the mutator holds was taken for garbage, and it may yet be stored.
            self.inspector.changes.forget_garbage();
        }
        let mut freed = self.inspector.walk.freed.iter();
        match freed.find(|index| self.locals.contains_key(index)) {
            Some(&index) => self.inspector.identify(index, Via::Local, None).map(drop),
            None => Ok(()),
        }
    }

    fn allocate(&mut self, object: ObjectId, layout: Layout, rooted: bool) -> Judged<bool> {
        let mut data = vec![0; layout.size as usize];
        self.inspector.payload(object).fill(&mut data, 0);
        self.drop_locals();
        let reference = self.port.allocate(object, layout, &data, rooted.then(|| self.inspector.graph.vacant_root()));
        let held = reference.map(|reference| {
            let index = self.inspector.graph.add(Node::new(object, layout, self.inspector.walk.inspections));
            if rooted {
                self.inspector.graph.claim_root(index);
                self.inspector.graph[index].is_rooted = true;
            }
            self.inspector.census.objects += 1;
            self.inspector.census.allocated_bytes += layout.bytes();
            Held { index, reference }
        });
        self.inspect_if_collected()?;
        let Some(Held { index, reference }) = held else {
            self.refused += 1;
            return Ok(false);
        };
        self.fresh = Some(index);
        self.inspector.tracer.restart();
        self.inspector.identify(index, Via::Local, Some(reference))?;
        self.locals.insert(index, reference);
        Ok(true)
    }

    fn collect(&mut self, work: Work, steps: u32) -> Judged {
        self.drop_locals();
        self.port.collect(work, steps);
        self.inspector.effects.collected = true;
        let has_walked = self.inspector.inspect_after(self.port.take_notices(), work == Work::Full)?;
        if matches!(work, Work::Finish | Work::Minor | Work::Full) && has_walked {
            self.inspector
                .census
                .note_retained(self.inspector.graph.unfreed_bytes - self.inspector.walk.reachable_bytes);
        }
        if work == Work::Full { self.inspector.count_garbage() } else { Ok(()) }
    }

    fn drop_locals(&mut self) {
        if self.port.needs_release() {
            let mut locals: Vec<_> = self.locals.iter().collect();
            locals.sort_unstable_by_key(|(_, reference)| reference.call);
            for (&index, &reference) in locals {
                self.port.release(reference);
                self.inspector.graph.released.push(index);
            }
        }
        // Clearing takes as long as the map has ever been large.
        self.locals.clear();
        self.locals.shrink_to(64);
    }

    fn unroot(&mut self, index: Index) {
        let node = &mut self.inspector.graph[index];
        if let Some(root) = node.root.filter(|_| node.is_rooted) {
            (node.is_rooted, node.is_borrowed) = (false, false);
            self.port.set_root(root, None);
            self.inspector.graph.release_root(index);
            self.inspector.graph.released.push(index);
        }
    }

    fn root(&mut self, Held { index, reference }: Held) {
        self.port.set_root(self.inspector.graph.claim_root(index), Some(reference));
        self.inspector.graph[index].is_rooted = true;
    }

    fn find(&mut self, object: ObjectId) -> Judged<bool> {
        let Some(index) = self.inspector.graph.index_of(object).filter(|&index| !self.inspector.graph[index].is_freed)
        else {
            return Ok(false);
        };
        let Some(reference) = self.port.find(object) else { return Ok(false) };
        self.inspector.note_revival();
        self.take(index, Via::Local, Some(reference)).map(|_| true)
    }

    /// Performs an event that needs references to its objects. Returns false if it had to be skipped.
    fn edit(&mut self, op: GraphOp) -> Judged<bool> {
        let lmatrace::graph::Packed { object, other, .. } = op.pack();
        let Some(held) = self.acquire(object)? else { return Ok(false) };
        let other = match other {
            NULL => None,
            other => match self.acquire(other)? {
                None => return Ok(false),
                held => held,
            },
        };
        let Held { index, reference } = held;
        Ok(match (op, other) {
            (GraphOp::Root { .. }, _) => {
                self.root(held);
                true
            }
            (GraphOp::Publish { .. }, _) => {
                (self.port.publish(reference) == Answer::Done).then(|| self.root(held)).is_some()
            }
            (GraphOp::Store { slot, .. }, target) => self.store(held, slot, target, false),
            (GraphOp::Init { slot, .. }, target) => self.store(held, slot, target, self.fresh == Some(index)),
            (GraphOp::Copy { slot, from, count, .. }, Some(source)) => self.copy(held, slot, source, from, count),
            (GraphOp::Load { slot, .. }, _) => self.load(held, slot).map(|()| true)?,
            (GraphOp::Pin { off, .. }, _) => self.pin(held, !off),
            (GraphOp::Borrow { .. }, _) => self.borrow(held),
            (GraphOp::Weak { off, .. }, _) => self.set_hold(held, if off { Hold::Strong } else { Hold::Weak }),
            (GraphOp::Finalizer { resurrects, .. }, _) => self.arm(held, resurrects),
            (GraphOp::Decoy { .. }, Some(target)) => {
                let seen = self.port.view(target.reference);
                self.port.write_address(self.port.view(reference), seen);
                self.inspector.graph[index].decoy = Some((seen.address, target.index));
                true
            }
            _ => unreachable!("the other events need no reference to an object"),
        })
    }

    /// Obtains a reference to an object. Returns `None` if it is not in `locals` and no strong path leads to it from a
    /// root.
    fn acquire(&mut self, object: ObjectId) -> Judged<Option<Held>> {
        let Some(index) = self.inspector.graph.index_of(object) else { return Ok(None) };
        if let Some(&reference) = self.locals.get(&index) {
            return Ok(Some(Held { index, reference }));
        }
        let Inspector { graph, tracer, .. } = &mut self.inspector;
        let Some(path) = tracer.path_from_root(graph, index) else { return Ok(None) };
        let mut reference = None;
        for (via, step) in path {
            let found = match (via, reference) {
                (Via::Edge(_, slot), Some(holder)) => self.port.load(holder, slot),
                _ => self.inspector.graph[step].root.and_then(|root| self.port.root(root)),
            };
            reference = Some(self.inspector.identify(step, via, found)?.0);
        }
        reference.into_iter().for_each(|reference| self.hold(index, reference));
        Ok(reference.map(|reference| Held { index, reference }))
    }

    /// Checks a reference that the collector returned for this object, and adds it to `locals`.
    fn take(&mut self, index: Index, via: Via, found: Option<Ref>) -> Judged {
        self.inspector.tracer.restart();
        let (reference, _) = self.inspector.identify(index, via, found)?;
        self.hold(index, reference);
        Ok(())
    }

    fn hold(&mut self, index: Index, reference: Ref) {
        if !self.locals.contains_key(&index) {
            self.port.retain(reference);
            self.locals.insert(index, reference);
        }
    }

    fn load(&mut self, Held { index, reference }: Held, slot: Slot) -> Judged {
        let (found, is_strong) = (self.port.load(reference, slot), self.inspector.graph[index].is_strong(slot));
        match self.inspector.graph[index].target(slot) {
            // The inspection after the collection has judged whether the slot was rightly cleared.
            Some(_) if found.is_none() && !is_strong => Ok(()),
            Some(target) => {
                if !is_strong {
                    self.inspector.note_revival();
                }
                self.take(target, Via::Edge(index, slot), found)
            }
            None => self.inspector.expect_null(index, slot, found),
        }
    }

    fn store(&mut self, held: Held, slot: Slot, target: Option<Held>, is_fresh: bool) -> bool {
        let Held { index, reference } = held;
        if self.inspector.graph[index].is_ephemeron() && slot != CLASS {
            let has_key = self.port.peek(reference, KEY).is_some();
            if slot == VALUE && !has_key || slot == KEY && has_key && !self.put(held, VALUE, None, false) {
                return false;
            }
            if slot == KEY {
                self.inspector.graph.set_target(index, VALUE, None);
            }
        }
        let node = &self.inspector.graph[index];
        let is_first = is_fresh && node.layout.hold == Hold::Strong && node.target(slot).is_none();
        self.fresh.take_if(|_| !is_first);
        self.put(held, slot, target, is_first)
    }

    fn put(&mut self, held: Held, slot: Slot, target: Option<Held>, is_first: bool) -> bool {
        let answer = self.port.store(held.reference, slot, target.map(|target| target.reference), is_first);
        self.record(answer, held, slot, &[target.map(|target| target.index)])
    }

    fn copy(&mut self, object: Held, slot: Slot, source: Held, from: Slot, count: u16) -> bool {
        let graph = &self.inspector.graph;
        let targets: Vec<_> = (from..from + count).map(|from| graph[source.index].target(from)).collect();
        [object, source].iter().all(|held| graph[held.index].is_strong(0))
            && self.record(
                self.port.copy(object.reference, slot, source.reference, from, count),
                object,
                slot,
                &targets,
            )
    }

    /// Puts the targets into the model, from slot `first` on, if the call has stored them. One that ran out of memory
    /// may have stored all or none. The inspection that follows it objects to anything else.
    fn record(&mut self, answer: Answer, held: Held, first: Slot, targets: &[Option<Index>]) -> bool {
        let graph = &mut self.inspector.graph;
        let edges = (first..=CLASS).zip(targets.iter().copied());
        let is_there = |(slot, target): (Slot, Option<Index>)| {
            self.port.peek(held.reference, slot).map(|it| self.port.view(it).id) == target.map(|it| graph[it].id)
        };
        let is_done = answer == Answer::Done || answer == Answer::OutOfMemory && edges.clone().all(is_there);
        if is_done {
            edges.for_each(|(slot, target)| graph.set_target(held.index, slot, target));
        }
        is_done
    }

    fn pin(&mut self, Held { index, reference }: Held, is_pinned: bool) -> bool {
        let node = &mut self.inspector.graph[index];
        if node.pinned_at.is_some() == is_pinned {
            return true;
        }
        let is_done = self.port.pin(reference, is_pinned) == Answer::Done;
        if is_done {
            (node.pinned_at, node.is_borrowed) = (is_pinned.then(|| self.port.view(reference)), false);
        }
        is_done
    }

    fn borrow(&mut self, held: Held) -> bool {
        let is_done = self.pin(held, true);
        if is_done {
            self.root(held);
            let node = &mut self.inspector.graph[held.index];
            (node.pinned_at, node.is_borrowed) = (Some(self.port.view(held.reference)), true);
        }
        is_done
    }

    fn set_hold(&mut self, Held { index, reference }: Held, hold: Hold) -> bool {
        let is_done = self.port.set_weak(reference, hold == Hold::Weak) == Answer::Done;
        if is_done {
            let node = &mut self.inspector.graph[index];
            node.is_unsettled |= std::mem::replace(&mut node.layout.hold, hold) != hold;
        }
        is_done
    }

    /// An object has one finalizer at a time.
    fn arm(&mut self, Held { index, reference }: Held, resurrects: bool) -> bool {
        let is_done = self.inspector.graph[index].finalizer.is_none()
            && self.port.set_finalizer(reference, resurrects.then(|| self.inspector.graph.claim_root(index)))
                == Answer::Done;
        if is_done {
            self.inspector.graph[index].finalizer =
                Some(Finalizer { resurrects, is_due: false, may_be_dropped: false });
            self.inspector.graph.armed.insert(index);
        }
        self.inspector.graph.release_root(index);
        is_done
    }
}
