//! Accounts a trace's blocks to their call sites, one event at a time.

use std::ops::{AddAssign, SubAssign};

use foldhash::HashMap;
use lmatrace::{Checked, Op, ProcessId, SideStreams, SiteId, ThreadId};
use serde::Serialize;

/// A block is short-lived if its process frees it within this many calls.
pub const SHORT_LIFE: u64 = 100;
/// In place of an account's index, for a block that the sampler passed over.
const UNSAMPLED: u32 = u32::MAX;

/// Whole numbers, unless they are estimated from a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Amount {
    pub blocks: f64,
    pub bytes: f64,
}

impl Amount {
    /// The bytes are rounded, so that taking a block away undoes exactly what adding it did.
    #[inline(always)]
    fn of(size: u64, weight: f32) -> Self {
        let blocks = f64::from(weight);
        Self { blocks, bytes: if weight == 1.0 { size as f64 } else { (size as f64 * blocks).round() } }
    }
}

impl AddAssign for Amount {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        (self.blocks, self.bytes) = (self.blocks + other.blocks, self.bytes + other.bytes);
    }
}

impl SubAssign for Amount {
    #[inline(always)]
    fn sub_assign(&mut self, other: Self) {
        (self.blocks, self.bytes) = (self.blocks - other.blocks, self.bytes - other.bytes);
    }
}

/// What one site, or the whole trace, has asked for so far. A block belongs to the site that last resized it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The calls that succeeded. A `realloc` counts with its whole new size, and an inherited block does not count.
    pub allocated: Amount,
    pub live: Amount,
    /// What was live when the live bytes of the whole trace were highest.
    pub at_peak: Amount,
    /// What is live, and what processes left behind when they ended.
    pub at_end: Amount,
    /// The most bytes that were ever live, whenever that was.
    pub most_bytes: f64,
    pub short_lived: Amount,
    /// The calls of `realloc` on a block that had been resized before, and the bytes that they had to keep.
    pub reallocated: Amount,
    /// Whether more than one thread has made or freed the blocks, so that the schedule decides how many are live.
    pub is_shared: bool,
}

#[derive(Clone, Copy, Default)]
struct Account {
    site: Option<SiteId>,
    /// Its `at_end` lacks what is live, and its `at_peak` is only valid for the peak at `peak_event`.
    usage: Usage,
    peak_event: u64,
    latest_user: Option<(ProcessId, ThreadId)>,
}

impl Account {
    /// Copying every account at each new peak would be slow. Each does that by itself before it next changes.
    #[inline(always)]
    fn change(&mut self, peak_event: u64, user: Option<(ProcessId, ThreadId)>) -> &mut Usage {
        if self.peak_event != peak_event {
            (self.peak_event, self.usage.at_peak) = (peak_event, self.usage.live);
        }
        if user.is_some() && user != self.latest_user {
            self.usage.is_shared |= self.latest_user.is_some();
            self.latest_user = user;
        }
        &mut self.usage
    }

    fn read(mut self, peak_event: u64) -> Usage {
        let mut usage = *self.change(peak_event, None);
        usage.at_end += usage.live;
        usage
    }
}

#[derive(Clone, Copy, Default)]
struct Block {
    size: u64,
    /// The calls that its process had made when it was created.
    born: u64,
    account: u32,
    /// How many blocks it stands for at its site.
    weight: f32,
}

#[derive(Default)]
struct Process {
    calls: u64,
    /// By slot. A vacant one has no weight, and an account that is `UNSAMPLED` only while it is live.
    blocks: Vec<Block>,
}

/// Its memory follows the live blocks and the sites.
///
/// The total is exact. Where sites are sampled, their figures are unbiased estimates, which need not add up to it.
#[derive(Default)]
pub struct Profile {
    total: Account,
    accounts: Vec<Account>,
    /// For each site's number, or 0 for no site, its account's index plus one.
    indices: Vec<u32>,
    peak_event: u64,
    /// The process of the latest event, kept out of the map to save a lookup.
    current: (ProcessId, Process),
    others: HashMap<ProcessId, Process>,
}

