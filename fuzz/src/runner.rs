//! Runs an engine's traces on the candidates, counts them, and passes failures on to the session.

use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::candidate::Variant;
use lma_replayer::{
    Candidate, Exploration, Finding, Kind, Observed, Options, Reached, Replayer, Signature, Status, Then,
};
use lmatrace::{Concurrency, Op, Trace};

use crate::account::{Account, LONG_EVENTS};
use crate::aged::AgedHeap;
use crate::config::Config;
use crate::confirm::{LIGHT_BYTES, SPARSE_BYTES, is_racy, is_threaded};
use crate::method::{Class, Method, Shape, Strategy};
use crate::note::{Counts, Note};
use crate::resets::Resets;

/// How much of each block is checked in full in one trace of eight.
const THOROUGH_BYTES: u64 = 64 << 10;
/// On an allocator that walks its lists, one long trace could take the whole search.
const LONG_RUN_TIME: Duration = Duration::from_secs(2);
/// So could a cycle whose heap grows slowly. It gets this long, or such a part of the time so far.
const CYCLE_TIME: (Duration, u32) = (Duration::from_millis(400), 16);
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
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

/// One candidate.
struct Side {
    /// Its build with coverage, if it has one, and the candidate as it is.
    instrumented: Resets,
    plain: Resets,
    seen: HashMap<Signature, Occurrences>,
    has_hung: bool,
    /// Known findings that leave the heap usable. Looking past them keeps them from hiding deeper ones.
    ignored: Vec<Signature>,
}

impl Side {
    fn build(&self, has_coverage: bool) -> &Resets {
        if has_coverage { &self.instrumented } else { &self.plain }
    }
}

/// What the traces on one aged heap have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct HeapKey {
    side: usize,
    concurrency: Concurrency,
    is_threaded: bool,
    has_coverage: bool,
    /// A heap's purges take longer the more of its pages have been used.
    is_cheapest: bool,
    has_large_blocks: bool,
}

fn is_news(seen: &HashMap<Signature, Occurrences>, finding: &Finding) -> bool {
    seen.get(&finding.signature).is_none_or(|seen| seen.wants_sample(finding))
}

pub struct Runner {
    /// That of the current input.
    pub account: Account,
    pub shapes: Vec<Shape>,
    /// That of the current run, if it has preemptions.
    strategy: Option<Strategy>,
    sides: Vec<Side>,
    is_bounded: bool,
    aged_heaps: HashMap<HeapKey, AgedHeap>,
    scratch: PathBuf,
    session: Option<UnixDatagram>,
    counts: Counts,
    trouble: Option<String>,
    reached: HashSet<Reached>,
    started_at: Instant,
    reported_at: Instant,
    notes: u64,
}

impl Runner {
    /// Without a `session` to tell, failures are only passed over.
    pub fn new(config: &Config, session: Option<UnixDatagram>) -> anyhow::Result<Self> {
        let with_resets = |candidate| Resets::new(Replayer::new(candidate, config.options.clone()));
        let side = |candidate: &Candidate| {
            let instrumented =
                candidate.variant(Variant::Coverage).filter(|_| candidate.detector.is_none()).transpose()?;
            anyhow::Ok(Side {
                instrumented: with_resets(instrumented.unwrap_or_else(|| candidate.clone())),
                plain: with_resets(candidate.clone()),
                seen: HashMap::default(),
                has_hung: false,
                ignored: Vec::new(),
            })
        };
        Ok(Self {
            account: Account::SWEEPS,
            shapes: Vec::new(),
            strategy: None,
            sides: config.candidates.iter().map(side).collect::<Result<_, _>>()?,
            is_bounded: config.size_classes.capacity.is_some(),
            aged_heaps: HashMap::default(),
            scratch: config.scratch.clone(),
            session,
            counts: Counts::default(),
            trouble: None,
            reached: HashSet::default(),
            started_at: Instant::now(),
            reported_at: Instant::now(),
            notes: 0,
        })
    }

