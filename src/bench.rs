use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueHint::FilePath;
use clap::builder::{PossibleValue, PossibleValuesParser};
use lma_analysis::bench::{BUILT_IN, Bench, Plan};
use lma_fuzz::secrets;
use lma_replayer::Options;
use lma_replayer::candidate::Binding;
use lmatrace::Output;

use crate::{candidate, compare, terminal};

/// Measure allocators on a standard set of workloads
///
/// Each workload runs at each number of threads. Given traces, it measures those instead, or beside the workloads that
/// --workload names.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lma-lab bench --html bench.html\n  \
                        lma-lab bench -a mine.toml -a mimalloc --threads 1,8 -w server app.lmat")]
pub struct Args {
    /// Traces of your own, each of which runs with the threads that it has
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// A name, a shared library or a manifest; repeat it for each [default: every installed malloc]
    #[arg(short, long = "allocator", value_name = "CANDIDATE", value_hint = FilePath)]
    allocators: Vec<String>,
    /// The built-in workloads to run [default: all, unless there are traces]
    #[arg(short, long = "workload", value_name = "NAME,...", value_delimiter = ',', value_parser = workload_names())]
    workloads: Vec<String>,
    /// The numbers of threads [default: 1, 2, a quarter of the processors, and all of them]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: Vec<u16>,
    /// How long to go on narrowing the intervals, for all runs together
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Calls a second on each thread, for the latency at a fixed rate [default: half of what the slowest can do]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Write a report that needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    limits: candidate::Limits,
    /// Also print each run's tail latency, page faults, system calls and counters
    #[arg(long)]
    details: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn workload_names() -> PossibleValuesParser {
    let names = BUILT_IN.iter().map(|it| PossibleValue::new(it.name).help(it.about));
    PossibleValuesParser::new(names.chain([PossibleValue::new("all")]))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Whatever can be refused is refused before the first run.
    let (entries, mut inputs) = compare::entries(&args.allocators, Binding::default())?;
    compare::require_any(&entries)?;
    for path in &args.traces {
        ensure!(path.is_file(), "{} is not a file", path.display());
        let summary =
            terminal::open_trace(path, Some("validating"))?.finish().with_context(|| terminal::about(path))?;
        ensure!(summary.calls > 0, "{} has no allocator call", path.display());
        terminal::warn_of_caveats(&summary);
    }
    inputs.extend(args.traces.iter().cloned());
    args.html.iter().try_for_each(|html| terminal::refuse_overwriting(&inputs, html))?;
    let report = args.html.as_deref().map(|path| Output::create(path).with_context(|| terminal::about(path)));
    let report = report.transpose()?;

    let (bar, is_cancelled) = (terminal::progress(0, ""), terminal::cancellation()?);
    let shown = bar.clone();
    let progress = move |name: &str, runs: usize| {
        shown.inc(u64::from(shown.length() != Some(0)));
        shown.set_length(runs as u64);
        shown.set_message(format!("{name:20}"));
    };
    let bench = lma_analysis::bench::bench(plan(&args), entries, progress, &|| is_cancelled.load(Relaxed));
    bar.finish_and_clear();
    let mut bench = bench?;
    bench.workloads.iter_mut().for_each(|run| run.comparison.withhold(secrets::is_secret, secrets::WITHHELD));

    let saved =
        report.map_or(Ok(()), |mut report| report.write_all(bench.html().as_bytes()).and_then(|()| report.commit()));
    if args.json {
        terminal::print_json(&bench)?;
    } else {
        terminal::print(describe(&bench, args.details))?;
    }
    saved.context("cannot write the report")?;
    Ok(bench.exit_code().into())
}

fn plan(args: &Args) -> Plan {
    let processors = std::thread::available_parallelism().map_or(1, usize::from).min(256);
    let mut threads: Vec<_> = args.threads.iter().map(|&count| count.into()).collect();
    if threads.is_empty() {
        threads = vec![1, 2, (processors / 4).max(1), processors];
    }
    threads.sort_unstable();
    threads.dedup();
    let wants_all = args.workloads.is_empty() && args.traces.is_empty();
    let is_wanted = |name: &str| wants_all || args.workloads.iter().any(|it| it == name || it == "all");
    Plan {
        workloads: BUILT_IN.into_iter().filter(|it| is_wanted(it.name)).collect(),
        threads,
        traces: args.traces.clone(),
        options: args.limits.options(Options::default()),
        time: args.time,
        rate: args.rate.map(f64::from),
    }
}

fn describe(bench: &Bench, details: bool) -> String {
    let costs = bench.workloads.iter().filter(|_| details);
    let costs = costs.map(|run| format!("{}: {}", run.title(), terminal::titled_table(run.cost_table())));
    let tables = [bench.throughput_table(), bench.memory_table(), bench.ranking_table()].map(terminal::titled_table);
    costs.chain(tables).chain([format!("{}.", bench.headline())]).collect::<Vec<_>>().join("\n\n")
}
