mod describe;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use clap::ValueHint::FilePath;
use lma_analysis::explain::{Error, Request};
use lma_recorder::Stacks;
use lma_replayer::Options;
use lma_replayer::candidate::Error::Blocked;
use lmatrace::{Ending, Output, ProcessId};

use crate::subject::{self, Recording};
use crate::{candidate, terminal};

/// Find out why memory is high, and which code is the cause
///
/// It records the program with its call sites, replays that at the program's pace, and splits resident memory into live,
/// rounding, stranded and cached bytes. It names the cause and the site behind it, and tries what might help.
///
/// For a program that never ends, press Ctrl-C when its memory is high, or give --ready and --load.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab explain --html report.html -- ./service --its-args\n  lma-lab explain --pid 1234 --time 5m\n  lma-lab explain app.lmat -a jemalloc",
    override_usage = "lma-lab explain [OPTIONS] -- PROGRAM [ARGS]...\n       lma-lab explain [OPTIONS] --pid PID\n       lma-lab explain [OPTIONS] TRACE",
    mut_arg("trace", |trace| trace.required_unless_present("pid"))
)]
pub struct Args {
    #[command(flatten)]
    subject: subject::Args,
    /// Attach to this running process, and explain what it allocates from now on; it runs on afterwards
    #[arg(short, long, conflicts_with_all = ["trace", "command", "ready", "load"])]
    pid: Option<u32>,
    /// How long to stay attached [default: until Ctrl-C]
    #[arg(long, visible_alias = "duration", value_name = "DURATION", requires = "pid", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Record the call sites of all allocations, or of a sample, which slows the program less
    #[arg(long, value_name = "all|sampled", default_value = "all", conflicts_with = "trace")]
    stacks: Stacks,
    /// A name, a shared library or a manifest [default: the allocator that the program ran on]
    #[arg(short, long, value_name = "CANDIDATE", value_hint = FilePath)]
    allocator: Option<String>,
    /// The number of a process in the trace [default: the one with most live bytes]
    #[arg(long, value_name = "NUMBER")]
    process: Option<ProcessId>,
    /// Write a report that needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    limits: candidate::Limits,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// How often the wait for a result looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(10);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Whatever can be refused is refused before the program runs.
    let allocator = args.allocator.as_deref().map(candidate::resolve).transpose()?;
    let named = args.allocator.iter().zip(&allocator).flat_map(|(name, it)| candidate::files(name, it));
    let running = args.pid.map(|pid| PathBuf::from(format!("/proc/{pid}/exe")));
    args.subject.check_outputs(named.chain(running).collect(), args.html.as_deref())?;
    let report = args.html.as_deref().map(|path| Output::create(path).with_context(|| terminal::about(path)));
    let report = report.transpose()?;

    let options = lma_recorder::Options { stacks: Some(args.stacks), duration: args.time, ..Default::default() };
    let attached = args.pid.map(|pid| args.subject.attach(pid, &options)).transpose()?;
    let is_cancelled = &terminal::cancellation()?;
    let recording = Recording { verb: "explain", options, runs_again: false, is_cancelled };
    let subject = attached.map_or_else(|| args.subject.open(recording), Ok)?;
    // Ctrl-C is how a recording of a service is ended.
    is_cancelled.store(false, Relaxed);

    let (bar, options) = (terminal::spinner(), args.limits.options(Options::default()));
    let (trace, program, listener) = (subject.trace.clone(), subject.program.clone(), bar.clone());
    // On another thread, so that Ctrl-C need not wait for a replay. Its workers end with this process.
    let work = std::thread::spawn(move || {
        let progress = &|activity: &str| {
            tracing::debug!("{activity}");
            listener.set_message(activity.to_owned());
        };
        let (trace, program, process) = (&*trace, program.as_deref(), args.process);
        lma_analysis::explain::explain(&Request { trace, program, allocator, process, options, progress })
    });
    while !work.is_finished() && !is_cancelled.load(Relaxed) {
        std::thread::sleep(TICK);
    }
    bar.finish_and_clear();
    anyhow::ensure!(!is_cancelled.load(Relaxed), Blocked("interrupted".into()));
    let (mut explanation, summary) = match work.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
        Ok(answer) => answer,
        Err(Error::Candidate(cause)) => return Err(cause.into()),
        Err(Error::Stopped(verdict)) => {
            terminal::tell(verdict.reason.as_deref().unwrap_or_default());
            return Ok(verdict.status.exit_code().into());
        }
        Err(cause) => return Err(cause).with_context(|| terminal::about(&subject.named)),
    };
    explanation.caveats.extend(subject.program.iter().flat_map(|program| program.caveats()));
    // A recording of a service is meant to stop while it runs.
    let ending = if summary.ending == Ending::TimeLimit { Ending::Complete } else { summary.ending };
    explanation.caveats.extend(terminal::caveats(&lmatrace::Summary { ending, ..summary }));

    let name = subject.named.file_name().unwrap_or_default().to_string_lossy();
    let saved = report.map_or(Ok(()), |mut report| {
        report.write_all(explanation.html(&name).as_bytes()).and_then(|()| report.commit())
    });
    if args.json {
        explanation.caveats.iter().for_each(terminal::tell);
        terminal::print_json(&explanation)?;
    } else {
        terminal::print(describe::all(&explanation))?;
    }
    saved.context("cannot write the report")?;
    Ok(ExitCode::SUCCESS)
}
