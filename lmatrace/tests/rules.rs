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
fn heaps_and_marks_are_used_only_as_every_allocator_allows() {
    let made = "heap_new heap=h1 with=n; alloc o1 heap=h1 size=1 with=a";
    for (lines, cause) in [
        ("t1 alloc o2 heap=h1 size=1 with=a", "only the thread that made"),
        ("heap_delete heap=h1 with=d; free o1 heap=h1 with=f", "not live"),
        ("destructor; heap_reset heap=h1 with=r", "not live"),
        ("heap_destroy heap=h1 with=d; heap_new heap=h1 with=n", "new id"),
        ("heap_new heap=h2 with=n; free o1 heap=h2 with=f", "not made in that heap"),
        ("t1 free o1 after=t0; heap_destroy heap=h1 with=d after=t1", "a barrier"),
        ("heap_reset heap=h1 with=r; t1 free o1 after=t0", "a barrier"),
        ("mark heap=h1 with=m; free o1", "older than a mark"),
        ("mark heap=h1 with=m; rewind heap=h1 count=2 with=r", "no such mark"),
        ("mark heap=h1 with=m; heap_reset heap=h1 with=r; rewind heap=h1 with=r", "no such mark"),
        ("mark with=m", "no other heap"),
        ("init size=4096 with=i", "not the first"),
        ("extend size=0 with=e", "from 1 byte"),
        ("heap_reset heap=h1", "with=… is missing"),
        ("t1 free o1 after=t0; heap_delete heap=h1 with=d", ""),
        ("t1 free o1 after=t0; barrier; heap_destroy heap=h1 with=d", ""),
        ("mark heap=h1 with=m; alloc o2 heap=h1 size=1 with=a; rewind heap=h1 with=r; free o1; free o2", ""),
    ] {
        let refusal = parse(&format!("{made}; {lines}")).err().map(|error| error.to_string()).unwrap_or_default();
        assert!(refusal.contains(cause) && refusal.is_empty() == cause.is_empty(), "{lines}: {refusal}");
    }
    assert!(parse("heap_reset with=r; t1 attach").is_err() && parse("heap_destroy with=d; free null").is_err());
}

#[test]
fn calls_that_name_their_function_keep_their_bytes() {
    let (text, binary) = (include_bytes!("golden/functions.txt"), include_bytes!("golden/functions.lmat"));
    let trace = Trace::from_bytes(text).unwrap();
    assert_eq!(trace.to_bytes(Form::Text), text);
    assert_eq!(Trace::from_bytes(binary).unwrap(), trace);
    assert_eq!(Trace::from_bytes(&trace.to_bytes(Form::Binary)).unwrap(), trace);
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
