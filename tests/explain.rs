//! `explain`, and the replay that keeps a program's time.

mod lab;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use lab::{Lab, outcome};
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;
const SECOND: u64 = 1_000_000_000;

fn with_program() -> Lab {
    let (lab, source) = (Lab::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/high_memory.c"));
    let built = outcome(Command::new("cc").args(["-O1", "-g", "-pthread", "-o"]).arg(lab.path("high")).arg(source));
    assert_eq!(built.code, 0, "{built:?}");
    lab
}

fn mib(figure: &Value) -> u64 {
    (figure.as_f64().unwrap() / MIB as f64).round() as u64
}

#[track_caller]
fn assert_follows(replayed: &Value, real: &str) {
    let (replayed, real) = (replayed.as_u64().unwrap(), real.lines().find_map(|it| it.parse::<u64>().ok()).unwrap());
    assert!(replayed.abs_diff(real) <= (8 * MIB).max(real * 15 / 100), "{replayed} against {real}");
}

/// 40 blocks of 1 MiB that are freed after a second, and a small one that stays to the end.
fn burst(lab: &Lab, seconds: u64) {
    let each = |line: &dyn Fn(u32) -> String| (1..=40).map(line).collect::<String>();
    let (allocs, frees) = (each(&|it| format!("alloc o{it} size={MIB};")), each(&|it| format!("free o{it};")));
    let end = seconds * SECOND;
    lab.trace(
        "burst.txt",
        &format!("p0 time ns=0;alloc o99 size=8;{allocs}p0 time ns={SECOND};{frees}p0 time ns={end}"),
    );
}

#[test]
fn each_cause_in_a_threaded_program_is_named_with_its_function() {
    let lab = with_program();
    for (cause, function) in [
        ("leak", json!("queue_retry")),
        ("fragmentation", json!("intern_name")),
        ("cache", Value::Null),
        ("live", json!("load_model")),
    ] {
        let outcome = lab.run(&format!("explain --json -- ./high {cause}"));
        let result = outcome.json();
        assert_eq!(
            json!([outcome.code, result["allocator"], result["cause"], result["culprit"]["name"]]),
            json!([0, "glibc", cause, function])
        );
        assert_eq!(result["culprit"]["frames"][1]["function"], function);
        // The 40 MiB that it reserves and never uses are in neither figure.
        assert_follows(&result["end"]["resident_bytes"], &outcome.stderr);
        for point in result["timeline"].as_array().unwrap() {
            let parts =
                ["live", "rounding", "stranded", "cached"].map(|part| point[format!("{part}_bytes")].as_u64().unwrap());
            assert_eq!(json!(parts.iter().sum::<u64>()), point["resident_bytes"]);
        }
        let (best, end) = (&result["remedies"][0], mib(&result["end"]["resident_bytes"]));
        assert!(mib(&best["resident_bytes"]) < end / 2, "{cause}: {best} against {end}");
        assert_eq!(result["caveats"], json!([]), "{cause}");
        assert!(
            cause != "fragmentation" || best["text"].as_str().unwrap().contains("from a pool of their own"),
            "{best}"
        );

        let sum = |name: &str, figure: &str| -> f64 {
            let sites = result["sites"].as_array().unwrap().iter().filter(|site| site["name"] == name);
            sites.map(|site| site[figure]["blocks"].as_f64().unwrap()).sum()
        };
        let ticks = if cause == "live" { 800.0 } else { 400.0 };
        assert_eq!(sum("append_line", "reallocated"), ticks * 3.0);
        assert!(sum("parse_row", "short_lived") > ticks * 90.0);
    }
}

#[test]
fn a_replay_holds_what_the_program_holds_on_each_allocator() {
    let lab = with_program();
    for name in ["glibc", "jemalloc", "mimalloc", "tcmalloc"].into_iter().filter(|name| lab.has_allocator(name)) {
        let library = lab.run(&format!("allocators {name} --json")).json()["allocators"][0]["library"].clone();
        let real =
            outcome(Command::new(lab.path("high")).arg("fragmentation").env("LD_PRELOAD", library.as_str().unwrap()));
        let mut recorder = lab.command("record -o it.lmat -- ./high fragmentation");
        assert_eq!(outcome(recorder.env("LD_PRELOAD", library.as_str().unwrap())).code, 0);
        let result = lab.run("explain it.lmat --json").json();
        assert_eq!(
            json!([result["allocator"], result["cause"], result["culprit"]]),
            json!([name, "fragmentation", null])
        );
        assert_follows(&result["end"]["resident_bytes"], &real.stdout);
    }
}

#[test]
fn a_thread_that_ends_with_its_process_keeps_its_cache() {
    let lab = Lab::new();
    let source = "#include <pthread.h>\n#include <sys/mman.h>\nstatic pthread_key_t key;\n\
        static void leave(void *block) { munmap(block, 20 << 20); }\n\
        __attribute__((constructor)) static void start(void) { pthread_key_create(&key, leave); }\n\
        void *dut_malloc(size_t size) { return mmap(0, size, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }\n\
        void dut_free(void *block) { if (block) pthread_setspecific(key, block); }";
    lab.write("keeps.c", source);
    lab.write("keeps.toml", "sources = [\"keeps.c\"]\nprefix = \"dut_\"");
    for (last_call, end) in [("", 20), ("t1 free null;", 0)] {
        let calls = format!("t0 alloc o1 size=8;t1 alloc o2 size={};t1 free o2;{last_call}", 20 * MIB);
        lab.trace("it.txt", &format!("origin recorded;{calls}t0 detach;t1 detach;p0 end"));
        assert_eq!(mib(&lab.run("explain it.txt -a keeps.toml --json").json()["end"]["resident_bytes"]), end);
    }
}

#[test]
fn without_sites_it_names_the_size_and_says_how_to_get_them() {
    let lab = with_program();
    assert_eq!(lab.run("record -o it.lmat -- ./high leak").code, 0);
    let text = lab.run("explain it.lmat").stdout;
    assert!(text.starts_with("It looks like a leak") && text.contains("16.0 k blocks of 2561 to 3072 bytes"), "{text}");
    assert!(text.contains("--stacks"), "{text}");
}

#[test]
fn sampled_sites_name_the_leak_and_promise_no_figure() {
    let result = with_program().run("explain --stacks sampled --json -- ./high leak").json();
    assert_eq!(
        json!([result["cause"], result["culprit"]["name"], result["is_sampled"]]),
        json!(["leak", "queue_retry", true])
    );
    assert_eq!(result["remedies"][0]["resident_bytes"], Value::Null);
}

#[test]
fn a_running_process_is_explained_and_runs_on() {
    let lab = Lab::new();
    lab.write("drip.c", "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n#include <sys/prctl.h>\n#include <unistd.h>\n\
        void drip(void) { memset(malloc(50000), 1, 50000); }\n\
        int main(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); puts(\"\"); fflush(stdout); for (;;) { drip(); usleep(5000); } }");
    assert_eq!(outcome(Command::new("cc").args(["-g", "drip.c", "-o", "drip"]).current_dir(lab.path(""))).code, 0);
    let mut service = Command::new(lab.path("drip")).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(service.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let outcome = lab.run(&format!("explain --pid {} --time 2s --json", service.id()));
    let was_running = service.try_wait().unwrap().is_none();
    service.kill().and_then(|()| service.wait()).unwrap();
    let result = outcome.json();
    assert_eq!(json!([was_running, result["cause"], result["culprit"]["name"]]), json!([true, "leak", "drip"]));
    assert!(result["caveats"].to_string().contains("earlier blocks are unknown"), "{result}");
}

#[test]
fn idle_time_reaches_an_allocator_s_own_thread_in_every_kind_of_wait() {
    let lab = Lab::new();
    for way in ["sleep", "deadline", "condition", "semaphore", "poll", "futex"] {
        lab.manifest("it.toml", "scavenger.c", way, "prefix = \"dut_\"");
        // A day takes no longer than the others.
        for (seconds, end) in [(9, 40), (15, 0), (86_400, 0)] {
            burst(&lab, seconds);
            let result = lab.run("explain burst.txt -a it.toml --json").json();
            assert_eq!(mib(&result["end"]["resident_bytes"]), end, "{way}, {seconds} s");
        }
    }
}

#[test]
fn the_leanest_and_the_advice_go_by_memory_over_time() {
    let lab = Lab::new();
    burst(&lab, 100);
    ["never", "sleep"]
        .into_iter()
        .for_each(|way| lab.manifest(&format!("{way}.toml"), "scavenger.c", way, "prefix = \"dut_\""));
    let result = lab.run("compare burst.txt --time 0s -a never.toml -a sleep.toml --json").json();
    let means: Vec<_> = result["allocators"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| mib(&it["memory"]["mean_rss_bytes"]["median"]))
        .collect();
    assert_eq!(
        json!([means, result["leanest"], result["recommendation"]["name"]]),
        json!([[40, 5], ["sleep"], "sleep"])
    );
}

#[test]
fn jemalloc_decays_by_the_trace_s_time_with_and_without_its_thread() {
    let lab = Lab::new();
    if !lab.has_allocator("jemalloc") {
        return;
    }
    for (options, seconds, is_kept) in
        [("", 3600, true), ("background_thread:true", 2, true), ("background_thread:true", 3600, false)]
    {
        burst(&lab, seconds);
        let result = outcome(lab.command("explain burst.txt -a jemalloc --json").env("MALLOC_CONF", options)).json();
        assert_eq!(mib(&result["end"]["resident_bytes"]) > 20, is_kept, "{options}, {seconds} s: {}", result["end"]);
    }
}

#[test]
fn a_program_that_cleans_up_to_exit_is_explained_at_its_peak() {
    let lab = Lab::new();
    burst(&lab, 1);
    let result = lab.run("explain burst.txt --json").json();
    assert_eq!(
        json!([result["focus"], result["peak"]["cause"], mib(&result["peak"]["live_bytes"])]),
        json!(["peak", "live", 40])
    );
}

#[test]
fn the_largest_process_is_explained_unless_another_is_named() {
    let lab = Lab::new();
    lab.trace("it.txt", &format!("p0 alloc o1 size={MIB};p1 alloc o1 size={}", 9 * MIB));
    for (option, process, size) in [("", 1, 9), ("--process 0", 0, 1)] {
        let result = lab.run(&format!("explain it.txt --json {option}")).json();
        assert_eq!(json!([result["process"], mib(&result["end"]["live_bytes"])]), json!([process, size]));
    }
    assert_eq!(lab.run("explain it.txt --process 7").code, 2);
}

#[test]
fn an_allocator_that_crashes_or_a_trace_without_calls_gives_no_answer() {
    let lab = Lab::new();
    burst(&lab, 2);
    lab.write("crash.c", "void *dut_malloc(unsigned long size) { __builtin_trap(); }\nvoid dut_free(void *block) {}");
    lab.write("crash.toml", "sources = [\"crash.c\"]\nprefix = \"dut_\"");
    lab.trace("none.txt", "attach");
    let outcomes = ["burst.txt -a crash.toml", "none.txt", "burst.txt -a empty"]
        .map(|it| lab.run(&format!("explain --json {it}")));
    assert_eq!(outcomes.map(|it| (it.code, it.stdout)), [1, 2, 2].map(|code| (code, String::new())));
}

#[test]
fn a_pool_is_not_advised_for_a_site_whose_blocks_mostly_go() {
    let lab = Lab::new();
    let allocs: String = (1..=20_000).map(|it| format!("alloc o{it} size=1000 at=s1;")).collect();
    let frees: String = (1..=20_000).filter(|it| it % 4 > 0).map(|it| format!("free o{it};")).collect();
    lab.trace("it.txt", &format!("frame f1 function=set_key;site s1 frame=f1;{allocs}{frees}"));
    let remedies = lab.run("explain it.txt --json").json()["remedies"].to_string();
    assert!(
        remedies.contains("Of the blocks of set_key, move those that stay") && !remedies.contains("pool"),
        "{remedies}"
    );
}
