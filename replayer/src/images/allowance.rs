//! Keeps a trace from using a replay for anything but allocating: to sleep, to fork, or to fill the machine with threads.

use foldhash::HashSet;
use lmatrace::{Checked, Error, Op, ThreadId};

/// Above the 16,384 that a recording can have, and below what a kernel gives out by default.
const THREADS_AT_ONCE: usize = 20_000;
/// A longer `yield_hint` is cut to this.
pub const LONGEST_SLEEP_MICROS: u64 = 100_000;

// Estimates, never measured times, so that a trace is taken or refused alike on every machine.
const FREE_MICROS: u64 = 60_000_000;
/// About what a large `malloc` takes to check, which any recording may be made of.
const MICROS_PER_EVENT: u64 = 10;
const FORK_MICROS: u64 = 1000;
const SNAPSHOT_MICROS: u64 = 5000;
const CHECKED_OBJECTS_PER_MICRO: u64 = 100;
const CHECKED_BYTES_PER_MICRO: u64 = 10_000;
/// Beyond this a block is only sampled.
const CHECKED_BYTES_PER_OBJECT: u64 = 256 << 10;

/// What a whole replay has used.
#[derive(Default)]
pub struct Allowance {
    spent_micros: u64,
    threads: usize,
}

/// What one process holds.
#[derive(Default)]
pub struct Account {
    threads: HashSet<ThreadId>,
    running: Option<ThreadId>,
    /// The most objects that have been live at once, all of whose cells a checkpoint visits.
    slots: u32,
}

impl Allowance {
    #[inline(always)]
    pub fn spend(&mut self, account: &mut Account, checked: &Checked) -> Result<(), Error> {
        account.slots = account.slots.max(checked.slot + 1);
        let is_plain = checked.event.op.is_call() && account.running == Some(checked.event.thread);
        if is_plain { Ok(()) } else { self.spend_on_rarer(account, checked) }
    }

    pub fn close(&mut self, account: &Account) {
        self.threads -= account.threads.len();
    }

    #[inline(never)]
    fn spend_on_rarer(&mut self, account: &mut Account, checked: &Checked) -> Result<(), Error> {
        let Checked { event, number, live_bytes, .. } = *checked;
        let refuse = |cause| Err(Error::Limit(format!("event {number}: {cause}")));
        account.running = Some(event.thread);
        self.threads += usize::from(account.threads.insert(event.thread));
        if self.threads > THREADS_AT_ONCE {
            return refuse(format!("more than the limit of {THREADS_AT_ONCE} threads at once in a replay"));
        }
        let slots = u64::from(account.slots);
        self.spent_micros += match event.op {
            Op::Detach => {
                self.threads -= usize::from(account.threads.remove(&event.thread));
                return Ok(());
            }
            Op::YieldHint { micros } => u64::from(micros).min(LONGEST_SLEEP_MICROS),
            Op::Fork => FORK_MICROS + slots / CHECKED_OBJECTS_PER_MICRO,
            Op::Snapshot => SNAPSHOT_MICROS,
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
