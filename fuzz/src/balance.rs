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

use crate::recipe;

/// How far a kind of trace may exceed its fair time, for each unit of its share.
const SLACK: Duration = Duration::from_millis(3);
/// The most inputs skipped in a row, since the engine may rarely offer the kind that is behind.
const MOST_SKIPS: u32 = 200;
const SKIPS_FOR_A_COST: u32 = 12;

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

#[derive(Clone, Copy, Debug, EnumCount, EnumIter)]
enum Class {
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
    Lifetimes,
    Crowds,
    LargeHeaps,
    Releases,
    /// These run on a heap that other traces have used.
    Aged,
    BriefAged,
    AgedThreads,
    /// These run on the candidate as it is, which gives no coverage but makes calls several times as fast.
    PlainLong,
    PlainThreads,
}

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
            Class::Plain if is_controlled => 8,
            Class::Plain => 15,
            Class::Long => 3,
            Class::PlainLong => 32,
            Class::PlainThreads => 20,
            Class::Cycles => 9,
            Class::ThreadedCycles => 12,
            Class::Faults => 10,
            Class::Sweeps => 3,
            Class::Threads if is_controlled => 3,
            Class::Threads => 16,
            Class::BriefThreads if is_controlled => 1,
            Class::BriefThreads => 4,
            Class::Controlled => 14,
            Class::Contention => 50,
            Class::BriefControlled => 10,
            Class::Lifetimes => 7,
            Class::Crowds => 7,
            Class::LargeHeaps => 4,
            Class::Releases => 10,
            Class::Aged => 7,
            Class::BriefAged => 40,
            Class::AgedThreads if is_controlled => 5,
            Class::AgedThreads => 16,
        }
    }
}

/// Within each class, the cheap traces get their share too. Otherwise a few that touch much memory would take nearly all.
#[derive(Clone, Copy, Debug, EnumCount, EnumIter)]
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
            // These two classes are there for their speed.
            Cost::Low if matches!(class, Class::BriefAged) => 40,
            Cost::Medium if matches!(class, Class::PlainLong) => 40,
            Cost::Low => 11,
            Cost::Medium => 6,
            Cost::MostlyPages => 3,
        }
    }
}

/// What a trace's time is charged to.
#[derive(Clone, Copy, Debug)]
pub struct Account(Class, pub Cost);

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
            Class::Threads if trace.events.len() >= LONG_EVENTS => Class::PlainThreads,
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
        matches!(self.0, Class::PlainLong | Class::PlainThreads | Class::Contention)
            || self.is_aged() && matches!(self.1, Cost::Low)
    }

    pub fn is_cheapest(self) -> bool {
        matches!(self, Self(Class::BriefAged, Cost::Low))
    }

    pub fn repeats_on_one_thread(self) -> bool {
        matches!(self.0, Class::Cycles)
    }

    pub fn has_coverage(self) -> bool {
        !matches!(self.0, Class::PlainLong | Class::PlainThreads)
    }
}

/// The time that each of some alternatives has had, and its share.
#[derive(Clone)]
struct Shares(Vec<(u32, Duration)>);

impl Shares {
    fn new(shares: impl Iterator<Item = u32>) -> Self {
        Self(shares.map(|share| (share, Duration::ZERO)).collect())
    }

    fn in_play(&self) -> impl Iterator<Item = (usize, u32, Duration)> {
        self.0.iter().enumerate().map(|(index, &(share, spent))| (index, share, spent)).filter(|it| !it.2.is_zero())
    }

    fn is_ahead(&self, index: usize) -> bool {
        let fair = self.in_play().map(|it| it.2).sum::<Duration>() / self.in_play().map(|it| it.1).sum::<u32>().max(1);
        self.0[index].1 > (fair + SLACK) * self.0[index].0
    }
}

fn is_crowded(trace: &Trace) -> bool {
    let change = |op: Op| isize::from(op == Op::Attach) - isize::from(op == Op::Detach);
    trace.ops().try_fold(0, |running, op| Some(running + change(op)).filter(|&running| running < CROWD)).is_none()
}

pub struct Balance {
    classes: Shares,
    /// These two have an entry for each class.
    costs: Vec<Shares>,
    examples: Vec<[Vec<u8>; Cost::COUNT]>,
    /// By [`recipe::kind`]: the account of the latest such input, if its trace took long to generate.
    long_ones: HashMap<[u8; 2], Account>,
    skips: u32,
    /// The class and the cost that are wanted, and for how much longer. Each kind of trace has a worker of its own, which
    /// runs far slower until it is in the processor's caches.
    turn: ([usize; 2], Duration),
    latest_time: Duration,
    spent: Duration,
}

