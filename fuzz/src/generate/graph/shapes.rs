//! The shapes of object graph that a phase can build.

use lmatrace::graph::{CLASS, GraphOp, Hold, KEY, VALUE, Work};

use super::edits::{self, Edit};
use super::heap::Heap;
use crate::generate::weighted;

#[derive(Clone, Copy, Debug, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Shape {
    Random,
    Chain,
    Fan,
    Cycles,
    OldToYoung,
    ChangingRoots,
    Ephemerons,
    Finalizers,
    Ages,
}

pub const WEIGHTS: &[(u32, Shape)] = &[
    (14, Shape::Random),
    (1, Shape::Chain),
    (1, Shape::Fan),
    (1, Shape::Cycles),
    (3, Shape::OldToYoung),
    (2, Shape::ChangingRoots),
    (2, Shape::Ephemerons),
    (3, Shape::Finalizers),
    (7, Shape::Ages),
];

impl Shape {
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

    /// Adds about `count` objects or edits.
    pub(super) fn build(self, heap: &mut Heap<'_>, count: usize) {
        match self {
            Shape::Random => {
                let edits = edits::some(heap);
                churn(heap, count, &edits);
            }
            Shape::Chain => chain(heap, count, false),
            Shape::Fan => fan(heap, count),
            Shape::Cycles => (0..count.div_ceil(4)).for_each(|_| cycle(heap)),
            Shape::OldToYoung => old_to_young(heap, count),
            Shape::ChangingRoots => {
                heap.emit(GraphOp::collect(Work::Start));
                let roots: [Edit; 4] = [edits::add_root, edits::drop_root, edits::slot_to_root, edits::root_to_slot];
                churn(heap, count, &roots.map(|edit| (1, edit)));
            }
            Shape::Ephemerons => ephemerons(heap, count),
            Shape::Finalizers => (0..count.div_ceil(4)).for_each(|_| finalizer(heap)),
            Shape::Ages => (0..count.div_ceil(4)).for_each(|_| ages(heap)),
        }
    }
}

fn churn(heap: &mut Heap<'_>, count: usize, edits: &[(u32, Edit)]) {
    // With few roots, edits meet in the same objects.
    let most_roots = heap.roots.len().min(6) + heap.rng.usize(1..=4) + count / 200;
    for _ in 0..count {
        if heap.roots.len() > most_roots {
            edits::drop_root(heap);
        }
        edits::apply(heap, edits);
        heap.maybe_step();
    }
}

/// Builds a linked list, whose head is left as the newest root.
fn chain(heap: &mut Heap<'_>, count: usize, is_closed: bool) {
    let first = heap.allocate(1, Hold::Strong, true);
    let mut last = first;
    for _ in 1..count {
        let next = heap.allocate(1, Hold::Strong, true);
        heap.store(last, 0, next);
        if last != first {
            heap.emit(GraphOp::Unroot { object: last });
        }
        last = next;
        heap.maybe_step();
    }
    if is_closed {
        heap.store(last, 0, first);
    }
    if last != first {
        heap.emit(GraphOp::Unroot { object: last });
    }
}

fn cycle(heap: &mut Heap<'_>) {
    let length = heap.rng.usize(1..8);
    chain(heap, length, true);
    if let Some(&object) = heap.roots.last() {
        if heap.rng.bool() {
            edits::store_anywhere(heap, object);
        }
        heap.emit(GraphOp::Unroot { object });
    }
}

fn fan(heap: &mut Heap<'_>, mut count: usize) {
    while count > 0 {
        let slots = count.min(CLASS.into()) as u16;
        let hold = weighted(heap.rng.u8(..), &[(4, Hold::Strong), (1, Hold::Weak)]);
        let hub = heap.allocate(slots, hold, true);
        for slot in 0..slots {
            let spoke = edits::any_object(heap, false);
            heap.store(hub, slot, spoke);
            heap.maybe_step();
        }
        count -= usize::from(slots);
    }
}

/// Runs collections so that the existing objects are promoted, and then stores new objects in them.
fn old_to_young(heap: &mut Heap<'_>, count: usize) {
    let mut edits = edits::some(heap);
    edits.push((12, edits::attach));
    for _ in 0..count {
        if heap.rng.f64() < heap.pace.rate {
            (0..heap.rng.u8(1..=3)).for_each(|_| heap.step());
        }
        edits::apply(heap, &edits);
    }
}

/// Builds a chain of ephemerons in which each value is the next key. They are created in random order, so that marking
/// takes many passes.
fn ephemerons(heap: &mut Heap<'_>, count: usize) {
    let length = count.div_ceil(2).min(usize::from(CLASS) - 1) as u16;
    let (table, keys) = (heap.allocate(length, Hold::Strong, true), heap.allocate(length + 1, Hold::Strong, true));
    for slot in 0..=length {
        let key = edits::any_object(heap, false);
        heap.store(keys, slot, key);
    }
    let mut order: Vec<_> = (0..length).collect();
    heap.rng.shuffle(&mut order);
    for (slot, link) in (0..).zip(order) {
        let ephemeron = heap.allocate(2, Hold::Ephemeron, false);
        let (key, value) = (heap.target(keys, link), heap.target(keys, link + 1));
        heap.store(ephemeron, KEY, key);
        heap.store(ephemeron, VALUE, value);
        heap.store(table, slot, ephemeron);
        heap.maybe_step();
    }
    let first = heap.target(keys, 0);
    heap.emit(GraphOp::Root { object: first, way: 0 });
    heap.emit(GraphOp::Unroot { object: keys });
}

/// Follows one object from its allocation, and gives it a new target at each age. Either may get a finalizer.
fn ages(heap: &mut Heap<'_>) {
    let holder = edits::any_object(heap, true);
    let pass_time = |heap: &mut Heap<'_>| {
        (0..weighted(heap.rng.u8(..), &[(2, 0), (4, 1), (2, 2), (1, 3)])).for_each(|_| heap.step())
    };
    for _ in 0..heap.rng.u8(1..=4) {
        pass_time(heap);
        if heap.rng.u8(..3) == 0 {
            edits::attach(heap);
        }
        let target = edits::any_object(heap, false);
        heap.any_slot(holder).into_iter().for_each(|slot| heap.store(holder, slot, target));
        if let Some(&object) = [holder, target].get(heap.rng.usize(..10)) {
            let resurrects = heap.rng.bool();
            heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
        }
    }
    if heap.rng.bool() {
        pass_time(heap);
    }
    if heap.rng.bool() {
        edits::store_anywhere(heap, holder);
    }
    heap.emit(GraphOp::Unroot { object: holder });
    pass_time(heap);
}

/// An object that is linked both ways with the graph, gets a finalizer, and is dropped a little later.
fn finalizer(heap: &mut Heap<'_>) {
    let object = edits::any_object(heap, true);
    let mut steps = [Step::Arm, Step::Fill, Step::Fill, Step::Edit, Step::Edit];
    heap.rng.shuffle(&mut steps);
    for step in steps {
        match step {
            Step::Arm => {
                let resurrects = heap.rng.bool();
                heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
            }
            Step::Fill => {
                let target = if heap.rng.bool() { heap.reachable() } else { Some(edits::any_object(heap, false)) };
                if let Some((slot, target)) = heap.any_slot(object).zip(target) {
                    heap.store(object, slot, target);
                }
            }
            Step::Edit => edits::apply(heap, edits::EDITS),
        }
        heap.maybe_step();
    }
    heap.emit(GraphOp::Unroot { object });
}

#[derive(Clone, Copy)]
enum Step {
    Arm,
    Fill,
    Edit,
}
