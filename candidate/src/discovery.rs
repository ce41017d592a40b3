//! Works out from a library's file how it is to be called.

use std::collections::BTreeSet;
use std::path::Path;

use lma_sys::elf;

use crate::sources::coverage_runtime;
use crate::{
    Api, Candidate, Error, Function, Interface, Role, Sources, Strategy, Tool, Variant, cache, collectors, locate,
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

    /// An error names `origin`, which is the file that the user knows.
    pub(crate) fn from_build(path: &Path, origin: &Path, given: &Given<'_>) -> Result<Self, Error> {
        let found = discover(path, given).map_err(|cause| Error::in_file(origin, cause))?;
        Ok(Self { coverage_runtime: coverage_runtime(path)?, ..found })
    }
}

fn discover(path: &Path, given: &Given<'_>) -> Result<Candidate, String> {
    let library = std::path::absolute(path).map_err(|cause| cause.to_string())?;
    let exports = elf::exports(path)?;
    let api = match (given.api, Api::of(&exports)) {
        (Some(Api::Port), found @ (Api::Collector | Api::Rust)) => found,
        (given, found) => given.unwrap_or(found),
    };
    let described = given.functions.iter().map(|function| &function.name[..]);
    if let Some(symbol) = api.missing(&exports).or(described.into_iter().find(|&name| !exports.contains(name))) {
        return Err(format!("it does not define {symbol}"));
    }
    let mut candidate = Candidate::named(&library.file_name().unwrap_or_default().to_string_lossy(), api);
    (candidate.library, candidate.strategy) = (library, given.strategy);
    candidate.contract = candidate.contract.within(collectors::promises(api, path)?)?;
    let is_described = [Role::Malloc, Role::Free].iter().all(|&role| Interface::new(given.functions).has(role));
    let prefix = match (api, given.prefix) {
        (Api::Malloc, None) if is_described => None,
        (Api::Malloc, Some(prefix)) if !given.functions.is_empty() => Some(prefix.into()),
        (Api::Malloc, prefix) => Some(choose_prefix(&exports, prefix)?),
        _ => Some(String::new()),
    };
    candidate.prefix = prefix.clone().unwrap_or_default();
    let is_built_in =
        |name: &str| prefix.is_some() && exports.contains(name) && given.functions.iter().all(|it| it.name != name);
    let built_in = api.functions(&candidate.prefix, given.strategy, is_built_in);
    candidate.interface = Interface::new(&[given.functions, &built_in].concat());
    let is_unused = |function: &&Function| candidate.interface.functions().all(|(_, used)| used != *function);
    if let Some(Function { name, .. }) = given.functions.iter().find(is_unused) {
        return Err(format!("the function {name} would never be called, since another does the same"));
    }
    if api != Api::Malloc {
        return Ok(Candidate {
            discovered: given.api.is_none().then(|| format!("found the {api} interface")),
            ..candidate
        });
    }
    if !candidate.interface.has(Role::Malloc) || !candidate.interface.has(Role::Free) {
        return Err("it needs a function that allocates and one that frees".into());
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
