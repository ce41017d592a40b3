//! Builds a trace for a collector, with enough of a model to choose objects that the mutator can reach.

use fastrand::Rng;
use lma_replayer::candidate::{Feature, Promises};
use lmatrace::graph::{CLASS, GraphOp, Hold, Layout, NULL, Slot, Work};
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Origin, Profile, ThreadId, Trace};

use super::habits::Habits;
use crate::generate::{magnitude, weighted};

struct Object {
    layout: Layout,
    /// The numbered slots, and then the class. Weak ones may have been cleared.
    targets: Vec<ObjectId>,
    /// The only thread that may use it, until it is published.
    owner: Option<ThreadId>,
}

/// How the collector's steps are interleaved with the mutator's edits.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub is_incremental: bool,
    pub is_generational: bool,
    /// The chance of a step after each edit.
    pub rate: f64,
    /// The most steps of one `mark` event.
    pub most_steps: u64,
}

impl Pace {
    pub fn new(promises: &Promises, mode: u8, spread: u8) -> Self {
        let [incremental, generational] = [Feature::Incremental, Feature::Generational].map(|it| promises.has(it));
        let modes = [
            (8 * u32::from(incremental), (true, false)),
            (7 * u32::from(generational), (false, true)),
            (2 * u32::from(incremental && generational), (true, true)),
            (1, (false, false)),
        ];
        let (is_incremental, is_generational) = weighted(mode, &modes);
        let (rate, most_steps) =
            ([0.08, 0.2, 0.4, 0.8][usize::from(spread / 64)], [1, 4, 12, 60][usize::from(spread % 4)]);
        Self { is_incremental, is_generational, rate, most_steps }
    }
}

pub struct Heap<'a> {
    pub promises: &'a Promises,
    pub rng: Rng,
    pub pace: Pace,
    /// The kinds of object to choose from.
    pub forms: [u8; 2],
    /// In the order in which they were rooted.
    pub roots: Vec<ObjectId>,
    habits: Habits,
    trace: Trace,
    objects: Vec<Object>,
    /// The objects that the mutator has referred to since the collector could last run, and may use without a root.
    locals: Vec<ObjectId>,
    is_in_cycle: bool,
    /// Whether an event has been refused memory since the latest chance of a step.
    was_refused: bool,
    thread: ThreadId,
    threads: u32,
    /// The first of the threads that only collect, and their number.
    lent_threads: Option<(ThreadId, u32)>,
}

impl<'a> Heap<'a> {
    pub fn new(promises: &'a Promises, seed: u64, threads: u32) -> Self {
        let concurrency = if threads > 1 { Concurrency::Serial } else { Concurrency::Free };
        let header = Header { seed, concurrency, profile: Profile::Collector, ..Header::new(Origin::Generated) };
        let (pace, forms, habits, roots, objects, locals, is_in_cycle, was_refused, thread) = Default::default();
        let (rng, trace) = (Rng::with_seed(seed), Trace::new(header));
        Self {
            promises,
            rng,
            pace,
            forms,
            habits,
            roots,
            trace,
            objects,
            locals,
            is_in_cycle,
            was_refused,
            thread,
            threads,
            lent_threads: None,
        }
    }

    /// Publishes the latest roots if the thread changes, so that the next thread has objects to use.
    pub fn switch_thread(&mut self, choice: u32) {
        if choice % self.threads != self.thread {
            // A reproducer could not repeat the order in which threads that run freely use one object.
            let shared = if self.trace.header.concurrency == Concurrency::Jittered { 0 } else { 4 };
            for object in self.roots.iter().rev().take(shared).copied().collect::<Vec<_>>() {
                self.emit(GraphOp::Publish { object });
            }
            self.thread = choice % self.threads;
            self.locals.clear();
        }
    }

    pub fn set_concurrency(&mut self, concurrency: Concurrency) {
        self.trace.header.concurrency = concurrency;
    }

    /// From now on the collector's steps are made by so many threads of their own.
    pub fn lend_threads(&mut self, count: u32) {
        self.lent_threads = Some((self.threads, count));
    }

    /// Lets the current thread's objects be used by the others. They stay where they are.
    pub fn share_all(&mut self) {
        for object in self.within_reach(usize::MAX) {
            let was_root = self.roots.contains(&object);
            self.emit(GraphOp::Publish { object });
            (!was_root).then(|| self.emit(GraphOp::Unroot { object }));
        }
    }

    pub fn habits(&self) -> &Habits {
        &self.habits
    }

    pub fn set_habits(&mut self, habits: Habits) {
        let old = std::mem::take(&mut self.habits);
        if old.opening != habits.opening {
            old.closing().into_iter().chain(habits.opening.clone()).for_each(|op| self.emit(op));
        }
        self.habits = habits;
    }

    fn object(&mut self, object: ObjectId) -> &mut Object {
        &mut self.objects[object as usize - 1]
    }

