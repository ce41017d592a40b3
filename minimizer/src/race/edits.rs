//! Random edits of a trace and its schedule. Most keep its length or add to it, so that the search can leave a trace
//! from which no call can be removed.

use fastrand::Rng;
use lmatrace::{Event, Op, Trace};

use super::FEW_THREADS;
use crate::edit::{self, few, indices, owners, remove_at, threads};

/// The first event of `trace` is the `attach` of its main thread, and stays so.
pub fn edited(trace: &Trace, rng: &mut Rng) -> Trace {
    let mut edited = trace.clone();
    // An edit may not apply, or change nothing.
    for _ in 0..20 {
        let is_crowded = threads(&edited).len() > FEW_THREADS && rng.u8(..4) == 0;
        let edit = match rng.u8(..63) {
            _ if is_crowded => merge_threads,
            0..20 => remove_alike,
            20..26 => remove_stretch,
            26..28 => remove_scattered,
            28..31 => drop_preemption,
            31 => preempt_maintenance,
            32..41 => reassign_alike,
            41..43 => merge_threads,
            43..52 => move_event,
            52..55 => swap_objects,
            55..59 => repeat_request,
            59..62 => add_free,
            _ => resize,
        };
        edit(&mut edited, rng);
        if edited != *trace && rng.u8(..4) != 0 {
            break;
        }
    }
    // After an edit the damage may show only a few requests later. What follows the failure is dropped again.
    let threads = threads(&edited);
    for _ in 0..rng.usize(..16) {
        let Some(op) = new_request(&edited, rng) else { break };
        edited.events.push(Event::new(threads[rng.usize(..threads.len())], op));
    }
    // `repair` adds back the happens-before edges that are still needed.
    edited.events.iter_mut().for_each(|event| event.after = None);
    edited.repair();
    edited
}

fn any(trace: &Trace, rng: &mut Rng, is_wanted: impl Fn(Op) -> bool) -> Option<usize> {
    rng.choice(indices(trace, |op| op != Op::Attach && is_wanted(op)))
}

fn any_call(trace: &Trace, rng: &mut Rng) -> Option<usize> {
    any(trace, rng, |op| !op.is_scheduling())
}

/// The indices of a preemption and of its call.
fn any_preemption(trace: &Trace, rng: &mut Rng) -> Option<(usize, usize)> {
    any(trace, rng, |op| matches!(op, Op::Preempt { .. })).map(|preemption| (preemption, owners(trace)[preemption]))
}

/// A copy of one of the trace's requests, for an object of its own.
fn new_request(trace: &Trace, rng: &mut Rng) -> Option<Op> {
    let mut op = trace.events[any(trace, rng, |op| op.creates())?].op;
    *op.object_mut()? = trace.ops().filter_map(|op| op.object()).max()?.checked_add(1)?;
    Some(op)
}

/// Chooses a few successive calls of one kind on one thread.
fn alike(trace: &Trace, rng: &mut Rng) -> Option<Vec<usize>> {
    let kind = |Event { thread, op, .. }: Event| (thread, op.creates(), op.frees(), op.is_scheduling());
    let first = any_call(trace, rng)?;
    let alike = (first..trace.events.len()).filter(|&index| kind(trace.events[index]) == kind(trace.events[first]));
    Some(alike.take(few(rng, trace.events.len() / 8 + 2)).collect())
}

fn remove_alike(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    alike(trace, rng).map(|alike| remove_at(trace, &alike))
}

fn remove_stretch(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let stretch = (any(trace, rng, |_| true)?..trace.events.len()).take(few(rng, trace.events.len() / 2));
    remove_at(trace, &stretch.collect::<Vec<_>>());
    Some(())
}

fn remove_scattered(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let scattered: Vec<_> = (0..=few(rng, 3)).filter_map(|_| any_call(trace, rng)).collect();
    remove_at(trace, &scattered);
    Some(())
}

/// Lets a preempted call run without a pause, at the position of either its start or its last `resume`.
fn drop_preemption(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let (owners, (_, call)) = (owners(trace), any_preemption(trace, rng)?);
    let mut parts: Vec<_> = (0..owners.len()).filter(|&index| owners[index] == call).collect();
    let kept = if rng.bool() { call } else { *parts.last()? };
    trace.events.swap(call, kept);
    parts.retain(|&index| index != kept);
    parts.into_iter().rev().for_each(|index| _ = trace.events.remove(index));
    Some(())
}

