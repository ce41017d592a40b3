//! Lays a controlled trace out in the order in which its calls begin and end, if none of them waits for a lock.

use std::collections::VecDeque;

use foldhash::HashMap;
use lmatrace::{At, Concurrency, Event, Op, ThreadId};

#[derive(Clone, PartialEq)]
pub enum Move {
    Whole,
    /// The call begins, and stops inside the allocator at the first of these places that it comes to.
    Pause(Vec<At>),
    /// It goes on to its next stop, or until it has to wait.
    Advance,
    Resume,
}

struct Pending {
    index: usize,
    places: Vec<At>,
    /// For each stop that is still to come: how many other events may go ahead, or `None` for all before its thread's next.
    stops: VecDeque<Option<u32>>,
    /// Set once it has begun: the number of finished events at which it goes on.
    resumes_at: Option<usize>,
}

fn pending(events: &[Event], concurrency: Concurrency) -> Vec<Pending> {
    let (mut planned, mut pending) = (HashMap::<ThreadId, Vec<_>>::default(), Vec::new());
    for (index, event) in events.iter().enumerate() {
        let mut own = Vec::new();
        match event.op {
            Op::Preempt { at, events } if concurrency == Concurrency::Controlled => {
                let others = (events > 0 || matches!(at, At::Number(_))).then_some(events);
                planned.entry(event.thread).or_default().push((at, others));
            }
            op => {
                // The main thread does not exit.
                let exits = op == Op::Detach && event.thread != events[0].thread;
                let can_stop = op.is_call() || exits || matches!(op, Op::Maintain | Op::Fork);
                own = planned.remove(&event.thread).filter(|_| can_stop).unwrap_or_default();
            }
        }
        let (places, mut stops): (Vec<_>, VecDeque<_>) = own.into_iter().unzip();
        if !stops.is_empty() {
            // A call also has a `resume` for each time that it had to wait.
            let later = events[index + 1..].iter().filter(|later| later.thread == event.thread);
            stops.resize(later.take_while(|later| later.op == Op::Resume).count().max(stops.len()), None);
        }
        pending.push(Pending { index, places, stops, resumes_at: None });
    }
    pending
}

/// Each with the index of its event.
pub fn moves(events: &[Event], concurrency: Concurrency) -> Vec<(Move, usize)> {
    // From the back, so that taking the earliest event is cheap.
    let mut pending: Vec<_> = pending(events, concurrency).into_iter().rev().collect();
    let (mut moves, mut finished) = (Vec::new(), 0);
    while !pending.is_empty() {
        let can_go = |&place: &usize| {
            let event = events[pending[place].index];
            let holds_back = |earlier: &Pending| {
                let Event { thread, op, .. } = events[earlier.index];
                thread == event.thread || Some(thread) == event.after || op.is_barrier() || event.op.is_barrier()
            };
            pending[place].resumes_at.is_none_or(|due| due <= finished) && !pending[place + 1..].iter().any(holds_back)
        };
        // If nothing else can go, the earliest event is a paused one.
        let mut place = (0..pending.len()).rev().find(can_go).unwrap_or(pending.len() - 1);
        let mut next = pending.remove(place);
        let (event, has_begun) = (events[next.index], next.resumes_at.is_some());
        let Some(others) = next.stops.pop_front() else {
            moves.push((if has_begun { Move::Resume } else { Move::Whole }, next.index));
            finished += usize::from(!event.op.is_scheduling());
            continue;
        };
        moves.push((if has_begun { Move::Advance } else { Move::Pause(std::mem::take(&mut next.places)) }, next.index));
        next.resumes_at = Some(finished + others.unwrap_or(0) as usize);
        if others.is_none() {
            let needs_it = |later: &Pending| {
                let Event { thread, op, .. } = events[later.index];
                thread == event.thread || op.object().is_some() && op.object() == event.op.object() || op.is_barrier()
            };
            place = pending[..place].iter().rposition(needs_it).map_or(0, |later| later + 1);
            let is_its_resume =
                |it: &Pending| (events[it.index].thread, events[it.index].op) == (event.thread, Op::Resume);
            if pending[..place].last().is_some_and(is_its_resume) {
                place -= 1;
                pending.remove(place);
            }
        }
        pending.insert(place, next);
    }
    moves
}

#[cfg(test)]
mod tests {
    use lmatrace::Trace;

    use super::*;

    #[test]
    fn a_call_goes_on_once_for_each_stop_and_each_resume() {
        let stop = "t1 preempt function=pop line=+1 kind=read";
        let order = |lines: String| {
            let text = format!("LMA-TRACE/1; concurrency controlled; attach; {lines}; finish").replace(';', "\n");
            let events = Trace::from_bytes(text.as_bytes()).unwrap().events;
            let moves = moves(&events, Concurrency::Controlled).into_iter().filter(|it| events[it.1].op.is_call());
            let letter = |(next, _)| match next {
                Move::Whole => 'w',
                Move::Pause(_) => '(',
                Move::Advance => '+',
                Move::Resume => ')',
            };
            moves.map(letter).collect::<String>()
        };
        let rest = "t1 alloc o1 size=8; t2 alloc o2 size=8; t1 resume; t2 free o2";
        assert_eq!(order(format!("{stop}; {rest}")), "(w)w");
        assert_eq!(order(format!("{stop}; {stop} nth=2; {rest}")), "(w+w)");
        assert_eq!(order(format!("{stop}; {rest}; t1 resume; t2 alloc o3 size=8")), "(w+w)w");
    }
}
