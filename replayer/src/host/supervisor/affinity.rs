//! Keeps a supervisor and its worker on one processor while they take turns at small batches.
//!
//! Waking a thread on an idle processor takes as long as such a batch does. All of this is only an optimisation, so
//! failures are ignored.

use std::cell::Cell;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

thread_local! {
    /// The worker that this thread stays with, and the processors that both had before.
    static SHARED: Cell<Option<(Pid, CpuSet)>> = const { Cell::new(None) };
}

pub fn stay_with(worker: Pid) {
    if SHARED.get().is_none_or(|(pid, _)| pid != worker) {
        part();
        let only = lma_sys::this_processor();
        SHARED.set(sched_getaffinity(None).ok().map(|all| (worker, all)));
        [None, Some(worker)].into_iter().for_each(|pid| _ = sched_setaffinity(pid, &only));
    }
}

/// Is called before that worker ends, and before anything else runs that should have all processors.
pub fn part() {
    if let Some((worker, all)) = SHARED.take() {
        [None, Some(worker)].into_iter().for_each(|pid| _ = sched_setaffinity(pid, &all));
    }
}
