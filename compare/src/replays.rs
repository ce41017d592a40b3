//! Checks each candidate on the trace, and measures those that pass.

use std::path::Path;
use std::time::Instant;

use lma_replayer::measure::{Footprint, Laps, MemoryPlan, PARTS, Race, Timings};
use lma_replayer::{Replayer, Status};
use lmatrace::{Error, Reader};

use crate::result::TAIL_REPETITIONS;
use crate::{Entry, Interval, Latency, Memory, Method, Settings, Workload};

const MOST_ROUNDS: usize = 41;
/// From this many calls on, each is timed by itself once, in one of the first rounds, and not in five more passes.
const LONG_TRACE_CALLS: u64 = 2_000_000;
/// With one thread, a heap takes the same course each time.
const THREADED_WEIGHINGS: usize = 3;
/// What a worker may need, as a multiple of the live bytes and beside them.
const HEAP_FACTOR: u64 = 3;
const WORKER_BYTES: u64 = 32 << 20;

pub struct Replays<'a> {
    pub trace: &'a Path,
    pub workload: &'a Workload,
    pub settings: &'a Settings,
    pub progress: &'a dyn Fn(&str),
}

/// Candidates that fit in memory together, with the samples of each of their lanes.
struct Heat {
    race: Race,
    timings: Vec<Timings>,
    footprints: Vec<Vec<Footprint>>,
}

