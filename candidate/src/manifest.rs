//! A TOML file that describes a candidate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::discovery::Given;
use crate::sources::{Cargo, Cmake, CompileCommands, Project, with_port_header};
use crate::{Api, Candidate, Contract, Error, Function, Sources, Strategy, Variant, locate};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    name: Option<String>,
    #[serde(default, deserialize_with = "crate::any_case::deserialize")]
    api: Option<Api>,
    library: Option<PathBuf>,
    #[serde(default)]
    sources: Vec<PathBuf>,
    #[serde(default)]
    cflags: Vec<String>,
    #[serde(default, deserialize_with = "crate::path_or_table::deserialize")]
    cargo: Option<Cargo>,
    #[serde(default, deserialize_with = "crate::path_or_table::deserialize")]
    cmake: Option<Cmake>,
    #[serde(default, deserialize_with = "crate::path_or_table::deserialize")]
    compile_commands: Option<CompileCommands>,
    prefix: Option<String>,
    #[serde(default, deserialize_with = "crate::any_case::deserialize")]
    strategy: Option<Strategy>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    vary: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    contract: Contract,
    #[serde(default)]
    function: Vec<toml::Spanned<Function>>,
    /// The same, checked.
    #[serde(skip)]
    functions: Vec<Function>,
}

impl Manifest {
    fn read(path: &Path) -> Result<Self, String> {
        let text = std::fs::read_to_string(path).map_err(|cause| cause.to_string())?;
        let mut manifest: Self = toml::from_str(&text).map_err(|cause| cause.to_string())?;
        manifest.contract.validate()?;
        manifest.functions = Function::of_manifest(std::mem::take(&mut manifest.function), &text)?;
        manifest.contract.dies_by = way_of_dying(&manifest.contract.dies_by)?;
        if let Some((name, _)) = manifest.env.iter().find(|(name, value)| !is_variable(name) || value.contains('\0')) {
            return Err(format!("env.{name:?} cannot be set as an environment variable"));
        }
        for (name, values) in &manifest.vary {
            if !is_variable(name) || values.iter().any(|value| value.contains('\0')) {
                return Err(format!("vary.{name:?} cannot be set as an environment variable"));
            }
            if values.is_empty() {
                return Err(format!("vary.{name} needs at least one value"));
            }
        }
        if let Some(flag) = manifest.cflags.iter().find(|flag| is_several_flags(flag)) {
            return Err(format!(
                "cflags has {flag:?}, which the compiler would take for one flag; give each its own string"
            ));
        }
        manifest.name = manifest.name.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        Ok(manifest)
    }

    fn sources(&mut self, directory: &Path) -> Result<Option<Sources>, Error> {
        let projects = [
            self.cargo.take().map(Project::Cargo),
            self.cmake.take().map(Project::Cmake),
            self.compile_commands.take().map(Project::CompileCommands),
        ];
        let mut projects = projects.into_iter().flatten();
        let (project, mut cflags) = (projects.next(), self.cflags.clone());
        if projects.next().is_some() {
            return Err(Error::BadInput("it can have only one of `cargo`, `cmake` and `compile_commands`".into()));
        }
        let may_be_port = self.api.map_or(self.prefix.is_none(), |api| matches!(api, Api::Port | Api::Collector));
        match project {
            None if self.sources.is_empty() => return Ok(None),
            Some(Project::Cargo(_)) if self.sources.is_empty() && cflags.is_empty() => {}
            Some(Project::Cargo(_)) => {
                return Err(Error::BadInput("`sources` and `cflags` do not go with `cargo`".into()));
            }
            _ if may_be_port => cflags = with_port_header(&cflags)?,
            _ => {}
        }
        Ok(Some(Sources::new(directory, self.sources.clone(), cflags, project)))
    }
}

