//! Sorts traces by their kind and their cost, and gives each its share of a search's time.

use lma_replayer::release;
use lmatrace::graph::{GraphOp, WAYS};
use lmatrace::{Concurrency, Op, Profile, Trace};
use strum::{EnumCount, EnumIter};

use crate::method::Class;

pub const LONG_EVENTS: usize = 12_000;
/// Races at a first call or a thread's start have one chance a run, so they need many short runs.
const BRIEF_EVENTS: usize = 120;
/// A bug that needs one size or alignment is found soonest by trying many of them, a few calls each.
const FEW_EVENTS: usize = 20;
/// A collector's heap is walked after each step, so its traces are costly much sooner.
const LONG_GRAPH_EVENTS: usize = 400;
/// More threads at once than any shape but a crowd starts.
const CROWD: isize = 12;
const MAPPED_BYTES: u64 = 256 << 10;
const LARGE_BYTES: u64 = 4 << 30;

/// Rough costs of an event, of one that may switch threads, and of a page, and the most for a trace of low cost.
const EVENT_NANOS: u64 = 200;
const SWITCH_NANOS: u64 = 2000;
const PAGE_NANOS: u64 = 1000;
const LOW_NANOS: u64 = 300_000;
/// A block with such an alignment mostly gets a mapping of its own, which costs as much as so many pages.
const MAPPED_ALIGN: u64 = 1 << 20;
const PAGES_OF_A_MAPPING: u64 = 30;
const PAGE: u64 = lma_sys::PAGE as u64;

impl Class {
    fn of(trace: &Trace) -> Self {
        let has = |is_wanted: fn(&lmatrace::Event) -> bool| trace.events.iter().any(is_wanted);
        let (is_threaded, is_brief) = (has(|event| event.thread != 0), trace.events.len() <= BRIEF_EVENTS);
        let is_cycle = has(|event| matches!(event.op, Op::Snapshot));
        match trace.header.concurrency {
            Concurrency::Controlled if trace.header.profile == Profile::Collector && is_threaded => Class::Contention,
            Concurrency::Jittered if trace.header.profile == Profile::Collector => Class::Controlled,
            // Otherwise a collector's threads take turns, so they cost no more and have no races to find.
            _ if trace.header.profile == Profile::Collector => Class::of_collector(trace),
            _ if is_cycle && release::is_asked_for(trace.ops()) => Class::Releases,
            _ if is_crowded(trace) => Class::Crowds,
            _ if !is_cycle && has(|event| matches!(event.op, Op::Idle { .. })) => Class::Lifetimes,
            _ if !is_threaded && !is_cycle && is_of_large_blocks(trace) => Class::LargeBlocks,
            _ if has(|event| event.op.injects()) => Class::Faults,
            // Only in contention traces does the main thread make calls.
            Concurrency::Controlled if has(|event| event.thread == 0 && event.op.is_call()) => Class::Contention,
            Concurrency::Controlled if is_brief => Class::BriefControlled,
            Concurrency::Controlled => Class::Controlled,
            _ if is_cycle && is_threaded => Class::ThreadedCycles,
            _ if is_cycle => Class::Cycles,
            _ if is_threaded => Class::Threads,
            _ if trace.events.len() >= LONG_EVENTS => Class::Long,
            _ if trace.sizes().fold(0, u64::saturating_add) >= LARGE_BYTES => Class::LargeHeaps,
            _ => Class::Plain,
        }
    }

    fn of_collector(trace: &Trace) -> Self {
        let always_collects =
            |op| matches!(op, Op::Graph(GraphOp::Refuse { lasting: true, .. } | GraphOp::Tune { .. }));
        match trace.events.len() {
            _ if trace.ops().any(always_collects) => Class::Faults,
            ..=LONG_GRAPH_EVENTS => Class::Plain,
            _ => Class::Long,
        }
    }

    pub fn share(self, is_controlled: bool) -> u32 {
        match self {
            Class::Plain if is_controlled => 6,
            Class::Plain => 15,
            Class::Long => 2,
            Class::PlainLong => 8,
            Class::Stress => 62,
            Class::LargeStress => 8,
            Class::ThreadedStress | Class::ContendedStress if is_controlled => 6,
            Class::ThreadedStress | Class::ContendedStress => 18,
            Class::ControlledStress => 44,
            Class::Cycles => 12,
            Class::ThreadedCycles => 14,
            Class::Faults => 10,
            Class::Sweeps => 3,
            Class::Threads if is_controlled => 3,
            Class::Threads => 20,
            Class::Controlled => 5,
            Class::Contention => 64,
            Class::BriefControlled => 8,
            Class::Lifetimes => 7,
            Class::Crowds => 8,
            Class::LargeBlocks => 14,
            Class::LargeHeaps => 6,
            Class::Releases => 10,
            Class::Aged => 6,
            Class::BriefAged => 10,
            Class::AgedThreads if is_controlled => 4,
            Class::AgedThreads => 16,
        }
    }
}

