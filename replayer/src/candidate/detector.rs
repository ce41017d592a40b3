//! Sanitizers and Valgrind, which see faults inside a candidate that no caller can.

use std::path::PathBuf;
use std::process::Command;

use lmatrace::{Event, Header, Op, Origin, Trace};
use serde::{Deserialize, Serialize};

use super::toolchain::{cc, run};
use super::{Candidate, Error, Sources, Variant, cache};
use crate::{Finding, Kind, Options, Replayer};

/// How a worker exits when its detector fires.
pub const EXIT_CODE: i32 = 86;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
    strum::VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum Tool {
    Asan,
    Ubsan,
    Tsan,
    Valgrind,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detector {
    pub tool: Tool,
    /// A sanitizer's runtime, which has to be there from the start of the process.
    runtime: Option<PathBuf>,
    pub(super) plain_library: PathBuf,
}

impl Candidate {
    /// The candidate under a detector that has just been seen to fire on a fixture.
    pub fn with_detector(self, tool: Tool) -> Result<Self, Error> {
        let blocked = |cause: String| Error::Blocked(format!("{tool} cannot be used: {cause}"));
        if tool != Tool::Valgrind && self.sources.is_none() {
            return Err(blocked("it needs a manifest with `sources`".into()));
        }
        if self.is_system() {
            return Err(blocked("it replaces the system's allocator with its own".into()));
        }
        let verdict = fixture(tool).map_err(|cause| blocked(cause.to_string()))?;
        if verdict.finding.as_ref().is_none_or(|finding| finding.kind != Kind::Detector) {
            return Err(blocked(format!(
                "it did not fire on a known fault ({})",
                verdict.reason.unwrap_or("PASS".into())
            )));
        }
        self.under(tool)
    }

    fn under(self, tool: Tool) -> Result<Self, Error> {
        let plain_library = self.library.clone();
        let (mut candidate, runtime) = match tool {
            Tool::Valgrind => (self, None),
            sanitizer => {
                (self.variant(Variant::Sanitized(sanitizer)).expect("it has sources")?, Some(runtime(sanitizer)?))
            }
        };
        // The detector's own memory and threads would be taken for the candidate's.
        let contract = &mut candidate.contract;
        (contract.reclaims, contract.survives_refusal, contract.fork) = (false, false, false);
        Ok(Self { detector: Some(Detector { tool, runtime, plain_library }), ..candidate })
    }
}

fn fixture(tool: Tool) -> Result<crate::Verdict, Error> {
    if tool == Tool::Valgrind && Command::new("valgrind").arg("--version").output().is_err() {
        return Err(Error::Blocked("on Debian or Ubuntu run `sudo apt install valgrind`".into()));
    }
    let file = cache::store("fixture.c", include_str!("runtime/fixture.c"))?;
    let cflags = vec![format!("-DFOR_{}", tool.to_string().to_uppercase()), "-fno-builtin".into()];
    let sources = Sources { directory: "/".into(), files: vec![file], cflags };
    let plain = Candidate::from_library(&sources.build(Variant::Plain)?, None, None)?;
    let candidate = Candidate { sources: Some(sources), ..plain }.under(tool)?;
    // Starting a thread takes the lab's own locks, which would order the calls. So both threads start first.
    let ops = [
        (0, Op::Attach),
        (1, Op::Attach),
        (2, Op::Attach),
        (0, Op::Barrier),
        (1, Op::malloc(1, 1)),
        (2, Op::malloc(2, 2)),
    ];
    let events = ops.map(|(thread, op)| Event::new(thread, op)).into();
    let trace = Trace { header: Header::new(Origin::Generated), events };
    let replayer = Replayer::new(candidate, Options::default());
    let replay = || replayer.replay(&trace).expect("the trace is valid");
    // ThreadSanitizer misses a race now and then.
    Ok(std::iter::repeat_with(replay).take(4).find(|verdict| verdict.finding.is_some()).unwrap_or_else(replay))
}

/// The compiler knows where its own runtime is, under gcc's name or clang's.
fn runtime(tool: Tool) -> Result<PathBuf, Error> {
    let clang_name = if tool == Tool::Ubsan { "ubsan_standalone".into() } else { tool.to_string() };
    for name in [format!("libclang_rt.{clang_name}-x86_64.so"), format!("lib{tool}.so")] {
        let found = run(cc().arg(format!("-print-file-name={name}")))?.stdout;
        let path = PathBuf::from(String::from_utf8_lossy(&found).trim_end());
        if path.is_absolute() {
            return Ok(path);
        }
    }
    Err(Error::Blocked(format!("the compiler has no lib{tool}.so")))
}

impl Detector {
    /// The command that runs `program` under it.
    pub(crate) fn command(&self, program: PathBuf) -> Command {
        let Some(runtime) = &self.runtime else {
            let mut valgrind = Command::new("valgrind");
            valgrind.args([
                "--quiet",
                "--exit-on-first-error=yes",
                "--soname-synonyms=somalloc=none",
                "--fair-sched=yes",
            ]);
            valgrind.arg(format!("--error-exitcode={EXIT_CODE}")).arg(program);
            return valgrind;
        };
        let own = match self.tool {
            Tool::Asan => "detect_leaks=0:print_legend=0:allocator_may_return_null=1",
            // The lab's own threads synchronise in ways that it cannot see.
            Tool::Tsan => {
                "ignore_interceptors_accesses=1:die_after_fork=0:report_signal_unsafe=0:allocator_may_return_null=1"
            }
            _ => "print_stacktrace=1:print_summary=1:report_error_type=1",
        };
        let mut command = Command::new(program);
        let variable = format!("{}_OPTIONS", self.tool.to_string().to_uppercase());
        command.env("LD_PRELOAD", runtime).env(variable, format!("halt_on_error=1:exitcode={EXIT_CODE}:{own}"));
        command
    }

    /// Names the error and its function, from what the tool printed.
    pub(crate) fn finding(&self, output: &str) -> Finding {
        let summary = output.lines().find_map(|line| Some(line.split_once("SUMMARY: ")?.1.split_once(": ")?.1));
        // Valgrind puts the process id before each line.
        let mut lines = output.lines().filter_map(|line| Some(line.strip_prefix("==")?.split_once("== ")?.1));
        let headline = summary
            .or_else(|| lines.find(|line| !line.starts_with("Thread") && !line.starts_with("Warning")))
            .unwrap_or("an error");
        let words = headline
            .split(' ')
            .take_while(|word| word.starts_with(char::is_alphabetic) && !word.contains([':', '/']) && *word != "of");
        let function = match summary {
            Some(summary) => summary.rsplit_once(" in ").map(|(_, function)| function),
            None => lines.find_map(|line| line.split_once(": ")?.1.split(' ').next()),
        };
        let error = words.collect::<Vec<_>>().join("-").to_lowercase();
        let place = [self.tool.to_string(), error]
            .into_iter()
            .chain(function.and_then(|name| name.split('(').next()).filter(|name| !name.is_empty()).map(str::to_owned));
        Finding::new(
            Kind::Detector,
            Some(&place.collect::<Vec<_>>().join(":")),
            format!("no report from {}", self.tool),
            headline,
        )
    }
}
