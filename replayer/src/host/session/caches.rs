//! Tells a leak from caches that are too large to fill, by asking for what they hold.

use lma_oracle::growth::Cycle;
use lmatrace::{Checked, Event, Op, ThreadId};

use super::{Image, Session};
use crate::host::supervisor::Stop;
use crate::protocol::batch::Action;

/// Asked for at a time. An allocator may use up a few MiB of its own reserve before it turns to a shared cache.
const STEP_BYTES: u64 = 16 << 20;

/// Blocks that the lab holds so that they cannot be handed out a second time.
struct Held {
    thread: ThreadId,
    /// The event that they are made as part of.
    number: u64,
    slots: std::ops::Range<u32>,
}

impl Held {
    fn checked(&self, op: Op, slot: u32) -> Checked {
        Checked { event: Event::new(self.thread, op), number: self.number, slot, generation: 0, live_bytes: 0 }
    }
}

impl Session<'_> {
    /// Whether most of the `gain` that so many `rounds` have brought can be had again.
    pub(super) fn fills_caches(
        &mut self,
        image: &mut Image,
        cycle: &Cycle,
        rounds: u64,
        gain: u64,
    ) -> Result<bool, Stop> {
        // A thread of the cycle could be given a backlog of its own, which is lost to all others.
        let thread = if self.build.candidate.contract.threads { ThreadId::MAX } else { image.compiler.main_thread() };
        let (number, first) = (cycle.events[0].number, image.compiler.unused_slot());
        let mut held = Held { thread, number, slots: first..first };

        if self.empty_caches(image, cycle, &mut held)? < gain / 2 {
            return Ok(false);
        }
        // They may have been full before the cycle began, and hide a leak.
        let before = self.settle(image, false)?.heap_bytes()?;
        let after = self.run_rounds(image, &cycle.events, rounds)?.heap_bytes()?;
        let lost = after.saturating_sub(before + self.empty_caches(image, cycle, &mut held)?);

        held.slots.clone().try_for_each(|slot| self.compile(image, &held.checked(Op::free(slot.into()), slot)))?;
        self.compile(image, &held.checked(Op::Detach, 0))?;
        Ok(lost < gain / 2)
    }

    /// Takes blocks of each size for as long as they come from resident memory, and gives how much of that it has got.
    fn empty_caches(&mut self, image: &mut Image, cycle: &Cycle, held: &mut Held) -> Result<u64, Stop> {
        let mut total = 0;
        for size in cycle.cached_sizes() {
            while !self.settle(image, false)?.is_model_crowded() {
                let (heap_before, held_before) = self.resident_bytes(image)?;
                (0..STEP_BYTES.div_ceil(size)).try_for_each(|_| self.hold(image, held, size))?;
                let (heap_after, held_after) = self.resident_bytes(image)?;
                let taken = held_after - held_before;
                let reused = taken.saturating_sub(heap_after.saturating_sub(heap_before));
                total += reused;
                if reused <= taken / 4 {
                    break;
                }
            }
        }
        Ok(total)
    }

    fn hold(&mut self, image: &mut Image, held: &mut Held, size: u64) -> Result<(), Stop> {
        let slot = held.slots.end;
        held.slots.end += 1;
        self.compile(image, &held.checked(Op::malloc(slot.into(), size), slot))?;
        image.compiler.insert(Some(held.thread), Action::Survey, Some(slot), 0);
        if image.compiler.is_full() {
            self.submit(image, false)?;
        }
        Ok(())
    }

    /// Those of the heap, with no allowance for new addresses, and those of all blocks that have been held.
    fn resident_bytes(&mut self, image: &mut Image) -> Result<(u64, u64), Stop> {
        let worker = self.settle(image, false)?;
        Ok((worker.heap_bytes()? + worker.tally.address_map_bytes, worker.tally.surveyed_bytes))
    }
}
