//! Edits of a trace that several reductions share. They may leave it invalid until it is repaired.

use foldhash::{HashMap, HashSet};
use lmatrace::{Call, Entry, Event, Op, ThreadId, Trace, Verb};

/// Removes repeated values, and keeps the order of first appearance.
pub fn distinct<T: Copy + Eq + std::hash::Hash>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::default();
    values.filter(|&value| seen.insert(value)).collect()
}

/// A number from 1 to `most`, where each order of magnitude is as likely as any other.
pub fn few(rng: &mut fastrand::Rng, most: usize) -> usize {
    (most as f64 + 1.0).powf(rng.f64()) as usize
}

/// The trace's threads in order of appearance, so the main thread comes first.
pub fn threads(trace: &Trace) -> Vec<ThreadId> {
    distinct(trace.events.iter().map(|event| event.thread))
}

pub fn indices(trace: &Trace, is_wanted: impl Fn(Op) -> bool) -> Vec<usize> {
    (0..trace.events.len()).filter(|&index| is_wanted(trace.events[index].op)).collect()
}

/// The size of a request that can be changed freely.
pub fn size_mut(op: &mut Op) -> Option<&mut u64> {
    match op {
        Op::Alloc { size, .. }
        | Op::Realloc { size, .. }
        | Op::Inherit { size, .. }
        | Op::Calloc { count: 1, size, .. }
        | Op::Call(Call { verb: Verb::Alloc | Verb::Realloc, count: 1, size, .. })
        | Op::Call(Call { verb: Verb::FreeNull, size: size @ 1.., .. }) => Some(size),
        _ => None,
    }
}

/// Changes the size of every request that is meant to succeed.
pub fn resize(trace: &mut Trace, change: impl Fn(u64) -> u64) {
    let served = trace.events.iter_mut().filter(|event| !event.op.failed());
    served.filter_map(|event| size_mut(&mut event.op)).for_each(|size| *size = change(*size));
}

/// The event that leaves the choice of the function to the replay.
pub fn unnamed(call: Call) -> Option<Op> {
    let (Call { object, failed, .. }, size, align) = (call, call.bytes(), call.align().unwrap_or(0));
    Some(match call.verb {
        Verb::Alloc => Op::Alloc { object, size, align, via: Entry::usual_for(align), failed },
        Verb::Realloc => Op::Realloc { object, size, from_null: false, failed },
        Verb::Free => Op::free(object),
        Verb::FreeNull => Op::Free { object: None },
        Verb::Maintain => Op::Maintain,
        _ => return None,
    })
}

/// For each `preempt` or `resume` event, the index of the call that it schedules. Any other event has its own index.
pub fn owners(trace: &Trace) -> Vec<usize> {
    let mut owners: Vec<_> = (0..trace.events.len()).collect();
    let (mut latest_calls, mut preemptions) = (HashMap::default(), HashMap::default());
    for (index, &Event { thread, op, .. }) in trace.events.iter().enumerate() {
        match op {
            Op::Preempt { .. } => preemptions.entry(thread).or_insert_with(Vec::new).push(index),
            Op::Resume => owners[index] = latest_calls.get(&thread).copied().unwrap_or(index),
            _ => {
                latest_calls.insert(thread, index);
                preemptions.remove(&thread).into_iter().flatten().for_each(|preemption| owners[preemption] = index);
            }
        }
    }
    owners
}

/// Lets every call run without a pause. It takes place where it began, or at the last of its `resume` events for which
/// `is_late` holds: a call that waited for a lock had its effect only then.
pub fn unschedule(trace: &mut Trace, mut is_late: impl FnMut() -> bool) {
    let mut places: Vec<_> = (0..trace.events.len()).collect();
    for (index, owner) in owners(trace).into_iter().enumerate() {
        if trace.events[index].op == Op::Resume && owner != index && is_late() {
            trace.events.swap(index, std::mem::replace(&mut places[owner], index));
        }
    }
    trace.events.retain(|event| !event.op.is_scheduling());
    trace.header.concurrency = lmatrace::Concurrency::Serial;
}

/// Removes events. A call's `preempt` and `resume` events are removed with it, since they would otherwise apply to a
/// neighbouring call. Removing all of its `preempt` events also removes its `resume` events.
pub fn remove_at(trace: &mut Trace, indices: &[usize]) {
    let mut is_gone = vec![false; trace.events.len()];
    indices.iter().for_each(|&index| is_gone[index] = true);
    if trace.header.concurrency == lmatrace::Concurrency::Controlled {
        let objects = indices.iter().map(|&index| trace.events[index].op).filter(Op::creates);
        let objects: HashSet<_> = objects.filter_map(|op| op.object()).collect();
        let mut runs_whole = HashMap::default();
        for (index, owner) in owners(trace).into_iter().enumerate() {
            let (op, object) = (trace.events[index].op, trace.events[owner].op.object());
            is_gone[index] |= is_gone[owner] || object.is_some_and(|object| objects.contains(&object));
            is_gone[index] |= op == Op::Resume && runs_whole.get(&owner) == Some(&true);
            if matches!(op, Op::Preempt { .. }) {
                *runs_whole.entry(owner).or_insert(true) &= is_gone[index];
            }
        }
    }
    let mut is_gone = is_gone.into_iter();
    trace.events.retain(|_| is_gone.next() == Some(false));
}

/// Gives each call to the thread that `choose` names for its index, if it names one, along with its schedule.
pub fn reassign(trace: &mut Trace, choose: impl FnMut(usize) -> Option<ThreadId>) {
    let (owners, chosen) = (owners(trace), (0..trace.events.len()).map(choose).collect::<Vec<_>>());
    for (event, owner) in trace.events.iter_mut().zip(owners) {
        event.thread = chosen[owner].unwrap_or(event.thread);
    }
}

/// Moves all events of the threads for which `is_moved` holds to the thread `to`.
pub fn merge_threads(trace: &mut Trace, is_moved: impl Fn(ThreadId) -> bool, to: ThreadId) {
    // Removing the first event could make another thread the main one, so it is replaced instead.
    if let Some(first) = trace.events.first_mut().filter(|first| first.op == Op::Detach) {
        first.op = Op::Attach;
    }
    // The merged thread exits only if the last of them did.
    let is_merged = |event: &Event| is_moved(event.thread) || event.thread == to;
    let last = trace.events.iter().rposition(|event| is_merged(event) && event.op != Op::Resume);
    let is_spare = |&index: &usize| match trace.events[index] {
        event @ Event { op: Op::Detach, .. } => is_merged(&event) && Some(index) != last,
        event => event.op == Op::Attach && is_moved(event.thread) && index > 0,
    };
    let spare: Vec<_> = (0..trace.events.len()).filter(is_spare).collect();
    remove_at(trace, &spare);
    let threads = trace.events.iter_mut().flat_map(|event| [Some(&mut event.thread), event.after.as_mut()]).flatten();
    threads.filter(|thread| is_moved(**thread)).for_each(|thread| *thread = to);
}
