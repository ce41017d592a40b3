//! Files that the lab makes for a candidate and keeps.

use std::fs::File;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::Error;

/// The file for this `identity`. If there is none yet, `write` makes it at a path in a scratch directory.
pub fn make(
    name: &str,
    identity: impl AsRef<[u8]>,
    write: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let directory = directory_for(identity)?;
    let path = directory.join(name);
    if !path.exists() {
        let scratch = std::fs::create_dir_all(&directory).and_then(|()| tempfile::tempdir_in(&directory));
        let scratch = scratch.map_err(|cause| blocked(&directory, cause))?;
        write(&scratch.path().join(name))?;
        // Renamed, so that a command running beside this one never sees half a file.
        std::fs::rename(scratch.path().join(name), &path).map_err(|cause| blocked(&directory, cause))?;
    }
    Ok(path)
}

/// The same for a build, whose log stays beside the file with the ending `log`.
pub fn make_logged(
    name: &str,
    identity: impl AsRef<[u8]>,
    build: impl FnOnce(&Path) -> Result<String, Error>,
) -> Result<PathBuf, Error> {
    let mut log = None;
    let path = make(name, identity, |path| build(path).map(|text| log = Some(text)))?;
    // The file is of use without it.
    log.map(|log| lmatrace::Output::save(&path.with_extension("log"), log));
    Ok(path)
}

/// A folder for a build tool that keeps its own state. Other commands wait for it until the file is closed.
pub fn folder(identity: impl AsRef<[u8]>) -> Result<(PathBuf, File), Error> {
    let folder = directory_for(identity)?;
    let lock = std::fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
    let locked = lock.and_then(|lock| lock.lock().and_then(|()| Ok((folder.canonicalize()?, lock))));
    locked.map_err(|cause| blocked(&folder, cause))
}

fn directory_for(identity: impl AsRef<[u8]>) -> Result<PathBuf, Error> {
    Ok(directory()?.join(hex::encode(&Sha256::digest(identity)[..16])))
}

pub fn store(name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf, Error> {
    make(name, &text, |path| std::fs::write(path, &text).map_err(|cause| blocked(path, cause)))
}

pub fn blocked(path: &Path, cause: std::io::Error) -> Error {
    Error::Blocked(format!(
        "cannot build in {}: {cause}; set XDG_CACHE_HOME to a folder that you can write to",
        path.display()
    ))
}

pub fn directory() -> Result<PathBuf, Error> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = || Some(std::env::home_dir().filter(|home| home.is_absolute())?.join(".cache"));
    let base = chosen
        .or_else(usual)
        .ok_or_else(|| Error::Blocked("set HOME or XDG_CACHE_HOME, for the build cache".into()))?;
    Ok(base.join("lma-lab"))
}
