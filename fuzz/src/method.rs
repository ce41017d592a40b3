//! The parts of a search, by name: the kinds of trace, their shapes, and the ways in which a controlled one is preempted.
//!
//! A finding says which of them met it, and each can be switched off to see what it alone finds.

use lma_replayer::Exploration;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, IntoEnumIterator};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, EnumCount, EnumIter)]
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
    LargeStress,
    ThreadedStress,
    ContendedStress,
    /// Nor has it in this one.
    ControlledStress,
}

impl Class {
    pub fn is_stress(self) -> bool {
        use Class::*;
        matches!(self, Stress | LargeStress | ThreadedStress | ContendedStress | ControlledStress)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Strategy {
    Aimed,
    UnorderedWrites,
    Rival,
    FurtherRivals,
    Sites,
    Atomics,
    Swaps,
    Overtaking,
    StaleReads,
}

/// What one phase of a recipe does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Shape {
    Fill,
    Drain,
    Churn,
    ReallocChains,
    GrowingBuffer,
    DirtyReuse,
    Waves,
    Fragment,
    EveryAlignment,
    Extremes,
    Exhaust,
    Splice,
    LargeChurn,
    SideBySide,
    Pipeline,
    SharedPool,
    ParallelWaves,
    ShortLives,
    CallsAtExit,
    Forks,
    StarvedLives,
    FewCalls,
    ResizeSteps,
    Wave,
    ProduceAndConsume,
    ThreadLives,
    EveryClass,
    CyclesAtExit,
    ThreadWaves,
    SteadyWaves,
    HugeBlocks,
    FreeAndWait,
    LongLife,
    TallWave,
}

impl Strategy {
    /// For a run in which the scheduler chooses the preemptions.
    pub fn of(exploration: &Exploration) -> Option<Self> {
        match exploration {
            Exploration::Sites { .. } => Some(Self::Sites),
            Exploration::Atomics { .. } => Some(Self::Atomics),
            Exploration::Swaps { .. } => Some(Self::Swaps),
            Exploration::Overtaking { .. } => Some(Self::Overtaking),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display)]
#[serde(untagged)]
pub enum Method {
    #[strum(transparent)]
    Class(Class),
    #[strum(transparent)]
    Strategy(Strategy),
    #[strum(transparent)]
    Shape(Shape),
}

impl Method {
    fn all() -> impl Iterator<Item = Self> {
        Class::iter().map(Self::Class).chain(Strategy::iter().map(Self::Strategy)).chain(Shape::iter().map(Self::Shape))
    }
}

impl std::str::FromStr for Method {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || Self::all().map(|it| it.to_string()).collect::<Vec<_>>().join(", ");
        Self::all().find(|it| it.to_string() == name).ok_or_else(|| format!("it is none of {}", names()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_has_a_name_of_its_own_which_is_the_same_in_json() {
        for method in Method::all() {
            assert_eq!(method.to_string().parse(), Ok(method));
            assert_eq!(serde_json::from_value::<Method>(method.to_string().into()).unwrap(), method);
        }
    }
}
