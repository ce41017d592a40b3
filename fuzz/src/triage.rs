//! Takes the failures that the engines report, and keeps one confirmed and reduced trace for each signature.
//! Signatures with one cause are reported as one finding.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use lma_corpus::{Category, Corpus};
use lma_minimizer::race::complexity;
use lma_minimizer::{Failure, Problem, Rate};
use lma_replayer::{Finding, Kind, Replayer, Signature};
use lmatrace::Trace;
use serde::Serialize;

use crate::cause::Cause;
use crate::confirm::{confirm, is_racy};
use crate::reduce::{Growth, prove_leak};
use crate::shrink::is_short_enough;
use crate::{Reduced, Reported, save_finding};

/// The most time for one reduction.
pub const REDUCTION: Duration = Duration::from_secs(8);
const MOST_REDUCTIONS: u32 = 5;
/// For a signature that a shorter trace explains.
const MOST_REDUCTIONS_OF_A_SYMPTOM: u32 = 1;
/// The most time for finding the other ways in which a failure shows.
const VARIATION: Duration = Duration::from_secs(1);
/// A signature that has failed to reproduce this often is not tried again.
const MOST_MISSES: usize = 8;
/// After this many wrong guesses at a leak, the next is probably a cache too, and not worth reducing first.
const MOST_FALSE_GUESSES: u32 = 3;

#[derive(Clone)]
pub struct Sample {
    /// An index into the candidates.
    pub side: usize,
    pub signature: Signature,
    pub ignored: Vec<Signature>,
    pub trace: Trace,
}

impl Sample {
    /// Whether it is a leak, which an engine can only suspect: the heap's growth may be a cache that is filling.
    pub fn is_guess(&self) -> bool {
        self.signature.kind == Kind::Leak
    }

    pub fn is_repeatable(&self) -> bool {
        !is_racy(&self.trace)
    }
}

/// A trace on which a candidate needs many times the memory of another, or of what is live. That breaks no contract.
#[derive(Clone, Debug, Serialize)]
pub struct Cost {
    pub allocator: String,
    pub peak_bytes: u64,
    /// `None` for a steady cycle that grew the heap by `peak_bytes` before it levelled off.
    pub against_peak_bytes: Option<u64>,
    pub calls: u64,
    pub trace: PathBuf,
}

/// A failure that showed once and never again, and so is not held against the candidate.
#[derive(Clone, Debug, Serialize)]
pub struct Unconfirmed {
    pub allocator: String,
    pub signature: Signature,
    pub trace: PathBuf,
}

pub fn is_costlier(bytes: u64, than: u64) -> bool {
    bytes >= 4 * than && bytes >= than + (16 << 20)
}

/// The stack frames of a segfault, up to the first outside libc. They identify the bug in a stripped library, where the
/// signature names only the entry point.
fn fault_site(finding: &Finding) -> Option<Vec<(&str, u64)>> {
    let frames =
        &finding.stacks.first().filter(|_| finding.kind == Kind::Crash && finding.seen.starts_with("SIGSEGV"))?.frames;
    let caller = frames.iter().position(|frame| !frame.module.starts_with("libc.so"))?;
    Some(frames[..=caller].iter().map(|frame| (frame.module.as_str(), frame.offset)).collect())
}

struct Known {
    side: usize,
    reported: Reported,
    reduced: Reduced,
    is_cut_short: bool,
    /// Worked out once there is another finding to compare it with.
    cause: Option<Cause>,
    /// The index of the finding that stands for all with its cause. That may be its own.
    leader: usize,
    complexity: f64,
    reductions: u32,
    /// The corpus entry that this run added for it.
    stored: Option<PathBuf>,
}

pub struct Triage<'a> {
    replayers: &'a [Replayer],
    corpus: &'a Corpus,
    out: &'a Path,
    start: Instant,
    known: Vec<Known>,
    pub costs: Vec<Cost>,
    misses: Vec<(usize, Unconfirmed)>,
    false_guesses: u32,
    /// What was left when the latest reduction ran out of time.
    pub unfinished: Option<Sample>,
    /// Set while the first sample of some signature is waiting. The slow proof of a leak then starts again later.
    pub has_new_signature: Arc<AtomicBool>,
}

