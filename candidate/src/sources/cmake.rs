//! Configures a copy of a CMake project, and reads a target's files and flags through CMake's file API.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::copy::{Copy, write_if_changed};
use super::flags;
use super::target::{Target, is_beside_the_library};
use super::units::{Unit, Units, is_compiled};
use crate::toolchain::{Packages, run_or, tool};
use crate::{Error, cache};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cmake {
    pub source: PathBuf,
    pub target: Option<String>,
    pub flags: Vec<String>,
}

impl From<PathBuf> for Cmake {
    fn from(source: PathBuf) -> Self {
        Self { source, ..Self::default() }
    }
}

/// The target that `runtime/user.cmake` adds.
const USER: &str = "lma_user";
/// CMake reads these once, when it first configures a folder.
const VARIABLES: [&str; 5] = ["CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS"];

#[derive(Deserialize)]
struct Index {
    reply: BTreeMap<String, Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    id: String,
    name: String,
    json_file: PathBuf,
}

#[derive(Deserialize)]
struct CodeModel {
    configurations: Vec<Configuration>,
}

#[derive(Default, Deserialize)]
struct Configuration {
    projects: Vec<Reference>,
    targets: Vec<Reference>,
}

#[derive(Deserialize)]
struct Toolchains {
    toolchains: Vec<Toolchain>,
}

