//! Measures a candidate's heap from outside, in whatever kind of mapping it lies.

use lma_sys::{MAPPING_NAME, PAGE};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

/// Going through all mappings is slow, so it is done again only when the shared pages have changed by this many.
const NOTABLE_PAGES: u64 = 128;
/// The size of a page table's entry. Address space that is never touched counts by these.
const ENTRY_BYTES: u64 = 8;

#[derive(Default)]
pub struct HeapMeter {
    /// At the latest look at the mappings: all shared pages, and the candidate's bytes among them.
    shared: Option<(u64, u64)>,
}

impl HeapMeter {
    pub fn read(&mut self, worker: &Process) -> Option<u64> {
        let pages = worker.statm().ok()?;
        let (_, shared_bytes) = match self.shared.filter(|known| known.0.abs_diff(pages.shared) < NOTABLE_PAGES) {
            Some(known) => known,
            None => *self
                .shared
                .insert((pages.shared, lma_sys::measured_mappings(worker)?.iter().map(candidates_shared_bytes).sum())),
        };
        Some(pages.resident.saturating_sub(pages.shared) * PAGE as u64 + shared_bytes + pages.size * ENTRY_BYTES)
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

/// The pages of a file or of shared memory that can be written, and that are not the lab's.
fn candidates_shared_bytes(map: &MemoryMap) -> u64 {
    let is_labs = matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with(&format!("/memfd:{MAPPING_NAME}")));
    if is_labs || !map.perms.contains(MMPermissions::WRITE) {
        0
    } else {
        bytes(map, "Rss").saturating_sub(bytes(map, "Anonymous"))
    }
}
