//! The rule for records that leak with each thread or heap: memory grows in step with those that have come and gone. Each
//! of them counts as one life.
//!
//! Such a leak is far too slow to outgrow the contract's caches within a search. But a cache of such records has room for
//! only so many, so growth that keeps its rate over thousands of lives is a leak however small it is.

use lmatrace::{Checked, Event, Op, Verb};

use crate::footprint::Footprint;
use crate::growth::Cycle;
use crate::{Finding, Kind};

const WARM_UP_LIVES: u64 = 128;
/// The first stretch that is measured. The smallest leak fills a page in it.
const FIRST_LIVES: u64 = 256;
const LEAST_BYTES_A_LIFE: u64 = 16;
/// How many stretches are measured, each twice as long as the one before. The sixth has 8,192 lives.
const STRETCHES: usize = 6;
/// The fragmentation of many arenas can grow as steadily as a leak, until it levels off at about a MiB. So a full run goes
/// on until one stretch has gained this much, or until the last has 65,536 lives.
const CONVINCING_BYTES: u64 = 2 << 20;
const MOST_STRETCHES: usize = 9;
const QUICK_STRETCHES: usize = 3;
/// With more work than this, the blocks would hide the record.
const MOST_CALLS_A_LIFE: u64 = 16;
const MOST_BYTES_A_LIFE: u64 = 1 << 20;
const BRIEF_BYTES: u64 = 32;

