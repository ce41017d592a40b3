//! One checked replay, from events to a verdict.

mod admission;
mod caches;
mod misuse;
mod pool;
mod release;
mod repetition;

use std::time::Duration;

use lmatrace::{Checked, Concurrency, Event, Header, Op, ProcessId, Profile, Validator};

use crate::host::compile::Compiler;
use crate::host::images::{self, Pass};
use crate::host::supervisor::{Stop, Supervisor};
use crate::protocol::batch::MOST_PREEMPTIONS;
use crate::protocol::message::{Check, Mode};
use crate::worker;
use crate::{Candidate, Kind, Observed, Options, Signature, Status, Verdict};
use admission::Admission;
use lma_oracle::growth::Cycle;
use lma_sys::elf::{self, Import};
pub use pool::Pool;
use strum::IntoEnumIterator;

const QUICK_TIMEOUT: Duration = Duration::from_millis(200);
/// One thread runs at a time and none sleeps, and reducing a race takes thousands of runs.
const QUICK_CONTROLLED_TIMEOUT: Duration = Duration::from_millis(40);

/// A process of the trace.
#[derive(Default)]
pub struct Image {
    process: ProcessId,
    compiler: Compiler,
    /// It is taken from the pool with the first batch, so that short-lived processes can share a few supervisors.
    supervisor: Option<Supervisor>,
    /// Its worker's resident bytes after the latest batch.
    resident: u64,
    admission: Admission,
    cycle: Option<Cycle>,
    /// Requests refused before the cycle's first round.
    refused_before_cycle: u64,
    /// Kept only where the contract promises to give memory back.
    resident_at_snapshot: Option<u64>,
    /// An earlier session has left its worker waiting for more events.
    is_paused: bool,
}

/// What follows a part of a replay.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    /// The blocks that are left are checked, and the worker ends.
    End,
    /// The verdict waits until the worker has run the part.
    Wait,
    /// The verdict is that of the earlier parts. The next one can be made while the worker runs this one.
    GoOn,
}

/// One library of the candidate.
pub struct Build {
    pub candidate: Candidate,
    /// Those that a worker may replace, as to inject faults.
    imports: Vec<Import>,
}

impl Build {
    pub fn new(candidate: Candidate) -> Self {
        let imports = elf::imports(&candidate.library, worker::can_redirect).into_iter().filter(|it| !it.is_defined);
        Self { imports: imports.collect(), candidate }
    }
}

pub struct Session<'a> {
    build: &'a Build,
    pool: &'a Pool,
    options: Options,
    header: &'a Header,
    is_observed: bool,
    run: Observed,
    totals: Totals,
}

/// What has happened so far in all processes of the trace.
#[derive(Default)]
struct Totals {
    symbols: Vec<String>,
    /// The resident bytes of all workers.
    resident: u64,
    /// Whether the trace makes the system refuse memory at all, and whether any such event never took effect.
    injects: bool,
    has_unfired: bool,
    abuse: Option<Checked>,
    missed_preemption: Option<u64>,
}

