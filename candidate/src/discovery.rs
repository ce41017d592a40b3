//! Works out from a library's file how it is to be called.

use std::collections::BTreeSet;
use std::path::Path;

use lma_sys::elf;
use lmatrace::Verb;

use crate::sources::coverage_runtime;
use crate::{
    Api, Candidate, Contract, Description, Does, Error, Function, Interface, Role, Sources, Strategy, Tool, Variant,
    cache, collectors, locate,
};

/// What a manifest says of the interface. The rest is found out.
#[derive(Default)]
pub struct Given<'a> {
    pub api: Option<Api>,
    pub prefix: Option<&'a str>,
    pub strategy: Strategy,
    pub functions: &'a [Function],
}

impl Candidate {
    pub(crate) fn from_library(path: &Path) -> Result<Self, Error> {
        Self::from_build(path, path, &Given::default())
    }

    /// An allocator with a fault that `tool` must see.
    pub fn fixture(tool: Tool) -> Result<Self, Error> {
        let file = cache::store("fixture.c", include_str!("../runtime/fixture.c"))?;
        let cflags = vec![format!("-DFOR_{}", tool.to_string().to_uppercase()), "-fno-builtin".into()];
        let sources = Sources::of_file(file, cflags);
        let plain = Self::from_library(&sources.build(Variant::Plain)?)?;
        Self { sources: Some(sources), is_guessed: false, ..plain }.under(tool)
    }

    /// The exported functions that no description covers, and that the lab therefore never calls.
    pub fn undescribed(&self) -> Vec<String> {
        let exports = elf::exports(self.plain_library()).ok().filter(|_| !self.description.is_empty());
        exports.map(|exports| undescribed(&exports, &self.description)).unwrap_or_default()
    }

    /// A manifest's contract, with what the library itself settles.
    pub(crate) fn settle(&self, given: Contract) -> Contract {
        self.api.complete(Contract {
            sets_errno: given.sets_errno.or(self.contract.sets_errno),
            threads: given.threads && self.contract.threads,
            remote_free: given.remote_free && self.contract.remote_free,
            reclaims: given.reclaims && self.contract.reclaims,
            ..given
        })
    }

    /// An error names `origin`, which is the file that the user knows.
    pub(crate) fn from_build(path: &Path, origin: &Path, given: &Given<'_>) -> Result<Self, Error> {
        let found = discover(path, given).map_err(|cause| Error::in_file(origin, cause))?;
        Ok(Self { coverage_runtime: coverage_runtime(path)?, ..found })
    }
}

/// What the lab recognises in a library by itself.
#[derive(Debug)]
pub struct Survey {
    /// `None` if it cannot be called until its functions are described.
    pub api: Option<Api>,
    pub prefix: String,
    /// Exported functions that a shipped description covers.
    pub recognised: Vec<String>,
    pub undescribed: Vec<String>,
}

pub fn survey(library: &Path) -> Result<Survey, Error> {
    let exports = elf::exports(library).map_err(|cause| Error::in_file(library, cause))?;
    Ok(match discover(library, &Given::default()) {
        Ok(Candidate { api, prefix, description, .. }) => {
            let undescribed = undescribed(&exports, &description);
            let is_described = |name: &String| description.iter().any(|function| function.name == *name);
            Survey {
                api: Some(api),
                prefix,
                recognised: exports.into_iter().filter(is_described).collect(),
                undescribed,
            }
        }
        Err(_) => {
            let undescribed = undescribed(&exports, &Description::default());
            Survey { api: None, prefix: String::new(), recognised: Vec::new(), undescribed }
        }
    })
}

/// Leaves out the names that C reserves, the lab's own, and all of a C library that has nothing to do with its heap.
fn undescribed(exports: &BTreeSet<String>, description: &Description) -> Vec<String> {
    let is_libc = exports.contains("gnu_get_libc_version");
    let is_public = |name: &str| !name.starts_with("lma_") && (!name.starts_with('_') || name.starts_with("_Z"));
    let is_wanted = |name: &&String| {
        let is_of_heap = !is_libc || name.starts_with("mall");
        is_public(name) && is_of_heap && description.iter().all(|function| function.name != **name)
    };
    exports.iter().filter(is_wanted).cloned().collect()
}

