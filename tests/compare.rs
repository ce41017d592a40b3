//! `compare` on traces and on programs. No test here depends on how fast the machine is.

mod lab;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use lab::{Lab, is_there, outcome};
use lmatrace::{Event, Header, Op, Origin, Trace};
use rustix::process::{Pid, Signal};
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
    // The lab's own share differs between two workers by up to half of what counts as a tie.
    assert!(
        peak(&result, "glibc") >= 16 * MIB - (64 << 10) && at_end("glibc")["rss_bytes"].as_u64().unwrap() < 3 * MIB
    );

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
    assert_eq!((count("none input"), count("plain input"), runs.len()), (9, 8, 17), "{result}");
    assert_eq!(entry(&result, "plain")["real"]["runs"], 7);
    assert_eq!(
        json!([result["recommendation"]["name"], result["recommendation"]["confirmed"]]),
        json!(["glibc", false])
    );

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

/// Builds `body` as the `main` of a program named `app`.
fn build(lab: &Lab, body: &str, flags: &[&str]) {
    let includes = ["stdio", "stdlib", "string", "sys/wait", "time", "unistd"].map(|it| format!("#include <{it}.h>\n"));
    lab.write("app.c", format!("{}int main(void) {{ {body} }}", includes.concat()));
    let built = outcome(Command::new("cc").args(["app.c", "-o", "app"]).args(flags).current_dir(lab.path("")));
    assert_eq!(built.code, 0, "{}", built.stderr);
}

/// Far more calls than a shell around it makes.
const CALLS: &str = "for (int i = 0; i < 20000; i++) free(malloc(50));";

fn library_of(lab: &Lab, candidate: &str) -> String {
    lab.run(&format!("allocators {candidate} --json")).json()["allocators"][0]["library"].as_str().unwrap().into()
}

#[test]
fn the_line_that_applies_it_works_in_a_shell_and_only_the_terminal_shows_arguments() {
    let lab = Lab::new();
    lab.manifest("it.toml", "witness.c", "it's $a; b", "");
    // The program's own allocator fails its check, so the other one is advised whatever the times are.
    lab.library("libown.so", "misaligned.c", &[]);
    let script = "echo \"$DEFECT\"; grep -c libplain /proc/$$/maps; ! grep libown /proc/$$/maps # swordfish";
    let compare = |options: &str| {
        let mut command = lab.command(&format!("{QUICKLY} --no-confirm -a it.toml {options} -- sh -c"));
        outcome(command.arg(script).env("LD_PRELOAD", "./libown.so")).stdout
    };
    let json = compare("--json --html report.html");
    assert!(!json.contains("swordfish") && !lab.read("report.html").contains("swordfish"), "{json}");
    let (result, text) = (serde_json::from_str::<Value>(&json).unwrap(), compare(""));
    for line in [result["recommendation"]["apply"].as_str().expect(&json), text.lines().last().unwrap()] {
        let applied = outcome(Command::new("sh").args(["-c", line, "sh", "-c", script]));
        assert!(applied.code == 0 && applied.stdout.starts_with("it's $a; b\n"), "{line}: {applied:#?}");
    }
    assert!(text.contains("swordfish"), "{text}");
}

#[test]
fn a_much_faster_allocator_is_not_ruled_out() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    // Only the recorded run, which is the first, is slow.
    let (result, ..) = compare_script(&lab, &candidates, "if mkdir once; then sleep 1; else sleep 0; fi");
    assert_eq!(json!([entry(&result, "plain")["real"]["runs"], result["caveats"]]), json!([7, []]), "{result}");
}

#[test]
fn a_trace_that_names_its_allocator_has_that_baseline() {
    let lab = Lab::new();
    if lab.has_allocator("jemalloc") {
        lab.trace("it.txt", "allocator name=jemalloc\nalloc o1 size=8\nfree o1");
        let result = lab.run("compare it.txt -a glibc -a jemalloc --json").json();
        assert_eq!(json!([result["baseline"], result["recommendation"]["name"]]), json!(["jemalloc", "jemalloc"]));
    }
}

#[test]
fn the_baseline_is_what_the_working_process_uses() {
    let lab = Lab::new();
    if !lab.has_allocator("jemalloc") {
        return;
    }
    let jemalloc = library_of(&lab, "jemalloc");
    let compare = |command: &str, preload: &str| {
        let mut command = lab.command(&format!("{QUICKLY} --json -a glibc -- {command}"));
        let result = outcome(command.env("LD_PRELOAD", preload)).json();
        assert_eq!(json!([result["baseline"], entry(&result, "jemalloc")["status"]]), json!(["jemalloc", "PASS"]));
        entry(&result, "glibc")["real"].is_object()
    };
    build(&lab, CALLS, &[]);
    assert!(compare("./app", &jemalloc), "the user's own preload can be taken away");
    lab.write("wrapper", format!("LD_PRELOAD={jemalloc} ./app"));
    assert!(!compare("sh wrapper", ""));
    build(&lab, CALLS, &["-Wl,--no-as-needed", &jemalloc]);
    assert!(!compare("env -i ./app", ""));
}

