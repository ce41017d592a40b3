//! Names the functions on a worker's stack.

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::SystemTime;

use foldhash::HashMap;
use lma_candidate::Sources;
use lma_sys::{SourceFrame, Symbols};
use procfs::process::{MMapPath, Process};

use crate::Frame;

/// Parts of the names of functions that only pass on a failure found by their caller.
const REPORTING: [&str; 13] = [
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
    "__msan_",
    "__tsan_",
    "__wrap_",
];

/// A file, and when it was last changed.
type Version = (PathBuf, Option<SystemTime>);

/// Reading a large library takes as long as a hundred replays, and triage meets one crash under many supervisors.
static FILES: LazyLock<Mutex<HashMap<Version, Option<Symbols>>>> = LazyLock::new(Mutex::default);

pub struct Symboliser {
    sources: Option<Sources>,
}

impl Symboliser {
    pub fn new(sources: Option<Sources>) -> Self {
        Self { sources }
    }

    /// Stops where the lab's own frames begin, unless those are all that there is.
    pub fn frames(&self, worker: Option<Process>, addresses: impl Iterator<Item = u64>) -> Vec<Frame> {
        let lab = std::env::current_exe().unwrap_or_default();
        let maps = worker.and_then(|worker| lma_sys::mappings(&worker)).unwrap_or_default();
        let (mut frames, mut has_left_lab) = (Vec::new(), false);
        let mut files = FILES.lock().expect("nothing panics under it");
        for address in addresses {
            let Some(map) = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)) else { continue };
            let MMapPath::Path(path) = &map.pathname else { continue };
            if *path == lab && has_left_lab {
                break;
            }
            has_left_lab |= *path != lab;
            let version = (path.clone(), path.metadata().and_then(|file| file.modified()).ok());
            let symbols = files.entry(version).or_insert_with(|| Symbols::open(path)).as_ref();
            let in_file = address - map.address.0 + map.offset;
            let offset = symbols.and_then(|symbols| symbols.address_of(in_file)).unwrap_or(in_file);
            let found = symbols.map_or(vec![SourceFrame::default()], |symbols| symbols.frames(offset));
            frames.extend(found.iter().enumerate().map(|(depth, frame)| Frame {
                module: file_name(path),
                offset,
                function: frame.function.clone(),
                file: frame.file.as_ref().map(|file| source_name(file, self.sources.as_ref().map(Sources::root))),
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

/// The path from the top of the candidate's project, of a crate in Cargo's registry or of Rust's library. Any other
/// directory is left out, since reports are passed on and it can hold a user's name.
pub fn source_name(file: &str, root: Option<&Path>) -> String {
    let real = Path::new(file).canonicalize().unwrap_or(file.into());
    let in_crate =
        ["/registry/src/", "/rustc/"].iter().find_map(|mark| Some(file.split_once(mark)?.1.split_once('/')?.1));
    let own = root.and_then(|root| real.strip_prefix(root).ok()?.to_str());
    in_crate.or(own).map_or(file_name(&real), Into::into)
}

fn only_reports(frame: &Frame) -> bool {
    frame.function.iter().any(|name| REPORTING.iter().any(|part| name.contains(part)))
}

/// Such as `core::slice::index::slice_index_fail`. A crate has its own copy of those.
fn is_of_rust(frame: &Frame) -> bool {
    frame.function.iter().any(|name| ["core::", "std::", "alloc::"].iter().any(|start| name.starts_with(start)))
        && frame.file.as_ref().is_none_or(|file| file.ends_with(".rs"))
}

/// The stack from the function that found the failure, without those that only reported it.
pub fn past_reporting(frames: &[Frame]) -> &[Frame] {
    let reporting = frames.iter().rposition(|frame| !frame.is_inlined && only_reports(frame));
    &frames[reporting.map_or(0, |index| index + 1)..]
}

/// The innermost function of the candidate that did more than report the failure. One that was inlined does not
/// count, so that a build without debug information gives the same answer.
pub fn culprit<'a>(frames: &'a [Frame], library: &Path) -> Option<&'a str> {
    let module = file_name(&library.canonicalize().ok()?);
    let is_own = |frame: &&Frame| frame.module == module && !frame.is_inlined && !is_of_rust(frame);
    past_reporting(frames).iter().filter(is_own).find_map(|frame| frame.function.as_deref())
}
