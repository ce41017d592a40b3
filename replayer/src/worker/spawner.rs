//! The spawner, which forks a worker for each job and reports its end.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use lma_candidate::Variant;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::{SHARED, SHARED_FD, SOCKET, SPAWNER_VARIABLE, clock, exit, give_up, libc_heap, signals, work};
use crate::protocol::message::{self, Order, Report};
use crate::protocol::shared::SharedMemory;
use lma_sys::Mapping;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Runs before `main`, so that any program that links this crate can be its own spawner, a test binary too.
#[used]
#[unsafe(link_section = ".init_array")]
pub static ENTRY: extern "C" fn() = {
    extern "C" fn enter() {
        if std::env::var_os(SPAWNER_VARIABLE).is_some() {
            serve().unwrap_or_else(|cause| give_up(cause));
            exit();
        }
    }
    enter
};

fn serve() -> io::Result<()> {
    // SAFETY: as for the socket.
    let shared = &Mapping::<SharedMemory>::of_file(unsafe { BorrowedFd::borrow_raw(SHARED_FD) })?.leak()[0];
    SHARED.get_or_init(|| shared);
    // SAFETY: nothing has used the stream yet. Unbuffered, what a candidate prints outlasts its crash and `_exit`.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0) };
    let deaths = signals::watch_children()?;
    process::setrlimit(process::Resource::Core, process::Rlimit { current: Some(0), maximum: Some(0) })?;
    std::panic::set_hook(Box::new(|panic| give_up(panic)));
    clock::interpose()?;
    let mut finished = None;
    // Batches that were meant for a worker that died are passed over.
    while let Some(order) = message::receive(SOCKET)? {
        let Order::Start(job) = order else { continue };
        // Reaped only now, so that its id stays taken for as long as the supervisor might signal it.
        if let Some(pid) = finished.take() {
            retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()))?;
        }
        // A sanitizer has its own `strdup` and `malloc`, which no library reaches through its imports.
        if job.candidate.drop_in.is_some() && !matches!(job.candidate.built_as, Variant::Sanitized(_)) {
            libc_heap::intercept()?;
        }
        // SAFETY: this process has one thread.
        let pid = match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            0 => {
                signals::SignalStack::new().run(|| work(*job)).unwrap_or_else(|cause| give_up(cause));
                exit()
            }
            pid => Pid::from_raw(pid).expect("a child's id is positive"),
        };
        message::send(SOCKET, &await_end(pid, &deaths)?)?;
        finished = Some(pid);
    }
    Ok(())
}

/// Waits until the worker or the supervisor is gone, and ends whatever the worker started.
fn await_end(pid: Pid, deaths: &OwnedFd) -> io::Result<Report> {
    let ended = |options| {
        retry_on_intr(|| process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | options))
    };
    while ended(WaitIdOptions::NOHANG)?.is_none() {
        let mut either = [PollFd::new(deaths, PollFlags::IN), PollFd::from_borrowed_fd(SOCKET, PollFlags::RDHUP)];
        retry_on_intr(|| poll(&mut either, None))?;
        if !either[1].revents().is_empty() {
            break;
        }
        rustix::io::read(deaths, &mut [0u8; size_of::<libc::signalfd_siginfo>()])?;
    }
    process::kill_process_group(pid, Signal::KILL).or_else(|_| process::kill_process(pid, Signal::KILL))?;
    let status = ended(WaitIdOptions::empty())?.expect("waitid blocks until there is a status");
    Ok(Report::Exited { code: status.exit_status(), signal: status.terminating_signal() })
}
