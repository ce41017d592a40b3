//! Steps that make no call: time that passes, and the end of the library.

use std::time::Duration;

use super::steps::Interpreter;
use crate::protocol::message::Report;
use crate::worker;

impl Interpreter<'_> {
    pub(super) fn idle(&self, duration: Duration) {
        worker::clock::advance(duration)
    }

    pub(super) fn unload(&self) {
        worker::conclude(&Report::Unsupported("unloading cannot be replayed".into()))
    }
}
