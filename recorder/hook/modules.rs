//! The loaded modules and their dynamic symbols.
//!
//! dlsym would not do: it allocates, and it replaces the error that dlerror has yet to report.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;

use crate::protocol::PAGE;
use crate::sys;
use crate::text::CText;

/// The start of `dl_phdr_info`. It is only valid while the module stays loaded.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Module {
    pub base: usize,
    pub path: CText,
    segments: *const Segment,
    segment_count: u16,
    /// How many modules the process had loaded when this was read, with those that have been unloaded.
    pub loads: u64,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_bytes: usize,
    memory_bytes: usize,
    align: usize,
}

#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    pub value: usize,
    size: usize,
}

#[repr(C)]
pub struct Relocation {
    pub offset: usize,
    pub kind: u32,
    pub symbol: u32,
    addend: isize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Region {
    pub start: usize,
    pub bytes: usize,
    pub protection: usize,
}

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const STT_GNU_IFUNC: u8 = 10;
const HIDDEN_VERSION: u16 = 0x8000;

unsafe extern "C" {
    fn dl_iterate_phdr(visit: extern "C" fn(&Module, usize, *mut c_void) -> c_int, context: *mut c_void) -> c_int;
}

/// Visits the modules in the order in which symbols are searched for.
pub fn for_each(mut visit: impl FnMut(&Module)) {
    extern "C" fn enter(module: &Module, _: usize, context: *mut c_void) -> c_int {
        // SAFETY: the context is the `visit` below, which outlives the walk.
        unsafe { (*context.cast::<&mut dyn FnMut(&Module)>())(module) };
        0
    }
    let mut visit: &mut dyn FnMut(&Module) = &mut visit;
    // SAFETY: `enter` has the signature that it expects.
    unsafe { dl_iterate_phdr(enter, (&raw mut visit).cast()) };
}

pub fn find(accept: impl Fn(&Module) -> bool) -> Option<Module> {
    let mut found = None;
    for_each(|module| found = found.or_else(|| accept(module).then_some(*module)));
    found
}

pub fn containing(address: usize) -> Option<Module> {
    find(|module| module.contains(address))
}

/// The address of the first definition of `name`.
pub fn lookup(name: &CStr) -> Option<usize> {
    find(|module| module.defines(name))?.symbols()?.address_of(name)
}

impl Module {
    pub fn is_hook(&self) -> bool {
        static IN_HOOK: u8 = 1;
        self.contains(&raw const IN_HOOK as usize)
    }

    pub fn is_glibc(&self) -> bool {
        self.file_name().starts_with(b"libc.so.")
    }

    pub fn is_libpthread(&self) -> bool {
        self.file_name().starts_with(b"libpthread.so.")
    }

    pub fn is_cxx_runtime(&self) -> bool {
        self.file_name().starts_with(b"libstdc++") || self.file_name().starts_with(b"libc++")
    }

    pub fn defines(&self, name: &CStr) -> bool {
        self.symbols().is_some_and(|symbols| symbols.definition(name).is_some())
    }

    pub fn contains(&self, address: usize) -> bool {
        self.loaded_segment(address).is_some()
    }

    /// The pages around `address` that have one protection once the module is relocated.
    pub fn region(&self, address: usize) -> Option<Region> {
        let bounds = |segment: &Segment| {
            let start = self.base.wrapping_add(segment.address);
            (start / PAGE * PAGE, start + segment.memory_bytes)
        };
        let sealed = self.segments().iter().filter(|segment| segment.kind == PT_GNU_RELRO).map(bounds);
        if let Some((start, end)) =
            sealed.map(|(start, end)| (start, end / PAGE * PAGE)).find(|it| (it.0..it.1).contains(&address))
        {
            return Some(Region { start, bytes: end - start, protection: sys::READ });
        }
        let segment = self.loaded_segment(address)?;
        let granted = |flag: u32, protection| if segment.flags & flag != 0 { protection } else { 0 };
        let protection = granted(4, sys::READ) | granted(2, sys::WRITE) | granted(1, sys::EXECUTE);
        let (start, end) = bounds(segment);
        Some(Region { start, bytes: end - start, protection })
    }

    pub fn symbols(&self) -> Option<Symbols> {
        Some(Symbols {
            base: self.base,
            table: self.table(DT_SYMTAB)?,
            names: self.table(DT_STRTAB)?,
            versions: self.table(DT_VERSYM),
            gnu_hash: self.table(DT_GNU_HASH),
            old_hash: self.table(DT_HASH),
        })
    }

