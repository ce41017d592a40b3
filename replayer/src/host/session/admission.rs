//! Whether a contract covers what a trace asks. What it does not cover is unsupported, and never wrong.

use foldhash::HashSet;
use lmatrace::{Checked, DESTRUCTOR_ROUNDS, Op, ThreadId};

use crate::Contract;
use lma_candidate::Feature;

/// A request up to this size is sure to set up whatever an allocator keeps for a thread. A larger one may bypass that.
const SMALL_BYTES: u64 = 1024;

#[derive(Default)]
pub struct Admission {
    first_thread: Option<ThreadId>,
    is_threaded: bool,
    is_starved: bool,
    /// The thread that allocated each slot's object. Kept only where the contract forbids frees from other threads.
    owners: Vec<ThreadId>,
    /// The running threads that have made a small request, and the latest of them, which saves a lookup.
    known_threads: HashSet<ThreadId>,
    latest_known: Option<ThreadId>,
    /// The event that has closed the library.
    pub unloaded_at: Option<u64>,
}

impl Admission {
    /// Takes the next event of a process, and says what it does that it may not.
    #[inline(always)]
    pub fn objection(&mut self, contract: &Contract, checked: &Checked) -> Option<&'static str> {
        let (thread, op) = (checked.event.thread, checked.event.op);
        self.is_threaded |= *self.first_thread.get_or_insert(thread) != thread;
        self.is_starved = op.injects() || self.is_starved && !matches!(op, Op::Recover);
        if self.latest_known != Some(thread)
            && op.creates()
            && op.size().is_some_and(|size| (1..=SMALL_BYTES).contains(&size))
        {
            self.known_threads.insert(thread);
            self.latest_known = Some(thread);
        }
        match op {
            _ if self.is_threaded && !contract.threads => Some("is in a second thread"),
            _ if !contract.remote_free && self.is_remote(checked) => Some("frees or resizes another thread's block"),
            _ if self.is_starved && !contract.survives_refusal => Some("makes the system refuse memory"),
            Op::Fork if self.is_threaded && !contract.fork => Some("forks beside other threads"),
            Op::Destructor { round } if round > contract.destructor_rounds => {
                Some("calls from a key destructor in that round")
            }
            // No destructor would follow, so the allocator could never clean up after the thread.
            Op::Destructor { round: DESTRUCTOR_ROUNDS } if !self.known_threads.contains(&thread) => {
                Some("is in the last round of key destructors before its thread has asked for a small block")
            }
            Op::Detach => {
                self.known_threads.remove(&thread);
                None
            }
            Op::Unload => {
                self.unloaded_at = Some(checked.number);
                (!contract.unload).then_some("unloads the library")
            }
            Op::Abuse { kind, .. } if !contract.detects.contains(&kind) => Some("is a kind of misuse to detect"),
            Op::Graph(op) => Feature::needed_for(op)
                .filter(|_| !contract.collector.iter().any(|it| it.admits(op)))
                .map(Feature::usage),
            _ => None,
        }
    }

    /// Whether a fault or a limit is in force.
    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    fn is_remote(&mut self, checked: &Checked) -> bool {
        let (op, slot) = (checked.event.op, checked.slot as usize);
        if op.object().is_some() && op.creates() {
            self.owners.resize(self.owners.len().max(slot + 1), 0);
            self.owners[slot] = checked.event.thread;
        }
        op.object().is_some() && op.is_call() && self.owners[slot] != checked.event.thread
    }
}
