//! What a search tries, finds and reports.

use lma_replayer::{Candidate, Ongoing, Options, Replayer, Then};
use lmatrace::{Event, Header, Op, Origin};
use serde_json::{Value, json};

use crate::lab::{Lab, is_there};
use crate::{STRESS, fuzz};

#[test]
fn a_shallow_bug_does_not_hide_a_deeper_one() {
    let lab = Lab::new();
    lab.manifest("two.toml", "broken.c", "misaligned+short_copy", "");
    let found =
        fuzz(&lab, "-a two.toml --max-findings 2 --ignore leak --ignore lost_capacity --ignore misaligned:realloc");
    let mut signatures: Vec<_> =
        found["findings"].as_array().unwrap().iter().map(|finding| finding["signature"].to_string()).collect();
    signatures.sort();
    assert_eq!(signatures, ["\"misaligned:malloc\"", "\"realloc_lost_contents\""]);
}

#[test]
fn afl_finds_a_bug_in_a_library_that_its_author_instrumented() {
    let lab = Lab::new();
    if is_there("afl-fuzz", std::process::Command::new("afl-fuzz").arg("-h").output().is_ok()) {
        lab.library("libcovered.so", "broken.c", &["-fsanitize-coverage=trace-pc,trace-cmp"]);
        lab.write(
            "it.toml",
            "library = 'libcovered.so'\nenv = { DEFECT = 'product_wraps' }\n[contract]\nreclaims = false",
        );
        assert_eq!(
            fuzz(&lab, "-a it.toml --engine afl --max-findings 1")["findings"][0]["signature"],
            "impossible_size:calloc"
        );
    }
}

#[test]
fn a_search_that_checked_nothing_does_not_pass() {
    let lab = Lab::new();
    lab.manifest("refuses.toml", "broken.c", "refuses", "");
    for (options, status) in
        [("-a refuses.toml --time 1s", "INCOMPLETE"), ("-a glibc --time 0s", "INCOMPLETE"), ("-a empty", "UNSUPPORTED")]
    {
        let outcome = lab.run(&format!("fuzz {options} --jobs 1 --json"));
        assert_eq!(json!([outcome.code, outcome.json()["status"]]), json!([3, status]), "{options}");
    }
}

#[test]
fn a_bug_that_no_single_trace_reaches_is_found_on_an_aged_heap() {
    let lab = Lab::new();
    // One trace hardly ever has so many `maintain` events.
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static int trims;
        void *it_malloc(size_t size) { return trims > 45 ? (char *)malloc(size) + 1 : malloc(size); }
        void it_free(void *block) { free(block); }
        void it_maintain(void) { trims++; }",
    );
    let more = "[contract]\nthreads = false\nreclaims = false\n[[function]]\nname = 'it_maintain'\ndoes = 'maintain'";
    lab.write("it.toml", format!("sources = ['it.c']\nprefix = 'it_'\n{more}"));
    let outcome = fuzz(&lab, "-a it.toml --max-findings 1");
    assert!(outcome["continued_traces"].as_u64() > Some(0), "{outcome}");
    assert_eq!(lab.read(outcome["findings"][0]["trace"].as_str().unwrap()).matches("maintain").count(), 46);
}

#[test]
fn a_finding_names_what_met_it_and_that_can_be_left_out() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "overlap", "");
    let first = fuzz(&lab, "-a it.toml --max-findings 1 -o first");
    assert_eq!(first["findings"][0]["found_by"], json!(["stress"]), "the stress test comes before the engines");
    assert!(first["calls"].as_u64() > Some(0), "{first}");
    let other = fuzz(&lab, &format!("-a it.toml --max-findings 1 -o other --without {STRESS}"));
    let class = other["findings"][0]["found_by"][0].as_str().unwrap();
    assert!(!STRESS.split(',').any(|name| name == class), "{other}");
    assert_eq!(lab.run("fuzz -a it.toml --without luck").code, 2);
}

#[test]
fn a_search_tries_the_constants_of_the_code_and_names_what_it_never_reached() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static volatile int turns;
        static __attribute__((noipa)) void loaded(void) { while (turns) turns /= 3; }
        __attribute__((constructor)) static void load(void) { loaded(); }
        void never_called(void) { while (turns) if (turns % 7) turns--; }
        void *it_malloc(size_t size) { return size == 1234567 ? (char *)malloc(size + 1) + 1 : malloc(size); }
        void it_free(void *block) { free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[contract]\nthreads = false\nreclaims = false");
    let outcome = fuzz(&lab, "-a it.toml --max-findings 1");
    assert!(lab.read(outcome["findings"][0]["trace"].as_str().unwrap()).contains("size=1234567"));
    let coverage = &outcome["coverage"];
    let unreached = coverage["unreached_functions"].as_array().unwrap();
    assert_eq!(json!([unreached.len(), unreached[0]["function"]]), json!([1, "never_called"]), "{coverage}");
    let [all, reached, missed] =
        [&coverage["edges"], &coverage["edges_reached"], &unreached[0]["edges"]].map(|count| count.as_u64().unwrap());
    assert!(reached >= 4 && reached + missed <= all, "{coverage}");
    assert_eq!(lab.run("fuzz -a glibc --time 0s --json").json().get("coverage"), Some(&Value::Null));
}

#[test]
fn the_stress_test_runs_on_the_second_allocator_too() {
    let lab = Lab::new();
    lab.manifest("sound.toml", "broken.c", "", "");
    lab.manifest("it.toml", "broken.c", "overlap", "");
    let finding = &fuzz(&lab, "-a sound.toml --against it.toml --max-findings 1")["findings"][0];
    assert_eq!(json!([finding["allocator"], finding["against"]]), json!(["it", "PASS"]));
    assert!(finding["found_by"][0].as_str().is_some_and(|it| it.ends_with("stress")), "{finding:#}");
}

#[test]
fn a_failure_in_a_part_that_was_not_waited_for_comes_with_the_next_part() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        void *it_malloc(size_t size) { return size == 77 ? (char *)malloc(size + 1) + 1 : malloc(size); }
        void it_free(void *block) { free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'");
    let candidate = Candidate::resolve(lab.path("it.toml").to_str().unwrap()).unwrap();
    let replayer = Replayer::new(candidate, Options::default());
    for last in [Then::GoOn, Then::Wait, Then::End] {
        let mut ongoing = Ongoing::new(Header::new(Origin::Generated));
        let failing_events = [(1, 8, Then::GoOn), (2, 77, Then::GoOn), (3, 8, last)].map(|(object, size, then)| {
            ongoing.trace.events.push(Event::new(0, Op::malloc(object, size)));
            let run = replayer.observe_more(&mut ongoing, replayer.options(), then).unwrap();
            run.verdict.finding.and_then(|finding| finding.event)
        });
        assert_eq!((failing_events, ongoing.is_open()), ([None, None, Some(2)], false));
    }
}
