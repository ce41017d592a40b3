//! The suite for hardened allocators. It is the only source of `abuse` events.

use lma_replayer::Candidate;
use lma_replayer::candidate::{DefaultHeap, Does, Function, Value};
use lmatrace::{Abuse, Call, Concurrency, Event, Header, Op, Origin, Profile, Trace, Verb};
use strum::IntoEnumIterator;

/// These sizes come from a thread's cache, from the general heap, and from a mapping of their own.
const SIZES: [u64; 3] = [48, 5000, 4 << 20];
/// Enough further calls to push a block through a quarantine and hand it out again.
const AFTERMATH: u64 = 2000;
/// These are also done by another thread than the one that made the block, since its free takes another path.
const REMOTE: [Abuse; 3] = [Abuse::DoubleFree, Abuse::InvalidFree, Abuse::WriteAfterFree];
const ALIGN: u64 = 64;

pub fn traces(candidate: &Candidate) -> impl Iterator<Item = (String, Trace)> {
    let kinds = Abuse::iter().map(|kind| (kind, "", 0)).chain(REMOTE.map(|kind| (kind, "remote_", 1)));
    kinds.flat_map(move |(kind, prefix, thread)| {
        SIZES.map(|size| (format!("{prefix}{kind}/{size}"), trace(candidate, kind, size, thread)))
    })
}

fn trace(candidate: &Candidate, kind: Abuse, size: u64, thread: u32) -> Trace {
    let victim = match kind {
        Abuse::WrongSize => block_for(candidate, Value::OldSize, size),
        Abuse::WrongAlignment => block_for(candidate, Value::OldAlign, size),
        _ => None,
    };
    let before = [Op::malloc(1, size), victim.unwrap_or(Op::malloc(2, size)), Op::malloc(3, size)];
    let later = 4..4 + AFTERMATH.min((64 << 20) / size);
    let aftermath =
        later.clone().map(|object| Op::malloc(object, size)).chain([1, 3].into_iter().chain(later).map(Op::free));
    // The other thread's exit hands back what it has cached.
    let misuse = [Op::Abuse { object: 2, kind }].into_iter().chain((thread != 0).then_some(Op::Detach));
    let on = |thread| move |op| Event::new(thread, op);
    let mut trace = Trace {
        header: Header { profile: Profile::Misuse, ..Header::new(Origin::Generated) },
        events: before.into_iter().map(on(0)).chain(misuse.map(on(thread))).chain(aftermath.map(on(0))).collect(),
    };
    if thread != 0 {
        trace.header.concurrency = Concurrency::Serial;
        trace.repair();
    }
    trace
}

/// A request whose block can go to a free that is told this about it. In C++ only a block from `new` can.
fn block_for(Candidate { description, contract, .. }: &Candidate, value: Value, size: u64) -> Option<Op> {
    let has_heap = description.default_heap() == DefaultHeap::OfInit;
    let is_usable = |it: &&Function| it.does == Does::Alloc && (has_heap || !it.takes(Value::Heap));
    description.iter().filter(is_usable).find_map(|function| {
        let call = Call::new(Verb::Alloc, function.label).on(2).of_size(size);
        let call = if function.takes(Value::Align) {
            call.aligned_to(ALIGN.min(contract.max_align.unwrap_or(ALIGN)))
        } else {
            call
        };
        function.request(call, contract).and(description.free_taking(value, function.gives())).map(|_| Op::Call(call))
    })
}
