//! The parts of a search, by name: the kinds of trace, and the ways in which a controlled one is preempted.
//!
//! A finding says which of them met it, and each can be switched off to see what it alone finds.

use lma_replayer::Exploration;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, EnumString, IntoEnumIterator};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, EnumCount, EnumIter, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    Plain,
    Long,
    Cycles,
    ThreadedCycles,
    Faults,
    Sweeps,
    Threads,
    BriefThreads,
    Controlled,
    BriefControlled,
    Contention,
    Lifetimes,
    Crowds,
    LargeBlocks,
    LargeHeaps,
    Releases,
    /// These run on a heap that other traces have used.
    Aged,
    BriefAged,
    AgedThreads,
    /// This runs on the candidate as it is, which gives no coverage but makes calls several times as fast.
    PlainLong,
    /// These do both, and the engine has no say in them.
    Stress,
    ThreadedStress,
    /// Nor has it in this one.
    ControlledStress,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, EnumIter, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Strategy {
    Aimed,
    UnorderedWrites,
    Rival,
    FurtherRivals,
    Pct,
    Sites,
    Atomics,
    Swaps,
    Overtaking,
    StaleReads,
}

impl Strategy {
    /// For a run in which the scheduler chooses the preemptions.
    pub fn of(exploration: &Exploration) -> Option<Self> {
        match exploration {
            Exploration::Pct { .. } => Some(Self::Pct),
            Exploration::Sites { .. } => Some(Self::Sites),
            Exploration::Atomics { .. } => Some(Self::Atomics),
            Exploration::Swaps { .. } => Some(Self::Swaps),
            Exploration::Overtaking { .. } => Some(Self::Overtaking),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Method {
    Class(Class),
    Strategy(Strategy),
}

impl std::str::FromStr for Method {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        name.parse().map(Self::Class).or_else(|_| name.parse().map(Self::Strategy)).map_err(|_| {
            let names = Class::iter().map(|it| it.to_string()).chain(Strategy::iter().map(|it| it.to_string()));
            format!("it is none of {}", names.collect::<Vec<_>>().join(", "))
        })
    }
}
