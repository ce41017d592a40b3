//! What the mutator asks of a collector. `lma_port.h` documents each call.
//!
//! Calls are numbered. A reproducer keeps the reference from call 7 in `r7` and a view in `v7`, and an assertion
//! names them so.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicU64;

use lmatrace::ObjectId;
use lmatrace::graph::{Layout, Refusal, Slot, Way, Work};
use serde::{Deserialize, Serialize};

/// A reference to an object, which is valid until the next `allocate` or `collect`.
#[derive(Clone, Copy)]
pub struct Ref {
    pub address: NonZeroUsize,
    pub call: u64,
}

/// An object as the collector shows it.
#[derive(Clone, Copy)]
pub struct View {
    pub id: ObjectId,
    pub address: usize,
    pub data: Data,
    pub call: u64,
}

/// Where an object's data lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Data(pub usize);

/// What a collector reports through its callbacks during a call.
pub enum Notice {
    Freed(ObjectId),
    Finalized(ObjectId),
    Worked,
    /// It was refused memory.
    Refused,
    /// One of its checks of itself has failed.
    Failed(Box<str>),
}

/// How a call that changes an object has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Done,
    Declined,
    OutOfMemory,
}

/// One call, as a reproducer would make it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoggedCall {
    /// Threads are numbered as they appear.
    pub thread: u32,
    /// The event that it belongs to, or 0 before the thread's first.
    pub event: u64,
    /// The variable for its result, if it gives a reference or a view.
    pub result: Option<String>,
    pub text: String,
    /// The call does not change the heap, so a reproducer needs it only if it uses the result.
    pub only_reads: bool,
}

impl LoggedCall {
    /// The text of the entry after a `collect` that lets the collector's own threads go on until they wait.
    pub const OWN_THREADS: &str = "await_own_threads()";
}

pub trait Collector: Sync {
    /// Applies to the calls that follow.
    fn prepare(&self, way: Way, refusal: Refusal);
    fn tune(&self, parameter: u8, value: u8);
    fn retain(&self, object: Ref);
    fn release(&self, object: Ref);
    /// Whether `release` does anything.
    fn needs_release(&self) -> bool;
    fn allocate(&self, id: ObjectId, layout: Layout, data: &[u8], root: Option<u32>) -> Option<Ref>;
    fn collect(&self, work: Work, steps: u32);
    fn root(&self, root: u32) -> Option<Ref>;
    fn set_root(&self, root: u32, target: Option<Ref>);
    fn load(&self, object: Ref, slot: Slot) -> Option<Ref>;
    fn peek(&self, object: Ref, slot: Slot) -> Option<Ref>;
    fn find(&self, object: ObjectId) -> Option<Ref>;
    fn view(&self, object: Ref) -> View;
    /// `is_first` allows an initialising store.
    fn store(&self, object: Ref, slot: Slot, target: Option<Ref>, is_first: bool) -> Answer;
    fn copy(&self, object: Ref, slot: Slot, source: Ref, from: Slot, count: u16) -> Answer;
    fn pin(&self, object: Ref, is_pinned: bool) -> Answer;
    fn set_weak(&self, object: Ref, is_weak: bool) -> Answer;
    fn set_finalizer(&self, object: Ref, root: Option<u32>) -> Answer;
    fn publish(&self, object: Ref) -> Answer;
    /// Puts the address of `target` into the first word of the object's plain data.
    fn write_address(&self, object: View, target: View);
    /// The collector's notices since the previous call of this method.
    fn take_notices(&self) -> Vec<Notice>;
    /// The number of this thread's latest call.
    fn calls(&self) -> u64;
    /// The model raises this while it is busy, so that a watchdog does not take that for a hang.
    fn progress(&self) -> &AtomicU64;
}

impl Data {
    /// `size` is the number of data bytes that the object was allocated with.
    pub(super) fn read<T>(self, size: u32, read: impl FnOnce(&[u8]) -> T) -> T {
        if size == 0 {
            return read(&[]);
        }
        // SAFETY: the collector vouches for the bytes. If it is wrong, the fault ends only a worker, as a finding.
        read(unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.0), size as usize) })
    }
}

impl fmt::Display for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.call)
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.call)
    }
}
