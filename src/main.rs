//! The command line: a file a command, with no logic of its own.

mod allocators;
mod bench;
mod campaign;
mod candidate;
mod cases;
mod compare;
mod completions;
mod convert;
mod corpus;
mod diff;
mod dump;
mod explain;
mod explore;
mod export;
mod fuzz;
mod graph;
mod import;
mod info;
mod init;
mod job;
mod man;
mod memory;
mod merge;
mod minimize;
mod misuse;
mod record;
mod repeat;
mod replay;
mod runs;
mod server;
mod slice;
mod subject;
mod terminal;
mod test;
mod tune;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const OVERVIEW: &str = "\
Examples:
  lma-lab explain -- ./service                 why is its memory so high?
  lma-lab compare -- ./service                 which allocator should I ship?
  lma-lab tune --for memory -- ./service       ...and with which settings?
  lma-lab diff old.lmat new.lmat               did this commit make it worse?
  lma-lab record -o app.lmat -- ./app          is that crash my code...
  lma-lab replay app.lmat -a jemalloc          ...or the allocator?
  lma-lab fuzz -a ./libmine.so                 what breaks my allocator or collector?
  lma-lab bench -a mine.toml -a mimalloc       how fast and how lean is it?
  lma-lab test -a mine.toml --campaign pr      may we merge?

Exit codes, except for record:
  0  done, and nothing was found
  1  an allocator is at fault, or diff found a regression
  2  wrong usage or bad input
  3  something could not run";

/// Record what a program asks of malloc, replay that on any allocator, and fuzz allocators and garbage collectors
#[derive(Parser)]
#[command(version, after_help = OVERVIEW)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what the lab does and why to standard error; twice, also every replay
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 900)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    Explain(explain::Args),
    Compare(compare::Args),
    Tune(tune::Args),
    Record(record::Args),
    Diff(diff::Args),
    Replay(replay::Args),
    Init(init::Args),
    Fuzz(fuzz::Args),
    Minimize(minimize::Args),
    Explore(explore::Args),
    Graph(graph::Args),
    Misuse(misuse::Args),
    Corpus(corpus::Args),
    Bench(bench::Args),
    Test(test::Args),
    Merge(merge::Args),
    Verify(verify::Args),
    Campaign(campaign::Args),
    Allocators(allocators::Args),
    Import(import::Args),
    Export(export::Args),
    Info(info::Args),
    Dump(dump::Args),
    Convert(convert::Args),
    Slice(slice::Args),
    Completions(completions::Args),
    Man(man::Args),
}

// What the lab starts itself as. These are apart, since completions would offer even a hidden command.
#[derive(Parser)]
enum Internal {
    #[command(name = lma_campaign::JOB_COMMAND)]
    Job(job::Args),
    #[command(name = lma_fuzz::engine::COMMAND)]
    Engine(fuzz::EngineArgs),
}

/// Wrong usage or bad input.
const BAD_INPUT: u8 = 2;
/// `record` leaves the low codes to the program, as `env` does.
const RECORD_FAILED: u8 = 125;

fn main() -> ExitCode {
    memory::keep_to_one_arena();
    let verb = std::env::args_os().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-")).unwrap_or_default();
    let failure = if verb == "record" { RECORD_FAILED } else { BAD_INPUT };
    memory::EXIT_CODE.store(failure, std::sync::atomic::Ordering::Relaxed);
    let outcome = match verb.to_str() {
        Some(verb) if Internal::has_subcommand(verb) => Internal::try_parse().map(serve),
        _ => Cli::try_parse().map(run),
    };
    match outcome {
        Ok(Ok(code)) => code,
        Ok(Err(error)) => {
            terminal::tell(format_args!("{error:#}"));
            match error.downcast_ref() {
                Some(lma_replayer::candidate::Error::Blocked(_)) => lma_replayer::Status::Blocked.exit_code().into(),
                _ => failure.into(),
            }
        }
        Err(usage) if usage.use_stderr() => {
            usage.print().ok();
            failure.into()
        }
        Err(help) => help.exit(),
    }
}

fn run(Cli { command, verbose }: Cli) -> anyhow::Result<ExitCode> {
    if verbose > 0 {
        let level = if verbose == 1 { tracing::Level::DEBUG } else { tracing::Level::TRACE };
        let log = tracing_subscriber::fmt().with_max_level(level).with_timer(tracing_subscriber::fmt::time::uptime());
        // Reporting that standard error cannot be written would panic.
        log.with_writer(std::io::stderr).log_internal_errors(false).init();
    }
    if let Command::Import(_) | Command::Export(_) | Command::Slice(_) | Command::Convert(_) | Command::Graph(_) =
        command
    {
        terminal::end_at_signal(|| true)?;
    }
    match command {
        Command::Explain(args) => explain::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Record(args) => record::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Init(args) => init::run(args),
        Command::Fuzz(args) => fuzz::run(args),
        Command::Minimize(args) => minimize::run(args),
        Command::Explore(args) => explore::run(args),
        Command::Graph(args) => graph::run(args),
        Command::Misuse(args) => misuse::run(args),
        Command::Corpus(args) => corpus::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Test(args) => test::run(args),
        Command::Merge(args) => merge::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Campaign(args) => campaign::run(args),
        Command::Allocators(args) => allocators::run(args),
        Command::Import(args) => import::run(args),
        Command::Export(args) => export::run(args).or_else(terminal::excuse_closed_pipe),
        Command::Info(args) => info::run(args),
        Command::Dump(args) => dump::run(args).or_else(terminal::excuse_closed_pipe),
        Command::Slice(args) => slice::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Man(args) => man::run(args),
    }
}

fn serve(command: Internal) -> anyhow::Result<ExitCode> {
    match command {
        Internal::Job(args) => job::run(args),
        Internal::Engine(args) => fuzz::serve(args),
    }
}
