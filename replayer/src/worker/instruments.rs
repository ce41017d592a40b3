//! The worker's side of what may be compiled into a candidate: coverage counters and ThreadSanitizer.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU64};

use lma_sys::Library;

use crate::protocol::shared::SharedMemory;

type Annotation = Option<unsafe extern "C" fn(*const c_void)>;

/// A function of a runtime that was loaded for the whole process.
///
/// # Safety
/// `F` is its type.
unsafe fn global<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the type, and null is `None`.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

/// Collects the counters that an instrumented library keeps by itself.
pub struct Coverage(unsafe extern "C" fn());

impl Coverage {
    /// For a candidate that has the coverage runtime, and is loaded at `base`.
    pub fn start(shared: &'static SharedMemory, base: usize) -> Option<Self> {
        // SAFETY: these are the types in runtime/coverage.c, and the memory stays for good.
        unsafe {
            let start: unsafe extern "C" fn(*const AtomicU8, *const AtomicU64, usize) = global(c"lma_coverage_start")?;
            start(shared.coverage.as_ptr(), shared.reached.as_ptr(), base);
            global(c"lma_coverage_collect").map(Self)
        }
    }

    /// For a library that was built for gcov.
    pub fn of_lines(library: &mut Library) -> Option<Self> {
        // SAFETY: this is its type in runtime/gcov.c.
        unsafe { library.symbol("lma_gcov_dump") }.map(Self)
    }

    pub fn collect(&self) {
        // SAFETY: it has no precondition.
        unsafe { self.0() }
    }
}

/// A failed lookup allocates from glibc's heap, so it is made only where a sanitizer is preloaded.
static TSAN: LazyLock<[Annotation; 2]> = LazyLock::new(|| {
    // SAFETY: this is their type in the sanitizer's interface.
    [c"__tsan_release", c"__tsan_acquire"]
        .map(|name| std::env::var_os("TSAN_OPTIONS").and_then(|_| unsafe { global(name) }))
});

/// Tells ThreadSanitizer of the trace's edges, which it cannot see in the lab's uninstrumented code.
pub fn released<T>(place: &T) {
    annotate(TSAN[0], place);
}

pub fn acquired<T>(place: &T) {
    annotate(TSAN[1], place);
}

fn annotate<T>(annotation: Annotation, place: &T) {
    if let Some(annotation) = annotation {
        // SAFETY: the address is only used as a name.
        unsafe { annotation(std::ptr::from_ref(place).cast()) }
    }
}
