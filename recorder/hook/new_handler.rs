//! Shows the calls of a new-handler that a built-in `operator new` runs.
//!
//! They are made inside an entry point, and so would count as the allocator's own. The C++ library is given a stand-in
//! for the program's handler, which the program never sees.

use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::bind;
use crate::thread::{self, Caller};

/// The program's own handler.
static HANDLER: AtomicUsize = AtomicUsize::new(0);

entry_points! { Recent, #[inline(never)]
    fn _ZSt15set_new_handlerPFvvE(real, handler: usize) -> usize {
        // Some allocators read the handler by setting it twice.
        if !is_program_with_built_in() {
            return real(handler);
        }
        let (given, own) = if handler == 0 { (0, HANDLER.load(SeqCst)) } else { (stand_in(), HANDLER.swap(handler, SeqCst)) };
        Some(real(given)).filter(|&earlier| earlier != stand_in()).unwrap_or(own)
    }
    fn _ZSt15get_new_handlerv(real) -> usize {
        let handler = real();
        if handler == stand_in() && is_program_with_built_in() { HANDLER.load(SeqCst) } else { handler }
    }
}

fn is_program_with_built_in() -> bool {
    bind::built_in().is_some() && thread::current().caller.get() != Caller::Allocator
}

fn stand_in() -> usize {
    /// An exception unwinds through here, and the entry point that it passes or that catches it resets the caller.
    extern "C" fn run() {
        let thread = thread::current();
        let caller = thread.caller.replace(Caller::Program);
        // SAFETY: it is a new-handler, which takes and returns nothing.
        unsafe { transmute::<usize, extern "C" fn()>(HANDLER.load(SeqCst))() };
        thread.caller.set(caller);
    }
    run as *const () as usize
}
