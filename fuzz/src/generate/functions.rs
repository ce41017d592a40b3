//! Takes a generated trace through the rest of a candidate's interface. Its calls go to other functions that do the same,
//! and heaps, marks, regions and checks come between them. So every shape of trace serves every description.
//!
//! Each trace uses only a few of the functions, since a bug often needs many calls of the same ones.

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::Contract;
use lma_replayer::candidate::{DefaultHeap, Description, Does, Function, Interface, Takes, Traits, Value};
use lmatrace::{Call, Event, HeapId, ObjectId, Op, Pattern, ThreadId, Trace, Validator, Verb, Violation, limits};

/// Larger blocks go to a function that zeroes only if the trace has budgeted for that.
const MOST_ZEROED: u64 = 1 << 20;
/// An allocator may keep its regions and its marks in small tables.
const MOST_EXTENSIONS: usize = 7;
const MOST_MARKS: usize = 4;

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

/// From `least` to `most`, on a logarithmic scale.
fn between(least: u64, most: u64, rng: &mut Rng) -> u64 {
    (least as f64 * (most.max(least) as f64 / least as f64).powf(rng.f64())) as u64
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

impl<'a> Writer<'a> {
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

    /// The first region is about as large as the trace needs, so that it is often nearly full.
    fn init(&mut self, thread: ThreadId, plain: &Trace) {
        let Some(init) = self.functions.description.usual_init() else { return };
        let function = self.functions.description.labelled(init.function).expect("it is from there");
        let peak = plain.checked().flatten().map(|checked| checked.live_bytes).max().unwrap_or(0).clamp(4, init.size);
        let size = between(peak / 2, peak * 4, self.rng) + function.region_sizes().start();
        let call = self.with_region(init, function, size.min(init.size));
        self.push(Event::new(thread, Op::Call(call)));
    }

    fn with_region(&mut self, call: Call, function: &Function, size: u64) -> Call {
        let (sizes, least) = (function.region_sizes(), function.region_align());
        let unit = [1, 8, least, 4096][self.rng.usize(..4)];
        let size = if size >= unit { size / unit * unit } else { size }.clamp(*sizes.start(), *sizes.end());
        let align = [least, least << self.rng.u32(..4), 4096, 4096 << self.rng.u32(..12)][self.rng.usize(..4)];
        let align = if function.takes(Value::Region) { align.clamp(least, limits::REGION_ALIGN) } else { 0 };
        call.of_size(size).aligned_to(align)
    }

    /// Whether a function can be called on this heap, of which 0 is the default one.
    fn suits(&self, function: &Function, heap: HeapId) -> bool {
        let has_default = self.functions.description.default_heap() == DefaultHeap::OfInit;
        function.does == Does::HeapNew || if function.takes(Value::Heap) { heap != 0 || has_default } else { heap == 0 }
    }

    fn own_heap(&mut self, thread: ThreadId) -> Option<HeapId> {
        let own = self.state.heaps[1..].iter().filter(|heap| heap.owner == thread);
        pick(own, self.rng).map(|heap| heap.id)
    }

    fn add_any(&mut self, thread: ThreadId, object: Option<ObjectId>) {
        const MOST_HEAPS: usize = 40;
        let is_added =
            |verb: &Verb| !verb.requests() && (*verb != Verb::HeapNew || self.state.heaps.len() < MOST_HEAPS);
        let verbs = self.chosen.iter().filter_map(|function| match function.does.verb()? {
            Verb::Free => function.takes_null.then_some(Verb::FreeNull),
            verb => Some(verb).filter(is_added),
        });
        let Some(verb) = pick(verbs, self.rng) else { return };
        let heap = self.own_heap(thread).filter(|_| self.rng.u8(..8) > 0 || verb.ends_heap()).unwrap_or(0);
        if verb == Verb::UsableSize {
            let call = object.and_then(|object| self.call_on(thread, object, verb, |_| true));
            call.map(|(call, _)| self.push(Event::new(thread, Op::Call(call))));
        } else if heap != 0 || !verb.ends_heap() {
            _ = self.add(thread, verb, heap) || !verb.ends_heap() && self.add(thread, verb, 0);
        }
    }

    /// Adds a call that has no object, if one of the chosen functions can make it.
    fn add(&mut self, thread: ThreadId, verb: Verb, heap: HeapId) -> bool {
        let does_it = |it: &&Function| match verb {
            Verb::FreeNull => it.does == Does::Free && it.takes_null,
            _ => it.does.verb() == Some(verb),
        };
        let fitting: Vec<_> = self.chosen.iter().copied().filter(does_it).filter(|it| self.suits(it, heap)).collect();
        self.rng
            .choice(fitting)
            .is_some_and(|function| self.add_with(thread, function, Call::new(verb, function.label).within(heap)))
    }

    fn add_with(&mut self, thread: ThreadId, function: &Function, mut call: Call) -> bool {
        let index = self.state.heaps.iter().position(|heap| heap.id == call.heap).expect("it is open");
        let marks = self.state.heaps[index].marks;
        match call.verb {
            Verb::HeapNew if self.state.exiting.contains(&thread) => return false,
            Verb::HeapNew => call.heap = self.state.latest_heap.saturating_add(1),
            Verb::Mark if marks == MOST_MARKS => return false,
            // One that remembers only its latest mark would keep what lies between two, which is no leak.
            Verb::Mark if marks > 0 && self.has_cycles && !self.usable.iter().any(|it| it.takes(Value::Mark)) => {
                return false;
            }
            Verb::Rewind if function.takes(Value::Mark) && marks > 1 && self.rng.u8(..3) == 0 => {
                call.count = self.rng.usize(1..=marks) as u8;
            }
            Verb::FreeNull if function.takes(Value::OldSize) => call.size = self.state.latest_size,
            Verb::Extend if self.state.extensions == MOST_EXTENSIONS => return false,
            Verb::Extend => {
                let least = *function.region_sizes().start();
                // An allocator with memory of its own manages regions in large units.
                let is_large = !self.functions.description.keeps_to_regions() && self.rng.bool();
                let (least, most) = if is_large {
                    (least.max(32 << 20), 256 << 20)
                } else {
                    (least, least << [6, 12, 20][self.rng.usize(..3)])
                };
                let size = between(least, most.min(256 << 20), self.rng);
                (call, self.state.extensions) = (self.with_region(call, function, size), self.state.extensions + 1);
            }
            _ => {}
        }
        if !self.push(Event::new(thread, Op::Call(call))) {
            return false;
        }
        let State { objects, heaps, latest_heap, .. } = &mut self.state;
        let kept = if call.verb == Verb::Rewind { marks - usize::from(call.count) } else { 0 };
        if call.verb.frees_many() {
            let is_older = |it: &Object| call.verb == Verb::Rewind && it.depth <= kept;
            objects.retain(|_, it| it.heap != call.heap || is_older(it) || it.may_have_left);
            heaps[index].marks = kept;
        }
        match call.verb {
            Verb::HeapNew => {
                *latest_heap = call.heap;
                heaps.push(Heap { id: call.heap, owner: thread, marks: 0 });
            }
            Verb::Mark => heaps[index].marks += 1,
            verb if verb.ends_heap() && index > 0 => _ = heaps.remove(index),
            _ => {}
        }
        true
    }

    /// Calls a function that does this, whether or not it is among the chosen ones.
    fn force(&mut self, thread: ThreadId, does: Does, heap: HeapId) -> bool {
        let function = self.usable.iter().copied().find(|it| it.does == does && self.suits(it, heap));
        let call = |it: &Function| Call::new(does.verb().expect("a trace can name it"), it.label).within(heap);
        function.is_some_and(|function| self.add_with(thread, function, call(function)))
    }

    fn close_heaps(&mut self, is_wanted: impl Fn(&Heap) -> bool) {
        let wanted: Vec<_> = self.state.heaps.iter().filter(|it| is_wanted(it)).map(|it| (it.owner, it.id)).collect();
        for (owner, heap) in wanted {
            let may_delete = self.functions.description.has_free_without_heap() && self.rng.bool();
            let ways =
                if may_delete { [Does::HeapDelete, Does::HeapDestroy] } else { [Does::HeapDestroy, Does::HeapDelete] };
            _ = ways.into_iter().any(|does| self.force(owner, does, heap));
        }
    }

    /// A steady cycle leaves no heap and no mark behind.
    fn end_cycle(&mut self, snapshot: Event) {
        let main = self.state.heaps[0].owner;
        self.close_heaps(|heap| heap.id != 0);
        let had_mark = self.state.heaps[0].marks > 0;
        while self.state.heaps[0].marks > 0 && self.force(main, Does::Rewind, 0) {}
        if !had_mark && !self.state.put_off.is_empty() {
            self.force(main, Does::HeapReset, 0);
        }
        for free in std::mem::take(&mut self.state.put_off) {
            self.push(Event::new(snapshot.thread, free.op));
        }
        self.push(snapshot);
        if self.functions.description.first(Does::Free).is_none() {
            self.add(main, Verb::Mark, 0);
        }
    }

    fn align(&mut self, size: u64) -> u64 {
        let most = [4, 7, 7, 13][self.rng.usize(..4)];
        let align = if self.rng.u8(..8) == 0 { 1 << size.clamp(1, 1 << 16).ilog2() } else { 1 << self.rng.u32(..most) };
        align.min(self.contract.max_align.unwrap_or(u64::MAX))
    }

    /// Gives a call the size of a plain request, if the function can be asked for that.
    fn request(&mut self, function: &Function, mut call: Call, plain: Op, align: Option<u64>) -> Option<Call> {
        let size = plain.size()?;
        (call.size, call.failed) = (size, plain.failed());
        if function.takes(Value::Count) {
            let count = [2, 3, 8, self.rng.u8(1..)][self.rng.usize(..4)];
            if call.failed && self.rng.bool() {
                // A product that wraps around to something small.
                (call.count, call.size) = (count, (u64::MAX / u64::from(count)).saturating_add(self.rng.u64(..4)));
            } else if size.is_multiple_of(count.into()) {
                (call.count, call.size) = (count, size / u64::from(count));
            }
        }
        if function.takes(Value::Align) {
            call = call.aligned_to(align.unwrap_or_else(|| self.align(size)));
        }
        let is_cheap = !function.zeroes || size <= MOST_ZEROED || call.failed || matches!(plain, Op::Calloc { .. });
        function.request(call, self.contract).filter(|_| is_cheap).map(|_| call)
    }

    fn name_creation(&mut self, Event { thread, op, .. }: Event) -> Option<(Call, &'a Function)> {
        // Only posix_memalign has a defined answer to an alignment that is invalid.
        let has_bad_align = op.failed() && op.size() < Some(1 << 47);
        if has_bad_align || !op.is_call() || self.rng.f64() >= self.share {
            return None;
        }
        let is_from_null = matches!(op, Op::Realloc { .. });
        let allocates =
            |it: &&Function| it.does == Does::Alloc || is_from_null && it.does == Does::Realloc && it.takes_null;
        let function = pick(self.chosen.iter().copied().filter(allocates), self.rng)?;
        let heap = match self.suits(function, 0) {
            true => 0,
            false => self
                .own_heap(thread)
                .or_else(|| self.add(thread, Verb::HeapNew, 0).then_some(self.state.latest_heap))?,
        };
        let call = Call::new(Verb::Alloc, function.label).on(op.object().unwrap_or(0)).within(heap);
        Some((self.request(function, call, op, op.align().filter(|it| it.is_power_of_two()))?, function))
    }

    fn create(&mut self, event: Event) {
        let (op, heap, traits) = match self.name_creation(event) {
            Some((call, function)) => (Op::Call(call), call.heap, function.gives()),
            None => {
                let Functions { interface, .. } = self.functions;
                let function = interface.request(event.op, self.contract).and_then(|it| interface.get(it.role));
                (event.op, 0, function.map_or(Traits::empty(), Function::gives) - Traits::ZEROED)
            }
        };
        if self.push(Event { op, ..event })
            && let Some((object, size)) = op.object().zip(op.size())
        {
            let depth = self.state.heaps.iter().find(|it| it.id == heap).map_or(0, |heap| heap.marks);
            let new =
                Object { size, align: op.align(), traits: traits.at_size(size), heap, depth, may_have_left: false };
            self.state.objects.insert(object, new);
            self.state.latest_size = size;
        }
    }

    /// A call of one of the chosen functions that can take this object.
    fn call_on(
        &mut self,
        thread: ThreadId,
        id: ObjectId,
        verb: Verb,
        is_wanted: impl Fn(&Function) -> bool,
    ) -> Option<(Call, &'a Function)> {
        let object = *self.state.objects.get(&id)?;
        let is_own = self.state.heaps.iter().any(|heap| heap.id == object.heap && heap.owner == thread);
        let heap_for =
            |it: &Function| if it.takes(Value::Heap) && is_own && !object.may_have_left { object.heap } else { 0 };
        let fits = |it: &&Function| {
            it.does.verb() == Some(verb)
                && object.traits.contains(it.needs())
                && is_wanted(it)
                && self.suits(it, heap_for(it))
        };
        let fitting: Vec<_> = self.chosen.iter().copied().filter(fits).collect();
        let function = self.rng.choice(fitting).filter(|_| self.rng.f64() < self.share)?;
        Some((Call::new(verb, function.label).on(id).within(heap_for(function)), function))
    }

    /// Writes an event that creates no object.
    fn follow(&mut self, event: Event) {
        let Event { thread, op, .. } = event;
        let Some(id) = op.object() else {
            self.push(event);
            return;
        };
        let Some(mut object) = self.state.objects.get(&id).copied() else {
            // Its block has been freed along with others. A cycle has to end the object all the same.
            if self.has_cycles && op.frees() {
                self.push_past_marks(event, 0);
            }
            return;
        };
        let mut written = op;
        match op {
            _ if op.frees() && self.functions.description.first(Does::Free).is_none() => {
                return self.state.put_off.extend(self.has_cycles.then_some(event));
            }
            Op::Free { .. } => written = self.call_on(thread, id, Verb::Free, |_| true).map_or(op, |it| Op::Call(it.0)),
            Op::Realloc { size, .. } => {
                let named = self.call_on(thread, id, Verb::Realloc, |it| it.can_resize(object.size, size));
                let align = object.align.filter(|_| self.rng.bool());
                match named.and_then(|(call, it)| Some((self.request(it, call, op, align)?, it))) {
                    Some((call, function)) => {
                        let takes_zeroed = function.zeroes && function.conditions.contains(&Takes::Zeroed);
                        if takes_zeroed && size < object.size && self.clears_before_shrinking {
                            self.push(Event::new(thread, Op::Write { object: id, pattern: Pattern::Zeros, seed: 0 }));
                        }
                        (written, object.align) = (Op::Call(call), call.align().or(object.align));
                        object.may_have_left |= object.heap != call.heap && function.does != Does::Resize;
                        object.traits &= function.keeps();
                    }
                    None if !object.traits.contains(Traits::MALLOC | Traits::UNBOUND) => return,
                    None => {
                        object.may_have_left |= object.heap != 0;
                        object.traits &= self.functions.interface.keeps();
                    }
                }
                (object.size, object.traits) =
                    (if op.failed() { object.size } else { size }, object.traits.at_size(size));
            }
            _ => {}
        }
        if self.push_past_marks(Event { op: written, ..event }, object.heap) {
            _ = if op.frees() { self.state.objects.remove(&id) } else { self.state.objects.insert(id, object) };
            self.contend(thread, object.heap);
        }
    }

    /// Once another thread has used a block of a heap, the owner often deletes or tidies that heap at the same time.
    fn contend(&mut self, thread: ThreadId, home: HeapId) {
        let heap = self.state.heaps[1..].iter().find(|heap| heap.id == home && heap.owner != thread);
        if let Some(owner) = heap.map(|heap| heap.owner).filter(|_| self.rng.usize(..self.pace.min(8)) == 0) {
            let verb = if self.rng.u8(..4) == 0 { Verb::Maintain } else { Verb::HeapDelete };
            self.add(owner, verb, home);
        }
    }

    /// An object that is older than a mark cannot be used. Mostly the event is left out, and else the heap is rewound.
    fn push_past_marks(&mut self, event: Event, home: HeapId) -> bool {
        let must_happen = self.has_cycles && event.op.frees();
        loop {
            match self.try_push(event) {
                Err(Violation::BeforeMark) if must_happen || self.rng.usize(..self.pace.min(16)) == 0 => {
                    let marked =
                        self.state.heaps.iter().filter(|heap| heap.marks > 0).max_by_key(|heap| heap.id == home);
                    if !marked
                        .map(|it| (it.owner, it.id))
                        .is_some_and(|(owner, id)| self.force(owner, Does::Rewind, id))
                    {
                        return false;
                    }
                }
                outcome => return outcome.is_ok(),
            }
        }
    }
}
