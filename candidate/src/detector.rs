//! Sanitizers and Valgrind, which see faults inside a candidate that no caller can.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::toolchain::{Packages, run};

/// How a worker exits when its detector fires.
pub const EXIT_CODE: i32 = 86;
/// A detector adds a dot and the process id, and writes there. The descriptor is that of a folder of the lab's.
pub const REPORT_PATH: &str = "/proc/self/fd/110/report";
pub const REPORTS_FD: i32 = 110;
/// Each can silence a report. A sanitizer reads the variables of the others too.
pub(crate) const OPTION_VARIABLES: [&str; 4] = ["ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS"];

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
    Msan,
    Valgrind,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detector {
    pub tool: Tool,
    /// A sanitizer's runtime, which has to be there from the start of the process. MemorySanitizer's is in the library.
    pub(crate) runtime: Option<PathBuf>,
    pub(crate) plain_library: PathBuf,
}

impl Tool {
    /// The compiler knows where its own runtime is. Clang has one name for it on Fedora and another elsewhere.
    pub(crate) fn runtime(self, compiler: impl Fn() -> Command) -> Result<PathBuf, Error> {
        let tool = self;
        let clang = if tool == Tool::Ubsan { "ubsan_standalone".into() } else { tool.to_string() };
        let gcc = format!("lib{tool}");
        for name in [format!("libclang_rt.{clang}.so"), format!("libclang_rt.{clang}-x86_64.so"), format!("{gcc}.so")] {
            let found = run(compiler().arg(format!("-print-file-name={name}")))?.stdout;
            let path = PathBuf::from(String::from_utf8_lossy(&found).trim_end());
            let path = linker_script_input(&path, &name).unwrap_or(path);
            if path.is_absolute() && path.is_file() {
                return Ok(path);
            }
        }
        Err(Error::Blocked(format!("the compiler has no {gcc}.so; {}", Packages("build-essential", &gcc, &gcc))))
    }
}

/// Fedora's `libasan.so` is the text `INPUT ( /usr/lib64/libasan.so.8.0.0 )`, which cannot be preloaded.
fn linker_script_input(path: &Path, name: &str) -> Option<PathBuf> {
    let script = std::fs::read_to_string(path).ok().filter(|_| path.is_absolute())?;
    let mut words = script.split(|letter: char| letter.is_whitespace() || "(),".contains(letter));
    words.find(|word| word.starts_with('/') && word.contains(name)).map(PathBuf::from)
}

impl Detector {
    /// The command that runs `program` under it. Reports go to `report_path`, or else to standard error.
    pub fn command(&self, program: PathBuf, report_path: Option<&str>) -> Command {
        let Some(runtime) = &self.runtime else {
            if self.tool == Tool::Msan {
                let mut command = Command::new(program);
                command.env_remove("LD_PRELOAD");
                return command;
            }
            let mut valgrind = Command::new("valgrind");
            valgrind.args([
                "--quiet",
                // Not VALGRIND_OPTS or a .valgrindrc, which could silence a report.
                "--command-line-only=yes",
                "--exit-on-first-error=yes",
                // No library has this name, so only the C library's malloc is replaced.
                "--soname-synonyms=somalloc=none",
                "--fair-sched=yes",
                // It would leave its pipes in /tmp whenever a worker is killed.
                "--vgdb=no",
            ]);
            valgrind
                .arg(format!("--error-exitcode={EXIT_CODE}"))
                .args(report_path.map(|path| format!("--log-file={path}.%p")));
            valgrind.arg(program).env_remove("LD_PRELOAD");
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
        let (mut command, log) = (Command::new(program), report_path.unwrap_or("stderr"));
        OPTION_VARIABLES.iter().for_each(|variable| _ = command.env_remove(variable));
        let variable = format!("{}_OPTIONS", self.tool.to_string().to_uppercase());
        command
            .env("LD_PRELOAD", runtime)
            .env(variable, format!("halt_on_error=1:exitcode={EXIT_CODE}:log_path={log}:{own}"));
        command
    }
}
