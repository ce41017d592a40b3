//! The cycle counter, the cache, and the calling thread's processor and stack.

use std::ffi::{c_int, c_void};
use std::ops::ControlFlow;

use rustix::thread::{CpuSet, sched_getcpu};

/// Only the processor that the calling thread is on.
pub fn this_processor() -> CpuSet {
    let mut only = CpuSet::new();
    only.set(sched_getcpu());
    only
}

pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Starts to bring this address into the cache.
#[inline(always)]
pub fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it is only a hint, and never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

// glibc's backtrace() loads these on first use, which allocates.
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Gives `visit` each frame's return address, innermost first. It allocates nothing, so a signal handler can call it.
pub fn walk_stack<F: FnMut(usize) -> ControlFlow<()>>(mut visit: F) {
    extern "C" fn step<F: FnMut(usize) -> ControlFlow<()>>(frame: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a frame of its own, and the closure below.
        unsafe { (*visit.cast::<F>())(_Unwind_GetIP(frame)) }.is_break().into()
    }
    // SAFETY: the closure outlives the call. A stack that a candidate has wrecked can make this fault.
    unsafe { _Unwind_Backtrace(step::<F>, (&raw mut visit).cast()) };
}
