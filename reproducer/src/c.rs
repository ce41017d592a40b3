//! Puts a C program together: the scenario, `main`, and the definitions that they use.

use lma_candidate::{Arg, DefaultHeap, Role, Value, c_string};
use lma_oracle::{Kind, growth, release};
use lmatrace::{Op, Verb};

use crate::calls::{self, Calls, Language};
use crate::failure::Failure;
use crate::template::{Definition, define, definitions, needed_by, words};
use crate::{collector, pauses, scenario};

/// Larger blocks are filled in samples.
const WHOLE: u64 = 256 << 10;

fn setting(name: &str, value: impl std::fmt::Display) -> Definition {
    define(name.split('(').next().unwrap_or(name), format!("#define {name} {value}"))
}

pub fn c_program(failure: &Failure<'_>) -> String {
    let Failure { candidate, trace, finding, .. } = failure;
    let mut calls = Calls::new(failure, Language::C);
    let (lines, variables) = match candidate.contract.collector {
        Some(_) => collector::events(failure),
        None => (calls.events(), Vec::new()),
    };
    let scenario = scenario::write(failure, lines);
    let objects = match candidate.contract.collector {
        Some(_) => trace.events.iter().filter_map(|event| event.op.object()).max().unwrap_or(0),
        None => calls.objects as u64,
    };
    let mut all: Vec<_> = definitions(include_str!("../templates/basics.c")).collect();
    all.extend([
        setting("OBJECTS", objects),
        setting("THREADS", scenario.threads),
        setting("IN_ORDER", u8::from(failure.is_ordered())),
    ]);
    all.extend(pauses::definitions(&scenario.pauses, failure.library));
    all.extend(allocator_settings(failure, &calls));
    let cycle = match finding.rounds.zip(finding.assertion.as_ref()) {
        Some(([warm_up, rounds], assertion)) => {
            let ticking_bytes = trace.ops().filter_map(growth::ticking_bytes(trace.ops())).max().unwrap_or(0);
            all.extend([
                setting("WARM_UP", warm_up),
                setting("ROUNDS", rounds),
                setting("TICKING_BLOCKS", growth::TICKING_BLOCKS),
                setting("TICKING_BYTES", ticking_bytes),
                setting("IS_BOUNDED(growth)", format!("({assertion})")),
            ]);
            // A leak of records is the only one with a place.
            finding
                .signature
                .place
                .as_ref()
                .map_or(include_str!("../templates/leak.c"), |_| include_str!("../templates/records.c"))
        }
        None => include_str!("../templates/cycle.c"),
    };
    let templates = match candidate.contract.collector {
        Some(_) => &[include_str!("../templates/collector.c")][..],
        None => &[
            include_str!("../templates/blocks.c"),
            include_str!("../templates/regions.c"),
            include_str!("../templates/faults.c"),
            include_str!("../templates/clock.c"),
            include_str!("../templates/lifetime.c"),
            cycle,
        ],
    };
    let threads = [
        include_str!("../templates/threads.c"),
        include_str!("../templates/breakpoints.c"),
        include_str!("../templates/pauses.c"),
        include_str!("../templates/own_threads.c"),
    ];
    all.extend(templates.iter().copied().chain(threads).flat_map(definitions).chain(variables));

    let has_pauses = !scenario.pauses.is_empty();
    let needs_luck = failure.is_flaky || has_pauses || scenario.threads > 1 && !failure.is_ordered();
    let mut start = calls.start();
    start.extend(has_pauses.then(|| "plan_round(round)".into()));
    start.extend(candidate.contract.collector.iter().map(|_| "open_collector()".into()));
    start.push(if scenario.threads > 1 { "jitter(), scenario((struct place){0})" } else { "scenario()" }.into());
    let calls_made = format!("{}{}", scenario.text, start.join(";"));
    let used = needed_by(&calls_made, &all);
    let main = main_function(failure, &[bindings(failure, &used), start].concat(), needs_luck, has_pauses);
    let program = format!("{}\n{main}", scenario.text);
    format!(
        "{}//     cc FILE -o repro -pthread -ldl && ./repro [LIBRARY]\n\
         // It exits with 0 on a sound library, and with 2 if it cannot test.\n#define _GNU_SOURCE\n{}{}\n{program}",
        failure.summary(),
        candidate.adapter_in_c().unwrap_or_default(),
        needed_by(&program, &all)
    )
}

