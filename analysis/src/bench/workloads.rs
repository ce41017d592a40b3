//! The built-in workloads, after the patterns that allocators are commonly measured on.
//!
//! Each is the same in every run, and divides about the same work among however many threads it is given.

use std::collections::VecDeque;
use std::io::{self, Write};

use lma_replayer::Contract;
use lma_replayer::measure::CALLS_PER_MILLISECOND;
use lmatrace::{Concurrency, Ending, Entry, Form, Mark, Op, ThreadId, Trace, Writer};

use crate::script::{Block, Script};

/// Enough requests for a 99.9th percentile.
const REQUESTS: usize = 100_000;

#[derive(Clone, Copy, Debug)]
pub struct BuiltIn {
    pub name: &'static str,
    pub about: &'static str,
    /// Whether it is about what threads do to each other.
    pub is_about_threads: bool,
    /// Gets the number of threads, which have all started.
    write: fn(&mut Script<'_>, usize),
}

const fn workload(name: &'static str, write: fn(&mut Script<'_>, usize), about: &'static str) -> BuiltIn {
    BuiltIn { name, about, is_about_threads: false, write }
}

const fn threaded(name: &'static str, write: fn(&mut Script<'_>, usize), about: &'static str) -> BuiltIn {
    BuiltIn { is_about_threads: true, ..workload(name, write, about) }
}

pub const SMALL_CHURN: BuiltIn = workload("small-churn", small_churn, "replaces random blocks of up to 512 bytes");
pub const MIXED_CALLS: BuiltIn =
    workload("mixed-calls", mixed_calls, "the same with calloc, aligned_alloc and realloc");

pub const BUILT_IN: [BuiltIn; 13] = [
    SMALL_CHURN,
    MIXED_CALLS,
    workload("medium-blocks", medium_blocks, "replaces random blocks of 1 to 32 KiB"),
    workload("large-blocks", large_blocks, "replaces random blocks of 64 KiB to 2 MiB"),
    workload("batches", batches, "allocates thousands of equal blocks, and frees them all"),
    workload("temporaries", temporaries, "frees most blocks at once in reverse order, and keeps a few"),
    workload("realloc-growth", realloc_growth, "grows vectors by half and strings by a few bytes"),
    workload("shifting-sizes", shifting_sizes, "survivors of each size leave holes too small for the next"),
    workload("bursts", bursts, "fills and empties the heap, and then does light work for 15 seconds"),
    threaded("server", server, "replaces random blocks of sessions that pass from thread to thread"),
    threaded("producer-consumer", producer_consumer, "half of the threads allocate, and the others free"),
    threaded("false-sharing", false_sharing, "each thread frees one of adjacent tiny blocks, and then reuses its size"),
    threaded("thread-churn", thread_churn, "short-lived threads, each of which leaves some blocks behind"),
];

impl BuiltIn {
    /// Requests that the contract does not admit are left out.
    pub fn trace(&self, contract: &Contract, threads: usize) -> Trace {
        let mut script = Script::new(contract);
        self.write(&mut script, threads);
        let mut trace = script.finish();
        trace.header.concurrency = Concurrency::Free;
        trace
    }

    pub fn write(&self, script: &mut Script<'_>, threads: usize) {
        (1..threads).for_each(|_| _ = script.spawn());
        script.thread = 0;
        (self.write)(script, threads);
    }
}

/// Writes a trace as a recording with times, so that memory is averaged over its idle periods too.
pub(super) fn write_with_times(trace: &Trace, out: impl Write) -> io::Result<()> {
    let mut writer = Writer::new(out, Form::Binary, &trace.header)?;
    let mut millis = 0;
    for (event, index) in trace.events.iter().zip(0..) {
        let idle = if let Op::Idle { millis } = event.op { u64::from(millis) } else { 0 };
        if idle > 0 || index % CALLS_PER_MILLISECOND == 0 {
            millis += idle.max(u64::from(index > 0));
            writer.mark(&Mark::Time { process: 0, ns: millis * 1_000_000 })?;
        }
        if idle == 0 {
            writer.push(event)?;
        }
    }
    writer.finish(Ending::Complete)?.flush()
}

/// Makes so many steps in all, each with the index of its thread.
///
/// The turns only say how the steps are written down. They are short, since a replay lets a thread get only so far
/// ahead of the others.
fn in_turns(script: &mut Script<'_>, threads: usize, steps: usize, mut step: impl FnMut(&mut Script<'_>, usize)) {
    let turn = (512 / threads).clamp(16, 256).min(steps.div_ceil(threads * 8));
    for index in 0..steps {
        let thread = index / turn % threads;
        script.thread = thread as ThreadId;
        step(script, thread);
    }
}

