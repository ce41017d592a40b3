//! Counts how often a steady cycle gets an address that it has not had before.
//!
//! A leak makes the addresses of a steady cycle wander long before the heap has used up its idle memory and grows.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lma_sys::Mapping;

use crate::rules::ADDRESS_SPACE;

const BITS: u32 = 19;
/// An allocator that maps at ever new addresses, as mimalloc does, fills its own map of them until they wrap around. That
/// is no leak, so it may take this much for each range of this size.
const RANGE_BYTES: usize = 128 << 20;
const MAP_BYTES_PER_RANGE: u64 = 32 << 10;

/// A bit for each hashed pair of cycle and address. A clash only makes the count a little low.
pub struct Novelty {
    seen: Mapping<AtomicU64>,
    count: AtomicU64,
    /// A bit for each range in which a block has begun, and how many are set.
    ranges: (Mapping<AtomicU64>, AtomicU64),
    /// The latest snapshot, which names the cycle.
    pub cycle: AtomicU64,
}

impl Novelty {
    pub fn new() -> io::Result<Self> {
        let (count, cycle) = Default::default();
        let ranges = (Mapping::new(ADDRESS_SPACE as usize / RANGE_BYTES / 64)?, AtomicU64::new(0));
        Ok(Self { seen: Mapping::new(1 << BITS >> 6)?, count, ranges, cycle })
    }

    pub fn note(&self, address: usize) {
        let bit = (address as u64 ^ self.cycle.load(Relaxed) << 47).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS);
        set(&self.seen, bit as usize, &self.count);
        set(&self.ranges.0, address / RANGE_BYTES, &self.ranges.1);
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// How much of the heap the allocator's map of these addresses may explain.
    pub fn map_bytes(&self) -> u64 {
        self.ranges.1.load(Relaxed) * MAP_BYTES_PER_RANGE
    }
}

fn set(bits: &[AtomicU64], bit: usize, count: &AtomicU64) {
    let (word, mask) = (&bits[bit / 64], 1 << (bit % 64));
    if word.load(Relaxed) & mask == 0 {
        word.fetch_or(mask, Relaxed);
        count.fetch_add(1, Relaxed);
    }
}
