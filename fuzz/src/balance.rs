//! Shares an engine's time between the kinds of trace.
//!
//! Their costs differ a thousandfold, and an engine favours whichever kind it met first. Left alone, one kind would
//! take the whole run.

use std::time::Duration;

use foldhash::HashMap;
use lma_replayer::release;
use lmatrace::graph::{GraphOp, WAYS};
use lmatrace::{Concurrency, Op, Profile, Trace};
use strum::{EnumCount, EnumIter, IntoEnumIterator};

use crate::method::{Class, Method};
use crate::recipe;

/// How far a kind of trace may exceed its fair time, for each unit of its share.
const SLACK: Duration = Duration::from_millis(3);
/// The most inputs skipped in a row, since the engine may rarely offer the kind that is behind.
const MOST_SKIPS: u32 = 200;

/// Most of what an engine chooses is passed over, after a trace has been generated for it. So it chooses about this often.
#[cfg(any(test, feature = "libfuzzer"))]
const CHOICE_INTERVAL: Duration = Duration::from_millis(3);
/// One trace of a slow kind can take as long as this, in which quick ones find most of the easy bugs.
const HEAD_START: Duration = Duration::from_millis(600);
/// The same for plain calls, while the workers for other kinds would still be starting.
const PLAIN_HEAD_START: Duration = Duration::from_millis(150);
const TURN: Duration = Duration::from_millis(12);

