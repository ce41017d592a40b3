//! Reads a recipe as a trace for a garbage collector, which asks only what its contract promises.

mod edits;
mod habits;
mod heap;
mod shapes;

use fastrand::Rng;
use lma_replayer::candidate::{Feature, Promises};
use lmatrace::{Concurrency, Trace};

use super::{magnitude, weighted};
use crate::recipe::Recipe;
use habits::Habits;
use heap::{Heap, Pace};
pub use shapes::Shape;

/// Deep enough to overflow the stack of a marker that recurses.
const LONG_CHAIN: usize = 1_000_000;
/// An edit takes a hundred times as long when the collector works at each allocation, or in some ways.
const MOST_SLOW_EDITS: usize = 16;

/// How a trace uses threads, with the number of its mutators.
#[derive(Clone, Copy)]
enum Kind {
    Turns(u32),
    /// They run freely.
    Overlapping(u32),
    /// They run beside the collector, under the controlled scheduler.
    Race(u32),
}

pub fn generate(
    promises: &Promises,
    may_use_threads: bool,
    is_controlled: bool,
    Recipe { head, phases }: &Recipe,
) -> Trace {
    // The long chain takes seconds to replay, so it must be rare.
    if head.length == u8::MAX && head.ending == 0 {
        return workload(promises, Shape::Chain, LONG_CHAIN, head.seed.into());
    }
    let is_threaded = may_use_threads && promises.has(Feature::Threads);
    let (is_controlled, overlaps) = (is_threaded && is_controlled, is_threaded && promises.has(Feature::Overlapping));
    let kinds = [
        (if is_controlled { 3 } else { 12 }, Kind::Turns(1)),
        (is_threaded.into(), Kind::Turns(2 + u32::from(head.threads % 2))),
        (if overlaps && !is_controlled { 4 } else { 0 }, Kind::Overlapping(2 + u32::from(head.threads % 3))),
        (if is_controlled { 8 } else { 0 }, Kind::Race(1)),
        (if is_controlled && overlaps { 6 } else { 0 }, Kind::Race(2)),
    ];
    let kind @ (Kind::Turns(threads) | Kind::Overlapping(threads) | Kind::Race(threads)) =
        weighted(head.threads, &kinds);
    let most = weighted(head.length, &[(10, 8), (24, 24), (12, 80), (3, 300), (1, 1500)]);
    let mut heap = Heap::new(promises, head.seed.into(), threads);
    match kind {
        Kind::Overlapping(_) => heap.set_concurrency(Concurrency::Jittered),
        // Otherwise the collector's own threads would run freely, and a finding might not repeat.
        Kind::Turns(1) | Kind::Race(_) if is_controlled => heap.set_concurrency(Concurrency::Controlled),
        _ => {}
    }
    let is_race = matches!(kind, Kind::Race(_));
    if is_race {
        heap.lend_threads(1 + u32::from(head.budget % 4 == 0));
    }
    // Each of the overlapping threads goes through all phases.
    let rounds = if matches!(kind, Kind::Overlapping(_)) { threads } else { 1 };
    let phases = phases.iter().take(if is_race { 2 } else { usize::MAX }).enumerate();
    for (round, (number, phase)) in phases.flat_map(|phase| (0..rounds).map(move |round| (round, phase))) {
        heap.rng = Rng::with_seed(u64::from(phase.seed) + u64::from(round));
        heap.switch_thread(if number == 0 { round } else { u32::from(phase.thread) + round });
        // Most traces keep to one way of collecting, since a change of mode tends to reset the collector.
        heap.pace = Pace::new(promises, if head.schedule < 200 { head.mode } else { phase.setup }, phase.spread);
        // Most traces also keep to two kinds of object, and some to one.
        let [one, other] = if phase.entry < 160 { head.shared_seed } else { phase.size }.to_le_bytes();
        heap.forms = [one, if phase.entry % 4 == 0 { one } else { other }];
        let habits = Habits::new(promises, if phase.order < 176 { head.seed } else { phase.seed }.into());
        let most_edits = if habits.is_slow() { MOST_SLOW_EDITS } else { usize::MAX };
        if promises.has(Feature::Pressure) && rounds == 1 && !is_race && phase.align.is_multiple_of(12) {
            let habits = habits.for_a_sweep(&mut heap.rng);
            heap.set_habits(habits);
            shapes::sweep_refusals(&mut heap, MOST_SLOW_EDITS);
            continue;
        }
        heap.set_habits(if rounds > 1 { habits.without_pressure() } else { habits });
        if is_race {
            shapes::race(&mut heap, number == 0);
            continue;
        }
        let count = magnitude((f64::from(phase.count) / 255.0).sqrt(), most) as usize;
        weighted(phase.shape, shapes::WEIGHTS).build(&mut heap, count.min(most_edits));
        match phase.share {
            ..96 => shapes::probe(&mut heap),
            96..160 => heap.let_age(1 + phase.share % 3),
            160..192 => shapes::probe_twice(&mut heap),
            _ => {}
        }
    }
    heap.finish(head.ending >= 128)
}

/// One shape of about this many objects or edits, with the same number of collections at any size.
pub fn workload(promises: &Promises, shape: Shape, size: usize, seed: u64) -> Trace {
    const COLLECTOR_STEPS: f64 = 200.0;
    let mut heap = Heap::new(promises, seed, 1);
    heap.pace = Pace {
        rate: (COLLECTOR_STEPS / size.max(1) as f64).min(0.3),
        most_steps: size as u64,
        ..Pace::new(promises, 0, 0)
    };
    shape.build(&mut heap, size);
    heap.finish(true)
}

#[cfg(test)]
mod tests {
    use lmatrace::Op;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use strum::IntoEnumIterator;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_give_a_valid_trace_within_the_contract(input in prop::collection::vec(any::<u8>(), 0..200), mask: u32) {
            let promises = Promises { capabilities: Feature::iter().filter(|&it| mask & it as u32 != 0).collect(), cycles: 1 };
            let trace = generate(&promises, true, promises.has(Feature::Concurrent), &Recipe::decode(&input));
            prop_assert_eq!(trace.validate().map_err(|cause| cause.to_string()), Ok(()));
            for event in trace.events {
                prop_assert!(event.thread == 0 || promises.has(Feature::Threads));
                prop_assert!(!matches!(event.op, Op::Graph(op) if !promises.admits(op)), "{event}");
            }
        }
    }
}
