//! Steps that take the candidate outside plain use: forks, injected faults and deliberate misuse.

use std::sync::atomic::Ordering::Relaxed;

use lma_candidate::calls::Values;
use lma_candidate::{Candidate, Function, Role};
use lma_oracle::heap::Block;
use lmatrace::{Abuse, Op, Site};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, WaitOptions};

use super::steps::{Interpreter, values};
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
            worker::conclude(&Report::Unsupported("the block to misuse was refused".into()))
        };
        let free_at = |offset: usize| self.free(Some(&Block { address: block.address + offset, ..block }));
        let scribble = |offset: usize, length: usize| {
            // SAFETY: none, on purpose. This process is disposable, and a fault here is the detection.
            (offset..offset + length)
                .for_each(|offset| unsafe { ((block.address + offset) as *mut u8).write_volatile(0x41) });
        };
        match kind {
            Abuse::DoubleFree => (free_at(0), free_at(0)),
            Abuse::InvalidFree => (free_at(block.size.min(32) / 2), ()),
            Abuse::Overflow => (scribble(block.size, block.usable - block.size + OVERFLOW_BYTES), free_at(0)),
            Abuse::WriteAfterFree => (free_at(0), scribble(0, block.size.min(64))),
        };
    }
}
