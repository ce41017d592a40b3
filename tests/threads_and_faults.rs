//! Schedules, injected faults, detectors and misuse.

mod lab;

use lab::{Lab, is_there};
use serde_json::json;

const TWO_THREADS: &str = "alloc o1 size=8; t1 alloc o2 size=64; t2 free o1 after=t0; t2 alloc o3 size=64";

fn racy(defect: &str, trace: &str) -> Lab {
    let lab = Lab::new();
    lab.manifest("it.toml", "racy.c", defect, "[contract]\nreclaims = false\nfork = true");
    lab.trace("it.txt", trace);
    lab
}

#[test]
fn each_race_is_found_and_then_shows_every_time() {
    for (defect, how, signature) in [
        ("unlocked", "schedules", "overlap"),
        ("lock_order", "pct", "deadlock"),
        ("too_polite", "schedules", "livelock"),
    ] {
        let lab = racy(defect, TWO_THREADS);
        let explored = lab.run(&format!("explore {how} it.txt -a it.toml --runs 200 --json")).json();
        let finding = &explored["findings"][0];
        assert_eq!(
            json!([explored["status"], finding["signature"], finding["reproduced"]]),
            json!(["FAIL", signature, finding["runs"]])
        );
        let trace = finding["trace"].as_str().unwrap();
        assert_eq!(lab.read(trace).matches("preempt").count(), 1);
        // The program runs as a plain build, and stops the call itself.
        if defect == "unlocked" {
            assert_eq!(lab.reproduce(&finding["reproducer"], defect), 1);
        }
        assert_eq!(lab.run(&format!("replay {trace} -a it.toml --json")).json()["finding"]["signature"], signature);
        assert_eq!(lab.run(&format!("replay {trace} -a glibc --json")).json()["status"], "UNSUPPORTED");
    }
}

/// Replays a controlled trace on an allocator that loses an update if a call stops between its load and its store. It has
/// no plain access to shared memory, so its points are the same with any compiler.
#[test]
fn a_program_stops_a_call_or_an_exit_at_each_line_that_its_trace_names() {
    let lab = Lab::new();
    lab.manifest("it.toml", "racy_exit.c", "rewinds", "prefix = 'bump_'");
    let [first, second] =
        [3, 4].map(|line| format!("t1 preempt function=_exit_of_thread line=+{line} kind=load events=1"));
    // An exit from the last round of destructors cannot be stopped.
    let late = format!("t2 destructor round=4; {}; t2 detach", [&first[..]; 2].join(";").replace("t1", "t2"));
    let calls = format!("t1 detach; t2 alloc o2 size=8; t2 alloc o3 size=8; {late}; t0 alloc o4 size=8");
    lab.trace("it.txt", &format!("concurrency controlled; attach; t1 alloc o1 size=8; {first}; {second}; {calls}"));
    let found = lab.run("minimize it.txt -a it.toml -o same.txt --time 0s --json").json();
    assert_eq!(found["signature"], "overlap", "{found:#}");
    assert_eq!(["rewinds", ""].map(|defect| lab.reproduce(&found["reproducer"], defect)), [1, 0]);
}

fn replay_lost_update(lines: &str) -> serde_json::Value {
    let lab = Lab::new();
    lab.manifest("it.toml", "lost_update.c", "", "[contract]\nreclaims = false");
    lab.trace("it.txt", &format!("concurrency controlled; {lines}"));
    lab.run("replay it.txt -a it.toml --json").json()
}

#[test]
fn released_point_numbers_keep_their_meaning() {
    for (point, status) in [(1, "PASS"), (2, "FAIL"), (3, "FAIL"), (4, "INCOMPLETE")] {
        let lines = format!("preempt point={point} events=1; alloc o1 size=8; t1 alloc o2 size=8");
        assert_eq!(replay_lost_update(&lines)["status"], status, "point {point}");
    }
}

const BEFORE_STORE: &str = "preempt function=lossy_malloc line=+8 kind=store";

