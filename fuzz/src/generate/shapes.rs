//! What one thread can do in a phase.

use foldhash::HashMap;
use lmatrace::{Entry, Op, Pattern};

use super::builder::Live;
use super::{PhaseState, Shapes, magnitude, weighted};
use crate::method::Shape;

pub const SHAPES: Shapes = &[
    (12, (Shape::Fill, fill)),
    (9, (Shape::Drain, drain)),
    (12, (Shape::Churn, churn)),
    (7, (Shape::ReallocChains, realloc_chains)),
    (5, (Shape::GrowingBuffer, growing_buffer)),
    (5, (Shape::DirtyReuse, dirty_reuse)),
    (7, (Shape::Waves, waves)),
    (6, (Shape::Fragment, fragment)),
    (4, (Shape::EveryAlignment, every_alignment)),
    (4, (Shape::Extremes, extremes)),
    (3, (Shape::Exhaust, exhaust)),
    (2, (Shape::Splice, splice)),
    (5, (Shape::LargeChurn, large_churn)),
];
/// Their calls mostly reach the system, and so meet the faults that are injected.
pub const MAPPING_SHAPES: Shapes =
    &[(3, (Shape::LargeChurn, large_churn)), (1, (Shape::GrowingBuffer, growing_buffer))];

impl PhaseState<'_> {
    pub fn create(&mut self) -> Option<Live> {
        self.trace.create(self.requests.request())
    }

    pub fn create_many(&mut self, count: usize) -> Vec<Live> {
        (0..count).filter_map(|_| self.create()).collect()
    }

    /// Puts objects in the order in which this phase frees them.
    pub fn arrange(&mut self, objects: &mut [Live]) {
        match self.phase.order % 8 {
            0 | 1 => {}
            2 | 3 => objects.reverse(),
            4 | 5 => self.rng.shuffle(objects),
            // Frees every nth block first, which leaves holes that the later frees must merge.
            _ => objects.sort_by_key(|live| live.object % u64::from(2 + self.phase.order / 8 % 7)),
        }
    }

    pub fn free_all(&mut self, mut objects: Vec<Live>) {
        self.arrange(&mut objects);
        for live in objects {
            if self.phase.order >= 240 { self.trace.free_batch(live) } else { self.trace.free(live) }
        }
    }

    /// Reallocates a block with a chance of `reallocs` in 256, and says whether it did.
    pub fn maybe_resize(&mut self, live: &mut Live, reallocs: u8) -> bool {
        if self.rng.u8(..) >= reallocs {
            return false;
        }
        let size = live.size;
        let manner = if self.phase.share < 128 { self.phase.share } else { self.rng.u8(..) };
        let step = if self.rng.bool() { magnitude(self.rng.f64(), 5000) } else { 8 << self.rng.u32(..14) };
        let new = match manner % 8 {
            0 => size + step,
            1 => size.saturating_sub(step),
            2 => size * 2,
            3 => size / 2,
            4 => size + size / 2,
            5 => self.requests.near(size),
            _ => self.requests.size(),
        };
        let most = (64 << 20).max(size).min(self.requests.ceiling);
        self.trace.resize(live, if (1..=most).contains(&new) { new } else { self.requests.size().max(1) }, false);
        true
    }

    /// One random call on `objects`, which keeps their number near `target`.
    pub fn churn_once(&mut self, objects: &mut Vec<Live>, target: usize, reallocs: u8) {
        let index = match self.phase.order % 4 {
            _ if objects.is_empty() => return objects.extend(self.create()),
            0 => objects.len() - magnitude(self.rng.f64(), objects.len() as u64) as usize,
            _ => self.rng.usize(..objects.len()),
        };
        if self.maybe_resize(&mut objects[index], reallocs) {
            return;
        }
        if self.rng.usize(..2 * target.max(1)) >= objects.len() {
            objects.extend(self.create());
        } else {
            self.trace.free(objects.swap_remove(index));
        }
    }

    /// The chance, in 256, that a call of this phase is a `realloc`.
    pub fn reallocs(&self) -> u8 {
        weighted(self.phase.share.rotate_left(3), &[(3, 0), (3, 40), (2, 110)])
    }
}

