//! The choices that events carry. Their order is their number in the binary form, so new ones go last.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, FromRepr};

/// The function through which an `alloc` was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Entry {
    Malloc,
    AlignedAlloc,
    PosixMemalign,
    /// Also `valloc` and `pvalloc`, with the page size as the alignment.
    Memalign,
    /// Any form of C++ `operator new`.
    New,
}

impl Entry {
    /// The default entry point for this alignment, which the text form leaves out.
    pub fn usual_for(align: u64) -> Self {
        if align == 0 { Entry::Malloc } else { Entry::AlignedAlloc }
    }
}

/// The contents of an object, as a function of the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Pattern {
    Random,
    #[strum(serialize = "00")]
    Zeros,
    #[strum(serialize = "ff")]
    Ones,
    #[strum(serialize = "55")]
    EvenBits,
    #[strum(serialize = "aa")]
    OddBits,
    WalkingBit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Misuse {
    DoubleFree,
    UnknownFree,
    ReallocAfterFree,
    UnknownRealloc,
}

/// A misuse that a hardened allocator may detect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, FromRepr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Abuse {
    DoubleFree,
    /// Frees an address inside the block.
    InvalidFree,
    /// Writes past the block's usable size, and frees it.
    Overflow,
    WriteAfterFree,
    /// Writes to the bytes before the block, and frees it.
    Underflow,
    /// Frees the block through a function that is told its size, with a quarter of that.
    WrongSize,
    /// The same with 64 times its alignment.
    WrongAlignment,
    /// Frees an address on the stack in its place.
    ForeignFree,
    /// Frees the address of the block's second byte.
    MisalignedFree,
    ReallocAfterFree,
}

impl Abuse {
    /// What a `ReallocAfterFree` asks for.
    pub const NEW_SIZE: u64 = 40;
}

/// A system call that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Site {
    Mmap,
    Mremap,
    Munmap,
    Mprotect,
    Madvise,
    Sbrk,
    /// `mmap`, `mremap` and `sbrk` together, since allocators fall back from one to another.
    Growth,
}

/// Why calls are missing from a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum GapCause {
    /// A statically linked program ignores a preloaded hook.
    Static,
    /// So does a setuid, setgid or file-capability program.
    Privileged,
    /// The program has an allocator compiled into it.
    BuiltInAllocator,
    /// The program is for another architecture or C library.
    Foreign,
    /// The hook did not start in a process, for another reason.
    Unreached,
    /// Calls were made and could not be kept.
    Lost,
    /// The recording began while the program ran. A block from before is inherited at its first use, with size 0.
    Attached,
}
