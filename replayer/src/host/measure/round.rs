//! One pass of a benchmark over a trace, which is decoded once for all candidates.
//!
//! While they are timed, they take turns at each batch in a random order, so that a machine whose speed drifts from one
//! second to the next slows them all alike. Otherwise they play together, while the next batch is compiled.

use std::sync::Arc;
use std::time::Duration;

use lmatrace::{Checked, Concurrency, Event, Op, ProcessId, Reader};

use super::benchmark::Benchmark;
use super::extent::Fill;
use super::pace::{Marks, Paced};
use crate::host::compile::Compiler;
use crate::host::images::{self, Pass};
use crate::host::supervisor::Supervisor;
use crate::protocol::batch::{Action, Batch};
use crate::protocol::timing::{Settings, TimedCalls};

/// A shorter pause does not make the threads wait for each other, which would keep them from meeting in the allocator.
const BARRIER_MILLIS: u32 = 5;

/// Takes one kind of figure from the workers, between batches.
pub(super) trait Meter {
    /// What it keeps for each process.
    type State: Default;

    /// `None` for a meter that takes no times, and so needs to see only the batches that it ends.
    fn timed_calls(&self) -> Option<TimedCalls> {
        None
    }

    fn counts_system_calls(&self) -> bool {
        false
    }

    /// Idle time is cut into pieces no longer than this, between which a batch can end.
    fn longest_idle(&self) -> Duration {
        Duration::MAX
    }

    /// Whether the batch must end before this event.
    fn is_due(&mut self, _state: &mut Self::State, _next: &Checked) -> bool {
        false
    }

    /// Sees each event of the trace that gives a block a size, with the block's cell.
    fn note_block(&mut self, _event: &Checked, _cell: u32) {}

    fn read(&mut self, state: &mut Self::State, pause: &mut Pause<'_>);
}

/// The workers of one process, and what they are to play.
struct Stage {
    settings: Settings,
    takes_turns: bool,
    compiler: Compiler,
    batch: Batch,
    /// By subject. One that has failed has none.
    workers: Vec<Option<Supervisor>>,
}

impl Stage {
    /// Hands over what has been compiled.
    fn play(&mut self, benchmark: &mut Benchmark) {
        self.wait(benchmark);
        self.compiler.exchange(&mut self.batch);
        let mut turns: Vec<_> = benchmark.subjects.iter_mut().zip(&mut self.workers).collect();
        fastrand::shuffle(&mut turns);
        for (subject, worker) in turns {
            subject.start(worker, &mut self.batch, &benchmark.options, self.settings);
            if self.takes_turns {
                subject.wait(worker, &mut self.batch);
            }
        }
    }

    fn wait(&mut self, benchmark: &mut Benchmark) {
        let turns = benchmark.subjects.iter_mut().zip(&mut self.workers);
        turns.for_each(|(subject, worker)| subject.wait(worker, &mut self.batch));
    }
}

/// The moment when every worker of a process has played a batch.
pub(super) struct Pause<'a> {
    pub process: ProcessId,
    /// The factor by which the time of this process counts.
    pub weight: f64,
    pub is_last: bool,
    stage: &'a mut Stage,
    benchmark: &'a mut Benchmark,
}

impl Pause<'_> {
    pub fn batch(&self) -> &Batch {
        &self.stage.batch
    }

    pub fn worker(&self, subject: usize) -> Option<&Supervisor> {
        self.stage.workers[subject].as_ref()
    }

    pub fn subjects(&self) -> impl Iterator<Item = (usize, &Supervisor)> {
        (0..self.stage.workers.len()).filter_map(|subject| Some((subject, self.worker(subject)?)))
    }

    /// Has every worker play one step of the lab's own.
    pub fn play(&mut self, action: Action, size: u64) {
        self.stage.compiler.insert(None, action, None, size);
        self.stage.play(self.benchmark);
        self.stage.wait(self.benchmark);
    }
}

