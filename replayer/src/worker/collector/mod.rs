//! Executes steps on a garbage collector, by way of the oracle's mutator.

mod host;
mod port;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::thread::ThreadId;

use lma_candidate::Candidate;
use lma_oracle::Finding;
use lma_oracle::graph::{Inspector, Mutator};
use lma_sys::Library;
use lmatrace::graph::{GraphOp, Packed};

use crate::protocol::batch::{Action, Detail, Step};
use crate::protocol::message::{self, Mode, Report, Tally};
use crate::protocol::shared::{Progress, View};
use crate::protocol::timing::CallTime;
use crate::worker::{self, Executor};
use port::Port;

pub struct Host {
    port: &'static Port,
    /// The lock also keeps two threads from calling the collector at once.
    mutator: Mutex<Mutator>,
    /// The thread that opened the collector, which needs no attaching.
    first_thread: ThreadId,
    is_observed: bool,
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
        Ok(Self { port, mutator: Mutex::new(mutator), first_thread, is_observed })
    }

    fn mutator(&self) -> MutexGuard<'_, Mutator> {
        self.mutator.lock().expect("a panic ends the worker")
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
            let _turn = self.mutator();
            self.port.attach();
        }
    }

    fn detach_thread(&self) {
        let _turn = self.mutator();
        self.port.detach();
    }

    fn reserve(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn execute(&self, view: View, steps: Range<usize>, progress: &Progress) {
        let mut mutator = self.mutator();
        for index in steps {
            // The model reads only what the collector hands out, so any fault from here on is the collector's.
            progress.mark(index, true);
            let (step, detail) = (&view.steps[index], &view.details[index]);
            mutator.inspector.event = detail.event;
            let ticks_before = self.port.ticks();
            let outcome = match step.action {
                Action::Graph => mutator.play(decode(step, detail)),
                Action::CheckAll => mutator.inspector.inspect().map(|()| {
                    message::send(worker::SOCKET, &Report::Counted(mutator.inspector.census.clone())).ok();
                }),
                _ => Ok(()),
            };
            if let Err(finding) = outcome {
                worker::conclude(&Report::Found(Box::new(Finding { event: Some(detail.event), ..*finding })));
            }
            if mutator.inspector.ignored.is_none() {
                let call_time = CallTime { ticks: self.port.ticks() - ticks_before, moved: mutator.has_collected };
                view.call_times[index].store(call_time.encode(), Relaxed);
            } else if self.is_observed {
                view.outcomes[index].has_begun.store(1, Relaxed);
                view.outcomes[index].address.store(mutator.inspector.effects.bits(), Relaxed);
            }
        }
    }

    fn tally(&self) -> Tally {
        let mutator = self.mutator();
        let (served, refused) = (mutator.inspector.census.objects, mutator.refused);
        Tally { served, refused, busy_nanos: self.port.busy().as_nanos() as u64, ..Tally::default() }
    }
}
