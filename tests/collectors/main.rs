//! Garbage collectors as candidates: the reference collectors with their defects, and the real ones.

#[path = "../lab/mod.rs"]
mod lab;
mod runtimes;

use std::path::{Path, PathBuf};

use lab::Lab;
use serde_json::{Value, json};

const SHAPES: [&str; 10] = [
    "random",
    "chain",
    "fan",
    "cycles",
    "old-to-young",
    "changing-roots",
    "ephemerons",
    "finalizers",
    "ages",
    "islands",
];

/// With `gc.toml` for one of the reference collectors.
fn lab_with(collector: &str, defect: &str) -> Lab {
    let lab = Lab::new();
    lab.manifest("gc.toml", &format!("collected/{collector}.c"), defect, "api = \"port\"");
    lab
}

fn regression(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("corpus/regressions/{name}.txt"))
}

fn replay(lab: &Lab, trace: &Path, candidate: &str) -> Value {
    lab::outcome(lab.command("replay --json -a").arg(candidate).arg(trace)).json()
}

/// Cargo builds it beside the tests, as a dependency of theirs.
fn built_port(name: &str) -> String {
    std::env::current_exe().unwrap().with_file_name(format!("liblma_{name}.so")).to_str().unwrap().into()
}

#[test]
fn the_tricolour_collector_frees_what_the_regressions_leave_unreachable() {
    let lab = lab_with("tricolour", "");
    for (name, expected) in [
        ("collect-unreachable", json!([[14, 15, 16]])),
        ("collect-store-while-marking", json!([[16]])),
        ("collect-new-while-marking", json!([[14, 15, 16]])),
        ("collect-after-unroot", json!([[14, 15, 16], [11, 12, 13]])),
        ("collect-root-while-marking", json!([[14, 15]])),
        ("collect-second-root", json!([[16]])),
        ("collect-cycle", json!([[11, 12]])),
    ] {
        let verdict = replay(&lab, &regression(name), "gc.toml");
        let freed: Value =
            verdict["collector"]["freed"].as_array().unwrap().iter().map(|it| it["objects"].clone()).collect();
        assert_eq!(
            (&verdict["status"], &verdict["collector"]["skipped"], freed),
            (&json!("PASS"), &json!(0), expected),
            "{name}"
        );
    }
}

#[test]
fn what_a_contract_lacks_is_unsupported() {
    let lab = lab_with("copying", "");
    lab.manifest(
        "less.toml",
        "collected/tricolour.c",
        "",
        "api = \"port\"\ncontract.collector = { capabilities = [\"incremental\"], cycles = 1 }",
    );
    for (trace, candidate, reason) in [
        ("collect-cycle", "glibc", "no garbage collector"),
        ("sizes-that-wrap-around", "gc.toml", "it is a garbage collector"),
        ("collect-cycle", "gc.toml", "incremental"),
        ("collect-second-root", "less.toml", "handle"),
    ] {
        let verdict = replay(&lab, &regression(trace), candidate);
        assert!(
            verdict["status"] == "UNSUPPORTED" && verdict["reason"].as_str().unwrap().contains(reason),
            "{verdict}"
        );
    }
    assert_eq!(lab.run("fuzz -a gc.toml --against glibc --json").json()["status"], "UNSUPPORTED");

    lab.manifest(
        "more.toml",
        "collected/copying.c",
        "",
        "api = \"port\"\ncontract.collector = { capabilities = [\"handles\"], cycles = 1 }",
    );
    let refusal = lab.run("allocators more.toml");
    assert!(refusal.code == 2 && refusal.stderr.contains("claims handles"), "{refusal:?}");
}

/// The search ends at its first finding, so the time is only a bound for a failing test.
fn assert_found(collector: &str, defects: &[(&str, &[&str])]) {
    for (defect, kinds) in defects {
        let lab = lab_with(collector, defect);
        let outcome = lab.run("fuzz -a gc.toml --seed 1 --jobs 1 --time 10m --max-findings 1 --json").json();
        let finding = &outcome["findings"][0];
        assert!(kinds.iter().any(|kind| finding["kind"] == *kind), "{defect}: {outcome:#}");
        let trace = finding["trace"].as_str().unwrap();
        assert_eq!([defect, ""].map(|it| lab.reproduce(&finding["reproducer"], it)), [1, 0], "{defect}");
        assert_eq!(lab.run(&format!("replay {trace} -a gc.toml")).code, 1, "{defect}");
        // The search gives a reduction only so long, which a busy machine may not find enough.
        let reduced = lab.run(&format!("minimize {trace} -a gc.toml -o small.txt --json")).json();
        let most = if collector == "concurrent" { 30 } else { 15 };
        assert!(reduced["calls"].as_u64().unwrap() <= most, "{defect}: {}", lab.read("small.txt"));
    }
}

