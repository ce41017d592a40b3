//! Makes each call, and keeps the model of the heap beside it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lma_candidate::calls::{Reply, Values};
use lma_candidate::{Candidate, ReallocZero, Request, Role, Value};
use lma_oracle::heap::{Block, Cell, Depth, Novelty};
use lma_oracle::rules::{self, ADDRESS_SPACE, Answer, ERRNO_BEFORE};
use lma_oracle::{Finding, Kind, Payload};
use lma_sys::prefetch;
use lmatrace::Pattern;

use super::Checker;
use crate::protocol::batch::LONGEST_SLEEP_MICROS;
use crate::protocol::batch::{Action, Detail, Step};
use crate::protocol::message::Report;
use crate::protocol::shared::{Progress, View};
use crate::worker;

/// After faults have ended, a request up to this size must be served. A larger one may fail, since a heap that was set
/// up while memory was short can stay smaller.
const MODEST_BYTES: u64 = 16 << 20;
/// A longer batch is freed in parts.
const BATCH_FREES: usize = 256;
/// The first round of a cycle has checked the start of each block in full. Thousands more like that would take minutes.
const REPEATED_WHOLE_BYTES: usize = 4 << 10;

/// Executes the steps of one run, and checks each against the model of the heap.
pub struct Interpreter<'a> {
    pub(super) checker: &'a Checker,
    cells: &'a [Cell],
    view: View,
    progress: &'a Progress,
    depth: Depth<'static>,
    /// The address of this thread's `errno`.
    errno: *mut i32,
    index: usize,
    served: u64,
}

impl<'a> Interpreter<'a> {
    pub fn new(checker: &'a Checker, cells: &'a [Cell], view: View, progress: &'a Progress) -> Self {
        let (shared, whole) = (worker::shared(), checker.settings.options.whole as usize);
        let is_light = shared.repeats.load(Relaxed) != 0 && (whole as u64) < ADDRESS_SPACE;
        let depth = Depth {
            whole: if is_light { whole.min(REPEATED_WHOLE_BYTES) } else { whole },
            progress: &shared.heartbeats,
        };
        // SAFETY: it only gives an address.
        let errno = unsafe { libc::__errno_location() };
        Self { checker, cells, view, progress, depth, errno, index: 0, served: 0 }
    }

    /// Gives the number of requests that were served.
    pub fn play(mut self, steps: Range<usize>) -> u64 {
        self.index = steps.start;
        while self.index < steps.end {
            self.progress.mark(self.index, false);
            self.prefetch(steps.end);
            let step = self.view.steps[self.index];
            if self.checker.settings.is_observed {
                self.view.outcomes[self.index].has_begun.store(1, Relaxed);
            }
            match step.action {
                // With its action a constant, the commonest call gets code of its own.
                Action::Malloc => self.create(Step { action: Action::Malloc, ..step }),
                Action::Calloc | Action::Aligned | Action::ReallocNull => self.create(step),
                Action::Realloc => self.resize(step),
                Action::Free => self.retire(self.cell(step)).iter().for_each(|block| self.free(Some(block))),
                Action::FreeNull => self.free(None),
                Action::FreeBatch => self.free_batch(steps.end),
                Action::Write => self.write(step),
                Action::Check => self.check(self.cell(step)),
                Action::CheckAll => self.cells.iter().for_each(|cell| {
                    self.depth.progress.store(self.depth.progress.load(Relaxed) + 1, Relaxed);
                    self.check(cell);
                }),
                Action::Yield if step.size == 0 => std::thread::yield_now(),
                Action::Yield => std::thread::sleep(Duration::from_micros(step.size.min(LONGEST_SLEEP_MICROS))),
                Action::Maintain => self.in_call(|| self.checker.heap.notify(Role::Maintain)),
                Action::Idle => self.idle(Duration::from_micros(step.size)),
                Action::Unload => self.unload(),
                Action::Fork => self.fork(),
                Action::Fault | Action::Limit | Action::Recover => self.inject(step),
                Action::Abuse => self.abuse(step),
                Action::Snapshot => {
                    let new = || Novelty::new().unwrap_or_else(|cause| worker::give_up(cause));
                    self.checker.seen.novelty.get_or_init(new).cycle.store(self.detail().event, Relaxed);
                }
                Action::Graph => unreachable!("an allocator is never given a collector's trace"),
                Action::Nothing | Action::FillLimit | Action::Fill | Action::Survey => {}
            }
            self.index += 1;
        }
        self.served
    }

