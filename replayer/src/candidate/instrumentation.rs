//! What a library's imports say that it needs, and allow.

use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use serde::{Deserialize, Serialize};

use super::{Candidate, Error, Sources, Variant, cache};
use crate::worker::imports::can_redirect;

/// A word of the library that the loader fills with the address of another library's symbol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Import {
    pub name: String,
    pub offset: usize,
}

/// None for a file that is no library.
fn imports(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<Import> {
    let bytes = std::fs::read(path).unwrap_or_default();
    let Ok(file) = object::File::parse(&bytes[..]) else { return Vec::new() };
    let import = |(offset, relocation): (u64, object::Relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok().filter(|symbol| symbol.is_undefined())?;
        Some(Import { name: symbol.name().ok().filter(|name| is_wanted(name))?.into(), offset: offset as usize })
    };
    file.dynamic_relocations().into_iter().flatten().filter_map(import).collect()
}

/// The runtime that a library needs if it was compiled for coverage, by the lab or by its author.
pub fn coverage_runtime(library: &Path) -> Result<Option<PathBuf>, Error> {
    if imports(library, |name| name.starts_with("__sanitizer_cov_") || name.starts_with("__afl_")).is_empty() {
        return Ok(None);
    }
    let files = vec![cache::store("coverage.c", include_str!("runtime/coverage.c"))?];
    Sources { directory: "/".into(), files, cflags: vec!["-w".into()] }.build(Variant::Plain).map(Some)
}

impl Candidate {
    /// The imports through which faults can be injected and clocks hurried.
    pub(crate) fn imports(&self) -> Vec<Import> {
        imports(&self.library, can_redirect)
    }
}
