use std::io::{BufWriter, IntoInnerError};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use lma_analysis::export::{Export, Format, Weight};
use lmatrace::Output;

use crate::terminal;

/// Write a trace's figures for pprof, a flame graph, Perfetto or a spreadsheet
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lma-lab export app.lmat --format pprof -o heap.pb.gz\n  \
                        lma-lab export app.lmat --format folded -o /dev/stdout | flamegraph.pl > heap.svg")]
pub struct Args {
    /// A trace in binary or text form
    trace: PathBuf,
    /// `perfetto` has memory over time, and the others have figures for each call site
    #[arg(long, ignore_case = true, value_parser = terminal::one_of::<Format>())]
    format: Format,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// For folded stacks: the bytes live at the peak or the end, the bytes allocated, or the calls [default: peak]
    #[arg(long, ignore_case = true, value_parser = terminal::one_of::<Weight>())]
    weight: Option<Weight>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.weight.is_none() || args.format == Format::Folded,
        "--weight is only for folded stacks; the other formats hold all their figures"
    );
    terminal::refuse_overwriting(&[&args.trace], &args.output)?;
    let trace = terminal::open_trace(&args.trace, Some("reading"))?;
    let mut out = BufWriter::new(Output::create(&args.output).with_context(|| terminal::about(&args.output))?);
    let export = Export::read(trace, args.format).with_context(|| terminal::about(&args.trace))?;
    let summary = export.summary();
    terminal::warn_of_caveats(summary);
    if !summary.has_sites {
        terminal::tell("the trace has no call sites; `record --stacks all` or `--stacks sampled` adds them");
    }
    if summary.duration_ns.is_none() && args.format == Format::Perfetto {
        terminal::tell("the trace has no times, so each event is shown as one microsecond");
    }
    let written = export.write(args.weight.unwrap_or_default(), &mut out);
    let saved = written.and_then(|()| out.into_inner().map_err(IntoInnerError::into_error)?.commit());
    saved.with_context(|| terminal::about(&args.output))?;
    Ok(ExitCode::SUCCESS)
}
