//! What the model knows of one live block.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lma_candidate::Traits;
use lma_sys::{PAGE, resident_parts};
use lmatrace::{HeapId, ObjectId, Pattern};

use crate::payload::{self, Difference, Payload};
use crate::{Finding, Kind};

/// Overlap is looked for in this much of a block, since the model's cost grows with the size.
const MOST_CLAIMED: usize = 1 << 36;
/// Of a zeroed block, so much is searched for pages that are in memory.
const MOST_SEARCHED: usize = 1 << 30;
/// This many bytes take a few milliseconds to write or to compare.
const PIECE: usize = 1 << 22;
/// Of the usable bytes behind a large request, this many at each end hold contents.
const SLACK_ENDS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub object: ObjectId,
    /// Never null.
    pub address: usize,
    /// The bytes that were asked for.
    pub size: usize,
    /// The bytes that are the program's to use: at least `size`.
    pub usable: usize,
    /// It has an address of its own even if it is empty.
    pub is_unique: bool,
    /// The alignment that it was last asked to have, or 1.
    pub align: u64,
    /// Whether the program chose that alignment, and not the lab for a plain `malloc`.
    pub is_aligned: bool,
    pub payload: Payload,
    pub traits: Traits,
    /// The heap that it is in, and how many marks that had when it was made.
    pub heap: HeapId,
    pub depth: u16,
}

/// Holds a block or nothing. The trace's edges order its uses; the atomics only let a report, or a call that
/// frees many blocks, look at other threads'.
pub type Cell = [AtomicU64; 6];

/// How much of a block holds contents.
#[derive(Clone, Copy)]
pub struct Depth<'a> {
    /// Every byte up to here, which is a power of two, and samples beyond.
    pub whole: usize,
    /// Rises during work on a large block, so that a watchdog does not take it for a hang.
    pub progress: &'a AtomicU64,
}

