//! Shares an engine's time between the kinds of trace.
//!
//! Their costs differ a thousandfold, and an engine favours whichever kind it met first. Left alone, one kind would
//! take the whole run.

use std::time::Duration;

use foldhash::HashMap;
use strum::{EnumCount, IntoEnumIterator};

use crate::account::{Account, Cost};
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
            || matches!(class, Cycles | ThreadedCycles | Crowds | Releases | Long | Controlled)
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
        assert!((ratio(plain, Account(Class::Cycles, Cost::Low)) - 12.0 / 15.0).abs() < 0.02);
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
