//! Blocks past 4 GiB, where sizes and offsets no longer fit in 32 bits, and heaps that are freed and left idle.

use lma_replayer::{Options, release};
use lmatrace::Op;

use super::{PhaseState, Shapes, magnitude, weighted};
use crate::method::Shape;

pub const SHAPES: Shapes = &[(1, (Shape::HugeBlocks, huge_blocks))];
pub const RELEASE_SHAPES: Shapes = &[(1, (Shape::FreeAndWait, free_and_wait))];
const GIB: u64 = 1 << 30;
/// The most that a trace touches to see it given back.
const MOST_TOUCHED: u64 = GIB;

/// A few blocks, whose pages stay untouched but for samples, among small ones.
fn huge_blocks(state: &mut PhaseState<'_>) {
    state.trace.touched_left = u64::MAX;
    let lazy = state.generator.size_classes.lazy;
    for index in 0..state.rng.u8(1..=3) {
        let base = weighted(state.rng.u8(..), &[(1, 2 * GIB), (6, 4 * GIB), (1, 5 * GIB), (1, 8 * GIB)]);
        // Cut to 32 bits, the size is that of an ordinary block.
        let size = if state.rng.bool() { state.requests.near(base) } else { base + state.requests.size() };
        let request = match state.rng.u8(..4) {
            // Memory that has been used before would have to be cleared.
            0 if lazy.calloc && index == 0 => {
                Op::Calloc { object: 0, count: 1 << 16, size: size.div_ceil(1 << 16), failed: false }
            }
            1 => {
                let align = state.requests.align(size);
                state.requests.aligned(size, align)
            }
            _ => Op::malloc(0, size),
        };
        // The other end of a realloc is mostly large too, since what is lost lies at the end of what is copied.
        let other = if state.rng.u8(..4) == 0 { state.requests.size().max(1) } else { 40 << 20 >> state.rng.u32(..12) };
        let grows = state.rng.u8(..3) == 0;
        let Some(mut live) = state.trace.create(if grows { Op::malloc(0, other) } else { request }) else { continue };
        if grows {
            state.trace.resize(&mut live, size, false);
        }
        let neighbours = state.create_many(state.count.min(8));
        state.trace.pool.extend(neighbours);
        match state.rng.u8(..4) {
            0 | 1 => state.trace.resize(&mut live, other, false),
            // Only for a plain block is it known that no page is copied.
            2 if lazy.realloc && request.align().is_none() => state.trace.resize(&mut live, size + GIB, false),
            _ => {}
        }
        if state.rng.bool() { state.trace.free(live) } else { state.trace.pool.push(live) }
    }
}

/// Touches far more than an allocator may keep, frees it, and ends with the `idle` that has a replay wait for it to go back.
fn free_and_wait(state: &mut PhaseState<'_>) {
    let contract = &state.generator.contract;
    let promised = contract.returns_memory_within.map_or(0, |delay| delay.as_millis() as u64);
    let touched = (release::reserve(contract) * state.rng.u64(8..=14) / 4 + (16 << 20)).min(MOST_TOUCHED);
    let most = contract.max_size.unwrap_or(u64::MAX).min(8 << 20);
    let idle = |state: &mut PhaseState<'_>, most: u64| {
        let millis = magnitude(state.rng.f64().sqrt(), most.min(u32::MAX.into())) as u32;
        state.trace.push(Op::Idle { millis });
        state.rng.bool().then(|| state.trace.push(Op::Maintain));
    };
    state.trace.touched_left = u64::MAX;
    state.trace.keep(Op::malloc(0, 16));
    state.trace.free_pool();
    state.trace.snapshot();
    // A timer that has run out once may never be set again.
    for waves_left in (0..weighted(state.phase.setup, &[(2, 1), (1, 2)])).rev() {
        let is_threaded = contract.threads && state.generator.scope.threads && state.rng.u8(..4) == 0;
        is_threaded.then(|| state.trace.spawn());
        let least =
            weighted(state.rng.u8(..), &[(1, 1 << 10), (2, 8 << 10), (4, 64 << 10), (5, 256 << 10), (3, 2 << 20)]);
        let (mut size, is_mixed) = (least, state.rng.u8(..3) == 0);
        let (mut objects, mut sum) = (Vec::new(), 0);
        while sum < touched && state.trace.has_room() {
            if is_mixed || sum == 0 {
                size = (least * magnitude(state.rng.f64(), 8)).min(most);
            }
            objects.extend(state.trace.create(Op::malloc(0, size)));
            sum += size.clamp(1, Options::WHOLE);
        }
        if waves_left == 0 && !is_threaded && !objects.is_empty() && state.rng.u8(..4) == 0 {
            objects.swap_remove(state.rng.usize(..objects.len()));
        }
        state.arrange(&mut objects);
        // The rest is freed after a pause or after the thread's exit, while the first part is already due.
        let split =
            weighted(state.rng.u8(..), &[(3, objects.len()), (1, 1), (1, objects.len() / 8)]).min(objects.len());
        let rest = objects.split_off(if is_threaded && !contract.remote_free { objects.len() } else { split });
        state.free_all(objects);
        if is_threaded {
            state.trace.exit_after(None);
            state.trace.switch_thread(0);
        }
        (!rest.is_empty()).then(|| idle(state, promised));
        state.free_all(rest);
        (0..waves_left * state.rng.u8(1..=6)).for_each(|_| idle(state, 2 * promised));
    }
    idle(state, promised / 2);
}
