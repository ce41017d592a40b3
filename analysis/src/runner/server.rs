//! A runner's work for a server: has it started, waits until it answers, times the load and stops it.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::descendants::{self, Descendants};
use super::order::{Mode, Order, Role, Run, RunError, Server};
use super::usage;
use crate::units::seconds;

const TICK: Duration = Duration::from_millis(20);
/// A probe that has not succeeded by then, with no server started, is taken to be waiting for one.
const FIRST_PROBE_TIME: Duration = Duration::from_secs(2);
/// Linux keeps a closed connection's port for a minute.
const PORT_TIME: Duration = Duration::from_secs(70);
/// How long a process may take to go after SIGKILL.
const KILL_TIME: Duration = Duration::from_secs(30);
const CRASHES: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

/// Why a run was cut short.
enum Fault {
    EndedEarly,
    EndedUnderLoad,
    /// A clause for the user.
    Other(String),
    OverLimit,
    Interrupted,
    Io(io::Error),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

/// No process is left when it returns.
pub fn drive(
    server: &Server,
    command: &[OsString],
    order: &Order,
    answer: &Path,
    must_stop: &dyn Fn() -> bool,
) -> Result<Run, RunError> {
    // A signal to the lab's group, even SIGKILL, must leave this process to clean up.
    process::setsid().map_err(io::Error::from)?;
    process::set_child_subreaper(Some(process::getpid())).map_err(io::Error::from)?;
    let driver = Driver { server, command, order, answer: answer.with_extension("server"), must_stop };
    let outcome = driver.run();
    kill_all(process::getpid())?;
    while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
    outcome
}

struct Driver<'a> {
    server: &'a Server,
    command: &'a [OsString],
    order: &'a Order,
    /// The file for the answer of the server's runner.
    answer: PathBuf,
    must_stop: &'a dyn Fn() -> bool,
}

/// The runner of a server, which lasts as long as any of the server's processes.
struct Started {
    runner: Child,
    root: Pid,
    socket: UnixStream,
}

