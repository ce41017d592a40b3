//! Finds a collector's table: in its own library, or in the adapter that the lab has for its interface.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use lma_port::collector::{Collector, TABLE};

use crate::Candidate;
use crate::candidate::{Api, Promises, elf};
use crate::heap::{Library, one_file};

type Find = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
/// Looks up the functions that it needs, and gives the name of one that is missing, or null.
type Link = unsafe extern "C" fn(Find, *mut c_void) -> *const c_char;

unsafe extern "C" {
    safe static lma_boehm_table: Collector;
    safe static lma_lua_table: Collector;
    fn lma_boehm_link(find: Find, library: *mut c_void) -> *const c_char;
    fn lma_lua_link(find: Find, library: *mut c_void) -> *const c_char;
}

struct Adapter {
    table: &'static Collector,
    link: Link,
    source: &'static str,
}

fn adapter(api: Api) -> Option<Adapter> {
    match api {
        Api::Boehm => {
            Some(Adapter { table: &lma_boehm_table, link: lma_boehm_link, source: include_str!("c/boehm.c") })
        }
        Api::Lua => Some(Adapter {
            table: &lma_lua_table,
            link: lma_lua_link,
            source: concat!(include_str!("c/lua_library.h"), include_str!("c/lua.c")),
        }),
        _ => None,
    }
}

/// What the table declares, read without running the library. `None` for an allocator whose caller frees.
pub fn promises(api: Api, library: &Path) -> Result<Option<Promises>, String> {
    if let Some(Adapter { table, .. }) = adapter(api) {
        return Ok(Some(Promises::declared(table.capabilities, table.cycles)));
    }
    if api != Api::Collector {
        return Ok(None);
    }
    match elf::first_words(library, TABLE) {
        Some([lma_port::VERSION, capabilities, cycles]) => Ok(Some(Promises::declared(capabilities, cycles))),
        _ => Err(format!("{TABLE} must be a constant with abi_version {}", lma_port::VERSION)),
    }
}

unsafe extern "C" fn find(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: an adapter passes on the library that `bind` gave it, and a string literal.
    unsafe { (*library.cast::<Library>()).symbol(&CStr::from_ptr(name).to_string_lossy()).unwrap_or_default() }
}

/// Also gives the symbols in use.
pub fn bind(candidate: &Candidate) -> Result<(&'static Collector, Vec<String>), String> {
    let mut library = Library::of(candidate)?;
    let Some(Adapter { table, link, .. }) = adapter(candidate.api) else {
        // SAFETY: that is the type that the header gives the symbol.
        return Ok((unsafe { library.required(TABLE)? }, library.used));
    };
    // SAFETY: the library outlives the call, and the result is null or a string literal.
    match unsafe { link(find, (&raw mut library).cast()).as_ref().map(|name| CStr::from_ptr(name)) } {
        Some(missing) => Err(format!("{} does not define {}", candidate.library.display(), missing.to_string_lossy())),
        None => Ok((table, library.used)),
    }
}

/// The same as C for a reproducer: it defines `collector_table`, by way of the harness's `own_symbol`.
pub fn binding_in_c(api: Api) -> String {
    let (adapter, choice) = match adapter(api) {
        Some(adapter) => (adapter.source, format!("#define LINK lma_{api}_link\n#define TABLE lma_{api}_table\n")),
        None => ("", String::new()),
    };
    one_file(&[lma_port::C_HEADER, include_str!("c/link.h"), adapter, &choice, include_str!("c/standalone.c")])
}
