//! What the lab asks of a runner, and what it gets back.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::served::Served;

/// Holds the [`Message`] in the environment of a runner.
pub const ORDER_VARIABLE: &str = "LMA_LAB_RUNNER";

/// The order, the file for the answer, and the process that waits for it.
pub type Message = (Order, OsString, i32);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// Added to the program's environment.
    pub env: Vec<(String, OsString)>,
    pub mode: Mode,
    /// With a limit, the program is killed when that is over, at Ctrl-C, and when the lab has ended. For a server it is
    /// the limit of the load.
    pub limit: Option<Duration>,
    pub role: Role,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Plain,
    /// Its calls are recorded. With `finds_allocators`, the trace is read again for [`Run::served`].
    Recorded { trace: OsString, options: lma_recorder::Options, finds_allocators: bool },
    /// It is suspended for a moment after this long, and has a larger environment. That changes any duration and any
    /// figure of its resident memory that it prints.
    Paused(Duration),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Role {
    /// The runner starts the program, which ends by itself.
    #[default]
    Program,
    /// The runner has a second one start the program, and runs the load against it.
    Driver(Server),
    /// It is that second runner. Its standard input is a socket, to which it writes a byte once the program has started.
    /// When the driver shuts its side down, the runner completes any recording and closes the socket.
    Server,
}

/// How a program that does not end by itself is put to work. The commands are for `sh -c`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    /// Succeeds while the server answers.
    pub ready: OsString,
    pub load: OsString,
    pub ready_timeout: Duration,
    /// From SIGTERM to SIGKILL.
    pub stop_timeout: Duration,
    /// The TCP ports on which it listened in an earlier run.
    pub ports: Vec<u16>,
}

/// For a server, the figures are those of all its processes together while the load ran.
#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    /// `None` if it was killed at the limit. A server that served its load and then stopped has 0.
    pub(super) status: Option<i32>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// Of the largest process, except in a server's runs that are not recorded.
    pub peak_rss_bytes: f64,
    /// The memory of all its processes without the pages of files, averaged over time. `None` for a run that was over
    /// before the first sample. It means nothing in a recorded run.
    pub mean_rss_bytes: Option<f64>,
    pub served: Served,
    /// Whether the trace could not be written to its end.
    pub is_cut_short: bool,
    /// What went wrong with a server or its load, as a clause. The figures then mean nothing.
    pub fault: Option<String>,
    /// Whether a server outlasted its `stop_timeout`.
    pub needed_kill: bool,
    pub ports: Vec<u16>,
}

/// Why there is no run to tell of.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum RunError {
    #[error("{message}")]
    Start { message: String, is_missing: bool },
    /// A server or its load did not work.
    #[error("{0}")]
    Server(String),
    #[error("{0}")]
    Interrupted(String),
    #[error("{0}")]
    Other(String),
}

impl RunError {
    pub(super) fn other(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::Other(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    pub(super) fn start(program: &Path, cause: &io::Error) -> Self {
        let message = format!("cannot run {}: {cause}", program.display());
        Self::Start { message, is_missing: cause.kind() == io::ErrorKind::NotFound }
    }
}

impl From<io::Error> for RunError {
    fn from(cause: io::Error) -> Self {
        Self::other(&cause)
    }
}

impl Run {
    pub fn status(&self) -> Option<ExitStatus> {
        self.status.map(ExitStatus::from_raw)
    }

    /// Reads what a runner that has ended left in its `answer` file.
    pub fn read(answer: &Path) -> Result<Self, RunError> {
        let text =
            std::fs::read(answer).map_err(|_| io::Error::other("the process that runs the program was killed"))?;
        std::fs::remove_file(answer)?;
        serde_json::from_slice(&text).map_err(io::Error::from)?
    }
}

impl Order {
    /// A runner for `program`, which inherits the runner's standard streams.
    pub(super) fn command(self, program: &[OsString], answer: &Path) -> io::Result<Command> {
        let message: Message = (self, answer.into(), rustix::process::getpid().as_raw_pid());
        let mut runner = Command::new("/proc/self/exe");
        runner.arg0("lma-lab-runner").args(program).env(ORDER_VARIABLE, serde_json::to_string(&message)?);
        Ok(runner)
    }
}
