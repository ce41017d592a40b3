//! Makes each call, and judges what comes back.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lmatrace::{ObjectId, Pattern};

use super::Checker;
use super::block::{Block, Cell};
use super::novelty::Novelty;
use super::payload::Payload;
use super::shadow::ADDRESS_SPACE;
use crate::batch::{Action, Detail, Step};
use crate::board::{Progress, View};
use crate::candidate::ReallocZero;
use crate::heap::{Address, Heap};
use crate::images::LONGEST_SLEEP_MICROS;
use crate::message::Report;
use crate::{Finding, Kind, worker};

/// Overlap is looked for in this much of a block, since the model's cost grows with the size.
const MAX_EXTENT: usize = 1 << 36;
/// A heap that was set up while memory was short may be smaller for good, but not this small.
const MODEST_BYTES: u64 = 16 << 20;
/// A longer batch is freed in parts.
const BATCH_FREES: usize = 256;
/// The first round of a cycle has checked its blocks in full. Thousands more like that would take minutes.
const REPEATED_WHOLE_BYTES: usize = 4 << 10;

/// Plays one run.
pub struct Player<'a> {
    pub(super) checker: &'a Checker,
    cells: &'a [Cell],
    view: View,
    progress: &'a Progress,
    /// How much of a block holds contents throughout.
    whole: usize,
    index: usize,
    served: u64,
}

impl<'a> Player<'a> {
    pub fn new(checker: &'a Checker, cells: &'a [Cell], view: View, progress: &'a Progress) -> Self {
        let most = if worker::board().repeats.load(Relaxed) == 0 { usize::MAX } else { REPEATED_WHOLE_BYTES };
        Self { checker, cells, view, progress, whole: checker.settings.whole.min(most), index: 0, served: 0 }
    }

    /// A cycle's later rounds still use the same pages as its first, or less of a leak would be resident.
    #[inline]
    fn fill(&self, block: &Block) {
        if block.size > self.whole {
            block.touch(self.whole..self.checker.settings.whole);
        }
        block.fill(self.whole);
    }

    /// Gives the number of requests that were served.
    pub fn play(mut self, steps: Range<usize>) -> u64 {
        self.index = steps.start;
        while self.index < steps.end {
            self.progress.mark(self.index, false);
            let step = self.view.steps[self.index];
            if self.checker.settings.is_observed {
                self.view.outcomes[self.index].has_begun.store(1, Relaxed);
            }
            match step.action {
                Action::Malloc | Action::Calloc | Action::Aligned | Action::ReallocNull => self.create(step),
                Action::Realloc => self.resize(step),
                Action::Free => {
                    if let Some(block) = self.retire(step) {
                        self.free(block.address as Address);
                    }
                }
                Action::FreeNull => self.free(null_mut()),
                Action::FreeBatch => self.free_batch(steps.end),
                Action::Write => self.write(step),
                Action::Check => self.check(self.cell(step)),
                Action::CheckAll => self.cells.iter().for_each(|cell| self.check(cell)),
                Action::Yield if step.size == 0 => std::thread::yield_now(),
                Action::Yield => std::thread::sleep(Duration::from_micros(step.size.min(LONGEST_SLEEP_MICROS))),
                Action::Maintain => self.call(|heap| heap.notify(|heap| heap.maintain)),
                Action::Fork => self.fork(),
                Action::Fault | Action::Limit | Action::Recover => self.inject(step),
                Action::Abuse => self.abuse(step),
                Action::Snapshot => {
                    let novelty = self
                        .checker
                        .novelty
                        .get_or_init(|| Novelty::new().unwrap_or_else(|cause| worker::give_up(cause)));
                    novelty.cycle.store(self.detail().event, Relaxed);
                }
                Action::Graph => unreachable!("an allocator is never given a collector's trace"),
                Action::Nothing => {}
            }
            self.index += 1;
        }
        self.served
    }

