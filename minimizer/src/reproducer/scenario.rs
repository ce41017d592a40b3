//! The C function that makes a trace's calls.

use foldhash::HashSet;
use lmatrace::{Concurrency, Entry, Event, Op, Trace};

use super::Symptom;
use super::schedule::{self, Move};

pub struct Scenario {
    pub text: String,
    pub threads: usize,
    pub pauses: usize,
    /// Whether it has a loop, which needs the harness for cycles.
    pub repeats: bool,
    pub settings: Vec<(&'static str, String)>,
}

/// The trace is renumbered, so its first thread is 0.
pub fn write(trace: &Trace, symptom: &Symptom) -> Scenario {
    let threads = trace.events.iter().map(|event| event.thread as usize + 1).max().unwrap_or(1);
    let is_ordered = matches!(trace.header.concurrency, Concurrency::Serial | Concurrency::Controlled);
    let moves =
        if threads > 1 { schedule::moves(trace) } else { trace.events.iter().copied().map(Move::Whole).collect() };
    let snapshots =
        (0..moves.len()).filter(|&index| matches!(moves[index], Move::Whole(Event { op: Op::Snapshot, .. })));
    let cycle = snapshots.collect::<Vec<_>>().last_chunk::<2>().copied().filter(|_| symptom.cycle_end.is_some());

    let (mut lines, mut started, mut batch) = (Vec::<String>::new(), HashSet::from_iter([0]), Vec::new());
    // Each pause's line, and how many steps had been taken by then.
    let (mut paused, mut pauses, mut steps) = (vec![(0, 0); threads], 0, 0);
    for (index, &next) in moves.iter().enumerate() {
        let (Move::Whole(event) | Move::Pause(event)) = next else {
            if let Move::Resume(thread) = next {
                let (line, steps_before): (usize, usize) = paused[thread as usize];
                lines[line] = lines[line].replace("OTHERS", &(steps - steps_before).to_string());
                lines.push(format!("RESUME({thread});"));
                steps += 1;
            }
            continue;
        };
        let thread = event.thread;
        if cycle.is_some_and(|[_, end]| index == end) {
            lines.push(match threads {
                1 => "} while (needs_another_round());".into(),
                _ => "BARRIER(0, (void)(last_round = needs_another_round() ? 0 : at.step)); } while (last_round != at.step);"
                    .into(),
            });
            continue;
        }
        if started.insert(thread) {
            lines.push(format!("START({thread});"));
        }
        if let Some(source) = event.after.filter(|_| !is_ordered) {
            lines.push(format!("AFTER({thread}, {source});"));
        }
        if matches!(next, Move::Pause(_)) && thread == 0 {
            // The main thread starts the others, which it cannot do while it is paused.
            let meanwhile = moves[index..].iter().take_while(|later| !matches!(later, Move::Resume(0)));
            let threads = meanwhile.filter_map(|later| {
                if let Move::Whole(event) | Move::Pause(event) = later { Some(event.thread) } else { None }
            });
            lines.extend(threads.filter(|&thread| started.insert(thread)).map(|thread| format!("START({thread});")));
        }
        let mut call = call(event.op);
        if let (Op::FreeBatch { object }, Move::Whole(_)) = (event.op, next) {
            batch.push(object.to_string());
            let goes_on = |next: &Move| matches!(next, Move::Whole(Event { thread: same, after: None, op: Op::FreeBatch { .. }, .. }) if *same == thread);
            if moves.get(index + 1).is_some_and(goes_on) {
                continue;
            }
            call =
                Some(format!("do_free_batch({}, (long[]){{{}}})", batch.len(), std::mem::take(&mut batch).join(", ")));
        }
        let line = match (next, call) {
            (_, call) if threads == 1 => call.map(|call| format!("{call};")),
            (Move::Pause(_), call) => {
                (paused[thread as usize], pauses) = ((lines.len(), steps + 1), pauses + 1);
                Some(format!("PAUSED({thread}, {}, OTHERS, {});", pauses - 1, call.as_deref().unwrap_or("NOTHING")))
            }
            _ if matches!(event.op, Op::Detach) && thread != 0 => Some(format!("EXIT({thread});")),
            (_, call) if event.op.is_barrier() => {
                Some(format!("BARRIER({thread}, {});", call.as_deref().unwrap_or("NOTHING")))
            }
            (_, None) if event.after.is_some() && !is_ordered => Some(format!("ON({thread}, NOTHING);")),
            (_, call) => call.map(|call| format!("ON({thread}, {call});")),
        };
        steps += usize::from(line.is_some());
        lines.extend(line);
        if cycle.is_some_and(|[start, _]| index == start) {
            lines.push("do {".into());
        }
    }
    if threads > 1 {
        lines.push("BARRIER(0, NOTHING);".into());
        // A thread that is still attached must not run its destructors.
        lines.push("while (at.self != 0) pause();".into());
    }
    if symptom.is_refusal {
        lines.push("expect_recovery();".into());
    }

    let body: String = lines.iter().map(|line| format!("    {line}\n")).collect();
    let text = match threads {
        1 => format!("static void scenario(void)\n{{\n{body}}}\n"),
        _ => format!("static void scenario(struct place at)\n{{\n    switch (at.self) {{ case 0:\n{body}    }}\n}}\n"),
    };
    let mut settings = cycle
        .zip(symptom.growth_allowed)
        .map(|([start, end], allowed)| cycle_settings(trace, end - start, allowed))
        .unwrap_or_default();
    settings.extend((pauses > 0).then(|| ("PAUSES", pauses.to_string())));
    Scenario { text, threads, pauses, repeats: cycle.is_some(), settings }
}

fn cycle_settings(trace: &Trace, events: usize, allowed: u64) -> Vec<(&'static str, String)> {
    let live: Vec<_> = trace.checked().flatten().map(|checked| (checked.event.op, checked.live_bytes)).collect();
    let peak = live.iter().map(|event| event.1).max().unwrap_or(0).max(1);
    let is_emptied = live.iter().rfind(|event| matches!(event.0, Op::Snapshot)).is_some_and(|event| event.1 == 0);
    vec![
        ("ALLOWANCE", allowed.saturating_add(peak.saturating_mul(8)).min(1 << 62).to_string()),
        ("FIRST_BURST", (4096 / events as u64).min(allowed / peak).max(2).to_string()),
        ("LAST_ROUND", ((1 << 27) / events).to_string()),
        ("HEAP_IS_EMPTIED", u8::from(is_emptied).to_string()),
    ]
}

fn number(value: u64) -> String {
    match u64::MAX - value {
        0 => "SIZE_MAX".into(),
        below @ ..0x10_0000 => format!("SIZE_MAX - {below}"),
        _ if value > u32::MAX.into() => format!("{value:#x}u"),
        _ => value.to_string(),
    }
}

fn call(op: Op) -> Option<String> {
    let object = op.object().unwrap_or(0);
    let constant = |name: &dyn std::fmt::Display| name.to_string().to_uppercase();
    Some(match op {
        Op::Alloc { size, align: 0, .. } | Op::Inherit { size, align: 0, .. } => {
            format!("do_malloc({object}, {})", number(size))
        }
        Op::Alloc { size, align, .. } | Op::Inherit { size, align, .. } if align.is_power_of_two() => {
            let via = match op {
                Op::Alloc { via: via @ (Entry::PosixMemalign | Entry::Memalign), .. } => via,
                _ => Entry::AlignedAlloc,
            };
            format!("do_aligned({object}, {}, {}, {})", constant(&via), number(align), number(size))
        }
        Op::Calloc { count, size, .. } => format!("do_calloc({object}, {}, {})", number(count), number(size)),
        Op::Realloc { size, .. } => format!("do_realloc({object}, {})", number(size)),
        Op::Free { .. } | Op::FreeBatch { .. } => format!("do_free({object})"),
        Op::Write { pattern, seed, .. } => {
            let name = ["RANDOM", "ZEROS", "ONES", "EVEN_BITS", "ODD_BITS", "WALKING_BIT"][pattern as usize];
            format!("do_write({object}, {name}, {seed})")
        }
        Op::ReadCheck { .. } | Op::Transfer { .. } => format!("do_check({object})"),
        Op::Checkpoint => "do_check_all()".into(),
        Op::YieldHint { micros: 0 } => "sched_yield()".into(),
        Op::YieldHint { micros } => format!("usleep({})", micros.min(100_000)),
        Op::Maintain => "notify(heap.maintain)".into(),
        Op::Fork => "do_fork()".into(),
        Op::Fault { site, nth, lasting } => format!("do_fault({}, {nth}, {})", constant(&site), u8::from(lasting)),
        Op::Limit { bytes } => format!("do_limit({})", number(bytes)),
        Op::Recover => "do_recover()".into(),
        _ => return None,
    })
}
