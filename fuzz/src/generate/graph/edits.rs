//! Random edits of the object graph. Many leave an object with a single reference, which the collector can learn of
//! only through its barrier.

use lmatrace::ObjectId;
use lmatrace::graph::{GraphOp, Hold, KEY, NULL, Slot, VALUE};

use super::heap::Heap;
use crate::generate::weighted;

/// An edit returns `None` if the graph has no object that it applies to.
pub type Edit = fn(&mut Heap<'_>) -> Option<()>;

pub const EDITS: &[(u32, Edit)] = &[
    (8, attach),
    (3, add_root),
    (3, drop_root),
    (4, link),
    (2, cut),
    (4, move_edge),
    (3, relay),
    (3, slot_to_root),
    (2, root_to_slot),
    (2, wrap),
    (2, copy),
    (1, copy_from_new),
    (3, strengthen),
    (3, change_hold),
    (3, finalize),
    (2, associate),
    (1, pin),
    (1, decoy),
    (1, handle),
];

/// The edits that take an object away from where a marker is about to look for it, and those that it races with.
pub const MOVES: &[(u32, Edit)] =
    &[(6, move_edge), (5, slot_to_root), (3, root_to_slot), (2, wrap), (3, attach), (2, add_root), (1, cut), (1, link)];

/// Chooses a random subset of the edits, since one kind of edit often undoes what another needs.
pub fn some(heap: &mut Heap<'_>) -> Vec<(u32, Edit)> {
    let share = heap.rng.f64().max(0.25);
    let chosen = EDITS.iter().enumerate().filter(|(index, _)| *index == 0 || heap.rng.f64() < share);
    chosen.map(|(_, &edit)| edit).collect()
}

pub fn apply(heap: &mut Heap<'_>, edits: &[(u32, Edit)]) {
    let edit = if heap.any_root().is_none() { add_root } else { weighted(heap.rng.u8(..), edits) };
    edit(heap);
}

pub fn any_object(heap: &mut Heap<'_>, rooted: bool) -> ObjectId {
    let objects = heap.habits().objects;
    let (slots, hold) = (objects.slots(&mut heap.rng), objects.hold(&mut heap.rng));
    let object = heap.allocate(slots, hold, rooted);
    if heap.rng.f64() < objects.finalizers {
        let resurrects = heap.rng.bool();
        heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
    }
    object
}

fn place(heap: &mut Heap<'_>) -> Option<(ObjectId, Slot)> {
    let object = heap.accessible()?;
    Some((object, heap.any_slot(object)?))
}

/// Loads from a slot that is not empty, and gives its holder, its number and its target.
fn loaded_edge(heap: &mut Heap<'_>) -> Option<(ObjectId, Slot, ObjectId)> {
    let object = heap.accessible()?;
    let slot = heap.filled_slot(object)?;
    heap.emit(GraphOp::Load { object, slot });
    Some((object, slot, heap.target(object, slot)))
}

/// Stores a reference to `target` in a random slot of a reachable object.
pub fn store_anywhere(heap: &mut Heap<'_>, target: ObjectId) -> Option<()> {
    let object = heap.reachable()?;
    let slot = heap.any_slot(object)?;
    heap.store(object, slot, target);
    Some(())
}

/// Keeps an object alive, through either a root or a slot.
fn keep(heap: &mut Heap<'_>, object: ObjectId) -> Option<()> {
    heap.rng.bool().then(|| heap.emit(GraphOp::Root { object, way: 0 })).or_else(|| store_anywhere(heap, object))
}

pub fn attach(heap: &mut Heap<'_>) -> Option<()> {
    let object = any_object(heap, false);
    store_anywhere(heap, object)
}

pub fn add_root(heap: &mut Heap<'_>) -> Option<()> {
    let rooted = heap.rng.bool();
    let object = any_object(heap, rooted);
    (!rooted).then(|| heap.emit(GraphOp::Root { object, way: 0 }))
}

pub fn drop_root(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.any_root()?;
    heap.emit(GraphOp::Unroot { object });
    Some(())
}

fn link(heap: &mut Heap<'_>) -> Option<()> {
    let ((object, slot), target) = (place(heap)?, heap.accessible()?);
    heap.store(object, slot, target);
    Some(())
}

fn cut(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.accessible()?;
    heap.filled_slot(object).map(|slot| heap.store(object, slot, NULL))
}

fn move_edge(heap: &mut Heap<'_>) -> Option<()> {
    let (object, slot, target) = loaded_edge(heap)?;
    heap.store(object, slot, NULL);
    store_anywhere(heap, target)
}

/// A new object passes through one holder to another, so the second barrier meets what the first has left.
pub fn relay(heap: &mut Heap<'_>) -> Option<()> {
    let object = any_object(heap, false);
    let holder = heap.reachable()?;
    let slot = heap.any_slot(holder)?;
    heap.store(holder, slot, object);
    heap.store(holder, slot, NULL);
    store_anywhere(heap, object)
}

pub fn slot_to_root(heap: &mut Heap<'_>) -> Option<()> {
    let (object, slot, target) = loaded_edge(heap)?;
    heap.emit(GraphOp::Root { object: target, way: 0 });
    heap.store(object, slot, NULL);
    Some(())
}

pub fn root_to_slot(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.any_root()?;
    store_anywhere(heap, object).map(|()| heap.emit(GraphOp::Unroot { object }))
}

/// Puts a new object in the middle of an edge.
fn wrap(heap: &mut Heap<'_>) -> Option<()> {
    let holder = heap.reachable()?;
    let slot = heap.filled_slot(holder)?;
    let object = heap.allocate(1, Hold::Strong, false);
    heap.emit(GraphOp::Load { object: holder, slot });
    let target = heap.target(holder, slot);
    heap.emit(GraphOp::Init { object, slot: 0, target });
    heap.store(holder, slot, object);
    Some(())
}

/// Copies a range of slots, and may empty the original.
fn copy(heap: &mut Heap<'_>) -> Option<()> {
    let (object, source) = (heap.accessible()?, heap.accessible()?);
    let room = |object| Some(heap.layout(object)).filter(|it| it.hold == Hold::Strong).map(|it| it.slots);
    let (slots, source_slots) = (room(object)?, room(source)?);
    let count = heap.rng.choice(0..slots.min(source_slots))? + 1;
    let (slot, from) = (heap.rng.u16(..=slots - count), heap.rng.u16(..=source_slots - count));
    heap.emit(GraphOp::Copy { object, slot, source, from, count });
    (count <= 4 && source != object).then(|| (from..from + count).for_each(|slot| heap.store(source, slot, NULL)))
}

/// Makes a new object reachable through a bulk copy alone, which tests the barrier of that copy.
fn copy_from_new(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.reachable().filter(|&object| heap.layout(object).hold == Hold::Strong)?;
    let slot = heap.rng.choice(0..heap.layout(object).slots)?;
    let source = heap.allocate(1, Hold::Strong, false);
    heap.emit(GraphOp::Init { object: source, slot: 0, target: source });
    heap.emit(GraphOp::Copy { object, slot, source, from: 0, count: 1 });
    Some(())
}

/// Makes a strong reference of whatever a slot holds, as a hit in a weak cache does.
pub fn strengthen(heap: &mut Heap<'_>) -> Option<()> {
    let (_, _, object) = loaded_edge(heap)?;
    keep(heap, object)
}

fn change_hold(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.accessible()?;
    let hold = heap.layout(object).hold;
    (hold != Hold::Ephemeron).then(|| heap.emit(GraphOp::Weak { object, off: hold == Hold::Weak }))
}

pub fn finalize(heap: &mut Heap<'_>) -> Option<()> {
    let (object, resurrects) = (heap.accessible()?, heap.rng.bool());
    heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
    if resurrects && heap.rng.bool() {
        // The object is a root again once its finalizer has run. The replay skips events that use it before then.
        heap.emit(GraphOp::Unroot { object });
        heap.roots.push(object);
    }
    Some(())
}

/// Adds an ephemeron that maps an existing key to a new value.
fn associate(heap: &mut Heap<'_>) -> Option<()> {
    let key = heap.reachable()?;
    let object = heap.allocate(2, Hold::Ephemeron, true);
    heap.store(object, KEY, key);
    let value = any_object(heap, false);
    heap.store(object, VALUE, value);
    store_anywhere(heap, object).map(|()| heap.emit(GraphOp::Unroot { object }))
}

fn pin(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.accessible()?;
    let choices = [GraphOp::Pin { object, off: false }, GraphOp::Pin { object, off: true }, GraphOp::Borrow { object }];
    heap.rng.choice(choices).map(|op| heap.emit(op))
}

fn decoy(heap: &mut Heap<'_>) -> Option<()> {
    let (object, target) = (heap.accessible()?, heap.accessible()?);
    (heap.layout(object).size >= 8).then(|| heap.emit(GraphOp::Decoy { object, target }))
}

fn handle(heap: &mut Heap<'_>) -> Option<()> {
    let object = heap.recent().filter(|&object| heap.promises.admits(GraphOp::Handle { object }))?;
    heap.emit(GraphOp::Handle { object });
    keep(heap, object)
}
