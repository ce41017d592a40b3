//! Generates steady cycles: stretches between two snapshots that free all that they allocate. A replay repeats them to
//! look for leaks.
//!
//! Many short cycles find more than one long cycle, since a leak shows only if it is a good part of its cycle's work.

use lmatrace::{DESTRUCTOR_ROUNDS, Op};

use super::{PhaseState, Shapes, magnitude, threads};
use crate::method::Shape;

pub const SHAPES: Shapes =
    &[(4, (Shape::FewCalls, few_calls)), (2, (Shape::ResizeSteps, resize_steps)), (2, (Shape::Wave, wave))];
pub const THREADED_SHAPES: Shapes = &[
    (1, (Shape::ProduceAndConsume, produce_and_consume)),
    (2, (Shape::ThreadLives, thread_lives)),
    (1, (Shape::EveryClass, every_class)),
    (1, (Shape::CyclesAtExit, calls_at_exit)),
];

impl PhaseState<'_> {
    fn steady_cycle(&mut self, round: impl FnOnce(&mut Self)) {
        // Some heaps reuse memory only once they, or one of their spans, are empty. A block that stays live prevents
        // that.
        if self.phase.setup >= 128 && self.rng.u8(..4) >= self.trace.pool.len().min(3) as u8 {
            self.trace.keep(self.requests.request());
        }
        self.trace.snapshot();
        round(self);
        self.trace.snapshot();
    }
}

fn few_calls(state: &mut PhaseState<'_>) {
    for _ in 0..state.count.clamp(4, 16) {
        state.requests.shift();
        state.phase.share = state.rng.u8(..);
        state.steady_cycle(|state| {
            let count = state.rng.usize(1..=3);
            let mut objects = state.create_many(count);
            (0..state.rng.usize(..=6)).for_each(|_| state.churn_once(&mut objects, count, 200));
            state.free_all(objects);
        });
    }
}

/// A block is resized by each power of two, since one of them is the unit in which the heap splits and joins.
fn resize_steps(state: &mut PhaseState<'_>) {
    for round in 0..3 {
        state.requests.shift();
        // Blocks with pages or a mapping of their own are resized by other code, and random sizes are rarely that large.
        let size = match round {
            0 => (32 << 10) + state.rng.u64(1..=96 << 10),
            1 => (128 << 10) * magnitude(state.rng.f64(), 64),
            _ => state.requests.size(),
        };
        let (size, shrinks) = (size.min(8 << 20), state.rng.u8(..3) > 0);
        for step in (3..=size.saturating_sub(1).max(1).ilog2()).rev().take(8).map(|shift| 1 << shift) {
            state.steady_cycle(|state| {
                let Some(mut live) = state.trace.create(Op::malloc(0, size)) else { return };
                state.trace.resize(&mut live, if shrinks { size - step } else { size + step }, false);
                state.trace.free(live);
            });
        }
    }
}

fn wave(state: &mut PhaseState<'_>) {
    state.count = state.count.min(400);
    state.steady_cycle(|state| {
        // The probe is well under the heap's capacity, so that a few cached blocks cannot make it fail.
        let capacity = state.generator.size_classes.capacity.filter(|_| state.rng.bool());
        if let Some(probe) = capacity.and_then(|capacity| state.trace.create(Op::malloc(0, capacity / 8))) {
            state.trace.free(probe);
        }
        let mut objects = state.create_many(state.count);
        for _ in 0..state.count * usize::from(state.phase.share % 2) {
            state.churn_once(&mut objects, state.count, state.reallocs());
        }
        state.free_all(objects);
    });
}

fn produce_and_consume(state: &mut PhaseState<'_>) {
    state.count = state.count.min(600);
    state.steady_cycle(|state| {
        let rest = threads::produce_and_consume(state);
        state.free_all(rest);
    });
}

/// One thread starts, works and exits, and another frees what it left.
fn thread_lives(state: &mut PhaseState<'_>) {
    for _ in 0..3 {
        state.requests.shift();
        if state.rng.u8(..3) == 0 {
            state.requests.vary_size_class();
        }
        (state.phase.share, state.count) = (state.rng.u8(..), magnitude(state.rng.f64().sqrt(), 100) as usize);
        state.steady_cycle(|state| {
            let rest = threads::generations(state, 1, 1);
            state.free_all(rest);
        });
    }
}

/// A thread uses each size class once and exits, so that it shows if one of its caches is left out of the clean-up.
fn every_class(state: &mut PhaseState<'_>) {
    const MOST_CLASSES: usize = 32;
    state.trace.touched_left = u64::MAX;
    // The leak of a small block would not show beside the work on a large one.
    for sizes in [4097..=65_536, 257..=4096, 1..=256] {
        let mut edges: Vec<_> = state.generator.size_classes.edges.iter().filter(|it| sizes.contains(*it)).collect();
        state.rng.shuffle(&mut edges);
        state.steady_cycle(|state| {
            state.trace.spawn();
            for &size in edges.into_iter().take(MOST_CLASSES) {
                state.trace.create(Op::malloc(0, size)).into_iter().for_each(|live| state.trace.free(live));
            }
            state.trace.exit_after(None);
            state.trace.switch_thread(0);
        });
    }
}

/// A thread calls from a key destructor, when the allocator has already taken leave of it.
fn calls_at_exit(state: &mut PhaseState<'_>) {
    let round = state.rng.u8(1..DESTRUCTOR_ROUNDS).min(state.generator.contract.destructor_rounds);
    state.steady_cycle(|state| {
        let left = state.wave_of(1, round);
        state.free_all(left);
    });
}
