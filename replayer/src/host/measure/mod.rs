//! Timed replays: how long candidates take, call by call and in all, and how much memory they hold.
//!
//! A [`Benchmark`] plays a trace on several candidates side by side, and reads their workers between batches. It takes
//! `time` and `memory` in separate passes, since measuring one disturbs the other. In both, a candidate's clock follows
//! the trace's times and not the replay's.

mod arrivals;
mod benchmark;
mod counts;
mod extent;
mod latency;
mod memory;
mod pace;
mod round;
mod survey;
mod time;

pub use arrivals::Arrivals;
pub use benchmark::Benchmark;
pub use counts::Counts;
pub use extent::{Extent, Fill};
pub use latency::{Latencies, Operation};
pub use memory::{Footprint, MemoryPlan, Reading};
pub use pace::CALLS_PER_MILLISECOND;
pub use survey::{Block, Survey};
pub use time::Timings;

pub use crate::protocol::timing::{PARTS, TimedCalls};