const LOST: &[&str] = &["lost_object", "dangling_weak", "cleared_early", "wrong_finalization"];
const STALE: &[&str] = &["lost_object", "wrong_edge", "split_object", "cleared_early", "dangling_weak"];

#[test]
fn missing_barriers_of_the_tricolour_collector_are_found_and_reduced() {
    let defects = [
        "no_write_barrier",
        "new_root_stays_white",
        "only_children_of_new_root_are_shaded",
        "new_object_is_white",
        "copy_skips_barrier",
    ];
    assert_found("tricolour", &defects.map(|defect| (defect, LOST)));
}

#[test]
fn its_other_defects_are_found_and_reduced() {
    let stale_marks = [LOST, &["garbage_kept"]].concat();
    assert_found("tricolour", &[("marks_survive", &stale_marks), ("weak_is_not_cleared", &["dangling_weak"])]);
}

#[test]
fn defects_of_the_copying_collector_are_found_and_reduced() {
    let data: &[&str] = &["corruption", "garbage_kept"];
    assert_found(
        "copying",
        &[("target_is_remembered", STALE), ("shared_object_is_copied_twice", STALE), ("data_is_scanned", data)],
    );
}

#[test]
fn defects_of_the_counted_heap_are_found_and_reduced() {
    let (kept, early): (&[&str], &[&str]) = (&["garbage_kept"], &["lost_object", "crash"]);
    assert_found(
        "counting",
        &[
            ("children_wait_for_the_collector", kept),
            ("own_edge_counts_as_outside", kept),
            ("failed_store_is_counted", kept),
            ("store_of_same_target_is_not_counted", early),
            ("cycle_is_freed_twice", early),
            ("failed_store_says_it_is_done", &["lost_object", "wrong_edge"]),
        ],
    );
}

#[test]
fn races_of_the_concurrent_marker_are_found_and_reduced() {
    let defects = ["allocates_white", "no_first_handshake", "handshake_with_one_mutator"];
    // A barrier that ends in the next cycle can also mark garbage, or put an object on the grey list twice.
    let kinds = ["lost_object", "wrong_edge", "crash", "garbage_kept", "livelock"];
    assert_found("concurrent", &defects.map(|defect| (defect, &kinds[..])));
}

/// The `collect` only wakes the marker, so the preemption has to fall on the collector's own thread.
#[test]
fn a_collectors_own_thread_is_preempted_and_its_race_reproduced() {
    let lines = "profile collector; concurrency controlled; new o1 slots=1 rooted; new o2; store o1 slot=0 target=o2; new o3; \
                 t1 collect start; load o1 slot=0; store o1 slot=0 target=null; root o2; barrier; collect full";
    let [sound, faulty] = ["", "no_deletion_barrier"].map(|defect| {
        let lab = Lab::new();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/allocators/collected/concurrent.c");
        lab.write(
            "gc.toml",
            format!("api = 'port'\nsources = [{source:?}]\nenv = {{ DEFECT = {defect:?}, MARKER = 'own' }}"),
        );
        lab.trace("trace.txt", lines);
        (lab.run("explore schedules trace.txt --bound 1 -a gc.toml --json").json(), lab)
    });
    assert_eq!(sound.0["status"], "PASS", "{:#}", sound.0);
    let (finding, lab) = (&faulty.0["findings"][0], faulty.1);
    assert_eq!(finding["kind"], "lost_object", "{:#}", faulty.0);
    assert!(lab.read(finding["trace"].as_str().unwrap()).contains("t1 preempt"));
    assert_eq!(lab.reproduce(&finding["reproducer"], "no_deletion_barrier"), 1);
}

#[test]
fn the_calls_of_two_mutators_overlap_only_where_the_collector_allows_it() {
    let lines =
        "profile collector; concurrency controlled; new o1 rooted; t1 new o2 rooted; t1 new o3; barrier; collect full";
    for (more, defect, status) in [
        ("", "", "PASS"),
        ("", "root_count_is_not_atomic", "FAIL"),
        ("contract.collector = { capabilities = ['threads'], cycles = 1 }", "root_count_is_not_atomic", "UNSUPPORTED"),
    ] {
        let lab = Lab::new();
        lab.manifest("gc.toml", "collected/concurrent.c", defect, &format!("api = 'port'\n{more}"));
        lab.trace("trace.txt", lines);
        let outcome = lab.run("explore schedules trace.txt --bound 1 -a gc.toml --json").json();
        assert_eq!(outcome["status"], status, "{outcome:#}");
    }
}

