//! From `fuzz` to a regression. Searches end at their first findings, so their long time limits are never reached.

mod lab;

use lab::{Lab, is_there};
use lma_replayer::{Options, Replayer, Status};
use lmatrace::{Reader, Trace};
use serde_json::{Value, json};

fn fuzz(lab: &Lab, options: &str) -> Value {
    let outcome = lab.run(&format!("fuzz --time 10m --seed 1 --jobs 1 --no-faults --json {options}"));
    assert_eq!((outcome.code, &outcome.json()["status"]), (1, &json!("FAIL")), "{outcome:#?}");
    outcome.json()
}

#[test]
fn a_finding_becomes_a_program_and_a_regression() {
    let lab = Lab::new();
    lab.manifest("buggy.toml", "broken.c", "dirty_calloc", "name = '`*/ <b>'");
    lab.manifest("fixed.toml", "broken.c", "", "");
    let finding = &fuzz(
        &lab,
        "-a buggy.toml --against fixed.toml --max-findings 1 --ignore leak --ignore lost_capacity",
    )["findings"][0];
    assert_eq!(
        json!([finding["signature"], finding["against"], finding["reproduced"]]),
        json!(["calloc_not_zero", "PASS", finding["runs"]])
    );
    let again = lab.run(&format!("minimize {} -a buggy.toml -o again.txt --json", finding["trace"].as_str().unwrap()));
    assert_eq!(again.json()["calls"], 3);
    assert_eq!(
        [lab.reproduce(&finding["reproducer"], "dirty_calloc"), lab.reproduce(&finding["reproducer"], "")],
        [1, 0]
    );
    assert!(lab.read(finding["report"].as_str().unwrap()).starts_with("# ` calloc_not_zero ` in `` `*/ <b> ``\n"));

    // With no time to search, only the corpus can find it again.
    assert_eq!(lab.run("fuzz -a buggy.toml --time 0s --json").json()["findings"][0]["signature"], "calloc_not_zero");
    assert_eq!(lab.run("corpus promote calloc -a buggy.toml").code, 1);
    assert_eq!(lab.run("corpus promote calloc -a fixed.toml").code, 0);
    let listed = lab.run("corpus list --json").json();
    let own: Vec<_> =
        listed["traces"].as_array().unwrap().iter().filter(|entry| entry["category"] != "shipped").collect();
    assert_eq!(
        json!([own.len(), own[0]["category"], own[0]["provenance"].as_array().unwrap().len()]),
        json!([1, "regression", 2])
    );
    let status = |manifest: &str| {
        let cases = lab.run(&format!("corpus run -a {manifest} --json")).json()["cases"].take();
        cases.as_array().unwrap().iter().find(|case| case["id"] == own[0]["name"]).unwrap()["status"].clone()
    };
    assert_eq!([status("buggy.toml"), status("fixed.toml")], ["FAIL", "PASS"]);
}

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
fn one_bad_instruction_in_a_stripped_library_is_one_finding() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static int *volatile nowhere;
        static __attribute__((noipa)) size_t checked(size_t size) { return size == 77 ? *nowhere : size; }
        void *it_malloc(size_t size) { return malloc(checked(size)); }
        void *it_calloc(size_t count, size_t size) { return calloc(count, checked(size)); }
        void *it_realloc(void *block, size_t size) { return size == 99 ? (void *)(long)*nowhere : realloc(block, size); }
        void it_free(void *block) { free(block); }",
    );
    let mut compiler = std::process::Command::new("cc");
    assert_eq!(
        lab::outcome(compiler.args("-shared -fPIC -s it.c -o it.so".split(' ')).current_dir(lab.path(""))).code,
        0
    );
    std::fs::create_dir_all(lab.path("lma-out/corpus/findings")).unwrap();
    for (name, calls) in [
        ("a", "alloc o1 size=77"),
        ("b", "alloc o1 size=1\ncalloc o2 size=77"),
        ("c", "alloc o1 size=1\nalloc o2 size=1\nrealloc o1 size=99"),
    ] {
        lab.write(&format!("lma-out/corpus/findings/{name}.txt"), format!("LMA-TRACE/1\n{calls}\nfinish\n"));
    }
    let found = lab.run("fuzz -a ./it.so --time 0s --json").json()["findings"].take();
    let names: Vec<_> = found.as_array().unwrap().iter().map(|it| [&it["signature"], &it["also_seen_as"]]).collect();
    assert_eq!(
        json!(names),
        json!([["crash:SIGSEGV:it_malloc", ["crash:SIGSEGV:it_calloc"]], ["crash:SIGSEGV:it_realloc", null]])
    );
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
fn pruning_keeps_the_coverage_with_fewer_inputs() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "", "");
    std::fs::create_dir_all(lab.path("kept/inputs")).unwrap();
    // Three spellings of one fill, and one churn.
    for (name, shape, spare) in [("a", 0, 1), ("b", 0, 2), ("c", 0, 3), ("d", 100, 0)] {
        let head = [0, 0, 0, 0, 0, 90, 0, 0, 0, 0, 0, 0, 0, 0, 0, spare];
        lab.write(
            &format!("kept/inputs/{name}"),
            [head, [shape, 200, shape * 2, 0, 99, 200, shape * 2, 0, 0, 0, 0, 0, 0, 0, 0, 0]].concat(),
        );
    }
    let pruned = lab.run("corpus prune --corpus kept -a it.toml --json").json();
    assert_eq!(json!([pruned["inputs_before"], pruned["inputs"]]), json!([4, 2]));
    assert!(lab.path("kept/inputs/d").exists());
}

