//! Long runs of cheap calls, which reach an allocator's periodic housekeeping and wrap its counters.

use super::{PhaseState, Shapes, magnitude, weighted};
use crate::method::Shape;

pub const SHAPES: Shapes = &[(2, (Shape::LongLife, long_life)), (1, (Shape::TallWave, tall_wave))];
/// More calls than a 16-bit counter holds.
const CALLS: usize = 70_000;

/// A small heap that is reused all the time, and so costs no page faults.
fn long_life(state: &mut PhaseState<'_>) {
    let ceiling = weighted(state.phase.setup, &[(6, 256), (3, 2 << 10), (2, 32 << 10), (1, 256 << 10)]);
    state.requests.keep_below(ceiling);
    if state.rng.bool() {
        state.requests.vary_size_class();
    }
    state.trace.touched_left = u64::MAX;
    let (mut objects, target) = (Vec::new(), magnitude(state.rng.f64().sqrt(), 500) as usize);
    let most = if ceiling > 32 << 10 { CALLS / 8 } else { 2 * CALLS };
    for _ in 0..state.rng.usize(most / 8..most) {
        state.churn_once(&mut objects, target, state.reallocs() / 4);
    }
    state.trace.pool.extend(objects);
}

/// So many small blocks are live at once.
fn tall_wave(state: &mut PhaseState<'_>) {
    state.requests.keep_below(64);
    state.rng.bool().then(|| state.requests.keep_to_one_size());
    state.trace.touched_left = u64::MAX;
    let objects = state.create_many(CALLS);
    state.free_all(objects);
}
