//! The events of the collector profile: a mutator that edits a graph of objects, and the steps of its collector.

mod packed;

use strum::{Display, EnumDiscriminants, EnumString, FromRepr, IntoStaticStr};

use crate::ObjectId;
pub use packed::Packed;

/// No object. A collector trace never creates one with this id.
pub const NULL: ObjectId = 0;

/// The number of a reference in an object, from 0.
pub type Slot = u16;
/// One more reference that every object has, outside its slots and always strong: its class or metatable.
pub const CLASS: Slot = Slot::MAX;
/// The two slots of an ephemeron.
pub const KEY: Slot = 0;
pub const VALUE: Slot = 1;

/// Chooses among a runtime's ways of doing one thing, such as through its C interface or through its bytecode. It has
/// no meaning in the model, and 0 is the plainest.
pub type Way = u8;
pub const WAYS: Way = 32;

/// The order of the variants gives their codes in the binary form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, EnumDiscriminants)]
#[strum(serialize_all = "snake_case")]
#[strum_discriminants(name(Verb), derive(FromRepr), vis(pub(crate)))]
pub enum GraphOp {
    New {
        object: ObjectId,
        layout: Layout,
        rooted: bool,
    },
    Root {
        object: ObjectId,
        way: Way,
    },
    Unroot {
        object: ObjectId,
    },
    /// Storing an ephemeron's key empties its value.
    Store {
        object: ObjectId,
        slot: Slot,
        target: ObjectId,
        way: Way,
    },
    /// A store that fills an empty slot of the object that was just allocated, for which a barrier is often left out.
    Init {
        object: ObjectId,
        slot: Slot,
        target: ObjectId,
    },
    /// Copies `count` slots of `source`, starting at `from`, as `memmove` would.
    Copy {
        object: ObjectId,
        slot: Slot,
        source: ObjectId,
        from: Slot,
        count: u16,
    },
    /// The mutator holds what it reads until the next `New` or `Collect`.
    Load {
        object: ObjectId,
        slot: Slot,
    },
    /// The same for an object that the host finds without any root.
    Handle {
        object: ObjectId,
    },
    Pin {
        object: ObjectId,
        off: bool,
    },
    /// Roots and pins the object, and keeps a raw pointer to its data until either ends.
    Borrow {
        object: ObjectId,
    },
    /// Makes all slots of the object weak, or with `off` strong again.
    Weak {
        object: ObjectId,
        off: bool,
    },
    /// One that `resurrects` makes its object a root.
    Finalizer {
        object: ObjectId,
        resurrects: bool,
        way: Way,
    },
    /// Roots the object, and lets other threads use it.
    Publish {
        object: ObjectId,
    },
    /// Writes the address of `target` into the first word of the object's data, where it is no reference.
    Decoy {
        object: ObjectId,
        target: ObjectId,
    },
    Collect {
        work: Work,
        steps: u32,
    },
    /// Applies to the next event, or if it is `lasting` to each one until the next `Refuse`.
    Refuse {
        refusal: Refusal,
        lasting: bool,
    },
    /// Sets one of the collector's parameters. The first says how eagerly it works of its own accord.
    Tune {
        parameter: u8,
        value: u8,
    },
}

/// Which of the runtime's own requests for memory are refused during one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    /// How many are served before the first is refused.
    pub skip: u32,
    pub count: u16,
    /// The distance between two that are refused. With 2, each request of a runtime that tries again is refused once.
    pub every: u8,
}

impl Refusal {
    pub const NONE: Self = Self { skip: 0, count: 0, every: 1 };

    /// Requests are numbered from 0.
    pub fn covers(self, request: u64) -> bool {
        let (every, count) = (u64::from(self.every), u64::from(self.count));
        request.checked_sub(self.skip.into()).is_some_and(|since| since % every == 0 && since / every < count)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub slots: u16,
    /// Bytes of plain data.
    pub size: u32,
    pub hold: Hold,
    /// Chooses among a collector's kinds of object, such as tables and closures. It has no meaning in the model.
    pub form: u8,
    pub way: Way,
}

impl Layout {
    /// What it takes without any header.
    pub fn bytes(self) -> u64 {
        u64::from(self.slots) * 8 + u64::from(self.size)
    }
}

/// How an object's slots hold their targets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Hold {
    #[default]
    Strong,
    Weak,
    /// A weak key, and a value that is held for as long as the key is reachable.
    Ephemeron,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Work {
    /// Begins an incremental cycle.
    Start,
    /// Takes it `steps` further.
    Mark,
    Finish,
    Minor,
    /// A whole cycle over the whole heap.
    Full,
}

impl GraphOp {
    pub fn collect(work: Work) -> Self {
        GraphOp::Collect { work, steps: (work == Work::Mark).into() }
    }

    #[inline]
    pub fn object_mut(&mut self) -> Option<&mut ObjectId> {
        use GraphOp::*;
        match self {
            New { object, .. } | Root { object, .. } | Unroot { object } | Publish { object } => Some(object),
            Store { object, .. } | Init { object, .. } | Copy { object, .. } | Load { object, .. } => Some(object),
            Handle { object } | Pin { object, .. } | Borrow { object } | Decoy { object, .. } => Some(object),
            Weak { object, .. } | Finalizer { object, .. } => Some(object),
            Collect { .. } | Refuse { .. } | Tune { .. } => None,
        }
    }

    pub fn way_mut(&mut self) -> Option<&mut Way> {
        use GraphOp::*;
        match self {
            New { layout: Layout { way, .. }, .. } | Root { way, .. } | Store { way, .. } => Some(way),
            Finalizer { way, .. } => Some(way),
            _ => None,
        }
    }

    pub fn way(mut self) -> Way {
        self.way_mut().map_or(0, |way| *way)
    }

    /// Leaves an event that has no way as it is.
    pub fn with_way(mut self, way: Way) -> Self {
        self.way_mut().into_iter().for_each(|own| *own = way);
        self
    }

    /// The second object that it names, which may be [`NULL`].
    pub fn other_mut(&mut self) -> Option<&mut ObjectId> {
        use GraphOp::*;
        match self {
            Store { target, .. } | Init { target, .. } | Decoy { target, .. } => Some(target),
            Copy { source, .. } => Some(source),
            _ => None,
        }
    }

    pub fn other(mut self) -> Option<ObjectId> {
        self.other_mut().copied().filter(|&other| other != NULL)
    }
}
