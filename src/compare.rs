use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use clap::ValueHint::FilePath;
use lma_analysis::{Comparison, Entry, Program, Progress, Settings, Table};
use lma_fuzz::secrets;
use lma_replayer::candidate::Error::Blocked;
use lma_replayer::candidate::{Binding, registry};
use lma_replayer::{Options, Status};
use lmatrace::Output;

use crate::subject::{self, Recording};
use crate::{candidate, terminal};

/// Find out which allocator to ship
///
/// It records the program, replays that on each allocator, runs the program again under the leaders to confirm, and
/// prints a recommendation. Given a trace, it does the replays alone.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab compare --html report.html -- ./service --its-args\n  lma-lab compare app.lmat -a glibc -a ./libmine.so",
    override_usage = "lma-lab compare [OPTIONS] -- PROGRAM [ARGS]...\n       lma-lab compare [OPTIONS] TRACE"
)]
pub struct Args {
    #[command(flatten)]
    subject: subject::Args,
    /// A name, a shared library or a manifest; repeat it for each [default: every installed malloc]
    #[arg(short, long = "allocator", value_name = "CANDIDATE", value_hint = FilePath)]
    allocators: Vec<String>,
    /// Write a report that needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Run the program only once, to record it
    #[arg(long)]
    no_confirm: bool,
    /// How long to go on narrowing the intervals, for replays and again for real runs
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// How long the allocators idle before the memory that they gave back is read
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    idle: Duration,
    /// Write to no block, so that times and memory are the allocators' alone
    #[arg(long)]
    no_touch: bool,
    /// `static` builds the driver against each allocator with a C compiler, for direct calls
    #[arg(long, default_value_t, ignore_case = true, value_parser = terminal::one_of::<Binding>())]
    binding: Binding,
    #[command(flatten)]
    limits: candidate::Limits,
    /// Also print the tables of memory and latency
    #[arg(long)]
    details: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// How often the wait for a result looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(20);
/// After Ctrl-C, a short trace is still read to its end, so that there is a result to print.
const TICKS_FOR_FIRST_RESULT: u32 = 50;

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Whatever can be refused is refused before the program runs.
    let (entries, candidate_files) = entries(&args.allocators, args.binding)?;
    if args.subject.trace.is_none() {
        require_any(&entries)?;
    }
    args.subject.check_outputs(candidate_files, args.html.as_deref())?;
    let report = args.html.as_deref().map(|path| Output::create(path).with_context(|| terminal::about(path)));
    let report = report.transpose()?;

    let (is_cancelled, runs_again) = (&terminal::cancellation()?, !args.no_confirm);
    if runs_again && args.subject.trace.is_none() {
        terminal::tell(
            "the program runs once now to be recorded, and will run again, at least eight times under each leading \
             allocator; use --no-confirm for one that must run only once",
        );
    }
    let subject =
        args.subject.open(Recording { verb: "compare", options: Default::default(), runs_again, is_cancelled })?;
    let settings = Settings {
        options: args.limits.options(Options::default()),
        touches: !args.no_touch,
        is_detailed: true,
        patience: args.time,
        idle: args.idle,
        confirms: !args.no_confirm,
    };
    let outcome = compare(subject.trace.clone(), subject.program.clone(), entries, settings, is_cancelled);
    let mut comparison = outcome.with_context(|| terminal::about(&subject.named))?;
    comparison.caveats.extend(terminal::caveats(&comparison.workload.summary));
    comparison.withhold(secrets::is_secret, secrets::WITHHELD);

    let name = subject.named.file_name().unwrap_or_default().to_string_lossy();
    let saved = report.map_or(Ok(()), |mut report| {
        report.write_all(comparison.html(&name).as_bytes()).and_then(|()| report.commit())
    });
    if args.json {
        comparison.caveats.iter().for_each(terminal::tell);
        for entry in &comparison.allocators {
            entry.output.iter().for_each(|output| terminal::tell(format_args!("{} printed: {output}", entry.name)));
        }
        terminal::print_json(&comparison)?;
    } else {
        terminal::print(describe(tables(&comparison, args.details), &comparison))?;
    }
    saved.context("cannot write the report")?;
    Ok(comparison.exit_code().into())
}

