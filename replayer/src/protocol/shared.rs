//! The memory that a supervisor shares with its worker.
//!
//! The candidate can scribble on it, so the supervisor reads only plain numbers from it and checks them.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use crate::protocol::batch::{Action, BATCH_STEPS, Batch, Detail, MOST_PREEMPTIONS, Run, Step};
use lma_sys::Zeroed;

pub const STACKS: usize = 64;
pub const FRAMES: usize = 32;
pub const COVERAGE_BYTES: usize = 1 << 16;
/// Of a call that has more turns, the first ones and the last are kept.
pub const TURNS: usize = 12;
const LOGGED_POINTS: usize = 1 << 15;
const MOST_CODE_BYTES: usize = 1 << 24;

type Slots<T> = UnsafeCell<[MaybeUninit<T>; BATCH_STEPS]>;

#[repr(C)]
pub struct SharedMemory {
    /// How many of `stacks` have been taken by a thread.
    pub stacks_taken: AtomicU32,
    pub stacks: [RawStack; STACKS],
    /// One for each run.
    pub progress: [Progress; BATCH_STEPS],
    /// One for each step, where calls are timed one by one.
    pub call_times: [AtomicU64; BATCH_STEPS],
    /// One for each step, where a search watches.
    pub outcomes: [Outcome; BATCH_STEPS],
    /// How many of `points` have been filled.
    logged: AtomicU32,
    points: [UnsafeCell<LoggedPoint>; LOGGED_POINTS],
    /// The first event that never came to the place of its preemption, or 0.
    pub missed_preemption: AtomicU64,
    pub coverage: [AtomicU8; COVERAGE_BYTES],
    /// The address space in the worker's ledger.
    pub mapped_bytes: AtomicU64,
    /// A bit for each edge that any job has reached. A build for the controlled scheduler has one for each point instead,
    /// at a quarter of its offset in the code.
    pub reached: [AtomicU64; MOST_CODE_BYTES / 4 / 64],
    pub faults_fired: AtomicU64,
    /// Not 0 while any fault or limit has not fired; `worker::faults` assigns the bits.
    pub faults_unfired: AtomicU64,
    /// 1 while the candidate's clocks are to run fast, or else 0.
    pub hurries_clocks: AtomicU8,
    /// 1 while a livelock is declared on little evidence, or else 0.
    pub is_quick: AtomicU8,
    /// 1 while the steps are further rounds of a steady cycle, or else 0.
    pub repeats: AtomicU8,
    /// 1 once the C library has allocated from the candidate, or else 0.
    pub serves_libc: AtomicU8,
    /// Rises while the lab itself is busy with a long step, which is then no hang.
    pub heartbeats: AtomicU64,
    runs: Slots<Run>,
    steps: Slots<Step>,
    details: Slots<Detail>,
    /// The source line of each call in a build for the controlled scheduler; see `locations`.
    line_ids: [AtomicU32; MOST_CODE_BYTES / 4],
}

// SAFETY: the slots are written only while no thread reads them; see `post`.
unsafe impl Sync for SharedMemory {}
// SAFETY: it holds atomic integers and slots that may be uninitialised.
unsafe impl Zeroed for SharedMemory {}

/// On a cache line of its own, since its thread writes to it at every step.
#[repr(C, align(64))]
pub struct Progress {
    /// `PENDING`, `AWAITED` or `OVER`.
    pub state: AtomicU32,
    /// The kernel's id of the thread, once the run has begun.
    pub task: AtomicU32,
    /// Twice the index of the current step, plus one inside a call to the candidate.
    position: AtomicU32,
}

impl Progress {
    pub const PENDING: u32 = 0;
    /// Pending, and a thread sleeps until it is over.
    pub const AWAITED: u32 = 1;
    pub const OVER: u32 = 2;

    #[inline]
    pub fn mark(&self, step: usize, in_call: bool) {
        self.position.store((step as u32) << 1 | u32::from(in_call), Relaxed);
    }

    /// The current step and whether it is inside the candidate, for a run that has begun and is not over.
    pub fn current(&self) -> Option<(usize, bool)> {
        let position = self.position.load(Relaxed);
        let is_running = self.task.load(Relaxed) != 0 && self.state.load(Relaxed) != Self::OVER;
        is_running.then_some((position as usize >> 1, position & 1 == 1))
    }
}

/// What a step did. The supervisor clears it when it takes it.
#[repr(C)]
pub struct Outcome {
    pub address: AtomicU64,
    pub usable: AtomicU64,
    pub has_begun: AtomicU32,
    pub points: AtomicU32,
    /// The id of each location at which it was preempted, and which visit to it that was, and then zeros.
    pub preempted_at: [[AtomicU32; 2]; MOST_PREEMPTIONS],
    /// Under the controlled scheduler: the numbers of the turns in which it began and went on, and then zeros.
    pub turns: [AtomicU32; TURNS],
}

impl Outcome {
    pub fn preemptions(&self) -> impl Iterator<Item = [u32; 2]> {
        self.preempted_at.iter().map(|place| place.each_ref().map(|it| it.load(Relaxed))).take_while(|it| it[1] != 0)
    }

    /// Clears what the controlled scheduler has written.
    pub fn clear_schedule(&self) {
        self.preempted_at.iter().flatten().chain(&self.turns).chain([&self.points]).for_each(|it| it.store(0, Relaxed));
    }
}

/// A thread at a scheduling point.
#[derive(Clone, Copy, Default)]
pub struct LoggedPoint {
    pub step: u32,
    /// The offset in the candidate's code, and how often this step has been there.
    pub site: u32,
    pub visits: u32,
    /// The same for the id of the source location.
    pub location: u32,
    pub nth: u32,
    /// The size of a plain access, or the memory order of an atomic.
    pub detail: u8,
    pub address: usize,
}

