//! Confirms a failure in fresh processes, and measures how often it shows.

use std::time::{Duration, Instant};

use lma_minimizer::{Rate, unschedule};
use lma_replayer::{Finding, Replayer, Signature};
use lmatrace::{Concurrency, Trace};

/// How many bytes of each block are checked in full while speed matters. Checking more would mostly cost page faults.
pub const LIGHT_BYTES: u64 = 2 << 10;
/// The same for traces that are run for speed.
pub const SPARSE_BYTES: u64 = 512;
/// The default limit for each worker of a search, since several run at once.
pub const SEARCH_MEMORY: u64 = 2 << 30;
/// The most time for making a race show and measuring its rate.
const RACE_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub struct Reduced {
    pub trace: Trace,
    pub finding: Finding,
    pub rate: Rate,
    /// Other findings that come first in this trace, and must be ignored for this one to show.
    pub ignored: Vec<Signature>,
    /// How long a call could take before it was a hang.
    pub timeout: Duration,
}

impl Reduced {
    pub fn is_flaky(&self) -> bool {
        self.rate.failures < self.rate.runs
    }
}

pub fn is_threaded(trace: &Trace) -> bool {
    trace.events.iter().any(|event| event.thread != 0)
}

/// Whether the trace's threads run freely, so that two runs can differ.
pub fn is_racy(trace: &Trace) -> bool {
    let is_free = matches!(trace.header.concurrency, Concurrency::Free | Concurrency::Jittered);
    is_free && trace.events.windows(2).any(|pair| pair[0].thread != pair[1].thread)
}

/// The same events, one at a time.
pub fn serial(trace: &Trace) -> Trace {
    let mut serial = trace.clone();
    unschedule(&mut serial, || false);
    serial
}

/// Runs the trace in workers that share nothing with earlier ones, not even their address layout.
/// Gives the first finding that `is_wanted`, and how often its signature showed.
pub fn confirm(
    replayer: &Replayer,
    trace: &Trace,
    ignored: &[Signature],
    is_wanted: impl Fn(&Finding) -> bool,
) -> Option<Reduced> {
    let (start, mut first, mut rate) = (Instant::now(), None::<Finding>, Rate { failures: 0, runs: 0 });
    let mut fresh = replayer.ignoring(ignored);
    loop {
        if rate.runs < 4 || rate.runs.is_multiple_of(16) {
            fresh = fresh.ignoring(&[]);
        }
        let finding = fresh.replay(trace).ok()?.finding.filter(&is_wanted);
        rate.runs += 1;
        if let Some(finding) =
            finding.filter(|finding| first.as_ref().is_none_or(|first| first.signature == finding.signature))
        {
            rate.failures += 1;
            first.get_or_insert(finding);
        }
        let is_steady = !is_racy(trace) && (rate.failures == rate.runs || rate.failures == 0);
        let enough = match rate.failures {
            _ if is_steady => 10,
            5.. => 50,
            _ => 1000,
        };
        let patience = if is_steady { RACE_PATIENCE / 2 } else { RACE_PATIENCE };
        if rate.runs >= enough || start.elapsed() > patience && (rate.failures > 0 || rate.runs >= 3) {
            let (trace, ignored, timeout) = (trace.clone(), ignored.to_vec(), replayer.options().timeout);
            return first.map(|finding| Reduced { trace, finding, rate, ignored, timeout });
        }
    }
}
