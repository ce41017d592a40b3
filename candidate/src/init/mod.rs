//! Looks at a folder of sources, and drafts its manifest.

mod exports;
mod functions;
mod library;
mod rust;
mod text;

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::sources::{Project, Unit, has_main, is_beside_the_library, is_compiled, with_port_header};
use crate::{Candidate, Error, Sources, Variant};
use library::Offer;

/// A project with more libraries has to be told which one is meant. Each is tried with and without hidden symbols.
const MOST_BUILDS: usize = 12;

pub struct Draft {
    /// The manifest.
    pub text: String,
    /// Its key that says where the code is.
    pub build: &'static str,
    pub recognised: Vec<String>,
    /// Those that the manifest describes, by their names and prototypes.
    pub guessed: Vec<String>,
    pub undescribed: Vec<String>,
    /// Why the manifest cannot be used as it is.
    pub to_do: Option<String>,
}

/// What one way to build the folder has given.
struct Attempt {
    name: String,
    code: Code,
    offer: Offer,
    to_do: Option<String>,
}

enum Code {
    Project(Project),
    Files(Vec<PathBuf>, Vec<String>),
    Library(PathBuf),
}

/// `directory` is where the manifest is going to be. Both are canonical. `announce` hears of each build that is tried,
/// and `works` tries a proposal for a crate.
pub fn draft(
    folder: &Path,
    directory: &Path,
    announce: &dyn Fn(&Path),
    works: &dyn Fn(Candidate) -> bool,
) -> Result<Draft, Error> {
    let near = |path: &Path| path.strip_prefix(directory).unwrap_or(path).to_owned();
    let dotted = |path: &Path| Some(near(path)).filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".into());
    let is_library = |entry: &DirEntry| {
        entry.depth() == 0
            || !is_beside_the_library(entry.file_name().as_ref())
                && !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let files = WalkDir::new(folder).max_depth(4).sort_by_file_name().into_iter().filter_entry(is_library).flatten();
    let mut files: Vec<_> = files.filter(|entry| !entry.file_type().is_dir()).map(DirEntry::into_path).collect();
    files.sort_by_key(|file| file.components().count());
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let with_name = |name: &'static str| files.iter().filter(move |file| file.ends_with(name));

    // A build at the top comes before one further down, and a C library's own build before its bindings for Rust.
    let mut marks: Vec<_> =
        ["CMakeLists.txt", "compile_commands.json", "Cargo.toml"].iter().flat_map(|it| with_name(it).next()).collect();
    marks.sort_by_key(|file| file.components().count());
    let mut unfinished = None;
    for mark in marks {
        announce(mark);
        let attempt = if mark.ends_with("Cargo.toml") {
            let rust::Crate { name, cargo, to_do } = rust::draft(directory, &near(mark), works)?;
            Attempt { name, code: Code::Project(Project::Cargo(cargo)), offer: Offer::default(), to_do }
        } else if mark.ends_with("CMakeLists.txt") {
            let source = dotted(mark.parent().expect("a file has a directory"));
            Attempt::of(&name, directory, Code::Project(Project::Cmake(source.into())))?
        } else {
            Attempt::of(&name, directory, Code::Project(Project::CompileCommands(near(mark).into())))?
        };
        if attempt.to_do.is_none() {
            return Ok(attempt.into());
        }
        unfinished.get_or_insert(attempt);
    }
    if let Some(attempt) = unfinished {
        return Ok(attempt.into());
    }

    let headers = files.iter().filter(|file| file.extension().is_some_and(|it| it == "h" || it == "hpp"));
    let tops = headers.filter_map(|file| {
        file.ancestors().skip(1).find(|it| it.ends_with("include") && it.starts_with(folder)).or(file.parent())
    });
    let mut cflags: Vec<_> = tops.map(|top| format!("-I{}", dotted(top).display())).collect();
    cflags.sort();
    cflags.dedup();
    let is_part = |file: &&PathBuf| is_compiled(file) && !has_main(&Unit::new(directory, file, cflags.clone()));
    let sources: Vec<_> = files.iter().filter(is_part).map(|file| near(file)).collect();
    let listed = (!sources.is_empty()).then_some(Code::Files(sources, cflags));
    let is_shared = |file: &&PathBuf| {
        file.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
            && lma_sys::elf::exports(file).is_ok()
    };
    let built = files.iter().filter(is_shared).map(|file| Code::Library(dotted(file)));
    for code in listed.into_iter().chain(built).take(MOST_BUILDS) {
        let attempt = Attempt::of(&name, directory, code)?;
        if attempt.to_do.is_none() {
            return Ok(attempt.into());
        }
        unfinished.get_or_insert(attempt);
    }
    let advice = "for Meson, run `meson setup build` first, and for make or autotools `bear -- make`";
    let attempt = unfinished.ok_or_else(|| {
        let cause = "it has no Cargo.toml, CMakeLists.txt, compile_commands.json, C or C++ file, or shared library";
        Error::in_file(folder, cause)
    })?;
    Ok(Attempt { to_do: attempt.to_do.map(|cause| format!("{cause}\n{advice}")), ..attempt }.into())
}

impl Attempt {
    /// Takes the first library of a build that looks like an allocator.
    fn of(name: &str, directory: &Path, code: Code) -> Result<Self, Error> {
        let sources = match &code {
            Code::Project(project) => {
                Some(Sources::new(directory, Vec::new(), with_port_header(&[])?, Some(project.clone())))
            }
            Code::Files(files, cflags) => Some(Sources::new(directory, files.clone(), with_port_header(cflags)?, None)),
            Code::Library(_) => None,
        };
        let lacking = "none of its exported functions is known to allocate; describe them with [[function]]";
        let mut attempt = Self { name: name.into(), code, offer: Offer::default(), to_do: Some(lacking.into()) };
        let mut search = || {
            if let Code::Library(library) = &attempt.code {
                let is_allocator;
                (attempt.offer, is_allocator) = Offer::of(&directory.join(library))?;
                return Ok(is_allocator);
            }
            for sources in sources.clone().map(Sources::choices).transpose()?.into_iter().flatten().take(MOST_BUILDS) {
                let (offer, is_allocator) = Offer::of(&sources.build(Variant::Plain)?)?;
                if is_allocator || attempt.offer.others.is_empty() {
                    attempt.offer = offer;
                    sources.project().into_iter().for_each(|project| attempt.code = Code::Project(project.clone()));
                }
                if is_allocator {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        match search() {
            Ok(true) => attempt.to_do = None,
            Ok(false) => {}
            Err(Error::BadInput(cause)) => attempt.to_do = Some(cause),
            Err(blocked) => return Err(blocked),
        }
        Ok(attempt)
    }
}

impl From<Attempt> for Draft {
    fn from(Attempt { name, code, offer, to_do }: Attempt) -> Self {
        let (build, keys, table) = match &code {
            Code::Library(library) => ("library", format!("library = {}\n", text::path(library)), String::new()),
            Code::Files(files, cflags) => ("sources", text::files(files, cflags), String::new()),
            Code::Project(Project::Cmake(cmake)) => ("cmake", text::cmake(cmake), String::new()),
            Code::Project(Project::CompileCommands(all)) => ("compile_commands", text::commands(all), String::new()),
            Code::Project(Project::Cargo(cargo)) => ("cargo", String::new(), text::cargo(cargo)),
        };
        let text = text::manifest(&name, &keys, &table, &offer);
        let guessed = offer.guesses.into_iter().filter(|_| offer.needs_guesses).map(|guess| guess.name).collect();
        Self { text, build, recognised: offer.recognised, guessed, undescribed: offer.others, to_do }
    }
}
