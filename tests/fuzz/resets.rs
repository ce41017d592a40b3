//! Workers that are reset in place.

use lma_replayer::{Options, Replayer, Status};
use lmatrace::{Reader, Trace};
use serde_json::json;

use crate::fuzz;
use crate::lab::{Lab, is_there};

/// Older kernels cannot tell which pages were touched.
fn can_reset() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split('.').take(2).map(|number| number.parse().unwrap()).collect();
    is_there("Linux 6.7", version >= vec![6, 7])
}

/// Runs the traces in turn, three times over, and says of each run whether it followed a reset.
fn run_with_resets(lab: &Lab, defect: &str, traces: &[&str]) -> Vec<bool> {
    lab.library("libit.so", "remembering.c", &[]);
    lab.write("it.toml", format!("library = 'libit.so'\nprefix = 'it_'\nenv = {{ DEFECT = '{defect}' }}"));
    let candidate = lma_replayer::Candidate::resolve(lab.path("it.toml").to_str().unwrap()).unwrap();
    let replayer = Replayer::new(candidate, Options { resets: true, ..Options::default() });
    let run = |lines: &&str| {
        lab.trace("it.txt", lines);
        let trace = Trace::read(Reader::open(&lab.path("it.txt")).unwrap()).unwrap().0;
        let run = replayer.observe(&trace, replayer.options()).unwrap();
        assert_eq!(run.verdict.status, Status::Pass, "{defect}, {lines}: {:?}", run.verdict);
        run.was_reset
    };
    traces.repeat(3).iter().map(run).collect()
}

#[test]
fn a_reset_leaves_nothing_of_the_trace_before() {
    let many: String = (1..12).map(|id| format!("t{id} alloc o{id} size={id}00000;")).collect();
    let traces = [
        "alloc o1 size=8; idle millis=5000",
        "concurrency jittered; t0 attach; t1 alloc o1 size=9; t2 free o1 after=t1",
        &many,
    ];
    for defect in ["", "own_thread"].into_iter().filter(|_| can_reset()) {
        assert_eq!(run_with_resets(&Lab::new(), defect, &traces), [&[false][..], &[true; 8]].concat(), "{defect}");
    }
}

#[test]
fn what_a_reset_cannot_restore_gets_a_fresh_process() {
    let lab = Lab::new();
    for defect in ["shared_memory", "open_file", "unmaps_early"] {
        assert_eq!(run_with_resets(&lab, defect, &["alloc o1 size=8"]), [false; 3], "{defect}");
    }
    // After so many threads the C library unmaps stacks that the snapshot has, and the lab's own heap has grown past it.
    let events =
        |op: &str| (1..=300).map(|id| format!("t{id} {};", op.replace('#', &id.to_string()))).collect::<String>();
    let crowd = format!("attach; {} barrier; {}", events("alloc o# size=8"), events("detach"));
    assert_eq!(run_with_resets(&lab, "", &[&crowd]), [false; 3]);
    assert_eq!(run_with_resets(&lab, "", &["alloc o1 size=8; fork", "alloc o1 size=8; snapshot"]), [false; 6]);
}

#[test]
fn state_that_outlasts_a_reset_neither_makes_a_finding_nor_hides_one() {
    let lab = Lab::new();
    let more = "prefix = 'it_'\n[contract]\nthreads = false\nreclaims = false";
    lab.manifest("it.toml", "remembering.c", "fails_after_reset", more);
    let outcome = lab.run("fuzz -a it.toml --time 2s --jobs 1 --no-faults --json").json();
    assert_eq!(json!([outcome["findings"], outcome["unconfirmed"]]), json!([[], []]));
    lab.manifest("it.toml", "remembering.c", "fails_when_fresh", more);
    let found = fuzz(&lab, "-a it.toml --max-findings 1");
    assert!(found["findings"][0]["signature"].as_str().unwrap().starts_with("crash:SIGABRT"), "{found}");
}

#[test]
fn a_trace_with_options_follows_a_reset_only_of_a_worker_that_has_read_them() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static _Alignas(16) char heap[64];
        static int offset;
        __attribute__((constructor)) static void start(void) { offset = getenv(\"ODD\") != 0; }
        void *it_malloc(size_t size) { return size < 32 ? heap + offset : 0; }
        void it_free(void *block) {}",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[vary]\nODD = ['1']\nOTHER = ['1']");
    let candidate = lma_replayer::Candidate::resolve(lab.path("it.toml").to_str().unwrap()).unwrap();
    let replayer = Replayer::new(candidate, Options { resets: true, ..Options::default() });
    let run = |option: &str| {
        let mut trace = Trace::of_one_thread([lmatrace::Op::malloc(1, 16)]);
        trace.header.env.insert(option.into(), "1".into());
        let run = replayer.observe(&trace, replayer.options()).unwrap();
        (run.verdict.status, run.was_reset)
    };
    let expected = [(Status::Pass, false), (Status::Fail, false), (Status::Pass, can_reset())];
    assert_eq!(["OTHER", "ODD", "OTHER"].map(run), expected);
}
