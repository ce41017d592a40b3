//! Latency at a fixed arrival rate: a slow call also delays those that are due while it lasts.
//!
//! The calls are made back to back and timed one by one. Their waits follow from those times, as in any queue.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use foldhash::HashMap;
use hdrhistogram::Histogram;
use lmatrace::{Reader, ThreadId};

use super::benchmark::Benchmark;
use super::pace::Marks;
use super::round::{Meter, Pause};
use crate::protocol::timing::{CallTime, TimedCalls};

/// A percentile needs this many calls beyond it.
const TAIL_SAMPLES: f64 = 10.0;

/// The nanoseconds from the moment that each call was due to its return.
#[derive(Clone)]
pub struct Arrivals(Histogram<u64>);

impl Arrivals {
    pub fn at(&self, quantile: f64) -> Option<f64> {
        (self.0.len() as f64 * (1.0 - quantile) >= TAIL_SAMPLES).then(|| self.0.value_at_quantile(quantile) as f64)
    }

    /// Takes how late a thread is for its next call, and how long that call took. Gives how late it is for the one after.
    fn serve(&mut self, delay: f64, nanos: f64, interval: f64) -> f64 {
        // A clock that steps back between two processors would give more than a histogram can hold.
        self.0.record((delay + nanos).min(1e15) as u64).expect("the histogram grows");
        (delay + nanos - interval).max(0.0)
    }
}

impl Default for Arrivals {
    fn default() -> Self {
        Self(Histogram::new(3).expect("a valid precision"))
    }
}

impl Benchmark {
    /// One pass, in which each thread's calls are due `rate` times a second.
    pub fn arrivals(&mut self, trace: Reader<'_>, rate: f64) -> Result<Vec<Arrivals>, lmatrace::Error> {
        let arrivals = vec![Arrivals::default(); self.subjects()];
        let meter = ArrivalMeter { interval: 1e9 / rate, start: (Instant::now(), lma_sys::ticks()), arrivals };
        Ok(self.run(trace, &Marks::default(), meter)?.arrivals)
    }
}

struct ArrivalMeter {
    /// In nanoseconds.
    interval: f64,
    start: (Instant, u64),
    arrivals: Vec<Arrivals>,
}

impl Meter for ArrivalMeter {
    /// How late each thread of each subject is.
    type State = HashMap<(usize, ThreadId), f64>;

    fn timed_calls(&self) -> Option<TimedCalls> {
        Some(TimedCalls::All)
    }

    fn read(&mut self, delays: &mut Self::State, pause: &mut Pause<'_>) {
        let nanos_per_tick =
            self.start.0.elapsed().as_nanos() as f64 / lma_sys::ticks().wrapping_sub(self.start.1) as f64;
        for (subject, worker) in pause.subjects().filter(|it| it.0 > 0) {
            for run in &pause.batch().runs {
                let delay = delays.entry((subject, run.thread)).or_default();
                let words = &worker.call_times()[run.start as usize..run.end as usize];
                for time in words.iter().filter_map(|word| CallTime::decode(word.load(Relaxed))) {
                    *delay = self.arrivals[subject].serve(*delay, time.ticks as f64 * nanos_per_tick, self.interval);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_call_delays_those_behind_it() {
        let mut arrivals = Arrivals::default();
        let times = [1010.0].into_iter().chain([10.0; 999]);
        assert_eq!(times.fold(0.0, |delay, nanos| arrivals.serve(delay, nanos, 20.0)), 0.0);
        assert_eq!([0.5, 0.99, 0.999].map(|quantile| arrivals.at(quantile)), [Some(10.0), Some(910.0), None]);
    }
}
