//! Leaves the program break to a candidate that moves it.
//!
//! The C library takes each thread's tables from its own heap, which grows by `sbrk` too. That is not safe for threads,
//! and the candidate's lock does not cover it, so one of the two could cut off the other's memory.

use lma_candidate::Candidate;
use lma_sys::elf;

use crate::protocol::message::Mode;

/// Enough for the tables of the most threads that a trace may have. It is not touched until it is used.
const ROOM_BYTES: libc::c_int = 64 << 20;
/// Below the size from which the C library maps a block by itself.
const BLOCK_BYTES: usize = 100 << 10;

/// Grows the C library's heap once and for all, if the candidate calls `sbrk`. No other thread may be running.
pub fn leave_to(candidate: &Candidate, mode: &Mode) {
    let is_sbrk = |name: &str| matches!(name, "sbrk" | "__sbrk");
    let moves_it = match mode {
        Mode::Check(check) => check.imports.iter().any(|import| is_sbrk(&import.name)),
        Mode::Time(_) => elf::imports(&candidate.library, is_sbrk).iter().any(|import| !import.is_defined),
    };
    if moves_it {
        // SAFETY: the options only tune the heap, and the blocks are freed unused.
        unsafe {
            libc::mallopt(libc::M_TOP_PAD, ROOM_BYTES);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * ROOM_BYTES);
            // They are more than the heap had to spare.
            [(); 4].map(|()| std::hint::black_box(libc::malloc(BLOCK_BYTES))).into_iter().for_each(|it| libc::free(it));
        }
    }
}
