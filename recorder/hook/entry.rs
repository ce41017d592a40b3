//! The table of entry points: the hook's wrappers, each with the real function that it stands in for.

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Says where an entry's real function is looked for, and how calls reach its wrapper.
#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    /// `malloc` and the other functions that glibc's allocator has. The hook exports them.
    Standard,
    /// The same functions in glibc itself, for callers that look there whatever the program's allocator is.
    Glibc,
    /// Exported too. gnulib gives programs their own, which does not mean that they have an allocator.
    Alias,
    /// Wrapped only in an allocator. Exporting `mallocx` would make programs think that they have jemalloc.
    Extension,
    /// C++ operators. If the hook exported them, a plugin would get them instead of its own.
    Operator,
    /// Functions that start processes. The hook exports them.
    Process,
    /// Others that not every process has, as they depend on glibc's version or on the C++ library. They are not exported,
    /// since programs test whether they exist.
    Recent,
}

pub struct Entry {
    pub name: &'static CStr,
    pub group: Group,
    pub wrapper: *const (),
    /// 0 while it is unknown, or if no module defines it.
    pub real: AtomicUsize,
    /// Set for a C++ operator whose wrapper must call the real one instead of doing its work.
    pub is_forwarded: AtomicBool,
}

// SAFETY: the wrapper is the address of a function.
unsafe impl Sync for Entry {}

impl Entry {
    pub const fn new(name: &'static CStr, group: Group, wrapper: *const ()) -> Self {
        Self { name, group, wrapper, real: AtomicUsize::new(0), is_forwarded: AtomicBool::new(false) }
    }

    #[inline(always)]
    pub fn real(&self) -> usize {
        self.real.load(Relaxed)
    }
}

/// Every entry that `entry_points!` has declared. The linker gathers them in one section.
pub fn all() -> core::slice::Iter<'static, Entry> {
    unsafe extern "C" {
        static __start_lma_entries: u8;
        static __stop_lma_entries: u8;
    }
    let (start, stop) = (&raw const __start_lma_entries, &raw const __stop_lma_entries);
    // SAFETY: the section holds nothing but entries.
    unsafe { core::slice::from_raw_parts(start.cast(), (stop as usize - start as usize) / size_of::<Entry>()) }.iter()
}

/// The entries of these groups that have a real function.
pub fn found_in(groups: &[Group]) -> impl Iterator<Item = &'static Entry> + Clone {
    all().filter(|entry| entry.real() != 0 && groups.contains(&entry.group))
}
