//! Keeps the events that are under way at once from using the same objects, so that their order does not matter.

use super::model::Index;

struct Claim {
    event: u64,
    object: Index,
    changes_it: bool,
}

#[derive(Default)]
pub struct Claims {
    under_way: usize,
    /// Counts the events that have begun or ended while another was under way.
    pub overlaps: u64,
    all: Vec<Claim>,
}

impl Claims {
    pub fn under_way(&self) -> usize {
        self.under_way
    }

    pub fn begin(&mut self) {
        self.overlaps += u64::from(self.under_way > 0);
        self.under_way += 1;
    }

    pub fn end(&mut self, event: u64) {
        self.under_way -= 1;
        self.overlaps += u64::from(self.under_way > 0);
        self.all.retain(|claim| claim.event != event);
    }

    /// Claims the slots and the root of each object, unless another event is in the way of any.
    pub fn take(&mut self, event: u64, objects: impl Iterator<Item = (Index, bool)>) -> bool {
        let others = self.all.len();
        self.all.extend(objects.map(|(object, changes_it)| Claim { event, object, changes_it }));
        let (theirs, ours) = self.all.split_at(others);
        let conflicts = |one: &Claim, other: &Claim| one.object == other.object && (one.changes_it || other.changes_it);
        let is_free = !theirs.iter().any(|one| ours.iter().any(|other| conflicts(one, other)));
        if !is_free {
            self.all.truncate(others);
        }
        is_free
    }
}
