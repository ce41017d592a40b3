//! What an engine does with one input: generate, replay, give feedback, and pass failures on.

use std::hash::BuildHasher;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use fastrand::Rng;
use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use lma_replayer::candidate::Variant;
use lma_replayer::{Candidate, Exploration, Finding, Kind, Observed, Options, Reached, Replayer, Signature, Status};
use lmatrace::{Concurrency, Op, Trace};

use crate::aged::{self, AgedHeap};
use crate::aim::{StaleReads, Targets, Tries};
use crate::balance::{Account, Balance, Cost, LONG_EVENTS};
use crate::config::Config;
use crate::confirm::{LIGHT_BYTES, is_racy};
use crate::explore;
use crate::feedback::Counters;
use crate::generate::Generator;
use crate::note::{Counts, Note};
use crate::recipe::Recipe;
use crate::resets::Resets;
use crate::triage::is_costlier;
use crate::vary::Vary;

/// How much of each block is checked in full in one trace of eight, and in those that are run for speed.
const THOROUGH_BYTES: u64 = 64 << 10;
const SPARSE_BYTES: u64 = 512;
/// A sweep replays its trace some fifty times, so only traces this quick get one.
const SWEPT_WITHIN: Duration = Duration::from_millis(15);
const SWEEP_TIME: Duration = Duration::from_millis(400);
/// On an allocator that walks its lists, one long trace could take the whole search.
const LONG_RUN_TIME: Duration = Duration::from_secs(2);
/// A controlled trace up to this length runs once with a log of its accesses, and then several times with preemptions
/// chosen from that log.
const LOGGED_EVENTS: usize = 300;
const LEAST_AIMED: u32 = 4;
const MOST_AIMED: u32 = 12;
/// A note has to fit into one datagram.
const PLACES_IN_A_NOTE: usize = 2000;

struct Occurrences {
    times: u32,
    fewest_calls: u64,
}

impl Occurrences {
    /// Several samples of a signature go to triage: one may not reproduce, and another may reduce further.
    fn wants_sample(&self, finding: &Finding) -> bool {
        self.times < if finding.kind == Kind::Leak { 32 } else { 3 }
            || (self.times + 1).is_power_of_two()
            || finding.event.unwrap_or(0) < self.fewest_calls / 2
    }
}

struct Side {
    replayer: Replayer,
    seen: HashMap<Signature, Occurrences>,
    /// Known findings that leave the heap usable. Looking past them keeps them from hiding deeper ones.
    ignored: Vec<Signature>,
    /// The highest ratio so far of this candidate's peak memory to the other's.
    worst_cost: u64,
    resets: Resets,
    /// The candidate as it is.
    plain: (Replayer, Resets),
}

pub struct Search {
    generator: Generator,
    sides: Vec<Side>,
    balance: Balance,
    /// That of the current input.
    account: Account,
    /// By how their threads run, whether they have any, and whether their traces are cheap. A heap's purges take longer
    /// the more of its pages have been used.
    aged_heaps: HashMap<(Concurrency, bool, bool), AgedHeap>,
    tries: Tries,
    stale_reads: Option<StaleReads>,
    vary: Vary,
    scratch: PathBuf,
    session: Option<UnixDatagram>,
    counts: Counts,
    trouble: Option<String>,
    reached: HashSet<Reached>,
    reported_at: Instant,
    charged_at: Instant,
    notes: u64,
}

impl Search {
    /// Without a `session` to tell, failures are only passed over.
    pub fn new(config: &Config, session: Option<UnixDatagram>) -> anyhow::Result<Self> {
        let side = |candidate: &Candidate| {
            let instrumented =
                candidate.variant(Variant::Coverage).filter(|_| candidate.detector.is_none()).transpose()?;
            let replayer = Replayer::new(instrumented.unwrap_or_else(|| candidate.clone()), config.options.clone());
            let resets = Resets::new(&replayer);
            let plain = Replayer::new(candidate.clone(), config.options.clone());
            let plain = (plain.ignoring(&[]), Resets::new(&plain));
            anyhow::Ok(Side { replayer, seen: HashMap::default(), ignored: Vec::new(), worst_cost: 0, resets, plain })
        };
        Ok(Self {
            generator: config.generator()?,
            sides: config.candidates.iter().map(side).collect::<Result<_, _>>()?,
            balance: Balance::new(config.scope.controlled),
            account: Account::SWEEPS,
            aged_heaps: HashMap::default(),
            tries: Tries::default(),
            stale_reads: config.has_weak_memory.then(StaleReads::default),
            vary: Vary::new(config.candidates[0].vary.clone()),
            scratch: config.scratch.clone(),
            session,
            counts: Counts::default(),
            trouble: None,
            reached: HashSet::default(),
            reported_at: Instant::now(),
            charged_at: Instant::now(),
            notes: 0,
        })
    }

