//! A copy of the user's tree, in which a build may write what it likes.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::{Error, cache};

/// The name of the folder that `lma-lab` writes its results to, unless it is told otherwise.
pub const OUT: &str = "lma-out";

/// Each file stands under `root` at its whole absolute path, so that paths with `..` mean what they did.
#[derive(Clone, Debug)]
pub struct Copy {
    root: PathBuf,
}

/// For each file that was copied, what would differ if it had been changed or replaced.
type Stamps = BTreeMap<String, (u64, u64, i64, i64)>;

impl Copy {
    pub fn within(folder: &Path) -> Self {
        Self { root: folder.join("copy") }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where the file with this absolute path is in the copy.
    pub fn of(&self, original: &Path) -> PathBuf {
        self.root.join(original.strip_prefix("/").unwrap_or(original))
    }

    pub fn original(&self, file: &Path) -> PathBuf {
        file.strip_prefix(&self.root).map_or(file.into(), |rest| Path::new("/").join(rest))
    }

    /// Makes a compiler's message speak of the user's own files.
    pub fn explain(&self, error: Error) -> Error {
        let Error::BadInput(text) = error else { return error };
        Error::BadInput(text.replace(&*self.root.to_string_lossy(), ""))
    }

    /// Whether writing to this file stays inside the copy, which it would not through a link.
    pub fn holds(&self, file: &Path) -> bool {
        file.canonicalize().is_ok_and(|file| self.root.canonicalize().is_ok_and(|root| file.starts_with(root)))
    }

    /// Brings the copy of `tree`, a canonical path, up to date, but for the file `except`. What lies around the tree
    /// is linked to. The result differs whenever a file does.
    pub fn update(&self, tree: &Path, except: Option<&Path>) -> Result<String, Error> {
        let record = self.root.with_extension("json");
        let earlier = fs::read(&record).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let update = || {
            self.link_surroundings(tree)?;
            let text = serde_json::to_string(&self.copy_changes(tree, except, earlier.unwrap_or_default())?)?;
            write_if_changed(&record, &text).map(|()| text)
        };
        update().map_err(|cause| cache::blocked(&self.root, cause))
    }

    fn link_surroundings(&self, tree: &Path) -> io::Result<()> {
        fs::create_dir_all(self.of(tree))?;
        let neighbours = tree.ancestors().skip(1).flat_map(fs::read_dir).flatten().flatten();
        for neighbour in neighbours.filter(|neighbour| neighbour.file_name() != ".git") {
            match symlink(neighbour.path(), self.of(&neighbour.path())) {
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(cause),
                _ => {}
            }
        }
        Ok(())
    }

    fn copy_changes(&self, tree: &Path, except: Option<&Path>, earlier: Stamps) -> io::Result<Stamps> {
        let own = [cache::directory().ok(), self.root.parent().map(Into::into)];
        let own: Vec<_> = own.iter().flatten().flat_map(|folder: &PathBuf| folder.canonicalize()).collect();
        let is_source = |entry: &DirEntry| {
            entry.depth() == 0 || !is_product(entry) && !own.iter().any(|folder| folder == entry.path())
        };
        // What cannot be read is left out, and the build says so if it needs it.
        let entries = WalkDir::new(tree).into_iter().filter_entry(is_source).flatten();
        let entries = entries.filter(|entry| Some(entry.path()) != except);
        let entries: Vec<_> = entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.into_path()))).collect();
        let stamp = |file: &fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        let name = |path: &Path| path.to_string_lossy().into_owned();
        let files = entries.iter().filter(|(file, _)| !file.is_dir());
        let stamps: Stamps = files.map(|(file, path)| (name(path), stamp(file))).collect();

        for gone in earlier.keys().filter(|&file| !stamps.contains_key(file)) {
            fs::remove_file(self.of(gone.as_ref())).ok();
        }
        for (file, path) in &entries {
            let copy = self.of(path);
            let present = copy.symlink_metadata().ok();
            if file.is_dir() {
                fs::create_dir_all(copy)?;
            } else if present.is_some() && earlier.get(&name(path)) == Some(&stamp(file)) {
                continue;
            } else if present.is_some_and(|present| present.is_dir()) {
                fs::remove_dir_all(&copy)?;
                copy_file(path, file, &copy)?;
            } else {
                copy_file(path, file, &copy)?;
            }
        }
        Ok(stamps)
    }
}

/// History, and the folders in which Cargo, CMake, Meson and the lab itself keep what they make.
fn is_product(entry: &DirEntry) -> bool {
    let marks = ["CACHEDIR.TAG", "CMakeCache.txt", "meson-private"];
    [".git", OUT].iter().any(|name| entry.file_name() == *name)
        || entry.file_type().is_dir() && marks.iter().any(|mark| entry.path().join(mark).exists())
}

fn copy_file(path: &Path, file: &fs::Metadata, copy: &Path) -> io::Result<()> {
    if file.is_symlink() {
        fs::remove_file(copy).ok();
        return symlink(fs::read_link(path)?, copy);
    }
    let Some(contents) = file.is_file().then(|| fs::read(path).ok()).flatten() else { return Ok(()) };
    write_if_changed(copy, contents)?;
    File::open(copy)?.set_permissions(Permissions::from_mode(file.mode() & 0o777 | 0o600))
}

/// Cargo and make rebuild whatever has been written to. A link in the file's place is replaced, not followed.
pub fn write_if_changed(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    if !path.is_symlink() && fs::read(path).is_ok_and(|present| present == contents.as_ref()) {
        return Ok(());
    }
    fs::create_dir_all(path.with_file_name(""))?;
    fs::remove_file(path).ok();
    fs::write(path, contents)
}