#[test]
fn the_shipped_regressions_pass_on_sound_allocators() {
    let lab = Lab::new();
    for allocator in ["glibc", "jemalloc", "tcmalloc"].into_iter().filter(|name| lab.has_allocator(name)) {
        let outcome = lab.run(&format!("corpus run -a {allocator} --json"));
        assert_eq!((outcome.code, &outcome.json()["status"]), (0, &json!("PASS")), "{outcome:#?}");
    }
    lab.manifest("wraps.toml", "broken.c", "size_wraps", "");
    assert_eq!(lab.run("corpus run -a wraps.toml").code, 1);
}

#[test]
fn minimize_keeps_the_signature_and_the_original() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "short_copy", "");
    let noise: String = (10..3000).map(|id| format!("t{} alloc o{id} size={id}; t{0} free o{id};", id % 3)).collect();
    lab.trace("long.txt", &format!("alloc o1 size=4096; p1 free null; {noise} t2 realloc o1 size=9000 after=t0"));
    let original = lab.read("long.txt");
    let result = lab.run("minimize long.txt -a it.toml -o short.txt --json").json();
    assert_eq!(
        json!([result["calls_before"], result["calls"], result["signature"]]),
        json!([5983, 2, "realloc_lost_contents"])
    );
    assert!(
        lab.read("short.txt").ends_with("\nt0 alloc o1 size=1\nt0 realloc o1 size=1\nfinish complete\n"),
        "{}",
        lab.read("short.txt")
    );
    assert_eq!([lab.reproduce(&result["reproducer"], "short_copy"), lab.reproduce(&result["reproducer"], "")], [1, 0]);

    assert_eq!(lab.run("minimize long.txt -a it.toml -o ./long.txt").code, 2);
    assert_eq!(lab.run("minimize long.txt -a glibc -o short.txt").code, 2);
    assert!(lab.read("long.txt") == original && lab.read("short.txt").contains("realloc"));
}

#[test]
fn minimize_keeps_its_result_when_it_is_signalled_twice_at_once() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "short_copy", "");
    lab.trace(
        "slow.txt",
        &format!("alloc o1 size=4096; {} realloc o1 size=9000", "yield_hint micros=100000;".repeat(5)),
    );
    let mut minimize = lab.command("minimize slow.txt -a it.toml -o short.txt").spawn().unwrap();
    let catches_sigterm = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", minimize.id())).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
    };
    let pause = || std::thread::sleep(std::time::Duration::from_millis(5));
    std::iter::repeat_with(pause).take(10_000).find(|()| catches_sigterm()).unwrap();
    for _ in 0..2 {
        pause();
        rustix::process::kill_process(rustix::process::Pid::from_child(&minimize), rustix::process::Signal::TERM)
            .unwrap();
    }
    assert_eq!(minimize.wait().unwrap().code(), Some(0));
    assert!(lab.read("short.txt").contains("realloc o1"));
}

#[test]
fn the_program_for_a_fault_in_a_later_round_repeats_its_cycle() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "dirty_calloc", "");
    lab.trace("cycle.txt", "snapshot; calloc o1 size=64; free o1; snapshot; snapshot; alloc o2 size=9; snapshot");
    let said = lab.run("replay cycle.txt -a it.toml").stdout;
    assert!(said.contains("at event 2, in a later round of the cycle that ends at event 4"), "{said}");
    let result = lab.run("minimize cycle.txt -a it.toml -o short.txt --json").json();
    assert_eq!(json!([result["signature"], result["calls"]]), json!(["calloc_not_zero", 2]));
    assert_eq!(["dirty_calloc", ""].map(|defect| lab.reproduce(&result["reproducer"], defect)), [1, 0]);
}

