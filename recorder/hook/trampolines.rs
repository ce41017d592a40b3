//! The entry points that stable Rust cannot express, in x86-64 assembly.

use core::arch::naked_asm;

use crate::entry::{Entry, Group};
use crate::protocol::Kind;
use crate::{bind, exec, plugins, thread};

/// The `_init` of every module calls this profiling function if someone defines it. That reveals each `dlopen`,
/// which cannot be wrapped, since it searches the run path of its caller.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    naked_asm!("mov rdi, [rsp]", "jmp {}", sym plugins::on_module_start)
}

#[used]
#[unsafe(link_section = "lma_entries")]
static DLMOPEN: Entry = Entry::new(c"dlmopen", Group::Recent, dlmopen as *const ());

/// It ends in a jump, so that the real function sees its caller.
#[unsafe(naked)]
extern "C" fn dlmopen() {
    naked_asm!(
        "push rdi", "push rsi", "push rdx",
        "call {}",
        "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        sym before_dlmopen,
    )
}

/// Any namespace but the first gets a C library of its own, whose calls pass no hook. Returns the real function.
extern "C" fn before_dlmopen(namespace: isize) -> usize {
    if namespace != 0 {
        thread::current().record(Kind::Bypass, 0, []);
    }
    bind::real(&DLMOPEN)
}

/// Defines a variadic exec function. It moves the arguments that came in registers next to those on the stack, and
/// calls `$target` with the file and that array.
macro_rules! variadic {
    ($name:ident => $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            naked_asm!(
                "pop rax",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {target}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                target = sym $target,
            )
        }
    };
}

variadic!(execl => exec::execv);
variadic!(execlp => exec::execvp);
variadic!(execle => exec::exec_with_trailing_environment);
