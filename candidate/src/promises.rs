//! The part of a contract that makes a candidate a garbage collector.

use std::collections::BTreeSet;

use lma_port::collector as port;
use lmatrace::graph::{CLASS, GraphOp, Hold, Work};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoEnumIterator};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumIter, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u32)]
pub enum Feature {
    Incremental = port::INCREMENTAL,
    Generational = port::GENERATIONAL,
    WeakSlots = port::WEAK_SLOTS,
    Ephemerons = port::EPHEMERONS,
    WeakModes = port::WEAK_MODES,
    Finalizers = port::FINALIZERS,
    Classes = port::CLASSES,
    BulkCopy = port::BULK_COPY,
    Pins = port::PINS,
    Handles = port::HANDLES,
    RawData = port::RAW_DATA,
    Threads = port::THREADS,
    Pressure = port::PRESSURE,
    Ways = port::WAYS,
    Tuning = port::TUNING,
    Counted = port::COUNTED,
    Concurrent = port::CONCURRENT,
    Overlapping = port::OVERLAPPING,
}

impl Feature {
    /// The one without which a collector cannot follow this event.
    pub fn needed_for(op: GraphOp) -> Option<Self> {
        use GraphOp::*;
        match op {
            New { layout, .. } if layout.hold == Hold::Weak => Some(Self::WeakSlots),
            New { layout, .. } if layout.hold == Hold::Ephemeron => Some(Self::Ephemerons),
            Store { slot: CLASS, .. } | Init { slot: CLASS, .. } | Load { slot: CLASS, .. } => Some(Self::Classes),
            Copy { .. } => Some(Self::BulkCopy),
            Handle { .. } => Some(Self::Handles),
            Pin { .. } | Borrow { .. } => Some(Self::Pins),
            Weak { .. } => Some(Self::WeakModes),
            Finalizer { .. } => Some(Self::Finalizers),
            Publish { .. } => Some(Self::Threads),
            Decoy { .. } => Some(Self::RawData),
            Collect { work: Work::Start | Work::Mark | Work::Finish, .. } => Some(Self::Incremental),
            Collect { work: Work::Minor, .. } => Some(Self::Generational),
            Refuse { .. } => Some(Self::Pressure),
            Tune { .. } => Some(Self::Tuning),
            _ => None,
        }
    }

    /// What an event does that needs it.
    pub fn usage(self) -> &'static str {
        match self {
            Self::Incremental => "is a step of an incremental cycle",
            Self::Generational => "is a minor collection",
            Self::WeakSlots => "makes an object with weak slots",
            Self::Ephemerons => "makes an ephemeron",
            Self::WeakModes => "changes whether an object is weak",
            Self::Finalizers => "sets a finalizer",
            Self::Classes => "uses an object's class",
            Self::BulkCopy => "copies slots in bulk",
            Self::Pins => "pins an object",
            Self::Handles => "takes an object by a handle",
            Self::RawData => "writes to an object's data",
            Self::Threads => "publishes an object",
            Self::Pressure => "refuses the runtime memory",
            Self::Ways => "chooses a way",
            Self::Tuning => "sets a parameter of the collector",
            Self::Counted => "relies on reference counts",
            Self::Concurrent => "runs beside the mutator",
            Self::Overlapping => "overlaps the call of another mutator",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Promises {
    pub capabilities: BTreeSet<Feature>,
    /// Garbage is gone after this many full collections. 0 promises nothing.
    pub cycles: u32,
}

impl Promises {
    /// From the fields of a port's table.
    pub(crate) fn declared(capabilities: u32, cycles: u32) -> Self {
        Self { capabilities: Feature::iter().filter(|&feature| capabilities & feature as u32 != 0).collect(), cycles }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.capabilities.contains(&feature)
    }

    pub fn admits(&self, op: GraphOp) -> bool {
        Feature::needed_for(op).is_none_or(|feature| self.has(feature))
    }

    /// What may be asked of both.
    pub(crate) fn common_with(self, other: Self) -> Self {
        Self { capabilities: &self.capabilities & &other.capabilities, cycles: self.cycles.max(other.cycles) }
    }
}
