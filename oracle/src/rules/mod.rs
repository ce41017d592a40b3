//! The kinds of finding, and the rules that judge one call by its answer alone.

use lma_candidate::{Contract, Function, Request};
use serde::{Deserialize, Serialize};

/// Linux hands out higher addresses only to a program that asks for them.
pub const ADDRESS_SPACE: u64 = 1 << 47;
/// What `errno` holds before each call. No allocator has a reason to set it.
pub const ERRNO_BEFORE: i32 = libc::EDOM;
/// What an `out` argument holds before each call. The candidate's `runtime/calls.c` has the same value.
pub const OUT_BEFORE: u64 = u64::MAX;

/// Defines [`Kind`]. `Kind => file` also names the file whose `judge` sees every answer, in the order of the list.
macro_rules! kinds {
    ($($(#[$comment:meta])* $kind:ident $(=> $file:ident)?,)*) => {
        $($(mod $file;)?)*

        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumIter, strum::EnumString)]
        #[strum(serialize_all = "snake_case")]
        #[serde(rename_all = "snake_case")]
        pub enum Kind {
            $($(#[$comment])* $kind,)*
        }

        #[inline(always)]
        pub fn judge(answer: &Answer<'_>, mut report: impl FnMut(Kind, Breach)) {
            $($($file::judge(answer).into_iter().for_each(|breach| report(Kind::$kind, breach));)?)*
        }
    };
}

kinds! {
    WrongStatus => status,
    WrongErrno => errno,
    ImpossibleSize => impossible_size,
    /// A block cannot be read and written in full.
    UnusableMemory => address_range,
    Misaligned => alignment,
    UsableSize => usable_size,

    Overlap,
    /// A live block changed while nobody had the right to write to it.
    Corruption,
    ReallocLostContents,
    FailedReallocDamagedBlock,
    CallocNotZero,
    /// A resize in place has given another address.
    MovedBlock,
    /// A block or a write lies outside the regions that the allocator was given.
    OutsideRegion,
    /// The allocator's own check has failed.
    Inconsistent,
    /// A steady cycle grows the heap without bound.
    Leak,
    /// An emptied heap refuses what it served before.
    LostCapacity,
    /// It goes on refusing after memory has come back.
    NoRecovery,
    /// It refuses a request that it has room for.
    NullWithoutCause,
    /// Freed memory is still resident after the time that the contract promises.
    MemoryKept,
    UndetectedMisuse,

    /// A collector has freed an object that can be reached.
    LostObject,
    /// A root or a slot does not refer to what was put there.
    WrongEdge,
    /// Two references to one object differ.
    SplitObject,
    PinMoved,
    /// A weak slot or an ephemeron was cleared while its target or key could be reached.
    ClearedEarly,
    /// A weak slot still refers to an object that was freed.
    DanglingWeak,
    /// A finalizer ran twice, or for an object that was never unreachable.
    WrongFinalization,
    /// Garbage outlives the full collections that the contract allows it.
    GarbageKept,

    /// A sanitizer or Valgrind reported an error.
    Detector,
    Crash,
    Hang,
    Deadlock,
    Livelock,
}

impl Kind {
    /// Whether its oracle can be switched off.
    pub fn can_be_ignored(self) -> bool {
        use Kind::*;
        let breaks_graph = (LostObject..=WrongFinalization).contains(&self);
        !matches!(self, UndetectedMisuse | Detector | Crash | Hang | Deadlock | Livelock) && !breaks_graph
    }

    /// Whether a replay that looks past it can still judge what follows.
    pub fn leaves_heap_usable(self) -> bool {
        use Kind::*;
        let is_damage =
            matches!(self, ImpossibleSize | UnusableMemory | Overlap | Corruption | FailedReallocDamagedBlock)
                || matches!(self, OutsideRegion | Inconsistent);
        self.can_be_ignored() && !is_damage
    }
}

/// A call that asked for a block or freed one, and what came back.
pub struct Answer<'a> {
    pub function: &'a Function,
    /// The trace has chosen the function, which need not be one of C's.
    pub is_named: bool,
    pub contract: &'a Contract,
    /// `None` for a free.
    pub request: Option<Request>,
    /// Whether it was given a block, to resize or to free.
    pub had_block: bool,
    /// The alignment that a block which was resized must keep, if any.
    pub kept_align: Option<u64>,
    /// The new block's address, or 0.
    pub block: u64,
    /// The result, for a function that returns a status.
    pub status: i32,
    pub out: u64,
    pub errno: i32,
    /// Whether the lab has made a system call of the allocator's fail.
    pub has_met_fault: bool,
    /// Asks the allocator about the new block, if it can be asked.
    pub usable_size: &'a dyn Fn() -> Option<u64>,
}

impl Answer<'_> {
    /// The request, if it got a block.
    #[inline(always)]
    pub fn served(&self) -> Option<Request> {
        self.request.filter(|_| self.block != 0)
    }

    /// Such as `malloc`, whatever the function's own name.
    #[inline(always)]
    pub fn call(&self) -> &'static str {
        self.request.map_or("free", |request| request.role.call())
    }
}

/// How an answer breaks a rule.
pub struct Breach {
    /// Follows the kind in the signature.
    pub place: Option<&'static str>,
    pub expected: String,
    pub seen: String,
    /// The condition that a reproducer checks after the call. It must read the same in C and in Rust, and can use
    /// `address(block)`, `status`, `address(out)`, `errno` and `usable_size(block)`.
    pub assertion: String,
}
