//! Starts workers, limits their time and memory, and never depends on their health.

mod affinity;
mod crash_report;
mod memory;
mod reports;
mod spawner;
mod symbols;
mod watchdog;

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::process::{self, Pid, Signal};

use crate::host::locations::Locations;
use crate::host::observe::Turn;
use crate::protocol::batch::{Action, Batch, Detail, Role};
use crate::protocol::message::{Job, Mode, Order, Report, Tally};
use crate::protocol::shared::Outcome;
use crate::{Access, Candidate, Census, Finding, Observation, Observed, Options, Status};
use lma_candidate::{Detector, Variant};
use lma_oracle::footprint::Footprint;
use lma_oracle::graph::LoggedCall;
use memory::HeapMeter;
use spawner::Spawner;
use symbols::Symboliser;
pub use symbols::{past_reporting, source_name};
use watchdog::{Look, Watchdog};

/// How often a busy worker is looked at.
const TICK: Duration = Duration::from_millis(20);
const SMALL_BATCH_STEPS: usize = 1000;

/// Why a job ended early.
#[derive(Debug)]
pub enum Stop {
    Found(Box<Finding>),
    Other(Status, String),
}

impl Stop {
    pub fn out_of_time() -> Self {
        Stop::Other(Status::Incomplete, "it took too long for a search".into())
    }

    /// Both are resident bytes.
    pub fn if_too_large(taken: u64, limit: u64) -> Result<(), Stop> {
        let reason = || format!("it took {} MiB, past the limit of {} MiB", taken >> 20, limit >> 20);
        if taken > limit { Err(Stop::Other(Status::ResourceKill, reason())) } else { Ok(()) }
    }

    /// A verdict's status, reason and finding.
    pub fn into_parts(self) -> (Status, String, Option<Finding>) {
        match self {
            Stop::Found(finding) => (finding.kind.status(), finding.signature.to_string(), Some(*finding)),
            Stop::Other(status, reason) => (status, reason, None),
        }
    }
}

impl From<io::Error> for Stop {
    fn from(cause: io::Error) -> Self {
        Stop::Other(Status::InfraError, format!("the lab failed: {cause}"))
    }
}

impl From<Finding> for Stop {
    fn from(finding: Finding) -> Self {
        Stop::Found(Box::new(finding))
    }
}

/// A worker is replaced after this many resets, since the candidate may have drawn random numbers when it was loaded.
const MOST_RESETS: u32 = 2000;
/// After this many workers in a row that could not be reset, no more snapshots are taken.
const MOST_FAILED_RESETS: u32 = 16;

/// Runs one job at a time, each in a fresh process unless its options say that one may be reset.
pub struct Supervisor {
    spawner: Spawner,
    /// Those of the current job, for its limits on time and memory.
    options: Options,
    library: std::path::PathBuf,
    detector: Option<Detector>,
    symboliser: Symboliser,
    locations: Locations,
    pid: Option<Pid>,
    /// Whether the spawner has yet to report the end of a job.
    is_running: bool,
    is_executing: bool,
    is_timed: bool,
    /// Whether the worker has been reset and waits for a job, and how many jobs it has had before this one.
    is_idle: bool,
    earlier_jobs: u32,
    failed_resets: u32,
    /// This process's own copy of what is in shared memory.
    pub batch: Batch,
    /// Those of the candidate that the worker uses.
    pub symbols: Vec<String>,
    pub collector_calls: Vec<LoggedCall>,
    meter: HeapMeter,
    pub tally: Tally,
    pub census: Option<Census>,
    /// When it last looked at a worker that it was waiting for.
    pub looked_at: Option<Instant>,
}

impl Supervisor {
    /// Its workers have this candidate's environment.
    pub fn new(candidate: &Candidate) -> io::Result<Self> {
        affinity::part();
        let spawner = Spawner::start(candidate)?;
        let locations = match candidate.built_as {
            Variant::Scheduled => Locations::load(&candidate.library, spawner.shared())?,
            _ => Locations::default(),
        };
        Ok(Self {
            spawner,
            locations,
            options: Options::default(),
            library: candidate.library.clone(),
            detector: candidate.detector.clone(),
            symboliser: symbols::Symboliser::new(candidate.sources.clone()),
            pid: None,
            is_running: false,
            is_executing: false,
            is_timed: false,
            is_idle: false,
            earlier_jobs: 0,
            failed_resets: 0,
            batch: Batch::default(),
            symbols: Vec::new(),
            collector_calls: Vec::new(),
            meter: HeapMeter::default(),
            tally: Tally::default(),
            census: None,
            looked_at: None,
        })
    }