impl Driver<'_> {
    fn run(&self) -> Result<Run, RunError> {
        // Otherwise the load could go to a server that is not ours.
        match (!asks_nothing(&self.server.ready)).then(|| self.probe(FIRST_PROBE_TIME, None)) {
            Some(Ok(Ok(()))) => {
                return Err(RunError::Server(
                    "--ready succeeds before the server is started. Stop the server that answers it, or give a command \
                     that fails while none runs"
                        .into(),
                ));
            }
            Some(Err(Fault::Io(cause))) => return Err(cause.into()),
            _ => {}
        }
        let (run, may_lack_port) = self.attempt()?;
        // Without SO_REUSEADDR, a server cannot listen while the connections of the previous run linger.
        let is_held = || usage::held_port(&self.server.ports).is_some();
        if !(may_lack_port && is_held()) {
            return Ok(run);
        }
        let start = Instant::now();
        while is_held() && start.elapsed() < PORT_TIME && !(self.must_stop)() {
            std::thread::sleep(TICK * 10);
        }
        Ok(self.attempt()?.0)
    }

    /// Also says whether the server gave up before it was ready.
    fn attempt(&self) -> Result<(Run, bool), RunError> {
        if (self.must_stop)() {
            return Err(interrupted());
        }
        let mut started = self.start()?;
        let outcome = self.await_ready(&mut started, true).and_then(|()| self.load(&mut started));
        let has_ended = started.has_ended();
        started.end_recording();
        let needed_kill = started.stop(self.server.stop_timeout)?;
        let whole = Run::read(&self.answer)?;

        let status = whole.status().filter(|status| !status.success());
        let has_crashed = status.is_some_and(is_crash);
        let how = status.map(|status| format!(" with {status}")).unwrap_or_default();
        let gave_up = matches!(outcome, Err(Fault::EndedEarly)) && !has_crashed;
        let fault = match outcome {
            Err(Fault::Interrupted) => return Err(interrupted()),
            Err(Fault::Io(cause)) => return Err(cause.into()),
            Err(Fault::EndedEarly) => format!("the server ended{how} before --ready succeeded"),
            Err(Fault::EndedUnderLoad) => format!("the server ended{how} during the load"),
            Err(Fault::Other(fault)) if has_ended || has_crashed => format!("the server ended{how}, and {fault}"),
            Err(Fault::Other(fault)) => fault,
            Err(Fault::OverLimit) => "the load ran far longer than when it was recorded, and was stopped".into(),
            Ok(_) if has_crashed => format!("the server crashed{how}"),
            Ok(load) => {
                // A replay needs the peak of the largest process.
                let peak_rss_bytes = if self.is_recorded() { whole.peak_rss_bytes } else { load.peak_rss_bytes };
                let Run { served, is_cut_short, .. } = whole;
                return Ok((Run { status: Some(0), peak_rss_bytes, served, is_cut_short, needed_kill, ..load }, false));
            }
        };
        Ok((Run { fault: Some(fault), ..Run::default() }, gave_up))
    }

    fn is_recorded(&self) -> bool {
        matches!(self.order.mode, Mode::Recorded { .. })
    }

    fn start(&self) -> io::Result<Started> {
        let (mut socket, theirs) = UnixStream::pair()?;
        // With a limit, the runner kills the server if this process is gone.
        let order = Order { role: Role::Server, limit: Some(Duration::MAX), ..self.order.clone() };
        let runner =
            order.command(self.command, &self.answer)?.stdin(OwnedFd::from(theirs)).process_group(0).spawn()?;
        // If the server cannot be started, the runner ends and its answer says why.
        socket.read_exact(&mut [0]).ok();
        Ok(Started { root: Pid::from_child(&runner), runner, socket })
    }

    fn await_ready(&self, started: &mut Started, is_first: bool) -> Result<(), Fault> {
        let (start, timeout) = (Instant::now(), self.server.ready_timeout);
        let mut complaint = String::new();
        while let Some(left) = timeout.checked_sub(start.elapsed()) {
            let answer = self.probe(left, Some(started));
            if started.has_ended() {
                return Err(if is_first { Fault::EndedEarly } else { Fault::EndedUnderLoad });
            }
            match answer? {
                Ok(()) => return Ok(()),
                Err(Some(latest)) => complaint = latest,
                Err(None) => {}
            }
            std::thread::sleep(TICK.max(start.elapsed() / 20).min(TICK * 10));
        }
        let what = if is_first { "the server did not come up" } else { "the server no longer answers after the load" };
        let timeout = seconds(timeout.as_secs_f64());
        Err(Fault::Other(format!("{what}: --ready did not succeed within the --ready-timeout of {timeout}{complaint}")))
    }

    /// Runs `--ready` once. If that fails, the inner error says how, unless it was still running.
    fn probe(&self, limit: Duration, started: Option<&mut Started>) -> Result<Result<(), Option<String>>, Fault> {
        let mut output = tempfile::tempfile()?;
        let mut probe = shell(&self.server.ready);
        probe.stdout(output.try_clone()?).stderr(output.try_clone()?);
        let status = match self.finish(probe, limit, started) {
            Ok((status, _)) if status.success() => return Ok(Ok(())),
            Ok((status, _)) => status,
            Err(Fault::OverLimit) => return Ok(Err(None)),
            Err(fault) => return Err(fault),
        };
        let mut text = Vec::new();
        output.rewind().and_then(|()| output.take(1000).read_to_end(&mut text))?;
        let text = String::from_utf8_lossy(&text);
        let printed = Some(text.trim()).filter(|it| !it.is_empty()).map(|it| format!(", and printed {it:?}"));
        Ok(Err(Some(format!("; it last ended with {status}{}", printed.unwrap_or_default()))))
    }

    /// Gives the figures of the time in which the load ran.
    fn load(&self, started: &mut Started) -> Result<Run, Fault> {
        let (root, limit) = (started.root, self.order.limit.unwrap_or(Duration::MAX));
        if self.is_recorded()
            && let Some(name) = usage::unrecorded_program(root)
        {
            return Err(Fault::Other(format!(
                "{name} was started as another user, and so cannot be recorded. Run lma-lab itself as that user, as in \
                 `runuser -u USER -- lma-lab …`"
            )));
        }
        let (ports, cpu_before) = (usage::ports(root), usage::cpu_seconds(root));
        let (outcome, memory) =
            usage::memory_during(root, || self.finish(shell(&self.server.load), limit, Some(started)));
        let (status, time) = outcome?;
        let cpu_seconds = (usage::cpu_seconds(root) - cpu_before).max(0.0);
        started.end_recording();
        if !status.success() {
            // A server that is dying closes its connections first.
            std::thread::sleep(TICK * 5);
            return Err(Fault::Other(format!("the load failed with {status}")));
        }
        // A load need not notice that the server died under its last requests.
        self.await_ready(started, false)?;
        let memory = memory.ok_or_else(|| io::Error::other("the server's memory cannot be read in /proc"))?;
        Ok(Run {
            seconds: time.as_secs_f64(),
            cpu_seconds,
            peak_rss_bytes: memory.peak,
            mean_rss_bytes: Some(memory.mean),
            ports,
            ..Run::default()
        })
    }

    /// Runs a command to its end while the server lives, and kills whatever it leaves in its process group.
    fn finish(
        &self,
        mut command: Command,
        limit: Duration,
        mut started: Option<&mut Started>,
    ) -> Result<(ExitStatus, Duration), Fault> {
        let (start, (sender, end)) = (Instant::now(), mpsc::channel());
        let mut child = command.spawn()?;
        let group = Pid::from_child(&child);
        std::thread::Builder::new().spawn(move || sender.send(child.wait().map(|it| (it, start.elapsed()))))?;
        let outcome = loop {
            let ended = end.recv_timeout(TICK);
            if (self.must_stop)() {
                break Err(Fault::Interrupted);
            } else if let Ok(ended) = ended {
                break ended.map_err(Fault::Io);
            } else if started.as_mut().is_some_and(|it| !matches!(it.runner.try_wait(), Ok(None))) {
                break Err(Fault::EndedUnderLoad);
            } else if start.elapsed() >= limit {
                break Err(Fault::OverLimit);
            }
        };
        process::kill_process_group(group, Signal::KILL).ok();
        outcome
    }
}

