//! A program that has been recorded, with what it takes to run it the same way again.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lma_recorder::{Options, allocator_name};
use rustix::process::{Pid, Signal, kill_process};

use crate::output;
use crate::runner::{self, Mode, Order, Role, Run, RunError, Server};
use crate::served::NEARLY_ALL;

const TICK: Duration = Duration::from_millis(10);
/// After Ctrl-C, a program that is being recorded gets SIGTERM after the first time, since the signal may have come to
/// the lab alone. After the second it is left to run on, because killing it could lose its work.
const TICKS_TO_TERMINATE: u32 = 50;
const TICKS_TO_LEAVE: u32 = 250;
/// For a server that had to be killed the first time, and so would only waste its `stop_timeout` again.
const SHORT_STOP_TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_FILE: &str = "run.json";

/// What is run.
#[derive(Clone)]
pub struct Invocation {
    pub command: Vec<OsString>,
    pub server: Option<Server>,
    /// A directory that lasts as long as the runs do.
    pub scratch: PathBuf,
    pub is_cancelled: Arc<AtomicBool>,
}

pub struct Program {
    pub command: Vec<OsString>,
    pub(crate) server: Option<Server>,
    pub(crate) recorded: Run,
    pub(crate) scratch: PathBuf,
    input: KeptInput,
    is_cancelled: Arc<AtomicBool>,
    /// Held while its server runs.
    serving: Mutex<()>,
}

/// A file that holds its standard input, and where in it that starts.
type KeptInput = Option<(File, u64)>;

impl Invocation {
    /// Records it with the caller's own standard streams, and keeps nothing for later runs. Returns whether the trace
    /// could be written to its end.
    pub fn record(&self, trace: &Path, options: Options) -> Result<bool, RunError> {
        let mode = Mode::Recorded { trace: trace.into(), options, finds_allocators: false };
        Ok(!self.first_run(mode, Stdio::inherit(), Stdio::inherit())?.is_cut_short)
    }

    fn first_run(&self, mode: Mode, stdin: Stdio, stdout: Stdio) -> Result<Run, RunError> {
        let (role, answer) = (self.server.clone().map_or(Role::Program, Role::Driver), self.scratch.join(ANSWER_FILE));
        let order = Order { mode, role, ..Order::default() };
        let runner = runner::command(&self.command, order, &answer)?.stdin(stdin).stdout(stdout).spawn()?;
        match self.server {
            Some(_) => await_server(runner, &self.is_cancelled)?,
            None => await_recording(runner, &self.is_cancelled)?,
        }
        let mut run = Run::read(&answer)?;
        if run.needed_kill {
            writeln!(io::stderr(), "lma-lab: the server outlasted its --stop-timeout after SIGTERM, and was killed")
                .ok();
        }
        run.fault.take().map_or(Ok(run), |fault| Err(RunError::Server(fault)))
    }
}

impl Program {
    /// Its output goes to standard error, since standard output is for the result. With `keeps_input`, what it is
    /// given through a pipe is kept for later runs.
    pub fn record(invocation: Invocation, trace: &Path, options: Options, keeps_input: bool) -> Result<Self, RunError> {
        let keeps_input = keeps_input && invocation.server.is_none();
        let (stdin, input) = if keeps_input { keep_input()? } else { (Stdio::inherit(), None) };
        let mode = Mode::Recorded { trace: trace.into(), options, finds_allocators: true };
        let recorded = invocation.first_run(mode, stdin, io::stderr().into())?;
        let Invocation { command, mut server, scratch, is_cancelled } = invocation;
        if let Some(server) = &mut server {
            server.ports = recorded.ports.clone();
            if recorded.needed_kill {
                server.stop_timeout = server.stop_timeout.min(SHORT_STOP_TIMEOUT);
            }
        }
        Ok(Self { command, server, recorded, scratch, input, is_cancelled, serving: Mutex::default() })
    }

