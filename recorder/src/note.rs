//! What the user must be told about a recording.

use std::io;

use lmatrace::{GapCause, Misuse, Name};

#[derive(Debug, thiserror::Error)]
pub enum Note {
    #[error("calls of {name} are missing from the trace: {}", explain(*cause))]
    Gap { name: Name, cause: GapCause },
    #[error("the program's fault: {name} {}", describe(*kind))]
    Misuse { name: Name, kind: Misuse },
    #[error(
        "the calls of {name} do not add up, and those that do not are left out of the trace: either it uses entry \
         points that the recorder cannot see, or it made a double free or freed an unknown pointer"
    )]
    UnseenCalls { name: Name },
    #[error("{name} is a Go program: its calls to malloc are recorded, but not the programs that it starts")]
    LaunchesUnseen { name: Name },
    #[error("attached to {name} (process {pid}); Ctrl-C ends the recording")]
    Attached { name: Name, pid: u32 },
    #[error("it already has {0} child process(es), which are not recorded; attach to each separately")]
    EarlierChildren(usize),
    #[error("the calls of a process have no sites, since its mappings cannot be read in /proc; run lma-lab as root")]
    NoStacks,
    #[error("stacks end in {}, whose unwind table cannot be read", file.escape_debug())]
    NoUnwindTable { file: String },
    #[error("the recorder stalled, so the program went on without it; the trace ends there")]
    Abandoned,
    #[error("the recording has ended and the trace is whole; the program runs on")]
    TimeLimit,
    #[error("the trace has reached its size limit and is whole; the program runs on")]
    SizeLimit,
    #[error("cannot write the trace: {0}; it reads up to here, and the program runs on")]
    WriteFailed(io::Error),
}

fn describe(misuse: Misuse) -> &'static str {
    match misuse {
        Misuse::DoubleFree => "freed a block twice (double free)",
        Misuse::UnknownFree => "freed an unknown pointer, which no allocation returned",
        Misuse::ReallocAfterFree => "passed realloc a block that it had freed",
        Misuse::UnknownRealloc => "passed realloc an unknown pointer, which no allocation returned",
    }
}

pub(crate) fn explain(cause: GapCause) -> &'static str {
    match cause {
        GapCause::Static => "it is statically linked, so it ignores a preloaded library; link it dynamically",
        GapCause::Privileged => "it is setuid, setgid or has file capabilities, so it ignores a preloaded library",
        GapCause::BuiltInAllocator => {
            "it has an allocator compiled into it that is stripped, inlined, in a library or a dlmopen namespace, a sanitizer's or called in an \
             unknown way; start it without ld.so, keep its symbols and build it without link-time optimisation, or in Rust wrap it in lma_port::Recorded"
        }
        GapCause::Foreign => "it is built for another architecture or C library",
        GapCause::Unreached => {
            "the hook did not start in it, as after a change of user or root directory, or under a tight limit"
        }
        GapCause::Attached => "it was running before the recording began",
        GapCause::Lost => "a thread could not get a buffer, for lack of address space or because of a signal",
    }
}
