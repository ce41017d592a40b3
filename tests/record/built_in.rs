//! Allocators that are compiled into the executable.

use std::path::{Path, PathBuf};
use std::process::Command;

use lmatrace::{GapCause, Op};

use crate::streams::stacks_by_size;
use crate::support::{Bench, LMA_LAB, MARKER, Run, have};

pub const JEMALLOC: [&str; 4] = ["-l:libjemalloc_pic.a", "-pthread", "-lm", "-lstdc++"];
const OWN_MALLOC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/own_malloc.c");

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn strip(program: &Path) -> &Path {
    run(Command::new("strip").arg(program));
    program
}

fn build_rust(bench: &Bench, flags: &[&str]) -> PathBuf {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/global_allocator.rs");
    run(Command::new("rustc").args(["--edition=2024", source, "-o"]).arg(bench.path("rust")).args(flags));
    bench.path("rust")
}

#[track_caller]
fn assert_incomplete(run: &Run) {
    assert!(matches!(run.gaps()[..], [(GapCause::BuiltInAllocator, _), ..]), "{:?}", run.gaps());
    assert!(run.notes.contains("allocator compiled into it") && !run.summary.complete, "{}", run.notes);
    assert_eq!(run.count(|op| matches!(op, Op::Misuse { .. })), 0);
}

#[test]
fn jemalloc_with_threads_forks_execs_and_exceptions() {
    if have("libjemalloc_pic.a") && have("g++") {
        let bench = Bench::new();
        let record = |source| bench.record(bench.build(source, &JEMALLOC), &[]);
        record("thread_churn.c").assert_clean(10000, 10000);
        record("fork_tree.c").assert_clean(1014, 988);
        record("exec_chain.c").assert_clean(315, 280);
        record("entry_points.c").assert_clean(511, 511);
        let cxx = record("cxx_new.cpp");
        cxx.assert_clean(511, 511);
        assert_eq!(cxx.count(Op::failed), 2);
        bench.assert_replays();
    }
}

#[test]
fn the_blocks_of_a_new_handler_count_as_with_any_allocator() {
    if have("libjemalloc_pic.a") && have("g++") {
        let bench = Bench::new();
        let record = |flags| bench.record(bench.build("cxx_handlers.cpp", flags), &[]).markers;
        assert_eq!(record(&JEMALLOC), record(&[]));
    }
}

#[test]
fn a_built_in_allocator_has_its_name_and_call_sites() {
    if have("libjemalloc_pic.a") {
        let bench = Bench::new();
        let run = bench.record_with(&["--stacks", "all"], bench.build("fork_tree.c", &JEMALLOC), &[]);
        run.assert_clean(1014, 988);
        assert_eq!(run.summary.processes[0].allocator.unwrap().as_str(), "jemalloc");
        let stack = &stacks_by_size(&bench.trace())[&MARKER];
        assert!(stack.iter().any(|frame| frame.function == "main"), "{stack:?}");
    }
}

#[test]
fn own_malloc_is_seen_from_the_first_constructor() {
    let bench = Bench::new();
    bench.build_library("libbefore_main.so", "before_main_lib.c");
    for linkage in ["-fvisibility=default", "-fvisibility=hidden", "-no-pie"] {
        let program = bench.build("before_main.c", &["-lbefore_main", OWN_MALLOC, linkage]);
        // With a hidden malloc, the library's blocks are glibc's.
        bench.record(&program, &[]).assert_clean(313, 310);
        bench.record("env", &["./before_main"]).assert_clean(313, 310);
    }
}

#[test]
fn own_malloc_keeps_the_registers_of_its_callers() {
    let bench = Bench::new();
    bench.record(bench.build("own_malloc.c", &["-DWITH_MAIN", "-O2", "-fno-inline"]), &[]).assert_clean(100, 100);
}

#[test]
fn own_malloc_that_is_inlined_leaves_a_gap() {
    let bench = Bench::new();
    let program = bench.build("own_malloc.c", &["-DWITH_MAIN", "-O3"]);
    assert_incomplete(&bench.record(&program, &[]));
    assert_incomplete(&bench.record(strip(&program), &[]));
}

