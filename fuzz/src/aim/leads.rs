//! Keeps the contests in which a stopped call met data that its rival had changed, and takes them further.
//!
//! Some races do harm only if the rival frees a page, reuses it and exits, and other calls follow. One random contest hardly
//! ever does all that, but each step shows as a new pair of instructions.

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use lma_replayer::Access;
use lmatrace::{Point, Trace};

use super::rival;

const FIRST_PAIRS: usize = 2;
/// A reset and the starts of the threads take as long as so many events.
const FIXED_EVENTS: u64 = 60;

struct Lead {
    trace: Trace,
    /// How many contests have led to it.
    depth: u32,
    tries: u32,
}

#[derive(Default)]
pub struct Leads {
    all: Vec<Lead>,
    /// The pairs of instructions that [`overwrites`] has given.
    seen: HashSet<[u32; 2]>,
}

/// Each write of the rival that took no notice of the word's value, with the stopped call's later access to that word.
fn overwrites([call, resume]: [usize; 2], accesses: &[Access]) -> Vec<[u32; 2]> {
    let (mut written, mut pairs) = (HashMap::default(), Vec::new());
    for access in accesses.iter().filter(|access| access.address != 0) {
        let position = access.event as usize - 1;
        if position == call {
            pairs.extend(written.remove(&access.address).map(|write| [write, access.site]));
        } else if position < resume && matches!(access.location.kind, Point::Write | Point::Store) {
            written.insert(access.address, access.site);
        }
        // What the call does once it has gone through a lock or a new look is mostly sound.
        if pairs.len() == FIRST_PAIRS {
            break;
        }
    }
    pairs
}

impl Leads {
    /// Takes a contest that has passed, with its accesses from the stop on.
    pub fn note(&mut self, trace: Trace, accesses: &[Access], depth: u32) {
        let pairs = rival::pause(&trace).map(|pause| overwrites(pause, accesses)).unwrap_or_default();
        if pairs.into_iter().filter(|&pair| self.seen.insert(pair)).count() > 0 {
            self.all.push(Lead { trace, depth, tries: 0 });
        }
    }

    /// A variant of a lead that has had few tries, and its depth. Short and deep ones get more.
    pub fn next(&mut self, has_remote_frees: bool, rng: &mut Rng) -> Option<(Trace, u32)> {
        let spent = |lead: &Lead| {
            (u64::from(lead.tries + 1) * (lead.trace.events.len() as u64 + FIXED_EVENTS)) >> lead.depth.min(2)
        };
        let lead = self.all.iter_mut().min_by_key(|lead| spent(lead) * rng.u64(48..=64))?;
        lead.tries += 1;
        Some((rival::extended(&lead.trace, has_remote_frees, rng)?, lead.depth + 1))
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::{Location, Op};

    use super::*;

    #[test]
    fn only_a_new_write_during_the_stop_is_followed() {
        let text = "LMA-TRACE/1; concurrency controlled; attach; t1 preempt function=pop line=+1 kind=read; \
            t1 alloc o1 size=64; t2 alloc o2 size=64; t1 resume; t2 free o2; finish";
        let trace = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
        let access = |event, kind| {
            let location = Location { function: Default::default(), line: 1, kind, nth: 1 };
            Access { event, location, site: event as u32, visits: 1, address: 8 }
        };
        let mut leads = Leads::default();
        for (event, kind, count) in
            [(4, Point::Atomic, 0), (6, Point::Write, 0), (4, Point::Store, 1), (4, Point::Store, 1)]
        {
            leads.note(trace.clone(), &[access(event, kind), access(3, Point::Read)], 0);
            assert_eq!(leads.all.len(), count);
        }
        let rng = &mut Rng::with_seed(1);
        let variants: Vec<_> = (0..100).map(|_| leads.next(true, rng).unwrap().0).collect();
        assert!(variants.iter().all(|it| it.validate().is_ok() && it.events[..4] == trace.events[..4]));
        assert!(variants.iter().any(|it| it.ops().take_while(|&op| op != Op::Resume).any(|op| op == Op::Detach)));
    }
}
