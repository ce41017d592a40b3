//! Memory that the lab gives an allocator, between guards.
//!
//! A region need not begin or end on a page. A margin with a known pattern lies on each side of it, and beyond the
//! margins nothing can be accessed.

use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::PAGE;

/// A region lies at the same distance from a multiple of this in every process, so that a failure repeats.
const BASE_ALIGN: usize = 128 << 20;
/// How far a region can grow.
const ROOM: usize = 256 << 20;
const PATTERN: u8 = 0xc3;

/// It starts as zeros, and stays mapped for good.
pub struct Region {
    pub bytes: Range<usize>,
    /// With the guards, and the room to grow.
    pub reserved: Range<usize>,
    limit: usize,
}

impl Region {
    /// Its start is aligned to `align` and to nothing larger.
    pub fn new(size: usize, align: usize) -> io::Result<Self> {
        let length = 2 * BASE_ALIGN + size + ROOM;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: it replaces no mapping.
        let map = || Ok(unsafe { mm::mmap_anonymous(null_mut(), length, ProtFlags::empty(), flags)? });
        let reserved = crate::address_limit::exempt(map)?.expose_provenance();
        let start = (reserved + 3 * PAGE).next_multiple_of(BASE_ALIGN) + align;
        let region =
            Self { bytes: start..start + size, reserved: reserved..reserved + length, limit: start + size + ROOM };
        let [before, after] = region.margins();
        open(before.start..after.end)?;
        [before, after].into_iter().for_each(|margin| fill(margin, PATTERN));
        Ok(region)
    }

    fn margins(&self) -> [Range<usize>; 2] {
        let Range { start, end } = self.bytes;
        [(start - PAGE) / PAGE * PAGE..start, end..(end + PAGE).next_multiple_of(PAGE)]
    }

    /// Adds zeros at its end, and says whether there was room for them.
    pub fn grow(&mut self, more: usize) -> io::Result<bool> {
        if self.bytes.end + more > self.limit {
            return Ok(false);
        }
        let [_, old] = self.margins();
        self.bytes.end += more;
        let [_, new] = self.margins();
        open(old.end..new.end)?;
        fill(old, 0);
        fill(new, PATTERN);
        Ok(true)
    }

    /// The address of a byte in its margins that has been changed.
    pub fn damage(&self) -> Option<usize> {
        // SAFETY: the margins are mapped.
        let is_changed = |&address: &usize| unsafe { *std::ptr::with_exposed_provenance::<u8>(address) } != PATTERN;
        self.margins().into_iter().find_map(|mut margin| margin.find(is_changed))
    }
}

fn open(pages: Range<usize>) -> io::Result<()> {
    let start = std::ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: the pages are part of a region's reservation.
    unsafe { mm::mprotect(start, pages.len(), MprotectFlags::READ | MprotectFlags::WRITE) }.map_err(Into::into)
}

fn fill(margin: Range<usize>, byte: u8) {
    // SAFETY: a margin is mapped, and the allocator has no right to it.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(margin.start).write_bytes(byte, margin.len()) }
}