impl Balance {
    pub fn new(is_controlled: bool) -> Self {
        Self {
            classes: Shares::new(Class::iter().map(|class| class.share(is_controlled))),
            costs: Class::iter().map(|class| Shares::new(Cost::iter().map(|cost| cost.share(class)))).collect(),
            examples: vec![Default::default(); Class::COUNT],
            long_ones: HashMap::default(),
            skips: 0,
            turn: Default::default(),
            latest_time: Duration::ZERO,
            spent: Duration::ZERO,
        }
    }

    pub fn is_ahead(&self, Account(class, cost): Account) -> bool {
        use Class::*;
        // A cost that is rare in its class must not hold up the whole class.
        let is_overdue = self.turn.0[0] == class as usize && self.skips >= SKIPS_FOR_A_COST;
        let is_slow =
            matches!(class, Cycles | ThreadedCycles | Crowds | Releases | Long | PlainLong | Controlled | LargeHeaps);
        (is_slow || matches!(cost, Cost::MostlyPages)) && self.spent < HEAD_START
            || !matches!(class, Plain | Aged | BriefAged) && self.spent < PLAIN_HEAD_START
            || self.classes.is_ahead(class as usize)
            || self.costs[class as usize].is_ahead(cost as usize) && !is_overdue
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
        let example = &mut self.examples[account.0 as usize][account.1 as usize];
        if !recipe::is_like(input, example) {
            *example = input.into();
        }
        self.count_skip(self.is_ahead(account))
    }

    /// A recent input of the kind whose turn it is. Offering more like it saves generating traces in vain. For a
    /// `fraction` that is low enough it gives none, and the engine chooses.
    #[cfg(any(test, feature = "libfuzzer"))]
    pub fn wanted(&self, fraction: f64) -> Option<&[u8]> {
        let [class, cost] = self.turn.0;
        let is_engines = fraction < self.latest_time.div_duration_f64(CHOICE_INTERVAL).clamp(0.02, 0.6);
        Some(&self.examples[class][cost][..]).filter(|example| !example.is_empty() && !is_engines)
    }

    pub fn charge(&mut self, Account(class, cost): Account, time: Duration) {
        self.spent += time;
        self.classes.0[class as usize].1 += time;
        self.costs[class as usize].0[cost as usize].1 += time;
        (self.turn.1, self.latest_time) = (self.turn.1.saturating_sub(time), time);
        let [class, cost] = self.turn.0;
        if self.turn.1.is_zero() || self.classes.is_ahead(class) || self.costs[class].is_ahead(cost) {
            self.turn = (self.furthest_behind().unwrap_or_default(), TURN);
        }
    }

    fn furthest_behind(&self) -> Option<[usize; 2]> {
        let progress = |&(_, share, spent): &(usize, u32, Duration)| spent / share;
        let (class, ..) = self.classes.in_play().filter(|it| it.0 != Class::Sweeps as usize).min_by_key(progress)?;
        Some([class, self.costs[class].in_play().min_by_key(progress)?.0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers the two in turn, the second at ten times the cost, and gives the ratio of their times.
    fn ratio(cheap: Account, costly: Account) -> f64 {
        let (mut balance, mut spent) = (Balance::new(false), [0, 0]);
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
        let (mut balance, slow) = (Balance::new(false), Account(Class::Crowds, Cost::Low));
        assert!(balance.is_ahead(slow) && !balance.is_ahead(Account(Class::Plain, Cost::Low)));
        balance.charge(Account(Class::Plain, Cost::Low), HEAD_START);
        assert!(!balance.is_ahead(slow));
    }

    #[test]
    fn the_kind_that_is_behind_is_wanted() {
        let mut balance = Balance::new(false);
        for (cost, input, millis) in [(Cost::Low, [1; 16], 90), (Cost::Medium, [2; 16], 15)] {
            balance.skips(Account(Class::Plain, cost), &input, 0);
            balance.charge(Account(Class::Plain, cost), Duration::from_millis(millis));
        }
        assert_eq!(balance.wanted(0.9), Some(&[2; 16][..]));
    }
}
