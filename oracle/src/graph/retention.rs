//! Says why each object that is not freed is still there, and how much it alone keeps alive.

use lmatrace::ObjectId;
use petgraph::algo::dominators;
use petgraph::graphmap::DiGraphMap;

use super::census::{Retained, Retention};
use super::inspection::Inspector;
use super::model::Index;
use super::tracer::Via;

const LISTED_OBJECTS: usize = 10;
/// Stands for whatever holds the first object of a path.
const ORIGIN: Index = Index::MAX;

/// An object has the first of these that applies.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Reachable,
    Held,
    Garbage,
}

impl Inspector {
    /// Explains these objects, or if there are none, those that keep the most alive.
    pub fn retention(&mut self, asked: &[ObjectId]) -> Retention {
        let survivors = self.mark_survivors();
        let mut retention = Retention::default();
        for &(index, reason) in &survivors {
            let (node, cycles) = (&self.graph[index], self.promises.cycles);
            *match reason {
                Reason::Reachable => &mut retention.reachable_bytes,
                Reason::Held => &mut retention.held_bytes,
                Reason::Garbage if node.outlived < cycles.max(1) => &mut retention.floating_bytes,
                Reason::Garbage if cycles == 0 => &mut retention.conservative_bytes,
                Reason::Garbage => &mut retention.leaked_bytes,
            } += node.layout.bytes();
        }
        let bytes = self.dominated_bytes(&survivors);
        let mut largest: Vec<_> = survivors.iter().map(|&(index, _)| index).collect();
        largest.sort_by_key(|&index| std::cmp::Reverse(bytes[index as usize]));
        let largest: Vec<_> = largest.into_iter().take(LISTED_OBJECTS).map(|index| self.graph[index].id).collect();
        let explain = |&object: &ObjectId| match self.graph.index_of(object) {
            None => Retained { object, bytes: 0, path: "it was never allocated".into() },
            Some(index) if self.graph[index].is_freed => Retained { object, bytes: 0, path: "it was freed".into() },
            Some(index) => Retained { object, bytes: bytes[index as usize], path: self.path_to(index) },
        };
        Retention {
            objects: if asked.is_empty() { &largest } else { asked }.iter().map(explain).collect(),
            ..retention
        }
    }

    /// Gives each object that is not freed, after those on its path.
    fn mark_survivors(&mut self) -> Vec<(Index, Reason)> {
        let Self { graph, tracer, .. } = self;
        graph.forget_freed();
        tracer.restart();
        let mut found = Vec::new();
        let mut start_at = |starts: &mut dyn Iterator<Item = Index>, via, reason| {
            starts.for_each(|index| _ = tracer.reach(index, via));
            tracer
                .spread_to_retainable(graph, |index| found.extend((!graph[index].is_freed).then_some((index, reason))));
        };
        let all = || graph.survivors.iter().copied();
        start_at(&mut all().filter(|&it| graph[it].is_rooted), Via::Root, Reason::Reachable);
        start_at(&mut all().filter(|&it| graph[it].pinned_at.is_some()), Via::Local, Reason::Held);
        let is_finalizing =
            |&it: &Index| graph[it].finalizer.is_some() || graph[it].finalizations > 0 && graph[it].outlived == 0;
        start_at(&mut all().filter(is_finalizing), Via::Finalizer, Reason::Held);
        start_at(&mut all().filter_map(|it| Some(graph[it].decoy?.1)), Via::Local, Reason::Garbage);
        start_at(&mut all().filter(|&it| graph.holders(it).next().is_none()), Via::Local, Reason::Garbage);
        all().for_each(|index| start_at(&mut [index].into_iter(), Via::Local, Reason::Garbage));
        found
    }

    /// For each object, the bytes that every path leads through it to.
    fn dominated_bytes(&self, survivors: &[(Index, Reason)]) -> Vec<u64> {
        let mut reasons = vec![None; self.graph.len()];
        survivors.iter().for_each(|&(index, reason)| reasons[index as usize] = Some(reason));
        let mut edges = DiGraphMap::<_, (), foldhash::fast::RandomState>::default();
        edges.add_node(ORIGIN);
        for &(index, reason) in survivors {
            if !matches!(self.tracer.via(index), Some(Via::Edge(..))) {
                edges.add_edge(ORIGIN, index, ());
            }
            // Garbage that refers to a reachable object does not keep it alive.
            let node = &self.graph[index];
            for (_, target) in
                node.edges().filter(|&(slot, it)| node.may_keep_alive(slot) && reasons[it as usize] == Some(reason))
            {
                edges.add_edge(index, target, ());
            }
        }
        let dominators = dominators::simple_fast(&edges, ORIGIN);
        let mut bytes = vec![0; self.graph.len()];
        for &(index, _) in survivors.iter().rev() {
            bytes[index as usize] += self.graph[index].layout.bytes();
            if let Some(dominator) = dominators.immediate_dominator(index).filter(|&it| it != ORIGIN) {
                bytes[dominator as usize] += bytes[index as usize];
            }
        }
        bytes
    }

    fn path_to(&self, index: Index) -> String {
        let (graph, mut path) = (&self.graph, self.tracer.path(index));
        let first = path[0].1;
        let lookalike = graph.survivors.iter().find(|&&it| graph[it].decoy.is_some_and(|(_, target)| target == first));
        let holder = match lookalike {
            _ if graph[first].pinned_at.is_some() => "pin".into(),
            Some(&holder) => format!("a word in the data of o{}", graph[holder].id),
            None => "nothing".into(),
        };
        graph.steps(&mut path, &holder)
    }
}
