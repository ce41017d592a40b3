//! What `/proc` tells about a recorded process.

use std::cell::OnceCell;

use lma_sys::mappings;
use lmatrace::Resident;
use procfs::process::{MMapPath, MemoryMap, Process};

use crate::memory::{RINGS_NAME, SharedMemory};

/// It is only asked while one of the image's threads lives.
pub struct Observed {
    /// As the process knows it, which in another pid namespace is not its number here.
    own_pid: i32,
    pid: OnceCell<Option<i32>>,
}

impl Observed {
    pub fn new(own_pid: u32) -> Self {
        Self { own_pid: own_pid as i32, pid: OnceCell::new() }
    }

    /// Shared memory is left out, since the rings would count.
    pub fn resident(&self, memory: &SharedMemory) -> Option<Resident> {
        let status = Process::new(self.pid(memory)?).ok()?.status().ok()?;
        let (anonymous, files) = (status.rssanon? * 1024, status.rssfile? * 1024);
        Some(Resident { bytes: anonymous + files, anonymous: Some(anonymous) })
    }

    /// The mapping that holds an address, with the process's number here.
    pub fn mapping_at(&self, address: u64, memory: &SharedMemory) -> Option<(i32, Option<MemoryMap>)> {
        let pid = self.pid(memory)?;
        let mut mappings = mappings(&Process::new(pid).ok()?)?.into_iter();
        Some((pid, mappings.find(|mapping| (mapping.address.0..mapping.address.1).contains(&address))))
    }

    pub fn pid(&self, memory: &SharedMemory) -> Option<i32> {
        let is_rings = |mapping: &MemoryMap| Some(mapping.inode) == memory.inode() && has_rings_name(mapping);
        let is_it = |process: &Process| {
            process.pid as u32 != std::process::id()
                && process.status().is_ok_and(|it| *it.nspid.iter().flatten().last().unwrap_or(&it.pid) == self.own_pid)
                && mappings(process).is_some_and(|mappings| mappings.iter().any(is_rings))
        };
        let elsewhere = || procfs::process::all_processes().ok()?.flatten().find(is_it);
        *self.pid.get_or_init(|| Some(Process::new(self.own_pid).ok().filter(is_it).or_else(elsewhere)?.pid))
    }
}

/// Whether a process takes part in any recording. `None` if its mappings cannot be read.
pub fn is_recorded(process: &Process) -> Option<bool> {
    Some(lma_sys::mappings(process)?.iter().any(has_rings_name))
}

fn has_rings_name(mapping: &MemoryMap) -> bool {
    matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().contains(RINGS_NAME))
}
