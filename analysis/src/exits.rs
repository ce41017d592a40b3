//! Tells the threads that exited from those that ended with their process.
//!
//! A recording has a `detach` for both. But only a thread that exits runs its destructors, in which an allocator gives
//! back that thread's caches, so a replay must leave the others running.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashSet;
use lmatrace::{Checked, Op, ThreadId};

/// The last calls of some threads can be recorded this long after the end of others.
const LAST_CALLS_NS: u64 = 100_000_000;

/// Follows one process.
#[derive(Default)]
pub struct Exits {
    /// The threads whose latest call was `free(NULL)`, which is the last thing that glibc does in one that exits.
    exiting: HashSet<ThreadId>,
    /// The thread of the latest call, and whether it belongs to those.
    latest: (ThreadId, bool),
    /// The time and number of each `detach` of another thread, unless the process has long outlived it.
    cut_off: VecDeque<(u64, u64)>,
    pub now_ns: u64,
}

impl Exits {
    #[inline(always)]
    pub fn push(&mut self, &Checked { event, number, .. }: &Checked) {
        if event.op.is_call() {
            if self.latest.0 != event.thread {
                self.note_latest();
            }
            self.latest = (event.thread, matches!(event.op, Op::Free { object: None }));
            while self.cut_off.pop_front_if(|(ns, _)| self.now_ns - *ns > LAST_CALLS_NS).is_some() {}
        } else if matches!(event.op, Op::Detach) {
            self.note_latest();
            self.latest.1 &= self.latest.0 != event.thread;
            self.cut_off.extend((!self.exiting.remove(&event.thread)).then_some((self.now_ns, number)));
        }
    }

    /// The `detach` events of the threads that never exited.
    pub fn cut_off(&self) -> Arc<[u64]> {
        self.cut_off.iter().map(|&(_, number)| number).collect()
    }

    fn note_latest(&mut self) {
        match self.latest {
            (thread, true) => self.exiting.insert(thread),
            (thread, false) => self.exiting.remove(&thread),
        };
    }
}
