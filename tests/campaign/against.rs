use crate::lab::Lab;
use crate::support::{Report, text};

const HEAP: &str = "#include <stdlib.h>
void *dut_malloc(size_t size)
{
    for (volatile int i = 0; i < SPINS; i++);
    return size > 1000 ? NULL : malloc(size + PADDING);
}
void dut_free(void *block) { free(block); }
void *dut_calloc(size_t count, size_t size) { return CLEARS ? calloc(count, size) : dut_malloc(count * size); }
";

/// Both builds have one name, as two versions of a manifest do.
fn lab_with(builds: [&str; 2], campaign: &str) -> Lab {
    let lab = Lab::new();
    lab.write("heap.c", HEAP);
    for (name, settings) in ["old.toml", "new.toml"].into_iter().zip(builds) {
        let flags: Vec<_> = settings.split(' ').map(|it| format!("-D{it}")).collect();
        let contract = "[contract]\nmax_size = 16\nmax_align = 16\nthreads = false\nsurvives_refusal = false";
        lab.write(name, format!("name = 'heap'\nsources = ['heap.c']\ncflags = {flags:?}\n{contract}"));
    }
    lab.write("gate.toml", campaign);
    lab
}

const TEST: &str = "test -a new.toml --against old.toml --campaign gate.toml";

#[test]
fn a_slower_and_larger_build_fails_and_the_evidence_keeps_both() {
    let lab = lab_with(["SPINS=0 PADDING=0 CLEARS=1", "SPINS=200 PADDING=1000 CLEARS=1"], "[fuzz]\ntime = '1ms'");
    let report = Report::of(&lab, TEST).expect(1, "FAIL");
    let reason = text(&report.case("performance/against/temporaries")["reason"]);
    assert!(reason.starts_with("more than 10% slower; more than 10% larger at the peak"), "{reason}");
    assert_eq!(report.statuses()["performance/against/server"], "UNSUPPORTED");
    assert!(
        text(&report.json["gate"]).contains("at most 10% slower")
            && report.read("summary.md").contains("| temporaries | FAIL |")
    );

    std::fs::remove_file(lab.path("heap.c")).unwrap();
    Report::of(&lab, &format!("replay --run {} --case performance/against/temporaries", report.id())).expect(1, "FAIL");
}

#[test]
fn a_bug_that_only_the_earlier_build_has_fails_nothing() {
    let campaign = "[fuzz]\ntime = '1s'\n[against]\nslower = 300";
    let lab = lab_with(["SPINS=0 PADDING=0 CLEARS=0", "SPINS=0 PADDING=0 CLEARS=1"], campaign);
    let report = Report::of(&lab, TEST).expect_pass_but_for_time();
    assert_eq!(report.statuses()["performance/against/small-churn"], "PASS");
    assert!(
        text(&report.case("performance/against/mixed-calls")["reason"]).starts_with("the earlier build gives FAIL")
    );
    assert_eq!(report.statuses_but_for_time()["differential/1"], "PASS");
}
