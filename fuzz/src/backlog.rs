//! Decides which failure is triaged next, and for how long, so that triage neither starves the search nor keeps a new
//! failure waiting.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use lma_minimizer::race::is_preempted;
use lma_replayer::Signature;
use lmatrace::Trace;

use crate::Reported;
use crate::note::Counts;
use crate::triage::{REDUCTION, Sample, Triage};

/// For all the reductions that are left when the search ends.
const GRACE: Duration = Duration::from_secs(20);
/// The most time for the first reduction of a signature.
const FIRST_REDUCTION: Duration = Duration::from_secs(3);
/// A first reduction gets this much however late it is.
const LEAST_REDUCTION: Duration = Duration::from_secs(1);
/// Annealing starts afresh with each reduction, so a race gets a longer one.
const RACE_REDUCTION: Duration = Duration::from_secs(20);
/// While the search runs, a first reduction starts only if triage has had no more than this share of the time, and any
/// other work that can wait only below the second.
const SHARE_FOR_FIRST_REDUCTIONS: f64 = 0.4;
const SHARE: f64 = 0.15;
const TICK: Duration = Duration::from_millis(100);

/// Is told how the run is going, from several threads.
pub trait Observer: Sync {
    /// `edges` are those that have been reached, and all of them.
    fn progress(&self, _counts: &Counts, _edges: Option<(usize, usize)>, _elapsed: Duration) {}
    fn reducing(&self, _signature: Option<&Signature>) {}
    fn found(&self, _finding: &Reported) {}
    fn note(&self, _text: &str) {}
    /// Ends the search, and cuts the reductions short.
    fn is_cancelled(&self) -> bool {
        false
    }
}

pub enum Work {
    Failure(Sample),
    Cost(usize, Trace),
}

/// Shared by the search and the triage thread.
#[derive(Default)]
pub struct Flags {
    pub is_enough: AtomicBool,
    /// The first sample of some signature is waiting.
    pub has_new_signature: Arc<AtomicBool>,
}

pub struct Backlog<'a> {
    receiver: Receiver<Work>,
    jobs: usize,
    max_findings: usize,
    flags: &'a Flags,
    observer: &'a dyn Observer,
    samples: Vec<Sample>,
    costs: Vec<(usize, Trace)>,
    /// Set once the search has ended.
    deadline: Option<Instant>,
}

impl<'a> Backlog<'a> {
    pub fn new(
        receiver: Receiver<Work>,
        jobs: usize,
        max_findings: usize,
        flags: &'a Flags,
        observer: &'a dyn Observer,
    ) -> Self {
        Self { receiver, jobs, max_findings, flags, observer, samples: Vec::new(), costs: Vec::new(), deadline: None }
    }

    /// Triages until the search has ended and nothing is left, or there are enough findings. It runs no more attempts
    /// at a time than the search has jobs.
    pub fn work_off(self, triage: &mut Triage<'_>) -> anyhow::Result<()> {
        rayon::ThreadPoolBuilder::new().num_threads(self.jobs).build()?.install(|| self.run(triage))
    }

    fn run(mut self, triage: &mut Triage<'_>) -> anyhow::Result<()> {
        let (start, mut busy, mut is_idle) = (Instant::now(), Duration::ZERO, false);
        loop {
            self.receive(if is_idle { TICK } else { Duration::ZERO });
            let began = Instant::now();
            is_idle = !self.step(triage, busy.div_duration_f64(start.elapsed()))?;
            busy += began.elapsed();
            if is_idle && self.deadline.is_some() {
                return Ok(());
            }
        }
    }

    fn receive(&mut self, mut patience: Duration) {
        self.flags.has_new_signature.store(false, Relaxed);
        loop {
            match self.receiver.recv_timeout(std::mem::take(&mut patience)) {
                Ok(Work::Failure(sample)) => self.samples.push(sample),
                Ok(Work::Cost(side, trace)) => self.costs.push((side, trace)),
                Err(RecvTimeoutError::Timeout) => return,
                Err(RecvTimeoutError::Disconnected) => {
                    self.deadline.get_or_insert(Instant::now() + GRACE);
                    return;
                }
            }
        }
    }

    /// Does the most urgent piece of work, and says whether there was any. `time_share` is what triage has had so far.
    fn step(&mut self, triage: &mut Triage<'_>, time_share: f64) -> anyhow::Result<bool> {
        let Self { flags, observer, .. } = *self;
        let is_unfinished = triage.unfinished.take().map(|sample| self.samples.push(sample)).is_some();
        let causes = triage.causes();
        let [is_full, may_be_full] = [causes.start(), causes.end()].map(|&it| it >= self.max_findings);
        triage.is_full = is_full;
        if is_full && !flags.is_enough.swap(true, Relaxed) {
            // Time to finish the reduction, or for one more try at a shorter trace.
            self.deadline = Some(Instant::now() + if is_unfinished { GRACE } else { REDUCTION / 2 });
        }
        let is_late = observer.is_cancelled() || self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        // A signature that has had no chance yet gets one however late it is, so that no finding is lost.
        let is_untried = |sample: &Sample| !triage.is_known(sample) && triage.misses(sample) == 0 && !sample.is_guess();
        self.samples.retain(|sample| match triage.is_known(sample) {
            _ if !triage.is_promising(sample) => false,
            true => !is_late || triage.is_unreduced(sample),
            false => !is_full && (!is_late || is_untried(sample)),
        });
        // New signatures come first while there is room for them, and of those the sample that is quickest to reduce.
        self.samples.sort_by_key(|sample| {
            let is_reduced = triage.is_known(sample) && !triage.is_unreduced(sample);
            let doubt = (sample.is_guess(), triage.is_known(sample), triage.misses(sample), !sample.is_repeatable());
            Reverse((may_be_full && !triage.is_unreduced(sample), is_reduced, doubt, sample.trace.events.len()))
        });

        let has_time = time_share <= SHARE || self.deadline.is_some();
        let waiting = self.samples.iter().map(|sample| &sample.signature).collect::<foldhash::HashSet<_>>().len();
        let left = self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let share = left / waiting.max(1) as u32;
        // The first finding is reduced at once, and so is one that may end the search.
        let is_urgent = time_share <= SHARE_FOR_FIRST_REDUCTIONS || may_be_full || *causes.end() == 1;
        let is_due =
            |sample: &mut Sample| has_time || !triage.is_known(sample) || is_urgent && triage.is_unreduced(sample);
        if let Some(sample) = self.samples.pop_if(is_due) {
            let most = match triage.is_known(&sample) {
                true if triage.is_unreduced(&sample) && self.deadline.is_none() => FIRST_REDUCTION,
                true if is_preempted(&sample.trace) => RACE_REDUCTION,
                _ => REDUCTION,
            };
            observer.reducing(Some(&sample.signature));
            let go_on = || !observer.is_cancelled() && (may_be_full || !flags.has_new_signature.load(Relaxed));
            let least = if triage.is_unreduced(&sample) { LEAST_REDUCTION } else { Duration::ZERO };
            triage
                .take(&sample, share.clamp(least, most), &go_on)?
                .into_iter()
                .for_each(|finding| observer.found(finding));
            observer.reducing(None);
        } else if let Some((side, trace)) = self.costs.pop_if(|_| has_time && !is_late) {
            self.costs.retain(|cost| cost.0 != side);
            triage.costs.take(side, trace, share.min(REDUCTION) / 2)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}
