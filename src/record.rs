use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use lma_analysis::{Invocation, RunError, Server};
use lma_recorder::{Error, Options, Stacks};
use lmatrace::Ending;

use crate::server;
use crate::terminal::{self, tell};

const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
/// Room for the envelope and a few events.
const SMALLEST_TRACE: ByteSize = ByteSize::kb(1);

/// Record a program's allocator calls
///
/// Example: lma-lab record -o app.lmat -- python3 script.py
///
/// Example: lma-lab record -o service.lmat --pid 1234 --time 30s --stacks sampled
///
/// It follows threads, children and daemons until they have all ended, and exits as the program did. It exits with 125
/// if it fails or refuses, 126 if the program cannot be run and 127 if it is not found.
///
/// With --pid it records a running process until Ctrl-C, a limit or the process's end, and exits with 0 or 125.
///
/// With --ready and --load it records a server until the load has ended, stops it, and exits with 0 or 125.
#[derive(clap::Args)]
pub struct Args {
    /// The trace to write
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// Record call sites: of all allocations, or of a sample by bytes that is cheap enough to leave on
    #[arg(long, value_name = "all|sampled")]
    stacks: Option<Stacks>,
    /// End the recording after this long (20s, 5m, 4h); the program runs on
    #[arg(long, visible_alias = "time", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// End the recording before the trace outgrows this size (500k, 100MB, 2GiB); the program runs on
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Order threads by a shared counter instead of the processor's clock: slower, for machines whose cores disagree
    #[arg(long)]
    shared_counter: bool,
    /// Attach to this running process instead of starting a program; it runs on afterwards
    #[arg(short, long, conflicts_with_all = ["command", "ready", "load"])]
    pid: Option<u32>,
    /// Attach even if the process has a seccomp filter, which kills it if it forbids a call of the recorder's
    #[arg(long, conflicts_with = "command")]
    despite_seccomp: bool,
    #[command(flatten)]
    server: server::Args,
    /// The program and its arguments
    #[arg(required_unless_present = "pid", trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { duration, max_size, shared_counter, despite_seccomp, stacks, .. } = args;
    let options = Options { duration, max_size, shared_counter, despite_seccomp, stacks };
    let running = args.pid.map(|pid| PathBuf::from(format!("/proc/{pid}/exe")));
    let mut inputs = running.map_or_else(|| terminal::program_files(&args.command), |program| vec![program]);
    inputs.extend(args.server.files());
    terminal::check_recording(&inputs, &args.output)?;
    if let Some(server) = args.server.server() {
        return record_server(args, server, options);
    }
    if let Some(pid) = args.pid {
        let ending = lma_recorder::record_running(pid, &args.output, &options, |note| tell(note))?;
        anyhow::ensure!(ending != Ending::CutShort, "the trace is incomplete");
        tell_size(&args.output);
        return Ok(ExitCode::SUCCESS);
    }
    let recording = match lma_recorder::record(&args.command, &args.output, &options, |note| tell(note)) {
        Err(Error::Start { program, source }) => {
            tell(format_args!("cannot run {}: {source}", program.display()));
            return Ok(if source.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into());
        }
        outcome => outcome?,
    };
    let status = recording.status;
    anyhow::ensure!(recording.ending != Ending::CutShort, "the trace is incomplete; the program ended with {status}");
    tell_size(&args.output);
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default() as u8))
}

fn record_server(args: Args, server: Server, options: Options) -> anyhow::Result<ExitCode> {
    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let invocation = Invocation {
        command: args.command,
        server: Some(server),
        scratch: scratch.path().into(),
        is_cancelled: terminal::cancellation()?,
    };
    match invocation.record(&args.output, options) {
        Err(RunError::Start { message, is_missing }) => {
            tell(message);
            return Ok(if is_missing { NOT_FOUND } else { CANNOT_RUN }.into());
        }
        is_whole => anyhow::ensure!(is_whole?, "the trace is incomplete"),
    }
    tell_size(&args.output);
    Ok(ExitCode::SUCCESS)
}

fn tell_size(trace: &Path) {
    if io::stderr().is_terminal()
        && let Ok(file) = trace.metadata()
    {
        tell(format_args!("wrote {} ({})", trace.display(), ByteSize(file.len())));
    }
}

fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse()? {
        size if size < SMALLEST_TRACE => Err(format!("a trace needs at least {} bytes", SMALLEST_TRACE.as_u64())),
        ByteSize(bytes) => Ok(bytes),
    }
}
