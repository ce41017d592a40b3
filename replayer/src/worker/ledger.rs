//! The ledger of the address space that the candidate has taken from the system since it was loaded.
//!
//! The candidate's calls of `mmap` and the like come here unless a fault is injected. glibc's allocator calls no imports,
//! so its ledger stays empty.

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

use lma_sys::PAGE;
use lma_sys::snapshot::recycling;
use rangemap::RangeSet;

type Address = *mut c_void;

#[derive(Default)]
struct Ledger {
    ranges: RangeSet<usize>,
    bytes: usize,
}

static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);
static IS_CHILD: AtomicBool = AtomicBool::new(false);

thread_local! {
    static WAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

impl Ledger {
    fn remove(&mut self, gone: Range<usize>) {
        if !gone.is_empty() {
            let parts = self.ranges.overlapping(&gone).map(|it| it.end.min(gone.end) - it.start.max(gone.start));
            self.bytes -= parts.sum::<usize>();
            self.ranges.remove(gone);
        }
    }

    /// It may replace parts of earlier ranges.
    fn insert(&mut self, new: Range<usize>) {
        if !new.is_empty() {
            self.remove(new.clone());
            self.bytes += new.len();
            self.ranges.insert(new);
        }
    }
}

fn pages(start: Address, bytes: usize) -> Range<usize> {
    start.addr()..start.addr() + bytes.next_multiple_of(PAGE)
}

/// Is called in the child of a fork, which keeps no ledger since another thread may have held its lock.
pub fn enter_child() {
    IS_CHILD.store(true, Relaxed);
}

/// Whether the system has refused this thread memory since the previous time that this was asked.
pub fn take_refusal() -> bool {
    WAS_REFUSED.take()
}

/// Makes a call that gives -1 if it fails, and has `enter` write down what it did. The lock is held throughout, or another
/// thread could get the same addresses and enter them first.
fn enter(call: impl FnOnce() -> isize, enter: impl FnOnce(&mut Ledger, Address)) -> isize {
    if IS_CHILD.load(Relaxed) {
        return call();
    }
    // SAFETY: it is this thread's errno, which waiting for the lock may change.
    let (errno, mut left_in_errno) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let mut ledger = LEDGER.lock().expect("a panic ends the worker");
    let result = call();
    if result == -1 {
        // SAFETY: as above.
        left_in_errno = unsafe { *errno };
        WAS_REFUSED.set(WAS_REFUSED.get() || left_in_errno != libc::EINVAL);
    } else {
        enter(&mut ledger, result as Address);
        super::shared().mapped_bytes.store(ledger.bytes as u64, Relaxed);
    }
    drop(ledger);
    // SAFETY: as above.
    unsafe { *errno = left_in_errno };
    result
}

pub unsafe fn mmap(at: Address, size: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> Address {
    // SAFETY: here and below, the arguments are the candidate's own, for this very function.
    let call = || unsafe { libc::mmap(at, size, access, flags, file, offset) as isize };
    enter(call, |ledger, start| {
        // SAFETY: the candidate has not seen the mapping yet.
        unsafe { recycling::mapped(start.addr(), size, access, flags) };
        ledger.insert(pages(start, size));
    }) as Address
}

pub unsafe fn mremap(at: Address, old: usize, size: usize, flags: c_int, to: Address) -> Address {
    // SAFETY: as in `mmap`.
    let call = || unsafe { libc::mremap(at, old, size, flags, to) as isize };
    enter(call, |ledger, start| {
        [pages(at, old), pages(start, size)].into_iter().for_each(recycling::forget);
        ledger.remove(pages(at, if flags & libc::MREMAP_DONTUNMAP == 0 { old } else { 0 }));
        ledger.insert(pages(start, size));
    }) as Address
}

pub unsafe fn munmap(at: Address, size: usize) -> c_int {
    // SAFETY: as in `mmap`.
    let call = || unsafe { libc::munmap(at, size) as isize };
    enter(call, |ledger, _| {
        recycling::forget(pages(at, size));
        ledger.remove(pages(at, size));
    }) as c_int
}

pub unsafe fn mprotect(at: Address, size: usize, access: c_int) -> c_int {
    // SAFETY: as in `mmap`.
    enter(|| unsafe { libc::mprotect(at, size, access) as isize }, |_, _| {}) as c_int
}

pub unsafe fn madvise(at: Address, size: usize, advice: c_int) -> c_int {
    // SAFETY: as in `mmap`.
    enter(|| unsafe { libc::madvise(at, size, advice) as isize }, |_, _| {}) as c_int
}

pub unsafe fn sbrk(more: isize) -> Address {
    // SAFETY: as in `mmap`.
    let call = || unsafe { libc::sbrk(more) as isize };
    enter(call, |ledger, old| {
        let (old, new) = (old.addr(), old.addr().wrapping_add_signed(more));
        if more > 0 { ledger.insert(old..new) } else { ledger.remove(new..old) }
    }) as Address
}

pub unsafe fn syscall(number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long) -> c_long {
    // SAFETY: as in `mmap`.
    unsafe {
        match number {
            libc::SYS_mmap => mmap(a as _, b as _, c as _, d as _, e as _, f) as _,
            libc::SYS_mremap => mremap(a as _, b as _, c as _, d as _, e as _) as _,
            libc::SYS_munmap => munmap(a as _, b as _).into(),
            libc::SYS_mprotect => mprotect(a as _, b as _, c as _).into(),
            libc::SYS_madvise => madvise(a as _, b as _, c as _).into(),
            _ => super::clock::syscall(number, a, b, c, d, e, f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_counts_once() {
        let mut ledger = Ledger::default();
        [0..100, 50..60, 90..120, 200..200].into_iter().for_each(|range| ledger.insert(range));
        assert_eq!(ledger.bytes, 120);
        [10..20, 15..30, 110..300, 5..5].into_iter().for_each(|range| ledger.remove(range));
        assert_eq!(ledger.bytes, 90);
    }
}
