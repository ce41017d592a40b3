//! Takes the failures that the engines report, and keeps one confirmed and reduced trace for each signature, or more
//! where it has several causes.

mod grouping;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use lma_corpus::{Category, Corpus};
use lma_minimizer::race::{complexity, is_preempted};
use lma_replayer::{Finding, Kind, Options, Replayer, Signature};
use lmatrace::Trace;
use serde::Serialize;

use crate::cause::{Cause, is_damage};
use crate::confirm::{confirm, is_racy};
use crate::costs::Costs;
use crate::reduce::{Growth, Reduction, is_long, prove_leak, without_race};
use crate::report::{folder_for, save_in, unused};
use crate::shrink::is_short_enough;
use crate::unroll::with_idle_time;
use crate::{Method, Reduced, Reported};

/// The usual time for one reduction.
pub const REDUCTION: Duration = Duration::from_secs(8);
const MOST_REDUCTIONS: u32 = 5;
/// For a signature that a shorter trace explains.
const MOST_REDUCTIONS_OF_A_SYMPTOM: u32 = 1;
/// So many further samples of a signature are looked at for another cause, and so many causes are kept.
const MOST_SECOND_LOOKS: u32 = 8;
const MOST_CAUSES_OF_A_SIGNATURE: usize = 3;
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
    pub found_by: Vec<Method>,
    pub met_at: Instant,
    pub trace: Trace,
}

impl Sample {
    /// One that no engine has met.
    pub fn new(side: usize, signature: Signature, trace: Trace) -> Self {
        Self { side, signature, ignored: Vec::new(), found_by: Vec::new(), met_at: Instant::now(), trace }
    }

    fn of(side: usize, failure: &Reduced) -> Self {
        let Reduced { trace, finding, ignored, .. } = failure;
        Self { ignored: ignored.clone(), ..Self::new(side, finding.signature.clone(), trace.clone()) }
    }

    /// Whether it is a leak, which an engine can only suspect: the heap's growth may be a cache that is filling.
    pub fn is_guess(&self) -> bool {
        self.signature.kind == Kind::Leak
    }

    pub fn is_repeatable(&self) -> bool {
        !is_racy(&self.trace)
    }
}

/// A failure that showed once and never again, and so is not held against the candidate.
#[derive(Clone, Debug, Serialize)]
pub struct Unconfirmed {
    pub allocator: String,
    pub signature: Signature,
    pub trace: PathBuf,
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
    /// Whether the finding at each index explains it, as far as that has been asked.
    explanations: HashMap<usize, bool>,
    second_looks: u32,
    /// The index of the finding that stands for all with its cause. That may be its own.
    leader: usize,
    /// Those that a new signature has not interrupted.
    reductions: u32,
    /// The corpus entry that this run added for it.
    stored: Option<PathBuf>,
}

impl Known {
    fn wants_reduction(&self, is_leader: bool) -> bool {
        let most = if is_leader { MOST_REDUCTIONS } else { MOST_REDUCTIONS_OF_A_SYMPTOM };
        self.reductions == 0 || !is_short_enough(self.reported.calls, self.reported.threads) && self.reductions < most
    }

    /// What a trace needs is certain only once it has been reduced, and a leak takes too long to prove again.
    fn wants_second_look(&self) -> bool {
        !self.is_cut_short && self.second_looks < MOST_SECOND_LOOKS && self.reported.kind != Kind::Leak
    }

    fn cause(&mut self, replayers: &[Replayer]) -> &Cause {
        self.cause.get_or_insert_with(|| {
            let cause = Cause::of(&self.reduced, self.is_cut_short, &replayers[self.side]);
            tracing::debug!(signature = %self.reported.signature, calls = self.reported.calls, ?cause, "varied");
            cause
        })
    }

    fn folder(&self) -> &Path {
        self.reported.trace.parent().expect("it has a folder")
    }
}

pub struct Triage<'a> {
    replayers: &'a [Replayer],
    corpus: &'a Corpus,
    out: &'a Path,
    start: Instant,
    known: Vec<Known>,
    pub costs: Costs<'a>,
    misses: Vec<(usize, Unconfirmed)>,
    false_guesses: u32,
    /// No more causes are wanted.
    pub is_full: bool,
    /// What the latest step has left to be reduced.
    pub unfinished: Option<Sample>,
    /// Set while the first sample of some signature is waiting. Slow work then gives way, and goes on later.
    pub has_new_signature: Arc<AtomicBool>,
}

