//! The contents of a block: a function of the object and the offset, recomputed and never copied.

use std::ops::Range;

use lmatrace::{ObjectId, Pattern};

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
const EVERY_BYTE: u64 = 0x0101_0101_0101_0101;
const SAMPLE_BYTES: usize = 64;
/// Where no more than this is checked in full, there is a sample only at every fourth doubling.
const SPARSE_BYTES: usize = 512;

/// Each little-endian word is the one before it plus a stride, under a mask. That vectorises well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload {
    pub pattern: Pattern,
    pub seed: u64,
}

/// The first byte that is not as it should be.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    pub offset: usize,
    pub expected: u8,
    pub seen: u8,
}

impl Payload {
    pub const ZEROS: Self = Self { pattern: Pattern::Zeros, seed: 0 };

    #[inline]
    pub fn new(pattern: Pattern, trace_seed: u64, object: ObjectId, write_seed: u64) -> Self {
        let mixed = (trace_seed ^ write_seed << 32).wrapping_add(object).wrapping_mul(GOLDEN);
        Self { pattern, seed: (mixed ^ mixed >> 32).wrapping_mul(GOLDEN) }
    }

    /// The words from `offset`, a multiple of 8, on.
    #[inline]
    fn words(self, offset: usize) -> impl FnMut() -> [u8; 8] {
        let (first, stride, mask) = match self.pattern {
            // No byte is zero, so that clearing one always shows.
            Pattern::Random => (self.seed, GOLDEN, EVERY_BYTE),
            Pattern::Zeros => (0, 0, 0),
            Pattern::Ones => (0, 0, u64::MAX),
            Pattern::EvenBits => (0, 0, 0x55 * EVERY_BYTE),
            Pattern::OddBits => (0, 0, 0xaa * EVERY_BYTE),
            Pattern::WalkingBit => (0, 0, 0x8040_2010_0804_0201),
        };
        let mut next = first.wrapping_add(stride.wrapping_mul(offset as u64 / 8));
        move || {
            let word = next | mask;
            next = next.wrapping_add(stride);
            word.to_le_bytes()
        }
    }

    /// `bytes` lie at `offset` in their block.
    #[inline(always)]
    pub fn fill(self, bytes: &mut [u8], offset: usize) {
        let mut next = self.words(offset);
        let (words, rest) = bytes.as_chunks_mut();
        words.iter_mut().for_each(|word| *word = next());
        rest.iter_mut().zip(next()).for_each(|(byte, value)| *byte = value);
    }

    #[inline(always)]
    pub fn compare(self, bytes: &[u8], offset: usize) -> Option<Difference> {
        let mut next = self.words(offset);
        let (words, rest) = bytes.as_chunks();
        let wrong =
            words.iter().fold(0, |wrong, word| wrong | (u64::from_le_bytes(*word) ^ u64::from_le_bytes(next())));
        if wrong == 0 && rest.iter().zip(next()).all(|(&byte, value)| byte == value) {
            return None;
        }
        self.locate(bytes, offset)
    }

    #[cold]
    fn locate(self, bytes: &[u8], offset: usize) -> Option<Difference> {
        let pairs = std::iter::repeat_with(self.words(offset)).flatten().zip(bytes).zip(offset..);
        pairs
            .map(|((expected, &seen), offset)| Difference { offset, expected, seen })
            .find(|byte| byte.expected != byte.seen)
    }
}

/// The parts of a block, past its first `whole` bytes, that hold contents: samples that thin out, and the tail.
/// A program may reserve gigabytes that it never touches, and a replay must not need more memory than it did.
pub fn samples(size: usize, whole: usize) -> impl Iterator<Item = Range<usize>> {
    let (tail_bytes, samples_per_doubling) = ((whole / 64).max(256), (whole >> 14).max(1));
    let tail = size.saturating_sub(tail_bytes).max(whole) / 8 * 8;
    let step = move |offset: usize| match whole {
        ..=SPARSE_BYTES => offset.saturating_mul(15),
        _ => ((1 << offset.ilog2()) / samples_per_doubling).max(SAMPLE_BYTES),
    };
    let starts = std::iter::successors(Some(whole), move |&offset| Some(offset + step(offset)));
    starts
        .take_while(move |&start| start + SAMPLE_BYTES <= tail)
        .map(|start| start..start + SAMPLE_BYTES)
        .chain(std::iter::once(tail..size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_contents_is_pinned() {
        let mut bytes = [0; 11];
        Payload::new(Pattern::Random, 0, 1, 0).fill(&mut bytes, 0);
        assert_eq!(hex::encode(bytes), "1dc7b905b99f17ab314303");
    }

    #[test]
    fn what_a_sparse_check_sees_a_denser_one_sees_too() {
        for size in [2049, 8191, 8300, 8600, 200_000, 3 << 20, 1 << 30] {
            let dense: Vec<_> = samples(size, 2048).chain(std::iter::once(0..2048)).collect();
            let is_seen = |byte: usize| dense.iter().any(|part| part.contains(&byte));
            assert!(samples(size, SPARSE_BYTES).flatten().all(is_seen), "{size}");
            assert!(samples(size, SPARSE_BYTES).count() <= 7);
        }
    }

    #[test]
    fn a_change_to_any_byte_is_located() {
        let payload = Payload::new(Pattern::Random, 7, 3, 0);
        let mut block = [0; 77];
        payload.fill(&mut block, 0);
        assert_eq!(payload.compare(&block[16..], 16), None);
        for offset in 0..block.len() {
            let mut damaged = block;
            damaged[offset] = 0;
            assert_eq!(payload.compare(&damaged, 0), Some(Difference { offset, expected: block[offset], seen: 0 }));
        }
    }
}
