//! The threads that a candidate starts. When the lab moves the clock on, it ends their timed waits in their order, and
//! lets each do its work before more time passes.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use procfs::process::Process;

use super::time::{self, LONGEST, MILLISECOND};

/// How often a wait that the lab cannot end looks at the clock.
const POLL: i64 = MILLISECOND;
/// A call that takes this long may be waiting for one of these threads.
const STALL: i64 = 5 * MILLISECOND;
/// The threads get to finish their work at least this often, on the candidate's clock.
const SETTLING: i64 = 10 * MILLISECOND;
/// In a long pause, each step is at least this share of what has passed. An hour then takes under a thousand steps,
/// whatever a thread's period.
const LEAST_STEP: i64 = 64;
/// A thread that uses this many ticks of the processor without a wait never has one, and is not waited for again.
const BUSY_TICKS: u64 = 100;

/// How the lab ends a wait early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waker {
    Condition(usize),
    Semaphore(usize),
    Futex { address: usize, private_flag: c_int },
    Polls,
}

struct Thread {
    task: i32,
    /// With its deadline.
    wait: Option<(i64, Waker)>,
    is_busy: bool,
}

static THREADS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
/// The process that has started any. A forked child has none of them, and may have inherited the lock.
static OWNER: OnceLock<u32> = OnceLock::new();
/// Those that are not in the list yet.
static STARTING: AtomicU32 = AtomicU32::new(0);
/// How often `while_calling` has been entered, in the upper half, and how many threads are in it.
static CALLERS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// 0 on the lab's threads.
    static OWN_TASK: Cell<i32> = const { Cell::new(0) };
}

fn threads() -> MutexGuard<'static, Vec<Thread>> {
    THREADS.lock().expect("a panic ends the worker")
}

fn is_owner() -> bool {
    OWNER.get().is_some_and(|&owner| owner == std::process::id())
}

pub fn is_own() -> bool {
    OWN_TASK.get() != 0
}

