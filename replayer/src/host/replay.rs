//! Checked replays on one candidate.

use std::sync::{Arc, OnceLock};

use lmatrace::{Checked, Concurrency, Event, Header, Op, Trace, Validator};

use crate::host::session::{Build, Image, Pool, Session, Then};
use crate::host::{guess, misstatement, reset};
use crate::{Candidate, Capabilities, Finding, Kind, Observed, Options, Reached, Signature, Status, Verdict};
use lma_candidate::{Api, Variant};
use lma_oracle::release;

/// Replays traces, each process of each trace on a fresh heap. Several threads can use it at once.
pub struct Replayer {
    plain: Arc<Build>,
    /// Made when it is first asked for.
    scheduled: Arc<OnceLock<Result<Build, (Status, String)>>>,
    /// Found out when a guessed or described interface first matters.
    wrong_guess: Arc<OnceLock<Option<String>>>,
    options: Options,
    /// Idle supervisors, for the plain build and for the scheduled one. Those whose workers are reset come second.
    pools: [[Pool; 2]; 2],
}

/// A replay of one process that gets its events a part at a time.
pub struct Ongoing {
    /// All its events so far.
    pub trace: Trace,
    validator: Validator,
    image: Option<Image>,
}

impl Ongoing {
    pub fn new(header: Header) -> Self {
        Self { validator: Validator::new(&header), trace: Trace::new(header), image: None }
    }

    /// Whether its worker waits for more events.
    pub fn is_open(&self) -> bool {
        self.image.is_some()
    }
}

impl Replayer {
    pub fn new(candidate: Candidate, options: Options) -> Self {
        let (scheduled, wrong_guess, pools) = Default::default();
        Self { plain: Arc::new(Build::new(candidate)), scheduled, wrong_guess, options, pools }
    }

    /// Another one that also looks past these findings. Its workers have an address layout of their own.
    pub fn ignoring(&self, ignored: &[Signature]) -> Self {
        let (plain, scheduled, wrong_guess) = (self.plain.clone(), self.scheduled.clone(), self.wrong_guess.clone());
        Self { plain, scheduled, wrong_guess, options: self.options.ignoring(ignored), pools: Default::default() }
    }