/// The candidate's functions, and the macros through which the templates call them.
fn allocator_settings(failure: &Failure<'_>, calls: &Calls<'_>) -> Vec<Definition> {
    let Failure { candidate, trace, finding, .. } = failure;
    let mut all: Vec<_> = calls::callees(failure)
        .map(|(name, _, function)| define(&name, format!("static {};", function.type_in_c(&format!("(*{name})")))))
        .collect();
    all.sort_by(|first, second| first.names.cmp(&second.names));
    all.dedup_by(|first, second| first.names == second.names);
    let named = || trace.ops().filter_map(|op| if let Op::Call(call) = op { Some(call) } else { None });
    let is_own = candidate.description.default_heap() == DefaultHeap::OfThread;
    all.extend([
        define("default_heap", format!("{}void *default_heap;", if is_own { "__thread " } else { "" })),
        define("heaps", format!("void *heaps[{}];", named().map(|call| u32::from(call.heap)).max().unwrap_or(0) + 1)),
        define("marks", format!("void *marks[{}];", calls.marks + 1)),
        setting("REGIONS", named().filter(|call| call.verb == Verb::Extend).count() + 1),
    ]);
    let is_ever_exact = named().next().is_some()
        || candidate.interface.get(Role::UsableSize).is_some_and(|it| it.args.len() > 1 || !it.conditions.is_empty());
    let usable = if is_ever_exact { "(is_exact ? 0 : usable_size(block))" } else { "usable_size(block)" };
    let sequence =
        |calls: Vec<String>| format!("({})", if calls.is_empty() { "(void)0".into() } else { calls.join(", ") });
    let argument = |value| match value {
        Value::Size | Value::OldSize => "size".into(),
        Value::Align | Value::OldAlign => candidate.contract.natural_align(8).to_string(),
        Value::Count => "count".into(),
        _ => "block".into(),
    };
    let call = |name, role, otherwise: &str| {
        setting(name, format!("({})", calls.call(role, argument).unwrap_or(otherwise.into())))
    };
    let whole = match finding.kind {
        Kind::MemoryKept => release::touched_bytes(&candidate.contract, trace),
        _ => finding.first_differing_byte.map_or(0, |byte| byte + 1).max(WHOLE),
    };
    let next = match finding.kind {
        Kind::Leak => {
            format!("(at + 4096 < size && at >= {WHOLE} ? at * 2 < size - 1 ? at * 2 : size - 1 : at + 4096)")
        }
        _ if trace.events.iter().all(|event| event.op.size() <= Some(whole) || event.op.failed()) => "(at + 1)".into(),
        // The same samples as a replay's, since a damaged allocator may read them: 64 bytes at each sixteenth of a doubling.
        _ => {
            let mask = "(~0ul >> (__builtin_clzl(at) + 5))";
            let sample = format!("(at | {mask}) + 4096 < size ? (at | {mask}) + 1 : size - 4096");
            format!("(at < {whole} || (at & {mask}) < 63 || at + 4096 >= size ? at + 1 : {sample})")
        }
    };
    all.extend([
        // A detector may have been told that the bytes behind a request are out of bounds.
        call("usable_size(block)", Role::UsableSize, "0"),
        setting("USABLE(block)", if candidate.detector.is_some() { "0" } else { usable }),
        call("ALLOCATE(size)", Role::Malloc, "NULL"),
        call("RELEASE(block, size)", Role::Free, "(void)0"),
        call("RELEASE_ALL(block, count)", Role::FreeBatch, "(void)0"),
        call("MAINTAIN", Role::Maintain, "(void)0"),
        setting("THREAD_INIT", sequence(calls.thread_init())),
        setting("THREAD_DONE", sequence(calls.thread_done())),
        setting("LARGEST", candidate.contract.max_size.unwrap_or(u64::MAX).min(4 << 20)),
        setting("IS_ZERO_SIZE_UNIQUE", u8::from(candidate.contract.zero_size_unique)),
        setting("NEXT(at, size)", next),
    ]);
    all
}

