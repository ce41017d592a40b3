//! Follows the modules that are loaded after the program has started.
//!
//! The hook exports no `operator new`, so each plugin binds to the one that it would have had, which may be its own or
//! that of a C++ library that came with it. Those operators call `malloc`, which is recorded. The wrappers here only add
//! what `malloc` is not told: that the call is a `new`, and its size before rounding.

use core::ffi::c_int;
use core::mem::transmute;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::calls::{self, Block};
use crate::entry::{Entry, Group};
use crate::link::Link;
use crate::modules::{self, Module};
use crate::unwind::Unwinder;
use crate::{bind, link, redirect, thread};

macro_rules! slots {
    ($($slot:literal)*) => {
        [$([
            Entry::new(c"_Znwm", Group::Operator, plain_new::<$slot> as *const ()),
            Entry::new(c"_ZnwmSt11align_val_t", Group::Operator, aligned_new::<$slot> as *const ()),
        ]),*]
    };
}

/// The two basic forms of `operator new`, which the others call, for each module that defines them.
/// The operators of any further module are recorded as the `malloc` calls that they make.
static SLOTS: [[Entry; 2]; 16] = slots!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

extern "C" fn plain_new<const SLOT: usize>(size: usize) -> Block {
    // SAFETY: the wrapper is installed only once the real operator is known, and this is its signature.
    let real = unsafe { transmute::<usize, extern "C" fn(usize) -> Block>(SLOTS[SLOT][0].real()) };
    calls::forward_new(size, None, || real(size))
}

extern "C" fn aligned_new<const SLOT: usize>(size: usize, align: usize) -> Block {
    // SAFETY: as above.
    let real = unsafe { transmute::<usize, extern "C" fn(usize, usize) -> Block>(SLOTS[SLOT][1].real()) };
    calls::forward_new(size, Some(align), || real(size, align))
}

/// Set once the modules that the program starts with have run their constructors.
static EXPECTS_MORE: AtomicBool = AtomicBool::new(false);

/// [`Module::loads`] when the launcher last looked.
static SHOWN_LOADS: AtomicU64 = AtomicU64::new(0);

pub fn expect_more() {
    SHOWN_LOADS.store(modules::find(|_| true).map_or(0, |first| first.loads), Relaxed);
    EXPECTS_MORE.store(true, Relaxed);
}

entry_points! { Recent, #[inline(never)]
    fn dlclose(real, handle: usize) -> c_int {
        let result = real(handle);
        Link::get().and_then(Unwinder::of).inspect(|unwinder| unwinder.forget(None));
        result
    }
}

/// Runs when the module at `address` is relocated and about to run its constructors. The dynamic linker's lock is held.
pub extern "C" fn on_module_start(address: usize) {
    if !link::is_preloaded() {
        return;
    }
    bind::bind_all();
    thread::current().renew_lock();
    if let Some(unwinder) = Link::get().and_then(Unwinder::of).filter(|_| EXPECTS_MORE.load(Relaxed)) {
        // glibc unloads some modules without `dlclose`, and a program may delete a plugin as soon as it is loaded.
        unwinder.forget(Some(address));
        thread::current().introduce_module(unwinder, address);
    }
    if let Some(module) = modules::containing(address) {
        wrap_operators(&module);
        // The program's own constructors come after the hook's. It is the module without a path.
        if EXPECTS_MORE.load(Relaxed) && !module.path.bytes().is_empty() {
            show(&module);
        }
    }
}

/// Reading all of a process's mappings takes long, so the launcher does that only if several modules are new.
fn show(module: &Module) {
    // Paths in these folders can mean another file to the launcher.
    let is_plain = |path: &&[u8]| path.starts_with(b"/") && !path.starts_with(b"/proc/") && !path.starts_with(b"/dev/");
    match module.loads.wrapping_sub(SHOWN_LOADS.swap(module.loads, Relaxed)) {
        0 => {}
        new => thread::current().show_modules(Some(module.path.bytes()).filter(|_| new == 1).filter(is_plain)),
    }
}

fn wrap_operators(module: &Module) {
    let Some(symbols) = module.symbols() else { return };
    let addresses =
        SLOTS[0].each_ref().map(|entry| symbols.address_of(entry.name).filter(|&it| module.contains(it)).unwrap_or(0));
    // This module is new, so an operator that seems to be in it is that of an unloaded one.
    let is_unused = |entry: &Entry| modules::containing(entry.real()).is_none_or(|owner| owner.base == module.base);
    if addresses != [0, 0]
        && let Some(slot) = SLOTS.iter().find(|slot| slot.iter().all(is_unused))
    {
        slot.iter().zip(addresses).for_each(|(entry, address)| entry.real.store(address, Relaxed));
        redirect::definitions(slot.iter());
        redirect::references(slot.iter());
    }
}
