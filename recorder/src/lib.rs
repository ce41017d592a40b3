//! Records what an unmodified program asks of its allocator.
//!
//! The program runs with the library in `hook/` preloaded, which writes each call to shared memory (`protocol`,
//! `memory`). This crate is the launcher. It starts the program and watches its processes (`program`, `signals`,
//! `relay`) or brings the hook into a running one (`attach`). It reads the rings in rounds (`collector`, `image`,
//! `ring`), follows each exec (`launches`, `inspect`), plans for allocators inside executables (`built_in`, `plan`),
//! and writes the trace (`sink`). Beside the events go their times (`timeline`), resident memory (`observed`) and call
//! sites (`sites`, `modules`, `unwind_table`).
//!
//! An image is a process from one fork or exec to the next exec or its end. A launch is an exec or a spawn.

mod allocators;
mod attach;
mod built_in;
mod collector;
mod image;
mod inspect;
mod launches;
mod memory;
mod modules;
mod note;
mod observed;
mod options;
#[allow(dead_code, reason = "the hook uses the rest")]
mod plan;
mod program;
#[allow(dead_code, reason = "the hook uses the rest")]
mod protocol;
mod relay;
mod ring;
mod signals;
mod sink;
mod sites;
mod timeline;
mod unwind_table;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use lmatrace::{Ending, GapCause, Mark};

pub use crate::allocators::{Allocators, allocator_name};
pub use crate::attach::Refusal;
use crate::attach::Target;
use crate::collector::Collector;
use crate::inspect::Obstacle;
use crate::launches::Launches;
use crate::memory::SharedMemory;
pub use crate::note::Note;
pub use crate::observed::is_recorded;
pub use crate::options::{Options, Stacks};
pub use crate::plan::BUILT_IN;
use crate::program::Program;
pub use crate::program::locate;
use crate::protocol::FIRST_LAUNCH_ID;
use crate::sink::Sink;
use crate::timeline::Timeline;

/// The most of a recording that is lost if the launcher is killed.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// How long the launcher sleeps when the program does not call for it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Recording {
    /// How the first process ended.
    pub status: ExitStatus,
    /// From the start of the first process to its end.
    pub wall_time: Duration,
    /// `CutShort` if the trace could not be written to its end.
    pub ending: Ending,
    pub notes: Vec<Note>,
    pub allocators: Allocators,
}

/// Why nothing was recorded. An existing output file is as it was.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {}", program.display())]
    Start { program: OsString, source: io::Error },
    #[error("cannot record {}: {}", program.display(), note::explain(*cause))]
    Refused { program: PathBuf, cause: GapCause },
    #[error("cannot attach to process {pid}: {refusal}")]
    Attach { pid: u32, refusal: Refusal },
    #[error("cannot write {}", path.display())]
    Output { path: PathBuf, source: io::Error },
    #[error("cannot set up the memory that is shared with the program")]
    Setup(#[source] io::Error),
}

/// Runs `command`, a program and its arguments, and records it and its descendants until they have all ended.
///
/// `on_note` hears of each note as it arises. While this runs it handles the signals that it passes on and reaps every
/// child of the calling process, so there can be one recording at a time and no other child to wait for.
pub fn record(
    command: &[OsString],
    output: &Path,
    options: &Options,
    on_note: impl FnMut(&Note),
) -> Result<Recording, Error> {
    record_until(command, output, options, on_note, || false)
}

/// Like [`record`], but the trace is also complete as soon as `is_over` says so, and the program then runs on.
///
/// `is_over` is first called when the program has started, and is dropped when the trace has been written.
pub fn record_until(
    command: &[OsString],
    output: &Path,
    options: &Options,
    mut on_note: impl FnMut(&Note),
    mut is_over: impl FnMut() -> bool,
) -> Result<Recording, Error> {
    let name = command.first().cloned().unwrap_or_default();
    let path = program::locate(&name).unwrap_or_default();
    let signals = signals::Handlers::install();
    let memory = SharedMemory::create(options).map_err(Error::Setup)?;
    let mut launches = Launches::new(&memory);
    if let Some(cause) = launches.expect(FIRST_LAUNCH_ID, None, &path).and_then(Obstacle::refusal) {
        return Err(Error::Refused { program: path, cause });
    }

    let sink = create_sink(output, options)?;
    let mut program = Program::start(command, &memory.hook_path, FIRST_LAUNCH_ID, &signals)
        .map_err(|source| Error::Start { program: name, source })?;

    let mut notes = Vec::new();
    let report = |note| {
        on_note(&note);
        notes.push(note);
    };
    let timeline = Timeline::new(&memory);
    let end = || {
        if is_over() {
            Some(End { ending: Ending::Complete, is_cut_off: true })
        } else if !program.is_running() {
            Some(End::NATURAL)
        } else {
            program.is_given_up().then_some(End::ON_REQUEST)
        }
    };
    let (ending, allocators, _) = drain(Collector::new(&timeline, launches), sink, options, report, end);
    drop(is_over);
    let (status, wall_time) = program.wait();
    Ok(Recording { status, wall_time, ending, notes, allocators })
}

