//! The result of a benchmark. A figure that could not be taken is `None`.

use lma_replayer::Status;
use lma_replayer::measure::Counts;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::compare::{Comparison, Entry};
use crate::interval::{Interval, leaders};

#[derive(Debug, Serialize)]
pub struct Bench {
    /// Over all workloads, best first. Several names are a tie.
    pub fastest: Vec<String>,
    pub leanest: Vec<String>,
    /// The fastest comes first.
    pub ranking: Vec<Rank>,
    /// How many runs the ranking rests on: those that all ranked allocators completed.
    pub runs_ranked: usize,
    pub workloads: Vec<Run>,
    pub processors: usize,
    pub interrupted: bool,
}

/// Geometric means over the runs, of its figure over the best one in each.
#[derive(Debug, Serialize)]
pub struct Rank {
    pub name: String,
    pub time: Option<Interval>,
    pub memory: Option<Interval>,
}

/// One workload at one number of threads.
#[derive(Debug)]
pub struct Run {
    pub name: String,
    pub about: Option<&'static str>,
    pub threads: usize,
    pub comparison: Comparison,
    /// For each of the comparison's allocators.
    pub figures: Vec<Figures>,
}

#[derive(Debug, Default, Serialize)]
pub struct Figures {
    /// Of all threads together, if they did nothing else.
    pub calls_per_second: Option<Interval>,
    #[serde(flatten)]
    pub counts: Counts,
    pub latency_at_rate_ns: Option<LatencyAtRate>,
}

/// From the moment that a call is due to its return, if each thread's calls are due at a fixed rate.
#[derive(Debug, Serialize)]
pub struct LatencyAtRate {
    pub calls_per_second: f64,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub p99_9: Option<f64>,
}

/// It has the fields of the comparison, and each allocator those of its further figures.
impl Serialize for Run {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut run = serde_json::to_value(&self.comparison).map_err(S::Error::custom)?;
        (run["name"], run["threads"]) = (self.name.as_str().into(), self.threads.into());
        for (index, figures) in self.figures.iter().enumerate() {
            if let Value::Object(fields) = serde_json::to_value(figures).map_err(S::Error::custom)? {
                fields.into_iter().for_each(|(name, value)| run["allocators"][index][name] = value);
            }
        }
        run.serialize(serializer)
    }
}

impl Run {
    pub(super) fn allocators(&self) -> impl Iterator<Item = (&Entry, &Figures)> {
        self.comparison.allocators.iter().zip(&self.figures)
    }

    pub fn title(&self) -> String {
        format!("{}, {} thread{}", self.name, self.threads, if self.threads == 1 { "" } else { "s" })
    }
}

impl Bench {
    pub(super) fn new(interrupted: bool, workloads: Vec<Run>, processors: usize) -> Self {
        let of = |index: usize| workloads.iter().map(move |run| &run.comparison.allocators[index]);
        let is_ranked =
            |&index: &usize| of(index).any(Entry::is_contender) && of(index).all(|it| it.status.exit_code() != 1);
        let ranked: Vec<_> = (0..workloads.first().map_or(0, |run| run.figures.len())).filter(is_ranked).collect();
        let common: Vec<&[Entry]> = (workloads.iter().map(|run| &run.comparison.allocators[..]))
            .filter(|entries| ranked.iter().all(|&index| entries[index].is_contender()))
            .collect();
        let relative = |index: usize, figure: fn(&Entry) -> Option<Interval>| {
            let mut logarithms = [0.0; 3];
            for entries in &common {
                let best = ranked.iter().filter_map(|&it| Some(figure(&entries[it])?.median)).reduce(f64::min)?;
                let Interval { median, low, high } = figure(&entries[index])?;
                (0..3).for_each(|part| logarithms[part] += ([median, low, high][part] / best).ln());
            }
            let [median, low, high] = logarithms.map(|sum| (sum / common.len() as f64).exp());
            Some(Interval { median, low, high }).filter(|_| !common.is_empty())
        };
        let rank = |&index: &usize| Rank {
            name: workloads[0].comparison.allocators[index].name.clone(),
            time: relative(index, |entry| entry.seconds),
            memory: relative(index, memory_to_rank),
        };
        let mut ranking: Vec<_> = ranked.iter().map(rank).collect();
        ranking.sort_by(|one, other| {
            one.time
                .map(|it| it.median)
                .partial_cmp(&other.time.map(|it| it.median))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        let names = |figure: fn(&Rank) -> Option<Interval>| {
            leaders(&ranking, figure).iter().map(|it| it.name.clone()).collect()
        };
        let (fastest, leanest, runs_ranked) = (names(|it| it.time), names(|it| it.memory), common.len());
        Self { fastest, leanest, ranking, runs_ranked, workloads, processors, interrupted }
    }

    /// A workload that an allocator's contract rules out does not count, as long as it ran another one.
    pub fn exit_code(&self) -> u8 {
        let has_run =
            |index: usize| self.workloads.iter().any(|run| run.comparison.allocators[index].status == Status::Pass);
        let entries = self.workloads.iter().flat_map(|run| run.comparison.allocators.iter().enumerate());
        let statuses =
            entries.filter(|(index, it)| it.status != Status::Unsupported || !has_run(*index)).map(|it| it.1.status);
        let is_cut = |run: &Run| run.comparison.workload.summary.ending == lmatrace::Ending::CutShort;
        let cut = (self.interrupted || self.workloads.iter().any(is_cut)).then_some(Status::Incomplete);
        statuses.chain(cut).map(Status::exit_code).filter(|&code| code != 0).min().unwrap_or(0)
    }
}

/// With a mebibyte added, so that a few pages in a tiny heap do not count as a large factor.
fn memory_to_rank(entry: &Entry) -> Option<Interval> {
    let [median, low, high] =
        entry.memory_interval().map(|it| [it.median, it.low, it.high])?.map(|it| it + 1_048_576.0);
    Some(Interval { median, low, high })
}
