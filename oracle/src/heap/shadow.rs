//! Which bytes of the address space belong to a live block.
//!
//! It takes no lock, and two threads touch the same word of it only if their blocks are neighbours. So it adds no
//! ordering that could hide a race.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use lma_sys::{Mapping, PAGE, Zeroed};

use crate::rules::ADDRESS_SPACE;

const REGION: usize = 1 << 27;
/// A large block is marked a chunk at a time, and a page at a time only at its ends.
const CHUNK: usize = 1 << 21;
const WORDS_PER_PAGE: usize = PAGE / 64;
/// Most heaps fit into this many regions, which share one mapping.
const FIRST_REGIONS: usize = 8;

/// One block covers the chunk or the page, and its finer marks are not used.
const WHOLE: u8 = 1;
/// Its finer marks have been used.
const SPLIT: u8 = 2;

#[repr(C)]
struct Region {
    pages: [AtomicU8; REGION / PAGE],
    /// One bit for each byte.
    bits: [[AtomicU64; WORDS_PER_PAGE]; REGION / PAGE],
}

// SAFETY: both fields are.
unsafe impl Zeroed for Region {}

pub struct Shadow {
    chunks: Mapping<AtomicU8>,
    regions: Mapping<AtomicPtr<Region>>,
    first_regions: Mapping<Region>,
    regions_made: AtomicUsize,
}

impl Shadow {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            chunks: Mapping::new(ADDRESS_SPACE as usize / CHUNK)?,
            regions: Mapping::new(ADDRESS_SPACE as usize / REGION)?,
            first_regions: Mapping::new(FIRST_REGIONS)?,
            regions_made: AtomicUsize::new(0),
        })
    }

    /// Marks the bytes as taken, and says whether all of them were vacant. `is_alone` says that no other thread uses
    /// the map meanwhile, which saves the locked instructions.
    #[inline]
    pub fn claim(&self, bytes: Range<usize>, is_alone: bool) -> bool {
        let mut is_vacant = true;
        each_part::<CHUNK>(bytes, |part| {
            let chunk = &self.chunks[part.start / CHUNK];
            if part.len() == CHUNK {
                return is_vacant &= claim_whole(chunk, || self.has_marks(part));
            }
            is_vacant &= split(chunk);
            self.each_page(part, |page, words, part| {
                if part.len() == PAGE {
                    return is_vacant &= claim_whole(page, || has_bits(words));
                }
                is_vacant &= split(page);
                each_word(words, part, |word, mask| {
                    // A word that one block covers has no other rightful user.
                    let before = if is_alone || mask == u64::MAX {
                        update(word, |bits| bits | mask)
                    } else {
                        word.fetch_or(mask, Relaxed)
                    };
                    is_vacant &= before & mask == 0;
                });
            });
        });
        is_vacant
    }

    #[inline]
    pub fn release(&self, bytes: Range<usize>, is_alone: bool) {
        let release_whole = |state: &AtomicU8| state.store(state.load(Relaxed) & !WHOLE, Relaxed);
        each_part::<CHUNK>(bytes, |part| {
            if part.len() == CHUNK {
                return release_whole(&self.chunks[part.start / CHUNK]);
            }
            self.each_page(part, |page, words, part| {
                if part.len() == PAGE {
                    return release_whole(page);
                }
                each_word(words, part, |word, mask| {
                    if is_alone || mask == u64::MAX {
                        update(word, |bits| bits & !mask);
                    } else {
                        word.fetch_and(!mask, Relaxed);
                    }
                });
            });
        });
    }

    fn has_marks(&self, chunk: Range<usize>) -> bool {
        let mut has_marks = false;
        self.each_page(chunk, |page, words, _| {
            let state = page.load(Relaxed);
            has_marks |= state & WHOLE != 0 || state & SPLIT != 0 && has_bits(words);
        });
        has_marks
    }

    /// The bytes lie in one chunk. Each part is given as offsets in its page.
    #[inline(always)]
    fn each_page(
        &self,
        bytes: Range<usize>,
        mut visit: impl FnMut(&AtomicU8, &[AtomicU64; WORDS_PER_PAGE], Range<usize>),
    ) {
        let region = self.region(bytes.start);
        each_part::<PAGE>(bytes, |part| {
            let (index, offset) = (part.start % REGION / PAGE, part.start % PAGE);
            visit(&region.pages[index], &region.bits[index], offset..offset + part.len());
        });
    }

    #[inline]
    fn region(&self, address: usize) -> &Region {
        let entry = &self.regions[address / REGION];
        // SAFETY: an entry is null or points to a region that stays mapped as long as the map does.
        unsafe { entry.load(Acquire).as_ref().unwrap_or_else(|| &*self.create_region(entry)) }
    }

    #[cold]
    fn create_region(&self, entry: &AtomicPtr<Region>) -> *const Region {
        let another = || &Mapping::<Region>::new(1).expect("there is no memory for the model").leak()[0];
        let region: *const Region =
            self.first_regions.get(self.regions_made.fetch_add(1, Relaxed)).unwrap_or_else(another);
        entry
            .compare_exchange(std::ptr::null_mut(), region.cast_mut(), AcqRel, Acquire)
            .map_or_else(|winner| winner, |_| region.cast_mut())
    }
}

