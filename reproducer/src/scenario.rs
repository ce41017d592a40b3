//! The C function that makes the calls. With threads, each line says whose it is and what it waits for.

use foldhash::HashMap;
use lmatrace::{Event, Op, ThreadId};

use crate::calls::Statements;
use crate::failure::Failure;
use crate::schedule::{self, Move};

pub struct Scenario {
    pub text: String,
    pub threads: usize,
    /// How many calls are stopped inside the allocator.
    pub pauses: usize,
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
    // For each thread that is paused: its line, and how many steps had been taken by then.
    let (mut paused, mut pauses, mut steps) = (vec![(0, 0); threads], 0, 0);
    // The round of key destructors that each thread is in.
    let mut rounds = vec![0; threads];
    for (position, &(next, index)) in moves.iter().enumerate() {
        let (Event { thread, after, op, .. }, statements) = &lines[index];
        if cycle.is_some_and(|[_, end]| index == end) {
            text.push(
                if threads == 1 { "} while (needs_another_round());" } else { "} WHILE_ALL(needs_another_round());" }
                    .into(),
            );
            continue;
        }
        text.extend(start(*thread));
        let edge = after.filter(|_| !failure.is_ordered());
        text.extend(edge.map(|source| format!("AFTER({thread}, {source});")));
        let all = statements.all();
        let line = match next {
            _ if threads == 1 => (!all.is_empty() && next != Move::Resume).then(|| all.join(", ") + ";"),
            Move::Pause => {
                // The main thread starts the others, which it cannot do while it is paused.
                let meanwhile = moves[position + 1..].iter().take_while(|later| *thread == 0 && later.1 != index);
                text.extend(meanwhile.filter_map(|later| start(events[later.1].thread)));
                (paused[*thread as usize], pauses) = ((text.len(), steps + 1), pauses + 1);
                let call = joined(&[&statements.before[..], statements.call.as_slice()].concat());
                Some(format!("PAUSED({thread}, {}, OTHERS, {call});", pauses - 1))
            }
            Move::Resume => {
                let (line, steps_before): (usize, usize) = paused[*thread as usize];
                text[line] = text[line].replace("OTHERS", &(steps - steps_before).to_string());
                Some(format!("ON({thread}, {});", joined(&statements.after)))
            }
            Move::Whole if *op == Op::Detach && *thread != 0 => {
                let check = (!all.is_empty()).then(|| format!(" ON(0, {});", joined(&all)));
                Some(format!("EXIT({thread});{}", check.unwrap_or_default()))
            }
            Move::Whole
                if let Op::Destructor { round } = *op
                    && *thread != 0
                    && round > rounds[*thread as usize] =>
            {
                rounds[*thread as usize] = round;
                Some(format!("IN_DESTRUCTOR({thread}, {round});"))
            }
            Move::Whole if op.is_barrier() => Some(format!("BARRIER({thread}, {});", joined(&all))),
            Move::Whole => (!all.is_empty() || edge.is_some()).then(|| format!("ON({thread}, {});", joined(&all))),
        };
        steps += usize::from(line.is_some());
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
