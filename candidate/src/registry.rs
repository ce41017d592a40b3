//! The allocators that are known by name.

use crate::discovery::Given;
use crate::toolchain::Packages;
use crate::{Api, Candidate, Contract, Error, Strategy, locate};

pub struct Entry {
    pub name: &'static str,
    api: Api,
    /// File names, in order of preference.
    libraries: &'static [&'static str],
    /// What stands before the name of each function, in order of preference.
    prefixes: &'static [&'static str],
    /// The library beside it that makes it a program's allocator, where its own functions have a prefix.
    proxy: Option<&'static str>,
    strategy: Strategy,
    /// Adds what its own documentation promises, or takes back.
    amend: fn(&mut Contract),
    packages: Option<Packages<'static>>,
}

const fn entry(name: &'static str, api: Api, libraries: &'static [&'static str]) -> Entry {
    Entry {
        name,
        api,
        libraries,
        prefixes: &[""],
        proxy: None,
        strategy: Strategy::FirstFit,
        amend: |_| {},
        packages: None,
    }
}

const fn malloc(name: &'static str, libraries: &'static [&'static str], packages: Packages<'static>) -> Entry {
    Entry { packages: Some(packages), ..entry(name, Api::Malloc, libraries) }
}

const fn libmemalloc(name: &'static str, strategy: Strategy) -> Entry {
    Entry { strategy, ..entry(name, Api::Libmemalloc, &["libmemalloc.so.3", "libmemalloc.so"]) }
}

pub const ENTRIES: &[Entry] = &[
    Entry {
        amend: |contract| contract.fork = true,
        ..malloc("glibc", &["libc.so.6"], Packages("libc6", "glibc", "glibc"))
    },
    Entry {
        // Fedora builds it without the plain names.
        prefixes: &["", "mi_"],
        amend: |contract| contract.sets_errno = Some(false),
        ..malloc(
            "mimalloc",
            &["libmimalloc.so.3", "libmimalloc.so.2"],
            Packages("libmimalloc-dev", "mimalloc", "mimalloc"),
        )
    },
    Entry {
        // Its manual promises errno for a failed allocation, but a size that overflows leaves it alone.
        amend: |contract| (contract.fork, contract.sets_errno) = (true, Some(false)),
        ..malloc("jemalloc", &["libjemalloc.so.2"], Packages("libjemalloc2", "jemalloc", "jemalloc"))
    },
    Entry {
        amend: |contract| contract.sets_errno = Some(false),
        ..malloc(
            "tcmalloc",
            &["libtcmalloc_minimal.so.4", "libtcmalloc.so.4"],
            Packages("libtcmalloc-minimal4", "gperftools-libs", "gperftools"),
        )
    },
    Entry {
        prefixes: &["scalable_"],
        proxy: Some("libtbbmalloc_proxy.so.2"),
        ..malloc("tbbmalloc", &["libtbbmalloc.so.2"], Packages("libtbbmalloc2", "tbb", "onetbb"))
    },
    libmemalloc("libmemalloc", Strategy::FirstFit),
    libmemalloc("libmemalloc-next-fit", Strategy::NextFit),
    libmemalloc("libmemalloc-best-fit", Strategy::BestFit),
    Entry { packages: Some(Packages("libgc1", "gc", "gc")), ..entry("boehm", Api::Boehm, &["libgc.so.1"]) },
    Entry {
        // Fedora's package of this file is lua-libs or lua5.4-libs, by the release.
        packages: Some(Packages("liblua5.4-0", "/usr/lib64/liblua-5.4.so", "lua54")),
        // Debian's name, Fedora's, Arch's and openSUSE's. Plain `liblua.so` may be any version.
        ..entry(
            "lua",
            Api::Lua,
            &[
                "liblua5.4.so.0",
                "liblua-5.4.so",
                "liblua.so.5.4",
                "liblua5.4.so.5",
                "liblua5.5.so.0",
                "liblua-5.5.so",
                "liblua.so.5.5",
            ],
        )
    },
    Entry {
        packages: Some(Packages("libpython3-dev", "python3-libs", "python")),
        ..entry(
            "python",
            Api::Python,
            &[
                "libpython3.14.so.1.0",
                "libpython3.13.so.1.0",
                "libpython3.12.so.1.0",
                "libpython3.11.so.1.0",
                "libpython3.10.so.1.0",
            ],
        )
    },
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
        let path = locate::installed(self.libraries).ok_or_else(|| {
            let remedy = match self.packages {
                Some(packages) => packages.to_string(),
                None => "add its directory to LD_LIBRARY_PATH".into(),
            };
            let (name, file) = (self.name, self.libraries[0]);
            Error::Blocked(format!("{name} is not installed; {remedy}, or give the path of {file}"))
        })?;
        let with_prefix = |&prefix| {
            Candidate::from_build(
                &path,
                &path,
                &Given { api: Some(self.api), prefix: Some(prefix), strategy: self.strategy, functions: &[] },
            )
        };
        let mut found = self.prefixes[1..]
            .iter()
            .fold(with_prefix(&self.prefixes[0]), |found, prefix| found.or_else(|_| with_prefix(prefix)))?;
        (self.amend)(&mut found.contract);
        let proxy = self.proxy.map(|proxy| found.library.with_file_name(proxy)).filter(|proxy| proxy.is_file());
        Ok(Candidate { name: self.name.into(), drop_in: proxy.or(found.drop_in), ..found })
    }
}