#[test]
fn only_a_concurrent_collector_runs_beside_its_mutator() {
    let lines = "profile collector; concurrency controlled; new o1 slots=1 rooted; new o2; store o1 slot=0 target=o2; new o3; \
                 t1 collect full; load o1 slot=0; store o1 slot=0 target=null; root o2; barrier; collect full";
    for (collector, defect, status) in
        [("concurrent", "", "PASS"), ("concurrent", "no_deletion_barrier", "FAIL"), ("tricolour", "", "UNSUPPORTED")]
    {
        let lab = lab_with(collector, defect);
        lab.trace("trace.txt", lines);
        let outcome = lab.run("explore schedules trace.txt --bound 1 -a gc.toml --json").json();
        assert_eq!(outcome["status"], status, "{outcome:#}");
    }
}

#[test]
fn each_request_for_memory_is_refused_in_turn() {
    for (defect, status) in [("", "PASS"), ("failed_store_is_counted", "FAIL")] {
        let lab = lab_with("counting", defect);
        lab.trace("trace.txt", "profile collector; new o1 slots=1 rooted; new o2; store o1 slot=0 target=o2");
        assert_eq!(replay(&lab, Path::new("trace.txt"), "gc.toml")["status"], "PASS");
        let outcome = lab.run("explore faults trace.txt -a gc.toml --json").json();
        assert_eq!(outcome["status"], status, "{outcome:#}");
        // Three calls ask once each, and again if they are refused.
        assert!(status == "FAIL" || outcome["reason"].as_str().unwrap().contains("(10 fired)"), "{outcome:#}");
    }
}

#[test]
fn a_loss_in_a_large_heap_shows_at_its_own_step() {
    let objects: String = (2..5000).map(|id| format!("new o{id} rooted;")).collect();
    let steps = "collect minor;".repeat(100);
    let lines = format!(
        "profile collector; new o1 slots=1 rooted; {objects} {steps} new o5000; store o1 slot=0 target=o5000; collect minor; \
         store o1 slot=0 target=null"
    );
    let [faulty, sound] = ["no_write_barrier", ""].map(|defect| {
        let lab = lab_with("copying", defect);
        lab.trace("trace.txt", &lines);
        replay(&lab, Path::new("trace.txt"), "gc.toml")
    });
    assert_eq!(
        (&faulty["finding"]["signature"], &faulty["finding"]["event"]),
        (&json!("lost_object:slot"), &json!(5102))
    );
    assert!(sound["status"] == "PASS" && sound["collector"]["partly_checked_steps"].as_u64() > Some(50), "{sound:#}");
}

#[test]
fn what_is_still_alive_is_explained_by_its_path_and_its_bytes() {
    let lab = lab_with("tricolour", "data_is_scanned");
    let contract = "api = \"port\"\ncontract.collector = { capabilities = [\"raw_data\", \"finalizers\"], cycles = 0 }";
    lab.manifest("conservative.toml", "collected/tricolour.c", "data_is_scanned", contract);
    lab.trace(
        "trace.txt",
        "profile collector; new o1 slots=2 size=8 rooted; new o2 slots=2; store o1 slot=0 target=o2; new o3 size=100; \
         store o2 slot=0 target=o3; new o4 size=1000; store o2 slot=1 target=o4; store o1 slot=1 target=o4; \
         new o5 size=50; decoy o1 target=o5; collect full; new o6 size=7; new o7 size=3; finalizer o7",
    );
    let retention =
        |words: &str| lab.run(&format!("replay trace.txt --json {words}")).json()["collector"]["retention"].take();
    assert_eq!(
        retention("-a conservative.toml --why-alive=o2,o5,o9"),
        json!({
            "reachable_bytes": 1140, "held_bytes": 3, "floating_bytes": 7, "conservative_bytes": 50, "leaked_bytes": 0,
            "objects": [
                {"object": 2, "bytes": 116, "path": "root -> o1 -0-> o2"},
                {"object": 5, "bytes": 50, "path": "a word in the data of o1 -> o5"},
                {"object": 9, "bytes": 0, "path": "it was never allocated"},
            ],
        })
    );
    let largest = retention("-a gc.toml --ignore garbage_kept --why-alive");
    assert_eq!(
        [&largest["leaked_bytes"], &largest["objects"][0]["bytes"], &largest["objects"][1]["object"]],
        [50, 1140, 4]
    );
}