    #[inline]
    fn cell(&self, step: Step) -> &'a Cell {
        &self.cells[step.cell as usize]
    }

    #[inline]
    pub(super) fn detail(&self) -> &'static Detail {
        &self.view.details[self.index]
    }

    /// Marks the time inside the candidate, so that a crash there is told from a fault on a block that it returned.
    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(&Heap) -> T) -> T {
        self.progress.mark(self.index, true);
        let result = call(&self.checker.heap);
        self.progress.mark(self.index, false);
        result
    }

    #[inline]
    pub(super) fn free(&self, address: Address) {
        // SAFETY: callers pass null, or a block that they have taken out of the model.
        self.call(|heap| unsafe { (heap.free)(address) });
    }

    #[inline]
    fn create(&mut self, step: Step) {
        let Checker { heap, contract, settings, .. } = self.checker;
        let detail = self.detail();
        let (mut action, mut size, mut align) = (step.action, step.size as usize, 1);
        if action == Action::Aligned && heap.aligns() {
            align = 1 << step.choice;
        } else if action == Action::Aligned {
            (action, size) = (Action::Malloc, size.saturating_add((1 << step.choice) - 1));
        }
        if !contract.admits(size as u64, align) {
            return self.refused(step);
        }
        let address = self.call(|heap| match action {
            Action::Malloc => heap.allocate(size),
            Action::Calloc => heap.allocate_zeroed(detail.operands[0] as usize, detail.operands[1] as usize),
            Action::Aligned => heap.allocate_aligned(size, align as usize, step.via),
            // SAFETY: null is a valid block to resize.
            _ => unsafe { heap.resize(null_mut(), 0, size) },
        });
        if address.is_null() {
            return self.refused(step);
        }

        let payload = Payload::new(Pattern::Random, settings.seed, detail.object, 0);
        let mut block = Block { object: detail.object, address: address as usize, size, extent: 0, align, payload };
        self.admit(
            &mut block,
            action,
            if action == Action::Aligned { align } else { contract.natural_align(size as u64) },
        );
        if action == Action::Calloc {
            self.expect_contents(&Block { payload: Payload::ZEROS, ..block }, size, Kind::CallocNotZero);
        }
        self.fill(&block);
        if step.failed {
            self.checker.shadow.release(block.claimed());
            self.free(address);
        } else {
            block.store(self.cell(step));
        }
    }

    fn resize(&mut self, step: Step) {
        let Checker { heap, contract, .. } = self.checker;
        let size = step.size as usize;
        if !contract.admits(step.size, 1) {
            return self.refused(step);
        }
        // The object has no block if its allocation was refused.
        let Some(old) = self.retire(step) else { return self.create(Step { action: Action::ReallocNull, ..step }) };
        // SAFETY: the block was live until just now.
        let address = self.call(|heap| unsafe { heap.resize(old.address as Address, old.size, size) });
        if address.is_null() {
            if size == 0 && heap.realloc.is_some() && contract.realloc_zero != ReallocZero::Keeps {
                return;
            }
            self.claim(&old, Action::Realloc);
            self.expect_contents(&old, old.size, Kind::FailedReallocDamagedBlock);
            old.store(self.cell(step));
            return self.refused(step);
        }

        let mut block = Block { address: address as usize, size, ..old };
        let keeps_alignment = contract.realloc_keeps_alignment && heap.realloc.is_some() && old.align > 1;
        self.admit(
            &mut block,
            Action::Realloc,
            if keeps_alignment { old.align } else { contract.natural_align(step.size) },
        );
        self.expect_contents(&Block { size: old.size, ..block }, size, Kind::ReallocLostContents);
        self.fill(&block);
        block.store(self.cell(step));
    }

    fn free_batch(&mut self, end: usize) {
        let (mut addresses, mut count) = ([null_mut(); BATCH_FREES], 0);
        loop {
            if let Some(block) = self.retire(self.view.steps[self.index]) {
                addresses[count] = block.address as Address;
                count += 1;
            }
            if count == BATCH_FREES
                || self.index + 1 == end
                || self.view.steps[self.index + 1].action != Action::FreeBatch
            {
                // SAFETY: the blocks were live until just now.
                return self.call(|heap| unsafe { heap.release_all(&addresses[..count]) });
            }
            self.index += 1;
        }
    }

    fn write(&self, step: Step) {
        let (Some(block), Some(pattern)) = (Block::load(self.cell(step)), Pattern::from_repr(step.choice)) else {
            return;
        };
        self.expect_contents(&block, block.size, Kind::Corruption);
        let seed = self.detail().operands[0];
        let block = Block { payload: Payload::new(pattern, self.checker.settings.seed, block.object, seed), ..block };
        self.fill(&block);
        block.store(self.cell(step));
    }

    fn check(&self, cell: &Cell) {
        if let Some(block) = Block::load(cell) {
            self.expect_contents(&block, block.size, Kind::Corruption);
        }
    }

    /// Takes a block out of the model. That comes before the call, after which another thread may get its address.
    #[inline]
    pub(super) fn retire(&self, step: Step) -> Option<Block> {
        let block = Block::take(self.cell(step))?;
        self.expect_contents(&block, block.size, Kind::Corruption);
        self.checker.shadow.release(block.claimed());
        Some(block)
    }

    fn refused(&self, step: Step) {
        // Null is a successful answer to a request for nothing.
        if !step.failed && step.size > 0 {
            self.checker.refused.fetch_add(1, Relaxed);
            self.checker.latest_refusal.store(self.detail().event, Relaxed);
            worker::faults::note_refusal();
            if self.checker.has_recovered.load(Relaxed) && step.size <= MODEST_BYTES {
                self.checker.refused_after_recovery.get_or_init(|| self.detail().event);
            }
        }
    }

    /// Judges a block that the candidate has just returned, and enters it in the model.
    #[inline]
    fn admit(&mut self, block: &mut Block, action: Action, align: u64) {
        let Block { address, size, object, .. } = *block;
        let (call, checker) = (Some(action.call()), self.checker);
        if address.saturating_add(size) >= ADDRESS_SPACE {
            let (kind, expected) = match size {
                ADDRESS_SPACE.. => (Kind::ImpossibleSize, "null, since no address space holds that much"),
                _ => (Kind::UnusableMemory, "null, or a block inside the address space"),
            };
            self.report(&[object], Finding::new(kind, call, expected, format!("the address {address:#x}")));
            // With that oracle off, what is left is a block that cannot be used.
            return (block.size, block.extent) = (0, 0);
        }
        if address as u64 & (align - 1) != 0 {
            let seen = format!("{address:#x}, which is aligned only to {}", 1u64 << address.trailing_zeros());
            self.report(
                &[object],
                Finding::new(Kind::Misaligned, call, format!("an address aligned to {align}"), seen),
            );
        }
        let mut extent = size;
        if let Some(usable_size) = checker.heap.usable_size {
            // SAFETY: the block is live.
            let usable = self.call(|_| unsafe { usable_size(address as Address) });
            if usable < size || usable >= ADDRESS_SPACE - address {
                let expected = format!("a usable size of at least {size}, inside the address space");
                self.report(&[object], Finding::new(Kind::UsableSize, None, expected, usable.to_string()));
            } else {
                extent = usable;
            }
        }
        block.extent = extent.clamp(checker.contract.zero_size_unique.into(), MAX_EXTENT);
        if size == 0 && !checker.contract.zero_size_unique {
            block.extent = 0;
        }
        self.claim(block, action);
        self.served += 1;
        if let Some(novelty) = checker.novelty.get() {
            novelty.note(address);
        }
        if checker.settings.is_observed {
            self.view.outcomes[self.index].address.store(address as u64, Relaxed);
            self.view.outcomes[self.index].usable.store(extent as u64, Relaxed);
        }
        if size > checker.settings.whole {
            checker.sampled.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    fn claim(&self, block: &Block, action: Action) {
        if !self.checker.shadow.claim(block.claimed()) {
            self.report_overlap(block, action);
        }
    }

    #[cold]
    fn report_overlap(&self, block: &Block, action: Action) {
        let describe = |block: &Block| {
            let slack =
                if block.extent > block.size.max(1) { format!(", {} usable", block.extent) } else { String::new() };
            format!("o{} at {:#x} ({} bytes{slack})", block.object, block.address, block.size)
        };
        let overlaps = |other: &Block| other.address < block.claimed().end && block.address < other.claimed().end;
        let other = self.cells.iter().filter_map(Block::load).find(overlaps);
        let seen = format!(
            "{} overlaps {}",
            describe(block),
            other.as_ref().map_or("a block of another thread".into(), describe)
        );
        let place = (action == Action::Realloc).then_some("realloc");
        let objects: Vec<_> = [*block].into_iter().chain(other).map(|block| block.object).collect();
        self.report(&objects, Finding::new(Kind::Overlap, place, "a block apart from every live one", seen));
    }

    #[inline]
    fn expect_contents(&self, block: &Block, end: usize, kind: Kind) {
        if let Some(byte) = block.compare(self.whole, end) {
            let expected =
                format!("{:#04x} in byte {} of o{} ({} bytes)", byte.expected, byte.offset, block.object, block.size);
            let finding = Finding::new(kind, None, expected, format!("{:#04x}", byte.seen));
            self.report(&[block.object], Finding { first_differing_byte: Some(byte.offset as u64), ..finding });
        }
    }

    /// Ends the worker, unless this oracle is switched off.
    #[cold]
    fn report(&self, objects: &[ObjectId], finding: Finding) {
        let is_named = |name: &String| *name == finding.signature || name.parse() == Ok(finding.kind);
        if !self.checker.settings.ignored.iter().any(is_named) {
            let event = Some(self.detail().event);
            worker::conclude(&Report::Found(Box::new(Finding { event, objects: objects.to_vec(), ..finding })));
        }
    }
}