impl Benchmark {
    pub(super) fn run<M: Meter>(&mut self, trace: Reader<'_>, marks: &Marks, meter: M) -> Result<M, lmatrace::Error> {
        // All workers of a spawner share its address layout. With new spawners, a favourable layout helps only one
        // round.
        self.subjects.iter_mut().for_each(|subject| subject.idle.clear());
        let (header, processes) = (trace.header().clone(), self.extent.processes.clone());
        let events = Paced::new(trace, self.extent.duration, marks, |process| processes.contains_key(&process));
        let is_collector = header.profile == lmatrace::Profile::Collector;
        let concurrency = if is_collector { Concurrency::Serial } else { header.schedule() };
        let mut round = Round { concurrency, benchmark: self, meter };
        images::dispatch(&mut round, &header, events)?;
        Ok(round.meter)
    }
}

struct Round<'a, M> {
    benchmark: &'a mut Benchmark,
    concurrency: Concurrency,
    meter: M,
}

struct Image<State> {
    stage: Stage,
    state: State,
    /// Time that passes just before the next event, on its thread.
    owed_millis: u32,
    fills: Arc<[Fill]>,
    omitted: Arc<[u64]>,
    /// How many of those two lie behind, and the event of the next one.
    passed: (usize, usize),
    next_exception: u64,
    /// By slot. It is empty unless blocks are omitted.
    is_omitted: Vec<bool>,
}

impl<M: Meter> Pass for Round<'_, M> {
    type Image = Image<M::State>;
    /// A subject that fails drops out, and the others go on.
    type Stop = std::convert::Infallible;

    fn begin(&mut self, process: ProcessId) -> Self::Image {
        let (extent, timed_calls) = (&self.benchmark.extent, self.meter.timed_calls());
        let compiler = Compiler::new(self.concurrency);
        let stage = Stage {
            settings: Settings {
                fill_limit: extent.fill_limit,
                timed_calls: timed_calls.unwrap_or(TimedCalls::None),
                counts_system_calls: self.meter.counts_system_calls(),
                process,
            },
            takes_turns: timed_calls.is_some(),
            compiler: if timed_calls.is_some() { compiler.with_slack() } else { compiler },
            batch: Batch::default(),
            workers: self.benchmark.subjects.iter().map(|_| None).collect(),
        };
        let (fills, omitted) = (
            extent.fills.get(&process).cloned().unwrap_or_default(),
            extent.omitted.get(&process).cloned().unwrap_or_default(),
        );
        let (state, is_omitted) = Default::default();
        Image { stage, state, owed_millis: 0, fills, omitted, passed: (0, 0), next_exception: 0, is_omitted }
    }

    #[inline(always)]
    fn push(&mut self, image: &mut Self::Image, checked: &Checked) -> Result<(), Self::Stop> {
        if let Op::Idle { millis } = checked.event.op {
            self.idle(image, checked, millis);
            return Ok(());
        }
        if self.meter.is_due(&mut image.state, checked) {
            self.pause(image, false);
        }
        if image.owed_millis > 0 && checked.event.op.is_call() {
            let micros = u64::from(std::mem::take(&mut image.owed_millis)) * 1000;
            self.make_room(image).insert(Some(checked.event.thread), Action::Idle, None, micros);
        }
        let is_omitted = image.is_omitted.get(checked.slot as usize).is_some_and(|&it| it);
        if checked.number >= image.next_exception || is_omitted {
            self.push_exception(image, checked);
        } else {
            self.compile(image, checked);
        }
        Ok(())
    }

    fn finish(&mut self, image: &mut Self::Image, _: u64) -> Result<(), Self::Stop> {
        self.pause(image, true);
        for (subject, worker) in self.benchmark.subjects.iter_mut().zip(&mut image.stage.workers) {
            // A supervisor that fails to end its worker is not kept, and dropping it ends the worker.
            subject.idle.extend(worker.take().and_then(|mut worker| worker.end().is_ok().then_some(worker)));
        }
        Ok(())
    }
}

