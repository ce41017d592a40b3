//! Steps that take the candidate outside plain use: forks, injected faults and deliberate misuse.

use std::sync::atomic::Ordering::Relaxed;

use lma_candidate::calls::Values;
use lma_candidate::{Candidate, Function, Role, Value};
use lma_oracle::heap::Block;
use lmatrace::{Abuse, Op, Site};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, WaitOptions};

use super::steps::{Interpreter, Named, values};
use crate::protocol::batch::{Action, Step};
use crate::protocol::message::Report;
use crate::worker::{self, faults};
use crate::{Finding, Kind};

const OVERFLOW_BYTES: usize = 16;
const CHILD_FINISHED: i32 = 77;

impl Interpreter<'_> {
    pub(super) fn inject(&self, step: Step) {
        let checker = self.checker;
        let outcome = match (step.action, Site::from_repr(step.choice)) {
            (Action::Fault, Some(site)) => {
                faults::arm(site, step.size, self.detail().operands[0] != 0);
                Ok(())
            }
            (Action::Limit, _) => faults::limit(step.size),
            _ => faults::recover(),
        };
        outcome.unwrap_or_else(|cause| worker::give_up(format!("cannot inject a fault: {cause}")));
        let has_fired = worker::shared().faults_fired.load(Relaxed) > 0;
        checker.seen.has_recovered.store(step.action == Action::Recover && has_fired, Relaxed);
    }

    /// A child that hangs keeps this step from ending, which the supervisor sees.
    pub(super) fn fork(&self) {
        let (heap, Candidate { interface, contract, .. }) = (&self.checker.heap, &self.checker.candidate);
        let described = &self.checker.described;
        let status = self.in_call(|| {
            // SAFETY: the child calls only the candidate, which has promised to survive this.
            let child = unsafe { libc::fork() };
            if child == 0 {
                // Every size class, since any of them may have been left locked.
                let sizes =
                    std::iter::successors(Some(8), |&size| (size < 4 << 20).then_some(size + (size / 8).max(8)));
                for request in sizes.filter_map(|size| interface.request(Op::malloc(0, size), contract)) {
                    let new = Values { heap: heap.default_heap(), ..values(Some(request), None) };
                    let fits = |free: &Function| described.gives[request.role as usize].contains(free.needs());
                    // SAFETY: the functions are there, and the block is live.
                    unsafe {
                        let block = heap.call(request.role, new).block;
                        let old = Values { block, size: 0, old_size: request.size, old_align: request.align, ..new };
                        (block != 0 && interface.get(Role::Free).is_some_and(fits)).then(|| heap.call(Role::Free, old));
                    }
                }
                // SAFETY: always allowed.
                unsafe { libc::_exit(CHILD_FINISHED) }
            }
            let child = Pid::from_raw(child.max(0)).unwrap_or_else(|| worker::give_up("cannot fork"));
            retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()))
        });
        let status = status.ok().flatten().unwrap_or_else(|| worker::give_up("cannot wait for a child")).1;
        let expected = "the child of a fork can use the heap";
        let finding = match (status.exit_status(), status.terminating_signal()) {
            (Some(CHILD_FINISHED), _) => return,
            (Some(worker::STUCK_CHILD), _) => {
                Finding::new(Kind::Hang, Some("fork"), expected, "it waits for a thread that it does not have")
            }
            (_, Some(signal)) => {
                Finding::new(Kind::Crash, Some("forked_child"), expected, format!("it got signal {signal}"))
            }
            (code, None) => {
                Finding::new(Kind::Crash, Some("forked_child"), expected, format!("exit({})", code.unwrap_or(0)))
            }
        };
        self.report(finding);
    }

    pub(super) fn abuse(&self, step: Step) {
        let (Some(block), Some(kind)) = (self.retire(self.cell(step)), Abuse::from_repr(step.choice)) else {
            unsupported("the block to misuse was refused")
        };
        let free_at = |address: usize| self.free(Some(&Block { address, ..block }));
        let scribble = |start: usize, length: usize| {
            // SAFETY: none, on purpose. This process is disposable, and a fault here is the detection.
            (start..start + length).for_each(|address| unsafe { (address as *mut u8).write_volatile(0x41) });
        };
        let Block { address, size, usable, align, .. } = block;
        if !self.checker.candidate.interface.has(Role::Free) {
            unsupported("it has no function that frees one block");
        }
        match kind {
            // A smaller block would make the call a valid one, or too like it for any allocator to tell.
            Abuse::InvalidFree if size < 2 => unsupported("the block has no inside"),
            Abuse::WrongSize if size < 32 => unsupported("the block is too small for a wrong size"),
            Abuse::DoubleFree => (free_at(address), free_at(address)),
            Abuse::InvalidFree => (free_at(address + size.min(32) / 2), ()),
            Abuse::Overflow => (scribble(address + size, usable - size + OVERFLOW_BYTES), free_at(address)),
            Abuse::WriteAfterFree => (free_at(address), scribble(address, size.min(64))),
            Abuse::Underflow => (scribble(address - OVERFLOW_BYTES, OVERFLOW_BYTES), free_at(address)),
            Abuse::WrongSize => (self.free_with_wrong(Value::OldSize, &Block { size: size / 4, ..block }), ()),
            Abuse::WrongAlignment => (self.free_with_wrong(Value::OldAlign, &Block { align: align << 6, ..block }), ()),
            Abuse::ForeignFree => {
                (free_at((&raw mut std::hint::black_box(&mut [0u128; 512])[256]).expose_provenance()), ())
            }
            Abuse::MisalignedFree => (free_at(address + 1), ()),
            Abuse::ReallocAfterFree => (free_at(address), self.resize_freed(&block)),
        };
    }

    fn free_with_wrong(&self, value: Value, block: &Block) {
        let Some(function) = self.checker.candidate.description.free_taking(value, block.traits) else {
            unsupported(&format!("no function that frees such a block takes \"{value}\""))
        };
        self.call(None, Some(block), Some(Named { function, heap: 0, handle: self.handle(0), depth: 0 }));
    }

    /// Null is its way of giving an error code.
    fn resize_freed(&self, block: &Block) {
        let (heap, Candidate { interface, contract, .. }) = (&self.checker.heap, &self.checker.candidate);
        let request = interface.request(Op::realloc(block.object, Abuse::NEW_SIZE), contract);
        let Some(request) = request.filter(|it| it.role == Role::Realloc) else { unsupported("it has no realloc") };
        let values = Values { heap: heap.default_heap(), ..values(Some(request), Some(block)) };
        // SAFETY: none, as for the other kinds.
        if self.in_call(|| unsafe { heap.call(Role::Realloc, values) }).block == 0 {
            self.report(Finding::new(Kind::WrongStatus, Some("realloc"), "a block", "null"));
        }
    }
}

fn unsupported(reason: &str) -> ! {
    worker::conclude(&Report::Unsupported(reason.into()))
}
