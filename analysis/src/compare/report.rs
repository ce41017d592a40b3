//! The comparison as a page, which needs no script.

use std::collections::BTreeSet;

use lma_replayer::measure::{Operation, Reading};
use minijinja::context;

use super::result::{Comparison, Entry, Latency};
use crate::html::chart::{Axis, Chart, HALF, WIDE, line_class};
use crate::html::fill;
use crate::units::{bytes, count, nanoseconds};

/// An allocator in the charts, with its classes in the style sheet.
type Series<'a> = (&'a Entry, String);

impl Comparison {
    /// `subject` names the program or the trace.
    pub fn html(&self, subject: &str) -> String {
        let measured = self.allocators.iter().filter(|entry| entry.is_contender());
        let series: Vec<Series<'_>> = measured.enumerate().map(|(index, entry)| (entry, line_class(index))).collect();
        let operations: BTreeSet<_> = series.iter().flat_map(|(entry, _)| entry.latency_ns.keys().copied()).collect();
        let workload = &self.workload;
        let page = context! {
            subject,
            version => env!("CARGO_PKG_VERSION"),
            recommendation => self.recommendation,
            caveats => self.caveats,
            legend => series.iter().map(|(entry, class)| (&entry.name, class)).collect::<Vec<_>>(),
            real => self.real_table(),
            collectors => self.collector_table(),
            replay => self.replay_table(),
            memory => self.memory_table(),
            latency => self.latency_table(),
            memory_chart => memory_chart(&series),
            latency_charts => operations.into_iter().map(|it| latency_chart(it, &series)).collect::<Vec<_>>(),
            sizes => histogram("Requests by size", "up to", &workload.sizes, |it| bytes(it).replace(".0", ""), None),
            lifetimes => histogram("Objects by lifetime", "freed within this many calls", &workload.lifetimes, count, Some(workload.never_freed)),
            calls => count(workload.summary.calls as f64),
            processes => workload.summary.processes.len(),
            threads => workload.summary.processes.iter().map(|process| process.threads).sum::<u64>(),
        };
        fill(include_str!("report.html"), page)
    }
}

pub(crate) fn memory_chart(series: &[Series<'_>]) -> Option<Chart> {
    let timelines: Vec<(&Series<'_>, &[Reading])> =
        series.iter().filter_map(|it| Some((it, &it.0.memory.as_ref()?.timeline[..]))).collect();
    let live = timelines.first()?.1;
    let calls = live.last()?.calls as f64;
    let most = timelines.iter().flat_map(|it| it.1).map(|reading| reading.rss_bytes.max(reading.live_bytes)).max()?;
    let (x, y) = (Axis::linear(calls, 1000.0, count), Axis::linear(most as f64 * 1.05, 1024.0, bytes));
    let mut chart = Chart::new("Resident memory against live bytes", "allocator calls", WIDE, x, y);
    let outline = live.iter().map(|reading| (reading.calls as f64, reading.live_bytes as f64));
    chart.draw("area", "live bytes", [(0.0, 0.0)].into_iter().chain(outline).chain([(calls, 0.0)]));
    for ((entry, class), timeline) in timelines {
        chart.draw(class, &entry.name, timeline.iter().map(|reading| (reading.calls as f64, reading.rss_bytes as f64)));
    }
    Some(chart)
}

/// The maximum is left to the table: it would flatten the rest.
fn latency_chart(operation: Operation, series: &[Series<'_>]) -> Chart {
    let curve = |it: &Latency| [Some(it.p50), Some(it.p90), Some(it.p95), it.p99, it.p99_9].into_iter().flatten();
    let curves: Vec<_> = series.iter().filter_map(|it| Some((it, it.0.latency_ns.get(&operation)?))).collect();
    let values = || curves.iter().flat_map(|(_, latency)| curve(latency));
    let x = Axis::categories(&["P50", "P90", "P95", "P99", "P99.9"].map(String::from), 5);
    let y = Axis::logarithmic(values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max), nanoseconds);
    let mut chart = Chart::new(operation.to_string().replace('_', " "), "", HALF, x, y);
    for ((entry, class), latency) in &curves {
        chart.draw(class, &entry.name, (0..).map(f64::from).zip(curve(latency)));
    }
    chart
}

/// `buckets` go by powers of two. `never` is a last bar, for what is in none of them.
fn histogram(
    title: &str,
    x_title: &'static str,
    buckets: &[u64],
    label: fn(f64) -> String,
    never: Option<u64>,
) -> Chart {
    let filled = buckets.iter().zip(0..).skip_while(|&(&number, _)| number == 0);
    let bars = filled.map(|(&number, power)| (label(2f64.powi(power)), number));
    let (labels, numbers): (Vec<_>, Vec<_>) = bars.chain(never.map(|number| ("never".into(), number))).unzip();
    let most = numbers.iter().copied().max().unwrap_or(0) as f64;
    let mut chart = Chart::new(title, x_title, HALF, Axis::categories(&labels, 6), Axis::linear(most, 1000.0, count));
    for ((label, number), place) in labels.iter().zip(numbers).zip((0..).map(f64::from)) {
        let (left, right, top) = (place - 0.42, place + 0.42, number as f64);
        chart.draw("bar", &format!("{label}: {number}"), [(left, 0.0), (left, top), (right, top), (right, 0.0)]);
    }
    chart
}
