//! The side that runs the candidate.
//!
//! A supervisor starts this same executable again as a *spawner*, which never loads a candidate and so stays healthy.
//! For each job it forks a worker: a fresh heap at the cost of a fork. A search saves even that, by having
//! the worker `reset`.

mod checked;
mod clock;
mod collector;
mod controlled;
mod destructors;
mod faults;
mod instruments;
mod jitter;
mod large_blocks;
mod ledger;
mod libc_heap;
mod program_break;
mod reset;
mod sanitizer;
mod signals;
mod spawner;
mod system_calls;
mod threads;
mod timer;
mod unloading;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::thread::JoinHandle;

use lmatrace::Concurrency;
use rustix::process::{self, Signal};

use crate::Candidate;
use crate::protocol::message::{self, Job, Mode, Order, Report, Tally};
use crate::protocol::shared::{Progress, SharedMemory, View};
use lma_candidate::Variant;
use lma_candidate::calls::Heap;
use lma_sys::{Library, address_limit};

use checked::Checker;
use collector::Host;
use controlled::Controlled;
pub use controlled::STUCK_CHILD;
use instruments::Coverage;
pub use signals::stack_request;
pub use spawner::ENTRY;
use threads::NativeScheduler;
use timer::Timer;

/// Set in the environment of a spawner.
pub const SPAWNER_VARIABLE: &str = "LMA_LAB_SPAWNER";
pub const SOCKET_FD: i32 = 100;
pub const SHARED_FD: i32 = 101;
const STACK_BYTES: usize = 1 << 20;

static SHARED: OnceLock<&SharedMemory> = OnceLock::new();

// SAFETY: a spawner is started with this descriptor open, and never closes it.
pub const SOCKET: BorrowedFd<'static> = unsafe { BorrowedFd::borrow_raw(SOCKET_FD) };

/// What a worker does with the steps of a batch.
pub trait Executor: Sync {
    /// Called on each thread before its first step.
    fn attach_thread(&self);
    /// Called on a thread that exits.
    fn detach_thread(&self);
    /// Makes room for this many cells. No run is in progress.
    fn reserve(&self, cells: usize) -> io::Result<()>;
    /// Called on the thread that the steps belong to.
    fn execute(&self, view: View, steps: Range<usize>, progress: &Progress);
    fn tally(&self) -> Tally;
}

/// Decides which thread makes its calls when. Every one honours the edges and barriers of the trace.
trait Scheduler {
    /// Returns once every run of the batch is over. Threads that have not exited wait for the next one.
    fn execute(&mut self, view: View) -> io::Result<()>;
}

fn blocked<T>(cause: String) -> T {
    conclude(&Report::Blocked(cause))
}

fn work(job: Job) -> io::Result<()> {
    process::setpgid(None, None)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    message::send(SOCKET, &Report::Started { pid: process::getpid().as_raw_pid() })?;
    signals::install()?;
    // SAFETY: the handler is safe in a child. It is registered first so that it runs before the candidate's own.
    unsafe { libc::pthread_atfork(None, None, Some(enter_child)) };
    if matches!(job.mode, Mode::Check(_)) {
        // With huge pages, the heap's size would move in steps too coarse to show a leak.
        rustix::thread::disable_transparent_huge_pages(true)?;
    }

    let (candidate, mode) = (&*Box::leak(Box::new(job.candidate)), job.mode);
    program_break::leave_to(candidate, &mode);
    if matches!(mode, Mode::Time(settings) if settings.counts_system_calls) {
        system_calls::begin()?;
    }
    libc_heap::serve_from(candidate);
    let tally = match mode {
        Mode::Check(check) if check.options.resets => reset::serve(candidate, check, |mode| run(candidate, mode))?,
        mode => run(candidate, mode)?,
    };
    message::send(SOCKET, &Report::Executed(tally))
}

