//! The passes that take times: of whole batches, and of single calls.
//!
//! Timing a call costs more than the call, so a batch gives one figure or the other. To get both from the same passes,
//! the batches are divided into parts, and a pass can time the single calls of just one part.

use std::time::Instant;

use lmatrace::{Reader, ThreadId};

use super::benchmark::Benchmark;
use super::latency::{Latencies, classify};
use super::pace::Marks;
use super::round::{Meter, Pause};
use crate::protocol::timing::{PARTS, TimedCalls, part};

/// One subject's samples, from all its passes.
#[derive(Clone, Default)]
pub struct Timings {
    /// The seconds of each part whose calls were not timed one by one.
    passes: Vec<[Option<f64>; PARTS]>,
    pub latencies: Latencies,
}

impl Timings {
    /// For each pass, the time that the threads spent in calls and in touching the blocks, added up.
    ///
    /// The part whose single calls a pass timed counts with the time that it took in the next pass.
    pub fn seconds(&self) -> Vec<f64> {
        let total = |pass: usize| {
            let onwards = || self.passes[pass..].iter().chain(&self.passes[..pass]);
            (0..PARTS).map(|part| onwards().find_map(|parts| parts[part])).sum::<Option<f64>>()
        };
        (0..self.passes.len()).filter_map(total).collect()
    }
}

impl Benchmark {
    /// Adds a pass to each subject's `timings`.
    pub fn time(
        &mut self,
        trace: Reader<'_>,
        timed_calls: TimedCalls,
        timings: &mut [Timings],
    ) -> Result<(), lmatrace::Error> {
        if timed_calls != TimedCalls::All {
            let parts = std::array::from_fn(|part| (!timed_calls.covers(part)).then_some(0.0));
            timings.iter_mut().for_each(|subject| subject.passes.push(parts));
        }
        let (start, first_tick) = (Instant::now(), lma_sys::ticks());
        self.run(trace, &Marks::default(), TimeMeter { timed_calls, timings })?;
        if timed_calls != TimedCalls::None {
            let nanos_per_tick = start.elapsed().as_nanos() as f64 / lma_sys::ticks().wrapping_sub(first_tick) as f64;
            timings.iter_mut().for_each(|subject| subject.latencies.end_repetition(nanos_per_tick));
        }
        Ok(())
    }
}

struct TimeMeter<'a> {
    timed_calls: TimedCalls,
    timings: &'a mut [Timings],
}

#[derive(Default)]
struct Process {
    batches: usize,
    /// Each subject's tally at the latest batch.
    busy_nanos: Vec<u64>,
    /// The thread that allocated each cell's block.
    owners: Vec<ThreadId>,
}

impl Meter for TimeMeter<'_> {
    type State = Process;

    fn timed_calls(&self) -> Option<TimedCalls> {
        Some(self.timed_calls)
    }

    fn read(&mut self, process: &mut Process, pause: &mut Pause<'_>) {
        let part = part(pause.process, process.batches);
        process.batches += 1;
        process.busy_nanos.resize(self.timings.len(), 0);
        // Even a batch whose calls are not timed is classified, since later batches need to know who allocated its blocks.
        let operations = if self.timed_calls == TimedCalls::None {
            Vec::new()
        } else {
            classify(pause.batch(), &mut process.owners)
        };
        for (subject, worker) in pause.subjects() {
            let before = std::mem::replace(&mut process.busy_nanos[subject], worker.tally.busy_nanos);
            let Timings { passes, latencies } = &mut self.timings[subject];
            if self.timed_calls.covers(part) {
                latencies.add(&operations, worker.call_times());
            } else if let Some(seconds) = passes.last_mut().and_then(|parts| parts[part].as_mut()) {
                *seconds += worker.tally.busy_nanos.saturating_sub(before) as f64 / 1e9 * pause.weight;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_was_timed_call_by_call_counts_as_in_the_next_pass() {
        let pass = |seconds, timed_singly| std::array::from_fn(|part| (part != timed_singly).then_some(seconds));
        let timings = Timings { passes: vec![pass(1.0, 0), pass(10.0, 1), pass(100.0, 2)], ..Timings::default() };
        assert_eq!(timings.seconds(), [14.0, 140.0, 401.0]);
    }
}
