//! Works out how far a program has used its large blocks, from the samples of its resident memory.
//!
//! A trace does not say which pages were written to. But a buffer that was reserved and hardly used leaves resident
//! memory where it was, and one that fills slowly raises it slowly. So each rise that the small blocks do not explain
//! is credited to the large ones, and a replay fills them that far at that time.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use lma_replayer::measure::Fill;
use lmatrace::{Checked, Mark, Op, Resident};

const LARGE: u64 = 128 << 10;
const PAGE: u64 = 4096;
/// Samples and calls are not quite in order, so a rise and its cause are matched if they are within this many samples.
/// A block must outlive as many for them to say anything about it.
const SAMPLES: usize = 4;
/// A recording leaves out a sample that is like the one before. This long without one stands for such a sample.
const QUIET_NS: u64 = 50_000_000;
/// One part in this many is allowed for an allocator's overhead, and may be missing from a block that counts as full.
const MARGIN: u64 = 8;

/// An amount for each of the latest samples, the oldest first.
type Recent = [u64; SAMPLES];

/// Takes from the oldest first, and gives how much there was.
fn take(amounts: &mut [u64], wanted: u64) -> u64 {
    amounts.iter_mut().fold(0, |taken, amount| {
        let part = (wanted - taken).min(*amount);
        *amount -= part;
        taken + part
    })
}

/// Gives the amount that has become too old.
fn add(recent: &mut Recent, amount: u64) -> u64 {
    recent.rotate_left(1);
    std::mem::replace(&mut recent[SAMPLES - 1], amount)
}

/// What the samples of one process have shown.
#[derive(Clone, Debug, Default)]
pub struct Fills {
    partly: Vec<Fill>,
    /// The blocks that were filled at once.
    wholly: Vec<Fill>,
}

impl Fills {
    /// Where the samples contradict the rule that blocks are filled at once if they are no larger than `limit`.
    pub fn exceptions(&self, limit: u64) -> Arc<[Fill]> {
        let mut fills = self.partly.clone();
        fills.extend(self.wholly.iter().filter(|fill| fill.bytes > limit));
        fills.sort_by_key(|fill| fill.event);
        fills.into()
    }
}

struct Block {
    size: u64,
    /// The event that gave it this size, and the samples before that.
    event: u64,
    born: u64,
    used: u64,
    /// What it was credited at the latest sample that gave it anything, and which sample that was.
    gain: (u64, u64),
}

/// Follows one process.
#[derive(Default)]
pub struct Follower {
    fills: Fills,
    /// The live large blocks, by slot.
    blocks: HashMap<u32, Block>,
    /// Those that are not full, by size and slot: the young ones, and those that have outlived `SAMPLES`.
    young: BTreeSet<(u64, u32)>,
    old: BTreeSet<(u64, u32)>,
    /// What all of them have left.
    unused: u64,
    samples: u64,
    /// The latest time, and that of the latest sample.
    ns: (u64, u64),
    anonymous: u64,
    /// The rises of resident memory that nothing has explained yet, and those that are expected and have not come.
    rises: Recent,
    expected: Recent,
    event: u64,
    live_bytes: u64,
    /// The most bytes that were in use. What lies between that and now may be resident still, and be used again.
    most_used: u64,
    /// That, and the bytes in use, at the latest sample.
    sampled: (u64, u64),
}

impl Follower {
    #[inline(always)]
    pub fn push(&mut self, checked: &Checked) {
        let op = &checked.event.op;
        let new = op.size().filter(|_| !op.failed());
        let old = (self.live_bytes + new.unwrap_or(0)).saturating_sub(checked.live_bytes);
        if old >= LARGE || new >= Some(LARGE) {
            self.resize(checked, old, new.unwrap_or(0));
        }
        (self.event, self.live_bytes) = (checked.number, checked.live_bytes);
        self.most_used = self.most_used.max(self.used());
    }

    fn used(&self) -> u64 {
        self.live_bytes.saturating_sub(self.unused)
    }

