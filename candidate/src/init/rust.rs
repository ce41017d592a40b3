//! Drafts the `cargo` table of a manifest, by building proposals until one exports an allocator.

use std::path::Path;

use toml::{Table, Value};

use super::exports::{exported, proposals};
use crate::sources::{Cargo, Package, Project, is_beside_the_library};
use crate::{Candidate, Error, Sources, Variant};

/// The macro for an `Allocator`, which names the crate `allocator_api2`.
const ALLOCATOR: &str = "export_allocator!";

pub struct Crate {
    pub name: String,
    pub cargo: Cargo,
    /// What the author still has to do.
    pub to_do: Option<String>,
}

pub fn draft(directory: &Path, manifest: &Path, works: &dyn Fn(Candidate) -> bool) -> Result<Crate, Error> {
    let whole = Cargo::from(manifest.to_owned());
    let mut packages = whole.workspace(directory)?.packages;
    let here = directory.join(manifest).canonicalize().unwrap_or_default();
    packages.retain(|it| it.library().is_some() && it.folder().starts_with(here.with_file_name("")));
    packages.sort_by_key(|it| (it.manifest_path != here, is_beside_the_library(it.name.as_ref()), it.name.len()));
    let mut unfinished = None;
    for package in &packages {
        let cargo = Cargo { package: (package.manifest_path != here).then(|| package.name.clone()), ..whole.clone() };
        let draft = of_package(directory, package, cargo, works)?;
        if draft.to_do.is_none() {
            return Ok(draft);
        }
        unfinished.get_or_insert(draft);
    }
    unfinished.ok_or_else(|| Error::in_file(manifest, "it has no library; move the allocator to src/lib.rs"))
}

fn of_package(
    directory: &Path,
    package: &Package,
    plain: Cargo,
    works: &dyn Fn(Candidate) -> bool,
) -> Result<Crate, Error> {
    let exported_by = |cargo: &Cargo| {
        let sources = Sources::new(directory, Vec::new(), Vec::new(), Some(Project::Cargo(cargo.clone())));
        sources.build(Variant::Plain).map(|library| Candidate::from_library(&library).ok())
    };
    let draft = |cargo, to_do| Ok(Crate { name: package.name.clone(), cargo, to_do });
    match exported_by(&plain) {
        Ok(Some(_)) => return draft(plain, None),
        Ok(None) => {}
        Err(Error::BadInput(cause)) => return draft(plain, Some(cause)),
        Err(blocked) => return Err(blocked),
    }

    let library = package.library().expect("it was chosen for its library");
    let with_features = |features: Vec<String>| Cargo { features, ..plain.clone() };
    let features = |parts: &[&str]| -> Vec<String> {
        let is_wanted = |name: &&String| parts.iter().any(|part| name.contains(part));
        package.features.keys().filter(is_wanted).cloned().collect()
    };
    let own_call = features(&["lma"]).into_iter().map(|feature| with_features(vec![feature]));
    let codes = proposals(package.folder(), &library);
    let with_code = |features: Vec<String>, is_global: bool| {
        let cargo = with_features(features);
        let codes = codes.iter().filter(move |code| code.contains(ALLOCATOR) != is_global);
        codes.map(move |code| Cargo {
            export: Some(code.clone()),
            dependencies: used_by(code, package),
            ..cargo.clone()
        })
    };
    // Many crates keep either trait behind a feature.
    let behind = Some(features(&["global"])).filter(|features| !features.is_empty());
    let globals = with_code(Vec::new(), true).chain(behind.into_iter().flat_map(|features| with_code(features, true)));
    let attempts = own_call.chain(globals).chain(with_code(features(&["api2"]), false));
    // An example may be for another platform, or need a call that gives it memory.
    let mut compiles = None;
    for cargo in attempts {
        match exported_by(&cargo).ok().flatten().map(works) {
            Some(true) => return draft(cargo, None),
            Some(false) => compiles = compiles.or(Some(cargo)),
            None => {}
        }
    }
    if let Some(cargo) = compiles {
        return draft(cargo, None);
    }
    let example = || exported(&format!("{library}::Heap"), &format!("{library}::Heap::new()"));
    let cargo = Cargo { export: Some(codes.into_iter().next().unwrap_or_else(example)), ..plain };
    draft(cargo, Some("complete the Rust in `export`, so that the static is one of the crate's allocators".into()))
}

/// Those of the package's dependencies that the code names, be they only for its tests.
fn used_by(code: &str, package: &Package) -> Table {
    let mut used = Table::new();
    for dependency in &package.dependencies {
        let name = dependency.rename.as_ref().unwrap_or(&dependency.name);
        let mut table = Table::from_iter([match &dependency.path {
            Some(path) => ("path".into(), path.to_string_lossy().as_ref().into()),
            None => ("version".into(), dependency.req.as_str().into()),
        }]);
        table.extend(dependency.rename.as_ref().map(|_| ("package".into(), dependency.name.as_str().into())));
        table.extend((!dependency.uses_default_features).then(|| ("default-features".into(), false.into())));
        table
            .extend((!dependency.features.is_empty()).then(|| ("features".into(), dependency.features.clone().into())));
        let is_named = code.contains(&format!("{}::", name.replace('-', "_"))) && name != "lma-port";
        if is_named || name == "allocator-api2" && code.contains(ALLOCATOR) {
            used.entry(name).or_insert(Value::from(table));
        }
    }
    used
}
