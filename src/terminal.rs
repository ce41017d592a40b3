//! What the commands share in talking to a person or a script.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use lma_analysis::Table;
use lmatrace::{Ending, Form, Output, Reader, Summary, Trace};
use signal_hook::consts::{SIGINT, SIGTERM};
use strum::VariantNames;

/// A bar on standard error that shows only on a terminal, and clears itself when it is dropped.
pub fn progress(length: u64, message: impl Into<String>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {elapsed}").expect("a valid template");
    let bar = ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::stderr_with_hz(8));
    let bar = bar.with_style(style).with_message(message.into()).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

/// A line on standard error for work of unknown length. It too shows only on a terminal.
pub fn spinner() -> ProgressBar {
    progress(0, "")
        .with_style(ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}").expect("a valid template"))
}

/// Turns true at Ctrl-C or SIGTERM, so that a command can finish with what it has. A later one ends it at once.
pub fn cancellation() -> io::Result<Arc<AtomicBool>> {
    /// `timeout` signals a command and then its group, which is still one request.
    const ECHO: Duration = Duration::from_secs(1);
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, flag.clone())?;
    }
    let mut first = None;
    end_at_signal(move || first.get_or_insert_with(Instant::now).elapsed() > ECHO).map(|()| flag)
}

/// Lets Ctrl-C or SIGTERM end the command as usual if it `is_due`, but leaves no half-written output behind.
pub fn end_at_signal(mut is_due: impl FnMut() -> bool + Send + 'static) -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    let wait = move || {
        let signal = signals.forever().find(|_| is_due());
        Output::discard_all();
        signal.map(signal_hook::low_level::emulate_default_handler)
    };
    std::thread::Builder::new().spawn(wait).map(drop)
}

/// Reads a whole trace into memory.
pub fn load_trace(path: &Path) -> anyhow::Result<Trace> {
    let (trace, summary) = Trace::read(open_trace(path, Some("reading"))?).with_context(|| about(path))?;
    warn_of_caveats(&summary);
    Ok(trace)
}

/// Opens a trace. With an `activity`, a bar shows how much of it has been read.
pub fn open_trace(path: &Path, activity: Option<&str>) -> anyhow::Result<Reader<'static>> {
    let Some(activity) = activity else { return Reader::open(path).with_context(|| about(path)) };
    open_start_of_trace(path, u64::MAX, activity)
}

/// The same for a command that reads no further than `last_event`.
pub fn open_start_of_trace(path: &Path, last_event: u64, activity: &str) -> anyhow::Result<Reader<'static>> {
    Reader::open_through(path, last_event, |file, length| progress(length, activity).wrap_read(file))
        .with_context(|| about(path))
}

/// The context of an error in a file.
pub fn about(path: &Path) -> String {
    path.display().to_string()
}

/// Refuses an output that is one of the inputs under any name: a link, another spelling, or `/dev/stdin`.
pub fn refuse_overwriting(inputs: &[impl AsRef<Path>], output: &Path) -> anyhow::Result<()> {
    // A terminal or `/dev/null` may well be read and written at once.
    let identity = |path: &Path| path.metadata().ok().filter(Metadata::is_file).map(|file| (file.dev(), file.ino()));
    let Some(target) = identity(output) else { return Ok(()) };
    match inputs.iter().map(AsRef::as_ref).find(|input| identity(input) == Some(target)) {
        Some(input) => bail!("{} is the input {}; name another file for the output", about(output), about(input)),
        None => Ok(()),
    }
}

/// The files that a program is known to read: its executable, its standard input and any that its arguments name.
pub fn program_files(command: &[OsString]) -> Vec<PathBuf> {
    let executable = command.first().and_then(|name| lma_recorder::locate(name));
    let arguments = command.iter().skip(1).flat_map(|word| {
        let value = word.to_str().and_then(|word| word.split_once('=')).map(|(_, value)| PathBuf::from(value));
        value.into_iter().chain([word.into()])
    });
    executable.into_iter().chain(arguments).chain(["/dev/stdin".into()]).collect()
}

/// Checks the name of a trace that is to be written, and gives the form that it asks for.
pub fn check_trace_output(inputs: &[impl AsRef<Path>], output: &Path) -> anyhow::Result<Form> {
    refuse_overwriting(inputs, output)?;
    Form::of(output).with_context(|| about(output))
}

/// The same for a recording, which is always binary.
pub fn check_recording(inputs: &[impl AsRef<Path>], output: &Path) -> anyhow::Result<()> {
    let is_binary = check_trace_output(inputs, output)? == Form::Binary;
    ensure!(
        is_binary,
        "{}: a recording is binary; name it .lmat, and `lma-lab convert` makes text of it",
        about(output)
    );
    Ok(())
}

/// What a trace lacks, and what its program did wrong.
pub fn caveats(summary: &Summary) -> Vec<String> {
    let ending = match summary.ending {
        Ending::Complete => None,
        Ending::TimeLimit => {
            Some("the recording stopped at its time limit or on request, while the program ran on".into())
        }
        Ending::SizeLimit => Some("the recording stopped at its size limit, while the program ran on".into()),
        Ending::CutShort => Some(format!(
            "incomplete: the trace is cut short after event {} (a text trace ends with a line `finish`)",
            summary.events
        )),
    };
    let gaps = summary.gaps.iter().map(|gap| match gap.cause {
        lmatrace::GapCause::Attached => format!(
            "incomplete: {} was attached to while it ran. Its earlier blocks are unknown and add nothing to live bytes; \
             one that it freed or resized appears with size 0",
            gap.name
        ),
        cause => format!("incomplete: calls of {} are missing ({cause})", gap.name),
    });
    let misuses = summary.processes.iter().filter_map(|process| {
        let (kind, event) = process.first_misuse.zip(process.first_misuse_event)?;
        Some(format!(
            "the program's fault: p{} {} made {} invalid call(s), first {kind} at event {event}; they are not replayed",
            process.process, process.name, process.misuses
        ))
    });
    ending.into_iter().chain(gaps).chain(misuses).collect()
}

pub fn warn_of_caveats(summary: &Summary) {
    caveats(summary).iter().for_each(tell);
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is full or closed.
pub fn tell(message: impl std::fmt::Display) {
    io::stderr().write_all(format!("lma-lab: {message}\n").as_bytes()).ok();
}

/// A reader that has gone changes nothing: the exit code is still the verdict's.
pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(print(serde_json::to_string(value)?)?)
}

/// Columns without borders. The first `left` are aligned left and the others right.
pub fn table(head: &[&str], left: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(head).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index >= left {
            column.set_cell_alignment(comfy_table::CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A table under its title, and its notes.
pub fn titled_table(Table { title, head, words, rows, notes }: Table<impl AsRef<str>>) -> String {
    let head: Vec<_> = head.iter().map(AsRef::as_ref).collect();
    format!("{title}\n{}\n{}", table(&head, words, rows), notes.join("\n"))
}

/// For a command that gives no verdict, and whose reader may have had enough, as `head` does.
pub fn excuse_closed_pipe(error: anyhow::Error) -> anyhow::Result<ExitCode> {
    match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        _ => Err(error),
    }
}

/// Parses the name of a variant, and lets help, errors and completions list them all.
pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}
