//! Turns the events of one process into batches.

use foldhash::{HashMap, HashSet};
use lmatrace::{At, Checked, Concurrency, Entry, Event, ObjectId, Op, ThreadId};
use strum::EnumCount;

use super::slack::Slack;
use crate::protocol::batch::*;
use crate::protocol::exploration::location_id;

/// How far a thread may get ahead of the trace's order. With edges alone, producers outrun consumers and the heap
/// grows far beyond what the program had.
const DRIFT_STEPS: u32 = 4 * RUN_STEPS;

/// What a thread has done in the current batch.
struct Activity {
    latest_run: u32,
    /// Cells that it has freed, and that no other thread is yet ordered to reuse.
    freed: Vec<u32>,
}

#[derive(Default)]
pub struct Compiler {
    batch: Batch,
    is_serial: bool,
    /// Each step is then a run of its own.
    is_controlled: bool,
    /// Those that each thread's next step gets.
    preemptions: HashMap<ThreadId, Vec<Preemption>>,
    /// The first event that has more of them than a step can hold.
    pub overfull: Option<u64>,
    /// In a controlled trace, the latest run of this batch with each object.
    latest_uses: HashMap<ObjectId, u32>,
    main_thread: Option<ThreadId>,
    started: HashSet<ThreadId>,
    activity: HashMap<ThreadId, Activity>,
    /// Whether the latest run can take more steps.
    is_open: bool,
    /// Every run before this one is too far back, or behind a barrier.
    horizon: u32,
    slack: Option<Slack>,
    /// The cell of each of the validator's slots.
    cells: Vec<u32>,
    /// The `freed` of the thread of the latest run, kept out of the map to save a lookup.
    freed: Vec<u32>,
    freed_before_batch: Vec<u32>,
    /// By role: whether any event has called for it.
    pub demands: [bool; lma_candidate::Role::COUNT],
}

impl Compiler {
    pub fn new(concurrency: Concurrency) -> Self {
        Self {
            is_serial: concurrency == Concurrency::Serial,
            is_controlled: concurrency == Concurrency::Controlled,
            ..Self::default()
        }
    }

    /// For a replay that takes times, in which threads need keep pace only with those that free their blocks.
    pub fn with_slack(self) -> Self {
        Self { slack: Some(Slack::default()), ..self }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.batch.steps.len() == BATCH_STEPS
    }

    pub fn main_thread(&self) -> ThreadId {
        self.main_thread.unwrap_or(0)
    }

    /// Hands over the batch so far in exchange for a spent one, whose memory is used again.
    pub fn exchange(&mut self, spent: &mut Batch) {
        std::mem::swap(&mut self.batch, spent);
        self.batch.steps.clear();
        self.batch.details.clear();
        self.batch.runs.clear();
        self.latest_uses.clear();
        self.slack.iter_mut().for_each(Slack::begin_batch);
        self.batch.cells = spent.cells;
        self.freed_before_batch.append(&mut self.freed);
        self.freed_before_batch.extend(self.activity.drain().flat_map(|(_, activity)| activity.freed));
        (self.is_open, self.horizon) = (false, 0);
    }

    /// Adds at most one step.
    #[inline(always)]
    pub fn push(&mut self, checked: &Checked) {
        let (thread, op) = (checked.event.thread, checked.event.op);
        if op.is_process_wide() || op.is_scheduling() && !self.schedule(checked.event) {
            return;
        }
        let position = self.batch.steps.len() as u32;
        let continues =
            self.is_open && checked.event.after.is_none() && !op.is_barrier() && !matches!(op, Op::Destructor { .. });
        if !(continues
            && self.batch.runs.last().is_some_and(|run| run.thread == thread && position - run.start < RUN_STEPS))
        {
            self.begin_run(thread, checked.event.after, op.is_barrier());
        }
        let index = self.batch.runs.len() as u32 - 1;
        let run = self.batch.runs.last_mut().expect("a run is open");
        run.end = position + 1;
        if self.is_controlled {
            run.is_resume = matches!(op, Op::Resume) && checked.event.after.is_none();
            if let Some(planned) = (!op.is_scheduling()).then(|| self.preemptions.remove(&thread)).flatten() {
                run.preemptions = std::array::from_fn(|index| planned.get(index).copied());
                self.overfull = self.overfull.or((planned.len() > MOST_PREEMPTIONS).then_some(checked.number));
            }
            run.after_use = op.object().and_then(|object| self.latest_uses.insert(object, index)).unwrap_or(NO_RUN);
        }
        match op {
            Op::Detach if run.role != Role::Main => {
                (run.exits, self.is_open) = (true, false);
                self.started.remove(&thread);
            }
            Op::Destructor { round } if run.role != Role::Main => run.destructor_round = round,
            _ => {}
        }

        let (mut step, operands) = self.translate(op);
        let object = op.object();
        if object.is_some() {
            step.cell = self.cell(checked.slot as usize, op);
        }
        self.batch.steps.push(step);
        self.batch.details.push(Detail { event: checked.number, object: object.unwrap_or(0), operands });
    }

