//! The statements for a collector: the calls that changed its heap, and those that lead to the failed assertion.

use foldhash::HashSet;
use lma_oracle::graph::LoggedCall;
use lmatrace::graph::GraphOp;
use lmatrace::{Event, Op};

use crate::calls::Statements;
use crate::failure::Failure;
use crate::template::{self, Definition, define};

/// Also gives the variables that hold the results.
pub fn events(failure: &Failure<'_>) -> (Vec<(Event, Statements)>, Vec<Definition>) {
    let check = failure.finding.assertion.as_ref().map(|assertion| format!("EXPECT({assertion})"));
    let mut used: HashSet<_> = check.iter().flat_map(|check| template::words(check)).collect();
    let last_thread = failure.collector_calls.last().map_or(0, |call| call.thread);
    let mut lines: Vec<_> = check.iter().map(|check| (last_thread, check.clone())).collect();
    let mut variables = Vec::new();
    // A runtime that collects in the middle of a call also marks the references that it has handed out.
    let is_unusual = |op: GraphOp| op.way() != 0 || matches!(op, GraphOp::Refuse { .. } | GraphOp::Tune { .. });
    let do_loads_matter = failure.trace.ops().any(|op| matches!(op, Op::Graph(op) if is_unusual(op)));
    for LoggedCall { thread, result, text, only_reads } in failure.collector_calls.iter().rev() {
        let result = result.as_ref().filter(|result| used.contains(&result[..]));
        // Without an assertion, the last call is the one that did not return.
        if !only_reads || do_loads_matter && !text.starts_with("view(") || result.is_some() || lines.is_empty() {
            used.extend(template::words(text));
            lines.push((*thread, result.map_or(text.clone(), |result| format!("{result} = {text}"))));
            variables.extend(result.map(|result| define(result, format!("static {} {result};", type_of(result)))));
        }
    }
    variables.reverse();
    let lines = lines.into_iter().rev().map(|(thread, text)| (Event::new(thread, Op::Maintain), Statements::of(text)));
    (lines.collect(), variables)
}

fn type_of(variable: &str) -> &'static str {
    match variable.as_bytes()[0] {
        b'v' => "struct lma_view",
        b's' => "int",
        _ => "lma_ref",
    }
}
