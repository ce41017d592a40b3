//! What the validator asks of collector events.
//!
//! It cannot know when a collector frees an object, so each one counts as live to the end of its process.

use super::objects::Objects;
use crate::graph::{CLASS, GraphOp, Hold, Layout, NULL, Slot, WAYS};
use crate::{ObjectId, Op, ThreadId, Violation};

#[derive(Clone, Copy)]
struct Known {
    layout: Layout,
    /// The only thread that may use it, until it is published.
    owner: Option<ThreadId>,
}

/// Indexed by the validator's slots, which no object ever gives back.
#[derive(Default)]
pub struct Rules(Vec<Known>);

impl Rules {
    /// For any event of a collector trace.
    #[cold]
    pub fn check(&self, objects: &Objects, thread: ThreadId, op: Op) -> Result<(), Violation> {
        let op = match op {
            Op::Graph(op) => op,
            Op::Attach | Op::Detach | Op::Barrier | Op::Checkpoint | Op::YieldHint { .. } => return Ok(()),
            Op::Preempt { .. } | Op::Resume => return Ok(()),
            _ => return Err(Violation::ManualEvent),
        };
        let layout = |object: ObjectId| {
            let known = self.0[objects.find(object).ok_or(Violation::DeadObject(object))? as usize];
            match known.owner.filter(|&owner| owner != thread) {
                Some(owner) => Err(Violation::Unpublished { object, owner }),
                None => Ok(known.layout),
            }
        };
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(Violation::Layout(rule)) };
        let has_range = |object, start: Slot, count: u16| {
            let Layout { slots, hold, .. } = layout(object)?;
            require(hold != Hold::Ephemeron, "an ephemeron's slots cannot be copied")?;
            require(u32::from(start) + u32::from(count) <= slots.into(), "the range ends past the last slot")
        };
        op.other().map(layout).transpose()?;
        require(op.way() < WAYS, "a way is a number up to 31")?;
        match op {
            GraphOp::Refuse { refusal, .. } => require(refusal.every > 0, "every must be at least 1"),
            GraphOp::New { object, layout: Layout { slots, hold, .. }, .. } => {
                require(object != NULL, "o0 stands for null")?;
                require(hold != Hold::Ephemeron || slots == 2, "an ephemeron has two slots")
            }
            GraphOp::Store { object, slot, .. }
            | GraphOp::Init { object, slot, .. }
            | GraphOp::Load { object, slot } => {
                require(slot < layout(object)?.slots || slot == CLASS, "the object has no such slot")
            }
            GraphOp::Copy { object, slot, source, from, count } => {
                has_range(object, slot, count).and_then(|()| has_range(source, from, count))
            }
            GraphOp::Weak { object, .. } => require(layout(object)?.hold != Hold::Ephemeron, "an ephemeron stays one"),
            GraphOp::Decoy { object, target } => {
                require(layout(object)?.size >= 8 && target != NULL, "a decoy needs a target and 8 bytes of data")
            }
            _ => Op::Graph(op).object().map(layout).transpose().map(drop),
        }
    }

    /// For an event that was accepted, whose object has this `slot` in the validator.
    #[cold]
    pub fn accept(&mut self, thread: ThreadId, op: GraphOp, slot: u32) {
        match op {
            GraphOp::New { layout, .. } => self.0.push(Known { layout, owner: Some(thread) }),
            GraphOp::Publish { .. } => self.0[slot as usize].owner = None,
            _ => {}
        }
    }
}
