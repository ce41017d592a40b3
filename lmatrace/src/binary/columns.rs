//! What the encoder and the decoder of a chunk share: its columns, its codes and its running state.

use foldhash::HashMap;

use crate::{ObjectId, Op, ProcessId, ThreadId};

/// The columns of a chunk, in the order of the file. A number's first byte and its other bytes go to neighbouring
/// columns, since each kind has its own distribution.
pub const CODES: usize = 0;
pub const SIZES: usize = 1;
pub const OBJECTS: usize = 3;
pub const THREADS: usize = 5;
pub const DETAILS: usize = 7;
pub const COLUMNS: usize = 9;

/// The most that one column may hold before compression.
pub const MAX_COLUMN_BYTES: usize = 1 << 21;

/// The bytes of the first column. [`WITHOUT_OPERANDS`] has the others.
pub mod code {
    // Prefixes, which qualify the next event.
    pub const SWITCH: u8 = 0;
    pub const AFTER: u8 = 1;
    pub const NAMED: u8 = 2;
    pub const FAILED: u8 = 3;

    pub const MALLOC: u8 = 8;
    pub const NEW: u8 = 9;
    pub const ALLOC: u8 = 10;
    pub const CALLOC: u8 = 11;
    pub const REALLOC: u8 = 12;
    pub const REALLOC_NULL: u8 = 13;
    pub const FREE: u8 = 14;
    pub const FREE_NULL: u8 = 15;
    pub const FREE_BATCH: u8 = 16;
    pub const INHERIT: u8 = 17;
    pub const WRITE: u8 = 18;
    pub const READ_CHECK: u8 = 19;
    pub const TRANSFER: u8 = 20;
    pub const YIELD_HINT: u8 = 25;
    pub const MISUSE: u8 = 28;
    pub const BEGIN: u8 = 29;
    pub const END: u8 = 30;
    pub const GAP: u8 = 31;
    pub const ABUSE: u8 = 33;
    pub const IDLE: u8 = 34;
    pub const DESTRUCTOR: u8 = 35;
    /// The first of the calls that name their function.
    pub const CALL: u8 = 160;
    /// The first of the collector events.
    pub const GRAPH: u8 = 64;
    pub const FAULT: u8 = 128;
    pub const LIMIT: u8 = 129;
    pub const PREEMPT: u8 = 144;
    pub const PREEMPT_AT_LOCATION: u8 = 145;

    /// What kind of event a later version of the format may use this opcode for.
    pub fn reserved_for(code: u8) -> Option<&'static str> {
        match code {
            64..=127 => Some("a collector event"),
            128..=143 => Some("an injected fault"),
            144..=159 => Some("a schedule"),
            _ => None,
        }
    }
}

/// The events that have no operands, with their opcodes.
pub const WITHOUT_OPERANDS: [(u8, Op); 11] = [
    (21, Op::Attach),
    (22, Op::Detach),
    (23, Op::Checkpoint),
    (24, Op::Barrier),
    (26, Op::Maintain),
    (27, Op::Snapshot),
    (code::END, Op::End),
    (32, Op::Fork),
    (36, Op::Unload),
    (130, Op::Recover),
    (146, Op::Resume),
];

/// The earlier values that object ids are stored as differences from. It starts afresh in every chunk.
#[derive(Default)]
pub struct Context {
    pub process: ProcessId,
    pub thread: ThreadId,
    /// The latest object created in this process.
    pub newest: ObjectId,
    /// The latest object that this thread referred to by a step, which is the difference from this id.
    pub cursor: ObjectId,
    other_newest: HashMap<ProcessId, ObjectId>,
    other_cursors: HashMap<(ProcessId, ThreadId), ObjectId>,
}

impl Context {
    pub fn switch(&mut self, process: ProcessId, thread: ThreadId) {
        if process != self.process {
            self.other_newest.insert(self.process, self.newest);
            self.newest = self.other_newest.get(&process).copied().unwrap_or(0);
        }
        self.other_cursors.insert((self.process, self.thread), self.cursor);
        self.cursor = self.other_cursors.get(&(process, thread)).copied().unwrap_or(0);
        (self.process, self.thread) = (process, thread);
    }
}

/// A reference below this is an age: the distance back from the newest object. From here on it is a step.
pub const AGES: u64 = 32;
/// The reference that is followed by a plain id, for a step too long to code.
pub const PLAIN: u64 = u64::MAX;

/// Makes small steps in either direction small numbers.
pub fn zigzag(step: u64) -> u64 {
    (step << 1) ^ ((step as i64) >> 63) as u64
}

pub fn unzigzag(number: u64) -> u64 {
    (number >> 1) ^ (number & 1).wrapping_neg()
}
