//! A real thread for each logical one, ordered by the edges of a batch and by nothing else.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use foldhash::HashMap;
use lmatrace::{Concurrency, ThreadId};
use rustix::thread::futex;

use super::jitter::Jitter;
use super::{Executor, Scheduler, destructors, give_up, instruments, own_task, spawn};
use crate::protocol::batch::{NO_RUN, Role};
use crate::protocol::shared::{Progress, View};

/// Spinning this often takes about as long as a short run. Sleeping would cost far more.
const SPINS: u32 = 200;

/// Every run before this index is known to be over.
static SETTLED: AtomicU32 = AtomicU32::new(0);

struct Spawned {
    /// Takes each batch, with the thread's first run in it.
    mailbox: Sender<(View, u32)>,
    handle: JoinHandle<()>,
}

/// What a thread needs to play its runs.
struct Runner {
    executor: &'static dyn Executor,
    concurrency: Concurrency,
    task: u32,
    jitter: Option<Jitter>,
}

/// The scheduler for free-running threads, and for a serial trace, whose runs each wait for all earlier ones.
pub struct NativeScheduler {
    runner: Runner,
    threads: HashMap<ThreadId, Spawned>,
}

impl NativeScheduler {
    pub fn new(executor: &'static dyn Executor, concurrency: Concurrency) -> io::Result<Self> {
        Ok(Self { runner: Runner::new(executor, concurrency)?, threads: HashMap::default() })
    }
}

impl Scheduler for NativeScheduler {
    /// The main thread goes through the runs in order: it plays its own, and starts and joins the other threads.
    /// Whatever anyone waits for lies earlier in that order, so nothing here can deadlock.
    fn execute(&mut self, view: View) -> io::Result<()> {
        SETTLED.store(0, Relaxed);
        for (run, index) in view.runs.iter().zip(0..).filter(|(run, _)| run.role == Role::ResumesThread) {
            self.threads[&run.thread].mailbox.send((view, index)).map_err(io::Error::other)?;
        }
        for (run, index) in view.runs.iter().zip(0..) {
            let progress = &view.progress[index as usize];
            match run.role {
                Role::Main => {
                    self.runner.play(view, index);
                    finish(progress);
                }
                Role::StartsThread => {
                    let (mailbox, batches) = mpsc::channel();
                    mailbox.send((view, index)).map_err(io::Error::other)?;
                    let executor = self.runner.executor;
                    let concurrency = self.runner.concurrency;
                    let handle = spawn(move || {
                        let runner = Runner::new(executor, concurrency).unwrap_or_else(|cause| give_up(cause));
                        thread_main(runner, batches, None)
                    })?;
                    self.threads.insert(run.thread, Spawned { mailbox, handle });
                }
                Role::ResumesThread | Role::Follows => {}
            }
            if let Some(spawned) = run.exits.then(|| self.threads.remove(&run.thread)).flatten() {
                // Only now have the candidate's thread destructors run.
                spawned.handle.join().map_err(|_| io::Error::other("a replay thread panicked"))?;
                finish(progress);
            }
        }
        await_all(view, view.runs.len() as u32, 0);
        Ok(())
    }
}

/// Plays a thread's runs, from `next` or else from the next batch, until it exits or has to go on in a destructor.
fn thread_main(mut runner: Runner, batches: Receiver<(View, u32)>, mut next: Option<(View, u32)>) {
    while let Some((view, index)) = next.or_else(|| batches.recv().ok().inspect(|_| instruments::acquired(&SETTLED))) {
        // Copied, since shared memory may take the next batch as soon as this run is over.
        let (run, progress) = (view.runs[index as usize], &view.progress[index as usize]);
        if run.destructor_round > destructors::round() {
            runner.await_turn(view, index);
            progress.mark(run.start as usize, true);
            return destructors::defer(run.destructor_round, move || thread_main(runner, batches, Some((view, index))));
        }
        runner.play(view, index);
        if run.exits {
            progress.mark(run.end as usize - 1, true);
            return runner.executor.detach_thread();
        }
        finish(progress);
        next = (run.next != NO_RUN).then_some((view, run.next));
    }
}

impl Runner {
    /// Attaches the calling thread to the candidate.
    fn new(executor: &'static dyn Executor, concurrency: Concurrency) -> io::Result<Self> {
        let task = own_task();
        executor.attach_thread();
        let jitter = (concurrency == Concurrency::Jittered).then(|| Jitter::new(task)).transpose()?;
        Ok(Self { executor, concurrency, task, jitter })
    }

    fn await_turn(&self, view: View, index: u32) {
        let (run, progress) = (&view.runs[index as usize], &view.progress[index as usize]);
        // On one processor, spinning only keeps the awaited thread from running.
        let spins = if self.concurrency == Concurrency::Serial { 0 } else { SPINS };
        for earlier in [run.after, run.after_consumer].into_iter().filter_map(|it| view.progress.get(it as usize)) {
            await_run(earlier, spins);
        }
        await_all(view, run.after_all, spins);
        progress.mark(run.start as usize, false);
        progress.task.store(self.task, Relaxed);
    }

    fn play(&mut self, view: View, index: u32) {
        self.await_turn(view, index);
        let (run, progress) = (&view.runs[index as usize], &view.progress[index as usize]);
        self.jitter.iter_mut().for_each(|jitter| jitter.aim(run.end - run.start));
        self.executor.execute(view, run.start as usize..run.end as usize, progress);
    }
}

/// Waits for the latest run first, so that each waiter sleeps on a run of its own and is woken about once.
fn await_all(view: View, end: u32, spins: u32) {
    let mut index = end;
    while index > SETTLED.load(Acquire) {
        index -= 1;
        await_run(&view.progress[index as usize], spins);
    }
    if end > 0 {
        instruments::acquired(&SETTLED);
    }
    if index < end {
        instruments::released(&SETTLED);
        SETTLED.fetch_max(end, Release);
    }
}

fn await_run(progress: &Progress, spins: u32) {
    for _ in (0..spins).take_while(|_| progress.state.load(Acquire) != Progress::OVER) {
        std::hint::spin_loop();
    }
    while progress.state.compare_exchange(Progress::PENDING, Progress::AWAITED, Acquire, Acquire) != Err(Progress::OVER)
    {
        futex::wait(&progress.state, futex::Flags::PRIVATE, Progress::AWAITED, None).ok();
    }
    instruments::acquired(progress);
}

fn finish(progress: &Progress) {
    instruments::released(progress);
    if progress.state.swap(Progress::OVER, Release) == Progress::AWAITED {
        futex::wake(&progress.state, futex::Flags::PRIVATE, i32::MAX as u32).ok();
    }
}
