//! The lab against a realistic allocator with switchable defects. `bench/fuzzing.py defects` has the fuzzer find them.
//!
//! Each trace in `allocators/cached/witnesses` is such a finding, reduced, unless its comment says what it is.

mod lab;

use lab::{Lab, fixture};
use lma_replayer::{Candidate, Exploration, Observed, Options, Replayer};
use lmatrace::Trace;
use serde_json::{Value, json};

fn replay(lab: &Lab, name: &str, defect: &str, options: &str) -> Value {
    let mut command = lab.command(&format!("replay --json --timeout 2s {options}"));
    command.arg(fixture(&format!("cached/witnesses/{name}.txt"))).arg("-a").arg(fixture("cached/cached.toml"));
    lab::outcome(command.env("DEFECT", defect)).json()
}

#[test]
fn each_defect_shows_only_where_it_is_switched_on_and_its_oracle_too() {
    let (lab, table) = (Lab::new(), std::fs::read_to_string(fixture("cached/defects.tsv")).unwrap());
    for row in table.lines().skip(1) {
        let [name, _, kinds, _] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let finding = replay(&lab, name, name, "")["finding"].take();
        let kind = finding["kind"].as_str().unwrap_or_else(|| panic!("{name} went unfound"));
        assert!(kinds.split(',').any(|listed| listed == kind), "{name} showed as {kind}");
        assert_eq!(replay(&lab, name, "", "")["finding"], json!(null), "{name} on the sound build");
        if !["crash", "hang", "deadlock"].contains(&kind) {
            assert_ne!(replay(&lab, name, name, &format!("--ignore {kind}"))["finding"]["kind"], kind, "{name}");
        }
    }
}

#[test]
fn a_race_that_takes_two_preemptions_and_full_caches_is_reduced_to_three_threads_and_thirty_calls() {
    let lab = Lab::new();
    let mut command = lab.command("minimize --json -o small.txt");
    command.arg(fixture("cached/witnesses/transfer_aba_long.txt")).arg("-a").arg(fixture("cached/cached.toml"));
    let reduced = lab::outcome(command.env("DEFECT", "transfer_aba")).json();
    assert!(reduced["calls_before"].as_u64() > Some(40) && reduced["calls"].as_u64() <= Some(30), "{reduced}");
    assert_eq!(reduced["reproduced"], reduced["runs"]);
    assert!(!lab.read("small.txt").contains("t3 "));
}

#[test]
fn the_schedule_that_is_written_down_repeats_the_run() {
    let candidate = Candidate::resolve(fixture("cached/cached.toml").to_str().unwrap()).unwrap();
    let replayer = Replayer::new(candidate, Options::default());
    let trace = Trace::from_bytes(include_bytes!("allocators/cached/witnesses/transfer_aba.txt")).unwrap();
    let trace = Trace { events: trace.events.into_iter().filter(|event| !event.op.is_scheduling()).collect(), ..trace };
    let blocks = |run: &Observed| {
        let served = run.observations.iter().filter(|call| call.op.creates());
        served.map(|call| (call.op.object(), call.address)).collect::<std::collections::BTreeMap<_, _>>()
    };
    for seed in 0..100 {
        let exploration = [Exploration::Sites { seed, one_in: 3 }, Exploration::Overtaking { seed, one_in: 8 }];
        let exploration = Some(exploration[seed as usize % 2].clone());
        let explored = replayer.observe(&trace, &Options { exploration, ..Options::default() }).unwrap();
        let scheduled = explored.scheduled(&trace);
        let repeated = replayer.observe(&scheduled, &Options::default()).unwrap();
        assert_eq!((repeated.verdict.reason.as_ref(), blocks(&repeated)), (None, blocks(&explored)), "seed {seed}");
    }
}

/// The block is damaged only when the preempted call goes on, which is after the trace's last event.
#[test]
fn a_program_looks_at_the_block_again_once_every_call_has_returned() {
    let lab = Lab::new();
    let purge = "preempt function=pages_unlock line=+2 kind=unlocked; maintain";
    let calls = format!("alloc o1 size=32; alloc o2 size=32769; free o2; {purge}; t1 alloc o3 size=0");
    lab.trace("it.txt", &format!("concurrency controlled; {calls}"));
    let mut command = lab.command("minimize it.txt --time 0s --json -o same.txt -a");
    let found = lab::outcome(command.arg(fixture("cached/cached.toml")).env("DEFECT", "purge_unlocked")).json();
    assert_eq!(lab.reproduce(&found["reproducer"], "purge_unlocked"), 1);
}

