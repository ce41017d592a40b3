//! Clears and copies large blocks without touching the pages that hold only zeros.
//!
//! The lab writes only samples into a large block. A `calloc` or a `realloc` would still fault in every page of it, which
//! took most of a search's time in the kernel.

use std::ops::Range;

use super::pages::{PageMap, ZEROS, pointer};
use super::recycling::page_map_of;
use crate::PAGE;

/// Visits each part of the range, a page at most, that is not all zeros.
unsafe fn each_used(page_map: &PageMap, range: Range<usize>, mut visit: impl FnMut(*mut u8, usize)) -> bool {
    let visit_run = |run: Range<usize>| {
        for page in run.step_by(PAGE) {
            let part = page.max(range.start)..range.end.min(page + PAGE);
            let start = pointer(part.start).cast::<u8>();
            // SAFETY: the callers have a page map only for readable memory.
            if unsafe { std::slice::from_raw_parts(start, part.len()) } != &ZEROS[..part.len()] {
                visit(start, part.len());
            }
        }
    };
    page_map.each_touched(range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE), visit_run).is_ok()
}

/// Returns false if it is left to `memset`, which also has to meet any fault in the range.
///
/// # Safety
/// The caller gives up the contents.
pub unsafe fn clear(range: Range<usize>) -> bool {
    // SAFETY: there is a page map only for writable memory.
    page_map_of(&range).is_some_and(|map| unsafe { each_used(map, range, |start, bytes| start.write_bytes(0, bytes)) })
}

/// Returns false if it is left to `memmove`.
///
/// # Safety
/// The caller gives up the contents at `to`.
pub unsafe fn copy(from: usize, to: usize, bytes: usize) -> bool {
    let source = from..from.saturating_add(bytes);
    let Some(page_map) = page_map_of(&source).filter(|_| from.abs_diff(to) >= bytes) else { return false };
    // SAFETY: both ranges are writable by now, and apart.
    unsafe {
        let copy =
            |start: *mut u8, bytes| start.copy_to_nonoverlapping(pointer(start.addr() - from + to).cast(), bytes);
        clear(to..to.saturating_add(bytes)) && each_used(page_map, source, copy)
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, ProtFlags};

    use super::super::recycling;
    use super::*;
    use crate::resident_parts;

    #[test]
    fn the_bytes_are_those_of_a_plain_copy_and_empty_pages_stay_untouched() {
        const BYTES: usize = 256 * PAGE;
        recycling::start(PageMap::open().unwrap());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and all that follows lies in it.
        unsafe {
            let start = mm::mmap_anonymous(pointer(0), BYTES, access, MapFlags::PRIVATE).unwrap().expose_provenance();
            assert!(!clear(start..start + BYTES), "it knows nothing of the mapping yet");
            recycling::mapped(start, BYTES, access.bits() as _, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let (from, to, bytes) = (100, 128 * PAGE + 4000, 100 * PAGE + 7);
            let mut expected = vec![0; BYTES];
            for at in [from - 1, from, 9 * PAGE, from + bytes - 1, from + bytes, to - 1, to + 30 * PAGE, to + bytes] {
                expected[at] = at as u8 | 1;
                pointer(start + at).cast::<u8>().write(expected[at]);
            }
            assert!(copy(start + from, start + to, bytes) && clear(start + from..start + from + bytes));
            assert!(!copy(start, start + PAGE, 2 * PAGE) && !copy(start, start + BYTES - PAGE, 2 * PAGE));
            assert!(resident_parts(start..start + BYTES).count() < 16);
            expected.copy_within(from..from + bytes, to);
            expected[from..from + bytes].fill(0);
            assert!(std::slice::from_raw_parts(pointer(start).cast::<u8>(), BYTES) == expected);
            recycling::protecting(start..start + PAGE, libc::PROT_NONE);
            assert!(!clear(start..start + BYTES));
        }
    }
}
