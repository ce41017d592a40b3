//! The one event type that recorded, imported, generated and reduced traces share.

use strum::IntoStaticStr;

use crate::graph::GraphOp;
use crate::{Abuse, At, Call, Entry, GapCause, Misuse, Name, ObjectId, Pattern, ProcessId, Site, ThreadId, Verb};

/// How often the destructors of a thread's keys are called at most. It is `PTHREAD_DESTRUCTOR_ITERATIONS`.
pub const DESTRUCTOR_ROUNDS: u8 = 4;

/// One step of a trace. Its number is its position in the trace, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub process: ProcessId,
    pub thread: ThreadId,
    /// A happens-before edge from the latest earlier event of this other thread.
    pub after: Option<ThreadId>,
    pub op: Op,
}

impl Event {
    /// An event of process 0, with no edge.
    #[inline]
    pub fn new(thread: ThreadId, op: Op) -> Self {
        Self { process: 0, thread, after: None, op }
    }
}

/// What an event does. A `failed` call created no object, and left a resized one as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Op {
    /// Optional first event of a process image. It belongs to no thread.
    Begin {
        parent: Option<ProcessId>,
        name: Name,
    },
    /// Optional last event of a process image, which lets readers drop its state.
    End,
    /// Says that calls are missing here, and why. It belongs to no thread.
    Gap {
        cause: GapCause,
        name: Name,
    },
    /// Optional first event of a thread.
    Attach,
    /// The thread exits. Its objects stay live.
    Detach,
    /// `align` is 0 where the call names no alignment.
    Alloc {
        object: ObjectId,
        size: u64,
        align: u64,
        via: Entry,
        failed: bool,
    },
    Calloc {
        object: ObjectId,
        count: u64,
        size: u64,
        failed: bool,
    },
    /// With `from_null` it creates the object. A size of 0 leaves the object live and empty.
    Realloc {
        object: ObjectId,
        size: u64,
        from_null: bool,
        failed: bool,
    },
    /// An object that a forked child got from its parent. Not a call.
    Inherit {
        object: ObjectId,
        size: u64,
        align: u64,
    },
    /// Replaces the contents that the object was given at its creation.
    Write {
        object: ObjectId,
        pattern: Pattern,
        seed: u32,
    },
    ReadCheck {
        object: ObjectId,
    },
    /// `None` is `free(NULL)`.
    Free {
        object: Option<ObjectId>,
    },
    /// Consecutive events of this kind in a thread form one batch.
    FreeBatch {
        object: ObjectId,
    },
    /// This thread takes the object over and checks its contents.
    Transfer {
        object: ObjectId,
    },
    /// A barrier at which every live object is checked.
    Checkpoint,
    /// Every earlier event of the process happens before every later one.
    Barrier,
    /// The thread gives up the processor for this long; 0 only yields.
    YieldHint {
        micros: u32,
    },
    /// Asks the allocator to tidy up or give memory back.
    Maintain,
    /// A barrier at which the heap's size is noted. Two of them can enclose a steady cycle, which a replay repeats.
    Snapshot,
    /// A call that was the recorded program's own fault. It is never replayed.
    Misuse {
        kind: Misuse,
    },
    /// The thread forks. The child uses the heap briefly and exits, and the thread waits for it.
    Fork,
    /// A barrier after which the candidate's `nth` call at `site` fails, and with `lasting` every later one too.
    Fault {
        site: Site,
        nth: u32,
        lasting: bool,
    },
    /// A barrier after which the address space can grow by only this much.
    Limit {
        bytes: u64,
    },
    /// A barrier that ends every fault and limit.
    Recover,
    /// The thread's next event stops inside the allocator, while up to this many other `events` go ahead. At a
    /// location, 0 stands for all that the file has before the thread's next event after that one.
    Preempt {
        at: At,
        events: u32,
    },
    /// The thread's latest call goes on here, if it was preempted or has had to wait. It may follow a `Detach`.
    Resume,
    /// Misuses the object on purpose, and ends it. Only a trace of the misuse profile may.
    Abuse {
        object: ObjectId,
        kind: Abuse,
    },
    /// A barrier at which this much time passes on the allocator's clock.
    Idle {
        millis: u32,
    },
    /// The thread begins to exit, and its later events come from a key destructor in this round, counted from 1.
    Destructor {
        round: u8,
    },
    /// A barrier at which the allocator's library is closed. Its threads live on, and make no more calls.
    Unload,
    /// A call of the function that it names, from the candidate's description.
    Call(Call),
    /// Only a trace of the collector profile has these.
    Graph(GraphOp),
}

const _: () = assert!(size_of::<Event>() == 48, "readers and writers move millions of these a second");

