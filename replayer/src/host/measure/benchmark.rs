//! The candidates that play a trace side by side, each in a fresh worker.

use super::extent::Extent;
use crate::host::supervisor::{Stop, Supervisor};
use crate::protocol::batch::Batch;
use crate::protocol::message::Mode;
use crate::protocol::timing::Settings;
use crate::{Candidate, Options, Status, Verdict};

/// Its results have an entry for each subject: first the empty adapter, then the candidates in their order.
pub struct Benchmark {
    pub(super) subjects: Vec<Subject>,
    pub(super) options: Options,
    pub(super) extent: Extent,
}

pub(super) struct Subject {
    pub candidate: Candidate,
    pub idle: Vec<Supervisor>,
    failure: Option<Verdict>,
}

impl Benchmark {
    pub fn new(candidates: &[Candidate], options: &Options, extent: Extent) -> Self {
        let all = std::iter::once(Candidate::empty()).chain(candidates.iter().cloned());
        let subjects = all.map(|candidate| Subject { candidate, idle: Vec::new(), failure: None }).collect();
        Self { subjects, options: options.clone(), extent }
    }

    pub fn subjects(&self) -> usize {
        self.subjects.len()
    }

    /// Why a subject has dropped out. From then on its figures mean nothing.
    pub fn failure(&self, subject: usize) -> Option<&Verdict> {
        self.subjects[subject].failure.as_ref()
    }
}

impl Subject {
    /// Sets its worker going on a batch. A process's worker is started only now, so that short-lived processes reuse
    /// the same few spawners.
    pub fn start(&mut self, worker: &mut Option<Supervisor>, batch: &mut Batch, options: &Options, settings: Settings) {
        if worker.is_none() && self.failure.is_none() {
            let fresh = self.idle.pop().map_or_else(|| Supervisor::new(&self.candidate), Ok).and_then(|mut fresh| {
                fresh.start(&self.candidate, Mode::Time(settings), options)?;
                Ok(fresh)
            });
            *worker = fresh.map_err(|cause| self.drop_out(cause.into())).ok();
        }
        // Never as the last batch: the worker must stay for the meter.
        self.lend(worker, batch, |worker| Ok(worker.execute(false)?));
    }

    /// Waits until its worker has played the batch.
    pub fn wait(&mut self, worker: &mut Option<Supervisor>, batch: &mut Batch) {
        self.lend(worker, batch, |worker| {
            worker.wait()?;
            if worker.tally.refused > 0 {
                return Err(Stop::Other(Status::Incomplete, "it refused requests that succeeded in the trace".into()));
            }
            Ok(())
        });
    }

    fn lend(
        &mut self,
        worker: &mut Option<Supervisor>,
        batch: &mut Batch,
        work: impl FnOnce(&mut Supervisor) -> Result<(), Stop>,
    ) {
        if let Some(worker) = worker.as_mut().filter(|_| self.failure.is_none()) {
            std::mem::swap(&mut worker.batch, batch);
            work(worker).unwrap_or_else(|stop| self.drop_out(stop));
            std::mem::swap(&mut worker.batch, batch);
        }
        worker.take_if(|_| self.failure.is_some());
    }

    fn drop_out(&mut self, stop: Stop) {
        let (status, reason, finding) = stop.into_parts();
        self.failure = Some(Verdict { finding, ..Verdict::new(status, Some(reason)) });
    }
}