    pub fn start(&mut self, candidate: &Candidate, mut mode: Mode, options: &Options) -> io::Result<()> {
        self.is_idle &= options.resets && self.earlier_jobs < MOST_RESETS;
        self.end()?;
        self.options.clone_from(options);
        if let Mode::Check(check) = &mut mode {
            check.options.resets &= self.failed_resets < MOST_FAILED_RESETS;
        }
        self.spawner.reset();
        self.spawner.shared().is_quick.store(options.is_quick.into(), Relaxed);
        self.is_timed = matches!(mode, Mode::Time(_));
        self.batch.details.clear();
        self.meter = HeapMeter::default();
        (self.is_running, self.tally, self.census) = (true, Tally::default(), None);
        let is_reused = std::mem::take(&mut self.is_idle);
        self.earlier_jobs = if is_reused { self.earlier_jobs + 1 } else { 0 };
        self.spawner.send(&match mode {
            Mode::Check(check) if is_reused => Order::Restart(Box::new(check)),
            mode => Order::Start(Box::new(Job { candidate: candidate.clone(), mode })),
        })
    }

    /// Sets the worker going on `self.batch`. The batch before it has been waited for.
    pub fn execute(&mut self, is_last: bool) -> io::Result<()> {
        self.is_executing = true;
        let posted = self.spawner.shared().post(&self.batch, self.is_timed);
        // A thread that the worker started meanwhile would stay on that processor.
        let is_small = !is_last && self.options.resets && posted.steps < SMALL_BATCH_STEPS;
        match self.pid.filter(|_| is_small && self.batch.runs.iter().all(|run| run.role == Role::Main)) {
            Some(worker) => affinity::stay_with(worker),
            None => affinity::part(),
        }
        self.spawner.send(&Order::Execute { posted, is_last })
    }

    /// Waits until the batch is done.
    pub fn wait(&mut self) -> Result<(), Stop> {
        // Ticks are counted, not time, so that a suspended machine does not look like a hang.
        let (mut watchdog, mut still_ticks, mut processor_time) = (Watchdog::default(), 0, 0);
        while self.is_executing {
            let report = self.receive(Some(TICK))?;
            self.looked_at = Some(Instant::now());
            match report {
                Some(Report::Executed(tally)) => {
                    (self.is_executing, self.tally) = (false, tally);
                    self.failed_resets += u32::from(self.options.resets);
                }
                Some(Report::Reset(tally)) => {
                    (self.is_executing, self.tally, self.is_idle, self.failed_resets) = (false, tally, true, 0);
                }
                Some(Report::CannotReset(cause)) => {
                    tracing::debug!(library = %self.library.display(), "every trace gets a fresh process: {cause}");
                    self.failed_resets = MOST_FAILED_RESETS;
                }
                Some(Report::Bound(symbols)) => self.symbols = symbols,
                Some(Report::Calling(call)) => self.collector_calls.push(call),
                Some(Report::Counted(census)) => self.census = Some(census),
                Some(Report::Started { .. }) => {}
                Some(Report::Blocked(cause)) => return Err(Stop::Other(Status::Blocked, cause)),
                Some(Report::Unsupported(cause)) => return Err(Stop::Other(Status::Unsupported, cause)),
                Some(Report::Broken(cause)) => return Err(io::Error::other(cause).into()),
                Some(Report::Found(finding)) => return Err(self.with_output(*finding)),
                Some(Report::Breach(finding)) => return Err(self.breach(*finding)),
                Some(Report::Signalled) => return Err(self.crash(None, None)),
                Some(Report::Exited { signal: Some(libc::SIGKILL), .. }) => {
                    return Err(Stop::Other(
                        Status::ResourceKill,
                        "the worker was killed from outside, as for lack of memory".into(),
                    ));
                }
                Some(Report::Exited { code, signal }) => return Err(self.crash(code, signal)),
                None => {
                    let [resident, mapped] = self.bytes();
                    let is_still = watchdog.is_still(Look { position: self.positions(), resident, mapped });
                    if watchdog.maps_endlessly() && resident > self.options.memory {
                        return Err(self.hang("a call kept mapping memory, up to the limit".into()));
                    }
                    Stop::if_too_large(resident, self.options.memory)?;
                    still_ticks =
                        if is_still { still_ticks + u32::from(!self.is_starved(&mut processor_time)) } else { 0 };
                    if TICK * still_ticks >= self.options.timeout {
                        return Err(self.hang(format!("no thread got any further in {:?}", self.options.timeout)));
                    }
                    if !is_still && self.options.must_stop() {
                        return Err(Stop::out_of_time());
                    }
                }
            }
        }
        Ok(())
    }

