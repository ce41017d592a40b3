//! The one place that decides whether a proposal is valid, simpler, and still the same failure.

use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use foldhash::fast::FixedState;
use lmatrace::graph::GraphOp;
use lmatrace::{At, Concurrency, Entry, ObjectId, Op, Origin, ProcessId, Trace};
use rayon::prelude::*;

/// Where a trace showed the failure that is being reduced.
#[derive(Clone, Debug, Default)]
pub struct Failure {
    pub process: ProcessId,
    pub event: Option<u64>,
    pub objects: Vec<ObjectId>,
}

/// How often a trace showed the failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub failures: u32,
    pub runs: u32,
}

/// The most runs spent on one proposal.
const MAX_TRIES: u32 = 60;
/// Work is counted in events, and starting a worker takes as long as this many.
pub const WORK_OF_A_RUN: usize = 300;

pub struct Problem<'a> {
    test: &'a (dyn Fn(&Trace) -> Option<Failure> + Sync),
    /// Is called with the best trace between attempts, and returns false to end the reduction.
    go_on: &'a (dyn Fn(&Trace) -> bool + Sync),
    best: Trace,
    best_cost: Cost,
    failure: Failure,
    /// How many runs a proposal gets. More than one for a failure that shows only sometimes.
    tries: u32,
    /// Skips the passes that only make sizes and other numbers smaller.
    pub keeps_numbers: bool,
    rejected: Mutex<HashSet<u64>>,
    runs: AtomicU64,
    /// Since the current pass began or last gained much.
    work: AtomicU64,
    patience: Option<Patience>,
}

/// Ends a pass that has done much work since it last took a tenth off the trace.
#[derive(Clone, Copy)]
struct Patience {
    /// As so many runs of the best trace.
    runs: u64,
    events: usize,
}

impl<'a> Problem<'a> {
    /// `test` runs a valid trace once, and answers only for the same failure. `trace` has shown it at this `rate`.
    pub fn new(
        mut trace: Trace,
        failure: Failure,
        rate: Rate,
        test: &'a (dyn Fn(&Trace) -> Option<Failure> + Sync),
        go_on: &'a (dyn Fn(&Trace) -> bool + Sync),
    ) -> Self {
        let tries =
            if rate.failures == rate.runs { 1 } else { (6 * rate.runs / rate.failures.max(1)).clamp(10, MAX_TRIES) };
        trace.header.origin = Origin::Reduced;
        let (rejected, runs, work) = Default::default();
        Self {
            test,
            go_on,
            best_cost: Cost::of(&trace),
            best: trace,
            failure,
            tries,
            keeps_numbers: false,
            rejected,
            runs,
            work,
            patience: None,
        }
    }

    pub fn best(&self) -> &Trace {
        &self.best
    }

    pub fn failure(&self) -> &Failure {
        &self.failure
    }

    /// How many times the test has run.
    pub fn runs(&self) -> u64 {
        self.runs.load(Relaxed)
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_out_of_patience() || !(self.go_on)(&self.best)
    }

    fn is_out_of_patience(&self) -> bool {
        let work_of = |Patience { runs, events }| runs * u64::from(self.tries) * (WORK_OF_A_RUN + events) as u64;
        self.patience.is_some_and(|patience| self.work.load(Relaxed) > work_of(patience))
    }

    /// Runs a pass until it has gained little in the time of so many `runs`. Says whether that has cut it short.
    pub(crate) fn with_patience(&mut self, runs: u64, pass: impl FnOnce(&mut Self)) -> bool {
        (self.patience, self.work) = (Some(Patience { runs, events: self.best.events.len() }), 0.into());
        pass(self);
        let is_cut_short = self.is_out_of_patience();
        self.patience = None;
        is_cut_short
    }

