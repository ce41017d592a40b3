use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount, ProgressBar};
use lma_campaign::Run;
use lma_fuzz::coverage::Coverage;
use lma_fuzz::engine::{self, Engine};
use lma_fuzz::session::{self, Counts, Observer, Outcome, Plan};
use lma_fuzz::{Method, Reported};
use lma_replayer::Status;
use lma_replayer::candidate::Error;

use crate::{candidate, corpus, terminal};

/// Search for calls that break an allocator, and reduce each finding to a few
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab fuzz -a ./libmine.so\n  lma-lab fuzz -a mine.toml --against glibc --time 10m"
)]
pub struct Args {
    #[command(flatten)]
    candidate: candidate::Args,
    /// Run each trace on this allocator too, and compare the memory that they need
    #[arg(long, value_name = "CANDIDATE")]
    against: Option<String>,
    /// How long to search; reducing the last findings can take 20s more
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Seeds the engines [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many engines run at once [default: the number of processors]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// What chooses the inputs; afl needs the afl++ package
    #[arg(long, default_value = "libfuzzer", ignore_case = true, value_parser = terminal::one_of::<Engine>())]
    engine: Engine,
    /// Stop after this many distinct findings
    #[arg(long, value_name = "N", default_value = "30")]
    max_findings: NonZeroUsize,
    /// Generate no threads
    #[arg(long)]
    no_threads: bool,
    /// Inject no failures of mmap and its relatives
    #[arg(long)]
    no_faults: bool,
    /// Leave out these kinds of trace or ways to preempt, to measure what they alone find
    #[arg(long, value_name = "NAME", value_delimiter = ',', hide = true)]
    without: Vec<Method>,
    /// The folder for the findings
    #[arg(short, long, value_name = "DIR", default_value = corpus::OUT)]
    output: PathBuf,
    /// The corpus to start from and add to [default: corpus in the output folder]
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct EngineArgs {
    engine: Engine,
    scratch: PathBuf,
    seed: u32,
}

pub fn serve(args: EngineArgs) -> anyhow::Result<ExitCode> {
    engine::serve(args.engine, &args.scratch, args.seed).map(|()| ExitCode::SUCCESS)
}

struct Display {
    bar: ProgressBar,
    /// How many findings there are, and which one is being reduced.
    triage: Mutex<(usize, String)>,
    cancellation: Arc<AtomicBool>,
}

impl Observer for Display {
    fn progress(&self, counts: &Counts, edges: Option<(usize, usize)>, elapsed: Duration) {
        let (findings, reducing) = &*self.triage.lock().expect("nothing panics under it");
        self.bar.set_position(elapsed.as_secs());
        let edges = edges.map(|(reached, all)| format!("{reached}/{all} edges, ")).unwrap_or_default();
        self.bar.set_message(format!(
            "{} traces, {}/s, {edges}{findings} found{reducing}",
            HumanCount(counts.traces),
            HumanCount(counts.traces * 1000 / (elapsed.as_millis() as u64).max(1)),
        ));
    }

    fn reducing(&self, signature: Option<&lma_replayer::Signature>) {
        self.triage.lock().expect("nothing panics under it").1 =
            signature.map(|signature| format!(", reducing {signature:.24}")).unwrap_or_default();
    }

    fn found(&self, finding: &Reported) {
        self.triage.lock().expect("nothing panics under it").0 += 1;
        self.note(&format!(
            "after {}s: {} in {} call(s)",
            self.bar.elapsed().as_secs(),
            finding.signature,
            HumanCount(finding.calls)
        ));
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| terminal::tell(text));
    }

    fn is_cancelled(&self) -> bool {
        self.cancellation.load(Relaxed)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let seed = args.seed.unwrap_or_else(session::random_seed);
    let corpus = corpus::open_or_begin(args.corpus.unwrap_or_else(|| args.output.join("corpus")))?;
    [&args.output, corpus.root()].into_iter().try_for_each(Run::refuse_writing_into)?;
    let resolved = args.candidate.resolve().and_then(|candidate| {
        Ok((candidate, args.against.as_deref().map(|other| args.candidate.resolve_other(other)).transpose()?))
    });
    let undescribed = resolved.as_ref().map(|(candidate, _)| candidate.undescribed()).unwrap_or_default();
    let outcome = match resolved {
        Err(Error::Blocked(reason)) => Outcome::not_run(Status::Blocked, Some(reason), seed),
        Err(bad_input) => return Err(bad_input.into()),
        Ok((candidate, against)) => {
            let plan = Plan {
                candidate,
                against,
                options: args.candidate.options(session::default_options()),
                engine: args.engine,
                time: args.time,
                seed,
                jobs: args
                    .jobs
                    .map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from),
                max_findings: args.max_findings.get(),
                threads: !args.no_threads,
                faults: !args.no_faults,
                without: args.without,
                corpus,
                out: args.output,
            };
            let bar = terminal::progress(args.time.as_secs(), "starting");
            session::run(&plan, &Display { bar, triage: Mutex::default(), cancellation: terminal::cancellation()? })?
        }
    };
    if args.json {
        let mut json = serde_json::to_value(&outcome)?;
        json["undescribed"] = undescribed.into();
        terminal::print_json(&json)?
    } else {
        terminal::print(describe(&outcome))?;
        candidate::not_described(outcome.status, &undescribed).into_iter().try_for_each(terminal::print)?
    }
    Ok(outcome.status.exit_code().into())
}

pub fn describe_finding(finding: &Reported) -> String {
    let Reported { allocator, calls, reproduced, runs, .. } = finding;
    let against = finding.against.map(|status| format!("; the other allocator gives {status}")).unwrap_or_default();
    let also: String = finding.also_seen_as.iter().map(|other| format!("  also seen as {other}\n")).collect();
    let [trace, program, report] = [&finding.trace, &finding.reproducer, &finding.report].map(|path| path.display());
    let test: String = finding.rust_test.iter().map(|path| format!("  test:     {}\n", path.display())).collect();
    let briefly = finding.briefly();
    format!(
        "{allocator}: {briefly}\n{also}  {calls} call(s), reproduced in {reproduced} of {runs} fresh processes{against}\n  \
         trace:    {trace}\n  program:  {program}\n{test}  report:   {report}\n"
    )
}

fn describe_coverage(Coverage { edges, edges_reached, unreached_functions }: &Coverage) -> String {
    let [reached, all] = [edges_reached, edges].map(|&count| HumanCount(count as u64));
    let heading = if unreached_functions.is_empty() { "" } else { "; the largest functions never reached:" };
    let rows =
        unreached_functions.iter().map(|it| format!("\n  {:>5} edges  {}", it.edges, it.function.escape_debug()));
    format!("{reached} of {all} edges reached{heading}{}", rows.collect::<String>())
}

fn describe(outcome: &Outcome) -> String {
    let mut lines: Vec<_> = outcome.findings.iter().map(describe_finding).collect();
    lines.extend(outcome.costs.iter().map(|cost| {
        let (allocator, bytes, trace) = (&cost.allocator, HumanBytes(cost.peak_bytes), cost.trace.display());
        let what = match cost.against_peak_bytes.map(HumanBytes) {
            Some(theirs) => format!("needs {bytes} where the other needs {theirs}"),
            None => format!("grows by {bytes} under a steady cycle, and levels off or hands that out again"),
        };
        format!("a cost, not a fault: {allocator} {what}: {trace}")
    }));
    lines.extend(outcome.unconfirmed.iter().map(|miss| {
        format!(
            "seen but never reproduced, so not counted: {} on {}: {}",
            miss.signature,
            miss.allocator,
            miss.trace.display()
        )
    }));
    let Counts { traces, calls, threaded_traces, controlled_traces, faults_fired, inconclusive, .. } = outcome.counts;
    lines.push(format!("{}: {}", outcome.status, outcome.reason.as_deref().unwrap_or("nothing found")));
    if traces > 0 {
        let [traces, calls, threaded, controlled, faults] =
            [traces, calls, threaded_traces, controlled_traces, faults_fired].map(HumanCount);
        let (rate, Outcome { seconds, seed, .. }) = (HumanCount(outcome.traces_per_second.round() as u64), outcome);
        lines.push(format!("{calls} calls in {traces} traces, {rate} traces a second, {seconds:.0}s, seed {seed}"));
        lines.push(format!(
            "{threaded} traces had threads, {controlled} of them under the controlled scheduler; {faults} faults fired"
        ));
        lines.extend(outcome.coverage.as_ref().map(describe_coverage));
    }
    if inconclusive > 0 {
        lines.push(format!("{} trace(s) ended without a verdict", HumanCount(inconclusive)));
    }
    lines.join("\n")
}
