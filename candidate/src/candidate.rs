//! An allocator or a collector, with all that a worker needs to load and call it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lma_port::global::{self, Global};
use lma_sys::elf;
use serde::{Deserialize, Serialize};

use crate::detector::OPTION_VARIABLES;
use crate::sources::coverage_runtime;
use crate::{Api, Audit, Contract, Description, Detector, Error, Interface, Sources, Strategy, Tool, Variant, locate};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub name: String,
    pub api: Api,
    /// An absolute path. Empty for an interface that needs no library.
    pub library: PathBuf,
    /// Stands before the name of each function.
    pub prefix: String,
    pub strategy: Strategy,
    /// The functions for calls that name none.
    #[serde(default)]
    pub interface: Interface,
    #[serde(default)]
    pub description: Description,
    /// The lab took its functions for C's by their names alone.
    #[serde(default)]
    pub is_guessed: bool,
    /// What `LD_PRELOAD` must name to make it a program's allocator, if anything can.
    pub drop_in: Option<PathBuf>,
    /// Present for the static binding.
    pub driver: Option<Driver>,
    /// For a table that is part of this executable: its distance from `ANCHOR`.
    pub linked: Option<usize>,
    /// What the library was built from, or can be rebuilt from with instrumentation.
    pub sources: Option<Sources>,
    /// How `library` was built from them.
    pub built_as: Variant,
    /// Loaded before a library that was compiled for coverage.
    pub coverage_runtime: Option<PathBuf>,
    pub detector: Option<Detector>,
    /// Set for the process that it runs in.
    pub env: BTreeMap<String, String>,
    /// Variables that a search may set, each to one of its values, or leave as `env` has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub vary: BTreeMap<String, Vec<String>>,
    pub contract: Contract,
    /// What the lab worked out by itself, for the user to see.
    pub discovered: Option<String>,
}

/// The library that holds a static binding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    pub library: PathBuf,
    pub audit: Audit,
}

/// A table that is linked into this executable is found by its distance from here, wherever a worker is loaded.
pub(crate) static ANCHOR: u8 = 0;

impl Candidate {
    /// An allocator that is linked into this very program, by the `LMA_PORT` of `lma_port::export!`.
    pub fn linked(name: &str, table: &'static Global) -> Self {
        let distance = std::ptr::from_ref(table).expose_provenance().wrapping_sub((&raw const ANCHOR).addr());
        Self { linked: Some(distance), ..Self::named(name, Api::Rust) }.with_functions(|_| true)
    }

    /// Takes those functions of its built-in interface whose symbols are defined.
    pub(crate) fn with_functions(self, is_defined: impl Fn(&str) -> bool) -> Self {
        let functions = self.api.functions(&self.prefix, self.strategy, is_defined);
        let description = Description::new(functions).expect("only a manifest's functions are refused");
        Self { interface: Interface::new(&description), description, ..self }
    }

    /// Completes one that was read from evidence which names only its `api`.
    pub fn described(self) -> Self {
        let exports = elf::exports(&self.library).ok().filter(|_| self.interface.functions().next().is_none());
        exports.into_iter().fold(self, |this, exports| this.with_functions(|name| exports.contains(name)))
    }

    /// The path of the `static` that `lma_port::export!` was given.
    pub fn rust_static(&self) -> Option<String> {
        let table = elf::constant(self.plain_library(), global::TABLE).filter(|_| self.api == Api::Rust)?;
        let path = table.get(global::PATH_OFFSET..)?.split(|&byte| byte == 0).next()?;
        String::from_utf8(path.into()).ok().filter(|path| !path.is_empty() && !path.contains('\n'))
    }

    /// Whether it is the allocator that a program has when nothing is preloaded.
    pub fn is_system(&self) -> bool {
        let real = |path: &Path| path.canonicalize().ok();
        locate::system_libc().is_some_and(|system| real(&system) == real(&self.library))
    }

    /// The adapter that does nothing.
    pub fn empty() -> Self {
        Self::named("empty", Api::Empty)
            .with_functions(|name| ["malloc", "calloc", "realloc", "aligned_alloc", "free"].contains(&name))
    }

    pub(crate) fn named(name: &str, api: Api) -> Self {
        Self {
            name: name.into(),
            api,
            library: PathBuf::new(),
            prefix: String::new(),
            strategy: Strategy::default(),
            interface: Interface::default(),
            description: Description::default(),
            is_guessed: false,
            drop_in: None,
            driver: None,
            linked: None,
            sources: None,
            built_as: Variant::Plain,
            coverage_runtime: None,
            detector: None,
            env: BTreeMap::new(),
            vary: BTreeMap::new(),
            contract: api.complete(Contract::default()),
            discovered: None,
        }
    }

    /// The same candidate built another way, or `None` if it has no sources.
    pub fn variant(&self, variant: Variant) -> Option<Result<Self, Error>> {
        Some(self.sources.as_ref()?.build(variant).and_then(|library| {
            let coverage_runtime = coverage_runtime(&library)?;
            Ok(Self { coverage_runtime, ..self.with_build(library, variant) })
        }))
    }

    /// The candidate under a detector. Whether that detector works is for the caller to try.
    pub fn under(self, tool: Tool) -> Result<Self, Error> {
        let plain_library = self.library.clone();
        let (mut candidate, runtime) = match tool {
            Tool::Valgrind => (self, None),
            sanitizer => {
                let (built, sources) =
                    self.variant(Variant::Sanitized(sanitizer)).zip(self.sources).expect("it has sources");
                (built?, (tool != Tool::Msan).then(|| sanitizer.runtime(|| sources.compiler())).transpose()?)
            }
        };
        candidate.contract.weaken_for_detector();
        candidate.vary.retain(|name, _| !OPTION_VARIABLES.contains(&name.as_str()) && name != "LD_PRELOAD");
        candidate.env.retain(|name, _| !OPTION_VARIABLES.contains(&name.as_str()));
        if let (Some(runtime), Some(theirs)) = (&runtime, candidate.env.get_mut("LD_PRELOAD")) {
            *theirs = format!("{}:{theirs}", runtime.display());
        }
        Ok(Self { detector: Some(Detector { tool, runtime, plain_library }), ..candidate })
    }

    /// Whether a trace may set this variable to this value. Its author is not trusted with any other.
    pub fn has_option(&self, name: &str, value: &String) -> bool {
        self.env.get(name) == Some(value) || self.vary.get(name).is_some_and(|values| values.contains(value))
    }

    pub fn has_options(&self, variables: &BTreeMap<String, String>) -> bool {
        variables.iter().all(|(name, value)| self.has_option(name, value))
    }

    /// Whether the controlled scheduler applies to it.
    pub fn is_controllable(&self) -> bool {
        self.sources.is_some() && self.detector.is_none() && self.contract.allows_overlap()
    }

    /// The same candidate with a library from [`Sources::build_at`].
    pub fn with_build(&self, library: PathBuf, built_as: Variant) -> Self {
        Self { library, built_as, driver: None, ..self.clone() }
    }

    /// The library as its users get it, without a detector.
    pub fn plain_library(&self) -> &Path {
        self.detector.as_ref().map_or(&self.library, |detector| &detector.plain_library)
    }

    /// Tells one build of the library from another: the start of the SHA-256 of its file.
    pub fn build_id(&self) -> std::io::Result<String> {
        use sha2::Digest;
        Ok(hex::encode(&sha2::Sha256::digest(std::fs::read(self.plain_library())?)[..8]))
    }
}
