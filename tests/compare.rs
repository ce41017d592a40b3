//! `compare` on traces and on programs. No test here depends on how fast the machine is.

mod lab;

use std::io::Write;
use std::process::{Command, Stdio};

use lab::{Lab, is_there, outcome};
use lmatrace::{Event, Header, Op, Origin, Trace};
use serde_json::{Value, json};

const QUICKLY: &str = "compare --time 0s --idle 0s";
const MIB: u64 = 1 << 20;

/// Allocates `count` blocks and frees them.
fn save_trace(lab: &Lab, count: u64, size: u64) {
    let mut trace = Trace::new(Header::new(Origin::Generated));
    let ops = (1..=count).map(|object| Op::malloc(object, size)).chain((1..=count).map(Op::free));
    trace.events.extend(ops.map(|op| Event::new(0, op)));
    trace.save(&lab.path("it.lmat")).unwrap();
}

fn witnesses(lab: &Lab, defects: &[&str]) -> String {
    defects.iter().for_each(|defect| lab.manifest(&format!("{defect}.toml"), "witness.c", defect, ""));
    defects.iter().map(|defect| format!(" -a {defect}.toml")).collect()
}

fn entry<'a>(result: &'a Value, name: &str) -> &'a Value {
    result["allocators"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn a_candidate_that_fails_or_refuses_is_never_ranked() {
    let lab = Lab::new();
    save_trace(&lab, 2000, 2000);
    let candidates = witnesses(&lab, &["overlapping", "stingy", "slow"]);
    let outcome = lab.run(&format!("{QUICKLY} it.lmat --json -a empty {candidates}"));
    let result = outcome.json();
    assert_eq!(
        json!([outcome.code, result["fastest"], result["leanest"], result["recommendation"]["name"]]),
        json!([1, ["slow"], ["slow"], "slow"])
    );
    for (name, status) in [("overlapping", "FAIL"), ("stingy", "INCOMPLETE")] {
        let entry = entry(&result, name);
        assert_eq!(json!([entry["status"], entry["seconds"], entry["peak_rss_bytes"]]), json!([status, null, null]));
    }
    assert!(entry(&result, "empty")["seconds"]["median"].as_f64().unwrap() > 0.0);
}

#[test]
fn memory_is_the_heap_s_own_and_needs_touched_pages() {
    let lab = Lab::new();
    save_trace(&lab, 1024, 16 << 10);
    let candidates = witnesses(&lab, &["fat", "plain"]);
    let result = lab.run(&format!("{QUICKLY} it.lmat --json -a glibc {candidates}")).json();
    let peak = |result: &Value, name| entry(result, name)["peak_rss_bytes"].as_u64().unwrap();
    let at_end = |name| entry(&result, name)["memory"]["timeline"].as_array().unwrap().last().unwrap().clone();
    assert!((16 * MIB..19 * MIB).contains(&peak(&result, "plain")), "{result}");
    assert!(peak(&result, "fat") > 19 * MIB && !result["leanest"].as_array().unwrap().contains(&json!("fat")));
    assert_eq!(json!([at_end("glibc")["calls"], at_end("glibc")["live_bytes"]]), json!([2048, 0]));
    assert!(peak(&result, "glibc") >= 16 * MIB && at_end("glibc")["rss_bytes"].as_u64().unwrap() < 3 * MIB);

    save_trace(&lab, 4, 16 * MIB);
    assert!(peak(&lab.run(&format!("{QUICKLY} it.lmat --json -a glibc --no-touch")).json(), "glibc") < 16 * MIB);
}

#[test]
fn each_call_counts_under_its_operation_and_tails_need_samples() {
    let lab = Lab::new();
    lab.trace(
        "it.txt",
        "alloc o1 size=64; alloc o2 size=64; calloc o3 count=2 size=8; realloc o1 size=32; realloc o1 size=16;\
         realloc o2 size=900; free null; free o1; t1 free o2 after=t0; t1 free o3; alloc size=18446744073709551615 failed",
    );
    let candidates = witnesses(&lab, &["plain"]);
    let latencies =
        |trace| lab.run(&format!("{QUICKLY} {trace} --json {candidates}")).json()["allocators"][0]["latency_ns"].take();
    let few = latencies("it.txt");
    let samples: Value = few.as_object().unwrap().iter().map(|(name, it)| (name, it["samples"].clone())).collect();
    let expected = json!({"malloc": 10, "calloc": 5, "realloc_in_place": 10, "realloc_moved": 5,
        "free_local": 5, "free_remote": 10, "free_null": 5});
    assert_eq!(samples, expected);
    assert_eq!(json!([few["malloc"]["status"], few["malloc"]["p99"]]), json!(["INSUFFICIENT_SAMPLES", null]));

    save_trace(&lab, 20_000, 16);
    let many = latencies("it.lmat");
    let figures = ["p50", "p90", "p95", "p99", "p99_9", "max"].map(|name| many["malloc"][name].as_f64().unwrap());
    assert!(figures[0] > 0.0 && figures.is_sorted(), "{many}");
}

#[test]
fn in_a_long_trace_each_call_is_timed_once() {
    let lab = Lab::new();
    let mut trace = Trace::new(Header::new(Origin::Generated));
    for object in 1..=1_000_000 {
        let process = object as u32 / 1000 % 2;
        trace.events.extend([Op::malloc(object, 8), Op::free(object)].map(|op| Event { process, ..Event::new(0, op) }));
    }
    trace.save(&lab.path("it.lmat")).unwrap();
    let result = lab.run(&format!("{QUICKLY} it.lmat --json -a glibc")).json();
    let malloc = &result["allocators"][0]["latency_ns"]["malloc"];
    assert_eq!(json!([result["repetitions"], malloc["samples"], malloc["status"]]), json!([5, 1_000_000, "PASS"]));
}

/// Runs a shell script that first writes down its allocator and its input.
fn compare_script(lab: &Lab, options: &str, script: &str) -> (Value, String, Vec<String>) {
    lab.write("runs", "");
    let script = format!("read -r line; echo \"${{DEFECT:-none}} $line\" >> runs; echo chatter; {script}");
    let mut command = lab.command(&format!("{QUICKLY} --json -a glibc {options} -- sh -c"));
    let mut child =
        command.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input\n").unwrap();
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let result = serde_json::from_slice(&output.stdout).unwrap_or_else(|cause| panic!("{cause}: {stderr}"));
    (result, stderr, lab.read("runs").lines().map(str::to_owned).collect())
}

#[test]
fn the_program_runs_again_with_its_input_unless_told_not_to() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    let (result, stderr, runs) = compare_script(&lab, &candidates, "");
    assert!(stderr.find("will run again").unwrap() < stderr.find("chatter").unwrap());
    let count = |run| runs.iter().filter(|&it| it == run).count();
    assert_eq!((count("none input"), count("plain input"), runs.len()), (6, 5, 11), "{result}");
    assert_eq!(entry(&result, "plain")["real"]["runs"], 5);

    let (result, stderr, runs) = compare_script(&lab, &format!("{candidates} --no-confirm -o kept.lmat"), "");
    assert!(runs.len() == 1 && !stderr.contains("again") && result["recommendation"]["confirmed"] == false);
    assert_eq!(lab.run("info kept.lmat --json").json()["calls"], result["workload"]["calls"]);
}

