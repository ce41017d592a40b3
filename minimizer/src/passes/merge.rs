//! Passes that replace several calls by fewer, larger ones. They help where no call can simply be removed, as when the
//! failure needs a full heap.

use foldhash::HashMap;
use lmatrace::{Call, Op, Profile, Trace, Verb};

use crate::Problem;
use crate::edit::{distinct, indices, remove_at, resize, size_mut};

/// Passes that try each event several ways wait until the trace is this short.
pub const SHORT: usize = 400;

fn creations(trace: &Trace) -> Vec<usize> {
    indices(trace, |op| op.creates() && !op.failed())
}

/// Adds the size of the request at `gone` to the one at `kept`.
fn absorb(trace: &mut Trace, kept: usize, gone: usize) {
    let more = trace.events[gone].op.size().unwrap_or(0);
    if let Some(size) = size_mut(&mut trace.events[kept].op) {
        *size = size.saturating_add(more);
    }
}

/// Shares the bytes of all objects since the last snapshot among a few of them, for a failure that needs only the amount.
pub fn consolidate(problem: &mut Problem<'_>) {
    const MOST_BYTES: u64 = 128 << 20;
    let best = problem.best();
    let start = best.events.iter().rposition(|event| event.op == Op::Snapshot).unwrap_or(0);
    let objects: Vec<_> = creations(best).into_iter().filter(|&index| index >= start).collect();
    let peak = best.checked().flatten().map(|event| event.live_bytes).max().unwrap_or(0).min(MOST_BYTES);
    let counts: Vec<usize> = [1, 2, 4, 8, 16, 32].into_iter().filter(|count| 3 * count <= objects.len()).collect();
    if best.header.profile == Profile::Manual && peak >= 1 << 20 {
        problem.first_of(&counts, |trace, &count| {
            let kept: Vec<_> = objects.iter().copied().step_by(objects.len().div_ceil(count)).collect();
            // Each block had some bytes of the allocator's beside it.
            let share = ((peak + peak / 4) / kept.len() as u64).next_multiple_of(4096);
            kept.iter().for_each(|&index| size_mut(&mut trace.events[index].op).into_iter().for_each(|it| *it = share));
            remove_at(trace, &objects.iter().copied().filter(|index| !kept.contains(index)).collect::<Vec<_>>());
        });
    }
}

/// Merges objects in pairs, first among all objects and then among those of one order of magnitude.
pub fn halve_and_double(problem: &mut Problem<'_>) {
    let magnitude = |op: Op| op.size().map(u64::leading_zeros);
    loop {
        let best = problem.best();
        let groups = distinct(creations(best).into_iter().map(|index| magnitude(best.events[index].op)));
        let choices: Vec<_> = [None].into_iter().chain(groups).flat_map(|group| [(group, 0), (group, 1)]).collect();
        let found = problem.first_of(&choices, |trace, &(group, kept)| {
            let mut members = creations(trace);
            members.retain(|&index| group.is_none() || magnitude(trace.events[index].op) == group);
            let pairs = members.as_chunks::<2>().0;
            pairs.iter().for_each(|pair| absorb(trace, pair[kept], pair[1 - kept]));
            remove_at(trace, &pairs.iter().map(|pair| pair[1 - kept]).collect::<Vec<_>>());
        });
        if found.is_none() {
            return;
        }
    }
}

/// Keeps the pattern of allocating and freeing, with fewer and larger blocks. Fewer of those fill a cache or a span.
pub fn scale(problem: &mut Problem<'_>) {
    const WORTHWHILE_CALLS: u64 = 20;
    let calls = problem.best().calls();
    if !(WORTHWHILE_CALLS..=4 * SHORT as u64).contains(&calls) || problem.is_flaky() {
        return;
    }
    let strides = [64, 32, 16, 8, 4, 2].into_iter().filter(|&stride| stride < calls);
    let choices: Vec<_> = strides.flat_map(|stride| (8..=17).map(move |shift| (stride, 1 << shift))).collect();
    problem.first_of(&choices, |trace, &(stride, size)| {
        keep_one_in(trace, stride);
        resize(trace, |old| size.max(old));
    });
}