/// Each thread frees what it holds.
fn free_all<Held: IntoIterator<Item = Block>>(script: &mut Script<'_>, held: Vec<Held>) {
    for (blocks, thread) in held.into_iter().zip(0..) {
        script.thread = thread;
        script.free(blocks);
    }
}

fn replace(script: &mut Script<'_>, pool: &mut [Block], request: impl Fn(&mut Script<'_>) -> Block) {
    let place = script.rng.usize(..pool.len());
    script.free([pool[place]]);
    pool[place] = request(script);
}

/// Each thread replaces random blocks of a pool of its own.
fn churn(script: &mut Script<'_>, threads: usize, pool: usize, steps: usize, request: fn(&mut Script<'_>) -> Block) {
    let mut pools = vec![vec![None; pool]; threads];
    in_turns(script, threads, steps, |script, thread| replace(script, &mut pools[thread], request));
    free_all(script, pools);
}

fn small(script: &mut Script<'_>) -> Block {
    let size = script.size_up_to(512);
    script.malloc(size)
}

/// Each doubling from `least` on is as likely as the next.
fn larger(script: &mut Script<'_>, least: u64, doublings: u32) -> Block {
    let base = least << script.rng.u32(..doublings);
    let size = script.rng.u64(base..2 * base);
    script.malloc(size)
}

fn small_churn(script: &mut Script<'_>, threads: usize) {
    churn(script, threads, 1000, REQUESTS, small);
}

fn mixed_calls(script: &mut Script<'_>, threads: usize) {
    churn(script, threads, 1000, REQUESTS * 3 / 4, |script| {
        let size = script.size_up_to(4096);
        match script.rng.u8(..3) {
            0 => script.calloc(1, size),
            1 => script.aligned(size, 64, Entry::AlignedAlloc),
            _ => {
                let block = script.malloc(size);
                script.realloc(block, 2 * size);
                block
            }
        }
    });
}

fn medium_blocks(script: &mut Script<'_>, threads: usize) {
    churn(script, threads, 250, REQUESTS / 2, |script| larger(script, 1 << 10, 5));
}

fn large_blocks(script: &mut Script<'_>, threads: usize) {
    churn(script, threads, 32usize.div_ceil(threads), 400, |script| larger(script, 64 << 10, 5));
}

fn batches(script: &mut Script<'_>, threads: usize) {
    let mut held = vec![(Vec::new(), true); threads];
    in_turns(script, threads, 2 * REQUESTS, |script, thread| {
        let (blocks, is_filling) = &mut held[thread];
        if *is_filling {
            blocks.push(script.malloc(64));
        } else {
            script.free(blocks.pop());
        }
        *is_filling = if *is_filling { blocks.len() < 10_000 / threads } else { blocks.is_empty() };
    });
    free_all(script, held.into_iter().map(|it| it.0).collect());
}

fn temporaries(script: &mut Script<'_>, threads: usize) {
    let mut kept = vec![Vec::new(); threads];
    in_turns(script, threads, REQUESTS / 4, |script, thread| {
        let mut blocks: Vec<_> = (0..script.rng.usize(1..8)).map(|_| small(script)).collect();
        kept[thread].extend(blocks.pop_if(|_| script.rng.u8(..4) == 0));
        script.free(blocks.into_iter().rev());
    });
    free_all(script, kept);
}

fn realloc_growth(script: &mut Script<'_>, threads: usize) {
    let mut buffers = vec![[(None, 0); 64]; threads];
    in_turns(script, threads, REQUESTS, |script, thread| {
        let place = script.rng.usize(..64);
        let (block, size) = &mut buffers[thread][place];
        let (growth, most) = if place % 2 == 0 { (*size / 2, 32 << 10) } else { (script.rng.u64(1..64), 2 << 10) };
        if *size == 0 || *size > most {
            script.free([*block]);
            (*block, *size) = (script.malloc(16), 16);
        } else {
            *size += growth;
            script.realloc(*block, *size);
        }
    });
    free_all(script, buffers.into_iter().map(|held| held.map(|it| it.0)).collect());
}

fn shifting_sizes(script: &mut Script<'_>, threads: usize) {
    let mut survivors = vec![Vec::new(); threads];
    for size in [48, 110, 260, 600, 1400, 3300] {
        let (mut held, count) = (vec![Vec::new(); threads], (3 << 20) / size as usize);
        in_turns(script, threads, count, |script, thread| held[thread].push(script.malloc(size)));
        held.iter_mut().for_each(|blocks| script.rng.shuffle(blocks));
        in_turns(script, threads, count, |script, thread| match held[thread].pop() {
            Some(block) if script.rng.u8(..10) == 0 => survivors[thread].push(block),
            block => script.free(block),
        });
    }
    free_all(script, survivors);
}