#[test]
fn an_allocator_is_blamed_for_a_failing_run_only_if_the_program_passes_without_it() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    let (result, ..) = compare_script(&lab, &candidates, "test -z \"$DEFECT\"");
    assert!(entry(&result, "plain")["real_failure"].as_str().unwrap().contains("exit status: 1"));
    assert_eq!(result["recommendation"]["name"], "glibc");

    let (result, ..) = compare_script(&lab, &candidates, "mkdir once");
    assert_eq!(
        json!([entry(&result, "plain")["real_failure"], result["recommendation"]["confirmed"]]),
        json!([null, false])
    );
    assert!(result["caveats"][0].as_str().unwrap().contains("when run again"), "{result}");
}

#[test]
fn the_line_that_applies_it_works_in_a_shell() {
    let lab = Lab::new();
    lab.manifest("it.toml", "witness.c", "it's $a; b", "");
    let mut command = lab.command(&format!("{QUICKLY} --json --no-confirm -a it.toml -- sh -c"));
    let result = outcome(command.arg("echo \"$DEFECT\"; grep -c libplain /proc/$$/maps")).json();
    let applied = outcome(Command::new("sh").arg("-c").arg(result["recommendation"]["apply"].as_str().unwrap()));
    assert!(applied.code == 0 && applied.stdout.starts_with("it's $a; b\n"), "{applied:#?}");
}

#[test]
fn a_copy_of_the_c_library_is_that_library() {
    let lab = Lab::new();
    let library = |name| lab.run(&format!("allocators {name} --json")).json()["allocators"][0]["library"].take();
    std::fs::copy(library("glibc").as_str().unwrap(), lab.path("copy.so")).unwrap();
    assert_eq!(library("copy.so"), library("glibc"));
}

#[test]
fn bad_input_leaves_an_earlier_report_alone() {
    let lab = Lab::new();
    lab.write("report.html", "earlier");
    lab.trace("dead.txt", "free o1");
    lab.trace("idle.txt", "attach");
    for (words, cause) in [
        ("dead.txt -a glibc", "o1 is not live"),
        ("idle.txt -a glibc", "no allocator call"),
        ("absent.txt -a glibc", "absent.txt"),
        ("/bin/sh -a glibc", "compare -- /bin/sh"),
        ("report.html -a glibc", "is the input"),
        ("-a nonesuch -- touch ran", "nonesuch"),
        ("-a glibc -- ./absent", "cannot run"),
    ] {
        let outcome = lab.run(&format!("{QUICKLY} --html report.html {words}"));
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{outcome:#?}");
    }
    assert!(lab.read("report.html") == "earlier" && !lab.path("ran").exists());
}

#[test]
fn the_report_stands_alone_and_keeps_names_as_text() {
    let lab = Lab::new();
    save_trace(&lab, 100, 300);
    lab.manifest("it.toml", "witness.c", "", "name = '<img src=x> & co'");
    assert_eq!(lab.run(&format!("{QUICKLY} it.lmat -a glibc -a it.toml --html report.html")).code, 0);
    let page = lab.read("report.html");
    assert!(["<img", "<script", "http:", "https:", "NaN", "inf,"].iter().all(|it| !page.contains(it)), "{page}");

    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]);
    browser.args(["--user-data-dir=profile", "report.html"]).current_dir(lab.path(""));
    let shown = browser.output();
    if is_there("chromium", shown.is_ok()) {
        let dom = String::from_utf8(shown.unwrap().stdout).unwrap();
        let parts = ["<h1>", "&lt;img src=x&gt; &amp; co", "Memory over time", "P99.9", "by size", "by lifetime"];
        let places = parts.map(|part| dom.find(part).unwrap_or_else(|| panic!("no {part} in {dom}")));
        assert!(places.is_sorted() && dom.matches("<polyline class=\"line c1\"").count() >= 3, "{dom}");
    }
}
