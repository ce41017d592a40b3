//! Reduction against test functions whose smallest failure is known.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lma_minimizer::{Failure, Problem, Rate, minimize};
use lmatrace::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const ALWAYS: Rate = Rate { failures: 1, runs: 1 };

fn noise(seed: u64, length: u64) -> Trace {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut trace = Trace::new(Header::new(Origin::Generated));
    for object in 1..=length {
        let (older, size) = (object.saturating_sub(random.u64(..30)), random.u64(1..5000));
        let other = [Op::free(older), Op::realloc(older, size), Op::ReadCheck { object: older }][random.usize(..3)];
        trace.events.extend([Op::malloc(object, size), other].map(|op| Event::new(random.u32(..3), op)));
    }
    trace.repair();
    trace
}

fn reduce(trace: Trace, rate: Rate, fails: impl Fn(&Trace) -> bool + Sync) -> Trace {
    let test = |trace: &Trace| {
        trace.validate().expect("only valid traces are tried");
        fails(trace).then(Failure::default)
    };
    let mut problem = Problem::new(trace, Failure::default(), rate, &test, &|_| true);
    minimize(&mut problem);
    problem.best().clone()
}

fn lines(trace: &Trace) -> Vec<String> {
    trace.events.iter().map(Event::to_string).collect()
}

/// A block of at least 4,096 bytes is freed by a thread that did not allocate it.
fn has_large_remote_free(trace: &Trace) -> bool {
    let is_freed_remotely = |made: &Event| {
        trace
            .events
            .iter()
            .any(|event| event.op.frees() && event.op.object() == made.op.object() && event.thread != made.thread)
    };
    trace.events.iter().filter(|event| event.op.creates() && event.op.size() >= Some(4096)).any(is_freed_remotely)
}

#[test]
fn edges_are_repaired_and_sizes_reach_their_bound() {
    let best = reduce(noise(1, 2000), ALWAYS, has_large_remote_free);
    assert_eq!(lines(&best), ["t0 alloc o1 size=4096", "t1 free o1 after=t0"]);
}

#[test]
fn a_main_thread_that_only_detaches_takes_over_another_threads_calls() {
    let mut trace = Trace::new(Header::new(Origin::Generated));
    let events = [(0, Op::Detach), (1, Op::malloc(1, 4096)), (1, Op::Detach), (2, Op::free(1))];
    trace.events.extend(events.map(|(thread, op)| Event::new(thread, op)));
    trace.repair();
    let frees_after_an_exit = |trace: &Trace| {
        let exits = |event: &Event| event.op == Op::Detach && event.thread != trace.events[0].thread;
        let exit = trace.events.iter().position(exits).filter(|&exit| trace.events[exit - 1].op.creates());
        exit.is_some_and(|exit| trace.events[exit..].iter().any(|event| event.op.frees()))
    };
    let best = reduce(trace, ALWAYS, frees_after_an_exit);
    assert!(best.events.iter().all(|event| event.thread <= 1), "{:?}", lines(&best));
}

#[test]
fn many_small_objects_become_one_large_one() {
    let fills_heap = |trace: &Trace| trace.checked().flatten().any(|event| event.live_bytes >= 1 << 20);
    assert_eq!(lines(&reduce(noise(2, 2000), ALWAYS, fills_heap)), ["t0 alloc o1 size=1048576"]);
}

#[test]
fn a_wave_that_must_fill_whole_batches_is_scaled_down() {
    let wave = (1..=128).map(|object| Op::malloc(object, 8)).chain((1..=128).map(Op::free));
    let trace = Trace { header: Header::new(Origin::Generated), events: wave.map(|op| Event::new(0, op)).collect() };
    let frees_four_batches = |trace: &Trace| {
        let batch =
            trace.events.iter().filter_map(|event| event.op.size()).map(|size| (32768 / size.max(1)).clamp(2, 32));
        batch
            .max()
            .is_some_and(|batch| trace.events.iter().filter(|event| event.op.frees()).count() as u64 == 4 * batch)
    };
    assert_eq!(reduce(trace, ALWAYS, frees_four_batches).calls(), 16);
}

#[test]
fn a_failure_that_shows_one_time_in_three_is_reduced() {
    let runs = AtomicU64::new(0);
    let sometimes = |trace: &Trace| runs.fetch_add(1, Relaxed).is_multiple_of(3) && has_large_remote_free(trace);
    assert_eq!(reduce(noise(3, 500), Rate { failures: 1, runs: 3 }, sometimes).calls(), 2);
}

