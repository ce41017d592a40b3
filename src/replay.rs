use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use indicatif::HumanCount;
use lma_replayer::candidate::{Audit, Binding, Error};
use lma_replayer::{Options, Replayer, Status, Verdict};
use lmatrace::{Concurrency, Ending, ObjectId, Profile, Trace};

use crate::{candidate, repeat, terminal};

/// Replay a trace on an allocator, and check every answer
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lma-lab replay app.lmat -a jemalloc\n  lma-lab replay app.lmat -a ./libmine.so")]
#[command(mut_arg("allocator", |it| it.required(false).required_unless_present("run").default_value("").hide_default_value(true)))]
pub struct Args {
    /// A trace in binary or text form
    #[arg(required_unless_present = "run")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    candidate: candidate::Args,
    /// `static` builds the driver against the allocator with a C compiler, for direct calls
    #[arg(long, default_value_t, ignore_case = true, value_parser = terminal::one_of::<Binding>())]
    binding: Binding,
    /// For a collector: say what keeps these objects alive at the end, or else the largest, as in --why-alive=o3,o7
    #[arg(long, value_name = "OBJECTS", num_args = 0.., require_equals = true, value_delimiter = ',', value_parser = object, requires = "trace")]
    why_alive: Option<Vec<ObjectId>>,
    #[command(flatten)]
    evidence: repeat::Args,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn object(text: &str) -> Result<ObjectId, &'static str> {
    text.strip_prefix('o').unwrap_or(text).parse().map_err(|_| "an object is written like o3")
}

#[derive(serde::Serialize)]
struct Outcome {
    #[serde(flatten)]
    verdict: Verdict,
    binding: Binding,
    audit: Option<Audit>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Some(trace) = &args.trace else {
        let (name, verdict) = args.evidence.repeat(&args.candidate.allocator)?;
        return show(&args, &name, verdict, None);
    };
    let mut reader = terminal::open_trace(trace, Some("replaying"))?;
    let header = reader.header().clone();
    anyhow::ensure!(
        args.why_alive.is_none() || header.profile == Profile::Collector,
        "--why-alive needs a collector's trace"
    );
    let options = args.candidate.options(Options { why_alive: args.why_alive.clone(), ..Options::default() });
    let candidate = args.candidate.resolve().and_then(|candidate| candidate.with_binding(args.binding));
    let audit = candidate.as_ref().ok().and_then(|candidate| Some(candidate.driver.as_ref()?.audit));
    let (name, mut verdict) = match candidate {
        Ok(candidate) => {
            let name = candidate.name.clone();
            let replayer = Replayer::new(candidate, options);
            let mut verdict =
                replayer.replay_events(&header, reader.events()).with_context(|| terminal::about(trace))?.verdict;
            let again = verdict.refused_after_recovery.or(verdict.unexplained_null).filter(|_| trace.is_file());
            let mut again = again.map(|_| terminal::open_trace(trace, Some("judging a refusal"))).transpose()?;
            replayer.judge_refusals(
                &mut verdict,
                &header,
                again.iter_mut().flat_map(|it| it.events().map_while(Result::ok)),
                replayer.options(),
            );
            let is_controlled = header.schedule() == Concurrency::Controlled && trace.is_file();
            if let Some(finding) = verdict.finding.as_mut().filter(|_| is_controlled) {
                let (whole, _) =
                    Trace::read(terminal::open_trace(trace, None)?).with_context(|| terminal::about(trace))?;
                replayer.add_race(&whole, finding);
            }
            (name, verdict)
        }
        Err(Error::Blocked(reason)) => (args.candidate.allocator.clone(), Verdict::new(Status::Blocked, Some(reason))),
        Err(bad_input) => return Err(bad_input.into()),
    };
    // Also after a finding: an invalid trace is never one against an allocator.
    let summary = reader.finish().with_context(|| terminal::about(trace))?;
    terminal::warn_of_caveats(&summary);
    if verdict.status == Status::Pass && summary.ending == Ending::CutShort {
        verdict.status = Status::Incomplete;
        verdict.reason = Some("nothing was found, but the trace is cut short".into());
    }
    // A pipe cannot be read a second time.
    if let Some(finding) = verdict.finding.as_mut().filter(|_| trace.is_file()) {
        finding.add_history(terminal::open_trace(trace, Some("explaining"))?.events().map_while(Result::ok));
    }
    show(&args, &name, verdict, audit)
}

fn show(args: &Args, name: &str, verdict: Verdict, audit: Option<Audit>) -> anyhow::Result<ExitCode> {
    let code = verdict.status.exit_code();
    if args.json {
        terminal::print_json(&Outcome { verdict, binding: args.binding, audit })?;
    } else {
        terminal::print(describe(name, &verdict))?;
        audit.map_or(Ok(()), |audit| terminal::print(format!("static binding: {audit}")))?;
    }
    Ok(code.into())
}

fn describe(name: &str, verdict: &Verdict) -> String {
    let outcome = match (&verdict.finding, &verdict.reason) {
        (Some(finding), _) => finding.to_string(),
        (None, Some(reason)) => reason.clone(),
        (None, None) => format!("{} calls checked", HumanCount(verdict.calls)),
    };
    let mut lines = vec![format!("{} {name}: {outcome}", verdict.status)];
    if verdict.refused > 0 {
        lines.push(format!("it refused {} request(s) that succeeded in the trace", HumanCount(verdict.refused)));
    }
    if verdict.sampled > 0 {
        lines.push(format!(
            "{} large block(s) were checked in samples; --full checks every byte",
            HumanCount(verdict.sampled)
        ));
    }
    if let Some(bytes) = verdict.bounded_growth_bytes {
        lines.push(format!(
            "a steady cycle grew the heap by {} MiB, which is no leak: it levelled off or was handed out again",
            bytes >> 20
        ));
    }
    lines.extend(verdict.collector.iter().map(ToString::to_string));
    if !verdict.emulated.is_empty() {
        lines.push(format!("emulated by the lab: {}", verdict.emulated.join(", ")));
    }
    if let Some(output) = verdict.output.as_ref().filter(|_| verdict.finding.is_none()) {
        lines.push(format!("it printed:\n  {}", output.replace('\n', "\n  ")));
    }
    lines.join("\n")
}
