//! What `/proc` shows of the process to attach to.

use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use lmatrace::Name;
use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMap, Process, Status, Syscall, Task};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use super::refusal::{Denial, Refusal};
use crate::memory::before_zero;

pub struct Target {
    pub pid: u32,
    pub name: Name,
    handle: OwnedFd,
    /// Keeps a second recorder out while the first is still loading the hook.
    _lock: File,
}

impl Target {
    /// `id` may be that of any of its threads.
    pub fn find(id: u32) -> Result<Self, Refusal> {
        let pid = status(id).ok_or(Refusal::Missing)?.tgid as u32;
        if pid == std::process::id() || status_field(id, "Kthread").as_deref() == Some("1") {
            return Err(Refusal::NoProgram);
        }
        let raw = Pid::from_raw(pid as i32).ok_or(Refusal::Missing)?;
        let handle = rustix::process::pidfd_open(raw, PidfdFlags::empty()).map_err(io::Error::from)?;
        let lock = File::open(format!("/proc/{pid}"))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Refusal::Recorded);
        }
        let name = Name::new(fs::read(format!("/proc/{pid}/comm"))?.trim_ascii_end());
        Ok(Self { pid, name, handle, _lock: lock })
    }

    /// Refuses a process that could come to harm.
    pub fn check(&self, despite_seccomp: bool) -> Result<(), Refusal> {
        let filters = |thread| status_field(thread, "Seccomp_filters");
        let own_filters = filters(std::process::id());
        for (thread, status) in self.threads().into_iter().filter_map(|it| Some((it, status(it)?))) {
            // A filter that both have, such as a container's, lets the recorder's calls through.
            let is_filtered = status.seccomp > Some(0) && (own_filters.is_none() || filters(thread) != own_filters);
            if status.tracerpid != 0 {
                return Err(Refusal::Traced(status.tracerpid as u32));
            } else if status.state.starts_with('T') {
                return Err(Refusal::Stopped);
            } else if status.seccomp == Some(libc::SECCOMP_MODE_STRICT) || (is_filtered && !despite_seccomp) {
                return Err(Refusal::Seccomp);
            } else if status_field(thread, "x86_Thread_features").as_deref() == Some("shstk") {
                return Err(Refusal::ShadowStack);
            }
        }
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    fn tasks(&self) -> impl Iterator<Item = Task> {
        Process::new(self.pid as i32).and_then(|process| process.tasks()).into_iter().flatten().flatten()
    }

    pub fn threads(&self) -> Vec<u32> {
        self.tasks().map(|task| task.tid as u32).collect()
    }

    /// Any thread that still has the address space. The main thread may have exited before the others.
    pub fn living_thread(&self) -> Option<u32> {
        self.threads().into_iter().find(|&thread| is_alive(thread))
    }

    pub fn children(&self) -> usize {
        self.tasks().flat_map(|task| task.children()).flatten().count()
    }

    pub fn shares_namespace(&self, kind: &str) -> bool {
        let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
        of("self") == of(&self.living_thread().unwrap_or(self.pid).to_string())
    }

    /// Finds the cause behind a refusal of the kernel's.
    pub fn explain(&self, error: io::Error) -> Refusal {
        let thread = self.living_thread().filter(|_| !self.has_ended());
        let Some((thread, status)) = thread.and_then(|thread| Some((thread, status(thread)?))) else {
            return Refusal::Ended;
        };
        if error.kind() != io::ErrorKind::PermissionDenied {
            return error.into();
        }
        let yama_scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        Refusal::from(Denial {
            tracer: status.tracerpid as u32,
            own_user: rustix::process::geteuid().as_raw(),
            user: status.ruid,
            // The files of an undumpable process belong to root.
            is_dumpable: fs::metadata(format!("/proc/{thread}/mem")).is_ok_and(|file| file.uid() == status.ruid),
            yama_scope: yama_scope.trim().parse().unwrap_or(0),
        })
    }
}

/// Parses a file of a thread. procfs would reject the whole file for one name that is not UTF-8.
fn read<T: FromRead>(thread: u32, file: &str) -> io::Result<T> {
    T::from_read(read_lossy(thread, file)?.as_bytes()).map_err(io::Error::other)
}

fn read_lossy(thread: u32, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/{file}"))?).into())
}

fn status(thread: u32) -> Option<Status> {
    read(thread, "status").ok()
}

/// The first word of a field that procfs does not know yet.
fn status_field(thread: u32, name: &str) -> Option<String> {
    let status = read_lossy(thread, "status").ok()?;
    Some(status.split_once(&format!("\n{name}:"))?.1.lines().next()?.split_whitespace().next()?.into())
}

/// The address at which the executable starts.
pub fn entry_point(thread: u32) -> Option<u64> {
    Process::new(thread as i32).ok()?.auxv().ok()?.get(&libc::AT_ENTRY).copied()
}

pub fn is_alive(thread: u32) -> bool {
    status(thread).is_some_and(|status| status.vmsize.is_some())
}

/// A system call's number and its first arguments.
pub type Call = (i64, [u64; 4]);

/// The system call in which a thread sleeps.
pub fn blocking_call(thread: u32) -> Option<Call> {
    let Syscall::Blocked { syscall_number, argument_registers, .. } = read(thread, "syscall").ok()? else {
        return None;
    };
    Some((syscall_number, *argument_registers.first_chunk()?))
}

/// A process's address space. After an exec, every access fails.
pub struct Memory {
    file: File,
    /// The private ones that can be read.
    pub mappings: Vec<MemoryMap>,
}

impl Memory {
    /// Sizes come from the target, which is not trusted.
    const MAX_BYTES: usize = 1 << 28;

    pub fn open(thread: u32) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        let mut mappings =
            Process::new(thread as i32).ok().and_then(|it| lma_sys::mappings(&it)).ok_or(io::ErrorKind::NotFound)?;
        mappings.retain(|it| it.perms.contains(MMPermissions::READ | MMPermissions::PRIVATE));
        Ok(Self { file, mappings })
    }

    pub fn mapping_at(&self, address: u64, permissions: MMPermissions) -> Option<&MemoryMap> {
        let index = self.mappings.partition_point(|it| it.address.1 <= address);
        self.mappings.get(index).filter(|it| it.address.0 <= address && it.perms.contains(permissions))
    }

    pub fn bytes(&self, address: u64, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count.min(Self::MAX_BYTES)];
        self.file.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    pub fn range(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        self.bytes(range.start, range.size_hint().0).ok()
    }

    pub fn word(&self, address: u64) -> io::Result<u64> {
        let mut bytes = [0; _];
        self.file.read_exact_at(&mut bytes, address).map(|()| u64::from_le_bytes(bytes))
    }

    /// The start of a C string.
    pub fn text(&self, address: u64) -> io::Result<String> {
        let mut bytes = [0; 256];
        self.file.read_at(&mut bytes, address)?;
        Ok(String::from_utf8_lossy(before_zero(&bytes)).into())
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, address)
    }
}
