//! Runs the user's compilers.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Output};

use crate::Error;

/// The program that `variable` names, or else the usual one. As for make, it may have arguments: `ccache gcc`.
pub fn tool(variable: &str, usual: &str) -> Command {
    let value = std::env::var_os(variable).unwrap_or_default();
    if Path::new(&value).is_absolute() && Path::new(&value).is_file() {
        return Command::new(value);
    }
    let words = value.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut words = words.map(OsStr::from_bytes);
    let mut command = Command::new(words.next().unwrap_or(usual.as_ref()));
    command.args(words);
    command
}

pub fn cc() -> Command {
    tool("CC", "cc")
}

pub fn cxx() -> Command {
    tool("CXX", "c++")
}

/// For MemorySanitizer, which gcc lacks. It is `usual` if that is a Clang.
pub fn clang(usual: Command) -> Command {
    let is_clang =
        |word: &OsString| Path::new(word).file_name().is_some_and(|it| it.to_string_lossy().contains("clang"));
    if words(&usual).iter().any(is_clang) { usual } else { tool("CLANG", "clang") }
}

/// The names of one package on Debian and Ubuntu, on Fedora, and on Arch. It is shown as the way to install it.
#[derive(Clone, Copy)]
pub struct Packages<'a>(pub &'a str, pub &'a str, pub &'a str);

impl std::fmt::Display for Packages<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self(debian, fedora, arch) = self;
        write!(f, "run `apt install {debian}`, `dnf install {fedora}` or `pacman -S {arch}` as root")
    }
}

/// The program and its arguments.
pub(crate) fn words(command: &Command) -> Vec<OsString> {
    [command.get_program()].into_iter().chain(command.get_args()).map(Into::into).collect()
}

/// Fails unless the compiler succeeds.
pub(crate) fn run(compiler: &mut Command) -> Result<Output, Error> {
    run_or(compiler, &Packages("build-essential", "gcc-c++", "gcc"))
}

/// The same for any tool of a build. `remedy` says how to install it.
pub(crate) fn run_or(tool: &mut Command, remedy: &dyn std::fmt::Display) -> Result<Output, Error> {
    tracing::debug!(program = ?tool.get_program(), arguments = ?tool.get_args().collect::<Vec<_>>(), "compiling");
    if let Some(folder) = tool.get_current_dir().filter(|folder| !folder.is_dir()) {
        return Err(Error::in_file(folder, "the build is to run in this folder, which does not exist"));
    }
    let output = tool.output().map_err(|cause| {
        Error::Blocked(format!("cannot run the compiler {}: {cause}; {remedy}", tool.get_program().display()))
    })?;
    if output.status.success() {
        return Ok(output);
    }
    // Ninja passes a compiler's errors on through standard output.
    let is_ninja = output.stdout.windows(7).any(|text| text == b"FAILED:");
    let words = String::from_utf8_lossy(if is_ninja { &output.stdout } else { &output.stderr });
    Err(Error::BadInput(format!("the sources do not build:\n{}", words.trim_end())))
}

/// The command and its warnings.
pub(crate) fn log(command: &Command, output: &Output) -> String {
    format!("{command:?}\n{}", String::from_utf8_lossy(&output.stderr))
}

/// Runs the compiler, and gives its log.
pub(crate) fn logged(compiler: &mut Command) -> Result<String, Error> {
    run(compiler).map(|output| log(compiler, &output))
}
