//! Where in the candidate's code a race takes place.

use foldhash::{HashMap, HashSet};
use lma_replayer::{Access, Exploration, Options};
use lmatrace::{Location, Name, Point};

use super::experiments::Experiments;

/// A trace with more has not been reduced, so most of them mean nothing.
const MOST_PREEMPTIONS: usize = 6;
/// On each side of a preemption, so many conflicts count among so many accesses.
const CONFLICTS: usize = 3;
const NEAREST: usize = 8;
const SCHEDULES: usize = 24;

#[derive(Debug, Default)]
pub struct Place {
    /// The accesses of the preempted calls that are nearest to their pauses, and those of other calls that they conflict with.
    own: Vec<Location>,
    others: Vec<Location>,
    reads_stale_value: bool,
}

fn writes(access: &Access) -> bool {
    matches!(access.location.kind, Point::Write | Point::Store | Point::Atomic | Point::CompareAndSwap)
}

/// Locks are taken in the same few functions whatever they guard, so only accesses to memory tell races apart.
fn is_to_memory(access: &&Access) -> bool {
    writes(access) || matches!(access.location.kind, Point::Read | Point::Load)
}

impl Place {
    /// `None` if the trace does not tell, as when its threads run freely.
    pub fn of(experiments: &Experiments<'_>) -> Option<Self> {
        let trace = Some(&experiments.failure.trace).filter(|trace| lma_minimizer::race::is_preempted(trace))?;
        let options = Options { exploration: Some(Exploration::LogAllPoints), ..experiments.options() };
        let run = experiments.observe(trace, &options)?;
        let mut place = Self::default();
        for &(event, pause) in run.preemptions.iter().filter(|_| run.preemptions.len() <= MOST_PREEMPTIONS) {
            place.add(&run.accesses, event, pause);
        }
        (!place.own.is_empty()).then_some(place)
    }

    fn add(&mut self, log: &[Access], event: u64, pause: Location) {
        self.reads_stale_value |= pause.kind == Point::StaleRead;
        let own: Vec<_> = (0..log.len()).filter(|&index| log[index].event == event).collect();
        let at = own.iter().position(|&index| log[index].location == pause);
        // An unlock has happened by the time of its pause. Any other access comes after it.
        let (before, after) = own.split_at(at.map_or(own.len(), |at| at + usize::from(pause.kind == Point::Unlocked)));
        let meanwhile = &log[before.last().map_or(0, |last| last + 1)..after.first().copied().unwrap_or(log.len())];
        // The first read and the first write of each word.
        let mut theirs = HashMap::default();
        for access in meanwhile.iter().filter(is_to_memory) {
            theirs.entry((access.address, writes(access))).or_insert(access.location);
        }
        let conflict = |ours: &Access| {
            let other =
                theirs.get(&(ours.address, true)).or(theirs.get(&(ours.address, false)).filter(|_| writes(ours)));
            Some((ours.location, *other?))
        };
        for side in [before.iter().rev().collect::<Vec<_>>(), after.iter().collect()] {
            let accesses = side.into_iter().map(|&index| &log[index]).filter(is_to_memory);
            self.own.extend(accesses.clone().next().map(|nearest| nearest.location));
            for (ours, other) in accesses.take(NEAREST).filter_map(conflict).take(CONFLICTS) {
                self.own.push(ours);
                self.others.push(other);
            }
        }
        if self.own.is_empty() || pause.kind == Point::StaleRead {
            self.own.push(pause);
        }
    }

    /// Whether both stop a call in one function, or are the two sides of one conflict.
    pub fn meets(&self, other: &Self) -> bool {
        let functions = |locations: &[Location]| locations.iter().map(|it| it.function).collect::<HashSet<Name>>();
        let share = |one: &[Location], other: &[Location]| !functions(one).is_disjoint(&functions(other));
        share(&self.own, &other.own)
            || share(&self.own, &other.others) && share(&self.others, &other.own)
            || self.reads_stale_value && other.reads_stale_value
    }

    /// Whether the calls of another race fail in their own way when they are preempted only here.
    pub fn breaks(&self, other: &Experiments<'_>) -> bool {
        let mut trace = other.failure.trace.clone();
        trace.events.retain(|event| !event.op.is_scheduling());
        trace.repair();
        other.rounds(SCHEDULES).any(|seed| {
            let options = Options { exploration: Some(Exploration::focus(seed as u64, &self.own)), ..other.options() };
            other
                .observe(&trace, &options)
                .and_then(|run| run.verdict.finding)
                .is_some_and(|it| it.signature == other.failure.finding.signature)
        })
    }
}