/// Finds each function that the definitions in `used` declare.
fn bindings(failure: &Failure<'_>, used: &str) -> Vec<String> {
    let find = |name: &str, slot: Option<usize>| {
        // The same program can then be tried on an allocator with the standard names.
        let plain = name.strip_prefix(&failure.candidate.prefix).filter(|plain| *plain != name);
        let symbol = [name]
            .into_iter()
            .chain(plain)
            .map(|name| format!("find({})", c_string(name)))
            .collect::<Vec<_>>()
            .join(" ?: ");
        slot.map_or(symbol.clone(), |slot| format!("word({symbol}, {slot})"))
    };
    let mut lines = Vec::new();
    for (name, is_optional, function) in
        calls::callees(failure).filter(|callee| words(used).any(|word| word == callee.0))
    {
        let binding = format!("{name} = {}", find(&function.name, function.slot));
        lines.push(if is_optional { binding } else { format!("NEED({binding})") });
        let words = function
            .args
            .iter()
            .filter_map(|arg| if let Arg::Word { table, slot } = arg { Some((table, *slot)) } else { None });
        lines.extend(words.map(|(table, slot)| format!("context = {}", find(table, Some(slot)))));
    }
    lines.sort();
    lines.dedup();
    lines
}

fn main_function(failure: &Failure<'_>, body: &[String], needs_luck: bool, has_pauses: bool) -> String {
    let Failure { candidate, trace, finding, .. } = failure;
    let detector = candidate.detector.as_ref().filter(|_| finding.kind == Kind::Detector);
    let command = detector.map(|detector| detector.command("PROGRAM".into(), None));
    let text = |it: &std::ffi::OsStr| c_string(&it.to_string_lossy());
    let mut settings: Vec<_> =
        candidate.env.iter().chain(&trace.header.env).map(|(name, value)| (c_string(name), c_string(value))).collect();
    settings.extend(
        command.iter().flat_map(|it| it.get_envs()).filter_map(|(name, value)| Some((text(name), text(value?)))),
    );
    let mut set_up: Vec<_> = settings.iter().map(|(name, value)| format!("setenv({name}, {value}, 1)")).collect();
    // A library that is preloaded stays loaded.
    set_up.extend((finding.needs_preload && trace.ops().all(|op| op != Op::Unload)).then(|| "preload(path)".into()));
    let (mut flags, mut body) = ("RTLD_NOW | RTLD_DEEPBIND", body.to_vec());
    set_up.push(match command.as_ref().filter(|command| command.get_program() != "PROGRAM") {
        Some(command) => {
            let words = [command.get_program()].into_iter().chain(command.get_args()).map(text).collect::<Vec<_>>();
            format!("NEED(!execlp({}, {}, path, NULL))", words[0], words.join(", ").replace("\"PROGRAM\"", "argv[0]"))
        }
        None => {
            if let Some(detector) = detector {
                flags = "RTLD_NOW";
                body.insert(0, format!("NEED(calls_into(\"__{}_\"))", detector.tool));
            }
            "execv(\"/proc/self/exe\", argv)".into()
        }
    });
    let is_misuse = trace.events.iter().any(|event| matches!(event.op, Op::Abuse { .. }));
    let has_failed = match &candidate.contract.dies_by[..] {
        // A breakpoint ends the process if its thread blocks signals.
        _ if has_pauses && !is_misuse => "ending != 77 << 8 && WTERMSIG(ending) != SIGTRAP".into(),
        _ if !is_misuse => "ending != 77 << 8".into(),
        _ if finding.kind == Kind::UndetectedMisuse => "ending == 77 << 8 || ending == 2 << 8".into(),
        signal if signal.starts_with("SIG") => format!("WTERMSIG(ending) != {signal}"),
        _ => "WIFSIGNALED(ending) || ending == 77 << 8 || ending == 2 << 8".into(),
    };
    let lines = |lines: &[String], depth: usize| lines.join(&format!(";\n{}", "    ".repeat(depth))) + ";";
    let values = [
        ("LIBRARY", c_string(&failure.library.to_string_lossy())),
        ("SET_UP", lines(&set_up, 2)),
        ("GOES_ON", if needs_luck { "time(NULL) < start + 10" } else { "round < 50 && time(NULL) < start + 2" }.into()),
        ("PATIENCE", (10 + trace.events.len() / 10_000).to_string()),
        ("FLAGS", flags.into()),
        ("BODY", lines(&body, 3)),
        ("HAS_FAILED", has_failed),
    ];
    // In one pass, so that a path or a setting is never taken for a placeholder.
    let fill = |part: &str| values.iter().find(|value| value.0 == part).map_or(part.into(), |value| value.1.clone());
    include_str!("../templates/main.c").split('$').map(fill).collect()
}
