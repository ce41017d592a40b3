//! Runs everything that applies to a candidate, and ends with one verdict and the evidence for it.
//!
//! A [`Campaign`] and a candidate give a [`Plan`], which is written into a new [`Run`] folder. An [`Executor`] starts
//! a process for each [`shard`], which stores a result for each of its `cases` there. [`conclude`] draws the
//! [`Summary`] from whatever results the folder holds, and seals it once none is missing. The folder is the only
//! state, so a run can be killed, resumed, or merged with the [`Parts`] that other machines ran.

mod cases;
mod catalogue;
mod changes;
mod conclusion;
mod definition;
mod evidence;
mod exclusion;
mod executor;
mod group;
mod merge;
mod partition;
mod plan;
mod report;
mod result;
pub mod shard;
mod summary;
mod topic;
mod waiver;

pub use cases::repeat;
pub use conclusion::conclude;
pub use definition::{BUILT_IN, Campaign};
pub use evidence::{Manifest, Run, Surroundings};
pub use executor::{Executor, JOB_COMMAND, Progress};
pub use merge::Parts;
pub use plan::{Draft, Plan};
pub use result::CaseResult;
pub use summary::Summary;
