//! Shares an engine's time between the kinds of trace.
//!
//! Their costs differ a thousandfold, and an engine favours whichever kind it met first. Left alone, one kind would
//! take the whole run.

use std::time::Duration;

use lmatrace::graph::GraphOp;
use lmatrace::{Concurrency, Op, Profile, Trace};
use strum::{EnumCount, EnumIter, IntoEnumIterator};

/// How far a kind of trace may exceed its fair time, for each unit of its share.
const SLACK: Duration = Duration::from_millis(10);
/// The most inputs skipped in a row, since the engine may rarely offer the kind that is behind.
const MOST_SKIPS: u32 = 40;

pub const LONG_EVENTS: usize = 12_000;
/// Races at a first call or a thread's start have one chance a run, so they need many short runs.
const BRIEF_EVENTS: usize = 120;
/// A collector's heap is walked after each step, so its traces are costly much sooner.
const LONG_GRAPH_EVENTS: usize = 400;

#[derive(Clone, Copy, Debug, EnumCount, EnumIter)]
pub enum Class {
    Plain,
    Long,
    Cycles,
    ThreadedCycles,
    Faults,
    Sweeps,
    Threads,
    BriefThreads,
    Controlled,
    BriefControlled,
    Contention,
}

impl Class {
    pub fn of(trace: &Trace) -> Self {
        let has = |is_wanted: fn(&lmatrace::Event) -> bool| trace.events.iter().any(is_wanted);
        let (is_threaded, is_brief) = (has(|event| event.thread != 0), trace.events.len() <= BRIEF_EVENTS);
        let is_cycle = has(|event| matches!(event.op, Op::Snapshot));
        match trace.header.concurrency {
            // A collector's threads take turns, so they cost no more and have no races to find.
            _ if trace.header.profile == Profile::Collector => Class::of_collector(trace),
            _ if has(|event| event.op.injects()) => Class::Faults,
            // Only in contention traces does the main thread make calls.
            Concurrency::Controlled if has(|event| event.thread == 0 && event.op.is_call()) => Class::Contention,
            Concurrency::Controlled if is_brief => Class::BriefControlled,
            Concurrency::Controlled => Class::Controlled,
            _ if is_cycle && is_threaded => Class::ThreadedCycles,
            _ if is_cycle => Class::Cycles,
            _ if is_threaded && is_brief => Class::BriefThreads,
            _ if is_threaded => Class::Threads,
            _ if trace.events.len() >= LONG_EVENTS => Class::Long,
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

    fn share(self, is_controlled: bool) -> u32 {
        match self {
            Class::Plain if is_controlled => 15,
            Class::Plain => 20,
            Class::Long => 6,
            Class::Cycles => 9,
            Class::ThreadedCycles => 12,
            Class::Faults => 10,
            Class::Sweeps => 3,
            Class::Threads if is_controlled => 6,
            Class::Threads => 30,
            Class::BriefThreads if is_controlled => 1,
            Class::BriefThreads => 4,
            Class::Controlled => 14,
            Class::Contention => 32,
            Class::BriefControlled => 6,
        }
    }
}

pub struct Balance {
    shares: Vec<u32>,
    spent: [Duration; Class::COUNT],
    skips: u32,
}

impl Balance {
    pub fn new(is_controlled: bool) -> Self {
        let shares = Class::iter().map(|class| class.share(is_controlled)).collect();
        Self { shares, spent: Default::default(), skips: 0 }
    }

    pub fn is_ahead(&self, class: Class) -> bool {
        let in_play = self.shares.iter().zip(self.spent).filter(|(_, spent)| !spent.is_zero()).map(|(share, _)| share);
        let fair = self.spent.iter().sum::<Duration>() / in_play.sum::<u32>().max(1);
        self.spent[class as usize] > (fair + SLACK) * self.shares[class as usize]
    }

    /// Whether to pass over this input.
    pub fn skips(&mut self, class: Class) -> bool {
        self.skips = if self.is_ahead(class) && self.skips < MOST_SKIPS { self.skips + 1 } else { 0 };
        self.skips > 0
    }

    pub fn charge(&mut self, class: Class, time: Duration) {
        self.spent[class as usize] += time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_kind_gets_its_share_and_no_more() {
        let mut balance = Balance::new(false);
        for (class, millis) in [(Class::Plain, 20), (Class::Cycles, 200)].into_iter().cycle().take(20_000) {
            if !balance.skips(class) {
                balance.charge(class, Duration::from_millis(millis));
            }
        }
        let ratio = balance.spent[Class::Cycles as usize].div_duration_f64(balance.spent[Class::Plain as usize]);
        assert!((ratio - 9.0 / 20.0).abs() < 0.02, "{ratio}");
    }
}
