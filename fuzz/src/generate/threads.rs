//! What several threads can do together in a phase.

use std::collections::VecDeque;

use lmatrace::{Op, Site};

use super::builder::Live;
use super::{PhaseState, Shapes, crowds, magnitude, weighted};
use crate::method::Shape;

pub const SHAPES: Shapes = &[
    (6, (Shape::SideBySide, side_by_side)),
    (7, (Shape::Pipeline, pipeline)),
    (6, (Shape::SharedPool, shared_pool)),
    (9, (Shape::ParallelWaves, parallel_waves)),
    (6, (Shape::ShortLives, short_lives)),
    (4, (Shape::CallsAtExit, crowds::calls_at_exit)),
    (2, (Shape::Forks, forks)),
];
pub const FAULT_SHAPES: Shapes = &[(1, (Shape::StarvedLives, starved_lives))];

impl PhaseState<'_> {
    /// Makes all threads wait at a barrier, so that the calls which follow really overlap.
    fn synchronise(&mut self) {
        if !self.trace.is_ordered() {
            for index in 0..self.trace.threads.len() {
                self.trace.switch_thread(index);
                self.trace.push(Op::YieldHint { micros: 0 });
            }
            self.trace.push(Op::Barrier);
        }
    }

    /// How many consecutive events of the trace go to one thread.
    fn burst(&mut self) -> usize {
        let most = if self.trace.is_ordered() { weighted(self.phase.align, &[(3, 2), (2, 12), (1, 100)]) } else { 128 };
        self.rng.usize(most / 4..most) + 1
    }
}

/// Each thread allocates and frees its own blocks, and never waits for another.
fn side_by_side(state: &mut PhaseState<'_>) {
    let mut pools = vec![Vec::new(); state.trace.threads.len()];
    let target = magnitude(state.rng.f64(), 200) as usize;
    state.synchronise();
    let mut left = state.count * 3;
    for index in (0..pools.len()).cycle() {
        state.trace.switch_thread(index);
        let burst = state.burst().min(state.count);
        (0..burst).for_each(|_| state.churn_once(&mut pools[index], target, state.reallocs()));
        left = left.saturating_sub(burst);
        if left == 0 {
            break;
        }
    }
    state.trace.pool.extend(pools.concat());
}

/// Each thread fills and drains, which takes blocks through its cache to the shared heap and back.
fn parallel_waves(state: &mut PhaseState<'_>) {
    let mut pools: Vec<Vec<Live>> = vec![Vec::new(); state.trace.threads.len()];
    let mut is_draining = vec![false; pools.len()];
    let height = magnitude(state.rng.f64().sqrt(), state.count.min(400) as u64) as usize;
    state.synchronise();
    let mut left = state.count * 4;
    while left > 0 {
        let index = state.rng.usize(..pools.len());
        state.trace.switch_thread(index);
        for _ in 0..state.burst().min(left) {
            let pool = &mut pools[index];
            is_draining[index] = pool.len() >= height || is_draining[index] && !pool.is_empty();
            match is_draining[index] {
                true if state.phase.order < 128 => state.trace.free(pool.remove(pool.len() - 1)),
                true => state.trace.free(pool.swap_remove(state.rng.usize(..pool.len()))),
                false => pool.extend(state.create()),
            }
            left -= 1;
        }
    }
    state.trace.pool.extend(pools.concat());
}

/// Producers allocate, and consumers free the blocks some time later. Returns the blocks that are still queued.
pub fn produce_and_consume(state: &mut PhaseState<'_>) -> Vec<Live> {
    let threads = state.trace.threads.len();
    let producers = 1 + state.phase.share as usize % (threads - 1).max(1);
    let lag = magnitude(state.rng.f64().sqrt(), state.count.min(600) as u64) as usize;
    let (mut queue, mut left) = (VecDeque::new(), state.count);
    while left > 0 {
        state.trace.switch_thread(state.rng.usize(..producers));
        let burst = state.burst().min(left);
        queue.extend(state.create_many(burst));
        left -= burst;
        while queue.len() > lag {
            state.trace.switch_thread(state.rng.usize(producers.min(threads - 1)..threads));
            let burst = state.burst().min(queue.len());
            for mut live in queue.drain(..burst).collect::<Vec<_>>() {
                if !state.maybe_resize(&mut live, state.reallocs()) && state.rng.u8(..) < 8 {
                    state.trace.push(Op::Transfer { object: live.object });
                }
                state.trace.free(live);
            }
        }
    }
    state.trace.switch_thread(threads - 1);
    queue.into()
}

fn pipeline(state: &mut PhaseState<'_>) {
    state.synchronise();
    let rest = produce_and_consume(state);
    state.trace.pool.extend(rest);
}

