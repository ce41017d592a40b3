//! The model: the object graph that the trace has built, and the state of each object.

use std::collections::BTreeSet;

use foldhash::HashMap;
use lmatrace::ObjectId;
use lmatrace::graph::{CLASS, Hold, KEY, Layout, Slot, VALUE};

use super::collector::View;

/// An object's place in the order of creation.
pub type Index = u32;

#[derive(Default)]
pub struct Node {
    pub id: ObjectId,
    /// Its `hold` is the latest that was asked for.
    pub layout: Layout,
    /// The numbered slots, and then the class.
    targets: Box<[Option<Index>]>,
    /// Every slot that refers to it, among others that did so once.
    holders: Vec<(Index, Slot)>,
    /// Its slots have changed between strong and weak, and the collector may still treat them as either.
    pub is_unsettled: bool,
    /// The number of its root, which it has while it is rooted or its finalizer may need one.
    pub root: Option<u32>,
    pub is_rooted: bool,
    /// How many mutators have it among their local variables.
    pub in_hand: u16,
    pub finalizer: Option<Finalizer>,
    pub finalizations: u32,
    /// Its addresses at the time when it was pinned.
    pub pinned_at: Option<View>,
    /// The mutator keeps a raw pointer to its data.
    pub is_borrowed: bool,
    /// The address that a `decoy` event wrote over the first word of its data, and whose it was.
    pub decoy: Option<(usize, Index)>,
    pub is_freed: bool,
    /// The latest inspection after which the model of its weak slots was known to be right.
    pub inspected: u32,
    /// The full collections that it has outlived as garbage.
    pub outlived: u32,
}

#[derive(Clone, Copy)]
pub struct Finalizer {
    pub resurrects: bool,
    /// Its object has been unreachable, so it may run, even if the object has become reachable again.
    pub is_due: bool,
    /// It was due in a call that was refused memory, so it may never run.
    pub may_be_dropped: bool,
}

impl Node {
    pub fn new(id: ObjectId, layout: Layout, inspected: u32) -> Self {
        Self { id, layout, inspected, targets: vec![None; usize::from(layout.slots) + 1].into(), ..Self::default() }
    }

    pub fn target(&self, slot: Slot) -> Option<Index> {
        self.targets[usize::from(slot.min(self.layout.slots))]
    }

    /// Whether all that it can reach must be kept for its finalizer.
    pub fn awaits_finalizer(&self) -> bool {
        self.finalizer.is_some_and(|finalizer| !finalizer.may_be_dropped)
    }

    pub fn edges(&self) -> impl Iterator<Item = (Slot, Index)> {
        (0..self.layout.slots).chain([CLASS]).zip(&self.targets).filter_map(|(slot, target)| Some((slot, (*target)?)))
    }

    /// Whether the collector must treat the slot as strong.
    pub fn is_strong(&self, slot: Slot) -> bool {
        slot == CLASS || self.layout.hold == Hold::Strong && !self.is_unsettled
    }

    /// Whether the collector may treat the slot as strong.
    pub fn may_be_strong(&self, slot: Slot) -> bool {
        self.is_strong(slot) || self.is_unsettled
    }

    /// The same, or it is an ephemeron's value.
    pub fn may_keep_alive(&self, slot: Slot) -> bool {
        self.may_be_strong(slot) || self.is_ephemeron() && slot == VALUE
    }

    pub fn is_ephemeron(&self) -> bool {
        self.layout.hold == Hold::Ephemeron
    }

    /// The key of an ephemeron that has both a key and a value.
    pub fn guarding_key(&self) -> Option<Index> {
        (self.is_ephemeron() && self.target(VALUE).is_some()).then(|| self.target(KEY)).flatten()
    }
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    indices: HashMap<ObjectId, Index>,
    /// The owner of each root.
    roots: Vec<Option<Index>>,
    vacant_roots: Vec<u32>,
    /// The objects whose finalizer has not run yet.
    pub armed: BTreeSet<Index>,
    /// Every object that is not freed. Freed ones stay here until `forget_freed`.
    pub survivors: Vec<Index>,
    pub unfreed_bytes: u64,
    /// The objects that have lost a reference during the current event.
    pub released: Vec<Index>,
    /// No root then has a second owner, since a reproducer may make the calls of two threads in another order.
    pub has_overlapping_mutators: bool,
}