    fn place(&mut self, object: ObjectId, slot: Slot) -> &mut ObjectId {
        let Object { layout, targets, .. } = self.object(object);
        &mut targets[usize::from(slot.min(layout.slots))]
    }

    pub fn layout(&self, object: ObjectId) -> Layout {
        self.objects[object as usize - 1].layout
    }

    pub fn target(&mut self, object: ObjectId, slot: Slot) -> ObjectId {
        *self.place(object, slot)
    }

    fn may_use(&self, object: ObjectId) -> bool {
        self.objects[object as usize - 1].owner.is_none_or(|owner| owner == self.thread)
    }

    /// Adds the event, unless the contract rules it out or an object in it is another thread's.
    pub fn emit(&mut self, op: GraphOp) {
        let named = [Op::Graph(op).object(), op.other()].into_iter().flatten();
        if !self.promises.admits(op) || !named.clone().all(|object| self.may_use(object)) {
            return;
        }
        if let (GraphOp::Collect { .. }, Some((first, count))) = (op, self.lent_threads) {
            // The mutator keeps what it holds. It makes the first event, and so is the main thread.
            let event = Event::new(first + self.rng.u32(..count), Op::Graph(op));
            return self.trace.events.extend((!self.trace.events.is_empty()).then_some(event));
        }
        let before = self.habits.before(op, &mut self.rng).filter(|&op| self.promises.admits(op));
        self.was_refused |= matches!(before, Some(GraphOp::Refuse { .. }));
        let events = before.into_iter().chain([self.habits.with_way(op, &mut self.rng)]);
        self.trace.events.extend(events.map(|op| Event::new(self.thread, Op::Graph(op))));
        match op {
            GraphOp::Root { object, .. } | GraphOp::Borrow { object } | GraphOp::Publish { object } => {
                if !self.roots.contains(&object) {
                    self.roots.push(object);
                }
                self.object(object).owner.take_if(|_| matches!(op, GraphOp::Publish { .. }));
            }
            GraphOp::Unroot { object } => {
                self.roots.iter().rposition(|&root| root == object).map(|position| self.roots.remove(position));
                return;
            }
            GraphOp::Store { object, slot, target, .. } | GraphOp::Init { object, slot, target } => {
                *self.place(object, slot) = target;
            }
            GraphOp::Copy { object, slot, source, from, count } => {
                let copied = self.object(source).targets[from.into()..][..count.into()].to_vec();
                self.object(object).targets[slot.into()..][..count.into()].copy_from_slice(&copied);
            }
            GraphOp::Load { object, slot } => {
                let target = self.target(object, slot);
                self.locals.extend((target != NULL).then_some(target));
            }
            GraphOp::Weak { object, off } => {
                self.object(object).layout.hold = if off { Hold::Strong } else { Hold::Weak }
            }
            GraphOp::Collect { work, .. } => {
                self.is_in_cycle = matches!(work, Work::Start | Work::Mark);
                return self.locals.clear();
            }
            _ => {}
        }
        self.locals.extend(named);
    }

    /// The object gets strong slots if the collector does not support this `hold`.
    pub fn allocate(&mut self, slots: u16, hold: Hold, rooted: bool) -> ObjectId {
        let object = self.objects.len() as ObjectId + 1;
        let size = self.habits.objects.size(&mut self.rng);
        let slots = if hold == Hold::Ephemeron { 2 } else { slots };
        let mut layout = Layout { slots, size, hold, form: self.forms[self.rng.usize(..2)], way: 0 };
        if !self.promises.admits(GraphOp::New { object, layout, rooted }) {
            layout.hold = Hold::Strong;
        }
        self.objects.push(Object { layout, targets: vec![NULL; usize::from(slots) + 1], owner: Some(self.thread) });
        self.roots.extend(rooted.then_some(object));
        self.locals.clear();
        self.emit(GraphOp::New { object, layout, rooted });
        object
    }

    pub fn store(&mut self, object: ObjectId, slot: Slot, target: ObjectId) {
        self.emit(GraphOp::Store { object, slot, target, way: 0 });
    }

    /// Gives up if it draws only roots of other threads.
    pub fn any_root(&mut self) -> Option<ObjectId> {
        (0..2 * self.threads).find_map(|_| self.rng.choice(&self.roots).copied().filter(|&root| self.may_use(root)))
    }

    /// The first so many objects that strong paths lead to, by their distance from the newest roots.
    pub fn within_reach(&self, most: usize) -> Vec<ObjectId> {
        let mut found: Vec<_> = self.roots.iter().rev().take(most.div_ceil(3)).copied().collect();
        let mut next = 0;
        while let Some(&holder) = found.get(next).filter(|_| found.len() < most) {
            let Object { layout, targets, .. } = &self.objects[holder as usize - 1];
            let strong = &targets[if layout.hold == Hold::Strong { 0 } else { layout.slots.into() }..];
            for &target in strong.iter().filter(|&&target| target != NULL).take(most) {
                found.extend((!found.contains(&target)).then_some(target));
            }
            next += 1;
        }
        found.truncate(most);
        found
    }

