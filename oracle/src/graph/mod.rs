//! Acts as the mutator of a garbage collector, and judges the collector against a model of the object graph.
//!
//! The `mutator` makes each event on a `collector` and repeats it in the `model`. After each of the collector's steps,
//! `inspection` walks the real heap beside the model, or in a large heap `changes` checks what the step reported.
//! Several mutators share that through the `heap`, and keep out of each other's way by their `claims`.
//! `garbage` counts what should be gone, and `retention` says why the rest is not.

mod census;
mod changes;
mod claims;
mod collector;
mod describe;
mod garbage;
mod heap;
mod inspection;
mod model;
mod mutator;
mod retention;
mod tracer;

pub use census::{Census, Effects, Freed};
pub use collector::{Answer, Collector, Data, LoggedCall, Notice, Ref, View};
pub use heap::Heap;
pub use inspection::Inspector;
pub use mutator::Locals;

/// A finding ends the replay.
pub type Judged<T = ()> = Result<T, Box<crate::Finding>>;
