//! The `memset` and `memcpy` that a candidate gets in a worker that is reset, where its resident memory is not measured.

use std::ffi::{c_int, c_void};

use lma_sys::snapshot::sparse;

use super::ledger;

/// A smaller block takes less time than asking the kernel about its pages.
const LEAST_BYTES: usize = 32 << 10;

pub fn replacement(name: &str) -> Option<*const ()> {
    match name {
        "memset" => Some(memset as _),
        "memcpy" | "memmove" => Some(memmove as _),
        _ => None,
    }
}

/// Waiting for the lock on the mappings may change `errno`, which the candidate does not expect here.
fn is_done_by(action: impl FnOnce() -> bool) -> bool {
    !ledger::is_child() && ledger::keeping_errno(action)
}

unsafe extern "C" fn memset(to: *mut c_void, byte: c_int, bytes: usize) -> *mut c_void {
    // SAFETY: the arguments are the candidate's own, for this very function.
    unsafe {
        let clear = || sparse::clear(to.addr()..to.addr().saturating_add(bytes));
        if bytes >= LEAST_BYTES && byte == 0 && is_done_by(clear) { to } else { libc::memset(to, byte, bytes) }
    }
}

unsafe extern "C" fn memmove(to: *mut c_void, from: *const c_void, bytes: usize) -> *mut c_void {
    // SAFETY: as in `memset`.
    unsafe {
        let copy = || sparse::copy(from.addr(), to.addr(), bytes);
        if bytes >= LEAST_BYTES && is_done_by(copy) { to } else { libc::memmove(to, from, bytes) }
    }
}
