//! Keeps the contests in which a stopped call met data that its rival had changed, and takes them further.
//!
//! Some races do harm only if the rival frees a page, reuses it and exits, and other calls follow. One random contest hardly
//! ever does all that, but each step shows as a new pair of instructions.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::Access;
use lmatrace::{Point, Trace};

use super::rival;

const FIRST_PAIRS: usize = 2;
/// A reset and the starts of the threads take as long as so many events.
const FIXED_EVENTS: u64 = 60;

/// The instruction with which a rival changed a word, and the one with which the stopped call then used it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    sites: [u32; 2],
    /// How common such a pair is in sound code. One that costs twice as much is tried half as often.
    cost: u64,
}

struct Lead {
    /// Contests that show it, each with the position of its `resume`: a recent one, and the shortest.
    contests: [Rc<(Trace, usize)>; 2],
    /// Each run that has shown it counts, so a rare pair gets the tries that a common one has had by chance.
    tries: u64,
}

#[derive(Default)]
pub struct Leads(BTreeMap<Pair, Lead>);

/// `has_used` says whether the stopped call had used the word before its stop.
fn cost(theirs: Point, ours: Point, has_used: bool) -> u64 {
    use Point::*;
    match (theirs, ours) {
        // The rival's update is lost.
        (_, Write | Store) if has_used => 1,
        // The word may have been set up anew, for another use.
        (_, Write | Store) | (Write | Store, Atomic) => 3,
        (Write | Store, Read) => 8,
        _ => 20,
    }
}

/// Each change by the rival, with the stopped call's next access to that word.
fn pairs([call, resume]: [usize; 2], accesses: &[Access]) -> Vec<Pair> {
    let (mut used, mut written, mut pairs) = (HashSet::default(), HashMap::<u64, &Access>::default(), Vec::new());
    let mut is_stopped = false;
    for access in accesses.iter().filter(|access| access.address != 0) {
        let (position, kind) = (access.event as usize - 1, access.location.kind);
        is_stopped |= position != call;
        match kind {
            _ if !is_stopped => _ = used.insert(access.address),
            _ if position == call => {
                let has_used = used.contains(&access.address);
                let pair =
                    |it: &Access| Pair { sites: [it.site, access.site], cost: cost(it.location.kind, kind, has_used) };
                pairs.extend(written.remove(&access.address).map(pair));
                // What the call does once it has gone through a lock or a new look is mostly sound.
                if pairs.len() == FIRST_PAIRS || matches!(kind, Point::Call | Point::CompareAndSwap | Point::Atomic) {
                    break;
                }
            }
            Point::Write | Point::Store if position < resume => _ = written.insert(access.address, access),
            Point::Atomic | Point::CompareAndSwap if position < resume => {
                _ = written.entry(access.address).or_insert(access)
            }
            _ => {}
        }
    }
    pairs
}

impl Leads {
    /// Takes a contest that has passed, with its accesses from the stop on.
    pub fn note(&mut self, trace: Trace, accesses: &[Access], rng: &mut Rng) {
        let Some(pause) = rival::pause(&trace) else { return };
        let contest = Rc::new((trace, pause[1]));
        for pair in pairs(pause, accesses) {
            let new = || Lead { contests: [contest.clone(), contest.clone()], tries: 0 };
            let Lead { contests: [recent, shortest], tries } = self.0.entry(pair).or_insert_with(new);
            *tries += 1;
            // A contest grows each time that it is taken further.
            if rng.usize(..2 * contest.1) < recent.1.min(3 * shortest.1) {
                *recent = contest.clone();
            }
            if contest.1 < shortest.1 {
                *shortest = contest.clone();
            }
        }
    }

    /// A variant of a contest whose pair has had few tries.
    pub fn next(&mut self, has_remote_frees: bool, rng: &mut Rng) -> Option<Trace> {
        let spent = |pair: &Pair, lead: &Lead| lead.tries * pair.cost * (lead.contests[1].1 as u64 + FIXED_EVENTS);
        let (_, lead) = self.0.iter_mut().min_by_key(|(pair, lead)| spent(pair, lead) * rng.u64(48..=64))?;
        // The variant may not show the pair.
        lead.tries += 1;
        rival::extended(&lead.contests[rng.usize(..2)].0, has_remote_frees, rng)
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::{Location, Op};

    use super::*;

    #[test]
    fn only_a_change_during_the_stop_is_followed() {
        let text = "LMA-TRACE/1; concurrency controlled; attach; t1 preempt function=pop line=+1 kind=read; \
            t1 alloc o1 size=64; t2 alloc o2 size=64; t1 resume; t2 free o2; finish";
        let trace = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
        let access = |event, kind| {
            let location = Location { function: Default::default(), line: 1, kind, nth: 1 };
            Access { event, location, site: event as u32, visits: 1, address: 8, is_relaxed: false }
        };
        let (mut leads, rng) = (Leads::default(), &mut Rng::with_seed(1));
        for (event, kind, count) in
            [(4, Point::Load, 0), (6, Point::Write, 0), (4, Point::Store, 1), (4, Point::Store, 1)]
        {
            leads.note(trace.clone(), &[access(event, kind), access(3, Point::Read)], rng);
            assert_eq!(leads.0.len(), count);
        }
        let variants: Vec<_> = (0..100).map(|_| leads.next(true, rng).unwrap()).collect();
        assert!(variants.iter().all(|it| it.validate().is_ok() && it.events[..4] == trace.events[..4]));
        assert!(variants.iter().any(|it| it.ops().take_while(|&op| op != Op::Resume).any(|op| op == Op::Detach)));
    }
}
