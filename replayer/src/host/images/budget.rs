//! Keeps a trace from using a replay for anything but allocating: to sleep, to fork, or to fill the machine with threads.

use foldhash::HashSet;
use lmatrace::{Checked, Error, Op, ThreadId};

use crate::protocol::batch::LONGEST_SLEEP_MICROS;

/// Above the 16,384 that a recording can have, and below what a kernel gives out by default.
const THREADS_AT_ONCE: usize = 20_000;

// The costs below are estimates and not measured times, so that every machine accepts or refuses the same traces.
const FREE_MICROS: u64 = 60_000_000;
/// Each event adds this to the budget. It is about what checking a large `malloc` takes.
const MICROS_PER_EVENT: u64 = 10;
const FORK_MICROS: u64 = 1000;
const SNAPSHOT_MICROS: u64 = 5000;
const CHECKED_OBJECTS_PER_MICRO: u64 = 100;
const CHECKED_BYTES_PER_MICRO: u64 = 10_000;
/// Beyond this a block is only sampled.
const CHECKED_BYTES_PER_OBJECT: u64 = 256 << 10;

/// What a whole replay has used.
#[derive(Default)]
pub struct Budget {
    spent_micros: u64,
    threads: usize,
}

/// What one process holds.
#[derive(Default)]
pub struct Usage {
    threads: HashSet<ThreadId>,
    running: Option<ThreadId>,
    /// The most objects that have been live at once. A checkpoint takes time for each of them.
    slots: u32,
}

impl Budget {
    #[inline(always)]
    pub fn spend(&mut self, usage: &mut Usage, checked: &Checked) -> Result<(), Error> {
        usage.slots = usage.slots.max(checked.slot + 1);
        let is_plain = checked.event.op.is_call() && usage.running == Some(checked.event.thread);
        if is_plain { Ok(()) } else { self.spend_on_rarer(usage, checked) }
    }

    pub fn close(&mut self, usage: &Usage) {
        self.threads -= usage.threads.len();
    }

    #[inline(never)]
    fn spend_on_rarer(&mut self, usage: &mut Usage, checked: &Checked) -> Result<(), Error> {
        let Checked { event, number, live_bytes, .. } = *checked;
        let refuse = |cause| Err(Error::Limit(format!("event {number}: {cause}")));
        if number == 0 {
            // The lab has added it, to tell the time.
            return Ok(());
        }
        usage.running = Some(event.thread);
        self.threads += usize::from(usage.threads.insert(event.thread));
        if self.threads > THREADS_AT_ONCE {
            return refuse(format!("more than the limit of {THREADS_AT_ONCE} threads at once in a replay"));
        }
        let slots = u64::from(usage.slots);
        self.spent_micros += match event.op {
            Op::Detach => {
                self.threads -= usize::from(usage.threads.remove(&event.thread));
                return Ok(());
            }
            Op::YieldHint { micros } => u64::from(micros).min(LONGEST_SLEEP_MICROS),
            Op::Fork => FORK_MICROS + slots / CHECKED_OBJECTS_PER_MICRO,
            Op::Snapshot | Op::Idle { .. } => SNAPSHOT_MICROS,
            Op::Checkpoint => {
                slots / CHECKED_OBJECTS_PER_MICRO
                    + live_bytes.min(slots * CHECKED_BYTES_PER_OBJECT) / CHECKED_BYTES_PER_MICRO
            }
            _ => return Ok(()),
        };
        if self.spent_micros > FREE_MICROS + number * MICROS_PER_EVENT {
            return refuse(format!(
                "its delays, forks, checkpoints and snapshots would take more than the limit of {} s, and \
                 {MICROS_PER_EVENT} µs an event",
                FREE_MICROS / 1_000_000
            ));
        }
        Ok(())
    }
}
