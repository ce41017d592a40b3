//! The C function that makes the calls. With threads, each line says whose it is and what it waits for.

use foldhash::HashMap;
use lmatrace::{DESTRUCTOR_ROUNDS, Event, Op, ThreadId};

use crate::calls::Statements;
use crate::failure::Failure;
use crate::pauses::Pause;
use crate::schedule::{self, Move};

pub struct Scenario {
    pub text: String,
    pub threads: usize,
    /// The calls that are stopped inside the allocator.
    pub pauses: Vec<Pause>,
}

fn joined(statements: &[String]) -> String {
    if statements.is_empty() { "NOTHING".into() } else { statements.join(", ") }
}

pub fn write(failure: &Failure<'_>, mut lines: Vec<(Event, Statements)>) -> Scenario {
    let mut numbers = HashMap::<ThreadId, ThreadId>::default();
    for (event, _) in &mut lines {
        let next = numbers.len() as ThreadId;
        event.thread = *numbers.entry(event.thread).or_insert(next);
        event.after = event.after.and_then(|source| numbers.get(&source).copied());
    }
    let (threads, events): (usize, Vec<_>) = (numbers.len().max(1), lines.iter().map(|line| line.0).collect());
    let moves = schedule::moves(&events, failure.trace.header.concurrency);
    let snapshots: Vec<_> = (0..events.len()).filter(|&index| events[index].op == Op::Snapshot).collect();
    let cycle = snapshots.last_chunk::<2>().copied().filter(|_| failure.finding.cycle_end.is_some());

    let (mut text, mut started) = (Vec::<String>::new(), vec![false; threads]);
    let mut start = |thread: ThreadId| {
        (thread != 0 && !std::mem::replace(&mut started[thread as usize], true)).then(|| format!("START({thread});"))
    };
    // For each thread that is paused, its place among the pauses.
    let (mut paused, mut pauses, mut steps) = (vec![None; threads], Vec::<Pause>::new(), 0);
    // Steps may overtake one that waits for a paused call, and then only the edges order them.
    let needs_edges = !failure.is_ordered() || moves.iter().any(|it| it.0 != Move::Whole);
    // The round of key destructors that each thread is in.
    let mut rounds = vec![0; threads];
    for (position, &(ref next, index)) in moves.iter().enumerate() {
        let (Event { thread, after, op, .. }, statements) = &lines[index];
        if cycle.is_some_and(|[_, end]| index == end) {
            text.push(
                if threads == 1 { "} while (needs_another_round());" } else { "} WHILE_ALL(needs_another_round());" }
                    .into(),
            );
            continue;
        }
        text.extend(start(*thread));
        let edge = after.filter(|_| needs_edges && matches!(next, Move::Whole | Move::Pause(_)));
        text.extend(edge.map(|source| format!("AFTER({thread}, {source});")));
        let all = statements.all();
        let (own, exits) = (*thread as usize, *op == Op::Detach && *thread != 0);
        let exit = |name| {
            let check = (!all.is_empty()).then(|| format!(" ON(0, {});", joined(&all)));
            Some(format!("{name}({thread});{}", check.unwrap_or_default()))
        };
        let line = match next {
            _ if threads == 1 => {
                (!all.is_empty() && matches!(next, Move::Whole | Move::Pause(_))).then(|| all.join(", ") + ";")
            }
            // No later destructor is left to end the pause.
            Move::Pause(_) if exits && rounds[own] == DESTRUCTOR_ROUNDS => None,
            Move::Pause(places) => {
                // The main thread starts the others, which it cannot do while it is paused.
                let is_resume = |later: &&(Move, usize)| (&later.0, later.1) == (&Move::Resume, index);
                let meanwhile = moves[position + 1..].iter().take_while(|later| *thread == 0 && !is_resume(later));
                text.extend(meanwhile.filter_map(|later| start(events[later.1].thread)));
                let number = *paused[own].insert(pauses.len());
                pauses.push(Pause { places: places.clone(), steps: vec![steps] });
                let call = joined(&[&statements.before[..], statements.call.as_slice()].concat());
                Some(match exits {
                    true => format!("PAUSED_EXIT({thread}, {number}, {});", rounds[own] + 1),
                    false => format!("PAUSED({thread}, {number}, {call});"),
                })
            }
            Move::Advance | Move::Resume if let Some(number) = paused[own] => {
                pauses[number].steps.push(steps);
                match next {
                    Move::Advance => Some(format!("ON({thread}, NOTHING);")),
                    _ if exits => exit("JOINED"),
                    _ => Some(format!("RESUMED({thread}, {});", joined(&statements.after))),
                }
            }
            Move::Advance => None,
            _ if exits => exit("EXIT"),
            _ if let Op::Destructor { round } = *op
                && *thread != 0
                && round > rounds[own] =>
            {
                rounds[own] = round;
                Some(format!("IN_DESTRUCTOR({thread}, {round});"))
            }
            _ if op.is_barrier() => Some(format!("BARRIER({thread}, {});", joined(&all))),
            _ => (!all.is_empty() || edge.is_some()).then(|| format!("ON({thread}, {});", joined(&all))),
        };
        steps += line.as_ref().map_or(0, |line| 1 + usize::from(exits && line.contains(" ON(0, ")));
        paused[own].take_if(|_| *next == Move::Resume);
        text.extend(line);
        text.extend(cycle.filter(|&[start, _]| index == start).map(|_| "do {".into()));
    }
    // The lab's last look at a block comes once every call has returned, and counts as part of the last event.
    let last_check = lines.last().and_then(|line| line.1.after.last()).filter(|it| it.starts_with("EXPECT(is_intact"));
    text.extend(last_check.filter(|_| threads > 1).map(|check| format!("BARRIER(0, {check});")));
    let body: String = text.iter().map(|line| format!("    {line}\n")).collect();
    let text = match threads {
        1 => format!("static void scenario(void) {{\n{body}}}\n"),
        _ => format!(
            "static void scenario(struct place at) {{\n    switch (at.label) {{ case 0:\n{body}    END;\n    }}\n}}\n"
        ),
    };
    Scenario { text, threads, pauses }
}
