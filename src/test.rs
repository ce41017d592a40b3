use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use clap::ValueHint::FilePath;
use indicatif::ProgressBar;
use lma_campaign::{Campaign, CaseResult, Draft, Executor, Manifest, Progress, Run, Summary, shard};
use lma_replayer::Status;
use lma_replayer::candidate::Error;

use crate::{candidate, runs, terminal};

/// Run everything that applies to an allocator, and end with one verdict and its evidence
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lma-lab test -a mine.toml --campaign nightly\n  \
                        lma-lab test -a new.toml --against old.toml\n  lma-lab test -a mine.toml --campaign nightly --shard 2/4")]
pub struct Args {
    /// A name from `lma-lab allocators`, a shared library, or a manifest (.toml)
    #[arg(short, long, value_name = "CANDIDATE", value_hint = FilePath, required_unless_present = "resume")]
    allocator: Option<String>,
    /// An earlier build: adds differential cases, and cases that fail if this one is clearly slower or larger
    #[arg(long, value_name = "CANDIDATE", value_hint = FilePath)]
    against: Option<String>,
    /// pr, nightly, weekly, release, all-applicable, or a file such as `lma-lab campaign nightly` prints
    #[arg(long, value_name = "NAME", value_hint = FilePath, default_value = "pr")]
    campaign: String,
    /// Only show the plan
    #[arg(long)]
    plan: bool,
    /// The budget of the whole run, in place of the campaign's times; each shard may take this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Seeds the searches [default: the campaign's, or else one that changes each day]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run only shard I of N, from 1, for `merge` to join with the others
    #[arg(long, value_name = "I/N", value_parser = parse_shard)]
    shard: Option<(u32, u32)>,
    /// Run all of N shards side by side, and join them [default: 1, and 4 on Slurm]
    #[arg(long, value_name = "N", conflicts_with = "shard")]
    shards: Option<u32>,
    /// Where the shards run
    #[arg(long, default_value_t, ignore_case = true, value_parser = terminal::one_of::<Executor>())]
    executor: Executor,
    /// How many fuzzing engines each shard runs [default: its share of the processors, and 1 on Slurm]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Run only what is missing from this run, given by its folder or id
    #[arg(long, value_name = "RUN", conflicts_with_all = [
        "allocator", "against", "campaign", "plan", "time", "seed", "shard", "shards", "output", "corpus", "baseline", "Limits"
    ])]
    resume: Option<PathBuf>,
    #[command(flatten)]
    limits: candidate::Limits,
    #[command(flatten)]
    places: runs::Places,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_shard(text: &str) -> anyhow::Result<(u32, u32)> {
    let (number, shards) = text.split_once('/').context("it looks like 2/4")?;
    Ok((number.trim().parse()?, shards.trim().parse()?))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let not_run = |status, reason| runs::show(None, Summary::not_run(status, reason), args.json);
    if let Some(run) = &args.resume {
        return execute(&Run::find(run)?.unchanged()?, &args);
    }
    let campaign = Campaign::resolve(&args.campaign, args.time)?;
    let usual_shards = if args.executor == Executor::Slurm { 4 } else { 1 };
    let (only, shards) = args.shard.unzip();
    let shards = shards.or(args.shards).unwrap_or(usual_shards);
    shard::validate(shards, only)?;
    let surroundings = args.places.surroundings()?;
    let options = args.limits.options(lma_fuzz::session::default_options());
    let resolve = |name: &str| candidate::resolve(name).map(|it| lma_replayer::prepared(it, &options));
    let resolved = resolve(args.allocator.as_deref().unwrap_or_default())
        .and_then(|candidate| Ok((candidate, args.against.as_deref().map(resolve).transpose()?)));
    let (candidate, against) = match resolved {
        Err(Error::Blocked(reason)) => return not_run(Status::Blocked, reason),
        resolved => resolved?,
    };
    let draft = Draft::new(&campaign, &candidate, against.as_ref(), &surroundings.corpus, args.seed)?;
    if args.plan {
        return runs::show(None, shard::preview(&draft.plan, shards, only), args.json);
    }
    if let Some(obstacle) = args.executor.obstacle() {
        return not_run(Status::Blocked, obstacle);
    }
    let manifest = Manifest::new(candidate, against, options, shards, only)?;
    match Run::create(draft, manifest, &surroundings) {
        Ok(run) => execute(&run, &args),
        Err(cause) => not_run(Status::Incomplete, format!("{cause:#}")),
    }
}

fn execute(run: &Run, args: &Args) -> anyhow::Result<ExitCode> {
    terminal::tell(format_args!("the evidence is in {}", run.root.display()));
    let display = Display { bar: terminal::progress(0, "building"), cancellation: terminal::cancellation()? };
    let executed = args.executor.execute(run, args.jobs.map(usize::from), &display);
    drop(display);
    runs::conclude(run, executed, args.json)
}

struct Display {
    bar: ProgressBar,
    cancellation: Arc<AtomicBool>,
}

impl Progress for Display {
    fn begin(&self, pending_cases: usize) {
        self.bar.set_length(pending_cases as u64);
    }

    fn finished(&self, result: &CaseResult) {
        self.bar.inc(1);
        self.bar.set_message(format!("{:40.40}", result.id));
        if result.is_fault() {
            self.note(&format!("{} {}: {}", result.verdict.status, result.id, result.remark()));
        }
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| terminal::tell(text));
    }

    fn is_cancelled(&self) -> bool {
        self.cancellation.load(Relaxed)
    }
}
