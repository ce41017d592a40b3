//! An allocator's whole life: idle time, thread exit, unloading, large heaps, and its options.

mod lab;

use lab::Lab;
use serde_json::Value;

const PROMISES: &str = "unload = true\nreturns_memory_within = '200ms'";
const VARY: &str = "[vary]\nLIFE_ARENAS = ['1', '2']\nLIFE_MODE = ['slow', 'fast #1']\nLIFE_OTHER = ['x']";

const HEAPS: &str = "[[function]]\nname = 'life_new_arena'\ndoes = 'heap_new'\nargs = []\n\
    [[function]]\nname = 'life_end_arena'\ndoes = 'heap_delete'\nargs = ['heap']\n\
    [[function]]\nname = 'life_from_arena'\ndoes = 'alloc'\nargs = ['heap', 'size']";

fn lab_with(defect: &str, contract: &str, trace: &str) -> Lab {
    let lab = Lab::new();
    lab.manifest("it.toml", "long_lived.c", defect, &format!("prefix = 'life_'\n[contract]\n{contract}"));
    lab.trace("it.txt", trace);
    lab
}

fn replay(defect: &str, contract: &str, trace: &str) -> Value {
    lab_with(defect, contract, trace).run("replay it.txt -a it.toml --json").json()
}

fn each(numbers: impl Iterator<Item = u32>, line: impl Fn(u32) -> String) -> String {
    numbers.map(|number| line(number) + ";").collect()
}

fn wave(width: u32) -> String {
    let work = each(1..=width, |id| format!("t{id} attach; t{id} alloc o{id} size=8; t{id} free o{id}"));
    format!("concurrency serial; snapshot; {work} {} snapshot", each(1..=width, |id| format!("t{id} detach")))
}

fn freed_heap(ending: &str) -> String {
    let (allocs, frees) =
        (each(1..=200, |id| format!("alloc o{id} size=250000")), each(1..=200, |id| format!("free o{id}")));
    format!("alloc o1 size=8; free o1; snapshot; {allocs} {frees} {ending}")
}

/// The sound allocator passes, the defect is found, and the finding's program tells the two apart.
fn assert_found(defect: &str, contract: &str, trace: &str, signature: &str) {
    let sound = replay("", contract, trace);
    assert_eq!(sound["status"], "PASS", "{defect}: {sound:#}");
    let lab = lab_with(defect, contract, trace);
    let found = lab.run("minimize it.txt -a it.toml -o same.txt --time 0s --json").json();
    assert!(found["signature"].as_str().is_some_and(|it| it.starts_with(signature)), "{defect}: {found:#}");
    assert_eq!([defect, ""].map(|defect| lab.reproduce(&found["reproducer"], defect)), [1, 0], "{defect}");
}

#[test]
fn idle_time_passes_on_the_allocators_clock_under_every_scheduler() {
    let trace = |schedule, millis| {
        format!(
            "concurrency {schedule}; alloc o1 size=9000; t1 free o1 after=t0; idle millis={millis}; alloc o2 size=8"
        )
    };
    for schedule in ["free", "controlled"] {
        assert_found("overdue_purge", "", &trace(schedule, 3_600_000), "crash:SIGABRT");
    }
    assert_eq!(replay("overdue_purge", "", &trace("controlled", 50_000))["status"], "PASS");
}

#[test]
fn a_call_comes_from_exactly_the_round_of_destructors_that_the_trace_names() {
    let trace = |schedule, round| {
        format!(
            "concurrency {schedule}; attach; t1 alloc o1 size=8; t1 destructor round={round}; t1 free o1; t1 detach"
        )
    };
    for (schedule, round, own) in ["free", "controlled"]
        .into_iter()
        .flat_map(|schedule| (1..=4).flat_map(move |round| [round, round % 4 + 1].map(|own| (schedule, round, own))))
    {
        let status = &replay(&format!("round_{own}"), "", &trace(schedule, round))["status"];
        assert_eq!(status, if own == round { "CRASH" } else { "PASS" }, "{schedule}, {round}, {own}");
    }
    assert_found("round_4", "", &trace("serial", 4), "crash:SIGABRT");
}

#[test]
fn a_thread_may_exit_after_the_library_is_closed() {
    for schedule in ["free", "controlled"] {
        let trace = format!("concurrency {schedule}; attach; t1 alloc o1 size=9000; unload; t1 detach");
        assert_found("keeps_key", PROMISES, &trace, "crash:SIGSEGV:after_unload");
    }
}

#[test]
fn what_the_contract_does_not_promise_is_not_asked() {
    for (defect, contract, trace, status) in [
        ("keeps_key", "", "attach; t1 alloc o1 size=8; unload; t1 detach", "UNSUPPORTED"),
        ("round_2", "destructor_rounds = 1", "attach; t1 destructor round=2; t1 alloc o1 size=8", "UNSUPPORTED"),
        ("", "", "attach; t1 destructor round=4; t1 alloc o1 size=8", "UNSUPPORTED"),
        ("never_purges", "", &freed_heap("idle millis=1"), "PASS"),
        ("never_purges", "returns_memory_within = '1s'\ncache_bytes = 60000000", &freed_heap("idle millis=1"), "PASS"),
        ("null_for_a_size", "null_needs_cause = false", "alloc o1 size=8; alloc o2 size=6000", "PASS"),
    ] {
        assert_eq!(replay(defect, contract, trace)["status"], status, "{defect}, {contract}");
    }
}

