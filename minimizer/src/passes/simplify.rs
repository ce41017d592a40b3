//! Passes that keep the calls and make each one plainer.

use lmatrace::{At, Call, Entry, Event, Location, Op, Trace, Verb};

use super::merge::SHORT;
use crate::Problem;
use crate::edit::{distinct, resize, unnamed};

/// Ways to make an event plainer. Each leaves other kinds of event alone.
const PLAINER: [fn(&mut Event); 8] = [
    |event| {
        if let Op::Call(call) = event.op {
            event.op = unnamed(call).unwrap_or(event.op);
        }
    },
    |event| match &mut event.op {
        Op::Call(call) if call.verb.requests() => (call.count, call.size) = (1, call.bytes()),
        _ => {}
    },
    |event| {
        if let (Some(size), true) = (event.op.size(), event.op.creates()) {
            let (object, failed) = (event.op.object().unwrap_or(0), event.op.failed());
            event.op = Op::Alloc { object, size, align: 0, via: Entry::Malloc, failed };
        }
    },
    |event| match &mut event.op {
        Op::Alloc { align, via, .. } => *via = Entry::usual_for(*align),
        Op::Calloc { count, size, .. } => (*count, *size) = (1, count.saturating_mul(*size)),
        _ => {}
    },
    |event| {
        if let Op::FreeBatch { object } = event.op {
            event.op = Op::free(object);
        }
    },
    |event| {
        if let Op::Realloc { object, from_null: false, .. } | Op::Call(Call { verb: Verb::Realloc, object, .. }) =
            event.op
        {
            event.op = Op::free(object);
        }
    },
    |event| match &mut event.op {
        Op::Fault { lasting, .. } => *lasting = false,
        Op::Write { seed, .. } => *seed = 0,
        Op::Destructor { round } => *round = round.saturating_sub(1).max(1),
        _ => {}
    },
    |event| event.after = None,
];

/// Tries each simplification on all events at once.
pub fn all_calls(problem: &mut Problem<'_>) {
    problem.attempt(|trace| trace.header.seed = 0);
    problem.each_of(&PLAINER, |trace, plainer| trace.events.iter_mut().for_each(plainer));
}

pub fn each_call(problem: &mut Problem<'_>) {
    if problem.best().events.len() <= SHORT {
        let choices: Vec<_> =
            (0..problem.best().events.len()).rev().flat_map(|index| PLAINER.map(|plainer| (index, plainer))).collect();
        problem.each_of(&choices, |trace, (index, plainer)| trace.events.get_mut(*index).into_iter().for_each(plainer));
    }
}

/// Returns smaller or rounder numbers to try, the smallest kinds first.
fn simpler(number: u64) -> Vec<u64> {
    let top = number.checked_ilog2().unwrap_or(0);
    let powers = [0, 3, 4, top / 2, top.saturating_sub(2), top.saturating_sub(1), top].map(|shift| 1 << shift);
    let rounded = (1..top.min(12)).map(|kept| number >> (top - kept) << (top - kept));
    let above_power = [(1 << top) + 1, number / 2];
    distinct(powers.into_iter().chain(above_power).chain(rounded).filter(|&simpler| simpler < number))
}

/// Changes all requests of one size together, since blocks often matter by sharing a class.
pub fn shared_sizes(problem: &mut Problem<'_>) {
    const MOST_SIZES: usize = 24;
    let sizes = |problem: &Problem<'_>| distinct(problem.best().ops().filter_map(|op| op.size()));
    let uniform: Vec<_> = sizes(problem).into_iter().take(MOST_SIZES).collect();
    problem.first_of(&uniform, |trace, &size| resize(trace, |_| size));
    while problem.attempt(|trace| resize(trace, |size| size.div_ceil(2))) {}
    for mut old in sizes(problem).into_iter().take(MOST_SIZES) {
        while let Some(index) =
            problem.first_of(&simpler(old), |trace, &new| resize(trace, |size| if size == old { new } else { size }))
        {
            old = simpler(old)[index];
        }
    }
}

/// Sizes, alignments, delays, and the numbers in faults and preemptions, one at a time.
pub fn numbers(problem: &mut Problem<'_>) {
    const SHORT_ENOUGH: usize = 80;
    if problem.best().events.len() > SHORT_ENOUGH || problem.is_flaky() {
        return;
    }
    for index in 0..problem.best().events.len() {
        for field in 0..2 {
            while let Some(number) =
                problem.best().events.get(index).and_then(|event| with_number(&mut { event.op }, field, None))
            {
                let replace =
                    |trace: &mut Trace, &new: &u64| _ = with_number(&mut trace.events[index].op, field, Some(new));
                if problem.first_of(&simpler(number), replace).is_none() {
                    break;
                }
            }
        }
    }
}

/// Gives an event's first or second number, and replaces it with `new`.
fn with_number(op: &mut Op, field: usize, new: Option<u64>) -> Option<u64> {
    match (op, field) {
        (Op::Call(call), 0) => {
            let old = call.align()?;
            *call = call.aligned_to(new.unwrap_or(old));
            Some(old)
        }
        (Op::Call(call), 1) if call.verb.has_size() => {
            let old = call.size;
            call.size = new.unwrap_or(old);
            Some(old)
        }
        (
            Op::Alloc { align: number, failed: false, .. }
            | Op::Calloc { count: number, .. }
            | Op::Limit { bytes: number },
            0,
        )
        | (Op::Alloc { size: number, .. } | Op::Calloc { size: number, .. } | Op::Realloc { size: number, .. }, 1) => {
            Some(std::mem::replace(number, new.unwrap_or(*number)))
        }
        (
            Op::YieldHint { micros: number }
            | Op::Idle { millis: number }
            | Op::Fault { nth: number, .. }
            | Op::Preempt { events: number, .. },
            0,
        )
        | (Op::Preempt { at: At::Location(Location { nth: number, .. }), .. }, 1) => {
            Some(std::mem::replace(number, new.map_or(*number, |new| new.max(1) as u32)).into())
        }
        _ => None,
    }
}
