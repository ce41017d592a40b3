//! Finds a library's files and flags in a `compile_commands.json`, which does not say what is linked together.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::flags;
use super::target::{Target, has_main, is_beside_the_library};
use super::units::{Unit, Units, is_compiled, is_cxx};
use crate::Error;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CompileCommands {
    pub path: PathBuf,
    pub target: Option<String>,
    /// Only these files, and those in these folders, are the library's own.
    #[serde(default)]
    pub files: Vec<PathBuf>,
}

impl From<PathBuf> for CompileCommands {
    fn from(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }
}

#[derive(Deserialize)]
struct Entry {
    directory: PathBuf,
    file: PathBuf,
    arguments: Option<Vec<String>>,
    command: Option<String>,
    output: Option<PathBuf>,
}

struct Compiled {
    unit: Unit,
    /// Empty if the object's path does not tell.
    target: String,
    is_position_independent: bool,
    /// It lies among the tests, benchmarks or examples.
    is_beside: bool,
}

const LAUNCHERS: [&str; 5] = ["ccache", "sccache", "distcc", "icecc", "env"];

impl Entry {
    /// `None` for another language, and for the commands that a compiler itself runs.
    fn compiled(self, folder: &Path) -> Result<Option<Compiled>, String> {
        let words = self.arguments.or_else(|| shlex::split(self.command.as_deref()?));
        let words =
            words.ok_or_else(|| format!("{} has no `arguments` and no valid `command`", self.file.display()))?;
        let is_launcher = |word: &&String| {
            word.contains('=') && !word.starts_with('/') || LAUNCHERS.iter().any(|it| Path::new(word).ends_with(it))
        };
        let words: Vec<_> = words.iter().skip_while(is_launcher).cloned().collect();
        let Some((compiler, rest)) = words.split_first().filter(|_| is_compiled(&self.file)) else { return Ok(None) };
        if rest.iter().any(|word| word == "-cc1") {
            return Ok(None);
        }
        let directory = folder.join(self.directory);
        let file = directory.join(self.file);
        let after_o = rest.iter().skip_while(|word| *word != "-o").nth(1).map(PathBuf::from);
        let mut flags = flags::for_compiler(rest);
        // One command may compile several files, and link them too. A file after an option is that option's.
        let mut previous = String::new();
        flags.retain(|word| {
            let is_input = !word.starts_with('-') && is_compiled(word.as_ref()) && previous != "-include";
            previous.clone_from(word);
            !is_input && word != "--"
        });
        let compiler = if compiler.contains('/') { directory.join(compiler).into() } else { compiler.into() };
        Ok(Some(Compiled {
            target: self.output.or(after_o).and_then(|object| target_of(&object)).unwrap_or_default(),
            is_position_independent: rest.iter().any(|word| word.eq_ignore_ascii_case("-fpic")),
            is_beside: false,
            unit: Unit { file: file.canonicalize().unwrap_or(file), directory, compiler: vec![compiler], flags },
        }))
    }
}

/// Meson, CMake, Bazel and Automake each put the target's name into the path of an object.
fn target_of(object: &Path) -> Option<String> {
    let parts: Vec<_> = object.iter().filter_map(|part| part.to_str()).collect();
    let (name, folders) = parts.split_last()?;
    let meson_or_cmake = folders.iter().find_map(|part| part.strip_suffix(".p").or(part.strip_suffix(".dir")));
    let bazel = || folders.iter().copied().skip_while(|&part| part != "_objs").nth(1);
    let automake = || name.split_once("_la-").or(name.split_once("_a-")).map(|(target, _)| target);
    meson_or_cmake.or_else(bazel).or_else(automake).map(Into::into)
}

impl CompileCommands {
    /// What is position independent comes first, since it was meant for a shared library.
    fn read(&self, directory: &Path) -> Result<Vec<Compiled>, Error> {
        let path = directory.join(&self.path);
        let text = std::fs::read(&path).map_err(|cause| Error::in_file(&path, cause))?;
        let entries: Vec<Entry> = serde_json::from_slice(&text).map_err(|cause| Error::in_file(&path, cause))?;
        let all = entries.into_iter().filter_map(|entry| entry.compiled(&path.with_file_name("")).transpose());
        let mut all: Vec<_> = all.collect::<Result<_, _>>().map_err(|cause| Error::in_file(&path, cause))?;
        let first = all.first().ok_or_else(|| Error::in_file(&path, "it has no C or C++ file"))?.unit.file.clone();
        let top = first.ancestors().skip(1).find(|folder| all.iter().all(|it| it.unit.file.starts_with(folder)));
        for Compiled { unit, is_beside, .. } in &mut all {
            *is_beside = top.and_then(|top| unit.file.strip_prefix(top).ok()).is_some_and(is_beside_the_library);
        }
        all.sort_by_key(|compiled| !compiled.is_position_independent);
        Ok(all)
    }

