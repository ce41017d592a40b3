//! Chooses preemptions in place of the trace, while a search explores.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock};

use fastrand::Rng;
use lmatrace::ThreadId;

use super::convoy::Convoy;
use crate::{Exploration, Point};

/// Longer than any thread can be kept waiting.
const FOR_GOOD: u32 = 4096;

pub static CHOOSER: OnceLock<Chooser> = OnceLock::new();

// Hash tables in which a clash only changes the odds. They are static, so that exploring moves no mapping.

/// The thread that last touched each word.
static TOUCHED_BY: [AtomicU8; 1 << 15] = [const { AtomicU8::new(0) }; _];
/// Whether a site has ever touched a word that another thread touched last.
static IS_SHARED: [AtomicBool; 1 << 13] = [const { AtomicBool::new(false) }; _];
/// How often each site has preempted. A hot one does so ever more rarely.
static USES: [AtomicU32; 1 << 10] = [const { AtomicU32::new(0) }; _];

pub struct Chooser {
    exploration: Exploration,
    /// For probabilistic concurrency testing: the points at which a thread drops below all others.
    changes: Vec<u64>,
    seen: AtomicU64,
    follows_atomic: AtomicBool,
    /// The address of the latest atomic.
    latest_word: AtomicUsize,
    convoy: Mutex<Convoy>,
    random: Mutex<Rng>,
}

pub fn choose_by(exploration: Exploration) {
    let mut random = Rng::with_seed(match exploration {
        Exploration::Pct { seed, .. }
        | Exploration::Sites { seed, .. }
        | Exploration::Convoys { seed, .. }
        | Exploration::Swaps { seed }
        | Exploration::Focus { seed, .. } => seed,
        Exploration::Landmarks | Exploration::Survey => 0,
    });
    let changes = match exploration {
        Exploration::Pct { depth, points, .. } => (1..depth).map(|_| random.u64(..points.max(1))).collect(),
        _ => Vec::new(),
    };
    let (seen, follows_atomic, latest_word, convoy) = Default::default();
    CHOOSER.get_or_init(|| Chooser {
        exploration,
        changes,
        seen,
        follows_atomic,
        latest_word,
        convoy,
        random: Mutex::new(random),
    });
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the worker")
}

fn entry<T>(table: &[T], key: usize) -> &T {
    &table[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % table.len()]
}

/// How many times less likely than an atomic this plain access is to be part of a race.
fn dullness(seed: u64, thread: ThreadId, site: u32, address: usize) -> u32 {
    let (is_shared, touched_by) = (entry(&IS_SHARED, site as usize), entry(&TOUCHED_BY, address / 8));
    let me = (thread % 255) as u8 + 1;
    if ![0, me].contains(&touched_by.load(Relaxed)) {
        is_shared.store(true, Relaxed);
    }
    touched_by.store(me, Relaxed);
    if is_shared.load(Relaxed) { 1 << (seed % 4) } else { 48 }
}

impl Chooser {
    pub fn surveys(&self) -> bool {
        matches!(self.exploration, Exploration::Survey)
    }

    /// For how many events to preempt here, if at all.
    #[inline]
    pub fn pause(
        &self,
        thread: ThreadId,
        point: Point,
        landmark: u32,
        address: usize,
        planned: [u32; 2],
    ) -> Option<u32> {
        let site = landmark >> 8;
        let is_among = |seed: u64, one_in: u32| {
            let is_plain = matches!(point, Point::Read | Point::Write);
            let follows_atomic = self.follows_atomic.swap(!is_plain, Relaxed);
            let one_in = if is_plain {
                let dullness = dullness(seed, thread, site, address);
                // What an atomic has just published may not be ready yet.
                if follows_atomic { one_in } else { one_in * dullness }
            } else if self.latest_word.swap(address, Relaxed) == address
                && matches!(point, Point::Load | Point::Store | Point::Atomic)
                && address != 0
            {
                // Two steps on one word, where a single one may have been needed.
                2
            } else {
                one_in
            };
            Rng::with_seed(seed ^ u64::from(site) << 20).u32(..one_in) == 0
        };
        let is_chosen = match &self.exploration {
            Exploration::Landmarks | Exploration::Survey => return (landmark == planned[0]).then_some(planned[1]),
            Exploration::Pct { .. } => {
                return self.changes.contains(&self.seen.fetch_add(1, Relaxed)).then_some(FOR_GOOD);
            }
            Exploration::Sites { seed, one_in } => is_among(*seed, *one_in),
            Exploration::Convoys { seed, one_in } => {
                let is_chosen = is_among(*seed, *one_in);
                let start = || is_chosen.then(|| self.draw(point, site)).flatten();
                let few = || {
                    let mut random = lock(&self.random);
                    let most = 1 << random.u32(..5);
                    random.u32(..most)
                };
                return lock(&self.convoy).pass(thread, site, point != Point::Read, start, few);
            }
            Exploration::Swaps { .. } => point == Point::CompareAndSwap,
            Exploration::Focus { sites, .. } => sites.contains(&site),
        };
        is_chosen.then(|| self.draw(point, site)).flatten()
    }

    /// For a pause of this many events: how often the word must come back to its value for it to end early.
    pub fn recurrences(&self, point: Point, events: u32) -> Option<u32> {
        let is_watched = point == Point::CompareAndSwap
            && events == FOR_GOOD
            && matches!(
                self.exploration,
                Exploration::Sites { .. } | Exploration::Swaps { .. } | Exploration::Focus { .. }
            );
        is_watched.then(|| lock(&self.random).u32(1..=3))
    }

    fn draw(&self, point: Point, site: u32) -> Option<u32> {
        let (uses, mut random) = (entry(&USES, site as usize), lock(&self.random));
        if random.u32(..2 + uses.load(Relaxed) / if point == Point::CompareAndSwap { 64 } else { 8 }) != 0 {
            return None;
        }
        uses.fetch_add(1, Relaxed);
        let most = 2 << random.u32(..9);
        Some(if random.u8(..8) < if point == Point::CompareAndSwap { 4 } else { 1 } {
            FOR_GOOD
        } else {
            random.u32(1..=most)
        })
    }
}
