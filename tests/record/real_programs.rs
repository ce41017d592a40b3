//! Real programs are recorded whole, and their traces replay.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::support::{Bench, Run, have};

#[track_caller]
fn assert_replays(bench: &Bench, run: &Run, fewest_calls: u64) {
    assert!(run.summary.complete && run.notes.is_empty() && run.summary.calls >= fewest_calls, "{:?}", run.summary);
    assert!(run.summary.processes.iter().all(|process| process.misuses == 0));
    bench.assert_replays();
}

#[test]
fn python_with_threads_and_children() {
    const SCRIPT: &str = "
import concurrent.futures, multiprocessing, subprocess
print(multiprocessing.Pool(2).map(abs, range(-3, 3)))
print(sum(map(len, concurrent.futures.ThreadPoolExecutor(3).map(str, range(3000)))))
print(subprocess.check_output(['echo', 'child'], env={}))";
    if have("/usr/bin/python3") {
        let bench = Bench::new();
        let run = bench.record("env", &["PYTHONMALLOC=malloc", "/usr/bin/python3", "-c", SCRIPT]);
        assert_replays(&bench, &run, 100_000);
    }
}

#[test]
fn a_compiler_and_its_children() {
    let bench = Bench::new();
    let run =
        bench.record("cc", &["-O1", "-pthread", concat!(env!("CARGO_MANIFEST_DIR"), "/bench/workloads/pipeline.c")]);
    assert!(run.summary.processes.len() >= 3);
    assert_replays(&bench, &run, 10_000);
}

pub struct Redis {
    server: Child,
    log: BufReader<ChildStdout>,
    directory: PathBuf,
}

impl Redis {
    /// `starter` runs the command that is added to it.
    pub fn start(bench: &Bench, mut starter: Command) -> Self {
        starter.args(["redis-server", "--port", "0", "--unixsocket", "socket", "--save", "3600", "1"]);
        let mut server = starter.current_dir(bench.path(".")).stdout(Stdio::piped()).spawn().unwrap();
        let mut redis = Self { log: BufReader::new(server.stdout.take().unwrap()), server, directory: bench.path(".") };
        assert!(redis.logs("ready to accept connections"));
        redis
    }

    pub fn id(&self) -> u32 {
        self.server.id()
    }

    pub fn serves(&self) -> bool {
        self.client(&["redis-benchmark", "-n", "5000", "-t", "set,lpush,lpop"])
    }

    /// Returns whether it ended well.
    pub fn stop(mut self) -> bool {
        self.terminate()
    }

    fn terminate(&mut self) -> bool {
        crate::service::signal(&self.server, rustix::process::Signal::TERM);
        self.server.wait().unwrap().success()
    }

    fn logs(&mut self, text: &str) -> bool {
        (&mut self.log).lines().any(|line| line.unwrap().to_lowercase().contains(text))
    }

    fn client(&self, words: &[&str]) -> bool {
        let mut command = Command::new(words[0]);
        command.current_dir(&self.directory).args(["-s", "socket"]).args(&words[1..]).output().unwrap().status.success()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        if let Ok(None) = self.server.try_wait() {
            self.terminate();
        }
    }
}

#[test]
fn redis_under_load() {
    if !have("redis-server") || !have("redis-benchmark") {
        return;
    }
    let bench = Bench::new();
    let mut redis = Redis::start(&bench, bench.recorder(&[]));
    assert!(redis.serves() && redis.client(&["redis-cli", "bgsave"]) && redis.logs("background saving terminated"));
    assert!(redis.stop());

    let run = Run::of_trace(&bench.trace());
    assert_eq!(run.summary.processes.len(), 2);
    assert_replays(&bench, &run, 50_000);
}
