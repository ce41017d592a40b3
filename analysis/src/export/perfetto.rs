//! Counters over time, in the JSON trace event format that Perfetto and chrome://tracing read.

use std::collections::BTreeMap;
use std::io::{self, Write};

use lmatrace::{Checked, Mark, Op, ProcessId};
use serde_json::{Value, json};

use crate::by_site::{BySite, Observer};
use crate::functions::is_wrapper;
use crate::profile::Profile;

/// A site gets a counter once it holds this share of the live bytes.
const SITE_SHARE: f64 = 0.01;
/// How many of those counters are written.
const SITES: usize = 20;
/// In a trace without times, an event takes this long.
const NS_PER_EVENT: u64 = 1000;

/// When the step that starts at `ns` ends. Steps grow with the time, so an hour needs fewer than ten thousand.
fn step_end(ns: u64) -> u64 {
    ns.saturating_add((ns / 1000).max(1_000_000))
}

/// Keeps the highest and the last value of each step, so that no spike is lost. A point is a time and a value.
#[derive(Default)]
struct Counter {
    points: Vec<(u64, u64)>,
    step_end: u64,
    /// The highest and the last point of the current step.
    pending: Option<[(u64, u64); 2]>,
}

impl Counter {
    #[inline]
    fn set(&mut self, ns: u64, value: u64) {
        if ns >= self.step_end {
            self.flush();
            self.step_end = step_end(ns);
        }
        let [highest, last] = self.pending.get_or_insert([(ns, value); 2]);
        *last = (ns, value);
        if value > highest.1 {
            *highest = *last;
        }
    }

    fn flush(&mut self) {
        for (ns, value) in self.pending.take().into_iter().flatten() {
            match self.points.last() {
                Some(last) if last.1 == value => {}
                // A reader shows only one value for each time.
                last => self.points.push((last.map_or(ns, |last| ns.max(last.0.saturating_add(1000))), value)),
            }
        }
    }
}

#[derive(Default)]
struct Process {
    ns: Option<u64>,
    /// The times of its first and its latest event or mark.
    span: Option<(u64, u64)>,
    live: Counter,
    resident: Counter,
}

#[derive(Default)]
pub struct Counters {
    processes: BTreeMap<ProcessId, Process>,
    has_times: bool,
    /// The latest time of any process.
    ns: u64,
    /// By their position in the profile.
    sites: BTreeMap<usize, Counter>,
    next_site_reading: u64,
    /// The events since the sites were last read.
    events: usize,
}

impl Observer for Counters {
    fn mark(&mut self, mark: &Mark) {
        match *mark {
            Mark::Time { process, ns } => {
                let process = self.processes.entry(process).or_default();
                process.span.get_or_insert((ns, ns)).1 = ns;
                (process.ns, self.has_times) = (Some(ns), true);
            }
            Mark::Resident { process, resident } => {
                let process = self.processes.entry(process).or_default();
                process.resident.set(process.ns.unwrap_or(self.ns), resident.bytes);
            }
            _ => {}
        }
    }

    fn event(&mut self, checked: &Checked, profile: &Profile) {
        let process = self.processes.entry(checked.event.process).or_default();
        let ns = process.ns.unwrap_or(if self.has_times { self.ns } else { checked.number * NS_PER_EVENT });
        process.span.get_or_insert((ns, ns)).1 = ns;
        // What a process leaves behind is worth seeing, so its counters do not fall at its end.
        if !checked.event.op.is_process_wide() {
            process.live.set(ns, checked.live_bytes);
        }
        (self.ns, self.events) = (self.ns.max(ns), self.events + 1);
        // A burst can end long before the next time comes, so the sites are also read as often as that is cheap.
        let is_due = self.ns >= self.next_site_reading || self.events > profile.live().len() * 4;
        if is_due && !matches!(checked.event.op, Op::End) {
            (self.next_site_reading, self.events) = (step_end(self.ns), 0);
            let least = (profile.live_bytes() * SITE_SHARE).max(1.0);
            for (index, (site, live)) in profile.live().enumerate() {
                if site.is_some() && live.bytes >= least {
                    self.sites.entry(index).or_default().set(self.ns, live.bytes as u64);
                } else if let Some(counter) = self.sites.get_mut(&index) {
                    counter.set(self.ns, live.bytes as u64);
                }
            }
        }
    }
}

impl Counters {
    pub fn write(mut self, by_site: &BySite, out: impl Write) -> io::Result<()> {
        let micros = |ns: u64| ns as f64 / 1000.0;
        let name =
            |pid: u64, name: String| json!({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}});
        let counter = |pid: u64, name: String, mut counter: Counter| {
            counter.flush();
            let event =
                move |(ns, it)| json!({"ph": "C", "pid": pid, "ts": micros(ns), "name": name, "args": {"bytes": it}});
            counter.points.into_iter().map(event)
        };
        // To Perfetto, process 0 is the kernel. The sites are a process of their own, which comes first.
        let mut events: Vec<Value> = Vec::new();
        let mut sites: Vec<_> = self.sites.into_iter().map(|(index, it)| (&by_site.sites[index], it)).collect();
        sites.sort_by(|one, other| other.0.usage.most_bytes.total_cmp(&one.0.usage.most_bytes));
        events.extend((!sites.is_empty()).then(|| name(1, "live bytes by call site".into())));
        for (site, mut live) in sites.into_iter().take(SITES) {
            let functions = by_site.frames(site).map(|frame| frame.function.as_str());
            let named: Vec<_> = functions.clone().filter(|function| !is_wrapper(function)).take(3).collect();
            let named = if named.is_empty() { functions.take(1).collect() } else { named };
            live.set(self.ns, site.usage.at_end.bytes as u64);
            events.extend(counter(1, format!("{} (s{})", named.join(" < "), site.id.map_or(0, u32::from)), live));
        }
        for summary in &by_site.summary.processes {
            let Some(process) = self.processes.remove(&summary.process) else { continue };
            let (pid, (start, end)) = (u64::from(summary.process) + 2, process.span.unwrap_or_default());
            let title = format!("p{} {}", summary.process, summary.name).trim().to_owned();
            let (ts, dur) = (micros(start), micros(end.saturating_sub(start)));
            events
                .push(json!({"ph": "X", "pid": pid, "tid": pid, "ts": ts, "dur": dur, "name": title, "args": summary}));
            events.push(name(pid, title));
            events.extend(counter(pid, "live".into(), process.live));
            events.extend(counter(pid, "resident".into(), process.resident));
        }
        Ok(serde_json::to_writer(out, &BTreeMap::from([("traceEvents", events)]))?)
    }
}