    /// The targets that are no programs, the likeliest first.
    pub fn libraries(&self, directory: &Path) -> Result<Vec<String>, Error> {
        Ok(libraries(&self.read(directory)?))
    }

    pub fn target(&self, directory: &Path) -> Result<Target, Error> {
        let all = self.read(directory)?;
        let wrong = |cause: String| Error::in_file(&directory.join(&self.path), cause);
        let (libraries, target) = (libraries(&all), self.target.as_deref());
        if let Some(target) = target.filter(|&target| all.iter().all(|it| it.target != target)) {
            return Err(wrong(format!("it has no target {target:?}; its libraries are {libraries:?}")));
        }
        let mut chosen = Vec::new();
        for file in &self.files {
            let path = directory.join(file).canonicalize().ok();
            let path = path.filter(|path| all.iter().any(|it| it.unit.file.starts_with(path)));
            chosen.push(path.ok_or_else(|| wrong(format!("it compiles nothing at {}", file.display())))?);
        }
        let is_own = |it: &Compiled| match (target, chosen.is_empty()) {
            (None, true) => false,
            (Some(target), true) => it.target == target && (!target.is_empty() || !it.is_beside),
            (_, false) => {
                target.is_none_or(|target| it.target == target)
                    && chosen.iter().any(|path| it.unit.file.starts_with(path))
            }
        };
        // Of several configurations of one file, the first is taken.
        let mut seen = BTreeSet::new();
        let mut take = |is_wanted: &dyn Fn(&Compiled) -> bool| -> Vec<Unit> {
            let wanted = all.iter().filter(|it| is_wanted(it) && seen.insert(it.unit.file.clone()));
            wanted.map(|it| it.unit.clone()).filter(|unit| !has_main(unit)).collect()
        };
        let units = take(&is_own);
        let others = take(&|it| !it.is_beside && libraries.contains(&it.target));

        let is_for_linker =
            |flag: &&String| ["-stdlib=", "--sysroot=", "-fopenmp"].iter().any(|it| flag.starts_with(it));
        let mut link_flags =
            Vec::from_iter(units.iter().take(1).flat_map(|it| &it.flags).filter(is_for_linker).cloned());
        link_flags.extend(["-Wl,--as-needed", "-lm", "-ldl"].map(Into::into));
        // Bazel compiles C++ with the C compiler's name, which does not add the library.
        let is_by_cc = |unit: &Unit| is_cxx(&unit.file) && !unit.compiler[0].to_string_lossy().contains("++");
        link_flags.extend(units.iter().any(is_by_cc).then(|| "-lstdc++".into()));
        let users = units.iter().cloned().chain(all.into_iter().map(|it| it.unit)).collect();
        let own = Units { units, directory: directory.into(), link_flags, copy: None };
        Ok(Target { own, libraries: others, is_exact: false, users })
    }
}

fn libraries(all: &[Compiled]) -> Vec<String> {
    let mut targets = BTreeMap::<&str, Vec<&Compiled>>::new();
    all.iter().for_each(|compiled| targets.entry(&compiled.target).or_default().push(compiled));
    // The files without a target are a mixture of the library's and the programs'.
    targets.retain(|name, files| match name.is_empty() {
        true => files.iter().any(|it| !it.is_beside && !has_main(&it.unit)),
        false => !files.iter().all(|it| it.is_beside) && !files.iter().any(|it| has_main(&it.unit)),
    });
    let mut names = Vec::from_iter(targets.keys().copied());
    names.sort_by_key(|name| (!name.contains(".so"), !targets[name][0].is_position_independent, name.len()));
    names.into_iter().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_target_is_read_from_the_objects_path() {
        let objects = [
            "src/libheap.so.1.p/a.c.o",
            "CMakeFiles/heap.dir/src/a.c.o",
            "bazel-out/k8-opt/bin/_objs/heap/a.pic.o",
            "src/.libs/libheap_la-a.o",
            "src/a.pic.o",
        ];
        let targets = objects.map(|object| super::target_of(object.as_ref()).unwrap_or_default());
        assert_eq!(targets, ["libheap.so.1", "heap", "heap", "libheap", ""]);
    }
}