impl<'a> Triage<'a> {
    pub fn new(replayers: &'a [Replayer], corpus: &'a Corpus, out: &'a Path) -> Self {
        let (known, costs, misses, has_new_signature) = Default::default();
        Self {
            replayers,
            corpus,
            out,
            start: Instant::now(),
            known,
            costs,
            misses,
            false_guesses: 0,
            unfinished: None,
            has_new_signature,
        }
    }

    fn position(&self, side: usize, signature: &Signature) -> Option<usize> {
        let is_named = |it: &Reported| it.signature == *signature || it.also_seen_as.contains(signature);
        self.known.iter().position(|known| known.side == side && is_named(&known.reported))
    }

    pub fn is_known(&self, sample: &Sample) -> bool {
        self.position(sample.side, &sample.signature).is_some()
    }

    pub fn misses(&self, sample: &Sample) -> usize {
        self.misses.iter().filter(|(side, miss)| *side == sample.side && miss.signature == sample.signature).count()
    }

    /// Whether it could give a new finding or a shorter one.
    pub fn is_promising(&self, sample: &Sample) -> bool {
        match self.position(sample.side, &sample.signature).map(|index| (index, &self.known[index])) {
            Some((_, known)) if known.reported.signature != sample.signature => false,
            Some((index, Known { reported, reductions, leader, .. })) => {
                let most = if *leader == index { MOST_REDUCTIONS } else { MOST_REDUCTIONS_OF_A_SYMPTOM };
                !is_short_enough(reported.calls, reported.threads) && *reductions < most
            }
            None => self.misses(sample) < MOST_MISSES,
        }
    }

