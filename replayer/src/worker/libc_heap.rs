//! Lets the C and C++ libraries allocate from a candidate that replaces `malloc`, as they would if it were preloaded.
//!
//! Such a candidate may free what `strdup` or `getline` gave it. Only calls that the candidate has caused go to it:
//! what the libraries allocate for the lab, such as for a new thread, is no part of the trace.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use lma_candidate::Candidate;
use lma_sys::elf;

type Address = *mut c_void;

/// The addresses of the executable, and of the libraries that were there before any candidate.
static MODULES: OnceLock<Vec<Range<usize>>> = OnceLock::new();
static CANDIDATE: OnceLock<Candidate> = OnceLock::new();
static HAS_STOPPED: AtomicBool = AtomicBool::new(false);
/// For each block that was allocated through here: whether it is the candidate's.
static OWNERS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());

/// Redirects the allocations of the system's libraries. The spawner does this once, and its workers inherit it.
pub fn intercept() -> io::Result<()> {
    if MODULES.get().is_none() {
        let modules = lma_sys::loaded_modules();
        MODULES.get_or_init(|| modules.iter().map(|module| module.addresses.clone()).collect());
        for module in &modules[1..] {
            let imports = elf::imports(&module.path, |name| replacement(name).is_some());
            // SAFETY: the imports are that module's, and the replacements have the types of their namesakes.
            unsafe { lma_sys::redirect(module.base, &imports, replacement)? };
        }
    }
    Ok(())
}

/// A worker calls this before it opens the candidate, whose constructors may allocate.
pub fn serve_from(candidate: &Candidate) {
    if MODULES.get().is_some() {
        CANDIDATE.get_or_init(|| candidate.clone());
    }
}

/// For a candidate that is about to be unloaded. Says whether the libraries have freed all of its blocks.
pub fn stop_serving() -> bool {
    HAS_STOPPED.store(true, Relaxed);
    !OWNERS.lock().expect("a panic ends the worker").values().any(|&is_candidates| is_candidates)
}

fn replacement(name: &str) -> Option<*const ()> {
    Some(match name {
        "malloc" => malloc as _,
        "calloc" => calloc as _,
        "realloc" => realloc as _,
        "aligned_alloc" => aligned_alloc as _,
        "memalign" => memalign as _,
        "posix_memalign" => posix_memalign as _,
        "free" => free as _,
        _ => return None,
    })
}

/// Whether the nearest caller outside the system's libraries is the candidate, or a library that came with it.
fn is_for_candidate() -> bool {
    let Some(modules) = MODULES.get().filter(|_| CANDIDATE.get().is_some() && !HAS_STOPPED.load(Relaxed)) else {
        return false;
    };
    let (mut has_left_lab, mut is_foreign) = (false, false);
    lma_sys::walk_stack(|address| {
        let module = modules.iter().position(|module| module.contains(&address));
        is_foreign = module.is_none() && address != 0;
        has_left_lab |= module != Some(0);
        if is_foreign || has_left_lab && module == Some(0) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    is_foreign
}

/// The function of this name that is to serve a call about `block`, which may be null, and whether it is the candidate's.
fn choose<F: Copy>(name: &str, found: &OnceLock<Option<F>>, system: F, block: Address) -> (F, bool) {
    let owner = OWNERS.lock().expect("a panic ends the worker").remove(&block.addr());
    // SAFETY: `F` is the type of C's function with this name, and the worker keeps the library open.
    let look_up = || unsafe {
        let mut library = CANDIDATE.get()?.open().ok()?;
        (library.symbol(name), library.close()).0
    };
    let is_idle = name == "free" && block.is_null();
    match owner.unwrap_or_else(|| !is_idle && is_for_candidate()).then(|| *found.get_or_init(look_up)).flatten() {
        Some(function) => {
            super::shared().serves_libc.store(1, Relaxed);
            (function, true)
        }
        None => (system, false),
    }
}

/// Defines a function that passes its call on. `$old` is the block that it is given, and `$new` the one that is live
/// afterwards.
macro_rules! routed {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty, $old:expr, |$value:ident| $new:expr) => {
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            static FOUND: OnceLock<Option<unsafe extern "C" fn($($type),*) -> $result>> = OnceLock::new();
            let (function, is_candidates) = choose(stringify!($name), &FOUND, libc::$name, $old);
            // SAFETY: the arguments are the caller's own, for this very function.
            let $value = unsafe { function($($argument),*) };
            let new: Address = $new;
            if !new.is_null() {
                OWNERS.lock().expect("a panic ends the worker").insert(new.addr(), is_candidates);
            }
            $value
        }
    };
}

const NONE: Address = std::ptr::null_mut();

routed!(malloc(size: usize) -> Address, NONE, |block| block);
routed!(calloc(count: usize, size: usize) -> Address, NONE, |block| block);
routed!(realloc(old: Address, size: usize) -> Address, old, |block| if block.is_null() && size > 0 { old } else { block });
routed!(aligned_alloc(align: usize, size: usize) -> Address, NONE, |block| block);
routed!(memalign(align: usize, size: usize) -> Address, NONE, |block| block);
routed!(posix_memalign(out: *mut Address, align: usize, size: usize) -> c_int, NONE, |status| {
    // SAFETY: a call that succeeded has stored a block there.
    if status == 0 { unsafe { *out } } else { NONE }
});
routed!(free(block: Address) -> (), block, |nothing| NONE);
