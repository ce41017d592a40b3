//! A process's mappings, as `/proc` lists them.

use std::io::Read;

use procfs::FromRead;
use procfs::process::{MemoryMap, MemoryMaps, Process};

pub fn mappings(process: &Process) -> Option<Vec<MemoryMap>> {
    read(process, "maps")
}

/// The same with the sizes of their resident parts, which takes longer.
pub fn measured_mappings(process: &Process) -> Option<Vec<MemoryMap>> {
    read(process, "smaps")
}

/// A main thread that has exited shows none, but the other threads do.
fn read(process: &Process, file: &str) -> Option<Vec<MemoryMap>> {
    let of = |process: &Process| {
        // A file's name need not be UTF-8, which procfs insists on.
        let mut text = Vec::new();
        process.open_relative(file).ok()?.read_to_end(&mut text).ok()?;
        let mappings = MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes()).ok()?;
        Some(mappings.0).filter(|mappings| !mappings.is_empty())
    };
    of(process).or_else(|| process.tasks().ok()?.flatten().find_map(|task| of(&Process::new(task.tid).ok()?)))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::atomic::AtomicU8;

    use rustix::fs::{self, MemfdFlags};

    use super::*;
    use crate::Mapping;

    #[test]
    fn a_name_that_is_not_utf8_hides_no_mapping() {
        let file = fs::memfd_create(c"caf\xe9", MemfdFlags::CLOEXEC).unwrap();
        let mapping = Mapping::<AtomicU8>::of_file(file.as_fd()).unwrap();
        for read in [mappings, measured_mappings] {
            let all = read(&Process::myself().unwrap()).unwrap();
            assert!(all.iter().any(|it| it.address.0 == mapping.as_ptr().addr() as u64));
        }
    }
}
