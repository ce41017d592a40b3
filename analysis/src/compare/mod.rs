//! Answers "which allocator should I ship?".
//!
//! [`compare`] describes the trace (`workload`), finds the program's own allocator (`baseline`), checks and measures
//! each candidate (`replays`), runs the real `program` under the leaders (`confirm`) and draws a conclusion (`choice`,
//! `advice`). The terminal, JSON and the report all show the one [`Comparison`].

mod advice;
pub(crate) mod baseline;
mod choice;
mod collectors;
pub(crate) mod confirm;
mod environment;
pub(crate) mod preload;
pub(crate) mod replays;
mod report;
mod result;
mod settings;
pub(crate) mod tables;

use std::path::Path;

use lma_replayer::measure::PARTS;
use lmatrace::Reader;

use crate::extent;
use crate::interval;
use crate::program::Program;
use crate::workload::Workload;

pub(crate) use report::memory_chart;
pub use result::*;
pub use settings::Settings;
pub use tables::Table;
pub(crate) use tables::or_unavailable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] lmatrace::Error),
    #[error("there is no allocator call to compare on")]
    NoCalls,
}

/// The state of a comparison between two of its steps.
pub struct Progress<'a> {
    /// What is done next.
    pub activity: &'a str,
    /// The result if the user stops it here.
    pub so_far: Comparison,
}

/// `trace` is a file, which is read many times.
pub fn compare(
    trace: &Path,
    program: Option<&Program>,
    mut entries: Vec<Entry>,
    settings: &Settings,
    progress: &dyn Fn(Progress<'_>),
) -> Result<Comparison, Error> {
    let workload = Workload::of(Reader::open(trace)?)?;
    if workload.summary.calls == 0 {
        return Err(Error::NoCalls);
    }
    Entry::make_names_unique(&mut entries);
    let named = workload.allocator();
    baseline::mark(&mut entries, program, named);
    let resident = extent::resident(program, &workload, &settings.options);
    let environment = environment::allocator_settings(&entries, program.is_some());

    let conclude = |entries: &[Entry], method: &Method| {
        // Fewer rounds give figures to show, but no interval to rank by.
        let ranked = if method.repetitions >= PARTS { entries } else { &[] };
        let contenders = || ranked.iter().filter(|entry| entry.is_contender());
        let names = |leaders: Vec<&Entry>| leaders.into_iter().map(|entry| entry.name.clone()).collect();
        let baseline = entries.iter().find(|entry| entry.is_baseline && (program.is_some() || named.is_some()));
        Comparison {
            recommendation: advice::recommend(ranked, &workload, program).filter(|_| !workload.is_collector),
            baseline: baseline.map(|entry| entry.name.clone()).or(named.map(|name| name.to_string())),
            knows_resident: resident.is_some(),
            fastest: names(interval::leaders(contenders(), |entry| entry.seconds)),
            leanest: names(choice::leanest(contenders())),
            allocators: entries.to_vec(),
            method: method.clone(),
            environment: environment.clone(),
            workload: workload.clone(),
            interrupted: false,
            caveats: program.map(Program::caveats).unwrap_or_default(),
        }
    };
    let progress = |activity: &str, entries: &[Entry], method: &Method| {
        tracing::debug!("{activity}");
        progress(Progress { activity, so_far: conclude(entries, method).interrupt() });
    };

    let method = replays::Replays::new(trace, &workload, resident, settings, &progress).run(&mut entries)?;
    let obstacle = program.filter(|_| settings.confirms).and_then(|program| {
        let progress = &|activity: &str, entries: &[Entry]| progress(activity, entries, &method);
        confirm::Confirmation { program, workload: &workload, settings, progress }.run(&mut entries).err()
    });
    let mut comparison = conclude(&entries, &method);
    comparison.caveats.extend(obstacle.map(|reason| format!("not confirmed by real runs: {reason}")));
    if comparison.recommendation.is_none() && comparison.fastest.len() > 1 && !workload.is_collector {
        comparison.caveats.push(format!("{} tie, so the figures favour none", comparison.fastest.join(", ")));
    }
    Ok(comparison)
}
