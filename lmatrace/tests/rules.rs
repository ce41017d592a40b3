//! What the validator accepts and refuses.

use lmatrace::*;

fn parse(lines: &str) -> Result<Trace, Error> {
    Trace::from_bytes(format!("LMA-TRACE/1\n{}\nfinish\n", lines.replace(';', "\n")).as_bytes())
}

#[test]
fn each_violation_names_its_event() {
    let unordered = Violation::Unordered { object: 1, owner: 0 };
    for (lines, event, expected) in [
        ("alloc o1 size=1; free o1; free o1", 3, Violation::DeadObject(1)),
        ("alloc o1 size=1 failed; read_check o1", 2, Violation::DeadObject(1)),
        ("alloc o1 size=1; p1 free o1", 2, Violation::DeadObject(1)),
        ("alloc o1 size=1; calloc o1 size=1", 2, Violation::LiveObject(1)),
        ("alloc o1 size=1; t1 free o1", 2, unordered),
        ("attach; t1 attach after=t0; alloc o1 size=1; t1 free o1", 4, unordered),
        ("barrier; alloc o1 size=1; t1 free o1", 3, unordered),
        // The two edges are in the wrong order to form a path.
        ("alloc o1 size=1; t1 attach; t2 attach after=t1; t1 maintain after=t0; t2 free o1", 5, unordered),
        ("maintain after=t1; t1 maintain after=t0", 1, Violation::Cycle(1)),
        ("attach; maintain after=t0", 2, Violation::Cycle(0)),
        ("detach; free null", 2, Violation::DetachedThread(0)),
        ("free null; attach", 2, Violation::LateAttach(0)),
        ("end; free null", 2, Violation::EndedProcess(0)),
        ("free null; begin", 2, Violation::LateBegin(0)),
        ("calloc o1 count=4294967296 size=4294967296", 1, Violation::Overflow),
        ("alloc o1 size=9223372036854775807; alloc o2 size=1", 2, Violation::Overflow),
        ("alloc o1 size=1; abuse o1 kind=overflow", 2, Violation::Abuse),
        ("profile misuse; alloc o1 size=1; abuse o1 kind=overflow; free o1", 3, Violation::DeadObject(1)),
        ("t1 destructor round=5", 1, Violation::Round),
        ("alloc o1 size=1; t1 attach; unload; idle millis=1; t1 detach; free o1", 6, Violation::Unloaded),
        ("alloc o1 size=1 align=24", 1, Violation::Alignment(24)),
        (
            "quota 100; alloc o1 size=60; realloc o1 size=100; alloc o2 size=1",
            3,
            Violation::Quota { live: 101, quota: 100 },
        ),
    ] {
        match parse(lines) {
            Err(Error::Invalid { number, violation, .. }) => {
                assert_eq!((number, violation), (event, expected), "{lines}")
            }
            other => panic!("{lines}: {other:?}"),
        }
    }
}

#[test]
fn any_happens_before_path_allows_a_hand_off() {
    for lines in [
        "alloc o1 size=1; t1 free o1 after=t0",
        "alloc o1 size=1; t1 attach after=t0; t1 free o1",
        "alloc o1 size=1; detach; t1 free o1 after=t0",
        "alloc o1 size=1; t2 barrier; t1 free o1",
        "alloc o1 size=1; t1 attach after=t0; t2 attach after=t1; t3 free o1 after=t2",
    ] {
        parse(lines).unwrap_or_else(|error| panic!("{lines}: {error}"));
    }
}

#[test]
fn only_a_successful_realloc_starts_a_generation() {
    let trace = parse("realloc o1 null size=1; realloc o1 size=2; realloc o1 size=3 failed; free o1").unwrap();
    let seen: Vec<_> = trace.checked().map(Result::unwrap).map(|event| (event.generation, event.live_bytes)).collect();
    assert_eq!(seen, [(0, 1), (1, 2), (1, 2), (1, 0)]);
}

#[test]
fn repair_drops_dependants_and_mends_edges() {
    let mut trace = parse("alloc o1 size=1; alloc o2 size=2; t1 free o1 after=t0; t1 free o2").unwrap();
    trace.events.remove(0);
    trace.repair();
    trace.renumber();
    assert_eq!(trace, parse("alloc o1 size=2; t1 free o1 after=t0").unwrap());
}
