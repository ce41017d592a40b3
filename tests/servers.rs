//! `--ready` and `--load`. No test here depends on how fast the machine is.

mod lab;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use lab::{Lab, Outcome, is_there, outcome};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

const READY: &str = "kill -0 $(cat pid)";
const LOAD: &str = "touch request; while test -e request; do sleep 0.01; done; echo served at $(date +%N)";
const RECORD: &str = "record -o it.lmat";
const COMPARE: &str = "compare --json --time 0s --idle 0s -a glibc -a plain.toml";
/// What one request makes the server keep.
const KEPT_BYTES: u64 = 1000 * 20011;

fn lab() -> Lab {
    let lab = Lab::new();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/server.c");
    assert!(Command::new("cc").arg("-o").arg(lab.path("server")).arg(source).status().unwrap().success());
    lab.manifest("plain.toml", "witness.c", "plain", "");
    lab.write("pids", "");
    lab
}

fn command(lab: &Lab, verb: &str, ready: &str, load: &str, server: &[&str]) -> Command {
    let mut command = lab.command(verb);
    command.args(["--ready", ready, "--load", load, "--"]).args(server);
    command
}

fn survivors(lab: &Lab) -> Vec<String> {
    lab.read("pids").lines().filter(|pid| Path::new("/proc").join(pid).exists()).map(Into::into).collect()
}

#[track_caller]
fn serve(lab: &Lab, verb: &str, ready: &str, load: &str, server: &[&str]) -> Outcome {
    std::fs::remove_file(lab.path("request")).ok();
    let outcome = outcome(&mut command(lab, verb, ready, load, server));
    assert_eq!(survivors(lab), [""; 0], "{outcome:#?}");
    outcome
}

#[track_caller]
fn assert_fails(outcome: Outcome, code: i32, message: &str) {
    assert!(outcome.code == code && outcome.stderr.contains(message), "{outcome:#?}");
}

