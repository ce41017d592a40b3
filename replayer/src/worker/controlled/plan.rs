//! Decides whose turn it is: the earliest event of the file that can go on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use lmatrace::ThreadId;

use super::recurrence::Recurrence;
use crate::board::{Progress, View};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    BetweenCalls,
    Running,
    /// Preempted, until this many events have finished or nobody else can go on.
    Paused {
        until: u64,
    },
    /// It found a lock taken, or seems to spin, when the plan had seen this many moves.
    Waiting {
        moves: u64,
        is_spinning: bool,
    },
}

#[derive(Default)]
struct Member {
    runs: VecDeque<u32>,
    state: State,
    latest_turn: u64,
    /// May end its pause early.
    watch: Option<Recurrence>,
}

pub enum Next {
    Thread(ThreadId),
    /// Nobody can go on. This thread has waited longest.
    Deadlock(ThreadId),
    Nobody,
}

pub struct Plan {
    pub main: ThreadId,
    view: View,
    /// The threads that have runs left in this batch.
    members: BTreeMap<ThreadId, Member>,
    /// Every run before this one is over.
    settled: u32,
    pub finished: u64,
    /// Counts whatever may have freed a lock.
    pub moves: u64,
    turns: u64,
}

impl Plan {
    pub fn new(main: ThreadId, view: View) -> Self {
        Self { main, view, members: BTreeMap::new(), settled: 0, finished: 0, moves: 0, turns: 0 }
    }

    pub fn take(&mut self, view: View) {
        (self.view, self.settled) = (view, 0);
        view.runs
            .iter()
            .zip(0..)
            .for_each(|(run, index)| self.members.entry(run.thread).or_default().runs.push_back(index));
    }

    fn is_over(&self, run: u32) -> bool {
        self.view.progress.get(run as usize).is_none_or(|progress| progress.state.load(Relaxed) == Progress::OVER)
    }

    pub fn next(&self) -> Next {
        let earliest = |is_wanted: &dyn Fn(&Member) -> bool| {
            self.members
                .iter()
                .filter(|(_, member)| is_wanted(member))
                .min_by_key(|(_, member)| member.runs[0])
                .map(|(&thread, _)| thread)
        };
        let can_go = |member: &Member| match member.state {
            State::BetweenCalls => {
                let run = &self.view.runs[member.runs[0] as usize];
                run.after_all <= self.settled && self.is_over(run.after)
            }
            State::Running => true,
            State::Paused { until } => until <= self.finished,
            State::Waiting { moves, .. } => moves < self.moves,
        };
        if let Some(thread) =
            earliest(&can_go).or_else(|| earliest(&|member| matches!(member.state, State::Paused { .. })))
        {
            return Next::Thread(thread);
        }
        // What looks like spinning may be slow work that frees a lock, so all that wait take turns.
        let waiting = || self.members.iter().filter(|(_, member)| matches!(member.state, State::Waiting { .. }));
        match waiting().min_by_key(|(_, member)| member.latest_turn) {
            None => Next::Nobody,
            Some((&thread, _))
                if waiting().any(|(_, member)| matches!(member.state, State::Waiting { is_spinning: true, .. })) =>
            {
                Next::Thread(thread)
            }
            Some((&thread, _)) => Next::Deadlock(thread),
        }
    }

    fn member(&mut self, thread: ThreadId) -> &mut Member {
        self.members.get_mut(&thread).expect("it has a run")
    }

    pub fn resume(&mut self, thread: ThreadId) -> (View, u32) {
        self.turns += 1;
        let (view, turn) = (self.view, self.turns);
        let member = self.member(thread);
        let [first, last] = &view.outcomes[view.runs[member.runs[0] as usize].start as usize].turns;
        if member.state == State::BetweenCalls {
            first.store(turn as u32, Relaxed);
        }
        last.store(turn as u32, Relaxed);
        (member.state, member.latest_turn, member.watch) = (State::Running, turn, None);
        (view, member.runs[0])
    }

    pub fn set(&mut self, thread: ThreadId, state: State) {
        self.member(thread).state = state;
    }

    pub fn watch(&mut self, thread: ThreadId, recurrence: Recurrence) {
        self.member(thread).watch = Some(recurrence);
    }

    pub fn is_paused(&self, thread: ThreadId) -> bool {
        self.members.get(&thread).is_some_and(|member| member.state != State::BetweenCalls)
    }

    /// Whether a thread other than the running one is in the middle of a call.
    pub fn is_anyone_paused(&self) -> bool {
        self.members.values().any(|member| !matches!(member.state, State::BetweenCalls | State::Running))
    }

    pub fn finish(&mut self, thread: ThreadId) {
        let member = self.member(thread);
        member.state = State::BetweenCalls;
        let run = member.runs.pop_front().expect("it was running");
        if member.runs.is_empty() {
            self.members.remove(&thread);
        }
        self.view.progress[run as usize].state.store(Progress::OVER, Relaxed);
        while (self.settled as usize) < self.view.runs.len() && self.is_over(self.settled) {
            self.settled += 1;
        }
        self.finished += 1;
        self.view.outcomes[self.view.runs[run as usize].start as usize].finished.store(self.finished as u32, Relaxed);
        self.moves += 1;
        for member in self.members.values_mut() {
            if member.watch.take_if(|watch| watch.is_due(self.finished)).is_some() {
                member.state = State::Paused { until: self.finished };
            }
        }
    }
}
