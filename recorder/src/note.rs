//! What the user must be told about a recording.

use std::{fmt, io};

use lmatrace::{GapCause, Misuse, Name};

#[derive(Debug)]
pub enum Note {
    /// Calls of a program are missing from the trace.
    Gap {
        name: Name,
        cause: GapCause,
    },
    /// A program's own fault.
    Misuse {
        name: Name,
        kind: Misuse,
    },
    /// A program freed or was given a block in a way that the hook did not see.
    UnseenCalls {
        name: Name,
    },
    /// If this program starts others, nothing is known of them.
    LaunchesUnseen {
        name: Name,
    },
    /// The recording of a running process has begun.
    Attached {
        name: Name,
        pid: u32,
    },
    /// It had this many children by then.
    EarlierChildren(usize),
    /// The program stopped waiting for the launcher.
    Abandoned,
    TimeLimit,
    SizeLimit,
    WriteFailed(io::Error),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Note::Gap { name, cause } => write!(f, "calls of {name} are missing from the trace: {}", explain(*cause)),
            Note::Misuse { name, kind } => {
                let fault = match kind {
                    Misuse::DoubleFree => "freed a block twice (double free)",
                    Misuse::UnknownFree => "freed an unknown pointer, which no allocation returned",
                    Misuse::ReallocAfterFree => "passed realloc a block that it had freed",
                    Misuse::UnknownRealloc => "passed realloc an unknown pointer, which no allocation returned",
                };
                write!(f, "the program's fault: {name} {fault}")
            }
            Note::UnseenCalls { name } => write!(
                f,
                "the calls of {name} do not add up, and those that do not are left out of the trace: either it uses \
                 entry points that the recorder cannot see, or it made a double free or freed an unknown pointer"
            ),
            Note::LaunchesUnseen { name } => {
                write!(
                    f,
                    "{name} is a Go program: its calls to malloc are recorded, but not the programs that it starts"
                )
            }
            Note::Attached { name, pid } => write!(f, "attached to {name} (process {pid}); Ctrl-C ends the recording"),
            Note::EarlierChildren(count) => {
                write!(f, "it already has {count} child process(es), which are not recorded; attach to each separately")
            }
            Note::Abandoned => {
                write!(f, "the recorder stalled, so the program went on without it; the trace ends there")
            }
            Note::TimeLimit => write!(f, "the recording has ended and the trace is whole; the program runs on"),
            Note::SizeLimit => write!(f, "the trace has reached its size limit and is whole; the program runs on"),
            Note::WriteFailed(error) => {
                write!(f, "cannot write the trace: {error}; it reads up to here, and the program runs on")
            }
        }
    }
}

pub(crate) fn explain(cause: GapCause) -> &'static str {
    match cause {
        GapCause::Static => "it is statically linked, so it ignores a preloaded library; link it dynamically",
        GapCause::Privileged => "it is setuid, setgid or has file capabilities, so it ignores a preloaded library",
        GapCause::BuiltInAllocator => "it has an allocator compiled into it; build it with the system's malloc",
        GapCause::Foreign => "it is built for another architecture or C library",
        GapCause::Unreached => {
            "the hook did not start in it, as after a change of user or root directory, or under a tight limit"
        }
        GapCause::Attached => "it was running before the recording began",
        GapCause::Lost => "a thread could not get a buffer, for lack of address space or because of a signal",
    }
}
