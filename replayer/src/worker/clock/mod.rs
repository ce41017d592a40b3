//! The clock that a candidate sees, which the lab can move on, stop and hurry.
//!
//! Allocators give memory back by the clock, some from threads of their own. With this one, a replay reaches their
//! timers without waiting for them.

mod functions;
mod own_threads;
mod time;

pub use functions::{interpose, syscall};
pub use own_threads::{advance, while_calling};
pub use time::stop;
