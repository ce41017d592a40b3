//! Long runs of cheap calls, which reach an allocator's periodic housekeeping and wrap its counters. With threads,
//! they find by sheer numbers the races that need a heap with a long history.

use std::collections::VecDeque;

use lmatrace::ThreadId;

use super::builder::Live;
use super::{PhaseState, Shape, magnitude, weighted};

pub const SHAPES: &[(u32, Shape)] = &[(4, long_life), (1, tall_wave)];
pub const THREADED_SHAPES: &[(u32, Shape)] = &[(1, overlapping_lives)];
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

fn tall_wave(state: &mut PhaseState<'_>) {
    state.requests.keep_below(64);
    state.trace.touched_left = u64::MAX;
    let objects = state.create_many(CALLS);
    state.free_all(objects);
}

/// A thread, the blocks that it works with, and those of another thread that it is to free.
type Life = (ThreadId, Vec<Live>, Vec<Live>);

/// A few threads run at any time. In each turn one starts and one exits, and each frees blocks that another has made.
fn overlapping_lives(state: &mut PhaseState<'_>) {
    let ceiling = weighted(state.phase.setup, &[(1, 2 << 10), (3, 32 << 10), (2, 500 << 10)]);
    state.requests.keep_below(ceiling);
    if state.rng.u8(..3) > 0 {
        state.requests.vary_size_class();
    }
    state.trace.touched_left = u64::MAX;
    let (width, work) = (state.rng.usize(2..=7), 16 * magnitude(state.rng.f64(), 24) as usize);
    let (target, has_remote_frees) =
        (magnitude(state.rng.f64().sqrt(), 2 * work as u64) as usize, state.generator.contract.remote_free);
    let mut lives = VecDeque::<Life>::new();
    for _ in 0..CALLS / 4 / (width * work) + width {
        lives.push_back((state.trace.spawn(), Vec::new(), Vec::new()));
        // All edges come first, so that the threads then run side by side.
        let shift = state.rng.usize(1..=width);
        for index in (0..lives.len()).filter(|_| has_remote_frees) {
            let source = (index + shift) % lives.len();
            let objects = &mut lives[source].1;
            let kept = if source == 0 { 0 } else { objects.len() / 2 };
            let mut taken = objects.split_off(kept);
            state.trace.thread = lives[index].0;
            taken.pop().into_iter().for_each(|live| state.trace.free(live));
            state.rng.shuffle(&mut taken);
            lives[index].2.extend(taken);
        }
        for (thread, own, taken) in &mut lives {
            state.trace.thread = *thread;
            for _ in 0..state.rng.usize(work / 2..=work) {
                match taken.pop_if(|_| state.rng.u8(..3) == 0) {
                    Some(live) => state.trace.free(live),
                    None => state.churn_once(own, target, 0),
                }
            }
        }
        if lives.len() > width {
            let (thread, own, taken) = lives.pop_front().expect("there are several");
            state.trace.thread = thread;
            state.free_all(taken);
            if has_remote_frees {
                lives[0].2.extend(own)
            } else {
                state.free_all(own)
            }
            state.trace.exit_after(None);
        }
    }
    state.trace.switch_thread(0);
}
