//! The port, libmemalloc's interface, and the two bindings.

mod lab;

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;

use lab::{Lab, outcome};
use lma_replayer::{Candidate, Kind, Options, Replayer, Status};
use lmatrace::Trace;
use serde_json::json;

const EVERY_CALL: &str = "alloc o1 size=24; alloc o2 size=3; alloc o3 size=64 align=64; calloc o4 count=7 size=11;\
    alloc o5 size=100 align=4096 via=memalign; alloc o6 size=8 align=32 via=posix_memalign; realloc o7 null size=10;\
    realloc o7 size=70000; realloc o7 size=9223372036854775808 failed; realloc o2 size=40; realloc o4 size=0;\
    alloc size=18446744073709551615 failed; alloc size=50 failed; calloc count=9223372036854775807 size=4 failed;\
    alloc o8 size=0; free null; free o1; free_batch o2; free_batch o3; maintain;\
    t1 free o7 after=t0; t1 detach; free o4 after=t1; free o5; free o8";

const PORT: &str = "api = 'port'\ncflags = ['-DPORT']";
const LIBMEMALLOC: &str = "api = 'libmemalloc'\ncflags = ['-DLIBMEMALLOC']";

/// The command's JSON, and the requests that the witness saw.
fn witnessed(lab: &Lab, words: &str) -> (serde_json::Value, String) {
    lab.write("requests", "");
    let outcome = outcome(lab.command(words).arg("--json").env("WITNESS", lab.path("requests")));
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    (outcome.json(), lab.read("requests"))
}

#[test]
fn both_bindings_issue_the_same_requests_checked_and_timed() {
    let lab = Lab::new();
    lab.trace("it.txt", EVERY_CALL);
    for (kind, telltales) in [
        ("", &["calloc 7 11", "memalign 4096 100", "posix_memalign 32 8", "realloc #7 70000", "free #0"][..]),
        ("cflags = ['-DBARE']", &["malloc 77", "malloc 4195", "malloc 70000\nfree #7"]),
        (PORT, &["port allocate 3 2", "port zeroed 77 16", "port batch 2", "port maintain", "port detach"]),
        (LIBMEMALLOC, &["calloc 77 strategy 0", "realloc #4 0 strategy 0", "free #4"]),
    ] {
        lab.manifest("it.toml", "witness.c", "", kind);
        let (_, checked) = witnessed(&lab, "replay it.txt -a it.toml");
        assert!(telltales.iter().all(|request| checked.contains(request)), "{kind}: {checked}");
        let (verdict, direct) = witnessed(&lab, "replay it.txt -a it.toml --binding static");
        assert_eq!(verdict["audit"], "direct", "{kind}");
        // A new thread attaches while the first one runs on.
        let ordered = |requests: &str| requests.replace("port attach\n", "");
        assert_eq!(ordered(&direct), ordered(&checked), "{kind}");

        for binding in ["dynamic", "static"] {
            let (_, timed) =
                witnessed(&lab, &format!("compare it.txt -a it.toml --time 0s --idle 0s --binding {binding}"));
            let passes = timed.lines().count() / checked.lines().count();
            assert!(passes > 12, "{kind} {binding}");
            assert_eq!(ordered(&timed), ordered(&checked).repeat(passes), "{kind} {binding}");
        }
    }
}

#[test]
fn the_audit_sees_calls_through_the_linkage_table() {
    let lab = Lab::new();
    lab.trace("it.txt", EVERY_CALL);
    lab.library("libit.so", "witness.c", &["-fno-builtin"]);
    let (verdict, direct) = witnessed(&lab, "replay it.txt -a libit.so --binding static");
    assert_eq!(verdict["audit"], "overhead_observed");
    assert_eq!(direct, witnessed(&lab, "replay it.txt -a libit.so").1);
}

#[test]
fn only_the_static_binding_needs_a_compiler() {
    let lab = Lab::new();
    lab.trace("it.txt", "alloc o1 size=8");
    for (binding, code, status) in [("dynamic", 0, "PASS"), ("static", 3, "BLOCKED")] {
        let mut command = lab.command(&format!("replay it.txt -a glibc --json --binding {binding}"));
        let outcome = outcome(command.env("CC", "/no/such/compiler"));
        assert_eq!(json!([outcome.code, outcome.json()["status"]]), json!([code, status]));
    }
}

