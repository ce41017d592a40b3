use std::process::ExitCode;

use lma_replayer::Status;

use crate::{candidate, cases};

/// Check that a hardened allocator detects double frees, invalid frees, overflows and writes after free
#[derive(clap::Args)]
#[command(after_help = "Example:\n  lma-lab misuse -a ./libhardened.so")]
pub struct Args {
    #[command(flatten)]
    candidate: candidate::Args,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cases = lma_fuzz::suite::run(&args.candidate.replayer()?, lma_fuzz::misuse::traces())?;
    cases::show(&cases, Status::ExpectedDetection, args.json)
}
