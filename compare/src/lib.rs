//! Answers "which allocator should I ship?".
//!
//! [`compare`] describes the trace (`workload`), checks and measures each candidate on it (`replays`), runs the real
//! `program` under the leaders (`confirm`) and draws a conclusion (`advice`). The terminal, JSON and [`html`] all show
//! the one [`Comparison`].

mod advice;
mod collectors;
mod confirm;
pub mod html;
mod interval;
mod preload;
mod program;
mod replays;
mod result;
mod runner;
mod tables;
pub mod units;
mod workload;

use std::path::Path;
use std::time::Duration;

use lma_replayer::Options;
use lmatrace::Reader;

pub use collectors::CollectorFigures;
pub use interval::Interval;
pub use program::Program;
pub use result::*;
pub use tables::Table;
pub use workload::Workload;

#[derive(Clone, Debug)]
pub struct Settings {
    pub options: Options,
    /// Write to each page of each block.
    pub touches: bool,
    /// Timed replays beyond the fewest that give an interval stop after this long, and so do real runs.
    pub patience: Duration,
    /// How long the allocators are left alone before their memory is read a last time.
    pub idle: Duration,
    /// Run the real program again, if there is one.
    pub confirms: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] lmatrace::Error),
    #[error("there is no allocator call to compare on")]
    NoCalls,
}

/// `trace` is a file, which is read many times. `progress` hears what is being done.
pub fn compare(
    trace: &Path,
    program: Option<&Program>,
    mut entries: Vec<Entry>,
    settings: &Settings,
    progress: &dyn Fn(&str),
) -> Result<Comparison, Error> {
    progress("reading the trace");
    let workload = Workload::of(Reader::open(trace)?)?;
    if workload.summary.calls == 0 {
        return Err(Error::NoCalls);
    }
    Entry::make_names_unique(&mut entries);
    let method = replays::Replays { trace, workload: &workload, settings, progress }.run(&mut entries)?;

    for entry in &mut entries {
        entry.collector = CollectorFigures::of(entry, workload.summary.calls);
    }

    let mut caveats = program.map(Program::caveats).unwrap_or_default();
    if let Some(program) = program.filter(|_| settings.confirms)
        && let Err(reason) = confirm::confirm(program, &mut entries, &workload, settings, progress)
    {
        caveats.push(format!("not confirmed by real runs: {reason}"));
    }
    let names = |figure: fn(&Entry) -> Option<Interval>| {
        let leaders = interval::leaders(entries.iter().filter(|entry| entry.is_contender()), figure);
        leaders.into_iter().map(|entry| entry.name.clone()).collect()
    };
    Ok(Comparison {
        recommendation: advice::recommend(&entries, &workload, program).filter(|_| !workload.is_collector),
        fastest: names(|entry| entry.seconds),
        leanest: names(Entry::peak_interval),
        allocators: entries,
        method,
        workload,
        caveats,
    })
}
