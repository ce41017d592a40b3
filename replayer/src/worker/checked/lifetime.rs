//! Steps that make no call: time that passes, and the end of the library.

use std::time::Duration;

use lma_oracle::heap::Block;

use super::steps::Interpreter;
use crate::protocol::message::Report;
use crate::worker::{self, clock, controlled, unloading};

impl Interpreter<'_> {
    pub(super) fn idle(&self, duration: Duration) {
        if !controlled::advance_clock(duration) {
            clock::advance(duration);
        }
    }

    pub(super) fn unload(&self) {
        // The allocator may unmap the blocks that are still live, so this is the last look at them.
        for cell in self.cells {
            self.check(cell);
            Block::take(cell);
        }
        self.in_call(|| unloading::unload(self.checker.candidate))
            .unwrap_or_else(|cause| worker::conclude(&Report::Unsupported(cause)));
    }
}
