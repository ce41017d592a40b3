//! Steers a program that says "ready", answers each byte of its input with "done", and ends with "finished".

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::support::shell_status;

pub struct Service {
    /// The program, or the recorder that started it.
    pub process: Child,
    pub output: BufReader<ChildStdout>,
    pub errors: BufReader<ChildStderr>,
}

impl Service {
    pub fn start(command: &mut Command) -> Self {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let (output, errors) = (process.stdout.take().unwrap(), process.stderr.take().unwrap());
        let mut service = Self { process, output: BufReader::new(output), errors: BufReader::new(errors) };
        assert_eq!(line(&mut service.output), "ready\n");
        service
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    #[track_caller]
    pub fn order(&mut self, orders: &str) {
        for order in orders.chars() {
            self.send(order, "done");
        }
    }

    #[track_caller]
    pub fn send(&mut self, order: char, answer: &str) {
        write!(self.process.stdin.as_mut().unwrap(), "{order}").ok();
        assert_eq!(line(&mut self.output).trim_end(), answer);
    }

    pub fn signal(&self, number: Signal) {
        signal(&self.process, number);
    }

    /// Lets the service end in its own way. Returns the status and the rest of standard error.
    #[track_caller]
    pub fn finish(mut self) -> (i32, String) {
        drop(self.process.stdin.take());
        assert_eq!(line(&mut self.output), "finished\n");
        let mut errors = String::new();
        self.errors.read_to_string(&mut errors).unwrap();
        (shell_status(self.process.wait().unwrap()), errors)
    }
}

pub fn signal(process: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(process), signal).unwrap();
}

pub fn line(input: &mut impl BufRead) -> String {
    let mut line = String::new();
    input.read_line(&mut line).unwrap();
    line
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(20));
    }
}
