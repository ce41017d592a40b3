use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use lmatrace::{Checked, Form, ObjectId, Op, ProcessId, SideStreams, SiteId, StackFrame, ThreadId};

use crate::{convert, terminal};

/// Print a trace's events, in the text form that every command reads
#[derive(clap::Args)]
#[command(after_help = "Example:\n  lma-lab dump app.lmat | head")]
pub struct Args {
    /// A trace in binary or text form
    trace: PathBuf,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[serde_with::skip_serializing_none]
#[derive(serde::Serialize)]
struct Line<'a> {
    event: u64,
    process: ProcessId,
    thread: ThreadId,
    time_ns: Option<u64>,
    op: &'static str,
    object: Option<ObjectId>,
    generation: Option<u32>,
    size: Option<u64>,
    align: Option<u64>,
    failed: Option<bool>,
    after_thread: Option<ThreadId>,
    /// The text form of an event that the other fields do not describe.
    text: Option<String>,
    site: Option<SiteId>,
    frames: Option<Vec<&'a StackFrame>>,
    /// In a trace with sampled sites, how many allocated bytes this one stands for.
    weight: Option<f64>,
}

impl<'a> Line<'a> {
    fn new(Checked { event, number, generation, .. }: Checked, streams: &'a SideStreams) -> Self {
        let (op, site) = (event.op, streams.site(number));
        let has_more = matches!(
            op,
            Op::Fault { .. }
                | Op::Limit { .. }
                | Op::Preempt { .. }
                | Op::Abuse { .. }
                | Op::Begin { .. }
                | Op::Gap { .. }
                | Op::Misuse { .. }
                | Op::Write { .. }
                | Op::YieldHint { .. }
                | Op::Idle { .. }
                | Op::Destructor { .. }
                | Op::Call(_)
                | Op::Graph(_)
        );
        Self {
            event: number,
            process: event.process,
            thread: event.thread,
            time_ns: streams.time(event.process),
            op: op.name(),
            object: op.object(),
            generation: op.object().map(|_| generation),
            size: op.size(),
            align: op.align(),
            failed: op.failed().then_some(true),
            after_thread: event.after,
            text: has_more.then(|| op.to_string()),
            site,
            frames: site.map(|site| streams.frames(site).collect()),
            weight: site.and(op.size()).and_then(|size| streams.sampled_bytes(size)),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    terminal::refuse_overwriting(&[&args.trace], "/dev/stdout".as_ref())?;
    // A bar would be drawn between the lines, also those that a pager shows.
    let mut reader = terminal::open_trace(&args.trace, None)?;
    let summary = if args.json {
        let mut out = BufWriter::new(io::stdout().lock());
        while let Some(checked) = reader.read().with_context(|| terminal::about(&args.trace))? {
            serde_json::to_writer(&mut out, &Line::new(checked, reader.streams())).map_err(io::Error::from)?;
            out.write_all(b"\n")?;
        }
        out.flush()?;
        reader.finish()?
    } else {
        convert::copy(reader, &args.trace, io::stdout().lock(), Form::Text, |_| true)?
    };
    terminal::warn_of_caveats(&summary);
    Ok(ExitCode::SUCCESS)
}