    pub fn is_searching(&self) -> bool {
        self.session.is_some()
    }

    /// The build of a candidate that gives feedback.
    pub fn candidate(&self, side: usize) -> Option<&Candidate> {
        self.sides.get(side).map(|side| side.instrumented.fresh.candidate())
    }

    pub fn run(&mut self, side: usize, trace: &Trace, exploration: Option<Exploration>) -> anyhow::Result<Observed> {
        // Peaks of memory are compared between two candidates, and those of a worker that was reset mean nothing.
        // Outside a search, an input must show the same features whichever ran before it.
        let may_reset = (self.sides.len() == 1 || exploration.is_some()) && self.is_searching();
        let options = self.options(side, trace, exploration);
        let Side { instrumented, plain, seen, .. } = &mut self.sides[side];
        let resets = if options.only_judges { plain } else { instrumented };
        let run = match may_reset && resets.fresh.can_reset(trace) {
            true => resets.observe(self.account.1, trace, options, |finding| is_news(seen, finding))?,
            false => resets.fresh.observe(trace, &options)?,
        };
        self.count(trace, &run);
        self.pass_on(side, trace, &run)?;
        self.report_progress()?;
        Ok(run)
    }

    /// Runs a trace on the first candidate, whose preemptions or exploration the `strategy` has chosen.
    pub fn preempt(
        &mut self,
        strategy: Option<Strategy>,
        trace: &Trace,
        exploration: Option<Exploration>,
    ) -> anyhow::Result<Observed> {
        self.preempt_on(0, strategy, trace, exploration)
    }

    pub fn preempt_on(
        &mut self,
        side: usize,
        strategy: Option<Strategy>,
        trace: &Trace,
        exploration: Option<Exploration>,
    ) -> anyhow::Result<Observed> {
        self.strategy = strategy;
        let run = self.run(side, trace, exploration);
        self.strategy = None;
        run
    }

    /// Runs the trace on a heap that others have used.
    pub fn continue_with(&mut self, side: usize, trace: &Trace, rng: &mut Rng) -> anyhow::Result<Observed> {
        let key = HeapKey {
            side,
            concurrency: trace.header.concurrency,
            is_threaded: is_threaded(trace),
            has_coverage: self.account.has_coverage(),
            is_cheapest: self.account.is_cheapest(),
            has_large_blocks: self.account.0 == Class::LargeStress,
        };
        let stale: Vec<_> = self.aged_heaps.extract_if(|_, it| it.history().header.env != trace.header.env).collect();
        for (key, mut old) in stale {
            let last = old.close(&self.sides[key.side].build(key.has_coverage).fresh, Observed::default())?;
            self.pass_on_history(key.side, old.history(), &last)?;
        }
        let open = self.aged_heaps.remove(&key);
        let resets = self.sides[side].build(key.has_coverage);
        let mut heap = open.unwrap_or_else(|| {
            let options = Options { resets: resets.suits(trace), deadline: None, ..self.options(side, trace, None) };
            AgedHeap::new(&trace.header, options)
        });
        let run = heap.observe(&resets.fresh, trace, Then::Wait, rng)?;
        if run.verdict.status == Status::Pass {
            self.counts = self.counts + Counts::of_continued(trace, &run);
            self.aged_heaps.extend(heap.is_open().then_some((key, heap)));
            self.report_progress()?;
            return Ok(run);
        }
        self.sides[side].has_hung |= run.verdict.finding.as_ref().is_some_and(|finding| finding.kind == Kind::Hang);
        // Most failures need no history, and are far quicker to reduce without it.
        let alone = self.run(side, trace, None)?;
        let signature = |run: &Observed| run.verdict.finding.as_ref().map(|finding| finding.signature.clone());
        if signature(&alone) != signature(&run) {
            // One run says little about a race, and the trace by itself can be run far more often than the history.
            if is_racy(trace) {
                self.pass_on(side, trace, &run)?;
            }
            self.pass_on_history(side, heap.history(), &run)?;
        }
        Ok(alone)
    }