    /// Reduces for at most `budget`, and for as long as `go_on` says. Gives the finding if its cause is new.
    pub fn take(
        &mut self,
        sample: &Sample,
        budget: Duration,
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> anyhow::Result<Option<&Reported>> {
        let replayer = &self.replayers[sample.side];
        let candidate = replayer.candidate();
        // A race, or the plain build of an instrumented candidate, can fail in another way.
        let is_wanted = |finding: &Finding| {
            finding.signature == sample.signature || self.position(sample.side, &finding.signature).is_none()
        };
        let within = |time: Duration| {
            let deadline = Instant::now() + time;
            move |_: &Trace| Instant::now() < deadline && go_on()
        };
        let confirmed = if sample.is_guess() {
            let time = if self.false_guesses < MOST_FALSE_GUESSES { budget / 2 } else { Duration::ZERO };
            let (is_in_time, is_interrupted) = (within(time), || self.has_new_signature.load(Relaxed));
            match prove_leak(replayer, &sample.trace, &sample.ignored, &self.has_new_signature, &|trace| {
                is_in_time(trace) && !is_interrupted()
            }) {
                Some(Growth::Leak(leak)) => Some(*leak),
                _ if is_interrupted() => {
                    self.unfinished = Some(sample.clone());
                    return Ok(None);
                }
                Some(Growth::Bounded(trace, bytes)) => {
                    self.save_cost(sample.side, &trace, bytes, None).map(|()| None)?
                }
                None => None,
            }
        } else {
            confirm(replayer, &sample.trace, &sample.ignored, is_wanted)
        };
        tracing::debug!(signature = %sample.signature, calls = sample.trace.calls(), confirmed = confirmed.is_some(), "triage");
        let Some(confirmed) = confirmed else {
            if sample.is_guess() {
                self.false_guesses += 1;
            } else {
                self.miss(sample)?;
            }
            return Ok(None);
        };
        let earlier = self.position(sample.side, &confirmed.finding.signature);
        let site = fault_site(&confirmed.finding).filter(|_| earlier.is_none());
        let is_twin = |known: &&mut Known| known.side == sample.side && fault_site(&known.reported.detail) == site;
        if let Some(twin) = self.known.iter_mut().find(is_twin).filter(|_| site.is_some()) {
            twin.reported.also_seen_as.push(confirmed.finding.signature);
            return Ok(None);
        }
        let folder = self.out.join("findings");
        if earlier.is_none() {
            // Saved before the reduction, which a kill may cut short.
            let reported = save_finding(&folder, candidate, &confirmed)?;
            sample.trace.save(&reported.trace.with_file_name("original.lmat"))?;
        }

        let found_after =
            earlier.map_or(Some(self.start.elapsed().as_secs_f64()), |index| self.known[index].reported.found_after);
        let (before, is_in_time) = (complexity(&confirmed.trace), within(budget));
        let reduced = confirmed.reduce(replayer, &is_in_time);
        let is_cut_short = !is_in_time(&reduced.trace);
        tracing::debug!(signature = %reduced.finding.signature, calls = reduced.trace.calls(), is_cut_short, "reduced");
        self.unfinished = (is_cut_short && complexity(&reduced.trace) < before).then(|| Sample {
            side: sample.side,
            signature: reduced.finding.signature.clone(),
            ignored: reduced.ignored.clone(),
            trace: reduced.trace.clone(),
        });
        if let Some(known) = earlier.map(|index| &mut self.known[index]) {
            known.reductions += 1;
            let was_flaky = known.reported.reproduced < known.reported.runs;
            if (reduced.is_flaky(), complexity(&reduced.trace)) >= (was_flaky, known.complexity) {
                return Ok(None);
            }
            known.complexity = complexity(&reduced.trace);
        }
        let mut reported = save_finding(&folder, candidate, &reduced)?;
        reported.found_after = found_after;
        let other = self.replayers.get(1 - sample.side);
        reported.against = other.map(|other| other.replay(&reduced.trace)).transpose()?.map(|verdict| verdict.status);
        let (path, is_new) = self.corpus.add(
            Category::Findings,
            &reported.signature.to_string(),
            &reduced.trace,
            &reduced.provenance(candidate),
        )?;
        let stored = is_new.then_some(path);
        let Some(known) = earlier.map(|index| &mut self.known[index]) else {
            self.known.push(Known {
                side: sample.side,
                reported,
                complexity: complexity(&reduced.trace),
                reduced,
                is_cut_short,
                cause: None,
                leader: self.known.len(),
                reductions: 1,
                stored,
            });
            self.group(budget);
            let (new, older) = self.known.split_last().expect("it has just been added");
            return Ok(older.iter().all(|known| known.leader != new.leader).then_some(&new.reported));
        };
        (known.reduced, known.is_cut_short, known.cause) = (reduced, is_cut_short, None);
        known.reported = Reported { also_seen_as: std::mem::take(&mut known.reported.also_seen_as), ..reported };
        // Another run may have promoted the longer one meanwhile.
        std::mem::replace(&mut known.stored, stored).map(std::fs::remove_file);
        self.group(budget);
        Ok(None)
    }

    /// Gives each finding the leader of the first one that explains it, going from the shortest trace to the longest.
    fn group(&mut self, budget: Duration) {
        if self.known.len() < 2 {
            return;
        }
        for Known { side, reduced, is_cut_short, cause, .. } in self.known.iter_mut().filter(|it| it.cause.is_none()) {
            *cause = Some(Cause::of(reduced, *is_cut_short, &self.replayers[*side], VARIATION.min(budget / 2)));
            tracing::debug!(calls = reduced.trace.calls(), ?cause, "varied");
        }
        let mut order: Vec<_> = (0..self.known.len()).collect();
        order.sort_by_key(|&index| (self.known[index].reduced.is_flaky(), self.known[index].reported.calls));
        for (rank, &index) in order.iter().enumerate() {
            let this = &self.known[index];
            let explains = |other: &&Known| {
                other.side == this.side && other.cause.iter().zip(&this.cause).any(|(one, other)| one.explains(other))
            };
            let shorter = order[..rank].iter().map(|&other| &self.known[other]).find(explains);
            self.known[index].leader = shorter.map_or(index, |shorter| shorter.leader);
        }
    }

    /// How many findings with different causes there are.
    pub fn causes(&self) -> usize {
        self.known.iter().enumerate().filter(|(index, known)| known.leader == *index).count()
    }

    /// One finding for each cause. The folders of its other signatures move into its own.
    pub fn conclude(&self) -> anyhow::Result<Vec<Reported>> {
        let mut findings: Vec<_> = self.known.iter().map(|known| Some(known.reported.clone())).collect();
        for (index, known) in self.known.iter().enumerate().filter(|(index, known)| known.leader != *index) {
            findings[index] = None;
            let leader = findings[known.leader].as_mut().expect("a leader follows no other");
            leader
                .also_seen_as
                .extend([&known.reported.signature].into_iter().chain(&known.reported.also_seen_as).cloned());
            let (from, others) =
                (known.reported.trace.parent().expect("it has a folder"), leader.trace.with_file_name("also"));
            let to = others.join(from.file_name().expect("the folder has a name"));
            // An earlier run may have left the same signature there.
            std::fs::remove_dir_all(&to).ok();
            std::fs::create_dir_all(&others)
                .and_then(|()| std::fs::rename(from, &to))
                .with_context(|| to.display().to_string())?;
        }
        Ok(findings.into_iter().flatten().collect())
    }

    fn miss(&mut self, sample: &Sample) -> anyhow::Result<()> {
        let folder = self.out.join("unconfirmed");
        std::fs::create_dir_all(&folder)?;
        let trace = folder.join(format!("{}.lmat", lma_corpus::plain_name(&sample.signature.to_string())));
        sample.trace.save(&trace)?;
        let allocator = self.replayers[sample.side].candidate().name.clone();
        self.misses.push((sample.side, Unconfirmed { allocator, signature: sample.signature.clone(), trace }));
        Ok(())
    }

    pub fn unconfirmed(&self) -> Vec<Unconfirmed> {
        let misses = self.misses.iter().filter(|(side, miss)| self.position(*side, &miss.signature).is_none());
        let mut misses: Vec<_> = misses.map(|(_, miss)| miss.clone()).collect();
        misses.sort_by(|first, second| first.trace.cmp(&second.trace));
        misses.dedup_by(|first, second| first.trace == second.trace);
        misses
    }

    pub fn take_cost(&mut self, side: usize, trace: Trace, budget: Duration) -> anyhow::Result<()> {
        let peaks = |trace: &Trace| {
            let peak = |side: usize| {
                let run = self.replayers[side].observe(trace, self.replayers[side].options()).ok()?;
                (run.verdict.reason.is_none() && run.verdict.refused == 0).then_some(run.peak_bytes)
            };
            Some((peak(side)?, peak(1 - side)?)).filter(|&(ours, theirs)| is_costlier(ours, theirs))
        };
        let Some(first) = peaks(&trace) else { return Ok(()) };
        let deadline = Instant::now() + budget;
        let (test, go_on) =
            (|trace: &Trace| peaks(trace).map(|_| Failure::default()), |_: &Trace| Instant::now() < deadline);
        let mut problem = Problem::new(trace.clone(), Failure::default(), Rate { failures: 1, runs: 1 }, &test, &go_on);
        lma_minimizer::minimize(&mut problem);
        let (trace, (peak_bytes, against_peak_bytes)) =
            peaks(problem.best()).map_or((&trace, first), |peaks| (problem.best(), peaks));
        self.save_cost(side, trace, peak_bytes, Some(against_peak_bytes))
    }

    fn save_cost(
        &mut self,
        side: usize,
        trace: &Trace,
        peak_bytes: u64,
        against_peak_bytes: Option<u64>,
    ) -> anyhow::Result<()> {
        let allocator = self.replayers[side].candidate().name.clone();
        let folder = self.out.join("costs");
        std::fs::create_dir_all(&folder)?;
        let path = folder.join(format!("{}.txt", lma_corpus::file_stem(&allocator, trace)));
        trace.save(&path)?;
        if self.costs.iter().all(|cost| cost.trace != path) {
            self.costs.push(Cost { allocator, peak_bytes, against_peak_bytes, calls: trace.calls(), trace: path });
        }
        Ok(())
    }
}
