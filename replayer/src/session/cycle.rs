//! The oracles for leaks. They repeat a steady cycle for as long as it makes the heap grow.

use foldhash::HashSet;
use lmatrace::{Checked, Op, ThreadId};

use crate::{Finding, Kind};

/// A longer stretch between snapshots is not taken for a cycle.
const MAX_EVENTS: usize = 1 << 20;
/// Enough for caches to fill and for addresses to settle.
const FIRST_BURST_EVENTS: u64 = 1024;
/// A heap that grows more slowly than this can show is given the benefit of the doubt.
const MAX_REPEATED_EVENTS: u64 = 1 << 26;
/// A leak first uses up idle memory. So a cycle is followed for this long even if the heap does not grow, unless there
/// is haste and its addresses have settled.
const LEAST_EVENTS: u64 = 1 << 16;
/// Fragmentation may take this many times the cycle's own peak, beside the contract's caches.
const FRAGMENTATION: u64 = 8;

/// The events since a snapshot, for as long as they can still be a steady cycle: one that frees all that it creates,
/// touches nothing else, and ends only threads that it started.
pub struct Cycle {
    pub events: Vec<Checked>,
    live_slots: HashSet<u32>,
    attached: HashSet<ThreadId>,
    live_bytes_before: u64,
    peak_bytes: u64,
}

impl Cycle {
    pub fn after(snapshot: &Checked) -> Self {
        let (live_slots, attached) = Default::default();
        Self { events: Vec::new(), live_slots, attached, live_bytes_before: snapshot.live_bytes, peak_bytes: 0 }
    }

    /// Says whether it can still be steady.
    pub fn push(&mut self, checked: &Checked) -> bool {
        self.events.push(*checked);
        self.peak_bytes = self.peak_bytes.max(checked.live_bytes.saturating_sub(self.live_bytes_before));
        let op = checked.event.op;
        let is_steady = match op {
            Op::Attach => self.attached.insert(checked.event.thread),
            Op::Detach => self.attached.remove(&checked.event.thread),
            // The block may be neither live nor freed afterwards, which would be the lab's own leak.
            Op::Realloc { size: 0, from_null: false, .. } => false,
            _ if op.injects() => false,
            _ if op.object().is_none() => true,
            _ if op.creates() => self.live_slots.insert(checked.slot),
            _ if op.frees() => self.live_slots.remove(&checked.slot),
            _ => self.live_slots.contains(&checked.slot),
        };
        is_steady && self.events.len() <= MAX_EVENTS
    }

    pub fn is_closed(&self) -> bool {
        self.live_slots.is_empty() && self.peak_bytes > 0
    }

    /// Whether nothing is live between its rounds.
    pub fn empties_heap(&self) -> bool {
        self.live_bytes_before == 0
    }
}

/// Watches the heap's size over bursts of rounds that double in length.
pub struct Growth {
    rounds: u64,
    burst: u64,
    round_events: u64,
    first: u64,
    highest: u64,
    /// Bytes a round, in the latest burst.
    latest_rate: f64,
    /// Whether the latest burst was shorter than all before it together.
    was_short: bool,
    novel_addresses: u64,
    allowance: u64,
    /// Growth that would not use up the allowance within this many events is not followed.
    patience: u64,
    is_hasty: bool,
}

pub enum Trend {
    Level,
    Rising,
    Unbounded(Box<Finding>),
}

impl Growth {
    /// `resident` is the heap's size after the first round.
    pub fn new(cycle: &Cycle, cache_bytes: u64, is_hasty: bool, resident: u64, novel_addresses: u64) -> Self {
        // Haste asks for faster growth, so that what it accepts is confirmed later with room to spare.
        let (cache_bytes, patience) =
            if is_hasty { (cache_bytes / 32, MAX_REPEATED_EVENTS / 128) } else { (cache_bytes, MAX_REPEATED_EVENTS) };
        let round_events: u64 = cycle.events.iter().map(|checked| weight(checked.event.op)).sum();
        Self {
            rounds: 1,
            // Few rounds at first where each could leak much.
            burst: (FIRST_BURST_EVENTS / round_events).min(cache_bytes / cycle.peak_bytes).max(1),
            round_events,
            first: resident,
            highest: resident,
            latest_rate: 0.0,
            was_short: false,
            novel_addresses,
            patience,
            is_hasty,
            allowance: cache_bytes.saturating_add(cycle.peak_bytes.saturating_mul(FRAGMENTATION)),
        }
    }

    /// How many rounds to run next.
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How many more rounds tell whether growth that looks unbounded goes on.
    pub fn encore(&self) -> u64 {
        self.rounds.div_ceil(4)
    }

    /// Whether the encore gained at least a quarter of what the rounds before it let one expect.
    pub fn has_gone_on(&self, gain: u64) -> bool {
        gain >= (self.highest - self.first) / 16
    }

