//! Reads a recipe as a trace for a garbage collector, which asks only what its contract promises.

mod edits;
mod habits;
mod heap;
mod shapes;

use fastrand::Rng;
use lma_replayer::candidate::{Feature, Promises};
use lmatrace::Trace;

use super::{magnitude, weighted};
use crate::recipe::Recipe;
use habits::Habits;
use heap::{Heap, Pace};
pub use shapes::Shape;

/// Deep enough to overflow the stack of a marker that recurses.
const LONG_CHAIN: usize = 1_000_000;
/// An edit takes a hundred times as long when the collector works at each allocation.
const MOST_EDITS_WHILE_COLLECTING: usize = 16;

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
    let is_concurrent = is_threaded && is_controlled && head.threads % 4 != 0;
    let is_threaded = is_threaded && !is_concurrent;
    let threads = weighted(head.threads, &[(12, 1), (is_threaded.into(), 2), (is_threaded.into(), 3)]);
    let most = weighted(head.length, &[(10, 8), (24, 24), (12, 80), (3, 300), (1, 1500)]);
    let mut heap = Heap::new(promises, head.seed.into(), threads);
    // A schedule has only a few preemptions, so they would be lost in a long trace.
    let (most, phases) = if is_concurrent { (6, &phases[..phases.len().min(3)]) } else { (most, &phases[..]) };
    if is_concurrent {
        heap.lend_thread();
    }
    for phase in phases {
        heap.rng = Rng::with_seed(phase.seed.into());
        heap.switch_thread(phase.thread.into());
        // Most traces keep to one way of collecting, since a change of mode tends to reset the collector.
        heap.pace = Pace::new(promises, if head.schedule < 200 { head.mode } else { phase.setup }, phase.spread);
        // Most traces also keep to two kinds of object.
        heap.forms = if phase.entry < 160 { head.shared_seed } else { phase.size }.to_le_bytes();
        let habits = Habits::new(promises, if phase.order < 176 { head.seed } else { phase.seed }.into());
        let most_edits = if habits.opening.is_empty() { usize::MAX } else { MOST_EDITS_WHILE_COLLECTING };
        heap.set_habits(habits);
        let count = magnitude((f64::from(phase.count) / 255.0).sqrt(), most) as usize;
        weighted(phase.shape, shapes::WEIGHTS).build(&mut heap, count.min(most_edits));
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
