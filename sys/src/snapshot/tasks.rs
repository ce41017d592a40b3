//! Ends the threads and timers that a process has started, and lets it use all its processors again.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity, sched_yield};

/// A thread that has blocked all signals never ends, so it is given this many turns and then this many pauses.
const TURNS: u32 = 20;
const PAUSES: u32 = 1000;
const PAUSE: Duration = Duration::from_micros(20);

pub struct Tasks {
    folder: File,
    processors: CpuSet,
    latest_timer: c_int,
}

fn exit_request() -> c_int {
    libc::SIGRTMAX() - 2
}

extern "C" fn exit_thread(_: c_int) {
    // SAFETY: the memory that the thread leaves half changed is about to be restored.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
}

/// The kernel numbers a process's timers in order.
fn new_timer() -> c_int {
    let mut id: c_int = -1;
    // SAFETY: without an event it takes a default one, and it stores one integer.
    unsafe { libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, 0usize, &raw mut id) };
    id
}

impl Tasks {
    pub fn note() -> io::Result<Self> {
        // SAFETY: the handler makes one system call.
        unsafe { libc::signal(exit_request(), exit_thread as *const () as usize) };
        Ok(Self {
            folder: File::open("/proc/self/task")?,
            processors: sched_getaffinity(None)?,
            latest_timer: new_timer(),
        })
    }

    /// Whether this thread is the only one. A thread that has been joined is still counted for a moment.
    pub fn is_alone(&self) -> io::Result<bool> {
        for attempt in 0..TURNS + PAUSES {
            if self.others()? == 0 {
                return Ok(true);
            }
            if attempt < TURNS { sched_yield() } else { std::thread::sleep(PAUSE) }
        }
        Ok(false)
    }

    /// How many threads there are beside this one. The folder has a link for each, and two of its own.
    fn others(&self) -> io::Result<u64> {
        Ok(self.folder.metadata()?.nlink().saturating_sub(3))
    }

    /// Says whether this thread is now the only one.
    pub fn restore(&mut self) -> io::Result<bool> {
        let is_alone = self.others()? == 0 || self.end_others()?;
        let first = std::mem::replace(&mut self.latest_timer, new_timer());
        for timer in first..self.latest_timer {
            // SAFETY: it takes a number, and refuses that of a timer that is gone.
            unsafe { libc::syscall(libc::SYS_timer_delete, timer) };
        }
        sched_setaffinity(None, &self.processors)?;
        Ok(is_alone)
    }

    /// Real-time signals are queued, and each goes to some thread that has not blocked it.
    fn end_others(&self) -> io::Result<bool> {
        // SAFETY: zeros are an empty set, and the calls only read it.
        unsafe {
            let mut request = std::mem::zeroed();
            libc::sigaddset(&mut request, exit_request());
            libc::pthread_sigmask(libc::SIG_BLOCK, &request, std::ptr::null_mut());
            (0..self.others()?).for_each(|_| _ = libc::kill(libc::getpid(), exit_request()));
            let is_alone = self.is_alone()?;
            // A thread that was already on its way out has left its request behind.
            while libc::sigtimedwait(&request, std::ptr::null_mut(), &std::mem::zeroed()) > 0 {}
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &request, std::ptr::null_mut());
            Ok(is_alone)
        }
    }
}
