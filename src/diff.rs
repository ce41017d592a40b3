use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use lma_analysis::diff::{Change, Diff, Recording};
use lma_replayer::Status;

use crate::terminal;

/// Changes of sites that are listed for a person; `--json` has them all.
const LISTED: usize = 12;

/// Show how a program's use of memory changed between two recordings
///
/// It compares the totals and, if both have call sites, each site. Both runs must do the same work.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  lma-lab diff main.lmat branch.lmat --fail-above 10%")]
pub struct Args {
    /// The trace from before the change
    old: PathBuf,
    /// The trace from after it
    new: PathBuf,
    /// Exit with 1 if a total or a site has grown by more than this
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The sign is required, since `0.1` could mean a tenth or a thousandth.
fn parse_percent(text: &str) -> anyhow::Result<f64> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent.filter(|it| it.is_finite() && *it >= 0.0).map(|it| it / 100.0).context("it looks like 10%")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let read = |path: &Path, activity| {
        Recording::read(terminal::open_trace(path, activity)?).with_context(|| terminal::about(path))
    };
    let (old, new) = std::thread::scope(|scope| {
        let old = scope.spawn(|| read(&args.old, None));
        let new = read(&args.new, Some("reading"));
        (old.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), new)
    });
    let (old, new) = (old?, new?);
    for (path, recording) in [(&args.old, &old), (&args.new, &new)] {
        let caveats = terminal::caveats(recording.summary());
        caveats.iter().for_each(|caveat| terminal::tell(format_args!("{}: {caveat}", path.display())));
    }
    let diff = Diff::of(&old, &new, args.fail_above);
    if args.json {
        terminal::print_json(&diff)?;
    } else {
        terminal::print(describe(&diff))?;
    }
    Ok(diff.status.map_or(0, Status::exit_code).into())
}

fn describe(diff: &Diff) -> String {
    let mut parts = vec![table("Totals", &diff.totals)];
    let shown = &diff.sites[..diff.sites.len().min(LISTED)];
    parts.extend((!shown.is_empty()).then(|| table("Sites that changed most", shown)));
    parts.extend((!diff.notes.is_empty()).then(|| diff.notes.join("\n")));
    parts.extend(diff.status.map(|status| match (status, &diff.reason) {
        (_, Some(reason)) => format!("{status}: {reason}"),
        (Status::Pass, _) => format!("{status}: no regression"),
        _ => table(&format!("{status}: these grew by more than the threshold"), &diff.regressions),
    }));
    parts.join("\n\n")
}

/// Names can be long, so they come last and are not padded.
fn table(title: &str, changes: &[Change]) -> String {
    let rows = changes.iter().map(|&Change { measure, old, new, .. }| {
        let change = match (old, new) {
            (0, 1..) => "new".into(),
            _ if new / 10 > old => format!("× {}", new / old),
            _ => format!("{:+.1}%", (new as f64 - old as f64) / old.max(1) as f64 * 100.0),
        };
        vec![measure.to_string(), measure.show(old), measure.show(new), change]
    });
    let figures = terminal::table(&["", "old", "new", "change"], 1, rows);
    let sites = [None].into_iter().chain(changes.iter().map(|change| change.site.as_deref()));
    let lines = figures.lines().zip(sites).map(|(line, site)| site.map_or(line.into(), |it| format!("{line}  {it}")));
    format!("{title}\n{}", lines.collect::<Vec<_>>().join("\n"))
}
