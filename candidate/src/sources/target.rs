//! A library as a project's own build describes it, and the choice of the files that it needs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol};
use rayon::prelude::*;

use super::units::{Unit, Units, is_cxx};
use super::variant::Variant;
use crate::Error;

const BESIDE_THE_LIBRARY: [&str; 12] = [
    "test",
    "tests",
    "testing",
    "unittest",
    "bench",
    "benches",
    "benchmark",
    "benchmarks",
    "example",
    "examples",
    "fuzz",
    "fuzzing",
];

pub struct Target {
    pub own: Units,
    /// The files of other libraries, of which it takes those that define what it calls.
    pub libraries: Vec<Unit>,
    /// Whether the build says what is linked. If not, `own` may hold several definitions of one function, and
    /// `libraries` anything at all.
    pub is_exact: bool,
    /// How the files of a program that uses it are compiled.
    pub users: Vec<Unit>,
}

/// Whether the name of a target, a folder or a file says that it tests or shows off a library.
pub fn is_beside_the_library(name: &Path) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    name.split(|letter: char| !letter.is_alphanumeric()).any(|word| BESIDE_THE_LIBRARY.contains(&word))
}

/// Whether it is a program's. Many an allocator has a `main` behind an `#ifdef`, which does not count.
pub fn has_main(unit: &Unit) -> bool {
    let is_in = |text: &[u8]| {
        let text = String::from_utf8_lossy(text);
        text.match_indices("main").any(|(at, _)| {
            text[..at].ends_with(char::is_whitespace)
                && text[..at].trim_end().ends_with("int")
                && text[at + "main".len()..].trim_start().starts_with('(')
        })
    };
    std::fs::read(&unit.file).is_ok_and(|text| is_in(&text))
        && unit.preprocessed(Variant::Plain).ok().is_none_or(|text| is_in(&text))
}

/// What an object file gives and takes.
#[derive(Default)]
struct Symbols {
    object: PathBuf,
    strong: BTreeSet<String>,
    weak: BTreeSet<String>,
    undefined: BTreeSet<String>,
}

impl Symbols {
    fn of(unit: &Unit) -> Result<Self, Error> {
        let object = unit.object(Variant::Plain)?;
        let bytes = std::fs::read(&object).map_err(|cause| Error::in_file(&object, cause))?;
        let file = object::File::parse(&bytes[..]).map_err(|cause| Error::in_file(&unit.file, cause))?;
        let mut symbols = Self { object, ..Self::default() };
        for symbol in file.symbols().filter(|symbol| !symbol.is_local()) {
            let is_unique = matches!(symbol.flags(), object::SymbolFlags::Elf { st_info, .. } if st_info >> 4 == object::elf::STB_GNU_UNIQUE);
            let set = match (symbol.is_undefined(), symbol.is_weak() || symbol.is_common() || is_unique) {
                (true, true) => continue,
                (true, false) => &mut symbols.undefined,
                (false, true) => &mut symbols.weak,
                (false, false) => &mut symbols.strong,
            };
            set.extend(symbol.name().map(Into::into));
        }
        Ok(symbols)
    }

    fn defined(&self) -> impl Iterator<Item = &String> {
        self.strong.iter().chain(&self.weak)
    }
}

impl Target {
    /// Adds a file of the manifest's own, which is compiled as a user of the library would be.
    pub fn add(&mut self, directory: &Path, file: &Path) {
        let unit = match self.users.iter().find(|user| is_cxx(&user.file) == is_cxx(file)) {
            Some(user) => Unit { file: directory.join(file), ..user.clone() },
            None => Unit::new(directory, file, Vec::new()),
        };
        self.own.units.push(unit);
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Unit> {
        self.own.units.iter_mut().chain(&mut self.libraries)
    }

    /// Its own files, and those of the libraries that a linker would take.
    pub fn needed(self) -> Result<Units, Error> {
        let Self { own: mut units, libraries, is_exact, .. } = self;
        if is_exact && libraries.is_empty() {
            return Ok(units);
        }
        let own: Vec<_> = units.units.par_iter().map(Symbols::of).collect::<Result<_, _>>()?;
        let mut taken = Vec::<Symbols>::new();
        for (unit, symbols) in std::mem::take(&mut units.units).into_iter().zip(own) {
            if is_exact || taken.iter().all(|earlier| earlier.strong.is_disjoint(&symbols.strong)) {
                units.units.push(unit);
                taken.push(symbols);
            }
        }
        if !is_exact && taken.iter().flat_map(|it| &it.undefined).any(|name| name.starts_with("__atomic_")) {
            units.link_flags.push("-latomic".into());
        }
        if libraries.is_empty() || !is_exact && lacks_nothing(&units, &taken) {
            return Ok(units);
        }

        // Where the build does not say, another library's `malloc` or `memcpy` must not stand in for the system's.
        let system = crate::locate::system_libc().filter(|_| !is_exact);
        let system = system.and_then(|libc| lma_sys::elf::exports(&libc).ok()).unwrap_or_default();
        let offered = libraries.into_par_iter().map(|unit| Symbols::of(&unit).map(|symbols| (unit, symbols)));
        let mut offered: Vec<_> = offered.filter(|it| is_exact || it.is_ok()).collect::<Result<_, _>>()?;
        loop {
            let defined: BTreeSet<_> = taken.iter().flat_map(Symbols::defined).chain(&system).collect();
            let wanted = taken.iter().flat_map(|it| &it.undefined).filter(|name| !defined.contains(name));
            let wanted: BTreeSet<_> = wanted.collect();
            let next = offered.iter().position(|(_, symbols)| symbols.defined().any(|name| wanted.contains(name)));
            let Some((unit, symbols)) = next.map(|index| offered.remove(index)) else { return Ok(units) };
            units.units.push(unit);
            taken.push(symbols);
        }
    }
}

fn lacks_nothing(units: &Units, symbols: &[Symbols]) -> bool {
    let mut strict = units.clone();
    strict.link_flags.push("-Wl,--no-undefined".into());
    strict.link_cached(&Vec::from_iter(symbols.iter().map(|it| it.object.clone())), Variant::Plain).is_ok()
}