impl Profile {
    /// Takes the event that a reader has just given. To account only some processes, leave out the others' events.
    #[inline]
    pub fn push(&mut self, checked: &Checked, streams: &SideStreams) {
        let (op, slot) = (&checked.event.op, checked.slot as usize);
        if checked.event.process != self.current.0 {
            self.enter(checked.event.process);
        }
        self.current.1.calls += u64::from(op.is_call());
        let (calls, user) = (self.current.1.calls, Some((checked.event.process, checked.event.thread)));
        if op.frees() {
            let block = std::mem::take(&mut self.current.1.blocks[slot]);
            self.book(block, user, |usage, amount| {
                usage.live -= amount;
                if calls - block.born <= SHORT_LIFE {
                    usage.short_lived += amount;
                }
            });
        } else if let Some(size) = op.size().filter(|_| !op.failed()) {
            if slot >= self.current.1.blocks.len() {
                self.current.1.blocks.resize(slot + 1, Block::default());
            }
            let (account, weight) = self.account(streams.site(checked.number), size, streams);
            let mut block = Block { size, born: calls, account, weight };
            if !op.creates() {
                let old = self.current.1.blocks[slot];
                block.born = old.born;
                self.book(old, user, |usage, amount| usage.live -= amount);
                if checked.generation > 1 {
                    let kept = Block { size: size.min(old.size), ..block };
                    self.book(kept, user, |usage, amount| usage.reallocated += amount);
                }
            }
            self.current.1.blocks[slot] = block;
            let (is_call, peak) = (op.is_call(), self.total.usage.most_bytes);
            self.book(block, user, |usage, amount| {
                usage.live += amount;
                if usage.live.bytes > usage.most_bytes {
                    usage.most_bytes = usage.live.bytes;
                }
                if is_call {
                    usage.allocated += amount;
                }
            });
            if self.total.usage.most_bytes > peak {
                self.peak_event = checked.number;
            }
        } else if matches!(op, Op::End) {
            self.end_process();
        }
    }

    /// Makes a change for one block, to the total and to its site.
    #[inline(always)]
    fn book(&mut self, block: Block, user: Option<(ProcessId, ThreadId)>, change: impl Fn(&mut Usage, Amount)) {
        change(self.total.change(self.peak_event, user), Amount::of(block.size, 1.0));
        if let Some(account) = self.accounts.get_mut(block.account as usize) {
            change(account.change(self.peak_event, user), Amount::of(block.size, block.weight));
        }
    }

    /// The account's index and the weight for a new block.
    #[inline(always)]
    fn account(&mut self, site: Option<SiteId>, size: u64, streams: &SideStreams) -> (u32, f32) {
        let weight = match (streams.sample_bytes(), site) {
            (None, _) => 1.0,
            (Some(_), None) => return (UNSAMPLED, 0.0),
            (Some(mean), Some(_)) => SideStreams::sampled_blocks(size, mean) as f32,
        };
        let number = site.map_or(0, |site| site.get() as usize);
        if number >= self.indices.len() {
            self.indices.resize(number + 1, 0);
        }
        if self.indices[number] == 0 {
            self.accounts.push(Account { site, ..Account::default() });
            self.indices[number] = self.accounts.len() as u32;
        }
        (self.indices[number] - 1, weight)
    }

    fn enter(&mut self, id: ProcessId) {
        let entered = (id, self.others.remove(&id).unwrap_or_default());
        let (id, left) = std::mem::replace(&mut self.current, entered);
        if !left.blocks.is_empty() {
            self.others.insert(id, left);
        }
    }

    #[cold]
    fn end_process(&mut self) {
        let blocks = std::mem::take(&mut self.current.1).blocks;
        for block in blocks.into_iter().filter(|block| block.weight > 0.0 || block.account == UNSAMPLED) {
            self.book(block, None, |usage, amount| {
                usage.live -= amount;
                usage.at_end += amount;
            });
        }
    }

    pub fn total(&self) -> Usage {
        self.total.read(self.peak_event)
    }

    /// The total's live bytes, for a caller who asks at every event.
    #[inline]
    pub fn live_bytes(&self) -> f64 {
        self.total.usage.live.bytes
    }

    /// In the order of their first use. `None` has the blocks without a site, unless sites are sampled.
    pub fn sites(&self) -> impl ExactSizeIterator<Item = (Option<SiteId>, Usage)> {
        self.accounts.iter().map(|account| (account.site, account.read(self.peak_event)))
    }

    /// The same sites with only what is live now, for a caller who asks often.
    pub fn live(&self) -> impl ExactSizeIterator<Item = (Option<SiteId>, Amount)> {
        self.accounts.iter().map(|account| (account.site, account.usage.live))
    }

    /// The number of the event after which the most bytes were live, over all processes.
    pub fn peak_event(&self) -> u64 {
        self.peak_event
    }

