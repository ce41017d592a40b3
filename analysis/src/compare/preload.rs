//! Makes a candidate the allocator of a real program.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lma_recorder::allocator_name;
use lma_replayer::Candidate;

use super::result::Entry;
use crate::program::Program;
use crate::served::{NEARLY_ALL, Served, is_same_library};
use crate::workload::Workload;

/// The library to preload. With an entry point missing, the program would mix its blocks with glibc's.
pub fn drop_in(entry: &Entry) -> Option<&Path> {
    let candidate = entry.candidate.as_ref()?;
    candidate.drop_in.as_deref().filter(|_| entry.emulated.is_empty() || candidate.is_system())
}

/// `LD_PRELOAD` is split at these.
fn is_separator(byte: &u8) -> bool {
    b" :".contains(byte)
}

fn can_be_named(library: &Path) -> bool {
    !library.as_os_str().as_bytes().iter().any(is_separator)
}

/// The libraries in the user's own `LD_PRELOAD`, each with whether it is the program's allocator.
fn own_preloads(program: &Program) -> Vec<(OsString, bool)> {
    let allocator = program.recorded.served.busiest().and_then(Path::file_name);
    let own = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let libraries = own.as_bytes().split(is_separator).filter(|it| !it.is_empty()).map(OsStr::from_bytes);
    libraries.map(|it| (it.into(), Path::new(it).file_name() == allocator)).collect()
}

/// The candidate's settings, and `LD_PRELOAD` with `library` in place of the allocator that the user may have there.
fn variables(candidate: &Candidate, library: Option<&Path>, program: Option<&Program>) -> Vec<(String, OsString)> {
    let own = program.map(own_preloads).unwrap_or_default();
    let mut all: Vec<_> = own.iter().filter(|(_, is_allocator)| !is_allocator).map(|it| it.0.as_os_str()).collect();
    let is_changed = library.is_some() || all.len() < own.len();
    if let Some(library) = library {
        // The C library would hide the functions of any that came after it.
        all.insert(if candidate.is_system() { all.len() } else { 0 }, library.as_os_str());
    }
    let preload = is_changed.then(|| ("LD_PRELOAD".into(), all.join(":".as_ref())));
    candidate.env.iter().map(|(name, value)| (name.clone(), value.into())).chain(preload).collect()
}

/// Whether it is the library that the program has anyway, so that only its settings make a difference.
fn is_tuning(entry: &Entry, program: &Program) -> bool {
    drop_in(entry).zip(program.recorded.served.busiest()).is_some_and(|(one, other)| is_same_library(one, other))
}

/// How real runs get a candidate.
#[derive(Default)]
pub struct Preload {
    /// What they add to the environment.
    pub env: Vec<(String, OsString)>,
    /// The same for the recorded run that shows whether it arrives.
    pub env_to_verify: Vec<(String, OsString)>,
    /// For a tuning: the link through which that run preloads the library. A process that loads it under this path has
    /// kept the environment, and so the settings.
    link: Option<PathBuf>,
}

impl Preload {
    /// `directory` is a free path, for a link to the library.
    pub fn of(entry: &Entry, program: &Program, directory: &Path) -> io::Result<Self> {
        let changed = entry.candidate.as_ref().zip(drop_in(entry)).filter(|_| !entry.is_baseline);
        let Some((candidate, library)) = changed else { return Ok(Self::default()) };
        let link = directory.join(if candidate.is_system() { "libc.so.6" } else { "allocator.so" });
        std::fs::create_dir(directory)?;
        std::os::unix::fs::symlink(library, &link)?;
        let is_tuning = is_tuning(entry, program);
        if !can_be_named(&link) && (is_tuning || !can_be_named(library)) {
            return Err(io::Error::other("LD_PRELOAD cannot name a path with a space or a colon; set TMPDIR"));
        }
        let named = (!candidate.is_system()).then(|| if can_be_named(library) { library } else { &link });
        let env = variables(candidate, named, Some(program));
        let env_to_verify = if is_tuning { variables(candidate, Some(&link), Some(program)) } else { env.clone() };
        Ok(Self { env, env_to_verify, link: is_tuning.then_some(link) })
    }

    /// Why the candidate does not do the program's work, judged by a run with `env_to_verify`.
    pub fn obstacle(&self, entry: &Entry, program: &Program, served: &Served) -> Option<String> {
        let (library, own) = drop_in(entry).zip(program.recorded.served.busiest()).filter(|_| !entry.is_baseline)?;
        if let Some(link) = &self.link {
            let is_lost = served.share_where(|it| it == link) < NEARLY_ALL;
            return is_lost.then(|| "the program changes the environment of the processes that do the work".into());
        }
        let share = served.share(library);
        (share < NEARLY_ALL)
            .then(|| format!("it served {:.0}% of the work, which stayed on {}", share * 100.0, allocator_name(own)))
    }
}