#[test]
fn memory_must_go_back_in_the_promised_time() {
    assert_found("never_purges", PROMISES, &freed_heap("idle millis=1"), "memory_kept");
    // The allocator's delay is 100 ms. Its clock runs on in real time too, so it is only the longer promise that is sure.
    assert_eq!(replay("", "returns_memory_within = '1h'", &freed_heap("idle millis=1"))["status"], "PASS");
    assert_eq!(replay("never_purges", "returns_memory_within = '1h'", &freed_heap("idle millis=1"))["status"], "FAIL");
}

#[test]
fn memory_that_is_kept_is_shown_with_a_few_large_blocks() {
    let lab = lab_with("never_purges", PROMISES, &freed_heap("idle millis=1; maintain"));
    let reduced = lab.run("minimize it.txt -a it.toml -o small.txt --json").json();
    assert!(reduced["signature"] == "memory_kept" && reduced["calls"].as_u64() <= Some(12), "{reduced}");
    assert_eq!(["never_purges", ""].map(|defect| lab.reproduce(&reduced["reproducer"], defect)), [1, 0]);
}

#[test]
fn time_that_only_the_check_for_leaks_let_pass_is_written_into_the_trace() {
    let lab = lab_with("overdue_purge", "", &wave(1).replace("size=8", "size=250000"));
    let reduced = lab.run("minimize it.txt -a it.toml -o small.txt --json").json();
    assert!(lab.read("small.txt").contains("idle") && reduced["calls"].as_u64() <= Some(3), "{reduced}");
    assert_eq!(["overdue_purge", ""].map(|defect| lab.reproduce(&reduced["reproducer"], defect)), [1, 0]);
}

#[test]
fn records_that_leak_with_each_thread_are_told_from_a_cache_and_a_quarantine() {
    assert_found("leaks_records", "", &wave(1), "leak:records");
    let two_sizes = wave(2).replacen("size=8", "size=200", 1);
    assert_eq!(
        ["slow_caches", "leaks_records"].map(|it| replay(it, "", &two_sizes)["status"].take()),
        ["PASS", "FAIL"]
    );
    assert_found("leaks_address_space", "", &wave(32), "leak:records");
    assert_eq!(replay("leaks_address_space", "", &wave(24))["status"], "PASS");
    assert_eq!(replay("quarantine", "", &wave(1))["status"], "PASS");
}

#[test]
fn null_is_a_fault_only_where_there_is_room() {
    let many = |size| each(1..=60, |id| format!("alloc o{id} size={size}"));
    assert_found("null_now_and_then", "", &many(8), "null_without_cause");
    assert_found("null_for_a_size", "", "alloc o1 size=8; alloc o2 size=6000", "null_without_cause");
    let holes =
        format!("{} {} alloc o99 size=500000", many(16_000), each((1..=60).step_by(2), |id| format!("free o{id}")));
    for (defect, trace) in [
        ("bounded", many(100_000)),
        ("bounded", holes),
        ("bounded", "alloc o1 size=8; alloc o2 size=2000000".into()),
        ("", "alloc o1 size=8; fault site=mmap; alloc o2 size=9000".into()),
        ("", "alloc o1 size=8; alloc o2 size=100000000000000".into()),
    ] {
        let verdict = replay(defect, "", &trace);
        assert!(verdict["status"] == "PASS" && verdict["refused"] != 0, "{trace}: {verdict:#}");
    }
}

#[test]
fn a_trace_sets_only_the_options_that_the_manifest_lists() {
    let trace = |options: &str| format!("{options}; alloc o1 size=9000");
    assert_found("needs_options", VARY, &trace("env LIFE_ARENAS=2; env LIFE_MODE=fast%20%231"), "crash:SIGABRT");
    for options in ["env LD_PRELOAD=libm.so.6", "env LIFE_ARENAS=3", "env DEFECT=needs_options"] {
        let verdict = replay("", VARY, &trace(options));
        assert!(verdict["status"] == "UNSUPPORTED" && verdict["reason"].to_string().contains("[vary]"), "{verdict:#}");
    }
}

fn search(lab: &Lab) -> Value {
    let found = lab.run("fuzz -a it.toml --time 10m --seed 1 --jobs 1 --no-faults --max-findings 1 --json").json();
    found["findings"][0].clone()
}

#[test]
fn a_finding_keeps_only_the_options_that_it_needs() {
    let lab = lab_with("needs_options", VARY, "");
    // A search limits the time of its own reduction, which a loaded machine may use up.
    let found = lab.read(search(&lab)["trace"].as_str().unwrap());
    lab.write("it.txt", found.replace("env LIFE_OTHER=x\n", "").replace("origin", "env LIFE_OTHER=x\norigin"));
    assert_eq!(lab.run("minimize it.txt -a it.toml -o small.txt").code, 0);
    let trace = lab.read("small.txt");
    let options: Vec<_> = trace.lines().filter(|line| line.starts_with("env ")).collect();
    assert_eq!(options, ["env LIFE_ARENAS=2", "env LIFE_MODE=fast%20%231"]);
}

