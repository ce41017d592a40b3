//! The numbers that an allocator compares with, read from its machine code. That needs neither sources nor symbols.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::ops::RangeInclusive;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};
use object::{Object, ObjectSymbol, SymbolKind};

use crate::Candidate;
use crate::machine_code::{MachineCode, Target};

/// Any search tries the smaller numbers, and the larger ones are masks or addresses.
const WANTED: RangeInclusive<u64> = 9..=1 << 32;
/// Code that lies far from the entry points mostly prints and parses, so the search ends with this many.
const MOST_CONSTANTS: usize = 200;
const MOST_INSTRUCTIONS: usize = 200_000;
/// A number is often loaded or subtracted just before the comparison.
const LOOK_BACK: usize = 3;

/// Those in the code that the candidate's functions can reach by direct calls and jumps, in rising order.
pub fn compared_constants(candidate: &Candidate) -> Vec<u64> {
    let bytes = std::fs::read(candidate.plain_library()).unwrap_or_default();
    let Some(code) = MachineCode::parse(&bytes) else { return Vec::new() };
    let names: HashSet<_> = candidate.interface.functions().map(|(_, function)| &function.name[..]).collect();
    let mut pending = VecDeque::new();
    for symbol in code.file.dynamic_symbols().filter(|symbol| symbol.name().is_ok_and(|name| names.contains(name))) {
        match symbol.kind() {
            SymbolKind::Text => pending.push_back(symbol.address()),
            _ => pending.extend(code.pointers_in(symbol.address()..symbol.address().saturating_add(symbol.size()))),
        }
    }
    let (mut seen, mut constants) = (HashSet::new(), BTreeSet::new());
    while let Some(start) = pending.pop_front().filter(|_| constants.len() < MOST_CONSTANTS) {
        let mut earlier = Vec::new();
        for instruction in code.instructions_from(start) {
            if !seen.insert(instruction.ip()) || seen.len() > MOST_INSTRUCTIONS {
                break;
            }
            constants.extend(compared(&instruction, &earlier).into_iter().flatten().filter(|it| WANTED.contains(it)));
            earlier.push(instruction);
            let flow = instruction.flow_control();
            // A function is finished before those that it calls.
            match (flow, (flow != FlowControl::Next).then(|| code.target(&instruction)).flatten()) {
                (FlowControl::Call | FlowControl::IndirectCall, Some(Target::Own(to))) => pending.push_back(to),
                (_, Some(Target::Own(to))) => pending.push_front(to),
                _ => {}
            }
            use FlowControl::{Call, ConditionalBranch, IndirectCall, Next};
            if !matches!(flow, Next | ConditionalBranch | Call | IndirectCall) {
                break;
            }
        }
    }
    constants.into_iter().collect()
}

/// The bounds that a comparison tests. Compilers turn `low <= x && x <= high` into `x - low <= high - low`.
fn compared(comparison: &Instruction, earlier: &[Instruction]) -> [Option<u64>; 2] {
    // Single bytes are characters and flags.
    if comparison.mnemonic() != Mnemonic::Cmp || comparison.op1_kind() == OpKind::Immediate8 {
        return [None; 2];
    }
    let source_of = |operand| {
        let register = Some(comparison.op_register(operand)).filter(|register| register.is_gpr())?.full_register();
        earlier.iter().rev().take(LOOK_BACK).find(|it| it.op0_register().full_register() == register)
    };
    let loaded = |operand| source_of(operand).filter(|it| it.mnemonic() == Mnemonic::Mov)?.try_immediate(1).ok();
    let bound = comparison.try_immediate(1).ok().or_else(|| loaded(1)).or_else(|| loaded(0));
    let low = source_of(0).and_then(|source| match source.mnemonic() {
        Mnemonic::Sub => source.try_immediate(1).ok(),
        Mnemonic::Add => source.try_immediate(1).ok().map(u64::wrapping_neg),
        Mnemonic::Lea => Some(source.memory_displacement64().wrapping_neg()),
        _ => None,
    });
    let low = low.filter(|low| bound.is_some() && low < WANTED.end());
    [low, bound.map(|bound| bound.wrapping_add(low.unwrap_or(0)))]
}
