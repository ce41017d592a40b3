//! Reports the signatures that have one cause as one finding.

use std::ops::RangeInclusive;

use anyhow::Context;

use super::Triage;
use crate::Reported;

impl Triage<'_> {
    /// Gives each finding the leader of the first one that explains it, going from the shortest trace to the longest.
    pub(super) fn group(&mut self) {
        let mut order: Vec<_> = (0..self.known.len()).filter(|&index| self.known[index].reductions > 0).collect();
        if order.len() < 2 {
            return;
        }
        order.sort_by_cached_key(|&index| {
            let known = &mut self.known[index];
            (known.reduced.is_flaky(), known.reported.calls, known.cause(self.replayers).ingredients())
        });
        for (rank, &index) in order.iter().enumerate() {
            let shorter = order[..rank].iter().find(|&&shorter| self.explains(shorter, index));
            self.known[index].leader = shorter.map_or(index, |&shorter| self.known[shorter].leader);
        }
    }

    fn explains(&mut self, shorter: usize, longer: usize) -> bool {
        let [one, other] = self.known.get_disjoint_mut([shorter, longer]).expect("they are two findings");
        let (Some(ours), Some(theirs), true) = (&one.cause, &other.cause, one.side == other.side) else { return false };
        let explains = || ours.explains(&one.reduced, (theirs, &other.reduced), &self.replayers[one.side]);
        *other.explanations.entry(shorter).or_insert_with(explains)
    }

    /// How many findings with different causes there are at least and at most. An unreduced one may have any cause.
    pub fn causes(&self) -> RangeInclusive<usize> {
        let leaders = || self.known.iter().enumerate().filter(|(index, known)| known.leader == *index);
        let reduced = leaders().filter(|(_, known)| known.reductions > 0).count();
        reduced.max(self.known.len().min(1))..=leaders().count()
    }

    /// One finding for each cause. The folders of its other signatures move into its own.
    pub fn conclude(&self) -> anyhow::Result<Vec<Reported>> {
        let mut findings: Vec<_> = self.known.iter().map(|known| Some(known.reported.clone())).collect();
        for (index, known) in self.known.iter().enumerate().filter(|(index, known)| known.leader != *index) {
            findings[index] = None;
            let leader = findings[known.leader].as_mut().expect("a leader follows no other");
            if known.reported.found_after < leader.found_after {
                (leader.found_after, leader.found_by) = (known.reported.found_after, known.reported.found_by.clone());
            }
            for signature in [&known.reported.signature].into_iter().chain(&known.reported.also_seen_as) {
                if *signature != leader.signature && !leader.also_seen_as.contains(signature) {
                    leader.also_seen_as.push(signature.clone());
                }
            }
            let (from, others) = (known.folder(), leader.trace.with_file_name("also"));
            let to = others.join(from.file_name().expect("the folder has a name"));
            // An earlier run may have left the same signature there.
            std::fs::remove_dir_all(&to).ok();
            std::fs::create_dir_all(&others)
                .and_then(|()| std::fs::rename(from, &to))
                .with_context(|| to.display().to_string())?;
        }
        Ok(findings.into_iter().flatten().collect())
    }
}
