//! Finds the plain accesses of a run that nothing orders, with vector clocks.
//!
//! Such accesses are not reported as findings, since the log is incomplete. They guide the search: a sound allocator
//! has few, and a race that has done no harm yet, such as two threads sharing one cache, leaves many.

use foldhash::HashMap;
use lma_replayer::Access;
use lmatrace::{Op, Point, ThreadId, Trace};

#[derive(Clone, Default)]
struct Clock(Vec<u32>);

impl Clock {
    fn of(&self, thread: ThreadId) -> u32 {
        self.0.get(thread as usize).copied().unwrap_or(0)
    }

    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &theirs)| *own = theirs.max(*own));
    }
}

/// Returns pairs of a write and another thread's later, unordered access to the same word. Thread ids index a vector
/// here, so they must be small.
pub fn pairs(trace: &Trace, accesses: &[Access]) -> Vec<(Access, Access)> {
    let threads = trace.events.iter().map(|event| event.thread as usize + 1).max().unwrap_or(0);
    let (mut clocks, mut reached) = (vec![Clock(vec![0; threads]); threads], vec![0; threads]);
    let mut released = HashMap::<u64, Clock>::default();
    let mut written = HashMap::with_capacity_and_hasher(accesses.len() / 4, Default::default());
    let mut pairs = Vec::new();
    for (&access, time) in accesses.iter().zip(1..) {
        let thread = trace.events[access.event as usize - 1].thread;
        let (me, end) = (thread as usize, access.event as usize);
        let start = std::mem::replace(&mut reached[me], end).min(end);
        for event in &trace.events[start..end] {
            let is_source = |other: usize| {
                event.op.is_barrier()
                    || event.thread == thread && event.after == Some(other as ThreadId)
                    // A new thread may get the stack and the thread-local data of one that has exited.
                    || start == 0 && event.op == Op::Detach && event.thread as usize == other
            };
            for other in (0..threads).filter(|&other| is_source(other)) {
                let theirs = clocks[other].clone();
                clocks[me].join(&theirs);
            }
        }
        let clock = &mut clocks[me];
        clock.0[me] = time;
        if matches!(access.location.kind, Point::Read | Point::Write) {
            let unseen = written.get(&access.address).filter(|&&(writer, at, _)| clock.of(writer) < at);
            pairs.extend(unseen.map(|&(_, _, write)| (write, access)));
            if access.location.kind == Point::Write {
                written.insert(access.address, (thread, time, access));
            }
        } else {
            let word = released.entry(access.address).or_default();
            clock.join(word);
            if access.location.kind != Point::Load {
                word.join(clock);
            }
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use lmatrace::{Event, Header, Location, Origin};

    use super::*;

    /// Two threads make one call each, with these points and addresses.
    fn unordered(after: Option<ThreadId>, first: &[(Point, u64)], second: &[(Point, u64)]) -> usize {
        let events = vec![Event::new(0, Op::malloc(1, 8)), Event { after, ..Event::new(1, Op::malloc(2, 8)) }];
        let call = |event, points: &[(Point, u64)]| -> Vec<_> {
            let location = |kind| Location { function: Default::default(), line: 0, kind, nth: 1 };
            points
                .iter()
                .map(|&(kind, address)| Access {
                    event,
                    location: location(kind),
                    site: 0,
                    visits: 1,
                    address,
                    is_relaxed: false,
                })
                .collect()
        };
        pairs(&Trace { header: Header::new(Origin::Generated), events }, &[call(1, first), call(2, second)].concat())
            .len()
    }

    #[test]
    fn only_a_common_lock_an_atomic_or_an_edge_orders_two_threads() {
        use Point::*;
        let locked = |lock, point| [(Call, lock), (point, 8), (Call, lock)];
        assert_eq!(unordered(None, &locked(16, Write), &locked(16, Read)), 0);
        assert_eq!(unordered(None, &locked(16, Write), &locked(24, Read)), 1);
        assert_eq!(unordered(Some(0), &[(Write, 8)], &[(Write, 8)]), 0);
        assert_eq!(unordered(None, &[(Write, 8), (Atomic, 16)], &[(Load, 16), (Read, 8)]), 0);
        assert_eq!(unordered(None, &[(Atomic, 16), (Write, 8)], &[(Load, 16), (Read, 8)]), 1);
        assert_eq!(unordered(None, &[(Write, 8), (Load, 16)], &[(Load, 16), (Read, 8)]), 1);
    }
}
