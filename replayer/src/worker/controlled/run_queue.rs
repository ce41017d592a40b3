//! Decides whose turn it is: that of the earliest event in the file that can go on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use lmatrace::ThreadId;

use super::aba::AbaWatch;
use crate::protocol::batch::{NO_RUN, Run};
use crate::protocol::shared::{Progress, View};

#[derive(Default)]
pub enum State {
    #[default]
    BetweenCalls,
    Running,
    /// It goes on when this many events have finished or its watch is due, or else at its thread's next event.
    Preempted {
        until: Option<u64>,
        watch: Option<AbaWatch>,
    },
    /// It found a lock taken, or seems to spin. It tries again once the queue's `changes` have passed this number.
    Waiting {
        changes: u64,
        is_spinning: bool,
    },
}

#[derive(Default)]
struct Thread {
    /// Under this scheduler each run is one event.
    runs: VecDeque<u32>,
    /// How many of the `resume` events that follow its call have been used.
    resumed: usize,
    state: State,
    latest_turn: u64,
}

pub enum Next {
    Thread(ThreadId),
    /// Nobody can go on. This thread has waited longest.
    Deadlock(ThreadId),
    Nobody,
}

pub struct RunQueue {
    view: View,
    /// The threads that have runs left in this batch.
    threads: BTreeMap<ThreadId, Thread>,
    /// Every run before this one is over.
    settled: u32,
    pub finished: u64,
    /// Counts the steps that may have released a lock.
    pub changes: u64,
    /// The number of the current turn, from 1.
    pub turn: u64,
}

impl RunQueue {
    pub fn new(view: View) -> Self {
        Self { view, threads: BTreeMap::new(), settled: 0, finished: 0, changes: 0, turn: 0 }
    }

    pub fn take(&mut self, view: View) {
        (self.view, self.settled) = (view, 0);
        for (run, index) in view.runs.iter().zip(0..) {
            // The supervisor clears an outcome only if it has asked for it.
            view.outcomes[run.start as usize].clear_schedule();
            self.threads.entry(run.thread).or_default().runs.push_back(index);
        }
    }

    fn is_over(&self, run: u32) -> bool {
        self.view.progress.get(run as usize).is_none_or(|progress| progress.state.load(Relaxed) == Progress::OVER)
    }

    /// The run at which the trace lets a stopped call go on, if the trace names one.
    fn resumes_at(&self, thread: &Thread) -> Option<u32> {
        let next = thread.runs.get(1 + thread.resumed).copied();
        match thread.state {
            State::BetweenCalls | State::Running => None,
            State::Preempted { until: None, .. } => Some(next.unwrap_or(NO_RUN)),
            _ => next.filter(|&run| self.view.runs[run as usize].is_resume),
        }
    }

    /// An edge does not wait for a call that the file resumes only later, unless that call has the same object.
    fn can_begin(&self, run: &Run) -> bool {
        let is_resumed_later = || self.resumes_at(&self.threads[&self.view.runs[run.after as usize].thread]).is_some();
        run.after_all <= self.settled && self.is_over(run.after_use) && (self.is_over(run.after) || is_resumed_later())
    }

    /// The thread's position in the trace, or `None` if it cannot go on yet.
    fn position(&self, thread: &Thread) -> Option<u32> {
        let (call, resume) = (thread.runs[0], self.resumes_at(thread));
        match thread.state {
            State::BetweenCalls => self.can_begin(&self.view.runs[call as usize]).then_some(call),
            State::Running => Some(call),
            State::Preempted { until, .. } => until.filter(|&until| until <= self.finished).map(|_| call).or(resume),
            State::Waiting { changes, .. } => resume.or((changes < self.changes).then_some(call)),
        }
    }

    pub fn next(&self) -> Next {
        let ready = self.threads.iter().filter_map(|(&id, thread)| Some((self.position(thread)?, thread.runs[0], id)));
        let preempted = self.threads.iter().filter(|(_, thread)| matches!(thread.state, State::Preempted { .. }));
        if let Some((.., id)) = ready.min().or_else(|| preempted.map(|(&id, thread)| (0, thread.runs[0], id)).min()) {
            return Next::Thread(id);
        }
        // What looks like spinning may be slow work that frees a lock, so all that wait take turns.
        let is_spinning = |thread: &Thread| matches!(thread.state, State::Waiting { is_spinning: true, .. });
        let waiting = self.threads.iter().filter(|(_, thread)| matches!(thread.state, State::Waiting { .. }));
        match waiting.min_by_key(|(_, thread)| thread.latest_turn) {
            None => Next::Nobody,
            Some((&id, _)) if self.threads.values().any(is_spinning) => Next::Thread(id),
            Some((&id, _)) => Next::Deadlock(id),
        }
    }

    /// Gives the turn to this thread.
    pub fn run(&mut self, id: ThreadId) -> (View, u32) {
        self.turn += 1;
        let resume = self.resumes_at(&self.threads[&id]).and_then(|run| self.view.runs.get(run as usize));
        let thread = self.threads.get_mut(&id).expect("it has a run");
        thread.resumed += usize::from(resume.is_some_and(|run| run.is_resume));
        (thread.state, thread.latest_turn) = (State::Running, self.turn);
        (self.view, thread.runs[0])
    }

    pub fn stop(&mut self, id: ThreadId, state: State) {
        self.threads.get_mut(&id).expect("it was running").state = state;
    }

    pub fn is_in_call(&self, id: ThreadId) -> bool {
        self.threads.get(&id).is_some_and(|thread| !matches!(thread.state, State::BetweenCalls))
    }

    /// Whether a thread other than the running one is in the middle of a call.
    pub fn is_anyone_stopped(&self) -> bool {
        self.threads.values().any(|thread| !matches!(thread.state, State::BetweenCalls | State::Running))
    }

    pub fn finish(&mut self, id: ThreadId) {
        let (view, thread) = (self.view, self.threads.get_mut(&id).expect("it was running"));
        let resumes = thread.runs.iter().skip(1).take_while(|&&run| view.runs[run as usize].is_resume).count();
        for run in thread.runs.drain(..=resumes) {
            view.progress[run as usize].state.store(Progress::OVER, Relaxed);
        }
        (thread.state, thread.resumed) = (State::BetweenCalls, 0);
        if thread.runs.is_empty() {
            self.threads.remove(&id);
        }
        while (self.settled as usize) < view.runs.len() && self.is_over(self.settled) {
            self.settled += 1;
        }
        self.finished += 1;
        self.changes += 1;
        for thread in self.threads.values_mut() {
            if let State::Preempted { until, watch } = &mut thread.state
                && watch.take_if(AbaWatch::is_due).is_some()
            {
                *until = Some(self.finished);
            }
        }
    }
}
