//! Reads a library's instructions, and follows its calls through the tables of the dynamic linker.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SectionKind};

/// What a call, or a word that the loader fills in, leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum Target<'a> {
    Own(u64),
    Import(&'a str),
}

pub struct MachineCode<'a> {
    pub file: object::File<'a>,
    /// Each section of code, with its address.
    sections: Vec<(u64, &'a [u8])>,
    relocations: BTreeMap<u64, Target<'a>>,
}

impl<'a> MachineCode<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let file = object::File::parse(bytes).ok()?;
        let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
        let sections = code.filter_map(|section| Some((section.address(), section.data().ok()?))).collect();
        let target = |relocation: object::Relocation| match relocation.target() {
            RelocationTarget::Symbol(index) => {
                let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
                let own = Target::Own(symbol.address().wrapping_add_signed(relocation.addend()));
                Some(if symbol.is_undefined() { Target::Import(symbol.name().ok()?) } else { own })
            }
            _ => Some(Target::Own(relocation.addend() as u64)),
        };
        let relocations = file.dynamic_relocations().into_iter().flatten();
        let relocations = relocations.filter_map(|(word, relocation)| Some((word, target(relocation)?))).collect();
        Some(Self { file, sections, relocations })
    }

    pub fn instructions(&self) -> impl Iterator<Item = Instruction> {
        self.sections.iter().flat_map(|&(start, _)| self.instructions_from(start))
    }

    /// Up to the end of the section.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        let rest = |&(start, code): &(u64, &'a [u8])| code.get(address.checked_sub(start)? as usize..);
        self.sections.iter().filter_map(rest).find(|code| !code.is_empty()).unwrap_or_default()
    }

    pub fn instructions_from(&self, address: u64) -> impl Iterator<Item = Instruction> + use<'a> {
        Decoder::with_ip(64, self.bytes_from(address), address, DecoderOptions::NONE).into_iter()
    }

    /// Where a call or a jump goes, if that is known before it runs.
    pub fn target(&self, branch: &Instruction) -> Option<Target<'a>> {
        let through_table = |branch: &Instruction| {
            self.relocations.get(&branch.is_ip_rel_memory_operand().then(|| branch.ip_rel_memory_address())?).copied()
        };
        match branch.near_branch_target() {
            0 => through_table(branch),
            address => {
                let first = self.instructions_from(address).find(|it| it.mnemonic() != Mnemonic::Endbr64);
                let stub = first.filter(|first| first.mnemonic() == Mnemonic::Jmp);
                stub.as_ref().and_then(through_table).or(Some(Target::Own(address)))
            }
        }
    }

    /// The library's own addresses that the loader writes into these bytes, in order.
    pub fn pointers_in(&self, bytes: Range<u64>) -> impl Iterator<Item = u64> {
        self.relocations
            .range(bytes)
            .filter_map(|(_, target)| if let Target::Own(own) = target { Some(*own) } else { None })
    }
}
