//! Tells a worker the id of each source location in a build, and turns those ids back into locations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lmatrace::{Location, Name, Point};

use crate::protocol::exploration::{KIND_MASK, line_id};
use crate::protocol::shared::SharedMemory;
use lma_candidate::{CallSite, call_sites};

/// The function and the line of each id in one build.
#[derive(Default)]
pub struct Locations(foldhash::HashMap<u32, (Name, u32)>);

/// A search starts several supervisors for one build, and a large allocator has a hundred thousand sites.
fn sites_of(library: &Path) -> io::Result<Arc<Vec<CallSite>>> {
    static LATEST: Mutex<Option<(PathBuf, Arc<Vec<CallSite>>)>> = Mutex::new(None);
    let mut latest = LATEST.lock().expect("nothing panics under it");
    match latest.as_ref().filter(|(path, _)| path == library) {
        Some((_, sites)) => Ok(sites.clone()),
        None => Ok(latest.insert((library.into(), Arc::new(call_sites(library)?))).1.clone()),
    }
}

impl Locations {
    /// Also puts the id of each call site in shared memory, where the worker looks it up.
    pub fn load(library: &Path, shared: &SharedMemory) -> io::Result<Self> {
        let mut lines = foldhash::HashMap::default();
        for site in sites_of(library)?.iter() {
            let function = Name::ending_of(&site.function);
            let id = line_id(function, site.line);
            shared.line_id(site.offset).into_iter().for_each(|entry| entry.store(id, Relaxed));
            lines.insert(id, (function, site.line));
        }
        Ok(Self(lines))
    }

    #[inline]
    pub fn name(&self, id: u32, nth: u32) -> Option<Location> {
        let (function, line) = self.0.get(&(id & !KIND_MASK)).copied().unwrap_or_default();
        Some(Location { function, line, kind: Point::from_repr((id & KIND_MASK) as u8)?, nth })
    }
}