    pub fn candidate(&self) -> &Candidate {
        &self.plain.candidate
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Binds the candidate in a worker. Only one whose interface is a guess, or is from a manifest, is also called.
    pub fn probe(&self) -> Result<Capabilities, Box<Verdict>> {
        let header = Header::new(lmatrace::Origin::Generated);
        let symbols = Session::new(&self.plain, &self.pools[0][0], &self.options, &header, false).probe()?;
        self.blocked_by_guess()
            .map_or_else(|| Ok(Capabilities::of(self.candidate(), symbols)), |verdict| Err(verdict.into()))
    }

    /// Makes a few calls on one thread, taking the candidate's interface as it is.
    pub(super) fn finding_in(candidate: Candidate, options: &Options, ops: &[Op]) -> Option<Finding> {
        Self::trusting(candidate, options).replay(&Trace::of_one_thread(ops.iter().copied())).ok()?.finding
    }

    fn trusting(candidate: Candidate, options: &Options) -> Self {
        Self { wrong_guess: Arc::new(None.into()), ..Self::new(candidate, options.clone()) }
    }

    fn blocked_by_guess(&self) -> Option<Verdict> {
        let try_calls = |candidate, ops: &[Op]| Self::finding_in(candidate, &self.options, ops);
        let find = || {
            let wrong_guess = self.candidate().is_guessed.then(|| guess::refute(self.candidate(), try_calls)).flatten();
            let replayer = Self::trusting(self.candidate().clone(), &self.options);
            wrong_guess.or_else(|| misstatement::find(self.candidate(), |trace| replayer.replay(trace).ok()))
        };
        self.wrong_guess.get_or_init(find).clone().map(|reason| Verdict::new(Status::Blocked, Some(reason)))
    }

    /// Makes the further runs that tell whether a refusal was a fault. `events` are those of the run that gave the
    /// verdict, once more, if they can be had.
    pub fn judge_refusals(
        &self,
        verdict: &mut Verdict,
        header: &Header,
        events: impl Iterator<Item = Checked>,
        options: &Options,
    ) {
        let is_open = |_: &u64| matches!(verdict.status, Status::Pass | Status::Incomplete);
        let Some(number) =
            verdict.unexplained_null.take().filter(is_open).filter(|_| verdict.refused_after_recovery.is_none())
        else {
            return self.judge_recovery(verdict, header, events);
        };
        let observe =
            |trace: &Trace, options: &Options| self.run_with(&trace.header, trace.checked(), options, true).ok();
        if let Some(finding) = super::null::judge(number, header, events, options, observe) {
            (verdict.status, verdict.reason) = (Status::Fail, Some(finding.signature.to_string()));
            verdict.finding = Some(finding);
        }
    }

    /// A refusal after memory has come back is a fault only if the same calls are served when it never went away.
    fn judge_recovery(&self, verdict: &mut Verdict, header: &Header, events: impl Iterator<Item = Checked>) {
        let is_open = |_: &u64| matches!(verdict.status, Status::Pass | Status::Incomplete);
        let Some(number) = verdict.refused_after_recovery.take().filter(is_open) else { return };
        let mut refused = None;
        let undisturbed = events.take_while(|checked| checked.number <= number).map(|checked| {
            refused = (checked.number == number).then_some(checked.event);
            let op = if checked.event.op.injects() { Op::Barrier } else { checked.event.op };
            Ok(Checked { event: Event { op, ..checked.event }, ..checked })
        });
        let is_served = self
            .replay_events(header, undisturbed)
            .is_ok_and(|it| it.verdict.status == Status::Pass && it.verdict.refused == 0);
        let Some(refused) = refused else {
            let reason = format!(
                "event {number} was refused after `recover`, and judging that needs a trace that can be read twice"
            );
            return (verdict.status, verdict.reason) = (Status::Incomplete, Some(reason));
        };
        if is_served {
            let finding =
                Finding::new(Kind::NoRecovery, None, "a block, as without the faults, since memory is back", "null");
            let finding =
                Finding { process: refused.process, event: Some(number), ..finding.asserting("address(block) != 0") };
            (verdict.status, verdict.reason) = (Status::Fail, Some(finding.signature.to_string()));
            verdict.finding = Some(finding);
        }
    }

    /// Replays a trace in memory. A finding comes with its history.
    pub fn replay(&self, trace: &Trace) -> Result<Verdict, lmatrace::Error> {
        let mut verdict = self.run(trace, &self.options, false)?.verdict;
        if let Some(finding) = &mut verdict.finding {
            finding.add_history(trace.checked().flatten());
        }
        Ok(verdict)
    }

    /// Replays a trace of one process, and tells what each event did. `options` take the place of its own.
    pub fn observe(&self, trace: &Trace, options: &Options) -> Result<Observed, lmatrace::Error> {
        let mut run = self.run(trace, options, !options.only_judges)?;
        run.observations.iter_mut().for_each(|call| call.op = trace.events[call.event as usize - 1].op);
        Ok(run)
    }

    /// Runs the events that have been added to the trace, on the heap that the earlier ones have left. The options of the
    /// first part hold throughout. Refusals are counted from the start, and are not judged.
    pub fn observe_more(
        &self,
        ongoing: &mut Ongoing,
        options: &Options,
        then: Then,
    ) -> Result<Observed, lmatrace::Error> {
        let Ongoing { trace, validator, image } = ongoing;
        let (build, pools) = match self.build_for(&trace.header) {
            Ok(found) => found,
            Err((status, reason)) => return Ok(Verdict::new(status, Some(reason)).into()),
        };
        let added = &trace.events[validator.events() as usize..];
        let session =
            Session::new(build, &pools[usize::from(options.resets)], options, &trace.header, !options.only_judges);
        let mut run = session.run_more(image, (added, validator), then)?;
        run.observations.iter_mut().for_each(|call| call.op = trace.events[call.event as usize - 1].op);
        Ok(run)
    }

    /// What its replays so far have reached. A place can be named more than once.
    pub fn reached(&self) -> Vec<Reached> {
        // A point's id is a quarter of the address after its call, which has at least five bytes.
        let kinds: [fn(u32) -> Reached; 2] = [Reached::Edge, |id| Reached::Point((id * 4).saturating_sub(1))];
        let mut places = Vec::new();
        for (pools, kind) in self.pools.iter().zip(kinds) {
            for pool in pools {
                places.extend(pool.reached().into_iter().map(kind));
            }
        }
        places
    }

    /// Whether [`Options::resets`] applies to the trace.
    pub fn can_reset(&self, trace: &Trace) -> bool {
        reset::is_resettable(self.candidate(), trace)
    }

    fn run(&self, trace: &Trace, options: &Options, is_observed: bool) -> Result<Observed, lmatrace::Error> {
        let contract = &self.candidate().contract;
        let must_touch = contract.returns_memory_within.is_some() && release::is_asked_for(trace.ops());
        let whole = options.whole.max(if must_touch { release::touched_bytes(contract, trace) } else { 0 });
        let options = &Options { resets: options.resets && self.can_reset(trace), whole, ..options.clone() };
        let mut events = trace.checked();
        let mut run = self.run_with(&trace.header, events.by_ref(), options, is_observed)?;
        // An invalid trace is never a finding against an allocator.
        events.try_for_each(|event| event.map(drop))?;
        self.judge_refusals(&mut run.verdict, &trace.header, trace.checked().flatten(), options);
        Ok(run)
    }

    /// Takes events until they end or the verdict is clear. A trace with refusals needs [`Self::judge_refusals`] next.
    pub fn replay_events(
        &self,
        header: &Header,
        events: impl Iterator<Item = Result<Checked, lmatrace::Error>>,
    ) -> Result<Observed, lmatrace::Error> {
        self.run_with(header, events, &Options { resets: false, ..self.options.clone() }, false)
    }

    fn run_with(
        &self,
        header: &Header,
        events: impl Iterator<Item = Result<Checked, lmatrace::Error>>,
        options: &Options,
        is_observed: bool,
    ) -> Result<Observed, lmatrace::Error> {
        let must_take_turns = self.candidate().contract.needs_turns(header.schedule());
        let serial = must_take_turns.then(|| Header { concurrency: Concurrency::Serial, ..header.clone() });
        let header = serial.as_ref().unwrap_or(header);
        let mut run = match self.build_for(header) {
            Ok((build, pools)) => {
                Session::new(build, &pools[usize::from(options.resets)], options, header, is_observed).run(events)?
            }
            Err((status, reason)) => Verdict::new(status, Some(reason)).into(),
        };
        tracing::trace!(
            candidate = self.candidate().name,
            calls = run.verdict.calls,
            reason = run.verdict.reason,
            "replayed"
        );
        run.verdict.finding.iter_mut().for_each(|finding| finding.options.clone_from(&header.env));
        let blocked = run.verdict.finding.as_ref().and_then(|_| self.blocked_by_guess());
        Ok(blocked.map_or(run, Observed::from))
    }

    fn build_for(&self, header: &Header) -> Result<(&Build, &[Pool; 2]), (Status, String)> {
        let candidate = self.candidate();
        if candidate.api == Api::Empty {
            return Err((Status::Unsupported, "it serves no memory, so it can only be timed".into()));
        }
        if !candidate.contract.takes(header.profile) {
            let kind =
                if candidate.contract.collector.is_some() { "a garbage collector" } else { "no garbage collector" };
            return Err((
                Status::Unsupported,
                format!("the trace has the {} profile, and it is {kind}", header.profile),
            ));
        }
        if header.schedule() != Concurrency::Controlled {
            return Ok((&self.plain, &self.pools[0]));
        }
        self.scheduled().map(|build| (build, &self.pools[1]))
    }

    /// The candidate as it is built for the controlled scheduler, or why it cannot be.
    pub fn scheduled_candidate(&self) -> Result<&Candidate, String> {
        self.scheduled().map(|build| &build.candidate).map_err(|(_, reason)| reason)
    }

    fn scheduled(&self) -> Result<&Build, (Status, String)> {
        let candidate = self.candidate();
        let scheduled = self.scheduled.get_or_init(|| {
            match candidate.detector.is_none().then(|| candidate.variant(Variant::Scheduled)).flatten() {
                Some(built) => built.map(Build::new).map_err(|cause| (Status::Blocked, cause.to_string())),
                None => Err((
                    Status::Unsupported,
                    "a controlled schedule needs a manifest with `sources` or a build, and no detector".into(),
                )),
            }
        });
        scheduled.as_ref().map_err(Clone::clone)
    }
}