    /// Adds a step of the lab's own, which begins a run. Without a `thread` it is a barrier on the main one.
    pub fn insert(&mut self, thread: Option<ThreadId>, action: Action, slot: Option<u32>, size: u64) {
        let event = Event::new(thread.unwrap_or(self.main_thread()), thread.map_or(Op::Barrier, |_| Op::Attach));
        let number = self.batch.details.last().map_or(0, |detail| detail.event);
        self.is_open = false;
        self.push(&Checked { event, number, slot: 0, generation: 0, live_bytes: 0 });
        let cell = slot.map_or(0, |slot| self.cell_of(slot));
        let step = self.batch.steps.last_mut().expect("it has just been added");
        (step.action, step.cell, step.size) = (action, cell, size);
    }

    /// No slot from this one on has held an object yet.
    pub fn unused_slot(&self) -> u32 {
        self.cells.len() as u32
    }

    /// Where the worker keeps the live object in this slot.
    #[inline]
    pub fn cell_of(&self, slot: u32) -> u32 {
        self.cells[slot as usize]
    }

    /// Says whether the event needs a step. It does to keep an edge, and to resume a call of this batch.
    #[cold]
    fn schedule(&mut self, Event { thread, after, op, .. }: Event) -> bool {
        if let Op::Preempt { at, events } = op {
            let (location, count, events) = match at {
                At::Number(number) => (None, number, Some(events)),
                At::Location(at) => (Some(location_id(&at)), at.nth, (events > 0).then_some(events)),
            };
            let planned = self.preemptions.entry(thread).or_default();
            // Of several by number, only the last counts.
            planned.retain(|_| location.is_some());
            planned.push(Preemption { location, count, events });
        }
        after.is_some() || matches!(op, Op::Resume) && self.is_controlled && self.activity.contains_key(&thread)
    }

