//! A brief stress test, which runs while the search learns the size classes and starts its engines.
//!
//! Most shallow bugs show in a few thousand random calls, which take a small part of that time.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lma_replayer::{Finding, Kind, Observed, Options, Replayer, Then};
use lmatrace::{Header, Origin, Trace};

use crate::aged::AgedHeap;
use crate::config::Config;
use crate::confirm::SPARSE_BYTES;
use crate::generate::Generator;
use crate::method::{Class, Method, Strategy};
use crate::note::Counts;
use crate::schedules::Schedules;
use crate::triage::Sample;

/// The short rounds, with their microseconds at first. One with threads needs more, since it has to start them.
const ROUNDS: [(Class, u64); 8] = {
    use Class::*;
    let [plain, threaded, large, contended] =
        [(Stress, 100), (ThreadedStress, 400), (LargeStress, 100), (ContendedStress, 500)];
    [plain, threaded, large, contended, threaded, plain, large, contended]
};
/// A round that keeps many blocks live follows them. It has so many calls more each time, up to the most.
const TALL_CALLS: usize = 2000;
const MOST_TALL_CALLS: usize = 20_000;
/// The controlled rounds wait for so long, since the others need both of two processors to find the easiest bugs.
const HEAD_START: Duration = Duration::from_millis(15);

/// The stress test of one candidate.
pub struct Smoke<'a> {
    side: usize,
    replayer: &'a Replayer,
    generator: &'a Generator,
    options: Options,
    end: Instant,
    has_failed: AtomicBool,
}

impl<'a> Smoke<'a> {
    pub fn new(side: usize, replayer: &'a Replayer, generator: &'a Generator, time: Duration) -> Self {
        // It is not known yet how much the heap holds.
        let options = replayer.options().ignoring(&[Kind::NullWithoutCause.into()]);
        let whole = if options.whole == Options::EVERY_BYTE { options.whole } else { SPARSE_BYTES };
        let options = Options { whole, only_judges: true, ..options };
        Self { side, replayer, generator, options, end: Instant::now() + time, has_failed: false.into() }
    }

    /// Runs rounds on free threads, and beside them others under the controlled scheduler, until one fails or the time is up.
    pub fn run(&self, config: &Config, seed: u64, report: impl Fn(Sample) + Sync) -> Counts {
        let rng = &mut Rng::with_seed(seed);
        let (mut free, mut controlled, other_rng) = (Counts::default(), Counts::default(), &mut rng.fork());
        std::thread::scope(|scope| {
            scope.spawn(|| self.controlled_rounds(config, &mut controlled, other_rng).map(&report));
            self.free_rounds(&mut free, rng).map(&report);
        });
        free + controlled
    }

    fn goes_on(&self) -> bool {
        Instant::now() < self.end && !self.has_failed.load(Relaxed)
    }

    /// Each round is made while the worker runs the one before it.
    fn free_rounds(&self, counts: &mut Counts, rng: &mut Rng) -> Option<Sample> {
        let (mut rounds, mut heap) = (self.rounds(rng.fork()), None::<AgedHeap>);
        // The two latest rounds, each with the number of events that the heap had had before it.
        let mut latest = VecDeque::<(u64, Class, Trace)>::new();
        let (heap, run) = loop {
            heap.take_if(|heap| !heap.is_open());
            let (heap, run) = match self.goes_on().then(|| rounds.next()).flatten() {
                Some((class, round)) => {
                    let new = || AgedHeap::new(&Header::new(Origin::Generated), self.options.clone());
                    let heap = heap.get_or_insert_with(new);
                    let start = heap.history().events.len() as u64;
                    let run = heap.observe(self.replayer, &round, Then::GoOn, rng).ok()?;
                    *counts = *counts + Counts::of_continued(&round, &run);
                    latest.truncate(1);
                    latest.push_front((start, class, round));
                    (&*heap, run)
                }
                None => {
                    let heap = heap.as_mut()?;
                    let run = heap.close(self.replayer, Observed::default()).ok()?;
                    (&*heap, run)
                }
            };
            if run.verdict.finding.is_some() {
                break (heap, run);
            }
        };
        self.has_failed.store(true, Relaxed);
        let finding = run.verdict.finding.as_ref()?;
        let failed = latest.iter().find(|(start, ..)| finding.event.is_some_and(|event| event > *start));
        let (_, class, round) = failed.or(latest.back())?;
        let trace = if self.fails_afresh(round, finding) { round } else { heap.history() };
        self.sample(&run, trace.clone(), vec![Method::Class(*class)])
    }