/// The light work lasts longer than the ten seconds for which jemalloc keeps freed pages.
fn bursts(script: &mut Script<'_>, threads: usize) {
    let mut kept = vec![Vec::new(); threads];
    for _ in 0..2 {
        let mut held = vec![Vec::new(); threads];
        in_turns(script, threads, REQUESTS / 4, |script, thread| held[thread].push(larger(script, 128, 3)));
        in_turns(script, threads, threads, |script, thread| kept[thread].push(script.malloc(200)));
        script.push(Op::Idle { millis: 1000 });
        in_turns(script, threads, REQUESTS / 4, |script, thread| script.free(held[thread].pop()));
        for _ in 0..30 {
            in_turns(script, threads, REQUESTS / 100, |script, _| {
                let block = small(script);
                script.free([block]);
            });
            script.push(Op::Idle { millis: 500 });
        }
    }
    free_all(script, kept);
}

/// After Larson and Krishnan's benchmark.
fn server(script: &mut Script<'_>, threads: usize) {
    let mut sessions = vec![vec![None; 2000]; threads];
    for _ in 0..10 {
        sessions.rotate_left(1);
        script.push(Op::Barrier);
        in_turns(script, threads, REQUESTS / 10, |script, thread| {
            replace(script, &mut sessions[thread], |script| {
                let size = script.rng.u64(8..1000);
                script.malloc(size)
            });
        });
    }
    free_all(script, sessions);
}

/// A thread without a partner does both. The consumer lags behind, so that both have work at the same time.
fn producer_consumer(script: &mut Script<'_>, threads: usize) {
    const MESSAGE_BATCH: usize = 256;
    const LAG: usize = 4;
    let mut queues = vec![VecDeque::new(); threads.div_ceil(2)];
    let consumer = |pair: usize| (2 * pair + 1).min(threads - 1) as ThreadId;
    for pair in (0..queues.len()).cycle().take(REQUESTS / MESSAGE_BATCH) {
        script.thread = consumer(pair);
        if queues[pair].len() == LAG {
            script.free(queues[pair].pop_front().into_iter().flatten());
        }
        script.thread = 2 * pair as ThreadId;
        queues[pair].push_back((0..MESSAGE_BATCH).map(|_| small(script)).collect::<Vec<_>>());
    }
    for (pair, queue) in queues.into_iter().enumerate() {
        script.thread = consumer(pair);
        script.free(queue.into_iter().flatten());
    }
}

/// After Hoard's cache-scratch. An allocator that hands the freed block out again has the threads write to one cache line.
fn false_sharing(script: &mut Script<'_>, threads: usize) {
    let mut held = script.mallocs(vec![8; threads]);
    in_turns(script, threads, REQUESTS, |script, thread| {
        script.free([held[thread]]);
        held[thread] = script.malloc(8);
    });
    free_all(script, held.into_iter().map(|block| [block]).collect());
}

/// The threads that have started stay idle, and as many new ones run at a time.
fn thread_churn(script: &mut Script<'_>, threads: usize) {
    const LIFE: usize = 500;
    let mut left_behind = vec![Vec::new(); threads];
    for _ in 0..(REQUESTS / 2 / LIFE).div_ceil(threads) {
        script.push(Op::Barrier);
        let ids: Vec<_> = (0..threads).map(|_| script.spawn()).collect();
        let mut pools = vec![vec![None; 100]; threads];
        in_turns(script, threads, LIFE * threads, |script, thread| {
            script.thread = ids[thread];
            replace(script, &mut pools[thread], small);
        });
        for ((id, mut pool), left) in ids.into_iter().zip(pools).zip(&mut left_behind) {
            script.thread = id;
            script.free(std::mem::replace(left, pool.split_off(90)).into_iter().chain(pool));
            script.exit();
        }
    }
    script.free(left_behind.into_iter().flatten());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workload_is_valid_gives_each_thread_work_and_frees_all() {
        for (workload, threads) in BUILT_IN.iter().flat_map(|it| [(it, 1), (it, 3)]) {
            let (trace, mut bytes) = (workload.trace(&Contract::default(), threads), Vec::new());
            write_with_times(&trace, &mut bytes).unwrap();
            let summary = lmatrace::Reader::of_bytes(&bytes).unwrap().finish().unwrap();
            let callers = trace.events.iter().filter(|event| event.op.is_call()).map(|event| event.thread);
            assert!(callers.collect::<foldhash::HashSet<_>>().len() >= threads, "{}", workload.name);
            assert_eq!(summary.processes[0].live_objects_at_end, 0, "{}", workload.name);
        }
    }
}