#[test]
fn a_preempted_call_goes_on_where_the_file_says() {
    for (end, meanwhile, status) in [
        ("", "t1 alloc o2 size=8", "FAIL"),
        ("", "t1 maintain; resume; t1 alloc o2 size=8", "PASS"),
        ("", "t1 maintain; maintain; t1 alloc o2 size=8", "PASS"),
        ("events=1", "t1 maintain; t1 alloc o2 size=8", "PASS"),
        ("events=2", "t1 maintain; maintain; t1 alloc o2 size=8", "FAIL"),
        // No event has to finish for a pause to end.
        ("", &format!("t1 {BEFORE_STORE}; t1 alloc o2 size=8; resume"), "FAIL"),
        // A free waits for the preempted call only if it is that call's own object.
        ("", "t1 free o9 after=t0; t1 alloc o2 size=8; resume", "FAIL"),
        ("", "t1 free o1 after=t0; t1 alloc o2 size=8; resume", "PASS"),
    ] {
        let lines = format!("alloc o9 size=8; {BEFORE_STORE} {end}; alloc o1 size=8; {meanwhile}");
        assert_eq!(replay_lost_update(&lines)["status"], status, "{lines}");
    }
}

#[test]
fn a_preemption_that_no_longer_applies_is_not_a_pass() {
    for gone in
        [BEFORE_STORE.replace("+8", "+7"), BEFORE_STORE.replace("lossy", "old"), format!("{BEFORE_STORE} nth=2")]
    {
        let verdict = replay_lost_update(&format!("{gone}; alloc o1 size=8; t1 alloc o2 size=8"));
        assert_eq!(verdict["status"], "INCOMPLETE", "{gone}");
        assert!(verdict["reason"].as_str().unwrap().contains("preemption of event 2 no longer applies"), "{verdict}");
    }
}

#[test]
fn a_found_schedule_survives_other_flags_and_an_edit_above_its_function() {
    let lab = racy("unlocked", TWO_THREADS);
    let explored = lab.run("explore schedules it.txt -a it.toml --json").json();
    lab.write("longer.c", format!("\n\n\n{}", std::fs::read_to_string(lab::fixture("racy.c")).unwrap()));
    for level in ["-O0", "-O1", "-O3"] {
        lab.write("it.toml", format!("sources = ['longer.c']\ncflags = ['{level}']\nenv = {{ DEFECT = 'unlocked' }}"));
        let words = format!("replay {} -a it.toml --json", explored["findings"][0]["trace"].as_str().unwrap());
        assert_eq!(lab.run(&words).json()["finding"]["signature"], "overlap", "{level}");
    }
}

#[test]
fn a_livelock_stays_one_while_it_is_reduced() {
    let calls: String = (1..=30).map(|object| format!("t{} alloc o{object} size=8;", object % 5)).collect();
    let lab = racy("too_polite", &calls);
    let explored = lab.run("explore pct it.txt -a it.toml --runs 8 --seed 1 --json").json();
    assert_eq!(explored["findings"][0]["signature"], "livelock");
    // A search reduces for only a few seconds, in which a busy machine does not get far.
    let trace = explored["findings"][0]["trace"].as_str().unwrap();
    let reduced = lab.run(&format!("minimize {trace} -a it.toml -o small.txt --json")).json();
    assert_eq!(reduced["signature"], "livelock");
    assert!(reduced["calls"].as_u64() <= Some(10) && !lab.read("small.txt").contains("t3 "), "{reduced}");
}

#[test]
fn a_call_can_stop_between_an_atomic_and_a_system_call() {
    let lab = racy("late_purge", "alloc o1 size=8192; free o1; t1 alloc o2 size=8192");
    let explored = lab.run("explore schedules it.txt -a it.toml --bound 1 --json").json();
    assert_eq!(explored["findings"][0]["signature"], "corruption");
}

#[test]
fn a_race_of_free_threads_is_given_a_schedule_where_there_are_sources() {
    let calls: String = (1..=40).map(|object| format!("t{} alloc o{object} size=8;", 1 + object % 2)).collect();
    let lab = racy("dawdles", &format!("alloc o99 size=8; t1 attach; t2 attach; barrier; {calls}"));
    let reduced = lab.run("minimize it.txt -a it.toml -o small.txt --json").json();
    assert_eq!(json!([reduced["calls"], reduced["reproduced"]]), json!([2, reduced["runs"]]));
    assert!(lab.read("small.txt").contains("concurrency controlled"));
}

#[test]
fn a_race_in_a_plain_library_gets_its_rate_and_a_program_that_loops() {
    let lab = Lab::new();
    lab.library("libracy.so", "racy.c", &[]);
    lab.write("it.toml", "library = 'libracy.so'\nenv = { DEFECT = 'dawdles' }");
    let calls: String = (1..=40).map(|object| format!("t{} alloc o{object} size=8;", 1 + object % 2)).collect();
    lab.trace("it.txt", &format!("alloc o99 size=8; t1 attach; t2 attach; barrier; {calls}"));
    let reduced = lab.run("minimize it.txt -a it.toml -o small.txt --json").json();
    let [reproduced, runs] = ["reproduced", "runs"].map(|field| reduced[field].as_u64().unwrap());
    assert!(reproduced > 0 && runs > 1, "{reduced}");
    assert!(lab.read("small.txt.c").contains("time(NULL) < start + 10"));
    assert_eq!(["dawdles", ""].map(|defect| lab.reproduce(&reduced["reproducer"], defect)), [1, 0]);
}

