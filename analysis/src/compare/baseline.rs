//! Finds the allocator that the program uses as it is, against which the others are held.

use std::path::Path;

use lma_recorder::allocator_name;
use lma_replayer::Candidate;
use lma_replayer::candidate::{Binding, Error, registry};
use lmatrace::Name;

use super::result::Entry;
use crate::program::Program;
use crate::served::{is_built_in, is_same_library};

/// Marks its entry. A program's is added if the user has not named it. Where a trace gives no `name`, glibc stands in.
pub fn mark(entries: &mut Vec<Entry>, program: Option<&Program>, name: Option<Name>) {
    let library = program.map(|program| program.recorded.served.busiest());
    let is_it = |candidate: &Candidate| match library {
        Some(library) => library.is_some_and(|library| is_loaded_as(candidate, library)),
        None => match name.filter(|name| name.as_str() != "glibc") {
            Some(name) => candidate.drop_in.as_ref().is_some_and(|it| Name::new(allocator_name(it).as_bytes()) == name),
            None => candidate.is_system(),
        },
    };
    let is_untuned = |entry: &&mut Entry| entry.candidate.as_ref().is_some_and(|it| it.env.is_empty() && is_it(it));
    if let Some(entry) = entries.iter_mut().find(is_untuned) {
        entry.is_baseline = true;
    } else if let Some(library) = library {
        let entry = library.map_or_else(
            || Entry::blocked("unknown", "the program's own allocator could not be identified".into()),
            |library| entry_for(library, entries),
        );
        entries.insert(0, Entry { is_baseline: true, ..entry });
    }
}

/// An allocator that is compiled into the program cannot be replayed, so the library of the same name stands in for it.
fn is_loaded_as(candidate: &Candidate, library: &Path) -> bool {
    let stands_in = |drop_in| is_built_in(library) && allocator_name(drop_in) == allocator_name(library);
    candidate.drop_in.as_deref().is_some_and(|drop_in| is_same_library(drop_in, library) || stands_in(drop_in))
}

fn entry_for(library: &Path, others: &[Entry]) -> Entry {
    let mut name = allocator_name(library);
    if others.iter().any(|other| other.name == name) {
        name.push_str(" (the program's)");
    }
    let registered = registry::mallocs().filter_map(|it| it.candidate().ok()).find(|it| is_loaded_as(it, library));
    if registered.is_none() && is_built_in(library) {
        return Entry::blocked(
            &name,
            "it is compiled into the program, and no library of that name is installed".into(),
        );
    }
    let binding = if others.iter().any(|other| other.audit.is_some()) { Binding::Static } else { Binding::Dynamic };
    let found = registered.map_or_else(|| Candidate::resolve(&library.to_string_lossy()), Ok);
    match found.and_then(|candidate| candidate.with_binding(binding)) {
        Ok(candidate) => Entry { name, ..candidate.into() },
        Err(Error::BadInput(reason) | Error::Blocked(reason)) => Entry::blocked(&name, reason),
    }
}
