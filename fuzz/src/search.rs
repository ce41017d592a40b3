//! What an engine does with one input: generate, replay, give feedback, and pass failures on.

use std::hash::BuildHasher;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use fastrand::Rng;
use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use lma_corpus::{Category, Corpus};
use lma_replayer::candidate::{Description, Variant};
use lma_replayer::{
    Candidate, Contract, Exploration, Finding, Kind, Observed, Options, Reached, Replayer, Signature, Status,
};
use lmatrace::{Concurrency, Op, Reader, Trace};
use serde::{Deserialize, Serialize};

use crate::aim::{StaleReads, Targets, Tries};
use crate::balance::{Account, Balance, Cost, LONG_EVENTS};
use crate::confirm::LIGHT_BYTES;
use crate::generate::{Functions, Generator, Scope};
use crate::recipe::Recipe;
use crate::resets::Resets;
use crate::size_classes::SizeClasses;
use crate::triage::is_costlier;
use crate::vary::Vary;
use crate::{explore, feedback};

/// How much of each block is checked in full in one trace of eight.
const THOROUGH_BYTES: u64 = 64 << 10;
const SPLICE_CALLS: usize = 200_000;
/// A sweep replays its trace some fifty times, so only traces this quick get one.
const SWEPT_WITHIN: Duration = Duration::from_millis(15);
const SWEEP_TIME: Duration = Duration::from_millis(400);
/// On an allocator that walks its lists, one long trace could take the whole search.
const LONG_RUN_TIME: Duration = Duration::from_secs(2);
/// A controlled trace up to this length runs once with a log of its accesses, and then several times with preemptions
/// chosen from that log.
const LOGGED_EVENTS: usize = 300;
const LEAST_AIMED: u32 = 3;
const MOST_AIMED: u32 = 10;
/// A note has to fit into one datagram.
const PLACES_IN_A_NOTE: usize = 2000;

/// All that an engine's process needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// The candidate, and the one that it is run against.
    pub candidates: Vec<Candidate>,
    pub options: Options,
    pub size_classes: SizeClasses,
    pub scope: Scope,
    /// Whether the controlled scheduler sees all that orders the first candidate's threads, so that it can make reads stale.
    pub has_weak_memory: bool,
    pub corpus: PathBuf,
    /// Holds the session's socket and the traces on their way to it.
    pub scratch: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    /// Traces that ran to a verdict, and their calls.
    pub traces: u64,
    pub calls: u64,
    pub threaded_traces: u64,
    pub controlled_traces: u64,
    /// Those that ran in a worker that had been reset, and not in a fresh process.
    pub reset_traces: u64,
    pub faults_fired: u64,
    /// Traces that ended with no verdict, such as at the limit on memory.
    pub inconclusive: u64,
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            traces: self.traces + more.traces,
            calls: self.calls + more.calls,
            threaded_traces: self.threaded_traces + more.threaded_traces,
            controlled_traces: self.controlled_traces + more.controlled_traces,
            reset_traces: self.reset_traces + more.reset_traces,
            faults_fired: self.faults_fired + more.faults_fired,
            inconclusive: self.inconclusive + more.inconclusive,
        }
    }
}

/// From an engine to its session.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// The counts since the previous note, and the reason of the latest inconclusive trace.
    Progress(Counts, Option<String>),
    /// The places in the first candidate that this engine has not told of before.
    Reached(Vec<Reached>),
    /// `side` is an index into the candidates.
    Failure {
        side: usize,
        signature: Signature,
        ignored: Vec<Signature>,
        trace: PathBuf,
    },
    Cost {
        side: usize,
        trace: PathBuf,
    },
}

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
}

pub struct Search {
    generator: Generator,
    sides: Vec<Side>,
    balance: Balance,
    /// That of the current input.
    cost: Cost,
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

impl Config {
    pub fn new(candidates: Vec<Candidate>, options: Options, corpus: &Corpus, scratch: PathBuf) -> Self {
        let size_classes = SizeClasses::learn(&Replayer::new(
            candidates[0].clone(),
            Options { whole: LIGHT_BYTES, ..options.clone() },
        ));
        let controlled = candidates.iter().all(Candidate::is_controllable);
        let scope = Scope { threads: true, faults: true, controlled };
        Self { candidates, options, size_classes, scope, has_weak_memory: false, corpus: corpus.root().into(), scratch }
    }

