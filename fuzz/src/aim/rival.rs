//! Stops a call, and adds calls of another thread that are likely to use the same data meanwhile.
//!
//! A run in which the calls take turns hides many conflicts: once the first has claimed a page, the second never looks at
//! it. So the second call is made up, and not taken from the trace.

use fastrand::Rng;
use lmatrace::{At, DESTRUCTOR_ROUNDS, Event, Location, ObjectId, Op, ThreadId, Trace};

use super::stops::{probe_count, size_at};
use crate::generate::{magnitude, weighted};

const MOST_CALLS: u64 = 12;
/// Of the rest of the trace. Damage mostly shows soon, or not at all.
const LATER_EVENTS: u64 = 120;

#[derive(Clone, Copy, PartialEq)]
enum Deed {
    Allocate,
    Free,
    Exit,
    Maintain,
}

/// Whether any thread may allocate, and free what the contract lets it, at any point of the trace.
pub fn is_possible(trace: &Trace) -> bool {
    trace.ops().all(|op| match op {
        Op::Call(call) => call.heap == 0 && call.verb.has_object(),
        Op::Destructor { round } => round < DESTRUCTOR_ROUNDS,
        Op::Graph(_) => false,
        _ => true,
    })
}

/// The state of a trace after one of its events.
#[derive(Default)]
struct Moment {
    running: Vec<ThreadId>,
    /// Those that `free` may take, with their sizes and owners.
    blocks: Vec<(ObjectId, u64, ThreadId)>,
}

impl Moment {
    fn after(events: &[Event]) -> Self {
        let mut moment = Self::default();
        for &Event { thread, op, .. } in events {
            moment.running.retain(|&other| other != thread);
            moment.running.extend((op != Op::Detach).then_some(thread));
            if let Some(object) = op.object().filter(|_| op.is_call()) {
                moment.blocks.retain(|block| block.0 != object);
                let size = op.size().filter(|_| !matches!(op, Op::Call(_)) && !op.failed());
                moment.blocks.extend(size.map(|size| (object, size, thread)));
            }
        }
        moment
    }
}

/// The call at `position` stops at `here`. A rival that does the same may stop too, at `further` on that call's path, so
/// that both are inside the same stretch of code.
pub fn with_rival(
    trace: &Trace,
    position: usize,
    [here, further]: [Location; 2],
    has_remote_frees: bool,
    rng: &mut Rng,
) -> Option<Trace> {
    let (call, main, size) = (trace.events[position], trace.events[0].thread, size_at(trace, position)?);
    let Moment { mut running, mut blocks } = Moment::after(&trace.events[..=position]);
    let own_deed = match call.op {
        Op::Detach => Deed::Exit,
        Op::Maintain => Deed::Maintain,
        op if op.frees() => Deed::Free,
        _ => Deed::Allocate,
    };
    let deeds = [(8, own_deed), (4, Deed::Allocate), (2, Deed::Free), (1, Deed::Exit), (1, Deed::Maintain)];
    let deed = weighted(rng.u8(..), &deeds);
    let new_thread = trace.events.iter().map(|event| event.thread).max()? + 1;
    running.retain(|&thread| thread != call.thread && (deed != Deed::Exit || thread != main));
    let rival = rng.choice(running).filter(|_| deed == Deed::Exit || rng.u8(..4) > 0).unwrap_or(new_thread);

    let mut objects = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0) + 1..;
    let mut request = || {
        let mut op = if call.op.creates() && !call.op.failed() { call.op } else { Op::malloc(0, size) };
        *op.object_mut().expect("it creates one") = objects.next().expect("they never end");
        op
    };
    let count = magnitude(rng.f64().powi(2), MOST_CALLS) as usize;
    let ops: Vec<_> = match deed {
        Deed::Allocate => std::iter::repeat_with(&mut request).take(count).collect(),
        Deed::Free => {
            blocks.retain(|block| Some(block.0) != call.op.object() && (has_remote_frees || block.2 == rival));
            // Blocks of one size that were allocated at about the same time share a page.
            let distance = |object: ObjectId| call.op.object().map_or(0, |own| own.abs_diff(object));
            blocks.sort_by_cached_key(|block| (block.1 != size, distance(block.0) * rng.u64(1..4)));
            blocks.iter().take(count).map(|block| Op::free(block.0)).collect()
        }
        Deed::Exit if rival == new_thread => vec![request(), Op::Detach],
        Deed::Exit => vec![Op::Detach],
        Deed::Maintain => vec![Op::Maintain],
    };
    let (&last, first) = ops.split_last()?;

    let stop = |thread, at| Event::new(thread, Op::Preempt { at: At::Location(at), events: 0 });
    let stops_too = deed == own_deed && rng.bool();
    let mut events = trace.events[..position].to_vec();
    events.extend([stop(call.thread, here), call]);
    events.extend(first.iter().map(|&op| Event::new(rival, op)));
    events.extend(stops_too.then(|| stop(rival, further)));
    events.extend([Event::new(rival, last), Event::new(call.thread, Op::Resume)]);
    events.extend(stops_too.then_some(Event::new(rival, Op::Resume)));
    // These make a damaged free list hand out a bad block. New threads take over what the exited ones have left.
    let heir = |thread, has_exited: bool, id| if has_exited { new_thread + id } else { thread };
    let heirs = [heir(call.thread, own_deed == Deed::Exit, 1), heir(rival, deed == Deed::Exit, 2), new_thread + 3];
    let probes =
        heirs.into_iter().take(if own_deed == Deed::Exit { 3 } else { 2 }).cycle().take(probe_count(size, rng));
    events.extend(probes.map(|thread| Event::new(thread, request())));
    if deed != Deed::Exit || has_remote_frees {
        let rest = trace.events[position + 1..].iter().take(magnitude(rng.f64().sqrt(), LATER_EVENTS) as usize);
        events.extend(
            rest.map(|&event| Event { thread: if event.thread == rival { heirs[1] } else { event.thread }, ..event }),
        );
    }
    let mut contested = Trace { header: trace.header.clone(), events };
    contested.repair();
    Some(contested)
}

#[cfg(test)]
mod tests {
    use lmatrace::Point;

    use super::*;

    #[test]
    fn a_rival_frees_no_block_of_another_thread_unless_it_may() {
        let text = "LMA-TRACE/1; concurrency controlled; attach; t1 alloc o1 size=64; t2 alloc o2 size=64; \
            t1 alloc o3 size=64; t1 free o1; t1 detach; t2 free o2; finish";
        let trace = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
        let place = Location { function: Default::default(), line: 1, kind: Point::Atomic, nth: 1 };
        let has_remote_free = |is_allowed| {
            let variant =
                |seed| with_rival(&trace, 1 + seed as usize % 6, [place; 2], is_allowed, &mut Rng::with_seed(seed));
            (0..600).filter_map(variant).any(|variant| {
                assert!(variant.validate().is_ok() && variant.ops().any(|op| op == Op::Resume));
                let owner = |object| variant.events.iter().find(|it| it.op.object() == object).map(|it| it.thread);
                variant.events.iter().any(|event| event.op.frees() && owner(event.op.object()) != Some(event.thread))
            })
        };
        assert_eq!([false, true].map(has_remote_free), [false, true]);
    }
}