    /// Gives counters only for a trace that passes, so that an engine's corpus stays clear of known failures.
    pub fn test(&mut self, input: &[u8]) -> anyhow::Result<Option<Counters>> {
        let is_searching = self.session.is_some();
        if is_searching && self.balance.skips_unseen(input) {
            return Ok(None);
        }
        let rng = &mut Rng::with_seed(FixedState::default().hash_one(input));
        let mut trace = self.generator.generate(&Recipe::decode(input));
        let fresh = Account::of(&trace);
        // Two candidates are compared trace by trace.
        let may_be_quicker = is_searching && self.sides.len() == 1;
        let is_due = |&account: &Account| {
            may_be_quicker && !self.balance.is_ahead(account) && (!account.is_aged() || aged::can_continue(&trace))
        };
        let account = fresh.quicker(&trace).filter(is_due).unwrap_or(fresh);
        if is_searching
            && (!trace.ops().any(|op| op.is_call()) || self.balance.skips(account, input, trace.events.len()))
        {
            return Ok(None);
        }
        self.account = account;
        trace.header.env = self.vary.next(rng);
        let counters = match account.is_aged() {
            true => self.continue_with(&trace, rng)?,
            false => self.start_afresh(trace, rng)?,
        };
        // The inputs that were passed over while this one was awaited count too.
        self.balance.charge(account, self.charged_at.elapsed());
        if self.reported_at.elapsed() > Duration::from_millis(100) {
            self.report_progress()?;
        }
        self.charged_at = Instant::now();
        Ok(counters)
    }

    fn report_progress(&mut self) -> anyhow::Result<()> {
        let note = Note::Progress(std::mem::take(&mut self.counts), self.trouble.take());
        self.tell(&note)?;
        let Side { replayer, resets, .. } = &self.sides[0];
        let reached = resets.replayers.iter().chain([replayer]).flat_map(Replayer::reached);
        let new: Vec<_> = reached.filter(|&place| self.reached.insert(place)).collect();
        new.chunks(PLACES_IN_A_NOTE).try_for_each(|places| self.tell(&Note::Reached(places.into())))?;
        self.reported_at = Instant::now();
        Ok(())
    }

    /// Runs the trace on the first candidate, on a heap that others have used.
    fn continue_with(&mut self, trace: &Trace, rng: &mut Rng) -> anyhow::Result<Option<Counters>> {
        let key = (trace.header.concurrency, is_threaded(trace), matches!(self.account.1, Cost::Low));
        let new = |search: &Self| {
            let resets = search.sides[0].resets.suits(&search.sides[0].replayer, trace);
            AgedHeap::new(&trace.header, Options { deadline: None, resets, ..search.options(0, trace, None) })
        };
        let mut heap = self.aged_heaps.remove(&key).unwrap_or_else(|| new(self));
        if heap.history().header.env != trace.header.env {
            let last = heap.close(&self.sides[0].replayer, Observed::default())?;
            self.pass_on_history(heap.history(), &last)?;
            heap = new(self);
        }
        self.counts.continued_traces += u64::from(heap.is_open());
        let mut run = heap.observe(&self.sides[0].replayer, trace, rng)?;
        self.count(trace, &run);
        if let Some(finding) = &run.verdict.finding {
            // Most failures need no history, and are far quicker to reduce without it.
            let alone = self.run(0, trace, None)?.verdict.finding;
            if alone.is_none_or(|alone| alone.signature != finding.signature) {
                self.pass_on_history(heap.history(), &run)?;
            }
            return Ok(None);
        }
        self.aged_heaps.extend(heap.is_open().then_some((key, heap)));
        Ok(Some(Counters::of(trace, &mut run)))
    }

