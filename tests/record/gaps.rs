//! What cannot be seen is refused or named.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use lmatrace::GapCause;

use crate::support::{Bench, have};

/// The command fails with this status and message, and leaves the directory as it was.
#[track_caller]
fn assert_fails(bench: &Bench, program: &Path, status: i32, message: &str) {
    fs::write(bench.trace(), "earlier").unwrap();
    let files = || fs::read_dir(bench.path(".")).unwrap().count();
    let files_before = files();
    let output = bench.recorder(&[]).arg(program).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
    assert_eq!((fs::read(bench.trace()).unwrap(), files()), (b"earlier".to_vec(), files_before));
}

#[test]
fn a_program_that_cannot_be_run() {
    let bench = Bench::new();
    assert_fails(&bench, Path::new("no-such-program"), 127, "no-such-program");
    fs::write(bench.path("text"), "no program").unwrap();
    assert_fails(&bench, &bench.path("text"), 126, "Permission denied");
}

#[test]
fn a_static_program() {
    if !have("libc.a") {
        return;
    }
    let bench = Bench::new();
    for flag in ["-static", "-static-pie"] {
        assert_fails(&bench, &bench.build("static_link.c", &[flag]), 125, "statically linked");
    }
    fs::write(bench.path("script"), "#!./static_link\n").unwrap();
    fs::set_permissions(bench.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_fails(&bench, &bench.path("script"), 125, "statically linked");

    let run = bench.record("sh", &["-c", "./static_link; PATH=. /usr/bin/env static_link"]);
    assert_eq!((run.gaps(), run.summary.gaps[0].times), (vec![(GapCause::Static, "static_link")], 2));
    assert!(run.notes.contains("static_link") && !run.summary.complete);
}

#[test]
fn a_sanitized_program() {
    if have("libasan.so") {
        let bench = Bench::new();
        bench.build("static_link.c", &["-fsanitize=address"]);
        assert_fails(&bench, &bench.path("static_link"), 125, "allocator compiled into it");
    }
}

#[test]
fn a_go_program_is_noted() {
    let bench = Bench::new();
    let program = bench.build("static_link.c", &["-rdynamic", "-Wl,--defsym=_cgo_topofstack=main"]);
    let run = bench.record(program, &[]);
    assert!(run.notes.contains("Go program") && run.markers == (100, 100), "{run:?}");
}

#[test]
fn a_setuid_program() {
    let bench = Bench::new();
    let program = bench.build("static_link.c", &[]);
    // Only root can make one for another user; the others have the system's.
    let is_made = std::os::unix::fs::chown(&program, Some(65534), None).is_ok();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o4755)).unwrap();
    if is_made || have("/usr/bin/passwd") {
        assert_fails(&bench, if is_made { &program } else { Path::new("/usr/bin/passwd") }, 125, "setuid");
    }
}

#[test]
fn a_child_that_runs_without_the_hook() {
    let bench = Bench::new();
    let run = bench.record(bench.build("spawns.c", &[]), &["longest_command"]);
    assert_eq!(run.gaps(), [(GapCause::Unreached, "sh")]);
}

#[test]
fn the_shell_of_a_command_substitution_in_wordexp() {
    let bench = Bench::new();
    let run = bench.record(bench.build("spawns.c", &[]), &["expansions"]);
    assert_eq!((run.gaps(), run.summary.gaps[0].times), (vec![(GapCause::Unreached, "sh")], 1));
}

#[test]
fn a_child_that_ends_while_loading_has_lost_nothing() {
    let bench = Bench::new();
    let library = bench.build_library("libbefore_main.so", "before_main_lib.c");
    bench.build("before_main.c", &["-lbefore_main"]);
    fs::remove_file(library).unwrap();
    let is_on = |path, value| fs::read_to_string(path).is_ok_and(|text| text.trim() == value);
    let is_confined = is_on("/sys/fs/selinux/enforce", "1") || is_on("/sys/module/apparmor/parameters/enabled", "Y");
    assert_eq!(bench.record("env", &["./before_main"]).summary.complete, !is_confined);
}

#[test]
fn calls_that_cannot_be_kept() {
    let bench = Bench::new();
    let run = bench.record(bench.build("threads.c", &[]), &["no_address_space"]);
    assert_eq!((run.status, run.gaps()), (0, vec![(GapCause::Lost, "threads")]));
    assert!(run.notes.contains("threads") && !run.notes.contains("fault"), "{}", run.notes);
}

#[test]
fn a_namespace_with_a_c_library_of_its_own() {
    let bench = Bench::new();
    let program = bench.build("namespace.c", &[]);
    let run = bench.record(&program, &[]);
    assert!(run.gaps() == [(GapCause::BuiltInAllocator, "namespace")] && run.notes.contains("dlmopen"), "{run:?}");
    assert!(bench.record(&program, &["base"]).summary.complete);
}
