//! What `test` and `merge` share: where a run goes, and how it is shown.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use lma_campaign::{CaseResult, Run, Summary, Surroundings};
use lma_replayer::Status;

use crate::{corpus, fuzz, terminal};

/// Longer lists are left to the report.
const MOST_ROWS: usize = 25;

#[derive(clap::Args)]
pub struct Places {
    /// The folder under which the evidence goes, as DATE/CANDIDATE/CAMPAIGN/RUN-ID
    #[arg(short, long, value_name = "DIR", default_value = "runs")]
    output: PathBuf,
    /// The corpus, with the regressions, that a run starts from and adds to [default: lma-out/corpus]
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// The run to compare with [default: the latest like it in the output folder]
    #[arg(long, value_name = "RUN")]
    baseline: Option<PathBuf>,
}

impl Places {
    pub fn surroundings(&self) -> anyhow::Result<Surroundings> {
        anyhow::ensure!(self.output.is_dir() || !self.output.exists(), "{} is not a folder", self.output.display());
        [&self.output].into_iter().chain(&self.corpus).try_for_each(|folder| Run::refuse_writing_into(folder))?;
        Ok(Surroundings {
            out: self.output.clone(),
            corpus: corpus::open(self.corpus.as_deref())?,
            baseline: self.baseline.as_deref().map(|name| Run::find(name)?.unchanged()).transpose()?,
        })
    }
}

/// An error in `executed`, such as a full disk, leaves the run as it is.
pub fn conclude(run: &Run, executed: anyhow::Result<()>, json: bool) -> anyhow::Result<ExitCode> {
    let summary = executed.and_then(|()| lma_campaign::conclude(run, &|warning| terminal::tell(warning)));
    let summary = summary.unwrap_or_else(|cause| Summary::not_run(Status::Incomplete, format!("{cause:#}")));
    show(Some(&run.root), summary.seen_from(&run.root), json)
}

pub fn show(run: Option<&Path>, summary: Summary, json: bool) -> anyhow::Result<ExitCode> {
    #[derive(serde::Serialize)]
    struct Located<'a> {
        run: Option<&'a Path>,
        #[serde(flatten)]
        summary: &'a Summary,
    }
    if json {
        terminal::print_json(&Located { run, summary: &summary })?;
    } else {
        terminal::print(describe(run, &summary))?;
    }
    Ok(summary.status.exit_code().into())
}

fn describe(run: Option<&Path>, summary: &Summary) -> String {
    let mut lines: Vec<_> = summary.findings.iter().map(|finding| fuzz::describe_finding(&finding.reported)).collect();
    let mut listed: Vec<_> = summary.cases.iter().filter(|case| case.applies() && !case.has_passed()).collect();
    listed.sort_by_key(|case| !case.is_fault());
    let most = if summary.status == Status::Planned { usize::MAX } else { MOST_ROWS };
    if !listed.is_empty() {
        let row = |case: &&CaseResult| vec![case.id.clone(), case.verdict.status.to_string(), case.remark()];
        lines.push(terminal::table(&["case", "status", ""], 3, listed.iter().take(most).map(row)));
        lines.extend((listed.len() > most).then(|| format!("and {} more", listed.len() - most)));
    }
    lines.extend(summary.expired_waivers.iter().map(|it| format!("a waiver expired on {}: {}", it.expires, it.reason)));
    if let Some(changes) = &summary.changes {
        let list =
            |(title, items): (_, &[String])| format!("{title}, since {}: {}", changes.baseline, items.join("; "));
        lines.extend(changes.lists().into_iter().map(list));
    }
    lines.extend(summary.gate.iter().map(|gate| format!("the gate: {gate}")));
    lines.push(format!("{}: {}", summary.status, summary.reason));
    lines.extend(crate::candidate::not_described(summary.status, &summary.undescribed));
    if let Some(run) = run {
        lines.extend(
            Some(run.join("report.html")).filter(|it| it.exists()).map(|it| format!("report: {}", it.display())),
        );
        let folder = shlex::try_quote(&run.to_string_lossy()).map(String::from).ok().filter(|_| !summary.complete);
        lines.extend(folder.map(|folder| format!("to finish it: lma-lab test --resume {folder}")));
    }
    lines.join("\n")
}
