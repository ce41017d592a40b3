//! Shortens a long trace with many preemptions, of which a race needs one or two.
//!
//! Any edit of such a trace changes the paths of the later calls, so that their preemptions no longer apply. It is quicker
//! to search again: in a stretch of the trace, and only at a few of the places at which it was preempted.

use fastrand::Rng;
use lma_replayer::Exploration;
use lmatrace::{At, Event, Location, Op, Trace};

use crate::generate::magnitude;

/// A trace with no more events or preemptions than this is left to the minimizer.
const FEW_EVENTS: usize = 100;
const FEW_PREEMPTIONS: usize = 4;
const LEAST_CALLS: usize = 16;

/// The latest comes first.
pub fn places(trace: &Trace) -> impl Iterator<Item = Location> {
    trace.ops().rev().filter_map(|op| if let Op::Preempt { at: At::Location(at), .. } = op { Some(at) } else { None })
}

pub fn is_worthwhile(trace: &Trace) -> bool {
    trace.events.len() > FEW_EVENTS && places(trace).count() > FEW_PREEMPTIONS
}

/// A stretch of a trace that [`is_worthwhile`], without its schedule, and a way to preempt it.
pub fn attempt(trace: &Trace, rng: &mut Rng) -> (Trace, Exploration) {
    let events: Vec<_> = trace.events[1..].iter().filter(|event| !event.op.is_scheduling()).copied().collect();
    let length = (LEAST_CALLS + magnitude(rng.f64().sqrt(), 2 * events.len() as u64 / 3) as usize).min(events.len());
    // The sizes and the threads that were in use at the end are known to suit the race.
    let start = if rng.bool() { events.len() - length } else { rng.usize(..=events.len() - length) };
    let main = Event::new(trace.events[0].thread, Op::Attach);
    let events = [main].into_iter().chain(events[start..start + length].iter().copied()).collect();
    let mut stretch = Trace { header: trace.header.clone(), events };
    stretch.repair();

    // Damage mostly shows soon after it is done.
    let places: Vec<_> = places(trace).collect();
    let count = rng.usize(1..=6);
    let chosen: Vec<_> = (0..count).map(|_| places[magnitude(rng.f64(), places.len() as u64) as usize - 1]).collect();
    (stretch, Exploration::focus(rng.u64(..), &chosen))
}

#[cfg(test)]
mod tests {
    use lmatrace::{Concurrency, Header, Origin, Point};

    use super::*;

    #[test]
    fn an_attempt_is_valid_shorter_and_preempted_only_where_the_trace_was() {
        let place = Location { function: Default::default(), line: 7, kind: Point::Atomic, nth: 1 };
        let mut trace = Trace::new(Header { concurrency: Concurrency::Controlled, ..Header::new(Origin::Generated) });
        for object in 1..=60 {
            let ops = [Op::Preempt { at: At::Location(place), events: 1 }, Op::malloc(object, 8), Op::free(object)];
            trace.events.extend(ops.map(|op| Event::new(object as u32 % 3, op)));
        }
        assert!(is_worthwhile(&trace));
        let Exploration::Focus { locations: expected, .. } = Exploration::focus(0, &[place]) else { unreachable!() };
        for seed in 0..200 {
            let (stretch, exploration) = attempt(&trace, &mut Rng::with_seed(seed));
            assert!(stretch.validate().is_ok() && stretch.calls() < trace.calls() && !is_worthwhile(&stretch));
            assert!(
                matches!(exploration, Exploration::Focus { locations, .. } if locations.iter().all(|it| *it == expected[0]))
            );
        }
    }
}
