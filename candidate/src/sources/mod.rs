//! Builds a candidate's code into shared libraries, from a list of files or by the project's own build.

mod cargo;
mod cmake;
mod compile_commands;
mod copy;
mod editable;
mod flags;
mod rustc;
mod sanitized;
mod target;
mod units;
mod variant;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::toolchain::cc;
use crate::{Error, Tool, cache};
pub use cargo::{Cargo, Package};
pub use cmake::Cmake;
pub use compile_commands::CompileCommands;
pub use copy::OUT;
pub use editable::Editable;
use rustc::Settings;
pub use target::{has_main, is_beside_the_library};
use units::Units;
pub use units::{Unit, is_compiled};
pub use variant::Variant;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sources {
    /// The manifest's, so that relative files and flags mean what its author meant.
    directory: PathBuf,
    files: Vec<PathBuf>,
    cflags: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    project: Option<Project>,
    /// The project hides every symbol, as a static library may, so it is built without `-fvisibility=hidden`.
    #[serde(default)]
    exports_all: bool,
    #[serde(skip)]
    known: Arc<Known>,
}

/// A build that the code has of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Project {
    Cargo(Cargo),
    Cmake(Cmake),
    CompileCommands(CompileCommands),
}

/// What has been worked out. One command keeps to it, even if the files change meanwhile.
#[derive(Debug, Default)]
struct Known {
    root: OnceLock<PathBuf>,
    units: OnceLock<Units>,
    libraries: Mutex<Vec<(Variant, PathBuf)>>,
}

impl Sources {
    pub(crate) fn new(directory: &Path, files: Vec<PathBuf>, cflags: Vec<String>, project: Option<Project>) -> Self {
        Self { directory: directory.into(), files, cflags, project, exports_all: false, known: Arc::default() }
    }

    /// One file of the lab's own.
    pub(crate) fn of_file(file: PathBuf, cflags: Vec<String>) -> Self {
        Self::new("/".as_ref(), vec![file], cflags, None)
    }

    pub fn project(&self) -> Option<&Project> {
        self.project.as_ref()
    }

    fn cargo(&self) -> Option<&Cargo> {
        if let Some(Project::Cargo(cargo)) = &self.project { Some(cargo) } else { None }
    }

    pub fn is_crate(&self) -> bool {
        self.cargo().is_some()
    }

    /// The Rust in the manifest that exports a crate's allocator.
    pub fn export(&self) -> Option<&str> {
        self.cargo()?.export.as_deref()
    }

    /// The libraries that have been built so far.
    pub fn builds(&self) -> Vec<(Variant, PathBuf)> {
        self.known.libraries.lock().expect("nothing panics under it").clone()
    }

    /// Takes those of another process, which spares this one the look at every file.
    pub fn adopt(&self, builds: &[(Variant, PathBuf)]) {
        self.known.libraries.lock().expect("nothing panics under it").extend_from_slice(builds);
    }

    /// The target of a C or C++ project, if it has a name.
    pub fn target(&self) -> Option<&str> {
        let (Project::Cmake(Cmake { target, .. }) | Project::CompileCommands(CompileCommands { target, .. })) =
            self.project.as_ref()?
        else {
            return None;
        };
        target.as_deref().filter(|name| !name.is_empty())
    }

    /// Each library that the manifest may mean, the likeliest first.
    pub(crate) fn choices(self) -> Result<Vec<Self>, Error> {
        let projects: Vec<_> = match &self.project {
            None | Some(Project::Cargo(_)) => return Ok(vec![self]),
            Some(Project::Cmake(cmake @ Cmake { target: None, .. })) => {
                let targets = cmake.libraries(&self.directory)?.into_iter().map(Some);
                targets.map(|target| Project::Cmake(Cmake { target, ..cmake.clone() })).collect()
            }
            Some(Project::CompileCommands(all @ CompileCommands { target: None, .. })) if all.files.is_empty() => {
                let targets = all.libraries(&self.directory)?.into_iter().map(Some);
                targets.map(|target| Project::CompileCommands(CompileCommands { target, ..all.clone() })).collect()
            }
            Some(_) => Vec::new(),
        };
        let projects = if projects.is_empty() { Vec::from_iter(self.project.clone()) } else { projects };
        let choice = |project: &Project, exports_all| Self {
            project: Some(project.clone()),
            exports_all,
            known: Arc::default(),
            ..self.clone()
        };
        Ok(projects.iter().flat_map(|project| [choice(project, false), choice(project, true)]).collect())
    }

