//! What a supervisor and its worker say to each other, a datagram at a time.

use std::io;
use std::os::fd::AsFd;

use lma_sys::elf::Import;
use lmatrace::Concurrency;
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::shared::Posted;
use super::timing;
use crate::{Candidate, Census, Finding};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start a fresh process and bind the candidate in it.
    Start(Box<Job>),
    /// To a worker that has been reset: bind its candidate again.
    Restart(Box<Check>),
    /// Execute the batch in shared memory. After the last one, exit or be reset.
    Execute { posted: Posted, is_last: bool },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub candidate: Candidate,
    pub mode: Mode,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Mode {
    Check(Check),
    Time(timing::Settings),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    /// Its `whole` has been rounded up to a power of two.
    pub options: Options,
    /// Seeds the contents of blocks.
    pub seed: u64,
    pub concurrency: Concurrency,
    /// Each step's outcome is written to shared memory.
    pub is_observed: bool,
    /// Those that a worker may replace, as to inject faults.
    pub imports: Vec<Import>,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Started {
        pid: i32,
    },
    /// With the symbols in use.
    Bound(Vec<String>),
    /// The candidate cannot be bound.
    Blocked(String),
    /// The candidate does something that this kind of replay cannot follow.
    Unsupported(String),
    /// The lab itself cannot go on.
    Broken(String),
    Executed(Tally),
    /// Takes the place of the last `Executed` if the worker has been reset, and waits for a `Restart`.
    Reset(Tally),
    /// Why no worker with this candidate can be reset. The job goes on.
    CannotReset(String),
    /// What a collector has done so far.
    Counted(Census),
    /// A call that is about to be made on a collector.
    Calling(lma_oracle::graph::LoggedCall),
    Found(Box<Finding>),
    /// Found inside a call by a scheduler, which does not know the event.
    Breach(Box<Finding>),
    /// A thread has written down a fatal signal and its stack, and waits to be killed.
    Signalled,
    Exited {
        code: Option<i32>,
        signal: Option<i32>,
    },
}

/// `Report::Signalled`, for a signal handler, which must not allocate.
pub const SIGNALLED: &[u8] = b"\"Signalled\"";
/// A `Report::Broken` that takes no memory to send.
pub const OUT_OF_MEMORY: &[u8] = br#"{"Broken":"its worker ran out of memory"}"#;

/// Counts since the start of the job.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub served: u64,
    pub refused: u64,
    pub sampled: u64,
    /// The event of the latest refusal.
    pub latest_refusal: u64,
    /// The first event that was refused after injected faults had ended.
    pub refused_after_recovery: Option<u64>,
    /// The first event that was refused while the system had memory to give.
    pub unexplained_null: Option<u64>,
    /// How far the resident memory has risen since the candidate was bound.
    pub peak_bytes: u64,
    /// Since the first snapshot: how often a cycle got an address that it had not had before.
    pub novel_addresses: u64,
    /// How much memory the candidate's own map of all those addresses may take.
    pub address_map_bytes: u64,
    /// In a checked replay: the resident bytes of the blocks that were surveyed, each at that moment.
    pub surveyed_bytes: u64,
    /// Blocks and heaps that the trace is done with, and that none of the candidate's functions could free.
    pub abandoned: u64,
    /// In a timed replay: how long the threads have spent on their steps, added up.
    pub busy_nanos: u64,
    /// In a timed replay that counts them: the system calls that map or release memory.
    pub system_calls: Option<u64>,
}

pub fn send(socket: impl AsFd, message: &impl Serialize) -> io::Result<()> {
    let bytes = serde_json::to_vec(message)?;
    retry_on_intr(|| net::send(&socket, &bytes, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Sends `Report::Executed` without a use of the heap.
pub fn send_tally(socket: impl AsFd, tally: Tally) -> io::Result<()> {
    let mut bytes = io::Cursor::new([0; 1024]);
    serde_json::to_writer(&mut bytes, &Report::Executed(tally))?;
    retry_on_intr(|| net::send(&socket, &bytes.get_ref()[..bytes.position() as usize], SendFlags::NOSIGNAL))?;
    Ok(())
}

/// `None` once the other side is gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<T>> {
    let (_, length) = retry_on_intr(|| net::recv(&socket, &mut [0u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC))?;
    if length == 0 {
        return Ok(None);
    }
    let mut bytes = vec![0; length];
    retry_on_intr(|| net::recv(&socket, &mut bytes[..], RecvFlags::empty()))?;
    Ok(Some(serde_json::from_slice(&bytes)?))
}