fn fill(state: &mut PhaseState<'_>) {
    let objects = state.create_many(state.count);
    state.trace.pool.extend(objects);
}

fn drain(state: &mut PhaseState<'_>) {
    let mut objects = std::mem::take(&mut state.trace.pool);
    state.arrange(&mut objects);
    let kept = weighted(
        state.phase.share,
        &[(4, 0), (2, 1), (3, objects.len() / 2), (1, objects.len() / 8), (1, objects.len() * 7 / 8)],
    );
    state.trace.pool = objects.split_off(objects.len().saturating_sub(kept));
    state.trace.pool.sort_by_key(|live| live.object);
    objects.into_iter().for_each(|live| state.trace.free(live));
}

fn churn(state: &mut PhaseState<'_>) {
    let mut objects = std::mem::take(&mut state.trace.pool);
    let target = objects.len().max(magnitude(state.rng.f64(), 256) as usize);
    for _ in 0..state.count * 2 {
        state.churn_once(&mut objects, target, state.reallocs());
    }
    state.trace.pool = objects;
}

/// A few blocks grow and shrink among neighbours that come and go.
fn realloc_chains(state: &mut PhaseState<'_>) {
    let width = state.rng.usize(1..=6);
    let mut objects = state.create_many(width);
    objects.extend(state.trace.pool.pop());
    for _ in 0..state.count.min(400) {
        state.churn_once(&mut objects, width, 190);
    }
    state.trace.pool.extend(objects);
}

/// A block grows by a factor again and again, as a vector does, which takes it through each way of serving a size. Then
/// `calloc` gets the memory that it has been in.
fn growing_buffer(state: &mut PhaseState<'_>) {
    let most = state.generator.size_classes.capacity.map_or(64 << 20, |capacity| capacity / 4);
    let top = magnitude(state.rng.f64().sqrt(), most.min(3 * state.trace.touched_left));
    let mut size = (top >> state.rng.u32(1..=6)).max(1);
    let Some(mut live) = state.trace.create(state.requests.request_of(size)) else { return };
    while size < top {
        // A neighbour keeps it from growing in place.
        if state.rng.u8(..) < state.phase.share {
            state.trace.keep(Op::malloc(0, size));
        }
        size += (size >> state.rng.u32(..3)).max(1);
        state.trace.resize(&mut live, state.requests.near(size).max(1), false);
    }
    if state.rng.u8(..4) == 0 {
        state.trace.resize(&mut live, (top >> state.rng.u32(1..=3)).max(1), false);
    }
    state.trace.free(live);
    let part = live.size >> state.rng.u32(..3);
    state.trace.touched_left += part.min(8 << 20);
    (0..3).for_each(|_| state.trace.keep(state.requests.calloc(part)));
}

/// A few blocks, most of them so large that a call maps, purges or unmaps memory. Small ones split what those leave.
fn large_churn(state: &mut PhaseState<'_>) {
    let most = state.generator.size_classes.capacity.map_or(64 << 20, |capacity| capacity / 4);
    let top = (most >> state.rng.u32(..8)).max(64);
    state.trace.touched_left = state.trace.touched_left.saturating_add(2 * top);
    let (mut objects, target) = (Vec::<Live>::new(), state.rng.usize(1..=4));
    let (mut large, callocs) = (top, state.rng.u8(..3));
    for _ in 0..state.count.clamp(8, 40) {
        if state.rng.usize(1..=2 * target) <= objects.len() {
            let index = if state.rng.bool() { objects.len() - 1 } else { state.rng.usize(..objects.len()) };
            if state.maybe_resize(&mut objects[index], state.reallocs() / 2) {
                continue;
            }
            state.trace.free(objects.remove(index));
            (state.rng.u8(..8) == 0).then(|| state.trace.push(Op::Maintain));
            continue;
        }
        if state.rng.u8(..3) > 0 {
            // The units in which memory is mapped are powers of two.
            let unit = 1 << state.rng.u32(..=(top / 8).ilog2());
            large = state.requests.near(state.rng.u64(top / 8..=top) / unit * unit);
        }
        let request = match state.rng.u8(..8) {
            0 | 1 => state.requests.request_of(magnitude(state.rng.f64(), top / 64)),
            kind if kind < 2 + 2 * callocs => state.requests.calloc(large),
            _ => state.requests.request_of(large),
        };
        objects.extend(state.trace.create(request));
    }
    state.trace.pool.extend(objects);
}

