//! What `/proc` shows of the process to attach to.

use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use lmatrace::Name;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use super::refusal::{Denial, Refusal};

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
        let status = Status::of(id).ok_or(Refusal::Missing)?;
        let pid = status.number("Tgid").ok_or(Refusal::Missing)?;
        if pid == std::process::id() || status.number("Kthread") == Some(1) {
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
        let own_filters = Status::of(std::process::id()).and_then(|own| own.number("Seccomp_filters")).unwrap_or(0);
        for status in self.threads().into_iter().filter_map(Status::of) {
            // A filter that both have, such as a container's, lets the recorder's calls through.
            let is_filtered = status.number("Seccomp") > Some(0)
                && status.number("Seccomp_filters").is_none_or(|it| it != own_filters);
            if let Some(tracer @ 1..) = status.number("TracerPid") {
                return Err(Refusal::Traced(tracer));
            } else if status.field("State") == Some("T") {
                return Err(Refusal::Stopped);
            } else if status.number("Seccomp") == Some(1) || (is_filtered && !despite_seccomp) {
                return Err(Refusal::Seccomp);
            } else if status.field("x86_Thread_features") == Some("shstk") {
                return Err(Refusal::ShadowStack);
            }
        }
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn threads(&self) -> Vec<u32> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// One that can stand for the process. The first may have exited before the others.
    pub fn living_thread(&self) -> Option<u32> {
        self.threads().into_iter().find(|&thread| is_alive(thread))
    }

    pub fn children(&self) -> usize {
        let of_thread = |thread| fs::read_to_string(format!("/proc/{}/task/{thread}/children", self.pid)).ok();
        self.threads().into_iter().filter_map(of_thread).map(|list| list.split_whitespace().count()).sum()
    }

    pub fn shares_namespace(&self, kind: &str) -> bool {
        let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
        of("self") == of(&self.living_thread().unwrap_or(self.pid).to_string())
    }

    /// Finds the cause behind a refusal of the kernel's.
    pub fn explain(&self, error: io::Error) -> Refusal {
        let thread = self.living_thread().filter(|_| !self.has_ended());
        let Some((thread, status)) = thread.and_then(|thread| Some((thread, Status::of(thread)?))) else {
            return Refusal::Ended;
        };
        if error.kind() != io::ErrorKind::PermissionDenied {
            return error.into();
        }
        let user = status.number("Uid").unwrap_or(0);
        let yama_scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        Refusal::from(Denial {
            tracer: status.number("TracerPid").unwrap_or(0),
            own_user: rustix::process::geteuid().as_raw(),
            user,
            // The files of a process that is not belong to root.
            is_dumpable: fs::metadata(format!("/proc/{thread}/mem")).is_ok_and(|file| file.uid() == user),
            yama_scope: yama_scope.trim().parse().unwrap_or(0),
        })
    }
}

struct Status(String);

impl Status {
    fn of(thread: u32) -> Option<Self> {
        fs::read(format!("/proc/{thread}/status")).ok().map(|bytes| Self(String::from_utf8_lossy(&bytes).into()))
    }

    /// Its first word.
    fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.split_whitespace().next()
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.field(name)?.parse().ok()
    }
}

pub fn is_alive(thread: u32) -> bool {
    Status::of(thread).is_some_and(|status| status.field("VmSize").is_some())
}

/// A system call's number and its first arguments.
pub type Call = (i64, [u64; 4]);

/// The system call in which a thread sleeps.
pub fn blocking_call(thread: u32) -> Option<Call> {
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let mut words = line.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    Some((number, [argument()?, argument()?, argument()?, argument()?]))
}

/// A private mapping.
pub struct Area {
    pub range: Range<u64>,
    pub is_writable: bool,
    pub is_executable: bool,
    pub offset: u64,
    pub path: String,
}

/// A process's address space. After an exec, every access fails.
pub struct Memory {
    file: File,
    pub areas: Vec<Area>,
}

impl Memory {
    /// Sizes come from the target, which is not trusted.
    const MOST_BYTES: usize = 1 << 28;

    pub fn open(thread: u32) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        let maps = fs::read(format!("/proc/{thread}/maps"))?;
        Ok(Self { file, areas: String::from_utf8_lossy(&maps).lines().filter_map(parse_area).collect() })
    }

    pub fn area_at(&self, address: u64) -> Option<&Area> {
        let index = self.areas.partition_point(|area| area.range.end <= address);
        self.areas.get(index).filter(|area| area.range.contains(&address))
    }

    pub fn bytes(&self, address: u64, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count.min(Self::MOST_BYTES)];
        self.file.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    pub fn array<const N: usize>(&self, address: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> io::Result<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// The start of a C string.
    pub fn text(&self, address: u64) -> io::Result<String> {
        let mut bytes = [0; 256];
        self.file.read_at(&mut bytes, address)?;
        Ok(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into())
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, address)
    }
}

fn parse_area(line: &str) -> Option<Area> {
    let hexadecimal = |digits| u64::from_str_radix(digits, 16).ok();
    let [range, flags, offset, _device, _inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (start, end) = range.split_once('-').filter(|_| flags.starts_with('r') && flags.ends_with('p'))?;
    Some(Area {
        range: hexadecimal(start)?..hexadecimal(end)?,
        is_writable: flags.contains('w'),
        is_executable: flags.contains('x'),
        offset: hexadecimal(offset)?,
        path: path.trim().trim_end_matches(" (deleted)").into(),
    })
}
