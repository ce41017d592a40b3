//! Describes the object graph in a finding: the path to the object at fault, and the objects around it.

use lmatrace::graph::{CLASS, Hold, Slot};

use super::model::{Graph, Index};
use super::tracer::{Tracer, Via};
use crate::Finding;

const MOST_OBJECTS: usize = 24;
const MOST_EDGES: usize = 8;
/// Of a longer path, the middle is left out.
const PATH_ENDS: usize = 6;

pub fn slot_name(slot: Slot) -> String {
    if slot == CLASS { "the class".into() } else { format!("slot {slot}") }
}

impl Graph {
    /// Adds the path and the graph to a finding about an object that was reached `via` this root or edge.
    pub fn explain(&self, tracer: &Tracer, finding: Finding, index: Index, via: Via) -> Box<Finding> {
        let mut path = match via {
            Via::Edge(holder, _) if tracer.has(holder) => tracer.path(holder),
            Via::Edge(holder, _) => vec![(Via::Local, holder)],
            _ => Vec::new(),
        };
        path.push((via, index));
        let steps = self.steps(&mut path, "mutator");
        let involved: Vec<_> = path.iter().rev().map(|step| step.1).collect();
        let graph = [vec![format!("path: {steps}")], self.listing(&involved)].concat();
        Box::new(Finding { objects: involved.iter().map(|&index| self[index].id).collect(), graph, ..finding })
    }

    /// Takes the middle out of a long path. `local` names what holds a first object that nothing in the model does.
    pub fn steps(&self, path: &mut Vec<(Via, Index)>, local: &str) -> String {
        let step = |&(via, index): &(Via, Index)| match via {
            Via::Root => format!("root -> o{}", self[index].id),
            Via::Local => format!("{local} -> o{}", self[index].id),
            Via::Finalizer => format!("finalizer -> o{}", self[index].id),
            Via::Edge(holder, slot) => self.edge(holder, slot, index),
        };
        let left_out = path.len().saturating_sub(2 * PATH_ENDS);
        path.drain(PATH_ENDS.min(path.len())..(PATH_ENDS + left_out).min(path.len()));
        let mut steps: Vec<_> = path.iter().map(step).collect();
        if left_out > 0 {
            steps.insert(PATH_ENDS, format!("({left_out} more)"));
        }
        steps.join(" ")
    }

    fn edge(&self, holder: Index, slot: Slot, target: Index) -> String {
        let line = if self[holder].is_strong(slot) { '-' } else { '~' };
        let label = if slot == CLASS { "class".into() } else { slot.to_string() };
        format!("{line}{label}{line}> o{}", self[target].id)
    }

    /// A line for each of these objects, and for as many other ones as fit.
    pub fn listing(&self, involved: &[Index]) -> Vec<String> {
        let others = self.survivors.iter().filter(|&&it| !self[it].is_freed && !involved.contains(&it));
        let mut shown: Vec<_> = involved.iter().chain(others.clone()).copied().take(MOST_OBJECTS).collect();
        let left_out = involved.len() + others.count() - shown.len();
        shown.sort_unstable();
        shown.dedup();
        let lines = shown.into_iter().map(|index| self.line(index));
        lines.chain((left_out > 0).then(|| format!("and {left_out} more objects"))).collect()
    }

    fn line(&self, index: Index) -> String {
        let node = &self[index];
        let notes = [
            (node.is_rooted, "root"),
            (node.layout.hold == Hold::Weak, "weak"),
            (node.is_ephemeron(), "ephemeron"),
            (node.pinned_at.is_some(), "pinned"),
            (node.finalizer.is_some(), "finalizer"),
            (node.is_freed, "FREED"),
        ];
        let notes: Vec<_> = notes.into_iter().filter(|note| note.0).map(|note| note.1).collect();
        let notes = if notes.is_empty() { String::new() } else { format!(" ({})", notes.join(", ")) };
        let edges = node.edges().take(MOST_EDGES).map(|(slot, target)| format!("  {}", self.edge(index, slot, target)));
        let more = if node.edges().count() > MOST_EDGES { "  ..." } else { "" };
        format!("o{}{notes}{}{more}", node.id, edges.collect::<String>())
    }
}
