//! Patterns of use that real programs have.

use lmatrace::{Entry, Op};

use super::requests::SPREAD;
use super::{Script, Section};

pub const CASES: Section = &[
    ("workload/seesaw", |script| script.steady_cycle(seesaw)),
    ("workload/wave", |script| script.steady_cycle(wave)),
    ("workload/fragmentation", |script| script.steady_cycle(fragmentation)),
    ("workload/large-blocks", |script| script.steady_cycle(large_blocks)),
    ("workload/beside-live-blocks", |script| {
        script.mallocs([24, 1000, 40_000]);
        script.steady_cycle(wave);
    }),
    ("workload/hand-off", hand_off),
];

/// Swings by a few blocks at many heights, and so across each point where a span or a cache fills and empties.
fn seesaw(script: &mut Script<'_>) {
    for size in [32, 1000, 20_000] {
        let mut held = Vec::new();
        for swing in (1..=3).cycle().take(140) {
            held.push(script.malloc(size));
            let top = script.mallocs(vec![size; swing]);
            script.free(top);
        }
        script.free(held);
    }
}

/// The heap fills with one size and drains, so that its memory has to pass to the next size.
fn wave(script: &mut Script<'_>) {
    for (index, size) in [24, 400, 3000, 50_000].into_iter().enumerate() {
        let mut blocks = script.mallocs(vec![size; ((1 << 20) / size).min(2000) as usize]);
        if index % 2 == 1 {
            blocks.reverse();
        }
        script.free(blocks);
    }
}

/// Survivors of each size pin holes that are too small for the next size.
fn fragmentation(script: &mut Script<'_>) {
    let mut survivors = Vec::new();
    for size in [16, 72, 300, 1300, 5500] {
        let mut blocks = script.mallocs([size; 200]);
        script.rng.shuffle(&mut blocks);
        script.free(blocks.split_off(40));
        survivors.extend(blocks);
    }
    script.free(survivors);
}

/// More mappings, of more sizes, than a cache of them holds.
fn large_blocks(script: &mut Script<'_>) {
    let blocks = script.mallocs((0..12).map(|index| (1 << 20) + index * 70_000));
    script.free(blocks);
}

/// A producer and a consumer that both live on. What the consumer frees must find its way back.
fn hand_off(script: &mut Script<'_>) {
    let [producer, consumer] = [script.spawn(), script.spawn()];
    script.steady_cycle(|script| {
        for size in [64, 1000, 8000] {
            script.thread = producer;
            let blocks = script.mallocs([size; 200]);
            script.thread = consumer;
            blocks.iter().for_each(|&block| script.apply(block, |object| Op::Transfer { object }));
            script.free(blocks);
        }
    });
}

/// Makes each part of the heap ask the system for more.
pub fn growth(script: &mut Script<'_>) {
    let mut blocks = script.mallocs(SPREAD.into_iter().chain([24_000; 200]).chain([6 << 20]));
    blocks.extend([script.calloc(1000, 700), script.aligned(5000, 1 << 16, Entry::AlignedAlloc)]);
    script.free(blocks);
}

/// Makes it give memory back, and then hand that memory out as zeros.
pub fn release(script: &mut Script<'_>) {
    let sizes = [[300_000; 16].as_slice(), &[5 << 20]].concat();
    let blocks = script.mallocs(sizes.clone());
    script.free(blocks);
    script.push(Op::Maintain);
    let zeroed: Vec<_> = sizes.into_iter().map(|size| script.calloc(1, size)).collect();
    script.free(zeroed);
}
