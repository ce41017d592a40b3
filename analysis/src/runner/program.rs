//! A runner's work when it starts the program itself.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lmatrace::{Ending, Reader};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::descendants::Descendants;
use super::order::{Mode, Order, Role, Run, RunError};
use super::usage;
use crate::served::Served;
use crate::workload::Workload;

/// How often a runner looks whether the program must be stopped.
const TICK: Duration = Duration::from_millis(50);
/// Long enough to change a time that a program prints in whole seconds.
const PAUSE: Duration = Duration::from_millis(1100);
/// Enough to change a resident size that it prints in whole mebibytes. The kernel takes no variable over 128 KiB.
const PADDING_BYTES: usize = 1280 << 10;
const VARIABLE_BYTES: usize = 64 << 10;

static WAS_STOPPED: AtomicBool = AtomicBool::new(false);

pub fn run(
    command: &[OsString],
    order: Order,
    must_stop: impl Fn() -> bool + Clone + Send + 'static,
) -> Result<Run, RunError> {
    if let Some(limit) = order.limit {
        let must_stop = must_stop.clone();
        std::thread::spawn(move || enforce(limit, must_stop));
    }
    let driver = matches!(order.role, Role::Server).then(take_socket).transpose()?;
    let run = match order.mode {
        Mode::Plain => plain(command, None, driver)?,
        Mode::Paused(delay) => plain(command, Some(delay), driver)?,
        Mode::Recorded { trace, options, finds_allocators } => {
            record(command, trace.as_ref(), &options, finds_allocators, driver)?
        }
    };
    // SAFETY: zeros are a valid `rusage`, which the call only fills in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let cpu_seconds = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6);
    Ok(Run {
        status: run.status.filter(|_| order.limit.is_none() || !(WAS_STOPPED.load(Relaxed) || must_stop())),
        cpu_seconds: cpu_seconds.iter().sum(),
        peak_rss_bytes: usage.ru_maxrss as f64 * 1024.0,
        ..run
    })
}

/// Takes the socket to the driver off standard input, which the server inherits.
fn take_socket() -> io::Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // SAFETY: nothing else of the runner's uses its standard input.
    if unsafe { libc::dup2(File::open("/dev/null")?.as_raw_fd(), libc::STDIN_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    socket.set_nonblocking(true).map(|()| socket)
}

fn record(
    command: &[OsString],
    trace: &Path,
    options: &lma_recorder::Options,
    finds_allocators: bool,
    mut driver: Option<UnixStream>,
) -> Result<Run, RunError> {
    let (is_server, mut has_greeted) = (driver.is_some(), false);
    let is_over = move || {
        driver.as_mut().is_some_and(|driver| {
            has_greeted = has_greeted || driver.write_all(&[0]).is_ok();
            !driver.read(&mut [0]).is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
        })
    };
    let tell = |note: &_| _ = writeln!(io::stderr(), "lma-lab: {note}");
    let recording =
        lma_recorder::record_until(command, trace, options, tell, is_over).map_err(|error| match error {
            lma_recorder::Error::Start { program, source } => RunError::start(program.as_ref(), &source),
            error => RunError::other(&error),
        })?;
    if is_server {
        process::set_child_subreaper(Some(process::getpid())).map_err(io::Error::from)?;
        reaped().for_each(drop);
    }
    let served = || Ok(Served::of(&Workload::of(Reader::open(trace)?)?, &recording.allocators));
    let served = finds_allocators.then(served).transpose().map_err(|error: lmatrace::Error| RunError::other(&error))?;
    Ok(Run {
        status: Some(recording.status.into_raw()),
        seconds: recording.wall_time.as_secs_f64(),
        served: served.unwrap_or_default(),
        is_cut_short: recording.ending == Ending::CutShort,
        ..Run::default()
    })
}

/// The status and the time are those of the first process.
fn plain(program: &[OsString], pause_after: Option<Duration>, driver: Option<UnixStream>) -> Result<Run, RunError> {
    // The program's daemons become children of the runner, to be counted and waited for.
    process::set_child_subreaper(Some(process::getpid())).map_err(io::Error::from)?;
    let mut command = Command::new(&program[0]);
    // SAFETY: the closure does nothing. It makes this a real fork, which does not pass on the runner's pages of code.
    unsafe { command.args(&program[1..]).pre_exec(|| Ok(())) };
    if pause_after.is_some() {
        // SAFETY: it only reads a limit.
        let room = unsafe { libc::sysconf(libc::_SC_ARG_MAX) } as usize / 3 * 2;
        let variables = (0..PADDING_BYTES.min(room) / VARIABLE_BYTES).map(|number| format!("LMA_LAB_PADDING_{number}"));
        command.process_group(0).envs(variables.map(|name| (name, "x".repeat(VARIABLE_BYTES))));
    }

    let start = Instant::now();
    let first = Pid::from_child(&command.spawn().map_err(|cause| RunError::start(program[0].as_ref(), &cause))?);
    if let Some(delay) = pause_after {
        for (wait, signal) in [(delay, Signal::STOP), (PAUSE, Signal::CONT)] {
            std::thread::sleep(wait);
            // The group's id cannot have passed to another, since its first process has not been reaped.
            process::kill_process_group(first, signal).ok();
        }
    }
    let wait = || {
        let end = reaped().find(|&(child, _)| child == first).map(|(_, status)| (status, start.elapsed()));
        reaped().for_each(drop);
        end
    };
    let (end, memory) = match driver {
        // The driver takes the samples, since it knows when the load runs.
        Some(mut driver) => {
            driver.write_all(&[0]).ok();
            drop(driver);
            (wait(), None)
        }
        None => usage::memory_during(process::getpid(), wait),
    };
    let (status, time) = end.ok_or_else(|| io::Error::other("its end was not seen"))?;
    let mean_rss_bytes = memory.map(|memory| memory.mean);
    Ok(Run { status: Some(status), seconds: time.as_secs_f64(), mean_rss_bytes, ..Run::default() })
}

/// Each child with its status as it ends, until there is none.
fn reaped() -> impl Iterator<Item = (Pid, i32)> {
    let next = || rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())).ok()?;
    std::iter::from_fn(next).map(|(child, status)| (child, status.as_raw()))
}

fn enforce(limit: Duration, must_stop: impl Fn() -> bool) {
    let start = Instant::now();
    while start.elapsed() < limit && !must_stop() {
        std::thread::sleep(TICK);
    }
    WAS_STOPPED.store(true, Relaxed);
    loop {
        Descendants::of(process::getpid()).kill();
        std::thread::sleep(TICK);
    }
}