#[test]
fn a_search_reaches_each_part_of_an_allocators_life() {
    for (defect, event) in [("overdue_purge", "idle"), ("round_4", "destructor round=4"), ("keeps_key", "unload")] {
        let lab = lab_with(defect, "unload = true\nreclaims = false", "");
        let finding = search(&lab);
        assert!(lab.read(finding["trace"].as_str().unwrap()).contains(event), "{defect}: {finding:#}");
    }
}

#[test]
fn a_search_overflows_narrow_counts_sizes_and_offsets() {
    for defect in ["counts_in_16_bits", "heap_offsets", "cuts_sizes", "thread_table"] {
        let lab = lab_with(defect, &format!("threads = {}\nreclaims = false", defect == "thread_table"), "");
        let finding = search(&lab);
        assert_eq!([defect, ""].map(|defect| lab.reproduce(&finding["reproducer"], defect)), [1, 0], "{finding:#}");
    }
}

#[test]
fn a_search_finds_a_record_that_leaks_with_each_heap() {
    let lab = lab_with("leaks_heaps", &format!("threads = false\n{HEAPS}"), "");
    let finding = search(&lab);
    assert_eq!(finding["signature"], "leak:records", "{finding:#}");
    assert_eq!(["leaks_heaps", ""].map(|defect| lab.reproduce(&finding["reproducer"], defect)), [1, 0]);
}

#[test]
fn neither_a_map_of_ever_new_addresses_nor_rare_housekeeping_is_a_leak() {
    for (defect, size, status) in [("", 300, "PASS"), ("", 200_000, "PASS"), ("keeps_pages", 300, "FAIL")] {
        let lab = Lab::new();
        lab.manifest(
            "it.toml",
            "wandering.c",
            defect,
            "prefix = 'far_'\ncontract = { threads = false, cache_bytes = 4194304 }",
        );
        lab.trace("it.txt", &format!("snapshot; alloc o1 size={size}; free o1; snapshot"));
        let verdict = lab.run("replay it.txt -a it.toml --json").json();
        assert_eq!(verdict["status"], status, "{size}: {verdict:#}");
    }
}

#[test]
fn small_aligned_blocks_that_only_rare_large_frees_purge_are_no_leak() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <malloc.h>
        #include <stdlib.h>
        #include <string.h>
        static void *waiting[3000];
        static size_t count, large_frees;
        void *it_malloc(size_t size) { return malloc(size); }
        void *it_aligned_alloc(size_t align, size_t size) { return memset(memalign(align, size + align), 1, size + align); }
        void it_free(void *block) {
            size_t size = malloc_usable_size(block);
            if (size > 100000) waiting[count++] = block; else free(block);
            if (size > 30000 && ++large_frees % 3000 == 0) {
                while (count > 0) free(waiting[--count]);
                malloc_trim(0);
            }
        }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\ncontract = { threads = false, cache_bytes = 4194304 }");
    lab.trace("it.txt", "snapshot; alloc o1 size=64 align=131072; free o1; snapshot");
    let verdict = lab.run("replay it.txt -a it.toml --json").json();
    assert_eq!(verdict["status"], "PASS", "{verdict:#}");
    assert!(verdict["bounded_growth_bytes"].as_u64() > Some(16 << 20), "{verdict:#}");
}

#[test]
fn a_cache_that_is_too_large_to_fill_is_no_leak_and_hides_none() {
    // With fewer calls, the rule for a thread's records would repeat the cycle until the cache is full.
    let small: String = (3..12).map(|id| format!("t1 alloc o{id} size=8; t1 free o{id}; ")).collect();
    let cycles = [
        ("true", format!("snapshot; t1 attach; {small} t1 alloc o1 size=100000; t1 free o1; t1 detach; t0 snapshot")),
        ("false", "snapshot; alloc o1 size=100000; free o1; snapshot".into()),
    ];
    for (threads, cycle) in cycles {
        for (defect, status) in [("", "PASS"), ("loses", "FAIL"), ("loses_when_full", "FAIL")] {
            let lab = Lab::new();
            let rest = format!("prefix = 'spill_'\ncontract = {{ threads = {threads}, cache_bytes = 33554432 }}");
            lab.manifest("it.toml", "spilling.c", defect, &rest);
            lab.trace("it.txt", &format!("{cycle}; alloc o2 size=100; checkpoint; free o2"));
            let verdict = lab.run("replay it.txt -a it.toml --json").json();
            assert_eq!(verdict["status"], status, "{defect}: {verdict:#}");
            assert_eq!(verdict["finding"]["kind"] == "leak", status == "FAIL", "{verdict:#}");
            assert_eq!(verdict["bounded_growth_bytes"].as_u64() > Some(32 << 20), status == "PASS", "{verdict:#}");
        }
    }
}