/// A figure of the footprint, with the name by which a reproducer's assertion knows it.
type Measure = (&'static str, fn(&Footprint) -> u64);
const MEASURES: [Measure; 2] = [("mapped", |it| it.mapped), ("resident", |it| it.resident)];

/// Watches the footprint over stretches of a cycle that starts and ends threads or heaps.
pub struct Records {
    lives_a_round: u64,
    /// What it is that comes and goes.
    subject: &'static str,
    is_quick: bool,
    /// The rounds so far, and the footprint after each stretch, of which the first only warms up.
    rounds: Vec<u64>,
    footprints: Vec<Footprint>,
}

/// Steady growth, which may yet be due to the cycle's blocks.
pub struct Suspicion {
    measure: Measure,
    /// The rounds of the last stretch, and what they gained.
    pub rounds: u64,
    gain: u64,
}

impl Suspicion {
    /// Takes the footprints around as many rounds of other events, and says whether those grew it comparably.
    pub fn goes_on(&self, before: Footprint, after: Footprint) -> bool {
        self.measure.1(&after).saturating_sub(self.measure.1(&before)) >= self.gain / 4
    }
}

impl Records {
    /// `None` for a cycle that the rule does not apply to.
    pub fn new(cycle: &Cycle, is_quick: bool) -> Option<Self> {
        let count =
            |is_wanted: fn(&Op) -> bool| cycle.events.iter().filter(|it| is_wanted(&it.event.op)).count() as u64;
        let (threads, heaps) =
            (count(|op| *op == Op::Detach), count(|op| matches!(op, Op::Call(call) if call.verb == Verb::HeapNew)));
        let lives = threads + heaps;
        let is_light = count(Op::is_call) <= lives * MOST_CALLS_A_LIFE && cycle.peak_bytes <= lives * MOST_BYTES_A_LIFE;
        (is_light && cycle.attached.is_empty()).then(|| Self {
            lives_a_round: lives,
            subject: if heaps == 0 {
                "threads"
            } else if threads == 0 {
                "heaps"
            } else {
                "threads and heaps"
            },
            is_quick,
            rounds: Vec::new(),
            footprints: Vec::new(),
        })
    }

    /// The rounds of the stretch with this index.
    fn length(&self, index: usize) -> u64 {
        match index {
            0 => WARM_UP_LIVES.div_ceil(self.lives_a_round),
            _ => FIRST_LIVES.div_ceil(self.lives_a_round) << (index - 1),
        }
    }

    /// What the stretch with this index has added, if that is enough for a leak.
    fn gain(&self, (_, read): Measure, index: usize) -> Option<u64> {
        let gain = read(&self.footprints[index]).saturating_sub(read(&self.footprints[index - 1]));
        (gain >= self.length(index) * self.lives_a_round * LEAST_BYTES_A_LIFE).then_some(gain)
    }

    fn has_enough(&self) -> bool {
        let last = self.footprints.len().saturating_sub(1);
        let is_convincing = || MEASURES.iter().any(|&measure| self.gain(measure, last) >= Some(CONVINCING_BYTES));
        if self.is_quick {
            last == QUICK_STRETCHES
        } else {
            last == MOST_STRETCHES || last >= STRETCHES && is_convincing()
        }
    }

    /// How many rounds to run before the next footprint is taken, if it is worth going on.
    pub fn next_stretch(&self) -> Option<u64> {
        let next = self.footprints.len();
        let has_grown = next < 2 || MEASURES.iter().any(|&measure| self.gain(measure, next - 1).is_some());
        (has_grown && !self.has_enough()).then(|| self.length(next))
    }

    pub fn observe(&mut self, footprint: Footprint) {
        self.rounds.push(self.rounds.last().unwrap_or(&1) + self.length(self.footprints.len()));
        self.footprints.push(footprint);
    }

    /// Once there is no next stretch: whether the last ones have each kept three quarters of the rate before.
    pub fn suspicion(&self) -> Option<Suspicion> {
        let last = Some(self.footprints.len() - 1).filter(|_| self.has_enough())?;
        let first = last - if self.is_quick { 1 } else { 2 };
        MEASURES.into_iter().find_map(|measure| {
            let gains: Vec<_> = (first..=last).map(|index| self.gain(measure, index)).collect::<Option<_>>()?;
            let is_steady = gains.windows(2).all(|pair| pair[1] * 2 >= pair[0] * 3);
            is_steady.then(|| Suspicion { measure, rounds: self.length(last), gain: gains[last - first] })
        })
    }

    /// For growth that goes on [`with_brief_blocks`], and not [`without_lives`] as that of a quarantine does.
    pub fn finding(&self, suspicion: Suspicion) -> Finding {
        let (Suspicion { measure: (name, _), rounds, gain }, last) = (suspicion, self.rounds.len() - 1);
        let (least, lives) = (gain / 4, self.rounds[last] * self.lives_a_round);
        let expected =
            format!("memory that levels off while {} come and go, and all their blocks are freed", self.subject);
        let rate = gain / rounds / self.lives_a_round;
        let seen = format!("after {lives} of them, its {name} memory still grew by about {rate} bytes with each");
        let finding = Finding::new(Kind::Leak, Some("records"), expected, seen).asserting(format!("{name} < {least}"));
        let rounds = Some([self.rounds[last - 1], self.rounds[last]]);
        Finding { rounds, ..finding }
    }
}

/// The cycle with a small block that is freed at once in place of each use of an object. Heaps that pass from thread to thread
/// each come to cache blocks, which can take a hundred thousand lives. A leaked record needs no blocks to last.
pub fn with_brief_blocks(cycle: &Cycle) -> Vec<Checked> {
    let brief = |checked: &Checked| {
        let op = checked.event.op;
        let size = op.size().unwrap_or(BRIEF_BYTES).min(BRIEF_BYTES);
        let ops = match (op, op.object()) {
            (_, None) => [Some(op), None],
            (Op::Call(mut call), Some(object)) if op.creates() => {
                (call.count, call.size) = (1, call.align().unwrap_or(0).max(size));
                [Some(Op::Call(call)), Some(Op::free(object))]
            }
            (_, Some(object)) => [Some(Op::malloc(object, size)), Some(Op::free(object))],
        };
        let checked = *checked;
        ops.into_iter().flatten().map(move |op| Checked { event: Event { op, ..checked.event }, ..checked })
    };
    cycle.events.iter().flat_map(brief).collect()
}

/// The cycle's calls, all made on the default heap by the thread that ends it.
pub fn without_lives(cycle: &Cycle) -> Vec<Checked> {
    let thread = cycle.events.last().map_or(0, |snapshot| snapshot.event.thread);
    let plain = |op: Op| match op {
        Op::Call(call) if call.failed => None,
        Op::Call(call) if call.verb == Verb::Alloc => Some(Op::malloc(call.object, call.bytes())),
        Op::Call(call) if call.verb == Verb::Realloc => Some(Op::realloc(call.object, call.bytes())),
        Op::Call(call) => op.frees().then_some(Op::free(call.object)),
        _ => op.is_call().then_some(op),
    };
    cycle
        .events
        .iter()
        .filter_map(|it| Some(Checked { event: Event::new(thread, plain(it.event.op)?), ..*it }))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a heap whose resident size is this function of the threads so far.
    fn is_suspected(size: impl Fn(u64) -> u64) -> bool {
        let mut records = Records {
            lives_a_round: 3,
            subject: "threads",
            is_quick: false,
            rounds: Vec::new(),
            footprints: Vec::new(),
        };
        let mut lives = 0;
        while let Some(rounds) = records.next_stretch() {
            lives += 3 * rounds;
            records.observe(Footprint { resident: size(lives).next_multiple_of(4096), mapped: 0 });
        }
        records.suspicion().is_some()
    }

    #[test]
    fn only_growth_in_step_with_the_threads_is_suspected() {
        for bytes in [32, 100, 4096, 1 << 20] {
            assert!(is_suspected(|lives| lives * bytes), "{bytes}");
            assert!(is_suspected(|lives| lives * bytes + lives.min(1000) * 65_536), "{bytes}, behind a cache");
            for room in [64, 1024, 4096, 8192] {
                assert!(!is_suspected(|lives| lives.min(room) * bytes), "a cache of {room}");
            }
            assert!(!is_suspected(|lives| (lives * bytes).min(3 << 19)), "fragmentation, {bytes}");
            assert!(!is_suspected(|lives| lives.isqrt() * 64 * bytes), "{bytes}");
        }
    }
}
