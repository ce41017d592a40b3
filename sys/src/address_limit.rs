//! A limit on this process's address space that the lab's own mappings do not use up.

use std::io;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, MutexGuard};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{self, Resource, Rlimit};

/// In bytes, while there is one.
static LIMIT: Mutex<Option<u64>> = Mutex::new(None);

fn limit() -> MutexGuard<'static, Option<u64>> {
    LIMIT.lock().expect("nothing panics under it")
}

/// From now on the address space can grow by only this much.
pub fn set(more_bytes: u64) -> io::Result<()> {
    let bytes = address_space()?.saturating_add(more_bytes);
    *limit() = Some(bytes);
    apply(Some(bytes))
}

pub fn lift() -> io::Result<()> {
    limit().take().map_or(Ok(()), |_| apply(None))
}

pub fn is_set() -> bool {
    limit().is_some()
}

/// Whether the system would give this process so much writable memory now.
pub fn has_room(bytes: u64) -> bool {
    let (bytes, access) = (bytes as usize, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and nothing else knows of it.
    unsafe { mm::mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE).and_then(|it| mm::munmap(it, bytes)) }
        .is_ok()
}

/// Raises the limit by what `map` adds.
pub fn exempt<T>(map: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut limit = limit();
    let Some(bytes) = limit.as_mut() else {
        drop(limit);
        return map();
    };
    apply(None)?;
    let before = address_space()?;
    let mapped = map();
    *bytes = bytes.saturating_add(address_space()?.saturating_sub(before));
    apply(Some(*bytes))?;
    mapped
}

fn address_space() -> io::Result<u64> {
    let pages = procfs::process::Process::myself().and_then(|process| process.statm()).map_err(io::Error::other)?;
    Ok(pages.size * procfs::page_size())
}

fn apply(bytes: Option<u64>) -> io::Result<()> {
    // The user's own limit is never raised.
    static GIVEN: LazyLock<Rlimit> = LazyLock::new(|| process::getrlimit(Resource::As));
    let Rlimit { current, maximum } = *GIVEN;
    Ok(process::setrlimit(Resource::As, Rlimit { current: bytes.into_iter().chain(current).min(), maximum })?)
}
