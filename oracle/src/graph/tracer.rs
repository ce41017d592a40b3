//! A breadth-first search of the model that remembers the edge by which it reached each object. It never recurses.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use lmatrace::graph::{Slot, VALUE};

use super::model::{Graph, Index, Node};

/// Why an object was reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Root,
    /// The mutator holds a reference to it.
    Local,
    /// Its finalizer has yet to run.
    Finalizer,
    Edge(Index, Slot),
}

pub struct Tracer {
    progress: &'static AtomicU64,
    /// Counts the searches, so that marks need no clearing.
    search: u64,
    marks: Vec<(u64, Via)>,
    queue: VecDeque<Index>,
    /// The ephemerons that wait for each key.
    waiting: HashMap<Index, Vec<Index>>,
}

impl Tracer {
    pub fn new(progress: &'static AtomicU64) -> Self {
        Self { progress, search: 1, marks: Vec::new(), queue: VecDeque::new(), waiting: HashMap::default() }
    }

    pub fn restart(&mut self) {
        self.search += 1;
        self.queue.clear();
        self.waiting.clear();
    }

    pub fn has(&self, index: Index) -> bool {
        self.via(index).is_some()
    }

    pub fn via(&self, index: Index) -> Option<Via> {
        self.marks.get(index as usize).filter(|mark| mark.0 == self.search).map(|mark| mark.1)
    }

    /// Marks an object, and returns whether it was unmarked.
    pub fn reach(&mut self, index: Index, via: Via) -> bool {
        let is_new = !self.has(index);
        if is_new {
            self.marks.resize(self.marks.len().max(index as usize + 1), (0, Via::Root));
            self.marks[index as usize] = (self.search, via);
            self.queue.push_back(index);
        }
        is_new
    }

    pub fn pop(&mut self) -> Option<Index> {
        self.progress.store(self.progress.load(Relaxed) + 1, Relaxed);
        self.queue.pop_front()
    }

    /// Marks the targets of those slots of an object for which `is_followed` holds.
    pub fn spread(&mut self, graph: &Graph, index: Index, is_followed: impl Fn(&Node, Slot) -> bool) {
        for (slot, target) in graph[index].edges().filter(|&(slot, _)| is_followed(&graph[index], slot)) {
            self.reach(target, Via::Edge(index, slot));
        }
    }

    /// Marks all that a collector may keep for the sake of what is marked so far, and shows `visit` each object.
    pub fn spread_to_retainable(&mut self, graph: &Graph, mut visit: impl FnMut(Index)) {
        while let Some(index) = self.pop() {
            visit(index);
            self.spread(graph, index, Node::may_be_strong);
            for ephemeron in self.woken_by(graph, index) {
                self.spread(graph, ephemeron, |_, slot| slot == VALUE);
            }
        }
    }

    /// Searches against the strong edges, from an object to the nearest one for which `is_start` holds. It passes over
    /// what is marked already. [`Tracer::path`] then lists the objects from the first to that one.
    pub fn search_back(&mut self, graph: &Graph, index: Index, is_start: impl Fn(&Node) -> bool) -> Option<Index> {
        if self.reach(index, Via::Local) && is_start(&graph[index]) {
            return Some(index);
        }
        while let Some(target) = self.pop() {
            for (holder, slot) in graph.holders(target).filter(|&(holder, slot)| graph[holder].is_strong(slot)) {
                if self.reach(holder, Via::Edge(target, slot)) && is_start(&graph[holder]) {
                    return Some(holder);
                }
            }
        }
        None
    }

    /// Gives a shortest strong path from a root to an object.
    pub fn path_from_root(&mut self, graph: &Graph, index: Index) -> Option<Vec<(Via, Index)>> {
        self.restart();
        let root = self.search_back(graph, index, |node| node.is_rooted)?;
        let edges = self.path(root).into_iter().rev().filter_map(|(via, holder)| match via {
            Via::Edge(target, slot) => Some((Via::Edge(holder, slot), target)),
            _ => None,
        });
        Some([(Via::Root, root)].into_iter().chain(edges).collect())
    }

    /// Marks the objects on a path, and nothing else.
    pub fn retrace(&mut self, path: &[(Via, Index)]) {
        self.restart();
        path.iter().for_each(|&(via, index)| _ = self.reach(index, via));
    }

    /// Returns the ephemerons whose values become reachable through this object: those that wait for it as their key,
    /// and the object itself if it is an ephemeron with a marked key.
    pub fn woken_by(&mut self, graph: &Graph, index: Index) -> Vec<Index> {
        let mut woken = if self.waiting.is_empty() { None } else { self.waiting.remove(&index) }.unwrap_or_default();
        match graph[index].guarding_key() {
            Some(key) if self.has(key) => woken.push(index),
            Some(key) => self.waiting.entry(key).or_default().push(index),
            None => {}
        }
        woken
    }

    /// The path by which a marked object was reached, ending with that object.
    pub fn path(&self, index: Index) -> Vec<(Via, Index)> {
        let step = |index| Some((self.via(index)?, index));
        let mut path: Vec<_> = std::iter::successors(step(index), |&(via, _)| match via {
            Via::Edge(holder, _) => step(holder),
            _ => None,
        })
        .collect();
        path.reverse();
        path
    }
}
