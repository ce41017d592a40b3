//! What a finding leaves on disk: its trace, a C program, and a report to paste into a bug tracker.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use lma_replayer::{Candidate, Finding, Kind, Options, Replayer, Signature, Verdict, past_reporting};
use lma_reproducer::Failure;
use lmatrace::{Form, Output, Trace};
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::{Method, Reduced, secrets};

/// A longer trace is left out of the report.
const QUOTED_EVENTS: usize = 60;
/// So is a longer program, since a tracker takes only so much.
const QUOTED_BYTES: usize = 32 << 10;
/// How much of each stack, and of what the candidate printed, the terminal shows.
const BRIEF_LINES: usize = 8;
const BRIEF_STACKS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reported {
    pub kind: Kind,
    pub signature: Signature,
    pub allocator: String,
    pub build_id: String,
    pub calls: u64,
    pub threads: usize,
    /// It showed in `reproduced` of `runs` fresh processes.
    pub reproduced: u32,
    pub runs: u32,
    pub trace: PathBuf,
    pub reproducer: PathBuf,
    pub rust_test: Option<PathBuf>,
    pub report: PathBuf,
    /// Seconds from the start of the search until it was met, or for a leak until that was proved.
    pub found_after: Option<f64>,
    /// The kind of trace that met it, and the way in which that was preempted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found_by: Vec<Method>,
    /// How the other candidate of a differential run does on the trace.
    pub against: Option<lma_replayer::Status>,
    /// Other signatures with the same cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_seen_as: Vec<Signature>,
    pub detail: Finding,
}

impl Reported {
    /// The finding for the terminal. The report has all of it.
    pub fn briefly(&self) -> Finding {
        let mut finding = self.detail.clone();
        finding.stacks.truncate(BRIEF_STACKS);
        for stack in &mut finding.stacks {
            let own = Some(past_reporting(&stack.frames)).filter(|own| !own.is_empty()).unwrap_or(&stack.frames);
            stack.frames = own.iter().take(BRIEF_LINES).cloned().collect();
        }
        // A detector begins with the error, and an allocator's last words are those before it dies.
        let lines: Vec<_> = self.detail.output.lines().collect();
        let first = if self.kind == Kind::Detector { 0 } else { lines.len().saturating_sub(BRIEF_LINES) };
        Finding { output: lines[first..lines.len().min(first + BRIEF_LINES)].join("\n"), ..finding }
    }
}

/// A finding as programs that need no lab.
pub struct Reproducers {
    pub c: String,
    /// For a Rust allocator, unless the failure takes more than calls.
    pub rust: Option<String>,
}

pub fn reproducers(candidate: &Candidate, reduced: &Reduced) -> Reproducers {
    let logged = candidate.contract.collector.as_ref().and_then(|_| with_calls_logged(candidate, reduced));
    let mut shareable = candidate.clone();
    shareable.env.retain(|name, value| !secrets::is_secret(name, value));
    let failure = Failure {
        candidate: &shareable,
        library: if reduced.finding.kind == Kind::Detector { &candidate.library } else { candidate.plain_library() },
        trace: logged.as_ref().map_or(&reduced.trace, |logged| &logged.0),
        finding: logged.as_ref().and_then(|logged| logged.1.finding.as_ref()).unwrap_or(&reduced.finding),
        is_flaky: reduced.is_flaky(),
        collector_calls: logged.as_ref().map_or(&[], |logged| &logged.1.collector_calls),
    };
    Reproducers { c: lma_reproducer::c_program(&failure), rust: lma_reproducer::rust_test(&failure) }
}

/// What an event asks of a collector depends on its answers so far, so the calls are taken from one more failing run.
fn with_calls_logged(candidate: &Candidate, reduced: &Reduced) -> Option<(Trace, Verdict)> {
    let mut trace = reduced.trace.clone();
    trace.renumber();
    let replayer = Replayer::new(candidate.clone(), Options { logs_calls: true, ..reduced.options() });
    let mut runs = (0..2 * reduced.rate.runs).filter_map(|_| replayer.ignoring(&[]).replay(&trace).ok());
    let verdict = runs.find(|run| run.finding.as_ref().is_some_and(|it| it.signature == reduced.finding.signature))?;
    Some((trace, verdict))
}

impl Reduced {
    /// Those under which it fails.
    fn options(&self) -> Options {
        Options { ignored: self.ignored.clone(), timeout: self.timeout, ..Options::default() }
    }

    /// Where a trace came from, for the comment at its top.
    pub fn provenance(&self, candidate: &Candidate) -> Vec<String> {
        let date = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        let build = candidate.build_id().unwrap_or_default();
        let origin = format!("{} on {} (build {build}), {}", self.finding.signature, candidate.name, &date[..10]);
        [origin]
            .into_iter()
            .chain(self.ignored.iter().map(|other| format!("shows only with --ignore {other}")))
            .chain(self.conditions(candidate).lines())
            .collect()
    }

    pub fn conditions(&self, candidate: &Candidate) -> Conditions {
        let may_be_only_slow = self.finding.kind == Kind::Hang && self.timeout < Options::default().timeout;
        Conditions {
            detector: candidate.detector.as_ref().map(|detector| detector.tool),
            timeout: may_be_only_slow.then_some(self.timeout),
            rate: self.is_flaky().then_some((self.rate.failures, self.rate.runs)),
        }
    }
}

/// Writes into a folder under `parent` that is named after the signature and the build.
pub fn save_finding(parent: &Path, candidate: &Candidate, reduced: &Reduced) -> anyhow::Result<Reported> {
    save_in(&folder_for(parent, candidate, &reduced.finding.signature)?, candidate, reduced)
}

