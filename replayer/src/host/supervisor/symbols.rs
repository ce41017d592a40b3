//! Names the functions on a worker's stack.

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use lma_sys::{SourceFrame, Symbols};
use procfs::process::{MMapPath, Process};

use crate::Frame;

/// Parts of the names of functions that only pass on a failure found by their caller.
const REPORTING: [&str; 12] = [
    "abort",
    "assert",
    "panic",
    "raise",
    "kill",
    "fatal",
    "printerr",
    "unwind",
    "_failed",
    "__libc_message",
    "__tsan_",
    "__wrap_",
];

/// Keeps the files that it has read, since a reduction meets the same crash thousands of times.
#[derive(Default)]
pub struct Symboliser(HashMap<PathBuf, Option<Symbols>>);

impl Symboliser {
    /// Stops where the lab's own frames begin, unless those are all that there is.
    pub fn frames(&mut self, worker: Option<Process>, addresses: impl Iterator<Item = u64>) -> Vec<Frame> {
        let lab = std::env::current_exe().unwrap_or_default();
        let maps = worker.and_then(|worker| lma_sys::mappings(&worker)).unwrap_or_default();
        let (mut frames, mut has_left_lab) = (Vec::new(), false);
        for address in addresses {
            let Some(map) = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)) else { continue };
            let MMapPath::Path(path) = &map.pathname else { continue };
            if *path == lab && has_left_lab {
                break;
            }
            has_left_lab |= *path != lab;
            let symbols = self.0.entry(path.clone()).or_insert_with(|| Symbols::open(path)).as_ref();
            let in_file = address - map.address.0 + map.offset;
            let offset = symbols.and_then(|symbols| symbols.address_of(in_file)).unwrap_or(in_file);
            let found = symbols.map_or(vec![SourceFrame::default()], |symbols| symbols.frames(offset));
            frames.extend(found.iter().enumerate().map(|(depth, frame)| Frame {
                module: file_name(path),
                offset,
                function: frame.function.clone(),
                // Reports are passed on, and a directory can hold a user's name.
                file: frame.file.as_ref().map(|file| file_name(file.as_ref())),
                line: frame.line,
                is_inlined: depth + 1 < found.len(),
            }));
        }
        frames
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The innermost function of the candidate that did more than report the failure. One that was inlined does not
/// count, so that a build without debug information gives the same answer.
pub fn culprit<'a>(frames: &'a [Frame], library: &Path) -> Option<&'a str> {
    let module = file_name(&library.canonicalize().ok()?);
    let only_reports = |frame: &Frame| {
        !frame.is_inlined && frame.function.iter().any(|name| REPORTING.iter().any(|part| name.contains(part)))
    };
    let callers = &frames[frames.iter().rposition(only_reports).map_or(0, |index| index + 1)..];
    callers.iter().filter(|frame| frame.module == module && !frame.is_inlined).find_map(|it| it.function.as_deref())
}
