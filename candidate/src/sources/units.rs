//! Compiles C and C++ files, and links them into a shared library. Each object file is cached by itself.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::copy::Copy;
use super::sanitized;
use super::variant::Variant;
use crate::toolchain::{cc, cxx, logged, run, words};
use crate::{Error, cache};

/// Without `-fno-builtin-malloc`, a compiler turns an allocator's own `calloc` into a call to itself.
const COMMON_FLAGS: [&str; 5] = ["-O2", "-g", "-fPIC", "-pthread", "-fno-builtin-malloc"];

/// One file, and how it is compiled.
#[derive(Clone, Debug)]
pub struct Unit {
    /// An absolute path.
    pub file: PathBuf,
    /// The compiler runs here.
    pub directory: PathBuf,
    /// The program and its first arguments.
    pub compiler: Vec<OsString>,
    pub flags: Vec<String>,
}

/// All that goes into one library.
#[derive(Clone, Debug)]
pub struct Units {
    pub units: Vec<Unit>,
    /// The linker runs here.
    pub directory: PathBuf,
    pub link_flags: Vec<String>,
    /// Where the files are, if they are not compiled in the user's own tree.
    pub copy: Option<Copy>,
}

pub fn is_cxx(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ["cc", "cpp", "cxx", "c++", "C"].iter().any(|cxx| ending == *cxx))
}

/// Whether it is C, C++ or assembly.
pub fn is_compiled(file: &Path) -> bool {
    is_cxx(file) || file.extension().is_some_and(|ending| ["c", "s", "S"].iter().any(|known| ending == *known))
}

impl Unit {
    /// For `$CC` or `$CXX`.
    pub fn new(directory: &Path, file: &Path, flags: Vec<String>) -> Self {
        let compiler = words(&if is_cxx(file) { cxx() } else { cc() });
        Self { file: directory.join(file), directory: directory.into(), compiler, flags }
    }

    pub fn compiler(&self) -> Command {
        let mut command = Command::new(&self.compiler[0]);
        command.args(&self.compiler[1..]).current_dir(&self.directory);
        command
    }

    pub fn command(&self, variant: Variant) -> Command {
        let mut command = variant.compiler(self.compiler());
        command
            .current_dir(&self.directory)
            .args(COMMON_FLAGS)
            .args(&self.flags)
            .args(variant.compile_flags())
            .arg(&self.file);
        command
    }

    /// Gives the command and its warnings.
    pub fn compile(&self, variant: Variant, object: &Path) -> Result<String, Error> {
        logged(self.command(variant).arg("-c").arg("-o").arg(object))
    }

    pub fn preprocessed(&self, variant: Variant) -> Result<Vec<u8>, Error> {
        // Sources that print `__TIME__`, as mimalloc's do, would otherwise be new every second.
        let text = run(self.command(variant).arg("-E").env("SOURCE_DATE_EPOCH", "0"))?.stdout;
        // Plain assembly is not preprocessed. The compiler is left to complain of a file that is missing.
        Ok(if text.is_empty() { std::fs::read(&self.file).unwrap_or_default() } else { text })
    }

    /// The command, the compiler's version and the preprocessed text, which covers every header.
    fn identity(&self, variant: Variant) -> Result<Vec<u8>, Error> {
        let version = run(variant.compiler(self.compiler()).arg("--version"))?.stdout;
        Ok([format!("{:?}", self.command(variant)).into_bytes(), version, self.preprocessed(variant)?].concat())
    }

    pub fn object(&self, variant: Variant) -> Result<PathBuf, Error> {
        cache::make_logged("unit.o", self.identity(variant)?, |object| self.compile(variant, object))
    }
}

impl Units {
    /// The flags go to the compiler and to the linker.
    pub fn with_flags(mut self, flags: &[String]) -> Self {
        self.units.iter_mut().for_each(|unit| unit.flags.extend_from_slice(flags));
        self.link_flags.extend_from_slice(flags);
        self
    }

    pub fn build(&self, variant: Variant) -> Result<PathBuf, Error> {
        let objects: Vec<_> = self.units.par_iter().map(|unit| unit.object(variant)).collect::<Result<_, _>>()?;
        self.link_cached(&objects, variant)
    }

