//! An output file that replaces its target atomically.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::TempPath;

/// The temporary files that may still be there.
static PENDING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Written beside its target and renamed by [`Output::commit`], so that a failed command leaves the old file whole.
pub struct Output {
    file: File,
    pending: Option<(TempPath, PathBuf)>,
}

impl Output {
    pub fn create(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            // A device or a pipe is written to, never replaced.
            return Ok(Self { file: File::options().write(true).open(path)?, pending: None });
        }
        let target = if existing.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
        let directory = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        // Probed first, since tempfile's own error would name the temporary file.
        fs::metadata(directory)?;
        let permissions = existing.map_or(Permissions::from_mode(0o666), |metadata| metadata.permissions());
        // Locked before the file is made, so that `discard_all` cannot miss it.
        let mut all = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
        let temporary = tempfile::Builder::new().prefix(".lma-lab-").permissions(permissions).tempfile_in(directory)?;
        let (file, temporary) = temporary.into_parts();
        all.retain(|path| path.exists());
        all.push(temporary.to_path_buf());
        Ok(Self { file, pending: Some((temporary, target)) })
    }

    /// Removes what has not been committed. It is for a process that is about to end by a signal, and so drops nothing.
    pub fn discard_all() {
        PENDING.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|path| _ = fs::remove_file(path));
    }

    /// Puts the file in its place. Writing can go on afterwards.
    pub fn commit(&mut self) -> io::Result<()> {
        match self.pending.take() {
            Some((temporary, target)) => temporary.persist(target).map_err(|failure| failure.error),
            None => Ok(()),
        }
    }

    /// Replaces the file at `path` with `contents`, or leaves it as it was.
    pub fn save(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
        let mut output = Self::create(path)?;
        output.write_all(contents.as_ref())?;
        output.commit()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
