//! Reads what a library exports and imports, without running it.

use std::collections::BTreeSet;
use std::path::Path;

use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{
    Architecture, LittleEndian, Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable,
    RelocationTarget, SegmentFlags,
};

/// A word of a library that the loader fills with a symbol's address.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Import {
    pub name: String,
    pub offset: usize,
    /// The library defines the symbol too, and lets another's come first.
    pub is_defined: bool,
}

/// None for a file that is no library.
pub fn imports(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<Import> {
    let Ok(file) = std::fs::File::open(path).map(object::ReadCache::new) else { return Vec::new() };
    let Ok(file) = object::File::parse(&file) else { return Vec::new() };
    let wanted = file.dynamic_symbols().filter(|symbol| symbol.name().is_ok_and(&is_wanted));
    let wanted: BTreeSet<_> = wanted.map(|symbol| symbol.index().0).collect();
    let import = |(offset, relocation): (u64, object::Relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = file.dynamic_symbol_table().filter(|_| wanted.contains(&index.0))?.symbol_by_index(index).ok()?;
        Some(Import { name: symbol.name().ok()?.into(), offset: offset as usize, is_defined: !symbol.is_undefined() })
    };
    file.dynamic_relocations().into_iter().flatten().filter_map(import).collect()
}

/// Where a library keeps the `Elf64_Sym` of a function that it exports.
pub(crate) struct Definition {
    pub name: String,
    pub offset: usize,
    /// Older linkers put the table of symbols on the same pages as code.
    pub is_beside_code: bool,
}

/// One for each version of a function. None for a file that is no library.
pub(crate) fn definitions(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<Definition> {
    let Ok(file) = std::fs::File::open(path).map(object::ReadCache::new) else { return Vec::new() };
    let Ok(file) = object::File::parse(&file) else { return Vec::new() };
    let Some(table) = file.section_by_name(".dynsym").map(|table| table.address()) else { return Vec::new() };
    let is_beside_code = file.segments().any(|segment| {
        let is_code = matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0);
        is_code && (segment.address()..segment.address() + segment.size()).contains(&table)
    });
    let definition = |symbol: object::Symbol<'_, '_, _>| {
        let name = symbol.name().ok().filter(|name| !symbol.is_undefined() && is_wanted(name))?.into();
        Some(Definition {
            name,
            offset: table as usize + symbol.index().0 * size_of::<libc::Elf64_Sym>(),
            is_beside_code,
        })
    };
    file.dynamic_symbols().filter_map(definition).collect()
}

/// Its functions, and its tables if it is a port.
pub fn exports(path: &Path) -> Result<BTreeSet<String>, String> {
    let bytes = std::fs::read(path).map_err(|cause| cause.to_string())?;
    let file = object::File::parse(&bytes[..]).ok().filter(|file| file.kind() == ObjectKind::Dynamic);
    let file = file
        .ok_or("not a shared library; C or C++ files go into a manifest, a .toml file with `sources = [\"heap.c\"]`")?;
    if file.architecture() != Architecture::X86_64 {
        return Err(format!("it is built for {:?}, not for x86-64", file.architecture()));
    }
    // A variable may have a function's name, as `gc_free` might. The lab's own tables are the only data that it uses.
    let is_wanted = |symbol: &object::Symbol<'_, '_>| {
        let is_table = symbol.name().is_ok_and(|name| name.starts_with("lma_port_"));
        !symbol.is_undefined() && (symbol.kind() == object::SymbolKind::Text || is_table)
    };
    Ok(file.dynamic_symbols().filter(is_wanted).filter_map(|symbol| Some(symbol.name().ok()?.into())).collect())
}

/// Whether it is an ELF file for another processor than x86-64. Only its header is read.
pub fn is_foreign(path: &Path) -> bool {
    let Ok(file) = std::fs::File::open(path).map(object::ReadCache::new) else { return false };
    match object::FileKind::parse(&file) {
        Ok(object::FileKind::Elf64) => FileHeader64::<LittleEndian>::parse(&file)
            .is_ok_and(|header| header.e_machine(LittleEndian) != object::elf::EM_X86_64),
        kind => kind == Ok(object::FileKind::Elf32),
    }
}

/// The bytes of an exported constant, before relocation.
pub fn constant(path: &Path, name: &str) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let file = object::File::parse(&bytes[..]).ok()?;
    let symbol = file.dynamic_symbols().find(|symbol| symbol.name() == Ok(name))?;
    Some(file.section_by_index(symbol.section_index()?).ok()?.data_range(symbol.address(), symbol.size()).ok()??.into())
}
