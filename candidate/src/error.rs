//! Why a candidate cannot be used.

use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's to mend.
    #[error("{0}")]
    BadInput(String),
    /// A sound request that this machine cannot meet.
    #[error("{0}")]
    Blocked(String),
}

impl Error {
    /// Says which file the user has to mend.
    pub(crate) fn about(self, path: &Path) -> Self {
        if let Error::BadInput(cause) = self { Self::in_file(path, cause) } else { self }
    }

    pub(crate) fn in_file(path: &Path, cause: impl std::fmt::Display) -> Self {
        Error::BadInput(format!("{}: {}", path.display(), cause.to_string().trim_end()))
    }
}
