//! Small files that claim or hold too much, read under a cap on memory, and real ones that look like them.

mod lab;

use std::io::Write;
use std::process::Command;

use lab::{Lab, Outcome, outcome};
use lmatrace::{Event, Header, Op, Origin, Trace};

const CAP_MIB: u64 = 256;
/// Every command that reads a trace, from the file `it`.
const READERS: [&str; 9] = [
    "info it",
    "dump it",
    "convert it -o out",
    "slice it --from 2 -o out",
    "replay it -a glibc",
    "compare it -a glibc",
    "minimize it -a glibc -o out",
    "explore faults it -a glibc",
    "corpus promote it",
];

fn run_under(lab: &Lab, limit: &str, words: &str) -> Outcome {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit {limit} && exec \"$0\" {words}"), env!("CARGO_BIN_EXE_lma-lab")]);
    outcome(shell.current_dir(lab.path("")).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")))
}

fn run_capped(lab: &Lab, words: &str) -> Outcome {
    run_under(lab, &format!("-v {}", CAP_MIB << 10), words)
}

#[track_caller]
fn assert_refused(lab: &Lab, words: &str, cause: &str) {
    let Outcome { code, stderr, .. } = run_capped(lab, words);
    assert!(code == 2 && stderr.contains(cause), "{words}: {code}, {stderr}, expected {cause}");
    assert!(!lab.path("out").exists());
}

fn write_events(lab: &Lab, events: impl IntoIterator<Item = Event>) {
    let mut writer = lmatrace::binary::Writer::new(Vec::new(), &Header::new(Origin::Recorded)).unwrap();
    events.into_iter().for_each(|event| writer.push(&event).unwrap());
    lab.write("it", writer.finish(lmatrace::Ending::Complete).unwrap());
}

fn write_ops(lab: &Lab, ops: impl IntoIterator<Item = Op>) {
    write_events(lab, ops.into_iter().map(|op| Event::new(0, op)));
}

/// A log under zstd: `start`, and then `part` again and again to so many mebibytes.
fn write_log(lab: &Lab, start: &str, part: &str, mebibytes: usize) {
    let pack = |text: &str| zstd::encode_all(text.as_bytes(), 1).unwrap();
    lab.write("log", [pack(start), pack(&part.repeat((1 << 20) / part.len())).repeat(mebibytes)].concat());
}

#[test]
fn more_live_objects_than_memory_holds_are_refused_before_any_work() {
    let lab = Lab::new();
    write_ops(&lab, (1..=5_000_000).map(|object| Op::malloc(object, 16)));
    for words in READERS {
        assert_refused(&lab, words, "more than 4194304 live objects, which is all that the 256 MiB");
    }
    assert_eq!(run_capped(&lab, "dump it").stdout, "");
    assert_eq!(run_capped(&lab, "slice it --to 10 -o part --json").json()["calls"], 10);
    assert_eq!(lab.run("info it --json").json()["calls"], 5_000_000, "it opens where it fits");
}

#[test]
fn a_loop_streams_however_well_it_packs_but_is_not_held_whole() {
    let lab = Lab::new();
    write_ops(&lab, (1..=5_000_000).flat_map(|object| [Op::malloc(object, 16), Op::free(object)]));
    assert!(lab.path("it").metadata().unwrap().len() < 10_000);
    assert_eq!(run_capped(&lab, "info it --json").json()["calls"], 10_000_000);
    for words in &READERS[6..] {
        assert_refused(&lab, words, "events in a trace that is held whole");
    }
}

#[test]
fn forks_that_inherit_large_heaps_count_only_while_they_last() {
    let lab = Lab::new();
    let child = |process, ends: bool| {
        let heap = (1..=100_000).map(|object| Op::Inherit { object, size: 16, align: 0 });
        heap.chain(ends.then_some(Op::End)).map(move |op| Event { process, ..Event::new(0, op) })
    };
    write_events(&lab, (0..50).flat_map(|process| child(process, false)));
    assert_refused(&lab, "info it", "live objects");
    write_events(&lab, (0..50).flat_map(|process| child(process, true)));
    assert_eq!(run_capped(&lab, "info it").code, 0);
}

#[test]
fn crowds_of_threads_and_processes_are_refused() {
    let lab = Lab::new();
    let attach = |threads| (0..threads).map(|thread| Event::new(thread, Op::Attach));
    write_events(&lab, attach(1_000_000));
    assert_refused(&lab, "info it", "threads at once");
    assert_refused(&lab, "replay it -a glibc", "more than the limit of 20000 threads at once");

    let wait = |to| (0..to).map(move |from| Event { after: Some(from), ..Event::new(to, Op::Maintain) });
    write_events(&lab, attach(2000).chain((0..2000).flat_map(wait)));
    assert_refused(&lab, "info it", "pairs of threads");
    assert_eq!(run_capped(&lab, "dump it").stdout, "");

    write_events(&lab, (0..100_000).map(|process| Event { process, ..Event::new(0, Op::Attach) }));
    assert_refused(&lab, "info it", "processes at once");
}

#[test]
fn searches_for_indirect_paths_are_bounded_and_repair_adds_edges_instead() {
    let lab = Lab::new();
    let edge = |from, to| Event { after: Some(from), ..Event::new(to, Op::Maintain) };
    let mut trace = Trace::new(Header::new(Origin::Generated));
    trace.events.extend((1..=20_000).map(|object| Event::new(0, Op::malloc(object, 1))));
    trace.events.extend([edge(0, 1), edge(1, 2)].into_iter().chain([edge(0, 3); 4000]));
    trace.events.extend((1..=20_000).map(|object| Event::new(2, Op::free(object))));
    trace.save(&lab.path("it")).unwrap();
    assert_refused(&lab, "info it", "add after=t0");
    trace.repair();
    assert_eq!(trace.calls(), 40_000);
}