impl<M: Meter> Round<'_, M> {
    #[inline(always)]
    fn compile(&mut self, image: &mut Image<M::State>, checked: &Checked) {
        self.make_room(image).push(checked);
        if checked.event.op.size().is_some() && !checked.event.op.failed() {
            self.meter.note_block(checked, image.stage.compiler.cell_of(checked.slot));
        }
    }

    #[inline(always)]
    fn make_room<'i>(&mut self, image: &'i mut Image<M::State>) -> &'i mut Compiler {
        match (image.stage.compiler.is_full(), image.stage.takes_turns) {
            (true, true) => self.pause(image, false),
            (true, false) => image.stage.play(self.benchmark),
            (false, _) => {}
        }
        &mut image.stage.compiler
    }

    #[inline(never)]
    fn idle(&mut self, image: &mut Image<M::State>, checked: &Checked, mut left: u32) {
        let is_added = checked.number == 0;
        if !is_added {
            self.make_room(image).push(&Checked { event: Event { op: Op::Barrier, ..checked.event }, ..*checked });
        }
        while left > 0 {
            let millis = self.meter.longest_idle().as_millis().clamp(1, left.into()) as u32;
            left -= millis;
            if self.meter.is_due(
                &mut image.state,
                &Checked { event: Event { op: Op::Idle { millis }, ..checked.event }, ..*checked },
            ) {
                self.pause(image, false);
            }
            image.owed_millis = image.owed_millis.saturating_add(millis);
            if image.owed_millis >= BARRIER_MILLIS || !is_added {
                let micros = u64::from(std::mem::take(&mut image.owed_millis)) * 1000;
                self.make_room(image).insert(None, Action::Idle, None, micros);
            }
        }
    }

    /// For an event that is left out, or at which a block is not filled by the rule.
    #[inline(never)]
    fn push_exception(&mut self, image: &mut Image<M::State>, checked: &Checked) {
        let (all_fills, slot, op) = (image.fills.clone(), checked.slot as usize, checked.event.op);
        let fills = &all_fills[image.passed.0..];
        let (fills, later_fills) = fills.split_at(fills.partition_point(|fill| fill.event <= checked.number));
        image.passed.0 += fills.len();
        let is_listed = image.omitted.get(image.passed.1) == Some(&checked.number);
        image.passed.1 += usize::from(is_listed);
        let next_omitted = image.omitted.get(image.passed.1).copied().unwrap_or(u64::MAX);
        image.next_exception = later_fills.first().map_or(u64::MAX, |fill| fill.event).min(next_omitted);

        if is_listed || op.object().is_some() && image.is_omitted.get(slot).is_some_and(|&it| it) {
            if op.object().is_some() {
                image.is_omitted.resize(image.is_omitted.len().max(slot + 1), false);
                image.is_omitted[slot] = !op.frees();
            }
            // Its edge may be all that orders later events.
            self.make_room(image).push(&Checked { event: Event { op: Op::Attach, ..checked.event }, ..*checked });
        } else if fills.iter().any(|fill| fill.bytes == 0) {
            let limit = image.stage.settings.fill_limit;
            self.make_room(image).insert(None, Action::FillLimit, None, limit.min(1));
            self.compile(image, checked);
            self.make_room(image).insert(None, Action::FillLimit, None, limit);
        } else {
            self.compile(image, checked);
        }
        for fill in fills.iter().filter(|fill| fill.bytes > 0) {
            if !image.is_omitted.get(fill.slot as usize).is_some_and(|&it| it) {
                self.make_room(image).insert(None, Action::Fill, Some(fill.slot), fill.bytes);
            }
        }
    }

    #[inline(never)]
    fn pause(&mut self, Image { stage, state, .. }: &mut Image<M::State>, is_last: bool) {
        stage.play(self.benchmark);
        stage.wait(self.benchmark);
        let process = stage.settings.process;
        let weight = self.benchmark.extent.processes[&process];
        self.meter.read(state, &mut Pause { process, weight, is_last, stage, benchmark: self.benchmark });
    }
}
