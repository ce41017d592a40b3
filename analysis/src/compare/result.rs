//! The result of a comparison. A figure that could not be taken is `None`.

use std::collections::BTreeMap;

use lma_replayer::candidate::{Api, Audit, Error};
use lma_replayer::measure::{Latencies, Operation, Reading};
use lma_replayer::{Candidate, Census, Finding, Status, Verdict};
use lmatrace::Ending;
use serde::{Deserialize, Serialize};

use crate::interval::Interval;
use crate::workload::Workload;

/// What P99 and P99.9 need.
pub(crate) const TAIL_SAMPLES: u64 = 100_000;
pub(crate) const TAIL_REPETITIONS: u32 = 5;
/// With fewer, one of two equal allocators wins every round by chance more than once in a hundred comparisons.
pub(crate) const FEWEST_REAL_RUNS: usize = 7;
/// Peaks that are closer than twice this are a tie: the kernel's counts are no finer.
const MEMORY_MARGIN_BYTES: f64 = 65_536.0;

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// `None` if the figures allow no choice.
    pub recommendation: Option<Recommendation>,
    /// The allocator that the program uses as it is. Only a recorded trace tells.
    pub baseline: Option<String>,
    /// Whether the program's real resident memory decided which blocks were filled.
    #[serde(skip)]
    pub knows_resident: bool,
    /// By replay, best first. Several names are a tie.
    pub fastest: Vec<String>,
    pub leanest: Vec<String>,
    pub allocators: Vec<Entry>,
    #[serde(flatten)]
    pub method: Method,
    /// The allocator settings in the user's shell, under which the figures were taken.
    pub environment: BTreeMap<String, String>,
    pub workload: Workload,
    pub interrupted: bool,
    pub caveats: Vec<String>,
}

impl Comparison {
    /// A candidate at fault outweighs one that could not run.
    pub fn exit_code(&self) -> u8 {
        let cut = (self.interrupted || self.workload.summary.ending == Ending::CutShort).then_some(Status::Incomplete);
        let statuses = self.allocators.iter().map(|entry| entry.status).chain(cut);
        statuses.map(Status::exit_code).filter(|&code| code != 0).min().unwrap_or(0)
    }

    /// Replaces the values of the variables that `is_secret` picks by name and value, wherever a report shows them.
    pub fn withhold(&mut self, is_secret: impl Fn(&str, &str) -> bool, replacement: &str) {
        let of_manifests = self.allocators.iter().filter_map(|entry| entry.candidate.as_ref()).flat_map(|it| &it.env);
        let secrets =
            of_manifests.chain(&self.environment).filter(|(name, value)| !value.is_empty() && is_secret(name, value));
        let spellings = |value: &String| shlex::try_quote(value).map(String::from).into_iter().chain([value.clone()]);
        let secrets: Vec<_> = secrets.flat_map(|(_, value)| spellings(value)).collect();
        let advice = self.recommendation.iter_mut().flat_map(|it| it.apply.iter_mut().chain(&mut it.reasons));
        let outputs = self
            .allocators
            .iter_mut()
            .flat_map(|it| it.output.iter_mut().chain(it.finding.as_mut().map(|it| &mut it.output)));
        for text in advice.chain(outputs).chain(self.environment.values_mut()) {
            secrets.iter().for_each(|secret| *text = text.replace(secret, replacement));
        }
    }

