//! What a search can learn from a replay, beyond the verdict.

use std::time::Instant;

use lmatrace::{At, Concurrency, Event, Location, Op, Point, Trace};

use crate::Verdict;

/// A call at a scheduling point.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub event: u64,
    pub location: Location,
    /// The offset in the candidate's code, which tells inlined copies apart, and how often the call has been there.
    pub site: u32,
    pub visits: u32,
    /// The word or the lock, or 0.
    pub address: u64,
    /// For an atomic: whether it orders nothing.
    pub is_relaxed: bool,
}

/// A place in the candidate's code that has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Reached {
    /// The id of an edge of an instrumented build.
    Edge(u32),
    /// An address inside a call to the controlled scheduler, in the build for it.
    Point(u32),
}

/// An event that the worker began.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub event: u64,
    pub op: Op,
    /// The block that it got, or 0.
    pub address: u64,
    pub usable: u64,
    /// The scheduling points that it passed.
    pub points: u32,
}

/// A stretch in which the controlled scheduler ran one event and no other.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub number: u32,
    pub event: u64,
    pub is_first: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub verdict: Verdict,
    pub observations: Vec<Observation>,
    /// As many as the log holds, if the exploration keeps one.
    pub accesses: Vec<Access>,
    /// Those of each event are together.
    pub turns: Vec<Turn>,
    /// Each event that was preempted and the place, in the order of the events.
    pub preemptions: Vec<(u64, Location)>,
    /// A counter for each edge of the candidate's code, or zeros if it is not instrumented.
    pub coverage: Vec<u8>,
    /// The requests that got a block.
    pub served: u64,
    /// How far the worker's resident memory rose.
    pub peak_bytes: u64,
    /// The worker's anonymous resident bytes at each snapshot, if the candidate reclaims memory.
    pub heap_sizes: Vec<u64>,
    /// The calls of the further rounds of steady cycles, which the verdict does not count.
    pub repeated_calls: u64,
    /// It ran in a worker that had been reset after an earlier trace.
    pub was_reset: bool,
    /// When its worker was seen to have finished or failed. Naming the functions of a crash comes afterwards.
    pub ended_at: Option<Instant>,
}

impl Observed {
    pub fn points(&self) -> u64 {
        self.observations.iter().map(|call| u64::from(call.points)).sum()
    }

    /// The trace that repeats this run. A controlled one gets its calls in the order in which they began, with events
    /// that say where each stopped and when it went on. Calls that never began are left out.
    pub fn scheduled(&self, trace: &Trace) -> Trace {
        if trace.header.schedule() != Concurrency::Controlled || self.turns.is_empty() {
            return trace.clone();
        }
        let places = |event: u64| {
            let later = &self.preemptions[self.preemptions.partition_point(|it| it.0 < event)..];
            &later[..later.partition_point(|it| it.0 == event)]
        };
        let mut turns = Vec::new();
        for call in self.turns.chunk_by(|one, next| one.event == next.event) {
            match (call, places(call[0].event)) {
                // A preemption during which nothing else could go on has changed nothing.
                ([first, last], [(_, at)]) if last.number - 1 == first.number && at.kind != Point::StaleRead => {
                    turns.push((*first, &[][..]))
                }
                (_, places) => turns.extend(call.iter().map(|&turn| (turn, places))),
            }
        }
        turns.sort_by_key(|(turn, _)| turn.number);
        let mut scheduled = Trace::new(trace.header.clone());
        for (turn, places) in turns {
            let event = trace.events[turn.event as usize - 1];
            let beside = |op| Event { op, after: None, ..event };
            let stops = places.iter().map(|&(_, at)| beside(Op::Preempt { at: At::Location(at), events: 0 }));
            match turn.is_first {
                _ if event.op.is_scheduling() => {}
                true => scheduled.events.extend(stops.chain([event])),
                false => scheduled.events.push(beside(Op::Resume)),
            }
        }
        scheduled.repair();
        scheduled
    }
}

impl From<Verdict> for Observed {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, ..Self::default() }
    }
}