    #[cold]
    fn resize(&mut self, &Checked { event, number, slot, .. }: &Checked, old: u64, size: u64) {
        // A block that has to grow was full.
        let kept = self.end(slot, size > old).unwrap_or(old).min(size);
        // Resident memory does not show whether a block that is made of free resident pages is used. Most are.
        let reused = (size - kept).min(self.most_used.saturating_sub(self.used().saturating_sub(old) + kept));
        let used = kept + reused;
        // The samples of a forked child count its parent's pages from the start.
        if size >= LARGE && !matches!(event.op, Op::Inherit { .. }) {
            self.blocks.insert(slot, Block { size, event: number, born: self.samples, used, gain: (0, 0) });
            self.young.insert((size, slot));
            self.unused += size - used;
            self.sampled.1 += reused;
        }
    }

    /// Gives how much of the block had been used.
    fn end(&mut self, slot: u32, is_full: bool) -> Option<u64> {
        let Block { size, used, gain, .. } = self.blocks.remove(&slot)?;
        let was_young = self.young.remove(&(size, slot));
        let mut last_used = if was_young { size } else { used };
        if self.old.remove(&(size, slot)) {
            // One that was still filling has the latest rise to come, and has gone on since that sample.
            last_used =
                if is_full { size } else { size.min(used + if gain.1 == self.samples { 2 * gain.0 } else { 0 }) };
            self.fills.partly.extend((last_used > used).then_some(Fill { event: self.event, slot, bytes: last_used }));
        }
        self.most_used = self.most_used.max(self.used() + last_used - used);
        self.unused -= size - used;
        Some(last_used)
    }

    /// Takes a mark that follows the latest event.
    pub fn mark(&mut self, mark: &Mark) {
        match *mark {
            Mark::Resident { resident: Resident { anonymous: Some(bytes), .. }, .. } => self.sample(bytes),
            Mark::Time { ns, .. } => {
                self.ns.0 = ns;
                let unchanged = if self.samples == 0 { 0 } else { (ns - self.ns.1) / QUIET_NS };
                (0..unchanged.min(SAMPLES as u64)).for_each(|_| self.sample(self.anonymous));
            }
            _ => {}
        }
    }

    fn sample(&mut self, anonymous: u64) {
        (self.samples, self.ns.1) = (self.samples + 1, self.ns.0);
        let before = std::mem::replace(&mut self.anonymous, anonymous);
        let grown = (self.most_used - self.sampled.0).max(self.used().saturating_sub(self.sampled.1));
        add(&mut self.rises, anonymous.saturating_sub(before));
        let never_came = add(&mut self.expected, grown + grown / MARGIN);
        let explained = take(&mut self.rises, self.expected.iter().sum());
        take(&mut self.expected, explained);

        // The calls that explain the latest rise may be yet to come.
        let credited = self.credit_rises(SAMPLES - 1);
        std::mem::take(&mut self.young).into_iter().for_each(|(_, slot)| self.age(slot));

        let given_back = before.saturating_sub(anonymous) + never_came;
        self.most_used = (self.most_used + credited).saturating_sub(given_back).max(self.used());
        self.sampled = (self.most_used, self.used());
    }

    /// Credits this many of the oldest rises to the blocks, and gives how much those have taken.
    fn credit_rises(&mut self, count: usize) -> u64 {
        let unexplained = self.rises[..count].iter().sum::<u64>().min(self.anonymous.saturating_sub(self.used()));
        let (mut left, young) = (unexplained, std::mem::take(&mut self.young));
        young.iter().for_each(|&(_, slot)| left -= self.credit(slot, left));
        self.young = young;
        while let Some((size, slot)) = self.old.first().copied().filter(|_| left >= PAGE) {
            left -= self.credit(slot, left);
            let bytes = self.blocks[&slot].used;
            self.fills.partly.push(Fill { event: self.event, slot, bytes });
            if bytes == size {
                self.old.pop_first();
            }
        }
        take(&mut self.rises, unexplained - left)
    }

    /// Gives how many of the bytes the block takes.
    fn credit(&mut self, slot: u32, bytes: u64) -> u64 {
        let block = self.blocks.get_mut(&slot).expect("it is live");
        let taken = bytes.min(block.size - block.used);
        (block.used, block.gain) = (block.used + taken, (taken, self.samples));
        self.unused -= taken;
        taken
    }

    /// Decides about a young block after a sample.
    fn age(&mut self, slot: u32) {
        let Block { size, event, born, used, .. } = self.blocks[&slot];
        let is_old = self.samples - born >= SAMPLES as u64;
        if used == size || is_old && size - used <= size / MARGIN {
            self.credit(slot, size);
            self.fills.wholly.push(Fill { event, slot, bytes: size });
        } else if !is_old {
            self.young.insert((size, slot));
        } else {
            self.old.insert((size, slot));
            self.fills.partly.push(Fill { event, slot, bytes: 0 });
            self.fills.partly.extend((used > 0).then_some(Fill { event, slot, bytes: used }));
        }
    }

