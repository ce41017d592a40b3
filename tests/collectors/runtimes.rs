//! The adapters for CPython, Boehm and Lua, on the installed libraries.

use std::path::Path;

use serde_json::json;

use crate::lab::{self, Lab};
use crate::replay;

#[test]
fn a_python_that_cannot_start_is_blocked_and_not_at_fault() {
    let lab = Lab::new();
    if lab.has_allocator("python") {
        lab.trace("trace.txt", "profile collector; new o1 rooted; collect full");
        let replay = lab::outcome(lab.command("replay trace.txt -a python --json").env("PYTHONHOME", lab.path("none")));
        assert_eq!(replay.json()["status"], "BLOCKED", "{replay:#?}");
    }
}

#[test]
fn python_frees_at_once_what_is_in_no_cycle() {
    let lab = Lab::new();
    if !lab.has_allocator("python") {
        return;
    }
    lab.trace(
        "trace.txt",
        "profile collector; new o1 slots=1 rooted; new o2 slots=1; store o1 slot=0 target=o2; new o3 slots=1; \
         store o3 slot=0 target=o3; new o4; finalizer o4 resurrects; new o5 rooted; unroot o1; collect full",
    );
    let census = &replay(&lab, Path::new("trace.txt"), "python")["collector"];
    assert_eq!(census["freed"], json!([{"event": 9, "objects": [1, 2]}, {"event": 10, "objects": [3]}]), "{census:#}");
    assert_eq!([&census["finalizers_run"], &census["reachable_objects"]], [1, 2]);
}

/// Each way of each event, on objects of many forms, for one thread. The objects' ids begin after `base`.
fn every_way(thread: u32, base: u32) -> String {
    let events = (0..32).flat_map(|way| {
        let [holder, target] = [1, 2].map(|offset| base + 2 * way + offset);
        [
            format!("new o{holder} slots=2 size={way} form={} rooted way={way}", 8 * way + way % 9),
            format!("new o{target} slots=1 hold=weak"),
            format!("store o{holder} slot=1 target=o{target} way={way}"),
            format!("store o{target} slot=0 target=o{holder} way={}", way % 16),
            format!("finalizer o{target} way={way}"),
            format!("collect {}", ["minor", "full"][way as usize % 2]),
            format!("unroot o{holder}"),
        ]
    });
    events.map(|event| format!("t{thread} {event};")).collect()
}

#[test]
fn python_passes_in_every_way() {
    let lab = Lab::new();
    if lab.has_allocator("python") {
        lab.trace("trace.txt", &format!("profile collector; {} collect full", every_way(0, 0)));
        let verdict = replay(&lab, Path::new("trace.txt"), "python");
        assert!(verdict["status"] == "PASS" && verdict["collector"]["freed_objects"] == 64, "{verdict:#}");
    }
}

#[test]
fn boehm_passes_in_every_way_with_parallel_markers_and_overlapping_mutators() {
    let lab = Lab::new();
    if lab.has_allocator("boehm") {
        let threads: String = (0..3).map(|thread| every_way(thread, 100 * thread)).collect();
        let header = "profile collector; concurrency jittered; env GC_MARKERS=4";
        lab.trace("trace.txt", &format!("{header}; {threads} t1 detach; barrier; collect full"));
        let verdict = replay(&lab, Path::new("trace.txt"), "boehm");
        assert!(verdict["status"] == "PASS" && verdict["collector"]["objects"] == 192, "{verdict:#}");
    }
}

/// Boehm aborts if the first use of finalizers, links or typed objects gets no memory, which is no fault of its collector.
#[test]
fn boehm_is_not_refused_the_memory_for_its_own_tables() {
    let lab = Lab::new();
    if lab.has_allocator("boehm") {
        let filling: String =
            (2..60).map(|id| format!("refuse count=9; new o{id} size={} rooted;", 40_000 / id)).collect();
        let typed = format!("new o1 slots=1 rooted; {filling} refuse count=9; store o1 slot=0 target=o1 way=17");
        let finalized = "refuse count=2 every=2 lasting; new o1 slots=4 rooted; new o2 slots=1 form=4; \
            store o1 slot=0 target=o2 way=20; collect start; new o3; store o1 slot=1 target=o3 way=31; store o2 slot=0 target=o1 way=31";
        for lines in [&typed, finalized] {
            lab.trace("trace.txt", &format!("profile collector; {lines}"));
            let verdict = replay(&lab, Path::new("trace.txt"), "boehm");
            assert_eq!(verdict["status"], "PASS", "{verdict:#}");
        }
    }
}

/// The installed release may have real bugs, so this keeps to what every release gets right.
#[test]
fn lua_keeps_each_kind_of_edge_and_honours_weakness_and_finalizers() {
    let lab = Lab::new();
    if !lab.has_allocator("lua") {
        return;
    }
    let links: String = (2..=8)
        .map(|id| {
            format!("new o{id} slots=1 size=9 form={id}; store o{} slot=0 target=o{id}; collect mark steps=3;", id - 1)
        })
        .collect();
    let weak =
        "new o9 slots=1 hold=weak rooted; new o10; store o9 slot=0 target=o10; new o11; store o9 slot=class target=o11";
    let ephemeron = "new o12 hold=ephemeron rooted; store o12 slot=0 target=o8; new o13; store o12 slot=1 target=o13";
    let ending = "new o14 form=2; finalizer o14 resurrects; collect minor; collect minor; collect full; collect full";
    lab.trace(
        "trace.txt",
        &format!("profile collector; new o1 slots=1 rooted; {links} collect full; {weak}; {ephemeron}; {ending}"),
    );
    let verdict = replay(&lab, Path::new("trace.txt"), "lua");
    let counts = ["freed_objects", "weak_slots_cleared", "finalizers_run", "reachable_objects", "skipped"];
    assert_eq!(counts.map(|it| verdict["collector"][it].clone()), [1, 1, 1, 13, 0], "{verdict:#}");
}