type Body = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// Runs a new thread of the candidate's. It may leave by `pthread_exit`, which unwinds.
unsafe extern "C-unwind" fn enter(start: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` below made the box for this thread.
    let (body, argument) = *unsafe { Box::from_raw(start.cast::<(Body, *mut c_void)>()) };
    OWN_TASK.set(rustix::thread::gettid().as_raw_pid());
    threads().push(Thread { task: OWN_TASK.get(), wait: None, is_busy: false });
    STARTING.fetch_sub(1, Relaxed);
    // SAFETY: they are what the candidate asked for.
    unsafe { body(argument) }
}

pub unsafe extern "C" fn pthread_create(id: *mut c_void, how: *const c_void, body: Body, with: *mut c_void) -> c_int {
    // SAFETY: the other arguments are the candidate's own, and the types of body differ only in unwinding.
    let create = |body: Body, argument| unsafe {
        let body = std::mem::transmute::<Body, extern "C" fn(*mut c_void) -> *mut c_void>(body);
        libc::pthread_create(id.cast(), how.cast(), body, argument)
    };
    OWNER.get_or_init(std::process::id);
    if !is_owner() {
        return create(body, with);
    }
    STARTING.fetch_add(1, Relaxed);
    let start = Box::into_raw(Box::new((body, with)));
    let status = create(enter, start.cast());
    if status != 0 {
        STARTING.fetch_sub(1, Relaxed);
        // SAFETY: no thread has got it.
        drop(unsafe { Box::from_raw(start) });
    }
    status
}

/// Marks calls on the candidate. If they wait for one of its threads, a stopped clock moves on so that they can end.
pub fn while_calling<R>(calls: impl FnOnce() -> R) -> R {
    CALLERS.fetch_add(1 << 32 | 1, Relaxed);
    let result = calls();
    CALLERS.fetch_sub(1, Relaxed);
    result
}

/// Waits for up to `nanos` on the candidate's clock. `wait` does so for some real time, and both give `None` if the
/// time has run out.
///
/// The thread may be cancelled in `wait`, so nothing that must be dropped is held across it.
pub fn wait_for<R>(nanos: i64, waker: Waker, wait: impl Fn(i64) -> Option<R>) -> Option<R> {
    let deadline = time::now() + nanos;
    if !is_own() {
        let outcome = wait(nanos);
        if outcome.is_none() && time::is_stopped() {
            time::move_to(deadline);
        }
        return outcome;
    }
    let exchange = |wait| {
        let mut threads = threads();
        std::mem::replace(&mut threads.iter_mut().find(|thread| thread.task == OWN_TASK.get())?.wait, wait)
    };
    let (mut callers, mut stalled) = (CALLERS.load(Relaxed), 0);
    exchange(Some((deadline, waker)));
    loop {
        let left = (deadline - time::now()).max(0);
        let real = match waker {
            Waker::Polls => left.min(POLL),
            _ if left > 0 && time::is_stopped() => left.max(STALL),
            _ => left,
        };
        let outcome = wait(real);
        let is_stalled = std::mem::replace(&mut callers, CALLERS.load(Relaxed)) == callers && callers as u32 > 0;
        stalled = if is_stalled && outcome.is_none() { stalled + real } else { 0 };
        if stalled >= left.max(STALL) {
            time::move_to(deadline);
        }
        if outcome.is_some() || time::now() >= deadline {
            // The lab takes a wait off the list when it ends it.
            let was_ended = exchange(None).is_none();
            return outcome.filter(|_| !was_ended);
        }
    }
}

/// Moves the candidate's clock on, and returns when its threads have done what they would have done meanwhile.
pub fn advance(duration: Duration) {
    /// `CALLERS` at the latest advance, and the time of the latest call before it.
    static IDLE_SINCE: Mutex<(u64, i64)> = Mutex::new((u64::MAX, 0));
    let nanos = duration.as_nanos().min(LONGEST as u128) as i64;
    if !is_owner() {
        return time::move_by(nanos);
    }
    let mut idle_since = IDLE_SINCE.lock().expect("a panic ends the worker");
    let (start, callers) = (time::now(), CALLERS.load(Relaxed));
    // A pause may come in pieces, between which memory is read.
    if idle_since.0 != callers || !time::is_stopped() {
        *idle_since = (callers, start);
    }
    let end = start + nanos;
    let earliest = || threads().iter().filter_map(|thread| Some(thread.wait?.0)).min().filter(|&it| it <= end);
    if start / SETTLING != end / SETTLING || earliest().is_some() {
        settle();
    }
    let mut reached = start;
    while let Some(deadline) = earliest().filter(|_| reached < end) {
        reached = deadline.max(reached + 1 + (reached - idle_since.1) / LEAST_STEP).min(end);
        time::move_to(reached);
        for thread in threads().iter_mut() {
            if let Some((_, waker)) = thread.wait.take_if(|wait| wait.0 <= reached && wait.1 != Waker::Polls) {
                wake(waker);
            }
        }
        settle();
    }
    time::move_to(end);
}

fn wake(waker: Waker) {
    // SAFETY: a thread waits on the object, and cannot return to the candidate while the list is locked.
    unsafe {
        match waker {
            Waker::Condition(address) => libc::pthread_cond_broadcast(address as _),
            Waker::Semaphore(address) => libc::sem_post(address as _),
            Waker::Futex { address, private_flag } => {
                libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAKE | private_flag, c_int::MAX) as c_int
            }
            Waker::Polls => 0,
        }
    };
}

/// Returns once every thread sleeps or has ended. Only the kernel knows about all ways to sleep.
fn settle() {
    let Ok(worker) = Process::myself() else { return };
    let mut first_ticks = foldhash::HashMap::default();
    loop {
        let mut is_settled = STARTING.load(Relaxed) == 0;
        // The list is not locked meanwhile, or a thread that waits for it would seem to sleep.
        let watched: Vec<_> = threads().iter().filter(|it| !it.is_busy).map(|it| (it.task, it.wait)).collect();
        for (task, wait) in watched {
            let Ok(stat) = worker.task_from_tid(task).and_then(|task| task.stat()) else {
                threads().retain(|thread| thread.task != task);
                continue;
            };
            let ticks = stat.utime + stat.stime;
            if ticks > *first_ticks.entry(task).or_insert(ticks) + BUSY_TICKS {
                threads().iter_mut().filter(|thread| thread.task == task).for_each(|thread| thread.is_busy = true);
            }
            let has_yet_to_poll =
                wait.is_some_and(|(deadline, waker)| waker == Waker::Polls && deadline <= time::now());
            is_settled &= !matches!(stat.state, 'R' | 'D') && !has_yet_to_poll;
        }
        if is_settled {
            return;
        }
        crate::worker::shared().beat();
        std::thread::sleep(Duration::from_micros(20));
    }
}