fn dirty_reuse(state: &mut PhaseState<'_>) {
    let mut objects = state.create_many(state.count);
    objects.iter_mut().for_each(|live| _ = state.maybe_resize(live, state.reallocs()));
    let sizes: Vec<_> = objects.iter().map(|live| live.size).collect();
    if let Some(pattern) = Pattern::from_repr(state.phase.share % 16) {
        objects
            .iter()
            .for_each(|live| state.trace.push(Op::Write { object: live.object, pattern, seed: state.phase.seed }));
    }
    state.free_all(objects);
    if state.rng.bool() {
        state.trace.push(Op::Maintain);
    }
    // Asks `calloc` for the same sizes again, or for larger and smaller blocks that reuse the dirty memory.
    let (times, parts) = weighted(state.rng.u8(..), &[(5, (1, 1)), (1, (2, 1)), (1, (16, 1)), (1, (1, 2))]);
    for size in sizes.into_iter().step_by(times as usize) {
        state.trace.keep(state.requests.calloc(size * times / parts));
    }
}

fn waves(state: &mut PhaseState<'_>) {
    for _ in 0..state.rng.usize(2..=5) {
        let mut objects = state.create_many(state.count);
        if state.phase.share >= 192 && !objects.is_empty() {
            state.trace.pool.push(objects.swap_remove(state.rng.usize(..objects.len())));
        }
        state.free_all(objects);
    }
}

/// Makes holes of one to a few blocks, and asks for sizes that fit them exactly, nearly, or only when joined.
fn fragment(state: &mut PhaseState<'_>) {
    let objects = state.create_many(state.count + 2);
    let mut holes = Vec::new();
    for stretch in objects.chunks(2 + state.phase.share as usize % 4) {
        holes.push((stretch[0], stretch[1..].iter().map(|live| live.size).sum::<u64>(), stretch.len() as u64 - 1));
        state.free_all(stretch[1..].to_vec());
    }
    for (mut before, hole, blocks) in holes {
        // Each block of the hole may have had a header and padding.
        let size = match state.rng.u8(..4) {
            0 => hole / 2,
            1 => state.requests.near(hole),
            _ => hole + blocks * 8 * state.rng.u64(..=4),
        };
        if state.phase.share >= 128 {
            let grown = before.size + size;
            state.trace.resize(&mut before, grown.max(1), false);
        } else {
            state.trace.keep(state.requests.request_of(size));
        }
        state.trace.pool.push(before);
    }
}

/// Every alignment, with the phase's size and with sizes around the alignment.
fn every_alignment(state: &mut PhaseState<'_>) {
    let mut objects = Vec::new();
    for shift in
        (0..=weighted(state.phase.align, &[(3, 12), (2, 16), (2, 22), (1, 26)])).cycle().take(state.count.min(300) + 27)
    {
        let align = 1 << shift;
        let size = [state.requests.size(), state.requests.near(align), align * state.rng.u64(1..4), align / 2]
            [state.rng.usize(..4)];
        objects.extend(state.trace.create(state.requests.aligned(size, align)));
    }
    if state.phase.share < 128 { state.free_all(objects) } else { state.trace.pool.extend(objects) }
}

