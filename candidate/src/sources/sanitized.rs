//! Checks that a sanitizer can see the code of a candidate that was built for it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};

/// Libraries that an allocator may call and that hold no part of it.
const SUPPORT_LIBRARIES: [&str; 15] = [
    "atomic",
    "atomic_ops",
    "c",
    "c++",
    "c++abi",
    "dl",
    "gcc",
    "gcc_s",
    "m",
    "numa",
    "pthread",
    "rt",
    "stdc++",
    "unwind",
    "hwloc",
];
/// The names of the functions that a sanitizer calls to check an operation go on with one of these.
const CHECKS: [&str; 8] = ["report", "load", "store", "mem", "read", "write", "atomic", "warning"];
/// A library that calls none of these has no memory to give out but its own variables.
const MEMORY_SOURCES: [&str; 7] = ["mmap", "mmap64", "sbrk", "brk", "syscall", "malloc", "aligned_alloc"];

/// Says why `tool` would be blind to the allocator that `objects` and `cflags`, in `directory`, are linked into.
pub fn check(tool: &str, objects: &[PathBuf], cflags: &[String], directory: &Path) -> Result<(), String> {
    let prefix = format!("__{tool}_");
    let is_instrumented = |path: &PathBuf| {
        let bytes = std::fs::read(directory.join(path)).unwrap_or_default();
        bytes.windows(prefix.len()).any(|window| window == prefix.as_bytes())
    };
    if let Some((name, _)) = linked_files(cflags).find(|(_, paths)| !paths.iter().any(is_instrumented)) {
        return Err(format!("it cannot see into {name}, which was built without it; list its files under `sources`"));
    }

    let mut code = Code::default();
    for object in objects {
        code.read(object, &prefix).map_err(|cause| format!("{}: {cause}", object.display()))?;
    }
    let calls = |names: &[&str]| code.callees.iter().any(|callee| names.contains(&callee.as_str()));
    if calls(&["dlopen", "dlmopen"]) && !calls(&MEMORY_SOURCES) {
        return Err("it cannot see into the library that the sources open; list its files under `sources`".into());
    }
    // An allocator may exempt a few functions on purpose, and a compiler leaves out checks that cannot fail.
    let (checked, unchecked): (Vec<_>, Vec<_>) = code.functions.iter().partition(|(_, function)| function.checks > 0);
    let operations = |functions: &[(&String, &Function)]| -> usize {
        functions.iter().map(|(_, function)| function.accesses + function.checks).sum()
    };
    if operations(&checked) >= operations(&unchecked) {
        return Ok(());
    }
    let largest = unchecked.iter().max_by_key(|(_, function)| function.accesses);
    let example = largest.map(|(name, _)| format!(", such as {name}")).unwrap_or_default();
    Err(format!("it has no checks in most of the code{example}; look for `no_sanitize` attributes or an ignore list"))
}

/// Each archive, object or library that the flags add, with the paths at which the linker would look for it.
fn linked_files(cflags: &[String]) -> impl Iterator<Item = (String, Vec<PathBuf>)> {
    let words: Vec<_> = cflags
        .iter()
        .flat_map(|flag| flag.strip_prefix("-Wl,").map_or(vec![&flag[..]], |list| list.split(',').collect()))
        .collect();
    let values = |option: &str| -> Vec<&str> {
        let followers = words.iter().skip(1).chain([&""]);
        let values = words.iter().zip(followers).filter_map(|(word, &next)| Some((word.strip_prefix(option)?, next)));
        values.map(|(joined, next)| if joined.is_empty() { next } else { joined }).collect()
    };
    let (folders, sonames) = (values("-L"), values("-soname"));
    let by_name = values("-l").into_iter().map(|name| {
        let files = name
            .strip_prefix(':')
            .map_or(vec![format!("lib{name}.so"), format!("lib{name}.a")], |file| vec![file.into()]);
        let paths = folders.iter().flat_map(|folder| files.iter().map(move |file| Path::new(folder).join(file)));
        (name.strip_prefix(':').map_or(format!("lib{name}"), str::to_owned), paths.collect())
    });
    let is_file = |word: &&&str| {
        let has_ending = [".a", ".o", ".so"].iter().any(|ending| word.ends_with(ending)) || word.contains(".so.");
        has_ending && !word.starts_with('-') && !sonames.contains(word)
    };
    let by_path = words.iter().filter(is_file).map(|&path| (path.to_owned(), vec![path.into()]));
    let is_support = |file: &str| {
        let name = file.rsplit('/').next().and_then(|name| name.strip_prefix("lib")?.split('.').next());
        name.is_some_and(|name| SUPPORT_LIBRARIES.contains(&name) || name.ends_with("san"))
    };
    by_name.chain(by_path).filter(|(file, _)| !is_support(file)).collect::<Vec<_>>().into_iter()
}

#[derive(Default)]
struct Code {
    functions: BTreeMap<String, Function>,
    callees: Vec<String>,
}

#[derive(Default)]
struct Function {
    /// Instructions that go through a pointer.
    accesses: usize,
    /// Calls of the sanitizer's checks.
    checks: usize,
}

impl Code {
    fn read(&mut self, path: &Path, prefix: &str) -> Result<(), Box<dyn std::error::Error>> {
        let bytes = std::fs::read(path)?;
        let file = object::File::parse(&bytes[..])?;
        self.callees
            .extend(file.symbols().filter(|it| it.is_undefined()).filter_map(|it| it.name().ok().map(Into::into)));
        let is_check = |target| {
            let RelocationTarget::Symbol(index) = target else { return false };
            let name = file.symbol_by_index(index).and_then(|symbol| symbol.name()).unwrap_or_default();
            name.strip_prefix(prefix)
                .is_some_and(|rest| prefix == "__ubsan_" || CHECKS.iter().any(|it| rest.starts_with(it)))
        };
        let mut checks_by_section = BTreeMap::new();
        for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
            let Some(index) = symbol.section_index() else { continue };
            let section = file.section_by_index(index)?;
            let checks: &Vec<u64> = checks_by_section.entry(index.0).or_insert_with(|| {
                section.relocations().filter(|(_, it)| is_check(it.target())).map(|(offset, _)| offset).collect()
            });
            let (start, size) = (symbol.address(), symbol.size());
            let text = section.data_range(start, size)?.unwrap_or_default();
            // gcc moves the calls that report an error into a part of their own, such as `malloc.cold`.
            let function =
                self.functions.entry(symbol.name()?.split('.').next().unwrap_or_default().into()).or_default();
            function.accesses += Decoder::new(64, text, DecoderOptions::NONE).into_iter().filter(uses_pointer).count();
            function.checks += checks.iter().filter(|offset| (start..start + size).contains(offset)).count();
        }
        Ok(())
    }
}

/// Leaves out the stack frame and named variables, which often need no check.
fn uses_pointer(instruction: &Instruction) -> bool {
    !matches!(instruction.memory_base(), Register::None | Register::RSP | Register::RBP | Register::RIP)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
}
