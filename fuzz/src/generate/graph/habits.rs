//! How a phase uses a runtime: its objects, its ways of doing things, how short of memory it is, and its parameters.
//!
//! A phase keeps to a few choices and repeats them. Most bugs need one unusual thing many times over, and are hidden
//! by the full collections that most of the others set off.

use fastrand::Rng;
use lma_replayer::candidate::{Feature, Promises};
use lmatrace::graph::{GraphOp, Hold, Refusal, WAYS, Way};

use crate::generate::{magnitude, weighted};

#[derive(Clone, Default)]
pub struct Habits {
    pub objects: Objects,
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

/// What a phase's objects are like.
#[derive(Clone, Copy)]
pub struct Objects {
    holds: [(u32, Hold); 3],
    /// The weights of objects without data, and of those with very many slots or bytes.
    empty: u32,
    large: u32,
    /// The chance that an edge is a class.
    pub classes: f64,
    /// The chance that an object gets a finalizer as soon as it is made.
    pub finalizers: f64,
}

fn holds([strong, weak, ephemeron]: [u32; 3]) -> [(u32, Hold); 3] {
    [(strong, Hold::Strong), (weak, Hold::Weak), (ephemeron, Hold::Ephemeron)]
}

impl Default for Objects {
    fn default() -> Self {
        Self { holds: holds([10, 2, 1]), empty: 80, large: 0, classes: 0.2, finalizers: 0.0 }
    }
}

impl Objects {
    fn new(rng: &mut Rng) -> Self {
        Self {
            holds: holds(weighted(rng.u8(..), &[(6, [10, 2, 1]), (4, [1, 0, 0]), (4, [4, 4, 1]), (2, [4, 1, 3])])),
            empty: weighted(rng.u8(..), &[(2, 80), (1, 4000)]),
            large: weighted(rng.u8(..), &[(9, 0), (1, 1)]),
            classes: weighted(rng.u8(..), &[(4, 0.2), (3, 0.0), (1, 0.6)]),
            finalizers: weighted(rng.u8(..), &[(12, 0.0), (3, 0.2), (1, 0.8)]),
        }
    }

    pub fn hold(&self, rng: &mut Rng) -> Hold {
        weighted(rng.u8(..), &self.holds)
    }

    /// A large object spans several cards, pages or words of a bitmap.
    pub fn slots(&self, rng: &mut Rng) -> u16 {
        let many = magnitude(rng.f64().sqrt(), 1200) as u16;
        weighted(rng.u8(..), &[(5, 0), (16, 1), (16, 2), (8, 4), (1, 40), (12 * self.large, many)])
    }