    /// A failure that repeats is first run again as a whole, like any other that followed a reset.
    fn pass_on_history(&mut self, history: &Trace, run: &Observed) -> anyhow::Result<()> {
        let Some(finding) = &run.verdict.finding else { return Ok(()) };
        match self.sides[0].seen.get(&finding.signature).is_none_or(|seen| seen.wants_sample(finding))
            && !is_racy(history)
        {
            true => self.run(0, history, None).map(drop),
            false => self.pass_on(0, history, run),
        }
    }

    /// Runs the trace on a new heap of each candidate, and then under other schedules and faults.
    fn start_afresh(&mut self, mut trace: Trace, rng: &mut Rng) -> anyhow::Result<Option<Counters>> {
        let (start, exploration) = (Instant::now(), first_exploration(&trace, rng));
        let mut run = self.run(0, &trace, exploration.clone())?;
        // A fatal bug that is known and shallow would end most traces. Try again without the call that set it off.
        for _ in 0..2 {
            let fatal = run.verdict.finding.as_ref().filter(|finding| !matches!(finding.kind, Kind::Hang | Kind::Leak));
            if !fatal.is_some_and(|finding| avoid(&mut trace, finding)) {
                break;
            }
            run = self.run(0, &trace, exploration.clone())?;
        }
        let mut counters = run.verdict.finding.is_none().then(|| Counters::of(&trace, &mut run));
        if let Some(counters) = counters.as_mut().filter(|_| matches!(exploration, Some(Exploration::LogAccesses))) {
            let targets = Targets::new(&trace, &run.accesses);
            counters.add_conflicts(targets.pairs());
            self.tries.remember(&targets, rng);
            if !self.preempt_at_random(&trace, &targets, run.points(), rng)? {
                self.preempt_with_aim(&targets, rng)?;
            }
            self.read_stale_values(&trace, rng)?;
            self.revisit(rng)?;
        }
        if self.sides.len() > 1 && self.sides[1].replayer.candidate().has_options(&trace.header.env) {
            let is_comparable = exploration.is_none() && !trace.ops().any(|op| op.injects());
            let peaks = [run.peak_bytes, self.run(1, &trace, exploration)?.peak_bytes];
            for side in (0..2).filter(|&side| is_comparable && is_costlier(peaks[side], peaks[1 - side])) {
                let ratio = peaks[side] / peaks[1 - side].max(1);
                if ratio > 2 * self.sides[side].worst_cost {
                    self.sides[side].worst_cost = ratio;
                    self.submit(&trace, |trace| Note::Cost { side, trace })?;
                }
            }
        }
        let took = start.elapsed();
        if run.verdict.faults_fired > 0
            && took < SWEPT_WITHIN
            && self.session.is_some()
            && !self.balance.is_ahead(Account::SWEEPS)
        {
            let mut fires = |trace: &Trace| anyhow::Ok(self.run(0, trace, None)?.verdict.faults_fired > 0);
            explore::sweep_faults(&trace, 8, |trace| (start.elapsed() < SWEEP_TIME).then(|| fires(trace)).transpose())?;
            let swept_for = start.elapsed() - took;
            self.balance.charge(Account::SWEEPS, swept_for);
            self.charged_at += swept_for;
        }
        Ok(counters)
    }

    /// An input like those that would be run now, and not passed over.
    #[cfg(feature = "libfuzzer")]
    pub fn wanted(&self, rng: &mut Rng) -> Option<&[u8]> {
        self.balance.wanted(rng.f64())
    }

    /// The build of the first candidate that it runs.
    pub fn instrumented(&self) -> &Candidate {
        self.sides[0].replayer.candidate()
    }

    /// For one trace in three, looks for reads that lack an ordering, and lets some of them see an old value.
    fn read_stale_values(&mut self, trace: &Trace, rng: &mut Rng) -> anyhow::Result<()> {
        if self.stale_reads.is_some() && rng.u8(..3) == 0 {
            let reads = self.run(0, trace, Some(Exploration::LogStaleReads))?.accesses;
            for stale in self.stale_reads.as_mut().map(|tried| tried.aim(trace, &reads, rng)).unwrap_or_default() {
                self.run(0, &stale, None)?;
            }
        }
        Ok(())
    }