#[test]
fn a_wrong_status_is_a_finding_at_its_event() {
    let lab = Lab::new();
    lab.trace("it.txt", "alloc o1 size=8; alloc size=18446744073709551615 failed; free o1");
    for (kind, defect, event) in [
        (PORT, "leaves_out_alone", 2),
        (PORT, "unknown_status", 2),
        (PORT, "ok_without_block", 2),
        (LIBMEMALLOC, "refuses_frees", 3),
    ] {
        lab.manifest("it.toml", "witness.c", defect, kind);
        for binding in ["dynamic", "static"] {
            let outcome = lab.run(&format!("replay it.txt -a it.toml --json --binding {binding}"));
            let finding = &outcome.json()["finding"];
            assert_eq!(json!([outcome.code, finding["kind"], finding["event"]]), json!([1, "wrong_status", event]));
        }
        let program = &lab.run("minimize it.txt -a it.toml -o small.txt --json").json()["reproducer"];
        assert_eq!([lab.reproduce(program, defect), lab.reproduce(program, "")], [1, 0], "{defect}");
    }
}

#[test]
fn a_table_of_another_version_is_refused() {
    let lab = Lab::new();
    lab.manifest("it.toml", "witness.c", "", "api = 'port'\ncflags = ['-DPORT', '-DVERSION=2']");
    let outcome = lab.run("allocators it.toml");
    assert!(outcome.code == 3 && outcome.stdout.contains("lma_port_realloc_v1"), "{outcome:#?}");
}

#[test]
fn libmemalloc_is_bound_with_each_strategy_where_it_is_installed() {
    let lab = Lab::new();
    lab.trace("it.txt", "alloc o1 size=24");
    lab.library("libmemalloc.so.3", "witness.c", &["-DLIBMEMALLOC"]);
    lab.write("it.toml", "api = 'libmemalloc'\nlibrary = 'libmemalloc.so.3'\nstrategy = 'best_fit'");
    for (name, strategy) in [
        ("libmemalloc", 0),
        ("libmemalloc-next-fit", 1),
        ("libmemalloc-best-fit", 2),
        ("it.toml", 2),
        ("libmemalloc.so.3", 0),
    ] {
        lab.write("requests", "");
        let mut command = lab.command(&format!("replay it.txt -a {name}"));
        assert_eq!(outcome(command.env("LD_LIBRARY_PATH", lab.path("")).env("WITNESS", "requests")).code, 0);
        assert_eq!(lab.read("requests"), format!("free #0\nalloc 24 strategy {strategy}\n"));
    }
}

#[test]
fn the_example_compiles_cleanly_in_each_language_and_passes() {
    let lab = Lab::new();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/port/example");
    lab.write("lma_port.h", lab.run("allocators --port-header").stdout);
    for standard in ["c99", "c11", "c17", "c++11", "c++17"] {
        let mut compiler = Command::new("cc");
        compiler.args(["-x", if standard.contains('+') { "c++" } else { "c" }, &format!("-std={standard}")]);
        compiler.args(["-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I.", "-o", "libpool.so"]);
        let built = outcome(compiler.arg(format!("{example}/pool.c")).current_dir(lab.path("")));
        assert_eq!(built.code, 0, "{built:#?}");
        assert_eq!(lab.run("allocators libpool.so --json").json()["allocators"][0]["api"], "port");
    }

    lab.trace("it.txt", EVERY_CALL);
    let manifest = format!("{example}/pool.toml");
    assert_eq!(outcome(lab.command("replay it.txt -a").arg(&manifest)).code, 0);
    let shown = &outcome(lab.command("allocators --json").arg(&manifest)).json()["allocators"][0];
    assert_eq!(
        json!([shown["contract"]["max_align"], shown["capabilities"]["free_batch"], shown["emulated"]]),
        json!([4096, true, ["calloc by clearing", "realloc by copying"]])
    );
}

/// The system's allocator, except that it forgets to clear blocks of `UNCLEARED_BYTES` and more.
struct Forgetful;

const UNCLEARED_BYTES: usize = 5000;

// SAFETY: it passes each call on. The one promise that it breaks is broken only in a worker.
unsafe impl GlobalAlloc for Forgetful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { if layout.size() < UNCLEARED_BYTES { System.alloc_zeroed(layout) } else { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller vouches for the block.
        unsafe { System.dealloc(block, layout) }
    }
}

static HEAP: Forgetful = Forgetful;
lma_port::export!(HEAP);

#[test]
fn a_rust_allocator_is_checked_from_its_own_tests() {
    let replayer = Replayer::new(Candidate::linked("forgetful", &LMA_PORT), Options::default());
    let replay = |lines: &str| {
        let text = format!("LMA-TRACE/1\n{}\nfinish\n", lines.replace(';', "\n"));
        replayer.replay(&Trace::from_bytes(text.as_bytes()).unwrap()).unwrap()
    };
    let sound = replay(EVERY_CALL);
    assert_eq!((sound.status, sound.refused), (Status::Pass, 0), "{sound:?}");
    let dirty = replay("alloc o1 size=6000; free o1; calloc o2 count=1 size=6000");
    assert_eq!(dirty.finding.map(|finding| finding.kind), Some(Kind::CallocNotZero));
}
