use serde_json::json;

use crate::lab::Lab;
use crate::support::{QUICK, Report, lab_with};

const HEAP: &str = "#include <stdlib.h>
int statistic;
void *dut_malloc(size_t size)
{
    statistic++;
    return malloc(size);
}
void dut_free(void *block) { free(block); }
int never_called(int number)
{
    return number;
}
void *dut_calloc(size_t count, size_t size)
{
    char *block = malloc(size *= count);
    if (block)
        __builtin_memset(block, 0, size);
    return block;
}
";

fn lab_with_heap(source: &str, campaign: &str) -> Lab {
    let lab = lab_with("");
    lab.write("heap.c", source);
    lab.write("it.toml", "sources = ['heap.c']\n[contract]\nmax_size = 300\nthreads = false\nsurvives_refusal = false");
    lab.write("quick.toml", campaign);
    lab
}

#[test]
fn coverage_has_its_denominators_and_a_threshold() {
    let lab = lab_with_heap(HEAP, "[coverage]\nlines = 50\nfunctions = 80");
    let report = Report::of(&lab, QUICK).expect(1, "FAIL");
    assert_eq!(report.case("coverage")["reason"], "under 80% of the functions");
    let file = &report.case("coverage")["figures"]["coverage"]["heap.c"];
    assert_eq!(file["functions"], json!({ "reached": 3, "total": 4 }));
    assert_eq!(file["branches"], json!({ "reached": 1, "total": 2 }));
    assert_eq!(json!([file["unreached_lines"], file["unreached_functions"]]), json!([[[9, 11]], ["never_called"]]));
}

#[test]
fn mutation_lists_the_survivors_and_leaves_the_sources_alone() {
    let lab = lab_with_heap("", "[mutation]\nmutants = 10");
    // The name goes into the mutants' text, and has its accent as a Mac writes it.
    let name = "my he\u{301}ap.c";
    lab.write(name, HEAP);
    lab.write("it.toml", lab.read("it.toml").replace("heap.c", name));
    let report = Report::of(&lab, QUICK).expect(0, "PASS");
    let survivor = json!({ "file": name, "line": 5, "original": "statistic++;", "mutated": ";" });
    let expected = json!({
        "possible": 2, "killed": 1, "survivors": [survivor], "not_reached": [], "timed_out": 0, "not_built": 0, "invalid": 0
    });
    assert_eq!((&report.case("mutation")["figures"]["mutation"], lab.read(name)), (&expected, HEAP.into()));
}

#[test]
fn a_mutant_that_is_not_reached_lowers_the_score() {
    let heap = HEAP.replace("    return number;", "    statistic = number;\n    return number;");
    let report = Report::of(&lab_with_heap(&heap, "[mutation]\nmutants = 10\nmin_score = 40"), QUICK).expect(1, "FAIL");
    let case = report.case("mutation");
    assert_eq!(case["reason"], "under 40% of the mutants were killed");
    assert_eq!(case["figures"]["mutation"]["not_reached"][0]["original"], "statistic = number;");
}

#[test]
fn full_coverage_can_be_demanded_with_exclusions_that_fail_when_stale() {
    let exclusion = |lines: &str| format!("[[exclusion]]\nfile = 'heap.c'\n{lines}\nreason = 'known'\n");
    let needed = ["text = 'int never_called('\nthrough = '}'", "text = 'if (block)'"].map(exclusion).concat();
    let campaign = format!("[coverage]\nlines = 100\nfunctions = 100\nbranches = 100\n{needed}");
    let lab = lab_with_heap(HEAP, &campaign);
    let report = Report::of(&lab, QUICK).expect(0, "PASS");
    assert!(report.read("summary.md").contains("100% of the branches outside 2 exclusion(s)"));

    lab.write("quick.toml", campaign.clone() + &exclusion("text = 'statistic++'"));
    let report = Report::of(&lab, QUICK).expect(1, "FAIL");
    assert_eq!(report.case("coverage")["reason"], "exclusion 3 is stale: it covers nothing unreached in heap.c");
    lab.write("quick.toml", campaign.replace("known", " "));
    assert_eq!(lab.run(QUICK).code, 2);
}

#[test]
fn a_mutant_that_is_only_slow_or_large_is_not_killed() {
    let heap = "#include \"costs.h\"
void *dut_malloc(size_t size)
{
    is_quick = 1;
    is_small = 1;
    return costly_malloc(size);
}
";
    let costs = "#include <stdlib.h>\n#include <string.h>\n#include <time.h>\n#include <unistd.h>
        static int is_quick, is_small, has_waited;
        static void *costly_malloc(size_t size) {
            if (!is_quick && !has_waited++) for (time_t start = time(0); time(0) < start + 4;) sleep(1);
            while (!is_small) memset(malloc(1 << 20), 1, 1 << 20);
            return malloc(size);
        }
        void dut_free(void *block) { free(block); }";
    let lab = lab_with_heap(heap, "[mutation]\nmutants = 10");
    lab.write("costs.h", costs);
    let report = Report::of(&lab, &format!("{QUICK} --max-memory 200MB")).expect(0, "PASS");
    assert_eq!(report.case("mutation")["reason"], "no mutant of the listed sources could be built and judged");
    let figures = &report.case("mutation")["figures"]["mutation"];
    assert_eq!([&figures["timed_out"], &figures["invalid"]], [1, 1]);
}

#[test]
fn a_sanitizer_sees_what_no_caller_can() {
    let lab = lab_with_heap(&HEAP.replace("statistic++", "statistic += 1 << 30"), "detectors = ['ubsan']");
    let report = Report::of(&lab, QUICK).expect(1, "FAIL");
    let failed: Vec<_> = report.statuses().into_iter().filter(|&(_, status)| status == "FAIL").collect();
    assert_eq!(failed, [("detector/ubsan", "FAIL")]);
    Report::of(&lab, &format!("replay --run {} --case detector/ubsan", report.id())).expect(1, "FAIL");
}

#[test]
fn a_waiver_for_the_first_failure_of_a_suite_does_not_excuse_the_second() {
    let forgetful = "void *dut_realloc(void *old, size_t size) { return malloc(size); }";
    let waiver = |key: &str| format!("[[waiver]]\n{key}\nreason = 'known'\nexpires = 2999-01-01\n");
    let waivers = ["case = 'contract'", "signature = 'calloc_not_zero'"].map(waiver).concat();
    let lab = lab_with_heap(
        &(HEAP.replace("block, 0, size", "block, 1, size") + forgetful),
        &format!("[coverage]\n{waivers}"),
    );
    let report = Report::of(&lab, QUICK).expect(1, "FAIL");
    let coverage = report.case("coverage");
    assert_eq!(json!([coverage["finding"]["kind"], coverage["waivers"]]), json!(["calloc_not_zero", []]));
}