#[test]
fn real_runs_count_only_where_the_allocator_serves_the_work() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    let compare = |script| compare_script(&lab, &candidates, script).0;
    build(&lab, CALLS, &[]);
    assert!(entry(&compare("./app"), "plain")["real"].is_object());
    for script in ["env -i ./app", "LD_PRELOAD= ./app"] {
        let result = compare(script);
        let plain = entry(&result, "plain");
        assert!(plain["real"].is_null() && plain["real_remark"].as_str().unwrap().contains("stayed on glibc"));
        assert_eq!(
            json!([result["recommendation"]["apply"], result["recommendation"]["confirmed"]]),
            json!([null, false])
        );
    }
    build(&lab, CALLS, &["-static"]);
    let result = compare("./app");
    assert!(entry(&result, "plain")["real"].is_null(), "{result}");
    assert!(result["caveats"][0].as_str().unwrap().contains("would not take the calls of app"), "{result}");
}

#[test]
fn a_tuning_counts_only_where_its_settings_arrive() {
    let lab = Lab::new();
    lab.write("tuned.toml", "library = 'libc.so.6'\nenv = { MALLOC_ARENA_MAX = '1' }");
    build(&lab, CALLS, &[]);
    let is_counted = |script| entry(&compare_script(&lab, "-a tuned.toml", script).0, "tuned")["real"].is_object();
    assert_eq!(["./app", "env -i ./app"].map(is_counted), [true, false]);
}

#[test]
fn a_candidate_without_operator_new_does_not_replace_a_linked_allocator_that_has_it() {
    let lab = Lab::new();
    if !lab.has_allocator("jemalloc") {
        return;
    }
    let body = "void *_Znwm(size_t), _ZdlPv(void *); for (int i = 0; i < 20000; i++) _ZdlPv(_Znwm(50));";
    build(&lab, body, &["-Wl,--no-as-needed", &library_of(&lab, "jemalloc")]);
    let result = lab.run(&format!("{QUICKLY} --json {} -- ./app", witnesses(&lab, &["plain"]))).json();
    assert!(entry(&result, "plain")["real_remark"].as_str().unwrap().contains("operator new"), "{result}");
}

#[test]
fn calls_by_a_linked_allocator_s_own_names_stay_with_it() {
    let lab = Lab::new();
    if !lab.has_allocator("jemalloc") {
        return;
    }
    let body =
        "void *mallocx(size_t, int), dallocx(void *, int); for (int i = 0; i < 20000; i++) dallocx(mallocx(50, 0), 0);";
    build(&lab, body, &[&library_of(&lab, "jemalloc")]);
    let result = lab.run(&format!("{QUICKLY} --json {} -- ./app", witnesses(&lab, &["plain"]))).json();
    assert!(entry(&result, "plain")["real_remark"].as_str().unwrap().contains("stayed on jemalloc"), "{result}");
}

#[test]
fn only_stable_output_must_stay_the_same() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    let plain = |script| entry(&compare_script(&lab, &candidates, script).0, "plain").clone();
    let differing = plain("echo $DEFECT");
    assert!(differing["real_failure"].as_str().unwrap().contains("output") && differing["real"].is_null());
    let unstable = plain("echo $DEFECT $$");
    assert!(unstable["real_failure"].is_null() && unstable["real"].is_object(), "{unstable}");
    let once = plain("test \"$DEFECT\" && test $(grep -c plain runs) = 3 && echo odd; true");
    assert!(once["real_failure"].is_null() && once["real"].is_null() && once["real_remark"].is_string(), "{once}");
}

#[test]
fn settings_of_the_shell_and_what_an_allocator_says_are_shown() {
    let lab = Lab::new();
    if !lab.has_allocator("jemalloc") {
        return;
    }
    save_trace(&lab, 10, 64);
    let candidates = witnesses(&lab, &["plain"]);
    let compare = |options| {
        let mut command = lab.command(&format!("{QUICKLY} it.lmat -a jemalloc {candidates} {options}"));
        outcome(
            command
                .env("MALLOC_CONF", "dirty_decay:0")
                .env("WITNESS", "/dev/null")
                .env("API_TOKEN", "swordfish")
                .env("MALLOC_LICENSE", "swordfish"),
        )
    };
    let (text, result) = (compare("--html report.html").stdout, compare("--json").json());
    for shown in [text, lab.read("report.html")] {
        assert!(shown.contains("MALLOC_CONF=dirty_decay:0") && shown.contains("Invalid conf pair"), "{shown}");
        assert!(!shown.contains("swordfish"), "{shown}");
    }
    let settings = &result["environment"];
    assert_eq!(json!([settings["WITNESS"], settings["API_TOKEN"]]), json!(["/dev/null", null]));
    assert!(entry(&result, "jemalloc")["output"].as_str().unwrap().contains("Invalid conf pair"));
}

