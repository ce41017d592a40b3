//! Whether a build for the controlled scheduler may order its threads in a way that passes no scheduling point.

use iced_x86::{Instruction, Mnemonic, OpKind};
use lma_sys::{Symbols, elf};

use crate::machine_code::MachineCode;
use crate::{Api, Candidate};

/// Atomics in assembly do that. So does the C library's heap, when it gives one thread the bytes that another has freed.
pub fn has_hidden_orderings(scheduled: &Candidate) -> bool {
    // Some of the calls on a collector pass no points.
    if scheduled.contract.collector.is_some() {
        return true;
    }
    let bytes = std::fs::read(&scheduled.library).unwrap_or_default();
    let (Some(code), Some(symbols)) = (MachineCode::parse(&bytes), Symbols::open(&scheduled.library)) else {
        return true;
    };
    // The scheduler's own runtime has no line numbers, and the locks of Rust's library end in a futex, which is a point.
    let is_candidates = |instruction: Instruction| {
        let outermost = symbols.frames(instruction.ip()).pop().unwrap_or_default();
        outermost.file.is_some_and(|file| !file.contains("/rustc/") && !file.contains("/rust/deps/"))
    };
    // Every Rust library imports these, whether its allocator uses them or not.
    let reuses = elf::imports(&scheduled.library, |name| matches!(name, "calloc" | "realloc"));
    scheduled.api != Api::Rust && reuses.iter().any(|import| !import.is_defined)
        || code.instructions().filter(synchronises).any(is_candidates)
}

fn synchronises(instruction: &Instruction) -> bool {
    let is_swap = instruction.mnemonic() == Mnemonic::Xchg && instruction.op0_kind() == OpKind::Memory;
    instruction.has_lock_prefix() || is_swap || matches!(instruction.mnemonic(), Mnemonic::Mfence | Mnemonic::Sfence)
}