impl Op {
    /// The opcode in lower case, as the text form and `dump` spell it.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Graph(op) => op.into(),
            Op::Call(Call { verb: Verb::FreeNull, .. }) => "free",
            Op::Call(call) => call.verb.into(),
            _ => self.into(),
        }
    }

    /// Whether this is an allocator call. Failed calls and `free(NULL)` count.
    #[inline]
    pub fn is_call(&self) -> bool {
        matches!(
            self,
            Op::Alloc { .. }
                | Op::Calloc { .. }
                | Op::Realloc { .. }
                | Op::Free { .. }
                | Op::FreeBatch { .. }
                | Op::Misuse { .. }
                | Op::Abuse { .. }
                | Op::Call(_)
                | Op::Graph(_)
        )
    }

    /// Whether it orders all threads of its process.
    #[inline]
    pub fn is_barrier(&self) -> bool {
        matches!(self, Op::Checkpoint | Op::Barrier | Op::Snapshot | Op::Recover | Op::Idle { .. } | Op::Unload)
            || matches!(self, Op::Call(Call { verb: Verb::Check | Verb::Init | Verb::Extend, .. }))
            || self.injects()
    }

    /// Whether a thread can do it once the allocator's library is closed.
    pub fn can_follow_unload(&self) -> bool {
        matches!(self, Op::Attach | Op::Detach | Op::Barrier | Op::Idle { .. } | Op::YieldHint { .. })
            || self.is_scheduling()
    }

    /// Whether it only says when another event of its thread runs.
    #[inline]
    pub fn is_scheduling(&self) -> bool {
        matches!(self, Op::Preempt { .. } | Op::Resume)
    }

    /// Whether it makes the system refuse memory.
    #[inline]
    pub fn injects(&self) -> bool {
        matches!(self, Op::Fault { .. } | Op::Limit { .. })
    }

    /// Whether it describes the process as a whole, so that its thread means nothing.
    #[inline]
    pub fn is_process_wide(&self) -> bool {
        matches!(self, Op::Begin { .. } | Op::End | Op::Gap { .. })
    }

    #[inline]
    pub fn failed(&self) -> bool {
        matches!(
            self,
            Op::Alloc { failed: true, .. }
                | Op::Calloc { failed: true, .. }
                | Op::Realloc { failed: true, .. }
                | Op::Call(Call { failed: true, .. })
        )
    }

    /// Whether it asks for a new object, with or without success.
    #[inline]
    pub fn creates(&self) -> bool {
        matches!(
            self,
            Op::Alloc { .. }
                | Op::Calloc { .. }
                | Op::Realloc { from_null: true, .. }
                | Op::Inherit { .. }
                | Op::Call(Call { verb: Verb::Alloc, .. })
                | Op::Graph(GraphOp::New { .. })
        )
    }

    #[inline]
    pub fn frees(&self) -> bool {
        matches!(
            self,
            Op::Free { object: Some(_) }
                | Op::FreeBatch { .. }
                | Op::Abuse { .. }
                | Op::Call(Call { verb: Verb::Free, .. })
        )
    }

    /// The object that it creates or uses. A failed creation has none, whatever its field holds.
    #[inline(always)]
    pub fn object(&self) -> Option<ObjectId> {
        match *self {
            // The commonest events are spared the copy, which stalls the processor when it is read back.
            Op::Alloc { object, failed: false, .. } | Op::Free { object: Some(object) } => Some(object),
            mut copy => copy.object_mut().copied(),
        }
    }

    #[inline(always)]
    pub fn object_mut(&mut self) -> Option<&mut ObjectId> {
        match self {
            Op::Alloc { object, failed: false, .. }
            | Op::Calloc { object, failed: false, .. }
            | Op::Realloc { object, from_null: false, .. }
            | Op::Realloc { object, failed: false, .. }
            | Op::Inherit { object, .. }
            | Op::Write { object, .. }
            | Op::ReadCheck { object }
            | Op::Free { object: Some(object) }
            | Op::FreeBatch { object }
            | Op::Abuse { object, .. }
            | Op::Transfer { object } => Some(object),
            Op::Call(Call { verb: Verb::Alloc, failed: true, .. }) => None,
            Op::Call(call) => call.verb.has_object().then_some(&mut call.object),
            Op::Graph(op) => op.object_mut(),
            _ => None,
        }
    }

    /// The bytes requested in all, or `u64::MAX` where a `calloc` overflows.
    #[inline(always)]
    pub fn size(&self) -> Option<u64> {
        match *self {
            Op::Alloc { size, .. } | Op::Realloc { size, .. } | Op::Inherit { size, .. } => Some(size),
            Op::Calloc { count, size, .. } => Some(count.saturating_mul(size)),
            Op::Call(call) if call.verb.requests() => Some(call.bytes()),
            Op::Graph(GraphOp::New { layout, .. }) => Some(layout.bytes()),
            _ => None,
        }
    }

    /// The alignment that the call names.
    #[inline]
    pub fn align(&self) -> Option<u64> {
        match *self {
            Op::Alloc { align, .. } | Op::Inherit { align, .. } if align != 0 => Some(align),
            Op::Call(call) if call.verb.requests() => call.align(),
            _ => None,
        }
    }

    pub fn malloc(object: ObjectId, size: u64) -> Self {
        Op::Alloc { object, size, align: 0, via: Entry::Malloc, failed: false }
    }

    pub fn realloc(object: ObjectId, size: u64) -> Self {
        Op::Realloc { object, size, from_null: false, failed: false }
    }

    pub fn free(object: ObjectId) -> Self {
        Op::Free { object: Some(object) }
    }
}