#[test]
fn reserved_blocks_are_not_filled_and_used_ones_are() {
    let lab = Lab::new();
    // Most of the used block is filled in a moment, just before the exit.
    let body = "for (int i = 0; i < 8; i++) *(char *)malloc(1 << 29) = 1; char *used = malloc(40 << 20);
        for (int i = 1; i <= 10; i++) memset(used, 1, i << 20), usleep(20000);
        memset(used, 1, 40 << 20);";
    build(&lab, body, &[]);
    for subject in ["--no-confirm -o it.lmat -- ./app", "it.lmat"] {
        let result = lab.run(&format!("{QUICKLY} --json --max-memory 1GiB -a glibc {subject}")).json();
        let peak = entry(&result, "glibc")["peak_rss_bytes"].as_u64().unwrap();
        assert!((39 * MIB..80 * MIB).contains(&peak) && result["filled_up_to_bytes"].is_u64(), "{result}");
    }
}

#[test]
fn of_many_small_processes_all_are_checked_and_few_are_timed() {
    let lab = Lab::new();
    build(&lab, "for (int i = 0; i < 200; i++) if (fork()) wait(0); else free(malloc(777)), _exit(0);", &[]);
    assert_eq!(lab.run("record -o it.lmat -- ./app").code, 0);
    let candidates = witnesses(&lab, &["plain"]);
    let result = outcome(lab.command(&format!("{QUICKLY} it.lmat --json {candidates}")).env("WITNESS", "log")).json();
    let timed = result["processes_timed"].as_u64().unwrap() as usize;
    // One pass for memory, five for totals and five for single calls.
    assert_eq!((timed < 20, lab.read("log").matches("malloc 777\n").count()), (true, 200 + 11 * timed));
}

/// Interrupts a comparison once the script has written to the pipe `started`, and waits for the script's end.
fn interrupt(lab: &Lab, options: &str, script: &str) -> Value {
    let mut command = lab.command(&format!("compare --json -a glibc {options} -- sh -c"));
    let child = command.arg(script).process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(std::fs::File::open(lab.path("started")).unwrap()).lines();
    lines.next();
    rustix::process::kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), lines.count()), (Some(3), 0));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn ctrl_c_ends_the_program_and_gives_the_figures_so_far() {
    let lab = Lab::new();
    assert!(Command::new("mkfifo").arg(lab.path("started")).status().unwrap().success());
    let options = format!("--time 0s --idle 0s {}", witnesses(&lab, &["plain"]));
    let hang = "exec > started; echo; exec sleep 1000";
    let result = interrupt(&lab, &options, &format!("test -z \"$DEFECT\" || {{ trap '' INT TERM; {hang}; }}"));
    let plain = entry(&result, "plain");
    assert!(result["interrupted"] == true && plain["seconds"].is_object() && plain["real_failure"].is_null());
    assert_eq!(result["recommendation"]["confirmed"], false);
}

#[test]
fn a_duration_in_the_output_rules_nothing_out() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    // The shell stands for a program whose printed time changes with the allocator, and with a pause. Only the paused
    // run has a process group of its own.
    let script = "read -r id _ _ _ group _ < /proc/$$/stat; test $id = $group && echo paused; echo $DEFECT";
    let (result, ..) = compare_script(&lab, &candidates, script);
    assert!(entry(&result, "plain")["real"].is_object(), "{result}");
}

#[test]
fn a_program_that_prints_its_own_memory_rules_nothing_out() {
    let lab = Lab::new();
    let candidates = witnesses(&lab, &["plain"]);
    // The size of the environment stands for a resident size that is the same in every run.
    for script in ["echo heap: ${#DEFECT}", "echo $(($(env | wc -c) >> 20)) ${#DEFECT}"] {
        let (result, ..) = compare_script(&lab, &candidates, script);
        assert!(entry(&result, "plain")["real"].is_object(), "{result}");
    }
}

#[test]
fn outputs_replace_neither_an_input_nor_each_other() {
    let lab = Lab::new();
    lab.manifest("it.toml", "witness.c", "", "");
    lab.write("data", "precious");
    for words in ["--html it.toml", "-o it.toml", "--html data", "-o ./data", "-o new --html ./new"] {
        let outcome = lab.run(&format!("{QUICKLY} -a it.toml {words} -- cp data ran"));
        assert_eq!(outcome.code, 2, "{outcome:#?}");
    }
    assert!(lab.read("data") == "precious" && lab.read("it.toml").contains("sources") && !lab.path("ran").exists());
}

#[test]
fn a_copy_of_the_c_library_is_that_library() {
    let lab = Lab::new();
    std::fs::copy(library_of(&lab, "glibc"), lab.path("copy.so")).unwrap();
    assert_eq!(library_of(&lab, "copy.so"), library_of(&lab, "glibc"));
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
