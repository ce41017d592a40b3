//! Turns a recipe into a valid trace that asks only what the candidate's contract promises. It gives no verdicts.

mod builder;
pub mod contention;
mod crowds;
mod cycles;
mod functions;
pub mod graph;
mod large_heaps;
mod lifetime;
mod long_runs;
mod requests;
mod shapes;
mod stress;
mod threads;

use std::hash::BuildHasher;

use fastrand::Rng;
use foldhash::fast::FixedState;
use lma_replayer::{Contract, release};
use lmatrace::Concurrency::{Controlled, Free, Jittered, Serial};
use lmatrace::{Op, Site, Trace};

use crate::method::{Method, Shape};
use crate::recipe::{Phase, Recipe};
use crate::size_classes::SizeClasses;
use builder::Builder;
pub use builder::Live;
use contention::{Contention, Features};
pub use functions::Functions;
use requests::Requests;

/// Which kinds of trace are generated beside plain ones.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Scope {
    pub threads: bool,
    pub faults: bool,
    /// The candidate has a build that the controlled scheduler can stop inside its calls.
    pub controlled: bool,
}

pub struct Generator {
    pub contract: Contract,
    pub functions: Functions,
    pub size_classes: SizeClasses,
    pub scope: Scope,
    /// Stretches of other traces to splice in.
    pub splices: Vec<Vec<Op>>,
    pub without: Vec<Method>,
}

/// What a shape needs to add one phase to the trace.
struct PhaseState<'a> {
    trace: &'a mut Builder,
    requests: Requests<'a>,
    generator: &'a Generator,
    phase: Phase,
    /// How many calls of one shape to make.
    count: usize,
    rng: Rng,
}

/// Each has its weight, and the function that adds it to a trace.
type Shapes = &'static [(u32, (Shape, fn(&mut PhaseState<'_>)))];

/// Maps a byte to an option, in proportion to the weights. Nearby bytes choose the same option, so a small mutation has
/// a small effect.
pub fn weighted<T: Copy>(byte: u8, options: &[(u32, T)]) -> T {
    let total: u32 = options.iter().map(|option| option.0).sum();
    let mut left = u32::from(byte) * total / 256;
    let chosen = options.iter().find(|option| left.checked_sub(option.0).map(|rest| left = rest).is_none());
    chosen.expect("the byte is below 256").1
}

/// Maps a fraction to a number from 1 to `most`, on a logarithmic scale.
pub fn magnitude(fraction: f64, most: u64) -> u64 {
    ((most as f64 + 1.0).powf(fraction) as u64).clamp(1, most.max(1))
}

#[derive(Clone, Copy, PartialEq)]
enum TraceKind {
    Calls,
    LongRun,
    Cycles,
    Faults,
    Contention,
    Crowds,
    LargeBlocks,
    LargeHeap,
    Release,
}

impl Generator {
    pub fn generate(&self, recipe: &Recipe) -> Trace {
        self.generate_noting(recipe, &mut Vec::new())
    }

    /// The same, and adds the trace's shapes to `used`.
    pub fn generate_noting(&self, recipe: &Recipe, used: &mut Vec<Shape>) -> Trace {
        match &self.contract.collector {
            Some(promises) => graph::generate(promises, self.scope.threads, self.scope.controlled, recipe),
            None => {
                let mut trace = self.generate_calls(recipe, used);
                lifetime::extend(&mut trace, &self.contract);
                // Calls that were added after its last `idle` would keep a replay from waiting for the memory.
                if release::is_asked_for(trace.ops()) {
                    return trace;
                }
                let rng = &mut Rng::with_seed(FixedState::default().hash_one(recipe.head));
                self.functions.apply(trace, &self.contract, self.size_classes.capacity.is_some(), rng)
            }
        }
    }

