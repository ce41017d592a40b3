//! The adapters as text, for a reproducer or a static binding, which are built without the lab's sources.

use crate::candidate::{Api, Candidate};

/// Joins C files, in the order in which they need each other.
pub fn one_file(files: &[&str]) -> String {
    files.iter().flat_map(|file| file.split_inclusive('\n')).filter(|line| !line.starts_with("#include \"")).collect()
}

/// The adapter for this interface, after its headers.
pub fn adapter(api: Api) -> String {
    let heap = include_str!("c/heap.h");
    match api {
        Api::Port => one_file(&[heap, lma_port::C_HEADER, include_str!("c/port.c")]),
        Api::Libmemalloc => one_file(&[heap, include_str!("c/libmemalloc.c")]),
        _ => one_file(&[heap, include_str!("c/malloc.c")]),
    }
}

impl Candidate {
    /// Defines `bind_library` for the reproducer's harness, which in turn defines `PREFIX`.
    pub fn binding_in_c(&self) -> String {
        let adapted = |look_up| [&adapter(self.api), include_str!("c/standalone/adopt.c"), look_up].concat();
        match self.api {
            Api::Malloc | Api::Empty => include_str!("c/standalone/malloc.c").into(),
            Api::Collector | Api::Boehm | Api::Lua => crate::collector::binding_in_c(self.api),
            Api::Port => adapted(include_str!("c/standalone/port.c")),
            Api::Libmemalloc => {
                format!(
                    "#define STRATEGY {}\n{}",
                    self.strategy as u8,
                    adapted(include_str!("c/standalone/libmemalloc.c"))
                )
            }
        }
    }
}
