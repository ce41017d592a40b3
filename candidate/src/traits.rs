//! Which functions a block may be given, by the calls that have made and resized it.
//!
//! A resize only ever takes traits away, whether it moves the block, leaves it in place or fails. So they follow from
//! the trace alone, and the worker, the generators and the reproducers agree on them.

use crate::function::{Does, Family, Function, Returns, Takes, Value};

bitflags::bitflags! {
    /// What is certain of a block.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Traits: u16 {
        const MALLOC = 1;
        const NEW = 1 << 1;
        const NEW_ARRAY = 1 << 2;
        const PLAIN = 1 << 3;
        const ALIGNED = 1 << 4;
        /// It was zeroed, and the lab has written nothing behind its size.
        const ZEROED = 1 << 5;
        const UNRESIZED = 1 << 6;
        /// The size that was last asked for is the one that the allocator expects back.
        const SIZED = 1 << 7;
        const NONEMPTY = 1 << 8;
        /// It may be moved by a function that is not told its heap.
        const UNBOUND = 1 << 9;
    }
}

impl Traits {
    /// Of a block after a request for `size` bytes.
    #[inline(always)]
    pub fn at_size(self, size: u64) -> Self {
        if size == 0 { self - Self::NONEMPTY } else { self }
    }
}

impl Function {
    fn family_trait(&self) -> Traits {
        match self.family {
            Family::Malloc => Traits::MALLOC,
            Family::New => Traits::NEW,
            Family::NewArray => Traits::NEW_ARRAY,
        }
    }

    /// What a block must have to be given to it.
    pub fn needs(&self) -> Traits {
        let mut needs = self.conditions.iter().fold(self.family_trait(), |needs, condition| {
            needs
                | match condition {
                    Takes::Plain => Traits::PLAIN,
                    Takes::Aligned => Traits::ALIGNED,
                    Takes::Zeroed => Traits::ZEROED,
                    Takes::Unresized => Traits::UNRESIZED,
                }
        });
        needs.set(Traits::SIZED, self.takes(Value::OldSize));
        needs.set(Traits::NONEMPTY, self.takes(Value::OldSize) && self.min_size > Some(0));
        let moves = matches!(self.does, Does::Realloc | Does::Grow | Does::Shrink);
        needs.set(Traits::UNBOUND, moves && !self.takes(Value::Heap));
        needs
    }

    /// What a block has that it makes.
    pub fn gives(&self) -> Traits {
        let mut traits = self.family_trait() | Traits::UNRESIZED | Traits::SIZED | Traits::NONEMPTY;
        traits.set(Traits::ALIGNED, self.takes(Value::Align));
        traits.set(Traits::PLAIN, !self.takes(Value::Align) && self.align.is_none());
        traits.set(Traits::ZEROED, self.zeroes);
        traits.set(Traits::UNBOUND, !self.binds_blocks);
        traits
    }

    /// What a block keeps that it is asked to resize.
    pub fn keeps(&self) -> Traits {
        let keeps_class = self.does == Does::Resize || self.takes(Value::OldAlign) && !self.takes(Value::Align);
        let mut traits = self.gives() - Traits::UNRESIZED;
        traits.set(Traits::SIZED, self.returns != Some(Returns::Size));
        traits.set(Traits::ZEROED, self.zeroes && self.conditions.contains(&Takes::Zeroed));
        if keeps_class { traits | Traits::PLAIN | Traits::ALIGNED } else { traits }
    }

    /// How the new size must compare with the old one, as an operator of C, if it resizes in one direction only.
    pub fn direction(&self) -> Option<&'static str> {
        // With the same size, only a change of alignment leaves something to do.
        match (self.does, self.takes(Value::Align)) {
            (Does::Grow, true) => Some(">="),
            (Does::Grow, false) => Some(">"),
            (Does::Shrink, true) => Some("<="),
            (Does::Shrink, false) => Some("<"),
            _ => None,
        }
    }

    pub fn can_resize(&self, old_size: u64, size: u64) -> bool {
        match self.does {
            Does::Grow | Does::Shrink if size == old_size => self.takes(Value::Align),
            Does::Grow => size > old_size,
            Does::Shrink => size < old_size,
            _ => true,
        }
    }
}
