//! What did too little to mean anything is no pass.

use serde_json::json;

use crate::lab::Lab;
use crate::support::{QUICK, Report, lab_with, text};

#[test]
fn a_search_passes_only_once_it_has_run_enough_traces() {
    let lab = lab_with("");
    for time in ["300ms", "1s", "4s", "16s", "64s"] {
        let report = Report::of(&lab, &format!("fuzz -a it.toml --jobs 1 --time {time}"));
        let [all, continued] = ["traces", "continued_traces"].map(|key| report.json[key].as_u64().unwrap());
        if all - continued >= 300 {
            report.expect(0, "PASS");
            return;
        }
        report.expect(3, "INCOMPLETE");
    }
    panic!("a minute is enough");
}

#[test]
fn a_campaign_says_what_each_brief_case_lacks() {
    let lab = lab_with("");
    assert!(lab.run("campaign release").stdout.contains("min_traces = 10000"));
    lab.write("quick.toml", "soak = '1ms'\n[fuzz]\nmin_traces = 1000000000");
    let mut reasons = ["1s", "8s", "64s"].into_iter().map(|time| {
        let report = Report::of(&lab, &format!("{QUICK} --time {time}")).expect(3, "INCOMPLETE");
        assert!(text(&report.case("soak")["reason"]).ends_with("of at least 100 rounds"));
        text(&report.case("fuzz/calls/1")["reason"]).to_owned()
    });
    assert!(reasons.any(|reason| reason.ends_with("of at least 1000000000 traces")));
}

#[test]
fn an_exploration_needs_something_to_vary_and_enough_schedules() {
    let lab = Lab::new();
    lab.manifest("it.toml", "racy.c", "", "");
    lab.trace("one.txt", "alloc o1 size=8; free o1");
    lab.trace("two.txt", "alloc o1 size=8; t1 alloc o2 size=8");
    for (words, status, reason) in [
        ("schedules one.txt", "INCOMPLETE", "only one thread"),
        ("pct one.txt --runs 100", "INCOMPLETE", "only one thread"),
        ("pct two.txt --runs 3", "INCOMPLETE", "only 3 of at least 100 schedules"),
        ("pct two.txt --runs 100", "PASS", "random schedules"),
        ("faults one.txt", "PASS", "2 failure(s) of mmap"),
    ] {
        let answer = Report::of(&lab, &format!("explore {words} -a it.toml")).json;
        assert!(answer["status"] == status && text(&answer["reason"]).contains(reason), "{words}: {answer}");
    }
}

#[test]
fn each_fault_of_a_trace_has_to_fire() {
    let lab = Lab::new();
    lab.manifest("it.toml", "racy.c", "", "");
    let large = "alloc o1 size=9000000; free o1";
    for (lines, expected) in [
        (format!("fault site=mmap; {large}; fault site=mmap; {large}"), json!(["PASS", 2])),
        (format!("fault site=mmap; fault site=mremap; {large}"), json!(["INCOMPLETE", 1])),
        (format!("fault site=mmap nth=9; fault site=mmap; {large}"), json!(["INCOMPLETE", 1])),
        (format!("fault site=mmap; {large}; recover; limit bytes=1000000000000; {large}"), json!(["INCOMPLETE", 1])),
    ] {
        lab.trace("it.txt", &lines);
        let answer = Report::of(&lab, "replay it.txt -a it.toml").json;
        assert_eq!(json!([answer["status"], answer["faults_fired"]]), expected, "{lines}");
    }
}