impl Block {
    #[inline]
    pub fn load(cell: &Cell) -> Option<Self> {
        let [address, rest @ ..] = cell;
        let (address, [object, size, usable, seed, packed]) =
            (address.load(Acquire), rest.each_ref().map(|word| word.load(Relaxed)));
        let [pattern, flags, ..] = packed.to_le_bytes();
        (address != 0).then(|| Self {
            object,
            address: address as usize,
            size: size as usize,
            usable: usable as usize,
            is_unique: flags & 64 != 0,
            align: 1 << (flags & 63),
            is_aligned: flags & 128 != 0,
            payload: Payload { pattern: Pattern::from_repr(pattern).unwrap_or(Pattern::Random), seed },
            traits: Traits::from_bits_retain((packed >> 16) as u16),
            heap: (packed >> 32) as HeapId,
            depth: (packed >> 48) as u16,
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
        let flags =
            self.align.trailing_zeros() as u16 | u16::from(self.is_unique) << 6 | u16::from(self.is_aligned) << 7;
        let quarters = [self.payload.pattern as u16 | flags << 8, self.traits.bits(), self.heap, self.depth];
        let packed = quarters.into_iter().rfold(0, |packed, quarter| packed << 16 | u64::from(quarter));
        let words = [self.object, self.size as u64, self.usable as u64, self.payload.seed, packed];
        cell[1..].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        // Last, so that no thread takes the heap of the cell's previous block for this one's.
        cell[0].store(self.address as u64, Release);
    }

    /// The bytes that no other block may share.
    #[inline]
    pub fn claimed(&self) -> Range<usize> {
        self.address..self.address + self.usable.clamp(self.is_unique.into(), MOST_CLAIMED)
    }

    /// Goes through the parts that hold contents, until one gives a result.
    #[inline(always)]
    fn find_in_parts<T>(&self, depth: Depth<'_>, mut visit: impl FnMut(Range<usize>) -> Option<T>) -> Option<T> {
        if self.usable <= depth.whole.min(PIECE) { visit(0..self.usable) } else { self.find_in_large(depth, visit) }
    }

    #[inline(never)]
    fn find_in_large<T>(self, depth: Depth<'_>, mut visit: impl FnMut(Range<usize>) -> Option<T>) -> Option<T> {
        let Self { size, usable, .. } = self;
        let head = usable.min(depth.whole);
        // One chain of all the parts would take longer than the samples of a block do.
        let mut found = None;
        let mut is_found = |part| {
            found = visit(part);
            found.is_some()
        };
        let is_found_in_piece = |start: usize| {
            // All threads share the counter, and a short piece is over before a watchdog could notice.
            (head >= PIECE / 16).then(|| depth.progress.fetch_add(1, Relaxed));
            is_found(start..head.min(start + PIECE))
        };
        let slack = [size.max(head), usable.saturating_sub(SLACK_ENDS)];
        _ = (0..head).step_by(PIECE).any(is_found_in_piece)
            || size > head && payload::samples(size, head).any(&mut is_found)
            || usable > slack[0] && slack.iter().any(|&start| is_found(start / 8 * 8..usable.min(start + SLACK_ENDS)));
        found
    }

    #[inline(always)]
    pub fn fill(&self, depth: Depth<'_>) {
        self.find_in_parts(depth, |part| {
            // SAFETY: the candidate handed out these bytes. If it lied, the fault is caught and is the finding.
            let bytes = unsafe { std::slice::from_raw_parts_mut((self.address + part.start) as *mut u8, part.len()) };
            self.payload.fill(bytes, part.start);
            None::<()>
        });
    }

    /// Writes a byte to each page of `part`, before a `fill`.
    pub fn touch(&self, part: Range<usize>) {
        for offset in (part.start..part.end.min(self.size)).step_by(PAGE) {
            // SAFETY: as in `fill`.
            unsafe { ((self.address + offset) as *mut u8).write_volatile(1) }
        }
    }

    /// Compares what `fill` wrote, as far as it lies below the offset `end`.
    #[inline(always)]
    pub fn compare(&self, depth: Depth<'_>, end: usize) -> Option<Difference> {
        self.find_in_parts(depth, |part| {
            let length = part.end.min(end).saturating_sub(part.start);
            // SAFETY: as in `fill`.
            let bytes = unsafe { std::slice::from_raw_parts((self.address + part.start) as *const u8, length) };
            self.payload.compare(bytes, part.start)
        })
    }

    /// Looks for a byte that is not zero. What earlier blocks left behind rarely lies at this one's samples, but it can only
    /// be in pages that are in memory, so those are read in full.
    #[inline(always)]
    pub fn not_zero(&self, depth: Depth<'_>) -> Option<Difference> {
        // The samples of so small a block touch all its pages, and reading them is quicker than asking which are in memory.
        let depth = if self.size <= PAGE { Depth { whole: depth.whole.max(PAGE), ..depth } } else { depth };
        let sampled = Self { payload: Payload::ZEROS, ..*self }.compare(depth, self.size);
        if sampled.is_none() && self.size > depth.whole { self.not_zero_in_resident_pages(depth) } else { sampled }
    }

    #[inline(never)]
    fn not_zero_in_resident_pages(&self, depth: Depth<'_>) -> Option<Difference> {
        resident_parts(self.address + depth.whole..self.address + self.size.min(MOST_SEARCHED)).find_map(|part| {
            depth.progress.fetch_add(1, Relaxed);
            // SAFETY: as in `fill`.
            let bytes = unsafe { std::slice::from_raw_parts(part.start as *const u8, part.len()) };
            let index = (*bytes != [0; PAGE][..bytes.len()]).then(|| bytes.iter().position(|&byte| byte != 0))??;
            Some(Difference { offset: part.start - self.address + index, expected: 0, seen: bytes[index] })
        })
    }

    /// Looks for a byte that is not zero, from the offset `start` up, in a block that has been resized.
    pub fn not_zero_from(&self, depth: Depth<'_>, start: usize) -> Option<Finding> {
        let grown = self.size.checked_sub(start)?;
        let part = Self { address: self.address + start, size: grown, usable: grown, payload: Payload::ZEROS, ..*self };
        let Difference { offset, seen, .. } = part.compare(depth, grown)?;
        let offset = start + offset;
        // What an earlier shrink has left of the block's own contents has another cause than other blocks' bytes.
        let mut own = [0; 8];
        self.payload.fill(&mut own, offset / 8 * 8);
        let place = if own[offset % 8] == seen { "after_shrink" } else { "realloc" };
        let expected = format!("zeros in o{} from byte {start} up ({} bytes)", self.object, self.size);
        let finding = Finding::new(Kind::CallocNotZero, Some(place), expected, format!("{seen:#04x} in byte {offset}"));
        let finding = finding.asserting(format!("is_zero_from(block, zeros_start, {})", self.size));
        Some(Finding { objects: vec![self.object], first_differing_byte: Some(offset as u64), ..finding })
    }

    /// The finding for a difference below `end`.
    #[cold]
    pub fn changed(&self, kind: Kind, byte: Difference, end: usize) -> Finding {
        let assertion = match kind {
            Kind::CallocNotZero => format!("is_zero(block, {end})"),
            Kind::ReallocLostContents => format!("holds(block, {{object}}, {end})"),
            Kind::FailedReallocDamagedBlock => "address(block) != 0 || is_intact({object})".into(),
            _ => "is_intact({object})".into(),
        };
        let sizes = if byte.offset < self.size { format!("{} bytes", self.size) } else { self.sizes() };
        let expected = format!("{:#04x} in byte {} of o{} ({})", byte.expected, byte.offset, self.object, sizes);
        let finding = Finding::new(kind, None, expected, format!("{:#04x}", byte.seen)).asserting(assertion);
        Finding { objects: vec![self.object], first_differing_byte: Some(byte.offset as u64), ..finding }
    }

    /// The finding for a new block whose bytes were taken. `place` is for the signature.
    #[cold]
    pub fn overlapping(&self, cells: &[Cell], place: Option<&str>) -> Finding {
        let describe = |block: &Self| format!("o{} at {:#x} ({})", block.object, block.address, block.sizes());
        let overlaps = |other: &Self| other.address < self.claimed().end && self.address < other.claimed().end;
        let other = cells.iter().filter_map(Self::load).find(overlaps);
        let theirs = other.as_ref().map_or("a block of another thread".into(), describe);
        let seen = format!("{} overlaps {theirs}", describe(self));
        let finding = Finding::new(Kind::Overlap, place, "a block apart from every live one", seen);
        let objects = [*self].into_iter().chain(other).map(|block| block.object).collect();
        Finding { objects, ..finding.asserting(format!("is_apart(block, {})", self.size)) }
    }

    fn sizes(&self) -> String {
        let slack = if self.usable > self.size { format!(", {} usable", self.usable) } else { String::new() };
        format!("{} bytes{slack}", self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dirty_byte_between_the_samples_of_a_zeroed_block_is_found() {
        let progress = AtomicU64::new(0);
        for size in [2000, PAGE, PAGE + 1, 3 * PAGE] {
            let (mut bytes, cell) = (vec![0u8; size], Cell::default());
            cell[0].store(bytes.as_mut_ptr().expose_provenance() as u64, Relaxed);
            let block = Block { size, usable: size, ..Block::load(&cell).unwrap() };
            let dirty = || block.not_zero(Depth { whole: 512, progress: &progress }).map(|byte| byte.offset);
            assert_eq!(dirty(), None);
            bytes[1500] = 7;
            std::hint::black_box(&mut bytes);
            assert_eq!(dirty(), Some(1500), "{size}");
        }
    }
}