/// Says so if the program's linked allocator would keep its calls of `operator new`, because the candidate has none.
pub fn lacks_new(entry: &Entry, program: &Program, workload: &Workload) -> Option<String> {
    let (library, own) = drop_in(entry).zip(program.recorded.served.busiest())?;
    // Each `new` comes with a `delete`.
    let uses_new = 2.0 * workload.new_calls as f64 > workload.summary.calls as f64 * (1.0 - NEARLY_ALL);
    let stays_loaded = own_preloads(program).iter().all(|(_, is_allocator)| !is_allocator);
    (uses_new && stays_loaded && defines_new(own) && !defines_new(library))
        .then(|| format!("it has no operator new, so those calls stay on {}", allocator_name(own)))
}

fn defines_new(library: &Path) -> bool {
    lma_sys::elf::exports(library).is_ok_and(|exports| exports.contains("_Znwm"))
}

/// The line for a shell, or `None` if there is nothing to change. The error says why no command will do.
///
/// Arguments can hold passwords, so without `shows_arguments` the line has `"$@"` in their place.
pub fn command(entry: &Entry, program: Option<&Program>, shows_arguments: bool) -> Result<Option<String>, String> {
    let Some(candidate) = entry.candidate.as_ref().filter(|_| !entry.is_baseline) else { return Ok(None) };
    if program.and_then(|program| program.recorded.served.busiest()).is_some_and(crate::served::is_built_in) {
        return Err("The program has its allocator compiled in, so it has to be rebuilt with this one.".into());
    }
    let library = drop_in(entry).ok_or("It cannot be preloaded in place of malloc, so it has to be linked in.")?;
    if !can_be_named(library) {
        return Err("LD_PRELOAD cannot name a path with a space or a colon: move the library, then preload it.".into());
    }
    let library = (!candidate.is_system()).then_some(library);
    let words = assignments(variables(candidate, library, program))?;
    if entry.is_out_of_reach {
        return Err(match candidate.is_system() && program.is_some_and(|program| !is_tuning(entry, program)) {
            true => "The program links or preloads another allocator itself, which has to be taken out.".into(),
            false => format!(
                "From outside, it does not reach the calls that do the work. Set {} where their process is started, or \
                 link it in.",
                words.join(" ")
            ),
        });
    }
    line(words, program, shows_arguments).map(Some)
}

/// The same line with a remark, if one is needed. An allocator that cannot be preloaded still has settings to apply.
pub fn tuning_command(
    entry: &Entry,
    program: Option<&Program>,
    shows_arguments: bool,
) -> (Option<String>, Option<String>) {
    match (command(entry, program, shows_arguments), &entry.candidate) {
        (Ok(line), _) => (line, None),
        (Err(_), Some(candidate)) if !candidate.env.is_empty() && !entry.is_out_of_reach => {
            let settings = candidate.env.iter().map(|(name, value)| (name.clone(), value.into())).collect();
            let remark =
                format!("The line holds only the settings, and needs a program that already uses {}.", entry.name);
            (assignments(settings).and_then(|words| line(words, program, shows_arguments)).ok(), Some(remark))
        }
        (Err(obstacle), _) => (None, Some(obstacle)),
    }
}

fn quote(word: &OsStr) -> Result<String, String> {
    match word.to_str().map(shlex::try_quote) {
        Some(Ok(quoted)) => Ok(quoted.into_owned()),
        _ => Err("No line can be shown, since a path or an argument is not valid UTF-8.".into()),
    }
}

fn assignments(variables: Vec<(String, OsString)>) -> Result<Vec<String>, String> {
    variables.into_iter().map(|(name, value)| quote(&value).map(|value| format!("{name}={value}"))).collect()
}

fn line(mut words: Vec<String>, program: Option<&Program>, shows_arguments: bool) -> Result<String, String> {
    match program.map(|program| &program.command[..]) {
        None => words.push("PROGRAM".into()),
        Some([name, _, ..]) if !shows_arguments => words.extend([quote(name)?, "\"$@\"".into()]),
        Some(command) => words.extend(command.iter().map(|word| quote(word)).collect::<Result<Vec<_>, _>>()?),
    }
    Ok(words.join(" "))
}