    pub fn generator(&self) -> anyhow::Result<Generator> {
        let contract = self.candidates.iter().map(|candidate| candidate.contract.clone()).reduce(Contract::common_with);
        let descriptions = self.candidates.iter().map(|candidate| candidate.description.clone());
        Ok(Generator {
            functions: Functions::new(descriptions.reduce(Description::common_with).unwrap_or_default()),
            contract: contract.context("there is no candidate")?,
            size_classes: self.size_classes.clone(),
            scope: self.scope,
            splices: splices(&Corpus::at(&self.corpus))?,
        })
    }

    pub fn socket(&self) -> PathBuf {
        self.scratch.join("socket")
    }
}

impl Search {
    /// Without a `session` to tell, failures are only passed over.
    pub fn new(config: &Config, session: Option<UnixDatagram>) -> anyhow::Result<Self> {
        let side = |candidate: &Candidate| {
            let instrumented =
                candidate.variant(Variant::Coverage).filter(|_| candidate.detector.is_none()).transpose()?;
            let replayer = Replayer::new(instrumented.unwrap_or_else(|| candidate.clone()), config.options.clone());
            let resets = Resets::new(&replayer);
            anyhow::Ok(Side { replayer, seen: HashMap::default(), ignored: Vec::new(), worst_cost: 0, resets })
        };
        Ok(Self {
            generator: config.generator()?,
            sides: config.candidates.iter().map(side).collect::<Result<_, _>>()?,
            balance: Balance::new(config.scope.controlled),
            cost: Cost::Low,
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

    /// Fills `counters` only for a trace that passes, so that an engine's corpus stays clear of known failures.
    pub fn test(&mut self, input: &[u8], counters: &mut [u8]) -> anyhow::Result<()> {
        if self.session.is_some() && self.balance.skips_unseen(input) {
            return Ok(());
        }
        let rng = &mut Rng::with_seed(FixedState::default().hash_one(input));
        let mut trace = self.generator.generate(&Recipe::decode(input));
        let (account, start) = (Account::of(&trace), Instant::now());
        if self.session.is_some() && (trace.events.is_empty() || self.balance.skips(account, input, trace.events.len()))
        {
            return Ok(());
        }
        self.cost = account.1;
        trace.header.env = self.vary.next(rng);
        let exploration = first_exploration(&trace, rng);
        let mut run = self.run(0, &trace, exploration.clone())?;
        // A fatal bug that is known and shallow would end most traces. Try again without the call that set it off.
        for _ in 0..2 {
            let fatal = run.verdict.finding.as_ref().filter(|finding| !matches!(finding.kind, Kind::Hang | Kind::Leak));
            if !fatal.is_some_and(|finding| avoid(&mut trace, finding)) {
                break;
            }
            run = self.run(0, &trace, exploration.clone())?;
        }
        if run.verdict.finding.is_none() {
            feedback::record(&trace, &run, counters);
        }

        if matches!(exploration, Some(Exploration::LogAccesses)) && run.verdict.finding.is_none() {
            let targets = Targets::new(&trace, &run.accesses);
            feedback::record_conflicts(targets.pairs(), counters);
            self.preempt(&trace, &targets, run.points(), rng)?;
            self.read_stale_values(&trace, rng)?;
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
        // The inputs that were passed over while this one was awaited count too.
        self.balance.charge(account, self.charged_at.elapsed());
        if run.verdict.faults_fired > 0
            && took < SWEPT_WITHIN
            && self.session.is_some()
            && !self.balance.is_ahead(Account::SWEEPS)
        {
            let mut fires = |trace: &Trace| anyhow::Ok(self.run(0, trace, None)?.verdict.faults_fired > 0);
            explore::sweep_faults(&trace, 8, |trace| (start.elapsed() < SWEEP_TIME).then(|| fires(trace)).transpose())?;
            self.balance.charge(Account::SWEEPS, start.elapsed() - took);
        }
        if self.reported_at.elapsed() > Duration::from_millis(100) {
            let note = Note::Progress(std::mem::take(&mut self.counts), self.trouble.take());
            self.tell(&note)?;
            let Side { replayer, resets, .. } = &self.sides[0];
            let reached = resets.replayers.iter().chain([replayer]).flat_map(Replayer::reached);
            let new: Vec<_> = reached.filter(|&place| self.reached.insert(place)).collect();
            new.chunks(PLACES_IN_A_NOTE).try_for_each(|places| self.tell(&Note::Reached(places.into())))?;
            self.reported_at = Instant::now();
        }
        self.charged_at = Instant::now();
        Ok(())
    }

    /// An input like those that would be run now, and not passed over.
    #[cfg(feature = "libfuzzer")]
    pub fn wanted(&self) -> Option<&[u8]> {
        self.balance.wanted()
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

    /// Runs a trace whose accesses have been logged under several schedules.
    fn preempt(&mut self, trace: &Trace, targets: &Targets<'_>, points: u64, rng: &mut Rng) -> anyhow::Result<()> {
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
                return Ok(());
            }
        }
        for round in 0..MOST_AIMED {
            let is_due = round < LEAST_AIMED || targets.is_promising(&self.tries);
            let Some(aimed) = is_due.then(|| targets.aim(&mut self.tries, rng)).flatten() else { break };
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

    fn run(&mut self, side: usize, trace: &Trace, exploration: Option<Exploration>) -> anyhow::Result<Observed> {
        // Peaks of memory are compared between two candidates, and those of a worker that was reset mean nothing.
        // Outside a search, an input must show the same features whichever ran before it.
        let may_reset = (self.sides.len() == 1 || exploration.is_some()) && self.session.is_some();
        let Side { replayer, seen, ignored, resets, .. } = &mut self.sides[side];
        // Proof of a leak takes seconds, so that is left to triage. A known hang need not cost the whole timeout.
        let has_cycle = trace.ops().any(|op| matches!(op, Op::Snapshot));
        let is_quick = has_cycle || seen.keys().any(|signature| signature.kind == Kind::Hang);
        let whole = match replayer.options().whole {
            Options::EVERY_BYTE => Options::EVERY_BYTE,
            _ if trace.header.seed % 8 == 7 => THOROUGH_BYTES,
            _ => LIGHT_BYTES,
        };
        let deadline = (trace.events.len() >= LONG_EVENTS).then(|| Instant::now() + LONG_RUN_TIME);
        let mut options = Options { exploration, whole, is_quick, deadline, ..replayer.options().ignoring(ignored) };
        // A bounded heap is often full, and it takes further runs to tell that from a null without a cause.
        if self.generator.size_classes.capacity.is_some() && !trace.header.seed.is_multiple_of(8) {
            options.ignored.push(Kind::NullWithoutCause.into());
        }
        let is_news = |finding: &Finding| seen.get(&finding.signature).is_none_or(|seen| seen.wants_sample(finding));
        let run = match may_reset && replayer.can_reset(trace) {
            true => resets.observe(replayer, self.cost, trace, options, is_news)?,
            false => replayer.observe(trace, &options)?,
        };
        let verdict = &run.verdict;
        // An incomplete run has checked its calls all the same.
        if verdict.status.exit_code() == 3 && verdict.status != Status::Incomplete {
            self.counts.inconclusive += 1;
            self.trouble.clone_from(&verdict.reason);
            return Ok(run);
        }
        self.counts.traces +=
            u64::from(run.observations.iter().any(|call| call.address != 0) || verdict.finding.is_some());
        self.counts.calls += verdict.calls + run.repeated_calls;
        self.counts.reset_traces += u64::from(run.was_reset);
        self.counts.faults_fired += verdict.faults_fired;
        self.counts.threaded_traces += u64::from(trace.events.iter().any(|event| event.thread != 0));
        self.counts.controlled_traces += u64::from(trace.header.concurrency == Concurrency::Controlled);

        let Some(finding) = &verdict.finding else { return Ok(run) };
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
        Ok(run)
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

/// The calls at the start of each trace that the user put into the corpus.
fn splices(corpus: &Corpus) -> anyhow::Result<Vec<Vec<Op>>> {
    let read = |path: &PathBuf| -> Result<Vec<Op>, lmatrace::Error> {
        let mut reader = Reader::open(path)?;
        let ops = reader.events().take(SPLICE_CALLS).map(|checked| checked.map(|checked| checked.event.op));
        // A size that merely failed when it was recorded might be served here, and take all memory.
        ops.filter(|op| {
            !op.as_ref().is_ok_and(|op| op.failed() || !op.is_call() || matches!(op, Op::Graph(_) | Op::Call(_)))
        })
        .collect()
    };
    corpus.paths(Category::Seeds)?.iter().map(|path| read(path).with_context(|| path.display().to_string())).collect()
}