    fn generate_calls(&self, Recipe { head, phases }: &Recipe, used: &mut Vec<Shape>) -> Trace {
        let threads = u32::from(self.has_threads());
        let (cycles, faults) =
            (u32::from(self.contract.reclaims), u32::from(self.scope.faults && self.contract.survives_refusal));
        let controlled = u32::from(self.scope.controlled);
        let (kind, is_threaded) = weighted(
            head.mode,
            &[
                (21, (TraceKind::Calls, false)),
                (1, (TraceKind::LongRun, false)),
                (24 * threads, (TraceKind::Calls, true)),
                (14 * threads * controlled, (TraceKind::Contention, true)),
                (3 * cycles, (TraceKind::Cycles, false)),
                (3 * cycles * threads, (TraceKind::Cycles, true)),
                (9 * faults, (TraceKind::Faults, false)),
                (3 * faults * threads, (TraceKind::Faults, true)),
                (3 * threads, (TraceKind::Crowds, true)),
                (5, (TraceKind::LargeBlocks, false)),
                (3 * u32::from(self.size_classes.lazy.malloc), (TraceKind::LargeHeap, false)),
                (2 * u32::from(self.contract.returns_memory_within.is_some()), (TraceKind::Release, false)),
            ],
        );
        if kind == TraceKind::Contention {
            // Such a trace has no phases, so the whole recipe only seeds its generator.
            return self.contention(&mut Rng::with_seed(FixedState::default().hash_one((head, phases))));
        }
        let schedulers: &[_] = match kind {
            TraceKind::Cycles => &[(4, Serial), (1, Free)],
            TraceKind::Crowds => &[(6, Serial), (1, Free), (1, Jittered)],
            _ => &[(1, Serial), (2, Free), (5, Jittered), (32 * controlled, Controlled)],
        };
        let concurrency = if is_threaded { weighted(head.schedule, schedulers) } else { Free };
        let most = match concurrency {
            _ if kind == TraceKind::Cycles => 600,
            _ if matches!(kind, TraceKind::LongRun | TraceKind::Release) => 30_000,
            _ if matches!(kind, TraceKind::Crowds | TraceKind::LargeHeap) => 2000,
            _ if kind == TraceKind::LargeBlocks => 40,
            // Each switch of threads is a system call.
            Serial | Controlled => weighted(head.length, &[(2, 6), (4, 40), (4, 300), (1, 1200)]),
            Free if !is_threaded => weighted(head.length, &[(4, 8), (6, 100), (8, 1200), (2, 6000), (1, 30_000)]),
            _ => weighted(head.length, &[(1, 30), (3, 600), (4, 5000)]),
        };

        let thread_count = if is_threaded { weighted(head.threads, &[(6, 2), (6, 3), (3, 4), (1, 8)]) } else { 1 };
        let mut trace = Builder::new(self, concurrency, head.seed.into(), thread_count, most * 8 + 200);
        let most_phases = match kind {
            TraceKind::LongRun | TraceKind::Crowds | TraceKind::LargeHeap | TraceKind::Release => 1,
            // Memory that earlier phases left idle would soak up a leak.
            TraceKind::Cycles | TraceKind::LargeBlocks => 3,
            _ => phases.len(),
        };
        for (index, &phase) in phases.iter().enumerate().take(most_phases) {
            let mut rng = Rng::with_seed(phase.seed.into());
            let requests = Requests::new(self, phase, head.shared_seed, rng.fork());
            let count = magnitude((f64::from(phase.count) / 255.0).sqrt(), most as u64) as usize;
            let constant = self.size_classes.constants.count(f64::from(phase.count) / 256.0, phase.order.into(), most);
            let count = constant.filter(|_| phase.seed % 7 == 1).unwrap_or(count);
            let mut state = PhaseState { trace: &mut trace, requests, generator: self, phase, count, rng };
            state.trace.touched_left = weighted(head.budget, &[(8, 1 << 20), (6, 4 << 20), (2, 20 << 20)]);
            state.trace.switch_thread(phase.thread.into());
            match kind {
                TraceKind::Calls => state.setup(),
                TraceKind::Faults => state.inject(is_threaded, index == 0),
                TraceKind::LargeBlocks if faults > 0 && head.seed % 3 == 0 => state.inject(false, index == 0),
                _ => {}
            }
            // Threads race only on shared data, which mostly belongs to one size class.
            if is_threaded && kind == TraceKind::Calls && phase.seed % 3 == 0 {
                state.requests.keep_to_one_size();
            }
            let shapes = match kind {
                TraceKind::LongRun => long_runs::SHAPES,
                TraceKind::Crowds => crowds::SHAPES,
                TraceKind::LargeBlocks => shapes::MAPPING_SHAPES,
                TraceKind::LargeHeap => large_heaps::SHAPES,
                TraceKind::Release => large_heaps::RELEASE_SHAPES,
                TraceKind::Cycles if is_threaded => cycles::THREADED_SHAPES,
                TraceKind::Cycles => cycles::SHAPES,
                TraceKind::Faults if is_threaded && phase.seed % 2 == 0 => threads::FAULT_SHAPES,
                TraceKind::Faults if phase.seed % 4 == 1 => shapes::MAPPING_SHAPES,
                _ if is_threaded && phase.thread >= 40 => threads::SHAPES,
                _ => shapes::SHAPES,
            };
            let (shape, add) = weighted(phase.shape, shapes);
            if !self.without.contains(&Method::Shape(shape)) {
                used.extend((!used.contains(&shape)).then_some(shape));
                add(&mut state);
            }
        }
        trace.finish(head.ending)
    }