    /// Runs `passes` on another trace that has shown the failure, and takes the result if it is simpler than the best.
    pub(crate) fn reduce_another(&mut self, trace: Trace, failure: Failure, passes: fn(&mut Problem<'_>)) -> bool {
        let go_on = |_: &Trace| !self.is_over();
        let mut other = Problem::new(trace, failure, Rate { failures: 1, runs: 1 }, self.test, &go_on);
        other.keeps_numbers = self.keeps_numbers;
        passes(&mut other);
        let Problem { best, failure, runs, .. } = other;
        self.runs.fetch_add(runs.into_inner(), Relaxed);
        self.offer(best, failure)
    }

    /// Takes a trace that has shown the failure, if it is simpler than the best.
    pub(crate) fn offer(&mut self, trace: Trace, failure: Failure) -> bool {
        let cost = Cost::of(&trace);
        if cost >= self.best_cost {
            return false;
        }
        if let Some(patience) = self.patience.as_mut().filter(|it| 10 * trace.events.len() <= 9 * it.events) {
            (patience.events, self.work) = (trace.events.len(), 0.into());
        }
        (self.best_cost, self.best, self.failure) = (cost, trace, failure);
        true
    }

    /// Runs a valid trace once.
    pub(crate) fn run(&self, trace: &Trace) -> Option<Failure> {
        self.runs.fetch_add(1, Relaxed);
        self.work.fetch_add((WORK_OF_A_RUN + trace.events.len()) as u64, Relaxed);
        (self.test)(trace)
    }

    pub(crate) fn is_flaky(&self) -> bool {
        self.tries > 1
    }

    /// Goes back to one run for each proposal, if the best trace now fails every time.
    pub(crate) fn reassess(&mut self) {
        const CONVINCING: usize = 16;
        if self.is_flaky()
            && self.best_cost.nondeterminism < 2
            && (0..CONVINCING).all(|_| (self.test)(&self.best).is_some())
        {
            self.tries = 1;
        }
    }

    pub(crate) fn cost(&self) -> Cost {
        self.best_cost
    }

    /// Tries one edit of the best trace.
    pub(crate) fn attempt(&mut self, edit: impl Fn(&mut Trace) + Sync) -> bool {
        self.first_of(&[()], |trace, ()| edit(trace)).is_some()
    }

    /// Tries the edit with each choice, several at a time. Keeps the first that works, and gives its index.
    pub(crate) fn first_of<T: Sync>(&mut self, choices: &[T], edit: impl Fn(&mut Trace, &T) + Sync) -> Option<usize> {
        // A race shows only if its threads have the processors to themselves.
        let width = if self.is_flaky() { 1 } else { rayon::current_num_threads() };
        let judge = |(index, choice)| {
            let mut trace = self.best.clone();
            edit(&mut trace, choice);
            self.judge(&mut trace).map(|failure| (index, trace, failure))
        };
        let (index, trace, failure) = (0..choices.len())
            .step_by(width)
            .take_while(|_| !self.is_over())
            .find_map(|start| choices.par_iter().enumerate().skip(start).take(width).find_map_first(judge))?;
        self.offer(trace, failure);
        Some(index)
    }

    /// Tries the edit with each choice in turn, and keeps every one that works.
    pub(crate) fn each_of<T: Sync>(&mut self, mut choices: &[T], edit: impl Fn(&mut Trace, &T) + Sync) {
        while let Some(index) = self.first_of(choices, &edit) {
            choices = &choices[index + 1..];
        }
    }

    fn judge(&self, trace: &mut Trace) -> Option<Failure> {
        trace.repair();
        if Cost::of(trace) >= self.best_cost {
            return None;
        }
        let key = FixedState::default().hash_one(&*trace);
        if self.rejected.lock().expect("nothing panics under it").contains(&key) {
            return None;
        }
        // A flaky proposal must fail several times, or chance could lead to a trace that hardly ever fails.
        let (needed, mut failures) = (self.tries.min(3), 0);
        for run in 1..=self.tries {
            let failure = self.run(trace);
            failures += u32::from(failure.is_some());
            if failures == needed {
                return failure;
            }
            let is_hopeless = failures == 0 && 2 * run >= self.tries;
            if is_hopeless || self.is_over() {
                break;
            }
        }
        self.rejected.lock().expect("nothing panics under it").insert(key);
        None
    }
}

/// Smaller is simpler. The fields are compared in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    /// How much the order of the threads is left to chance. A failure that repeats is worth more than a short one.
    nondeterminism: u8,
    calls: u64,
    threads: usize,
    events: usize,
    /// Counts what a plain `malloc` and `free` would not need.
    extras: u64,
    /// The bit lengths of sizes and other numbers, then their set bits, then their sum.
    digits: u64,
    ones: u64,
    magnitude: u128,
    ids: u128,
}

