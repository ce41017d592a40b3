//! The allocators that are known by name.

use std::path::PathBuf;

use super::{Api, Candidate, Contract, Error, Strategy};

pub struct Entry {
    pub name: &'static str,
    api: Api,
    /// File names, in order of preference.
    libraries: &'static [&'static str],
    prefix: &'static str,
    /// The library beside it that makes it a program's allocator, where its own functions have a prefix.
    proxy: Option<&'static str>,
    strategy: Strategy,
    /// Adds what its own documentation promises, or takes back.
    amend: fn(&mut Contract),
    debian_package: Option<&'static str>,
}

const fn entry(name: &'static str, api: Api, libraries: &'static [&'static str]) -> Entry {
    Entry {
        name,
        api,
        libraries,
        prefix: "",
        proxy: None,
        strategy: Strategy::FirstFit,
        amend: |_| {},
        debian_package: None,
    }
}

const fn malloc(name: &'static str, libraries: &'static [&'static str], debian_package: &'static str) -> Entry {
    Entry { debian_package: Some(debian_package), ..entry(name, Api::Malloc, libraries) }
}

const fn libmemalloc(name: &'static str, strategy: Strategy) -> Entry {
    Entry { strategy, ..entry(name, Api::Libmemalloc, &["libmemalloc.so.3", "libmemalloc.so"]) }
}

pub const ENTRIES: &[Entry] = &[
    Entry { amend: |contract| contract.fork = true, ..malloc("glibc", &["libc.so.6"], "libc6") },
    malloc("mimalloc", &["libmimalloc.so.3", "libmimalloc.so.2"], "libmimalloc-dev"),
    Entry { amend: |contract| contract.fork = true, ..malloc("jemalloc", &["libjemalloc.so.2"], "libjemalloc2") },
    malloc("tcmalloc", &["libtcmalloc_minimal.so.4", "libtcmalloc.so.4"], "libtcmalloc-minimal4"),
    Entry {
        prefix: "scalable_",
        proxy: Some("libtbbmalloc_proxy.so.2"),
        ..malloc("tbbmalloc", &["libtbbmalloc.so.2"], "libtbbmalloc2")
    },
    libmemalloc("libmemalloc", Strategy::FirstFit),
    libmemalloc("libmemalloc-next-fit", Strategy::NextFit),
    libmemalloc("libmemalloc-best-fit", Strategy::BestFit),
    Entry { debian_package: Some("libgc1"), ..entry("boehm", Api::Boehm, &["libgc.so.1"]) },
    Entry { debian_package: Some("liblua5.4-0"), ..entry("lua", Api::Lua, &["liblua5.4.so.0", "liblua.so.5.4"]) },
    entry("empty", Api::Empty, &[]),
];

/// Those that can take the place of a program's `malloc`.
pub fn mallocs() -> impl Iterator<Item = &'static Entry> {
    ENTRIES.iter().filter(|entry| entry.api == Api::Malloc)
}

pub fn find(name: &str) -> Option<&'static Entry> {
    ENTRIES.iter().find(|entry| entry.name.eq_ignore_ascii_case(name))
}

impl Entry {
    pub fn candidate(&self) -> Result<Candidate, Error> {
        if self.api == Api::Empty {
            return Ok(Candidate::empty());
        }
        let path = self.libraries.iter().find_map(|name| locate(name)).ok_or_else(|| {
            let remedy = match self.debian_package {
                Some(package) => format!("on Debian or Ubuntu run `sudo apt install {package}`"),
                None => "add its directory to LD_LIBRARY_PATH".into(),
            };
            let (name, file) = (self.name, self.libraries[0]);
            Error::Blocked(format!("{name} is not installed; {remedy}, or give the path of {file}"))
        })?;
        let mut found = Candidate::from_library(&path, Some(self.api), Some(self.prefix))?;
        (self.amend)(&mut found.contract);
        let proxy = self.proxy.map(|proxy| found.library.with_file_name(proxy)).filter(|proxy| proxy.is_file());
        Ok(Candidate { name: self.name.into(), strategy: self.strategy, drop_in: proxy.or(found.drop_in), ..found })
    }
}

pub(super) fn system_libc() -> Option<PathBuf> {
    locate("libc.so.6")
}

/// Looks where the dynamic loader would.
pub(super) fn locate(file_name: &str) -> Option<PathBuf> {
    const SYSTEM: [&str; 6] = [
        "/usr/local/lib64",
        "/usr/local/lib",
        "/usr/lib/x86_64-linux-gnu",
        "/lib/x86_64-linux-gnu",
        "/usr/lib64",
        "/usr/lib",
    ];
    let chosen = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let directories = std::env::split_paths(&chosen).filter(|directory| !directory.as_os_str().is_empty());
    directories.chain(SYSTEM.map(PathBuf::from)).map(|directory| directory.join(file_name)).find(|path| path.is_file())
}