impl Graph {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// `None` for an object whose allocation was refused.
    pub fn index_of(&self, id: ObjectId) -> Option<Index> {
        self.indices.get(&id).copied()
    }

    pub fn add(&mut self, node: Node) -> Index {
        let index = self.nodes.len() as Index;
        self.indices.insert(node.id, index);
        self.survivors.push(index);
        self.unfreed_bytes += node.layout.bytes();
        self.nodes.push(node);
        index
    }

    pub fn set_target(&mut self, holder: Index, slot: Slot, target: Option<Index>) {
        let node = &mut self[holder];
        let old = std::mem::replace(&mut node.targets[usize::from(slot.min(node.layout.slots))], target);
        self.released.extend(old);
        let Some(target) = target.filter(|_| old != target) else { return };
        let mut holders = std::mem::take(&mut self[target].holders);
        if holders.len() == holders.capacity() {
            holders.retain(|&edge| self.leads_to(edge, target));
            holders.sort_unstable();
            holders.dedup();
            holders.reserve_exact(holders.len() + 1);
        }
        holders.push((holder, slot));
        self[target].holders = holders;
    }

    fn leads_to(&self, (holder, slot): (Index, Slot), target: Index) -> bool {
        !self[holder].is_freed && self[holder].target(slot) == Some(target)
    }

    /// The slots that refer to an object, in objects that are not freed. The latest come first.
    pub fn holders(&self, index: Index) -> impl Iterator<Item = (Index, Slot)> {
        self[index].holders.iter().rev().copied().filter(move |&edge| self.leads_to(edge, index))
    }

    /// Saves `holders` from passing over the same former holders again and again.
    pub fn trim_holders(&mut self, index: Index) {
        while self[index].holders.last().is_some_and(|&edge| !self.leads_to(edge, index)) {
            self[index].holders.pop();
        }
    }

    /// Each rooted object, with the number of its root.
    pub fn rooted(&self) -> impl Iterator<Item = (Index, u32)> {
        self.roots.iter().zip(0..).filter_map(|(owner, root)| Some((owner.filter(|&it| self[it].is_rooted)?, root)))
    }

    /// A root that no object has. It is for `assign_root`, or else for `vacate_root`.
    pub fn reserve_root(&mut self) -> u32 {
        self.vacant_roots.pop().unwrap_or_else(|| {
            self.roots.push(None);
            self.roots.len() as u32 - 1
        })
    }

    pub fn assign_root(&mut self, root: u32, index: Index) {
        (self.roots[root as usize], self[index].root) = (Some(index), Some(root));
    }

    pub fn vacate_root(&mut self, root: u32) {
        self.roots[root as usize] = None;
        self.vacant_roots.extend((!self.has_overlapping_mutators).then_some(root));
    }

    pub fn claim_root(&mut self, index: Index) -> u32 {
        let root = self[index].root.unwrap_or_else(|| self.reserve_root());
        self.assign_root(root, index);
        root
    }

    /// Gives the object's root back, unless it is still needed.
    pub fn release_root(&mut self, index: Index) {
        let node = &mut self[index];
        let is_needed = node.is_rooted || node.finalizer.is_some_and(|finalizer| finalizer.resurrects);
        if let Some(root) = node.root.take_if(|_| !is_needed) {
            self.vacate_root(root);
        }
    }

    pub fn forget_freed(&mut self) {
        self.survivors.retain(|&index| !self.nodes[index as usize].is_freed);
    }
}

impl std::ops::Index<Index> for Graph {
    type Output = Node;

    fn index(&self, index: Index) -> &Node {
        &self.nodes[index as usize]
    }
}

impl std::ops::IndexMut<Index> for Graph {
    fn index_mut(&mut self, index: Index) -> &mut Node {
        &mut self.nodes[index as usize]
    }
}
