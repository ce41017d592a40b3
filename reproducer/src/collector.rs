//! The statements for a collector: the calls that changed its heap, and those that lead to the failed assertion.

use foldhash::HashSet;
use lma_oracle::graph::LoggedCall;
use lmatrace::graph::GraphOp;
use lmatrace::{Concurrency, Event, Op};

use crate::calls::Statements;
use crate::failure::Failure;
use crate::template::{self, Definition, define};

/// Also gives the variables that hold the results.
pub fn events(failure: &Failure<'_>) -> (Vec<(Event, Statements)>, Vec<Definition>) {
    let check = failure.finding.assertion.as_ref().map(|assertion| format!("EXPECT({assertion})"));
    let mut used: HashSet<_> = check.iter().flat_map(|check| template::words(check)).collect();
    let mut lines = Vec::new();
    let mut variables = Vec::new();
    // A runtime that collects in the middle of a call also marks the references that it has handed out.
    let is_unusual = |op: GraphOp| op.way() != 0 || matches!(op, GraphOp::Refuse { .. } | GraphOp::Tune { .. });
    let schedule = failure.trace.header.schedule();
    let do_loads_matter = schedule != Concurrency::Jittered
        && failure.trace.ops().any(|op| matches!(op, Op::Graph(op) if is_unusual(op)));
    for call @ LoggedCall { result, text, only_reads, .. } in failure.collector_calls.iter().rev() {
        let result = result.as_ref().filter(|result| used.contains(&result[..]));
        // Without an assertion, the last call is the one that did not return.
        if !only_reads
            || do_loads_matter && !text.starts_with("view(")
            || result.is_some()
            || lines.is_empty() && check.is_none()
        {
            used.extend(template::words(text));
            lines.push((call, result.map_or(text.clone(), |result| format!("{result} = {text}"))));
            variables.extend(result.map(|result| define(result, format!("static {} {result};", type_of(result)))));
        }
    }
    variables.reverse();
    lines.reverse();
    if schedule != Concurrency::Serial {
        // The lab read the heap for its check while no other mutator was inside an event.
        let reads = lines.iter().rev().take_while(|(call, _)| call.only_reads).count();
        let reads = lines.split_off(lines.len() - reads).into_iter().map(|(_, text)| text);
        let check: Vec<_> = reads.chain(check).collect();
        return (by_event(failure, &lines, (!check.is_empty()).then(|| check.join(", "))), variables);
    }
    let last_thread = failure.collector_calls.last().map_or(0, |call| call.thread);
    let lines =
        lines.into_iter().map(|(call, text)| (call.thread, text)).chain(check.map(|check| (last_thread, check)));
    (lines.map(|(thread, text)| (Event::new(thread, Op::Maintain), Statements::of(text))).collect(), variables)
}

/// Keeps the trace's own events, so that the calls of one are paused where it is preempted. The check comes once all
/// have returned.
fn by_event(failure: &Failure<'_>, lines: &[(&LoggedCall, String)], check: Option<String>) -> Vec<(Event, Statements)> {
    let event_of = |call: &LoggedCall| {
        let mut own = failure.collector_calls.iter().filter(|it| it.thread == call.thread).map(|it| it.event);
        if call.event == 0 { own.find(|&event| event != 0) } else { Some(call.event) }
    };
    let has_own_threads = lines.iter().any(|(call, _)| call.text == LoggedCall::OWN_THREADS);
    let all = &failure.trace.events;
    let is_paused = |number: u64| {
        let previous = all[..number as usize - 1].iter().rfind(|it| it.thread == all[number as usize - 1].thread);
        all.iter().any(|it| it.thread != all[0].thread)
            && previous.is_some_and(|it| matches!(it.op, Op::Preempt { .. }))
    };
    let statements = |number| {
        let mut texts: Vec<_> =
            lines.iter().filter(|(call, _)| event_of(call) == Some(number)).map(|it| &it.1[..]).collect();
        if has_own_threads && is_paused(number) && !texts.is_empty() {
            texts.insert(0, "share_pause()");
        }
        if texts.is_empty() { Statements::default() } else { Statements::of(texts.join(", ")) }
    };
    // A thread detaches itself by a call of its own, and then stays.
    let staying = |event: Event| if event.op == Op::Detach { Event { op: Op::Maintain, ..event } } else { event };
    let events = failure.trace.events.iter().zip(1..).map(|(&event, number)| (staying(event), statements(number)));
    let main = failure.trace.events.first().map_or(0, |first| first.thread);
    events.chain(check.map(|check| (Event::new(main, Op::Barrier), Statements::of(check)))).collect()
}

fn type_of(variable: &str) -> &'static str {
    match variable.as_bytes()[0] {
        b'v' => "struct lma_view",
        b's' => "int",
        _ => "lma_ref",
    }
}
