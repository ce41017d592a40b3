//! Reads what a library exports and imports, without running it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::path::Path;

use object::elf::FileHeader64;
use object::read::elf::{ElfFile64, FileHeader, Sym};
use object::{
    Architecture, LittleEndian, Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache,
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
    let Ok(file) = std::fs::File::open(path).map(ReadCache::new) else { return Vec::new() };
    let Ok(file) = ElfFile64::parse(&file) else { return Vec::new() };
    let wanted: BTreeMap<_, _> = dynamic_symbols(&file, is_wanted).map(|it| (it.index, it)).collect();
    let import = |(offset, relocation): (u64, object::Relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let Symbol { name, is_defined, .. } = wanted.get(&index.0)?;
        Some(Import { name: (*name).into(), offset: offset as usize, is_defined: *is_defined })
    };
    file.dynamic_relocations().into_iter().flatten().filter_map(import).collect()
}

struct Symbol<'a> {
    index: usize,
    name: &'a str,
    is_defined: bool,
}

/// It reads all names at once. One by one, each would take two system calls, and every worker's start depends on this.
fn dynamic_symbols<'a>(
    file: &ElfFile64<'a, LittleEndian, &'a ReadCache<std::fs::File>>,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Symbol<'a>> {
    let table = file.elf_dynamic_symbol_table();
    let names = file.section_by_index(table.string_section()).and_then(|names| names.data()).unwrap_or_default();
    table.symbols().iter().enumerate().filter_map(move |(index, symbol)| {
        let name =
            CStr::from_bytes_until_nul(names.get(symbol.st_name(LittleEndian) as usize..)?).ok()?.to_str().ok()?;
        is_wanted(name).then_some(Symbol { index, name, is_defined: !symbol.is_undefined(LittleEndian) })
    })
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
    let Ok(file) = std::fs::File::open(path).map(ReadCache::new) else { return Vec::new() };
    let Ok(file) = ElfFile64::parse(&file) else { return Vec::new() };
    let Some(table) = file.section_by_name(".dynsym").map(|table| table.address()) else { return Vec::new() };
    let is_beside_code = file.segments().any(|segment| {
        let is_code = matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0);
        is_code && (segment.address()..segment.address() + segment.size()).contains(&table)
    });
    let definition = |Symbol { index, name, .. }| Definition {
        name: name.into(),
        offset: table as usize + index * size_of::<libc::Elf64_Sym>(),
        is_beside_code,
    };
    dynamic_symbols(&file, is_wanted).filter(|symbol| symbol.is_defined).map(definition).collect()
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
    let Ok(file) = std::fs::File::open(path).map(ReadCache::new) else { return false };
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
