//! A crate as a manifest names it, and the package that the lab puts around a copy of it.
//!
//! That package is a `cdylib` with a lock file of its own, so the crate needs to be neither.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};
use toml::{Table, Value, toml};

use super::copy::{Copy, write_if_changed};
use crate::toolchain::{run_or, tool};
use crate::{Error, cache};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cargo {
    pub manifest: PathBuf,
    /// Which member of a workspace.
    pub package: Option<String>,
    pub features: Vec<String>,
    #[serde(alias = "default-features")]
    pub default_features: bool,
    pub profile: String,
    /// Rust that calls `lma_port::export!`, for a crate that does not do so itself.
    pub export: Option<String>,
    /// What else `export` uses, as in a `Cargo.toml`.
    pub dependencies: Table,
}

impl Default for Cargo {
    fn default() -> Self {
        PathBuf::from("Cargo.toml").into()
    }
}

impl From<PathBuf> for Cargo {
    fn from(manifest: PathBuf) -> Self {
        let (package, features, export, dependencies) = Default::default();
        Self { manifest, package, features, default_features: true, profile: "release".into(), export, dependencies }
    }
}

/// What `cargo metadata` says.
#[derive(Deserialize)]
pub struct Workspace {
    #[serde(rename = "workspace_root")]
    pub root: PathBuf,
    pub packages: Vec<Package>,
}

#[derive(Clone, Deserialize)]
pub struct Package {
    pub name: String,
    pub manifest_path: PathBuf,
    pub features: std::collections::BTreeMap<String, Vec<String>>,
    pub dependencies: Vec<Dependency>,
    targets: Vec<Product>,
}

#[derive(Clone, Deserialize)]
pub struct Dependency {
    pub name: String,
    pub rename: Option<String>,
    pub req: String,
    pub path: Option<PathBuf>,
    pub features: Vec<String>,
    pub uses_default_features: bool,
}

#[derive(Clone, Deserialize)]
struct Product {
    name: String,
    kind: Vec<String>,
}

impl Package {
    /// The name of its library in Rust code.
    pub fn library(&self) -> Option<String> {
        let library = self.targets.iter().find(|it| it.kind.iter().any(|kind| kind.ends_with("lib")))?;
        Some(library.name.replace('-', "_"))
    }

    pub fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a file has a directory")
    }
}

/// Cargo runs in the user's folder, so that their toolchain and configuration apply.
pub fn cargo(folder: &Path) -> Command {
    let mut cargo = tool("CARGO", "cargo");
    cargo.current_dir(folder).args(["--quiet", "--color=never"]);
    cargo
}

pub const REMEDY: &str = "install Rust from https://rustup.rs";
const PORT: &str = "lma-port";
/// The version is marked, so that it can stand in one lock file with a copy that another dependency names.
const PORT_MANIFEST: &str =
    concat!("package = { name = 'lma-port', edition = '2024', version = '", env!("CARGO_PKG_VERSION"), "+lab' }");

/// The package around the crate.
pub struct Wrapper {
    pub folder: PathBuf,
    pub copy: Copy,
    pub package: Package,
    /// The text of its `lib.rs`.
    pub code: String,
}

impl Cargo {
    pub fn workspace(&self, directory: &Path) -> Result<Workspace, Error> {
        let manifest = self.manifest_in(directory)?;
        let mut cargo = cargo(&manifest.with_file_name(""));
        // Without dependencies, it writes no lock file.
        cargo.args(["metadata", "--no-deps", "--format-version=1", "--manifest-path"]).arg(&manifest);
        serde_json::from_slice(&run_or(&mut cargo, &REMEDY)?.stdout).map_err(|cause| Error::in_file(&manifest, cause))
    }

    fn manifest_in(&self, directory: &Path) -> Result<PathBuf, Error> {
        let path = directory.join(&self.manifest);
        let path = if path.is_dir() { path.join("Cargo.toml") } else { path };
        let folder = path.metadata().and_then(|_| path.with_file_name("").canonicalize());
        Ok(folder.map_err(|cause| Error::in_file(&path, cause))?.join(path.file_name().unwrap_or_default()))
    }

    /// The root of the workspace, and the package that is meant.
    pub fn locate(&self, directory: &Path) -> Result<(PathBuf, Package), Error> {
        let (manifest, Workspace { root, packages }) = (self.manifest_in(directory)?, self.workspace(directory)?);
        let libraries: Vec<_> = packages.iter().filter(|package| package.library().is_some()).collect();
        let package = match (&self.package, &libraries[..]) {
            (Some(name), _) => libraries.iter().find(|package| package.name == *name),
            (None, [only]) => Some(only),
            (None, _) => libraries.iter().find(|package| package.manifest_path == manifest),
        };
        let names: Vec<_> = libraries.iter().map(|package| &package.name).collect();
        let cause = match names.is_empty() {
            true => "it has no library; move the allocator to src/lib.rs".into(),
            false => format!("set `cargo.package` to one of its libraries, which are {names:?}"),
        };
        Ok((root, (*package.ok_or_else(|| Error::in_file(&manifest, cause))?).clone()))
    }

