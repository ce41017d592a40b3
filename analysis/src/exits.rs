//! Tells the threads that exited from those that ended with their process.
//!
//! A recording has a `detach` for both. But only a thread that exits runs its destructors, in which an allocator gives
//! back that thread's caches, so a replay must leave the others running.

use foldhash::HashSet;
use lmatrace::{Checked, Op, ThreadId};

/// Follows one process.
#[derive(Default)]
pub struct Exits {
    /// The threads whose latest call was `free(NULL)`, which is the last thing that glibc does in one that exits.
    exiting: HashSet<ThreadId>,
    /// The thread of the latest call, and whether it belongs to those.
    latest: (ThreadId, bool),
    /// The numbers of the other threads' `detach` events since the latest call.
    pub cut_off: Vec<u64>,
}

impl Exits {
    #[inline(always)]
    pub fn push(&mut self, &Checked { event, number, .. }: &Checked) {
        if event.op.is_call() {
            if self.latest.0 != event.thread {
                self.note_latest();
            }
            self.latest = (event.thread, event.op == Op::Free { object: None });
            self.cut_off.clear();
        } else if event.op == Op::Detach {
            self.note_latest();
            self.latest.1 &= self.latest.0 != event.thread;
            self.cut_off.extend((!self.exiting.remove(&event.thread)).then_some(number));
        }
    }

    fn note_latest(&mut self) {
        match self.latest {
            (thread, true) => self.exiting.insert(thread),
            (thread, false) => self.exiting.remove(&thread),
        };
    }
}