#[test]
fn the_collector_in_the_manual_passes_until_its_barrier_is_taken_out() {
    let manual = include_str!("../../docs/collectors.md").split_once("## Connecting a collector").unwrap().1;
    let block = |language: &str| manual.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0;
    let lab = Lab::new();
    lab.write("mine.toml", block("toml"));
    lab.write("mine.c", block("c"));
    assert_eq!(lab.run("graph random -a mine.toml -o random.lmat").code, 0);
    assert_eq!(replay(&lab, Path::new("random.lmat"), "mine.toml")["status"], "PASS");

    let without_barrier: String =
        block("c").split_inclusive('\n').filter(|line| !line.contains("the barrier")).collect();
    lab.write("mine.c", without_barrier);
    let outcome = lab.run("fuzz -a mine.toml --seed 1 --jobs 1 --time 10m --max-findings 1 --json").json();
    assert_eq!(outcome["findings"][0]["signature"], "lost_object:slot", "{outcome:#}");
}

#[test]
fn each_oracle_fires_on_its_defect_and_not_without() {
    let pair = "new o1 slots=2 rooted; new o2 size=8; store o1 slot=0 target=o2";
    let finalized = "new o1 rooted; finalizer o1 resurrects";
    let chain = "new o1 rooted; new o2 rooted; new o3 hold=ephemeron rooted; store o3 slot=0 target=o1; store o3 slot=1 target=o2; \
                 new o4 hold=ephemeron rooted; store o4 slot=0 target=o2; new o6 hold=ephemeron rooted; \
                 new o5; store o4 slot=1 target=o5; store o6 slot=0 target=o5; unroot o2";
    for (collector, defect, lines, signature) in [
        ("copying", "pinned_object_moves", format!("{pair}; borrow o2; collect minor"), "pin_moved"),
        (
            "copying",
            "shared_object_is_copied_twice",
            format!("{pair}; store o1 slot=1 target=o2; collect full"),
            "split_object",
        ),
        ("copying", "data_is_scanned", format!("{pair}; decoy o2 target=o1; collect full"), "corruption"),
        (
            "copying",
            "weak_is_not_cleared",
            "new o1 slots=1 hold=weak rooted; new o2; store o1 slot=0 target=o2; collect minor".into(),
            "dangling_weak:weak_slot",
        ),
        (
            "copying",
            "no_write_barrier",
            format!("{pair}; collect minor; new o3; store o1 slot=1 target=o3; collect minor"),
            "lost_object:slot",
        ),
        (
            "copying",
            "copy_skips_barrier",
            format!(
                "{pair}; collect minor; new o3 slots=1; init o3 slot=0 target=o3; copy o1 slot=1 source=o3 from=0 count=1; collect minor"
            ),
            "lost_object:slot",
        ),
        ("tricolour", "data_is_scanned", format!("{pair}; new o3; decoy o2 target=o3; collect full"), "garbage_kept"),
        (
            "tricolour",
            "weak_is_cleared_early",
            format!("{pair}; root o2; weak o1; collect full"),
            "cleared_early:weak_slot",
        ),
        ("tricolour", "ephemerons_get_one_pass", format!("{chain}; collect full"), "cleared_early:ephemeron"),
        ("tricolour", "finalizer_runs_early", format!("{finalized}; collect full"), "wrong_finalization:early"),
        (
            "tricolour",
            "finalizer_runs_twice",
            format!("{finalized}; unroot o1; collect full; unroot o1; collect full"),
            "wrong_finalization:twice",
        ),
        (
            "tricolour",
            "initialising_skips_barrier",
            format!(
                "{pair}; collect start; new o3 slots=1 rooted; init o3 slot=0 target=o2; store o1 slot=0 target=null; collect finish"
            ),
            "lost_object:slot",
        ),
        (
            "tricolour",
            "new_root_stays_white",
            format!(
                "{pair}; collect start; publish o2; publish o1; t1 store o1 slot=0 target=null after=t0; t1 collect finish"
            ),
            "lost_object:root",
        ),
    ] {
        let [faulty, sound] = [defect, ""].map(|defect| {
            let lab = lab_with(collector, defect);
            lab.trace("trace.txt", &format!("profile collector; {lines}"));
            (replay(&lab, Path::new("trace.txt"), "gc.toml"), lab)
        });
        assert_eq!(
            (&faulty.0["finding"]["signature"], &sound.0["status"]),
            (&json!(signature), &json!("PASS")),
            "{defect}"
        );
        // No time to reduce, so that the program has the events as they stand.
        assert_eq!(faulty.1.run("minimize trace.txt -a gc.toml -o same.txt --time 0s").code, 0);
        assert_eq!([defect, ""].map(|it| faulty.1.reproduce(&json!("same.txt.c"), it)), [1, 0], "{defect}");
    }
}

