//! Makes a candidate the allocator of a real program.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Entry, Program};

/// The library to preload. With an entry point missing, the program would mix its blocks with glibc's.
pub fn drop_in(entry: &Entry) -> Option<&Path> {
    let candidate = entry.candidate.as_ref()?;
    candidate.drop_in.as_deref().filter(|_| entry.emulated.is_empty() || candidate.is_system())
}

/// `LD_PRELOAD` is split at spaces and colons.
fn can_be_named(library: &Path) -> bool {
    !library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte))
}

/// `link` is a free path, for a library whose own cannot be named.
pub fn environment(entry: &Entry, link: &Path) -> io::Result<Vec<(String, OsString)>> {
    let candidate = entry.candidate.as_ref().expect("it has passed");
    let mut env: Vec<_> = candidate.env.iter().map(|(name, value)| (name.clone(), value.into())).collect();
    if let Some(mut library) = drop_in(entry).filter(|_| !candidate.is_system()) {
        if !can_be_named(library) {
            std::os::unix::fs::symlink(library, link)?;
            library = link;
        }
        if !can_be_named(library) {
            return Err(io::Error::other("LD_PRELOAD cannot name a path with a space or a colon; set TMPDIR"));
        }
        let all: Vec<OsString> = [library.into()].into_iter().chain(std::env::var_os("LD_PRELOAD")).collect();
        env.push(("LD_PRELOAD".into(), all.join(":".as_ref())));
    }
    Ok(env)
}

/// The line for a shell, or `None` if there is nothing to change. The error says why no command will do.
pub fn command(entry: &Entry, program: Option<&Program>) -> Result<Option<String>, &'static str> {
    let Some(candidate) = entry.candidate.as_ref().filter(|_| !entry.is_baseline()) else { return Ok(None) };
    let library = drop_in(entry).ok_or("It cannot be preloaded in place of malloc, so it has to be linked in.")?;
    if !can_be_named(library) {
        return Err("LD_PRELOAD cannot name a path with a space or a colon: move the library, then preload it.");
    }
    let preload = (!candidate.is_system()).then(|| ("LD_PRELOAD", library.to_string_lossy()));
    let settings = candidate.env.iter().map(|(name, value)| (name.as_str(), value.into())).chain(preload);
    let quote = |word: &str| shlex::try_quote(word).map_or_else(|_| "''".into(), String::from);
    let mut words: Vec<_> = settings.map(|(name, value)| format!("{name}={}", quote(&value))).collect();
    match program {
        Some(program) => words.extend(program.command.iter().map(|word| quote(&word.to_string_lossy()))),
        None => words.push("PROGRAM".into()),
    }
    Ok(Some(words.join(" ")))
}
