//! Works out how far a program has used its large blocks, from the samples of its resident memory.
//!
//! A trace does not say which pages were written to. But a buffer that was reserved and hardly used leaves resident
//! memory where it was, and one that fills slowly raises it slowly. So each rise that the small blocks do not explain
//! is credited to the large ones, and a replay fills them that far at that time.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use lma_replayer::measure::Fill;
use lmatrace::{Checked, Op};

const LARGE: u64 = 128 << 10;
const PAGE: u64 = 4096;
/// A block must outlive this many samples for them to say anything about it. A rise waits as long for its block, since
/// samples and calls are not quite in order.
const SAMPLES: u64 = 3;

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
    anonymous: u64,
    /// The latest rises, as far as no block has been credited with them.
    rises: [u64; SAMPLES as usize],
    event: u64,
    live_bytes: u64,
    /// The most bytes that were in use. What lies between that and now may be resident still, and be used again.
    most_used: u64,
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
        let used = self.end(slot, size > old).unwrap_or(old).min(size);
        // The samples of a forked child count its parent's pages from the start.
        if size >= LARGE && !matches!(event.op, Op::Inherit { .. }) {
            self.blocks.insert(slot, Block { size, event: number, born: self.samples, used, gain: (0, 0) });
            self.young.insert((size, slot));
            self.unused += size - used;
        }
    }

    /// Gives how much of the block had been used.
    fn end(&mut self, slot: u32, is_full: bool) -> Option<u64> {
        let Block { size, used, gain, .. } = self.blocks.remove(&slot)?;
        let was_young = self.young.remove(&(size, slot));
        let mut last_used = if was_young { size } else { used };
        if self.old.remove(&(size, slot)) {
            // One that was still filling at the latest sample has gone on since.
            last_used = if is_full { size } else { size.min(used + if gain.1 == self.samples { gain.0 } else { 0 }) };
            self.fills.partly.extend((last_used > used).then_some(Fill { event: self.event, slot, bytes: last_used }));
        }
        self.most_used = self.most_used.max(self.used() + last_used - used);
        self.unused -= size - used;
        Some(last_used)
    }

    /// Takes the process's anonymous resident memory after the latest event.
    pub fn sample(&mut self, anonymous: u64) {
        self.samples += 1;
        self.rises.rotate_left(1);
        self.rises[SAMPLES as usize - 1] = anonymous.saturating_sub(std::mem::replace(&mut self.anonymous, anonymous));
        let (unexplained, risen) = (anonymous.saturating_sub(self.used()), self.rises.iter().sum::<u64>());
        let reusable = self.most_used - self.used();

        let unused = self.unused;
        let young = std::mem::take(&mut self.young);
        let mut left = unexplained.min(risen + reusable);
        young.iter().for_each(|&(_, slot)| left -= self.credit(slot, left));
        young.into_iter().for_each(|(_, slot)| self.age(slot));

        let mut left = unexplained.min(risen).saturating_sub(unused - self.unused);
        while let Some((size, slot)) = self.old.first().copied().filter(|_| left >= PAGE) {
            left -= self.credit(slot, left);
            let bytes = self.blocks[&slot].used;
            self.fills.partly.push(Fill { event: self.event, slot, bytes });
            if bytes == size {
                self.old.pop_first();
            }
        }
        let mut spent = unused - self.unused;
        for rise in &mut self.rises {
            (*rise, spent) = (rise.saturating_sub(spent), spent.saturating_sub(*rise));
        }
        self.most_used = self.most_used.max(self.used());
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
        if used == size {
            self.fills.wholly.push(Fill { event, slot, bytes: size });
        } else if self.samples - born < SAMPLES {
            self.young.insert((size, slot));
        } else {
            self.old.insert((size, slot));
            self.fills.partly.push(Fill { event, slot, bytes: 0 });
            self.fills.partly.extend((used > 0).then_some(Fill { event, slot, bytes: used }));
        }
    }

    /// `None` if there was no sample.
    pub fn finish(&mut self) -> Option<Fills> {
        let slots: Vec<_> = self.old.iter().map(|&(_, slot)| slot).collect();
        slots.into_iter().for_each(|slot| _ = self.end(slot, false));
        (self.samples > 0).then(|| std::mem::take(&mut self.fills))
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::Reader;

    use crate::workload::Workload;

    const MIB: u64 = 1 << 20;

    /// A step is an event or, as a number, a sample in MiB. Gives each exception's event and MiB.
    fn exceptions(steps: &[&str]) -> Vec<(u64, u64)> {
        let line = |step: &&str| match step.parse::<u64>() {
            Ok(mib) => format!("p0 resident bytes={0} anonymous={0}\n", mib * MIB),
            Err(_) => step.split(' ').map(bytes).collect::<Vec<_>>().join(" ") + "\n",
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
        assert_eq!(exceptions(&["alloc o1 64MiB", "alloc o2 20MiB", "20", "20", "20", "20"]), [(1, 0)]);
    }

    #[test]
    fn a_block_fills_as_resident_memory_rises() {
        let steps = ["alloc o1 500MiB", "0", "0", "10", "alloc o2 size=0", "30", "30", "30", "30", "free o1"];
        assert_eq!(exceptions(&steps), [(1, 0), (1, 10), (2, 30)]);
    }

    #[test]
    fn a_block_that_reuses_resident_memory_is_filled() {
        assert_eq!(
            exceptions(&["alloc o1 50MiB", "50", "50", "50", "50", "free o1", "alloc o2 40MiB", "50", "50", "50"]),
            []
        );
    }

    #[test]
    fn memory_that_was_never_the_heap_s_fills_no_block() {
        assert_eq!(
            exceptions(&["alloc o1 size=0", "200", "200", "200", "200", "alloc o2 40MiB", "200", "200", "200"]),
            [(2, 0)]
        );
    }

    #[test]
    fn a_block_past_the_limit_is_filled_if_it_was_used() {
        assert_eq!(exceptions(&["alloc o1 300MiB", "200", "300"]), [(1, 300)]);
    }

    #[test]
    fn a_block_that_the_samples_have_hardly_seen_is_left_to_the_rule() {
        assert_eq!(exceptions(&["alloc o1 50MiB", "1", "free o1", "1", "1", "1"]), []);
    }
}
