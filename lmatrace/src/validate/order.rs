//! The threads of one process, and the happens-before order between their events.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::{ThreadId, limits};

struct Edge {
    number: u64,
    from: ThreadId,
    to: ThreadId,
}

#[derive(Default)]
pub(crate) struct Order {
    /// Every thread so far, and whether it is still attached.
    attached: HashMap<ThreadId, bool>,
    /// For each attached thread, the event number up to which it has waited for each other thread.
    waited: HashMap<ThreadId, HashMap<ThreadId, u64>>,
    /// Vector clocks would cost threads squared, so indirect paths are searched for among the latest edges.
    latest_edges: VecDeque<Edge>,
    latest_barrier: u64,
}

impl Order {
    pub fn threads(&self) -> u64 {
        self.attached.len() as u64
    }

    pub fn attached_threads(&self) -> u64 {
        self.attached.values().filter(|&&is_attached| is_attached).count() as u64
    }

    /// How many pairs of threads it remembers a wait for.
    pub fn pairs(&self) -> u64 {
        self.waited.values().map(|on| on.len() as u64).sum()
    }

    /// `None` for a thread that has had no event.
    pub fn is_attached(&self, thread: ThreadId) -> Option<bool> {
        self.attached.get(&thread).copied()
    }

    pub fn attach(&mut self, thread: ThreadId) {
        self.attached.insert(thread, true);
    }

    /// Gives the number of pairs that it forgets.
    pub fn detach(&mut self, thread: ThreadId) -> u64 {
        self.attached.insert(thread, false);
        self.waited.remove(&thread).map_or(0, |on| on.len() as u64)
    }

    pub fn latest_barrier(&self) -> u64 {
        self.latest_barrier
    }

    pub fn barrier(&mut self, number: u64) {
        self.latest_barrier = number;
        self.latest_edges.clear();
    }

    /// Says whether the pair is new.
    pub fn add_edge(&mut self, number: u64, from: ThreadId, to: ThreadId) -> bool {
        if self.latest_edges.len() == limits::EDGES_SEARCHED {
            self.latest_edges.pop_front();
        }
        self.latest_edges.push_back(Edge { number, from, to });
        self.waited.entry(to).or_default().insert(from, number).is_none()
    }

    /// Whether one edge or barrier puts event `number` of `source` before the next of `thread`, whose edge is `after`.
    pub fn leads_directly(&self, source: ThreadId, number: u64, thread: ThreadId, after: Option<ThreadId>) -> bool {
        let has_waited = || self.waited.get(&thread).and_then(|on| on.get(&source)).is_some_and(|&n| n > number);
        after == Some(source) || number < self.latest_barrier || has_waited()
    }

    /// The same for a path through other threads. Gives how many edges it looked at to find one.
    pub fn search(&self, source: ThreadId, number: u64, thread: ThreadId, after: Option<ThreadId>) -> Option<usize> {
        // `before` holds the threads known to lead to this event. Going back in time, each edge into one adds its source.
        let mut before: HashSet<ThreadId> = after.into_iter().chain([thread]).collect();
        self.latest_edges
            .iter()
            .rev()
            .take_while(|edge| edge.number > number)
            .position(|edge| before.contains(&edge.to) && before.insert(edge.from) && edge.from == source)
    }
}
