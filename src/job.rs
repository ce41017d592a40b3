use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use lma_campaign::{Run, shard};

use crate::{runs, terminal};

/// What a campaign's executor starts: one shard, or with none the end of the run.
#[derive(clap::Args)]
pub struct Args {
    run: PathBuf,
    #[arg(long)]
    shard: Option<u32>,
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let run = Run::open(&args.run)?;
    let Some(number) = args.shard else { return runs::conclude(&run, Ok(()), false) };
    let cancellation = terminal::cancellation()?;
    shard::run(&run, number, args.jobs.get(), &|| cancellation.load(Relaxed)).map(|()| ExitCode::SUCCESS)
}
