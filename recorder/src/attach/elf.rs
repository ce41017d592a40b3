//! The target's modules. They are read from its memory, since an upgrade may have replaced their files.

use std::ops::Range;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::{LittleEndian as LE, Pod};

use super::target::{Area, Memory};

/// More symbols than any hash chain has, or any library with only the old kind of table.
const MOST_CANDIDATES: u64 = 1 << 16;

pub struct Module {
    pub file_name: String,
    base: u64,
    segments: Vec<ProgramHeader64<LE>>,
    tags: Vec<Dyn64<LE>>,
}

fn read<T: Pod>(memory: &Memory, address: u64, count: usize) -> Option<Vec<T>> {
    let bytes = memory.bytes(address, count.checked_mul(size_of::<T>())?).ok()?;
    // The bytes need not be aligned, so each item is copied out.
    // SAFETY: each chunk has the size of a `T`, for which any bytes are valid.
    Some(bytes.chunks_exact(size_of::<T>()).map(|it| unsafe { it.as_ptr().cast::<T>().read_unaligned() }).collect())
}

impl Module {
    /// The module that starts in this area, if one does.
    pub fn at(area: &Area, memory: &Memory) -> Option<Self> {
        if area.offset != 0 || !area.path.starts_with('/') || area.path.starts_with("/dev/") {
            return None;
        }
        let start = area.range.start;
        let header = read::<FileHeader64<LE>>(memory, start, 1)?.pop().filter(|it| it.e_ident.magic == elf::ELFMAG)?;
        let segments = read(memory, start.wrapping_add(header.e_phoff.get(LE)), header.e_phnum.get(LE).into())?;
        let file_name = area.path.rsplit('/').next()?.into();
        let mut module = Self { file_name, base: 0, segments, tags: Vec::new() };
        let first = module.segments(elf::PT_LOAD, 0).next()?;
        module.base = start.wrapping_sub(first.start);

        // A file that is only mapped as data is no module.
        let code = module.segments.iter().find(|it| it.p_type.get(LE) == elf::PT_LOAD && has(it, elf::PF_X))?;
        let address = module.base.wrapping_add(code.p_vaddr.get(LE));
        let mapped = memory.area_at(address).filter(|it| it.is_executable && it.path == area.path)?;
        if mapped.offset + (address - mapped.range.start) != code.p_offset.get(LE) {
            return None;
        }
        let dynamic = module.segments(elf::PT_DYNAMIC, 0).next()?;
        module.tags = read(memory, dynamic.start, dynamic.size_hint().0 / size_of::<Dyn64<LE>>())?;
        Some(module)
    }

    /// Where its segments of a kind are that have these flags.
    pub fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<u64>> {
        self.segments.iter().filter(move |it| it.p_type.get(LE) == kind && has(it, flags)).map(|segment| {
            let start = self.base.wrapping_add(segment.p_vaddr.get(LE));
            start..start.saturating_add(segment.p_memsz.get(LE))
        })
    }

    pub fn segment_at(&self, address: u64) -> Option<Range<u64>> {
        self.segments(elf::PT_LOAD, 0).find(|segment| segment.contains(&address))
    }

    /// Where it defines a dynamic symbol.
    pub fn symbol(&self, name: &str, memory: &Memory) -> Option<u64> {
        let (table, names) = (self.table(elf::DT_SYMTAB)?, self.table(elf::DT_STRTAB)?);
        self.candidates(name, memory)?.find_map(|index| {
            let symbol = read::<Sym64<LE>>(memory, table + index * size_of::<Sym64<LE>>() as u64, 1)?.pop()?;
            let is_named = || memory.text(names + u64::from(symbol.st_name.get(LE))).is_ok_and(|it| it == name);
            (symbol.st_shndx.get(LE) != 0 && is_named()).then(|| self.base.wrapping_add(symbol.st_value.get(LE)))
        })
    }

    /// The indices among which `name` must be.
    fn candidates(&self, name: &str, memory: &Memory) -> Option<Range<u64>> {
        let half = |table: u64, index: u64| memory.array(table + 4 * index).map(u32::from_le_bytes).map(u64::from).ok();
        let Some(table) = self.table(elf::DT_GNU_HASH) else {
            return Some(0..half(self.table(elf::DT_HASH)?, 1)?.min(MOST_CANDIDATES));
        };
        let (bucket_count, first_hashed, buckets) = (half(table, 0)?, half(table, 1)?, 4 + 2 * half(table, 2)?);
        let first = half(table, buckets + u64::from(elf::gnu_hash(name.as_bytes())).checked_rem(bucket_count)?)?;
        let chain = buckets + bucket_count + first.checked_sub(first_hashed)?;
        let length = (0..MOST_CANDIDATES).find(|index| half(table, chain + index).is_none_or(|hash| hash & 1 == 1))?;
        Some(first..first + length + 1)
    }

    fn table(&self, tag: u32) -> Option<u64> {
        let address = self.tags.iter().find(|it| it.d_tag.get(LE) == tag.into())?.d_val.get(LE);
        // The dynamic linker has added the base, unless the dynamic segment is read-only.
        let is_inside = |&address: &u64| self.segment_at(address).is_some() && address <= i64::MAX as u64;
        [address, self.base.wrapping_add(address)].into_iter().find(is_inside)
    }
}

fn has(segment: &ProgramHeader64<LE>, flags: u32) -> bool {
    segment.p_flags.get(LE) & flags == flags
}