    fn units(&self) -> Result<&Units, Error> {
        if let Some(units) = self.known.units.get() {
            return Ok(units);
        }
        let mut target = match &self.project {
            Some(Project::Cmake(cmake)) => cmake.target(&self.directory)?,
            Some(Project::CompileCommands(commands)) => commands.target(&self.directory)?,
            None | Some(Project::Cargo(_)) => {
                let own =
                    Units { units: Vec::new(), directory: self.directory.clone(), link_flags: Vec::new(), copy: None };
                target::Target { own, libraries: Vec::new(), is_exact: true, users: Vec::new() }
            }
        };
        self.files.iter().for_each(|file| target.add(&self.directory, file));
        if target.own.units.is_empty() {
            return Err(Error::BadInput(
                "the build has no library with a file to compile; for a header-only one, name its target and list \
                 under `sources` a file that defines its functions"
                    .into(),
            ));
        }
        let cflags =
            if self.project.is_some() { flags::anchored(&self.cflags, &self.directory) } else { self.cflags.clone() };
        for Unit { flags, .. } in target.all() {
            flags.retain(|flag| !self.exports_all || !flag.starts_with("-fvisibility="));
            flags.extend_from_slice(&cflags);
        }
        target.own.link_flags.extend(cflags);
        let copy = target.own.copy.clone();
        let units = target.needed().map_err(|error| copy.iter().fold(error, |error, copy| copy.explain(error)))?;
        Ok(self.known.units.get_or_init(|| units))
    }

    /// Does something with the units, and makes an error speak of the user's own files.
    fn with_units<T>(&self, work: impl FnOnce(&Units) -> Result<T, Error>) -> Result<T, Error> {
        let units = self.units()?;
        work(units).map_err(|error| units.copy.iter().fold(error, |error, copy| copy.explain(error)))
    }

    /// The log of the build stays beside the library, with the ending `log`.
    pub fn build(&self, variant: Variant) -> Result<PathBuf, Error> {
        if let Some((_, library)) = self.builds().into_iter().find(|(built, _)| *built == variant) {
            return Ok(library);
        }
        let library = match self.cargo() {
            Some(cargo) => self.build_crate(cargo, variant),
            None => self.with_units(|units| units.build(variant)),
        };
        let library = library.map_err(|error| match (error, variant) {
            // Rust before 1.90, and that of some distributions, links without LLVM.
            (Error::BadInput(text), Variant::Sanitized(Tool::Tsan)) if self.is_crate() => Error::Blocked(format!(
                "tsan cannot be used: a crate needs a toolchain that links with rust-lld; {text}"
            )),
            (Error::BadInput(text), Variant::Sanitized(Tool::Msan)) if text.contains("MemorySanitizerPass") => {
                let remedy = "name a newer one in $CLANG, or build with -fno-exceptions";
                Error::Blocked(format!(
                    "msan cannot be used: Clang has crashed, as 14 does on C++ exceptions; {remedy}"
                ))
            }
            (Error::BadInput(text), Variant::Sanitized(Tool::Msan)) => {
                Error::Blocked(format!("msan cannot be used: it needs Clang 14 or later, with which {text}"))
            }
            (error, _) => error,
        })?;
        // This takes seconds for a large library, which are better spent now than in a search's time.
        (variant == Variant::Scheduled).then(|| crate::call_sites::call_sites(&library));
        self.adopt(&[(variant, library.clone())]);
        Ok(library)
    }

    fn build_crate(&self, cargo: &Cargo, variant: Variant) -> Result<PathBuf, Error> {
        let located = cargo.locate(&self.directory)?;
        let (folder, _lock) = cache::folder(located.1.manifest_path.as_os_str().as_encoded_bytes())?;
        let (built, log) = cargo.wrap(&self.directory, located, &folder)?.build(&Settings::of(variant)?)?;
        let bytes = std::fs::read(&built).map_err(|cause| cache::blocked(&built, cause))?;
        cache::make_logged(&format!("lib{variant}.so"), &bytes, |library| {
            std::fs::write(library, &bytes).map(|()| log).map_err(|cause| cache::blocked(library, cause))
        })
    }

    /// The plain build of C or C++ with more flags.
    pub(crate) fn build_with(&self, flags: &[String]) -> Result<PathBuf, Error> {
        self.with_units(|units| units.clone().with_flags(flags).build(Variant::Plain))
    }

    /// Builds a library of the caller's own, with the objects of C and C++ beside it. Gives the log.
    pub fn build_at(&self, library: &Path, variant: Variant) -> Result<String, Error> {
        if !self.is_crate() {
            return self.with_units(|units| units.build_at(library, variant));
        }
        let built = self.build(variant)?;
        std::fs::copy(&built, library).map_err(|cause| cache::blocked(library, cause))?;
        Ok(std::fs::read_to_string(built.with_extension("log")).unwrap_or_default())
    }

