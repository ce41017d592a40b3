//! Which traces may run in a worker that has been reset. All that is not named here gets a fresh process.

use lma_candidate::{Candidate, Variant};
use lmatrace::{Op, Profile, Trace};

/// Such a worker has more resident pages and more address space than a fresh one, so nothing may measure or limit those.
pub fn is_resettable(candidate: &Candidate, trace: &Trace) -> bool {
    let is_plain_library = candidate.library.is_absolute()
        && candidate.detector.is_none()
        && matches!(candidate.built_as, Variant::Plain | Variant::Coverage);
    is_plain_library
        && trace.header.profile != Profile::Misuse
        && trace.events.iter().all(|event| event.process == 0 && leaves_only_memory_and_threads(event.op))
}

fn leaves_only_memory_and_threads(op: Op) -> bool {
    matches!(
        op,
        Op::Alloc { .. }
            | Op::Calloc { .. }
            | Op::Realloc { .. }
            | Op::Free { .. }
            | Op::FreeBatch { .. }
            | Op::Call(_)
            | Op::Graph(_)
            | Op::Write { .. }
            | Op::ReadCheck { .. }
            | Op::Transfer { .. }
            | Op::Attach
            | Op::Detach
            | Op::Destructor { .. }
            | Op::Idle { .. }
            | Op::Checkpoint
            | Op::Barrier
            | Op::YieldHint { .. }
            | Op::Maintain
            | Op::Fault { .. }
            | Op::Recover
            | Op::Preempt { .. }
            | Op::Resume
    )
}
