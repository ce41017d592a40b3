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
        let has_ways = promises.has(Feature::Ways);
        let ways = std::array::from_fn(|_| {
            let count = if has_ways { weighted(rng.u8(..), &[(2, 0), (3, 1), (4, 2), (3, 4), (1, 16)]) } else { 0 };
            // By convention the lower numbers are the runtime's primitives, and the higher ones longer routes to them.
            let most = if rng.bool() { WAYS } else { WAYS / 2 };
            let plain = (count > 0 && rng.bool()).then_some(0);
            (0..count).map(|_| rng.u8(..most)).chain(plain).collect()
        });
        let mut opening = Vec::new();
        match rng.u8(..16) {
            0 => opening.push(GraphOp::Refuse { refusal: EACH_REQUEST_ONCE, lasting: true }),
            1..=3 => opening.push(GraphOp::Tune { parameter: 0, value: magnitude(rng.f64(), 255) as u8 }),
            _ => {}
        }
        Self {
            ways,
            pressure: weighted(rng.u8(..), &[(10, 0.0), (2, 0.03), (3, 0.15), (1, 0.6)]),
            most_skipped: weighted(rng.u8(..), &[(2, 4), (2, 16), (2, 80), (1, 400)]),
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
        let allocates = matches!(op, New { .. } | Store { .. } | Weak { .. } | Finalizer { .. } | Collect { .. });
        (allocates && self.pressure > 0.0 && rng.f64() < self.pressure).then(|| {
            let skip = rng.u64(..self.most_skipped) as u32;
            let (count, every) =
                weighted(rng.u8(..), &[(8, (1, 1)), (3, (2, 1)), (2, (u16::MAX, 1)), (1, (u16::MAX, 2))]);
            Refuse { refusal: Refusal { skip, count, every }, lasting: false }
        })
    }
}
