//! The ways in which a candidate is built, and what each asks of the compilers and the linker.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use object::{Object, ObjectSymbol};
use serde::{Deserialize, Serialize};

use crate::toolchain::{cc, clang, run};
use crate::{Error, Tool, cache};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
pub enum Variant {
    Plain,
    /// Counts its edges, for the fuzzer.
    Coverage,
    /// Counts its lines and branches, for a campaign's report.
    Gcov,
    /// Calls the controlled scheduler at each shared access.
    Scheduled,
    Sanitized(Tool),
}

const SCHEDULE_RUNTIME: &str = concat!(
    include_str!("../../runtime/schedule/hook.c"),
    include_str!("../../runtime/schedule/own_threads.c"),
    include_str!("../../runtime/schedule/accesses.c"),
    include_str!("../../runtime/schedule/time.c"),
    include_str!("../../runtime/schedule/locks.c"),
    include_str!("../../runtime/schedule/system.c"),
);
const MEMORY_RUNTIME: &str = include_str!("../../runtime/memory.c");
const GCOV_RUNTIME: &str = include_str!("../../runtime/gcov.c");

impl Variant {
    /// With `-flto`, gcc would instrument the code when it links, where no sanitizer is named.
    pub(super) fn compile_flags(self) -> &'static [&'static str] {
        match self {
            Variant::Plain | Variant::Sanitized(Tool::Valgrind) => &[],
            Variant::Coverage => &["-fsanitize-coverage=trace-pc"],
            Variant::Gcov => &["--coverage", "-O0", "-fprofile-update=atomic"],
            Variant::Scheduled | Variant::Sanitized(Tool::Tsan) => &["-fsanitize=thread", "-fno-lto", "-w"],
            Variant::Sanitized(Tool::Asan) => &["-fsanitize=address", "-fno-lto", "-fno-omit-frame-pointer"],
            // An optimiser may put any value in the place of an uninitialised one, and leave nothing to report.
            Variant::Sanitized(Tool::Msan) => &[
                "-fsanitize=kernel-memory",
                "-mllvm",
                "-msan-eager-checks",
                "-fno-discard-value-names",
                "-fno-lto",
                "-O0",
                "-w",
            ],
            Variant::Sanitized(Tool::Ubsan) => &["-fsanitize=undefined", "-fno-lto"],
        }
    }

    /// The compiler for it, given the project's own.
    pub(super) fn compiler(self, usual: Command) -> Command {
        if self == Variant::Sanitized(Tool::Msan) { clang(usual) } else { usual }
    }

    /// No sanitizer's own runtime is linked in: the worker loads it, or one of the lab's stands in for it.
    pub(super) fn link_arguments(self) -> Result<Vec<OsString>, Error> {
        Ok(match self {
            Variant::Plain | Variant::Coverage => Vec::new(),
            Variant::Sanitized(Tool::Msan) => {
                vec!["-Wl,-Bsymbolic,--wrap=malloc".into(), runtime_object("memory", MEMORY_RUNTIME)?.into()]
            }
            // The sanitizers refuse RTLD_DEEPBIND, so the library is bound to itself when it is linked.
            Variant::Sanitized(_) => vec!["-Wl,-Bsymbolic".into()],
            Variant::Gcov => vec!["--coverage".into(), runtime_object("gcov", GCOV_RUNTIME)?.into()],
            Variant::Scheduled => {
                let object = runtime_object("schedule", SCHEDULE_RUNTIME)?;
                let unreadable =
                    |cause: &dyn std::fmt::Display| Error::Blocked(format!("{}: {cause}", object.display()));
                let bytes = std::fs::read(&object).map_err(|cause| unreadable(&cause))?;
                let file = object::File::parse(&bytes[..]).map_err(|cause| unreadable(&cause))?;
                let wrapped = file.symbols().filter_map(|symbol| symbol.name().ok()?.strip_prefix("__wrap_"));
                wrapped.map(|name| format!("-Wl,--wrap={name}").into()).chain([object.into()]).collect()
            }
        })
    }
}

pub(super) fn runtime_object(name: &str, text: &str) -> Result<PathBuf, Error> {
    compiled_runtime(name, "o", text, &["-mcx16", "-fvisibility=hidden", "-c"])
}

/// Its text identifies it, so no compiler runs once it is there.
pub(super) fn compiled_runtime(name: &str, ending: &str, text: &str, flags: &[&str]) -> Result<PathBuf, Error> {
    let source = cache::store(&format!("{name}.c"), text)?;
    cache::make(&format!("{name}.{ending}"), [text, "object"].concat(), |file| {
        run(cc().args(["-O2", "-fPIC", "-w"]).args(flags).arg("-o").arg(file).arg(source)).map(drop)
    })
}
