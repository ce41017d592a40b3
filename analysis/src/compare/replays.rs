//! Checks each candidate on the trace, and measures those that pass.

use std::path::Path;
use std::time::Instant;

use lma_replayer::measure::{Benchmark, Extent, Footprint, MemoryPlan, PARTS, TimedCalls, Timings};
use lma_replayer::{Candidate, Options, Replayer, Status};
use lmatrace::{Error, Reader};

use super::result::{CollectorFigures, Entry, Latency, Memory, Method, TAIL_REPETITIONS};
use super::settings::Settings;
use crate::extent;
use crate::interval::Interval;
use crate::workload::Workload;

const MOST_ROUNDS: usize = 41;
/// From this many calls on, each is timed by itself once, in one of the first rounds, and not in five more passes.
const LONG_TRACE_CALLS: u64 = 2_000_000;
/// How often memory is measured if there are threads. With one thread, a heap takes the same course each time.
const THREADED_MEMORY_PASSES: usize = 3;
/// A mean needs fewer readings of memory than a chart does, and on a short trace they take most of the time.
const FEW_STEPS: u32 = 32;

/// Hears what comes next, and sees the figures so far.
type Listener<'a> = &'a dyn Fn(&str, &[Entry], &Method);

pub struct Replays<'a> {
    pub trace: &'a Path,
    pub workload: &'a Workload,
    settings: &'a Settings,
    progress: Listener<'a>,
    /// Blocks above this size count as reserved and never used.
    fill_limit: u64,
    extent: Extent,
    groups: Vec<Group>,
}

/// Candidates that fit in memory together, with the samples of each subject of their benchmark.
struct Group {
    benchmark: Benchmark,
    /// Where the candidates are among the entries.
    entries: Vec<usize>,
    timings: Vec<Timings>,
    footprints: Vec<Vec<Footprint>>,
}

impl<'a> Replays<'a> {
    /// `resident` is the real peak of the program's largest process, if it was measured.
    pub fn new(
        trace: &'a Path,
        workload: &'a Workload,
        resident: Option<u64>,
        settings: &'a Settings,
        progress: Listener<'a>,
    ) -> Self {
        let fill_limit = extent::fill_limit(workload, resident, settings.options.memory);
        let extent = extent::of(workload, if settings.touches { fill_limit } else { 0 });
        Self { trace, workload, settings, progress, fill_limit, extent, groups: Vec::new() }
    }

    pub fn run(mut self, entries: &mut [Entry]) -> Result<Method, Error> {
        for index in 0..entries.len() {
            if !entries[index].is_empty_adapter() {
                self.announce(&format!("checking {}", entries[index].name), entries);
                self.check(&mut entries[index])?;
            }
        }
        let passed: Vec<_> = (0..entries.len()).filter(|&index| entries[index].is_contender()).collect();
        self.groups = passed.chunks(self.together()).map(|members| self.group(members, entries)).collect();
        if self.groups.is_empty() {
            self.groups.push(self.group(&[], entries));
        }

        // First, so that it also brings the trace and the libraries into the page cache.
        // A collector's worker also holds the model of its graph, so its resident memory would mislead.
        if !self.workload.is_collector {
            self.announce("measuring memory", entries);
            self.measure_memory()?;
        }
        self.time(entries)?;
        Ok(self.report(entries))
    }

    /// How many candidates fit in memory together.
    pub fn together(&self) -> usize {
        let filled = self.workload.filled_peak(self.fill_limit).saturating_mul(self.workload.overlap());
        extent::workers_that_fit(filled, &self.settings.options)
    }

    pub fn benchmark(&self, candidates: &[Candidate]) -> Benchmark {
        Benchmark::new(candidates, &self.settings.options, self.extent.clone())
    }

    pub fn memory_plan(&self) -> MemoryPlan {
        let plan = extent::following(self.workload.largest_process(), self.settings.idle);
        if self.settings.is_detailed { plan } else { MemoryPlan { steps: FEW_STEPS, ..plan } }
    }

    fn announce(&self, activity: &str, entries: &[Entry]) {
        let mut entries = entries.to_vec();
        let method = self.report(&mut entries);
        (self.progress)(activity, &entries, &method);
    }

    /// Gives each entry its figures so far.
    fn report(&self, entries: &mut [Entry]) -> Method {
        let mut intervals = self.intervals().into_iter();
        for (group, subject) in self.subjects() {
            let entry = &mut entries[group.entries[subject - 1]];
            if group.report(subject, entry) {
                entry.seconds = intervals.next().flatten();
                entry.collector = CollectorFigures::of(entry, self.workload.summary.calls);
            }
        }
        let mut empty = Entry::from(Candidate::empty());
        let rounds = self.groups.first().map(|group| group.timings[0].seconds()).unwrap_or_default();
        if self.groups.first().is_some_and(|group| group.report(0, &mut empty)) {
            empty.seconds = Interval::of(&rounds);
        }
        for entry in entries.iter_mut().filter(|entry| entry.is_empty_adapter()) {
            *entry = Entry { name: entry.name.clone(), ..empty.clone() };
        }
        let is_limited = self.workload.sizes.len() > self.fill_limit.ilog2() as usize + 1;
        Method {
            repetitions: rounds.len(),
            pages_touched: self.settings.touches,
            filled_up_to_bytes: (self.settings.touches && is_limited).then_some(self.fill_limit),
            processes_timed: self.extent.processes.len(),
            empty_seconds: empty.seconds,
            clock_ns: empty.latency_ns.values().max_by_key(|latency| latency.samples).map(|latency| latency.p50),
            idle_seconds: self.settings.idle.as_secs_f64(),
        }
    }

