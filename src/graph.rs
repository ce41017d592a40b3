use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::HumanCount;
use lma_fuzz::Shape;

use crate::{candidate, terminal};

/// Write a trace that builds an object graph, to replay, explore or compare garbage collectors on
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab graph chain --size 1000000 -a lua -o chain.lmat\n  lma-lab graph random -a lua -a boehm -o both.lmat"
)]
pub struct Args {
    /// What the graph looks like
    #[arg(value_parser = PossibleValuesParser::new(Shape::NAMES).try_map(|name| name.parse::<Shape>()))]
    shape: Shape,
    /// A collector that must be able to run it; repeat it for each
    #[arg(short, long = "allocator", value_name = "CANDIDATE", required = true)]
    allocators: Vec<String>,
    /// About how many objects or edits
    #[arg(long, value_name = "N", default_value = "20000", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    size: u32,
    /// The same seed gives the same trace
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Text if the name ends in .txt, else binary
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let candidates = args.allocators.iter().map(|name| candidate::resolve(name)).collect::<Result<Vec<_>, _>>()?;
    let inputs = args.allocators.iter().zip(&candidates).flat_map(|(name, it)| candidate::files(name, it));
    terminal::check_trace_output(&inputs.collect::<Vec<_>>(), &args.output)?;
    let contract = candidates.into_iter().map(|it| it.contract).reduce(lma_replayer::Contract::common_with);
    let promises = contract.and_then(|it| it.collector).context("each candidate must be a garbage collector")?;
    let spinner = terminal::spinner().with_message("building the graph");
    let trace = lma_fuzz::workload(&promises, args.shape, args.size as usize, args.seed);
    trace.save(&args.output).with_context(|| terminal::about(&args.output))?;
    drop(spinner);
    if args.json {
        terminal::print_json(&serde_json::json!({ "calls": trace.calls(), "trace": args.output.to_string_lossy() }))?;
    } else {
        terminal::print(format!("{} calls in {}", HumanCount(trace.calls()), args.output.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