impl Pass for Session<'_> {
    type Image = Image;
    type Stop = Stop;

    fn begin(&mut self, process: ProcessId) -> Image {
        Image { process, compiler: Compiler::new(self.header.schedule()), ..Image::default() }
    }

    #[inline(always)]
    fn push(&mut self, image: &mut Image, checked: &Checked) -> Result<(), Stop> {
        let op = checked.event.op;
        if let Some(what) = image.admission.objection(&self.build.candidate.contract, checked) {
            return Err(Stop::Other(
                Status::Unsupported,
                format!("event {} {what}, which the contract rules out", checked.number),
            ));
        }
        if let Op::Call(call) = op {
            self.admit_call(call, checked.number)?;
        }
        self.run.verdict.calls += u64::from(op.is_call());
        self.totals.injects |= op.injects();
        if matches!(op, Op::Abuse { .. }) {
            self.totals.abuse.get_or_insert(*checked);
        }
        self.compile(image, checked)?;
        if let Some(event) = image.compiler.overfull {
            let reason = format!("event {event} has more than {MOST_PREEMPTIONS} preemptions");
            return Err(Stop::Other(Status::Unsupported, reason));
        }
        if image.cycle.is_some() || matches!(op, Op::Snapshot) {
            self.follow_cycle(image, checked)?;
        }
        Ok(())
    }

    /// Checks what the process leaves live, as part of event `number`.
    fn finish(&mut self, image: &mut Image, number: u64) -> Result<(), Stop> {
        self.await_release(image)?;
        self.add_on_main(image, Op::Checkpoint, number)?;
        self.settle(image, true)?;
        Ok(self.release(image)?)
    }

    fn abandon(&mut self, image: &mut Image, mut stop: Stop) -> Stop {
        if let Stop::Found(finding) = &mut stop {
            finding.process = image.process;
            // The code that crashed is gone, so the stack names nothing.
            let is_late = image.admission.unloaded_at.is_some_and(|unload| finding.event.is_none_or(|it| it > unload));
            if is_late && finding.kind == Kind::Crash && finding.seen.starts_with("SIGSEGV") {
                finding.signature.place = Some("SIGSEGV:after_unload".into());
                finding.expected = "no key destructor, handler or thread of a library runs once it is closed".into();
            }
        }
        // A supervisor that fails here is dropped, and the reason to stop stays the first one.
        self.release(image).ok();
        stop
    }
}

impl<'a> Session<'a> {
    pub fn new(build: &'a Build, pool: &'a Pool, options: &Options, header: &'a Header, is_observed: bool) -> Self {
        let own_damage = misuse::OWN_DAMAGE.map(Signature::from);
        let mut options = options.ignoring(if header.profile == Profile::Misuse { &own_damage } else { &[] });
        options.whole = options.whole.clamp(64, 1 << 62).next_power_of_two();
        if options.is_quick {
            let is_controlled = header.concurrency == Concurrency::Controlled;
            options.timeout = if is_controlled { QUICK_CONTROLLED_TIMEOUT } else { QUICK_TIMEOUT };
        }
        let run = Verdict::new(Status::Pass, None).into();
        Self { build, pool, options, header, is_observed, run, totals: Totals::default() }
    }

    /// Gives the symbols in use.
    pub fn probe(mut self) -> Result<Vec<String>, Box<Verdict>> {
        let mut image = self.begin(0);
        match self.finish(&mut image, 0) {
            Ok(()) => Ok(self.totals.symbols),
            Err(stop) => Err(Box::new(self.conclude(Some(stop)).verdict)),
        }
    }

    pub fn run(
        mut self,
        events: impl Iterator<Item = Result<Checked, lmatrace::Error>>,
    ) -> Result<Observed, lmatrace::Error> {
        let header = self.header;
        if let Some((name, value)) =
            header.env.iter().find(|(name, value)| !self.build.candidate.has_option(name, value))
        {
            let reason = format!("the trace sets {name:?} to {value:?}, which the manifest's [vary] does not list");
            return Ok(self.conclude(Some(Stop::Other(Status::Unsupported, reason))));
        }
        let stop = images::dispatch(&mut self, header, events)?;
        let stop = match self.totals.abuse {
            Some(abuse) => Some(misuse::judge(stop, abuse, &self.build.candidate.contract)),
            None => stop,
        };
        Ok(self.conclude(stop))
    }

