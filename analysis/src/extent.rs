//! Decides how much of a trace's work the timed replays do: which blocks they fill, and which processes they play.

use std::collections::BTreeMap;
use std::time::Duration;

use lma_replayer::Options;
use lma_replayer::measure::{Extent, MemoryPlan};
use lmatrace::{ProcessId, ProcessSummary};

use crate::program::Program;
use crate::workload::{PAGE, Workload};

/// A trace does not say which pages its program used. Blocks up to the first size are taken to be used. So are those
/// up to the second size, as long as they add no more than the third to the memory of a replay.
const USED_BLOCK: u64 = 64 << 10;
const LARGEST_GUESSED_BLOCK: u64 = 256 << 20;
const MOST_GUESSED_BYTES: u64 = 512 << 20;

/// So many processes are always replayed, and one more for each `WORK_PER_PROCESS`, which takes about as long as
/// starting a worker.
const FEWEST_PROCESSES: u64 = 16;
const WORK_PER_PROCESS: u64 = 50_000;
/// What an allocator's first calls in a fresh process cost, in the units of [`Workload::work`].
const STARTING_WORK: u64 = 2000;

/// What a worker may need, as a multiple of the bytes that it fills and beside them.
const HEAP_FACTOR: u64 = 3;
const WORKER_BYTES: u64 = 32 << 20;

/// At how many even steps a process's memory is read.
const STEPS: u32 = 160;

/// For the whole program. With a `fill_limit` of 0, no block is written to.
pub fn of(workload: &Workload, fill_limit: u64) -> Extent {
    let fills = workload.fills.iter().filter(|_| fill_limit > 0);
    Extent {
        fill_limit,
        fills: fills.map(|(&process, fills)| (process, fills.exceptions(fill_limit))).collect(),
        processes: sample(&workload.work, workload.largest_process().process),
        duration: workload.duration,
        omitted: workload.cut_off.clone(),
    }
}

pub fn following(process: &ProcessSummary, idle: Duration) -> MemoryPlan {
    let ProcessSummary { process, calls, peak_live_bytes, .. } = *process;
    MemoryPlan { process, calls, peak_live_bytes, steps: STEPS, idle, maintains: false }
}

/// The real peak of the program's largest process. A trace's samples tell it too, as far as that fits in memory.
pub fn resident(program: Option<&Program>, workload: &Workload, options: &Options) -> Option<u64> {
    /// About as much as a program can touch between two samples.
    const UNSEEN_BYTES: u64 = 64 << 20;
    let sampled = workload.largest_process().peak_resident_bytes.map(|bytes| bytes.saturating_add(UNSEEN_BYTES));
    let measured = program.map(|program| program.recorded.peak_rss_bytes as u64);
    measured.or(sampled.filter(|&bytes| bytes <= options.memory / HEAP_FACTOR / workload.overlap()))
}

/// How many candidates can be replayed side by side, if each fills this many bytes.
pub fn workers_that_fit(filled: u64, options: &Options) -> usize {
    (options.memory / filled.saturating_mul(HEAP_FACTOR).saturating_add(WORKER_BYTES)).max(1) as usize
}

/// The size up to which blocks are filled. Larger ones count as reserved and never used.
///
/// `resident` is the real peak of the program's largest process, if it was measured. `memory` is the user's limit.
pub fn fill_limit(workload: &Workload, resident: Option<u64>, memory: u64) -> u64 {
    let (largest, budget) = match resident {
        // Half as much again, since a buffer that grows by doubling is in use although its end is not.
        Some(resident) => (u64::MAX, resident + resident / 2),
        None => {
            let guessed = workload.filled_peak(USED_BLOCK) + MOST_GUESSED_BYTES / workload.overlap();
            (LARGEST_GUESSED_BLOCK, guessed.min(memory / 2 / workload.overlap()))
        }
    };
    let limits = (PAGE.ilog2()..u64::BITS).map(|log| 1 << log).take_while(|&limit| limit <= largest);
    limits.take_while(|&limit| workload.filled_peak(limit) <= budget).last().unwrap_or(PAGE)
}

