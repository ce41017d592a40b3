//! Which pages are in memory.

use std::ops::Range;

use crate::PAGE;

/// The parts of `range` that are in memory, a page at most each. It neither allocates nor touches a page.
pub fn resident_parts(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    const PAGES: usize = 1024;
    (range.start / PAGE * PAGE..range.end).step_by(PAGES * PAGE).flat_map(move |first| {
        let (mut flags, end) = ([0u8; PAGES], range.end.min(first + PAGES * PAGE));
        // SAFETY: it writes a byte for each of at most `PAGES` pages. A page that it cannot tell of keeps its 0.
        unsafe { libc::mincore(first as *mut _, end - first, flags.as_mut_ptr()) };
        let pages = (first..end).step_by(PAGE).zip(flags).filter(|(_, flag)| flag & 1 != 0);
        pages.map(move |(page, _)| page.max(range.start)..end.min(page + PAGE))
    })
}