/// Keeps one in `stride` of the objects that each thread frees, and of those that it leaves live. Its last free and its
/// first allocation always stay, since the heap turns between growing and shrinking there.
fn keep_one_in(trace: &mut Trace, stride: u64) {
    let (mut kept, mut counts) = (HashMap::default(), HashMap::default());
    let frees = trace.events.iter().rev().filter(|event| event.op.frees());
    for event in frees.chain(trace.events.iter().filter(|event| event.op.creates())) {
        kept.entry(event.op.object()).or_insert_with(|| {
            let count = counts.entry((event.thread, event.op.frees())).or_insert(0);
            std::mem::replace(count, *count + 1) % stride == 0
        });
    }
    remove_at(trace, &indices(trace, |op| op.creates() && !op.failed() && !kept[&op.object()]));
}

/// Merges two objects that were created close together.
pub fn neighbours(problem: &mut Problem<'_>) {
    let count = creations(problem.best()).len();
    if problem.best().events.len() > SHORT {
        return;
    }
    let pairs =
        (1..count).rev().flat_map(|later| (later.saturating_sub(2)..later).rev().map(move |earlier| (earlier, later)));
    let choices: Vec<_> = pairs.flat_map(|(earlier, later)| [(earlier, later), (later, earlier)]).collect();
    problem.each_of(&choices, |trace, &(kept, gone)| {
        let creations = creations(trace);
        if let (Some(&kept), Some(&gone)) = (creations.get(kept), creations.get(gone)) {
            absorb(trace, kept, gone);
            remove_at(trace, &[gone]);
        }
    });
}

/// Replaces an allocation and its `realloc` by one allocation of the final size, at the position of either.
pub fn reallocs(problem: &mut Problem<'_>) {
    if problem.best().events.len() > SHORT {
        return;
    }
    let choices: Vec<_> =
        (0..problem.best().events.len()).rev().flat_map(|index| [(index, true), (index, false)]).collect();
    problem.each_of(&choices, |trace, &(index, is_early)| {
        let Some(
            &Op::Realloc { object, size, from_null: false, failed: false }
            | &Op::Call(Call { verb: Verb::Realloc, object, size, count: 1, failed: false, .. }),
        ) = trace.events.get(index).map(|event| &event.op)
        else {
            return;
        };
        let is_creation = |event: &lmatrace::Event| event.op.creates() && event.op.object() == Some(object);
        let Some(creation) = trace.events[..index].iter().rposition(is_creation) else { return };
        let mut op = trace.events[creation].op;
        size_mut(&mut op).into_iter().for_each(|old| *old = size);
        let (kept, gone) = if is_early { (creation, index) } else { (index, creation) };
        trace.events[kept].op = op;
        // Removing an allocation would also remove the other events of its object, so it is replaced first.
        trace.events[gone].op = Op::Maintain;
        remove_at(trace, &[gone]);
    });
}

/// Leaves a local minimum: removes an object or two while it changes other sizes at random.
pub fn perturb(problem: &mut Problem<'_>) {
    const ATTEMPTS_PER_CALL: u64 = 60;
    let calls = problem.best().calls();
    if calls < 3 || problem.best().events.len() > SHORT || problem.is_flaky() {
        return;
    }
    let seeds: Vec<u64> = (0..(calls * ATTEMPTS_PER_CALL).min(2000)).collect();
    problem.first_of(&seeds, |trace, &seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let sizes: Vec<u64> = trace.sizes().collect();
        let total = sizes.iter().fold(0u64, |total, &size| total.saturating_add(size));
        let gone: Vec<_> = (0..random.usize(1..=3)).map(|_| random.usize(..trace.events.len())).collect();
        remove_at(trace, &gone);
        for _ in 0..random.usize(..4) {
            let Some(index) = random.choice(0..trace.events.len()) else { return };
            let other = random.choice(&sizes).copied().unwrap_or(0);
            if let Some(size) = size_mut(&mut trace.events[index].op).filter(|size| **size <= total) {
                let choices = [
                    other,
                    size.saturating_add(other),
                    size.saturating_mul(2),
                    *size / 2,
                    total / 2,
                    size.abs_diff(other),
                ];
                *size = choices[random.usize(..choices.len())];
            } else if index > 0 {
                let event = trace.events.remove(index);
                trace.events.insert(random.usize(..=trace.events.len()), event);
            }
        }
    });
}
