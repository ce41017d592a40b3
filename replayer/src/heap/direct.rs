//! The static binding: the timed loop and an adapter as one C file, in which every call names its function.

use std::fmt::Write;
use std::path::Path;

use super::library::Library;
use super::standalone::{adapter, one_file};
use super::{Heap, OnBreach, on_breach, port};
use crate::candidate::{Api, Candidate};

const OPTIONAL_FUNCTIONS: [&str; 5] = ["calloc", "realloc", "aligned_alloc", "posix_memalign", "memalign"];

/// `defines` tells which symbols the candidate has.
pub fn source(candidate: &Candidate, defines: impl Fn(&str) -> bool) -> String {
    // In octal, so that no prefix can end the string.
    let prefix: String = candidate.prefix.bytes().map(|byte| format!("\\{byte:03o}")).collect();
    let mut text = format!(
        "#define LMA_STATIC\n#define PREFIX \"{prefix}\"\n#define MIN_ALIGN {}\n#define STRATEGY {}\n",
        candidate.contract.min_align.unwrap_or(0),
        candidate.strategy as u8
    );
    for name in OPTIONAL_FUNCTIONS.into_iter().chain(port::EXTENSIONS) {
        let has = defines(&format!("{}{name}", candidate.prefix));
        writeln!(text, "#define HAS_{name} {}", u8::from(has)).expect("writing to a string cannot fail");
    }
    one_file(&[&text, &adapter(candidate.api), include_str!("c/driver.c")])
}

/// Takes the table of a library that was built from [`source`]. Its candidate has been bound as `dynamic`.
pub fn bind(driver: &Path, api: Api, dynamic: Heap) -> Result<Heap, String> {
    let mut library = Library::open(driver)?;
    // SAFETY: this is the function's type in `c/driver.c`.
    let heap = unsafe { library.required::<unsafe extern "C" fn(OnBreach) -> Heap>("lma_static_heap")?(on_breach) };
    if api == Api::Malloc && !std::ptr::fn_addr_eq(heap.malloc, dynamic.malloc) {
        return Err("the static binding was linked to another library's malloc".into());
    }
    Ok(Heap { usable_size: dynamic.usable_size, maintain: dynamic.maintain, ..heap })
}