#[test]
fn a_sound_build_passes_every_schedule_within_the_bound() {
    let lab = racy("", TWO_THREADS);
    let runs = |bound| {
        let explored = lab.run(&format!("explore schedules it.txt -a it.toml --bound {bound} --json")).json();
        assert_eq!(explored["status"], "PASS");
        explored["runs"].as_u64().unwrap()
    };
    assert!(runs(0) == 1 && runs(1) > 20);
    assert_eq!(lab.run("explore schedules it.txt -a it.toml --time 0s --json").json()["status"], "INCOMPLETE");
}

/// Tries every schedule of two calls with one preemption, on the allocator that takes its lock in this way.
fn explore_waiting(lab: &Lab, way: &str) -> serde_json::Value {
    lab.manifest("it.toml", "waiting.cpp", way, "cflags = ['-std=c++20', '-mcx16']\n[contract]\nreclaims = false");
    lab.trace("it.txt", "attach; t1 alloc o1 size=8; t2 alloc o2 size=8; t1 detach");
    lab.run("explore schedules it.txt -a it.toml --bound 1 --json").json()
}

#[test]
fn every_sound_way_of_waiting_passes_the_controlled_scheduler() {
    let (lab, source) = (Lab::new(), std::fs::read_to_string(lab::fixture("waiting.cpp")).unwrap());
    let ways = source.lines().filter_map(|line| line.strip_prefix("    {\"")?.split('"').next());
    let ways: Vec<_> = ways.filter(|way| !way.starts_with("broken")).collect();
    assert!(ways.len() > 30);
    let outcomes = ways.into_iter().map(|way| (way, explore_waiting(&lab, way)));
    let failed: Vec<_> = outcomes.filter(|(_, explored)| explored["status"] != "PASS").collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn threads_that_wait_for_each_other_are_found_however_they_wait() {
    let lab = Lab::new();
    for (way, signature) in [
        ("broken_timed_order", "deadlock"),
        ("broken_try_order", "livelock"),
        ("broken_signal", "deadlock"),
        ("broken_wake", "deadlock"),
    ] {
        assert_eq!(explore_waiting(&lab, way)["findings"][0]["signature"], signature, "{way}");
    }
}

#[test]
fn a_child_that_inherits_a_held_lock_is_a_hang() {
    let lab = racy("", "attach; t1 alloc o1 size=8; fork");
    assert_eq!(lab.run("explore schedules it.txt -a it.toml --json").json()["findings"][0]["signature"], "hang:fork");
    lab.manifest("it.toml", "racy.c", "", "");
    assert_eq!(lab.run("replay it.txt -a it.toml --json").json()["status"], "UNSUPPORTED");
}

#[test]
fn the_sweep_finds_each_way_of_mishandling_a_refusal() {
    for (defect, kind) in [("unchecked", json!("crash")), ("wedged", json!("no_recovery")), ("", json!(null))] {
        let lab = racy(defect, "alloc o1 size=8; free o1");
        let explored = lab.run("explore faults it.txt -a it.toml --json").json();
        let finding = &explored["findings"][0];
        assert_eq!(
            json!([finding["kind"], explored["status"]]),
            json!([kind, if defect.is_empty() { "PASS" } else { "FAIL" }])
        );
        if !defect.is_empty() {
            assert_eq!(
                [lab.reproduce(&finding["reproducer"], defect), lab.reproduce(&finding["reproducer"], "")],
                [1, 0]
            );
        }
    }
}

#[test]
fn an_injection_that_never_fired_is_not_a_pass() {
    for (injection, allocator, expected) in [
        ("fault site=mmap", "it.toml", json!([0, "PASS", 1])),
        ("fault site=mmap nth=2", "it.toml", json!([3, "INCOMPLETE", 0])),
        ("fault site=growth lasting", "glibc", json!([3, "INCOMPLETE", 0])),
        ("limit bytes=0", "glibc", json!([0, "PASS", 1])),
    ] {
        let lab = racy("", &format!("{injection}; alloc o1 size=9000000; recover; alloc o2 size=9000000"));
        let outcome = lab.run(&format!("replay it.txt -a {allocator} --json"));
        assert_eq!(
            json!([outcome.code, outcome.json()["status"], outcome.json()["faults_fired"]]),
            expected,
            "{injection}"
        );
    }
}

#[test]
fn each_sanitizer_reports_its_own_fault_and_passes_the_sound_build() {
    let trace = format!("attach; t1 attach; t2 attach; barrier; {TWO_THREADS}");
    for (tool, defect, signature) in [
        ("asan", "out_of_bounds", "detector:asan:global-buffer-overflow:racy_malloc"),
        ("ubsan", "signed_overflow", "detector:ubsan:signed-integer-overflow"),
        ("tsan", "unlocked", "detector:tsan:data-race:bump"),
    ] {
        let replay =
            |defect| racy(defect, &trace).run(&format!("replay it.txt -a it.toml --detector {tool} --json")).json();
        let sound = replay("");
        if is_there(tool, sound["status"] != "BLOCKED") {
            // ThreadSanitizer misses a race now and then.
            let seen = (0..5).map(|_| replay(defect)["finding"]["signature"].take()).find(|seen| !seen.is_null());
            assert_eq!(json!([sound["status"], seen]), json!(["PASS", signature]));
        }
    }
}

#[test]
fn the_program_for_a_sanitizers_report_or_for_misuse_tells_the_builds_apart() {
    let lab = racy("out_of_bounds", TWO_THREADS);
    if is_there("asan", lab.run("replay it.txt -a it.toml --detector asan --json").json()["status"] != "BLOCKED") {
        let found = lab.run("minimize it.txt -a it.toml --detector asan -o asan.txt --json").json();
        assert_eq!(["out_of_bounds", ""].map(|defect| lab.reproduce(&found["reproducer"], defect)), [1, 0]);
    }
    lab.manifest("it.toml", "hardened.c", "sloppy", "");
    lab.trace("it.txt", "profile misuse; alloc o1 size=48; abuse o1 kind=double_free");
    let found = lab.run("minimize it.txt -a it.toml -o misuse.txt --json").json();
    assert_eq!(["sloppy", ""].map(|defect| lab.reproduce(&found["reproducer"], defect)), [1, 0]);
}

#[test]
fn valgrind_runs_only_where_it_is_installed() {
    let lab = racy("", TWO_THREADS);
    lab.library("libracy.so", "racy.c", &[]);
    let words = "replay it.txt -a ./libracy.so --detector valgrind --json";
    assert_eq!(lab::outcome(lab.command(words).env("PATH", "")).json()["status"], "BLOCKED");
    if is_there("valgrind", std::process::Command::new("valgrind").arg("--version").output().is_ok()) {
        assert_eq!(lab.run(words).json()["status"], "PASS");
    }
}

#[test]
fn only_the_expected_way_of_dying_is_a_detection() {
    let lab = Lab::new();
    for (source, defect, contract, code, double_free, overflow) in [
        ("hardened.c", "", "", 0, "EXPECTED_DETECTION", "EXPECTED_DETECTION"),
        ("hardened.c", "sloppy", "", 1, "CRASH", "EXPECTED_DETECTION"),
        ("racy.c", "", "detects = ['double_free']", 1, "FAIL", "UNSUPPORTED"),
    ] {
        lab.manifest("it.toml", source, defect, &format!("[contract]\n{contract}"));
        let outcome = lab.run("misuse -a it.toml --json");
        let cases = outcome.json()["cases"].take();
        let status =
            |id: &str| cases.as_array().unwrap().iter().find(|case| case["id"] == id).unwrap()["status"].clone();
        assert_eq!(
            json!([outcome.code, status("double_free/48"), status("overflow/48")]),
            json!([code, double_free, overflow]),
            "{cases:#}"
        );
    }
}

#[test]
fn the_lab_leaves_the_program_break_to_an_allocator_that_moves_it() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        #include <unistd.h>
        static char *end;
        void *it_malloc(size_t size) {
            if (size > 64) return 0;
            char *block = sbrk(64);
            if (end && block != end) abort();
            return end = block + 64, block;
        }
        void it_free(void *block) {}",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'");
    let calls: String = (1..=1000).map(|id| format!("t{id} alloc o{id} size=8; barrier;")).collect();
    lab.trace("it.txt", &format!("attach; {calls}"));
    assert_eq!(lab.run("replay it.txt -a it.toml --json").json()["status"], "PASS");
}