    /// Leaves out the relative ones at the start, which are most of a large library's and name no symbol.
    pub fn relocations(&self) -> impl Iterator<Item = &Relocation> {
        let table = |start, bytes| match self.table(start).zip(self.dynamic(bytes)) {
            // SAFETY: the dynamic linker has read the same table.
            Some((start, bytes)) => unsafe { slice::from_raw_parts(start, bytes / size_of::<Relocation>()) },
            None => &[],
        };
        let relative = self.dynamic(DT_RELACOUNT).unwrap_or(0);
        table(DT_RELA, DT_RELASZ).iter().skip(relative).chain(table(DT_JMPREL, DT_PLTRELSZ))
    }

    fn file_name(&self) -> &[u8] {
        self.path.bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    fn segments(&self) -> &[Segment] {
        // SAFETY: these are the module's program headers.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    fn loaded_segment(&self, address: usize) -> Option<&Segment> {
        let offset = address.wrapping_sub(self.base);
        self.segments().iter().find(|it| it.kind == PT_LOAD && offset.wrapping_sub(it.address) < it.memory_bytes)
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        let segment = self.segments().iter().find(|segment| segment.kind == PT_DYNAMIC)?;
        let start = self.base.wrapping_add(segment.address) as *const [usize; 2];
        // SAFETY: the segment is loaded, and is an array of tags with their values.
        let entries = unsafe { slice::from_raw_parts(start, segment.memory_bytes / size_of::<[usize; 2]>()) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // The dynamic linker has added the base, unless the dynamic segment is read-only.
        let address = self.dynamic(tag)?;
        Some(if self.contains(address) { address } else { self.base.wrapping_add(address) } as *const T)
    }
}

/// A module's dynamic symbol table.
pub struct Symbols {
    base: usize,
    table: *const Symbol,
    names: *const c_char,
    versions: Option<*const u16>,
    gnu_hash: Option<*const u32>,
    old_hash: Option<*const u32>,
}

impl Symbols {
    /// The function that the default version of `name` stands for.
    pub fn address_of(&self, name: &CStr) -> Option<usize> {
        let symbol = self.definition(name)?;
        let address = self.base.wrapping_add(symbol.value);
        if symbol.is_indirect() {
            // SAFETY: an indirect symbol is a function that returns the address.
            return Some(unsafe { core::mem::transmute::<usize, extern "C" fn() -> usize>(address) }());
        }
        Some(address)
    }

    /// The symbol's default version, or else an old one, because glibc's debugging allocator has only old versions.
    pub fn definition(&self, name: &CStr) -> Option<&Symbol> {
        // SAFETY: the indices come from the module's own hash table.
        unsafe {
            let defines = |&index: &usize| (*self.table.add(index)).section != 0 && self.name(index) == name;
            let is_old = |&index: &usize| self.versions.is_some_and(|it| *it.add(index) & HIDDEN_VERSION != 0);
            self.candidates(name).filter(defines).min_by_key(is_old).map(|index| &*self.table.add(index))
        }
    }

    /// # Safety
    /// `index` must be that of a symbol of this module.
    pub unsafe fn name(&self, index: usize) -> &CStr {
        // SAFETY: a symbol's name is an offset into the string table.
        unsafe { CStr::from_ptr(self.names.add((*self.table.add(index)).name as usize)) }
    }

    /// The indices of the symbols in the hash bucket of `name`.
    fn candidates(&self, name: &CStr) -> core::ops::Range<usize> {
        // SAFETY: it reads the hash tables as the ELF and GNU formats lay them out.
        unsafe {
            let Some(header) = self.gnu_hash else {
                return 0..self.old_hash.map_or(0, |header| *header.add(1) as usize);
            };
            let [bucket_count, first_hashed, bloom_words] = header.cast::<[u32; 3]>().read().map(|word| word as usize);
            let buckets = header.add(4 + 2 * bloom_words);
            let hash =
                name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
            let first = (hash as usize).checked_rem(bucket_count).map_or(0, |bucket| *buckets.add(bucket) as usize);
            if first == 0 {
                return 0..0;
            }
            let mut last = first;
            while *buckets.add(bucket_count + last - first_hashed) & 1 == 0 {
                last += 1;
            }
            first..last + 1
        }
    }
}

impl Symbol {
    pub fn is_indirect(&self) -> bool {
        self.info & 0xf == STT_GNU_IFUNC
    }
}
