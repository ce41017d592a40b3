//! The lab's own memory inside a worker.
//!
//! It is shared memory, which the kernel counts apart from the candidate's anonymous pages. A guard page on each side
//! turns a candidate's overrun into a fault instead of damage to the model. After a snapshot nothing counts pages, so the
//! memory is anonymous too, which lets its pages be recycled.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64};

use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::snapshot::recycling;
use crate::{MAPPING_NAME, PAGE};

/// # Safety
/// All zeros is a value of the type, and it needs no drop.
pub unsafe trait Zeroed: Sync {}
// SAFETY: zero is an integer.
unsafe impl Zeroed for AtomicU8 {}
// SAFETY: zero is an integer.
unsafe impl Zeroed for AtomicU32 {}
// SAFETY: zero is an integer.
unsafe impl Zeroed for AtomicU64 {}
// SAFETY: zero is the null pointer.
unsafe impl<T> Zeroed for AtomicPtr<T> {}
// SAFETY: it holds for each element.
unsafe impl<T: Zeroed, const N: usize> Zeroed for [T; N] {}

/// A slice that starts as zeros and takes memory only where it is touched.
pub struct Mapping<T: Zeroed> {
    start: NonNull<T>,
    length: usize,
}

// SAFETY: it owns its elements and lends them only by shared reference, which `Sync` allows.
unsafe impl<T: Zeroed> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Zeroed> Sync for Mapping<T> {}

impl<T: Zeroed> Mapping<T> {
    pub fn new(length: usize) -> io::Result<Self> {
        if recycling::is_on() {
            return Self::map(length, None);
        }
        crate::address_limit::exempt(|| Self::map(length, Some(Self::file(length)?.as_fd())))
    }

    /// A file in memory with room for this many elements.
    pub fn file(length: usize) -> io::Result<OwnedFd> {
        let file = fs::memfd_create(MAPPING_NAME, MemfdFlags::CLOEXEC)?;
        fs::ftruncate(&file, Self::bytes(length) as u64)?;
        Ok(file)
    }

    /// One value in a file that is large enough, and that only other mappings of this type write to.
    pub fn of_file(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(1, Some(file))
    }

    fn bytes(length: usize) -> usize {
        (length * size_of::<T>()).next_multiple_of(PAGE).max(PAGE)
    }

    fn map(length: usize, file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let (bytes, access) = (Self::bytes(length), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the fixed mapping replaces only the middle of the range that was reserved just before.
        unsafe {
            let reserved = mm::mmap_anonymous(null_mut(), bytes + 2 * PAGE, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let start = reserved.byte_add(PAGE);
            let mapping = Self { start: NonNull::new_unchecked(start.cast()), length };
            if let Some(file) = file {
                mm::mmap(start, bytes, access, flags | MapFlags::SHARED, file, 0)?;
            } else {
                mm::mmap_anonymous(start, bytes, access, flags | MapFlags::PRIVATE)?;
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                recycling::mapped(start.addr(), bytes, access.bits() as _, flags);
            }
            Ok(mapping)
        }
    }

    pub fn leak(self) -> &'static [T] {
        let mapping = std::mem::ManuallyDrop::new(self);
        // SAFETY: the memory now stays mapped for good.
        unsafe { std::slice::from_raw_parts(mapping.start.as_ptr(), mapping.length) }
    }
}

impl<T: Zeroed> Deref for Mapping<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: this many elements are mapped, and zeros are valid ones.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T: Zeroed> Drop for Mapping<T> {
    fn drop(&mut self) {
        recycling::forget(self.start.addr().get()..self.start.addr().get() + Self::bytes(self.length));
        // SAFETY: this is the range that `map` reserved, and nothing borrows it any more.
        unsafe { mm::munmap(self.start.as_ptr().byte_sub(PAGE).cast(), Self::bytes(self.length) + 2 * PAGE).ok() };
    }
}
