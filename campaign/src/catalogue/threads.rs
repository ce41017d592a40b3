//! The lives of threads, and blocks that pass between them.

use lmatrace::Op;

use super::requests::SPREAD;
use super::{Block, Script, Section};

pub const CASES: Section = &[
    ("thread/own-blocks", own_blocks),
    ("thread/first-call-is-a-free", first_call_is_a_free),
    ("thread/exit-with-live-blocks", exit_with_live_blocks),
    ("thread/remote-realloc", remote_realloc),
    ("thread/crowd", crowd),
    ("thread/generations", |script| generations(script, false)),
    ("thread/generations-of-orphans", |script| generations(script, true)),
    ("thread/fork", fork),
    ("batch/remote", remote_batch),
];

/// The sizes that threads keep caches of.
const CACHED: [u64; 8] = [16, 48, 200, 1000, 4000, 8000, 16_000, 32_000];

/// Gives what a thread allocated and left behind.
fn orphans(script: &mut Script<'_>, sizes: impl IntoIterator<Item = u64>) -> Vec<Block> {
    script.spawn();
    let blocks = script.mallocs(sizes);
    script.exit();
    blocks
}

/// Fills the caches of the thread that has the turn.
fn warm_up(script: &mut Script<'_>) {
    let blocks = script.mallocs(CACHED.repeat(2));
    script.free(blocks);
}

fn own_blocks(script: &mut Script<'_>) {
    let threads = [(); 4].map(|()| (script.spawn(), script.mallocs(SPREAD)));
    script.push(Op::Checkpoint);
    for (thread, blocks) in threads {
        script.thread = thread;
        script.free(blocks);
        warm_up(script);
        script.exit();
    }
}

fn first_call_is_a_free(script: &mut Script<'_>) {
    for size in SPREAD {
        let block = script.malloc(size);
        script.spawn();
        script.free([block]);
        script.exit();
    }
}

/// A later thread inherits the heap of one that has exited, and must leave its blocks alone.
pub fn exit_with_live_blocks(script: &mut Script<'_>) {
    let first = orphans(script, SPREAD);
    let second = orphans(script, SPREAD);
    script.push(Op::Checkpoint);
    script.free(first);
    script.spawn();
    script.free(second);
    warm_up(script);
    script.exit();
}

fn remote_realloc(script: &mut Script<'_>) {
    let blocks = script.mallocs(SPREAD);
    let other = script.spawn();
    for (thread, quarters) in [(other, 4), (0, 5), (other, 12), (0, 2), (other, 1)] {
        script.thread = thread;
        blocks.iter().zip(SPREAD).for_each(|(&block, size)| script.realloc(block, (size * quarters).div_ceil(4)));
    }
    script.free(blocks);
}

/// More threads than an allocator has arenas or spare caches. Each leaves its blocks to the main one.
fn crowd(script: &mut Script<'_>) {
    let threads: Vec<_> = (0..40).map(|_| (script.spawn(), script.mallocs([24, 200, 5000]))).collect();
    for &(thread, _) in &threads {
        script.thread = thread;
        script.exit();
    }
    script.push(Op::Barrier);
    script.free(threads.into_iter().flat_map(|(_, blocks)| blocks));
    warm_up(script);
}

/// Threads that come and go for ever must not grow the heap.
fn generations(script: &mut Script<'_>, leaves_orphans: bool) {
    script.steady_cycle(|script| {
        let left = orphans(script, if leaves_orphans { CACHED.repeat(4) } else { Vec::new() });
        script.free(left);
        script.spawn();
        warm_up(script);
        script.exit();
    });
}

fn fork(script: &mut Script<'_>) {
    let (other, blocks) = (script.spawn(), script.mallocs(SPREAD));
    script.thread = 0;
    warm_up(script);
    script.push(Op::Fork);
    script.thread = other;
    script.free(blocks);
}

fn remote_batch(script: &mut Script<'_>) {
    let mut blocks = script.mallocs(CACHED.repeat(8));
    blocks.extend(orphans(script, CACHED.repeat(8)));
    script.rng.shuffle(&mut blocks);
    script.spawn();
    script.free_batch(blocks);
    warm_up(script);
}

/// Four threads allocate at once, and in each round free what their neighbour made in the one before.
pub fn cross_thread(script: &mut Script<'_>) {
    script.race();
    let threads = [(); 4].map(|()| script.spawn());
    let mut pools: [Vec<Block>; 4] = Default::default();
    for _ in 0..6 {
        for (thread, pool) in threads.into_iter().zip(&mut pools) {
            script.thread = thread;
            pool.resize(150, None);
            for block in pool {
                script.free([*block]);
                let size = script.size_up_to(4096);
                *block = script.malloc(size);
            }
        }
        script.push(Op::Barrier);
        pools.rotate_left(script.contract.remote_free.into());
    }
}

/// Nothing has set the heap up before them.
pub fn first_calls(script: &mut Script<'_>) {
    let threads = [24, 24, 5000].map(|size| (script.spawn(), script.malloc(size)));
    for (thread, block) in threads {
        script.thread = thread;
        script.free([block]);
        script.exit();
    }
}

pub fn frees_beside_the_owner(script: &mut Script<'_>) {
    let (owner, blocks) = (script.spawn(), script.mallocs([2000; 12]));
    let others = [script.spawn(), script.spawn()];
    script.push(Op::Barrier);
    for (block, thread) in blocks.into_iter().zip(others.into_iter().cycle()) {
        script.thread = thread;
        script.free([block]);
        script.thread = owner;
        script.mallocs([2000; 2]);
    }
}

/// One thread grows a block into the room that the other is about to take.
pub fn resizes_side_by_side(script: &mut Script<'_>) {
    let threads = [(); 2].map(|()| script.spawn());
    for size in [2000, 64 << 10] {
        let blocks = threads.map(|thread| {
            script.thread = thread;
            script.malloc(size)
        });
        for (thread, block) in threads.into_iter().zip(blocks).rev() {
            script.thread = thread;
            script.realloc(block, 2 * size);
            let passing = script.malloc(size);
            script.free([passing]);
        }
    }
}

pub fn frees_beside_an_exit(script: &mut Script<'_>) {
    let (owner, blocks) = (script.spawn(), script.mallocs([48, 48, 5000]));
    let heir = script.spawn();
    script.push(Op::Barrier);
    script.thread = owner;
    script.exit();
    script.thread = heir;
    script.free(blocks);
    orphans(script, [48, 5000]);
}