#[test]
fn stopping_keeps_the_best_so_far() {
    let original = noise(4, 2000);
    let test = |trace: &Trace| has_large_remote_free(trace).then(Failure::default);
    let mut problem = Problem::new(original.clone(), Failure::default(), ALWAYS, &test, &|best| best.calls() > 1000);
    minimize(&mut problem);
    assert!((3..=1000).contains(&problem.best().calls()) && has_large_remote_free(problem.best()));
}

#[test]
fn preemptions_that_only_delay_a_call_are_removed() {
    let text = "LMA-TRACE/1; concurrency controlled; preempt function=lock line=+1 kind=call; alloc o1 size=100; \
        t1 alloc o2 size=1; t0 resume; finish";
    let trace = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
    // A preempted call has its effect when it goes on.
    let large_comes_second = |trace: &Trace| {
        let (sizes, is_delayed): (Vec<_>, _) = (trace.sizes().collect(), trace.ops().any(|op| op == Op::Resume));
        sizes == if is_delayed { [100, 1] } else { [1, 100] }
    };
    assert_eq!(lines(&reduce(trace, ALWAYS, large_comes_second)), ["t0 alloc o2 size=1", "t0 alloc o1 size=100"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_predicate_keeps_holding_and_the_trace_never_grows(seed: u64, modulus in 2..6u64) {
        let original = noise(seed, 30);
        let digest = |trace: &Trace| trace.events.iter().map(|event| event.op.size().unwrap_or(1) % modulus).sum::<u64>() % modulus;
        let fails = |trace: &Trace| trace.calls() > 3 && digest(trace) == digest(&original);
        let best = reduce(original.clone(), ALWAYS, fails);
        prop_assert!(fails(&best) && best.calls() <= original.calls());
    }
}

#[test]
fn a_long_history_that_fails_by_chance_becomes_a_short_one_that_always_does() {
    let (mut trace, runs, events) = (noise(3, 6000), AtomicU64::new(0), AtomicU64::new(0));
    trace.header.concurrency = Concurrency::Free;
    let length = trace.events.len();
    // Any removal hides it, but a few blocks of one size show it too.
    let fails = |trace: &Trace| {
        events.fetch_add(trace.events.len() as u64, Relaxed);
        let sizes: Vec<_> = trace.sizes().collect();
        match trace.events.len() == length {
            true => trace.header.concurrency == Concurrency::Free && runs.fetch_add(1, Relaxed) % 20 == 0,
            false => sizes.len() >= 3 && sizes.iter().all(|&size| size == sizes[0]),
        }
    };
    assert_eq!(reduce(trace, Rate { failures: 1, runs: 20 }, fails).calls(), 3);
    assert!(events.into_inner() < 60 * length as u64);
}

#[test]
fn periodic_work_on_each_size_in_turn_is_met_at_a_small_size() {
    let mut trace = Trace::new(Header::new(Origin::Generated));
    let ops = (1..=6400).flat_map(|object| [Op::malloc(object, 512), Op::free(object)]);
    trace.events.extend(ops.map(|op| Event::new(0, op)));
    let fails = |trace: &Trace| {
        let frees = trace.ops().filter(|op| op.frees()).count() as u64;
        [(32, 400), (512, 6400)].iter().any(|&(size, due)| frees >= due && trace.sizes().all(|it| it == size))
    };
    let test = |trace: &Trace| fails(trace).then(Failure::default);
    let runs = AtomicU64::new(0);
    let go_on = |best: &Trace| best.calls() > 6400 && runs.fetch_add(1, Relaxed) < 2000;
    let mut problem = Problem::new(trace, Failure::default(), ALWAYS, &test, &go_on);
    minimize(&mut problem);
    assert!(problem.best().calls() <= 6400 && problem.best().sizes().all(|size| size == 32));
}

#[test]
fn requests_that_only_use_up_refills_give_way_to_a_thread_for_each() {
    // A thread takes 32 blocks at a time, and a trim fails once more than 200 have been taken.
    let trims_a_large_heap = |trace: &Trace| {
        let before = trace.ops().position(|op| op == Op::Maintain).unwrap_or(0);
        let requests =
            |thread| trace.events[..before].iter().filter(|it| it.thread == thread && it.op.creates()).count();
        let refills: usize = lma_minimizer::threads(trace).into_iter().map(|it| requests(it).div_ceil(32)).sum();
        32 * refills > 200
    };
    let trace = Trace::of_one_thread((1..=220).map(|object| Op::malloc(object, 24)).chain([Op::Maintain]));
    let best = reduce(trace, ALWAYS, trims_a_large_heap);
    assert_eq!(best.calls(), 7, "{:?}", lines(&best));
}