/// The first library of the build that has the functions of an allocator. One that does not compile ends the search,
/// since the next would otherwise be tested in its place.
fn built(sources: Sources, manifest: &Path, given: &Given<'_>) -> Result<Candidate, Error> {
    let (is_open, mut first_error) = (sources.target().is_none(), None);
    for sources in sources.choices()? {
        let library = sources.build(Variant::Plain)?;
        match Candidate::from_build(&library, manifest, given) {
            Ok(found) => {
                let chosen = sources.target().filter(|_| is_open).map(|target| format!("took the target {target}"));
                let notes = [chosen, found.discovered].into_iter().flatten();
                let discovered = notes.reduce(|first, second| format!("{first}; {second}"));
                return Ok(Candidate { sources: Some(sources), discovered, ..found });
            }
            Err(_) if sources.is_crate() && lma_sys::elf::exports(&library).is_ok_and(|all| all.is_empty()) => {
                let cause = "the crate does not call `lma_port::export!`; turn on the feature that does, or make the \
                             call in `cargo.export`, which `lma-lab init` writes";
                return Err(Error::in_file(manifest, cause));
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.expect("there is at least one choice"))
}

fn is_variable(name: &str) -> bool {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_word && name.starts_with(|first: char| !first.is_ascii_digit())
}

/// `-DA=1 -DB` would silently define `A` as `1 -DB`.
fn is_several_flags(flag: &str) -> bool {
    let is_flag = |word: &str| word.strip_prefix('-').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    flag.starts_with("-D") && !flag.contains(['"', '(']) && flag.split_whitespace().skip(1).any(is_flag)
}

/// As a crash is described. Under any other spelling, each detection would be reported as a crash.
fn way_of_dying(text: &str) -> Result<String, String> {
    let text = text.trim().to_uppercase();
    if text == "EXIT" || text.starts_with("EXIT(") {
        return Ok(text.to_lowercase());
    }
    let mut signals = (1..32).filter_map(signal_hook::low_level::signal_name);
    let signal = signals.find(|&name| name == text || name.strip_prefix("SIG") == Some(&text));
    signal.map(str::to_owned).ok_or("contract.dies_by must be a signal's name, such as \"SIGABRT\", or \"exit\"".into())
}

pub fn load(path: &Path) -> Result<Candidate, Error> {
    let mut manifest = Manifest::read(path).map_err(|cause| Error::in_file(path, cause))?;
    let absolute = std::path::absolute(path).map_err(|cause| Error::in_file(path, cause))?;
    let directory = absolute.parent().expect("a file has a directory");

    let sources = manifest.sources(directory).map_err(|cause| cause.about(path))?;
    let given = Given {
        api: manifest.api.or(manifest.prefix.as_ref().map(|_| Api::Malloc)),
        prefix: manifest.prefix.as_deref(),
        strategy: manifest.strategy.unwrap_or_default(),
        functions: &manifest.functions,
    };
    let found = match (manifest.library.as_ref().map(|library| locate::beside(directory, library)), sources) {
        (Some(library), None) => Candidate::from_build(&library, &library, &given)?,
        (Some(library), Some(sources)) if sources.project().is_none() => {
            Candidate { sources: Some(sources), ..Candidate::from_build(&library, &library, &given)? }
        }
        (Some(library), Some(sources)) => Candidate {
            sources: built(sources, path, &given)?.sources,
            ..Candidate::from_build(&library, &library, &given)?
        },
        (None, Some(sources)) => built(sources, path, &given)?,
        (None, None) => {
            return Err(Error::in_file(
                path,
                "it needs `library` or `sources`, or one of `cargo`, `cmake` and `compile_commands`",
            ));
        }
    };
    for (key, is_given, api) in [
        ("prefix", manifest.prefix.is_some(), Api::Malloc),
        ("strategy", manifest.strategy.is_some(), Api::Libmemalloc),
    ] {
        if is_given && found.api != api {
            return Err(Error::in_file(path, format!("`{key}` is only for api = \"{api}\"")));
        }
    }
    let contract =
        manifest.contract.within(found.contract.collector.clone()).map_err(|cause| Error::in_file(path, cause))?;
    let mut vary = found.vary.clone();
    vary.retain(|name, _| !manifest.env.contains_key(name));
    vary.extend(manifest.vary);
    Ok(Candidate {
        name: manifest.name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned()),
        env: manifest.env,
        vary,
        contract: found.settle(contract),
        ..found
    })
}
