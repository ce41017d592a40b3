//! Executes steps on a garbage collector, by way of the oracle's mutator.

mod host;
mod port;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::thread::ThreadId;

use lma_candidate::Candidate;
use lma_oracle::Finding;
use lma_oracle::graph::{Census, Effects, Inspector, Judged, Mutator};
use lma_sys::Library;
use lmatrace::graph::{GraphOp, Packed};
use lmatrace::{Concurrency, ObjectId};

use crate::protocol::batch::{Action, Detail, Step};
use crate::protocol::message::{self, Mode, Report, Tally};
use crate::protocol::shared::{Progress, View};
use crate::protocol::timing::CallTime;
use crate::worker::{self, Executor};
use port::Port;

thread_local! {
    /// Whether this thread has made any event but a `collect`.
    static IS_MUTATOR: Cell<bool> = const { Cell::new(false) };
}

pub struct Host {
    port: &'static Port,
    mutator: Mutex<Mutator>,
    /// The thread that opened the collector, which needs no attaching.
    first_thread: ThreadId,
    is_observed: bool,
    /// A thread that only collects is lent to the collector, and works beside the mutator.
    lends_threads: bool,
    is_timed: bool,
    /// See [`crate::Options::why_alive`].
    explains: Option<Vec<ObjectId>>,
}

impl Host {
    pub fn bind(candidate: &Candidate, mode: &Mode, library: &mut Library) -> Result<Self, String> {
        let promises = candidate.contract.collector.clone().ok_or("it is no collector")?;
        let settings = if let Mode::Check(settings) = mode { Some(settings) } else { None };
        let port = Port::open(candidate.collector_table(library)?, &promises, settings.map(|it| &it.options))?;
        let port = Box::leak(Box::new(port));
        let ignored = settings.map(|it| it.options.ignored.clone());
        let mutator = Mutator::new(Inspector::new(port, promises, ignored, settings.map_or(0, |it| it.seed)));
        let (first_thread, is_observed) = (std::thread::current().id(), settings.is_some_and(|it| it.is_observed));
        let (is_timed, explains) = (settings.is_none(), settings.and_then(|it| it.options.why_alive.clone()));
        let lends_threads = settings.is_some_and(|it| it.concurrency == Concurrency::Controlled);
        Ok(Self { port, mutator: Mutex::new(mutator), first_thread, is_observed, lends_threads, is_timed, explains })
    }

    fn mutator(&self) -> MutexGuard<'_, Mutator> {
        // One thread runs at a time, so it can be locked only by one that is stopped inside a call.
        let overlap = |_| worker::conclude(&Report::Unsupported("the calls of two mutators cannot overlap".into()));
        self.mutator.try_lock().unwrap_or_else(overlap)
    }

    /// Gives what the event has caused.
    fn play(&self, op: GraphOp, event: u64) -> Judged<Effects> {
        let mut mutator = match op {
            GraphOp::Collect { work, steps } if self.lends_threads && !IS_MUTATOR.get() => {
                self.port.work(work, steps);
                // A mutator that is stopped inside a call checks the heap when that returns.
                let Ok(mut mutator) = self.mutator.try_lock() else { return Ok(Effects::default()) };
                mutator.inspector.event = event;
                return mutator.inspect_if_collected().map(|()| mutator.inspector.effects);
            }
            _ => self.mutator(),
        };
        IS_MUTATOR.set(true);
        mutator.inspector.event = event;
        mutator.play(op).map(|()| mutator.inspector.effects)
    }

    fn count(&self, event: u64) -> Judged<Effects> {
        let inspector = &mut self.mutator().inspector;
        (inspector.event, inspector.effects) = (event, Effects::default());
        inspector.inspect()?;
        let retention = self.explains.as_ref().map(|objects| inspector.retention(objects));
        message::send(worker::SOCKET, &Report::Counted(Census { retention, ..inspector.census.clone() })).ok();
        Ok(inspector.effects)
    }
}

/// The event that [`Action::Graph`] stands for.
fn decode(step: &Step, detail: &Detail) -> GraphOp {
    let packed = Packed { verb: step.choice, object: detail.object, other: detail.operands[0], fields: step.size };
    packed.unpack().expect("the compiler packed it")
}

impl Executor for Host {
    fn attach_thread(&self) {
        if std::thread::current().id() != self.first_thread {
            self.port.attach();
        }
    }

    fn detach_thread(&self) {
        self.port.detach();
    }

    fn reserve(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn execute(&self, view: View, steps: Range<usize>, progress: &Progress) {
        for index in steps {
            // The model reads only what the collector hands out, so any fault from here on is the collector's.
            progress.mark(index, true);
            let (step, detail) = (&view.steps[index], &view.details[index]);
            port::EVENT.set(detail.event);
            if self.is_observed {
                view.outcomes[index].has_begun.store(1, Relaxed);
            }
            let ticks_before = self.port.ticks();
            let outcome = match step.action {
                Action::Graph => self.play(decode(step, detail), detail.event),
                Action::CheckAll => self.count(detail.event),
                _ => Ok(Effects::default()),
            };
            let effects = outcome.unwrap_or_else(|finding| {
                worker::conclude(&Report::Found(Box::new(Finding { event: Some(detail.event), ..*finding })))
            });
            if self.is_timed {
                let call_time = CallTime { ticks: self.port.ticks() - ticks_before, moved: effects.collected };
                view.call_times[index].store(call_time.encode(), Relaxed);
            } else if self.is_observed {
                view.outcomes[index].address.store(effects.bits(), Relaxed);
            }
        }
    }

    fn tally(&self) -> Tally {
        let mutator = self.mutator();
        let (served, refused) = (mutator.inspector.census.objects, mutator.refused);
        Tally { served, refused, busy_nanos: self.port.busy().as_nanos() as u64, ..Tally::default() }
    }
}
