//! Finds a collector's table: in its own library, or in the adapter that the lab has for its interface.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use lma_port::collector::{Collector, OVERLAPPING, RUNTIME_TABLE, Runtime, TABLE, THREADS};
use lma_sys::{Library, elf};

use crate::{Api, Candidate, Promises};

type Find = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
/// Looks up the functions that it needs, and gives the name of one that is missing, or null.
type Link = unsafe extern "C" fn(Find, *mut c_void) -> *const c_char;

unsafe extern "C" {
    safe static lma_boehm_table: Collector;
    safe static lma_lua_table: Collector;
    safe static lma_boehm_runtime: Runtime;
    safe static lma_lua_runtime: Runtime;
    safe static lma_python_table: Collector;
    safe static lma_python_runtime: Runtime;
    fn lma_python_link(find: Find, library: *mut c_void) -> *const c_char;
    fn lma_boehm_link(find: Find, library: *mut c_void) -> *const c_char;
    fn lma_lua_link(find: Find, library: *mut c_void) -> *const c_char;
}

struct Adapter {
    table: &'static Collector,
    runtime: &'static Runtime,
    link: Link,
    source: &'static str,
}

fn adapter(api: Api) -> Option<Adapter> {
    match api {
        Api::Boehm => Some(Adapter {
            table: &lma_boehm_table,
            runtime: &lma_boehm_runtime,
            link: lma_boehm_link,
            source: concat!(
                include_str!("../collectors/boehm/library.h"),
                include_str!("../collectors/boehm/kinds.h"),
                include_str!("../collectors/boehm/detours.h"),
                include_str!("../collectors/boehm/port.c")
            ),
        }),
        Api::Lua => Some(Adapter {
            table: &lma_lua_table,
            runtime: &lma_lua_runtime,
            link: lma_lua_link,
            source: concat!(
                include_str!("../collectors/lua/library.h"),
                include_str!("../collectors/lua/memory.h"),
                include_str!("../collectors/lua/code.h"),
                include_str!("../collectors/lua/detours.h"),
                include_str!("../collectors/lua/objects.h"),
                include_str!("../collectors/lua/edges.h"),
                include_str!("../collectors/lua/port.c")
            ),
        }),
        Api::Python => Some(Adapter {
            table: &lma_python_table,
            runtime: &lma_python_runtime,
            link: lma_python_link,
            source: concat!(include_str!("../collectors/python/code.h"), include_str!("../collectors/python/port.c")),
        }),
        _ => None,
    }
}

/// What the table declares, read without running the library. `None` for an allocator whose caller frees.
pub fn promises(api: Api, library: &Path) -> Result<Option<Promises>, String> {
    if let Some(Adapter { table, .. }) = adapter(api) {
        let lacks_threads = api == Api::Boehm && !elf::exports(library)?.contains("GC_allow_register_threads");
        let lacking = if lacks_threads { THREADS | OVERLAPPING } else { 0 };
        return Ok(Some(Promises::declared(table.capabilities & !lacking, table.cycles)));
    }
    if api != Api::Collector {
        return Ok(None);
    }
    let table = elf::constant(library, TABLE).unwrap_or_default();
    match table.as_chunks().0.first_chunk().map(|words| words.map(u32::from_le_bytes)) {
        Some([lma_port::VERSION, capabilities, cycles]) => Ok(Some(Promises::declared(capabilities, cycles))),
        _ => Err(format!("{TABLE} must be a constant with abi_version {}", lma_port::VERSION)),
    }
}

/// The options that a collector reads from the environment, and that a search varies without being asked.
pub fn options(api: Api) -> BTreeMap<String, Vec<String>> {
    let options: &[(&str, &[&str])] = match api {
        Api::Boehm => &[("GC_MARKERS", &["2", "4"]), ("LMA_BOEHM_DIRTY_PAGES", &["protected"])],
        _ => &[],
    };
    options.iter().map(|&(name, values)| (name.into(), values.iter().map(|&it| it.into()).collect())).collect()
}

unsafe extern "C" fn find(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: an adapter passes on the library that it was given, and a string literal.
    unsafe { (*library.cast::<Library>()).symbol(&CStr::from_ptr(name).to_string_lossy()).unwrap_or_default() }
}

impl Candidate {
    /// The tables of a collector that is loaded as `library`.
    pub fn collector_table(&self, library: &mut Library) -> Result<(&'static Collector, &'static Runtime), String> {
        let Some(Adapter { table, runtime, link, .. }) = adapter(self.api) else {
            // SAFETY: those are the types that the header gives the symbols.
            let (table, runtime) = unsafe { (library.required(TABLE)?, library.symbol::<&Runtime>(RUNTIME_TABLE)) };
            return match runtime.unwrap_or(&Runtime::EMPTY) {
                runtime if runtime.abi_version == lma_port::VERSION => Ok((table, runtime)),
                _ => Err(format!("{RUNTIME_TABLE} must have abi_version {}", lma_port::VERSION)),
            };
        };
        // SAFETY: the library outlives the call, and the result is null or a string literal.
        match unsafe { link(find, std::ptr::from_mut(library).cast()).as_ref().map(|name| CStr::from_ptr(name)) } {
            Some(missing) => Err(format!("{} does not define {}", self.library.display(), missing.to_string_lossy())),
            None => Ok((table, runtime)),
        }
    }

    /// The same for a reproducer: C that defines `collector_table(find)` and `runtime_table(find)`, where `find` looks a symbol up.
    pub fn adapter_in_c(&self) -> Option<String> {
        let (api, _) = (self.api, self.contract.collector.as_ref()?);
        let table = match adapter(api) {
            Some(Adapter { source, .. }) => format!(
                "{}{source}\nstatic void *find_with(void *find, const char *name) {{ return ((void *(*)(const char *))find)(name); }}\n\
                 #define collector_table(find) (lma_{api}_link(find_with, find) ? NULL : &lma_{api}_table)\n\
                 #define runtime_table(find) &lma_{api}_runtime\n",
                include_str!("../collectors/link.h")
            ),
            None => format!(
                "#define collector_table(find) find(\"{TABLE}\")\n#define runtime_table(find) find(\"{RUNTIME_TABLE}\")\n"
            ),
        };
        let lines = lma_port::C_HEADER.split_inclusive('\n').chain(table.split_inclusive('\n'));
        Some(lines.filter(|line| !line.starts_with("#include \"")).collect())
    }
}
