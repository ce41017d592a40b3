//! Takes a generated trace through the rest of a candidate's interface. Its calls go to other functions that do the same,
//! and heaps, marks, regions and checks come between them. So every shape of trace serves every description.
//!
//! Each trace uses only a few of the functions, since a bug often needs many calls of the same ones.

mod blocks;
mod heaps;

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::Contract;
use lma_replayer::candidate::{DefaultHeap, Description, Does, Function, Interface, Traits, Value};
use lmatrace::{Event, HeapId, ObjectId, Op, ThreadId, Trace, Validator, Verb, Violation};

/// What the generators know of a description.
#[derive(Default)]
pub struct Functions {
    description: Description,
    interface: Interface,
    /// The share of traces that name functions.
    share: f64,
}

impl Functions {
    pub fn new(description: Description) -> Self {
        let interface = Interface::new(&description);
        let is_extra = |function: &&Function| interface.functions().all(|(_, plain)| plain != *function);
        let extras: Vec<_> = description.iter().filter(is_extra).collect();
        let is_authors = extras.iter().any(|function| function.line.is_some());
        let share = if is_authors { 0.8 } else { (extras.len() as f64 / 6.0).min(0.5) };
        Self { description, interface, share }
    }

    /// `is_bounded` says that the candidate's heap can run out.
    pub fn apply(&self, trace: Trace, contract: &Contract, is_bounded: bool, rng: &mut Rng) -> Trace {
        let is_naming = rng.f64() < self.share;
        if !is_naming && self.description.usual_init().is_none() {
            return trace;
        }
        let has = |is_wanted: fn(&Op) -> bool| trace.ops().any(|op| is_wanted(&op));
        let (has_cycles, default_heap) = (has(|op| *op == Op::Snapshot), self.description.default_heap());
        let is_short_of_memory = has(Op::injects);
        let makes_heaps = self.description.first(Does::HeapNew).is_some()
            && rng.u8(..8) < if default_heap == DefaultHeap::OfThread { 7 } else { 4 };
        let is_alone = !makes_heaps && trace.events.iter().all(|event| event.thread == trace.events[0].thread);
        let is_usable = |function: &&Function| match function.does.verb() {
            None | Some(Verb::Init) => false,
            Some(Verb::HeapNew) => makes_heaps,
            Some(Verb::Extend) if has_cycles || is_short_of_memory => false,
            _ if function.throws && (is_bounded || is_short_of_memory) => false,
            _ if function.takes(Value::Heap) && default_heap != DefaultHeap::OfInit => makes_heaps,
            Some(verb) => is_alone || !(verb.frees_many() || verb.ends_heap() || verb == Verb::Mark),
        };
        let usable: Vec<_> = self.description.iter().filter(is_usable).filter(|_| is_naming).collect();
        let mut writer = Writer {
            functions: self,
            contract,
            chosen: choose(&usable, rng),
            usable,
            validator: Validator::new(&trace.header),
            trace: Trace::new(trace.header.clone()),
            share: [1.0, 1.0, 0.9, 0.5][rng.usize(..4)],
            pace: (trace.events.len().max(8) as f64 / 2.0).powf(rng.f64()).clamp(2.0, 2000.0) as usize,
            clears_before_shrinking: rng.u8(..32) > 0,
            has_cycles,
            state: State::default(),
            rng,
        };
        writer.write(&trace);
        writer.trace
    }
}

/// A few functions of each kind, with those that they depend on.
fn choose<'a>(usable: &[&'a Function], rng: &mut Rng) -> Vec<&'a Function> {
    let is_chosen = |function: &&Function| {
        let alike = usable.iter().filter(|other| other.does.verb() == function.does.verb()).count();
        let chance = match function.line {
            Some(_) => 0.7,
            None if function.does == Does::Extend => 0.1,
            None => (2.0 / alike as f64).min(0.6),
        };
        matches!(function.does, Does::HeapNew | Does::Rewind) || rng.f64() < chance
    };
    let mut chosen: Vec<_> = usable.iter().copied().filter(is_chosen).collect();
    for function in chosen.clone().into_iter().filter(|it| it.takes(Value::Block) || it.does == Does::HeapNew) {
        let needs_heap = function.takes(Value::Heap) || function.does == Does::HeapNew;
        let feeds = |it: &&Function| {
            it.does == Does::Alloc && it.gives().contains(function.needs()) && (!needs_heap || it.takes(Value::Heap))
        };
        if !chosen.iter().any(feeds) {
            chosen.extend(pick(usable.iter().copied().filter(feeds), rng));
        }
    }
    chosen
}