/// Binds the candidate and executes batches. The last one is for the caller to report.
fn run(candidate: &'static Candidate, mut mode: Mode) -> io::Result<Tally> {
    let (concurrency, exploration) = match &mut mode {
        Mode::Check(settings) => (settings.concurrency, settings.options.exploration.take()),
        Mode::Time(_) => (Concurrency::Free, None),
    };
    // A collector's trace has no times, and it may end a step by its clock.
    if matches!(mode, Mode::Time(_)) && candidate.contract.collector.is_none() {
        clock::stop();
    }
    let open = || candidate.open().unwrap_or_else(blocked);
    let mut library = candidate.library.is_absolute().then(open);
    let base = library.as_ref().map_or(0, Library::base);
    let executor = bind(candidate, mode, library.as_mut())?;
    let coverage = match candidate.built_as {
        Variant::Gcov => library.as_mut().and_then(Coverage::of_lines),
        _ => candidate.coverage_runtime.as_ref().and_then(|_| Coverage::start(shared(), base)),
    };
    if matches!(concurrency, Concurrency::Serial | Concurrency::Controlled) {
        stay_on_one_processor();
    }
    let mut scheduler: Box<dyn Scheduler> = match (concurrency, &mut library) {
        (Concurrency::Controlled, Some(library)) => Box::new(Controlled::new(executor, library, exploration)?),
        _ => Box::new(NativeScheduler::new(executor, concurrency)?),
    };

    while let Some(Order::Execute { posted, is_last }) = message::receive(SOCKET)? {
        executor.reserve(posted.cells)?;
        // SAFETY: the order describes what is in shared memory, and `execute` returns only when no thread uses it.
        scheduler.execute(unsafe { shared().view(posted) })?;
        coverage
            .iter()
            .filter(|_| (is_last || candidate.built_as != Variant::Gcov) && !unloading::is_unloaded())
            .for_each(Coverage::collect);
        matches!(candidate.built_as, Variant::Sanitized(_)).then(sanitizer::await_report);
        if is_last {
            // Dropping the scheduler would let its threads run their destructors.
            std::mem::forget(scheduler);
            return Ok(executor.tally());
        }
        message::send(SOCKET, &Report::Executed(executor.tally()))?;
    }
    exit()
}

/// Whether a worker may replace this import.
pub fn can_redirect(name: &str) -> bool {
    faults::replacement(name).or(large_blocks::replacement(name)).is_some()
}

fn bind(
    candidate: &'static Candidate,
    mode: Mode,
    mut library: Option<&mut Library>,
) -> io::Result<&'static dyn Executor> {
    // A search has no use for the symbols, and waking it for them would take as long as a short trace.
    let is_silent = matches!(&mode, Mode::Check(check) if check.options.resets);
    let executor: &dyn Executor = match library.as_deref_mut().filter(|_| candidate.contract.collector.is_some()) {
        Some(library) => Box::leak(Box::new(Host::bind(candidate, &mode, library).unwrap_or_else(blocked))),
        None => {
            let heap = Heap::bind(candidate, library.as_deref_mut()).unwrap_or_else(blocked);
            let base = library.as_deref().map_or(0, Library::base);
            match mode {
                Mode::Check(settings) => Box::leak(Box::new(Checker::new(heap, candidate, settings, base)?)),
                Mode::Time(settings) => Box::leak(Box::new(Timer::new(heap, candidate, settings)?)),
            }
        }
    };
    if !is_silent {
        message::send(SOCKET, &Report::Bound(library.map(|library| library.used.clone()).unwrap_or_default()))?;
    }
    Ok(executor)
}

/// Threads that run one at a time switch ten times as fast on one processor, and faster still if one that is woken
/// waits until the other has gone to sleep. This is only an optimisation, so a failure is ignored.
fn stay_on_one_processor() {
    rustix::thread::sched_setaffinity(None, &lma_sys::this_processor()).ok();
    // SAFETY: zeros are the only parameters that this policy takes.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
}

pub fn shared() -> &'static SharedMemory {
    SHARED.get().expect("a spawner maps it first")
}

fn resource_usage(who: libc::c_int) -> libc::rusage {
    // SAFETY: zeros are a valid `rusage`, which the call only fills in.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    }
}

fn own_task() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    address_limit::exempt(|| {
        let signal_stack = signals::SignalStack::new();
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| signal_stack.run(body))
    })
}

/// Runs in a child of the worker. Its crash is reported by the worker, so it must not use the worker's signal handlers.
extern "C" fn enter_child() {
    signals::uninstall();
    controlled::enter_child();
    ledger::enter_child();
}

/// Sends a final report, and ends the worker.
pub fn conclude(report: &Report) -> ! {
    message::send(SOCKET, report).ok();
    exit()
}

pub fn give_up(cause: impl std::fmt::Display) -> ! {
    conclude(&Report::Broken(cause.to_string()))
}

/// Is called when the lab's own allocator fails. In a worker, it keeps the abort that follows from looking like the
/// candidate's crash.
pub fn report_out_of_memory() {
    if SHARED.get().is_some() {
        rustix::net::send(SOCKET, message::OUT_OF_MEMORY, rustix::net::SendFlags::NOSIGNAL).ok();
    }
}

fn exit() -> ! {
    // SAFETY: always allowed. Exit handlers are skipped since they would run beside the threads that are left.
    unsafe { libc::_exit(0) }
}