/// Replaces a preempted call by `maintain`, which may do at once what a call does only after many frees, such as
/// trimming the heap.
fn preempt_maintenance(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let (preemption, call) = any_preemption(trace, rng)?;
    let original = trace.events[call];
    trace.events[call].op = Op::Maintain;
    rng.bool().then(|| trace.events.insert(preemption, original))
}

fn reassign_alike(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let (alike, to) = (alike(trace, rng)?, rng.choice(threads(trace))?);
    edit::reassign(trace, |index| alike.contains(&index).then_some(to));
    Some(())
}

/// One thread takes over the calls of another, all of them or from some event on.
fn merge_threads(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let (from, to) = (rng.choice(threads(trace))?, rng.choice(threads(trace))?);
    if rng.u8(..4) == 0 {
        let (first, events) = (any_call(trace, rng)?, trace.events.clone());
        let is_moved = |index: usize| index >= first && events[index].thread == from && events[index].op != Op::Detach;
        edit::reassign(trace, |index| is_moved(index).then_some(to));
    } else {
        edit::merge_threads(trace, |thread| thread == from, to);
    }
    Some(())
}

/// Moves one event, together with its preemption.
fn move_event(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let last = any(trace, rng, |op| !matches!(op, Op::Preempt { .. }))?;
    let first = last - usize::from(matches!(trace.events[last - 1].op, Op::Preempt { .. }));
    let moved: Vec<_> = trace.events.drain(first..=last).collect();
    let distance = few(rng, trace.events.len());
    let to = if rng.bool() { first.saturating_sub(distance).max(1) } else { trace.events.len().min(first + distance) };
    trace.events.splice(to..to, moved);
    Some(())
}

/// The frees and reallocs of two objects change places.
fn swap_objects(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let is_use = |op: Op| !op.creates() && op.object().is_some();
    let (used, created) = (any(trace, rng, is_use)?, any(trace, rng, |op| op.creates())?);
    let (first, second) = (trace.events[used].op.object()?, trace.events[created].op.object()?);
    let objects = trace.events.iter_mut().filter(|event| is_use(event.op)).filter_map(|event| event.op.object_mut());
    for object in objects.filter(|object| [first, second].contains(object)) {
        *object = if *object == first { second } else { first };
    }
    Some(())
}

fn repeat_request(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let (beside, op) = (any_call(trace, rng)?, new_request(trace, rng)?);
    let place = beside - usize::from(matches!(trace.events[beside - 1].op, Op::Preempt { .. }));
    trace.events.insert(place, Event::new(trace.events[beside].thread, op));
    Some(())
}

fn add_free(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let created = any(trace, rng, |op| op.creates())?;
    let (thread, object) = (trace.events[created].thread, trace.events[created].op.object()?);
    remove_at(trace, &indices(trace, |op| op.frees() && op.object() == Some(object)));
    let place = rng.usize(created.min(trace.events.len() - 1)..trace.events.len()) + 1;
    trace.events.insert(place, Event::new(thread, Op::free(object)));
    Some(())
}

/// Changes all requests of one size to another size in the trace, or to a larger one, of which fewer blocks fill a
/// cache.
fn resize(trace: &mut Trace, rng: &mut Rng) -> Option<()> {
    let mut any_size = || trace.events[any(trace, rng, |op| op.size().is_some() && !op.failed())?].op.size();
    let (old, other) = (any_size()?, any_size()?);
    let new = if other == old { old.saturating_add(old / rng.u64(1..=4)) } else { other };
    edit::resize(trace, |size| if size == old { new } else { size });
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_series_of_edits_gives_a_valid_trace() {
        let text = "LMA-TRACE/1; concurrency controlled; attach; t1 preempt function=pop line=+1 kind=load; \
            t1 alloc o1 size=64; t2 calloc o2 size=4096; realloc o2 size=64 after=t2; t1 resume; t3 free o1 after=t1; \
            t2 preempt function=exit line=+2 kind=call; t2 detach; maintain; free o2; t2 resume; t3 fork; finish";
        let original = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
        for seed in 0..40 {
            let (mut trace, rng) = (original.clone(), &mut Rng::with_seed(seed));
            for _ in 0..50 {
                trace = edited(&trace, rng);
                assert_eq!(trace.validate().map_err(|cause| cause.to_string()), Ok(()), "{trace:?}");
                assert_eq!(trace.events[0].op, Op::Attach);
                trace.events.truncate(rng.usize(1..400));
            }
        }
    }
}
