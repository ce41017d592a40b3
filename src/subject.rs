//! What `compare`, `tune` and `explain` look at: a trace, or a program or server that is recorded first.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use lma_analysis::{Invocation, Program, RunError};
use lma_replayer::candidate::Error::Blocked;
use lmatrace::Reader;
use tempfile::TempDir;

use crate::{server, terminal};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A trace in binary or text form
    #[arg(index = 1, required_unless_present = "command", conflicts_with_all = ["command", "output", "ready", "load"])]
    pub trace: Option<PathBuf>,
    /// Keep the recorded trace
    #[arg(short, long, value_name = "TRACE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    server: server::Args,
    /// The program and its arguments
    #[arg(index = 2, last = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// How a command wants a program recorded.
pub struct Recording<'a> {
    /// The command's name, for messages.
    pub verb: &'a str,
    pub options: lma_recorder::Options,
    /// Whether the program will run again, and so needs its input kept.
    pub runs_again: bool,
    pub is_cancelled: &'a Arc<AtomicBool>,
}

pub struct Subject {
    /// A file, which can be read many times.
    pub trace: PathBuf,
    pub program: Option<Arc<Program>>,
    /// The trace or the program, as the user named it.
    pub named: PathBuf,
    _scratch: TempDir,
}

impl Args {
    /// Refuses a `report` or a kept trace that would replace the other, the subject's own files or one of `inputs`.
    pub fn check_outputs(&self, mut inputs: Vec<PathBuf>, report: Option<&Path>) -> anyhow::Result<()> {
        inputs.extend(self.trace.clone().map_or_else(|| terminal::program_files(&self.command), |trace| vec![trace]));
        inputs.extend(self.server.files());
        report.iter().try_for_each(|report| terminal::refuse_overwriting(&inputs, report))?;
        let Some(trace) = &self.output else { return Ok(()) };
        terminal::check_recording(&inputs, trace)?;
        // Neither need exist yet.
        let place = |path: &Path| {
            let planned =
                || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
            path.canonicalize().ok().or_else(planned)
        };
        let is_same = place(trace).is_some_and(|trace| report.and_then(place) == Some(trace));
        anyhow::ensure!(!is_same, "{} cannot be both the trace and the report", trace.display());
        Ok(())
    }

    /// Records the program or the server, if there is one. A server's trace ends when its load does.
    pub fn open(&self, recording: Recording<'_>) -> anyhow::Result<Subject> {
        let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
        let scratch_trace = scratch.path().join("trace.lmat");
        if let Some(named) = &self.trace {
            let trace = rereadable(named, &scratch_trace, recording.verb)?.into();
            return Ok(Subject { trace, program: None, named: named.clone(), _scratch: scratch });
        }
        let trace = self.output.clone().unwrap_or(scratch_trace);
        let invocation = Invocation {
            command: self.command.clone(),
            server: self.server.server(),
            scratch: scratch.path().into(),
            is_cancelled: recording.is_cancelled.clone(),
        };
        let program = match Program::record(invocation, &trace, recording.options, recording.runs_again) {
            Err(RunError::Server(reason) | RunError::Interrupted(reason)) => return Err(Blocked(reason).into()),
            outcome => outcome?,
        };
        Ok(Subject { trace, program: Some(program.into()), named: (&self.command[0]).into(), _scratch: scratch })
    }

    /// Records a running process.
    pub fn attach(&self, pid: u32, options: &lma_recorder::Options) -> anyhow::Result<Subject> {
        let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
        let trace = self.output.clone().unwrap_or(scratch.path().join("trace.lmat"));
        lma_recorder::record_running(pid, &trace, options, |note| terminal::tell(note))?;
        Ok(Subject { trace, program: None, named: format!("process {pid}").into(), _scratch: scratch })
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.program.iter().for_each(|program| program.await_stop());
    }
}

/// The trace as a file. A pipe can be read only once, so it is copied.
fn rereadable<'a>(trace: &'a Path, scratch: &'a Path, verb: &str) -> anyhow::Result<&'a Path> {
    let is_program = |file: Metadata| file.is_file() && file.mode() & 0o111 != 0 && Reader::open(trace).is_err();
    anyhow::ensure!(
        !trace.metadata().map_or_else(|cause| cause.kind() == io::ErrorKind::NotFound, is_program),
        "there is no trace {0}; if that is a program, run `lma-lab {verb} -- {0}`",
        trace.display()
    );
    if trace.is_file() {
        return Ok(trace);
    }
    let copy = || io::copy(&mut File::open(trace)?, &mut File::create(scratch)?);
    copy().map(|_| scratch).with_context(|| terminal::about(trace))
}