    /// Short rounds try more mixes of calls, and give an easy bug a short trace. So they grow only slowly.
    fn rounds(&self, mut rng: Rng) -> impl Iterator<Item = (Class, Trace)> {
        let generator = self.generator;
        let turns = (1..).take_while(|_| ROUNDS.iter().any(|&(class, _)| generator.can_stress(class)));
        let plans = turns.flat_map(|turn: usize| {
            let has_threads = !turn.is_multiple_of(3) && generator.can_stress(Class::ThreadedStress);
            let tall = (if has_threads { Class::ThreadedStress } else { Class::Stress }, None);
            let short = ROUNDS.into_iter().map(|(class, micros)| (class, Some(micros)));
            short.chain([tall]).map(move |(class, micros)| (turn, class, micros))
        });
        plans.filter(|&(_, class, _)| generator.can_stress(class)).map(move |(turn, class, micros)| {
            let round = match micros {
                Some(micros) => {
                    let factor = turn.min(if class == Class::ContendedStress { 2 } else { 4 }) as u64;
                    let burst = if rng.u8(..3) == 0 { 30 } else { 1 };
                    generator.stress(class, Duration::from_micros(micros * factor), burst, &mut rng)
                }
                None => generator.tall_stress(class, (TALL_CALLS * turn).min(MOST_TALL_CALLS), &mut rng),
            };
            (class, round)
        })
    }

    fn controlled_rounds(&self, config: &Config, counts: &mut Counts, rng: &mut Rng) -> Option<Sample> {
        if !self.generator.can_stress(Class::ControlledStress) {
            return None;
        }
        std::thread::sleep(HEAD_START);
        let schedules = Schedules::new(config, self.generator.contract.remote_free);
        while self.goes_on() {
            let (round, exploration) = (self.generator.controlled_stress(rng), schedules.for_long_trace(rng));
            let strategy = exploration.as_ref().and_then(Strategy::of).map(Method::Strategy);
            let options = Options { exploration, resets: true, only_judges: false, ..self.options.clone() };
            let run = self.replayer.observe(&round, &options).ok()?;
            // The engines tell why a round has no verdict, as when the scheduler cannot see a wait.
            if run.verdict.status.exit_code() == 3 {
                return None;
            }
            *counts = *counts + Counts::of(&round, &run);
            let Some(finding) = &run.verdict.finding else { continue };
            let scheduled = run.scheduled(&round);
            if self.fails_afresh(&scheduled, finding) {
                self.has_failed.store(true, Relaxed);
                let found_by = [Method::Class(Class::ControlledStress)].into_iter().chain(strategy).collect();
                return self.sample(&run, scheduled, found_by);
            }
        }
        None
    }

    /// Whether the trace shows the finding in a fresh process.
    fn fails_afresh(&self, trace: &Trace, finding: &Finding) -> bool {
        let options = Options { is_quick: finding.kind == Kind::Hang, ..self.options.clone() };
        let other = self.replayer.observe(trace, &options).ok().and_then(|run| run.verdict.finding);
        other.is_some_and(|other| other.signature == finding.signature)
    }

    fn sample(&self, run: &Observed, trace: Trace, found_by: Vec<Method>) -> Option<Sample> {
        let sample = Sample::new(self.side, run.verdict.finding.as_ref()?.signature.clone(), trace);
        Some(Sample { found_by, met_at: run.ended_at.unwrap_or(sample.met_at), ..sample })
    }
}
