//! Where a `preempt` event stops a call.

use std::fmt;

use strum::{Display, EnumString, FromRepr};

use crate::Name;

/// One of the scheduling points that a call passes inside the allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum At {
    /// The call's point with this number, from 1. The number holds only for one build and one state of the heap.
    Number(u32),
    Location(Location),
}

/// Names a scheduling point by the allocator's source, which other builds and shorter traces have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// The end of the function's name, without its scope.
    pub function: Name,
    /// Counted from the function's first line, so that edits elsewhere in the file do not change it.
    pub line: u32,
    pub kind: Point,
    /// Which of the call's points of this kind on this line it is, from 1.
    pub nth: u32,
}

/// What a thread does at a scheduling point. The order gives the number in the binary form, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Point {
    Read,
    Write,
    /// An atomic that only reads.
    Load,
    /// An atomic that only writes.
    Store,
    /// A fence, or any atomic that has no kind of its own.
    Atomic,
    CompareAndSwap,
    /// It takes a lock, or calls the system.
    Call,
    /// It has just released a lock. At every other kind of point, the operation is still to come.
    Unlocked,
    /// It yields or sleeps.
    Yield,
    /// A read that no acquire and release order after another thread's write. The call does not stop there: from there
    /// on, such reads see the value from before the write.
    StaleRead,
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            At::Number(number) => write!(f, "point={number}"),
            At::Location(Location { function, line, kind, nth }) => {
                write!(f, "function={function} line=+{line} kind={kind}")?;
                if nth == 1 { Ok(()) } else { write!(f, " nth={nth}") }
            }
        }
    }
}