impl<'a> Triage<'a> {
    pub fn new(replayers: &'a [Replayer], corpus: &'a Corpus, out: &'a Path) -> Self {
        let (known, misses, has_new_signature) = Default::default();
        Self {
            replayers,
            corpus,
            out,
            start: Instant::now(),
            known,
            costs: Costs::new(replayers, out),
            misses,
            false_guesses: 0,
            is_full: false,
            unfinished: None,
            has_new_signature,
        }
    }

    fn position(&self, side: usize, signature: &Signature) -> Option<usize> {
        let is_named = |it: &Reported| it.signature == *signature || it.also_seen_as.contains(signature);
        self.known.iter().position(|known| known.side == side && is_named(&known.reported))
    }

    /// The finding that has this very trace. Samples that are left for a further reduction do.
    fn owner(&self, sample: &Sample) -> Option<usize> {
        let is_same = |it: &Reduced| it.finding.signature == sample.signature && it.trace == sample.trace;
        self.known.iter().position(|known| known.side == sample.side && is_same(&known.reduced))
    }

    pub fn is_known(&self, sample: &Sample) -> bool {
        self.position(sample.side, &sample.signature).is_some()
    }

    /// Whether it has been confirmed, and waits for its first reduction.
    pub fn is_unreduced(&self, sample: &Sample) -> bool {
        self.owner(sample).is_some_and(|index| self.known[index].reductions == 0)
    }

    pub fn misses(&self, sample: &Sample) -> usize {
        self.misses.iter().filter(|(side, miss)| *side == sample.side && miss.signature == sample.signature).count()
    }

    /// Whether it could give a new finding or a shorter one.
    pub fn is_promising(&self, sample: &Sample) -> bool {
        if let Some(index) = self.owner(sample) {
            return self.wants_reduction(index);
        }
        match self.position(sample.side, &sample.signature) {
            Some(index) if self.known[index].reported.signature != sample.signature => false,
            Some(index) => self.wants_reduction(index) || !self.is_full && self.known[index].wants_second_look(),
            None => self.misses(sample) < MOST_MISSES,
        }
    }

    fn wants_reduction(&self, index: usize) -> bool {
        self.known[index].wants_reduction(self.known[index].leader == index)
    }

    /// The findings that are reported under this signature.
    fn namesakes(&self, side: usize, signature: &Signature) -> Vec<usize> {
        let has_it = |known: &Known| known.side == side && known.reported.signature == *signature;
        (0..self.known.len()).filter(|&index| has_it(&self.known[index])).collect()
    }

