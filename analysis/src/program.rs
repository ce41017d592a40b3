//! A program that has been recorded, with what it takes to run it the same way again.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use lma_recorder::allocator_name;

use crate::runner::{self, Mode, Order, Run};
use crate::served::NEARLY_ALL;

const TICK: Duration = Duration::from_millis(10);
/// After Ctrl-C, a program that is being recorded gets SIGTERM after the first time, since the signal may have come to
/// the lab alone. After the second it is left to run on, because killing it could lose its work.
const TICKS_TO_TERMINATE: u32 = 50;
const TICKS_TO_LEAVE: u32 = 250;
const ANSWER_FILE: &str = "run.json";

pub struct Program {
    pub command: Vec<OsString>,
    pub(crate) recorded: Run,
    pub(crate) scratch: PathBuf,
    input: KeptInput,
}

/// A file that holds its standard input, and where in it that starts.
type KeptInput = Option<(File, u64)>;

impl Program {
    /// Its output goes to standard error, since standard output is for the result. With `keeps_input`, what it is
    /// given through a pipe is kept for later runs. `scratch` is a directory that lasts as long as they do.
    pub fn record(
        command: Vec<OsString>,
        trace: &Path,
        scratch: &Path,
        keeps_input: bool,
        is_cancelled: &AtomicBool,
    ) -> io::Result<Self> {
        let (stdin, input) = if keeps_input { keep_input()? } else { (Stdio::inherit(), None) };
        let (order, answer) =
            (Order { mode: Mode::Recorded(trace.into()), ..Order::default() }, scratch.join(ANSWER_FILE));
        let runner = runner::command(&command, &order, &answer)?.stdin(stdin).stdout(io::stderr()).spawn()?;
        await_recording(runner, is_cancelled)?;
        Ok(Self { command, recorded: Run::read(&answer)?, scratch: scratch.into(), input })
    }

    /// Runs it once more with the same input. Also gives a hash of its standard output.
    pub(crate) fn run(&self, order: &Order) -> io::Result<(Run, u64)> {
        let answer = self.scratch.join(ANSWER_FILE);
        let mut runner = runner::command(&self.command, order, &answer)?;
        let mut runner = runner.stdin(self.input()?).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut output = BufReader::with_capacity(1 << 16, runner.stdout.take().expect("it is piped"));
        let mut hash = DefaultHasher::new();
        while let block @ [_, ..] = output.fill_buf()? {
            hash.write(block);
            let length = block.len();
            output.consume(length);
        }
        runner.wait()?;
        Ok((Run::read(&answer)?, hash.finish()))
    }

    fn input(&self) -> io::Result<Stdio> {
        let Some((file, start)) = &self.input else { return Ok(Stdio::null()) };
        // Opened anew, for a position of its own.
        let mut file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(file.into())
    }

    pub(crate) fn caveats(&self) -> Vec<String> {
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

fn await_recording(mut runner: Child, is_cancelled: &AtomicBool) -> io::Result<()> {
    let mut ticks = 0;
    while runner.try_wait()?.is_none() {
        ticks += u32::from(is_cancelled.load(Relaxed));
        if ticks == TICKS_TO_TERMINATE {
            // The recorder passes it on.
            kill_process(Pid::from_child(&runner), Signal::TERM)?;
        } else if ticks == TICKS_TO_LEAVE {
            runner.kill()?;
            return Err(io::Error::new(io::ErrorKind::Interrupted, "interrupted; the program may still be running"));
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
