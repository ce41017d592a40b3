//! Finds the other ways in which a failure shows, by varying the end of its trace.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lma_replayer::{Contract, Kind, Options, Replayer, Signature};
use lmatrace::{Entry, Event, ObjectId, Op, Pattern, Profile, ThreadId, Trace};

use crate::Reduced;

const CONTINUATIONS: usize = 60;
const LEAST_CONTINUATIONS: usize = 4;
/// A continuation allocates no more than this in all.
const MOST_BYTES: u64 = 256 << 20;

/// Where a thread gets stuck, and how lost memory is noticed, depend on chance more than on the cause.
pub fn general(signature: &Signature) -> Signature {
    match signature.kind {
        Kind::Hang | Kind::Deadlock | Kind::Livelock => Kind::Hang.into(),
        Kind::Overlap | Kind::Corruption => Kind::Overlap.into(),
        Kind::Leak | Kind::LostCapacity => Kind::Leak.into(),
        _ => signature.clone(),
    }
}

/// Whether it can come of any damage to the heap. The signature is [`general`].
pub fn is_damage(signature: &Signature) -> bool {
    matches!(signature.kind, Kind::Overlap | Kind::UnusableMemory | Kind::Crash | Kind::Hang | Kind::Detector)
}

/// The general signatures of the failure and of its variations.
pub fn of(reduced: &Reduced, replayer: &Replayer, time: Duration) -> BTreeSet<Signature> {
    let (Reduced { trace, finding, .. }, start) = (reduced, Instant::now());
    let own = general(&finding.signature);
    let mut symptoms = BTreeSet::from([own.clone()]);
    if trace.header.profile == Profile::Collector || own.kind == Kind::Leak {
        return symptoms;
    }
    let contract = &replayer.candidate().contract;
    let run = |trace: &Trace, ignored: &[Signature]| {
        let options = Options { is_quick: true, ..replayer.options().ignoring(&reduced.ignored).ignoring(ignored) };
        Some(general(&replayer.observe(trace, &options).ok()?.verdict.finding?.signature))
    };
    let failing = finding.event.map_or(trace.events.len(), |number| number as usize).min(trace.events.len());

    // Another entry point may break another rule for a reason of its own, so only the same kind of breach counts.
    let others = other_entry_points(trace, failing, contract);
    symptoms.extend(others.filter_map(|trace| run(&trace, &[])).filter(|symptom| symptom.kind == own.kind));

    let (rng, looked_past) = (&mut Rng::with_seed(0), [Signature::from(finding.kind)]);
    let rounds = (0..CONTINUATIONS).take_while(|&round| round < LEAST_CONTINUATIONS || start.elapsed() < time);
    for round in rounds {
        // Most go on from before the failing event, which would end them.
        let looks_past = finding.kind.leaves_heap_usable() && round % 2 == 0;
        let end = if looks_past || round % 4 == 1 { failing } else { failing.saturating_sub(1 + rng.usize(..6) / 4) };
        let longer = continued(trace, end, contract, rng);
        symptoms.extend(run(&longer, if looks_past { &looked_past } else { &[] }).filter(is_damage));
    }
    symptoms
}

fn unused_object(trace: &Trace) -> ObjectId {
    trace.ops().filter_map(|op| op.object()).max().unwrap_or(0) + 1
}

/// The trace up to its failing event, with the same size asked for through each of the other functions.
fn other_entry_points(trace: &Trace, failing: usize, contract: &Contract) -> impl Iterator<Item = Trace> {
    let (last, object) = (failing.checked_sub(1).map(|index| trace.events[index]), unused_object(trace));
    let ways = last.and_then(|last| Some((last, last.op.size()?, last.op.failed()))).map(|(last, size, failed)| {
        let alloc = |align, via| vec![Op::Alloc { object, size, align, via, failed }];
        let count = if let Op::Calloc { count, size, .. } = last.op { count.checked_mul(size) } else { Some(size) };
        let ways = [
            alloc(0, Entry::Malloc),
            alloc(last.op.align().unwrap_or(16), Entry::Memalign),
            vec![Op::Calloc { object, count: 1, size, failed }],
            vec![Op::malloc(object, 1), Op::Realloc { object, size, from_null: false, failed }],
        ];
        // No other function can be asked for a product that overflows.
        ways.into_iter().filter(move |_| count.is_some()).map(move |ops| (last.thread, ops))
    });
    ways.into_iter().flatten().map(move |(thread, ops)| {
        let calls = ops.into_iter().filter_map(|op| contract.fit(op)).map(|op| Event::new(thread, op));
        with_events(trace, failing - 1, calls)
    })
}

/// The trace's first `end` events, and then random calls with its sizes and on its threads.
fn continued(trace: &Trace, end: usize, contract: &Contract, rng: &mut Rng) -> Trace {
    let (mut live, mut threads) = (Vec::<(ThreadId, ObjectId)>::new(), Vec::new());
    for Event { thread, op, .. } in &trace.events[..end] {
        live.retain(|it| !op.frees() || op.object() != Some(it.1));
        live.extend(op.object().filter(|_| op.creates()).map(|object| (*thread, object)));
        threads.retain(|other| other != thread);
        threads.extend((*op != Op::Detach).then_some(*thread));
    }
    let sizes: Vec<_> = trace.sizes().collect();
    let (mut events, mut bytes) = (Vec::new(), 0);
    let mut thread = threads.last().copied().unwrap_or(0);
    events.extend(rng.bool().then_some(Event::new(thread, Op::Recover)));
    // A link that the allocator reads from a block of zeros ends a list, where any other contents would crash it.
    let (is_zeroed, free_odds, burst) = (rng.u8(..3) == 0, rng.u8(..6), rng.usize(1..=16));
    let zeroing = |thread, object| Event::new(thread, Op::Write { object, pattern: Pattern::Zeros, seed: 0 });
    events.extend(live.iter().filter(|_| is_zeroed).map(|&(owner, object)| zeroing(owner, object)));
    for object in (unused_object(trace)..).take(4 << rng.usize(..9)) {
        if rng.usize(..burst) == 0 {
            thread = rng.choice(&threads).copied().unwrap_or(thread);
        }
        if !live.is_empty() && rng.u8(..10) < free_odds {
            let (owner, object) = live.swap_remove(rng.usize(..live.len()));
            events.push(Event::new(if contract.remote_free { thread } else { owner }, Op::free(object)));
        } else if let Some(&size) = rng.choice(&sizes).filter(|&&size| size <= MOST_BYTES - bytes) {
            bytes += size;
            events.extend(contract.fit(Op::malloc(object, size)).map(|op| Event::new(thread, op)));
            events.extend(is_zeroed.then(|| zeroing(thread, object)));
            live.push((thread, object));
        }
    }
    with_events(trace, end, events.into_iter())
}

fn with_events(trace: &Trace, end: usize, more: impl Iterator<Item = Event>) -> Trace {
    let events = trace.events[..end].iter().copied().chain(more).collect();
    let mut longer = Trace { header: trace.header.clone(), events };
    longer.repair();
    longer
}