    /// Confirms a new signature, or reduces a known one for at most `budget` and for as long as `go_on` says. Gives the
    /// finding once it has been reduced, if its cause is new.
    pub fn take(
        &mut self,
        sample: &Sample,
        budget: Duration,
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> anyhow::Result<Option<&Reported>> {
        if let Some(index) = self.owner(sample) {
            return self.reduce(index, self.known[index].reduced.clone(), budget, go_on);
        }
        let met_after = sample.met_at.duration_since(self.start);
        if let Some(confirmed) = self.another_cause(sample) {
            return self.add(sample, confirmed, met_after).map(|()| None);
        }
        // A further sample is reduced only if it is clear which finding it could improve.
        let can_improve = |it: &Self, signature| matches!(it.namesakes(sample.side, signature)[..], [only] if it.wants_reduction(only));
        if self.is_known(sample) && !can_improve(self, &sample.signature) {
            return Ok(None);
        }
        let confirmed = if sample.is_guess() { self.prove(sample, budget / 5, go_on)? } else { self.confirm(sample)? };
        tracing::debug!(signature = %sample.signature, calls = sample.trace.calls(), confirmed = confirmed.is_some(), "triage");
        let Some(confirmed) = confirmed else { return Ok(None) };
        match self.position(sample.side, &confirmed.finding.signature) {
            Some(index) if self.known[index].reported.signature == confirmed.finding.signature => {
                self.reduce(index, confirmed, budget, go_on)
            }
            Some(_) => Ok(None),
            None => self
                .add(sample, confirmed, if sample.is_guess() { self.start.elapsed() } else { met_after })
                .map(|()| None),
        }
    }

    /// The sample's failure, if it still shows once each known cause of its signature has been ruled out.
    fn another_cause(&mut self, sample: &Sample) -> Option<Reduced> {
        let namesakes = self.namesakes(sample.side, &sample.signature);
        if self.is_full || !(1..MOST_CAUSES_OF_A_SIGNATURE).contains(&namesakes.len()) {
            return None;
        }
        let (replayer, is_same) = (&self.replayers[sample.side], |it: &Finding| it.signature == sample.signature);
        let options = Options { is_quick: true, ..replayer.options().ignoring(&sample.ignored) };
        let finding = |trace: &Trace| replayer.observe(trace, &options).ok()?.verdict.finding;
        let mut trace = sample.trace.clone();
        for index in namesakes {
            let known = Some(&mut self.known[index]).filter(|known| known.wants_second_look())?;
            known.second_looks += 1;
            trace = known.cause(self.replayers).ruled_out_of(&trace, |trace| finding(trace).is_some())?;
        }
        finding(&trace).filter(is_same)?;
        confirm(replayer, &trace, &sample.ignored, is_same)
    }

    /// Confirms it and reduces it.
    pub fn take_at_once(&mut self, sample: &Sample, go_on: &(dyn Fn() -> bool + Sync)) -> anyhow::Result<()> {
        self.take(sample, REDUCTION, go_on)?;
        match self.unfinished.take().filter(|confirmed| self.is_unreduced(confirmed)) {
            Some(confirmed) => self.take(&confirmed, REDUCTION, go_on).map(drop),
            None => Ok(()),
        }
    }

    fn confirm(&mut self, sample: &Sample) -> anyhow::Result<Option<Reduced>> {
        let Sample { side, signature, ignored, trace, .. } = sample;
        let replayer = &self.replayers[*side];
        // A race, or the plain build of an instrumented candidate, can fail in another way.
        let is_wanted =
            |finding: &Finding| finding.signature == *signature || self.position(*side, &finding.signature).is_none();
        let spelled_out = with_idle_time(replayer, trace, ignored, signature);
        let confirmed = spelled_out
            .and_then(|trace| confirm(replayer, &trace, ignored, is_wanted))
            .or_else(|| without_race(replayer, trace, ignored, signature, is_wanted))
            .or_else(|| confirm(replayer, trace, ignored, is_wanted));
        if confirmed.is_none() {
            self.miss(sample)?;
        }
        Ok(confirmed)
    }

    /// The suspected leak is first reduced for at most `time`.
    fn prove(
        &mut self,
        sample: &Sample,
        time: Duration,
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> anyhow::Result<Option<Reduced>> {
        let deadline = Instant::now() + if self.false_guesses < MOST_FALSE_GUESSES { time } else { Duration::ZERO };
        let (replayer, go_on) = (&self.replayers[sample.side], |_: &Trace| Instant::now() < deadline && go_on());
        match prove_leak(replayer, &sample.trace, &sample.ignored, &self.has_new_signature, &go_on) {
            Some(Growth::Leak(leak)) => return Ok(Some(*leak)),
            _ if self.has_new_signature.load(Relaxed) => self.unfinished = Some(sample.clone()),
            growth => {
                self.false_guesses += 1;
                if let Some(Growth::Bounded(trace, bytes)) = growth {
                    self.costs.save(sample.side, &trace, bytes, None)?;
                }
            }
        }
        Ok(None)
    }

    /// Saves a new signature before its reduction, which a kill may cut short.
    fn add(&mut self, sample: &Sample, confirmed: Reduced, found_after: Duration) -> anyhow::Result<()> {
        let (side, found_after) = (sample.side, Some(found_after.as_secs_f64()));
        let signature = &confirmed.finding.signature;
        let namesakes = self.namesakes(side, signature).len();
        let site = fault_site(&confirmed.finding).filter(|_| namesakes == 0);
        let is_twin = |known: &&mut Known| known.side == side && fault_site(&known.reported.detail) == site;
        if let Some(twin) = self.known.iter_mut().find(is_twin).filter(|_| site.is_some()) {
            twin.reported.also_seen_as.push(confirmed.finding.signature);
            return Ok(());
        }
        let candidate = self.replayers[side].candidate();
        let taken: Vec<_> = self.known.iter().map(Known::folder).collect();
        let folder = unused(folder_for(&self.out.join("findings"), candidate, signature)?, &taken);
        let reported = save_in(&folder, candidate, &confirmed)?;
        sample.trace.save(&reported.trace.with_file_name("original.lmat"))?;
        self.unfinished = Some(Sample::of(side, &confirmed));
        self.known.push(Known {
            side,
            reported: Reported { found_after, found_by: sample.found_by.clone(), ..reported },
            reduced: confirmed,
            is_cut_short: true,
            cause: None,
            explanations: HashMap::default(),
            second_looks: 0,
            leader: self.known.len(),
            reductions: 0,
            stored: None,
        });
        Ok(())
    }

    /// `confirmed` has the signature of the finding at `index`.
    fn reduce(
        &mut self,
        index: usize,
        confirmed: Reduced,
        budget: Duration,
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> anyhow::Result<Option<&Reported>> {
        let (known, start) = (&self.known[index], Instant::now());
        let (side, before) = (known.side, complexity(&confirmed.trace));
        let is_short_damage =
            |it: &Known| it.side == side && is_damage(it.reported.kind) && !is_long(&it.reduced.trace);
        // Once a short failure is known, a change of signature would mostly lead to that one.
        let is_first_damage = is_damage(known.reported.kind) && !self.known.iter().any(is_short_damage);
        // The search for a race's schedule gains nothing until it succeeds, so it gets one whole reduction.
        let may_change = |it: &Trace| is_first_damage && (known.reductions > 0 || !is_racy(it) && !is_preempted(it));
        let Reduction { reduced, changed, is_cut_short } =
            confirmed.reduce_within(budget, &self.replayers[side], &may_change, go_on);
        let is_interrupted = is_cut_short && start.elapsed() < budget && self.has_new_signature.load(Relaxed);
        tracing::debug!(signature = %reduced.finding.signature, calls = reduced.trace.calls(), is_cut_short, "reduced");
        let can_go_on = is_interrupted || is_cut_short && complexity(&reduced.trace) < before;
        self.unfinished = can_go_on.then(|| Sample::of(side, &reduced));
        let is_new = self.keep(index, reduced, is_cut_short, is_interrupted)?;
        if let Some(changed) = changed {
            self.take_changed(index, changed)?;
        }
        Ok(is_new.then_some(&self.known[index].reported))
    }

    /// Takes what the failure at `index` has become under another signature. Whether it has the same cause is judged as
    /// for any other two.
    fn take_changed(&mut self, index: usize, changed: Reduced) -> anyhow::Result<()> {
        let Known { side, reported, .. } = &self.known[index];
        let sample = Sample { found_by: reported.found_by.clone(), ..Sample::of(*side, &changed) };
        tracing::debug!(signature = %sample.signature, calls = sample.trace.calls(), "changed");
        match self.position(sample.side, &sample.signature) {
            None => self.add(&sample, changed, self.start.elapsed()),
            Some(other) if self.known[other].reported.signature == sample.signature => {
                self.unfinished = Some(sample);
                self.keep(other, changed, true, false).map(drop)
            }
            Some(_) => Ok(()),
        }
    }

    /// Stores the result of a reduction if it is the best so far. Says whether it is the first of a new cause.
    fn keep(
        &mut self,
        index: usize,
        reduced: Reduced,
        is_cut_short: bool,
        is_interrupted: bool,
    ) -> anyhow::Result<bool> {
        let known = &mut self.known[index];
        let is_first = known.reductions == 0 && !is_interrupted;
        known.reductions += u32::from(!is_interrupted);
        let rank = |it: &Reduced| (it.is_flaky(), complexity(&it.trace));
        let is_better = rank(&reduced) < rank(&known.reduced) || known.reductions <= u32::from(is_first);
        if is_better {
            (known.reduced, known.is_cut_short, known.cause) = (reduced, is_cut_short, None);
        }
        if known.reductions == 0 || !is_better {
            return Ok(false);
        }
        self.save(index)?;
        self.known[index].explanations.clear();
        self.known.iter_mut().for_each(|known| _ = known.explanations.remove(&index));
        self.group();
        let has_same_cause = |known: &&Known| known.leader == self.known[index].leader;
        Ok(is_first && self.known.iter().filter(has_same_cause).count() == 1)
    }

    fn save(&mut self, index: usize) -> anyhow::Result<()> {
        let folder = self.known[index].folder().to_owned();
        let Known { side, reported, reduced, stored, .. } = &mut self.known[index];
        let (candidate, other) = (self.replayers[*side].candidate(), self.replayers.get(1 - *side));
        *reported = Reported {
            found_after: reported.found_after,
            found_by: std::mem::take(&mut reported.found_by),
            against: other.map(|other| other.replay(&reduced.trace)).transpose()?.map(|verdict| verdict.status),
            also_seen_as: std::mem::take(&mut reported.also_seen_as),
            ..save_in(&folder, candidate, reduced)?
        };
        let (name, provenance) = (reported.signature.to_string(), reduced.provenance(candidate));
        let (path, is_new) = self.corpus.add(Category::Findings, &name, &reduced.trace, &provenance)?;
        if stored.as_ref() != Some(&path) {
            // Another run may have promoted the longer one meanwhile.
            std::mem::replace(stored, is_new.then_some(path)).map(std::fs::remove_file);
        }
        Ok(())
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
}