    pub fn link_cached(&self, objects: &[PathBuf], variant: Variant) -> Result<PathBuf, Error> {
        let commands = format!("{objects:?}{:?}{:?}", variant.link_arguments()?, self.link_flags);
        let identity = [commands.into_bytes(), self.linked_files().concat()].concat();
        cache::make_logged(&format!("lib{variant}.so"), identity, |library| {
            let logs = objects.iter().flat_map(|object| std::fs::read_to_string(object.with_extension("log")));
            Ok(logs.collect::<String>() + &self.link(objects, variant, library)?)
        })
    }

    /// Builds past the cache, with the objects beside `library`. Gives the commands and their warnings.
    pub fn build_at(&self, library: &Path, variant: Variant) -> Result<String, Error> {
        let objects = self.objects_beside(library);
        let logs = self.units.par_iter().zip(&objects).map(|(unit, object)| unit.compile(variant, object));
        Ok(logs.collect::<Result<String, _>>()? + &self.link(&objects, variant, library)?)
    }

    pub fn objects_beside(&self, library: &Path) -> Vec<PathBuf> {
        (0..self.units.len()).map(|index| library.with_file_name(format!("{index}.o"))).collect()
    }

    pub fn link(&self, objects: &[PathBuf], variant: Variant, library: &Path) -> Result<String, Error> {
        if let Variant::Sanitized(tool) = variant {
            sanitized::check(&tool.to_string(), objects, &self.link_flags, &self.directory)
                .map_err(|cause| Error::Blocked(format!("{tool} cannot be used: {cause}")))?;
        }
        let mut link = self.linker();
        link.args(["-shared", "-pthread", "-o"]).arg(library).args(objects);
        logged(link.args(variant.link_arguments()?).args(&self.link_flags))
    }

    /// The C++ compiler if any file needs it, since that one adds the C++ library.
    pub fn linker(&self) -> Command {
        let mut linker = self.units.iter().max_by_key(|unit| is_cxx(&unit.file)).map_or_else(cc, Unit::compiler);
        linker.current_dir(&self.directory);
        linker
    }

    /// Evidence holds it, so it must not change between releases.
    pub fn fingerprint(&self, variant: Variant) -> Result<String, Error> {
        let mut hash = Sha256::new();
        hash.update(format!("{variant:?}{:?}", variant.link_arguments()?));
        for unit in &self.units {
            hash.update(unit.identity(variant)?);
        }
        self.linked_files().iter().for_each(|contents| hash.update(contents));
        Ok(hex::encode(&hash.finalize()[..16]))
    }

    /// The contents of the archives and objects that the flags name.
    fn linked_files(&self) -> Vec<Vec<u8>> {
        let is_linked = |flag: &&Path| flag.extension().is_some_and(|ending| ending == "a" || ending == "o");
        let files = self.link_flags.iter().map(Path::new).filter(is_linked);
        files.map(|file| std::fs::read(self.directory.join(file)).unwrap_or_default()).collect()
    }

    /// The path under which the user knows a file.
    pub fn original(&self, file: &Path) -> PathBuf {
        self.copy.as_ref().map_or(file.into(), |copy| copy.original(file))
    }

    /// Each file that is not the system's, with the units that include it.
    pub fn includes(&self) -> Result<BTreeMap<PathBuf, Vec<usize>>, Error> {
        let mut includes = BTreeMap::<_, Vec<_>>::new();
        for (index, unit) in self.units.iter().enumerate() {
            let rule = run(unit.command(Variant::Plain).args(["-MM", "-MT", "object"]))?.stdout;
            for file in prerequisites(&String::from_utf8_lossy(&rule)).iter().chain([&unit.file]) {
                includes.entry(unit.directory.join(file)).or_default().push(index);
            }
        }
        Ok(includes)
    }
}

/// The files after the colon of a rule for make, as compilers and Cargo write it.
pub fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let list = rule.split_once(": ").unwrap_or_default().1;
    let list = list.replace("\\\n", " ").replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$");
    list.split_ascii_whitespace().map(|file| file.replace('\0', " ").into()).collect()
}
