//! Runs job after job in one worker, which goes back to the moment at which the candidate had just been loaded.

use std::io;
use std::sync::{Arc, Barrier};

use lma_sys::snapshot::Snapshot;

use super::{SOCKET, checked, collector, exit, faults, large_blocks, spawn};
use crate::Candidate;
use crate::protocol::message::{self, Check, Mode, Order, Report, Tally};

/// The C library keeps the stacks of this many threads in the snapshot. A trace with more has to map theirs each time.
const READY_STACKS: usize = 4;
/// The lab's heap has this much room in the snapshot. It is below the size at which that heap gives memory back.
const READY_HEAP_BYTES: usize = 1 << 20;

/// `run` does one job. The tally of the last one is returned.
pub fn serve(candidate: &Candidate, mut check: Check, run: impl Fn(Mode) -> io::Result<Tally>) -> io::Result<Tally> {
    prepare_memory()?;
    let load = || {
        checked::prepare_model();
        if let Ok(mut library) = candidate.open() {
            // The pages of its imports become writable, which the snapshot must hold. Each job reports a failure itself.
            faults::redirect(library.base(), &check.imports).ok();
            // SAFETY: the imports are that library's, and the replacements have the types of their namesakes.
            unsafe { lma_sys::redirect(library.base(), &check.imports, large_blocks::replacement) }.ok();
            collector::open_for_all_jobs(candidate, &mut library);
        }
    };
    let mut snapshot = match Snapshot::after(load) {
        Ok(snapshot) => snapshot,
        Err(cause) => {
            message::send(SOCKET, &Report::CannotReset(cause.to_string()))?;
            return run(Mode::Check(check));
        }
    };
    loop {
        let tally = run(Mode::Check(check))?;
        // SAFETY: the job has dropped or leaked all that it had, and a tally is `Copy`, so it owns no memory.
        if !unsafe { snapshot.restore() } {
            message::send_tally(SOCKET, tally).ok();
            exit();
        }
        message::send(SOCKET, &Report::Reset(tally))?;
        check = match message::receive(SOCKET)? {
            Some(Order::Restart(check)) => *check,
            _ => return Ok(tally),
        };
    }
}

fn prepare_memory() -> io::Result<()> {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(READY_HEAP_BYTES)));
    let all_started = Arc::new(Barrier::new(READY_STACKS));
    let start = |barrier: Arc<Barrier>| spawn(move || _ = barrier.wait());
    let threads = std::iter::repeat_n(all_started, READY_STACKS).map(start).collect::<io::Result<Vec<_>>>()?;
    threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| io::Error::other("a thread panicked")))
}
