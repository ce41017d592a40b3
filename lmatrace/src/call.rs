//! A call of one particular function of an allocator, where other events leave the choice to the replay.

use strum::{EnumCount, EnumString, FromRepr, IntoStaticStr};

use crate::{HeapId, Label, ObjectId};

/// What a call does. The order is their number in the binary form, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumCount, EnumString, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Verb {
    /// A function that resizes is given null.
    Alloc,
    Realloc,
    Free,
    FreeNull,
    UsableSize,
    Maintain,
    Check,
    Init,
    Extend,
    HeapNew,
    HeapDelete,
    HeapDestroy,
    HeapReset,
    Mark,
    Rewind,
}

impl Verb {
    #[inline]
    pub fn has_object(self) -> bool {
        matches!(self, Verb::Alloc | Verb::Realloc | Verb::Free | Verb::UsableSize)
    }

    /// Whether it asks for a block.
    #[inline]
    pub fn requests(self) -> bool {
        matches!(self, Verb::Alloc | Verb::Realloc)
    }

    /// That of `FreeNull` is for a function that takes a block's size.
    pub fn has_size(self) -> bool {
        self.requests() || self.gives_memory() || self == Verb::FreeNull
    }

    /// Whether it hands the allocator a region.
    pub fn gives_memory(self) -> bool {
        matches!(self, Verb::Init | Verb::Extend)
    }

    /// Whether it frees many blocks at once. Their objects stay live, and have no block from then on.
    pub fn frees_many(self) -> bool {
        matches!(self, Verb::HeapDestroy | Verb::HeapReset | Verb::Rewind)
    }

    pub fn ends_heap(self) -> bool {
        matches!(self, Verb::HeapDelete | Verb::HeapDestroy)
    }
}

/// A field that the verb has no use for is as [`Call::new`] leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub verb: Verb,
    pub function: Label,
    pub object: ObjectId,
    /// Of each element of a block, or of a region.
    pub size: u64,
    /// The elements of a block, or the marks that a rewind ends.
    pub count: u8,
    /// The alignment's logarithm plus 1, or 0 for none.
    pub(crate) shift: u8,
    pub heap: HeapId,
    pub failed: bool,
}

impl Call {
    pub fn new(verb: Verb, function: Label) -> Self {
        Self { verb, function, object: 0, size: 0, count: 1, shift: 0, heap: 0, failed: false }
    }

    /// What a block must have, or what the start of a region has and no more.
    #[inline]
    pub fn align(self) -> Option<u64> {
        self.shift.checked_sub(1).map(|shift| 1 << shift)
    }

    pub fn of_size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    pub fn on(self, object: ObjectId) -> Self {
        Self { object, ..self }
    }

    pub fn within(self, heap: HeapId) -> Self {
        Self { heap, ..self }
    }

    /// `align` is a power of two, or 0 for none.
    pub fn aligned_to(self, align: u64) -> Self {
        Self { shift: align.checked_ilog2().map_or(0, |shift| shift as u8 + 1), ..self }
    }

    /// The bytes that it requests, or `u64::MAX` where the product overflows.
    #[inline]
    pub fn bytes(self) -> u64 {
        self.size.saturating_mul(self.count.into())
    }

    /// Its count, alignment and heap as one number.
    pub fn fields(self) -> u64 {
        u64::from(self.count) | u64::from(self.shift) << 8 | u64::from(self.heap) << 16
    }

    /// `None` for a number that [`Self::fields`] never gives for this verb.
    pub fn with_fields(self, fields: u64) -> Option<Self> {
        let (count, shift, heap) = (fields as u8, (fields >> 8) as u8, HeapId::try_from(fields >> 16).ok()?);
        let may_count = self.verb.requests() || self.verb == Verb::Rewind;
        let may_align = self.verb.requests() || self.verb.gives_memory();
        let is_valid = (count == 1 || may_count) && (shift == 0 || may_align && shift <= 64);
        is_valid.then_some(Self { count, shift, heap, ..self })
    }
}
