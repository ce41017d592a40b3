//! Closes the candidate's library in the middle of a trace.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lma_candidate::Candidate;

use super::libc_heap;

static IS_UNLOADED: AtomicBool = AtomicBool::new(false);

/// From then on, the lab must use no function or variable of the library.
pub fn is_unloaded() -> bool {
    IS_UNLOADED.load(Relaxed)
}

/// No other thread of the lab's may be in a step. The error says what keeps the library open.
pub fn unload(candidate: &Candidate) -> Result<(), String> {
    if candidate.driver.is_some() || !candidate.library.is_absolute() {
        return Err("an allocator that is linked with its caller cannot be unloaded".into());
    } else if !libc_heap::stop_serving() {
        return Err("the C library holds blocks of the allocator, which therefore cannot be unloaded".into());
    }
    let library = candidate.open()?;
    // SAFETY: it is open once more for the worker. Those who hold its addresses ask `is_unloaded` first.
    (0..2).for_each(|_| unsafe { library.close() });
    IS_UNLOADED.store(true, Relaxed);
    Ok(())
}