    /// Goes back to an earlier trace that reaches a rare path.
    fn revisit(&mut self, rng: &mut Rng) -> anyhow::Result<()> {
        let Some(mut trace) = rng.bool().then(|| self.tries.neglected(rng)).flatten() else { return Ok(()) };
        // Its own options would need another process.
        trace.header.env = self.vary.next(rng);
        let run = self.run(0, &trace, Some(Exploration::LogAccesses))?;
        if run.verdict.finding.is_none() {
            self.preempt_with_aim(&Targets::new(&trace, &run.accesses), rng)?;
            self.read_stale_values(&trace, rng)?;
        }
        Ok(())
    }

    /// Runs a trace whose accesses have been logged under several schedules, and says whether one of them failed.
    fn preempt_at_random(
        &mut self,
        trace: &Trace,
        targets: &Targets<'_>,
        points: u64,
        rng: &mut Rng,
    ) -> anyhow::Result<bool> {
        let mut schedules = vec![match rng.u8(..4) {
            // Two or three preemptions are wasted on a long trace.
            0 if trace.events.len() < 60 => Exploration::Pct { seed: rng.u64(..), depth: rng.u32(2..=4), points },
            _ => Exploration::random(rng),
        }];
        schedules.extend(
            (0..2 * targets.contention().saturating_sub(2).min(6)).map(|_| Exploration::Swaps { seed: rng.u64(..) }),
        );
        for exploration in schedules {
            if self.run(0, trace, Some(exploration))?.verdict.finding.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn preempt_with_aim(&mut self, targets: &Targets<'_>, rng: &mut Rng) -> anyhow::Result<()> {
        for round in 0..MOST_AIMED {
            let is_due = round < LEAST_AIMED || targets.is_promising(&self.tries);
            let contested = (is_due && rng.bool())
                .then(|| targets.contest(self.generator.contract.remote_free, &mut self.tries, rng));
            let aimed = contested.flatten().or_else(|| is_due.then(|| targets.aim(&mut self.tries, rng)).flatten());
            let Some(aimed) = aimed else { break };
            let run = self.run(0, &aimed, Some(Exploration::LogAccesses))?;
            if run.verdict.finding.is_some() {
                break;
            }
            for further in self.tries.follow_up(&aimed, &run.accesses, rng) {
                if self.run(0, &further, None)?.verdict.finding.is_some() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn options(&self, side: usize, trace: &Trace, exploration: Option<Exploration>) -> Options {
        let Side { replayer, seen, ignored, .. } = &self.sides[side];
        // Proof of a leak takes seconds, so that is left to triage. A known hang need not cost the whole timeout.
        let has_cycle = trace.ops().any(|op| matches!(op, Op::Snapshot));
        let is_quick = has_cycle || seen.keys().any(|signature| signature.kind == Kind::Hang);
        let whole = match replayer.options().whole {
            Options::EVERY_BYTE => Options::EVERY_BYTE,
            // A leak shows only in pages that have been touched.
            _ if self.account.is_for_speed() && !has_cycle => SPARSE_BYTES,
            _ if trace.header.seed % 8 == 7 => THOROUGH_BYTES,
            _ => LIGHT_BYTES,
        };
        let deadline = (trace.events.len() >= LONG_EVENTS).then(|| Instant::now() + LONG_RUN_TIME);
        let mut options = Options { exploration, whole, is_quick, deadline, ..replayer.options().ignoring(ignored) };
        // A bounded heap is often full, and it takes further runs to tell that from a null without a cause.
        if self.generator.size_classes.capacity.is_some() && !trace.header.seed.is_multiple_of(8) {
            options.ignored.push(Kind::NullWithoutCause.into());
        }
        options
    }

    fn run(&mut self, side: usize, trace: &Trace, exploration: Option<Exploration>) -> anyhow::Result<Observed> {
        // Peaks of memory are compared between two candidates, and those of a worker that was reset mean nothing.
        // Outside a search, an input must show the same features whichever ran before it.
        let may_reset = (self.sides.len() == 1 || exploration.is_some()) && self.session.is_some();
        let is_blind = !self.account.has_coverage();
        let options = Options { only_judges: is_blind, ..self.options(side, trace, exploration) };
        let Side { replayer, seen, resets, plain, .. } = &mut self.sides[side];
        let (replayer, resets) = if is_blind { (&mut plain.0, &mut plain.1) } else { (replayer, resets) };
        let is_news = |finding: &Finding| seen.get(&finding.signature).is_none_or(|seen| seen.wants_sample(finding));
        let run = match may_reset && replayer.can_reset(trace) {
            true => resets.observe(replayer, self.account.1, trace, options, is_news)?,
            false => replayer.observe(trace, &options)?,
        };
        self.count(trace, &run);
        self.pass_on(side, trace, &run)?;
        Ok(run)
    }

    fn count(&mut self, trace: &Trace, run: &Observed) {
        let verdict = &run.verdict;
        // An incomplete run has checked its calls all the same.
        if verdict.status.exit_code() == 3 && verdict.status != Status::Incomplete {
            self.counts.inconclusive += 1;
            return self.trouble.clone_from(&verdict.reason);
        }
        self.counts.traces += u64::from(run.served > 0 || verdict.finding.is_some());
        self.counts.calls += verdict.calls + run.repeated_calls;
        self.counts.reset_traces += u64::from(run.was_reset);
        self.counts.faults_fired += verdict.faults_fired;
        self.counts.threaded_traces += u64::from(is_threaded(trace));
        self.counts.controlled_traces += u64::from(trace.header.concurrency == Concurrency::Controlled);
    }

    /// Tells the session of the run's finding, unless that has had enough samples of it.
    fn pass_on(&mut self, side: usize, trace: &Trace, run: &Observed) -> anyhow::Result<()> {
        let Some(finding) = &run.verdict.finding else { return Ok(()) };
        let Side { seen, ignored, .. } = &mut self.sides[side];
        let calls = finding.event.unwrap_or(0);
        let occurred = seen.entry(finding.signature.clone()).or_insert(Occurrences { times: 0, fewest_calls: calls });
        let (is_guess, is_new) = (finding.kind == Kind::Leak, occurred.wants_sample(finding));
        occurred.times += 1;
        occurred.fewest_calls = occurred.fewest_calls.min(calls);
        let (signature, ignored_in_run) = (finding.signature.clone(), ignored.clone());
        if finding.kind.leaves_heap_usable() && !is_guess && occurred.times == 8 {
            ignored.push(finding.signature.clone());
        }
        if is_new {
            let note = |trace| Note::Failure { side, signature, ignored: ignored_in_run, trace };
            self.submit(&run.scheduled(trace), note)?;
        }
        Ok(())
    }

    fn submit(&mut self, trace: &Trace, note: impl FnOnce(PathBuf) -> Note) -> anyhow::Result<()> {
        self.notes += 1;
        let path = self.scratch.join(format!("{}-{}.lmat", std::process::id(), self.notes));
        trace.save(&path)?;
        self.tell(&note(path))
    }

    fn tell(&self, note: &Note) -> anyhow::Result<()> {
        if let Some(session) = &self.session {
            session.send(&serde_json::to_vec(note)?).context("the session is gone")?;
        }
        Ok(())
    }
}

fn is_threaded(trace: &Trace) -> bool {
    trace.events.iter().any(|event| event.thread != 0)
}

fn first_exploration(trace: &Trace, rng: &mut Rng) -> Option<Exploration> {
    (trace.header.concurrency == Concurrency::Controlled).then(|| match rng.u8(..4) {
        _ if trace.events.len() <= LOGGED_EVENTS => Exploration::LogAccesses,
        0 => Exploration::Swaps { seed: rng.u64(..) },
        _ => Exploration::random(rng),
    })
}

/// Removes the failing event and those like it. Says whether there is something left to try.
fn avoid(trace: &mut Trace, finding: &Finding) -> bool {
    let Some(failed) = finding.event.and_then(|number| trace.events.get(number as usize - 1)).copied() else {
        return false;
    };
    let is_alike = |op: Op| match failed.op.size() {
        Some(size) => {
            (op.name(), op.align(), op.failed()) == (failed.op.name(), failed.op.align(), failed.op.failed())
                && (op.failed() || op.size() == Some(size))
        }
        None => op == failed.op,
    };
    let has_more = trace.events.len() > finding.event.unwrap_or(0) as usize + 8;
    trace.events.retain(|event| !is_alike(event.op));
    trace.repair();
    has_more
}
