//! Which libraries served the calls of a recorded run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use lma_recorder::Allocators;
use lmatrace::GapCause;
use serde::{Deserialize, Serialize};

use crate::workload::Workload;

/// An allocator is the program's if it does this share of the work. The rest may be a wrapper script's.
pub const NEARLY_ALL: f64 = 0.9;

#[derive(Default, Serialize, Deserialize)]
pub struct Served {
    /// Each library as the dynamic linker named it, with its part of `work`.
    libraries: Vec<(OsString, u64)>,
    /// The sum of [`Workload::work`].
    pub work: u64,
    /// The programs whose calls no preloaded library can take, such as statically linked ones.
    pub out_of_reach: Vec<String>,
}

impl Served {
    pub fn of(workload: &Workload, allocators: &Allocators) -> Self {
        let mut libraries = BTreeMap::<OsString, u64>::new();
        for summary in &workload.summary.processes {
            let (process, work) = (summary.process, workload.work.get(&summary.process));
            let Some((library, &work)) = allocators.of(process).zip(work) else { continue };
            // Each block that another library made also goes back to that one.
            let direct = (2.0 * allocators.direct_blocks(process) as f64 / summary.calls as f64).min(1.0);
            *libraries.entry(library.into()).or_default() += work - (work as f64 * direct) as u64;
        }
        let gaps = workload.summary.gaps.iter().filter(|gap| gap.cause != GapCause::Lost);
        let out_of_reach = gaps.map(|gap| gap.name.to_string()).collect();
        Self { libraries: libraries.into_iter().collect(), work: workload.work.values().sum(), out_of_reach }
    }

    pub fn busiest(&self) -> Option<&Path> {
        let libraries = self.libraries.iter().map(|(library, _)| Path::new(library));
        libraries.max_by(|one, other| self.share(one).total_cmp(&self.share(other)))
    }

    /// The share of the work that this library did, under any of its paths.
    pub fn share(&self, library: &Path) -> f64 {
        self.share_where(|known| is_same_library(known, library))
    }

    pub fn share_where(&self, counts: impl Fn(&Path) -> bool) -> f64 {
        let counted = self.libraries.iter().filter(|(library, _)| counts(library.as_ref()));
        counted.map(|(_, work)| work).sum::<u64>() as f64 / self.work.max(1) as f64
    }
}

/// Whether the recorder gave this name to an allocator that is compiled into the program.
pub fn is_built_in(library: &Path) -> bool {
    library.starts_with(lma_recorder::BUILT_IN)
}

/// A program may bring its own copy of the C library, which is still glibc.
pub fn is_same_library(one: &Path, other: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| PathBuf::from(path));
    one == other || [one, other].iter().all(|path| path.ends_with("libc.so.6")) || real(one) == real(other)
}