impl Replays<'_> {
    pub fn run(&self, entries: &mut [Entry]) -> Result<Method, Error> {
        entries.iter_mut().filter(|entry| !entry.is_empty_adapter()).try_for_each(|entry| self.check(entry))?;
        let candidates: Vec<_> =
            entries.iter().filter(|entry| entry.is_contender()).filter_map(|entry| entry.candidate.clone()).collect();
        let each_needs = self.workload.peak_live_bytes.saturating_mul(HEAP_FACTOR).saturating_add(WORKER_BYTES);
        let together = (self.settings.options.memory / each_needs).max(1) as usize;
        let mut heats: Vec<_> = candidates.chunks(together).map(|group| self.heat(group)).collect();
        if heats.is_empty() {
            heats.push(self.heat(&[]));
        }

        // First, so that it also brings the trace and the libraries into the page cache.
        // A collector's worker also holds the model of its graph, so its resident memory would mislead.
        if !self.workload.is_collector {
            self.weigh(&mut heats)?;
        }
        self.time(&mut heats)?;

        let mut intervals = intervals(&heats).into_iter();
        for (entry, (heat, lane)) in entries.iter_mut().filter(|entry| entry.is_contender()).zip(lanes(&heats)) {
            if heat.report(lane, entry) {
                entry.seconds = intervals.next().flatten();
            }
        }
        let mut empty = Entry::from(lma_replayer::Candidate::empty());
        if heats[0].report(0, &mut empty) {
            empty.seconds = Interval::of(&heats[0].timings[0].seconds());
        }
        for entry in entries.iter_mut().filter(|entry| entry.is_empty_adapter()) {
            *entry = Entry { name: entry.name.clone(), ..empty.clone() };
        }
        Ok(Method {
            repetitions: heats[0].timings[0].seconds().len(),
            pages_touched: self.settings.touches,
            empty_seconds: empty.seconds,
            clock_ns: empty.latency_ns.values().max_by_key(|latency| latency.samples).map(|latency| latency.p50),
            idle_seconds: self.settings.idle.as_secs_f64(),
        })
    }

    fn open(&self) -> Result<Reader<'static>, Error> {
        Reader::open(self.trace)
    }

    fn check(&self, entry: &mut Entry) -> Result<(), Error> {
        let Some(candidate) = entry.candidate.clone() else { return Ok(()) };
        (self.progress)(&format!("checking {}", entry.name));
        let mut trace = self.open()?;
        let header = trace.header().clone();
        let mut verdict =
            Replayer::new(candidate, self.settings.options.clone()).replay_events(&header, trace.events())?;
        if let Some(finding) = &mut verdict.finding {
            finding.add_history(self.open()?.events().map_while(Result::ok));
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

    fn heat(&self, candidates: &[lma_replayer::Candidate]) -> Heat {
        let race = Race::new(candidates, &self.settings.options, self.settings.touches);
        let lanes = race.lanes();
        Heat { race, timings: vec![Timings::default(); lanes], footprints: vec![Vec::new(); lanes] }
    }

    fn weigh(&self, heats: &mut [Heat]) -> Result<(), Error> {
        (self.progress)("measuring memory");
        let process = self.workload.largest_process();
        let plan = MemoryPlan {
            process: process.process,
            calls: process.calls,
            peak_live_bytes: process.peak_live_bytes,
            idle: self.settings.idle,
        };
        for heat in heats.iter_mut().filter(|heat| heat.race.lanes() > 1) {
            for _ in 0..if self.workload.is_threaded { THREADED_WEIGHINGS } else { 1 } {
                let footprints = heat.race.weigh(self.open()?, plan)?;
                heat.footprints.iter_mut().zip(footprints).for_each(|(all, footprint)| all.push(footprint));
            }
        }
        Ok(())
    }

    fn time(&self, heats: &mut [Heat]) -> Result<(), Error> {
        let pass = |heats: &mut [Heat], laps| {
            heats.iter_mut().try_for_each(|heat| heat.race.time(self.open()?, laps, &mut heat.timings))
        };
        let is_long = self.workload.summary.calls >= LONG_TRACE_CALLS;
        let start = Instant::now();
        for round in 1..=MOST_ROUNDS {
            (self.progress)(&format!("timing, round {round}"));
            pass(heats, if is_long && round <= PARTS { Laps::Part(round - 1) } else { Laps::None })?;
            let is_clear = || intervals(heats).into_iter().flatten().all(Interval::is_narrow);
            if round >= PARTS && (start.elapsed() >= self.settings.patience || is_clear()) {
                break;
            }
        }
        for repetition in (1..=TAIL_REPETITIONS).filter(|_| !is_long) {
            (self.progress)(&format!("timing single calls, {repetition} of {TAIL_REPETITIONS}"));
            pass(heats, Laps::All)?;
        }
        Ok(())
    }
}

/// The candidates' lanes, in their order.
fn lanes(heats: &[Heat]) -> impl Iterator<Item = (&Heat, usize)> {
    heats.iter().flat_map(|heat| (1..heat.race.lanes()).map(move |lane| (heat, lane)))
}

/// The time of each candidate that has not dropped out.
fn intervals(heats: &[Heat]) -> Vec<Option<Interval>> {
    let running = lanes(heats).filter(|(heat, lane)| heat.race.failure(*lane).is_none());
    Interval::of_rounds(&running.map(|(heat, lane)| heat.timings[lane].seconds()).collect::<Vec<_>>())
}

impl Heat {
    /// Fills in a lane's status, memory and latencies. Says whether it ran to the end.
    fn report(&self, lane: usize, entry: &mut Entry) -> bool {
        if let Some(verdict) = self.race.failure(lane) {
            entry.conclude(verdict.clone());
            entry.reason = entry.reason.take().map(|reason| format!("while it was measured: {reason}"));
            return false;
        }
        let latencies = &self.timings[lane].latencies;
        entry.status = Status::Pass;
        entry.latency_ns = latencies.operations().map(|it| (it, Latency::of(latencies, it))).collect();
        entry.memory = memory(&self.footprints[lane]);
        entry.peak_rss_bytes = entry.memory.as_ref().map(|memory| memory.peak_rss_bytes.median as u64);
        true
    }
}

/// The course over time is that of the pass with the median peak.
fn memory(footprints: &[Footprint]) -> Option<Memory> {
    let mut by_peak: Vec<_> = footprints.iter().filter_map(|it| Some((it.peak_rss_bytes?, it))).collect();
    by_peak.sort_by_key(|&(peak, _)| peak);
    let Footprint { timeline, after_idle, .. } = by_peak.get(by_peak.len() / 2)?.1.clone();
    Some(Memory {
        peak_rss_bytes: Interval::of(&by_peak.iter().map(|&(peak, _)| peak as f64).collect::<Vec<_>>())?,
        peak_pss_bytes: timeline.iter().filter_map(|reading| reading.pss_bytes).max(),
        given_back_bytes: timeline
            .last()
            .zip(after_idle)
            .map(|(end, idle)| end.rss_bytes.saturating_sub(idle.rss_bytes)),
        timeline,
        after_idle,
    })
}
