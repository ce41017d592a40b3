//! Declares entry points, and binds each to the function that the program would call without the hook.

use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Acquire, Ordering::Relaxed};

use crate::entry::{self, Entry, Group};
use crate::modules::{self, Module};
use crate::plan::Header;
use crate::{link, redirect};

/// Declares a group of entry points, with `|` between names that share a body. The first parameter is the real function.
///
/// Each also gets a module of its own name, which holds its `ENTRY` and that `real` function.
macro_rules! entry_points {
    ($group:ident, #[$linkage:meta] $(fn $($name:ident)|+ ($($parameter:tt)*) -> $result:ty $body:block)*) => {
        $(entry_points!(@each $group, $linkage, $($name)+, ($($parameter)*) -> $result $body);)*
    };
    (@each $group:ident, $linkage:meta, $($name:ident)+, $parameters:tt -> $result:ty $body:block) => {
        $(entry_points!(@one $group, $linkage, $name $parameters -> $result $body);)+
    };
    (@one $group:ident, $linkage:meta, $name:ident($real:pat $(, $argument:ident: $type:ty)*) -> $result:ty $body:block) => {
        #[allow(non_snake_case, unused_imports)]
        pub mod $name {
            use super::*;
            use $crate::entry::{Entry, Group};

            const NAME: &core::ffi::CStr = $crate::text::until_zero(concat!(stringify!($name), "\0").as_bytes());
            #[used]
            #[unsafe(link_section = "lma_entries")]
            pub static ENTRY: Entry = Entry::new(NAME, Group::$group, super::$name as *const ());

            #[inline(always)]
            pub fn real($($argument: $type),*) -> $result {
                type Real = extern "C" fn($($type),*) -> $result;
                // SAFETY: the real function has the same signature as its wrapper.
                unsafe { core::mem::transmute::<usize, Real>($crate::bind::real(&ENTRY))($($argument),*) }
            }
        }

        #[$linkage]
        #[allow(non_snake_case)]
        pub(crate) extern "C" fn $name($($argument: $type),*) -> $result {
            let $real = $name::real;
            $body
        }
    };
}

/// What jemalloc, tcmalloc and mimalloc are known by.
const OWN_NAMES: [&core::ffi::CStr; 3] = [c"mallocx", c"tc_malloc", c"mi_malloc"];

/// If so, calls need no guard against nesting: glibc's allocator never calls an entry point from inside another.
pub static ONLY_GLIBC_ALLOCATES: AtomicBool = AtomicBool::new(false);
/// Whether the program's own `malloc` comes before the hook's, so that no block is the real allocator's.
pub static PROGRAM_HAS_MALLOC: AtomicBool = AtomicBool::new(false);
/// If the allocator has none, `aligned_alloc` is glibc's, whose blocks would crash the allocator's `free`.
pub static HAS_ALIGNED_ALLOC: AtomicBool = AtomicBool::new(false);
/// Whether a library other than the one that serves `malloc` has functions such as `mallocx`.
pub static HAS_SECOND_ALLOCATOR: AtomicBool = AtomicBool::new(false);
/// Whether every way to get a block from the program's allocator passes through the hook.
pub static SEES_EVERY_CALL: AtomicBool = AtomicBool::new(false);

/// The plan for the allocator that is compiled into the program, once it is loaded.
pub static BUILT_IN: AtomicPtr<Header> = AtomicPtr::new(core::ptr::null_mut());

pub fn built_in() -> Option<&'static Header> {
    // SAFETY: it is null or a mapping that is never removed.
    unsafe { BUILT_IN.load(Acquire).as_ref() }
}

/// The address of an entry's real function. The first call to a wrapper can come before any constructor has run.
#[inline(always)]
pub fn real(entry: &Entry) -> usize {
    if entry.real() == 0 {
        bind_all();
    }
    entry.real()
}

/// Does its work once. That is before the program can have a second thread, or can reach a wrapper.
#[cold]
#[inline(never)]
pub fn bind_all() {
    static IS_BOUND: AtomicBool = AtomicBool::new(false);
    if IS_BOUND.swap(true, Relaxed) {
        return;
    }

    let is_preloaded = link::is_preloaded();
    let (mut is_past_hook, mut program_has_malloc, mut program_has_new) = (false, false, false);
    let mut allocator: Option<Module> = None;
    modules::for_each(|module| {
        let Some(symbols) = module.symbols() else { return };
        let defines = |name| symbols.definition(name).is_some();
        let defines_any = |group| entry::all().any(|entry| entry.group == group && defines(entry.name));
        if module.is_hook() {
            is_past_hook = true;
        } else if !is_past_hook {
            program_has_malloc |= defines_any(Group::Standard);
            program_has_new |= defines_any(Group::Operator);
            // A hook that is loaded late takes the place of a preloaded one: just after the program.
            is_past_hook = !is_preloaded;
        } else if !module.is_libpthread() {
            // Before glibc 2.34, libpthread has a `system` for old programs, which must not hide the usual one.
            let is_allocator = allocator.is_none() && defines(c"malloc");
            allocator = allocator.or(is_allocator.then_some(*module));
            let is_glibc = module.is_glibc();
            let has_extensions = is_allocator || OWN_NAMES.into_iter().any(defines);
            let is_wanted = |entry: &&Entry| match entry.group {
                Group::Glibc => is_glibc,
                Group::Extension => has_extensions && !is_glibc,
                _ => true,
            };
            for entry in entry::all().filter(|entry| entry.real() == 0).filter(is_wanted) {
                entry.real.store(symbols.address_of(entry.name).unwrap_or(0), Relaxed);
            }
        }
    });
    let Some(allocator) = allocator else { return };

    // A running program may have loaded, or may yet load, a replacement that the runtime's operators call.
    choose_forwarded(&allocator, program_has_malloc || program_has_new || !is_preloaded);
    let mut extensions = entry::found_in(&[Group::Extension]);
    ONLY_GLIBC_ALLOCATES
        .store(allocator.is_glibc() && extensions.clone().count() == 0 && built_in().is_none(), Relaxed);
    let is_second = |entry: &Entry| OWN_NAMES.contains(&entry.name) && !allocator.contains(entry.real());
    HAS_SECOND_ALLOCATOR.store(extensions.clone().any(is_second), Relaxed);
    PROGRAM_HAS_MALLOC.store(program_has_malloc, Relaxed);
    HAS_ALIGNED_ALLOC.store(allocator.defines(c"aligned_alloc"), Relaxed);
    if is_preloaded {
        // mimalloc, tcmalloc and others have many more entry points than the hook wraps.
        let is_known = (allocator.is_glibc() || allocator.defines(c"mallocx"))
            && !extensions.any(|entry| entry.name == c"mi_malloc" || entry.name == c"tc_malloc");
        let unexported = entry::found_in(&[Group::Extension, Group::Operator, Group::Recent]);
        let is_patched = redirect::definitions(entry::all()) & redirect::references(unexported);
        SEES_EVERY_CALL.store(is_known && is_patched && !program_has_malloc && built_in().is_none(), Relaxed);
    }
}

/// The C++ runtime's operators call one another, so if anyone replaces one of them, all must be forwarded.
fn choose_forwarded(allocator: &Module, may_be_replaced: bool) {
    let operators = entry::found_in(&[Group::Operator]).filter(|entry| !allocator.contains(entry.real()));
    let is_replacement = |entry: &Entry| modules::containing(entry.real()).is_some_and(|it| !it.is_cxx_runtime());
    if may_be_replaced || operators.clone().any(is_replacement) {
        operators.for_each(|entry| entry.is_forwarded.store(true, Relaxed));
    }
}
