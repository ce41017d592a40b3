//! Counts the system calls with which the worker maps and releases memory.
//!
//! glibc's allocator makes them without any import that could be redirected. So a seccomp filter reports each to a
//! thread of the lab's, which lets it go on.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, OnceLock};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

const COUNTED: [libc::c_long; 6] =
    [libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_madvise, libc::SYS_mprotect, libc::SYS_brk];

static LISTENER: OnceLock<c_int> = OnceLock::new();
static CALLS: AtomicU64 = AtomicU64::new(0);

/// `None` unless counting has begun.
pub fn count() -> Option<u64> {
    LISTENER.get().map(|_| CALLS.load(Relaxed))
}

/// For the calling thread and all that it starts from now on. Nothing is counted if the kernel refuses the filter.
pub fn begin() -> io::Result<()> {
    // The answering thread must be past its start, which could wait for a lock that a reported call holds.
    static STARTED: Barrier = Barrier::new(2);
    super::spawn(|| {
        STARTED.wait();
        answer(*LISTENER.wait())
    })?;
    STARTED.wait();

    let statement = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let to_last = |(index, call): (usize, &libc::c_long)| sock_filter {
        jt: (COUNTED.len() - index) as u8,
        ..statement(BPF_JMP | BPF_JEQ, *call as u32)
    };
    let mut filter = vec![statement(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32)];
    filter.extend(COUNTED.iter().enumerate().map(to_last));
    filter.extend([libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|action| statement(BPF_RET, action)));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // The second flag changes nothing here, but a kernel that is too old to let a reported call go on refuses it.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    rustix::thread::set_no_new_privs(true).ok();
    // SAFETY: the program describes the filter, which the kernel copies.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    if listener >= 0 {
        LISTENER.get_or_init(|| listener as c_int);
    }
    Ok(())
}

fn answer(listener: c_int) {
    loop {
        // SAFETY: zeros are a valid notification, and each request gets the structure that belongs to it.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            // It fails if a signal has interrupted either side, and the call is then reported again.
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0 {
                CALLS.fetch_add(1, Relaxed);
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                libc::ioctl(
                    listener,
                    libc::SECCOMP_IOCTL_NOTIF_SEND,
                    &libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags },
                );
            }
        }
    }
}