#[test]
fn the_program_for_a_cycle_starts_a_lasting_thread_once() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "leaks", "[contract]\ncache_bytes = 8000000");
    let calls = "alloc o1 size=4000; alloc o2 size=4000; t1 free o2 after=t0; t1 free o1";
    lab.trace("cycle.txt", &format!("concurrency serial; snapshot; {calls}; snapshot"));
    let result = lab.run("minimize cycle.txt -a it.toml -o same.txt --time 0s --json").json();
    assert!(lab.read("same.txt.c").contains("    START(1);"));
    assert_eq!(["leaks", ""].map(|defect| lab.reproduce(&result["reproducer"], defect)), [1, 0]);
}

#[test]
fn the_program_for_a_leak_leaks_nothing_itself_with_each_thread() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "leaks", "[contract]\ncache_bytes = 1000000");
    lab.trace(
        "cycle.txt",
        "concurrency serial; snapshot; t1 attach; t1 alloc o1 size=200; t1 free o1; t1 detach; snapshot",
    );
    let result = lab.run("minimize cycle.txt -a it.toml -o same.txt --time 0s --json").json();
    assert_eq!(["leaks", ""].map(|defect| lab.reproduce(&result["reproducer"], defect)), [1, 0]);
}

#[test]
fn the_program_for_a_leak_repeats_its_cycle() {
    let lab = Lab::new();
    lab.trace(
        "cycle.txt",
        "alloc o9 size=1; free o9; snapshot; alloc o1 size=4000; alloc o2 size=9; free o1; free o2; snapshot",
    );
    for (defect, signature) in [("leaks", "leak"), ("small_leaky_pool", "lost_capacity")] {
        lab.manifest("it.toml", "broken.c", defect, "[contract]\ncache_bytes = 8000000");
        let result = lab.run("minimize cycle.txt -a it.toml -o short.txt --json").json();
        assert_eq!(json!([result["signature"], result["calls"]]), json!([signature, 2]));
        assert_eq!([lab.reproduce(&result["reproducer"], defect), lab.reproduce(&result["reproducer"], "")], [1, 0]);
    }
}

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