    /// Ends the worker and all that it started, and waits until it is gone. One that has been reset is kept.
    pub fn end(&mut self) -> io::Result<()> {
        affinity::part();
        while self.is_running && !self.is_idle {
            if let Some(pid) = self.pid {
                process::kill_process(pid, Signal::KILL)?;
            }
            self.receive(None)?;
        }
        self.is_executing = false;
        Ok(())
    }

    fn receive(&mut self, patience: Option<Duration>) -> io::Result<Option<Report>> {
        let report = self.spawner.receive(patience)?;
        match report {
            Some(Report::Started { pid }) => self.pid = Pid::from_raw(pid),
            Some(Report::Exited { .. }) => (self.is_running, self.pid) = (false, None),
            _ => {}
        }
        Ok(report)
    }

    /// `None` for a worker that is gone.
    pub fn process(&self) -> Option<Process> {
        Process::new(self.pid?.as_raw_pid()).ok()
    }

    /// The last of what the latest worker printed, if anything.
    pub fn output(&mut self) -> Option<String> {
        Some(self.spawner.output()).filter(|text| !text.is_empty())
    }

    /// The lab's own share included. Zero for a worker that is gone.
    pub fn resident_bytes(&self) -> u64 {
        self.bytes()[0]
    }

    /// Those that are resident, and those that are mapped.
    fn bytes(&self) -> [u64; 2] {
        let pages = self.process().and_then(|worker| worker.statm().ok());
        pages.map_or([0; 2], |pages| [pages.resident, pages.size].map(|count| count * lma_sys::PAGE as u64))
    }

    /// What the candidate's heap takes, give or take a constant.
    pub fn heap_bytes(&mut self) -> Result<u64, Stop> {
        let bytes = self.process().and_then(|worker| self.meter.read(&worker)).ok_or_else(|| self.unreadable())?;
        Ok(bytes.saturating_sub(self.tally.address_map_bytes))
    }

    /// Whether the candidate has used more ranges of addresses than the model can follow much longer.
    pub fn is_model_crowded(&self) -> bool {
        self.meter.is_crowded()
    }

    pub fn footprint(&mut self) -> Result<Footprint, Stop> {
        let resident =
            self.process().and_then(|worker| memory::resident_bytes(&worker)).ok_or_else(|| self.unreadable())?;
        Ok(Footprint { resident, mapped: self.spawner.shared().mapped_bytes.load(Relaxed) })
    }

    /// For a worker whose memory cannot be read between batches. One more batch shows whether it has crashed.
    fn unreadable(&mut self) -> Stop {
        self.batch = Batch { cells: self.batch.cells, ..Batch::default() };
        let outcome = self.execute(false).map_err(Stop::from).and_then(|()| self.wait());
        outcome.err().unwrap_or_else(|| io::Error::other("it cannot read its worker's memory in /proc").into())
    }

    /// What a timed worker wrote down for each step of its latest batch.
    pub fn call_times(&self) -> &[AtomicU64] {
        &self.spawner.shared().call_times
    }

    /// Whether the worker has wanted a processor, and hardly had one since it had used `nanos` of them.
    fn is_starved(&self, nanos: &mut u64) -> bool {
        let (mut used, mut wants_to_run) = (0u64, false);
        for task in self.process().and_then(|worker| worker.tasks().ok()).into_iter().flatten().flatten() {
            wants_to_run |= task.stat().is_ok_and(|stat| stat.state == 'R');
            used += task.schedstat().map_or(0, |times| times.sum_exec_runtime);
        }
        let gained = Duration::from_nanos(used.saturating_sub(std::mem::replace(nanos, used)));
        // A kernel without these statistics shows no time at all.
        wants_to_run && used > 0 && gained < TICK / 10
    }

    /// Takes effect with the next batch.
    pub fn hurry_clocks(&self, is_hurried: bool) {
        self.spawner.shared().hurries_clocks.store(is_hurried.into(), Relaxed);
    }

    /// Only between batches, and while no block that was made under the other setting is used.
    pub fn set_repeating(&self, is_repeating: bool) {
        self.spawner.shared().repeats.store(is_repeating.into(), Relaxed);
    }

    pub fn was_reset(&self) -> bool {
        self.earlier_jobs > 0
    }

