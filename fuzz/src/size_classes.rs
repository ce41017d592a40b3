//! What the generators learn about a candidate before they start: its size classes, its constants, and its capacity.

use lma_replayer::candidate::compared_constants;
use lma_replayer::{Observation, Replayer};
use lmatrace::{Op, Trace};
use serde::{Deserialize, Serialize};

use crate::constants::Constants;

/// A heap that serves this much is taken to be unbounded.
const BOUNDED_BELOW: u64 = 512 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SizeClasses {
    /// Sizes at which the candidate's behaviour changes, in order.
    pub edges: Vec<u64>,
    /// About how many bytes it can hold, if that is few enough to exhaust.
    pub capacity: Option<u64>,
    pub constants: Constants,
    pub lazy: Lazy,
}

/// The functions that serve a large block without touching its pages, and so can be asked for gigabytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lazy {
    pub malloc: bool,
    pub calloc: bool,
    pub realloc: bool,
}

impl Lazy {
    fn learn(replayer: &Replayer) -> Self {
        const BYTES: u64 = 72 << 20;
        let is_lazy = |ops: &[Op]| {
            let run = replayer.observe(&Trace::of_one_thread(ops.iter().copied()), replayer.options());
            run.is_ok_and(|run| run.verdict.finding.is_none() && run.peak_bytes < BYTES / 4)
        };
        let malloc = is_lazy(&[Op::malloc(1, BYTES), Op::free(1)]);
        Self {
            malloc,
            calloc: malloc && is_lazy(&[Op::Calloc { object: 1, count: 1, size: BYTES, failed: false }]),
            realloc: malloc && is_lazy(&[Op::malloc(1, BYTES), Op::malloc(2, BYTES), Op::realloc(1, 16 * BYTES)]),
        }
    }
}

impl SizeClasses {
    /// A candidate that fails here teaches nothing, and the search will find out why.
    pub fn learn(replayer: &Replayer) -> Self {
        let observe = |ops: Vec<Op>| {
            let run = replayer.observe(&Trace::of_one_thread(ops), replayer.options());
            run.unwrap_or_default().observations
        };
        let ladder = std::iter::successors(Some(8), |&size| (size < 8 << 20).then_some(size + (size / 24).max(8)));
        // Three blocks of each size show the distance between neighbours.
        let rungs = ladder.flat_map(|size| {
            [Op::malloc(1, size), Op::malloc(2, size), Op::malloc(3, size), Op::free(3), Op::free(2), Op::free(1)]
        });
        let edges = edges(&observe(rungs.collect()));

        let fill = |size: u64, count: u64| {
            let served = observe((1..=count).map(|object| Op::malloc(object, size)).collect());
            let bytes = served.iter().filter(|block| block.address != 0).count() as u64 * size;
            (bytes, served.iter().any(|block| block.address == 0))
        };
        let capacity = match fill(1 << 20, BOUNDED_BELOW >> 20) {
            (..0x80_0000, true) => {
                Some(fill(512, 20_000)).filter(|&(bytes, is_full)| is_full && bytes > 0).map(|(bytes, _)| bytes)
            }
            (bytes, is_full) => is_full.then_some(bytes),
        };
        let lazy = if capacity.is_none() { Lazy::learn(replayer) } else { Lazy::default() };
        Self { edges, capacity, constants: Constants(compared_constants(replayer.candidate())), lazy }
    }
}

fn edges(observations: &[Observation]) -> Vec<u64> {
    let served: Vec<_> = observations.iter().filter(|block| block.address != 0 && block.op.creates()).collect();
    let mut edges = Vec::new();
    for blocks in served.chunk_by(|first, second| first.op.size() == second.op.size()) {
        let size = blocks[0].op.size().unwrap_or(0);
        let stride = blocks.windows(2).map(|pair| pair[0].address.abs_diff(pair[1].address)).min();
        let usable = Some(blocks[0].usable).filter(|&usable| usable > size);
        edges.extend(usable.or(stride).filter(|&edge| (size..=2 * size + 64).contains(&edge)));
    }
    edges.sort_unstable();
    edges.dedup();
    edges
}
