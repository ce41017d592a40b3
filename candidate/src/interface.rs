//! Which of a candidate's functions serves an event, and with which arguments.
//!
//! Checked replays, timed replays and reproducers all ask here, so they make the same calls.

use lmatrace::{Entry, Op};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoEnumIterator};

use crate::contract::Contract;
use crate::function::{Arg, Does, Family, Function, MOST_ARGS, Value};
use crate::traits::Traits;

/// What the lab needs a function for. `runtime/calls.c` mirrors the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumCount, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Malloc,
    Free,
    Calloc,
    Realloc,
    AlignedAlloc,
    PosixMemalign,
    Memalign,
    UsableSize,
    FreeBatch,
    Maintain,
    Init,
    ThreadInit,
    ThreadDone,
}

/// The function for each [`Role`], where the candidate has one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interface(Box<[Option<Function>; Role::COUNT]>);

/// A call that asks for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub role: Role,
    /// The bytes in all, or `u64::MAX` where the product overflows.
    pub size: u64,
    /// The arguments `count` and `size`.
    pub factors: [u64; 2],
    /// The argument `align`, or 0 for a function that takes none.
    pub align: u64,
    /// The event's role, where the candidate has no function for it and `malloc` stands in.
    pub emulates: Option<Role>,
}

/// Whether it can stand for one of C's functions in any call.
fn is_general(function: &Function) -> bool {
    let has_flags = function.args.iter().any(|arg| matches!(arg, Arg::Log { .. }));
    let has_bounds = function.min_size.or(function.max_size).or(function.align).is_some();
    function.family == Family::Malloc && !has_flags && !has_bounds && !function.throws
}

impl Role {
    /// How well a function fits, if at all. Less is better.
    fn misfit(self, function: &Function) -> Option<u8> {
        let (allocates, aligns) = (function.does == Does::Alloc, function.takes(Value::Align));
        let zeroes = u8::from(function.zeroes);
        let aligned = |via| (allocates && aligns).then_some(2 * zeroes + u8::from(function.via != Some(via)));
        let does = |does| (function.does == does).then_some(0);
        let kind = match self {
            Role::Malloc => allocates.then_some(2 * zeroes + u8::from(aligns)),
            Role::Calloc => (allocates && function.zeroes).then_some(aligns.into()),
            Role::AlignedAlloc => aligned(Entry::AlignedAlloc),
            Role::PosixMemalign => aligned(Entry::PosixMemalign),
            Role::Memalign => aligned(Entry::Memalign),
            Role::Realloc => does(Does::Realloc),
            Role::Free => does(Does::Free),
            Role::UsableSize => does(Does::UsableSize),
            Role::FreeBatch => does(Does::FreeBatch),
            Role::Maintain => does(Does::Maintain),
            Role::Init => does(Does::Init),
            Role::ThreadInit => does(Does::ThreadInit),
            Role::ThreadDone => does(Does::ThreadDone),
        };
        // A block that the role's free cannot take goes to another one.
        let is_picky = !function.conditions.is_empty();
        let fits = !is_picky || matches!(self, Role::Free | Role::UsableSize);
        let misfit = kind.filter(|_| fits && (self == Role::Init || is_general(function)))?;
        Some(misfit + 8 * u8::from(function.takes(Value::Heap)) + 16 * u8::from(is_picky))
    }

    /// How a signature names the call.
    #[inline(always)]
    pub fn call(self) -> &'static str {
        match self {
            Role::Calloc => "calloc",
            Role::Realloc => "realloc",
            Role::AlignedAlloc | Role::PosixMemalign | Role::Memalign => "aligned_alloc",
            _ => "malloc",
        }
    }

    /// How the lab makes up for a candidate that has no such function.
    pub fn emulation(self) -> Option<&'static str> {
        match self {
            Role::Calloc => Some("calloc by clearing"),
            Role::Realloc => Some("realloc by copying"),
            Role::AlignedAlloc => Some("alignment by over-allocating"),
            Role::Free => Some("free by leaving the block allocated"),
            Role::FreeBatch => Some("batch free by single frees"),
            _ => None,
        }
    }
}

impl Interface {
    /// Of two functions that fit a role equally well, the earlier one gets it.
    pub fn new(functions: &[Function]) -> Self {
        let mut interface = Self::default();
        let makes_heaps = functions.iter().any(|function| function.does == Does::HeapNew);
        let needs_heap = !functions.iter().any(Self::allocates_without_heap);
        for role in Role::iter() {
            // Where the lab makes a heap for each thread, a block that is resized may be from another thread's.
            let has_heap = !makes_heaps || needs_heap && role != Role::Realloc;
            let usable = functions.iter().filter(|function| has_heap || !function.takes(Value::Heap));
            let fitting = usable.filter_map(|function| Some((role.misfit(function)?, function)));
            interface.0[role as usize] = fitting.min_by_key(|fit| fit.0).map(|fit| fit.1.clone());
        }
        interface
    }

    pub(crate) fn allocates_without_heap(function: &Function) -> bool {
        Role::Malloc.misfit(function).is_some() && !function.takes(Value::Heap)
    }

    #[inline]
    pub fn get(&self, role: Role) -> Option<&Function> {
        self.0[role as usize].as_ref()
    }

    /// The same, with this number in the registers of all arguments that its functions are not described to take.
    pub fn padded(mut self, number: i64) -> Self {
        self.0.iter_mut().flatten().for_each(|function| function.args.resize(MOST_ARGS, Arg::Number(number)));
        self
    }

    #[inline]
    pub fn has(&self, role: Role) -> bool {
        self.get(role).is_some()
    }