    /// Marks it as stopped before its end.
    pub(crate) fn interrupt(mut self) -> Self {
        for entry in self.allocators.iter_mut().filter(|entry| entry.status == Status::Planned) {
            (entry.status, entry.reason) = (Status::Incomplete, Some("interrupted before it was checked".into()));
        }
        self.caveats.push("interrupted: these are the figures that had been taken by then".into());
        Self { interrupted: true, ..self }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Recommendation {
    pub name: String,
    pub headline: String,
    /// The command that runs the program with it, where there is something to change and a command can. It has
    /// `"$@"` in place of the program's arguments.
    pub apply: Option<String>,
    /// The same for the terminal alone, since arguments can hold passwords.
    #[serde(skip)]
    pub apply_with_arguments: Option<String>,
    /// Whether real runs bear it out.
    pub confirmed: bool,
    pub reasons: Vec<String>,
}

/// How the figures were taken.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Method {
    /// Timed replays of each candidate.
    pub repetitions: usize,
    pub pages_touched: bool,
    /// Present if the trace has larger blocks, which were taken as reserved and not filled.
    pub filled_up_to_bytes: Option<u64>,
    /// Fewer than make calls in the trace if the small ones were sampled.
    pub processes_timed: usize,
    /// The same replay on the empty adapter. It is part of every candidate's time.
    pub empty_seconds: Option<Interval>,
    /// The median latency of the empty adapter, which is the clock's own cost. It is part of every latency.
    pub clock_ns: Option<f64>,
    pub idle_seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub name: String,
    pub status: Status,
    pub reason: Option<String>,
    pub finding: Option<Finding>,
    /// What the allocator printed in its checked replay, such as a complaint about a setting.
    pub output: Option<String>,
    pub emulated: Vec<String>,
    /// Present for the static binding.
    pub audit: Option<Audit>,
    pub seconds: Option<Interval>,
    pub peak_rss_bytes: Option<u64>,
    pub memory: Option<Memory>,
    pub latency_ns: BTreeMap<Operation, Latency>,
    pub collector: Option<CollectorFigures>,
    pub real: Option<RealRuns>,
    /// How the real program went wrong with it.
    pub real_failure: Option<String>,
    /// Why its real runs do not count, although it is not ruled out.
    pub real_remark: Option<String>,
    /// Whether it is what the program has when nothing is changed.
    #[serde(skip)]
    pub(crate) is_baseline: bool,
    /// Whether preloading it was tried and left the program's work to another allocator.
    #[serde(skip)]
    pub(crate) is_out_of_reach: bool,
    #[serde(skip)]
    pub(crate) candidate: Option<Candidate>,
    /// From a collector's checked replay.
    #[serde(skip)]
    pub(crate) census: Option<Census>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Memory {
    pub peak_rss_bytes: Interval,
    /// Of all processes together, averaged over the program's time. `None` if the trace has no times.
    pub mean_rss_bytes: Option<Interval>,
    pub peak_pss_bytes: Option<u64>,
    /// Of the process with most live bytes. The last reading is at its end.
    pub timeline: Vec<Reading>,
    pub after_idle: Option<Reading>,
    pub given_back_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latency {
    /// INSUFFICIENT_SAMPLES where the two highest percentiles are missing.
    pub status: Status,
    pub samples: u64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: Option<f64>,
    pub p99_9: Option<f64>,
    pub max: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct RealRuns {
    pub runs: usize,
    pub seconds: Interval,
    pub cpu_seconds: Interval,
    /// Of the program's largest process, with its code and stacks. For a server, of all its processes without code.
    pub peak_rss_bytes: Interval,
    /// Of all its processes without the pages of files, averaged over time. `None` if a run was too short to sample.
    pub mean_rss_bytes: Option<Interval>,
    /// Whether the time is that of a load, and the other figures those of its server meanwhile.
    pub is_server: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct CollectorFigures {
    /// Both rates are over all the time spent inside the collector, its pauses included.
    pub allocated_bytes_per_second: f64,
    pub calls_per_second: f64,
    pub pause_ns: Option<Latency>,
    pub retained_bytes: Option<u64>,
    pub peak_retained_bytes: Option<u64>,
}

impl CollectorFigures {
    /// For an entry that has been checked and timed on a trace of this many calls.
    pub(crate) fn of(entry: &Entry, calls: u64) -> Option<Self> {
        let Census { allocated_bytes, skipped, retained_bytes, peak_retained_bytes, .. } = *entry.census.as_ref()?;
        let seconds = entry.seconds?.median;
        Some(Self {
            allocated_bytes_per_second: allocated_bytes as f64 / seconds,
            calls_per_second: calls.saturating_sub(skipped) as f64 / seconds,
            pause_ns: entry.latency_ns.get(&Operation::Pause).cloned(),
            retained_bytes,
            peak_retained_bytes,
        })
    }
}

impl From<Candidate> for Entry {
    fn from(candidate: Candidate) -> Self {
        let (blank, audit) = (Self::named(&candidate.name), candidate.driver.as_ref().map(|driver| driver.audit));
        Self { status: Status::Planned, audit, candidate: Some(candidate), ..blank }
    }
}

impl Entry {
    /// A candidate that is yet to be measured, or one that this machine lacks. Bad input stays an error.
    pub fn new(name: &str, resolved: Result<Candidate, Error>) -> Result<Self, Error> {
        match resolved {
            Ok(candidate) => Ok(candidate.into()),
            Err(Error::Blocked(reason)) => Ok(Self::blocked(name, reason)),
            Err(bad_input) => Err(bad_input),
        }
    }

    pub(crate) fn blocked(name: &str, reason: String) -> Self {
        Self { reason: Some(reason), ..Self::named(name) }
    }

    fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            status: Status::Blocked,
            reason: None,
            finding: None,
            output: None,
            emulated: Vec::new(),
            audit: None,
            seconds: None,
            peak_rss_bytes: None,
            memory: None,
            latency_ns: BTreeMap::new(),
            collector: None,
            census: None,
            real: None,
            real_failure: None,
            real_remark: None,
            is_baseline: false,
            is_out_of_reach: false,
            candidate: None,
        }
    }

    pub(crate) fn make_names_unique(entries: &mut [Self]) {
        for index in 1..entries.len() {
            let given = entries[index].name.clone();
            for number in 2.. {
                if entries[..index].iter().all(|earlier| earlier.name != entries[index].name) {
                    break;
                }
                entries[index].name = format!("{given} ({number})");
            }
        }
    }

    pub(crate) fn conclude(&mut self, verdict: Verdict) {
        (self.status, self.reason, self.finding) = (verdict.status, verdict.reason, verdict.finding);
        self.output = verdict.output.or(self.output.take());
    }

    pub(crate) fn is_empty_adapter(&self) -> bool {
        self.candidate.as_ref().is_some_and(|candidate| candidate.api == Api::Empty)
    }

    /// Whether it is an allocator that has passed so far.
    pub(crate) fn is_contender(&self) -> bool {
        self.status == Status::Pass && !self.is_empty_adapter()
    }

    /// Whether it has passed, and no real run speaks against it.
    pub(crate) fn can_be_advised(&self) -> bool {
        self.is_contender() && self.real_failure.is_none() && (self.real_remark.is_none() || self.is_out_of_reach)
    }

    /// `None` also for the few runs that an interruption leaves.
    pub(crate) fn enough_real_runs(&self) -> Option<&RealRuns> {
        self.real.as_ref().filter(|real| real.runs >= FEWEST_REAL_RUNS)
    }

    pub(crate) fn mean_interval(&self) -> Option<Interval> {
        Some(self.memory.as_ref()?.mean_rss_bytes?.at_least(MEMORY_MARGIN_BYTES))
    }

    /// What makes it lean: its memory over the program's time, or its peak where the trace has no times.
    pub(crate) fn memory_interval(&self) -> Option<Interval> {
        self.mean_interval().or(self.peak_interval())
    }

    pub(crate) fn peak_interval(&self) -> Option<Interval> {
        Some(self.memory.as_ref()?.peak_rss_bytes.at_least(MEMORY_MARGIN_BYTES))
    }
}

impl Latency {
    pub(crate) fn of(latencies: &Latencies, operation: Operation) -> Self {
        let samples = latencies.samples(operation);
        let has_tail = samples >= TAIL_SAMPLES && latencies.repetitions >= TAIL_REPETITIONS;
        let at = |quantile| (latencies.at(operation, quantile) * 10.0).round() / 10.0;
        Self {
            status: if has_tail { Status::Pass } else { Status::InsufficientSamples },
            samples,
            p50: at(0.5),
            p90: at(0.9),
            p95: at(0.95),
            p99: has_tail.then(|| at(0.99)),
            p99_9: has_tail.then(|| at(0.999)),
            max: at(1.0),
        }
    }
}
