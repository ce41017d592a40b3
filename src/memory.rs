//! The lab's own heap. It is not glibc's, which may be the one under test, and running out of it is a plain error.

use std::alloc::{GlobalAlloc, Layout};
use std::io::Write;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use dlmalloc::GlobalDlmalloc;

/// The exit code for when memory runs out.
pub static EXIT_CODE: AtomicU8 = AtomicU8::new(crate::BAD_INPUT);

const MESSAGE: &[u8] = b"lma-lab: out of memory: the input needs more than the machine or `ulimit` allows\n";

#[global_allocator]
static HEAP: Heap = Heap;

struct Heap;

// SAFETY: each call goes to dlmalloc as it is, and a block comes back as it is.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        or_exit(unsafe { GlobalDlmalloc.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        or_exit(unsafe { GlobalDlmalloc.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises.
        or_exit(unsafe { GlobalDlmalloc.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises.
        unsafe { GlobalDlmalloc.dealloc(block, layout) }
    }
}

/// Stable Rust has no other hook before it aborts. Nothing here allocates.
#[inline]
fn or_exit(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        lma_replayer::report_out_of_memory();
        std::io::stderr().write_all(MESSAGE).ok();
        signal_hook::low_level::exit(EXIT_CODE.load(Relaxed).into());
    }
    block
}

/// glibc would reserve 64 MiB for each thread that calls it, which counts against `ulimit -v`. The lab hardly uses that heap.
pub fn keep_to_one_arena() {
    const M_ARENA_MAX: i32 = -8;
    unsafe extern "C" {
        safe fn mallopt(parameter: i32, value: i32) -> i32;
    }
    mallopt(M_ARENA_MAX, 1);
}
