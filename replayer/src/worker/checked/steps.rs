//! Makes each call, and keeps the model of the heap beside it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lma_candidate::calls::{Reply, Values};
use lma_candidate::{Candidate, DefaultHeap, Does, Function, ReallocZero, Request, Returns, Role, Traits, Value};
use lma_oracle::heap::{Block, Cell, Depth, Novelty};
use lma_oracle::rules::{self, ADDRESS_SPACE, Answer, ERRNO_BEFORE};
use lma_oracle::{Finding, Kind, Payload};
use lma_sys::{prefetch, resident_parts};
use lmatrace::{HeapId, Pattern};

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

/// The function that a step names, with the heap that it is called on and the marks that that has.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub function: &'a Function,
    pub heap: HeapId,
    pub handle: u64,
    pub depth: u16,
}

/// What came of a call.
pub struct Obtained {
    /// The new block's, or 0.
    address: u64,
    usable: Option<u64>,
    /// The block had to keep the alignment of the one that was resized.
    keeps_align: bool,
}

/// Executes the steps of one run, and checks each against the model of the heap.
pub struct Interpreter<'a> {
    pub(super) checker: &'a Checker,
    pub(super) cells: &'a [Cell],
    pub(super) view: View,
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
        if !self.checker.heap.has_started() {
            self.start();
        }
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
                Action::CheckAll => {
                    self.check_regions();
                    for cell in self.cells {
                        self.depth.progress.store(self.depth.progress.load(Relaxed) + 1, Relaxed);
                        self.check(cell);
                    }
                }
                Action::Call => self.named(step),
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
                Action::Survey => Block::load(self.cell(step)).iter().for_each(|block| self.survey(block)),
                Action::Nothing | Action::FillLimit | Action::Fill => {}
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
    #[inline(always)]
    pub(super) fn in_call<T>(&self, call: impl FnOnce() -> T) -> T {
        self.progress.mark(self.index, true);
        let result = call();
        self.progress.mark(self.index, false);
        result
    }

    /// Asks the allocator about a live block, if it has a function that can take it.
    #[inline(always)]
    pub(super) fn usable_size(
        &self,
        block: u64,
        traits: Traits,
        named: Option<Named<'_>>,
        is_old: bool,
    ) -> Option<u64> {
        let Checker { heap, candidate, described, .. } = self.checker;
        let mut handle = 0;
        if described.default_heap != DefaultHeap::Implicit
            && candidate.interface.get(Role::UsableSize)?.takes(Value::Heap)
        {
            // A block that was not made by this very call may be from another thread's heap.
            let is_known = !is_old || described.default_heap == DefaultHeap::OfInit;
            handle = named.filter(|it| it.heap != 0).map(|it| it.handle).or(is_known.then(|| heap.default_heap()))?;
        }
        // SAFETY: the function is there, since no block has all traits, and the block is live.
        let ask = || unsafe { heap.call(Role::UsableSize, Values { block, heap: handle, ..Values::default() }).result };
        traits.contains(described.needs[Role::UsableSize as usize]).then(|| self.in_call(ask))
    }

    /// What a block has after this request, whether that succeeds or not.
    #[inline(always)]
    fn traits_after(&self, request: Request, old: Option<&Block>, named: Option<Named<'_>>) -> Traits {
        let described = &self.checker.described;
        let traits = match (old, named) {
            (None, None) => described.gives[request.role as usize],
            (None, Some(named)) => named.function.gives(),
            (Some(old), None) => old.traits & described.keeps,
            (Some(old), Some(named)) => old.traits & named.function.keeps(),
        };
        traits.at_size(request.size)
    }

    /// Makes a request, or frees `old` without one, and has the rules judge the answer.
    #[inline(always)]
    pub(super) fn call(&self, request: Option<Request>, old: Option<&Block>, named: Option<Named<'_>>) -> Obtained {
        let Checker { heap, candidate: Candidate { interface, contract, .. }, .. } = self.checker;
        let role = request.map_or(Role::Free, |request| request.role);
        let function =
            named.map_or_else(|| interface.get(role).expect("the interface has chosen it"), |it| it.function);
        let values = Values { heap: named.map_or_else(|| heap.default_heap(), |it| it.handle), ..values(request, old) };
        // SAFETY: the function is there, `old` has just been taken out of the model, and errno is this thread's.
        let (Reply { mut block, result, out }, errno) = self.in_call(|| unsafe {
            *self.errno = ERRNO_BEFORE;
            (if named.is_some() { heap.call_described(function, values) } else { heap.call(role, values) }, *self.errno)
        });
        let is_in_place = named.is_some() && function.does == Does::Resize;
        if let Some((request, old)) = request.zip(old).filter(|_| is_in_place) {
            block = self.resized_in_place(function, request, old, (block, result));
        }
        let (block, usable) = (if request.is_some() { block } else { 0 }, std::cell::Cell::new(None));
        let asked = request.filter(|request| block != 0 && block.saturating_add(request.size) < ADDRESS_SPACE);
        let ask = || self.usable_size(block, self.traits_after(asked?, old, named), named, old.is_some());
        // It is asked only once, and only after the rules before it have found the block sound.
        let usable_size = || {
            usable.set(usable.get().or_else(ask));
            usable.get()
        };
        let keeps_align = |old: &&Block| {
            let is_promised = named.is_none() && contract.realloc_keeps_alignment && old.is_aligned;
            request.is_some() && (is_promised || function.takes(Value::OldAlign) && !function.takes(Value::Align))
        };
        let kept_align = old.filter(keeps_align).map(|old| old.align);
        let answer = Answer {
            function,
            is_named: named.is_some(),
            contract,
            request,
            had_block: old.is_some(),
            kept_align: if is_in_place { Some(1) } else { kept_align },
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
        Obtained { address: block, usable: usable_size(), keeps_align: is_in_place || kept_align.is_some() }
    }

    /// The block after a resize that must not move it, or 0 if that has failed.
    fn resized_in_place(&self, function: &Function, request: Request, old: &Block, (block, result): (u64, u64)) -> u64 {
        let address = old.address as u64;
        match function.returns {
            Some(Returns::Size) if result >= request.size => address,
            Some(Returns::Size) => 0,
            None | Some(Returns::BlockOrErrno) => {
                if block != 0 && block != address {
                    let expected = format!("null, or the same address {address:#x}");
                    let finding = Finding::new(Kind::MovedBlock, None, expected, format!("{block:#x}"));
                    self.report(Finding {
                        objects: vec![old.object],
                        ..finding.asserting("has_stayed(block, {object})")
                    });
                }
                block
            }
            _ if function.has_failed(result) => 0,
            _ => address,
        }
    }

    #[inline]
    pub(super) fn free(&self, block: Option<&Block>) {
        let Checker { candidate, described, heap, .. } = self.checker;
        let takes_null = |it: &Function| it.takes_null && (!it.takes(Value::Heap) || heap.default_heap() != 0);
        match block {
            Some(block) if !block.traits.contains(described.needs[Role::Free as usize]) => self.free_otherwise(block),
            None if !candidate.interface.get(Role::Free).is_some_and(takes_null) => {}
            _ => _ = self.call(None, block, None),
        }
    }

    #[inline(always)]
    fn request_for(&self, step: Step) -> Option<Request> {
        let Checker { candidate: Candidate { interface, contract, .. }, described, heap, .. } = self.checker;
        let has_heap = described.default_heap != DefaultHeap::OfThread || heap.default_heap() != 0;
        interface.request(step.request(self.detail()), contract).filter(|_| has_heap)
    }

    /// Makes the request, and enters the block that it gets in the model, with the contents still to be written.
    #[inline(always)]
    fn obtain(&mut self, request: Request, old: Option<&Block>, named: Option<Named<'_>>) -> Option<Block> {
        let (Checker { candidate, settings, described, .. }, object) = (self.checker, self.detail().object);
        let Obtained { address, usable, keeps_align } =
            Some(self.call(Some(request), old, named)).filter(|it| it.address != 0)?;
        let fits = |bytes: u64| address.saturating_add(bytes) < ADDRESS_SPACE;
        let is_unique = candidate.contract.zero_size_unique && fits(1);
        // If a rule is ignored, the block may lie outside the address space. It is then treated as empty.
        let size = if fits(request.size) { request.size } else { 0 };
        let traits = self.traits_after(request, old, named);
        // A detector may have been told that the bytes behind a request are out of bounds.
        let has_slack = (size > 0 || is_unique) && candidate.detector.is_none() && !traits.contains(Traits::ZEROED);
        let is_believed = |&usable: &u64| usable > size && fits(usable) && has_slack;
        let is_aligned = match (old, named) {
            (Some(old), _) if keeps_align || named.is_none() => old.is_aligned,
            (_, Some(_)) => request.align != 0,
            _ => request.role.call() == Role::AlignedAlloc.call(),
        };
        // A function that is not told the heap takes a block out of it by moving it.
        let stays = |old: &&Block| old.heap == 0 || old.address as u64 == address || !described.can_leave;
        let (heap, depth) = match (old.filter(stays), named) {
            (Some(old), _) => (old.heap, old.depth),
            (None, Some(named)) => (named.heap, named.depth),
            (None, None) => (0, described.depth.load(Relaxed)),
        };
        let block = Block {
            object,
            address: if fits(0) { address as usize } else { return None },
            size: size as usize,
            usable: usable.filter(is_believed).unwrap_or(size) as usize,
            is_unique,
            align: old.filter(|_| keeps_align || request.align == 0).map_or(request.align.max(1), |old| old.align),
            is_aligned,
            payload: old.map_or_else(|| Payload::new(Pattern::Random, settings.seed, object, 0), |old| old.payload),
            traits,
            heap,
            depth,
        };
        if described.has_regions.load(Relaxed) {
            self.check_place(&block);
        }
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
        match self.request_for(step) {
            Some(request) => self.create_with(step, request, None),
            None => self.left_out(step),
        }
    }

    #[inline(always)]
    pub(super) fn create_with(&mut self, step: Step, request: Request, named: Option<Named<'_>>) {
        let Some(block) = self.obtain(request, None, named) else { return self.refused(step) };
        if named.map_or(request.role == Role::Calloc, |named| named.function.zeroes)
            && let Some(byte) = block.not_zero(self.depth)
        {
            self.report(block.changed(Kind::CallocNotZero, byte, block.size));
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
        let (cell, described) = (self.cell(step), &self.checker.described);
        // The object has no block if its allocation was refused.
        let Some(old) = Block::load(cell) else { return self.create(Step { action: Action::ReallocNull, ..step }) };
        let Some(request) = self.request_for(step) else { return self.left_out(step) };
        match request.emulates {
            None if old.traits.contains(described.needs[Role::Realloc as usize]) => {
                self.resize_with(step, request, None)
            }
            Some(_) if old.traits.contains(Traits::MALLOC) => {
                let traits = self.traits_after(request, Some(&old), None);
                Block { traits, ..old }.store(cell);
                // The lab's own copy could show nothing about the candidate, so the new block is simply filled.
                let Some(block) = self.obtain(request, None, None) else { return self.refused(step) };
                self.fill(&block);
                self.free(self.retire(cell).map(|_| old).as_ref());
                Block { traits, ..block }.store(cell);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub(super) fn resize_with(&mut self, step: Step, request: Request, named: Option<Named<'_>>) {
        let cell = self.cell(step);
        let Some(old) = self.retire(cell) else { return };
        let zeros_start = named.filter(|named| named.function.zeroes).map(|named| self.zeros_start(named, &old));
        if let Some(block) = self.obtain(request, Some(&old), named) {
            let kept = old.size.min(block.size);
            self.expect_contents(&Block { address: block.address, ..old }, kept, Kind::ReallocLostContents);
            zeros_start
                .and_then(|start| block.not_zero_from(self.depth, start))
                .into_iter()
                .for_each(|it| self.report(it));
            self.fill(&block);
            block.store(cell);
        } else if request.size > 0 || self.checker.candidate.contract.realloc_zero == ReallocZero::Keeps {
            self.claim(&old, Some("realloc"));
            self.expect_contents(&old, old.usable, Kind::FailedReallocDamagedBlock);
            Block { traits: self.traits_after(request, Some(&old), named), ..old }.store(cell);
            // A block that cannot stay where it is has not been refused memory.
            if named.is_none_or(|named| named.function.does != Does::Resize) {
                self.refused(step);
            }
        }
    }

    fn free_batch(&mut self, end: usize) {
        let (mut addresses, mut count) = ([0; BATCH_FREES], 0);
        let Checker { candidate, described, heap, .. } = self.checker;
        let is_own = candidate.interface.has(Role::FreeBatch) && described.default_heap != DefaultHeap::OfThread;
        loop {
            match self.retire(self.cell(self.view.steps[self.index])) {
                Some(block) if is_own && block.traits.contains(Traits::MALLOC) => {
                    (addresses[count], count) = (block.address, count + 1)
                }
                block => block.iter().for_each(|block| self.free(Some(block))),
            }
            let is_last = self.index + 1 == end || self.view.steps[self.index + 1].action != Action::FreeBatch;
            if count == BATCH_FREES || is_last {
                let (count, block) = (count as u64, addresses.as_ptr() as u64);
                let values = Values { count, block, heap: heap.default_heap(), ..Values::default() };
                // SAFETY: the blocks were live until just now.
                is_own.then(|| self.in_call(|| unsafe { heap.call(Role::FreeBatch, values) }));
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

    fn survey(&self, block: &Block) {
        let bytes: usize = resident_parts(block.address..block.address + block.usable).map(|part| part.len()).sum();
        self.checker.seen.surveyed_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn check(&self, cell: &Cell) {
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

    /// Counts a request that was not made, since the contract rules it out or the allocator has refused the heap for it.
    pub(super) fn left_out(&self, step: Step) {
        if !step.failed && step.size > 0 {
            self.checker.seen.refused.fetch_add(1, Relaxed);
            self.checker.seen.latest_refusal.store(self.detail().event, Relaxed);
        }
    }

    pub(super) fn refused(&self, step: Step) {
        // Null is a successful answer to a request for nothing.
        if !step.failed && step.size > 0 {
            self.checker.seen.refused.fetch_add(1, Relaxed);
            self.checker.seen.latest_refusal.store(self.detail().event, Relaxed);
            // The rounds of a cycle are no part of the trace, which could then not explain a full heap.
            if !worker::faults::explains_refusal(step.size) && self.checker.seen.novelty.get().is_none() {
                self.checker.seen.unexplained_null.get_or_init(|| self.detail().event);
            }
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
    Values { size, count, align, block, old_size, old_align, heap: 0 }
}
