//! The table of garbage collectors. They trade one figure for another, so those are shown apart and never summed up.

use super::result::{Comparison, Entry};
use super::tables::{Table, or_unavailable};
use crate::units::{bytes, count, nanoseconds};

impl Comparison {
    /// `None` if no collector was measured.
    pub fn collector_table(&self) -> Option<Table> {
        let row = |entry: &Entry| {
            let figures = entry.collector.as_ref()?;
            let rates = [format!("{}/s", bytes(figures.allocated_bytes_per_second)), count(figures.calls_per_second)];
            let pauses = figures.pause_ns.as_ref().map(|it| [Some(it.p50), Some(it.p95), it.p99, Some(it.max)]);
            let pauses = pauses.unwrap_or_default().map(|pause| or_unavailable(pause.map(nanoseconds)));
            let retained = [figures.retained_bytes, figures.peak_retained_bytes];
            let retained = retained.map(|size| or_unavailable(size.map(|size| bytes(size as f64))));
            Some([entry.name.clone()].into_iter().chain(rates).chain(pauses).chain(retained).collect())
        };
        let rows: Vec<_> = self.allocators.iter().filter_map(row).collect();
        let skips = self.allocators.iter().filter_map(|entry| {
            let skipped = entry.census.as_ref()?.skipped;
            (skipped > 0).then(|| format!("{}: {skipped} event(s) were skipped, and are not counted", entry.name))
        });
        let meaning = "A pause is a call in which the collector worked. Retained is the garbage that the last \
                       collection left, and the most that any left.";
        (!rows.is_empty()).then(|| Table {
            title: "Collectors",
            head: vec![
                "collector",
                "allocation",
                "calls/s",
                "pause P50",
                "P95",
                "P99",
                "maximum",
                "retained",
                "at most",
            ],
            words: 1,
            rows,
            notes: [meaning.into()].into_iter().chain(skips).collect(),
        })
    }
}
