//! The side that reads the trace: it compiles events to batches, supervises the workers and gives the verdict.

pub mod capabilities;
mod compile;
pub mod detector;
pub mod first_use;
mod guess;
mod images;
mod locations;
pub mod measure;
mod misstatement;
mod null;
pub mod observe;
mod race;
pub mod replay;
mod reset;
pub mod session;
mod slack;
pub mod supervisor;
