//! Runs the real program once, and measures it.
//!
//! The kernel starts a child's peak memory at that of its parent. So the program is started by a *runner*: this same
//! executable again, which is small because it has done nothing else.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lmatrace::Reader;
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::served::Served;
use crate::workload::Workload;

/// Holds the [`Order`] in the environment of a runner.
const ORDER_VARIABLE: &str = "LMA_LAB_RUNNER";
/// How often a runner looks whether the program must be stopped.
const TICK: Duration = Duration::from_millis(50);
/// Long enough to change a time that a program prints in whole seconds.
const PAUSE: Duration = Duration::from_millis(1100);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// Added to the program's environment.
    pub env: Vec<(String, OsString)>,
    pub mode: Mode,
    /// With a limit, the program is killed when that is over, at Ctrl-C, and when the lab has ended.
    pub limit: Option<Duration>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Plain,
    /// Its calls are recorded to this file.
    Recorded(OsString),
    /// It is suspended for a moment after this long, which changes any duration that it prints.
    Paused(Duration),
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    /// `None` if it was killed at the limit.
    status: Option<i32>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: f64,
    /// Empty unless the run was recorded.
    pub served: Served,
}

impl Run {
    pub fn status(&self) -> Option<ExitStatus> {
        self.status.map(ExitStatus::from_raw)
    }

    /// Reads what a runner that has ended left in its `answer` file.
    pub fn read(answer: &Path) -> io::Result<Self> {
        let text =
            std::fs::read(answer).map_err(|_| io::Error::other("the process that runs the program was killed"))?;
        std::fs::remove_file(answer)?;
        serde_json::from_slice::<Result<Run, String>>(&text)?.map_err(io::Error::other)
    }
}

/// A runner for `program`, which inherits the runner's standard streams.
pub fn command(program: &[OsString], order: &Order, answer: &Path) -> io::Result<Command> {
    // A reference, so that the linker keeps the entry point.
    std::hint::black_box(&ENTRY);
    let message = serde_json::to_string(&(order, answer.as_os_str(), std::process::id()))?;
    let mut runner = Command::new("/proc/self/exe");
    runner.arg0("lma-lab-runner").args(program).env(ORDER_VARIABLE, message);
    Ok(runner)
}

/// Runs before `main`, so that any program that links this crate can be its own runner.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = {
    extern "C" fn enter() {
        if let Ok(message) = std::env::var(ORDER_VARIABLE) {
            std::process::exit(answer(&message).is_err().into());
        }
    }
    enter
};

fn answer(message: &str) -> io::Result<()> {
    let (order, file, lab): (Order, OsString, i32) = serde_json::from_str(message)?;
    let outcome = serve(order, lab).map_err(|error| {
        let causes = std::iter::successors(Some(&*error), |&error| error.source());
        causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    });
    std::fs::write(file, serde_json::to_vec(&outcome)?)
}

fn serve(order: Order, lab: i32) -> Result<Run, Box<dyn Error>> {
    // SAFETY: no other thread of the lab's has been started yet.
    unsafe {
        std::env::remove_var(ORDER_VARIABLE);
        order.env.iter().for_each(|(name, value)| std::env::set_var(name, value));
    }
    // Caught, so that the runner outlives the program.
    let must_stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, must_stop.clone())?;
    }
    if let Some(limit) = order.limit {
        let must_stop = must_stop.clone();
        std::thread::spawn(move || enforce(limit, lab, &must_stop));
    }

    let program: Vec<_> = std::env::args_os().skip(1).collect();
    let (status, time, served) = match order.mode {
        Mode::Plain => run(&program, None)?,
        Mode::Paused(delay) => run(&program, Some(delay))?,
        Mode::Recorded(trace) => record(&program, trace.as_ref())?,
    };
    // SAFETY: zeros are a valid `rusage`, which the call only fills in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let cpu_seconds = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6);
    Ok(Run {
        status: (order.limit.is_none() || !must_stop.load(Relaxed)).then_some(status),
        seconds: time.as_secs_f64(),
        cpu_seconds: cpu_seconds.iter().sum(),
        peak_rss_bytes: usage.ru_maxrss as f64 * 1024.0,
        served,
    })
}

fn record(program: &[OsString], trace: &Path) -> Result<(i32, Duration, Served), Box<dyn Error>> {
    let tell = |note: &_| _ = writeln!(io::stderr(), "lma-lab: {note}");
    let recording = lma_recorder::record(program, trace, &lma_recorder::Options::default(), tell)?;
    let served = Served::of(&Workload::of(Reader::open(trace)?)?, &recording.allocators);
    Ok((recording.status.into_raw(), recording.wall_time, served))
}

/// The status and the time are those of the first process.
fn run(program: &[OsString], pause_after: Option<Duration>) -> io::Result<(i32, Duration, Served)> {
    // The program's daemons become children of the runner, to be counted and waited for.
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut command = Command::new(&program[0]);
    // SAFETY: the closure does nothing. It makes this a real fork, which does not pass on the runner's pages of code.
    unsafe { command.args(&program[1..]).pre_exec(|| Ok(())) };
    if pause_after.is_some() {
        command.process_group(0);
    }

    let start = Instant::now();
    let first = Pid::from_child(&command.spawn()?);
    if let Some(delay) = pause_after {
        for (wait, signal) in [(delay, Signal::STOP), (PAUSE, Signal::CONT)] {
            std::thread::sleep(wait);
            // The group's id cannot have passed to another, since its first process has not been reaped.
            process::kill_process_group(first, signal).ok();
        }
    }
    let mut outcome = None;
    while let Ok(Some((child, status))) = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())) {
        if child == first {
            outcome.get_or_insert((status.as_raw(), start.elapsed(), Served::default()));
        }
    }
    outcome.ok_or_else(|| io::Error::other("its end was not seen"))
}

fn enforce(limit: Duration, lab: i32, must_stop: &AtomicBool) {
    let start = Instant::now();
    while start.elapsed() < limit && Pid::as_raw(process::getppid()) == lab && !must_stop.load(Relaxed) {
        std::thread::sleep(TICK);
    }
    must_stop.store(true, Relaxed);
    loop {
        kill_children();
        std::thread::sleep(TICK);
    }
}

/// Their own children then become the runner's in turn.
fn kill_children() {
    let parent_line = format!("PPid:\t{}", process::getpid().as_raw_pid());
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        let status = || std::fs::read(entry.path().join("status")).unwrap_or_default();
        if let Some(pid) = pid.filter(|_| String::from_utf8_lossy(&status()).lines().any(|line| line == parent_line)) {
            process::kill_process(pid, Signal::KILL).ok();
        }
    }
}
