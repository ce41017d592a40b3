//! Adds the calls that a plain trace lacks: those for heaps, marks, regions and checks.

use fastrand::Rng;
use lma_replayer::candidate::{DefaultHeap, Does, Function, Value};
use lmatrace::{Call, Event, HeapId, ObjectId, Op, ThreadId, Trace, Verb, Violation, limits};

use super::{Heap, Object, State, Writer, pick};

/// An allocator may keep its regions and its marks in small tables.
const MOST_EXTENSIONS: usize = 7;
const MOST_MARKS: usize = 4;

/// From `least` to `most`, on a logarithmic scale.
fn between(least: u64, most: u64, rng: &mut Rng) -> u64 {
    (least as f64 * (most.max(least) as f64 / least as f64).powf(rng.f64())) as u64
}

impl Writer<'_> {
    /// The first region is about as large as the trace needs, so that it is often nearly full.
    pub(super) fn init(&mut self, thread: ThreadId, plain: &Trace) {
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
    pub(super) fn suits(&self, function: &Function, heap: HeapId) -> bool {
        let has_default = self.functions.description.default_heap() == DefaultHeap::OfInit;
        function.does == Does::HeapNew || if function.takes(Value::Heap) { heap != 0 || has_default } else { heap == 0 }
    }

    pub(super) fn own_heap(&mut self, thread: ThreadId) -> Option<HeapId> {
        let own = self.state.heaps[1..].iter().filter(|heap| heap.owner == thread);
        pick(own, self.rng).map(|heap| heap.id)
    }

    pub(super) fn add_any(&mut self, thread: ThreadId, object: Option<ObjectId>) {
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
    pub(super) fn add(&mut self, thread: ThreadId, verb: Verb, heap: HeapId) -> bool {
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

    pub(super) fn close_heaps(&mut self, is_wanted: impl Fn(&Heap) -> bool) {
        let wanted: Vec<_> = self.state.heaps.iter().filter(|it| is_wanted(it)).map(|it| (it.owner, it.id)).collect();
        for (owner, heap) in wanted {
            let may_delete = self.functions.description.has_free_without_heap() && self.rng.bool();
            let ways =
                if may_delete { [Does::HeapDelete, Does::HeapDestroy] } else { [Does::HeapDestroy, Does::HeapDelete] };
            _ = ways.into_iter().any(|does| self.force(owner, does, heap));
        }
    }

    /// A steady cycle leaves no heap and no mark behind.
    pub(super) fn end_cycle(&mut self, snapshot: Event) {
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

    /// Once another thread has used a block of a heap, the owner often deletes or tidies that heap at the same time.
    pub(super) fn contend(&mut self, thread: ThreadId, home: HeapId) {
        let heap = self.state.heaps[1..].iter().find(|heap| heap.id == home && heap.owner != thread);
        if let Some(owner) = heap.map(|heap| heap.owner).filter(|_| self.rng.usize(..self.pace.min(8)) == 0) {
            let verb = if self.rng.u8(..4) == 0 { Verb::Maintain } else { Verb::HeapDelete };
            self.add(owner, verb, home);
        }
    }

    /// An object that is older than a mark cannot be used. Mostly the event is left out, and else the heap is rewound.
    pub(super) fn push_past_marks(&mut self, event: Event, home: HeapId) -> bool {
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
