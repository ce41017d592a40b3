//! Reading, writing and copying, with the path in each error.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use lmatrace::Output;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn about(path: &Path) -> impl Fn() -> String {
    || path.display().to_string()
}

/// A file that is written in full, and takes its place when it is committed.
pub fn stage(path: &Path, mut contents: impl io::Read) -> anyhow::Result<Output> {
    let mut stage = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut output = Output::create(path)?;
        io::copy(&mut contents, &mut output).map(|_| output)
    };
    stage().with_context(about(path))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
    stage(path, contents.as_ref())?.commit().with_context(about(path))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write(path, serde_json::to_string_pretty(value)? + "\n")
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    serde_json::from_slice(&fs::read(path).with_context(about(path))?).with_context(about(path))
}

pub fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    stage(to, File::open(from).with_context(about(from))?)?.commit().with_context(about(to))
}

/// Relative to the folder, which need not exist.
pub fn files_under(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    lma_corpus::files_in(folder)?.iter().map(|path| Ok(path.strip_prefix(folder)?.into())).collect()
}

/// Copies the files that `to` does not have yet.
pub fn copy_missing(from: &Path, to: &Path) -> anyhow::Result<()> {
    let missing = files_under(from)?.into_iter().filter(|file| !to.join(file).exists());
    missing.into_iter().try_for_each(|file| copy(&from.join(&file), &to.join(&file)))
}

/// Keeps other processes from working in a folder for as long as the result lives.
pub fn claim(folder: &Path) -> anyhow::Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::open(folder)).with_context(about(folder))?;
    // Some cluster file systems have no locks, which is no reason not to run.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        bail!("another process is working in {}", folder.display());
    }
    Ok(file)
}
