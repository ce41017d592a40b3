//! A stretch of one process's events, in the form that a worker executes.

use lmatrace::{Entry, ObjectId, Op, ThreadId, Verb};

/// Small enough for a batch to stay in the cache, and large enough that handing it over costs nothing.
pub const BATCH_STEPS: usize = 1 << 16;
/// A longer `yield_hint` is cut to this.
pub const LONGEST_SLEEP_MICROS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Action {
    Malloc,
    Free,
    Calloc,
    Realloc,
    ReallocNull,
    Aligned,
    FreeNull,
    FreeBatch,
    Write,
    Check,
    CheckAll,
    Yield,
    Maintain,
    /// Only its place in the order matters.
    Nothing,
    Fork,
    Fault,
    Limit,
    Recover,
    Abuse,
    Snapshot,
    Idle,
    Unload,
    /// The lab's own steps in a timed replay. The first sets the size up to which new blocks are filled, the second
    /// fills a block that far, and the third reports the blocks in the cells from `size` on. A checked replay takes
    /// the third to ask how much of one block is resident.
    FillLimit,
    Fill,
    Survey,
    /// A call that names its function: the verb is the `choice`, and the operands are its label's digest and its fields.
    Call,
    /// A collector event, packed into the step's `choice` and `size` and the first operand.
    Graph,
}

impl Action {
    fn call(self) -> &'static str {
        match self {
            Action::Malloc => "malloc",
            Action::Calloc => "calloc",
            Action::Realloc | Action::ReallocNull => "realloc",
            Action::Aligned => "aligned_alloc",
            Action::Free | Action::FreeNull | Action::FreeBatch | Action::Abuse => "free",
            Action::Fork => "fork",
            Action::Idle => "idle",
            Action::Unload => "unload",
            Action::Graph => "collector",
            Action::Maintain => "maintain",
            _ => "thread",
        }
    }
}

/// All that making a call takes. It is small, so that a timed replay spends its time in the candidate.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Step {
    pub action: Action,
    /// The call failed in the trace, so a block that the candidate does return belongs to no object.
    pub failed: bool,
    /// The pattern, site or kind of abuse.
    pub choice: u8,
    pub via: Entry,
    /// Where the worker keeps the object. A cell passes to another thread only along an edge or between batches.
    pub cell: u32,
    /// Bytes in all, microseconds, or which call fails.
    pub size: u64,
}

impl Step {
    /// How a signature names the call.
    pub fn call(self) -> &'static str {
        match Verb::from_repr(self.choice).filter(|_| self.action == Action::Call) {
            Some(Verb::Alloc) => "malloc",
            Some(Verb::FreeNull) => "free",
            verb => verb.map_or(self.action.call(), Into::into),
        }
    }

    /// The event of a step that asks for a block, but for its object.
    #[inline(always)]
    pub fn request(self, detail: &Detail) -> Op {
        let (Self { size, via, failed, .. }, object) = (self, 0);
        match self.action {
            Action::Malloc => {
                Op::Alloc { object, size, align: 0, via: if via == Entry::New { via } else { Entry::Malloc }, failed }
            }
            Action::Aligned => Op::Alloc { object, size, align: detail.operands[0], via, failed },
            Action::Calloc => Op::Calloc { object, count: detail.operands[0], size: detail.operands[1], failed },
            action => Op::Realloc { object, size, from_null: action == Action::ReallocNull, failed },
        }
    }
}

/// What checking and explaining a step take.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Detail {
    pub event: u64,
    pub object: ObjectId,
    /// The two factors of a `calloc`, an alignment, the seed of a `write`, or whether a fault lasts.
    pub operands: [u64; 2],
}

/// The most steps of one run.
pub const RUN_STEPS: u32 = 512;
pub const NO_RUN: u32 = u32::MAX;

/// Consecutive steps of one thread. Threads wait for each other only between runs, and only for earlier runs.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Run {
    pub thread: ThreadId,
    pub start: u32,
    pub end: u32,
    /// The thread's next run in this batch.
    pub next: u32,
    /// A run that must be over first.
    pub after: u32,
    /// All runs before this index must be over first.
    pub after_all: u32,
    /// A run that must be over first only so that this thread does not get far ahead of the one that frees its blocks.
    pub after_consumer: u32,
    /// Under the controlled scheduler: the latest earlier run with the same object, and where this one stops.
    pub after_use: u32,
    pub preemptions: [Option<Preemption>; MOST_PREEMPTIONS],
    /// It is a `resume` event, which only marks the place at which its thread's call goes on.
    pub is_resume: bool,
    pub role: Role,
    /// Unless it is 0, the thread first goes on exiting until it is in this round of key destructors.
    pub destructor_round: u8,
    /// The thread exits afterwards.
    pub exits: bool,
}

/// Of one call.
pub const MOST_PREEMPTIONS: usize = 3;

/// A `preempt` event, as a worker takes it.
#[derive(Clone, Copy, Debug)]
pub struct Preemption {
    /// The call stops when it has come `count` times to the location with this id, or else to any numbered point.
    pub location: Option<u32>,
    pub count: u32,
    /// `None` until its thread's next event.
    pub events: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    /// It belongs to the process's first thread, which the worker's main thread plays: allocators treat that apart.
    Main,
    StartsThread,
    /// The first in this batch of a thread from an earlier batch.
    ResumesThread,
    Follows,
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub steps: Vec<Step>,
    /// One for each step.
    pub details: Vec<Detail>,
    pub runs: Vec<Run>,
    /// How many cells the worker needs by now.
    pub cells: u32,
}