/// Zero, null, sizes that overflow, and alignments that are invalid.
fn extremes(state: &mut PhaseState<'_>) {
    let mut objects = state.create_many(2);
    for _ in 0..state.count.min(12) {
        let (size, index) = (state.requests.impossible_size(), state.rng.usize(..objects.len().max(1)));
        let align = state.requests.align(64);
        let request = match (state.rng.u8(..14), objects.get_mut(index)) {
            (0 | 1, _) => Op::Alloc { object: 0, size, align: 0, via: Entry::Malloc, failed: true },
            (2, _) => {
                let via = if state.rng.bool() { Entry::AlignedAlloc } else { Entry::Memalign };
                Op::Alloc { object: 0, size, align, via, failed: true }
            }
            (11, _) => {
                let align = [0, 1, 2, 4, align * 3, align.max(8) + 1][state.rng.usize(..6)];
                Op::Alloc { object: 0, size: state.requests.size(), align, via: Entry::PosixMemalign, failed: true }
            }
            (12, _) => Op::Realloc { object: 0, size, from_null: true, failed: true },
            (3, _) => Op::Alloc {
                object: 0,
                size: u64::MAX - align + state.rng.u64(..=align),
                align,
                via: Entry::PosixMemalign,
                failed: true,
            },
            (4 | 5, _) => {
                // A product that wraps around to something small.
                let factor = if state.rng.bool() { 2 << state.rng.u32(..62) } else { state.rng.u64(2..5000) };
                let other = u64::MAX / factor + state.rng.u64(..4);
                let (count, size) = if state.rng.bool() { (factor, other) } else { (other, factor) };
                Op::Calloc { object: 0, count, size, failed: true }
            }
            (6 | 7, Some(live)) => {
                state.trace.resize(live, size, true);
                continue;
            }
            (8, Some(live)) => {
                state.trace.resize(live, 0, false);
                continue;
            }
            (9, _) => {
                state.trace.push(Op::Free { object: None });
                continue;
            }
            // This size is just past 31 or 32 bits, where an `int` would truncate it.
            (10, _) if state.phase.share < 48 => Op::malloc(0, (2 << 30 << state.rng.u32(..2)) + state.rng.u64(..5000)),
            _ => state.requests.request_of(0),
        };
        objects.extend(state.trace.create(request));
    }
    state.trace.pool.extend(objects);
}

/// Asks for more than a bounded heap holds, frees some of it, and asks again.
fn exhaust(state: &mut PhaseState<'_>) {
    let Some(capacity) = state.generator.size_classes.capacity else { return waves(state) };
    state.trace.touched_left = u64::MAX;
    let (mut objects, mut asked) = (Vec::new(), 0);
    let least = (capacity / (state.count as u64 + 3).min(500)).max(1);
    while asked < capacity + capacity / 2 {
        let size = match state.phase.spread % 4 {
            0 => least,
            1 => least.next_power_of_two() << state.rng.u32(..3),
            _ => state.rng.u64(least / 2..=least * 2).max(1),
        };
        asked += size;
        objects.extend(state.trace.create(Op::malloc(0, size)));
    }
    for _ in 0..state.count.min(objects.len() * 2) {
        let index = state.rng.usize(..objects.len().max(1));
        let Some(live) = objects.get(index).copied() else { break };
        state.trace.free(objects.swap_remove(index));
        if state.rng.bool() {
            objects.extend(state.trace.create(Op::malloc(0, live.size << state.rng.u32(..3) >> 1)));
        }
    }
    if state.phase.share < 128 { state.free_all(objects) } else { state.trace.pool.extend(objects) }
}

/// Copies a stretch of a seed trace, with new object ids.
fn splice(state: &mut PhaseState<'_>) {
    let splices = &state.generator.splices;
    let Some(ops) = state.rng.choice(splices) else { return churn(state) };
    let start = state.rng.usize(..=ops.len().saturating_sub(state.count * 4));
    let mut objects = HashMap::default();
    for &op in ops[start..].iter().take(state.count * 4) {
        match (op, op.object()) {
            (_, object) if op.creates() && op.is_call() => {
                let replaced = state.trace.create(op).and_then(|live| objects.insert(object, live));
                state.trace.pool.extend(replaced);
            }
            (Op::Realloc { size, failed, .. }, object) => {
                objects.get_mut(&object).into_iter().for_each(|live| state.trace.resize(live, size, failed))
            }
            (_, object) if op.frees() => objects.remove(&object).into_iter().for_each(|live| state.trace.free(live)),
            _ => {}
        }
    }
    let mut left: Vec<_> = objects.into_values().collect();
    left.sort_by_key(|live| live.object);
    state.trace.pool.extend(left);
}
