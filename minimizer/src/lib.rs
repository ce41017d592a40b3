//! Shrinks a failing trace. It knows nothing of allocators: it is handed a test function.
//!
//! Passes only propose. The [`Problem`] repairs each proposal, and keeps it if it is simpler and still fails. A
//! failure that needs preemptions is then reduced further by [`race::anneal`].

mod continuation;
mod edit;
mod passes;
mod problem;
pub mod race;

pub use continuation::continue_at_random;
pub use edit::{resize, threads, unnamed, unschedule};
pub use passes::{delta_debug, minimize};
pub use problem::{Failure, Problem, Rate, WORK_OF_A_RUN};
