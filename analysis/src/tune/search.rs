//! Looks for the best variant. Its figures only guide it: the lowest of many noisy ones is too low, so whatever it finds
//! is measured again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lma_replayer::{Status, Verdict};
use lmatrace::Error;

use super::goal::Goal;
use super::variants::{self, Allocator, Effort, Figures, Variant};
use crate::compare::Entry;
use crate::compare::replays::Replays;
use crate::interval::Interval;

/// The most new variants that are replayed side by side.
const BATCH: usize = 7;
/// How many random variants in a row must have been tried before, for an allocator to count as exhausted.
const MOST_DRAWS: usize = 1000;
/// How many of the best variants are measured again, shared among the allocators.
const FINALISTS: usize = 6;
/// The shares of the time for trying variants, and for each more careful measurement after that.
const TRYING_SHARE: f64 = 0.6;
const CAREFUL_SHARE: f64 = 0.1;
/// A thorough search makes some hundred replays. It has no time for those if the trace's calls, times the number of
/// allocators, are more than this for each second of the search.
const CALLS_PER_SECOND: f64 = 400_000.0;

pub struct Search<'a> {
    pub allocators: &'a [Allocator],
    pub goal: Goal,
    replays: &'a Replays<'a>,
    progress: &'a dyn Fn(&str),
    time: Duration,
    /// The trace is so long that only the goal is measured, and only for the leaders more than once.
    is_frugal: bool,
    scores: BTreeMap<Variant, Score>,
    /// Those that have passed a checked replay.
    sound: BTreeSet<Variant>,
    pub failures: BTreeMap<Variant, Verdict>,
}

/// Times are scaled to the machine's speed during the first batch.
#[derive(Clone, Copy)]
struct Score {
    seconds: f64,
    bytes: f64,
}

impl Score {
    fn of(self, goal: Goal) -> f64 {
        if goal == Goal::Time { self.seconds } else { self.bytes }
    }
}

/// What is worth measuring again.
pub struct Found {
    /// `None` if no variant works.
    pub winner: Option<Variant>,
    /// The best allocator without settings. It may have lost to the winner only on a tie between noisy figures.
    pub rival: Option<Variant>,
    /// The allocators without settings, and variants that give up some of the goal for the other one.
    pub others: Vec<Variant>,
}

impl<'a> Search<'a> {
    pub fn new(
        allocators: &'a [Allocator],
        goal: Goal,
        replays: &'a Replays,
        time: Duration,
        progress: &'a dyn Fn(&str),
    ) -> Self {
        let (scores, sound, failures) = Default::default();
        let calls = replays.workload.summary.calls as f64 * allocators.len() as f64;
        let is_frugal = calls > CALLS_PER_SECOND * time.as_secs_f64().max(1.0);
        Self { allocators, goal, replays, progress, time, is_frugal, scores, sound, failures }
    }

    pub fn tried(&self) -> usize {
        self.scores.len() + self.failures.len()
    }

    /// Whether some value of an allocator that works has not been tried by itself.
    pub fn was_hurried(&self) -> bool {
        let mut untuned = (0..self.allocators.len()).map(Variant::untuned).filter(|it| self.scores.contains_key(it));
        untuned.any(|untuned| !self.steps(&untuned).iter().all(|step| self.has_tried(step)))
    }

    fn has_tried(&self, variant: &Variant) -> bool {
        self.scores.contains_key(variant) || self.failures.contains_key(variant)
    }