fn entry<'a>(result: &'a Value, name: &str) -> &'a Value {
    result["allocators"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn the_trace_holds_the_server_alone_and_ends_with_the_load() {
    let lab = lab();
    for server in [&["./server"][..], &["./server", "daemon"], &["sh", "-c", "./server; exit 3"]] {
        let outcome = serve(&lab, RECORD, READY, LOAD, server);
        assert!(outcome.code == 0 && outcome.stderr.is_empty() && outcome.stdout.contains("served"), "{outcome:#?}");
        assert_eq!(lab.read("stopped"), lab.read("pid"));

        let info = lab.run("info it.lmat --json").json();
        let processes = info["processes"].as_array().unwrap();
        assert!(
            info["complete"] == true && processes.iter().all(|it| it["name"] == "server" || it["name"] == server[0])
        );
        let figure = |name: &str| processes.last().unwrap()[name].as_u64().unwrap();
        assert!(figure("live_bytes_at_end") >= KEPT_BYTES && figure("peak_resident_bytes") >= KEPT_BYTES, "{info}");
    }
}

#[test]
fn a_server_or_a_load_that_fails_is_a_clear_error() {
    let lab = lab();
    let fails =
        |ready, load, server: &[&str], message| assert_fails(serve(&lab, RECORD, ready, load, server), 125, message);
    fails(READY, LOAD, &["false"], "the server ended with exit status: 1 before --ready succeeded");
    fails(READY, "sleep 1000 & echo $! >> pids; exit 7", &["./server"], "the load failed with exit status: 7");
    fails(READY, LOAD, &["./server", "crash"], "SIGABRT");
    fails(READY, "touch request; sleep 1000", &["./server", "quit"], "the server ended during the load");
    fails(READY, LOAD, &["./server", "crash_at_end"], "the server crashed with signal: 6");
    assert_fails(serve(&lab, RECORD, READY, LOAD, &["./missing"]), 127, "cannot run ./missing");

    let never = serve(&lab, &format!("{COMPARE} --ready-timeout 300ms"), "false", "touch loaded", &["./server"]);
    assert_fails(never, 3, "the server did not come up");
    assert!(!lab.path("loaded").exists());
    for words in ["record -o it.lmat --ready true -- true", "compare it.lmat --ready true --load true"] {
        assert!(lab.run(words).stderr.starts_with("error:"), "{words}");
    }
}

#[test]
fn nothing_is_run_while_another_server_answers() {
    let lab = lab();
    lab.write("pid", std::process::id().to_string());
    assert_fails(
        serve(&lab, RECORD, READY, "touch loaded", &["./server"]),
        125,
        "succeeds before the server is started",
    );
    assert!(lab.read("pids").is_empty() && !lab.path("loaded").exists());
    assert_eq!(serve(&lab, RECORD, "sleep 0.01", LOAD, &["./server"]).code, 0);
}

#[test]
fn a_server_that_ignores_sigterm_is_killed() {
    let lab = lab();
    let outcome = serve(&lab, &format!("{RECORD} --stop-timeout 100ms"), READY, LOAD, &["./server", "deaf"]);
    assert!(outcome.code == 0 && outcome.stderr.contains("was killed"), "{outcome:#?}");
}

#[test]
fn real_runs_time_the_load_and_count_shared_memory_once() {
    let lab = lab();
    let load = format!("test -z \"$DEFECT$LD_PRELOAD\" || exit 1; {LOAD}");
    let result = serve(&lab, COMPARE, READY, &load, &["./server", "workers"]).json();
    assert_eq!(
        json!([entry(&result, "plain")["real"]["runs"], entry(&result, "plain")["real_failure"]]),
        json!([7, null])
    );
    // One set of blocks is shared by four processes, and the first has another.
    let peak = entry(&result, "glibc")["real"]["peak_rss_bytes"]["median"].as_f64().unwrap() / KEPT_BYTES as f64;
    assert!((1.9..2.5).contains(&peak), "{peak}");
}

#[test]
fn an_allocator_under_which_the_server_fails_is_ruled_out() {
    let lab = lab();
    let result = serve(&lab, COMPARE, READY, LOAD, &["sh", "-c", "exec ./server ${DEFECT:+crash_at_end}"]).json();
    assert!(entry(&result, "plain")["real_failure"].as_str().unwrap().contains("the server crashed"), "{result}");
}

#[test]
fn nothing_outlives_ctrl_c_or_a_killed_lab() {
    let hang = "setsid sleep 1000 & echo $! >> pids; touch loading; wait";
    let hang_later = format!("if test -e again; then {hang}; else touch again; {LOAD}; fi");
    for (verb, load, signal, code) in [
        (RECORD, hang, Signal::INT, Some(125)),
        (RECORD, hang, Signal::KILL, None),
        (COMPARE, &hang_later, Signal::INT, Some(3)),
    ] {
        let lab = lab();
        let mut command = command(&lab, verb, READY, load, &["./server", "workers"]);
        let mut child = command.process_group(0).env("TMPDIR", lab.path("")).stdout(Stdio::null()).spawn().unwrap();
        while !lab.path("loading").exists() {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(10));
        }
        kill_process_group(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), code);
        for _ in (0..6000).take_while(|_| code.is_none() && !survivors(&lab).is_empty()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(survivors(&lab).is_empty() && lab.read("stopped") == lab.read("pid"), "{verb} {signal:?}");
    }
}

#[test]
fn redis_is_compared_under_its_benchmark() {
    let has = |tool| is_there(tool, Command::new(tool).arg("--version").output().is_ok());
    let lab = lab();
    if has("redis-server") && has("redis-benchmark") && lab.has_allocator("mimalloc") {
        let server = ["redis-server", "--port", "0", "--unixsocket", "socket", "--save", ""];
        let load = "redis-benchmark -s socket -q -n 2000 -P 20 -t set,lpush";
        let verb = "compare --json --time 0s --idle 0s -a mimalloc";
        let result = serve(&lab, verb, "redis-cli -s socket ping", load, &server).json();
        assert_eq!(entry(&result, result["baseline"].as_str().unwrap())["real"]["runs"], 7, "{result}");
        assert!(entry(&result, "mimalloc")["real"].is_object() && !lab.path("socket").exists(), "{result}");
    }
}

#[test]
fn a_server_that_is_started_as_another_user_is_refused_with_the_remedy() {
    if rustix::process::geteuid().is_root() {
        let lab = lab();
        assert!(Command::new("chmod").args(["-R", "a+rwX"]).arg(lab.path("")).status().unwrap().success());
        let outcome = serve(&lab, RECORD, READY, "touch loaded", &["sh", "-c", "setpriv --reuid 65534 ./server; exit"]);
        assert_fails(outcome, 125, "server was started as another user");
        assert!(!lab.path("loaded").exists());
    }
}