    /// Changes with anything that goes into the plain build. Evidence holds it.
    pub fn fingerprint(&self) -> Result<String, Error> {
        if !self.is_crate() {
            return self.with_units(|units| units.fingerprint(Variant::Plain));
        }
        // Only Cargo knows what a crate is made from, so the result stands for it.
        let library = self.build(Variant::Plain)?;
        let bytes = std::fs::read(&library).map_err(|cause| Error::in_file(&library, cause))?;
        Ok(hex::encode(&Sha256::digest(bytes)[..16]))
    }

    /// Makes a copy in `folder`. Of a list of `sources`, only the listed files are offered for a change.
    pub fn editable(&self, folder: &Path) -> Result<Editable, Error> {
        match self.cargo() {
            Some(cargo) => Editable::of_crate(cargo.wrap(&self.directory, cargo.locate(&self.directory)?, folder)?),
            None => self.with_units(|units| Editable::of_units(units, self.project.is_some(), folder)),
        }
    }

    /// The files that are compiled, where the user has them. For a crate it is its `Cargo.toml`.
    pub fn files(&self) -> Vec<PathBuf> {
        match self.cargo() {
            Some(cargo) => vec![self.directory.join(&cargo.manifest)],
            None => self.units().iter().flat_map(|all| all.units.iter().map(|it| all.original(&it.file))).collect(),
        }
    }

    /// The manifest's folder.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The folder that holds the code.
    pub fn root(&self) -> &Path {
        self.known.root.get_or_init(|| {
            let root = match &self.project {
                Some(Project::Cargo(cargo)) => cargo.locate(&self.directory).map_or(self.directory.clone(), |it| it.0),
                Some(Project::Cmake(cmake)) => self.directory.join(&cmake.source),
                _ => self.directory.clone(),
            };
            root.canonicalize().unwrap_or(root)
        })
    }

    /// How it is built, for a report.
    pub fn recipe(&self) -> Vec<String> {
        let (title, target) = match &self.project {
            Some(Project::Cargo(Cargo { features, default_features, profile, export, .. })) => {
                let defaults = if *default_features { "" } else { " --no-default-features" };
                let features: String = features.iter().map(|name| format!(" --features {name}")).collect();
                let command = format!("cargo build --profile {profile}{defaults}{features}");
                return [command].into_iter().chain(export.iter().map(|code| code.trim().into())).collect();
            }
            Some(Project::Cmake(cmake)) => ([&["cmake".into()], &cmake.flags[..]].concat().join(" "), self.target()),
            Some(Project::CompileCommands(_)) => ("compile_commands.json".into(), self.target()),
            None => (String::new(), None),
        };
        let version = crate::toolchain::run(self.compiler().arg("--version")).map(|it| it.stdout).unwrap_or_default();
        let compiler = String::from_utf8_lossy(&version).lines().next().unwrap_or_default().into();
        let cache = cache::directory().unwrap_or_default().to_string_lossy().into_owned();
        let flags: Vec<_> = self.cflags.iter().filter(|flag| !flag.contains(&cache)).cloned().collect();
        let target = target.map(|name| format!("target {name}")).unwrap_or_default();
        [title, target, compiler, flags.join(" ")].into_iter().filter(|line| !line.is_empty()).collect()
    }

    /// A file of the build as the user would name it: from the manifest's folder, if it lies in that.
    pub fn name_of(&self, file: &Path) -> PathBuf {
        let file = self.known.units.get().map_or(file.into(), |units| units.original(file));
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let file = real(&self.directory.join(file));
        file.strip_prefix(real(&self.directory)).unwrap_or(&file).into()
    }

    /// The compiler that knows where the runtimes of the sanitizers are.
    pub(crate) fn compiler(&self) -> Command {
        self.known.units.get().map_or_else(cc, Units::linker)
    }
}

/// Lets sources that are a port find its header.
pub fn with_port_header(cflags: &[String]) -> Result<Vec<String>, Error> {
    let header = cache::store("lma_port.h", lma_port::C_HEADER)?;
    Ok([cflags, &[format!("-I{}", header.with_file_name("").display())]].concat())
}

/// The runtime that a library needs if it was compiled for coverage, by the lab or by its author.
pub fn coverage_runtime(library: &Path) -> Result<Option<PathBuf>, Error> {
    if lma_sys::elf::imports(library, |name| name.starts_with("__sanitizer_cov_") || name.starts_with("__afl_"))
        .iter()
        .all(|it| it.is_defined)
    {
        return Ok(None);
    }
    variant::compiled_runtime("coverage", "so", include_str!("../../runtime/coverage.c"), &["-shared"]).map(Some)
}