    /// A failure that repeats is first run again as a whole, like any other that followed a reset.
    fn pass_on_history(&mut self, side: usize, history: &Trace, run: &Observed) -> anyhow::Result<()> {
        match &run.verdict.finding {
            Some(finding) if is_news(&self.sides[side].seen, finding) && !is_racy(history) => {
                self.run(side, history, None).map(drop)
            }
            _ => self.pass_on(side, history, run),
        }
    }

    fn report_progress(&mut self) -> anyhow::Result<()> {
        if self.reported_at.elapsed() < REPORT_INTERVAL {
            return Ok(());
        }
        let note = Note::Progress(std::mem::take(&mut self.counts), self.trouble.take());
        self.tell(&note)?;
        let new: Vec<_> = self.sides[0].instrumented.reached().filter(|&place| self.reached.insert(place)).collect();
        new.chunks(PLACES_IN_A_NOTE).try_for_each(|places| self.tell(&Note::Reached(places.into())))?;
        self.reported_at = Instant::now();
        Ok(())
    }

    fn options(&self, side: usize, trace: &Trace, exploration: Option<Exploration>) -> Options {
        let Side { plain: Resets { fresh: replayer, .. }, has_hung, ignored, .. } = &self.sides[side];
        // Proof of a leak takes seconds, so that is left to triage. A known hang need not cost the whole timeout.
        let has_cycle = trace.ops().any(|op| matches!(op, Op::Snapshot));
        let is_quick = has_cycle || *has_hung;
        let whole = match replayer.options().whole {
            Options::EVERY_BYTE => Options::EVERY_BYTE,
            // A leak shows only in pages that have been touched.
            _ if self.account.is_for_speed() && !has_cycle => SPARSE_BYTES,
            _ if trace.header.seed % 8 == 7 => THOROUGH_BYTES,
            _ => LIGHT_BYTES,
        };
        let for_cycle =
            self.account.repeats_on_one_thread().then(|| CYCLE_TIME.0.max(self.started_at.elapsed() / CYCLE_TIME.1));
        let most = (trace.events.len() >= LONG_EVENTS).then_some(LONG_RUN_TIME).or(for_cycle);
        let deadline = most.map(|time| Instant::now() + time);
        let only_judges = !self.account.has_coverage();
        let mut options =
            Options { exploration, whole, is_quick, deadline, only_judges, ..replayer.options().ignoring(ignored) };
        // A bounded heap is often full, and it takes further runs to tell that from a null without a cause.
        if self.is_bounded && !trace.header.seed.is_multiple_of(8) {
            options.ignored.push(Kind::NullWithoutCause.into());
        }
        options
    }

    fn count(&mut self, trace: &Trace, run: &Observed) {
        let verdict = &run.verdict;
        // An incomplete run has checked its calls all the same.
        if verdict.status.exit_code() == 3 && verdict.status != Status::Incomplete {
            self.counts.inconclusive += 1;
            return self.trouble.clone_from(&verdict.reason);
        }
        self.counts = self.counts + Counts::of(trace, run);
    }

    /// Tells the session of the run's finding, unless that has had enough samples of it.
    fn pass_on(&mut self, side: usize, trace: &Trace, run: &Observed) -> anyhow::Result<()> {
        let Some(finding) = &run.verdict.finding else { return Ok(()) };
        let Side { seen, has_hung, ignored, .. } = &mut self.sides[side];
        *has_hung |= finding.kind == Kind::Hang;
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
            let found_by = [Method::Class(self.account.0)].into_iter().chain(self.strategy.map(Method::Strategy));
            let found_by = found_by.chain(self.shapes.iter().copied().map(Method::Shape)).collect();
            let note = |trace| Note::Failure { side, signature, ignored: ignored_in_run, found_by, trace };
            self.submit(&run.scheduled(trace), note)?;
        }
        Ok(())
    }

    pub fn submit(&mut self, trace: &Trace, note: impl FnOnce(PathBuf) -> Note) -> anyhow::Result<()> {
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
