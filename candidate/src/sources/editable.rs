//! A throwaway copy of a candidate's code, which mutation testing changes one file at a time.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::cargo::Wrapper;
use super::copy::{Copy, write_if_changed};
use super::rustc::Settings;
use super::units::{Unit, Units, is_compiled};
use super::variant::Variant;
use crate::{Error, cache};

pub struct Editable {
    pub files: Vec<EditableFile>,
    /// Each build replaces it. At first it has the unchanged code.
    pub library: PathBuf,
    /// Of that first build.
    pub log: String,
    build: Build,
}

pub struct EditableFile {
    /// Where the user has it.
    pub original: PathBuf,
    pub text: Vec<u8>,
    copy: PathBuf,
    /// The units that include it.
    users: Vec<usize>,
}

enum Build {
    Units(Units),
    Crate(Box<Wrapper>),
}

impl EditableFile {
    fn read(original: PathBuf, copy: PathBuf) -> Result<Self, Error> {
        let text = fs::read(&copy).map_err(|cause| Error::in_file(&original, cause))?;
        Ok(Self { original, text, copy, users: Vec::new() })
    }
}

impl Editable {
    /// Headers are copied in any case, but only offered for a change `with_headers`.
    pub(super) fn of_units(units: &Units, with_headers: bool, folder: &Path) -> Result<Self, Error> {
        let (copy, cache) = (Copy::within(folder), cache::directory()?);
        let mut files = BTreeMap::new();
        for (file, users) in units.includes()? {
            let (path, text) = (copy.of(&file), fs::read(&file).map_err(|cause| Error::in_file(&file, cause))?);
            let path = write_if_changed(&path, text).and_then(|()| path.canonicalize());
            let path = path.map_err(|cause| cache::blocked(folder, cause))?;
            let original = units.original(&file);
            if with_headers && !original.starts_with(&cache) || units.units.iter().any(|unit| unit.file == file) {
                // One file can be included under several paths.
                files.entry(path.clone()).or_insert(EditableFile::read(original, path)?).users.extend(users);
            }
        }
        let moved = units.units.iter().map(|unit| moved(unit, &copy)).collect();
        // Quick to build, and a change to code that is not compiled leaves the library the same to the byte.
        let units = Units { units: moved, ..units.clone() }.with_flags(&["-O0", "-g0", "-w"].map(Into::into));
        let library = folder.join("mutant.so");
        let log = units.build_at(&library, Variant::Plain)?;
        Ok(Self { files: files.into_values().collect(), library, log, build: Build::Units(units) })
    }

    pub(super) fn of_crate(wrapper: Wrapper) -> Result<Self, Error> {
        let (library, log) = wrapper.build(&Settings::for_mutants())?;
        let is_code = |file: &PathBuf| {
            is_compiled(file) || file.extension().is_some_and(|ending| ending == "rs") && !file.ends_with("build.rs")
        };
        let files = wrapper.files(&library).into_iter().filter(is_code);
        let files =
            files.map(|file| EditableFile::read(wrapper.copy.original(&file), file)).collect::<Result<_, _>>()?;
        Ok(Self { files, library, log, build: Build::Crate(wrapper.into()) })
    }

    /// Builds with `text` in place of one of the files. `BadInput` says that it does not compile.
    pub fn build_with(&self, file: &EditableFile, text: &[u8]) -> Result<(), Error> {
        let write = |text| fs::write(&file.copy, text).map_err(|cause| cache::blocked(&file.copy, cause));
        write(text)?;
        let built = match &self.build {
            Build::Crate(wrapper) => wrapper.build(&Settings::for_mutants()).map(drop),
            Build::Units(units) => self.relink(units, &file.users),
        };
        write(&file.text).and(built)
    }

    fn relink(&self, units: &Units, changed: &[usize]) -> Result<(), Error> {
        let mut objects = units.objects_beside(&self.library);
        for (_, (unit, object)) in units.units.iter().zip(&mut objects).enumerate().filter(|it| changed.contains(&it.0))
        {
            object.set_extension("mutant.o");
            unit.compile(Variant::Plain, object)?;
        }
        units.link(&objects, Variant::Plain, &self.library).map(drop)
    }
}

/// The unit with its file in the copy, and with each folder of headers looked for there first.
fn moved(unit: &Unit, copy: &Copy) -> Unit {
    let place = |path: &str| copy.of(&unit.directory.join(path)).to_string_lossy().into_owned();
    let (mut first, mut flags) = (Vec::new(), unit.flags.clone());
    for (index, flag) in unit.flags.iter().enumerate() {
        let next = unit.flags.get(index + 1).map_or("", String::as_str);
        for (option, joined) in ["-I", "-iquote"].map(|option| (option, flag.strip_prefix(option))) {
            first.extend(
                joined.map(|joined| format!("{option}{}", place(if joined.is_empty() { next } else { joined }))),
            );
        }
        if flag == "-include" && Path::new(&place(next)).is_file() {
            flags[index + 1] = place(next);
        }
    }
    Unit { file: copy.of(&unit.file), flags: [first, flags].concat(), ..unit.clone() }
}