fn pick<T>(items: impl Iterator<Item = T>, rng: &mut Rng) -> Option<T> {
    items.zip(1..).filter(|&(_, seen)| rng.usize(..seen) == 0).last().map(|(item, _)| item)
}

#[derive(Clone, Copy)]
struct Object {
    size: u64,
    align: Option<u64>,
    traits: Traits,
    heap: HeapId,
    depth: usize,
    /// It may have been moved out of its heap.
    may_have_left: bool,
}

struct Heap {
    id: HeapId,
    owner: ThreadId,
    marks: usize,
}

#[derive(Default)]
struct State {
    /// Those that have a block, unless the candidate has refused it.
    objects: HashMap<ObjectId, Object>,
    /// The default heap comes first.
    heaps: Vec<Heap>,
    latest_heap: HeapId,
    exiting: HashSet<ThreadId>,
    extensions: usize,
    latest_size: u64,
    /// In a cycle of an allocator that cannot free one block: the frees that wait until all blocks are gone.
    put_off: Vec<Event>,
}

struct Writer<'a> {
    functions: &'a Functions,
    contract: &'a Contract,
    usable: Vec<&'a Function>,
    chosen: Vec<&'a Function>,
    validator: Validator,
    trace: Trace,
    /// The share of calls that name a function, and about how many calls lie between two that are added.
    share: f64,
    pace: usize,
    /// A block is zeroed before a function that zeroes shrinks it, so that it cannot be the source of dirty bytes.
    clears_before_shrinking: bool,
    has_cycles: bool,
    state: State,
    rng: &'a mut Rng,
}

impl Writer<'_> {
    fn write(&mut self, plain: &Trace) {
        let main = plain.events.first().map_or(0, |event| event.thread);
        self.state.heaps.push(Heap { id: 0, owner: main, marks: 0 });
        self.init(main, plain);
        let mut is_first = true;
        for &event in &plain.events {
            let Event { thread, op, .. } = event;
            // An allocator with memory of its own may use only the regions that it gets before it takes any.
            if op.is_call() && std::mem::take(&mut is_first) && self.rng.bool() {
                self.add(thread, Verb::Extend, 0);
            }
            if op.is_call() && !matches!(op, Op::FreeBatch { .. }) && self.rng.usize(..self.pace) == 0 {
                self.add_any(thread, op.object());
            }
            match op {
                Op::Snapshot => self.end_cycle(event),
                Op::Detach | Op::Destructor { .. } => {
                    if self.has_cycles {
                        self.close_heaps(|heap| heap.id != 0 && heap.owner == thread);
                    }
                    self.state.heaps.retain(|heap| heap.id == 0 || heap.owner != thread);
                    self.state.exiting.insert(thread);
                    self.push(event);
                }
                _ if op.creates() => self.create(event),
                _ => self.follow(event),
            }
        }
        self.add(main, Verb::Check, 0);
        if self.rng.bool() {
            self.close_heaps(|heap| heap.id != 0);
            let verb = if self.rng.bool() { Verb::HeapDestroy } else { Verb::HeapDelete };
            self.add(main, verb, 0);
        }
    }

    /// Adds an event, with the edge or the barrier that it needs.
    fn try_push(&mut self, mut event: Event) -> Result<(), Violation> {
        loop {
            match self.validator.check(event) {
                Ok(_) => break,
                Err(Violation::Cycle(_)) => event.after = None,
                Err(Violation::Unordered { owner, .. } | Violation::Indirect { owner }) => event.after = Some(owner),
                Err(Violation::NeedsBarrier) => self.try_push(Event::new(event.thread, Op::Barrier))?,
                Err(violation) => return Err(violation),
            }
        }
        self.trace.events.push(event);
        Ok(())
    }

    fn push(&mut self, event: Event) -> bool {
        self.try_push(event).is_ok()
    }
}
