//! The worker's side of a timed replay.

use std::hint::black_box;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::RwLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::{Executor, clock, shared};
use crate::protocol::batch::{Action, Detail, RUN_STEPS, Step};
use crate::protocol::message::{Report, Tally};
use crate::protocol::shared::{Progress, View};
use crate::protocol::timing::{SURVEYED_CELLS, Settings, part};
use lma_candidate::calls::{Heap, TimedAction, TimedCell, TimedRun, TimedStep, Values};
use lma_candidate::{Api, Candidate, DefaultHeap, Function, ReallocZero, Role, Value};
use lma_sys::{Mapping, PAGE, prefetch};

/// A run that was over sooner than this has not waited for a processor.
const BRIEF: Duration = Duration::from_micros(30);

pub struct Timer {
    heap: Heap,
    candidate: Candidate,
    settings: Settings,
    /// That of the settings, but for the blocks that the host exempts.
    fill_limit: AtomicU64,
    /// Written only between batches, so readers never wait.
    cells: RwLock<Mapping<TimedCell>>,
    /// The number of batches that have begun.
    batches: AtomicUsize,
    refused: AtomicU64,
    busy_nanos: AtomicU64,
}

impl Timer {
    pub fn new(heap: Heap, candidate: &Candidate, settings: Settings) -> io::Result<Self> {
        // The timed loop frees every block with the one function.
        let is_picky = candidate.interface.get(Role::Free).is_some_and(|free| !free.conditions.is_empty());
        let objection = is_picky.then(|| "timing needs a function that can free any block".to_owned());
        if let Some(cause) = objection.or_else(|| heap.start(None).err()) {
            super::conclude(&Report::Unsupported(cause));
        }
        Ok(Self {
            heap,
            candidate: candidate.clone(),
            settings,
            fill_limit: settings.fill_limit.into(),
            cells: RwLock::new(Mapping::new(1 << 20)?),
            batches: AtomicUsize::new(0),
            refused: AtomicU64::new(0),
            busy_nanos: AtomicU64::new(0),
        })
    }

    /// The empty adapter's blocks must not be touched.
    fn has_memory(&self) -> bool {
        self.candidate.api != Api::Empty
    }