/// What a thread writes down when it gets a signal.
#[repr(C)]
pub struct RawStack {
    pub task: AtomicU32,
    pub signal: AtomicU32,
    pub fault_address: AtomicU64,
    pub depth: AtomicU32,
    /// Set once nothing more will be written.
    pub is_done: AtomicU32,
    pub frames: [AtomicU64; FRAMES],
}

/// The sizes of a batch that is in shared memory.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Posted {
    pub steps: usize,
    pub runs: usize,
    pub cells: usize,
    pub has_one_thread: bool,
}

/// A batch, as a worker sees it.
#[derive(Clone, Copy)]
pub struct View {
    pub runs: &'static [Run],
    pub steps: &'static [Step],
    pub details: &'static [Detail],
    pub progress: &'static [Progress],
    pub call_times: &'static [AtomicU64],
    pub outcomes: &'static [Outcome],
    pub cells: usize,
    pub has_one_thread: bool,
}

impl SharedMemory {
    /// For one thread at a time.
    #[inline]
    pub fn beat(&self) {
        self.heartbeats.store(self.heartbeats.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// For one thread at a time.
    pub fn log(&self, point: LoggedPoint) {
        let logged = self.logged.load(Relaxed);
        if let Some(slot) = self.points.get(logged as usize) {
            // SAFETY: no other thread logs, and the supervisor reads only between batches.
            unsafe { slot.get().write(point) };
            self.logged.store(logged + 1, Relaxed);
        }
    }

    /// For the supervisor, between batches.
    pub fn take_log(&self) -> impl Iterator<Item = LoggedPoint> {
        // SAFETY: any bytes are valid, and no thread of the worker is in a step.
        self.points.iter().take(self.logged.swap(0, Relaxed) as usize).map(|slot| unsafe { slot.get().read() })
    }

    /// For the supervisor, between jobs. Clears the counters.
    pub fn take_coverage(&self) -> Vec<u8> {
        let counters = self.coverage.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: atomics can be written through a shared reference, and no thread of the worker is in a step.
        unsafe {
            let taken = std::slice::from_raw_parts(counters, COVERAGE_BYTES).to_vec();
            counters.write_bytes(0, COVERAGE_BYTES);
            taken
        }
    }

    /// For one thread at a time.
    pub fn reach_point(&self, site: u32) {
        if let Some(word) = self.reached.get(site as usize / 4 / 64) {
            word.store(word.load(Relaxed) | 1 << (site / 4 % 64), Relaxed);
        }
    }

    /// The numbers of the bits that are set in `reached`.
    pub fn reached_ids(&self) -> impl Iterator<Item = u32> {
        let words = self.reached.iter().map(|word| word.load(Relaxed)).zip((0..).step_by(64)).filter(|it| it.0 != 0);
        words.flat_map(|(bits, first)| (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| first + bit))
    }

    /// The entry for a call at this offset in the candidate's code. No two calls of a scheduling point share one,
    /// since each takes at least five bytes.
    pub fn line_id(&self, site: u32) -> Option<&AtomicU32> {
        self.line_ids.get(site as usize / 4)
    }

    /// The supervisor calls this only between batches, when the worker reads nothing here.
    pub fn post(&self, batch: &Batch, is_timed: bool) -> Posted {
        fn copy<T: Copy>(from: &[T], to: &Slots<T>) {
            assert!(from.len() <= BATCH_STEPS);
            // SAFETY: there is room, and this process holds no reference into the slots.
            unsafe { to.get().cast::<T>().copy_from_nonoverlapping(from.as_ptr(), from.len()) }
        }
        copy(&batch.runs, &self.runs);
        copy(&batch.steps, &self.steps);
        if is_timed {
            // Details are two thirds of a batch, and timing the commonest calls reads none.
            let needed = batch.steps.iter().zip(&batch.details).enumerate();
            for (index, (_, detail)) in
                needed.filter(|(_, (step, _))| !matches!(step.action, Action::Malloc | Action::Free))
            {
                // SAFETY: as in `copy`. Zeros, or what an earlier batch left, are valid in the other slots.
                unsafe { self.details.get().cast::<Detail>().add(index).write(*detail) }
            }
        } else {
            copy(&batch.details, &self.details);
        }
        for progress in &self.progress[..batch.runs.len()] {
            progress.state.store(Progress::PENDING, Relaxed);
            progress.task.store(0, Relaxed);
        }
        let has_one_thread = batch.runs.iter().all(|run| run.thread == batch.runs[0].thread);
        Posted { steps: batch.steps.len(), runs: batch.runs.len(), cells: batch.cells as usize, has_one_thread }
    }

    /// # Safety
    /// `posted` is the latest result of `post`, and the view is not used once the batch is reported as done.
    pub unsafe fn view(&'static self, posted: Posted) -> View {
        // SAFETY: `post` initialised this many of each.
        unsafe {
            View {
                runs: std::slice::from_raw_parts(self.runs.get().cast(), posted.runs),
                steps: std::slice::from_raw_parts(self.steps.get().cast(), posted.steps),
                details: std::slice::from_raw_parts(self.details.get().cast(), posted.steps),
                progress: &self.progress[..posted.runs],
                call_times: &self.call_times[..posted.steps],
                outcomes: &self.outcomes[..posted.steps],
                cells: posted.cells,
                has_one_thread: posted.has_one_thread,
            }
        }
    }
}