    /// A large heap misses the cache twice for each free: for the object's cell, and then for its block.
    #[inline(always)]
    fn prefetch(&self, end: usize) {
        let cell =
            |ahead| self.cells.get(self.view.steps[..end].get(self.index + ahead).map(|it: &Step| it.cell)? as usize);
        cell(16).into_iter().flat_map(|cell| [&cell[0], &cell[5]]).for_each(|word| prefetch(word.as_ptr().addr()));
        cell(8).and_then(Block::load).inspect(|block| prefetch(block.address));
    }

    #[inline]
    pub(super) fn cell(&self, step: Step) -> &'a Cell {
        &self.cells[step.cell as usize]
    }

    #[inline]
    pub(super) fn detail(&self) -> &'static Detail {
        &self.view.details[self.index]
    }

    /// Marks the time inside the candidate, so that a crash there is told from a fault on a block that it returned.
    #[inline]
    pub(super) fn in_call<T>(&self, call: impl FnOnce() -> T) -> T {
        self.progress.mark(self.index, true);
        let result = call();
        self.progress.mark(self.index, false);
        result
    }

    /// Makes a request, or frees `old` without one, and has the rules judge the answer. Gives the new block's address,
    /// or 0, and its usable size if that is known.
    #[inline(always)]
    fn call(&self, request: Option<Request>, old: Option<&Block>) -> (u64, Option<u64>) {
        let Checker { heap, candidate: Candidate { interface, contract, .. }, .. } = self.checker;
        let role = request.map_or(Role::Free, |request| request.role);
        let function = interface.get(role).expect("the interface has chosen it");
        // SAFETY: the function is there, `old` has just been taken out of the model, and errno is this thread's.
        let (Reply { block, result, out }, errno) = self.in_call(|| unsafe {
            *self.errno = ERRNO_BEFORE;
            (heap.call(role, values(request, old)), *self.errno)
        });
        let (block, usable) = (if request.is_some() { block } else { 0 }, std::cell::Cell::new(None));
        let can_ask = block != 0
            && interface.has(Role::UsableSize)
            && block.saturating_add(request.map_or(0, |it| it.size)) < ADDRESS_SPACE;
        // SAFETY: the block is live.
        let ask =
            || self.in_call(|| unsafe { heap.call(Role::UsableSize, Values { block, ..Values::default() }).result });
        // It is asked only once, and only after the rules before it have found the block sound.
        let usable_size = || {
            usable.set(usable.get().or_else(|| can_ask.then(ask)));
            usable.get()
        };
        let keeps_align = |old: &&Block| {
            request.is_some() && (function.takes(Value::OldAlign) || contract.realloc_keeps_alignment && old.is_aligned)
        };
        let answer = Answer {
            function,
            contract,
            request,
            had_block: old.is_some(),
            kept_align: old.filter(keeps_align).map(|old| old.align),
            block,
            status: result as i32,
            out,
            errno,
            has_met_fault: worker::shared().faults_fired.load(Relaxed) > 0,
            usable_size: &usable_size,
        };
        rules::judge(&answer, |kind, breach| {
            let objects = Some(self.detail().object).filter(|&object| object != 0).into_iter().collect();
            self.report(Finding { objects, ..Finding::of_breach(kind, breach) });
        });
        (block, usable_size())
    }

    #[inline]
    pub(super) fn free(&self, block: Option<&Block>) {
        if block.is_some() || self.checker.candidate.interface.get(Role::Free).is_some_and(|it| it.takes_null) {
            self.call(None, block);
        }
    }

    #[inline(always)]
    fn request_for(&self, step: Step) -> Option<Request> {
        let Candidate { interface, contract, .. } = &self.checker.candidate;
        interface.request(step.request(self.detail()), contract)
    }

    /// Makes the request, and enters the block that it gets in the model, with the contents still to be written.
    #[inline(always)]
    fn obtain(&mut self, request: Request, old: Option<&Block>) -> Option<Block> {
        let (Checker { candidate, settings, .. }, object) = (self.checker, self.detail().object);
        let (address, usable) = Some(self.call(Some(request), old)).filter(|answer| answer.0 != 0)?;
        let fits = |bytes: u64| address.saturating_add(bytes) < ADDRESS_SPACE;
        let is_unique = candidate.contract.zero_size_unique && fits(1);
        // If a rule is ignored, the block may lie outside the address space. It is then treated as empty.
        let size = if fits(request.size) { request.size } else { 0 };
        // A detector may have been told that the bytes behind a request are out of bounds.
        let is_believed =
            |&usable: &u64| usable > size && fits(usable) && (size > 0 || is_unique) && candidate.detector.is_none();
        let block = Block {
            object,
            address: if fits(0) { address as usize } else { return None },
            size: size as usize,
            usable: usable.filter(is_believed).unwrap_or(size) as usize,
            is_unique,
            align: old.map_or(request.align.max(1), |old| old.align),
            is_aligned: old.map_or(request.role.call() == Role::AlignedAlloc.call(), |old| old.is_aligned),
            payload: old.map_or_else(|| Payload::new(Pattern::Random, settings.seed, object, 0), |old| old.payload),
        };
        self.claim(&block, old.map(|_| "realloc"));
        self.served += 1;
        self.checker.seen.novelty.get().inspect(|novelty| novelty.note(block.address));
        if settings.is_observed {
            self.view.outcomes[self.index].address.store(address, Relaxed);
            self.view.outcomes[self.index].usable.store(block.usable as u64, Relaxed);
        }
        if block.size > settings.options.whole as usize {
            self.checker.seen.sampled.fetch_add(1, Relaxed);
        }
        Some(block)
    }

    #[inline(always)]
    fn create(&mut self, step: Step) {
        let Some(request) = self.request_for(step) else { return self.refused(step) };
        let Some(block) = self.obtain(request, None) else { return self.refused(step) };
        if request.role == Role::Calloc {
            self.expect_contents(&Block { payload: Payload::ZEROS, ..block }, block.size, Kind::CallocNotZero);
        }
        self.fill(&block);
        if step.failed && self.view.steps[self.index].action != Action::Realloc {
            self.checker.shadow.release(block.claimed(), self.view.has_one_thread);
            self.free(Some(&block));
        } else {
            block.store(self.cell(step));
        }
    }

    fn resize(&mut self, step: Step) {
        let cell = self.cell(step);
        // The object has no block if its allocation was refused.
        if Block::load(cell).is_none() {
            return self.create(Step { action: Action::ReallocNull, ..step });
        }
        let Some(request) = self.request_for(step) else { return self.refused(step) };
        if request.emulates.is_some() {
            // The lab's own copy could show nothing about the candidate, so the new block is simply filled.
            let Some(block) = self.obtain(request, None) else { return self.refused(step) };
            self.fill(&block);
            self.free(self.retire(cell).as_ref());
            return block.store(cell);
        }
        let Some(old) = self.retire(cell) else { return };
        if let Some(block) = self.obtain(request, Some(&old)) {
            let kept = old.size.min(block.size);
            self.expect_contents(&Block { address: block.address, ..old }, kept, Kind::ReallocLostContents);
            self.fill(&block);
            block.store(cell);
        } else if request.size > 0 || self.checker.candidate.contract.realloc_zero == ReallocZero::Keeps {
            self.claim(&old, Some("realloc"));
            self.expect_contents(&old, old.usable, Kind::FailedReallocDamagedBlock);
            old.store(cell);
            self.refused(step);
        }
    }

    fn free_batch(&mut self, end: usize) {
        let (mut addresses, mut count) = ([0; BATCH_FREES], 0);
        let is_own = self.checker.candidate.interface.has(Role::FreeBatch);
        loop {
            match self.retire(self.cell(self.view.steps[self.index])) {
                Some(block) if is_own => (addresses[count], count) = (block.address, count + 1),
                block => block.iter().for_each(|block| self.free(Some(block))),
            }
            let is_last = self.index + 1 == end || self.view.steps[self.index + 1].action != Action::FreeBatch;
            if count == BATCH_FREES || is_last {
                let values = Values { count: count as u64, block: addresses.as_ptr() as u64, ..Values::default() };
                // SAFETY: the blocks were live until just now.
                is_own.then(|| self.in_call(|| unsafe { self.checker.heap.call(Role::FreeBatch, values) }));
                return;
            }
            self.index += 1;
        }
    }

    fn write(&self, step: Step) {
        let (Some(block), Some(pattern)) = (Block::load(self.cell(step)), Pattern::from_repr(step.choice)) else {
            return;
        };
        self.check(self.cell(step));
        let seed = self.detail().operands[0];
        let block = Block { payload: Payload::new(pattern, self.checker.settings.seed, block.object, seed), ..block };
        self.fill(&block);
        block.store(self.cell(step));
    }

    /// Writes a block's contents. A repeated cycle checks fewer bytes, but touches the same pages so that a leaked
    /// block is just as resident.
    #[inline(always)]
    fn fill(&self, block: &Block) {
        if block.size > self.depth.whole {
            block.touch(self.depth.whole..self.checker.settings.options.whole as usize);
        }
        block.fill(self.depth);
    }

    fn check(&self, cell: &Cell) {
        Block::load(cell).inspect(|block| self.expect_contents(block, block.usable, Kind::Corruption));
    }

    /// Takes a block out of the model. That comes before the call, after which another thread may get its address.
    #[inline(always)]
    pub(super) fn retire(&self, cell: &Cell) -> Option<Block> {
        let block = Block::take(cell)?;
        self.expect_contents(&block, block.usable, Kind::Corruption);
        self.checker.shadow.release(block.claimed(), self.view.has_one_thread);
        Some(block)
    }

    fn refused(&self, step: Step) {
        // Null is a successful answer to a request for nothing.
        if !step.failed && step.size > 0 {
            self.checker.seen.refused.fetch_add(1, Relaxed);
            self.checker.seen.latest_refusal.store(self.detail().event, Relaxed);
            worker::faults::note_refusal();
            if self.checker.seen.has_recovered.load(Relaxed) && step.size <= MODEST_BYTES {
                self.checker.seen.refused_after_recovery.get_or_init(|| self.detail().event);
            }
        }
    }

    #[inline(always)]
    fn claim(&self, block: &Block, place: Option<&str>) {
        if !self.checker.shadow.claim(block.claimed(), self.view.has_one_thread) {
            self.report(block.overlapping(self.cells, place));
        }
    }

    #[inline(always)]
    fn expect_contents(&self, block: &Block, end: usize, kind: Kind) {
        if let Some(byte) = block.compare(self.depth, end) {
            self.report(block.changed(kind, byte, end));
        }
    }

    /// Ends the worker, unless this oracle is switched off.
    #[cold]
    pub(super) fn report(&self, finding: Finding) {
        if !finding.is_among(&self.checker.settings.options.ignored) {
            worker::conclude(&Report::Found(Box::new(Finding { event: Some(self.detail().event), ..finding })));
        }
    }
}

#[inline(always)]
pub fn values(request: Option<Request>, old: Option<&Block>) -> Values {
    let ([count, size], align) = request.map_or(([0; 2], 0), |request| (request.factors, request.align));
    let (block, old_size, old_align) = old.map_or((0, 0, 1), |old| (old.address as u64, old.size as u64, old.align));
    Values { size, count, align, block, old_size, old_align }
}