const SLOWLY_GENERATED_EVENTS: usize = 2000;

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
            _ if is_threaded && is_brief => Class::BriefThreads,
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

    fn share(self, is_controlled: bool) -> u32 {
        match self {
            Class::Plain if is_controlled => 6,
            Class::Plain => 15,
            Class::Long => 2,
            Class::PlainLong => 8,
            Class::Stress => 62,
            Class::ThreadedStress if is_controlled => 10,
            Class::ThreadedStress => 30,
            Class::ControlledStress => 44,
            Class::Cycles => 9,
            Class::ThreadedCycles => 14,
            Class::Faults => 10,
            Class::Sweeps => 3,
            Class::Threads if is_controlled => 3,
            Class::Threads => 16,
            Class::BriefThreads if is_controlled => 1,
            Class::BriefThreads => 4,
            Class::Controlled => 5,
            Class::Contention => 64,
            Class::BriefControlled => 14,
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

    fn share(self, class: Class) -> u32 {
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
            Class::Threads | Class::BriefThreads => Class::AgedThreads,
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
        !matches!(self.0, Class::PlainLong | Class::Stress | Class::ThreadedStress)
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

#[derive(Clone, Default)]
struct Entry {
    spent: Duration,
    /// Its part of its class's share. It is 0 until it has had some time.
    share: f64,
    /// A recent input.
    example: Vec<u8>,
}

pub struct Balance {
    is_controlled: bool,
    without: Vec<Method>,
    /// Each account stands alone, so that one slow trace does not keep the quick ones of its class waiting.
    entries: [[Entry; Cost::COUNT]; Class::COUNT],
    all_shares: f64,
    spent: Duration,
    /// By [`recipe::kind`]: the account of the latest such input, if its trace took long to generate.
    long_ones: HashMap<[u8; 2], Account>,
    skips: u32,
    /// The account that is wanted, and for how much longer. Each kind of trace has a worker of its own, which runs far
    /// slower until it is in the processor's caches.
    turn: Option<(Account, Duration)>,
    latest_time: Duration,
}

impl Balance {
    pub fn new(is_controlled: bool, without: &[Method]) -> Self {
        let (entries, all_shares, spent, long_ones, skips, turn, latest_time) = Default::default();
        Self { is_controlled, without: without.into(), entries, all_shares, spent, long_ones, skips, turn, latest_time }
    }

    fn entry(&self, Account(class, cost): Account) -> &Entry {
        &self.entries[class as usize][cost as usize]
    }

    pub fn is_ahead(&self, account @ Account(class, cost): Account) -> bool {
        use Class::*;
        let is_slow = !account.has_coverage()
            || matches!(class, Cycles | ThreadedCycles | Crowds | Releases | Long | Controlled | ControlledStress)
            || matches!(cost, Cost::MostlyPages);
        let waits_for = match class {
            _ if self.is_off(Plain) => Duration::ZERO,
            _ if is_slow => HEAD_START,
            Plain | Aged | BriefAged => Duration::ZERO,
            _ => PLAIN_HEAD_START,
        };
        let (spent, share) = match self.entry(account) {
            Entry { share: 0.0, .. } => {
                (self.entries[class as usize].iter().map(|it| it.spent).sum(), class.share(self.is_controlled).into())
            }
            entry => (entry.spent, entry.share),
        };
        self.is_off(class)
            || self.spent < waits_for
            || spent > (self.spent.div_f64(self.all_shares.max(1.0)) + SLACK).mul_f64(share)
    }

    fn is_off(&self, class: Class) -> bool {
        self.without.contains(&Method::Class(class))
    }

    /// Whether to pass over this input without generating its trace, since the one before it of its kind was long and
    /// would be passed over now.
    pub fn skips_unseen(&mut self, input: &[u8]) -> bool {
        let is_ahead = self.long_ones.get(&recipe::kind(input)).is_some_and(|&account| self.is_ahead(account));
        is_ahead && self.skips < MOST_SKIPS && self.count_skip(true)
    }

    fn count_skip(&mut self, is_ahead: bool) -> bool {
        self.skips = if is_ahead && self.skips < MOST_SKIPS { self.skips + 1 } else { 0 };
        self.skips > 0
    }

    /// Whether to pass over this input, whose trace has so many events.
    pub fn skips(&mut self, account: Account, input: &[u8], events: usize) -> bool {
        match events {
            SLOWLY_GENERATED_EVENTS.. => self.long_ones.insert(recipe::kind(input), account),
            _ => self.long_ones.remove(&recipe::kind(input)),
        };
        let example = &mut self.entries[account.0 as usize][account.1 as usize].example;
        if !recipe::is_like(input, example) {
            *example = input.into();
        }
        self.is_off(account.0) || self.count_skip(self.is_ahead(account))
    }

    /// A recent input of the kind whose turn it is. Offering more like it saves generating traces in vain. For a
    /// `fraction` that is low enough it gives none, and the engine chooses.
    #[cfg(any(test, feature = "libfuzzer"))]
    pub fn wanted(&self, fraction: f64) -> Option<&[u8]> {
        let is_engines = fraction < self.latest_time.div_duration_f64(CHOICE_INTERVAL).clamp(0.02, 0.6);
        Some(&self.entry(self.turn?.0).example[..]).filter(|_| !is_engines)
    }

    /// For an input that was passed over. The kind that is wanted pays for it, so one that is hard to come by holds up no
    /// other.
    pub fn charge_skip(&mut self, time: Duration) {
        match self.turn {
            Some((account, _)) => self.add(account, time),
            None => self.spent += time,
        }
    }

    pub fn charge(&mut self, account: Account, time: Duration) {
        self.latest_time = time;
        self.add(account, time);
    }

    fn add(&mut self, Account(class, cost): Account, time: Duration) {
        let row = &mut self.entries[class as usize];
        self.spent += time;
        row[cost as usize].spent += time;
        if row[cost as usize].share == 0.0 {
            let share = f64::from(class.share(self.is_controlled));
            self.all_shares += if row.iter().all(|it| it.share == 0.0) { share } else { 0.0 };
            let in_play: Vec<_> = Cost::iter().filter(|&it| it == cost || row[it as usize].share > 0.0).collect();
            let parts: u32 = in_play.iter().map(|it| it.share(class)).sum();
            in_play
                .iter()
                .for_each(|&it| row[it as usize].share = share * f64::from(it.share(class)) / f64::from(parts));
        }
        self.turn = match self.turn {
            Some((account, left)) if left > time && !self.is_ahead(account) => Some((account, left - time)),
            _ => self.furthest_behind().map(|account| (account, TURN)),
        };
    }

    /// Of those that the engine has given an input for. One that has had no time yet comes first, once it may run.
    fn furthest_behind(&self) -> Option<Account> {
        let accounts = Class::iter().flat_map(|class| Cost::iter().map(move |cost| Account(class, cost)));
        let is_in_play =
            |&it: &Account| !self.entry(it).example.is_empty() && (self.entry(it).share > 0.0 || !self.is_ahead(it));
        accounts.filter(is_in_play).min_by_key(|&it| self.entry(it).spent.div_f64(self.entry(it).share.max(0.01)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers the two in turn, the second at ten times the cost, and gives the ratio of their times.
    fn ratio(cheap: Account, costly: Account) -> f64 {
        let (mut balance, mut spent) = (Balance::new(false, &[]), [0, 0]);
        for (side, account, millis) in [(0, cheap, 20), (1, costly, 200)].into_iter().cycle().take(20_000) {
            if !balance.skips(account, &[], 0) {
                balance.charge(account, Duration::from_millis(millis));
                spent[side] += millis;
            }
        }
        spent[1] as f64 / spent[0] as f64
    }

    #[test]
    fn a_costly_kind_gets_its_share_and_no_more() {
        let plain = Account(Class::Plain, Cost::Low);
        assert!((ratio(plain, Account(Class::Cycles, Cost::Low)) - 9.0 / 15.0).abs() < 0.02);
        assert!((ratio(plain, Account(Class::Plain, Cost::MostlyPages)) - 3.0 / 11.0).abs() < 0.02);
    }

    #[test]
    fn quick_kinds_have_a_head_start() {
        let (mut balance, slow) = (Balance::new(false, &[]), Account(Class::Crowds, Cost::Low));
        assert!(balance.is_ahead(slow) && !balance.is_ahead(Account(Class::Plain, Cost::Low)));
        balance.charge(Account(Class::Plain, Cost::Low), HEAD_START);
        assert!(!balance.is_ahead(slow));
    }

    #[test]
    fn one_slow_trace_does_not_hold_up_the_quick_ones_of_its_class() {
        let mut balance = Balance::new(false, &[]);
        let [quick, slow] = [Cost::Low, Cost::MostlyPages].map(|cost| Account(Class::LargeHeaps, cost));
        for (account, millis) in [(Account(Class::Plain, Cost::Low), 1000), (quick, 1), (slow, 2000)] {
            balance.charge(account, Duration::from_millis(millis));
        }
        assert!(balance.is_ahead(slow) && !balance.is_ahead(quick));
    }

    #[test]
    fn the_kind_that_is_behind_is_wanted() {
        let mut balance = Balance::new(false, &[]);
        for (cost, input, millis) in [(Cost::Low, [1; 16], 90), (Cost::Medium, [2; 16], 15)] {
            balance.skips(Account(Class::Plain, cost), &input, 0);
            balance.charge(Account(Class::Plain, cost), Duration::from_millis(millis));
        }
        assert_eq!(balance.wanted(0.9), Some(&[2; 16][..]));
    }
}
