//! The rule for null without a cause: a request is refused that the allocator can be shown to have room for.
//!
//! Nothing tells the lab how much a heap can hold, so it asks. Either of two experiments on a fresh heap is proof: the
//! allocator serves twice of everything that the trace asked for with nothing freed, or it refuses the request and serves
//! a larger one.

use lmatrace::{Checked, Concurrency, Entry, Event, Header, Op, Origin, ThreadId, Trace, Verb};

use crate::{Finding, Kind};

/// How many events before a refusal are followed. One that comes later is not judged.
pub const MOST_EVENTS: u64 = 200_000;
/// Other threads may have got this far ahead of the refused request, and filled the heap.
pub const LATER_EVENTS: u64 = 8192;
const MOST_BYTES: u64 = 64 << 30;
/// Each request is made this often, and one copy may be refused, since the fault may show in the experiment too.
const COPIES: usize = 3;

/// The plainest request for a new block like that of `op`, but so many times as large. A function that was named stays,
/// since it or its heap may have limits of their own.
fn anew(op: Op, times: u64) -> Option<Op> {
    let (size, align) = (op.size().filter(|_| !op.failed())?.checked_mul(times)?, op.align().unwrap_or(0));
    Some(match op {
        Op::Call(call) if call.verb == Verb::Alloc => Op::Call(call.of_size(call.size * times)),
        Op::Alloc { via, .. } => Op::Alloc { object: 0, size, align, via, failed: false },
        _ => Op::Alloc { object: 0, size, align, via: Entry::usual_for(align), failed: false },
    })
}

/// Whether it gives the allocator memory or a heap, which an experiment must have too.
fn provides(op: Op) -> bool {
    matches!(op, Op::Call(call) if call.verb.gives_memory() || call.verb == Verb::HeapNew)
}

/// `events` are those of the process in which `refused` got null. `serve` runs a trace on a fresh heap, and says for each
/// event whether it got a block.
pub fn judge(refused: &Checked, events: &[Checked], serve: impl Fn(Trace) -> Option<Vec<bool>>) -> Option<Finding> {
    let (Event { op, thread, .. }, size) = (refused.event, refused.event.op.size()?);
    let ops = || events.iter().map(|checked| checked.event.op);
    // It is not known in which heap a resized block lies, and so which one its copies would have to fill.
    let has_heaps = ops().any(|op| matches!(op, Op::Call(call) if call.verb == Verb::HeapNew));
    if has_heaps && ops().any(|op| op.size().is_some() && !op.creates()) {
        return None;
    }
    let requests = |steps| run(events.first()?.event.thread, steps, &serve);
    let provisions = events.iter().map(|checked| checked.event).filter(|event| provides(event.op));
    let alone = requests(provisions.chain([anew(op, 1)?, anew(op, 2)?].map(|op| Event::new(thread, op))).collect())?;
    let proof = match alone[..] {
        // C11 lets `aligned_alloc` refuse a size that is no multiple of the alignment.
        [false, true] if size.is_multiple_of(op.align().unwrap_or(1)) => "it serves twice that size",
        [true, _] => {
            let copies = |&Checked { event, .. }: &Checked| match anew(event.op, 1) {
                Some(op) => vec![Event { op, ..event }; COPIES],
                None => provides(event.op).then_some(event).into_iter().collect(),
            };
            let served = requests(events.iter().flat_map(copies).collect())?;
            let holds_twice = served.chunks(COPIES).all(|copies| copies.iter().filter(|&&it| it).count() >= COPIES - 1);
            holds_twice.then_some("it can hold twice of all that the trace asks for")?
        }
        _ => return None,
    };
    let expected = format!("a block of {size} bytes, since the system has memory and {proof}");
    let finding = Finding::new(Kind::NullWithoutCause, None, expected, "null").asserting("address(block) != 0");
    let objects = op.object().into_iter().collect();
    Some(Finding { process: refused.event.process, event: Some(refused.number), objects, ..finding })
}

/// Runs the events one at a time, and says for each request among them whether it was served.
fn run(main: ThreadId, events: Vec<Event>, serve: impl Fn(Trace) -> Option<Vec<bool>>) -> Option<Vec<bool>> {
    let mut trace = Trace::new(Header { concurrency: Concurrency::Serial, ..Header::new(Origin::Generated) });
    // Allocators treat the main thread apart, so it stays the same one.
    trace.events.extend((events.first()?.thread != main).then_some(Event::new(main, Op::Attach)));
    for (Event { thread, mut op, .. }, id) in events.into_iter().zip(1..) {
        op.object_mut().into_iter().for_each(|object| *object = id);
        trace.events.push(Event::new(thread, op));
    }
    if trace.sizes().fold(0, u64::saturating_add) > MOST_BYTES {
        return None;
    }
    let sizes: Vec<_> = trace.ops().map(|op| op.size()).collect();
    // Null is a successful answer to a request for nothing.
    Some(serve(trace)?.into_iter().zip(sizes).filter_map(|(has_block, size)| Some(size? == 0 || has_block)).collect())
}