    pub fn has_unfired_fault(&self) -> bool {
        self.spawner.shared().faults_unfired.load(Relaxed) != 0
    }

    pub fn faults_fired(&self) -> u64 {
        self.spawner.shared().faults_fired.load(Relaxed)
    }

    /// Adds what the steps of the latest batch did, but for repetitions of events that are there already.
    pub fn take_observations(&self, run: &mut Observed) {
        let Observed { observations, accesses, turns, preemptions, repeated_calls, .. } = run;
        let shared = self.spawner.shared();
        let log = shared.take_log();
        accesses.reserve(log.size_hint().0);
        accesses.extend(log.filter_map(|point| {
            Some(Access {
                event: self.batch.details.get(point.step as usize)?.event,
                site: point.site,
                visits: point.visits,
                location: self.locations.name(point.location, point.nth)?,
                address: point.address as u64,
                is_relaxed: point.detail == 0,
            })
        }));
        for ((&Detail { event, .. }, outcome), step) in
            self.batch.details.iter().zip(&shared.outcomes).zip(&self.batch.steps)
        {
            let (has_begun, is_scheduled) = (outcome.has_begun.load(Relaxed), outcome.turns[0].load(Relaxed) != 0);
            let (address, usable) = (outcome.address.load(Relaxed), outcome.usable.load(Relaxed));
            outcome.has_begun.store(0, Relaxed);
            outcome.address.store(0, Relaxed);
            if (has_begun != 0 || is_scheduled) && event > observations.last().map_or(0, |latest| latest.event) {
                let points = outcome.points.load(Relaxed);
                observations.push(Observation { event, op: lmatrace::Op::Attach, address, usable, points });
                let numbers = outcome.turns.iter().map(|number| number.load(Relaxed)).take_while(|&number| number != 0);
                turns.extend(numbers.zip(0..).map(|(number, index)| Turn { number, event, is_first: index == 0 }));
                preemptions.extend(self.places(outcome).map(|place| (event, place)));
            } else {
                use Action::{Aligned, Calloc, Free, Malloc, Realloc};
                let is_call = matches!(step.action, Malloc | Free | Calloc | Realloc | Aligned);
                *repeated_calls += u64::from(has_begun != 0 && is_call);
            }
            is_scheduled.then(|| outcome.clear_schedule());
        }
    }

    /// Where a step was preempted.
    fn places(&self, outcome: &Outcome) -> impl Iterator<Item = lmatrace::Location> {
        outcome.preemptions().filter_map(|[location, nth]| self.locations.name(location, nth))
    }

    /// The first event of the latest job that never came to the place of its preemption.
    pub fn take_missed_preemption(&self) -> Option<u64> {
        Some(self.spawner.shared().missed_preemption.swap(0, Relaxed)).filter(|&event| event != 0)
    }

    /// Clears the counters for the next job.
    pub fn take_coverage(&self) -> Vec<u8> {
        self.spawner.shared().take_coverage()
    }

    /// The ids of the edges or points that its jobs have reached.
    pub fn reached(&self) -> impl Iterator<Item = u32> {
        self.spawner.shared().reached_ids()
    }

    /// A number that changes whenever a thread gets on.
    fn positions(&self) -> u64 {
        let runs = &self.spawner.shared().progress[..self.batch.runs.len()];
        let position = |run: &crate::protocol::shared::Progress| match run.current() {
            Some((step, _)) => step as u64 + 1,
            None => u64::from(run.task.load(Relaxed) != 0) << 32,
        };
        runs.iter().map(position).fold(self.spawner.shared().heartbeats.load(Relaxed), u64::wrapping_add)
    }

    fn with_output(&mut self, mut finding: Finding) -> Stop {
        let outcomes = self.spawner.shared().outcomes.iter().zip(&self.batch.details);
        let places = outcomes.flat_map(|(outcome, detail)| self.places(outcome).map(|place| (place, detail.event)));
        if let Some((at, event)) = { places }.find(|(at, _)| at.kind == lmatrace::Point::StaleRead) {
            finding.seen += &format!(
                ", after event {event} read old values from {} line(s) into {} on: an atomic lacks an acquire or a release. \
                 x86 orders such reads anyway, so a C program shows this only under ThreadSanitizer",
                at.line, at.function
            );
        }
        Finding {
            output: self.spawner.output(),
            needs_preload: self.spawner.shared().serves_libc.load(Relaxed) != 0,
            ..finding
        }
        .into()
    }
}
