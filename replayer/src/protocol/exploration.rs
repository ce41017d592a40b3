//! The ways in which the controlled scheduler can choose preemptions, and the ids by which it knows source locations.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use lmatrace::{Location, Name, Point};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Exploration {
    /// Probabilistic concurrency testing: at `depth` - 1 of the run's `points`, a thread drops below all others.
    /// The order of the file stands for the initial priorities.
    Pct { seed: u64, depth: u32, points: u64 },
    /// Preempts again and again at one in so many of the candidate's atomics and locks, at fewer of the instructions
    /// that touch another thread's data, and at very few others. A rare path is as likely to be chosen as a hot one.
    Sites { seed: u64, one_in: u32 },
    /// The same at locks and at atomics that order something, and nowhere else. Plain accesses then cost little.
    Atomics { seed: u64, one_in: u32 },
    /// The same at every compare-and-swap and nowhere else, for races in lock-free code that take several threads.
    Swaps { seed: u64 },
    /// Stops a thread at such a site, and the next thread that passes it a little further on.
    Overtaking { seed: u64, one_in: u32 },
    /// Preempts again and again at the source locations with these ids only.
    Focus { seed: u64, locations: Vec<u32> },
    /// The trace's own preemptions, with a log that has only a call's first two reads or writes at each site.
    LogAccesses,
    /// The same, with a log that begins at the first call that has a preemption.
    LogAfterPreemption,
    /// The same, with a log of only the calls that are preempted, and those that begin meanwhile.
    LogWhileStopped,
    /// The same, with a log of every point.
    LogAllPoints,
    /// The same, with a log of only the reads that could see an old value under a weak memory model.
    LogStaleReads,
}

impl Exploration {
    pub fn focus(seed: u64, locations: &[Location]) -> Self {
        Self::Focus { seed, locations: locations.iter().map(location_id).collect() }
    }

    /// Whether it may preempt at a plain read or write, or logs one.
    pub(crate) fn needs_plain_accesses(&self) -> bool {
        let is_plain = |id: &u32| [Point::Read, Point::Write].map(|kind| kind as u32).contains(&(id & KIND_MASK));
        match self {
            Self::Focus { locations, .. } => locations.iter().any(is_plain),
            _ => !matches!(self, Self::Atomics { .. } | Self::Swaps { .. }),
        }
    }

    /// For a race of which nothing is known.
    pub fn random(rng: &mut fastrand::Rng) -> Self {
        match (rng.u8(..5), rng.u64(..)) {
            (..2, seed) => Self::Overtaking { seed, one_in: 8 << rng.u32(..7) },
            (_, seed) => Self::Sites { seed, one_in: 2 << rng.u32(..4) },
        }
    }
}

/// The bits of an id that hold the kind of point. The others are a hash of the function and the line.
pub const KIND_MASK: u32 = 0xf;

/// The id of a location, whatever its `nth`.
pub fn location_id(location: &Location) -> u32 {
    line_id(location.function, location.line) | location.kind as u32
}

/// Code of which nothing is known gets 0, which is what shared memory holds for it.
pub fn line_id(function: Name, line: u32) -> u32 {
    let hash = |line: (Name, u32)| FixedState::default().hash_one(line) as u32;
    (hash((function, line)) ^ hash(Default::default())) & !KIND_MASK
}