    /// What a block keeps that a plain `realloc` is asked to resize, whichever function serves that.
    pub fn keeps(&self) -> Traits {
        let function = self.get(Role::Realloc).or(self.get(Role::Malloc));
        function.map_or(Traits::empty(), |function| function.keeps() - Traits::ZEROED)
    }

    pub fn functions(&self) -> impl Iterator<Item = (Role, &Function)> {
        Role::iter().filter_map(|role| Some((role, self.get(role)?)))
    }

    /// What the lab does in the candidate's stead when it is asked for these, and to free.
    pub fn emulated(&self, roles: impl Iterator<Item = Role>) -> Vec<String> {
        let roles = [Role::Free].into_iter().chain(roles.filter(|&role| role != Role::Free));
        let missing = roles.filter(|&role| self.has(Role::Malloc) && !self.has(role));
        missing.filter_map(Role::emulation).map(str::to_owned).collect()
    }

    /// The call that serves an event which creates or resizes an object. There is none if the contract rules the
    /// request out, or if no function could be given its arguments.
    #[inline(always)]
    pub fn request(&self, op: Op, contract: &Contract) -> Option<Request> {
        let (mut size, mut align) = (op.size()?, op.align().unwrap_or(0));
        let via = if let Op::Alloc { via, .. } = op { via } else { Entry::New };
        let wanted = match op {
            Op::Calloc { .. } => Role::Calloc,
            Op::Realloc { from_null: true, .. } if self.get(Role::Realloc).is_some_and(|it| !it.takes_null) => {
                Role::Malloc
            }
            Op::Realloc { from_null: false, size: 0, .. } if !contract.admits_realloc_to_zero() => return None,
            Op::Realloc { .. } => Role::Realloc,
            _ if via == Entry::PosixMemalign && (align != 0 || op.failed()) => Role::PosixMemalign,
            _ if align == 0 => Role::Malloc,
            _ if via == Entry::Memalign => Role::Memalign,
            _ => Role::AlignedAlloc,
        };
        let role = if self.has(wanted) { wanted } else { Role::Malloc };
        let function = self.get(role)?;
        // A C++ library asks for a byte where `new` asks for none.
        size = size.max(matches!(op, Op::Alloc { via: Entry::New, .. }).into());
        match (wanted, function.via) {
            // Only posix_memalign has a defined answer to an alignment that is invalid.
            (Role::PosixMemalign, Some(Entry::PosixMemalign)) if op.failed() => {}
            (Role::PosixMemalign | Role::Memalign | Role::AlignedAlloc, _) if !align.is_power_of_two() => return None,
            _ if role != wanted && align != 0 => (size, align) = (size.saturating_add(align - 1), 0),
            _ if align == 0 && function.takes(Value::Align) => align = contract.natural_align(size),
            _ => {}
        }
        match function.via {
            Some(Entry::PosixMemalign) if !(via == Entry::PosixMemalign && op.failed()) => align = align.max(8),
            // C11 wants a multiple of the alignment, so only a program's own aligned_alloc is passed on as it is.
            Some(Entry::AlignedAlloc) if via != Entry::AlignedAlloc => size = size.checked_next_multiple_of(align)?,
            _ => {}
        }
        let factors = match op {
            Op::Calloc { count, size, .. } if function.takes(Value::Count) => [count, size],
            Op::Calloc { count, size, .. } => [1, count.checked_mul(size)?],
            _ => [1, size],
        };
        let emulates = (role != wanted).then_some(wanted);
        contract.admits(size, align).then_some(Request { role, size, factors, align, emulates })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Api;

    /// The function, size and alignment for each of these events, on a library that has these of C's functions.
    fn calls(names: &[&str], ops: &[(u64, u64, Entry, bool)]) -> Vec<String> {
        let interface = Interface::new(&Api::Malloc.functions("", Default::default(), |name| names.contains(&name)));
        let call = |&(size, align, via, failed)| {
            let request = interface.request(Op::Alloc { object: 1, size, align, via, failed }, &Contract::default());
            request.map_or("none".into(), |it| {
                format!("{} {} {}", interface.get(it.role).unwrap().name, it.size, it.align)
            })
        };
        ops.iter().map(call).collect()
    }

    #[test]
    fn a_call_is_the_programs_own_or_one_that_every_c_standard_allows() {
        use Entry::*;
        let ops = [
            (24, 64, New, false),
            (0, 0, New, false),
            (24, 64, AlignedAlloc, false),
            (3, 2, Memalign, false),
            (24, 4, PosixMemalign, false),
            (24, 4, PosixMemalign, true),
            (24, 0, PosixMemalign, true),
            (24, 24, AlignedAlloc, true),
        ];
        let expected = [
            (
                &["malloc", "aligned_alloc", "memalign", "posix_memalign"][..],
                "aligned_alloc 64 64, malloc 1 0, aligned_alloc 24 64, memalign 3 2, posix_memalign 24 8, \
                 posix_memalign 24 4, posix_memalign 24 0, none",
            ),
            (
                &["malloc", "aligned_alloc"],
                "aligned_alloc 64 64, malloc 1 0, aligned_alloc 24 64, aligned_alloc 4 2, aligned_alloc 24 4, \
                 aligned_alloc 24 4, none, none",
            ),
            (&["malloc"], "malloc 87 0, malloc 1 0, malloc 87 0, malloc 4 0, malloc 27 0, malloc 27 0, none, none"),
        ];
        for (names, expected) in expected {
            assert_eq!(calls(names, &ops).join(", "), expected);
        }
    }
}
