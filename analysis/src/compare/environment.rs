//! The variables in the user's shell that steer an allocator. Replays and real runs inherit them.

use std::collections::{BTreeMap, HashSet};

use super::result::Entry;

/// A name that contains one of these is an allocator's. mimalloc also takes its names in lower case.
const KNOWN: [&str; 4] = ["MALLOC", "GLIBC_TUNABLES", "HEAPPROFILE", "HEAPCHECK"];
/// A shorter name occurs in any library by chance.
const SHORTEST_NAME: usize = 5;

/// Those with a known name, and those whose name is a string in a candidate's library. The C library is not searched,
/// since it reads many variables for other purposes.
pub fn allocator_settings(entries: &[Entry], runs_program: bool) -> BTreeMap<String, String> {
    let candidates = entries.iter().filter_map(|entry| entry.candidate.as_ref()).filter(|it| !it.is_system());
    let libraries: Vec<_> = candidates.filter_map(|candidate| std::fs::read(&candidate.library).ok()).collect();
    let strings = libraries.iter().flat_map(|bytes| bytes.split(|byte| !byte.is_ascii_graphic()));
    let strings: HashSet<_> = strings.filter(|string| string.len() >= SHORTEST_NAME).collect();
    let is_setting = |name: &str| match name {
        "LD_PRELOAD" => runs_program,
        _ => KNOWN.iter().any(|part| name.to_uppercase().contains(part)) || strings.contains(name.as_bytes()),
    };
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let settings = variables.filter(|(name, value)| !value.is_empty() && is_setting(name));
    settings.map(|(name, value)| (name, value.to_string_lossy().into_owned())).collect()
}
