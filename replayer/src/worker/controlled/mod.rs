//! The scheduler that stops threads inside the candidate.
//!
//! One thread runs at a time, and wakes the next when it stops. The `run_queue` decides which thread is next, and a
//! `strategy` decides where a call is preempted. Neither depends on timing, so a schedule has the same effect in every
//! run.

mod aba;
mod overtaking;
mod points;
mod run_queue;
mod strategy;
mod threads;
mod weak_memory;

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lmatrace::{DESTRUCTOR_ROUNDS, ThreadId};

use super::unloading::is_unloaded;
use super::{Executor, Scheduler, destructors, own_task};
use crate::Exploration;
use crate::protocol::shared::View;
use lma_sys::Library;
pub use points::{STUCK_CHILD, enter_child, uninterrupted};

type AdvanceClock = extern "C" fn(nanos: i64);

static SETUP: OnceLock<(&dyn Executor, AdvanceClock)> = OnceLock::new();

fn executor() -> &'static dyn Executor {
    SETUP.get().expect("set by Controlled::new").0
}

/// Moves the simulated clock on. Returns false if the candidate runs under another scheduler, and so has none.
pub fn advance_clock(duration: Duration) -> bool {
    SETUP.get().filter(|_| !is_unloaded()).map(|(_, advance)| advance(duration.as_nanos() as i64)).is_some()
}

pub struct Controlled {
    has_own_threads: threads::HasOwnThreads,
    has_point_numbers: &'static AtomicI32,
}

impl Controlled {
    pub fn new(
        executor: &'static dyn Executor,
        library: &mut Library,
        exploration: Option<Exploration>,
    ) -> io::Result<Self> {
        // SAFETY: the symbols have these types in runtime/schedule/, and no thread is under control yet.
        let (has_own_threads, has_point_numbers) = unsafe {
            let advance_clock = library.required("lma_schedule_advance").map_err(io::Error::other)?;
            SETUP.get_or_init(|| (executor, advance_clock));
            *library.required::<*mut points::Hook>("lma_schedule_hook").map_err(io::Error::other)? = points::hook;
            let callbacks = [points::pass_event as extern "C" fn(), threads::report_unseen_wait];
            for (name, callback) in ["lma_schedule_pass_event", "lma_schedule_give_up"].into_iter().zip(callbacks) {
                *library.required::<*mut extern "C" fn()>(name).map_err(io::Error::other)? = callback;
            }
            let has_own_threads = library.required("lma_schedule_has_own_threads").map_err(io::Error::other)?;
            (has_own_threads, library.required("lma_schedule_has_point_numbers").map_err(io::Error::other)?)
        };
        points::configure(exploration);
        executor.attach_thread();
        Ok(Self { has_own_threads, has_point_numbers })
    }
}

impl Scheduler for Controlled {
    fn execute(&mut self, view: View) -> io::Result<()> {
        if !is_unloaded() && view.runs.iter().flat_map(|run| run.preemptions).flatten().any(|it| it.location.is_none())
        {
            self.has_point_numbers.store(1, Relaxed);
        }
        points::begin_batch(view);
        if !view.runs.is_empty() {
            play(threads::take_batch(view, play, self.has_own_threads), true);
        }
        Ok(())
    }
}

/// Plays a thread's runs. It returns when the thread exits or has to go on in a destructor and, on the main thread, when
/// the batch is over.
fn play(me: ThreadId, mut is_attached: bool) {
    let task = own_task();
    while let Some((view, index)) = threads::await_turn(me) {
        let (run, progress) = (view.runs[index as usize], &view.progress[index as usize]);
        progress.mark(run.start as usize, true);
        progress.task.store(task, Relaxed);
        points::begin(view, &run);
        if !std::mem::replace(&mut is_attached, true) {
            executor().attach_thread();
        }
        executor().execute(view, run.start as usize..run.end as usize, progress);
        // The candidate's own destructors run as part of this event, and so under control.
        if run.exits {
            progress.mark(run.start as usize, true);
            executor().detach_thread();
            let leave = || points::exit().into_iter().for_each(threads::leave);
            return if destructors::round() < DESTRUCTOR_ROUNDS {
                destructors::defer(DESTRUCTOR_ROUNDS, leave)
            } else {
                leave()
            };
        } else if run.destructor_round > destructors::round() {
            progress.mark(run.start as usize, true);
            return destructors::defer(run.destructor_round, move || {
                finish(me);
                play(me, true);
            });
        }
        finish(me);
    }
}

fn finish(me: ThreadId) {
    points::end();
    threads::with_queue(|queue| queue.finish(me));
}
