//! Plays a trace on several candidates side by side.
//!
//! Each has a fresh worker, and they take turns at each batch in a random order, one at a time. A machine whose speed
//! drifts from one second to the next thus slows them all alike, and the trace is decoded once for all of them.

use lmatrace::{Checked, Concurrency, ProcessId, Reader};

use super::{Laps, Settings};
use crate::batch::Batch;
use crate::compile::Compiler;
use crate::images::{self, Pass};
use crate::message::{Job, Mode};
use crate::supervisor::{Limits, Stop, Supervisor};
use crate::{Candidate, Options, Status, Verdict};

/// Its results have an entry for each *lane*: first the empty adapter, then the candidates in their order.
pub struct Race {
    lanes: Vec<Lane>,
    limits: Limits,
    touches: bool,
}

struct Lane {
    candidate: Candidate,
    idle: Vec<Supervisor>,
    failure: Option<Verdict>,
}

/// Takes one kind of figure from the workers, between batches.
pub(super) trait Gauge {
    fn laps(&self) -> Laps {
        Laps::None
    }

    /// Whether the batch must end before this event.
    fn is_due(&mut self, _next: &Checked) -> bool {
        false
    }

    fn read(&mut self, pause: &Pause<'_>);
}

/// The moment when every worker of a process has played a batch.
pub(super) struct Pause<'a> {
    pub process: ProcessId,
    pub batch: &'a Batch,
    /// By lane. One that has failed has none.
    pub workers: &'a [Option<Supervisor>],
    pub is_last: bool,
}

impl Pause<'_> {
    pub fn lanes(&self) -> impl Iterator<Item = (usize, &Supervisor)> {
        self.workers.iter().enumerate().filter_map(|(lane, worker)| Some((lane, worker.as_ref()?)))
    }
}

impl Race {
    /// With `touches`, each page of each block is written to.
    pub fn new(candidates: &[Candidate], options: &Options, touches: bool) -> Self {
        let all = std::iter::once(Candidate::empty()).chain(candidates.iter().cloned());
        let lanes = all.map(|candidate| Lane { candidate, idle: Vec::new(), failure: None }).collect();
        Self { lanes, limits: options.limits(), touches }
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    /// Why a lane has dropped out. From then on its figures mean nothing.
    pub fn failure(&self, lane: usize) -> Option<&Verdict> {
        self.lanes[lane].failure.as_ref()
    }

    pub(super) fn run<G: Gauge>(&mut self, mut trace: Reader<'_>, gauge: G) -> Result<G, lmatrace::Error> {
        // A spawner's workers all have its address layout, whose luck would otherwise last through every round.
        self.lanes.iter_mut().for_each(|lane| lane.idle.clear());
        let header = trace.header().clone();
        let mut round = Round { concurrency: header.schedule(), race: self, gauge };
        images::deal(&mut round, &header, trace.events())?;
        Ok(round.gauge)
    }
}

struct Round<'a, G> {
    race: &'a mut Race,
    concurrency: Concurrency,
    gauge: G,
}

struct Image {
    process: ProcessId,
    compiler: Compiler,
    batch: Batch,
    /// Taken with the first batch, so that short-lived processes share a few.
    workers: Vec<Option<Supervisor>>,
}

impl<G: Gauge> Pass for Round<'_, G> {
    type Image = Image;
    /// A lane that fails drops out, and the others go on.
    type Stop = std::convert::Infallible;

    fn begin(&mut self, process: ProcessId) -> Image {
        let workers = self.race.lanes.iter().map(|_| None).collect();
        Image { process, compiler: Compiler::new(self.concurrency), batch: Batch::default(), workers }
    }

    #[inline(always)]
    fn push(&mut self, image: &mut Image, checked: &Checked) -> Result<(), Self::Stop> {
        if self.gauge.is_due(checked) || image.compiler.is_full() {
            self.play(image, false);
        }
        image.compiler.push(checked);
        Ok(())
    }

    fn finish(&mut self, image: &mut Image, _: u64) -> Result<(), Self::Stop> {
        self.play(image, true);
        for (lane, worker) in self.race.lanes.iter_mut().zip(&mut image.workers) {
            // A supervisor that cannot end its worker is dropped, which does.
            lane.idle.extend(worker.take().and_then(|mut worker| worker.end().is_ok().then_some(worker)));
        }
        Ok(())
    }
}

impl<G: Gauge> Round<'_, G> {
    fn play(&mut self, image: &mut Image, is_last: bool) {
        image.compiler.exchange(&mut image.batch);
        let settings = Settings { touches: self.race.touches, laps: self.gauge.laps(), process: image.process };
        let mut turns: Vec<_> = self.race.lanes.iter_mut().zip(&mut image.workers).collect();
        fastrand::shuffle(&mut turns);
        for (lane, worker) in turns {
            if lane.failure.is_none()
                && let Err(stop) = lane.play(worker, &mut image.batch, self.race.limits, settings)
            {
                let (status, reason, finding) = stop.into_parts();
                lane.failure = Some(Verdict { finding, ..Verdict::new(status, Some(reason)) });
            }
            worker.take_if(|_| lane.failure.is_some());
        }
        self.gauge.read(&Pause { process: image.process, batch: &image.batch, workers: &image.workers, is_last });
    }
}

impl Lane {
    fn play(
        &mut self,
        worker: &mut Option<Supervisor>,
        batch: &mut Batch,
        limits: Limits,
        settings: Settings,
    ) -> Result<(), Stop> {
        let worker = match worker {
            Some(worker) => worker,
            vacant => {
                let mut fresh = self.idle.pop().map_or_else(|| Supervisor::new(&self.candidate, limits), Ok)?;
                fresh.start(Job { candidate: self.candidate.clone(), mode: Mode::Time(settings) })?;
                vacant.insert(fresh)
            }
        };
        std::mem::swap(&mut worker.batch, batch);
        // Never as the last batch: the worker must stay for the gauge.
        let outcome = worker.execute(false).map_err(Stop::from).and_then(|()| worker.wait());
        std::mem::swap(&mut worker.batch, batch);
        outcome?;
        if worker.tally.refused > 0 {
            return Err(Stop::Other(Status::Incomplete, "it refused requests that succeeded in the trace".into()));
        }
        Ok(())
    }
}