    /// Runs further events of a process. Unless they are the last or the run stops, its worker then stays for more.
    pub fn run_more(
        mut self,
        image: &mut Option<Image>,
        (events, validator): (&[Event], &mut Validator),
        then: Then,
    ) -> Result<Observed, lmatrace::Error> {
        let mut running = image.take().unwrap_or_else(|| self.begin(0));
        let (mut outcome, mut latest) = (Ok(()), 0);
        for &event in events {
            let checked = validator.accept(event)?;
            (outcome, latest) = (self.push(&mut running, &checked), checked.number);
            if outcome.is_err() {
                break;
            }
        }
        let end = |()| match then {
            Then::End => self.finish(&mut running, latest),
            Then::Wait | Then::GoOn => self.pause(&mut running, then == Then::Wait),
        };
        let stop = outcome.and_then(end).err().map(|stop| self.abandon(&mut running, stop));
        *image = (then != Then::End && stop.is_none()).then_some(running);
        Ok(self.conclude(stop))
    }

    fn pause(&mut self, image: &mut Image, waits: bool) -> Result<(), Stop> {
        let supervisor = self.submit(image, false)?;
        if waits {
            supervisor.wait()?;
            if self.is_observed {
                supervisor.take_observations(&mut self.run);
                self.run.coverage = supervisor.take_coverage();
            }
            supervisor.batch.details.clear();
        }
        (self.run.verdict.refused, self.run.served) = (supervisor.tally.refused, supervisor.tally.served);
        (image.is_paused, image.resident) = (waits, 0);
        Ok(())
    }

    #[inline(always)]
    fn compile(&mut self, image: &mut Image, checked: &Checked) -> Result<(), Stop> {
        image.compiler.push(checked);
        if image.compiler.is_full() {
            self.submit(image, false)?;
        }
        Ok(())
    }

    /// Adds a step of the lab's own, as part of event `number`.
    fn add_on_main(&mut self, image: &mut Image, op: Op, number: u64) -> Result<(), Stop> {
        let event = Event::new(image.compiler.main_thread(), op);
        self.compile(image, &Checked { event, number, slot: 0, generation: 0, live_bytes: 0 })
    }

