//! Decides whether a new build is clearly slower or larger than an old one.
//!
//! The builds take turns at each batch of calls, so whatever else the machine does slows both alike. Each round gives
//! one ratio of their times, and the median ratio ignores the rounds that were disturbed. Rounds go on until its
//! interval lies on one side of the limit.

use std::time::Duration;

use lma_replayer::measure::{Benchmark, Footprint, TimedCalls, Timings};
use lma_replayer::{Candidate, Options, Verdict};
use lmatrace::{Error, Reader, Trace};
use serde::{Deserialize, Serialize};

use super::workloads::write_with_times;
use crate::extent;
use crate::interval::Interval;
use crate::workload::Workload;

/// From this many rounds on, an interval leaves out the highest and the lowest.
const FEWEST_ROUNDS: usize = 11;
const MOST_ROUNDS: usize = 151;
/// Memory varies little. It is measured more than the fewest times only to confirm that it has grown.
const MEMORY_PASSES: (usize, usize) = (3, 11);
/// Where its pages happen to lie moves a heap's resident size by this much.
const LEAST_BYTES: f64 = 262_144.0;

/// The percentages by which the new build may be worse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tolerance {
    pub slower: f64,
    pub larger: f64,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { slower: 10.0, larger: 10.0 }
    }
}

/// Each pair is of the old build and the new one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SideBySide {
    pub rounds: usize,
    /// The medians, less the time of the empty adapter.
    pub seconds: [f64; 2],
    /// The new build's time over the old one's.
    pub time_ratio: Interval,
    /// `None` where the kernel does not tell.
    pub peak_rss_bytes: Option<[Interval; 2]>,
    pub mean_rss_bytes: Option<[Interval; 2]>,
}

impl SideBySide {
    /// As in `+20.1% (+18.0% to +22.3%)`.
    pub fn time_change(&self) -> String {
        let Interval { median, low, high } = self.time_ratio;
        let [median, low, high] = [median, low, high].map(|ratio| (ratio - 1.0) * 100.0);
        format!("{median:+.1}% ({low:+.1}% to {high:+.1}%)")
    }
}

pub enum Outcome {
    Measured(SideBySide),
    OldFailed(Verdict),
    NewFailed(Verdict),
    Stopped,
}

impl Tolerance {
    pub fn is_slower(self, ratio: Interval) -> bool {
        ratio.low > 1.0 + self.slower / 100.0
    }

    pub fn is_larger(self, [old, new]: [Interval; 2]) -> bool {
        new.low > (old.high * (1.0 + self.larger / 100.0)).max(old.high + LEAST_BYTES)
    }

    /// Whether the noise could hide a build that is slower by three times the tolerance, or by 30%.
    pub fn is_too_noisy(self, ratio: Interval) -> bool {
        ratio.high > 1.0 + 3.0 * self.slower.max(10.0) / 100.0
    }
}

/// `builds` are the old and the new one.
pub fn side_by_side(
    trace: &Trace,
    builds: &[Candidate; 2],
    options: &Options,
    tolerance: Tolerance,
    is_stopped: &dyn Fn() -> bool,
) -> Result<Outcome, Error> {
    let mut bytes = Vec::new();
    write_with_times(trace, &mut bytes)?;
    let open = || Reader::new(&bytes[..]);
    let workload = Workload::of(open()?)?;
    let extent = extent::of(&workload, extent::fill_limit(&workload, None, options.memory));
    let mut benchmark = Benchmark::new(builds, options, extent);
    let obstacle = |benchmark: &Benchmark| {
        let [empty, old, new] = [0, 1, 2].map(|subject| benchmark.failure(subject).cloned());
        let failure = new.or(empty).map(Outcome::NewFailed).or(old.map(Outcome::OldFailed));
        failure.or(is_stopped().then_some(Outcome::Stopped))
    };

    // Memory comes first, so that it also brings the libraries into the page cache.
    let (mut footprints, mut sizes) = (Vec::new(), [None; 2]);
    while footprints.len() < MEMORY_PASSES.1 {
        footprints.push(benchmark.memory(open()?, extent::following(workload.largest_process(), Duration::ZERO))?);
        if let Some(outcome) = obstacle(&benchmark) {
            return Ok(outcome);
        }
        let figures: [fn(&Footprint) -> Option<u64>; 2] = [|it| it.peak_rss_bytes, |it| it.mean_rss_bytes];
        sizes = figures.map(|figure| {
            let samples = |subject: usize| footprints.iter().filter_map(move |it| Some(figure(&it[subject])? as f64));
            Some([Interval::of(&Vec::from_iter(samples(1)))?, Interval::of(&Vec::from_iter(samples(2)))?])
        });
        let medians = |pair: [Interval; 2]| pair.map(|it| Interval { low: it.median, high: it.median, ..it });
        if footprints.len() >= MEMORY_PASSES.0 && !sizes.iter().flatten().any(|&it| tolerance.is_larger(medians(it))) {
            break;
        }
    }

    let mut timings = vec![Timings::default(); benchmark.subjects()];
    loop {
        benchmark.time(open()?, TimedCalls::None, &mut timings)?;
        if let Some(outcome) = obstacle(&benchmark) {
            return Ok(outcome);
        }
        let [empty, old, new] = [0, 1, 2].map(|subject| timings[subject].seconds());
        // The replay's own share would make any difference look smaller. It counts for at most half of a time, so that
        // its noise cannot swamp that of a very fast allocator.
        let interval = |samples: &[f64]| Interval::of(samples).expect("there has been a round");
        let own_share =
            interval(&empty).median.min(old.iter().chain(&new).fold(f64::MAX, |least, it| it.min(least)) / 2.0);
        let ratios: Vec<_> = old.iter().zip(&new).map(|(old, new)| (new - own_share) / (old - own_share)).collect();
        let (rounds, time_ratio) = (ratios.len(), interval(&ratios));
        let is_decided =
            tolerance.is_slower(time_ratio) || !tolerance.is_slower(Interval { low: time_ratio.high, ..time_ratio });
        if rounds >= MOST_ROUNDS || rounds >= FEWEST_ROUNDS && is_decided {
            let ([peak_rss_bytes, mean_rss_bytes], seconds) =
                (sizes, [old, new].map(|it| interval(&it).median - own_share));
            return Ok(Outcome::Measured(SideBySide { rounds, seconds, time_ratio, peak_rss_bytes, mean_rss_bytes }));
        }
    }
}