#[test]
fn a_replay_does_not_sleep_fork_or_check_without_end() {
    let lab = Lab::new();
    for op in [Op::YieldHint { micros: u32::MAX }, Op::Fork, Op::Checkpoint] {
        let heap = (1..=1000).map(|object| Op::malloc(object, 100_000));
        write_ops(&lab, heap.chain(std::iter::repeat_n(op, 100_000)));
        assert_refused(&lab, "replay it -a glibc", "delays, forks, checkpoints and snapshots");
    }
}

#[test]
fn a_trace_does_not_lift_the_users_limit_on_addresses() {
    let lab = Lab::new();
    lab.trace(
        "it",
        "alloc o1 size=8; limit bytes=4000000000; alloc o2 size=2000000000; recover; alloc o3 size=2000000000",
    );
    assert_eq!(run_under(&lab, "-Sv 1048576", "replay it -a glibc --json").json()["refused"], 2);
}

#[test]
fn a_quota_in_the_file_does_not_lift_the_limit_on_memory() {
    let lab = Lab::new();
    let mut trace = Trace::new(Header { quota: Some(1 << 60), ..Header::new(Origin::Generated) });
    // So small that no batch lasts long.
    trace.events.extend((1..=2_000_000).map(|object| Event::new(0, Op::malloc(object, 8))));
    trace.save(&lab.path("it")).unwrap();
    assert_eq!(lab.run("replay it -a glibc --max-memory 64MiB --json").json()["status"], "RESOURCE_KILL");
}

#[test]
fn many_processes_at_once_take_few_descriptors_and_keep_their_event_numbers() {
    let lab = Lab::new();
    let in_all = |ops: [Op; 2]| {
        (0..300).flat_map(move |process| ops.map(|op| Event { process, ..Event::new(0, op) })).collect::<Vec<_>>()
    };
    // A snapshot gives its process a worker at once.
    let mut events = [in_all([Op::malloc(1, 8), Op::Snapshot]), in_all([Op::free(1), Op::End])].concat();
    write_events(&lab, events.clone());
    let verdict = run_under(&lab, "-n 200", "replay it -a glibc --json").json();
    assert_eq!((verdict["status"].as_str(), verdict["calls"].as_u64()), (Some("PASS"), Some(600)));

    // The last process is set aside twice.
    events[1198].op = Op::Abuse { object: 1, kind: lmatrace::Abuse::DoubleFree };
    let header = Header { profile: lmatrace::Profile::Misuse, ..Header::new(Origin::Generated) };
    Trace { header, events }.save(&lab.path("it")).unwrap();
    lab.manifest("it.toml", "broken.c", "", "");
    let finding = lab.run("replay it -a it.toml --json").json()["finding"].take();
    assert_eq!((finding["event"].as_u64(), finding["process"].as_u64()), (Some(1199), Some(299)), "{finding}");
}

#[test]
fn an_endless_line_is_refused() {
    let lab = Lab::new();
    lab.write("it", format!("LMA-TRACE/1\nalloc o1 size={}", "1".repeat(1 << 20)));
    for words in READERS {
        assert_refused(&lab, words, "line 2: longer than the limit");
    }
    assert_refused(&lab, "info /dev/zero", "not an LMA-TRACE file");
    assert_refused(&lab, "import /dev/zero --format mtrace -o out", "line 1: longer than the limit");
}

#[test]
fn a_packed_log_may_expand_to_calls_and_to_little_else() {
    let lab = Lab::new();
    for (start, part, cause) in [
        ("1: malloc 0x10 8\n", " ", "longer than the limit"),
        ("1: malloc 0x10 8\n", "\n", "expands"),
        ("", "1: malloc 0x10 8 1000000 1000001\n", "expands"),
        ("", "1 1 free(0x10)\n", "expands"),
        ("", "= Start\n", "expands"),
        ("v 10400 3\n", "a 1000 100000\n", "expands"),
        ("v 10400 3\nX ", "a\n", "expands"),
        ("v 10400 3\na 8 1\n", "+ 0\n", "live objects"),
    ] {
        write_log(&lab, start, part, 10_000);
        assert_refused(&lab, "import log -o out", cause);
    }

    // More blocks than fit, but never at once.
    write_log(&lab, "v 10400 3\na 8 1\n", "+ 0\n- 0\n", 8);
    assert_eq!(run_capped(&lab, "import log -o it --json").json()["calls"], (1 << 20) / 4 * 8);

    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    gzip.write_all("= Start\n".repeat(1 << 17).as_bytes()).unwrap();
    lab.write("log", gzip.finish().unwrap().repeat(1000));
    assert_refused(&lab, "import log -o out", "expands");

    let real = "@ [0x1] + 0x10 0x8\n@ [0x2] < 0x10\n@ [0x2] > 0x20 0x9\n@ [0x3] - 0x20\n";
    write_log(&lab, "= Start\n", real, 64);
    assert_eq!(run_capped(&lab, "import log -o it --json").json()["calls"], (1 << 20) / real.len() * 3 * 64);
}

#[test]
fn running_out_of_memory_is_an_error_and_no_abort() {
    let lab = Lab::new();
    // Blocks this far apart cost the importer much more than it sets aside for them.
    lab.write("log", (1..=600_000u64).map(|block| format!("+ {:#x} 0x8\n", block << 20)).collect::<String>());
    assert_refused(&lab, "import log -o out", "out of memory");
}
