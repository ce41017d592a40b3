//! The supervisor's end of a spawner process.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use command_fds::{CommandFdExt, FdMapping};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::reports::Reports;
use crate::protocol::message::{self, Order, Report};
use crate::protocol::shared::SharedMemory;
use crate::worker;
use lma_candidate::detector::REPORT_PATH;
use lma_candidate::{Candidate, Variant};
use lma_sys::Mapping;

const KEPT_OUTPUT_BYTES: usize = 8192;
/// jemalloc and others keep more thread-local data than glibc leaves room for in a library that is opened late.
const TLS_TUNABLE: &str = "glibc.rtld.optional_static_tls=65536";

pub struct Spawner {
    process: Child,
    socket: OwnedFd,
    shared: Mapping<SharedMemory>,
    printed: PipeReader,
    output: Vec<u8>,
    reports: Option<Reports>,
}

impl Spawner {
    pub fn start(candidate: &Candidate) -> io::Result<Self> {
        // A reference, so that the linker keeps the entry point.
        std::hint::black_box(&worker::ENTRY);
        let (socket, their_socket) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let shared_file = Mapping::<SharedMemory>::file(1)?;
        let shared = Mapping::of_file(shared_file.as_fd())?;
        let (printed, their_output) = io::pipe()?;
        rustix::fs::fcntl_setfl(&printed, OFlags::NONBLOCK)?;

        let env = &candidate.env;
        let tunables = env.get("GLIBC_TUNABLES").cloned().or_else(|| std::env::var("GLIBC_TUNABLES").ok());
        let mut command = match &candidate.detector {
            Some(detector) => detector.command(std::env::current_exe()?, Some(REPORT_PATH)),
            None => {
                let mut command = Command::new("/proc/self/exe");
                // An allocator that was preloaded into the lab would take the place of the candidate's dependencies.
                command.arg0("lma-lab-worker").env_remove("LD_PRELOAD");
                command
            }
        };
        let reports = candidate.detector.as_ref().map(|_| Reports::open_in(&mut command)).transpose()?;
        // A schedule must meet the same addresses in every run, and older sanitizers fail on some random layouts.
        if matches!(candidate.built_as, Variant::Scheduled | Variant::Sanitized(_)) {
            // SAFETY: it makes one system call. Where a sandbox refuses that, addresses stay random.
            unsafe { command.pre_exec(|| Ok(_ = libc::personality(libc::ADDR_NO_RANDOMIZE as _))) };
        }
        let process = command
            // The lab takes the stack itself. Rust's is slow, and would push the panic's message out of the output.
            .env("RUST_BACKTRACE", "0")
            .envs(env)
            .env("GLIBC_TUNABLES", tunables.map_or(TLS_TUNABLE.into(), |theirs| format!("{TLS_TUNABLE}:{theirs}")))
            .env(worker::SPAWNER_VARIABLE, "1")
            .stdin(Stdio::null())
            .stdout(their_output.try_clone()?)
            .stderr(their_output)
            // Out of reach of Ctrl-C, which would look like a crash. It exits when its socket closes.
            .process_group(0)
            .fd_mappings(vec![
                FdMapping { parent_fd: their_socket, child_fd: worker::SOCKET_FD },
                FdMapping { parent_fd: shared_file, child_fd: worker::SHARED_FD },
            ])
            .map_err(io::Error::other)?
            .spawn()?;
        Ok(Self { process, socket, shared, printed, output: Vec::new(), reports })
    }

    pub fn shared(&self) -> &SharedMemory {
        &self.shared[0]
    }

    /// Forgets what the previous worker left behind.
    pub fn reset(&mut self) {
        self.drain();
        self.output.clear();
        self.reports.iter().for_each(Reports::clear);
        let shared = self.shared();
        [&shared.mapped_bytes, &shared.faults_fired, &shared.faults_unfired]
            .iter()
            .for_each(|count| count.store(0, Relaxed));
        [&shared.hurries_clocks, &shared.repeats, &shared.serves_libc].iter().for_each(|flag| flag.store(0, Relaxed));
        if shared.stacks_taken.swap(0, Relaxed) > 0 {
            shared.stacks.iter().for_each(|stack| stack.is_done.store(0, Relaxed));
        }
    }

    pub fn send(&self, order: &Order) -> io::Result<()> {
        message::send(&self.socket, order)
    }

    /// `None` if there is no report in time.
    pub fn receive(&mut self, patience: Option<Duration>) -> io::Result<Option<Report>> {
        let start = Instant::now();
        loop {
            let left = patience.map(|patience| patience.saturating_sub(start.elapsed()));
            let timeout = left.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
            let mut either = [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(&self.printed, PollFlags::IN)];
            match poll(&mut either, timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(cause.into()),
            }
            let [has_report, has_output] = either.map(|fd| !fd.revents().is_empty());
            if has_report {
                let report = message::receive(&self.socket)?;
                return report
                    .map(Some)
                    .ok_or_else(|| io::Error::other(format!("its spawner is gone. {}", self.output())));
            }
            if has_output {
                self.drain();
            }
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
        }
    }

    fn drain(&mut self) {
        // The error is that the pipe is empty. The bound is for a candidate that never stops printing.
        (&self.printed).take(1 << 20).read_to_end(&mut self.output).ok();
        self.output.drain(..self.output.len().saturating_sub(KEPT_OUTPUT_BYTES));
    }

    /// The last of what the worker printed, without anything that could steer a terminal.
    pub fn output(&mut self) -> String {
        self.drain();
        let output = [&self.reports.as_ref().map(Reports::read).unwrap_or_default()[..], &self.output].concat();
        String::from_utf8_lossy(&output).trim().replace(|letter: char| letter.is_control() && letter != '\n', " ")
    }
}

impl Drop for Spawner {
    fn drop(&mut self) {
        net::shutdown(&self.socket, net::Shutdown::Both).ok();
        self.process.wait().ok();
    }
}