/// The processes to replay, each with the factor by which its time counts.
///
/// Each needs a fresh worker for each candidate in each round, which costs far more than a few calls do. So small
/// processes are sampled, with a probability in proportion to their work. `kept` is always among them.
fn sample(work: &BTreeMap<ProcessId, u64>, kept: ProcessId) -> BTreeMap<ProcessId, f64> {
    let wanted = FEWEST_PROCESSES + work.values().sum::<u64>() / WORK_PER_PROCESS;
    let sizes = work.iter().map(|(&process, work)| (process, (work + STARTING_WORK) as f64));
    let step =
        if work.len() as u64 <= wanted { 0.0 } else { sizes.clone().map(|it| it.1).sum::<f64>() / wanted as f64 };
    let (large, mut small): (Vec<_>, Vec<_>) = sizes.partition(|&(process, size)| size >= step || process == kept);
    let mut weights: BTreeMap<_, _> = large.into_iter().map(|(process, _)| (process, 1.0)).collect();

    // The small ones are laid end to end by size, and those at evenly spaced points are taken.
    small.sort_by(|one, other| one.1.total_cmp(&other.1));
    let total: f64 = small.iter().map(|it| it.1).sum();
    let step = total / (total / step).ceil().max(FEWEST_PROCESSES as f64 / 2.0);
    let (mut end, mut point) = (0.0, step / 2.0);
    for (process, size) in small {
        end += size;
        while point < end {
            *weights.entry(process).or_default() += step / size;
            point += step;
        }
    }
    weights
}

#[cfg(test)]
mod tests {
    use lmatrace::Reader;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Whether a block of `size` is filled, in a trace that keeps these numbers and sizes of blocks live.
    fn fills(size: u64, blocks: &[(usize, u64)], resident: Option<u64>) -> bool {
        let sizes = blocks.iter().flat_map(|&(count, size)| std::iter::repeat_n(size, count));
        let lines: String = sizes.zip(1..).map(|(size, object)| format!("alloc o{object} size={size}\n")).collect();
        let text = format!("LMA-TRACE/1\n{lines}finish\n");
        let workload = Workload::of(Reader::of_bytes(text.as_bytes()).unwrap()).unwrap();
        size <= fill_limit(&workload, resident, 16 << 30)
    }

    #[test]
    fn a_program_s_blocks_are_filled_as_far_as_its_resident_memory_goes() {
        let blocks = [(50, 1024 * MIB), (1, 40 * MIB)];
        assert!(fills(40 * MIB, &blocks, Some(45 * MIB)) && !fills(1024 * MIB, &blocks, Some(45 * MIB)));
        assert!(!fills(40 * MIB, &blocks, Some(5 * MIB)));
        assert!(fills(1024 * MIB, &[(2, 1024 * MIB)], Some(2050 * MIB)));
        assert!(!fills(32 << 10, &[(10_000, 32 << 10)], Some(50 * MIB)));
    }

    #[test]
    fn a_trace_s_large_blocks_are_filled_within_a_bound() {
        assert!(fills(40 * MIB, &[(50, 1024 * MIB), (1, 40 * MIB)], None));
        assert!(!fills(300 * MIB, &[(1, 300 * MIB)], None));
        assert!(!fills(8 * MIB, &[(1000, 8 * MIB)], None));
        assert!(fills(60_000, &[(20_000, 60_000)], None));
    }

    #[test]
    fn a_sample_of_many_processes_is_small_and_stands_for_all_their_work() {
        let work: BTreeMap<_, _> = (0..500).map(|it| (it, if it == 7 { 400_000 } else { u64::from(it) })).collect();
        let weights = sample(&work, 3);
        assert!(weights.len() < 32 && weights[&7] == 1.0 && weights[&3] == 1.0, "{weights:?}");
        let estimate: f64 = weights.iter().map(|(process, weight)| work[process] as f64 * weight).sum();
        assert!((estimate / work.values().sum::<u64>() as f64 - 1.0).abs() < 0.01, "{estimate}");

        let few = BTreeMap::from([(0, 5), (1, 900_000), (2, 40)]);
        assert_eq!(sample(&few, 1), BTreeMap::from([(0, 1.0), (1, 1.0), (2, 1.0)]));
    }
}
