//! Measures allocators on a set of workloads, at several numbers of threads.
//!
//! Each run is a [`compare`] on one trace, with some further figures. [`gate`] uses the same workloads to judge a build.

pub mod gate;
mod report;
mod result;
mod tables;
mod workloads;

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use lma_replayer::measure::{Arrivals, Benchmark};
use lma_replayer::{Contract, Options};
use lmatrace::Reader;

use crate::compare::{Comparison, Entry, Error, Settings, compare};
use crate::extent;
use crate::interval::Interval;
pub use result::*;
pub use workloads::{BUILT_IN, BuiltIn, MIXED_CALLS, SMALL_CHURN};

/// One stall of the machine would decide the tail of a single pass.
const ARRIVAL_PASSES: usize = 3;
/// How often the wait for a run asks whether to stop.
const TICK: Duration = Duration::from_millis(20);

pub struct Plan {
    pub workloads: Vec<BuiltIn>,
    pub threads: Vec<usize>,
    /// The user's own, which are files.
    pub traces: Vec<PathBuf>,
    pub options: Options,
    pub time: Duration,
    /// Calls a second on each thread. Without it, each run takes half of what its slowest allocator can do.
    pub rate: Option<f64>,
}

enum Source<'a> {
    BuiltIn(BuiltIn, usize),
    File(&'a Path),
}

/// `progress` hears the name of each run and how many there are. A run during which `is_stopped` turns true is dropped.
pub fn bench(
    plan: Plan,
    entries: Vec<Entry>,
    progress: impl Fn(&str, usize) + Send + 'static,
    is_stopped: &dyn Fn() -> bool,
) -> Result<Bench, Error> {
    let planned = plan.traces.len() + plan.workloads.len() * plan.threads.len();
    let (sender, finished) = mpsc::channel();
    // On another thread, so that a stop need not wait for a run. That thread's workers end with this process.
    let work = std::thread::spawn(move || measure(&plan, &entries, &progress, &sender));
    let mut runs = Vec::new();
    while !is_stopped() {
        match finished.recv_timeout(TICK) {
            Ok(run) => runs.push(run),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                work.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                break;
            }
        }
    }
    Ok(Bench::new(runs.len() < planned, runs, processors()))
}

fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn measure(
    plan: &Plan,
    entries: &[Entry],
    progress: &dyn Fn(&str, usize),
    finished: &Sender<Run>,
) -> Result<(), Error> {
    let built_in =
        plan.workloads.iter().flat_map(|&it| plan.threads.iter().map(move |&count| Source::BuiltIn(it, count)));
    let sources: Vec<_> = plan.traces.iter().map(|path| Source::File(path)).chain(built_in).collect();
    let start = Instant::now();
    for (done, source) in sources.iter().enumerate() {
        // It has no name, so that a stop leaves nothing behind.
        let scratch = tempfile::tempfile().map_err(lmatrace::Error::from)?;
        let scratch_path = PathBuf::from(format!("/proc/self/fd/{}", scratch.as_raw_fd()));
        let (name, about, trace) = match *source {
            Source::BuiltIn(workload, threads) => {
                let trace = workload.trace(&Contract::default(), threads);
                workloads::write_with_times(&trace, &scratch).map_err(lmatrace::Error::from)?;
                (workload.name.into(), Some(workload.about), scratch_path.as_path())
            }
            Source::File(path) => (path.to_string_lossy().into_owned(), None, path),
        };
        progress(&name, sources.len());
        // The passes that are not timed rounds take about as long again.
        let patience = plan.time.saturating_sub(start.elapsed()) / (sources.len() - done) as u32 / 2;
        let settings = Settings {
            options: plan.options.clone(),
            touches: true,
            is_detailed: true,
            patience,
            idle: Duration::ZERO,
            confirms: false,
        };
        let comparison = compare(trace, None, entries.to_vec(), &settings, &|_| {})?;
        let threads = match *source {
            Source::BuiltIn(_, threads) => threads,
            Source::File(_) if comparison.workload.is_threaded => {
                comparison.workload.largest_process().threads as usize
            }
            Source::File(_) => 1,
        };
        let figures = further_figures(trace, &comparison, plan, threads.min(processors()))?;
        if finished.send(Run { name, about, threads, comparison, figures }).is_err() {
            break;
        }
    }
    Ok(())
}

/// For each of the comparison's allocators. `parallel` threads can run at once.
fn further_figures(trace: &Path, comparison: &Comparison, plan: &Plan, parallel: usize) -> Result<Vec<Figures>, Error> {
    let (workload, entries) = (&comparison.workload, &comparison.allocators);
    let calls = workload.summary.calls as f64;
    let throughput = |entry: &Entry| {
        let [median, low, high] =
            entry.seconds.map(|it| [it.median, it.high, it.low])?.map(|it| calls * parallel as f64 / it);
        Some(Interval { median, low, high })
    };
    let mut figures: Vec<_> =
        entries.iter().map(|it| Figures { calls_per_second: throughput(it), ..Figures::default() }).collect();
    let measured: Vec<_> = (0..entries.len()).filter(|&index| entries[index].is_contender()).collect();
    let Some(slowest) = measured.iter().filter_map(|&index| Some(entries[index].seconds?.median)).reduce(f64::max)
    else {
        return Ok(figures);
    };
    // The time of a single call includes reading the clock, which alone could keep a queue from ever emptying.
    let seconds_per_call = slowest / calls + comparison.method.clock_ns.unwrap_or(0.0) / 1e9;
    let rate = plan.rate.unwrap_or(0.5 / seconds_per_call);
    let extent = extent::of(workload, comparison.method.filled_up_to_bytes.unwrap_or(u64::MAX));
    // A large trace may leave room for only one allocator at a time.
    let together = (plan.options.memory / workload.peak_live_bytes.saturating_mul(4).max(1)).max(1) as usize;
    for group in measured.chunks(together) {
        let candidates: Vec<_> = group.iter().filter_map(|&index| entries[index].candidate.clone()).collect();
        let mut benchmark = Benchmark::new(&candidates, &plan.options, extent.clone());
        let counts = benchmark.counts(|| Reader::open(trace))?;
        let passes = (0..ARRIVAL_PASSES).map(|_| benchmark.arrivals(Reader::open(trace)?, rate));
        let passes = passes.collect::<Result<Vec<_>, _>>()?;
        for (&index, subject) in group.iter().zip(1..).filter(|it| benchmark.failure(it.1).is_none()) {
            let median = |figure: &dyn Fn(&Arrivals) -> Option<f64>| {
                let samples: Option<Vec<_>> = passes.iter().map(|pass| figure(&pass[subject])).collect();
                Some(Interval::of(&samples?)?.median.round())
            };
            let [p50, p99, p99_9] = [0.5, 0.99, 0.999].map(|quantile| median(&|it| it.at(quantile)));
            figures[index].counts = counts[subject];
            figures[index].latency_at_rate_ns = Some(LatencyAtRate { calls_per_second: rate.round(), p50, p99, p99_9 });
        }
    }
    Ok(figures)
}
