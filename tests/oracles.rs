//! Each oracle fires on an allocator that breaks its rule, and on no sound one.

mod lab;

use lab::{Lab, Outcome};
use serde_json::json;

const CYCLE: &str = "snapshot; alloc o1 size=4000; free o1; snapshot";

/// The defect, a trace that shows it, the signature, and the event at which it shows.
const CASES: &[(&str, &str, &str, u64)] = &[
    ("misaligned", "alloc o1 size=15; alloc o2 size=16", "misaligned:malloc", 2),
    ("ignores_alignment", "alloc o1 size=8 align=16; alloc o2 size=8 align=32", "misaligned:aligned_alloc", 2),
    ("overlap", "alloc o1 size=64; t1 alloc o2 size=1 after=t0", "overlap", 2),
    ("overlap", "alloc o1 size=0; alloc o2 size=0", "overlap", 2),
    ("overstates", "alloc o1 size=16; alloc o2 size=16", "overlap", 2),
    ("understates", "alloc o1 size=32", "usable_size", 1),
    ("scribbles", "alloc o1 size=8; alloc o2 size=8; maintain; free o1", "corruption", 4),
    ("scribbles", "alloc o1 size=8; alloc o2 size=8; t1 transfer o1 after=t0; maintain", "corruption", 3),
    ("scribbles", "alloc o1 size=8; write o1 pattern=55; alloc o2 size=8; checkpoint; maintain", "corruption", 4),
    ("scribbles", "alloc o1 size=8; alloc o2 size=8; maintain", "corruption", 3),
    ("dirty_calloc", "calloc o1 size=48; free o1; calloc o2 count=3 size=16", "calloc_not_zero", 3),
    ("one_dirty_byte", "calloc o1 size=5000000", "calloc_not_zero", 1),
    ("short_copy", "alloc o1 size=32; realloc o1 size=64", "realloc_lost_contents", 2),
    ("short_copy", "alloc o1 size=64; realloc o1 size=31", "realloc_lost_contents", 2),
    ("short_copy", "alloc o1 size=50000000; realloc o1 size=60000000", "realloc_lost_contents", 2),
    (
        "failure_clears",
        "alloc o1 size=8; realloc o1 size=18446744073709551615 failed",
        "failed_realloc_damaged_block",
        2,
    ),
    ("size_wraps", "alloc size=18446744073709551615 failed", "impossible_size:malloc", 1),
    ("product_wraps", "calloc count=9223372036854775809 size=2 failed", "impossible_size:calloc", 1),
    ("unmapped", "alloc o1 size=4096", "unusable_memory", 1),
    ("leaks", CYCLE, "leak", 4),
    ("small_leaky_pool", CYCLE, "lost_capacity", 2),
    ("crashes", "alloc o1 size=8; free o1", "crash:SIGSEGV:unlink_block", 2),
    ("aborts", "alloc o1 size=8; free o1", "crash:SIGABRT:dut_free", 2),
    ("recurses", "alloc o1 size=8; free o1", "crash:SIGSEGV:descend", 2),
    ("recurses", "alloc o1 size=8; t1 free o1 after=t0", "crash:SIGSEGV:descend", 2),
    ("exits", "alloc o1 size=8; free o1", "crash:exit(0):free", 2),
];

fn replay(defect: &str, trace: &str, options: &str) -> Outcome {
    let lab = Lab::new();
    lab.manifest("broken.toml", "broken.c", defect, "");
    lab.trace("trace.txt", trace);
    lab.run(&format!("replay trace.txt -a broken.toml {options}"))
}

#[test]
fn each_defect_is_found_at_its_event() {
    for &(defect, trace, signature, event) in CASES {
        let outcome = replay(defect, trace, "--json");
        let (verdict, status) = (outcome.json(), if signature.starts_with("crash") { "CRASH" } else { "FAIL" });
        let seen =
            json!([outcome.code, verdict["status"], verdict["finding"]["signature"], verdict["finding"]["event"]]);
        assert_eq!(seen, json!([1, status, signature, event]), "{defect}: {trace}");
    }
}

#[test]
fn the_sound_build_passes_the_same_traces() {
    for &(_, trace, ..) in CASES {
        let outcome = replay("", trace, "--json");
        assert_eq!((outcome.code, &outcome.json()["status"]), (0, &json!("PASS")), "{trace}");
    }
}

#[test]
fn memory_that_comes_back_with_time_is_no_leak() {
    assert_eq!(replay("quarantines", CYCLE, "--json").json()["status"], "PASS");

    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "leaks", "");
    lab.trace("cycle.txt", CYCLE);
    let program = lab.run("minimize cycle.txt -a it.toml -o small.txt --json").json()["reproducer"].take();
    assert_eq!(["leaks", "quarantines", ""].map(|defect| lab.reproduce(&program, defect)), [1, 0, 0]);

    // jemalloc keeps the pages of the first for ten seconds, and its records of the second's.
    for round in ["alloc o1 size=1 align=65536", "alloc o1 size=0 align=131072; alloc o2 size=1 align=8192; free o2"] {
        lab.trace("cycle.txt", &format!("snapshot; {round}; free o1; snapshot"));
        if lab.has_allocator("jemalloc") {
            assert_eq!(lab.run("replay cycle.txt -a jemalloc --json").json()["status"], "PASS", "{round}");
        }
    }
}