    /// `None` if there was no sample.
    pub fn finish(&mut self) -> Option<Fills> {
        // The last sample is taken at the exit, so no call is yet to come.
        self.credit_rises(SAMPLES);
        (self.samples > 0).then(|| std::mem::take(&mut self.fills))
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::Reader;

    use crate::workload::Workload;

    const MIB: u64 = 1 << 20;

    /// A step is an event or a sample in MiB, with `*` and a count to repeat it. Gives each exception's event and MiB.
    fn exceptions(steps: &[&str]) -> Vec<(u64, u64)> {
        let line = |step: &&str| {
            let (step, count) = step.split_once('*').map_or((*step, 1), |(step, count)| (step, count.parse().unwrap()));
            match step.parse::<u64>() {
                Ok(mib) => format!("p0 resident bytes={0} anonymous={0}\n", mib * MIB).repeat(count),
                Err(_) => step.split(' ').map(bytes).collect::<Vec<_>>().join(" ") + "\n",
            }
        };
        let text = format!("LMA-TRACE/1\n{}finish\n", steps.iter().map(line).collect::<String>());
        let workload = Workload::of(Reader::of_bytes(text.as_bytes()).unwrap()).unwrap();
        workload.fills[&0].exceptions(100 * MIB).iter().map(|fill| (fill.event, fill.bytes / MIB)).collect()
    }

    fn bytes(word: &str) -> String {
        word.strip_suffix("MiB").map_or(word.into(), |mib| format!("size={}", mib.parse::<u64>().unwrap() * MIB))
    }

    #[test]
    fn a_reservation_stays_empty_beside_a_block_that_is_used() {
        assert_eq!(exceptions(&["alloc o1 64MiB", "alloc o2 20MiB", "20*5"]), [(1, 0)]);
    }

    #[test]
    fn time_without_a_sample_means_that_nothing_has_changed() {
        assert_eq!(exceptions(&["alloc o1 64MiB", "0", "p0 time ns=900000000"]), [(1, 0)]);
    }

    #[test]
    fn a_rise_that_comes_before_or_after_its_small_blocks_fills_no_reservation() {
        let small: Vec<_> = (2..500).map(|object| format!("alloc o{object} size=100000")).collect();
        for before in ["0", "52"] {
            let steps = ["alloc o1 64MiB", before].into_iter().chain(small.iter().map(String::as_str));
            assert_eq!(exceptions(&steps.chain([before, "52*6"]).collect::<Vec<_>>()), [(1, 0)], "{before}");
        }
    }

    #[test]
    fn a_block_fills_as_resident_memory_rises() {
        let steps = ["alloc o1 500MiB", "0", "10*3", "alloc o2 size=0", "30*5", "free o1"];
        assert_eq!(exceptions(&steps), [(1, 0), (1, 10), (2, 30)]);
    }

    #[test]
    fn the_last_sample_says_how_far_a_block_got() {
        assert_eq!(exceptions(&["alloc o1 500MiB", "0*5", "2", "40"]).last(), Some(&(1, 40)));
    }

    #[test]
    fn a_block_that_reuses_resident_memory_is_filled() {
        assert_eq!(exceptions(&["alloc o1 50MiB", "50*6", "free o1", "alloc o2 40MiB", "50*6"]), []);
        assert_eq!(exceptions(&["alloc o1 50MiB", "50*6", "free o1", "0", "alloc o2 40MiB", "0*6"]), [(3, 0)]);
    }

    #[test]
    fn memory_that_was_never_the_heap_s_fills_no_block() {
        assert_eq!(exceptions(&["alloc o1 size=0", "200*6", "alloc o2 40MiB", "200*6"]), [(2, 0)]);
    }

    #[test]
    fn a_block_past_the_limit_is_filled_if_it_was_used() {
        assert_eq!(exceptions(&["alloc o1 300MiB", "200", "300*2"]), [(1, 300)]);
    }

    #[test]
    fn a_block_that_the_samples_have_hardly_seen_is_left_to_the_rule() {
        assert_eq!(exceptions(&["alloc o1 50MiB", "1", "free o1", "1*6"]), []);
    }
}
