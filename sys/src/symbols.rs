//! Names the function, file and line at an address of a library.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use cpp_demangle::DemangleOptions;
use gimli::{Dwarf, EndianArcSlice, LittleEndian};
use object::{CompressionFormat, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

use crate::Prototype;
use crate::debug_file::read_debug_file;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFrame {
    /// Demangled, without parameters.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The line on which the function is defined.
    pub first_line: Option<u32>,
}

pub struct Symbols {
    debug_info: Option<addr2line::Context<EndianArcSlice<LittleEndian>>>,
    /// Sorted, and with their sizes, or a function that was stripped would get the name of the one before it.
    functions: Vec<(Range<u64>, String)>,
    /// Each segment's bytes in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
}

impl Symbols {
    /// `None` for a file that cannot be read as ELF.
    pub fn open(path: &Path) -> Option<Self> {
        Self::parse(&std::fs::read(path).ok()?, path, true)
    }

    /// Takes the contents of a file. `path` is only used to find its separate debug file.
    ///
    /// Unless it is `with_lines`, only functions that were not inlined are known, which is far quicker to load.
    pub fn parse(bytes: &[u8], path: &Path, with_lines: bool) -> Option<Self> {
        let file = object::File::parse(bytes).ok()?;
        let debug_bytes = if file.has_debug_symbols() { None } else { read_debug_file(&file, path) };
        let debug_file = debug_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
        let range = |(start, length): (u64, u64)| start..start.saturating_add(length);
        let section = |id: gimli::SectionId| {
            // These say where variables are, and are among the largest.
            let is_needed = !matches!(id, gimli::SectionId::DebugLoc | gimli::SectionId::DebugLocLists);
            let data = debug_file
                .as_ref()
                .unwrap_or(&file)
                .section_by_name(id.name())
                .filter(|_| is_needed)
                .and_then(|section| unpack(&section));
            gimli::Result::Ok(EndianArcSlice::new(data.unwrap_or_default().into(), LittleEndian))
        };
        // Of several names for one function, an exported one without leading underscores is preferred.
        let symbols = file.dynamic_symbols().chain(file.symbols()).chain(debug_file.iter().flat_map(|it| it.symbols()));
        let mut functions: Vec<(Range<u64>, String)> = symbols
            .filter(|it| it.kind() == SymbolKind::Text && it.size() > 0)
            .filter_map(|it| Some((range((it.address(), it.size())), it.name().ok()?.into())))
            .collect();
        functions.sort_by_key(|(range, name)| (range.start, name.starts_with("__")));
        functions.dedup_by_key(|function| function.0.start);
        Some(Self {
            debug_info: with_lines
                .then(|| Dwarf::load(section).and_then(addr2line::Context::from_dwarf).ok())
                .flatten(),
            functions,
            segments: file.segments().map(|segment| (range(segment.file_range()), segment.address())).collect(),
        })
    }

    /// The address, as the file's symbols count it, of the byte at this offset in the file.
    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        let (bytes, address) = self.segments.iter().find(|segment| segment.0.contains(&file_offset))?;
        Some(address + (file_offset - bytes.start))
    }

    /// That of the function at this address.
    pub fn prototype(&self, address: u64) -> Option<Prototype> {
        let debug_info = self.debug_info.as_ref()?;
        let mut frames = debug_info.find_frames(address).skip_all_loads().ok()?;
        let outermost = std::iter::from_fn(|| frames.next().ok()?).last()?;
        Prototype::of(debug_info.find_dwarf_and_unit(address).skip_all_loads()?, outermost.dw_die_offset?)
    }

    /// The inlined functions at this address, innermost first, and then the one that holds them. Never empty.
    pub fn frames(&self, address: u64) -> Vec<SourceFrame> {
        let mut found = self.debug_info.as_ref().and_then(|it| it.find_frames(address).skip_all_loads().ok());
        let unit = self.debug_info.as_ref().and_then(|it| it.find_dwarf_and_unit(address).skip_all_loads());
        let found = std::iter::from_fn(|| found.as_mut()?.next().ok()?).map(|frame| SourceFrame {
            function: frame.function.and_then(|name| Some(demangle(&name.raw_name().ok()?))),
            file: frame.location.as_ref().and_then(|place| place.file).map(str::to_owned),
            line: frame.location.and_then(|place| place.line),
            first_line: unit.zip(frame.dw_die_offset).and_then(|(unit, entry)| first_line(unit.unit, entry)),
        });
        let mut frames: Vec<_> = found.collect();
        let outermost = frames.pop().unwrap_or_default();
        let symbol = self.functions[..self.functions.partition_point(|function| function.0.start <= address)].last();
        let symbol = symbol.filter(|function| function.0.contains(&address));
        let function = symbol.map(|symbol| demangle(&symbol.1)).or(outermost.function);
        frames.push(SourceFrame { function, ..outermost });
        frames
    }
}

/// Distributions compress the sections of their debug files.
fn unpack<'a>(section: &object::Section<'a, '_>) -> Option<Cow<'a, [u8]>> {
    let packed = section.compressed_data().ok()?;
    let decoder: Box<dyn Read> = match packed.format {
        CompressionFormat::None => return Some(packed.data.into()),
        CompressionFormat::Zstandard => Box::new(zstd::Decoder::new(packed.data).ok()?),
        _ => Box::new(flate2::bufread::ZlibDecoder::new(packed.data)),
    };
    let mut bytes = Vec::new();
    decoder.take(packed.uncompressed_size).read_to_end(&mut bytes).ok().map(|_| bytes.into())
}

/// The entry of an inlined copy or of a definition may leave the line to the entry that it refers to.
fn first_line(unit: &gimli::Unit<EndianArcSlice<LittleEndian>>, entry: gimli::UnitOffset) -> Option<u32> {
    let value = |entry, name| unit.entry(entry).ok()?.attr_value(name).ok()?;
    let origin =
        |&entry: &_| match value(entry, gimli::DW_AT_abstract_origin).or(value(entry, gimli::DW_AT_specification)) {
            Some(gimli::AttributeValue::UnitRef(origin)) => Some(origin),
            _ => None,
        };
    // The limit ends a circle in a damaged file.
    let line =
        std::iter::successors(Some(entry), origin).take(8).find_map(|entry| value(entry, gimli::DW_AT_decl_line));
    line?.udata_value()?.try_into().ok()
}

/// Without parameters.
pub fn demangle(symbol: &str) -> String {
    // Compilers add such endings as `.cold` and `.part.0`.
    let name = symbol.split('.').next().unwrap_or(symbol);
    let brief = DemangleOptions::new().no_params().no_return_type();
    let as_cxx = || cpp_demangle::Symbol::new(name).ok().filter(|_| name.starts_with("_Z"))?.demangle(&brief).ok();
    let as_rust = rustc_demangle::try_demangle(symbol).map(|name| format!("{name:#}"));
    as_rust.ok().or_else(as_cxx).unwrap_or_else(|| name.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_as_in_the_source() {
        let names = ["unlink.part.0", "_ZN4pool4Heap4freeEPv.cold", "_ZN4heap4free17h0123456789abcdefE", "i"];
        assert_eq!(names.map(super::demangle), ["unlink", "pool::Heap::free", "heap::free", "i"]);
    }
}
