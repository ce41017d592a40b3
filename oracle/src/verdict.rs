//! The one result model, from which every report is drawn.

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::graph::{Census, LoggedCall};
use crate::{Finding, Kind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Status {
    Pass,
    Fail,
    Crash,
    Timeout,
    ResourceKill,
    ExpectedDetection,
    Unsupported,
    NotImplemented,
    Blocked,
    InsufficientSamples,
    #[default]
    Incomplete,
    InfraError,
    Planned,
}

impl Status {
    /// 0 for nothing found, 1 for a candidate at fault, 3 for something that could not run.
    pub fn exit_code(self) -> u8 {
        match self {
            Status::Pass | Status::ExpectedDetection | Status::Planned => 0,
            Status::Fail | Status::Crash | Status::Timeout => 1,
            _ => 3,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Verdict {
    pub status: Status,
    /// Why the status is not PASS.
    pub reason: Option<String>,
    /// The trace's calls, up to where the replay stopped reading.
    pub calls: u64,
    /// Requests that succeeded in the trace and that the candidate answered with null, which it may.
    pub refused: u64,
    /// Blocks so large that only samples of their contents were checked.
    pub sampled: u64,
    /// Calls of the system that were made to fail, and requests that were refused under a limit.
    pub faults_fired: u64,
    /// What the trace asked for and the lab did in the candidate's stead.
    pub emulated: Vec<String>,
    /// For a collector that came to the end of the trace.
    pub collector: Option<Census>,
    pub finding: Option<Finding>,
    /// The last of what the candidate printed, if anything.
    pub output: Option<String>,
    /// How far a steady cycle grew the heap without a leak, if that was more than the contract's caches.
    pub bounded_growth_bytes: Option<u64>,
    /// The first event that was refused after injected faults had ended, until a run without them has judged it.
    #[serde(skip)]
    pub refused_after_recovery: Option<u64>,
    /// The first event that was refused while the system had memory to give, until other runs have judged it.
    #[serde(skip)]
    pub unexplained_null: Option<u64>,
    /// If the replay was asked to log them.
    #[serde(skip)]
    pub collector_calls: Vec<LoggedCall>,
}

impl Verdict {
    pub fn new(status: Status, reason: Option<String>) -> Self {
        Self { status, reason, ..Self::default() }
    }
}

impl Kind {
    pub fn status(self) -> Status {
        match self {
            Kind::Crash => Status::Crash,
            Kind::Hang | Kind::Deadlock | Kind::Livelock => Status::Timeout,
            _ => Status::Fail,
        }
    }
}
