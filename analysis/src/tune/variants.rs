//! Allocators under chosen settings, and the quick replays that tell them apart.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use lma_replayer::measure::{Benchmark, Footprint, TimedCalls, Timings};
use lma_replayer::{Candidate, Verdict};
use lmatrace::{Error, Reader};

use super::goal::{Goal, mean_bytes};
use super::settings::{Settings, Values};
use crate::compare::replays::{self, Replays};
use crate::interval::Interval;

/// An allocator that takes part.
pub struct Allocator {
    pub candidate: Candidate,
    pub settings: Settings,
    /// Whether it is what the program has when nothing is changed.
    pub is_baseline: bool,
}

/// One of the allocators, by its index, with some of its settings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub allocator: usize,
    pub values: Values,
}

impl Variant {
    pub fn untuned(allocator: usize) -> Self {
        Self { allocator, values: Values::new() }
    }

    /// The same with one setting changed, or left alone.
    pub fn with(&self, name: &str, value: Option<&String>) -> Self {
        let mut values = self.values.clone();
        values.remove(name);
        values.extend(value.map(|value| (name.into(), value.clone())));
        Self { values, ..*self }
    }

    /// What its settings add to the environment.
    pub fn variables(&self, allocators: &[Allocator]) -> BTreeMap<String, String> {
        let Allocator { candidate, settings, .. } = &allocators[self.allocator];
        settings.variables(&self.values, candidate)
    }

    pub fn candidate(&self, allocators: &[Allocator]) -> Candidate {
        let mut candidate = allocators[self.allocator].candidate.clone();
        candidate.env.extend(self.variables(allocators));
        candidate
    }
}

/// `None` for what was not measured.
#[derive(Clone, Copy)]
pub struct Figures {
    pub seconds: Option<Interval>,
    pub bytes: Option<Interval>,
}

impl Figures {
    pub fn of(self, goal: Goal) -> Option<Interval> {
        if goal == Goal::Time { self.seconds } else { self.bytes }
    }
}

/// How often the trace is replayed.
pub struct Effort {
    pub memory_passes: usize,
    /// Those beyond the fewest stop when the intervals are narrow, or after `patience`.
    pub timed_passes: RangeInclusive<usize>,
    pub patience: Duration,
}

/// Replays them side by side, unchecked. One that drops out has a verdict in place of its figures.
pub fn measure(
    replays: &Replays<'_>,
    candidates: &[Candidate],
    effort: &Effort,
) -> Result<Vec<Result<Figures, Box<Verdict>>>, Error> {
    let (trace, together) = (replays.trace, replays.together());
    let mut groups: Vec<_> = candidates.chunks(together).map(|members| replays.benchmark(members)).collect();
    let plan = replays.memory_plan();
    let mut footprints = vec![Vec::new(); candidates.len()];
    for _ in 0..effort.memory_passes {
        for (group, footprints) in groups.iter_mut().zip(footprints.chunks_mut(together)) {
            let latest = group.memory(Reader::open(trace)?, plan)?;
            footprints.iter_mut().zip(&latest[1..]).for_each(|(all, footprint)| all.push(footprint.clone()));
        }
    }

    let mut timings: Vec<_> = groups.iter().map(|group| vec![Timings::default(); group.subjects()]).collect();
    let (start, mut seconds) = (Instant::now(), Vec::new());
    for pass in 1..=*effort.timed_passes.end() {
        for (group, timings) in groups.iter_mut().zip(&mut timings) {
            group.time(Reader::open(trace)?, TimedCalls::None, timings)?;
        }
        let all = timings.iter().flat_map(|group| &group[1..]).zip(failures(&groups));
        let series: Vec<_> = all.filter(|(_, failure)| failure.is_none()).map(|(it, _)| it.seconds()).collect();
        seconds = Interval::of_rounds(&series);
        let is_clear = seconds.iter().flatten().all(|interval| interval.is_narrow());
        if pass >= *effort.timed_passes.start() && (is_clear || start.elapsed() >= effort.patience) {
            break;
        }
    }

    let mut seconds = seconds.into_iter();
    let outcome = |(failure, footprints): (Option<&Verdict>, Vec<Footprint>)| match failure {
        Some(verdict) => Err(verdict.clone().into()),
        None => Ok(Figures {
            seconds: seconds.next().flatten(),
            bytes: replays::memory(&footprints).and_then(|it| mean_bytes(&it)),
        }),
    };
    Ok(failures(&groups).zip(footprints).map(outcome).collect())
}

/// For each candidate, without each group's empty adapter.
fn failures(groups: &[Benchmark]) -> impl Iterator<Item = Option<&Verdict>> {
    groups.iter().flat_map(|group| (1..group.subjects()).map(|subject| group.failure(subject)))
}