impl Started {
    fn has_ended(&mut self) -> bool {
        // A process that forks and exits during one look can hide its child from that look.
        !matches!(self.runner.try_wait(), Ok(None)) || (0..3).all(|_| Descendants::of(self.root).living().is_empty())
    }

    /// Returns when the trace is whole, so that it has none of the calls with which the server shuts down.
    fn end_recording(&mut self) {
        self.socket.shutdown(Shutdown::Write).ok();
        self.socket.read_to_end(&mut Vec::new()).ok();
    }

    /// Returns whether that took SIGKILL.
    ///
    /// SIGTERM first goes only to the processes at the top, so that a master can stop its workers in its own order. If a
    /// wrapper script dies of it, its children are at the top next. Others get it after half of the time.
    fn stop(mut self, timeout: Duration) -> io::Result<bool> {
        let (start, mut descendants) = (Instant::now(), Descendants::of(self.root));
        let (mut told, mut needed_kill) = (HashSet::default(), false);
        while self.runner.try_wait()?.is_none() {
            if start.elapsed() >= timeout {
                needed_kill |= kill_all(self.root)?;
            }
            for process in descendants.living() {
                if (process.ppid == descendants.root || start.elapsed() >= timeout / 2) && told.insert(process.pid) {
                    descendants::signal(&process, Signal::TERM);
                }
            }
            std::thread::sleep(TICK / 2);
        }
        Ok(needed_kill)
    }
}

fn shell(script: &OsStr) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(script).stdin(Stdio::null()).process_group(0);
    shell
}

/// Whether the command is `true` or a `sleep`, which stand for a server that cannot be asked.
fn asks_nothing(ready: &OsStr) -> bool {
    matches!(ready.to_string_lossy().split_whitespace().collect::<Vec<_>>()[..], ["true" | ":"] | ["sleep", _])
}

/// Any other way of ending is the server's answer to SIGTERM. A shell reports its child's signal as 128 more.
fn is_crash(status: ExitStatus) -> bool {
    status.signal().or(status.code().map(|code| code - 128)).is_some_and(|signal| CRASHES.contains(&signal))
}

/// Kills the descendants of `root`, and returns whether there were any.
fn kill_all(root: Pid) -> io::Result<bool> {
    let (start, mut descendants, mut were_any) = (Instant::now(), Descendants::of(root), false);
    while let Some(left) = descendants.kill().first() {
        if start.elapsed() >= KILL_TIME {
            return Err(io::Error::other(format!("process {} ({}) cannot be killed", left.pid, left.comm)));
        }
        were_any = true;
        std::thread::sleep(TICK / 2);
    }
    Ok(were_any)
}

fn interrupted() -> RunError {
    RunError::Interrupted("interrupted; the server and its load have been stopped".into())
}
