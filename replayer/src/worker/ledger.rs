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
    /// Gives the parts that were in the ledger.
    fn remove(&mut self, gone: Range<usize>) -> Vec<Range<usize>> {
        if gone.is_empty() {
            return Vec::new();
        }
        let parts: Vec<_> =
            self.ranges.overlapping(&gone).map(|it| it.start.max(gone.start)..it.end.min(gone.end)).collect();
        self.bytes -= parts.iter().map(Range::len).sum::<usize>();
        self.ranges.remove(gone);
        parts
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
    start.addr()..start.addr().saturating_add(bytes.div_ceil(PAGE).saturating_mul(PAGE))
}

/// Is called in the child of a fork, which keeps no ledger since another thread may have held its lock.
pub fn enter_child() {
    IS_CHILD.store(true, Relaxed);
}

/// Whether the system has refused this thread memory since the previous time that this was asked.
pub fn take_refusal() -> bool {
    WAS_REFUSED.take()
}

/// A child's pages are not those that its parent's page map tells of.
pub fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

pub fn keeping_errno<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: it is this thread's errno.
    let (errno, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let result = action();
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}

/// The lock is never held during a system call, where it would keep threads from racing. Waiting for it may change `errno`.
fn edit<T: Default>(change: impl FnOnce(&mut Ledger) -> T) -> T {
    if is_child() {
        return T::default();
    }
    keeping_errno(|| {
        let mut ledger = LEDGER.lock().expect("a panic ends the worker");
        let result = change(&mut ledger);
        super::shared().mapped_bytes.store(ledger.bytes as u64, Relaxed);
        result
    })
}

/// Takes the result of a call that gives -1 if it fails, and says whether it has succeeded.
fn has_succeeded(result: isize) -> bool {
    if result == -1 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL) {
        WAS_REFUSED.set(true);
    }
    result != -1
}

/// Makes a call that gives addresses up. They leave the ledger first, since another thread may get them at once.
fn give_up(gone: Range<usize>, call: impl FnOnce() -> isize) -> isize {
    let parts = edit(|ledger| {
        recycling::forget(gone.clone());
        ledger.remove(gone)
    });
    let result = call();
    if !has_succeeded(result) {
        edit(|ledger| parts.into_iter().for_each(|part| ledger.insert(part)));
    }
    result
}

pub unsafe fn mmap(at: Address, size: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> Address {
    // SAFETY: here and below, the arguments are the candidate's own, for this very function.
    let start = unsafe { libc::mmap(at, size, access, flags, file, offset) };
    if has_succeeded(start as isize) {
        edit(|ledger| {
            // SAFETY: the candidate has not seen the mapping yet.
            unsafe { recycling::mapped(start.addr(), size, access, flags) };
            ledger.insert(pages(start, size));
        });
    }
    start
}

pub unsafe fn mremap(at: Address, old: usize, size: usize, flags: c_int, to: Address) -> Address {
    // SAFETY: as in `mmap`.
    let start = give_up(pages(at, old), || unsafe { libc::mremap(at, old, size, flags, to) as isize }) as Address;
    if start != libc::MAP_FAILED {
        edit(|ledger| {
            recycling::forget(pages(start, size));
            ledger.insert(pages(start, size));
            ledger.insert(pages(at, if flags & libc::MREMAP_DONTUNMAP == 0 { 0 } else { old }));
        });
    }
    start
}

pub unsafe fn munmap(at: Address, size: usize) -> c_int {
    // SAFETY: as in `mmap`.
    give_up(pages(at, size), || unsafe { libc::munmap(at, size) as isize }) as c_int
}

pub unsafe fn mprotect(at: Address, size: usize, access: c_int) -> c_int {
    edit(|_| recycling::protecting(pages(at, size), access));
    // SAFETY: as in `mmap`.
    if has_succeeded(unsafe { libc::mprotect(at, size, access) } as isize) { 0 } else { -1 }
}

pub unsafe fn madvise(at: Address, size: usize, advice: c_int) -> c_int {
    // SAFETY: as in `mmap`.
    let is_done = unsafe {
        advice == libc::MADV_DONTNEED && !is_child() && recycling::purge(pages(at, size))
            || has_succeeded(libc::madvise(at, size, advice) as isize)
    };
    if is_done { 0 } else { -1 }
}

/// Its callers take turns anyway, since the C library's is not safe for threads.
pub unsafe fn sbrk(more: isize) -> Address {
    // SAFETY: as in `mmap`.
    let old = unsafe { libc::sbrk(more) };
    if has_succeeded(old as isize) {
        let (old, new) = (old.addr(), old.addr().wrapping_add_signed(more));
        edit(|ledger| if more > 0 { ledger.insert(old..new) } else { drop(ledger.remove(new..old)) });
    }
    old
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
        [10..20, 15..30, 110..300, 5..5].into_iter().for_each(|range| drop(ledger.remove(range)));
        assert_eq!(ledger.bytes, 90);
    }
}