/// Compares on another thread, so that Ctrl-C need not wait for a step that takes long. That thread's workers and real
/// runs end with this process.
fn compare(
    trace: PathBuf,
    program: Option<Arc<Program>>,
    entries: Vec<Entry>,
    settings: Settings,
    is_cancelled: &Arc<AtomicBool>,
) -> anyhow::Result<Comparison> {
    let (bar, latest) = (terminal::spinner(), Arc::new(Mutex::new(None)));
    bar.set_message("reading the trace");
    let listener = {
        let (bar, latest, is_cancelled) = (bar.clone(), latest.clone(), is_cancelled.clone());
        move |Progress { activity, so_far }: Progress<'_>| {
            bar.set_message(activity.to_owned());
            let mut latest = latest.lock().expect("nothing panics under it");
            // Ctrl-C also ends a real run, which must not count against its allocator.
            if !is_cancelled.load(Relaxed) || latest.is_none() {
                *latest = Some(so_far);
            }
            drop(latest);
            while is_cancelled.load(Relaxed) {
                thread::park();
            }
        }
    };
    let work = thread::spawn(move || lma_analysis::compare(&trace, program.as_deref(), entries, &settings, &listener));
    let mut ticks = 0;
    let outcome = loop {
        let is_finished = work.is_finished();
        if is_cancelled.load(Relaxed) {
            ticks += 1;
            match latest.lock().expect("nothing panics under it").take() {
                Some(so_far) => break Ok(so_far),
                None if is_finished || ticks > TICKS_FOR_FIRST_RESULT => {
                    break Err(Blocked("interrupted before anything was measured".into()).into());
                }
                None => {}
            }
        } else if is_finished {
            break work.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Into::into);
        }
        thread::sleep(TICK);
    };
    bar.finish_and_clear();
    outcome
}

/// Also gives the files that the candidates are made of.
pub fn entries(names: &[String], binding: Binding) -> anyhow::Result<(Vec<Entry>, Vec<PathBuf>)> {
    let mut resolved: Vec<_> = names.iter().map(|name| (name.as_str(), candidate::resolve(name))).collect();
    if resolved.is_empty() {
        resolved.extend(registry::mallocs().map(|entry| (entry.name, entry.candidate())));
        resolved.retain(|(_, it)| it.as_ref().inspect_err(|it| terminal::tell(it)).is_ok());
    }
    let files =
        |(name, it): &(&str, Result<_, _>)| it.as_ref().map_or(vec![name.into()], |it| candidate::files(name, it));
    let files = resolved.iter().flat_map(files).collect();
    let entry = |(name, it): (&str, Result<_, _>)| {
        Entry::new(name, it.and_then(|it| lma_replayer::Candidate::with_binding(it, binding)))
    };
    let entries = resolved.into_iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    Ok((entries, files))
}

/// For work that would be wasted if no candidate is installed.
pub fn require_any(entries: &[Entry]) -> anyhow::Result<()> {
    let reasons: Vec<_> = entries.iter().filter_map(|entry| entry.reason.as_deref()).collect();
    anyhow::ensure!(entries.iter().any(|entry| entry.status != Status::Blocked), Blocked(reasons.join("\n")));
    Ok(())
}

fn tables(comparison: &Comparison, details: bool) -> Vec<Table> {
    let mut tables = vec![comparison.replay_table()];
    tables.extend(comparison.real_table());
    tables.extend(comparison.collector_table());
    if details {
        tables.extend([comparison.memory_table(), comparison.latency_table()]);
    }
    tables
}

/// The tables, then the caveats and the recommendation.
pub fn describe(tables: Vec<Table>, comparison: &Comparison) -> String {
    let mut parts: Vec<_> = tables.into_iter().map(terminal::titled_table).collect();
    parts.extend(comparison.caveats.iter().map(|caveat| format!("Caveat: {caveat}")));
    match &comparison.recommendation {
        Some(advice) => {
            let confirmed = if advice.confirmed { ", as real runs confirm" } else { "" };
            parts.push(format!("Recommendation: {}{confirmed}.\n{}", advice.headline, advice.reasons.join("\n")));
            parts.extend(advice.apply_with_arguments.iter().map(|command| format!("    {command}")));
        }
        None if comparison.workload.is_collector => {}
        None => parts.push("No candidate can be recommended.".into()),
    }
    parts.join("\n\n")
}
