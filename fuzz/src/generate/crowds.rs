//! Waves of more threads than an allocator keeps records, caches or arenas for, and threads that call as they exit.

use lmatrace::{DESTRUCTOR_ROUNDS, Op};

use super::builder::Live;
use super::{PhaseState, Shapes, magnitude, weighted};
use crate::method::Shape;

pub const SHAPES: Shapes = &[(1, (Shape::ThreadWaves, waves)), (2, (Shape::SteadyWaves, steady_waves))];
/// A little more than a byte counts.
const WIDEST: u64 = 300;

impl PhaseState<'_> {
    /// Mostly just above a power of two, where a table or a cache is full.
    fn width(&mut self) -> usize {
        let power = weighted(self.rng.u8(..), &[(2, 8usize), (3, 16), (4, 32), (4, 64), (2, 128), (1, 256)]);
        match self.rng.u8(..4) {
            0 => magnitude(self.rng.f64(), WIDEST) as usize,
            _ => power + self.rng.usize(1..=power / 4),
        }
    }

    /// So many threads are alive at once. Each makes a few calls, and then they all exit. Gives the blocks that they leave.
    pub fn wave_of(&mut self, width: usize, last_round: u8) -> Vec<Live> {
        let leaves = self.generator.contract.remote_free && self.phase.share >= 170;
        let (count, frees_at_once) =
            (weighted(self.phase.count, &[(4, 1), (2, 2), (1, 4)]), self.phase.share.is_multiple_of(2));
        let mut crowd = Vec::new();
        for _ in 0..width {
            let thread = self.trace.spawn();
            // In some waves, a thread's first call comes from a destructor.
            let mut objects =
                self.create_many(if last_round > 0 && self.phase.setup.is_multiple_of(4) { 0 } else { count });
            if frees_at_once && !leaves {
                self.free_all(std::mem::take(&mut objects));
            }
            crowd.push((thread, objects));
        }
        self.trace.push(Op::Barrier);
        // A cache of records is filled by the first threads to exit, and emptied by the first to start.
        match self.rng.u8(..4) {
            0 => {}
            1 => self.rng.shuffle(&mut crowd),
            _ => crowd.reverse(),
        }
        let mut left = Vec::new();
        for (thread, mut objects) in crowd {
            self.trace.thread = thread;
            if last_round > 0 {
                self.trace.push(Op::Destructor { round: last_round });
                objects.extend(self.create());
            }
            if leaves {
                left.extend(objects)
            } else {
                self.free_all(objects)
            }
            self.trace.exit_after(None);
        }
        self.trace.switch_thread(0);
        left
    }

    /// Mostly 0, for threads that make no call from a destructor.
    fn early_round(&mut self) -> u8 {
        let most = self.generator.contract.destructor_rounds.min(DESTRUCTOR_ROUNDS - 1);
        if self.rng.u8(..3) == 0 { self.rng.u8(most.min(1)..=most) } else { 0 }
    }
}

fn waves(state: &mut PhaseState<'_>) {
    state.trace.touched_left = 64 << 20;
    for _ in 0..state.rng.u8(1..=3) {
        let (width, round) = (state.width(), state.early_round());
        let left = state.wave_of(width, round);
        state.trace.pool.extend(left);
    }
}

/// A replay repeats the wave, to see whether anything is left behind with each thread.
fn steady_waves(state: &mut PhaseState<'_>) {
    state.trace.touched_left = 64 << 20;
    state.requests.keep_below(weighted(state.phase.order, &[(2, 128), (2, 4 << 10), (1, 200 << 10)]));
    // A narrow wave comes first, since it makes the shorter finding.
    for width in [state.rng.usize(1..=2), state.width()] {
        state.trace.snapshot();
        let round = state.early_round();
        let left = state.wave_of(width, round);
        state.free_all(left);
        state.trace.snapshot();
    }
}

/// Threads allocate, resize and free from their key destructors, in any of the rounds, while others go on.
pub fn calls_at_exit(state: &mut PhaseState<'_>) {
    let (most, mut orphans) = (state.generator.contract.destructor_rounds, Vec::new());
    for _ in 0..state.count.min(6) {
        let (thread, mut objects) = (state.trace.spawn(), Vec::new());
        let first_call = state.rng.u8(..most.clamp(2, DESTRUCTOR_ROUNDS)) * u8::from(state.rng.u8(..3) == 0);
        let mut has_called = false;
        for round in 0..=most {
            if round < first_call || round > first_call && state.rng.bool() || round == DESTRUCTOR_ROUNDS && !has_called
            {
                continue;
            }
            state.trace.thread = thread;
            (round > 0).then(|| state.trace.push(Op::Destructor { round }));
            // Only a small block is sure to make the thread known to the allocator before the last round.
            let small =
                (!has_called).then(|| state.trace.create(Op::malloc(0, magnitude(state.rng.f64(), 1024)))).flatten();
            has_called |= small.is_some();
            objects.extend(small);
            objects.extend(orphans.pop());
            for _ in 0..magnitude(state.rng.f64(), state.count.min(60) as u64) {
                state.churn_once(&mut objects, 4, state.reallocs());
            }
            // Another thread may now get what this one's destructor has given up.
            state.trace.switch_thread(state.rng.usize(..8));
            let others = state.create_many(state.phase.share as usize % 3);
            state.trace.pool.extend(others);
        }
        state.trace.thread = thread;
        let left = if state.generator.contract.remote_free { state.rng.usize(..=objects.len()) } else { 0 };
        orphans.extend(objects.drain(..left));
        state.free_all(objects);
        state.trace.exit_after(None);
    }
    state.trace.switch_thread(0);
    state.trace.pool.extend(orphans);
}
