//! The processor and the kernel: what the other crates need of ELF files, symbols, mappings and `/proc`.

pub mod address_limit;
mod debug_file;
pub mod elf;
mod library;
mod mapping;
mod maps;
mod processor;
mod prototype;
mod region;
mod resident;
pub mod snapshot;
mod symbols;

pub use debug_file::debug_files;
pub use library::{Library, Module, interpose, loaded_modules, redirect};
pub use mapping::{Mapping, Zeroed};
pub use maps::{mappings, measured_mappings};
pub use processor::{prefetch, this_processor, ticks, walk_stack};
pub use prototype::{Base, Prototype, Variable};
pub use region::Region;
pub use resident::resident_parts;
pub use symbols::{SourceFrame, Symbols, demangle};

pub const PAGE: usize = 4096;
/// Tells the lab's mappings from a candidate's in `/proc`.
pub const MAPPING_NAME: &str = "lma-lab";
