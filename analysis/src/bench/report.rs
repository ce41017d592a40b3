//! The benchmark as a page, which needs no script.

use minijinja::context;

use super::result::{Bench, Run};
use crate::compare::memory_chart;
use crate::html::chart::{Axis, Chart, HALF, line_class};
use crate::html::fill;
use crate::units::count;

impl Bench {
    pub fn html(&self) -> String {
        let detail = |run: &Run| {
            let series: Vec<_> = run.allocators().enumerate().map(|(index, it)| (it.0, line_class(index))).collect();
            context! {
                title => run.title(),
                about => run.about,
                memory => memory_chart(&series),
                costs => run.cost_table(),
                latency => run.comparison.latency_table(),
            }
        };
        let allocators = self.workloads.iter().take(1).flat_map(Run::allocators).enumerate();
        let sweeps = self.workloads.chunk_by(|one, other| one.name == other.name).filter(|runs| runs.len() > 1);
        let page = context! {
            version => env!("CARGO_PKG_VERSION"),
            headline => self.headline(),
            processors => self.processors,
            legend => allocators.map(|(index, it)| (&it.0.name, line_class(index))).collect::<Vec<_>>(),
            ranking => self.ranking_table(),
            scaling => sweeps.map(scaling_chart).collect::<Vec<_>>(),
            tables => [self.throughput_table(), self.memory_table()],
            runs => self.workloads.iter().map(detail).collect::<Vec<_>>(),
        };
        fill(include_str!("report.html"), page)
    }
}

/// `runs` are those of one workload.
fn scaling_chart(runs: &[Run]) -> Chart {
    let throughputs = runs.iter().flat_map(|run| &run.figures).filter_map(|it| Some(it.calls_per_second?.median));
    let x = Axis::categories(&runs.iter().map(|run| run.threads.to_string()).collect::<Vec<_>>(), 8);
    let y = Axis::linear(throughputs.fold(0.0, f64::max) * 1.05, 1000.0, count);
    let mut chart = Chart::new(&runs[0].name, "threads", HALF, x, y);
    for (index, entry) in runs[0].comparison.allocators.iter().enumerate() {
        let point = |(run, place): (&Run, u32)| Some((f64::from(place), run.figures[index].calls_per_second?.median));
        chart.draw(&line_class(index), &entry.name, runs.iter().zip(0..).filter_map(point));
    }
    chart
}