#[test]
fn a_finding_draws_the_path_to_the_lost_object() {
    let lab = lab_with("tricolour", "no_write_barrier");
    let graph = &replay(&lab, &regression("collect-store-while-marking"), "gc.toml")["finding"]["graph"];
    assert_eq!(graph[0], "path: root -> o11 -1-> o14");
    assert!(graph.as_array().unwrap().contains(&json!("o14 (FREED)  -0-> o15")), "{graph:#}");
}

#[test]
fn a_long_chain_overflows_a_marker_that_recurses_and_not_the_oracle() {
    let lab = lab_with("tricolour", "marking_recurses");
    lab.manifest("sound.toml", "collected/tricolour.c", "", "api = \"port\"");
    assert_eq!(lab.run("graph chain --size 1000000 -a gc.toml -o chain.lmat").code, 0);
    let statuses = ["gc.toml", "sound.toml"].map(|it| replay(&lab, Path::new("chain.lmat"), it)["status"].clone());
    assert_eq!(statuses, ["CRASH", "PASS"]);
}

#[test]
fn interleavings_find_what_needs_as_many_steps_as_the_bound() {
    let lab = lab_with("tricolour", "no_write_barrier");
    lab.trace("hide.txt", "profile collector; new o1 slots=1 rooted; new o2 slots=1 rooted; new o3; store o1 slot=0 target=o3; store o2 slot=0 target=o3; store o1 slot=0 target=null");
    let explore = |words: &str| lab.run(&format!("explore {words} -a gc.toml --json")).json();
    let within = explore("interleavings hide.txt --bound 1");
    assert!(within["status"] == "PASS" && within["reason"].as_str().unwrap().contains("at most 1"), "{within}");
    assert_eq!(explore("interleavings hide.txt --bound 2")["findings"][0]["kind"], "lost_object");
    assert_eq!(explore("faults hide.txt")["status"], "UNSUPPORTED");

    std::fs::copy(regression("collect-store-while-marking"), lab.path("store.txt")).unwrap();
    let reason = explore("stop-the-world store.txt")["reason"].to_string();
    assert!(reason.contains("its own collections (FAIL) and full ones alone (5 reachable"), "{reason}");
}

#[test]
fn sound_collectors_pass_every_shape() {
    let lab = lab_with("tricolour", "");
    lab.manifest("copying.toml", "collected/copying.c", "", "api = \"port\"");
    lab.manifest("counting.toml", "collected/counting.c", "", "api = \"port\"");
    let [arena, dumpster] = ["gc_arena", "dumpster"].map(built_port);
    let installed = ["boehm", "python"].into_iter().filter(|name| lab.has_allocator(name));
    for candidate in ["gc.toml", "copying.toml", "counting.toml", &arena, &dumpster].into_iter().chain(installed) {
        for shape in SHAPES {
            assert_eq!(
                lab::outcome(lab.command(&format!("graph {shape} --size 1500 -o shape.lmat -a")).arg(candidate)).code,
                0
            );
            let verdict = replay(&lab, Path::new("shape.lmat"), candidate);
            assert!(
                verdict["status"] == "PASS" && verdict["collector"]["freed_objects"] != 0,
                "{candidate}, {shape}: {verdict:#}"
            );
        }
    }
}

#[test]
fn compare_shows_the_figures_of_collectors_apart() {
    let lab = lab_with("tricolour", "");
    lab.manifest("copying.toml", "collected/copying.c", "", "api = \"port\"");
    lab.trace("trace.txt", "profile collector; new o1 size=100 rooted; new o2 size=50; collect full");
    let outcome =
        lab.run("compare trace.txt -a gc.toml -a copying.toml -a glibc --time 0s --html report.html --json").json();
    for entry in &outcome["allocators"].as_array().unwrap()[..2] {
        let figures = &entry["collector"];
        let ratio =
            figures["allocated_bytes_per_second"].as_f64().unwrap() / figures["calls_per_second"].as_f64().unwrap();
        assert_eq!((ratio.round(), &figures["retained_bytes"]), (50.0, &json!(0)), "{entry:#}");
        assert_eq!(figures["pause_ns"]["samples"], entry["latency_ns"]["new"]["samples"].as_u64().unwrap() / 2);
    }
    assert_eq!(outcome["allocators"][2]["status"], "UNSUPPORTED");
    assert!(lab.read("report.html").contains("pause P50"));
}