impl Cost {
    fn of(trace: &Trace) -> Self {
        let nondeterminism = match trace.header.concurrency {
            Concurrency::Serial => 0,
            Concurrency::Controlled => 1,
            Concurrency::Free | Concurrency::Jittered => 2,
        };
        let extras = u64::from(trace.header.seed != 0) + trace.header.env.len() as u64;
        let mut cost = Self { events: trace.events.len(), extras, ..Self::default() };
        let (mut threads, mut latest) = (HashSet::default(), None);
        for event in &trace.events {
            if latest.replace((event.process, event.thread)) != latest {
                threads.insert(latest);
            }
            let (extras, numbers) = match event.op {
                Op::Alloc { size, align, via, .. } => {
                    (u64::from(align != 0) + u64::from(via != Entry::usual_for(align)), [size, align])
                }
                Op::Calloc { count, size, .. } => (1 + u64::from(count != 1), [count, size]),
                Op::Realloc { size, .. } => (1, [size, 0]),
                Op::Inherit { size, align, .. } => (2, [size, align]),
                // Dearer than any call that names no function.
                Op::Call(call) => {
                    let extras = [call.heap != 0, call.count != 1, call.align().is_some()].map(u64::from);
                    (3 + extras.iter().sum::<u64>(), [call.size, call.align().unwrap_or(0)])
                }
                Op::FreeBatch { .. } => (1, [0, 0]),
                Op::Write { seed, .. } => (0, [seed.into(), 0]),
                Op::YieldHint { micros } => (0, [micros.into(), 0]),
                Op::Idle { millis } => (0, [millis.into(), 0]),
                Op::Destructor { round } => (round.into(), [0, 0]),
                Op::Fault { nth, lasting, .. } => (lasting.into(), [nth.into(), 0]),
                Op::Limit { bytes } => (0, [bytes, 0]),
                // An early iteration of a loop is likelier to exist under another compiler too.
                Op::Preempt { at: At::Location(at), events } => (0, [events.into(), at.nth.into()]),
                Op::Preempt { events, .. } => (0, [events.into(), 0]),
                Op::Graph(op) => {
                    let is_extra =
                        matches!(op, GraphOp::Init { .. } | GraphOp::Borrow { .. } | GraphOp::Publish { .. });
                    (is_extra.into(), [op.pack().fields, 0])
                }
                _ => (0, [0, 0]),
            };
            cost.calls += u64::from(event.op.is_call());
            cost.extras += extras + u64::from(event.after.is_some());
            for number in numbers {
                cost.digits += u64::from(u64::BITS - number.leading_zeros());
                cost.ones += u64::from(number.count_ones());
                cost.magnitude += u128::from(number);
            }
            cost.ids +=
                u128::from(event.op.object().unwrap_or(0)) + u128::from(event.thread) + u128::from(event.process);
        }
        cost.threads = threads.len();
        // One thread has nothing to race with, unless its header asks for a special build.
        cost.nondeterminism = if cost.threads <= 1 && nondeterminism == 2 { 0 } else { nondeterminism };
        cost
    }
}