/// Records a process that is already running, with the children that it starts from now on, until it ends, a limit is
/// reached or a signal such as SIGINT comes. Returns how the trace ends. The process runs on in any case.
pub fn record_running(
    pid: u32,
    output: &Path,
    options: &Options,
    mut on_note: impl FnMut(&Note),
) -> Result<Ending, Error> {
    let refused = |refusal| Error::Attach { pid, refusal };
    let target = Target::find(pid).map_err(refused)?;
    let signals = signals::Handlers::install();
    let sink = create_sink(output, options)?;
    let (memory, obstacle) = attach::attach(&target, options).map_err(refused)?;
    if let children @ 1.. = target.children() {
        on_note(&Note::EarlierChildren(children));
    }
    on_note(&Note::Attached { name: target.name, pid: target.pid });

    let mut launches = Launches::new(&memory);
    let is_unseen = launches.inspector.has_unseen_allocator(target.pid as i32, None);
    let obstacle = if is_unseen { Some(Obstacle::PartlyHidden) } else { obstacle };
    launches.expect_running(FIRST_LAUNCH_ID, target.name, obstacle);
    let timeline = Timeline::new(&memory);
    let mut collector = Collector::new(&timeline, launches);
    collector.knows_pids = target.shares_namespace("pid");
    let end = || {
        if !target.has_ended() {
            return signals.is_stop_requested().then_some(End::ON_REQUEST);
        }
        let has_living_children = memory.slots().iter().any(|slot| slot.thread.is_held());
        Some(if has_living_children { End::ON_REQUEST } else { End::NATURAL })
    };
    let (ending, _, time_needed) = drain(collector, sink, options, |note| on_note(&note), end);
    std::thread::sleep(time_needed);
    Ok(ending)
}

fn create_sink(output: &Path, options: &Options) -> Result<Sink, Error> {
    Sink::create(output, options.max_size).map_err(|source| Error::Output { path: output.into(), source })
}

/// How a recording ends.
struct End {
    ending: Ending,
    /// Whether the program runs on.
    is_cut_off: bool,
}

impl End {
    const NATURAL: Self = Self { ending: Ending::Complete, is_cut_off: false };
    const ON_REQUEST: Self = Self { ending: Ending::TimeLimit, is_cut_off: true };
}

/// Reads the rings until a limit is reached or `end` gives an end.
/// Returns how the trace ends, each process's allocator, and how long the hook's file is still needed.
fn drain(
    mut collector: Collector,
    mut sink: Sink,
    options: &Options,
    mut report: impl FnMut(Note),
    mut end: impl FnMut() -> Option<End>,
) -> (Ending, Allocators, Duration) {
    sink.commit();
    if let bytes @ 2.. = options.sample_bytes() {
        sink.mark(&Mark::Sampling { bytes });
    }
    let (memory, timeline) = (collector.memory, collector.timeline);
    let (started, mut flushed) = (Instant::now(), Instant::now());
    let End { ending, is_cut_off } = timeline.tick_during(|| {
        loop {
            memory.arm_doorbell();
            if let Some(end) = end() {
                break end;
            } else if options.duration.is_some_and(|duration| started.elapsed() >= duration) {
                break End::ON_REQUEST;
            } else if sink.is_closed() || memory.is_abandoned() {
                // The sink, or a gap in the trace, tells what happened.
                break End { ending: Ending::Complete, is_cut_off: true };
            }
            let is_behind = collector.collect(&mut sink);
            sink.take_notes().for_each(&mut report);
            if flushed.elapsed() >= FLUSH_INTERVAL {
                collector.flush(&mut sink);
                flushed = Instant::now();
            }
            if !is_behind {
                memory.wait_for_doorbell(POLL_INTERVAL);
            }
        }
    });
    let time_needed = collector.finish(&mut sink, is_cut_off);
    let allocators = std::mem::take(&mut sink.allocators);
    let (ending, last_notes) = sink.finish(ending);
    last_notes.into_iter().for_each(&mut report);
    (ending, allocators, time_needed)
}