    /// For the live object in a slot: the position of its site in [`Profile::sites`], and how many blocks it stands for
    /// there. `None` if the slot is vacant, or if the sampler passed the object over.
    pub fn block(&self, process: ProcessId, slot: u32) -> Option<(usize, f64)> {
        let process = if process == self.current.0 { &self.current.1 } else { self.others.get(&process)? };
        let block = process.blocks.get(slot as usize).filter(|block| block.weight > 0.0)?;
        Some((block.account as usize, block.weight.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(events: &str) -> Profile {
        let sites = "frame f1 function=a\nframe f2 function=b\nsite s1 frame=f1\nsite s2 frame=f2";
        let text = format!("LMA-TRACE/1\n{}\nfinish\n", events.replace("SITES", sites));
        let (mut reader, mut profile) = (lmatrace::Reader::of_bytes(text.as_bytes()).unwrap(), Profile::default());
        while let Some(checked) = reader.read().unwrap() {
            profile.push(&checked, reader.streams());
        }
        profile
    }

    fn site(profile: &Profile, number: u32) -> Usage {
        profile.sites().find(|(site, _)| *site == SiteId::new(number)).unwrap().1
    }

    fn amount(blocks: u32, bytes: u32) -> Amount {
        Amount { blocks: blocks.into(), bytes: bytes.into() }
    }

    #[test]
    fn a_block_follows_its_reallocs_and_the_peak_is_remembered() {
        let profile = profile(
            "SITES
             alloc o1 size=10 at=s1
             alloc o2 size=100 at=s1
             realloc o1 size=20 at=s2
             realloc o1 size=40 at=s2
             realloc o1 size=9999 failed at=s1
             free o2
             calloc o3 count=2 size=3",
        );
        let (first, second) = (site(&profile, 1), site(&profile, 2));
        assert_eq!((first.allocated, first.at_peak, first.at_end), (amount(2, 110), amount(1, 100), amount(0, 0)));
        assert_eq!((first.most_bytes, first.short_lived), (110.0, amount(1, 100)));
        assert_eq!((second.at_peak, second.at_end, second.reallocated), (amount(1, 40), amount(1, 40), amount(1, 20)));
        assert_eq!((site(&profile, 0).at_peak, site(&profile, 0).live), (amount(0, 0), amount(1, 6)));
        assert_eq!((profile.total().at_peak, profile.peak_event()), (amount(2, 140), 4));
        assert_eq!((profile.block(0, 0), profile.block(0, 2)), (Some((1, 1.0)), None));
    }

    #[test]
    fn an_ended_process_leaves_its_blocks_for_the_end_only() {
        let profile = profile(
            "SITES
             p0 alloc o1 size=10 at=s1
             p1 inherit o1 size=10
             p1 alloc o2 size=0 at=s1
             p1 alloc o3 size=50 at=s2
             p1 end
             p0 alloc o2 size=20 at=s2",
        );
        let total = profile.total();
        assert_eq!((total.live, total.at_peak, total.at_end), (amount(2, 30), amount(4, 70), amount(5, 90)));
        assert_eq!((total.allocated, site(&profile, 0).allocated), (amount(4, 80), amount(0, 0)));
        assert_eq!([1, 0].map(|number| site(&profile, number).is_shared), [true, false]);
    }

    #[test]
    fn a_sample_estimates_small_and_large_blocks_without_bias() {
        let (mut random, mut events) = (fastrand::Rng::with_seed(1), "sampling bytes=1000\nSITES\n".to_owned());
        for (object, (size, site)) in (1..=40_000).zip([(100, " at=s1"), (2000, " at=s2")].into_iter().cycle()) {
            let is_sampled = random.f64() > (-f64::from(size) / 1000.0).exp();
            events += &format!("alloc o{object} size={size}{}\n", if is_sampled { site } else { "" });
        }
        let profile = profile(&(events + "p0 end"));
        assert_eq!((profile.total().at_end, profile.sites().len()), (amount(40_000, 42_000_000), 2));
        for (usage, size) in [(site(&profile, 1), 100.0), (site(&profile, 2), 2000.0)] {
            assert!((usage.at_end.blocks / 20_000.0 - 1.0).abs() < 0.06, "{usage:?}");
            assert!((usage.at_end.bytes / 20_000.0 / size - 1.0).abs() < 0.06, "{usage:?}");
            assert_eq!(usage.live, amount(0, 0));
        }
    }
}