    /// Hands the steps so far to the worker, which executes them while the next ones are compiled.
    fn submit<'i>(&mut self, image: &'i mut Image, is_last: bool) -> Result<&'i mut Supervisor, Stop> {
        let supervisor = match &mut image.supervisor {
            Some(supervisor) => {
                if !std::mem::take(&mut image.is_paused) {
                    supervisor.wait()?;
                    self.check_memory(&mut image.resident, supervisor.resident_bytes())?;
                }
                supervisor
            }
            vacant => vacant.insert(self.start_worker()?),
        };
        if self.is_observed {
            supervisor.take_observations(&mut self.run);
        }
        image.compiler.exchange(&mut supervisor.batch);
        supervisor.execute(is_last)?;
        Ok(supervisor)
    }

    /// Enforces the memory limits between batches. A supervisor checks only during a slow batch, and only its own
    /// worker.
    fn check_memory(&mut self, latest: &mut u64, now: u64) -> Result<(), Stop> {
        self.totals.resident = self.totals.resident - std::mem::replace(latest, now) + now;
        Stop::if_too_large(now, self.options.memory)?;
        Stop::if_too_large(self.totals.resident, self.options.memory.max(Options::default().memory))
    }

    /// Executes the steps so far, and waits for them.
    fn settle<'i>(&mut self, image: &'i mut Image, is_last: bool) -> Result<&'i mut Supervisor, Stop> {
        let supervisor = self.submit(image, is_last)?;
        supervisor.wait()?;
        Ok(supervisor)
    }

    fn start_worker(&self) -> std::io::Result<Supervisor> {
        let Build { candidate, imports } = self.build;
        let mut supervisor = self.pool.take(candidate, &self.header.env)?;
        let check = Check {
            options: self.options.clone(),
            seed: self.header.seed,
            concurrency: self.header.schedule(),
            is_observed: self.is_observed,
            imports: imports.clone(),
        };
        supervisor.start(candidate, Mode::Check(check), &self.options)?;
        Ok(supervisor)
    }

    #[cold]
    fn admit_call(&self, call: lmatrace::Call, number: u64) -> Result<(), Stop> {
        let description = &self.build.candidate.description;
        let may_throw = self.totals.injects && description.labelled(call.function).is_some_and(|it| it.throws);
        let objection = description.objection(call).or(may_throw.then_some("may throw once memory has been short"));
        let reason = objection.map(|what| format!("event {number} calls {}, which {what}", call.function));
        reason.map_or(Ok(()), |reason| Err(Stop::Other(Status::Unsupported, reason)))
    }

    fn watches(&self, kind: Kind) -> bool {
        !self.options.ignored.contains(&kind.into())
    }

    /// Adds the worker's counts to the verdict, and keeps its supervisor for the next process.
    fn release(&mut self, image: &mut Image) -> std::io::Result<()> {
        let Some(mut supervisor) = image.supervisor.take() else { return Ok(()) };
        self.totals.resident -= std::mem::take(&mut image.resident);
        supervisor.end()?;
        let is_watched = self.watches(Kind::NoRecovery);
        let needs_cause = self.build.candidate.contract.null_needs_cause
            && self.watches(Kind::NullWithoutCause)
            && self.header.profile == Profile::Manual;
        let (verdict, tally) = (&mut self.run.verdict, supervisor.tally);
        self.run.was_reset = supervisor.was_reset();
        self.run.ended_at = supervisor.looked_at;
        self.run.served += tally.served;
        verdict.refused += tally.refused;
        verdict.sampled += tally.sampled;
        verdict.output = supervisor.output().or(verdict.output.take());
        verdict.faults_fired += supervisor.faults_fired();
        self.totals.has_unfired |= supervisor.has_unfired_fault();
        let is_exploring = self.options.exploration.is_some();
        self.totals.missed_preemption =
            self.totals.missed_preemption.or(supervisor.take_missed_preemption().filter(|_| !is_exploring));
        if let Some(census) = supervisor.census.take() {
            verdict.collector.get_or_insert_default().absorb(census);
        }
        verdict.refused_after_recovery =
            verdict.refused_after_recovery.or(tally.refused_after_recovery.filter(|_| is_watched));
        verdict.unexplained_null = verdict.unexplained_null.or(tally.unexplained_null.filter(|_| needs_cause));
        verdict.collector_calls.append(&mut supervisor.collector_calls);
        self.totals.symbols = std::mem::take(&mut supervisor.symbols);
        let demanded = lma_candidate::Role::iter().filter(|&role| image.compiler.demands[role as usize]);
        for label in self.build.candidate.interface.emulated(demanded) {
            if !verdict.emulated.contains(&label) {
                verdict.emulated.push(label);
            }
        }
        if self.is_observed {
            supervisor.take_observations(&mut self.run);
            (self.run.coverage, self.run.peak_bytes) = (supervisor.take_coverage(), tally.peak_bytes);
        }
        self.pool.put_back(supervisor, &self.header.env);
        Ok(())
    }

    fn conclude(self, stop: Option<Stop>) -> Observed {
        let Verdict { refused, faults_fired, .. } = self.run.verdict;
        let incomplete = |reason: &str| (Status::Incomplete, reason.into(), None);
        let (status, reason, finding) = match stop {
            Some(stop) => stop.into_parts(),
            None if self.totals.injects && faults_fired == 0 => {
                incomplete("no injected fault fired, so nothing was learned about them")
            }
            None if self.totals.has_unfired => {
                incomplete("only some of the trace's faults and limits fired, so nothing was learned about the others")
            }
            None if let Some(event) = self.totals.missed_preemption => incomplete(&format!(
                "the preemption of event {event} no longer applies, since that call never came to its place; \
                 `lma-lab explore schedules` tries the same calls under the schedules of this build"
            )),
            None if self.run.served == 0 && refused > 0 && !self.totals.injects => {
                incomplete("it refused every request, so nothing was checked")
            }
            None => return self.run,
        };
        Observed { verdict: Verdict { status, reason: Some(reason), finding, ..self.run.verdict }, ..self.run }
    }
}