    /// Runs it once more with the same input. Also gives a hash of its standard output.
    ///
    /// A server's is always 0: its log and the load's report differ from run to run, so the load's status is the check.
    pub(crate) fn run(&self, order: &Order) -> Result<(Run, u64), RunError> {
        let (role, answer) = (self.server.clone().map_or(Role::Program, Role::Driver), self.scratch.join(ANSWER_FILE));
        let mut runner = runner::command(&self.command, Order { role, ..order.clone() }, &answer)?;
        runner.stdin(self.input()?).stderr(Stdio::null());
        if self.server.is_some() {
            let _serving = self.serving.lock();
            if self.is_cancelled.load(Relaxed) {
                return Err(RunError::Interrupted("interrupted".into()));
            }
            await_server(runner.stdout(Stdio::null()).spawn()?, &self.is_cancelled)?;
            return Ok((Run::read(&answer)?, 0));
        }
        let mut runner = runner.stdout(Stdio::piped()).spawn()?;
        let hash = output::hash(BufReader::with_capacity(1 << 16, runner.stdout.take().expect("it is piped")))?;
        runner.wait()?;
        Ok((Run::read(&answer)?, hash))
    }

    /// After Ctrl-C, waits until a server that another thread runs has stopped.
    pub fn await_stop(&self) {
        drop(self.serving.lock());
    }

    fn input(&self) -> io::Result<Stdio> {
        let Some((file, start)) = &self.input else { return Ok(Stdio::null()) };
        // Opened anew, for a position of its own.
        let mut file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(file.into())
    }

    pub fn caveats(&self) -> Vec<String> {
        let failed = self.recorded.status().filter(|status| !status.success());
        let served = &self.recorded.served;
        let mixed = served.busiest().map(|it| (allocator_name(it), served.share(it) * 100.0));
        let mixed = mixed.filter(|&(_, percent)| percent < NEARLY_ALL * 100.0).map(|(name, percent)| {
            format!("the program's processes use different allocators, and {name} does {percent:.0}% of the work")
        });
        let built_in = served.busiest().is_some_and(crate::served::is_built_in).then(|| {
            "the program's allocator is compiled into it, and may differ from an installed one in version and options".into()
        });
        failed
            .map(|status| format!("the recorded run ended with {status}"))
            .into_iter()
            .chain(mixed)
            .chain(built_in)
            .collect()
    }
}

/// Its runner is in a session of its own, which Ctrl-C does not reach.
fn await_server(mut runner: Child, is_cancelled: &AtomicBool) -> io::Result<()> {
    while runner.try_wait()?.is_none() {
        if is_cancelled.load(Relaxed) {
            kill_process(Pid::from_child(&runner), Signal::TERM)?;
            return runner.wait().map(drop);
        }
        std::thread::sleep(TICK);
    }
    Ok(())
}

fn await_recording(mut runner: Child, is_cancelled: &AtomicBool) -> Result<(), RunError> {
    let mut ticks = 0;
    while runner.try_wait()?.is_none() {
        ticks += u32::from(is_cancelled.load(Relaxed));
        if ticks == TICKS_TO_TERMINATE {
            // The recorder passes it on.
            kill_process(Pid::from_child(&runner), Signal::TERM).map_err(io::Error::from)?;
        } else if ticks == TICKS_TO_LEAVE {
            runner.kill()?;
            return Err(RunError::Interrupted("interrupted; the program may still be running".into()));
        }
        std::thread::sleep(TICK);
    }
    Ok(())
}

/// The first is the input of the recorded run.
fn keep_input() -> io::Result<(Stdio, KeptInput)> {
    let mut source = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let kind = source.metadata()?.file_type();
    if kind.is_file() {
        return source.stream_position().map(|start| (Stdio::inherit(), Some((source, start))));
    }
    if !kind.is_fifo() {
        return Ok((Stdio::inherit(), None));
    }
    let (kept, (reader, mut writer)) = (tempfile::tempfile()?, io::pipe()?);
    let mut copy = kept.try_clone()?;
    // It is never joined: the source need not end, nor the program read it.
    std::thread::spawn(move || -> io::Result<()> {
        let mut block = vec![0; 1 << 16];
        loop {
            match source.read(&mut block) {
                Ok(0) => return Ok(()),
                Ok(length) => copy.write_all(&block[..length]).and(writer.write_all(&block[..length]))?,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
    });
    Ok((reader.into(), Some((kept, 0))))
}
