//! What a run did that may be new, as counters for an engine.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use lma_replayer::{COVERAGE_BYTES, Observed};
use lmatrace::graph::GraphOp;
use lmatrace::{Op, Trace};

const BEHAVIOUR_BYTES: usize = 1 << 12;
const PAIR_BYTES: usize = 1 << 13;
/// Watching a call takes about as long as making it, and the later ones of a long trace rarely show anything new.
const WATCHED_CALLS: usize = 2048;
/// The candidate's own coverage, where it has any, then its behaviour, and then pairs of conflicting accesses.
const COUNTERS: usize = COVERAGE_BYTES + BEHAVIOUR_BYTES + PAIR_BYTES;
#[cfg(feature = "libfuzzer")]
pub const FEATURES: usize = COUNTERS * 8;

/// Where a block lies, which tells much of the path that the candidate took.
#[derive(Clone, Copy)]
enum Placement {
    Refused,
    InPlace,
    LatestFreed,
    /// At the address of a freed block that had another size, as after splitting or joining.
    Recut,
    Reused,
    Adjacent,
    Near,
    Far,
}

pub struct Counters(pub Vec<u8>);

impl Counters {
    /// Takes the run's coverage. A run with a finding gives none.
    pub fn of(trace: &Trace, run: &mut Observed) -> Option<Self> {
        let mut counters = run.verdict.finding.is_none().then(|| std::mem::take(&mut run.coverage))?;
        counters.resize(COUNTERS, 0);
        record_behaviour(trace, run, &mut counters[COVERAGE_BYTES..]);
        Some(Self(counters))
    }

    /// Each pair has the instructions at which two threads used one word in turn, and at least one of them wrote it.
    pub fn add_conflicts(&mut self, pairs: impl Iterator<Item = [u32; 2]>) {
        let counters = &mut self.0[COUNTERS - PAIR_BYTES..];
        pairs.for_each(|pair| counters[FixedState::default().hash_one(pair) as usize % PAIR_BYTES] = 1);
    }

    /// Each counter that is not 0, with one of the eight ranges of counts that libFuzzer tells apart.
    pub fn features(&self) -> impl Iterator<Item = usize> {
        // Nearly all are 0, and a line of the cache is compared at once.
        let lines = self.0.as_chunks::<8>().0.as_chunks::<8>().0.iter().zip((0..).step_by(8));
        let lines = lines.map(|(line, first)| (line.map(u64::from_le_bytes), first));
        let used = lines.filter(|(line, _)| line.iter().fold(0, |all, word| all | word) != 0);
        let words = used.flat_map(|(line, first)| (first..).zip(line));
        let indices = words.filter(|it| it.1 != 0).flat_map(|(word, bits)| {
            let byte = |bits: u64| bits.trailing_zeros() as usize / 8;
            let rests = std::iter::successors(Some(bits), move |&bits| {
                Some(bits & !(0xff << (8 * byte(bits)))).filter(|&it| it != 0)
            });
            rests.map(move |bits| word * 8 + byte(bits))
        });
        indices.map(|index| {
            let count = self.0[index];
            let range = match count {
                ..4 => count - 1,
                128.. => 7,
                _ => count.min(32).ilog2() as u8 + 1,
            };
            index * 8 + usize::from(range)
        })
    }
}

fn record_behaviour(trace: &Trace, run: &Observed, behaviour: &mut [u8]) {
    // Counts only in two steps, or the corpus would fill with inputs that are merely longer.
    let mut counts = [0u32; BEHAVIOUR_BYTES];
    let mut count = |feature: usize| counts[feature % BEHAVIOUR_BYTES] += 1;

    let (mut live, mut freed) = (HashMap::default(), HashMap::default());
    let (mut latest_freed, mut latest_end) = (0, 0u64);
    let mut previous = 0;
    for call in run.observations.iter().take(WATCHED_CALLS) {
        if let Op::Graph(op) = call.op {
            // What came of a collector's step, or of an edit, after what kind of step.
            let kind = if let GraphOp::Collect { work, .. } = op { 18 + work as usize } else { op.pack().verb.into() };
            count((previous * 23 + kind) * 16 + call.address as usize % 16);
            previous = kind.checked_sub(17).unwrap_or(previous);
            continue;
        }
        let old = call.op.object().filter(|_| call.op.is_call()).and_then(|object| live.remove(&object));
        if let Some(size) = call.op.size() {
            let placement = match freed.remove(&call.address) {
                _ if call.address == 0 => Placement::Refused,
                _ if old.is_some_and(|(address, _)| address == call.address) => Placement::InPlace,
                Some(earlier) if size.abs_diff(earlier) > size / 4 + 16 => Placement::Recut,
                Some(_) if call.address == latest_freed => Placement::LatestFreed,
                Some(_) => Placement::Reused,
                None if call.address.abs_diff(latest_end) <= 64 => Placement::Adjacent,
                None if call.address.abs_diff(latest_end) <= 1 << 20 => Placement::Near,
                None => Placement::Far,
            } as usize;
            let kind = match (call.op, old) {
                (Op::Realloc { .. }, Some((_, old_size))) => 3 + usize::from(size > old_size),
                (Op::Calloc { .. }, _) => 2,
                _ => usize::from(call.op.align().is_some()),
            };
            count((size.max(1).ilog2().min(31) as usize * 5 + kind) * 8 + placement);
            call.op.align().into_iter().for_each(|align| count(1280 + align.ilog2() as usize * 8 + placement));
            count(1800 + (trace.header.concurrency as usize * 5 + kind) * 8 + placement);
            latest_end = call.address.saturating_add(call.usable.max(size));
            live.extend(call.op.object().map(|object| (object, (call.address, size))));
        }
        if let Some((address, size)) = old.filter(|&(address, _)| address != call.address) {
            freed.insert(address, size);
            latest_freed = address;
        }
    }
    for event in trace.events.iter().filter(|_| run.verdict.faults_fired > 0) {
        if let Op::Fault { site, lasting, .. } = event.op {
            count(2000 + (site as usize * 2 + usize::from(lasting)) * 2 + usize::from(run.verdict.refused > 0));
        }
    }
    behaviour.iter_mut().zip(counts).for_each(|(counter, count)| *counter = u8::from(count > 0) + u8::from(count > 64));
}