fn discover(path: &Path, given: &Given<'_>) -> Result<Candidate, String> {
    let library = std::path::absolute(path).map_err(|cause| cause.to_string())?;
    let exports = elf::exports(path)?;
    let api = match (given.api, Api::of(&exports)) {
        (Some(Api::Port), found @ (Api::Collector | Api::Rust | Api::Allocator)) => found,
        (given, found) => given.unwrap_or(found),
    };
    if let Some(symbol) = api.missing(&exports) {
        return Err(format!("it does not define {symbol}"));
    }
    if let Some(function) = given.functions.iter().find(|function| !exports.contains(&function.name)) {
        let line = function.line.unwrap_or(0);
        return Err(format!("it does not define {}, which line {line} of the manifest describes", function.name));
    }
    let mut candidate = Candidate::named(&library.file_name().unwrap_or_default().to_string_lossy(), api);
    (candidate.library, candidate.strategy) = (library, given.strategy);
    candidate.contract = candidate.contract.within(collectors::promises(api, path)?)?;
    candidate.vary = collectors::options(api);
    if api == Api::Allocator {
        let table = elf::constant(path, lma_port::allocator::TABLE).unwrap_or_default();
        candidate.contract.threads = table.get(lma_port::allocator::IS_SYNC_OFFSET) == Some(&1);
    }
    let has = |does| given.functions.iter().any(|function| function.does == does);
    let others = &exports - &given.functions.iter().map(|function| function.name.clone()).collect();
    let prefix = match (api, given.prefix) {
        (Api::Malloc, None) if has(Does::Alloc) && has(Does::Free) => None,
        (Api::Malloc, None) if has(Does::Alloc) => choose_prefix(&others, None).ok(),
        (Api::Malloc, Some(prefix)) if !given.functions.is_empty() => Some(prefix.into()),
        (Api::Malloc, prefix) => Some(choose_prefix(&exports, prefix)?),
        _ => Some(String::new()),
    };
    candidate.prefix = prefix.clone().unwrap_or_default();
    let mut shipped = api.functions(&candidate.prefix, given.strategy, |name| exports.contains(name));
    shipped.retain(|function| prefix.is_some() && others.contains(&function.name));
    candidate.description = Description::new([given.functions, &shipped].concat())?;
    candidate.interface = Interface::new(&candidate.description);
    let is_unused = |function: &&Function| {
        let has_role = candidate.interface.functions().any(|(_, used)| used == *function);
        function.line.is_some() && !has_role && function.does.verb().is_none_or(|verb| verb == Verb::Init)
    };
    if let Some(function) = candidate.description.iter().find(is_unused) {
        return Err(function.refusal("would never be called, since another does the same"));
    }
    if candidate.contract.collector.is_none() {
        candidate.description.narrow(&mut candidate.contract);
    }
    if api != Api::Malloc {
        return Ok(Candidate {
            discovered: given.api.is_none().then(|| format!("found the {api} interface")),
            ..candidate
        });
    }
    if !candidate.interface.has(Role::Malloc) {
        return Err("it needs a function that allocates a block of any size that the contract allows".into());
    }

    if given.prefix.is_none() && !candidate.prefix.is_empty() {
        let prefix = &candidate.prefix;
        candidate.discovered = Some(format!(
            "found {prefix}malloc and {prefix}free, so the prefix is {prefix:?} and they are taken for C's"
        ));
        candidate.is_guessed = true;
    }
    candidate.contract.sets_errno = Some(candidate.interface.get(Role::Malloc).is_some_and(|it| it.name == "malloc"));
    // A second C library in one process keeps off the program break, so it would not behave as it does alone.
    if let Some(system) = locate::system_libc().filter(|system| is_copy(path, system)) {
        candidate.discovered = Some(format!("a copy of {}, which stands in for it", system.display()));
        candidate.library = system;
    }
    let replaces_malloc = ["malloc", "free", "calloc", "realloc"].iter().all(|&name| exports.contains(name));
    Ok(Candidate { drop_in: replaces_malloc.then(|| candidate.library.clone()), ..candidate })
}

/// Confirms the `wanted` prefix, or finds the one with most of the malloc family.
fn choose_prefix(exports: &BTreeSet<String>, wanted: Option<&str>) -> Result<String, String> {
    let has = |prefix: &str, function: &str| exports.contains(&format!("{prefix}{function}"));
    let prefixes = exports.iter().filter_map(|name| name.strip_suffix("malloc"));
    let mut prefixes: Vec<&str> = prefixes.filter(|prefix| has(prefix, "free")).collect();
    let prefix = wanted.unwrap_or("");
    if prefixes.contains(&prefix) {
        return Ok(prefix.into());
    }
    if wanted.is_some() || prefixes.is_empty() {
        let others = prefixes.first().map(|other| format!(", but it has {other}malloc")).unwrap_or_default();
        return Err(format!("it does not define both {prefix}malloc and {prefix}free{others}"));
    }
    let family = ["calloc", "realloc", "aligned_alloc", "posix_memalign", "memalign"];
    let members = |prefix: &str| family.iter().filter(|function| has(prefix, function)).count();
    let most = prefixes.iter().map(|prefix| members(prefix)).max();
    prefixes.retain(|prefix| Some(members(prefix)) == most);
    match prefixes[..] {
        [only] => Ok(only.into()),
        _ => Err(format!("it has allocators with the prefixes {prefixes:?}; name one in a manifest")),
    }
}

/// Whether two different files have the same contents.
fn is_copy(path: &Path, original: &Path) -> bool {
    let size = |path: &Path| path.metadata().ok().map(|metadata| metadata.len());
    size(path) == size(original)
        && path.canonicalize().ok() != original.canonicalize().ok()
        && std::fs::read(path).ok() == std::fs::read(original).ok()
}
