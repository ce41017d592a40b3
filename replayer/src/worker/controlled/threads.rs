//! Passes the turn from thread to thread. All but the one whose turn it is sleep on a futex of their own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;

use lmatrace::ThreadId;
use rustix::thread::{Timespec, futex};

use super::run_queue::{Next, RunQueue};
use crate::protocol::message::Report;
use crate::protocol::shared::View;
use crate::worker::{conclude, give_up, spawn};
use crate::{Finding, Kind};

/// How long a stopped thread waits for the running one to pass any point at all.
const BLIND_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

pub type HasOwnThreads = extern "C" fn() -> std::ffi::c_int;

struct Threads {
    queue: RunQueue,
    main: ThreadId,
    /// The futex of each thread that has started.
    started: foldhash::HashMap<ThreadId, (Arc<AtomicU32>, Option<JoinHandle<()>>)>,
    /// A thread that is past its last destructor, for the main thread to join.
    exiting: Option<ThreadId>,
    /// What a new thread does.
    body: fn(ThreadId, bool),
}

static THREADS: OnceLock<(Mutex<Threads>, HasOwnThreads)> = OnceLock::new();
/// Counts the points that threads have passed. Only the thread whose turn it is writes it.
static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// Only the thread whose turn it is asks for this, so it is never contended.
fn threads() -> MutexGuard<'static, Threads> {
    THREADS.get().expect("set with the first batch").0.lock().expect("a panic ends the worker")
}

pub fn with_queue<T>(action: impl FnOnce(&mut RunQueue) -> T) -> T {
    action(&mut threads().queue)
}

/// Whether the candidate has started threads of its own, which run freely.
pub fn has_own_threads() -> bool {
    !crate::worker::unloading::is_unloaded() && THREADS.get().is_some_and(|(_, ask)| ask() != 0)
}

pub fn note_progress() {
    PROGRESS.store(PROGRESS.load(Relaxed) + 1, Relaxed);
}

/// Queues the runs of a batch. It is called on the main thread, and returns that thread's id in the trace.
pub fn take_batch(view: View, body: fn(ThreadId, bool), has_own_threads: HasOwnThreads) -> ThreadId {
    THREADS.get_or_init(|| {
        let (main, queue) = (view.runs[0].thread, RunQueue::new(view));
        let started = [(main, Default::default())].into_iter().collect();
        (Mutex::new(Threads { queue, main, started, exiting: None, body }), has_own_threads)
    });
    let mut threads = threads();
    threads.queue.take(view);
    threads.main
}

/// Passes control from an exiting thread to the main thread, which joins it.
pub fn leave(me: ThreadId) {
    let mut threads = threads();
    threads.exiting = Some(me);
    let main = threads.started[&threads.main].0.clone();
    drop(threads);
    wake(&main);
}

/// Lets other threads run until this one is next, and returns the run to execute. Only the main thread starts and joins
/// threads, even while its own call is stopped, so that stacks and thread-local storage are always reused in the same
/// order.
pub fn await_turn(me: ThreadId) -> Option<(View, u32)> {
    loop {
        let mut threads = threads();
        let Threads { main, body, .. } = *threads;
        if let Some(thread) = threads.exiting.take() {
            threads.started.remove(&thread).and_then(|(_, handle)| handle).map(JoinHandle::join);
            threads.queue.finish(thread);
        }
        let next = match threads.queue.next() {
            Next::Thread(thread) => thread,
            // A thread of the candidate's own may yet let go of the lock.
            Next::Deadlock(thread) if has_own_threads() => thread,
            Next::Deadlock(_) => {
                let seen = "every thread that is inside it waits for a lock";
                conclude(&Report::Breach(Box::new(Finding::new(Kind::Deadlock, None, "a valid call returns", seen))))
            }
            Next::Nobody if me == main => return None,
            Next::Nobody => main,
        };
        if next == me {
            return Some(threads.queue.run(me));
        }
        if me == main && !threads.started.contains_key(&next) {
            let futex = Arc::<AtomicU32>::default();
            let own = futex.clone();
            let handle = spawn(move || {
                sleep(&own, false);
                body(next, false);
            });
            threads.started.insert(next, (futex, Some(handle.unwrap_or_else(|cause| give_up(cause)))));
        }
        let futex_of = |thread| threads.started.get(&thread).unwrap_or(&threads.started[&main]).0.clone();
        let (theirs, own, is_in_call) = (futex_of(next), futex_of(me), threads.queue.is_in_call(me));
        drop(threads);
        wake(&theirs);
        sleep(&own, is_in_call);
    }
}

fn wake(word: &AtomicU32) {
    word.store(1, Release);
    futex::wake(word, futex::Flags::PRIVATE, 1).ok();
}

fn sleep(word: &AtomicU32, is_in_call: bool) {
    while word.swap(0, Acquire) == 0 {
        let before = PROGRESS.load(Relaxed);
        let outcome = futex::wait(word, futex::Flags::PRIVATE, 0, is_in_call.then_some(&BLIND_WAIT));
        // The running thread is blocked on this one outside any scheduling point. The lab would have caused that hang,
        // so it is no finding.
        if outcome == Err(rustix::io::Errno::TIMEDOUT) && PROGRESS.load(Relaxed) == before {
            report_unseen_wait();
        }
    }
}

pub extern "C" fn report_unseen_wait() {
    conclude(&Report::Unsupported("a thread waits in a way that the controlled scheduler cannot see".into()))
}