    fn has_threads(&self) -> bool {
        self.scope.threads && self.contract.threads
    }

    fn contention(&self, rng: &mut Rng) -> Trace {
        let most = self.contract.max_size.map_or(u64::MAX, |most| most / 2);
        let size = |edges_in_four: u8, rng: &mut Rng| {
            let edge = rng.choice(&self.size_classes.edges).copied().filter(|_| rng.u8(..4) < edges_in_four);
            let constant =
                self.size_classes.constants.size(rng.f64(), 0).filter(|&it| it <= 64 << 20 && rng.u8(..6) == 0);
            // Huge blocks have paths of their own, and make an allocator extend its map of the address space.
            let huge =
                (self.size_classes.lazy.malloc && rng.u8(..24) == 0).then(|| (4 << 20) * magnitude(rng.f64(), 256));
            let chosen = huge.or(constant.map(|size| size + rng.u64(..2))).or(edge);
            chosen.unwrap_or_else(|| contention::large_size(rng)).min(most)
        };
        let contention = Contention::new(Features::promised(&self.contract));
        if rng.u8(..5) < 2 {
            return contention.waves(size(1, rng), rng);
        }
        // A rival can empty a page only if few blocks are in it, as after one round.
        let rounds = if rng.u8(..3) > 0 { 1 } else { rng.usize(2..=8) };
        let sizes: Vec<_> = (0..rounds).map(|_| size(2, rng)).collect();
        contention.short_rounds(&sizes, rng)
    }
}

