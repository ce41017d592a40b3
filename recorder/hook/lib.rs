//! The library that is preloaded into a recorded program, or loaded into one that is running.
//!
//! It must not disturb the program: it never allocates, keeps no descriptor, starts no thread, handles no
//! signal and leaves errno alone. It forwards each call and writes a few words to shared memory.
//!
//! Each module uses only those after it in this list.
//!
//! - `patch` and `built_in` take over an allocator that is compiled into the program.
//! - `trampolines`, `attach`, `plugins`, `cxx`, `new_handler`, `malloc`, `fork` and `exec` are called from outside.
//! - `calls` says what each kind of call records, and `thread` writes it.
//! - `sampler` chooses the allocations that get a call site, and `unwind` walks their stacks.
//! - `process` joins the recording, and `environment` passes the hook on to other programs.
//! - `bind` finds the real functions, `redirect` patches calls to them, and `entry` is the table of both.
//! - `link` talks to the launcher, and `modules` reads the dynamic linker's tables.
//! - `text` is C strings, `sys` the kernel, and `arch` and `registers` the processor.
//!
//! build.rs compiles it with `--cfg standalone`. Cargo sees it as an example, for fmt and clippy.

#![cfg_attr(standalone, no_std)]

#[macro_use]
mod bind;
#[macro_use]
mod registers;

mod arch;
mod attach;
mod built_in;
mod calls;
mod cxx;
mod entry;
mod environment;
mod exec;
mod fork;
mod link;
mod malloc;
mod modules;
mod new_handler;
mod patch;
#[allow(dead_code, reason = "the launcher uses the rest")]
#[path = "../src/plan.rs"]
mod plan;
mod plugins;
mod process;
#[allow(dead_code, reason = "the launcher uses the rest")]
#[path = "../src/protocol.rs"]
mod protocol;
mod redirect;
mod sampler;
mod sys;
mod text;
mod thread;
mod trampolines;
mod unwind;

/// Runs after the constructors of the program's libraries, which may have made calls already.
extern "C" fn on_load() {
    if link::is_preloaded() {
        thread::current().show_modules(None);
        fork::watch();
        environment::hide_additions();
        plugins::expect_more();
    } else {
        attach::install();
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_exit() {
    thread::current().announce_exit();
}

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = on_exit;

#[cfg(standalone)]
#[panic_handler]
fn on_panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
