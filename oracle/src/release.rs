//! The rule for `returns_memory_within`: what a trace has freed since its last snapshot is no longer resident when the
//! promised time has passed.
//!
//! It applies to a trace that ends with `idle`. A replay then lets more time pass, in steps with calls between them.

use std::time::Duration;

use foldhash::HashSet;
use lma_candidate::Contract;
use lmatrace::{Checked, Event, Op, Trace};

use crate::growth::Cycle;
use crate::{Finding, Kind};

/// The replay waits for this many quarters of the promised time.
pub const STEPS: u32 = 6;
/// Every allocator keeps some memory at hand. The default `cache_bytes` is far more, since it also covers what is waiting
/// to be given back.
const USUAL_RESERVE: u64 = 32 << 20;
/// What one live block may keep from going back, beside its own bytes.
const PINNED_BYTES: u64 = 4 << 20;
/// Records of a block that is gone, and of address space that the heap has had, may stay.
const BYTES_A_REQUEST: u64 = 128;
const SHARE_OF_PEAK: u64 = 256;
/// The calls between two steps. Some allocators look at the clock once in a thousand calls. `templates/lifetime.c` of the
/// reproducer makes the same.
const SIZES: [u64; 9] = [16, 64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
const CALLS_A_SIZE: usize = 128;
/// Of each block, and of all blocks together where that is more.
const LEAST_TOUCHED: u64 = 256 << 10;
const MOST_TOUCHED: u64 = 256 << 20;

/// How much may stay resident when everything has been freed.
pub fn reserve(contract: &Contract) -> u64 {
    if contract.cache_bytes == Contract::default().cache_bytes { USUAL_RESERVE } else { contract.cache_bytes }
}

/// Whether these last events ask for the check: `idle`, and perhaps `maintain` after it.
pub fn is_asked_for(mut ops: impl DoubleEndedIterator<Item = Op>) -> bool {
    let last = ops.next_back();
    matches!(if last == Some(Op::Maintain) { ops.next_back() } else { last }, Some(Op::Idle { .. }))
}

/// How much of each block a trace that asks for the check has to touch, since memory that was never touched cannot be
/// kept. The blocks of a short trace are touched further, so that a few large ones can take the place of many.
pub fn touched_bytes(contract: &Contract, trace: &Trace) -> u64 {
    let share = reserve(contract).saturating_mul(2).min(MOST_TOUCHED) / (trace.sizes().count() as u64).max(1);
    share.max(LEAST_TOUCHED).next_power_of_two()
}

pub struct Release {
    promised: Duration,
    allowed: u64,
    last: Checked,
    /// What goes on between two steps.
    pub calls: Vec<Checked>,
}

impl Release {
    /// `stretch` has the events since the last snapshot. `can_maintain` says that the allocator has such a function.
    pub fn of(stretch: &Cycle, contract: &Contract, can_maintain: bool, is_quick: bool) -> Option<Self> {
        let (promised, last, events) = (contract.returns_memory_within?, *stretch.events.last()?, &stretch.events);
        let started: HashSet<_> =
            events.iter().filter(|it| it.event.op == Op::Attach).map(|it| it.event.thread).collect();
        // A thread that makes no more calls cannot be expected to empty its cache.
        let is_cleaned_up = |Checked { event, .. }: &Checked| {
            let has_exited = started.contains(&event.thread) && !stretch.attached.contains(&event.thread);
            event.thread == last.event.thread || has_exited || !event.op.is_call()
        };
        if !is_asked_for(events.iter().map(|it| it.event.op))
            || !events.iter().all(is_cleaned_up)
            || !stretch.heaps.is_empty()
        {
            return None;
        }
        let requests = events.iter().filter(|it| it.event.op.size().is_some()).count() as u64;
        let live = (last.live_bytes - stretch.live_bytes_before).saturating_mul(2);
        let records = requests * BYTES_A_REQUEST + stretch.peak_bytes / SHARE_OF_PEAK;
        let pinned = stretch.live_slots.len() as u64 * PINNED_BYTES;
        let allowed = [live, records, pinned].into_iter().fold(reserve(contract), u64::saturating_add);

        let is_vacant = |it: &&Checked| it.event.op.frees() && !stretch.live_slots.contains(&it.slot);
        let slot = events.iter().find(is_vacant)?.slot;
        let only_maintains = can_maintain && last.event.op == Op::Maintain;
        let sizes = SIZES.into_iter().filter(|&size| !only_maintains && contract.admits(size, 1));
        let pairs = sizes.flat_map(|size| [[Op::malloc(0, size), Op::free(0)]; CALLS_A_SIZE]).flatten();
        let call = |op| Checked { event: Event { op, after: None, ..last.event }, slot, ..last };
        let calls = pairs.chain([Op::Maintain]).map(call).collect();
        // A quick run asks for more, so that what it accepts is confirmed later with room to spare.
        Some(Self { promised, allowed: allowed.saturating_add(if is_quick { allowed / 4 } else { 0 }), last, calls })
    }

    pub fn step(&self) -> Duration {
        Duration::from_millis(self.promised.div_duration_f64(Duration::from_millis(4)).ceil().max(1.0) as u64)
    }

    /// An event that stands for the trace's last one, and only lets time pass.
    pub fn waiting(&self, op: Op) -> Checked {
        Checked { event: Event { op, after: None, ..self.last.event }, ..self.last }
    }

    /// `kept` is how far the resident memory is above that at the snapshot.
    pub fn allows(&self, kept: u64) -> bool {
        kept <= self.allowed
    }

    pub fn finding(&self, kept: u64) -> Finding {
        let (promised, millis) = (self.promised, self.step().as_millis());
        let expected = format!("freed memory goes back within {promised:?}, but for {} MiB", self.allowed >> 20);
        let (calls, makes_calls) = if self.calls.len() > 1 { ("calls", 1) } else { ("maintain", 0) };
        let seen =
            format!("{} MiB were resident after {:?} more, with {calls} going on", kept >> 20, self.step() * STEPS);
        let assertion = format!("kept_after({STEPS}, {millis}, {makes_calls}) <= {}", self.allowed);
        Finding {
            event: Some(self.last.number),
            ..Finding::new(Kind::MemoryKept, None, expected, seen).asserting(assertion)
        }
    }
}
