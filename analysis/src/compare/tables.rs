//! The tables and notes of a comparison, for the terminal and the report alike.

use serde::Serialize;

use super::result::{Comparison, Entry, TAIL_REPETITIONS, TAIL_SAMPLES};
use crate::interval::Interval;
use crate::units::{bytes, count, nanoseconds, seconds};

const UNAVAILABLE: &str = "n/a";

#[derive(Serialize)]
pub struct Table<Head = &'static str> {
    pub title: &'static str,
    pub head: Vec<Head>,
    /// How many columns hold words. The others hold figures.
    pub words: usize,
    pub rows: Vec<Vec<String>>,
    pub notes: Vec<String>,
}

pub(crate) fn or_unavailable(figure: Option<String>) -> String {
    figure.unwrap_or_else(|| UNAVAILABLE.into())
}

fn range(interval: Interval) -> String {
    format!("{} to {}", seconds(interval.low), seconds(interval.high))
}

fn size(size: Option<u64>) -> String {
    or_unavailable(size.map(|size| bytes(size as f64)))
}

impl Comparison {
    /// Fastest first, and those without a time last.
    fn ranked(&self, figure: impl Fn(&Entry) -> Option<Interval>) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.allocators.iter().collect();
        let median = |entry| figure(entry).map_or(f64::INFINITY, |interval| interval.median);
        entries.sort_by(|&one, &other| median(one).total_cmp(&median(other)));
        entries
    }

    pub fn replay_table(&self) -> Table {
        let row = |entry: &Entry| {
            let marks = [(&self.fastest, "fastest"), (&self.leanest, "leanest")];
            let marks: Vec<_> =
                marks.iter().filter(|(names, _)| names.contains(&entry.name)).map(|mark| mark.1).collect();
            vec![
                entry.name.clone(),
                entry.status.to_string(),
                if entry.is_empty_adapter() { "reference, not checked".into() } else { marks.join(", ") },
                or_unavailable(entry.seconds.map(|time| seconds(time.median))),
                or_unavailable(entry.seconds.map(range)),
                size(entry.peak_rss_bytes),
            ]
            .into_iter()
            .chain(self.workload.duration.map(|_| size(entry.mean_interval().map(|it| it.median as u64))))
            .collect()
        };
        let mut notes = vec![format!(
            "{} calls, with {} live at the peak. Times are medians of {} replays; overlapping intervals are a tie.",
            count(self.workload.summary.calls as f64),
            bytes(self.workload.largest_process().peak_live_bytes as f64),
            self.method.repetitions
        )];
        notes.extend(
            self.method
                .empty_seconds
                .map(|time| format!("The empty adapter takes {}, which is not subtracted.", seconds(time.median))),
        );
        if !self.method.pages_touched {
            notes.push("Pages were not touched, so memory shows little more than the allocators' own records.".into());
        }
        notes.extend(self.method.filled_up_to_bytes.map(|limit| {
            let reason = if self.knows_resident {
                "the program's resident memory shows that it did not use them all"
            } else {
                "this trace does not tell whether they were used; `compare -- PROGRAM` measures that"
            };
            format!("Blocks above {} were not filled, since {reason}.", bytes(limit as f64))
        }));
        let (timed, all) = (self.method.processes_timed, self.workload.work.len());
        notes.extend((timed < all).then(|| {
            format!("All {all} processes were checked. A sample of {timed} was timed, and scaled up to stand for all.")
        }));
        notes.extend(self.baseline.iter().map(|name| format!("As it is, the program uses {name}.")));
        let settings: Vec<_> = self.environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
        notes.extend(
            (!settings.is_empty()).then(|| format!("Measured with these from the shell: {}", settings.join(" "))),
        );
        notes.extend(self.allocators.iter().flat_map(remarks));
        let mut head = vec!["allocator", "status", "", "time", "interval", "peak RSS"];
        head.extend(self.workload.duration.map(|_| "mean RSS"));
        Table {
            title: "Replay",
            head,
            words: 3,
            rows: self.ranked(|it| it.seconds).into_iter().map(row).collect(),
            notes,
        }
    }

    /// `None` if the program was not run again.
    pub fn real_table(&self) -> Option<Table> {
        let entries = self.ranked(|entry| Some(entry.real.as_ref()?.seconds));
        let real = entries.first()?.real.as_ref()?;
        let (runs, meaning) = match real.is_server {
            true => (real.runs, "The time is the load's. CPU time and RSS are those of all the server's processes."),
            false => (real.runs, "Here RSS includes the program's code and stacks."),
        };
        let row = |entry: &Entry| {
            let real = entry.real.as_ref()?;
            let (time, cpu_time) = (seconds(real.seconds.median), seconds(real.cpu_seconds.median));
            Some(vec![entry.name.clone(), time, range(real.seconds), cpu_time, bytes(real.peak_rss_bytes.median)])
        };
        Some(Table {
            title: "Real runs",
            head: vec!["allocator", "time", "interval", "CPU time", "peak RSS"],
            words: 1,
            rows: entries.into_iter().filter_map(row).collect(),
            notes: vec![format!("Medians of {runs} runs each. {meaning}")],
        })
    }

    pub fn memory_table(&self) -> Table {
        let row = |entry: &Entry| {
            let memory = entry.memory.as_ref()?;
            let (end, idle) = (memory.timeline.last().map(|it| it.rss_bytes), memory.after_idle.map(|it| it.rss_bytes));
            let sizes = [entry.peak_rss_bytes, memory.peak_pss_bytes, end, idle, memory.given_back_bytes];
            Some([entry.name.clone()].into_iter().chain(sizes.map(size)).collect())
        };
        let process = self.workload.largest_process();
        let note = format!(
            "The largest process has {} live at its peak and {} at its end, and then idles for {}. The lab's own \
             share and the pages of code are left out.",
            bytes(process.peak_live_bytes as f64),
            bytes(process.live_bytes_at_end as f64),
            seconds(self.method.idle_seconds)
        );
        Table {
            title: "Memory",
            head: vec!["allocator", "peak RSS", "peak PSS", "at the end", "after idling", "given back"],
            words: 1,
            rows: self.ranked(Entry::peak_interval).into_iter().filter_map(row).collect(),
            notes: vec![note],
        }
    }

    pub fn latency_table(&self) -> Table {
        let entries = self.ranked(|entry| entry.seconds);
        let mut all: Vec<_> =
            entries.iter().flat_map(|entry| entry.latency_ns.iter().map(move |it| (entry, it))).collect();
        all.sort_by_key(|(_, (operation, _))| **operation);
        let rows = all.into_iter().map(|(entry, (operation, it))| {
            let figures = [Some(it.p50), Some(it.p90), Some(it.p95), it.p99, it.p99_9, Some(it.max)];
            let labels = [operation.to_string(), entry.name.clone(), count(it.samples as f64)];
            labels.into_iter().chain(figures.map(|figure| or_unavailable(figure.map(nanoseconds)))).collect()
        });
        let clock =
            self.method.clock_ns.map(|cost| format!("Each figure includes {} for the clock.", nanoseconds(cost)));
        let rule = format!(
            "No outlier is dropped, so a maximum may be the machine's doing. {UNAVAILABLE} is INSUFFICIENT_SAMPLES: \
             fewer than {} samples from {TAIL_REPETITIONS} repetitions.",
            count(TAIL_SAMPLES as f64)
        );
        Table {
            title: "Latency",
            head: vec!["operation", "allocator", "samples", "P50", "P90", "P95", "P99", "P99.9", "maximum"],
            words: 2,
            rows: rows.collect(),
            notes: clock.into_iter().chain([rule]).collect(),
        }
    }
}

fn remarks(entry: &Entry) -> impl Iterator<Item = String> {
    let reason = match entry.finding.as_ref().and_then(|finding| finding.event) {
        Some(event) => entry.reason.as_ref().map(|reason| format!("{reason} at event {event}")),
        None => entry.reason.clone(),
    };
    let remarks = [
        reason.map(|reason| format!("{}, {reason}", entry.status)),
        entry.real_failure.as_ref().map(|failure| format!("ruled out, since with it {failure}")),
        entry.real_remark.as_ref().map(|remark| format!("its real runs do not count, since {remark}")),
        (!entry.emulated.is_empty()).then(|| format!("the lab emulates {}", entry.emulated.join(", "))),
        entry.audit.map(|audit| format!("static binding, {audit}")),
    ];
    let printed = entry.output.iter().flat_map(|output| output.lines()).map(|line| format!("it printed: {line}"));
    remarks.into_iter().flatten().chain(printed).map(|remark| format!("{}: {remark}", entry.name))
}
