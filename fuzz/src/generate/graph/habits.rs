//! How a phase uses a runtime: its ways of doing things, how short of memory it is, and its parameters.
//!
//! A phase keeps to a few choices and repeats them. Most bugs need one unusual thing many times over, and are hidden
//! by the full collections that most of the others set off.

use fastrand::Rng;
use lma_replayer::candidate::{Feature, Promises};
use lmatrace::graph::{GraphOp, Refusal, WAYS, Way};

use crate::generate::{magnitude, weighted};

#[derive(Clone, Default)]
pub struct Habits {
    /// For `new`, `store`, `root` and `finalizer`. Each is empty if there is only the plain way.
    ways: [Vec<Way>; 4],
    /// The chance that an event is refused memory.
    pressure: f64,
    /// Whether that applies to `new`, to `collect`, and to the other events that allocate.
    is_pressed: [bool; 3],
    /// The most requests that are served before that.
    most_skipped: u64,
    /// The chance that a parameter changes before an event.
    tuning: f64,
    /// What the phase starts with.
    pub opening: Vec<GraphOp>,
}

/// Sets off a collection at each allocation of a runtime that collects and tries again.
const EACH_REQUEST_ONCE: Refusal = Refusal { skip: 0, count: u16::MAX, every: 2 };

impl Habits {
    pub fn new(promises: &Promises, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut opening = Vec::new();
        match rng.u8(..16) {
            0 => opening.push(GraphOp::Refuse { refusal: EACH_REQUEST_ONCE, lasting: true }),
            1..=3 => opening.push(GraphOp::Tune { parameter: 0, value: magnitude(rng.f64(), 255) as u8 }),
            _ => {}
        }
        let has_ways = promises.has(Feature::Ways);
        let ways = std::array::from_fn(|_| {
            // By the port's convention, only the upper half of the ways may set off a collection.
            let lower = match rng.u8(..8) {
                _ if !has_ways => return Vec::new(),
                0 => vec![0],
                1..=3 => (0..rng.u8(1..=3)).map(|_| rng.u8(..WAYS / 2)).collect(),
                _ => (0..WAYS / 2).collect(),
            };
            // If the collector runs all the time anyway, they have nothing to hide.
            let share = if opening.is_empty() { weighted(rng.u8(..), &[(11, 0), (3, 1), (2, 4)]) } else { 4 };
            let upper = share * lower.len().div_ceil(4);
            let choices: Vec<_> = (0..upper.min(6)).map(|_| rng.u8(WAYS / 2..WAYS)).collect();
            lower.into_iter().chain(choices.into_iter().cycle().take(upper)).collect()
        });
        Self {
            ways,
            pressure: weighted(rng.u8(..), &[(10, 0.0), (1, 0.03), (3, 0.2), (2, 0.7)]),
            is_pressed: weighted(
                rng.u8(..),
                &[(3, [true, false, false]), (2, [false, false, true]), (1, [false, true, false]), (2, [true; 3])],
            ),
            most_skipped: weighted(rng.u8(..), &[(3, 4), (3, 16), (3, 64), (1, 300)]),
            tuning: weighted(rng.u8(..), &[(7, 0.0), (1, 0.04)]),
            opening,
        }
    }

    /// What undoes the `opening`.
    pub fn closing(&self) -> Vec<GraphOp> {
        let undo = |op: &GraphOp| match *op {
            GraphOp::Tune { parameter, .. } => GraphOp::Tune { parameter, value: 0 },
            _ => GraphOp::Refuse { refusal: Refusal::NONE, lasting: false },
        };
        self.opening.iter().map(undo).collect()
    }

    pub fn with_way(&self, op: GraphOp, rng: &mut Rng) -> GraphOp {
        let ways = match op {
            GraphOp::New { .. } => &self.ways[0],
            GraphOp::Store { .. } => &self.ways[1],
            GraphOp::Root { .. } => &self.ways[2],
            GraphOp::Finalizer { .. } => &self.ways[3],
            _ => return op,
        };
        op.with_way(rng.choice(ways).copied().unwrap_or(0))
    }

    /// An event to put right before this one.
    pub fn before(&self, op: GraphOp, rng: &mut Rng) -> Option<GraphOp> {
        use GraphOp::*;
        // A change of parameters drops the mutator's references, as these two do anyway.
        if matches!(op, New { .. } | Collect { .. }) && self.tuning > 0.0 && rng.f64() < self.tuning {
            return Some(Tune { parameter: rng.u8(..8), value: magnitude(rng.f64(), 256).saturating_sub(1) as u8 });
        }
        let is_pressed = match op {
            New { .. } => self.is_pressed[0],
            Collect { .. } => self.is_pressed[1],
            Store { .. } | Weak { .. } | Finalizer { .. } => self.is_pressed[2],
            _ => false,
        };
        (is_pressed && self.pressure > 0.0 && rng.f64() < self.pressure).then(|| {
            let skip = rng.u64(..self.most_skipped) as u32;
            let (count, every) =
                weighted(rng.u8(..), &[(8, (1, 1)), (3, (2, 1)), (2, (u16::MAX, 1)), (1, (u16::MAX, 2))]);
            Refuse { refusal: Refusal { skip, count, every }, lasting: false }
        })
    }
}