/// Divides the existing blocks among the threads, which all free, resize and replace them at once.
fn shared_pool(state: &mut PhaseState<'_>) {
    let mut objects = std::mem::take(&mut state.trace.pool);
    objects.extend(state.create_many(state.count));
    state.arrange(&mut objects);
    state.trace.push(Op::Barrier);
    // Round-robin, so that neighbours in memory go to different threads.
    let mut shares = vec![Vec::new(); state.trace.threads.len()];
    objects.into_iter().zip((0..shares.len()).cycle()).for_each(|(live, index)| shares[index].push(live));
    while shares.iter().any(|share| !share.is_empty()) {
        let index = state.rng.usize(..shares.len());
        state.trace.switch_thread(index);
        let keep = shares[index].len().saturating_sub(state.burst());
        for mut live in shares[index].split_off(keep) {
            state.maybe_resize(&mut live, state.reallocs());
            state.trace.free(live);
            if state.rng.u8(..) < state.phase.share {
                state.trace.keep(state.requests.request());
            }
        }
    }
}

/// Threads start, work and exit with live blocks, while others free what earlier ones left. Gives what is left.
pub fn generations(state: &mut PhaseState<'_>, most: u64, widest: u64) -> Vec<Live> {
    let mut orphans: Vec<Live> = Vec::new();
    let lives = magnitude(state.rng.f64(), most) as usize;
    let (width, work) = (magnitude(state.rng.f64(), widest) as usize, state.count.div_ceil(lives));
    for _ in 0..lives {
        if !state.trace.has_room() {
            break;
        }
        let mut started: Vec<_> = (0..width).map(|_| (state.trace.spawn(), Vec::new())).collect();
        for (thread, objects) in &mut started {
            state.trace.thread = *thread;
            objects.extend(state.create_many(work));
            let adopted = orphans
                .split_off(orphans.len() - state.rng.usize(..=orphans.len()) * usize::from(state.phase.share % 2));
            state.free_all(adopted);
        }
        for (thread, mut objects) in started {
            state.trace.thread = thread;
            state.arrange(&mut objects);
            let kept = weighted(state.phase.share, &[(2, 0), (1, 1), (2, objects.len() / 2), (2, objects.len())])
                .min(objects.len());
            // Without remote frees the thread must free all of its blocks before it exits.
            let mut left = objects.split_off(objects.len() - kept * usize::from(state.generator.contract.remote_free));
            objects.into_iter().for_each(|live| state.trace.free(live));
            state.trace.switch_thread(state.rng.usize(..8));
            // Another thread frees these just before the exit, so they may still be in the owner's queue of remote
            // frees.
            let pending = left.split_off(weighted(state.rng.u8(..), &[(4, left.len()), (1, left.len() / 2), (2, 0)]));
            let other = state.trace.thread;
            let awaited = (!pending.is_empty()).then_some(other);
            state.free_all(pending);
            // The other thread waits for the allocations and not for the exit, so its frees race with the exit.
            let racing = left.split_off(state.rng.usize(..=left.len()));
            racing.last().into_iter().for_each(|live| state.trace.push(Op::Transfer { object: live.object }));
            state.trace.thread = thread;
            state.trace.exit_after(awaited);
            state.trace.thread = other;
            state.free_all(racing);
            orphans.extend(left);
        }
    }
    orphans
}

fn short_lives(state: &mut PhaseState<'_>) {
    let orphans = generations(state, state.count.min(24) as u64, (state.count + 1).min(10) as u64);
    state.trace.pool.extend(orphans);
}

/// Memory runs out just as a thread makes its first call or exits, when an allocator makes or moves that thread's records.
fn starved_lives(state: &mut PhaseState<'_>) {
    state.trace.keep(state.requests.request());
    for _ in 0..state.count.clamp(2, 5) {
        let site = weighted(state.rng.u8(..), &[(6, Site::Growth), (1, Site::Mprotect), (1, Site::Munmap)]);
        let fault = Op::Fault { site, nth: magnitude(state.rng.f64().powi(2), 4) as u32, lasting: state.rng.bool() };
        let is_early = state.rng.u8(..4) > 0;
        is_early.then(|| state.trace.push(fault));
        state.trace.spawn();
        let mut objects = Vec::new();
        for round in 0..2 {
            (0..state.rng.u8(1..=4)).for_each(|_| state.churn_once(&mut objects, 3, state.reallocs()));
            (round == 0).then(|| state.trace.push(if is_early { Op::Recover } else { fault }));
        }
        state.free_all(objects);
        // The record of a thread that has exited would serve the next one.
        if !is_early || state.rng.u8(..3) == 0 {
            state.trace.exit_after(None);
        }
        state.trace.switch_thread(0);
    }
}

/// One thread forks while the others are in the middle of their calls.
fn forks(state: &mut PhaseState<'_>) {
    if !state.generator.contract.fork {
        return side_by_side(state);
    }
    let mut pools = vec![Vec::new(); state.trace.threads.len()];
    state.synchronise();
    // Where calls are preempted, only the last few before a fork can still be under way.
    let (forks, calls) = if state.trace.is_ordered() {
        (state.count.min(10), 3)
    } else {
        (state.rng.usize(1..=4), state.count.min(600))
    };
    for _ in 0..forks {
        for (index, pool) in pools.iter_mut().enumerate().skip(1) {
            state.trace.switch_thread(index);
            (0..calls).for_each(|_| state.churn_once(pool, 40, state.reallocs()));
        }
        state.trace.switch_thread(0);
        state.trace.push(Op::Fork);
    }
    state.trace.pool.extend(pools.concat());
}