#[test]
fn a_separate_debug_file_counts_as_symbols() {
    if have("libjemalloc_pic.a") {
        let bench = Bench::new();
        for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
            let program = bench.build("static_link.c", &[&JEMALLOC[..], &[build_id]].concat());
            let objcopy =
                |arguments: &[&str]| run(Command::new("objcopy").args(arguments).current_dir(bench.path(".")));
            objcopy(&["--only-keep-debug", "static_link", "symbols"]);
            objcopy(&["--strip-all", "--add-gnu-debuglink=symbols", "static_link"]);
            bench.record(&program, &[]).assert_clean(100, 100);

            bench.build_as("symbols", "fork_tree.c", &JEMALLOC);
            assert_incomplete(&bench.record(&program, &[]));
        }
    }
}

#[test]
fn a_program_that_is_started_through_the_dynamic_linker() {
    const LINKER: &str = "/lib64/ld-linux-x86-64.so.2";
    let bench = Bench::new();
    bench.build("static_link.c", &[]);
    bench.record(LINKER, &["./static_link"]).assert_clean(100, 100);
    bench.build("static_link.c", &[OWN_MALLOC]);
    assert_incomplete(&bench.record(LINKER, &["./static_link"]));
}

#[test]
fn an_allocator_inside_a_library_leaves_a_gap() {
    let bench = Bench::new();
    let library =
        |flags: &[&str]| bench.build_as("libown.so", "own_malloc.c", &[&["-shared", "-fPIC"], flags].concat());
    library(&[]);
    let linked = bench.build("static_link.c", &["-Wl,--no-as-needed", "-lown"]);
    bench.record(&linked, &[]).assert_clean(100, 100);

    let prefixed = ["-Dmalloc=je_malloc", "-Dfree=je_free", "-Dcalloc=je_calloc", "-Drealloc=je_realloc"];
    for flags in [&prefixed[..], &["-fvisibility=hidden"]] {
        library(flags);
        assert_incomplete(&bench.record(&linked, &[]));
    }
    if have("python3") {
        assert_incomplete(&bench.record("python3", &["-Sc", "import _ctypes; _ctypes.dlopen('./libown.so')"]));
    }
}

#[test]
fn an_allocator_of_which_the_linker_kept_only_the_aligned_functions() {
    let bench = Bench::new();
    bench.record(bench.build("aligned_only.c", &["-O0"]), &[]).assert_clean(111, 110);
}

#[test]
fn a_rust_global_allocator() {
    let bench = Bench::new();
    let program = build_rust(&bench, &["--cfg=bump"]);
    bench.record(&program, &[]).assert_clean(100, 90);
    assert_incomplete(&bench.record(strip(&program), &[]));
    assert_incomplete(&bench.record(build_rust(&bench, &["--cfg=bump", "-O"]), &[]));
    if have("libjemalloc_pic.a") {
        let flags = ["--cfg=jemalloc", "-O", "-lstatic:+verbatim=libjemalloc_pic.a", "-lm", "-lstdc++"];
        bench.record(build_rust(&bench, &flags), &[]).assert_clean(100, 90);
    }
}

#[test]
fn a_stripped_rust_program_with_the_wrapper_or_the_default_allocator() {
    let bench = Bench::new();
    for allocator in ["--cfg=wrapped", "--cfg=default"] {
        bench.record(build_rust(&bench, &[allocator, "-O", "-Cstrip=symbols"]), &[]).assert_clean(100, 90);
    }
}

#[test]
fn compare_names_the_allocator_and_preloads_nothing() {
    if have("libjemalloc_pic.a") && have("libjemalloc.so.2") {
        let bench = Bench::new();
        let mut compare = Command::new(LMA_LAB);
        compare.args(["compare", "--json", "--time", "1s", "-a", "glibc", "--"]);
        let output = compare.arg(bench.build("static_link.c", &JEMALLOC)).output().unwrap();
        let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(result["baseline"], "jemalloc", "{output:?}");
        assert!(result["recommendation"]["apply"].is_null(), "{result}");
        assert!(result.to_string().contains("a preloaded allocator cannot replace"), "{result}");
    }
}
