//! Executes steps on an allocator, and has the oracles judge each answer.

mod described;
mod lifetime;
mod risky;
mod steps;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock, RwLock};

use lma_candidate::calls::Heap;
use lma_candidate::{Candidate, DefaultHeap, Does, Role};
use lma_oracle::heap::{Block, Cell, Novelty, Shadow};
use lma_sys::Mapping;

use super::Executor;
use crate::protocol::message::{Check, Tally};
use crate::protocol::shared::{Progress, View};

pub struct Checker {
    heap: Heap,
    candidate: &'static Candidate,
    settings: Check,
    described: described::Described,
    shadow: Shadow,
    /// Written only between batches, so readers never wait.
    cells: RwLock<Mapping<Cell>>,
    resident_at_start: u64,
    seen: Seen,
}

/// What has happened so far, on all threads.
#[derive(Default)]
struct Seen {
    served: AtomicU64,
    refused: AtomicU64,
    sampled: AtomicU64,
    surveyed_bytes: AtomicU64,
    latest_refusal: AtomicU64,
    /// Faults have fired and ended.
    has_recovered: AtomicBool,
    refused_after_recovery: OnceLock<u64>,
    unexplained_null: OnceLock<u64>,
    /// Made at the first snapshot.
    novelty: OnceLock<Novelty>,
}

/// An empty model that a snapshot holds, so that no job has to map one.
static SPARE_MODEL: Mutex<Option<(Shadow, Mapping<Cell>)>> = Mutex::new(None);

fn take_model() -> io::Result<(Shadow, Mapping<Cell>)> {
    let spare = SPARE_MODEL.lock().expect("a panic ends the worker").take();
    spare.map_or_else(|| Ok((Shadow::new()?, Mapping::new(1 << 16)?)), Ok)
}

pub fn prepare_model() {
    let model = take_model().ok();
    *SPARE_MODEL.lock().expect("a panic ends the worker") = model;
}

impl Checker {
    pub fn new(heap: Heap, candidate: &'static Candidate, settings: Check, base: usize) -> io::Result<Self> {
        let (shadow, cells) = take_model().map(|(shadow, cells)| (shadow, RwLock::new(cells)))?;
        super::faults::redirect(base, &settings.imports)?;
        shift_layout(settings.options.shift)?;
        let resident_at_start = peak_resident_bytes();
        let described = described::Described::new(candidate);
        Ok(Self { heap, described, candidate, settings, shadow, cells, resident_at_start, seen: Seen::default() })
    }
}

fn shift_layout(shift: u8) -> io::Result<()> {
    for step in 0..usize::from(shift) * 5 {
        // SAFETY: the block is never used.
        std::hint::black_box(unsafe { libc::malloc(24 + step % 8 * 16) });
    }
    (0..shift).try_for_each(|_| Mapping::<AtomicU64>::new(1).map(|mapping| _ = mapping.leak()))
}

fn peak_resident_bytes() -> u64 {
    super::resource_usage(libc::RUSAGE_SELF).ru_maxrss as u64 * 1024
}

impl Executor for Checker {
    fn attach_thread(&self) {
        // Otherwise the first step does that, once the allocator has its region.
        if self.heap.has_started() && !super::unloading::is_unloaded() {
            self.heap.notify(Role::ThreadInit);
        }
    }

    fn detach_thread(&self) {
        if super::unloading::is_unloaded() {
            return;
        }
        if self.described.default_heap == DefaultHeap::OfThread {
            let is_left = self.heap.default_heap() == 0 || self.candidate.description.first(Does::HeapDelete).is_none();
            self.described.abandoned.fetch_add(is_left.into(), Relaxed);
        }
        self.heap.notify(Role::ThreadDone);
    }

    fn reserve(&self, count: usize) -> io::Result<()> {
        let mut cells = self.cells.write().expect("a panic ends the worker");
        if count > cells.len() {
            let larger = Mapping::<Cell>::new(count * 4)?;
            let live = cells.iter().zip(larger.iter()).filter_map(|(old, new)| Some((Block::load(old)?, new)));
            live.for_each(|(block, cell)| block.store(cell));
            // The first cells may be a part of a snapshot, which must stay mapped.
            std::mem::replace(&mut *cells, larger).leak();
        }
        Ok(())
    }

    fn execute(&self, view: View, steps: Range<usize>, progress: &Progress) {
        let cells = self.cells.read().expect("a panic ends the worker");
        let served = steps::Interpreter::new(self, &cells[..view.cells], view, progress).play(steps);
        self.seen.served.fetch_add(served, Relaxed);
    }

    fn tally(&self) -> Tally {
        Tally {
            served: self.seen.served.load(Relaxed),
            refused: self.seen.refused.load(Relaxed),
            sampled: self.seen.sampled.load(Relaxed),
            surveyed_bytes: self.seen.surveyed_bytes.load(Relaxed),
            latest_refusal: self.seen.latest_refusal.load(Relaxed),
            refused_after_recovery: self.seen.refused_after_recovery.get().copied(),
            unexplained_null: self.seen.unexplained_null.get().copied(),
            peak_bytes: peak_resident_bytes().saturating_sub(self.resident_at_start),
            novel_addresses: self.seen.novelty.get().map_or(0, Novelty::count),
            address_map_bytes: self.seen.novelty.get().map_or(0, Novelty::map_bytes),
            abandoned: self.described.abandoned.load(Relaxed),
            ..Tally::default()
        }
    }
}
