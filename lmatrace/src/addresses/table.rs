//! What is at each address.
//!
//! A region of addresses has a branch, and neighbours in it share a leaf. Programs use them close together in time, so
//! this stays in the cache where a plain hash table misses on nearly every call.

use foldhash::HashMap;

use super::blocks::Slot;
use super::pool::Pool;

const GRANULE: u64 = 16;
const LEAF_CELLS: usize = 32;
const BRANCH_LEAVES: usize = 128;
const REGION_BYTES: u64 = GRANULE * (LEAF_CELLS * BRANCH_LEAVES) as u64;
const RECENT_REGIONS: usize = 512;
/// 2^64 over the golden ratio.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
/// Leaves without live blocks are kept, to tell a double free from an unknown one, until there are this many.
const FEWEST_LEAVES_TO_SWEEP: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    Never,
    Freed,
    Live(Slot),
}

/// An [`Occupant`] in four bytes.
#[derive(Clone, Copy)]
pub struct Cell(u32);

const FIRST_LIVE: u32 = 2;

impl From<Occupant> for Cell {
    #[inline(always)]
    fn from(occupant: Occupant) -> Self {
        Cell(match occupant {
            Occupant::Never => 0,
            Occupant::Freed => 1,
            Occupant::Live(slot) => slot + FIRST_LIVE,
        })
    }
}

impl From<Cell> for Occupant {
    #[inline(always)]
    fn from(cell: Cell) -> Self {
        match cell.0 {
            0 => Occupant::Never,
            1 => Occupant::Freed,
            code => Occupant::Live(code - FIRST_LIVE),
        }
    }
}

/// An index into `Table::leaves`. Leaf 0 stays empty, and stands in for all that are missing.
type LeafIndex = u32;
/// A cell among those of all leaves. It holds until the next sweep.
pub type Place = usize;

pub struct Table {
    regions: HashMap<u64, u32>,
    /// A cache in front of `regions`.
    recent: [(u64, u32); RECENT_REGIONS],
    branches: Pool<[LeafIndex; BRANCH_LEAVES]>,
    leaves: Pool<Leaf>,
    sweep_at: usize,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Leaf([Cell; LEAF_CELLS]);

const EMPTY_LEAF: Leaf = Leaf([Cell(0); _]);
/// No address has this key, since the bits that choose a cell are 0 in a key.
const NO_KEY: u64 = u64::MAX;

/// An address's region, its leaf there, and its cell in that. Addresses that differ below the granule get different
/// regions.
#[inline(always)]
fn split(address: u64) -> (u64, usize, usize) {
    let granule = (address % REGION_BYTES / GRANULE) as usize;
    (address & !(REGION_BYTES - GRANULE), granule / LEAF_CELLS, granule % LEAF_CELLS)
}

impl Table {
    pub fn new() -> Self {
        let mut leaves = Pool::default();
        leaves.add(EMPTY_LEAF);
        let (regions, branches) = Default::default();
        Self { regions, recent: [(NO_KEY, 0); _], branches, leaves, sweep_at: FEWEST_LEAVES_TO_SWEEP }
    }

    pub fn get(&self, address: u64) -> Occupant {
        let (key, leaf, cell) = split(address);
        let leaf = self.regions.get(&key).map_or(0, |&branch| self.branches[branch][leaf]);
        self.leaves[leaf].0[cell].into()
    }

    /// Returns what was there before.
    #[inline(always)]
    pub fn replace(&mut self, address: u64, occupant: Occupant) -> Occupant {
        self.sweep_if_due();
        let place = self.locate(address);
        std::mem::replace(self.cell(place), occupant.into()).into()
    }

    #[inline(always)]
    pub fn locate(&mut self, address: u64) -> Place {
        let (key, leaf, cell) = split(address);
        let branch = self.branch(key);
        let leaf = match self.branches[branch][leaf] {
            0 => self.add_leaf(branch, leaf),
            leaf => leaf,
        };
        leaf as usize * LEAF_CELLS + cell
    }

    #[inline(always)]
    pub fn cell(&mut self, place: Place) -> &mut Cell {
        &mut self.leaves[(place / LEAF_CELLS) as LeafIndex].0[place % LEAF_CELLS]
    }

    #[inline(always)]
    pub fn slot_or_any(&self, place: Place) -> Slot {
        self.leaves[(place / LEAF_CELLS) as LeafIndex].0[place % LEAF_CELLS].0.saturating_sub(FIRST_LIVE)
    }

    #[inline(always)]
    pub fn sweep_if_due(&mut self) {
        if self.footprint() >= self.sweep_at {
            self.sweep();
        }
    }

    #[inline(always)]
    fn branch(&mut self, key: u64) -> u32 {
        let line = (key.wrapping_mul(SCATTER) >> (u64::BITS - RECENT_REGIONS.ilog2())) as usize;
        if self.recent[line].0 != key {
            self.recent[line] = (key, self.find_or_add_branch(key));
        }
        self.recent[line].1
    }

    #[cold]
    fn find_or_add_branch(&mut self, key: u64) -> u32 {
        *self.regions.entry(key).or_insert_with(|| self.branches.add([0; _]))
    }

    #[cold]
    fn add_leaf(&mut self, branch: u32, leaf: usize) -> LeafIndex {
        let added = self.leaves.add(EMPTY_LEAF);
        self.branches[branch][leaf] = added;
        added
    }

    /// Makes memory follow the live blocks, however much address space the program runs through.
    #[cold]
    fn sweep(&mut self) {
        self.regions.retain(|_, &mut branch| {
            for leaf in self.branches[branch].iter_mut().filter(|leaf| **leaf != 0) {
                if self.leaves[*leaf].0.iter().all(|cell| cell.0 < FIRST_LIVE) {
                    self.leaves.remove(std::mem::take(leaf));
                }
            }
            let is_used = self.branches[branch].iter().any(|&leaf| leaf != 0);
            if !is_used {
                self.branches.remove(branch);
            }
            is_used
        });
        self.recent.fill((NO_KEY, 0));
        self.sweep_at = FEWEST_LEAVES_TO_SWEEP.max(2 * self.footprint());
    }

    /// In leaves.
    #[inline(always)]
    fn footprint(&self) -> usize {
        self.leaves.len() + self.branches.len() * BRANCH_LEAVES / LEAF_CELLS
    }
}