    #[inline(always)]
    fn translate(&mut self, op: Op) -> (Step, [u64; 2]) {
        let size = op.size().unwrap_or(0);
        let mut step =
            Step { action: Action::Nothing, failed: op.failed(), choice: 0, via: Entry::Malloc, cell: 0, size };
        let mut operands = [0; 2];
        step.action = match op {
            Op::Inherit { align: 0, .. } => Action::Malloc,
            Op::Alloc { align: 0, via, failed, .. } if !(failed && via == Entry::PosixMemalign) => {
                step.via = via;
                Action::Malloc
            }
            Op::Alloc { align, .. } | Op::Inherit { align, .. } => {
                (operands[0], step.via) = (align, if let Op::Alloc { via, .. } = op { via } else { Entry::New });
                self.demands[lma_candidate::Role::AlignedAlloc as usize] = true;
                Action::Aligned
            }
            Op::Calloc { count, size, .. } => {
                operands = [count, size];
                self.demands[lma_candidate::Role::Calloc as usize] = true;
                Action::Calloc
            }
            Op::Realloc { from_null, .. } => {
                self.demands[lma_candidate::Role::Realloc as usize] = true;
                if from_null { Action::ReallocNull } else { Action::Realloc }
            }
            Op::Free { object: Some(_) } => Action::Free,
            Op::Free { object: None } => Action::FreeNull,
            Op::FreeBatch { .. } => {
                self.demands[lma_candidate::Role::FreeBatch as usize] = true;
                Action::FreeBatch
            }
            Op::Write { pattern, seed, .. } => {
                (step.choice, operands[0]) = (pattern as u8, seed.into());
                Action::Write
            }
            Op::ReadCheck { .. } | Op::Transfer { .. } => Action::Check,
            Op::Checkpoint => Action::CheckAll,
            Op::YieldHint { micros } => {
                step.size = micros.into();
                Action::Yield
            }
            Op::Maintain => Action::Maintain,
            Op::Snapshot => Action::Snapshot,
            Op::Idle { millis } => {
                step.size = u64::from(millis) * 1000;
                Action::Idle
            }
            Op::Unload => Action::Unload,
            Op::Fork => Action::Fork,
            Op::Fault { site, nth, lasting } => {
                (step.choice, step.size, operands[0]) = (site as u8, nth.into(), lasting.into());
                Action::Fault
            }
            Op::Limit { bytes } => {
                step.size = bytes;
                Action::Limit
            }
            Op::Recover => Action::Recover,
            Op::Abuse { kind, .. } => {
                step.choice = kind as u8;
                Action::Abuse
            }
            Op::Call(call) => {
                (step.choice, step.size, operands) =
                    (call.verb as u8, call.size, [call.function.digest(), call.fields()]);
                Action::Call
            }
            Op::Graph(op) => {
                let packed = op.pack();
                (step.choice, step.size, operands[0]) = (packed.verb, packed.fields, packed.other);
                Action::Graph
            }
            // Among these are the program's own invalid calls, which no allocator need survive.
            _ => Action::Nothing,
        };
        (step, operands)
    }

    #[inline(always)]
    fn cell(&mut self, slot: usize, op: Op) -> u32 {
        if op.creates() {
            let cell = self.freed.pop().or_else(|| self.freed_before_batch.pop()).unwrap_or_else(|| {
                self.batch.cells += 1;
                self.batch.cells - 1
            });
            if slot >= self.cells.len() {
                self.cells.resize(slot + 1, 0);
            }
            self.cells[slot] = cell;
        } else if op.frees() {
            self.freed.push(self.cells[slot]);
        }
        self.cells[slot]
    }

    fn begin_run(&mut self, thread: ThreadId, after: Option<ThreadId>, is_barrier: bool) {
        let runs = &mut self.batch.runs;
        let (index, start) = (runs.len() as u32, self.batch.steps.len() as u32);
        if let Some(previous) = runs.last().and_then(|run| self.activity.get_mut(&run.thread)) {
            previous.freed = std::mem::take(&mut self.freed);
        }
        let source = after;
        // A thread without a run in this batch did all its work in earlier ones, which are over.
        let after = after.and_then(|source| self.activity.get(&source)).map_or(NO_RUN, |source| source.latest_run);
        let activity = self.activity.entry(thread).or_insert(Activity { latest_run: NO_RUN, freed: Vec::new() });
        self.freed = std::mem::take(&mut activity.freed);
        let previous = runs.get_mut(std::mem::replace(&mut activity.latest_run, index) as usize);

        let role = if *self.main_thread.get_or_insert(thread) == thread {
            Role::Main
        } else if self.started.insert(thread) {
            Role::StartsThread
        } else if let Some(previous) = previous {
            previous.next = index;
            Role::Follows
        } else {
            Role::ResumesThread
        };

        while runs.get(self.horizon as usize).is_some_and(|run| run.end + DRIFT_STEPS <= start) {
            self.horizon += 1;
        }
        let (horizon, after_consumer) = match &mut self.slack {
            Some(slack) => slack.admit(runs, &self.batch.steps, self.horizon, thread, source),
            None => (self.horizon, NO_RUN),
        };
        let after_all = if is_barrier || self.is_serial { index } else { horizon };
        runs.push(Run {
            thread,
            start,
            end: start,
            next: NO_RUN,
            after,
            after_all,
            after_consumer,
            after_use: NO_RUN,
            preemptions: [None; _],
            is_resume: false,
            role,
            destructor_round: 0,
            exits: false,
        });
        self.is_open = !is_barrier && !self.is_controlled;
        if is_barrier {
            self.horizon = index + 1;
            self.slack.iter_mut().for_each(|slack| slack.pass_barrier(index));
        }
    }
}