/// Within each class, the cheap traces get their share too. Otherwise a few that touch much memory would take nearly all.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, EnumIter)]
pub enum Cost {
    Low,
    Medium,
    /// Most of its time goes to page faults, and to clearing and copying large blocks.
    MostlyPages,
}

impl Cost {
    fn of(trace: &Trace) -> Self {
        let is_switching = matches!(trace.header.concurrency, Concurrency::Controlled | Concurrency::Serial);
        let for_events = trace.events.len() as u64 * if is_switching { SWITCH_NANOS } else { EVENT_NANOS };
        let touched = |op: Op| match (op, op.size().filter(|&size| size >= PAGE && !op.failed())) {
            _ if op.align() >= Some(MAPPED_ALIGN) => PAGES_OF_A_MAPPING,
            (_, None) => 0,
            (Op::Calloc { .. } | Op::Realloc { .. }, Some(size)) => size / PAGE,
            // The checks touch a page at each doubling.
            (_, Some(size)) => u64::from((size / PAGE).ilog2()) + 1,
        };
        match trace.ops().map(touched).sum::<u64>().saturating_mul(PAGE_NANOS) {
            _ if trace.header.profile == Profile::Collector => {
                // By the port's convention, only the upper half of the ways take long.
                let is_slow = |op| matches!(op, Op::Graph(op) if op.way() >= WAYS / 2);
                if trace.ops().any(is_slow) { Cost::Medium } else { Cost::Low }
            }
            for_pages if for_pages.saturating_add(for_events) < LOW_NANOS => Cost::Low,
            for_pages if for_pages > LOW_NANOS.max(for_events) * 3 => Cost::MostlyPages,
            _ => Cost::Medium,
        }
    }

    pub fn share(self, class: Class) -> u32 {
        match self {
            // This class is there for its speed.
            Cost::Medium if matches!(class, Class::PlainLong) => 40,
            Cost::MostlyPages if matches!(class, Class::LargeBlocks) => 20,
            Cost::Low => 11,
            Cost::Medium => 6,
            Cost::MostlyPages => 3,
        }
    }
}

/// What a trace's time is charged to.
#[derive(Clone, Copy, Debug)]
pub struct Account(pub Class, pub Cost);

impl Account {
    pub const SWEEPS: Self = Self(Class::Sweeps, Cost::Medium);

    pub fn of(trace: &Trace) -> Self {
        Self(Class::of(trace), Cost::of(trace))
    }

    /// The account for running the trace in a quicker way, if there is one for its kind.
    pub fn quicker(self, trace: &Trace) -> Option<Self> {
        let class = match self.0 {
            _ if trace.header.profile == Profile::Collector => return None,
            Class::Plain if trace.events.len() <= FEW_EVENTS => Class::BriefAged,
            Class::Plain => Class::Aged,
            Class::Threads => Class::AgedThreads,
            Class::Long => Class::PlainLong,
            _ => return None,
        };
        Some(Self(class, self.1))
    }

    pub fn is_aged(self) -> bool {
        matches!(self.0, Class::Aged | Class::BriefAged | Class::AgedThreads)
    }

    /// Whether such traces are after bugs that light checks find as well as thorough ones.
    pub fn is_for_speed(self) -> bool {
        !self.has_coverage()
            || matches!(self.0, Class::Contention | Class::ControlledStress)
            || self.is_aged() && matches!(self.1, Cost::Low)
    }

    pub fn is_cheapest(self) -> bool {
        matches!(self, Self(Class::BriefAged, Cost::Low))
    }

    pub fn repeats_on_one_thread(self) -> bool {
        matches!(self.0, Class::Cycles)
    }

    pub fn has_coverage(self) -> bool {
        !matches!(
            self.0,
            Class::PlainLong | Class::Stress | Class::LargeStress | Class::ThreadedStress | Class::ContendedStress
        )
    }
}

/// Whether it is short, and most of its requests reach the system.
fn is_of_large_blocks(trace: &Trace) -> bool {
    let large = || trace.sizes().filter(|size| (MAPPED_BYTES..LARGE_BYTES / 2).contains(size)).count();
    trace.events.len() <= 2 * BRIEF_EVENTS && large() >= 3 && 3 * large() >= trace.sizes().count()
}

fn is_crowded(trace: &Trace) -> bool {
    let change = |op: Op| isize::from(op == Op::Attach) - isize::from(op == Op::Detach);
    trace.ops().try_fold(0, |running, op| Some(running + change(op)).filter(|&running| running < CROWD)).is_none()
}