/// Cuts the bytes at each multiple of `UNIT`.
#[inline(always)]
fn each_part<const UNIT: usize>(bytes: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
    let mut start = bytes.start;
    while start < bytes.end {
        let end = bytes.end.min((start / UNIT + 1) * UNIT);
        visit(std::mem::replace(&mut start, end)..end);
    }
}

/// Takes all of a chunk or a page, and says whether it was vacant.
#[inline(always)]
fn claim_whole(state: &AtomicU8, has_finer_marks: impl FnOnce() -> bool) -> bool {
    let before = state.load(Relaxed);
    let is_split = before & SPLIT != 0 && has_finer_marks();
    state.store(if is_split { WHOLE | SPLIT } else { WHOLE }, Relaxed);
    before & WHOLE == 0 && !is_split
}

/// Notes that a part of a chunk or a page is about to be taken. Returns false if one block has all of it.
#[inline(always)]
fn split(state: &AtomicU8) -> bool {
    let before = state.load(Relaxed);
    if before & SPLIT == 0 {
        state.fetch_or(SPLIT, Relaxed);
    }
    before & WHOLE == 0
}

fn has_bits(words: &[AtomicU64; WORDS_PER_PAGE]) -> bool {
    words.iter().fold(0, |taken, word| taken | word.load(Relaxed)) != 0
}

/// Gives the earlier value. It is not one atomic step.
#[inline]
fn update(word: &AtomicU64, change: impl Fn(u64) -> u64) -> u64 {
    let before = word.load(Relaxed);
    word.store(change(before), Relaxed);
    before
}

#[inline]
fn each_word(words: &[AtomicU64; WORDS_PER_PAGE], part: Range<usize>, mut visit: impl FnMut(&AtomicU64, u64)) {
    let (first, last) = (part.start / 64, (part.end - 1) / 64);
    let mut mask = u64::MAX << (part.start % 64);
    for word in &words[first..last] {
        visit(word, std::mem::replace(&mut mask, u64::MAX));
    }
    visit(&words[last], mask & u64::MAX >> (63 - (part.end - 1) % 64));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ranges_clash_exactly_when_they_share_a_byte() {
        let shadow = Shadow::new().unwrap();
        let near = [0, 1, 63, 64, 65, 200, 4095, 4096, 4097, 8192, 8200, 16384].map(|edge| REGION - 8192 + edge);
        let edges = [&near[..], &[REGION - CHUNK - 1, REGION + CHUNK, REGION + 2 * CHUNK + PAGE]].concat();
        let ranges: Vec<_> =
            edges.iter().flat_map(|&a| edges.iter().filter(move |&&b| a < b).map(move |&b| a..b)).collect();
        for (first, is_alone) in ranges.iter().flat_map(|first| [(first, false), (first, true)]) {
            for second in &ranges {
                assert!(shadow.claim(first.clone(), is_alone), "{first:?} was released");
                let apart = first.end <= second.start || second.end <= first.start;
                assert_eq!(shadow.claim(second.clone(), is_alone), apart, "{first:?} and {second:?}");
                shadow.release(first.clone(), is_alone);
                shadow.release(second.clone(), is_alone);
            }
        }
    }
}
