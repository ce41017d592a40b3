//! Executes steps on a garbage collector, by way of the oracle's mutator.

mod host;
mod port;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::ThreadId;

use lma_candidate::{Candidate, Feature};
use lma_oracle::Finding;
use lma_oracle::graph::{Census, Effects, Heap, Inspector, Judged, Locals};
use lma_sys::Library;
use lmatrace::graph::{GraphOp, Packed};
use lmatrace::{Concurrency, ObjectId};

use crate::protocol::batch::{Action, Detail, Step};
use crate::protocol::message::{self, Mode, Report, Tally};
use crate::protocol::shared::{Progress, View};
use crate::protocol::timing::CallTime;
use crate::worker::{self, Executor};
use port::{Port, Tables};

thread_local! {
    /// A thread has them from its first event that is no `collect` of a lent thread.
    static LOCALS: Cell<Option<&'static Mutex<Locals>>> = const { Cell::new(None) };
}

pub struct Host {
    port: &'static Port,
    heap: Heap,
    /// For a collector whose threads are all one mutator.
    common_locals: Option<&'static Mutex<Locals>>,
    /// The thread that opened the collector, which needs no attaching.
    first_thread: ThreadId,
    is_observed: bool,
    /// A thread that only collects is lent to the collector, and works beside the mutator.
    lends_threads: bool,
    is_timed: bool,
    /// See [`crate::Options::why_alive`].
    explains: Option<Vec<ObjectId>>,
}

fn open_once(candidate: &Candidate, library: &mut Library, is_checked: bool) -> Result<Tables, String> {
    static OPENED: OnceLock<Result<Tables, String>> = OnceLock::new();
    let promises = candidate.contract.collector.as_ref().ok_or("it is no collector")?;
    OPENED.get_or_init(|| port::open(candidate.collector_table(library)?, promises, is_checked)).clone()
}

/// Is called before a worker's snapshot, since starting a runtime can take as long as a hundred traces. A concurrent
/// collector may start threads, which no snapshot holds. Each job reports a failure itself.
pub fn open_for_all_jobs(candidate: &Candidate, library: &mut Library) {
    if candidate.contract.collector.as_ref().is_some_and(|promises| !promises.has(Feature::Concurrent)) {
        open_once(candidate, library, true).ok();
    }
}

impl Host {
    pub fn bind(candidate: &Candidate, mode: &Mode, library: &mut Library) -> Result<Self, String> {
        let promises = candidate.contract.collector.clone().ok_or("it is no collector")?;
        let settings = if let Mode::Check(settings) = mode { Some(settings) } else { None };
        let tables = open_once(candidate, library, settings.is_some())?;
        let port = &*Box::leak(Box::new(Port::new(tables, library, settings.is_some_and(|it| it.options.logs_calls))));
        let concurrency = settings.map_or(Concurrency::Serial, |it| it.concurrency);
        let overlaps = promises.has(Feature::Overlapping) && concurrency != Concurrency::Serial;
        let ignored = settings.map(|it| it.options.ignored.clone());
        Ok(Self {
            port,
            heap: Heap::new(Inspector::new(port, promises, ignored, settings.map_or(0, |it| it.seed)), overlaps),
            common_locals: (!port.keeps_threads_apart()).then(|| &*Box::leak(Box::default())),
            first_thread: std::thread::current().id(),
            is_observed: settings.is_some_and(|it| it.is_observed),
            lends_threads: concurrency == Concurrency::Controlled,
            is_timed: settings.is_none(),
            explains: settings.and_then(|it| it.options.why_alive.clone()),
        })
    }

    fn locals(&self) -> MutexGuard<'static, Locals> {
        let locals = LOCALS.get().or(self.common_locals).unwrap_or_else(|| Box::leak(Box::default()));
        LOCALS.set(Some(locals));
        // Only common ones can be locked, by a thread that is stopped inside a call.
        let overlap = |_| worker::conclude(&Report::Unsupported("the calls of two mutators cannot overlap".into()));
        locals.try_lock().unwrap_or_else(overlap)
    }

    /// Gives what the event has caused.
    fn play(&self, op: GraphOp, event: u64) -> Judged<Effects> {
        match op {
            GraphOp::Collect { work, steps } if self.lends_threads && LOCALS.get().is_none() => {
                self.port.work(work, steps);
                self.heap.inspect_between_events(event, |inspector| inspector.inspect_if_collected().map(drop))
            }
            _ => self.heap.play(&mut self.locals(), op, event),
        }
    }

    fn count(&self, event: u64) -> Judged<Effects> {
        self.heap.inspect_between_events(event, |inspector| {
            inspector.inspect()?;
            let retention = self.explains.as_ref().map(|objects| inspector.retention(objects));
            message::send(worker::SOCKET, &Report::Counted(Census { retention, ..inspector.census.clone() })).ok();
            Ok(())
        })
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
        if self.common_locals.is_none() && LOCALS.get().is_some() {
            self.heap.drop_locals(&mut self.locals());
        }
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
        let (served, refused) = self.heap.served_and_refused();
        Tally { served, refused, busy_nanos: self.port.busy().as_nanos() as u64, ..Tally::default() }
    }
}