/// The kinds of stress round whose threads, if they have any, run freely.
const STRESS: &str = "stress,large_stress,threaded_stress,contended_stress";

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
fn a_race_in_a_long_round_with_many_preemptions_is_reduced_to_a_few_calls() {
    let lab = Lab::new();
    // The lock is tested and taken in two steps, and only the threads that meet inside it get one block twice.
    lab.write(
        "it.c",
        "#include <stdatomic.h>
        #include <stdlib.h>
        static atomic_int lock, calls;
        static char *latest;
        void *it_malloc(size_t size) {
            calls++;
            while (lock) {}
            if (lock++) return latest;
            char *block = latest = malloc(size);
            calls++;
            lock = 0;
            return block;
        }
        void it_free(void *block) { calls++; free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[contract]\nreclaims = false\nfork = false");
    let others = "plain,long,threads,brief_threads,controlled,brief_controlled,contention,lifetimes,crowds,large_blocks,\
        large_heaps,aged,brief_aged,aged_threads,plain_long";
    let finding = &fuzz(&lab, &format!("-a it.toml --max-findings 1 --without {others},{STRESS}"))["findings"][0];
    assert_eq!(finding["found_by"][0], "controlled_stress", "{finding}");
    assert!(finding["calls"].as_u64() <= Some(8) && finding["reproduced"] == finding["runs"], "{finding}");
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
fn a_missing_acquire_or_release_is_found_and_sound_lock_free_code_passes() {
    let lab = Lab::new();
    let manifest = |release: &str, acquire: &str, more: &str| {
        let flags = format!("'-DRELEASE=memory_order_{release}', '-DACQUIRE=memory_order_{acquire}', '-D{more}'");
        let contract = "[contract]\nreclaims = false\nmax_size = 256\nmax_align = 256";
        lab.manifest("it.toml", "ordered.c", "", &format!("prefix = 'it_'\ncflags = [{flags}]\n{contract}"));
    };
    for (release, acquire) in [("relaxed", "acquire"), ("release", "relaxed")] {
        manifest(release, acquire, "PLAIN");
        let finding = fuzz(&lab, &format!("-a it.toml --max-findings 1 -o {release}"))["findings"][0].take();
        assert!(
            finding["detail"]["seen"].as_str().unwrap().contains("into it_malloc on: an atomic lacks"),
            "{finding}"
        );
        let trace = finding["trace"].as_str().unwrap();
        assert!(lab.read(trace).contains("kind=stale_read"));
        for (release, acquire, more) in [("release", "acquire", "PLAIN"), ("relaxed", "relaxed", "FENCES")] {
            manifest(release, acquire, more);
            let again = lab.run(&format!("replay {trace} -a it.toml"));
            assert!(again.code == 0 || again.stdout.contains("no longer applies"), "{more}: {again:?}");
        }
    }
    for (release, acquire, more) in [("release", "acquire", "PLAIN"), ("relaxed", "relaxed", "ASSEMBLY")] {
        manifest(release, acquire, more);
        let outcome = lab.run("fuzz -a it.toml --time 2s --jobs 1 --no-faults --json").json();
        assert_eq!(outcome["findings"], json!([]), "{more}");
    }
    // The main thread gets the memory in which one that has exited had its thread-local data.
    manifest("release", "acquire", "PLAIN");
    let first =
        "t1 alloc o1 size=0; t1 alloc o2 size=0; t1 free o2; t1 alloc o3 size=1; t1 free o3; t1 free o1; t1 detach";
    let stale = "preempt function=it_malloc line=+3 kind=stale_read; alloc o5 size=0; alloc o6 size=0";
    lab.trace("heir.txt", &format!("concurrency controlled; attach; {first}; t2 alloc o4 size=1; {stale}"));
    assert_eq!(lab.run("replay heir.txt -a it.toml").code, 0);
}

/// Starts from these traces, with no time to search. Gives each finding's signature, and the others with its cause.
#[test]
fn a_race_that_takes_two_preemptions_of_one_call_is_found() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static _Atomic int calls;
        void *it_malloc(size_t size) {
            int first = calls;
            int second = calls;
            if (first != second && second != calls)
                abort();
            calls++;
            return malloc(size);
        }
        void it_free(void *block) { free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[contract]\nreclaims = false");
    let trace = fuzz(&lab, "-a it.toml --max-findings 1")["findings"][0]["trace"].as_str().unwrap().to_owned();
    let text = lab.read(&trace);
    let stops: Vec<_> = text.lines().map(|line| line.contains(" preempt ")).collect();
    assert!(stops.windows(2).any(|pair| pair == [true; 2]), "{text}");
    assert_eq!(lab.run(&format!("replay {trace} -a it.toml")).code, 1);

    lab.trace("calls.txt", "concurrency controlled; alloc o1 size=8; t1 alloc o2 size=8; t1 alloc o3 size=8");
    let explore = |bound| lab.run(&format!("explore schedules calls.txt -a it.toml --bound {bound}")).code;
    assert_eq!([1, 2].map(explore), [0, 1]);
    let stops = "preempt function=it_malloc line=+1 kind=load;".repeat(4);
    lab.trace("many.txt", &format!("concurrency controlled; {stops} alloc o1 size=8"));
    assert_eq!(lab.run("replay many.txt -a it.toml --json").json()["status"], "UNSUPPORTED");
}

fn grouped(lab: &Lab, defects: &str, traces: &[&str]) -> Vec<Vec<String>> {
    lab.manifest("it.toml", "damaging.c", defects, "prefix = 'it_'\n[contract]\nmin_align = 16\nthreads = false");
    std::fs::create_dir_all(lab.path("lma-out/corpus/findings")).unwrap();
    for (index, lines) in traces.iter().enumerate() {
        lab.trace(&format!("lma-out/corpus/findings/{index}.txt"), lines);
    }
    let outcome = lab.run("fuzz -a it.toml --time 0s --json").json();
    let names = |finding: &Value| {
        let others = finding["also_seen_as"].as_array().into_iter().flatten();
        let mut names: Vec<String> =
            others.chain([&finding["signature"]]).map(|it| it.as_str().unwrap().into()).collect();
        names.sort();
        names
    };
    let mut groups: Vec<_> = outcome["findings"].as_array().unwrap().iter().map(names).collect();
    groups.sort();
    groups
}

#[test]
fn the_symptoms_of_one_bug_are_one_finding_and_a_second_bug_is_another() {
    let lab = Lab::new();
    let twice = "alloc o1 size=64; free o1; alloc o2 size=64";
    let traces = [
        &format!("{twice}; alloc o3 size=64"),
        &format!("{twice}; alloc o3 size=1; realloc o3 size=64"),
        "alloc o1 size=900000; alloc o2 size=900000; realloc o1 size=1000000; free o2",
        "alloc o1 size=5000",
        "calloc o1 size=5000",
    ];
    let groups = grouped(&lab, "stays_listed+writes_ahead+misaligned", &traces);
    assert_eq!(
        groups,
        [&["corruption"][..], &["misaligned:calloc", "misaligned:malloc"], &["overlap", "overlap:realloc"]]
    );
    let folders: Vec<_> = lab.path("lma-out/findings").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    let others = folders.iter().filter_map(|folder| folder.join("also").read_dir().ok()).flatten();
    assert_eq!(
        [folders.len(), others.filter(|it| it.as_ref().unwrap().path().join("trace.txt").exists()).count()],
        [3, 2]
    );
}
