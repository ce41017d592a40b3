//! `minimize`, and the C programs that it writes.

use serde_json::json;

use crate::lab::Lab;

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
