//! The tables and notes of a benchmark, for the terminal and the report alike.

use std::collections::BTreeMap;

use lma_replayer::Status;

use super::result::{Bench, Figures, Rank, Run};
use crate::compare::{Comparison, Entry, Table, or_unavailable};
use crate::interval::Interval;
use crate::units::{bytes, count, nanoseconds};

impl Bench {
    pub fn headline(&self) -> String {
        let names = |names: &[String]| match names {
            [only] => only.clone(),
            _ => format!("{} (a tie)", names.join(", ")),
        };
        match self.ranking.len() {
            _ if self.fastest.is_empty() => "No allocator can be ranked".into(),
            1 => format!("Only {} was measured", self.fastest[0]),
            _ if self.leanest.is_empty() => format!("Fastest: {}", names(&self.fastest)),
            _ => format!("Fastest: {}. Leanest: {}", names(&self.fastest), names(&self.leanest)),
        }
    }

    pub fn ranking_table(&self) -> Table<String> {
        let factor = |it: Option<Interval>| {
            let range = it.map(|it| format!("{:.2} to {:.2}", it.low, it.high));
            [it.map(|it| format!("× {:.2}", it.median)), range].map(or_unavailable)
        };
        let row = |it: &Rank| [it.name.clone()].into_iter().chain(factor(it.time)).chain(factor(it.memory)).collect();
        let mut notes = vec![format!(
            "Geometric means over {} of {} runs, of each figure over the best in its run. Overlapping intervals are a tie.",
            self.runs_ranked,
            self.workloads.len()
        )];
        notes.extend(self.workloads.iter().any(|run| run.threads > self.processors).then(|| {
            format!("With more than {} threads they share processors, so those runs show no scaling.", self.processors)
        }));
        notes.extend(self.interrupted.then(|| "Interrupted: these are the runs that were finished by then.".into()));
        notes.extend(self.troubles());
        let head = ["allocator", "time", "interval", "memory", "interval"].map(String::from).into();
        Table { title: "Ranking", head, words: 1, rows: self.ranking.iter().map(row).collect(), notes }
    }

    /// For each allocator and each status but PASS, the first reason and how many runs had that status.
    fn troubles(&self) -> impl Iterator<Item = String> {
        let mut troubles = BTreeMap::<_, (String, usize)>::new();
        for run in &self.workloads {
            for entry in run.comparison.allocators.iter().filter(|entry| entry.status != Status::Pass) {
                let first = format!("{}: {}", run.title(), entry.reason.as_deref().unwrap_or_default());
                troubles.entry((&entry.name, entry.status.to_string())).or_insert((first, 0)).1 += 1;
            }
        }
        troubles
            .into_iter()
            .map(|((name, status), (first, runs))| format!("{name}: {status} in {runs} run(s), first in {first}"))
    }

    pub fn throughput_table(&self) -> Table<String> {
        let note = "Calls a second, if the threads did nothing else but write to new blocks. * marks the fastest and its ties.";
        self.by_allocator("Throughput", note, |it| &it.fastest, |_, it| Some(count(it.calls_per_second?.median)))
    }

    pub fn memory_table(&self) -> Table<String> {
        let note = "Resident memory, averaged over the workload's time. * marks the leanest and its ties.";
        self.by_allocator("Memory", note, |it| &it.leanest, |it, _| Some(bytes(it.memory_interval()?.median)))
    }

    /// A row for each run, and a column for each allocator.
    fn by_allocator(
        &self,
        title: &'static str,
        note: &str,
        leaders: fn(&Comparison) -> &Vec<String>,
        figure: fn(&Entry, &Figures) -> Option<String>,
    ) -> Table<String> {
        let row = |run: &Run| {
            let cells = run.allocators().map(|(entry, figures)| match figure(entry, figures) {
                _ if entry.status != Status::Pass => entry.status.to_string(),
                Some(figure) if leaders(&run.comparison).contains(&entry.name) => format!("* {figure}"),
                figure => or_unavailable(figure),
            });
            [run.name.clone(), run.threads.to_string()].into_iter().chain(cells).collect()
        };
        let names = self.workloads.iter().take(1).flat_map(Run::allocators).map(|(entry, _)| entry.name.clone());
        let head = ["workload", "threads"].map(String::from).into_iter().chain(names).collect();
        Table { title, head, words: 1, rows: self.workloads.iter().map(row).collect(), notes: vec![note.into()] }
    }
}

impl Run {
    pub fn cost_table(&self) -> Table<String> {
        let calls = self.comparison.workload.summary.calls as f64;
        let row = |(entry, it): (&Entry, &Figures)| {
            let at_rate = it.latency_at_rate_ns.as_ref();
            let tail = [at_rate.and_then(|it| it.p99), at_rate.and_then(|it| it.p99_9)].map(|it| it.map(nanoseconds));
            let counts = [it.counts.page_faults, it.counts.system_calls].map(|it| it.map(|it| count(it as f64)));
            let hardware = [it.counts.instructions, it.counts.cycles, it.counts.cache_misses, it.counts.branch_misses];
            let each = hardware.map(|it| it.map(|it| format!("{:.2}", it as f64 / calls)));
            let peak = entry.peak_rss_bytes.map(|it| bytes(it as f64));
            let figures = [peak].into_iter().chain(tail).chain(counts).chain(each);
            [entry.name.clone()].into_iter().chain(figures.map(or_unavailable)).collect()
        };
        let head =
            "allocator,peak RSS,P99,P99.9,page faults,system calls,instructions,cycles,cache misses,branch misses";
        let rate = self.figures.iter().find_map(|it| it.latency_at_rate_ns.as_ref()).map(|it| it.calls_per_second);
        let note = rate.map(|rate| {
            format!(
                "P99 and P99.9 include the wait behind earlier calls, if each thread gets {} calls a second. The last \
                 four columns are for each call, and need the processor's counters.",
                count(rate)
            )
        });
        let rows = self.allocators().filter(|(entry, _)| entry.is_contender()).map(row).collect();
        Table {
            title: "Costs",
            head: head.split(',').map(String::from).collect(),
            words: 1,
            rows,
            notes: Vec::from_iter(note),
        }
    }
}