pub fn folder_for(parent: &Path, candidate: &Candidate, signature: &Signature) -> anyhow::Result<PathBuf> {
    Ok(parent.join(format!("{}-{:.8}", lma_corpus::plain_name(&signature.to_string()), candidate.build_id()?)))
}

/// Adds a number where needed. A signature can have several causes, and long ones are cut to the same name.
pub fn unused(folder: PathBuf, taken: &[&Path]) -> PathBuf {
    let numbered = |number: u32| {
        let mut name = folder.clone().into_os_string();
        name.push(format!("-{number}"));
        PathBuf::from(name)
    };
    let mut names = std::iter::once(folder.clone()).chain((2..).map(numbered));
    names.find(|name| !taken.contains(&name.as_path())).expect("the numbers never end")
}

pub fn save_in(folder: &Path, candidate: &Candidate, reduced: &Reduced) -> anyhow::Result<Reported> {
    let Reduced { trace, finding, rate, .. } = reduced;
    let build_id = candidate.build_id()?;
    let reproducers = reproducers(candidate, reduced);
    let mut detail = finding.clone();
    Replayer::new(candidate.clone(), reduced.options()).add_race(trace, &mut detail);
    let reported = Reported {
        kind: finding.kind,
        signature: finding.signature.clone(),
        allocator: candidate.name.clone(),
        build_id,
        calls: trace.calls(),
        threads: lma_minimizer::threads(trace).len(),
        reproduced: rate.failures,
        runs: rate.runs,
        trace: folder.join("trace.txt"),
        reproducer: folder.join("repro.c"),
        rust_test: reproducers.rust.as_ref().map(|_| folder.join("repro.rs")),
        report: folder.join("report.md"),
        found_after: None,
        found_by: Vec::new(),
        against: None,
        also_seen_as: Vec::new(),
        detail,
    };
    let write = || {
        std::fs::create_dir_all(folder)?;
        Output::save(&reported.trace, lma_corpus::annotated(trace, &reduced.provenance(candidate)))?;
        Output::save(&reported.reproducer, &reproducers.c)?;
        reported.rust_test.iter().zip(&reproducers.rust).try_for_each(|(path, test)| Output::save(path, test))?;
        Output::save(
            &reported.report,
            secrets::redact(&markdown(&reported, reduced, candidate, &reproducers), &candidate.env),
        )
    };
    write().with_context(|| folder.display().to_string())?;
    Ok(reported)
}

/// Longer than any run of backticks in the text, so that nothing in it can end the quotation.
fn fence(text: &str, least: usize) -> String {
    "`".repeat(text.split(|letter| letter != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

fn inline(text: &str) -> String {
    format!("{0} {1} {0}", fence(text, 1), text.replace(['\n', '\r'], " "))
}

fn block(text: &str) -> String {
    format!("{0}\n{1}\n{0}", fence(text, 3), text.trim_end())
}

fn markdown(reported: &Reported, reduced: &Reduced, candidate: &Candidate, programs: &Reproducers) -> String {
    let Reported { signature, allocator, build_id, calls, threads, reproduced, runs, detail, .. } = reported;
    let ignores: String = reduced.ignored.iter().map(|other| format!(" --ignore '{other}'")).collect();
    let detector = candidate.detector.as_ref().map(|it| format!(" --detector {}", it.tool)).unwrap_or_default();
    let mut text = format!(
        "# {} in {}\n\nBuild `{build_id}` fails after {calls} valid call(s) on {threads} thread(s), in {reproduced} of {runs} fresh processes.\n\n{}\n",
        inline(&signature.to_string()),
        inline(allocator),
        block(&detail.to_string())
    );
    if reduced.trace.events.len() <= QUOTED_EVENTS {
        let trace = String::from_utf8_lossy(&reduced.trace.to_bytes(Form::Text)).into_owned();
        write!(text, "\n## The calls (`trace.txt`)\n\n{}\n", block(&trace)).expect("a string takes any text");
    }
    let commands = format!(
        "cc repro.c -o repro -pthread -ldl && ./repro LIBRARY\nlma-lab replay trace.txt -a CANDIDATE{detector}{ignores}"
    );
    text += &format!(
        "\n## To reproduce\n\nThe first line needs nothing but a C compiler, and exits with 0 on a sound library.\n\n{}\n",
        block(&commands)
    );
    for (name, program) in [("repro.rs", programs.rust.as_ref()), ("repro.c", Some(&programs.c))] {
        let quoted = program.filter(|program| text.len() + program.len() <= QUOTED_BYTES).map(|program| block(program));
        text.extend(quoted.map(|it| format!("\n<details><summary>{name}</summary>\n\n{it}\n\n</details>\n")));
    }
    let recipe = candidate.sources.iter().flat_map(|sources| sources.recipe());
    let variables = candidate.env.iter().map(|(name, value)| {
        format!("{name}={}", if secrets::is_secret(name, value) { secrets::WITHHELD } else { value })
    });
    let lab = concat!("lma-lab ", env!("CARGO_PKG_VERSION"), " on x86-64 Linux").to_owned();
    let setting: Vec<_> = recipe.chain(variables).chain([lab]).collect();
    text + &format!("\n## Build and environment\n\n{}\n", block(&setting.join("\n")))
}

#[cfg(test)]
mod tests {
    use super::{Path, PathBuf, unused};

    #[test]
    fn text_cannot_end_its_own_quotation() {
        assert_eq!(super::inline("a`b\n# c"), "`` a`b # c ``");
        assert_eq!(super::block("```\n<b>"), "````\n```\n<b>\n````");
    }

    #[test]
    fn no_two_findings_share_a_folder() {
        let taken = ["a", "a-2", "b"].map(Path::new);
        assert_eq!(["a", "b", "c"].map(|name| unused(name.into(), &taken)), ["a-3", "b-2", "c"].map(PathBuf::from));
    }
}
