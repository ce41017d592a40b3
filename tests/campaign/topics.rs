//! What a manifest describes or promises gets cases of its own, without being named in the campaign.

use crate::lab::{Lab, fixture};
use crate::support::{Report, text};

/// The searches get next to no time, so whatever is found is the work of the other cases.
fn run(lab: &Lab, campaign: &str) -> Report {
    lab.write("brief.toml", format!("seed = 1\n{campaign}"));
    Report::of(lab, "test -a it.toml --campaign brief.toml")
}

const BRIEF: &str = "[fuzz]\ntime = '1ms'";

#[test]
fn each_described_function_is_called_and_each_option_is_set() {
    let lab = Lab::new();
    let manifest =
        include_str!("../allocators/heaps.toml").replace("\"heaps.c\"", &format!("{:?}", fixture("heaps.c")));
    let contract = "[contract]\nmax_size = 2000\nthreads = false\nsurvives_refusal = false";
    lab.write("it.toml", format!("{manifest}env = {{ DEFECT = '' }}\n{contract}\n[vary]\nA = ['1', '2']\nB = ['x']"));
    let report = run(&lab, BRIEF).expect_pass_but_for_time();
    assert!(!text(&report.case("functions")["detail"]).contains("not tried"), "{}", report.case("functions"));
    assert!(text(&report.case("options")["detail"]).ends_with("3 of 3 settings tried"));
    assert_eq!(report.statuses()["lifecycle/unload"], "UNSUPPORTED");
}

#[test]
fn a_broken_promise_about_its_life_fails_that_case() {
    let lab = Lab::new();
    let contract =
        "[contract]\nunload = true\nreclaims = false\nsurvives_refusal = false\nmax_size = 200\nmax_align = 16";
    lab.manifest("it.toml", "long_lived.c", "keeps_key", &format!("prefix = 'life_'\n{contract}"));
    let report = run(&lab, BRIEF).expect(1, "FAIL");
    assert_eq!(report.case("lifecycle/unload")["reason"], "crash:SIGSEGV:after_unload");
}

#[test]
fn a_missing_acquire_fails_only_under_weak_memory() {
    let lab = Lab::new();
    let flags = "cflags = ['-DRELEASE=memory_order_release', '-DACQUIRE=memory_order_relaxed']";
    let contract = "[contract]\nreclaims = false\nmax_size = 256\nmax_align = 256\nsurvives_refusal = false";
    lab.manifest("it.toml", "ordered.c", "", &format!("prefix = 'it_'\n{flags}\n{contract}"));
    let report = run(&lab, "schedules = 100").expect(1, "FAIL");
    let failed: Vec<_> = report.cases().iter().filter(|case| !case["finding"].is_null()).map(|it| &it["id"]).collect();
    assert_eq!(failed, ["schedule/weak-memory"]);
}

#[test]
fn a_collector_is_refused_memory_and_stepped_at_each_place() {
    let lab = Lab::new();
    lab.manifest("it.toml", "collected/counting.c", "", "api = 'port'");
    let report = run(&lab, "faults = true\nschedules = 100").expect(0, "PASS");
    for id in ["contract/shape/cycles", "fault/chain", "schedule/interleavings/fan", "schedule/stop-the-world/random"] {
        assert_eq!(report.statuses()[id], "PASS", "{id}");
    }
}
