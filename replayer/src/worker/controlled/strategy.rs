//! The ways to choose where calls are preempted. [`Exploration`] says what each is for.

use fastrand::Rng;
use foldhash::HashMap;
use lmatrace::{Point, ThreadId};

use super::overtaking::Overtaking;
use crate::Exploration;

/// A pause of this many events lasts until no other thread can go on.
const FOR_GOOD: u32 = 4096;

/// A thread at a scheduling point.
pub struct Visit {
    pub thread: ThreadId,
    pub kind: Point,
    /// The offset in the candidate's code, and the id of the source location.
    pub site: u32,
    pub location: u32,
    pub address: usize,
    /// It is an atomic that orders nothing.
    pub is_relaxed: bool,
    /// What the trace asks for here.
    pub planned: Option<Pause>,
}

#[derive(Clone, Copy)]
pub enum Pause {
    UntilNextEvent,
    Events(u32),
    /// For so many events, or until the word at this point has changed and changed back so many times.
    UntilAba {
        events: u32,
        times: u32,
    },
}

pub trait Strategy: Send {
    /// Sees each point of a call until that call has had as many preemptions as a trace can hold.
    fn preempt(&mut self, visit: &Visit) -> Option<Pause>;
}

impl<F: FnMut(&Visit) -> Option<Pause> + Send> Strategy for F {
    fn preempt(&mut self, visit: &Visit) -> Option<Pause> {
        self(visit)
    }
}

pub fn choose(exploration: Option<Exploration>) -> Box<dyn Strategy> {
    match exploration {
        None
        | Some(
            Exploration::LogAccesses
            | Exploration::LogAfterPreemption
            | Exploration::LogWhileStopped
            | Exploration::LogAllPoints
            | Exploration::LogStaleReads,
        ) => Box::new(|visit: &Visit| visit.planned),
        Some(Exploration::Pct { seed, depth, points }) => {
            let (mut rng, mut seen) = (Rng::with_seed(seed), 0..);
            let changes: Vec<_> = (1..depth).map(|_| rng.u64(..points.max(1))).collect();
            Box::new(move |_: &Visit| changes.contains(&seen.next()?).then_some(Pause::Events(FOR_GOOD)))
        }
        Some(Exploration::Sites { seed, one_in }) => {
            let mut sites = RandomSites::new(seed, one_in);
            preempt_often(seed, move |visit| sites.contains(visit))
        }
        Some(Exploration::Atomics { seed, one_in }) => preempt_often(seed, move |visit| {
            !visit.is_relaxed && Rng::with_seed(seed ^ u64::from(visit.site) << 20).u32(..one_in) == 0
        }),
        Some(Exploration::Swaps { seed }) => preempt_often(seed, |visit| visit.kind == Point::CompareAndSwap),
        Some(Exploration::Focus { seed, locations }) => {
            preempt_often(seed, move |visit| locations.contains(&visit.location))
        }
        Some(Exploration::Overtaking { seed, one_in }) => {
            let (mut sites, mut pauses) = (RandomSites::new(seed, one_in), RandomPauses::new(seed));
            let (mut overtaking, mut rng) = (Overtaking::default(), pauses.rng.fork());
            Box::new(move |visit: &Visit| {
                let is_chosen = sites.contains(visit);
                let start = || is_chosen.then(|| pauses.draw(visit)).flatten();
                let few = || {
                    let most = 1 << rng.u32(..5);
                    rng.u32(..most)
                };
                overtaking.pass(visit.thread, visit.site, visit.kind != Point::Read, start, few).map(Pause::Events)
            })
        }
    }
}

fn preempt_often(seed: u64, mut is_chosen: impl FnMut(&Visit) -> bool + Send + 'static) -> Box<dyn Strategy> {
    let mut pauses = RandomPauses::new(seed);
    Box::new(move |visit: &Visit| match is_chosen(visit).then(|| pauses.draw(visit))?? {
        FOR_GOOD if visit.kind == Point::CompareAndSwap => {
            Some(Pause::UntilAba { events: FOR_GOOD, times: pauses.rng.u32(1..=3) })
        }
        events => Some(Pause::Events(events)),
    })
}

/// A random choice among the candidate's instructions, which favours those that are likely to be part of a race.
struct RandomSites {
    seed: u64,
    one_in: u32,
    follows_atomic: bool,
    latest_atomic: usize,
    /// The thread that last touched each word, and whether each site has touched a word that another touched last.
    /// Both are hash tables in which a clash only changes the odds.
    touched_by: [u8; 1 << 14],
    is_shared: [bool; 1 << 12],
}

fn entry<T>(table: &mut [T], key: usize) -> &mut T {
    &mut table[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % table.len()]
}

impl RandomSites {
    fn new(seed: u64, one_in: u32) -> Self {
        Self { seed, one_in, follows_atomic: false, latest_atomic: 0, touched_by: [0; _], is_shared: [false; _] }
    }

    fn contains(&mut self, &Visit { thread, kind, site, address, .. }: &Visit) -> bool {
        let is_plain = matches!(kind, Point::Read | Point::Write);
        let follows_atomic = std::mem::replace(&mut self.follows_atomic, !is_plain);
        let one_in = if is_plain {
            let (me, is_shared) = ((thread % 255) as u8 + 1, entry(&mut self.is_shared, site as usize));
            *is_shared |= ![0, me].contains(&std::mem::replace(entry(&mut self.touched_by, address / 8), me));
            let rarity = if *is_shared { 1 << (self.seed % 4) } else { 48 };
            // What an atomic has just published may not be ready yet.
            self.one_in * if follows_atomic { 1 } else { rarity }
        } else if std::mem::replace(&mut self.latest_atomic, address) == address
            && matches!(kind, Point::Load | Point::Store | Point::Atomic)
            && address != 0
        {
            // These are two atomic steps on one word, where a single one may have been needed.
            2
        } else {
            self.one_in
        };
        Rng::with_seed(self.seed ^ u64::from(site) << 20).u32(..one_in) == 0
    }
}

struct RandomPauses {
    rng: Rng,
    /// How often each site has preempted. A hot one does so ever more rarely.
    uses: HashMap<u32, u32>,
}

impl RandomPauses {
    fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), uses: HashMap::default() }
    }

    /// For how many events to preempt at a chosen site, if at all.
    fn draw(&mut self, visit: &Visit) -> Option<u32> {
        let (uses, is_swap) = (self.uses.entry(visit.site).or_default(), visit.kind == Point::CompareAndSwap);
        if self.rng.u32(..2 + *uses / if is_swap { 64 } else { 8 }) != 0 {
            return None;
        }
        *uses += 1;
        let (most, is_for_good) = (2 << self.rng.u32(..9), self.rng.u8(..8) < if is_swap { 4 } else { 1 });
        Some(if is_for_good { FOR_GOOD } else { self.rng.u32(1..=most) })
    }
}
