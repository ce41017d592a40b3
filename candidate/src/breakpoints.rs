//! Finds the instructions of a plain build that stand for a scheduling point of the build for the controlled scheduler.

use std::path::Path;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use lma_sys::Symbols;
use lmatrace::{Location, Name, Point};

use crate::call_sites::source_line;
use crate::machine_code::MachineCode;

pub struct Breakpoint {
    pub offset: u32,
    /// The eight bytes from there on, by which a program can tell whether it has this build.
    pub code: u64,
}

/// Those for each of the locations. There are none where the compiler has left no trace of the line.
pub fn breakpoints(library: &Path, locations: &[Location]) -> Option<Vec<Vec<Breakpoint>>> {
    let bytes = std::fs::read(library).ok()?;
    let (symbols, code) = (Symbols::parse(&bytes, library, true)?, MachineCode::parse(&bytes)?);
    let (mut found, mut factory) = (vec![Vec::new(); locations.len()], InstructionInfoFactory::new());
    for instruction in code.instructions() {
        let kinds = kinds_of(&instruction, &mut factory);
        if kinds.is_empty() {
            continue;
        }
        let (function, line) = source_line(&symbols, instruction.ip());
        let own = (Name::ending_of(&function), line);
        for (location, found) in locations.iter().zip(&mut found).filter(|(it, _)| (it.function, it.line) == own) {
            let is_past = location.kind == Point::Unlocked && instruction.mnemonic() == Mnemonic::Call;
            found
                .push((kinds.contains(&location.kind), if is_past { instruction.next_ip() } else { instruction.ip() }));
        }
    }
    let at = |address| {
        Some(Breakpoint { offset: address as u32, code: u64::from_le_bytes(*code.bytes_from(address).first_chunk()?) })
    };
    let best = |found: Vec<(bool, u64)>| {
        let has_kind = found.iter().any(|it| it.0);
        found.into_iter().filter(|it| it.0 == has_kind).filter_map(|it| at(it.1)).collect()
    };
    Some(found.into_iter().map(best).collect())
}

/// The kinds of point that compile to such an instruction.
fn kinds_of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> &'static [Point] {
    use Point::*;
    let shared = factory.info(instruction).used_memory().iter().find(|it| it.base() != Register::RSP);
    match (instruction.mnemonic(), instruction.flow_control(), shared.map(|it| it.access())) {
        (_, FlowControl::Call | FlowControl::IndirectCall, _) => &[Call, Unlocked, Yield],
        (Mnemonic::Pause, ..) => &[Yield],
        (Mnemonic::Cmpxchg | Mnemonic::Cmpxchg16b, ..) => &[CompareAndSwap, Atomic],
        (Mnemonic::Xchg, _, Some(_)) => &[Atomic, Store],
        (mnemonic, ..) if mnemonic == Mnemonic::Mfence || instruction.has_lock_prefix() => &[Atomic],
        (.., Some(OpAccess::Read | OpAccess::CondRead)) => &[Read, Load],
        (.., Some(OpAccess::Write | OpAccess::CondWrite)) => &[Write, Store],
        (.., Some(OpAccess::ReadWrite | OpAccess::ReadCondWrite)) => &[Read, Write],
        _ => &[],
    }
}
