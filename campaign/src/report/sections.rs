//! The tables and charts of cases that have figures.

use lma_analysis::html::chart::{Axis, Chart};
use lma_analysis::units::{bytes, count, nanoseconds, seconds};
use lma_analysis::{Interval, Latency, Table};
use serde::Serialize;

use crate::CaseResult;
use crate::result::{Coverage, Figures, HeapSize, Mutants, Performance, Reach, totals};

const CHART_SIZE: (f64, f64) = (900.0, 280.0);

#[derive(Serialize)]
pub struct Section {
    id: String,
    table: Table,
    chart: Option<Chart>,
}

pub fn of(case: &CaseResult) -> Option<Section> {
    let (table, chart) = match case.figures.as_ref()? {
        Figures::Performance(figures) => (performance(figures), None),
        Figures::Against(_) => return None,
        Figures::Coverage(files) => (coverage(files), None),
        Figures::Mutation(mutants) => (mutation(mutants), None),
        Figures::Soak(timeline) => soak(timeline)?,
    };
    Some(Section { id: case.id.clone(), table, chart })
}

/// One table for all the cases that ran beside an earlier build.
pub fn against(cases: &[CaseResult]) -> Option<Section> {
    let row = |case: &CaseResult| {
        let Some(Figures::Against(it)) = &case.figures else { return None };
        let sizes =
            |pair: Option<[Interval; 2]>| pair.map_or(["n/a"; 2].map(String::from), |it| it.map(|it| bytes(it.median)));
        let words = [case.id.rsplit('/').next()?.into(), case.verdict.status.to_string()];
        let times = it.seconds.map(seconds).into_iter().chain([it.time_change()]);
        Some(words.into_iter().chain(times).chain(sizes(it.peak_rss_bytes)).collect())
    };
    let rows: Vec<_> = cases.iter().filter_map(row).collect();
    let head = vec!["workload", "status", "old time", "new time", "change", "old peak", "new peak"];
    let notes = vec!["A change is the median of many rounds in which the builds took turns, with its interval.".into()];
    let table = Table { title: "Against the earlier build", head, words: 2, rows, notes };
    (!table.rows.is_empty()).then(|| Section { id: "against".into(), table, chart: None })
}

fn performance(figures: &Performance) -> Table {
    let Performance { processor, seconds: time, empty_seconds, peak_rss_bytes, latency_ns } = figures;
    let row = |(call, it): (&String, &Latency)| {
        let percentiles = [Some(it.p50), Some(it.p90), Some(it.p95), it.p99, it.p99_9];
        let percentiles = percentiles.map(|time| time.map_or("too few samples".into(), nanoseconds));
        [call.replace('_', " "), count(it.samples as f64)].into_iter().chain(percentiles).collect()
    };
    let [median, low, high] = [time.median, time.low, time.high].map(seconds);
    let own_share = empty_seconds.map(|it| format!(", of which the replay itself takes {}", seconds(it.median)));
    let peak = peak_rss_bytes.map_or("unavailable".into(), |peak| bytes(peak.median));
    Table {
        title: "Speed and memory",
        head: vec!["call", "samples", "P50", "P90", "P95", "P99", "P99.9"],
        words: 1,
        rows: latency_ns.iter().map(row).collect(),
        notes: vec![
            format!("In all {median} ({low} to {high}){}. Peak memory: {peak}.", own_share.unwrap_or_default()),
            format!("Each latency includes reading the clock. Measured on {processor}."),
        ],
    }
}

fn coverage(files: &Coverage) -> Table {
    let row = |(name, it): (&String, &Reach)| {
        vec![name.clone(), it.lines.to_string(), it.functions.to_string(), it.branches.to_string()]
    };
    let total = ["all files".to_owned()].into_iter().chain(totals(files).map(|share| share.to_string())).collect();
    let unreached = |(name, it): (&String, &Reach)| {
        let run =
            |&(first, last): &(u32, u32)| if first == last { first.to_string() } else { format!("{first}–{last}") };
        let lines = it.unreached_lines.iter().map(run).collect::<Vec<_>>().join(", ");
        let functions: String = it.unreached_functions.iter().map(|function| format!("; all of {function}")).collect();
        (!lines.is_empty()).then(|| format!("Never reached in {name}: {lines}{functions}"))
    };
    Table {
        title: "Coverage",
        head: vec!["file", "lines", "functions", "branches"],
        words: 1,
        rows: files.iter().map(row).chain([total]).collect(),
        notes: files.iter().filter_map(unreached).collect(),
    }
}

fn mutation(mutants: &Mutants) -> Table {
    let fates = [("survived", &mutants.survivors), ("not reached", &mutants.not_reached)];
    let rows = fates.into_iter().flat_map(|(fate, all)| {
        all.iter().map(move |it| {
            vec![format!("{}:{}", it.file, it.line), fate.into(), it.original.clone(), it.mutated.clone()]
        })
    });
    Table {
        title: "Surviving mutants",
        head: vec!["place", "outcome", "the line", "its mutant"],
        words: 4,
        rows: rows.collect(),
        notes: vec![format!(
            "Mutants {mutants}. A survivor is a gap in the suite, or a change that breaks no promise."
        )],
    }
}

fn soak(timeline: &[HeapSize]) -> Option<(Table, Option<Chart>)> {
    let (first, last, peak) =
        (timeline.first()?, timeline.last()?, timeline.iter().max_by_key(|size| size.heap_bytes)?);
    let row = |(when, it): (&str, &HeapSize)| {
        vec![when.into(), seconds(it.seconds), bytes(it.live_bytes as f64), bytes(it.heap_bytes as f64)]
    };
    let table = Table {
        title: "Memory over time",
        head: vec!["", "after", "live", "resident"],
        words: 1,
        rows: [("at the start", first), ("at the peak", peak), ("at the end", last)].map(row).into(),
        notes: vec![
            "Resident memory is all that the worker holds apart from files, a little of it the lab's own.".into(),
        ],
    };
    let (unit, unit_name) = if last.seconds > 5.0 * 3600.0 { (3600.0, "hours") } else { (1.0, "seconds") };
    let most = timeline.iter().map(|size| size.heap_bytes.max(size.live_bytes)).max()? as f64;
    let (x, y) =
        (Axis::linear(last.seconds / unit, 1000.0, |it| it.to_string()), Axis::linear(most * 1.05, 1024.0, bytes));
    let mut chart = Chart::new("Resident memory (line) against live bytes (area)", unit_name, CHART_SIZE, x, y);
    let live = timeline.iter().map(|size| (size.seconds / unit, size.live_bytes as f64));
    chart.draw("area", "live bytes", [(0.0, 0.0)].into_iter().chain(live).chain([(last.seconds / unit, 0.0)]));
    chart.draw("line c0", "resident", timeline.iter().map(|size| (size.seconds / unit, size.heap_bytes as f64)));
    Some((table, Some(chart)))
}
