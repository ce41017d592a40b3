//! The shapes of object graph that a phase can build.

use lmatrace::ObjectId;
use lmatrace::graph::{CLASS, GraphOp, Hold, KEY, Refusal, VALUE, Work};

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
    Islands,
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
    (9, Shape::Ages),
    (5, Shape::Islands),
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
            Shape::Islands => (0..count.div_ceil(8)).for_each(|_| island(heap)),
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

fn store_in(heap: &mut Heap<'_>, holder: ObjectId, target: ObjectId) {
    heap.any_slot(holder).into_iter().for_each(|slot| heap.store(holder, slot, target));
}

fn give_new_target(heap: &mut Heap<'_>, holder: ObjectId) {
    let target = heap.allocate(0, Hold::Strong, false);
    store_in(heap, holder, target);
}

fn pass_time(heap: &mut Heap<'_>) {
    (0..weighted(heap.rng.u8(..), &[(2, 0), (6, 1), (2, 2), (1, 3)])).for_each(|_| heap.step());
}

/// Follows one object from its allocation, and gives it a new target at each age. Either may get a finalizer, and the
/// target may be followed from then on.
fn ages(heap: &mut Heap<'_>) {
    let first = edits::any_object(heap, true);
    let (mut holder, mut previous) = (first, None);
    for _ in 0..heap.rng.u8(2..=5) {
        pass_time(heap);
        match heap.rng.u8(..6) {
            0 | 1 => edits::attach(heap),
            2 => edits::relay(heap),
            _ => None,
        };
        // What has been through a barrier is often in a state of its own.
        if let Some(object) = previous.filter(|_| heap.rng.bool()) {
            give_new_target(heap, object);
        }
        let target = edits::any_object(heap, false);
        store_in(heap, holder, target);
        previous = Some(target);
        if let Some(&object) = [holder, target].get(heap.rng.usize(..10)) {
            let resurrects = heap.rng.bool();
            heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
        }
        if heap.layout(holder).hold == Hold::Strong && heap.rng.u8(..3) == 0 {
            holder = target;
        }
    }
    if heap.rng.bool() {
        pass_time(heap);
    }
    if heap.rng.bool() {
        edits::store_anywhere(heap, first);
    }
    heap.emit(GraphOp::Unroot { object: first });
    pass_time(heap);
}

/// A few objects of any hold that refer to each other and die together. Some have finalizers, and weak slots and
/// ephemerons outside refer to some. Afterwards the mutator uses whatever is left.
fn island(heap: &mut Heap<'_>) {
    let any_hold =
        |heap: &mut Heap<'_>| weighted(heap.rng.u8(..), &[(5, Hold::Strong), (2, Hold::Weak), (1, Hold::Ephemeron)]);
    let mut members = Vec::new();
    for _ in 0..heap.rng.u8(1..=4) {
        let (slots, hold) = (heap.rng.u16(1..=2), any_hold(heap));
        members.push(heap.allocate(slots, hold, true));
        heap.maybe_step();
    }
    let (mut observers, mut resurrected) = (Vec::new(), Vec::new());
    for _ in 0..heap.rng.usize(2..=3 * members.len() + 1) {
        let [object, other] = [(); 2].map(|()| members[heap.rng.usize(..members.len())]);
        match heap.rng.u8(..8) {
            0..=3 => {
                let target = if heap.rng.u8(..3) == 0 { edits::any_object(heap, false) } else { other };
                store_in(heap, object, target);
            }
            4 | 5 => {
                let resurrects = heap.rng.u8(..3) != 0;
                heap.emit(GraphOp::Finalizer { object, resurrects, way: 0 });
                resurrected.extend(resurrects.then_some(object));
            }
            kind => {
                let observer = heap.allocate(2, if kind == 6 { Hold::Weak } else { Hold::Ephemeron }, true);
                heap.store(observer, KEY, object);
                let value = if heap.rng.bool() { edits::any_object(heap, false) } else { other };
                heap.store(observer, VALUE, value);
                observers.push(observer);
            }
        }
        heap.maybe_step();
    }
    for &object in &members {
        heap.emit(GraphOp::Unroot { object });
    }
    if heap.rng.bool() {
        heap.let_age(1)
    } else {
        pass_time(heap)
    }
    // The replay skips the events that use one of these before its finalizer has run.
    heap.roots.extend(resurrected);
    for _ in 0..heap.rng.u8(..3) {
        edits::strengthen(heap);
        heap.maybe_step();
    }
    observers.into_iter().skip(1).for_each(|object| heap.emit(GraphOp::Unroot { object }));
}

/// Gives each of the objects nearest to the newest roots a new target, and lets those age. That shows an object which
/// the collector has left in a state in which its barrier is off.
pub fn probe(heap: &mut Heap<'_>) {
    let most = heap.rng.usize(2..=9);
    for holder in heap.within_reach(most).into_iter().rev() {
        give_new_target(heap, holder);
    }
    let cycles = heap.rng.u8(1..=3);
    heap.let_age(cycles);
}

/// Lets the heap come to rest, and then takes one new object through two barriers. Any other store might hide what they miss.
pub fn probe_twice(heap: &mut Heap<'_>) {
    for _ in 0..2 {
        heap.let_age(3);
        edits::relay(heap);
    }
    heap.let_age(2);
}

/// Repeats one operation, and refuses each of its requests in turn. The collector then goes on by itself for a while, since
/// the next refusal would set off a full collection, which repairs what this one has left wrong.
pub fn sweep_refusals(heap: &mut Heap<'_>, count: usize) {
    let (holder, is_new) = (edits::any_object(heap, true), heap.rng.u8(..4) > 0);
    let first = if heap.rng.u8(..5) == 0 { heap.rng.u32(..80) } else { 0 };
    // A second refusal makes the operation fail. An object is old after three cycles.
    let refused = weighted(heap.rng.u8(..), &[(3, 1), (1, 2)]);
    let cycles = weighted(heap.rng.u8(..), &[(1, 1), (1, 2), (6, 3)]);
    heap.let_age(1);
    for skip in (first..).take(count) {
        let refuse = GraphOp::Refuse { refusal: Refusal { skip, count: refused, every: 1 }, lasting: false };
        is_new.then(|| heap.emit(refuse));
        let target = heap.allocate(1, Hold::Strong, false);
        (!is_new).then(|| heap.emit(refuse));
        store_in(heap, holder, target);
        heap.let_age(cycles);
    }
}

/// A few rounds in each of which the collector begins to work, and the mutators move objects. A schedule has only a few
/// preemptions, so they would be lost in a long trace.
pub fn race(heap: &mut Heap<'_>, is_first: bool) {
    if is_first {
        let length = heap.rng.usize(2..=4);
        chain(heap, length, false);
        (0..heap.rng.u8(..4)).for_each(|_| edits::apply(heap, &[(3, edits::attach), (1, edits::add_root)]));
        if heap.rng.bool() {
            heap.share_all();
        }
    }
    let edits = if heap.rng.u8(..4) == 0 { edits::some(heap) } else { edits::MOVES.into() };
    for _ in 0..heap.rng.u8(1..=2) {
        // The mutator lets go of what it holds.
        if heap.rng.bool() {
            heap.allocate(0, Hold::Strong, false);
        }
        heap.step();
        for _ in 0..heap.rng.u8(1..=3) {
            let thread = heap.rng.u32(..);
            heap.switch_thread(thread);
            edits::apply(heap, &edits);
        }
    }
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
