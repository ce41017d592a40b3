//! Puts a Rust test together, for an allocator that `lma_port::export!` has exported.

use std::collections::BTreeMap;

use lma_oracle::Kind;
use lmatrace::{Concurrency, Event, Op, ThreadId};

use crate::calls::{Calls, Language, Statements};
use crate::failure::Failure;
use crate::template::{define, definitions, needed_by};

/// `None` for another kind of candidate, and for a failure that takes more than calls, such as a fault or a fork.
pub fn rust_test(failure: &Failure<'_>) -> Option<String> {
    let Failure { candidate, trace, finding, .. } = failure;
    let needs_c = |op: Op| {
        let is_of_lifetime = matches!(op, Op::Idle { .. } | Op::Destructor { .. } | Op::Unload);
        op.injects() || is_of_lifetime || matches!(op, Op::Fork | Op::Recover | Op::Abuse { .. } | Op::Call(_))
    };
    let allocator = candidate.rust_static().filter(|_| !trace.events.iter().any(|event| needs_c(event.op)))?;
    let mut calls = Calls::new(failure, Language::Rust);
    let mut lines = calls.events();
    let is_threaded = lines.iter().any(|line| line.0.thread != lines[0].0.thread);
    let cycle_start =
        finding.cycle_end.and_then(|_| lines.iter().rev().skip(1).position(|line| line.0.op == Op::Snapshot));
    let cycle = lines.split_off(cycle_start.map_or(lines.len(), |from_end| lines.len() - 1 - from_end));
    if is_threaded && !cycle.is_empty() || finding.kind == Kind::Detector || !trace.header.env.is_empty() {
        return None;
    }
    let in_turn = |lines: &[(Event, Statements)], indent: &str| -> String {
        lines.iter().flat_map(|line| line.1.all()).map(|line| format!("{indent}{};\n", declared(&line))).collect()
    };
    let mut body =
        if is_threaded { side_by_side(failure, &lines, &calls.free_the_rest()) } else { in_turn(&lines, "    ") };
    let round = in_turn(&cycle, "        ");
    body += &match finding.rounds.zip(finding.assertion.as_ref()) {
        Some(([warm_up, rounds], assertion)) => {
            format!(
                "    let growth = growth_between({warm_up}, {rounds}, || {{\n{round}    }});\n    assert!({assertion});\n"
            )
        }
        None if cycle.is_empty() => String::new(),
        None => format!("    repeat_for(3, || {{\n{round}    }});\n"),
    };
    let program = format!("#[test]\nfn {}() {{\n{body}}}\n", finding.kind);
    let settings = [
        define("OBJECTS", format!("const OBJECTS: usize = {};", calls.objects + 1)),
        define("STEPS", format!("const STEPS: usize = {};", lines.len())),
        define(
            "WHOLE",
            format!("const WHOLE: usize = {};", finding.first_differing_byte.map_or(0, |byte| byte + 1).max(256 << 10)),
        ),
    ];
    let template = include_str!("../templates/test.rs.txt").replace("$ALLOCATOR", &allocator);
    let all: Vec<_> = settings.into_iter().chain(definitions(&template)).collect();
    let setting = match candidate.sources.as_ref().and_then(|sources| sources.export()) {
        Some(code) => {
            let code = code.replace(&format!("lma_port::export!({allocator});"), "");
            format!("// Save this as tests/repro.rs, and run `cargo test --test repro`.\n{}", code.trim())
        }
        None => "// Save this as repro.rs, add `#[cfg(test)] mod repro;` beside `export!`, and run `cargo test`.\n\
                 use super::*;"
            .into(),
    };
    Some(format!("{}//\n{setting}\n{}\n{program}", failure.summary(), needed_by(&program, &all)))
}

fn declared(statement: &str) -> String {
    if statement.starts_with("block = ") { format!("let {statement}") } else { statement.into() }
}

/// Each thread's steps, with the steps of other threads that they wait for.
fn side_by_side(failure: &Failure<'_>, lines: &[(Event, Statements)], clean_up: &[String]) -> String {
    let (mut threads, mut latest) = (BTreeMap::<ThreadId, String>::new(), BTreeMap::new());
    let mut barrier = None;
    for (step, (event, statements)) in lines.iter().enumerate() {
        let waits: Vec<usize> = match event.after {
            _ if event.op.is_barrier() || failure.trace.header.concurrency == Concurrency::Serial => {
                latest.values().copied().collect()
            }
            source => source.and_then(|source| latest.get(&source).copied()).into_iter().chain(barrier).collect(),
        };
        let body: String = statements.all().iter().map(|line| format!(" {};", declared(line))).collect();
        *threads.entry(event.thread).or_default() +=
            &format!("            step({step}, &{waits:?}, || {{{body} }});\n");
        latest.insert(event.thread, step);
        barrier = event.op.is_barrier().then_some(step).or(barrier);
    }
    let threads: String = threads.values().map(|steps| format!("        || {{\n{steps}        }},\n")).collect();
    format!("    side_by_side(&[\n{threads}    ], || {{ {} }});\n", clean_up.join(" "))
}