    /// The steps that make no request are each the first of their run.
    fn play_own_step(&self, step: Step, cells: &[TimedCell]) {
        match step.action {
            Action::Idle => clock::advance(Duration::from_micros(step.size)),
            Action::FillLimit => self.fill_limit.store(step.size, Relaxed),
            Action::Fill if self.has_memory() => {
                let (address, size) = block_in(&cells[step.cell as usize]);
                let length = if address == 0 { 0 } else { size.min(step.size) };
                // SAFETY: the block is live, and that long.
                let touch = |offset: u64| unsafe { ((address + offset) as *mut u8).write_volatile(1) };
                let busy = own_time(|| (0..length).step_by(PAGE).chain(length.checked_sub(1)).for_each(touch));
                self.busy_nanos.fetch_add(busy.as_nanos() as u64, Relaxed);
            }
            Action::Survey => {
                // A block may be from another thread's heap, unless there is only one.
                let is_own = self.candidate.description.default_heap() == DefaultHeap::OfThread;
                let takes_any = |it: &Function| it.conditions.is_empty() && !(is_own && it.takes(Value::Heap));
                let tells_usable = self.candidate.interface.get(Role::UsableSize).is_some_and(takes_any);
                let heap = self.heap.default_heap();
                let (answers, _) = shared().call_times.as_chunks::<2>();
                let cells = &cells[step.size as usize..];
                for (index, (cell, [address, usable])) in cells.iter().take(SURVEYED_CELLS).zip(answers).enumerate() {
                    // Many allocators keep the size in the word before the block.
                    cells
                        .get(index + 16)
                        .into_iter()
                        .for_each(|it| prefetch((block_in(it).0 as usize).wrapping_sub(8)));
                    let (block, size) = block_in(cell);
                    // SAFETY: it has the function, and the block is live.
                    let ask = || unsafe {
                        self.heap.call(Role::UsableSize, Values { block, old_size: size, heap, ..Values::default() })
                    };
                    address.store(block, Relaxed);
                    usable.store(if tells_usable && block != 0 { ask().result } else { 0 }, Relaxed);
                }
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn request(&self, step: Step, detail: &Detail, action: TimedAction) -> Option<TimedStep> {
        let request = self.candidate.interface.request(step.request(detail), &self.candidate.contract)?;
        let (role, emulates) = (request.role as u8, request.emulates.map_or(0, |role| role as u8));
        let (size, factors, align, Step { failed, cell, .. }) = (request.size, request.factors, request.align, step);
        Some(TimedStep { action, cell, role, emulates, size, factors, align, failed, ..TimedStep::default() })
    }

    /// `None` for a request that makes no call.
    #[inline(always)]
    fn prepare(&self, step: Step, detail: &Detail) -> Option<TimedStep> {
        let interface = &self.candidate.interface;
        let plain = |action| Some(TimedStep { action, cell: step.cell, ..TimedStep::default() });
        match step.action {
            Action::Free => plain(TimedAction::Release),
            Action::Malloc => self.request(Step { action: Action::Malloc, ..step }, detail, TimedAction::Create),
            Action::Calloc | Action::Aligned | Action::ReallocNull => self.request(step, detail, TimedAction::Create),
            Action::Realloc => {
                let for_null =
                    self.request(Step { action: Action::ReallocNull, ..step }, detail, TimedAction::Create)?;
                let (role_for_null, align_for_null) = (for_null.role, for_null.align as u32);
                Some(TimedStep { role_for_null, align_for_null, ..self.request(step, detail, TimedAction::Resize)? })
            }
            Action::FreeNull if interface.get(Role::Free)?.takes_null => plain(TimedAction::ReleaseNull),
            Action::FreeBatch => plain(TimedAction::ReleaseBatch),
            Action::Maintain if interface.has(Role::Maintain) => plain(TimedAction::Maintain),
            Action::Call => {
                super::conclude(&Report::Unsupported("calls that name their function are not timed".into()))
            }
            _ => plain(TimedAction::Skip),
        }
    }
}

impl Executor for Timer {
    fn attach_thread(&self) {
        self.heap.notify(Role::ThreadInit);
    }

    fn detach_thread(&self) {
        self.heap.notify(Role::ThreadDone);
    }

    fn reserve(&self, count: usize) -> io::Result<()> {
        self.batches.fetch_add(1, Relaxed);
        let mut cells = self.cells.write().expect("a panic ends the worker");
        if count > cells.len() {
            let larger = Mapping::<TimedCell>::new(count * 4)?;
            let words = cells.as_flattened().iter().zip(larger.as_flattened());
            words.for_each(|(old, new)| new.store(old.load(Relaxed), Relaxed));
            *cells = larger;
        }
        Ok(())
    }

    fn execute(&self, view: View, range: Range<usize>, progress: &Progress) {
        let cells = self.cells.read().expect("a panic ends the worker");
        let (steps, details, call_times) =
            (&view.steps[range.clone()], &view.details[range.clone()], &view.call_times[range.clone()]);
        progress.mark(range.start, true);
        self.play_own_step(steps[0], &cells);
        if matches!(steps, [Step { action: Action::Idle | Action::Survey, .. }]) {
            return;
        }
        // The lab's own work, page faults and cache misses come now, before the clock starts.
        let (mut prepared, mut refused) = ([const { MaybeUninit::<TimedStep>::uninit() }; RUN_STEPS as usize], 0);
        for ((&step, detail), place) in steps.iter().zip(details).zip(&mut prepared[..steps.len()]) {
            black_box(cells[step.cell as usize][0].load(Relaxed));
            place.write(self.prepare(step, detail).unwrap_or_else(|| {
                refused += u64::from(!step.failed && step.size > 0);
                TimedStep::default()
            }));
        }
        let times_calls = self.settings.timed_calls.covers(part(self.settings.process, self.batches.load(Relaxed) - 1));
        if times_calls {
            call_times.iter().for_each(|call_time| call_time.store(0, Relaxed));
        }
        let mut run = TimedRun {
            steps: prepared.as_ptr().cast(),
            call_times: if times_calls { call_times.as_ptr() } else { std::ptr::null() },
            length: steps.len(),
            cells: cells.as_ptr(),
            fill_limit: if self.has_memory() { self.fill_limit.load(Relaxed) } else { 0 },
            realloc_zero_keeps: self.candidate.contract.realloc_zero == ReallocZero::Keeps,
            refused,
        };
        // SAFETY: the slices have `length` elements, each step's cell was indexed above, and the trace's edges keep
        // other threads away from the cells that this run changes.
        let busy = clock::while_calling(|| own_time(|| unsafe { self.heap.drive(&mut run) }));
        self.busy_nanos.fetch_add(busy.as_nanos() as u64, Relaxed);
        self.refused.fetch_add(run.refused, Relaxed);
    }

    fn tally(&self) -> Tally {
        Tally {
            refused: self.refused.load(Relaxed),
            busy_nanos: self.busy_nanos.load(Relaxed),
            system_calls: super::system_calls::count(),
            ..Tally::default()
        }
    }
}

/// The address and the size, as the timed loop packs them.
fn block_in([address, sizes]: &TimedCell) -> (u64, u64) {
    (address.load(Relaxed), sizes.load(Relaxed) & u64::MAX >> 6)
}

/// How long `work` takes, less any time in which this thread was ready and something else had its processor.
///
/// Processor time alone would flatter an allocator that sleeps on a lock, so it counts only if the thread never slept.
fn own_time(work: impl FnOnce()) -> Duration {
    let (sleeps_before, processor_before) = (sleeps(), processor_time());
    let start = Instant::now();
    work();
    let elapsed = start.elapsed();
    if elapsed < BRIEF || sleeps() != sleeps_before {
        return elapsed;
    }
    // Some sandboxes count processor time only in coarse ticks.
    let used = processor_time().saturating_sub(processor_before);
    if used.is_zero() { elapsed } else { elapsed.min(used) }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn sleeps() -> i64 {
    super::resource_usage(libc::RUSAGE_THREAD).ru_nvcsw
}
