//! Works out where a worker crashed or hangs.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{Stop, Supervisor, TICK};
use crate::protocol::batch::Action;
use crate::protocol::shared::{RawStack, STACKS};
use crate::{Finding, Kind, Stack, worker};
use lma_candidate::detector;

/// How long threads get to write down their stacks. One that blocks the signal never will.
const STACK_TICKS: u32 = 50;

/// A step that a thread has begun.
#[derive(Clone, Copy)]
struct Activity {
    task: u32,
    thread: lmatrace::ThreadId,
    step: usize,
    in_call: bool,
}

impl Supervisor {
    /// Those inside the candidate come first.
    fn activities(&self) -> Vec<Activity> {
        let runs = self.batch.runs.iter().zip(&self.spawner.shared().progress);
        let mut activities: Vec<_> = runs
            .filter_map(|(run, progress)| {
                let (step, in_call) = progress.current().filter(|&(step, _)| step < self.batch.steps.len())?;
                Some(Activity { task: progress.task.load(Relaxed), thread: run.thread, step, in_call })
            })
            .collect();
        activities.sort_by_key(|activity| !activity.in_call);
        activities
    }

    fn raw_stacks(&self) -> &[RawStack] {
        let shared = self.spawner.shared();
        &shared.stacks[..STACKS.min(shared.stacks_taken.load(Acquire) as usize)]
    }

    fn stack(&self, raw: &RawStack, activities: &[Activity]) -> Stack {
        let activity = activities.iter().find(|activity| activity.task == raw.task.load(Relaxed));
        let addresses = raw.frames.iter().take(raw.depth.load(Relaxed) as usize).map(|frame| frame.load(Relaxed));
        Stack {
            thread: activity.map(|activity| activity.thread),
            event: activity.map(|activity| self.batch.details[activity.step].event),
            frames: self.symboliser.frames(self.process(), addresses),
        }
    }

    fn call_of(&self, activity: Option<Activity>) -> &'static str {
        activity.map_or("outside_calls", |activity| self.batch.steps[activity.step].call())
    }

    fn located(&mut self, finding: Finding, activity: Option<Activity>, stacks: Vec<Stack>) -> Stop {
        let step = activity.map(|activity| (self.batch.steps[activity.step], self.batch.details[activity.step]));
        let has_object = |action| {
            !matches!(
                action,
                Action::FreeNull
                    | Action::CheckAll
                    | Action::Maintain
                    | Action::Nothing
                    | Action::Fork
                    | Action::Idle
                    | Action::Unload
            )
        };
        self.with_output(Finding {
            event: step.map(|(_, detail)| detail.event),
            objects: step.iter().filter(|(step, _)| has_object(step.action)).map(|(_, detail)| detail.object).collect(),
            stacks,
            ..finding
        })
    }

    /// For a finding that was made inside a call, by code that does not know which.
    pub(super) fn breach(&mut self, finding: Finding) -> Stop {
        let activity = self.activities().first().copied();
        self.located(finding, activity, Vec::new())
    }

    /// For a worker that waits in its signal handler, or that has ended with this `code` or `signal`.
    pub(super) fn crash(&mut self, code: Option<i32>, signal: Option<i32>) -> Stop {
        let activities = self.activities();
        if let Some(detector) = self.detector.as_ref().filter(|_| code == Some(detector::EXIT_CODE)) {
            let finding = super::reports::finding(detector.tool, &self.spawner.output());
            return self.located(finding, activities.first().copied(), Vec::new());
        }
        let raw = self.raw_stacks().first();
        if let Some(raw) = raw.filter(|_| self.pid.is_some()) {
            // The report may have come from a second thread that crashed.
            await_stacks(|| raw.is_done.load(Acquire) != 0);
        }
        let activity =
            activities.iter().find(|activity| raw.is_none_or(|raw| raw.task.load(Relaxed) == activity.task)).copied();
        let signal = raw.map(|raw| raw.signal.load(Relaxed) as i32).or(signal);
        let death = match signal {
            Some(signal) => {
                signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
            }
            None => format!("exit({})", code.unwrap_or(0)),
        };
        let fault = raw.filter(|_| matches!(signal, Some(libc::SIGSEGV | libc::SIGBUS)));
        let seen =
            fault.map_or(death.clone(), |raw| format!("{death} at address {:#x}", raw.fault_address.load(Relaxed)));
        if fault.is_some() && activity.is_some_and(|activity| !activity.in_call) {
            let finding =
                Finding::new(Kind::UnusableMemory, None, "a live block that can be read and written in full", seen);
            return self.located(finding, activity, Vec::new());
        }

        let stacks: Vec<_> = raw.iter().map(|raw| self.stack(raw, &activities)).collect();
        let function = stacks.first().and_then(|stack| super::symbols::culprit(&stack.frames, &self.library));
        let function = function.unwrap_or(self.call_of(activity));
        let innermost = stacks.first().and_then(|stack| stack.frames.first()?.function.as_deref());
        if innermost == Some("__msan_warning") {
            let place = format!("msan:use-of-uninitialized-value:{function}");
            let finding =
                Finding::new(Kind::Detector, Some(&place), "no report from msan", "an uninitialised value is used");
            return self.located(finding, activity, stacks);
        }
        let place = format!("{death}:{function}");
        self.located(Finding::new(Kind::Crash, Some(&place), "a valid call returns", seen), activity, stacks)
    }

    pub(super) fn hang(&mut self, seen: String) -> Stop {
        let Some(pid) = self.pid.map(|pid| pid.as_raw_pid()) else {
            return std::io::Error::other("the worker did not start in time").into();
        };
        let activities = self.activities();
        let mut tasks: Vec<_> = activities.iter().map(|activity| activity.task as i32).take(STACKS).collect();
        if tasks.is_empty() {
            tasks.push(pid);
        }
        for &task in &tasks {
            // SAFETY: it only sends a signal, and only to a thread of the worker.
            unsafe { libc::syscall(libc::SYS_tgkill, pid, task, worker::stack_request()) };
        }
        await_stacks(|| self.raw_stacks().iter().filter(|raw| raw.is_done.load(Acquire) != 0).count() >= tasks.len());

        let mut stacks: Vec<_> = self.raw_stacks().iter().map(|raw| self.stack(raw, &activities)).collect();
        stacks.sort_by_key(|stack| stack.event);
        let activity = activities.first().copied();
        self.located(
            Finding::new(Kind::Hang, Some(self.call_of(activity)), "a valid call returns", seen),
            activity,
            stacks,
        )
    }
}

fn await_stacks(are_done: impl Fn() -> bool) {
    for _ in 0..STACK_TICKS {
        if are_done() {
            return;
        }
        std::thread::sleep(TICK);
    }
}