    pub fn run(&mut self) -> Result<Found, Error> {
        self.explore()?;
        let leader = self.select()?;
        let mut alternatives = leader.as_ref().map(|leader| self.alternatives(leader)).unwrap_or_default();
        let winner = leader.map(|leader| self.simplify(leader)).transpose()?;
        alternatives.retain(|it| Some(it) != winner.as_ref());
        let untuned = || (0..self.allocators.len()).map(Variant::untuned);
        let scored = untuned().filter_map(|it| Some((self.scores.get(&it)?.of(self.goal), it)));
        let rival = scored.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, variant)| variant);
        // One that has failed is replayed again too, for its finding.
        let shown = untuned().filter(|it| !self.is_frugal || self.failures.contains_key(it));
        Ok(Found { winner, rival, others: shown.chain(alternatives).collect() })
    }

    fn explore(&mut self) -> Result<(), Error> {
        let start = Instant::now();
        let other = if self.is_frugal { self.goal } else { self.goal.other() };
        let openings = |it| [Variant::untuned(it), self.likeliest(it, self.goal), self.likeliest(it, other)];
        let mut batch: BTreeSet<_> = (0..self.allocators.len()).flat_map(openings).collect();
        while !batch.is_empty() {
            (self.progress)(&format!("searching, {} variants tried", self.tried()));
            // One variant is in every batch, and shows how the machine's speed has drifted.
            batch.extend(self.scores.keys().next().cloned());
            let (began, size) = (Instant::now(), batch.len());
            self.score(Vec::from_iter(batch))?;
            let is_last = start.elapsed() >= self.time.mul_f64(TRYING_SHARE);
            for allocator in (0..self.allocators.len()).filter(|_| !is_last) {
                self.best_sound(allocator, 1)?;
            }
            let left = self.time.mul_f64(TRYING_SHARE).saturating_sub(start.elapsed());
            let affordable = left.div_duration_f64(began.elapsed()) * size as f64 - 1.0;
            batch = self.propose(BATCH.min(affordable as usize));
        }
        Ok(())
    }

    /// Every setting at the value that is likeliest to help.
    fn likeliest(&self, allocator: usize, goal: Goal) -> Variant {
        let settings = self.allocators[allocator].settings.all.iter();
        settings.fold(Variant::untuned(allocator), |variant, it| variant.with(&it.name, it.values(goal).first()))
    }

    /// Untried variants, from each allocator in turn: single settings, then steps from its best, then random ones.
    fn propose(&self, count: usize) -> BTreeSet<Variant> {
        let next = |allocator: usize, batch: &BTreeSet<Variant>| {
            let (untuned, best) = (Variant::untuned(allocator), self.ranked(allocator).into_iter().next()?);
            let settings = &self.allocators[allocator].settings.all;
            let draw = || {
                let choices = settings.iter().map(|it| (it, fastrand::usize(..=it.values(self.goal).len())));
                choices.fold(untuned.clone(), |all, (it, index)| all.with(&it.name, it.values(self.goal).get(index)))
            };
            let steps = self.steps(&untuned).into_iter().chain(self.steps(&best));
            let is_new = |it: &_| !(batch.contains(it) || self.has_tried(it));
            steps.chain(std::iter::repeat_with(draw).take(MOST_DRAWS)).find(is_new)
        };
        let (mut batch, mut open) = (BTreeSet::new(), Vec::from_iter(0..self.allocators.len()));
        fastrand::shuffle(&mut open);
        while batch.len() < count && !open.is_empty() {
            open.retain(|&allocator| batch.len() < count && next(allocator, &batch).is_some_and(|it| batch.insert(it)));
        }
        batch
    }

    /// The variants that differ from this one in one setting, those with likelier values first.
    fn steps(&self, from: &Variant) -> Vec<Variant> {
        let mut steps = Vec::new();
        for setting in &self.allocators[from.allocator].settings.all {
            let values = setting.values(self.goal).iter().map(Some).chain([None]);
            steps.extend(values.map(|value| from.with(&setting.name, value)).enumerate());
        }
        steps.sort_by_key(|&(rank, _)| rank);
        steps.into_iter().map(|(_, step)| step).collect()
    }

    fn score(&mut self, batch: Vec<Variant>) -> Result<(), Error> {
        let (passes, memory_passes) = match (self.goal, self.is_frugal) {
            (Goal::Time, false) => (3, usize::from(!self.replays.workload.is_collector)),
            (Goal::Time, true) => (1, 0),
            (Goal::Memory, is_frugal) => (usize::from(!is_frugal), 1),
        };
        let effort = Effort { memory_passes, timed_passes: passes..=passes, patience: Duration::ZERO };
        let measured = self.measure(batch, &effort)?;
        let median = |figure: Option<Interval>| figure.map_or(f64::INFINITY, |it| it.median);
        let drift = measured.iter().find_map(|(it, now)| Some(median(now.seconds) / self.scores.get(it)?.seconds));
        for (variant, Figures { seconds, bytes }) in measured {
            let score = Score { seconds: median(seconds) / drift.unwrap_or(1.0), bytes: median(bytes) };
            tracing::debug!(?variant, score.seconds, score.bytes, "tried");
            self.scores.entry(variant).or_insert(score);
        }
        Ok(())
    }

    /// Leaves out those that fail.
    fn measure(&mut self, variants: Vec<Variant>, effort: &Effort) -> Result<Vec<(Variant, Figures)>, Error> {
        let candidates: Vec<_> = variants.iter().map(|variant| variant.candidate(self.allocators)).collect();
        let mut measured = Vec::new();
        for (variant, outcome) in variants.into_iter().zip(variants::measure(self.replays, &candidates, effort)?) {
            match outcome {
                Ok(figures) => measured.push((variant, figures)),
                Err(verdict) => self.fail(variant, *verdict),
            }
        }
        Ok(measured)
    }

    /// Measures the goal alone, often enough for intervals that mean something.
    fn measure_carefully(&mut self, variants: BTreeSet<Variant>) -> Result<BTreeMap<Variant, Interval>, Error> {
        let patience = self.time.mul_f64(CAREFUL_SHARE);
        let effort = match self.goal {
            Goal::Time => Effort { memory_passes: 0, timed_passes: if self.is_frugal { 3 } else { 7 }..=21, patience },
            // With one thread, a heap takes the same course each time.
            Goal::Memory if self.replays.workload.is_threaded => {
                Effort { memory_passes: 3, timed_passes: 0..=0, patience }
            }
            Goal::Memory => Effort { memory_passes: 1, timed_passes: 0..=0, patience },
        };
        let measured = self.measure(Vec::from_iter(variants), &effort)?;
        Ok(measured.into_iter().filter_map(|(variant, figures)| Some((variant, figures.of(self.goal)?))).collect())
    }

    fn fail(&mut self, variant: Variant, verdict: Verdict) {
        tracing::debug!(?variant, verdict.reason, "failed");
        self.scores.remove(&variant);
        self.failures.insert(variant, verdict);
    }

    /// An allocator's variants, best first. Values that are meant for the other goal could win for a wrong reason, as huge
    /// pages that do not count as resident would.
    fn ranked(&self, allocator: usize) -> Vec<Variant> {
        let settings = &self.allocators[allocator].settings.all;
        let is_meant =
            |(name, value)| settings.iter().any(|it| &it.name == name && it.values(self.goal).contains(value));
        let mut own: Vec<_> =
            self.scores.iter().filter(|(it, _)| it.allocator == allocator && it.values.iter().all(is_meant)).collect();
        own.sort_by(|one, other| one.1.of(self.goal).total_cmp(&other.1.of(self.goal)));
        own.into_iter().map(|(variant, _)| variant.clone()).collect()
    }

    /// The best that pass a checked replay. A setting that breaks an allocator can make it look fast and lean.
    fn best_sound(&mut self, allocator: usize, count: usize) -> Result<Vec<Variant>, Error> {
        let mut best = Vec::new();
        for variant in self.ranked(allocator) {
            if best.len() < count && self.is_sound(&variant)? {
                best.push(variant);
            }
        }
        Ok(best)
    }

    fn is_sound(&mut self, variant: &Variant) -> Result<bool, Error> {
        if !self.sound.contains(variant) && !self.failures.contains_key(variant) {
            let mut entry = Entry::from(variant.candidate(self.allocators));
            self.replays.check(&mut entry)?;
            match entry.status {
                Status::Pass => _ = self.sound.insert(variant.clone()),
                status => self.fail(variant.clone(), Verdict::new(status, entry.reason)),
            }
        }
        Ok(!self.failures.contains_key(variant))
    }

    /// Of the variants that tie with the best one, that which changes least.
    fn select(&mut self) -> Result<Option<Variant>, Error> {
        (self.progress)("measuring the leaders again");
        let mut finalists = BTreeSet::new();
        let lowest = |allocator: &usize| {
            self.ranked(*allocator).first().map_or(f64::INFINITY, |it| self.scores[it].of(self.goal))
        };
        let mut contenders = Vec::from_iter((0..self.allocators.len()).map(|it| (lowest(&it), it)));
        contenders.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (count, mut bar) = (if self.is_frugal { 1 } else { FINALISTS.div_ceil(contenders.len()) }, f64::INFINITY);
        for (lowest, allocator) in contenders {
            if self.is_frugal && self.goal.matters(lowest, bar) {
                break;
            }
            let best = self.best_sound(allocator, count)?;
            let Some(first) = best.first().map(|first| self.scores[first].of(self.goal)) else { continue };
            bar = bar.min(first);
            let close = self
                .ranked(allocator)
                .into_iter()
                .filter(|it| !self.goal.matters(self.scores[it].of(self.goal), first));
            for simple in close.min_by_key(|it| it.values.len()).into_iter().chain([Variant::untuned(allocator)]) {
                finalists.extend(self.is_sound(&simple)?.then_some(simple));
            }
            finalists.extend(best);
        }
        let mut measured = Vec::from_iter(self.measure_carefully(finalists)?);
        measured.sort_by(|one, other| one.1.median.total_cmp(&other.1.median));
        let Some(&(_, best)) = measured.first() else { return Ok(None) };
        let tied = measured.into_iter().filter(|&(_, figure)| !self.goal.is_gain(figure, best)).map(|it| it.0);
        Ok(tied.min_by_key(|it| (!self.allocators[it.allocator].is_baseline, it.values.len())))
    }

    /// Takes out each setting without which the leader is not clearly worse.
    fn simplify(&mut self, leader: Variant) -> Result<Variant, Error> {
        let (mut current, mut without_all) = (leader.clone(), None);
        while !current.values.is_empty() {
            (self.progress)("looking for settings that make no difference");
            let simpler: Vec<_> =
                current.values.keys().map(|name| current.with(name, None)).chain(without_all).collect();
            let measured = self.measure_carefully(simpler.iter().chain([&leader]).cloned().collect())?;
            let Some(&bar) = measured.get(&leader) else { break };
            let mut tied: Vec<_> = simpler.iter().filter_map(|it| Some((it, *measured.get(it)?))).collect();
            tied.retain(|&(_, figure)| !self.goal.is_gain(figure, bar));
            tied.sort_by(|one, other| {
                (one.0.values.len().cmp(&other.0.values.len())).then(one.1.median.total_cmp(&other.1.median))
            });
            // Settings that are each dispensable mostly are so together, which the next round tries.
            let mut needed = current.clone();
            needed.values.retain(|name, _| tied.iter().all(|(it, _)| it.values.contains_key(name)));
            let mut next = None;
            for (variant, _) in tied {
                if next.is_none() && self.is_sound(variant)? {
                    next = Some(variant.clone());
                }
            }
            let Some(next) = next else { break };
            without_all = Some(needed).filter(|needed| needed.values.len() < next.values.len());
            current = next;
        }
        Ok(current)
    }

    /// Up to three of the variants that no other beats in both measures, and that beat the leader in the other goal.
    fn alternatives(&self, leader: &Variant) -> Vec<Variant> {
        let (goal, other) = (self.goal, self.goal.other());
        let mut all = Vec::from_iter(&self.scores);
        all.sort_by(|one, next| one.1.of(goal).total_cmp(&next.1.of(goal)));
        let mut bar = self.scores.get(leader).map_or(0.0, |score| score.of(other));
        all.retain(|(_, score)| {
            let is_better = other.matters(bar, score.of(other));
            bar = if is_better { score.of(other) } else { bar };
            is_better
        });
        let spread = BTreeSet::from([0, all.len() / 2, all.len().saturating_sub(1)]);
        spread.into_iter().filter_map(|index| Some(all.get(index)?.0.clone())).collect()
    }
}
