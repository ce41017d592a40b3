//! How much of the candidate's code a search has reached.

use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use lma_replayer::Reached;
use lma_replayer::candidate::{Edge, edges};
use lma_sys::Symbols;
use serde::Serialize;

const NAMED_FUNCTIONS: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Coverage {
    pub edges: usize,
    pub edges_reached: usize,
    /// The largest ones, largest first.
    pub unreached_functions: Vec<Unreached>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Unreached {
    pub function: String,
    pub edges: usize,
}

/// Adds up what the engines have reached.
pub struct Progress {
    /// The instrumented build, and the one for the controlled scheduler.
    libraries: (PathBuf, Option<PathBuf>),
    unreached: HashMap<u32, Edge>,
    reached: Vec<Edge>,
    points: HashSet<u32>,
}

impl Progress {
    /// `None` if the library has no edges to count.
    pub fn new(instrumented: PathBuf, scheduled: Option<PathBuf>) -> Option<Self> {
        let unreached: HashMap<_, _> = edges(&instrumented).into_iter().map(|edge| (edge.id, edge)).collect();
        let (libraries, reached, points) = ((instrumented, scheduled), Vec::new(), HashSet::default());
        (!unreached.is_empty()).then_some(Self { libraries, unreached, reached, points })
    }

    pub fn note(&mut self, places: &[Reached]) {
        for &place in places {
            match place {
                Reached::Edge(id) => self.reached.extend(self.unreached.remove(&id)),
                Reached::Point(offset) => _ = self.points.insert(offset),
            }
        }
    }

    /// The edges that have been reached, and all of them.
    pub fn counts(&self) -> (usize, usize) {
        (self.reached.len(), self.reached.len() + self.unreached.len())
    }

    /// A function has been reached if any copy of it has, inlined or not, in either build. An edge of one that has not
    /// counts for the outermost such function around it.
    pub fn conclude(&self) -> Coverage {
        let (instrumented, scheduled) = &self.libraries;
        let [instrumented, scheduled] = [Some(instrumented), scheduled.as_ref()].map(|path| Symbols::open(path?));
        let functions = |symbols: &Option<Symbols>, address: Option<u64>| {
            let frames = symbols.as_ref().zip(address).map(|(symbols, address)| symbols.frames(address));
            frames.into_iter().flatten().filter_map(|frame| frame.function)
        };
        let by_edges = self.reached.iter().flat_map(|edge| functions(&instrumented, edge.address));
        let by_points = self.points.iter().flat_map(|&offset| functions(&scheduled, Some(offset.into())));
        let reached: HashSet<_> = by_edges.chain(by_points).collect();
        let mut sizes = HashMap::<_, usize>::default();
        for edge in self.unreached.values() {
            if let Some(function) = functions(&instrumented, edge.address).rfind(|name| !reached.contains(name)) {
                *sizes.entry(function).or_default() += 1;
            }
        }
        let mut largest: Vec<_> = sizes.into_iter().map(|(function, edges)| Unreached { function, edges }).collect();
        largest.sort_by(|one, other| other.edges.cmp(&one.edges).then(one.function.cmp(&other.function)));
        largest.truncate(NAMED_FUNCTIONS);
        let (edges_reached, edges) = self.counts();
        Coverage { edges, edges_reached, unreached_functions: largest }
    }
}