    pub fn check(&self, entry: &mut Entry) -> Result<(), Error> {
        let Some(candidate) = entry.candidate.clone() else { return Ok(()) };
        let mut trace = Reader::open(self.trace)?;
        let header = trace.header().clone();
        // Checking a block in full would fill it too.
        let options =
            Options { whole: self.settings.options.whole.min(self.fill_limit), ..self.settings.options.clone() };
        let mut verdict = Replayer::new(candidate, options).replay_events(&header, trace.events())?.verdict;
        if let Some(finding) = &mut verdict.finding {
            finding.add_history(Reader::open(self.trace)?.events().map_while(Result::ok));
        }
        if verdict.status == Status::Pass && verdict.refused > 0 {
            // It would look fast and lean for the work that it left out.
            verdict.status = Status::Incomplete;
            verdict.reason = Some(format!("it refused {} request(s) that succeeded in the trace", verdict.refused));
        }
        entry.emulated = std::mem::take(&mut verdict.emulated);
        entry.census = verdict.collector.take();
        entry.conclude(verdict);
        Ok(())
    }

    fn group(&self, members: &[usize], entries: &[Entry]) -> Group {
        let candidates: Vec<_> = members.iter().filter_map(|&index| entries[index].candidate.clone()).collect();
        let benchmark = self.benchmark(&candidates);
        let subjects = benchmark.subjects();
        let (timings, footprints) = (vec![Timings::default(); subjects], vec![Vec::new(); subjects]);
        Group { benchmark, entries: members.into(), timings, footprints }
    }

    fn measure_memory(&mut self) -> Result<(), Error> {
        let plan = self.memory_plan();
        for group in self.groups.iter_mut().filter(|group| !group.entries.is_empty()) {
            for _ in 0..if self.workload.is_threaded { THREADED_MEMORY_PASSES } else { 1 } {
                let footprints = group.benchmark.memory(Reader::open(self.trace)?, plan)?;
                group.footprints.iter_mut().zip(footprints).for_each(|(all, footprint)| all.push(footprint));
            }
        }
        Ok(())
    }

    fn time(&mut self, entries: &[Entry]) -> Result<(), Error> {
        let (is_long, times_calls) = (self.workload.summary.calls >= LONG_TRACE_CALLS, self.settings.is_detailed);
        let start = Instant::now();
        for round in 1..=MOST_ROUNDS {
            self.announce(&format!("timing, round {round}"), entries);
            self.pass(if times_calls && is_long && round <= PARTS {
                TimedCalls::Part(round - 1)
            } else {
                TimedCalls::None
            })?;
            let is_clear = || self.intervals().into_iter().flatten().all(Interval::is_narrow);
            if round >= PARTS && (start.elapsed() >= self.settings.patience || is_clear()) {
                break;
            }
        }
        for repetition in (1..=TAIL_REPETITIONS).filter(|_| times_calls && !is_long) {
            self.announce(&format!("timing single calls, {repetition} of {TAIL_REPETITIONS}"), entries);
            self.pass(TimedCalls::All)?;
        }
        Ok(())
    }

    fn pass(&mut self, timed_calls: TimedCalls) -> Result<(), Error> {
        let trace = self.trace;
        self.groups.iter_mut().try_for_each(|it| it.benchmark.time(Reader::open(trace)?, timed_calls, &mut it.timings))
    }

    /// The candidates, without each group's empty adapter.
    fn subjects(&self) -> impl Iterator<Item = (&Group, usize)> {
        self.groups.iter().flat_map(|group| (1..group.benchmark.subjects()).map(move |subject| (group, subject)))
    }

    /// The time of each candidate that has not dropped out.
    fn intervals(&self) -> Vec<Option<Interval>> {
        let running = self.subjects().filter(|(group, subject)| group.benchmark.failure(*subject).is_none());
        Interval::of_rounds(&running.map(|(group, subject)| group.timings[subject].seconds()).collect::<Vec<_>>())
    }
}

impl Group {
    /// Fills in a subject's status, memory and latencies. Says whether it ran to the end.
    fn report(&self, subject: usize, entry: &mut Entry) -> bool {
        if let Some(verdict) = self.benchmark.failure(subject) {
            entry.conclude(verdict.clone());
            entry.reason = entry.reason.take().map(|reason| format!("while it was measured: {reason}"));
            return false;
        }
        let latencies = &self.timings[subject].latencies;
        entry.status = Status::Pass;
        entry.latency_ns = latencies.operations().map(|it| (it, Latency::of(latencies, it))).collect();
        entry.memory = memory(&self.footprints[subject]);
        entry.peak_rss_bytes = entry.memory.as_ref().map(|memory| memory.peak_rss_bytes.median as u64);
        true
    }
}

/// The course over time is that of the pass with the median peak.
pub fn memory(footprints: &[Footprint]) -> Option<Memory> {
    let mut by_peak: Vec<_> = footprints.iter().filter_map(|it| Some((it.peak_rss_bytes?, it))).collect();
    by_peak.sort_by_key(|&(peak, _)| peak);
    let Footprint { timeline, after_idle, .. } = by_peak.get(by_peak.len() / 2)?.1.clone();
    Some(Memory {
        peak_rss_bytes: Interval::of(&by_peak.iter().map(|&(peak, _)| peak as f64).collect::<Vec<_>>())?,
        mean_rss_bytes: Interval::of(
            &footprints.iter().filter_map(|it| Some(it.mean_rss_bytes? as f64)).collect::<Vec<_>>(),
        ),
        peak_pss_bytes: timeline.iter().filter_map(|reading| reading.pss_bytes).max(),
        given_back_bytes: timeline
            .last()
            .zip(after_idle)
            .map(|(end, idle)| end.rss_bytes.saturating_sub(idle.rss_bytes)),
        timeline,
        after_idle,
    })
}
