//! Measures a candidate's heap from outside, in whatever kind of mapping it lies.

use lma_sys::{MAPPING_NAME, PAGE};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

/// Going through all mappings is slow, so it is done again only when the shared pages have changed by this many.
const NOTABLE_PAGES: u64 = 128;
/// The same for address space, of which this much counts as 64 KiB.
const NOTABLE_ADDRESS_PAGES: u64 = 8192;
/// About 4,000 of the model's mappings.
const CROWDED_BYTES: u64 = 64 << 30;
/// The size of a page table's entry. Address space that is never touched counts by these.
const ENTRY_BYTES: u64 = 8;

#[derive(Default)]
pub struct HeapMeter {
    /// At the latest look at the mappings: all shared pages, and the candidate's bytes among them.
    shared: Option<(u64, u64)>,
    /// The same for all pages of address space, and the lab's among them. Its model grows with each new range of addresses.
    mapped: Option<(u64, u64)>,
}

impl HeapMeter {
    /// Whether the model had so many mappings at the latest reading that a few times as many would meet the kernel's limit.
    pub fn is_crowded(&self) -> bool {
        self.mapped.is_some_and(|(_, labs_pages)| labs_pages * PAGE as u64 > CROWDED_BYTES)
    }

    pub fn read(&mut self, worker: &Process) -> Option<u64> {
        let pages = worker.statm().ok()?;
        let (_, shared_bytes) = match self.shared.filter(|known| known.0.abs_diff(pages.shared) < NOTABLE_PAGES) {
            Some(known) => known,
            None => *self
                .shared
                .insert((pages.shared, lma_sys::measured_mappings(worker)?.iter().map(candidates_shared_bytes).sum())),
        };
        let (_, labs_pages) = match self.mapped.filter(|known| known.0.abs_diff(pages.size) < NOTABLE_ADDRESS_PAGES) {
            Some(known) => known,
            None => {
                let maps = lma_sys::mappings(worker)?;
                let bytes: u64 = maps.iter().filter(|map| is_labs(map)).map(|map| map.address.1 - map.address.0).sum();
                *self.mapped.insert((pages.size, bytes / PAGE as u64))
            }
        };
        let page_tables = pages.size.saturating_sub(labs_pages) * ENTRY_BYTES;
        Some(pages.resident.saturating_sub(pages.shared) * PAGE as u64 + shared_bytes + page_tables)
    }
}

/// The same without the address space, and exact where the kernel's totals lag behind by many pages.
pub fn resident_bytes(worker: &Process) -> Option<u64> {
    let of = |map: &MemoryMap| {
        (bytes(map, "Anonymous") + bytes(map, "Swap")).saturating_sub(bytes(map, "LazyFree"))
            + candidates_shared_bytes(map)
    };
    Some(lma_sys::measured_mappings(worker)?.iter().map(of).sum())
}

fn bytes(map: &MemoryMap, field: &str) -> u64 {
    map.extension.map.get(field).copied().unwrap_or(0)
}

fn is_labs(map: &MemoryMap) -> bool {
    matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with(&format!("/memfd:{MAPPING_NAME}")))
}

/// The pages of a file or of shared memory that can be written, and that are not the lab's.
fn candidates_shared_bytes(map: &MemoryMap) -> u64 {
    if is_labs(map) || !map.perms.contains(MMPermissions::WRITE) {
        0
    } else {
        bytes(map, "Rss").saturating_sub(bytes(map, "Anonymous"))
    }
}