#[derive(Deserialize)]
struct Toolchain {
    language: String,
    compiler: Item,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Description {
    id: String,
    name: String,
    r#type: String,
    name_on_disk: String,
    paths: BTreeMap<String, PathBuf>,
    artifacts: Vec<Item>,
    sources: Vec<Item>,
    compile_groups: Vec<Group>,
    dependencies: Vec<Reference>,
    link: Link,
}

/// A source, an artifact, a compiler, a folder of headers, a definition or a piece of a command.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    path: PathBuf,
    is_system: bool,
    is_generated: bool,
    compile_group_index: Option<usize>,
    define: String,
    fragment: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Group {
    language: String,
    compile_command_fragments: Vec<Item>,
    includes: Vec<Item>,
    defines: Vec<Item>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Link {
    command_fragments: Vec<Item>,
}

/// A build folder, which no other process uses while this lives.
struct Configured {
    copy: Copy,
    source: PathBuf,
    build: PathBuf,
    project: String,
    targets: Vec<Description>,
    toolchains: Vec<Toolchain>,
    _lock: File,
}

fn run(cmake: &mut Command) -> Result<(), Error> {
    run_or(cmake, &Packages("cmake", "cmake", "cmake")).map(drop)
}

fn split(fragments: &[Item]) -> Vec<String> {
    fragments.iter().flat_map(|item| shlex::split(&item.fragment)).flatten().collect()
}

impl Cmake {
    fn configure(&self, directory: &Path) -> Result<Configured, Error> {
        let list = directory.join(&self.source).join("CMakeLists.txt");
        let tree = list.metadata().and_then(|_| list.with_file_name("").canonicalize());
        let tree = tree.map_err(|cause| Error::in_file(&list, cause))?;
        let (folder, lock) = cache::folder(format!("{:?}", (&tree, &self.flags, VARIABLES.map(std::env::var_os))))?;
        let (copy, build) = (Copy::within(&folder), folder.join("build"));
        let (state, source) = (copy.update(&tree, None)?, copy.of(&tree));
        let unwritable = |cause| cache::blocked(&folder, cause);

        let mut include = OsString::from("-DCMAKE_PROJECT_INCLUDE_BEFORE=");
        include.push(cache::store("user.cmake", include_str!("../../runtime/user.cmake"))?);
        let mut cmake = tool("CMAKE", "cmake");
        cmake.current_dir(directory).args(&self.flags).arg("-S").arg(&source).arg("-B").arg(&build).arg(include);
        cmake.arg(format!("-DLMA_TARGET={}", self.target.as_deref().unwrap_or_default()));
        let (stamp, state) = (folder.join("configured"), format!("{cmake:?}{state}"));
        let api = build.join(".cmake/api/v1");
        if !fs::read_to_string(&stamp).is_ok_and(|earlier| earlier == state) {
            fs::remove_file(&stamp).ok();
            for query in ["codemodel-v2", "toolchains-v1"] {
                write_if_changed(&api.join("query").join(query), "").map_err(unwritable)?;
            }
            run(&mut cmake).map_err(|error| copy.explain(error))?;
            fs::write(&stamp, state).map_err(unwritable)?;
        }

        let replies = api.join("reply");
        let names = fs::read_dir(&replies).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let latest = names.filter(|name| name.as_encoded_bytes().starts_with(b"index-")).max().unwrap_or_default();
        let Index { mut reply } = read(&replies.join(latest))?;
        let mut file = |query: &str| replies.join(reply.remove(query).unwrap_or_default().json_file);
        let Toolchains { toolchains } = read(&file("toolchains-v1"))?;
        let CodeModel { configurations } = read(&file("codemodel-v2"))?;
        let Configuration { projects, targets } = configurations.into_iter().next().unwrap_or_default();
        let targets = targets.iter().map(|it| read(&replies.join(&it.json_file))).collect::<Result<_, _>>()?;
        let project = projects.into_iter().next().unwrap_or_default().name;
        Ok(Configured { copy, source, build, project, targets, toolchains, _lock: lock })
    }

    /// The likeliest comes first.
    pub fn libraries(&self, directory: &Path) -> Result<Vec<String>, Error> {
        Ok(self.configure(directory)?.libraries())
    }

    pub fn target(&self, directory: &Path) -> Result<Target, Error> {
        let project = self.configure(directory)?;
        let name = self.target.as_deref().unwrap_or_default();
        let find = |name: &str| project.targets.iter().find(|target| target.name == name && target.is_library());
        // A header-only library has no description, and an alias is described under its true name.
        let (own, user) = (find(name), find(USER));
        let Some(top) = user.or(own) else {
            let libraries = project.libraries();
            return Err(Error::BadInput(format!("CMake has no library {name:?}; it has {libraries:?}")));
        };
        let mut involved = vec![top];
        for index in 0.. {
            let Some(&target) = involved.get(index) else { break };
            let needs = |other: &&Description| target.dependencies.iter().any(|it| it.id == other.id);
            let is_new = |other: &&Description| involved.iter().all(|known| known.id != other.id);
            let needed = project.targets.iter().filter(|_| target.is_library()).filter(needs).filter(is_new);
            involved.extend(needed.collect::<Vec<_>>());
        }
        involved.retain(|target| target.name != USER);
        if involved.iter().any(|target| target.generates()) {
            let mut cmake = tool("CMAKE", "cmake");
            cmake.arg("--build").arg(&project.build).args(["--target", &top.name]);
            run(&mut cmake).map_err(|error| project.copy.explain(error))?;
        }

        let linker = own.filter(|own| own.is_shared()).unwrap_or(top);
        let mut link_flags = split(&linker.link.command_fragments);
        let names = |word: &String, target: &Description| Path::new(word).ends_with(&target.name_on_disk);
        let is_whole = |target: &&Description| {
            let object = target.artifacts.first().filter(|_| target.r#type == "OBJECT_LIBRARY");
            let is_listed = |object: &Item| own.unwrap_or(top).sources.iter().any(|it| it.path.ends_with(&object.path));
            own.is_none_or(|own| own.id == target.id)
                || object.is_some_and(is_listed)
                || target.is_shared() && link_flags.iter().any(|word| names(word, target))
        };
        involved.retain(|target| target.is_library());
        let (whole, libraries): (Vec<_>, Vec<_>) = involved.iter().copied().partition(is_whole);
        link_flags.retain(|word| !involved.iter().any(|it| !it.name_on_disk.is_empty() && names(word, it)));

        let units = |targets: &[&Description]| targets.iter().flat_map(|target| project.units(target)).collect();
        let directory = project.directory(linker);
        let link_flags = flags::for_linker(&link_flags, &directory)?;
        Ok(Target {
            own: Units { units: units(&whole), directory, link_flags, copy: Some(project.copy.clone()) },
            libraries: units(&libraries),
            is_exact: true,
            users: units(user.as_slice()),
        })
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::Blocked(format!("it takes CMake 3.20 or later to describe a build: {}: {cause}", path.display()))
    };
    serde_json::from_slice(&fs::read(path).map_err(|cause| unreadable(&cause))?).map_err(|cause| unreadable(&cause))
}

impl Description {
    fn is_library(&self) -> bool {
        self.r#type.ends_with("_LIBRARY")
    }

    fn is_shared(&self) -> bool {
        ["SHARED_LIBRARY", "MODULE_LIBRARY"].contains(&self.r#type.as_str())
    }

    /// Whether some source or header may only come into being when the project's own build runs.
    fn generates(&self) -> bool {
        let is_made = |source: &Item| source.is_generated && source.path.extension().is_none_or(|it| it != "o");
        !self.is_library() || self.sources.iter().any(is_made)
    }
}

impl Configured {
    fn libraries(&self) -> Vec<String> {
        let is_offered =
            |it: &&Description| it.is_library() && it.name != USER && !is_beside_the_library(it.name.as_ref());
        let mut libraries: Vec<_> = self.targets.iter().filter(is_offered).collect();
        let is_named_alike = |name: &str| name.to_lowercase().contains(&self.project.to_lowercase());
        libraries.sort_by_key(|it| (!is_named_alike(&it.name), !it.is_shared(), it.name.len()));
        libraries.into_iter().map(|it| it.name.clone()).collect()
    }

    fn directory(&self, target: &Description) -> PathBuf {
        target.paths.get("build").map_or(self.build.clone(), |folder| self.build.join(folder))
    }

    fn units(&self, target: &Description) -> Vec<Unit> {
        let unit = |source: &Item| {
            let group = target.compile_groups.get(source.compile_group_index?)?;
            let compiler = &self.toolchains.iter().find(|it| it.language == group.language)?.compiler.path;
            let mut flags: Vec<_> = group.defines.iter().map(|it| format!("-D{}", it.define)).collect();
            let option = |folder: &Item| if folder.is_system { "-isystem" } else { "-I" };
            flags.extend(group.includes.iter().map(|it| format!("{}{}", option(it), it.path.display())));
            flags.extend(flags::for_compiler(&split(&group.compile_command_fragments)));
            flags.push(format!("-ffile-prefix-map={}=", self.copy.root().display()));
            let (file, directory) = (self.source.join(&source.path), self.directory(target));
            let is_precompiled_header = source.path.file_name()?.as_encoded_bytes().starts_with(b"cmake_pch.");
            let unit = Unit { file, directory, compiler: vec![compiler.into()], flags };
            (!is_precompiled_header && is_compiled(&unit.file)).then_some(unit)
        };
        target.sources.iter().filter_map(unit).collect()
    }
}
