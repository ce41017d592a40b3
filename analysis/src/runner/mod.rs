//! Runs the real program once, and measures it.
//!
//! The kernel starts a child's peak memory at that of its parent. So the program is started by a *runner*: this same
//! executable again, which is small because it has done nothing else. A server has two. The first runs the load, and the
//! second the server, whose processes are thus that runner's descendants and nothing else is.

mod descendants;
mod order;
mod program;
mod server;
mod usage;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{self, Pid};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};

use order::{Message, ORDER_VARIABLE};
pub use order::{Mode, Order, Role, Run, RunError, Server};

/// A runner for `program`, which inherits the runner's standard streams.
pub fn command(program: &[OsString], order: Order, answer: &Path) -> io::Result<Command> {
    // A reference, so that the linker keeps the entry point.
    std::hint::black_box(&ENTRY);
    order.command(program, answer)
}

/// Runs before `main`, so that any program that links this crate can be its own runner.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = {
    extern "C" fn enter() {
        if let Ok(message) = std::env::var(ORDER_VARIABLE) {
            std::process::exit(answer(&message).is_err().into());
        }
    }
    enter
};

fn answer(message: &str) -> io::Result<()> {
    let (order, file, parent): Message = serde_json::from_str(message)?;
    std::fs::write(&file, serde_json::to_vec(&carry_out(order, file.as_ref(), parent))?)
}

fn carry_out(order: Order, answer: &Path, parent: i32) -> Result<Run, RunError> {
    // SAFETY: no other thread of the lab's has been started yet.
    unsafe { std::env::remove_var(ORDER_VARIABLE) };
    // Caught, so that the runner outlives the program.
    let is_signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_signalled.clone())?;
    }
    let must_stop = move || is_signalled.load(Relaxed) || Pid::as_raw(process::getppid()) != parent;
    let command: Vec<_> = std::env::args_os().skip(1).collect();
    if let Role::Driver(server) = &order.role {
        signal_hook::flag::register(SIGPIPE, Arc::default())?;
        return server::drive(server, &command, &order, answer, &must_stop);
    }
    // SAFETY: as above.
    order.env.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    program::run(&command, order, must_stop)
}
