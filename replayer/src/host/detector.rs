//! Puts a candidate under a detector, once that has been seen to work.

use std::process::Command;

use lma_candidate::toolchain::{Packages, cc, clang};
use lma_candidate::{Candidate, Error, Tool};
use lma_oracle::{Kind, Verdict};
use lma_sys::elf;
use lmatrace::{Event, Header, Op, Origin, Trace};

use crate::{Options, Replayer};

pub fn with_detector(candidate: Candidate, tool: Tool) -> Result<Candidate, Error> {
    let blocked = |cause: String| Error::Blocked(format!("{tool} cannot be used: {cause}"));
    if tool != Tool::Valgrind && candidate.sources.is_none() {
        return Err(blocked("it needs a manifest with `sources` or a build".into()));
    }
    if candidate.is_system()
        || elf::exports(&candidate.library).is_ok_and(|names| names.contains("gnu_get_libc_version"))
    {
        return Err(blocked("it replaces the C library's allocator with its own".into()));
    }
    let verdict = fixture(tool).map_err(|cause| blocked(cause.to_string()))?;
    if verdict.finding.as_ref().is_none_or(|finding| finding.kind != Kind::Detector) {
        return Err(blocked(format!("it did not fire on a known fault ({})", verdict.reason.unwrap_or("PASS".into()))));
    }
    candidate.under(tool)
}

fn fixture(tool: Tool) -> Result<Verdict, Error> {
    let needed = match tool {
        Tool::Valgrind => Some(("valgrind", Command::new("valgrind"))),
        Tool::Msan => Some(("clang", clang(cc()))),
        _ => None,
    };
    if let Some((package, mut program)) = needed
        && program.arg("--version").output().is_err()
    {
        return Err(Error::Blocked(Packages(package, package, package).to_string()));
    }
    let candidate = Candidate::fixture(tool)?;
    // Starting a thread takes the lab's own locks, which would order the calls. So both threads start first.
    let ops = [
        (0, Op::Attach),
        (1, Op::Attach),
        (2, Op::Attach),
        (0, Op::Barrier),
        (1, Op::malloc(1, 1)),
        (2, Op::malloc(2, 2)),
    ];
    let events = ops.map(|(thread, op)| Event::new(thread, op)).into();
    let trace = Trace { header: Header::new(Origin::Generated), events };
    let replayer = Replayer::new(candidate, Options::default());
    let replay = || replayer.replay(&trace).expect("the trace is valid");
    // ThreadSanitizer misses a race now and then.
    Ok(std::iter::repeat_with(replay).take(4).find(|verdict| verdict.finding.is_some()).unwrap_or_else(replay))
}
