//! Finds the anonymous pages that have been touched, and clears them in place.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;

use linux_raw_sys::general::{
    PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PROCFS_IOCTL_MAGIC, page_region, pm_scan_arg,
};
use rustix::ioctl::{self, Opcode, Updater, opcode};
use rustix::mm::{self, Advice};

use crate::PAGE;

/// Holds the saved pages and then the recycled ones. The kernel puts nothing here by itself, so the addresses that it
/// hands out are the same in every run.
pub const RESERVED: Range<usize> = 0x4800_0000_0000..0x4900_0000_0000;
const PAGEMAP_SCAN: Opcode = opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16);
/// Giving a page to the kernel and getting a new one costs about as much as reading this many.
const READS_PER_FAULT: usize = 10;

pub static ZEROS: [u8; PAGE] = [0; PAGE];

pub fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

/// The parts of `whole` that lie in none of the sorted `ranges`.
pub fn outside(ranges: &[Range<usize>], whole: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let inside = ranges[ranges.partition_point(|it| it.end <= whole.start)..].iter().cloned();
    let mut start = whole.start;
    let gaps = inside.take_while(move |it| it.start < whole.end).chain(std::iter::once(whole.end..whole.end));
    gaps.map(move |next| std::mem::replace(&mut start, next.end)..next.start).filter(|gap| !gap.is_empty())
}

/// Writes only to a page that differs, since one that is still shared with the parent process would fault. Says whether
/// it did.
///
/// # Safety
/// Both are mapped pages, and `to` is writable.
unsafe fn update(from: *const [u8; PAGE], to: *mut [u8; PAGE]) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let differs = *from != *to;
        if differs {
            to.copy_from_nonoverlapping(from, 1);
        }
        differs
    }
}

/// # Safety
/// Both are mapped pages, and `to` is writable.
pub unsafe fn copy(from: usize, to: usize) {
    // SAFETY: the caller's promise.
    unsafe { update(pointer(from).cast(), pointer(to).cast()) };
}

pub struct PageMap(File);

impl PageMap {
    pub fn open() -> io::Result<Self> {
        let map = Self(File::open("/proc/self/pagemap")?);
        map.each_touched(0..PAGE, drop).map(|()| map)
    }

    /// Visits each run of pages of an anonymous mapping that may hold something other than zeros.
    pub fn each_touched(&self, range: Range<usize>, mut visit: impl FnMut(Range<usize>)) -> io::Result<()> {
        let mut start = range.start as u64;
        while start < range.end as u64 {
            let mut runs = [page_region { start: 0, end: 0, categories: 0 }; 64];
            let mut scan = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: 0,
                start,
                end: range.end as u64,
                walk_end: 0,
                vec: runs.as_mut_ptr().expose_provenance() as u64,
                vec_len: runs.len() as u64,
                max_pages: 0,
                category_inverted: PAGE_IS_PFNZERO.into(),
                category_mask: PAGE_IS_PFNZERO.into(),
                category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
                return_mask: 0,
            };
            // SAFETY: this is the request's own structure, and `runs` has the room that it names.
            unsafe { ioctl::ioctl(&self.0, Updater::<PAGEMAP_SCAN, _>::new(&mut scan))? };
            runs.iter().take_while(|run| run.end != 0).for_each(|run| visit(run.start as usize..run.end as usize));
            start = scan.walk_end;
        }
        Ok(())
    }
}

/// # Safety
/// The range is anonymous memory that nothing uses.
pub unsafe fn give_back(range: Range<usize>) {
    // SAFETY: the caller's promise. It fails for locked pages, which then stay.
    (!range.is_empty()).then(|| unsafe { mm::madvise(pointer(range.start), range.len(), Advice::LinuxDontNeed) });
}

/// Decides which pages some memory keeps when it is cleared. Each page that is kept saves a fault when it is used again,
/// but has to be read at every restore, used or not.
#[derive(Clone, Copy, Default)]
pub struct Wear {
    /// These two are of the latest round of clearing.
    pub kept_pages: usize,
    unused_pages: usize,
    /// How often a page was found unused since such pages were last given back.
    unused_reads: usize,
    drops_unused: bool,
}

impl Wear {
    /// Once reading the unused pages has cost as much as faulting them in again would, they go back.
    pub fn begin_round(&mut self) {
        let unused_reads = self.unused_reads + self.unused_pages;
        let drops_unused = unused_reads > READS_PER_FAULT * self.unused_pages;
        *self = Self { unused_reads: if drops_unused { 0 } else { unused_reads }, drops_unused, ..Self::default() };
    }

    /// Whether reading the pages of this round has cost more than keeping them has saved.
    pub fn was_wasteful(&self) -> bool {
        self.unused_pages > READS_PER_FAULT * (self.kept_pages - self.unused_pages + 1)
    }

    /// # Safety
    /// The range is writable anonymous memory that nothing uses.
    pub unsafe fn clear(&mut self, range: Range<usize>) {
        let mut unused_from = range.start;
        for page in range.clone().step_by(PAGE).chain([range.end]) {
            // SAFETY: the caller's promise.
            unsafe {
                if page == range.end || update(&ZEROS, pointer(page).cast()) {
                    let unused = std::mem::replace(&mut unused_from, page + PAGE)..page;
                    self.kept_pages += usize::from(page < range.end);
                    if self.drops_unused {
                        give_back(unused);
                    } else {
                        self.kept_pages += unused.len() / PAGE;
                        self.unused_pages += unused.len() / PAGE;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn outside_leaves_what_no_range_covers() {
        let outside =
            |whole| super::outside(&[2..4, 4..5, 8..9], whole).map(|it| (it.start, it.end)).collect::<Vec<_>>();
        assert_eq!(outside(0..12), [(0, 2), (5, 8), (9, 12)]);
        assert_eq!(outside(3..9), [(5, 8)]);
        assert_eq!(outside(6..7), [(6, 7)]);
        assert_eq!(outside(2..3), []);
    }
}