    /// Takes the heap's size after a burst.
    pub fn observe(&mut self, resident: u64, novel_addresses: u64) -> Trend {
        let novel = novel_addresses - std::mem::replace(&mut self.novel_addresses, novel_addresses);
        let is_early = (!self.is_hasty || novel * 4 > self.burst) && self.rounds * self.round_events < LEAST_EVENTS;
        let gain = resident.saturating_sub(self.highest);
        let rate = gain as f64 / self.burst as f64;
        let earlier_rate = std::mem::replace(&mut self.latest_rate, rate);
        self.highest += gain;
        let burst_events = self.burst * self.round_events;
        let is_short = self.burst < self.rounds - 1;
        let was_short = std::mem::replace(&mut self.was_short, is_short);
        self.rounds += self.burst;
        let grown = self.highest - self.first;
        // A leak can slow an allocator down with every round, so the last burst goes no further than it must.
        let needed = (self.allowance.saturating_sub(grown) as f64 / rate * 1.1) as u64;
        let longest = (2 * self.burst).max(self.rounds);
        self.burst = if grown < self.allowance { needed.clamp(self.rounds.div_ceil(4), longest) } else { longest };
        // A leak keeps its rate, and a cache that fills up slows down. Around a short burst, that shows only beside the mean.
        let usual_rate =
            if is_short || was_short { earlier_rate.max(grown as f64 / self.rounds as f64) } else { earlier_rate };
        if grown > self.allowance && earlier_rate > 0.0 && rate >= usual_rate * 0.75 {
            let seen = format!(
                "it grew by {} MiB in {} rounds, about {} bytes a round, and was not slowing down",
                grown >> 20,
                self.rounds,
                grown / self.rounds
            );
            let expected = "a heap that levels off while the events between two snapshots are repeated";
            return Trend::Unbounded(Box::new(Finding::new(Kind::Leak, None, expected, seen)));
        }
        let is_too_slow =
            u128::from(gain) * u128::from(self.patience) < u128::from(self.allowance) * u128::from(burst_events);
        if is_too_slow && !is_early || self.rounds * self.round_events > 2 * self.patience {
            Trend::Level
        } else {
            Trend::Rising
        }
    }
}

/// About how many plain events take as long as this one.
fn weight(op: Op) -> u64 {
    match op {
        Op::Attach => 200,
        Op::Fork => 5000,
        _ => 1 + op.size().filter(|_| !op.failed()).map_or(0, |size| size.min(128 << 10) / 512),
    }
}

pub fn lost_capacity(event: u64) -> Finding {
    let expected = "an emptied heap serves again what it has served once";
    let seen = "null, in a later round of the events between two snapshots";
    Finding { event: Some(event), ..Finding::new(Kind::LostCapacity, None, expected, seen) }
}

#[cfg(test)]
mod tests {
    use lmatrace::Event;

    use super::*;

    const MIB: f64 = 1_048_576.0;

    /// Follows a heap whose size is this function of the rounds. Gives the round in which it is taken to leak.
    fn suspected_in(size: impl Fn(f64) -> f64) -> Option<u64> {
        let checked = |op| Checked { event: Event::new(0, op), number: 1, slot: 0, generation: 0, live_bytes: 0 };
        let mut cycle = Cycle::after(&checked(Op::Snapshot));
        cycle.push(&Checked { live_bytes: 64, ..checked(Op::malloc(1, 64)) });
        cycle.push(&checked(Op::free(1)));
        let mut growth = Growth::new(&cycle, 128 << 20, false, size(1.0) as u64, 0);
        loop {
            let round = growth.rounds + growth.burst();
            match growth.observe(size(round as f64) as u64, 0) {
                Trend::Level => return None,
                Trend::Rising => {}
                Trend::Unbounded(_) => return Some(round),
            }
        }
    }

    #[test]
    fn a_leak_is_followed_little_further_than_its_bound() {
        for bytes in [16.0, 100.0, 4095.0, 4096.0, 6000.0, 65_536.0] {
            let leaked = suspected_in(|round| round * bytes).expect("it leaks") as f64 * bytes;
            assert!((128.0..=161.0).contains(&(leaked / MIB)), "{bytes} a round: {} MiB", leaked / MIB);
        }
    }

    #[test]
    fn a_leak_shows_behind_a_full_cache() {
        assert!(suspected_in(|round| (round * 8192.0).min(100.0 * MIB) + round * 64.0).is_some());
    }

    #[test]
    fn growth_that_slows_down_or_stops_is_no_leak() {
        for scale in (2..40).map(|tenths| f64::from(tenths) / 10.0) {
            assert_eq!(suspected_in(|round| round.sqrt() * scale * MIB), None, "{scale}");
            assert_eq!(suspected_in(|round| (round * scale * 4096.0).min(127.0 * MIB)), None, "{scale}");
        }
    }
}
