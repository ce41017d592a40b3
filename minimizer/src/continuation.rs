//! Random calls that may bring to light the damage that a trace has done.

use fastrand::Rng;
use lmatrace::{Event, ObjectId, Op, ThreadId, Trace};

/// Appends up to `count` events. They repeat the `requests` for new objects, free live objects, and now and then ask
/// the allocator to tidy up. The trace has to be repaired afterwards.
pub fn continue_at_random(trace: &mut Trace, requests: &[Op], count: usize, rng: &mut Rng) {
    let mut owners = std::collections::BTreeMap::<ObjectId, ThreadId>::new();
    let mut threads = Vec::new();
    for &Event { thread, op, .. } in &trace.events {
        match op.object() {
            Some(object) if op.creates() => _ = owners.insert(object, thread),
            Some(object) if op.frees() => _ = owners.remove(&object),
            _ => {}
        }
        threads.retain(|&other| other != thread);
        threads.extend((op != Op::Detach).then_some(thread));
    }
    let mut live: Vec<_> = owners.into_iter().collect();
    let unused = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0).saturating_add(1);
    let mut thread = threads.last().copied().unwrap_or(0);
    let (free_odds, burst, tidy_odds) = (rng.u8(..6), rng.usize(1..=16), [0, 0, 1, 4][rng.usize(..4)]);
    let frees_remotely = rng.bool();
    for object in (unused..u64::MAX).take(count) {
        if rng.usize(..burst) == 0 {
            thread = rng.choice(&threads).copied().unwrap_or(thread);
        }
        if rng.u8(..32) < tidy_odds {
            trace.events.push(Event::new(thread, Op::Maintain));
        } else if !live.is_empty() && rng.u8(..10) < free_odds {
            let (object, owner) = live.swap_remove(rng.usize(..live.len()));
            let is_remote = frees_remotely || !threads.contains(&owner);
            trace.events.push(Event::new(if is_remote { thread } else { owner }, Op::free(object)));
        } else if let Some(mut op) = rng.choice(requests).copied() {
            op.object_mut().into_iter().for_each(|id| *id = object);
            live.extend(op.object().map(|object| (object, thread)));
            trace.events.push(Event::new(thread, op));
        }
    }
}
