//! Which lines, branches and functions of a crate have run, from its basic blocks. `runtime/blocks.c` lists those.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use lma_sys::Symbols;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

/// One copy of a part of the code. A generic function has one for each of its instances.
pub struct Part {
    pub file: PathBuf,
    pub line: u32,
    pub kind: PartKind,
    pub is_reached: bool,
}

pub enum PartKind {
    Line,
    /// Counted within the line.
    Branch(usize),
    Function(String),
}

/// The parts under `root` of a crate that was built as `Variant::Gcov`, and has run from the path `library`.
pub fn parts(library: &Path, root: &Path) -> Option<Vec<Part>> {
    let listed = std::fs::read(library.with_added_extension("blocks")).unwrap_or_default();
    let reached: BTreeSet<_> = listed.as_chunks().0.iter().map(|&word| u64::from(u32::from_le_bytes(word))).collect();
    let (symbols, bytes) = (Symbols::open(library)?, std::fs::read(library).ok()?);
    let file = object::File::parse(&bytes[..]).ok()?;
    let marker = file.symbol_by_name("__sanitizer_cov_trace_pc")?.address();
    let mut parts = Vec::new();
    for function in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let Some(section) = function.section_index().and_then(|index| file.section_by_index(index).ok()) else {
            continue;
        };
        let text = section.data_range(function.address(), function.size()).ok()?.unwrap_or_default();
        let code = Decoder::with_ip(64, text, function.address(), DecoderOptions::NONE).into_iter().collect();
        Function { code, marker, reached: &reached }.add_parts(&symbols, root, &mut parts);
    }
    Some(parts)
}

struct Function<'a> {
    code: Vec<Instruction>,
    /// The address of the function that each block calls.
    marker: u64,
    /// The return addresses of those calls.
    reached: &'a BTreeSet<u64>,
}

impl Function<'_> {
    fn marks(&self, instruction: &Instruction) -> Option<bool> {
        let is_marker = instruction.near_branch_target() == self.marker;
        is_marker.then(|| self.reached.contains(&instruction.next_ip()))
    }

    /// Whether the block that begins at `address` has run. `None` if no call of the marker comes before a jump.
    fn has_run(&self, address: u64) -> Option<bool> {
        let rest = &self.code[self.code.partition_point(|instruction| instruction.ip() < address)..];
        self.marks(rest.iter().find(|instruction| instruction.flow_control() != FlowControl::Next)?)
    }

    fn add_parts(&self, symbols: &Symbols, root: &Path, parts: &mut Vec<Part>) {
        let Some(mut is_reached) = self.code.iter().find_map(|instruction| self.marks(instruction)) else { return };
        let mut branches = BTreeMap::new();
        for (index, instruction) in self.code.iter().enumerate() {
            let frames = symbols.frames(instruction.ip());
            let is_own = |file: &str| Path::new(file).starts_with(root);
            let own = frames.iter().find(|frame| frame.file.as_deref().is_some_and(is_own));
            is_reached = self.marks(instruction).unwrap_or(is_reached);
            let ways = [instruction.next_ip(), instruction.near_branch_target()];
            if let Some((frame, file, line)) =
                own.and_then(|it| Some((it, it.file.as_ref()?, it.line.filter(|&line| line > 0)?)))
            {
                let part = |kind, is_reached| Part { file: file.into(), line, kind, is_reached };
                parts.push(part(PartKind::Line, is_reached));
                let name = frame.function.clone().filter(|_| index == 0);
                parts.extend(name.map(|name| part(PartKind::Function(name), is_reached)));
                let is_branch = instruction.flow_control() == FlowControl::ConditionalBranch;
                for has_run in ways.into_iter().filter(|_| is_branch).filter_map(|way| self.has_run(way)) {
                    let count = branches.entry((file.clone(), line)).and_modify(|count| *count += 1).or_insert(0);
                    parts.push(part(PartKind::Branch(*count), has_run));
                }
            }
            // A block may save registers before it calls the marker.
            if !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall)
            {
                is_reached = self.has_run(instruction.next_ip()).unwrap_or(is_reached);
            }
        }
    }
}
