//! Which library served `malloc` in each process of a recording.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lmatrace::ProcessId;

#[derive(Debug, Default)]
pub struct Allocators {
    libraries: BTreeMap<ProcessId, PathBuf>,
    direct: BTreeMap<ProcessId, u64>,
}

impl Allocators {
    /// The path as the dynamic linker had it, which may be relative. `None` if no library is known to serve it.
    pub fn of(&self, process: ProcessId) -> Option<&Path> {
        self.libraries.get(&process).map(PathBuf::as_path)
    }

    /// How many blocks it took from another library instead, through functions such as `mallocx`.
    pub fn direct_blocks(&self, process: ProcessId) -> u64 {
        self.direct.get(&process).copied().unwrap_or(0)
    }

    pub(crate) fn add_direct_block(&mut self, process: ProcessId) {
        *self.direct.entry(process).or_default() += 1;
    }

    pub(crate) fn add(&mut self, process: ProcessId, path: &[u8]) {
        if !path.is_empty() {
            self.libraries.insert(process, OsStr::from_bytes(path).into());
        }
    }
}

/// `jemalloc` for `/usr/lib/libjemalloc.so.2`, and the registered name for a library that has one.
pub fn allocator_name(library: &Path) -> String {
    let file = library.file_name().unwrap_or_default().to_string_lossy();
    let stem = file.split(".so").next().unwrap_or_default();
    match stem.strip_prefix("lib").unwrap_or(stem) {
        "c" => "glibc",
        name => name.trim_end_matches("_minimal").trim_end_matches("_proxy"),
    }
    .into()
}