/// Starts from these traces, with no time to search. Gives the signatures of each finding.
fn grouped(defects: &str, traces: &[&str]) -> Vec<String> {
    let lab = Lab::new();
    std::fs::create_dir_all(lab.path("lma-out/corpus/findings")).unwrap();
    for (index, lines) in traces.iter().enumerate() {
        lab.trace(&format!("lma-out/corpus/findings/{index}.txt"), lines);
    }
    let mut command = lab.command("fuzz --time 0s --jobs 1 --json -a");
    let outcome = lab::outcome(command.arg(fixture("cached/cached.toml")).env("DEFECT", defects)).json();
    let signatures = |finding: &Value| {
        assert!(lab.path(finding["trace"].as_str().unwrap()).exists());
        let others = finding["also_seen_as"].as_array().into_iter().flatten();
        let mut names: Vec<_> = others.chain([&finding["signature"]]).map(|it| it.as_str().unwrap()).collect();
        names.sort_unstable();
        names.join(" ")
    };
    let mut groups: Vec<_> = outcome["findings"].as_array().unwrap().iter().map(signatures).collect();
    groups.sort();
    groups
}

#[test]
fn defects_that_are_alike_are_told_apart_by_what_they_need() {
    let sizes = [
        "calloc count=8446311389061153 size=2184 failed",
        "alloc size=18446744073709550114 align=8192 failed",
        "alloc o1 size=3585",
    ];
    assert_eq!(
        grouped("calloc_overflow+aligned_size_wraps+class_edge", &sizes),
        ["impossible_size:aligned_alloc", "impossible_size:calloc", "usable_size"]
    );
    let faults = ["fault site=mprotect nth=1; alloc o1 size=8", "fault site=mmap nth=1; alloc o1 size=8"];
    assert_eq!(
        grouped("unchecked_mmap+unchecked_commit", &faults),
        ["crash:SIGSEGV:chunk_create", "crash:SIGSEGV:own_cache"]
    );
}

#[test]
fn two_races_that_pause_at_one_unlock_are_two_findings() {
    let pause = "preempt function=pages_unlock line=+2 kind=unlocked";
    let purge = format!("concurrency controlled; alloc o1 size=32; alloc o2 size=32769; free o2; {pause}; maintain");
    let grow = "alloc o1 size=65536; t1 alloc o9 size=1000000";
    let traces = [
        &format!("{purge}; t1 alloc o3 size=0")[..],
        &format!(
            "concurrency controlled; {grow}; t0 {pause}; realloc o1 size=65537; t1 alloc o2 size=65536; t0 resume"
        ),
    ];
    assert_eq!(grouped("purge_unlocked+grow_check_then_act", &traces), ["corruption", "overlap:realloc"]);
}

#[test]
fn a_signature_with_two_causes_gives_two_findings() {
    let short_neighbour =
        "alloc o1 size=65536; alloc o2 size=65536; alloc o3 size=65536; free o2; realloc o1 size=139264";
    let traces = ["alloc o1 size=3585", "alloc o1 size=8; alloc o2 size=3600", short_neighbour];
    assert_eq!(grouped("class_edge+grow_short_neighbour", &traces), ["usable_size"; 2]);
    assert_eq!(grouped("class_edge", &traces), ["usable_size"]);
}

/// The defect is in the merging of spans. Each span goes back with its last block, so hardly any call can be removed.
#[test]
fn a_failure_that_needs_a_long_history_of_small_blocks_is_reduced_to_a_few_large_ones() {
    let lab = Lab::new();
    let filled = (1..=1500).map(|object| format!("alloc o{object} size=4096;"));
    let freed = (0..1406).map(|step| format!("free o{};", 1 + step * 7 % 1500));
    let refilled = (1501..2000).map(|object| format!("alloc o{object} size=12288;"));
    lab.trace("long.txt", &filled.chain(freed).chain(refilled).collect::<String>());
    let mut command = lab.command("minimize long.txt --json -o small.txt -a");
    let reduced = lab::outcome(command.arg(fixture("cached/cached.toml")).env("DEFECT", "merge_stale_tag")).json();
    assert!(reduced["calls"].as_u64().unwrap() <= 16, "{reduced}");
}
