//! Writes a trace as one C file that a maintainer can run without the lab.
//!
//! The file has the settings, the parts of the harness that this trace needs, and the scenario at its end.

mod graph;
mod scenario;
mod schedule;

use std::collections::BTreeMap;
use std::fmt::Write;

use lmatrace::{Concurrency, Op, Profile, Trace};

/// What the program must know of the allocator and its contract.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    /// Used when the program is given none.
    pub library: String,
    /// C source that defines `static void bind_library(void)`, which fills `heap` by way of `own_symbol`.
    pub binding: String,
    /// Stands before the names of its functions.
    pub prefix: String,
    pub env: BTreeMap<String, String>,
    pub min_align: Option<u64>,
    pub realloc_keeps_alignment: bool,
    pub realloc_zero_keeps: bool,
    pub zero_size_unique: bool,
    /// For a collector: the full collections that garbage may take to go, or 0. Its binding defines `collector_table`.
    pub cycles: u32,
}

/// What the program must know of the failure.
#[derive(Clone, Debug, Default)]
pub struct Symptom {
    /// Opens the file.
    pub summary: String,
    /// It shows only in some runs.
    pub is_flaky: bool,
    /// It shows when the steady cycle that ends at this event is repeated.
    pub cycle_end: Option<u64>,
    /// It is the heap's growth over that cycle, beyond this many bytes, or its refusals.
    pub growth_allowed: Option<u64>,
    /// It is a refusal after the last `recover`.
    pub is_refusal: bool,
    /// Blocks were checked in full up to this many bytes.
    pub whole: u64,
}

/// A C string literal. Nothing in the text can end it or form a trigraph.
pub fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

/// The trace is valid and has one process.
pub fn source(trace: &Trace, subject: &Subject, symptom: &Symptom) -> String {
    let mut trace = trace.clone();
    symptom.cycle_end.into_iter().for_each(|end| trace.events.truncate(end as usize));
    trace.events.retain(|event| !event.op.is_process_wide());
    trace.renumber();
    let Harness { settings, parts, needs_luck } = if trace.header.profile == Profile::Collector {
        for_collector(&trace, subject)
    } else {
        for_allocator(&trace, subject, symptom)
    };
    let set_variable = |(name, value): (&String, &String)| format!("setenv({}, {}, 1); ", quoted(name), quoted(value));
    let common = [
        ("LIBRARY", quoted(&subject.library)),
        ("SET_ENVIRONMENT", subject.env.iter().map(set_variable).collect()),
        ("OBJECTS", trace.events.iter().filter_map(|event| event.op.object()).max().unwrap_or(0).to_string()),
        ("PATIENCE", "10".into()),
        ("NEEDS_LUCK", u8::from(needs_luck || symptom.is_flaky).to_string()),
    ];

    // A line comment ends only at a line break, unless a backslash or its trigraph comes before that.
    let mut text: String = symptom
        .summary
        .lines()
        .map(|line| format!("// {}\n", line.replace(['\\', '?', '\r'], " ").trim_end()))
        .collect();
    text += "//\n//     cc FILE -o repro -pthread -ldl && ./repro [LIBRARY]\n//\n";
    text += "// It exits with 0 on a sound library, and with 2 if it cannot test. The calls are at the end of this file.\n\n";
    for (name, value) in common.into_iter().chain(settings) {
        writeln!(text, "{}", format!("#define {name} {value}").trim_end()).expect("a string takes any text");
    }
    [include_str!("library.c"), &subject.binding]
        .into_iter()
        .chain(parts.iter().map(String::as_str))
        .fold(text, |text, part| text + "\n" + part)
}

/// What follows the binding. One of its parts defines `bind_candidate` and `run_scenario` for `main.c`.
struct Harness {
    settings: Vec<(&'static str, String)>,
    parts: Vec<String>,
    needs_luck: bool,
}

fn for_collector(trace: &Trace, subject: &Subject) -> Harness {
    let threads = trace.events.iter().map(|event| event.thread + 1).max().unwrap_or(1);
    let parts = [include_str!("graph.c"), include_str!("mutator.c"), include_str!("main.c"), &graph::table(trace)];
    let settings = vec![("THREADS", threads.to_string()), ("CYCLES", subject.cycles.to_string())];
    Harness { settings, parts: parts.map(str::to_owned).into(), needs_luck: false }
}

fn for_allocator(trace: &Trace, subject: &Subject, symptom: &Symptom) -> Harness {
    let has = |is_wanted: fn(&Op) -> bool| trace.events.iter().any(|event| is_wanted(&event.op));
    let scenario = scenario::write(trace, symptom);
    let in_order = matches!(trace.header.concurrency, Concurrency::Serial | Concurrency::Controlled);
    let needs_luck = scenario.pauses > 0 || (scenario.threads > 1 && !in_order);

    let run = if scenario.threads > 1 { "jitter(), scenario((struct place){0})" } else { "scenario()" };
    let mut settings = vec![
        ("HAS_FAULTS", u8::from(has(Op::injects)).to_string()),
        ("PREFIX", quoted(&subject.prefix)),
        ("MIN_ALIGN", subject.min_align.unwrap_or(0).to_string()),
        ("REALLOC_KEEPS_ALIGNMENT", u8::from(subject.realloc_keeps_alignment).to_string()),
        ("REALLOC_ZERO_KEEPS", u8::from(subject.realloc_zero_keeps).to_string()),
        ("ZERO_SIZE_UNIQUE", u8::from(subject.zero_size_unique).to_string()),
        ("SEED", format!("{}u", trace.header.seed)),
        ("WHOLE", format!("{}u", symptom.whole.max(4096))),
        ("RUN_SCENARIO", run.into()),
    ];
    if scenario.threads > 1 {
        settings.extend([("THREADS", scenario.threads.to_string()), ("IN_ORDER", u8::from(in_order).to_string())]);
    }
    settings.extend(scenario.settings);

    let has_faults = has(|op| op.injects() || matches!(op, Op::Recover));
    let watches_growth = scenario.repeats && symptom.growth_allowed.is_some();
    let parts = [
        (true, include_str!("checks.c")),
        (has(|op| matches!(op, Op::Fork)), include_str!("fork.c")),
        (has_faults || watches_growth, include_str!("imports.c")),
        (has_faults, include_str!("faults.c")),
        (watches_growth, include_str!("cycle.c")),
        (scenario.repeats && !watches_growth, include_str!("rounds.c")),
        (scenario.threads > 1, include_str!("threads.c")),
        (scenario.threads <= 1, "static void scenario(void);\n"),
        (scenario.pauses > 0, include_str!("stepping.c")),
        (true, include_str!("calls.c")),
        (true, include_str!("main.c")),
        (true, &scenario.text),
    ];
    Harness { settings, parts: parts.into_iter().filter(|part| part.0).map(|part| part.1.into()).collect(), needs_luck }
}