    /// Brings the copy and the package around it up to date in `folder`.
    pub fn wrap(&self, directory: &Path, (root, package): (PathBuf, Package), folder: &Path) -> Result<Wrapper, Error> {
        let copy = Copy::within(folder);
        let tree = if package.folder().starts_with(&root) { &root } else { package.folder() };
        copy.update(tree, Some(&package.manifest_path))?;
        let write =
            |path: &Path, text: &[u8]| write_if_changed(path, text).map_err(|cause| cache::blocked(path, cause));

        let port = folder.join(PORT);
        for (name, text) in lma_port::CRATE.iter().chain([&("Cargo.toml", PORT_MANIFEST)]) {
            write(&port.join(name), text.as_bytes())?;
        }
        let mut own = read(&package.manifest_path)?;
        use_as_dependency(&mut own, &port);
        write(&copy.of(&package.manifest_path), own.to_string().as_bytes())?;

        let folder = folder.join("wrapper");
        let manifest = self.wrapper_manifest(directory, &root, &package, &copy, &port)?;
        write(&folder.join("Cargo.toml"), manifest.to_string().as_bytes())?;
        // The user's versions are the start, and Cargo adds to them.
        let theirs = fs::read(root.join("Cargo.lock")).unwrap_or_default();
        if fs::read(folder.join("theirs.lock")).ok().as_ref() != Some(&theirs) {
            ["Cargo.lock", "theirs.lock"].iter().try_for_each(|name| write(&folder.join(name), &theirs))?;
        }
        let library = package.library().expect("it was chosen for its library");
        let code = format!("{}\nextern crate {library} as _;\n", self.export.as_deref().unwrap_or_default());
        Ok(Wrapper { folder, copy, package, code })
    }

    fn wrapper_manifest(
        &self,
        directory: &Path,
        root: &Path,
        package: &Package,
        copy: &Copy,
        port: &Path,
    ) -> Result<Table, Error> {
        let mut manifest = toml! {
            workspace = {}
            package = { name = "lma-wrapper", version = "0.0.0", edition = "2021" }
            lib = { name = "candidate", path = "export.rs", crate-type = ["cdylib"] }
        };
        // Only the root of a workspace has a say in these.
        let mut theirs = read(&root.join("Cargo.toml"))?;
        manifest.extend(["patch", "replace", "profile"].into_iter().filter_map(|key| theirs.remove_entry(key)));
        manifest
            .iter_mut()
            .filter(|(key, _)| *key != "lib")
            .for_each(|(_, it)| anchor(it, &|path| copy.of(&root.join(path))));
        table(table(&mut manifest, "patch"), "crates-io").insert(PORT.into(), at(port).into());

        let inherits = self.profile.as_str();
        // A panic cannot leave the table's functions anyway, and a crate without std cannot unwind.
        let profile = toml! {
            inherits = inherits
            panic = "abort"
            debug = "limited"
            split-debuginfo = "off"
            strip = false
            incremental = false
        };
        table(&mut manifest, "profile").insert("lab".into(), profile.into());

        let mut dependencies = Value::from(self.dependencies.clone());
        anchor(&mut dependencies, &|path| {
            copy.of(&directory.join(path).canonicalize().unwrap_or(directory.join(path)))
        });
        manifest.insert("dependencies".into(), dependencies);
        let mut own = at(&copy.of(package.folder()));
        own.insert("features".into(), self.features.clone().into());
        own.insert("default-features".into(), self.default_features.into());
        let all = [(package.name.clone(), own.into()), (PORT.into(), at(port).into())];
        table(&mut manifest, "dependencies").extend(all);
        Ok(manifest)
    }
}

fn read(path: &Path) -> Result<Table, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::in_file(path, cause))?;
    text.parse().map_err(|cause| Error::in_file(path, cause))
}

fn table<'a>(parent: &'a mut Table, key: &str) -> &'a mut Table {
    let value = parent.entry(key).or_insert(Table::new().into());
    value.as_table_mut().expect("Cargo has read the file, and takes nothing but a table there")
}

fn at(folder: &Path) -> Table {
    Table::from_iter([("path".into(), folder.to_string_lossy().as_ref().into())])
}

/// Replaces the `path` of each dependency.
fn anchor(value: &mut Value, place: &dyn Fn(&str) -> PathBuf) {
    for (key, value) in value.as_table_mut().into_iter().flatten() {
        match value {
            Value::String(path) if key == "path" => *path = place(path).to_string_lossy().into_owned(),
            value => anchor(value, place),
        }
    }
}

/// Makes the crate a plain library, with the lab's own copy of the port, whichever it asks for or if it asks for none.
fn use_as_dependency(manifest: &mut Table, port: &Path) {
    let library = table(manifest, "lib");
    library.remove("crate_type");
    library.insert("crate-type".into(), vec!["rlib"].into());
    let mut is_named = false;
    let mut replace = |section: &mut Table| {
        let dependencies = section.get_mut("dependencies").and_then(Value::as_table_mut);
        for (name, dependency) in dependencies.into_iter().flatten() {
            if dependency.get("package").and_then(Value::as_str).unwrap_or(name) == PORT {
                let kept = ["package", "optional"].map(|key| Some((key.to_owned(), dependency.get(key)?.clone())));
                *dependency = Table::from_iter(at(port).into_iter().chain(kept.into_iter().flatten())).into();
                is_named = true;
            }
        }
    };
    replace(manifest);
    table(manifest, "target").iter_mut().filter_map(|(_, section)| section.as_table_mut()).for_each(replace);
    if !is_named {
        table(manifest, "dependencies").insert(PORT.into(), at(port).into());
    }
}
