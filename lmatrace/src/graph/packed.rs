//! A collector event as four numbers, for the binary form and for a worker's batch.

use super::{GraphOp, Hold, Layout, NULL, Refusal, Verb, Work};
use crate::ObjectId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    /// The position of the variant in [`GraphOp`].
    pub verb: u8,
    pub object: ObjectId,
    pub other: ObjectId,
    /// The remaining fields, the first in the lowest bits and the way in the highest.
    pub fields: u64,
}

const WAY_SHIFT: u32 = u64::BITS - super::WAYS.ilog2();

impl Packed {
    pub(crate) const VERBS: u8 = Verb::Tune as u8 + 1;
    pub const NEW: u8 = Verb::New as u8;

    pub(crate) fn has_object(verb: u8) -> bool {
        !matches!(Verb::from_repr(verb.into()), Some(Verb::Collect | Verb::Refuse | Verb::Tune))
    }

    /// `None` if no event packs to these numbers.
    pub fn unpack(self) -> Option<GraphOp> {
        let Packed { verb, object, other, fields } = self;
        let (slot, flag, way) = (fields as u16, fields & 1 == 1, (fields >> WAY_SHIFT) as u8);
        let op = match Verb::from_repr(verb.into())? {
            Verb::New => {
                let hold = Hold::from_repr((fields >> 1) as u8 & 3)?;
                let (form, slots, size) = ((fields >> 3) as u8, (fields >> 11) as u16, (fields >> 27) as u32);
                GraphOp::New { object, layout: Layout { slots, size, hold, form, way }, rooted: flag }
            }
            Verb::Root => GraphOp::Root { object, way },
            Verb::Unroot => GraphOp::Unroot { object },
            Verb::Store => GraphOp::Store { object, slot, target: other, way },
            Verb::Init => GraphOp::Init { object, slot, target: other },
            Verb::Copy => {
                GraphOp::Copy { object, slot, source: other, from: (fields >> 16) as u16, count: (fields >> 32) as u16 }
            }
            Verb::Load => GraphOp::Load { object, slot },
            Verb::Handle => GraphOp::Handle { object },
            Verb::Pin => GraphOp::Pin { object, off: flag },
            Verb::Borrow => GraphOp::Borrow { object },
            Verb::Weak => GraphOp::Weak { object, off: flag },
            Verb::Finalizer => GraphOp::Finalizer { object, resurrects: flag, way },
            Verb::Publish => GraphOp::Publish { object },
            Verb::Decoy => GraphOp::Decoy { object, target: other },
            Verb::Collect => GraphOp::Collect { work: Work::from_repr(fields as u8 & 7)?, steps: (fields >> 3) as u32 },
            Verb::Refuse => {
                let (every, count, skip) = ((fields >> 1) as u8, (fields >> 9) as u16, (fields >> 25) as u32);
                GraphOp::Refuse { refusal: Refusal { skip, count, every }, lasting: flag }
            }
            Verb::Tune => GraphOp::Tune { parameter: fields as u8, value: (fields >> 8) as u8 },
        };
        (op.pack() == self).then_some(op)
    }
}

impl GraphOp {
    pub fn pack(mut self) -> Packed {
        use GraphOp::*;
        let fields = match self {
            New { layout: Layout { slots, size, hold, form, .. }, rooted, .. } => {
                let kind = u64::from(rooted) | (hold as u64) << 1 | u64::from(form) << 3;
                kind | u64::from(slots) << 11 | u64::from(size) << 27
            }
            Store { slot, .. } | Init { slot, .. } | Load { slot, .. } => slot.into(),
            Copy { slot, from, count, .. } => u64::from(slot) | u64::from(from) << 16 | u64::from(count) << 32,
            Pin { off: flag, .. } | Weak { off: flag, .. } | Finalizer { resurrects: flag, .. } => flag.into(),
            Collect { work, steps } => work as u64 | u64::from(steps) << 3,
            Refuse { refusal: Refusal { skip, count, every }, lasting } => {
                u64::from(lasting) | u64::from(every) << 1 | u64::from(count) << 9 | u64::from(skip) << 25
            }
            Tune { parameter, value } => u64::from(parameter) | u64::from(value) << 8,
            Root { .. } | Unroot { .. } | Handle { .. } | Borrow { .. } | Publish { .. } | Decoy { .. } => 0,
        };
        let fields = fields | u64::from(self.way()) << WAY_SHIFT;
        let object = self.object_mut().map_or(NULL, |object| *object);
        Packed { verb: Verb::from(self) as u8, object, other: self.other().unwrap_or(NULL), fields }
    }
}
