//! Replays a trace on a candidate allocator and judges it against a model that knows nothing of its insides.
//!
//! The `host` reads the trace and compiles it to batches of steps. The candidate runs in a `worker` process, which
//! executes them on real threads while the host watches its time and memory. `protocol` is all that they share.

mod host;
mod protocol;
mod worker;

pub use host::capabilities::Capabilities;
pub use host::detector::with_detector;
pub use host::first_use::prepared;
pub use host::measure;
pub use host::observe::{Access, Observation, Observed, Reached};
pub use host::replay::{Ongoing, Replayer};
pub use host::session::Then;
pub use host::supervisor::past_reporting;
pub use lma_candidate::{self as candidate, Candidate, Contract};
pub use lma_oracle::graph::{Census, Freed};
pub use lma_oracle::{Finding, Frame, Kind, NumberedEvent, Signature, Stack, Status, Verdict, growth, release};
pub use protocol::batch::MOST_PREEMPTIONS;
pub use protocol::exploration::Exploration;
pub use protocol::options::Options;
pub use protocol::shared::COVERAGE_BYTES;
pub use worker::report_out_of_memory;