    /// An object that a strong path leads to, a few steps from a root.
    pub fn reachable(&mut self) -> Option<ObjectId> {
        let mut object = self.any_root()?;
        for _ in 0..self.rng.u8(..5) {
            let is_strong = self.layout(object).hold == Hold::Strong;
            let edge = self.filled_slot(object).filter(|&slot| is_strong || slot == CLASS);
            object = edge.map_or(object, |slot| self.target(object, slot));
        }
        Some(object)
    }

    /// A reachable object, or one of the `locals`. It must be used before anything is allocated or collected.
    pub fn accessible(&mut self) -> Option<ObjectId> {
        let held = self.rng.choice(&self.locals).copied().filter(|_| self.rng.u8(..3) == 0);
        held.or_else(|| self.reachable())
    }

    /// One of the latest objects, whatever has become of it.
    pub fn recent(&mut self) -> Option<ObjectId> {
        let count = self.objects.len() as ObjectId;
        (count > 0).then(|| count + 1 - magnitude(self.rng.f64(), count))
    }

    pub fn any_slot(&mut self, object: ObjectId) -> Option<Slot> {
        let slots = self.layout(object).slots;
        let is_class =
            self.promises.has(Feature::Classes) && (slots == 0 || self.rng.f64() < self.habits.objects.classes);
        match slots {
            _ if is_class => Some(CLASS),
            // In a wide object, edits would otherwise never meet, nor come to its end.
            8.. if self.rng.bool() => self.rng.choice([0, slots / 2, slots - 1]),
            _ => self.rng.choice(0..slots),
        }
    }

    pub fn filled_slot(&mut self, object: ObjectId) -> Option<Slot> {
        (0..3).find_map(|_| self.any_slot(object).filter(|&slot| self.target(object, slot) != NULL))
    }

    pub fn maybe_step(&mut self) {
        // The next refusal would set off a full collection, which repairs what this one has left wrong.
        if std::mem::take(&mut self.was_refused) && self.rng.u8(..3) == 0 {
            let cycles = self.rng.u8(2..=3);
            self.let_age(cycles);
        } else if self.rng.f64() < self.pace.rate {
            self.step();
        }
    }

    pub fn step(&mut self) {
        let [incremental, generational] = [self.pace.is_incremental, self.pace.is_generational].map(u32::from);
        let (going, idle) = if self.is_in_cycle { (incremental, 0) } else { (0, incremental) };
        let choices = [
            (30 * idle, Work::Start),
            (30 * going, Work::Mark),
            (6 * going, Work::Finish),
            (24 * generational, Work::Minor),
            (1, Work::Full),
        ];
        let work = weighted(self.rng.u8(..), &choices);
        let steps = match work {
            Work::Mark => self.rng.u64(1..=self.pace.most_steps.clamp(1, u32::MAX.into())),
            Work::Minor if self.rng.u8(..8) == 0 => magnitude(self.rng.f64(), 1000),
            _ => 0,
        };
        self.emit(GraphOp::Collect { work, steps: steps as u32 });
    }

    /// Lets whatever the collector has begun come to its end, and runs further cycles of the same kind. A full
    /// collection would repair much of what it has got wrong.
    pub fn let_age(&mut self, cycles: u8) {
        for _ in 0..cycles {
            match self.pace {
                Pace { is_generational: true, .. } if !self.is_in_cycle => self.emit(GraphOp::collect(Work::Minor)),
                Pace { is_incremental: true, .. } => {
                    (!self.is_in_cycle).then(|| self.emit(GraphOp::collect(Work::Start)));
                    self.emit(GraphOp::collect(Work::Finish));
                }
                _ => self.emit(GraphOp::collect(Work::Full)),
            }
        }
    }

    /// Ends with as many full collections as it takes to show garbage that stays.
    pub fn finish(mut self, drops_all: bool) -> Trace {
        const MOST_CYCLES: u32 = 8;
        self.set_habits(Habits::default());
        if self.threads > 1 && drops_all {
            self.trace.events.extend((1..self.threads).map(|thread| Event::new(thread, Op::Detach)));
            self.thread = 0;
        }
        if self.lent_threads.take().is_some() || self.trace.header.concurrency == Concurrency::Jittered {
            self.trace.events.push(Event::new(self.thread, Op::Barrier));
        }
        if self.is_in_cycle {
            self.emit(GraphOp::collect(Work::Finish));
        }
        if drops_all {
            self.emit(GraphOp::collect(Work::Full));
            self.roots.clone().into_iter().rev().for_each(|object| self.emit(GraphOp::Unroot { object }));
        }
        (0..=self.promises.cycles.min(MOST_CYCLES)).for_each(|_| self.emit(GraphOp::collect(Work::Full)));
        if self.threads > 1 {
            // Adds the edges between the threads.
            self.trace.repair();
        }
        self.trace
    }
}
