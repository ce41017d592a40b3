//! The rules for heaps and marks. They keep a trace to uses that every allocator with such functions allows.

use foldhash::HashMap;

use crate::{Call, Event, HeapId, ObjectId, Op, ThreadId, Verb, Violation, limits};

#[derive(Default)]
struct Heap {
    owner: ThreadId,
    has_ended: bool,
    /// The number of each `mark` event that no rewind has ended.
    marks: Vec<u64>,
    /// The latest use of one of its objects by another thread.
    shared_at: u64,
    /// The latest call that marked it, or freed many of its blocks.
    swept_at: u64,
}

/// What the rest of the validator knows before an event.
pub(crate) struct Context {
    pub number: u64,
    /// With the event's own.
    pub threads: u64,
    pub latest_barrier: u64,
    /// The latest use of the event's object, if that is live.
    pub used_at: Option<u64>,
}

/// Made at the first call that names its function.
#[derive(Default)]
pub(crate) struct Heaps {
    /// Heap 0 is here only once it has been marked or emptied.
    heaps: HashMap<HeapId, Heap>,
    /// The heap in which each live object was made, unless that is heap 0.
    homes: HashMap<ObjectId, HeapId>,
    /// The heaps that each thread has made.
    owned: HashMap<ThreadId, Vec<HeapId>>,
}

fn sweeps(call: Call) -> bool {
    call.verb.frees_many() || call.verb == Verb::Mark
}

impl Heaps {
    fn home(&self, op: Op) -> Option<HeapId> {
        op.object().filter(|_| !op.creates()).map(|object| self.homes.get(&object).copied().unwrap_or(0))
    }

    pub fn check(&self, Event { thread, op, .. }: Event, context: Context) -> Result<(), Violation> {
        let refuse = |cause| Err(Violation::Heap(cause));
        // Nothing says whether such a call concerns other threads' blocks, or other heaps'.
        let alone = "marking, emptying or ending the default heap needs a trace with one thread and no other heap";
        match self.heaps.get(&0) {
            Some(heap) if heap.has_ended && !op.can_follow_unload() => return refuse("the default heap has ended"),
            Some(_) if context.threads > 1 => return refuse(alone),
            _ => {}
        }
        if let Some((heap, used_at)) = self.home(op).and_then(|home| self.heaps.get(&home)).zip(context.used_at) {
            if heap.marks.last().is_some_and(|&mark| used_at < mark) {
                return Err(Violation::BeforeMark);
            } else if heap.owner != thread && heap.swept_at > context.latest_barrier {
                return Err(Violation::NeedsBarrier);
            }
        }
        let Op::Call(call) = op else { return Ok(()) };
        let heap = self.heaps.get(&call.heap);
        let marks = heap.map_or(0, |heap| heap.marks.len());
        match (call.verb, heap) {
            (Verb::Init, _) if context.number > 1 => refuse("init is not the first event"),
            (Verb::Init | Verb::Extend, _) if call.heap != 0 => refuse("only the default heap takes a region"),
            (Verb::Init | Verb::Extend, _)
                if !(1..=limits::REGION_BYTES).contains(&call.size) || call.align() > Some(limits::REGION_ALIGN) =>
            {
                refuse("a region has from 1 byte to 64 GiB, and an alignment of at most 64 MiB")
            }
            (Verb::HeapNew, _) if call.heap == 0 || heap.is_some() => refuse("a new heap needs a new id, such as h1"),
            (Verb::HeapNew, _) if self.heaps.contains_key(&0) => refuse(alone),
            (Verb::HeapNew, _) => Ok(()),
            _ if call.heap != 0 && heap.is_none_or(|heap| heap.has_ended) => refuse("its heap is not live"),
            (_, Some(heap)) if heap.owner != thread => refuse("only the thread that made a heap may name it"),
            _ if call.heap != 0 && self.home(op).is_some_and(|home| home != call.heap) => {
                refuse("its object was not made in that heap")
            }
            (Verb::Rewind, _) if !(1..=marks).contains(&call.count.into()) => refuse("there is no such mark"),
            (Verb::Mark, _) if marks == usize::from(u16::MAX) => refuse("a heap has at most 65,535 marks at once"),
            (_, Some(heap)) if sweeps(call) && heap.shared_at > context.latest_barrier => Err(Violation::NeedsBarrier),
            (_, None) if (sweeps(call) || call.verb.ends_heap()) && (context.threads > 1 || !self.heaps.is_empty()) => {
                refuse(alone)
            }
            _ => Ok(()),
        }
    }

    pub fn accept(&mut self, Event { thread, op, .. }: Event, number: u64) {
        if let Some(heap) = self.home(op).and_then(|home| self.heaps.get_mut(&home)).filter(|it| it.owner != thread) {
            heap.shared_at = number;
        }
        if let Some(object) = op.object().filter(|_| op.frees()) {
            self.homes.remove(&object);
        }
        match op {
            // An allocator may delete a thread's heaps as soon as that begins to exit.
            Op::Detach | Op::Destructor { .. } => {
                for id in self.owned.remove(&thread).unwrap_or_default() {
                    let heap = self.heaps.entry(id).or_default();
                    (heap.has_ended, heap.marks) = (true, Vec::new());
                }
            }
            Op::Call(call) if call.verb == Verb::Alloc && call.heap != 0 && !call.failed => {
                self.homes.insert(call.object, call.heap);
            }
            Op::Call(call) if sweeps(call) || call.verb.ends_heap() || call.verb == Verb::HeapNew => {
                let heap = self.heaps.entry(call.heap).or_insert_with(|| Heap { owner: thread, ..Heap::default() });
                (heap.has_ended, heap.swept_at) =
                    (call.verb.ends_heap(), if sweeps(call) { number } else { heap.swept_at });
                match call.verb {
                    Verb::HeapNew => self.owned.entry(thread).or_default().push(call.heap),
                    Verb::Mark => heap.marks.push(number),
                    Verb::Rewind => heap.marks.truncate(heap.marks.len() - usize::from(call.count)),
                    _ => heap.marks.clear(),
                }
            }
            _ => {}
        }
    }
}