#[test]
fn a_finding_tells_the_story_of_its_object() {
    let outcome =
        replay("scribbles", "realloc o1 null size=40; alloc o2 size=8; p1 free null; t1 free o1 after=t0", "");
    let expected = "\
FAIL broken: corruption at event 4
  expected: 0x.. in byte 5 of o1 (40 bytes)
  seen:     0x..
  history:
           1  t0 realloc o1 null size=40
  >        4  t1 free o1 after=t0
";
    let matches = outcome.stdout.chars().zip(expected.chars()).all(|(seen, wanted)| seen == wanted || wanted == '.');
    assert!(matches && outcome.stdout.len() == expected.len(), "{}", outcome.stdout);
}

#[test]
fn a_crash_shows_what_the_allocator_printed() {
    assert_eq!(replay("aborts", "alloc o1 size=8; free o1", "--json").json()["finding"]["output"], "invalid chunk");
}

#[test]
fn a_pass_shows_what_the_allocator_printed_even_into_a_buffer() {
    let trace = "alloc o1 size=8; free o1";
    assert_eq!(
        replay("complains", trace, "").stdout,
        "PASS broken: 2 calls checked\nit printed:\n  a list is damaged\n"
    );
    assert_eq!(replay("", trace, "--json").json()["output"], json!(null));
}

#[test]
fn a_frame_has_its_file_and_line() {
    let verdict = replay("crashes", "alloc o1 size=8; free o1", "--json").json();
    let frame = &verdict["finding"]["stacks"][0]["frames"][0];
    let source = std::fs::read_to_string(lab::fixture(frame["file"].as_str().unwrap())).unwrap();
    assert!(source.lines().nth(frame["line"].as_u64().unwrap() as usize - 1).unwrap().contains("capacity = block"));
}

#[test]
fn a_hang_is_a_timeout_with_each_stuck_thread() {
    let trace = "alloc o1 size=8; free o1; t1 alloc o2 size=8 after=t0; t1 free o2";
    let outcome = replay("hangs", trace, "--timeout 2s --json");
    let verdict = outcome.json();
    assert_eq!(
        json!([outcome.code, verdict["status"], verdict["finding"]["signature"]]),
        json!([1, "TIMEOUT", "hang:free"])
    );
    let stack = &verdict["finding"]["stacks"][0];
    assert_eq!(
        json!([stack["thread"], stack["event"], stack["frames"][0]["function"]]),
        json!([1, 4, "spin_for_ever"])
    );
}

#[test]
fn a_call_that_maps_memory_without_end_is_a_hang_although_its_heap_grows() {
    let verdict = replay("maps_for_ever", "alloc o1 size=8; free o1", "--timeout 1s --json").json();
    assert_eq!(json!([verdict["status"], verdict["finding"]["signature"]]), json!(["TIMEOUT", "hang:free"]));
}

#[test]
fn what_was_not_checked_does_not_pass() {
    for (defect, status) in [("greedy", "RESOURCE_KILL"), ("refuses", "INCOMPLETE")] {
        let outcome = replay(defect, "alloc o1 size=8; realloc o1 size=9; free o1", "--max-memory 64MiB --json");
        assert_eq!(
            json!([outcome.code, outcome.json()["status"], outcome.json()["finding"]]),
            json!([3, status, null])
        );
    }
}

#[test]
fn null_is_counted_and_is_no_finding() {
    let verdict =
        replay("", "alloc o1 size=8; alloc o2 size=2000000000; write o2; realloc o2 size=8; free o2", "--json").json();
    assert_eq!(json!([verdict["status"], verdict["refused"], verdict["calls"]]), json!(["PASS", 1, 4]));
}

#[test]
fn the_contract_decides_what_is_a_fault() {
    let lab = Lab::new();
    lab.trace("realigned.txt", "alloc o1 size=8 align=4096; realloc o1 size=64");
    lab.trace("remote.txt", "alloc o1 size=8; t1 free o1 after=t0");
    lab.trace("cycle.txt", CYCLE);
    lab.trace("tiny.txt", "alloc o1 size=8");
    for (defect, promise, trace, status) in [
        ("", "", "realigned", "PASS"),
        ("", "realloc_keeps_alignment = true", "realigned", "FAIL"),
        ("", "threads = false", "remote", "UNSUPPORTED"),
        ("", "remote_free = false", "remote", "UNSUPPORTED"),
        ("leaks", "reclaims = false", "cycle", "PASS"),
        ("misaligned", "", "tiny", "PASS"),
        ("misaligned", "min_align = 16", "tiny", "FAIL"),
    ] {
        lab.manifest("it.toml", "broken.c", defect, &format!("[contract]\n{promise}"));
        assert_eq!(lab.run(&format!("replay {trace}.txt -a it.toml --json")).json()["status"], status, "{promise}");
    }
}

#[test]
fn the_model_s_own_growth_is_no_leak_of_an_allocator_that_never_reuses_addresses() {
    let lab = Lab::new();
    let source = "#include <sys/mman.h>
        static char *next = (char *)(1ul << 41);
        void *dut_malloc(size_t size) { return mmap(next += 1 << 30, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
        void dut_free(void *block) { if (block) munmap(block, 4096); }";
    lab.write("wanders.c", source);
    lab.write("it.toml", "sources = ['wanders.c']\nprefix = 'dut_'\n[contract]\nmax_size = 4096");
    lab.trace("it.txt", "snapshot;alloc o1 size=400;free o1;snapshot");
    let verdict = lab.run("replay it.txt -a it.toml --json").json();
    assert_eq!(verdict["status"], "PASS", "{verdict}");
}
