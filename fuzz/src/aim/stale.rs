//! Chooses the reads that are to see an old value, among those that a logged run shows to lack an ordering.

use fastrand::Rng;
use foldhash::HashMap;
use lma_replayer::Access;
use lmatrace::{At, Op, Trace};

use super::stops::{with_probes, with_stops};

const MOST_RUNS: usize = 4;
/// After this many tries an instruction is probably harmless, and is tried ever less often.
const SURE_TRIES: u32 = 30;

/// How often each instruction has come up.
#[derive(Default)]
pub struct StaleReads(HashMap<u32, u32>);

impl StaleReads {
    /// Returns variants of the trace, each with one of these reads made stale.
    pub fn aim(&mut self, trace: &Trace, reads: &[Access], rng: &mut Rng) -> Vec<Trace> {
        let mut reads = reads.to_vec();
        rng.shuffle(&mut reads);
        reads.sort_by_key(|read| (self.0.get(&read.site).copied(), read.site));
        reads.dedup_by_key(|read| read.site);
        let is_due = |read: &&Access| {
            let tries = self.0.entry(read.site).or_default();
            *tries += 1;
            rng.u32(..*tries) < SURE_TRIES
        };
        let due: Vec<_> = reads.iter().take(MOST_RUNS).filter(is_due).collect();
        let vary = |read: &Access| {
            let position = read.event as usize - 1;
            let stops = [(position, Op::Preempt { at: At::Location(read.location), events: 0 })];
            with_stops(&with_probes(trace, position, position, rng), &stops)
        };
        due.into_iter().map(vary).collect()
    }
}
