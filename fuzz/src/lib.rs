//! Searches for call sequences that break an allocator, and turns each into a small regression.
//!
//! An engine (libFuzzer or AFL++) mutates recipes, the generators make traces of them, and the replayer judges each
//! on a fresh heap. Engines run in processes of their own and pass failures to the [`session`], which confirms,
//! reduces and reports them.

mod account;
mod aged;
mod aim;
mod backlog;
mod balance;
mod cause;
mod conditions;
mod config;
mod confirm;
mod constants;
mod costs;
pub mod coverage;
pub mod engine;
pub mod explore;
mod feedback;
mod generate;
mod interleave;
mod layouts;
mod method;
pub mod minimum;
pub mod misuse;
mod narrow;
mod note;
mod prune;
mod recipe;
mod reduce;
pub mod regression;
mod report;
mod resets;
mod runner;
mod samples;
mod schedules;
mod search;
pub mod secrets;
pub mod session;
mod shrink;
mod size_classes;
mod smoke;
pub mod suite;
pub mod targets;
mod triage;
mod unroll;
mod vary;

pub use confirm::Reduced;
pub use costs::Cost;
pub use generate::graph::{Shape, workload};
pub use method::Method;
pub use prune::prune;
pub use reduce::reduce;
pub use report::{Reported, reproducers, save_finding};
pub use samples::Samples;