    pub fn size(&self, rng: &mut Rng) -> u32 {
        let large = magnitude(rng.f64().sqrt(), 70_000) as u32;
        let most =
            weighted(rng.u8(..), &[(self.empty, 0), (120, 16), (50, 100), (1, 10_000), (100 * self.large, large)]);
        rng.u32(..=most)
    }
}

/// Sets off a collection at each allocation of a runtime that collects and tries again.
const EACH_REQUEST_ONCE: Refusal = Refusal { skip: 0, count: u16::MAX, every: 2 };

impl Habits {
    pub fn new(promises: &Promises, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut opening = Vec::new();
        match rng.u8(..16) {
            0 => opening.push(GraphOp::Refuse { refusal: EACH_REQUEST_ONCE, lasting: true }),
            1..=3 => opening.push(GraphOp::Tune { parameter: 0, value: magnitude(rng.f64().sqrt(), 255) as u8 }),
            _ => {}
        }
        let has_ways = promises.has(Feature::Ways);
        let ways = std::array::from_fn(|_| {
            // By the port's convention, only the upper half of the ways may set off a collection.
            let lower = match rng.u8(..8) {
                _ if !has_ways => return Vec::new(),
                0 => vec![0],
                1..=4 => (0..rng.u8(1..=2)).map(|_| rng.u8(..WAYS / 2)).collect(),
                _ => (0..WAYS / 2).collect(),
            };
            // If the collector runs all the time anyway, they have nothing to hide.
            let share = if opening.is_empty() { weighted(rng.u8(..), &[(12, 0), (2, 1), (2, 4)]) } else { 4 };
            let upper = share * lower.len().div_ceil(4);
            let choices: Vec<_> = (0..upper.min(6)).map(|_| rng.u8(WAYS / 2..WAYS)).collect();
            lower.into_iter().chain(choices.into_iter().cycle().take(upper)).collect()
        });
        let habits = Self {
            objects: Objects::new(rng),
            ways,
            pressure: weighted(rng.u8(..), &[(12, 0.0), (1, 0.03), (2, 0.2), (1, 0.7)]),
            is_pressed: weighted(
                rng.u8(..),
                &[(3, [true, false, false]), (2, [false, false, true]), (2, [false, true, false]), (2, [true; 3])],
            ),
            most_skipped: weighted(rng.u8(..), &[(3, 4), (3, 16), (3, 64), (1, 300)]),
            tuning: weighted(rng.u8(..), &[(7, 0.0), (1, 0.04)]),
            opening,
        };
        let presses_one = promises.has(Feature::Pressure) && habits.opening.is_empty() && rng.u8(..5) == 0;
        if presses_one { habits.pressing_one_operation(has_ways, rng) } else { habits }
    }

    /// Does one thing again and again in one way, and refuses another of its requests each time.
    fn pressing_one_operation(self, has_ways: bool, rng: &mut Rng) -> Self {
        let (is_new, mut ways) = (rng.u8(..5) < 2, self.ways);
        ways.iter_mut().for_each(|ways| ways.retain(|&way| way < WAYS / 2));
        ways[usize::from(!is_new)] = has_ways.then(|| rng.u8(..WAYS)).into_iter().collect();
        let is_long = ways.iter().flatten().any(|&way| way >= WAYS / 2);
        let most_skipped = weighted(rng.u8(..), &[(3, 4), (3, 16), (2, 64), (2 * u32::from(is_long), 300)]);
        Self { ways, pressure: 0.9, is_pressed: [is_new, false, !is_new], most_skipped, ..self }
    }

    /// For a phase that places its refusals itself, and makes objects and stores in one way each.
    pub fn for_a_sweep(self, rng: &mut Rng) -> Self {
        let has_ways = !self.ways[0].is_empty();
        // The upper ways of making an object take the most requests.
        let least = rng.u8(..2) * WAYS / 2;
        let mut way = |range| has_ways.then(|| rng.u8(range)).into_iter().collect();
        let ways = [way(least..WAYS), way(0..WAYS / 2), Vec::new(), Vec::new()];
        Self { objects: Objects { finalizers: 0.0, ..self.objects }, ways, ..Self::default() }
    }

    /// Whether most of its events set off a collection, or take long for another reason.
    pub fn is_slow(&self) -> bool {
        !self.opening.is_empty() || self.ways.iter().any(|ways| ways.iter().min().is_some_and(|&way| way >= WAYS / 2))
    }

    /// For a thread that is never refused memory.
    pub fn without_pressure(self) -> Self {
        let opening = self.opening.into_iter().filter(|op| matches!(op, GraphOp::Tune { .. })).collect();
        Self { pressure: 0.0, opening, ..self }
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
            // A collection makes hardly any requests of its own.
            let is_first = matches!(op, Collect { .. }) && rng.u8(..4) != 0;
            let skip = if is_first { 0 } else { rng.u64(..self.most_skipped) as u32 };
            let (count, every) =
                weighted(rng.u8(..), &[(8, (1, 1)), (5, (2, 1)), (2, (u16::MAX, 1)), (1, (u16::MAX, 2))]);
            Refuse { refusal: Refusal { skip, count, every }, lasting: false }
        })
    }
}