impl PhaseState<'_> {
    fn setup(&mut self) {
        let op = weighted(self.phase.setup, &[(20, None), (3, Some(Op::Maintain)), (2, Some(Op::Checkpoint))]);
        op.into_iter().for_each(|op| self.trace.push(op));
    }

    fn inject(&mut self, is_threaded: bool, is_first: bool) {
        let sites = [
            (8, Site::Growth),
            (4, Site::Mmap),
            (2, Site::Mremap),
            (1, Site::Munmap),
            (2, Site::Mprotect),
            (1, Site::Madvise),
            (1, Site::Sbrk),
        ];
        let (site, nth) = (weighted(self.rng.u8(..), &sites), magnitude(self.rng.f64().powi(2), 40) as u32);
        let fault = [Op::Fault { site, nth, lasting: self.rng.bool() }];
        // These faults make no request fail, so they can stay in force for the whole trace.
        let nothing_goes_back =
            [Site::Madvise, Site::Munmap, Site::Mremap].map(|site| Op::Fault { site, nth: 1, lasting: true });
        let limit = [Op::Limit { bytes: magnitude(self.rng.f64(), 1 << 14) * 4096 - 4096 }];
        let (later, alone) = (u32::from(!is_first), u32::from(!is_threaded));
        // With threads, a limit would also starve glibc of what it needs to start them.
        let options: [(u32, &[Op]); _] = [
            (8, &fault),
            (4, &nothing_goes_back),
            (3 * alone, &limit),
            (5 * later, &[Op::Recover]),
            (5 * later, &[Op::Maintain]),
            (1 + 12 * later, &[]),
        ];
        weighted(self.phase.setup, &options).iter().for_each(|&op| self.trace.push(op));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::recipe;
    use crate::size_classes::Lazy;

    pub fn generator(contract: Contract) -> Generator {
        let splice = vec![Op::free(7), Op::malloc(7, 40), Op::realloc(7, 90), Op::realloc(8, 1), Op::free(7)];
        let scope = Scope { threads: true, faults: true, controlled: true };
        Generator {
            without: Vec::new(),
            contract,
            size_classes: SizeClasses {
                edges: vec![24, 1032],
                capacity: Some(1 << 20),
                lazy: Lazy { malloc: true, calloc: true, realloc: true },
                ..Default::default()
            },
            functions: Functions::default(),
            scope,
            splices: vec![splice],
        }
    }

    fn is_ever_generated(is_wanted: impl Fn(&Trace, usize) -> bool) -> bool {
        is_among(20_000, is_wanted)
    }

    fn is_among(traces: usize, is_wanted: impl Fn(&Trace, usize) -> bool) -> bool {
        let (generator, rng) = (generator(Contract::default()), &mut fastrand::Rng::with_seed(1));
        let mut traces = (0..traces).map(|_| generator.generate(&Recipe::decode(&recipe::random(rng))));
        traces.any(|trace| (1..trace.events.len()).any(|index| is_wanted(&trace, index)))
    }

    #[test]
    fn a_steady_cycle_can_end_a_thread_with_remote_frees_pending() {
        assert!(is_ever_generated(|Trace { events, .. }, index| {
            let is_awaited = events[index].op == Op::Detach && events[index].after == Some(events[index - 1].thread);
            is_awaited && events[index - 1].op.frees() && events[index..].iter().any(|event| event.op == Op::Snapshot)
        }));
    }

    #[test]
    fn a_thread_of_a_steady_cycle_can_use_the_classes_at_their_edges() {
        assert!(is_ever_generated(|Trace { events, .. }, index| {
            let life: Vec<_> = events[index - 1..].iter().take(6).map(|event| event.op).collect();
            matches!(life[..], [Op::Snapshot, Op::Attach, block, _, Op::Detach, Op::Snapshot] if block.size() == Some(1032))
        }));
    }

    #[test]
    fn the_last_round_of_destructors_is_reached_and_no_thread_starts_after_it() {
        let is_last_round = |trace: &Trace, index: usize| trace.events[index].op == Op::Destructor { round: 4 };
        assert!(is_ever_generated(is_last_round));
        assert!(!is_among(2000, |trace, index| {
            is_last_round(trace, index) && trace.events[index..].iter().any(|event| event.op == Op::Attach)
        }));
    }

    #[test]
    fn a_block_grows_into_the_hole_that_its_neighbour_has_left() {
        assert!(is_ever_generated(|Trace { events, .. }, index| {
            let Op::Realloc { object, size: grown, from_null: false, .. } = events[index].op else { return false };
            let size = |object| events.iter().find(|event| event.op.object() == Some(object))?.op.size();
            let is_hole = || events[..index].iter().any(|event| event.op == Op::free(object + 1));
            // A block that merely doubles would fit if both had one size.
            let sizes = (events.len() < 100).then(|| size(object).zip(size(object + 1))).flatten();
            sizes.is_some_and(|(own, next)| own != next && next > 1000 && grown == own + next + 16 && is_hole())
        }));
    }

    #[test]
    fn a_steady_cycle_of_one_thread_can_call_from_a_destructor() {
        assert!(is_ever_generated(|Trace { events, .. }, index| {
            let starts = || events.iter().filter(|event| event.op == Op::Attach).count();
            let is_in_cycle = || events[index..].iter().any(|event| event.op == Op::Snapshot);
            matches!(events[index].op, Op::Destructor { .. }) && is_in_cycle() && starts() <= 4
        }));
    }

    #[test]
    fn a_realloc_that_may_be_refused_is_asked_again() {
        assert!(is_ever_generated(|Trace { events, .. }, index| {
            let is_large = matches!(events[index].op, Op::Realloc { size: 0x10_0000.., failed: false, .. });
            is_large && events[index].op == events[index - 1].op && events.iter().any(|event| event.op.injects())
        }));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_and_any_mutation_give_a_valid_trace(input in prop::collection::vec(any::<u8>(), 0..200), seed: u64) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (mutated, other) = (recipe::mutate(&input, rng), recipe::random(rng));
            for input in [recipe::cross(&input, &other, rng), mutated, input] {
                let returns_memory_within = Some(std::time::Duration::from_secs(1));
                let contract = Contract { unload: true, returns_memory_within, ..Contract::default() };
                let trace = generator(contract).generate(&Recipe::decode(&input));
                prop_assert_eq!(trace.validate().map_err(|cause| cause.to_string()), Ok(()));
                prop_assert!(!trace.ops().any(|op| matches!(op, Op::Fork | Op::Abuse { .. })), "not promised");
            }
        }

        #[test]
        fn only_what_the_contract_promises_is_asked(input in prop::collection::vec(any::<u8>(), 0..200), threads: bool) {
            let contract = Contract { threads, remote_free: false, max_size: Some(5000), max_align: Some(64), ..Contract::default() };
            let mut owners = std::collections::HashMap::new();
            for event in generator(contract).generate(&Recipe::decode(&input)).events {
                prop_assert!(event.op.size() <= Some(5000) && event.op.align() <= Some(64) && (threads || event.thread == 0));
                if let Some(object) = event.op.object().filter(|_| event.op.is_call()) {
                    prop_assert_eq!(*owners.entry(object).or_insert(event.thread), event.thread);
                }
            }
        }
    }
}
