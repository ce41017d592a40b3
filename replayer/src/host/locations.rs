//! Tells a worker the id of each source location in a build, and turns those ids back into locations.

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use lmatrace::{Location, Name, Point};

use crate::protocol::exploration::{KIND_MASK, line_id};
use crate::protocol::shared::SharedMemory;
use lma_candidate::call_sites;

/// The function and the line of each id in one build.
#[derive(Default)]
pub struct Locations(foldhash::HashMap<u32, (Name, u32)>);

impl Locations {
    /// Also puts the id of each call site in shared memory, where the worker looks it up.
    pub fn load(library: &Path, shared: &SharedMemory) -> io::Result<Self> {
        let mut lines = foldhash::HashMap::default();
        for site in call_sites(library)? {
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
