//! What the model knows of one live block.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lmatrace::{ObjectId, Pattern};

use super::payload::{self, Difference, Payload};
use crate::mapping::PAGE;

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub object: ObjectId,
    /// Never null.
    pub address: usize,
    pub size: usize,
    /// The bytes that no other block may share: the usable size, where the candidate tells it.
    pub extent: usize,
    /// The alignment that its first request named, or 1.
    pub align: u64,
    pub payload: Payload,
}

/// Holds a block or nothing. The trace's edges order its uses; the atomics only let a report look at other threads'.
pub type Cell = [AtomicU64; 6];

impl Block {
    #[inline]
    pub fn load(cell: &Cell) -> Option<Self> {
        let [address, object, size, extent, seed, packed] = cell.each_ref().map(|word| word.load(Relaxed));
        (address != 0).then(|| Self {
            object,
            address: address as usize,
            size: size as usize,
            extent: extent as usize,
            align: 1 << (packed >> 8 & 63),
            payload: Payload { pattern: Pattern::from_repr(packed as u8).unwrap_or(Pattern::Random), seed },
        })
    }

    #[inline]
    pub fn take(cell: &Cell) -> Option<Self> {
        let block = Self::load(cell);
        cell[0].store(0, Relaxed);
        block
    }

    #[inline]
    pub fn store(self, cell: &Cell) {
        let packed = u64::from(self.align.trailing_zeros()) << 8 | self.payload.pattern as u64;
        let words = [self.address as u64, self.object, self.size as u64, self.extent as u64, self.payload.seed, packed];
        cell.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    }

    #[inline]
    pub fn claimed(&self) -> Range<usize> {
        self.address..self.address + self.extent
    }

    /// Writes its contents: the first `whole` bytes, and samples of the rest.
    #[inline]
    pub fn fill(&self, whole: usize) {
        let fill = |part: Range<usize>| {
            // SAFETY: the candidate handed out these bytes. If it lied, the fault is caught and is the finding.
            let bytes = unsafe { std::slice::from_raw_parts_mut((self.address + part.start) as *mut u8, part.len()) };
            self.payload.fill(bytes, part.start);
        };
        fill(0..self.size.min(whole));
        if self.size > whole {
            payload::samples(self.size, whole).for_each(fill);
        }
    }

    /// Writes a byte to each page of `part`, before a `fill`.
    pub fn touch(&self, part: Range<usize>) {
        for offset in (part.start..part.end.min(self.size)).step_by(PAGE) {
            // SAFETY: as in `fill`.
            unsafe { ((self.address + offset) as *mut u8).write_volatile(1) }
        }
    }

    /// Compares what `fill` wrote, as far as it lies below the offset `end`.
    #[inline]
    pub fn compare(&self, whole: usize, end: usize) -> Option<Difference> {
        let compare = |part: Range<usize>| {
            let length = part.end.min(end).saturating_sub(part.start);
            // SAFETY: as in `fill`.
            let bytes = unsafe { std::slice::from_raw_parts((self.address + part.start) as *const u8, length) };
            self.payload.compare(bytes, part.start)
        };
        let head = compare(0..self.size.min(whole));
        if head.is_none() && self.size > whole { payload::samples(self.size, whole).find_map(compare) } else { head }
    }
}
