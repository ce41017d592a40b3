//! What happens at each scheduling point inside the candidate: mostly nothing, sometimes a switch of threads.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use foldhash::HashMap;
use lmatrace::{Point, ThreadId};

use super::aba::AbaWatch;
use super::run_queue::{RunQueue, State};
use super::strategy::{self, Pause, Strategy, Visit};
use super::threads::{await_turn, has_own_threads, note_progress, with_queue};
use super::weak_memory::{Operation, WeakMemory};
use crate::protocol::batch::{MOST_PREEMPTIONS, Preemption, Run};
use crate::protocol::exploration::KIND_MASK;
use crate::protocol::message::Report;
use crate::protocol::shared::{COVERAGE_BYTES, LoggedPoint, Outcome, TURNS, View};
use crate::worker::{conclude, shared};
use crate::{Exploration, Finding, Kind};

/// A thread that passes this many points without a write is taken to spin, and gives way.
const SPIN_POINTS: u64 = 2000;
const POLLS_OF_A_SPIN: u32 = 4;
/// A search preempts at no later visit to a place, since a replay that spins for longer would count differently.
const MOST_EXPLORED_VISITS: u32 = 1000;
/// It also gives way this often whatever it does, since some spin loops write.
const BUSY_POINTS: u32 = 50_000;
const LIVELOCK_POINTS: u64 = 20_000_000;
/// For runs whose verdict is only a guess, which is confirmed later.
const QUICK_LIVELOCK_POINTS: u64 = 100_000;
/// A call that has polled a deadline this often while no thread could go on has waited for up to half a minute.
const DEADLOCK_POLLS: u32 = 30_000;
/// A call's first sleeps take their time on the simulated clock. A loop that sleeps until a preempted thread has gone on
/// must not, or a long preemption would make deadlines expire.
const TIMED_SLEEPS: u32 = 16;
/// The exit code of a forked child that waits for a thread that it does not have.
pub const STUCK_CHILD: i32 = 87;

pub type Hook = extern "C" fn(c_int, c_int, u32, usize, u8) -> Reply;

/// The runtime in the candidate passes a [`Point`], or this for a wait with a deadline, or another number for a wait
/// without one. `runtime/schedule/hook.c` mirrors these values and those of [`Reply`].
const TIMED_WAIT: c_int = 100;

#[repr(u32)]
pub enum Reply {
    /// The thread is in no event, or is one of the candidate's own.
    Uncontrolled,
    Controlled,
    /// The sleep or the wait takes time on the simulated clock.
    TimePasses,
}

/// The event that a thread is in.
struct Call {
    thread: ThreadId,
    event: u64,
    outcome: &'static Outcome,
    /// Whether there is a `WEAK_MEMORY`, which is slow to ask at every point.
    is_weak: bool,
    /// Nothing can stop it and nobody asks where it goes, so its points need no names.
    is_unwatched: bool,
    /// The same for its plain reads and writes.
    skips_plain: bool,
    /// The trace's preemptions, each until the call comes to it, and how many the call has had.
    planned: [Option<Preemption>; MOST_PREEMPTIONS],
    preemptions: usize,
    /// How often the call has been at each source location, and at each site.
    location_visits: HashMap<u32, u32>,
    site_visits: HashMap<u32, u32>,
    latest: LoggedPoint,
    numbered_points: u32,
    /// Numbered points are those that released traces refer to by number. They are counted apart from the others, so
    /// that such a trace gives way at the same places as it did then.
    points_since_write: [u64; 2],
    longest_spin: u64,
    /// The word at which it last gave way for spinning, and how often it has been there since.
    spun_on: (usize, u32),
    sleeps: u32,
    idle_polls: u32,
    /// Whether it has passed a point since it last found a lock taken.
    has_moved: bool,
    /// Whether it has written, or come to a new location, in this turn.
    has_progressed: bool,
    /// The index of this turn in the outcome.
    turn: usize,
}

thread_local! {
    /// It has no destructor, so that it lasts through those of the candidate.
    static CALL: RefCell<ManuallyDrop<Option<Call>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

static STRATEGY: OnceLock<Mutex<Box<dyn Strategy>>> = OnceLock::new();
static EXPLORATION: OnceLock<Exploration> = OnceLock::new();
/// The emptied tables of visits of calls that have ended. Growing new ones would take much of a call's time.
static SPARE_COUNTS: Mutex<Vec<[HashMap<u32, u32>; 2]>> = Mutex::new(Vec::new());
static WEAK_MEMORY: Mutex<Option<WeakMemory>> = Mutex::new(None);
static HAS_PLANNED_PREEMPTION: AtomicBool = AtomicBool::new(false);
static IS_CHILD: AtomicBool = AtomicBool::new(false);

pub fn configure(exploration: Option<Exploration>) {
    STRATEGY.get_or_init(|| Mutex::new(strategy::choose(exploration.clone())));
    exploration.map(|exploration| EXPLORATION.set(exploration));
}

/// Memory is modelled as weak only for a batch that asks about stale reads. All earlier batches are ordered before it.
pub fn begin_batch(view: View) {
    let is_stale_read = |run: &Run| {
        run.preemptions
            .iter()
            .flatten()
            .filter_map(|it| it.location)
            .any(|id| id & KIND_MASK == Point::StaleRead as u32)
    };
    let is_weak = matches!(EXPLORATION.get(), Some(Exploration::LogStaleReads)) || view.runs.iter().any(is_stale_read);
    *WEAK_MEMORY.lock().expect("a panic ends the worker") = is_weak.then(WeakMemory::default);
}

/// Returns whether memory is modelled as weak.
fn with_weak_memory(action: impl FnOnce(&mut WeakMemory)) -> bool {
    WEAK_MEMORY.lock().expect("a panic ends the worker").as_mut().map(action).is_some()
}

pub fn begin(view: View, run: &Run) {
    let sources = [run.after, run.after_use].map(|earlier| view.runs.get(earlier as usize).map(|it| it.thread));
    let is_weak = with_weak_memory(|memory| memory.begin(run.thread, run.after_all, sources));
    note_progress();
    let outcome = &view.outcomes[run.start as usize];
    outcome.turns[0].store(with_queue(|queue| queue.turn as u32), Relaxed);
    let is_planned = run.preemptions[0].is_some();
    let is_logging = HAS_PLANNED_PREEMPTION.fetch_or(is_planned, Relaxed);
    let is_unwatched = !(is_planned || is_weak || with_queue(|queue| queue.is_anyone_stopped()))
        && EXPLORATION.get().is_none_or(|it| match it {
            Exploration::LogAfterPreemption => !is_logging,
            _ => matches!(it, Exploration::LogWhileStopped),
        });
    let [location_visits, site_visits] =
        SPARE_COUNTS.lock().expect("a panic ends the worker").pop().unwrap_or_default();
    CALL.set(ManuallyDrop::new(Some(Call {
        thread: run.thread,
        event: view.details[run.start as usize].event,
        outcome,
        is_weak,
        is_unwatched,
        skips_plain: !is_planned && EXPLORATION.get().is_some_and(|it| !it.needs_plain_accesses()),
        planned: run.preemptions,
        preemptions: 0,
        location_visits,
        site_visits,
        latest: LoggedPoint { step: run.start, ..LoggedPoint::default() },
        numbered_points: 0,
        points_since_write: [0; 2],
        longest_spin: 0,
        spun_on: (0, 0),
        sleeps: 0,
        idle_polls: 0,
        has_moved: true,
        has_progressed: true,
        turn: 0,
    })));
}

/// Ends the current event. Returns its thread, or `None` if there was none.
pub fn end() -> Option<ThreadId> {
    let call = CALL.with_borrow_mut(|call| call.take())?;
    with_weak_memory(|memory| memory.end(call.thread));
    if call.planned.iter().any(Option::is_some) {
        shared().missed_preemption.compare_exchange(0, call.event, Relaxed, Relaxed).ok();
    }
    let mut counts = [call.location_visits, call.site_visits];
    counts.iter_mut().for_each(HashMap::clear);
    SPARE_COUNTS.lock().expect("a panic ends the worker").push(counts);
    Some(call.thread)
}

/// The same for a thread's exit, after its last destructor.
pub fn exit() -> Option<ThreadId> {
    with_weak_memory(WeakMemory::exit);
    end()
}

/// Makes a call in which this thread is never stopped, and which counts for no schedule.
pub fn uninterrupted<T>(call: impl FnOnce() -> T) -> T {
    // The hook leaves a thread alone while its event is borrowed.
    CALL.with_borrow_mut(|_| call())
}

/// Passes the current event from one thread to another, which takes its place. Each of the two calls this once.
pub extern "C" fn pass_event() {
    static PASSED: Mutex<Option<Call>> = Mutex::new(None);
    let swap = |call: &mut Option<Call>| std::mem::swap(call, &mut PASSED.lock().expect("a panic ends the worker"));
    CALL.with(|call| call.try_borrow_mut().map(|mut call| swap(&mut call)).ok());
}

/// Is called in the child of a fork, which has no other thread to switch to.
pub fn enter_child() {
    IS_CHILD.store(true, Relaxed);
}

pub extern "C" fn hook(code: c_int, is_numbered: c_int, site: u32, address: usize, detail: u8) -> Reply {
    CALL.with(|call| {
        // It is borrowed if the candidate is called from a signal handler, or while a stopped thread starts another.
        let (mut call, is_child) = (call.try_borrow_mut().ok()?, IS_CHILD.load(Relaxed));
        let call = call.as_mut().filter(|_| !is_child || !has_own_threads())?;
        let (point, is_numbered) = (Point::from_repr(code as u8), is_numbered != 0 && code != TIMED_WAIT);
        note_progress();
        match point {
            Some(Point::Write) => call.points_since_write = [0; 2],
            Some(Point::Yield) => call.points_since_write[usize::from(is_numbered)] += SPIN_POINTS / 10,
            _ => call.points_since_write[usize::from(is_numbered)] += 1,
        }
        Some(match point {
            None => call.wait(code == TIMED_WAIT),
            Some(kind) if is_child => call.give_way_if_spinning(kind, false),
            Some(kind) if call.is_weak => call.pass_weakly(Operation { kind, address, detail }, is_numbered, site),
            Some(kind) => call.pass(Operation { kind, address, detail }, is_numbered, site),
        })
    })
    .unwrap_or(Reply::Uncontrolled)
}

#[inline(always)]
fn count_visit(visits: &mut HashMap<u32, u32>, key: u32) -> u32 {
    *visits.entry(key).and_modify(|count| *count = count.saturating_add(1)).or_insert(1)
}

impl Call {
    #[inline(always)]
    fn pass(&mut self, operation: Operation, is_numbered: bool, site: u32) -> Reply {
        self.numbered_points = self.numbered_points.wrapping_add(is_numbered.into());
        self.outcome.points.store(self.outcome.points.load(Relaxed).wrapping_add(1), Relaxed);
        self.has_moved = true;
        self.has_progressed |= operation.kind == Point::Write;
        match self.is_unwatched || self.skips_plain && matches!(operation.kind, Point::Read | Point::Write) {
            true => self.give_way_if_spinning(operation.kind, is_numbered),
            false => self.pass_watched(operation, is_numbered, site),
        }
    }

    #[inline(never)]
    fn pass_watched(&mut self, Operation { kind, address, detail }: Operation, is_numbered: bool, site: u32) -> Reply {
        let (strategy, exploration) = (STRATEGY.get().expect("set before the first batch"), EXPLORATION.get());
        let location = shared().line_id(site).map_or(0, |id| id.load(Relaxed)) | kind as u32;
        let nth = count_visit(&mut self.location_visits, location);
        self.has_progressed |= nth == 1;
        count_edge(self.latest.site, site);

        let logs_all = matches!(exploration, Some(Exploration::LogAllPoints));
        let logs = matches!(
            exploration,
            Some(Exploration::LogAccesses | Exploration::LogAfterPreemption | Exploration::LogWhileStopped)
        );
        let visits = if logs { count_visit(&mut self.site_visits, site) } else { 0 };
        self.latest = LoggedPoint { site, visits, location, nth, detail, address, ..self.latest };
        // The further rounds of a loop would mostly fill the log.
        let most = if matches!(kind, Point::Read | Point::Write | Point::Load) { 2 } else { 254 };
        let is_logged = logs_all || (1..=most).contains(&visits);
        // An unlock has happened by now. Any other access happens after the pause.
        if is_logged && kind == Point::Unlocked {
            shared().log(self.latest);
        }

        let numbered_points = self.numbered_points;
        let is_here = |planned: &mut Preemption| match planned.location {
            Some(id) => (id, planned.count) == (location, nth),
            None => is_numbered && planned.count == numbered_points,
        };
        let planned = self.planned.iter().any(Option::is_some).then(|| self.take_planned(is_here)).flatten();
        let planned = planned.map(|it| it.events.map_or(Pause::UntilNextEvent, Pause::Events));
        let is_relaxed =
            detail == 0 && matches!(kind, Point::Load | Point::Store | Point::Atomic | Point::CompareAndSwap);
        let visit = Visit { thread: self.thread, kind, site, location, address, is_relaxed, planned };
        let ask = || strategy.lock().expect("a panic ends the worker").preempt(&visit);
        let may_preempt =
            planned.is_some() || exploration.is_some() && !logs && !logs_all && nth <= MOST_EXPLORED_VISITS;
        let reply = match (may_preempt && self.preemptions < MOST_PREEMPTIONS).then(ask).flatten() {
            Some(pause) => self.preempt(pause),
            None => {
                exploration.inspect(|_| self.cut_spin_short(is_numbered));
                self.give_way_if_spinning(kind, is_numbered)
            }
        };
        if is_logged && kind != Point::Unlocked {
            shared().log(self.latest);
        }
        reply
    }

    /// A thread that waits for a preempted one gets a turn after every event. If it only polls the same word again, a
    /// search counts the rest of that turn's points without making them.
    fn cut_spin_short(&mut self, is_numbered: bool) {
        if self.spun_on.0 == self.latest.address && self.spun_on.0 != 0 && !self.has_progressed {
            self.spun_on.1 += 1;
            let points = &mut self.points_since_write[usize::from(is_numbered)];
            if self.spun_on.1 >= POLLS_OF_A_SPIN {
                *points += SPIN_POINTS - 1 - *points % SPIN_POINTS;
            }
        }
    }

    fn pass_weakly(&mut self, operation: Operation, is_numbered: bool, site: u32) -> Reply {
        with_weak_memory(|memory| memory.arrive(self.thread, operation));
        let reply = self.pass(operation, is_numbered, site);
        with_weak_memory(|memory| {
            // What the candidate's own threads order is not seen.
            if memory.may_be_stale(self.thread, operation) && !has_own_threads() {
                let location = self.latest.location & !KIND_MASK | Point::StaleRead as u32;
                let nth = count_visit(&mut self.location_visits, location);
                if matches!(EXPLORATION.get(), Some(Exploration::LogStaleReads)) {
                    shared().log(LoggedPoint { location, nth, ..self.latest });
                }
                if self.take_planned(|planned| (planned.location, planned.count) == (Some(location), nth)).is_some() {
                    self.note_preemption(location, nth);
                    memory.fall_behind(self.thread);
                }
            }
            memory.leave(self.thread, operation);
        });
        reply
    }

    #[inline]
    fn take_planned(&mut self, is_here: impl Fn(&mut Preemption) -> bool) -> Option<Preemption> {
        self.planned.iter_mut().find_map(|planned| planned.take_if(&is_here))
    }

    fn note_preemption(&mut self, location: u32, nth: u32) {
        let fields = self.outcome.preempted_at.get(self.preemptions).into_iter().flatten();
        fields.zip([location, nth]).for_each(|(field, value)| field.store(value, Relaxed));
        self.preemptions += 1;
    }

    fn preempt(&mut self, pause: Pause) -> Reply {
        let LoggedPoint { location, nth, address, .. } = self.latest;
        self.note_preemption(location, nth);
        let (events, watch) = match pause {
            Pause::UntilNextEvent => (None, None),
            Pause::Events(events) => (Some(events), None),
            Pause::UntilAba { events, times } => (Some(events), Some(AbaWatch::new(address, times))),
        };
        self.stop(true, |queue| {
            queue.changes += 1;
            State::Preempted { until: events.map(|events| queue.finished + u64::from(events)), watch }
        });
        Reply::TimePasses
    }

    /// Stops this thread until its next turn, and records that turn in the outcome. The record of the current turn is
    /// overwritten unless it is `worth_keeping`.
    fn stop(&mut self, worth_keeping: bool, state: impl FnOnce(&mut RunQueue) -> State) {
        self.turn = (self.turn + usize::from(worth_keeping)).clamp(1, TURNS - 1);
        // If the run ends first, the turn counts as later than any other.
        self.outcome.turns[self.turn].store(u32::MAX, Relaxed);
        with_queue(|queue| {
            let state = state(queue);
            queue.stop(self.thread, state);
        });
        await_turn(self.thread);
        self.outcome.turns[self.turn].store(with_queue(|queue| queue.turn as u32), Relaxed);
        (self.has_progressed, self.is_unwatched) = (false, false);
    }

    /// Lets the other threads run. Returns true if none of them made progress meanwhile.
    fn give_way(&mut self, may_have_unlocked: bool, is_spinning: bool) -> bool {
        if IS_CHILD.load(Relaxed) || is_spinning && !with_queue(|queue| queue.is_anyone_stopped()) {
            return true;
        }
        // Leaving out a turn of spinning changes the counts of the loop's locations, so the first few are kept.
        let has_spun = may_have_unlocked || self.has_moved;
        let changes = with_queue(|queue| queue.changes) + u64::from(may_have_unlocked);
        self.stop(self.has_progressed || has_spun && self.turn < TURNS / 2, |queue| {
            queue.changes = changes;
            State::Waiting { changes, is_spinning }
        });
        with_queue(|queue| queue.changes == changes)
    }

    /// For a thread that cannot go on until another has done something, or until its deadline.
    fn wait(&mut self, is_timed: bool) -> Reply {
        if !is_timed && IS_CHILD.load(Relaxed) {
            report_stuck(Kind::Deadlock, "");
        }
        let has_moved = std::mem::take(&mut self.has_moved);
        let is_idle = self.give_way(has_moved, is_timed);
        with_weak_memory(|memory| memory.wake(self.thread));
        // The thread tries the lock again, which orders it after the one that held it.
        if self.latest.visits > 0 && !IS_CHILD.load(Relaxed) {
            shared().log(self.latest);
        }
        if is_idle && has_own_threads() {
            // The candidate's own threads share the one processor with this thread.
            rustix::thread::sched_yield();
        } else if is_idle && is_timed {
            self.idle_polls += 1;
            if self.idle_polls > DEADLOCK_POLLS {
                report_stuck(Kind::Deadlock, "every thread that is inside it waits, and no timeout frees it");
            }
        }
        if is_idle { Reply::TimePasses } else { Reply::Controlled }
    }

    #[inline(always)]
    fn give_way_if_spinning(&mut self, kind: Point, is_numbered: bool) -> Reply {
        let may_spin = kind == Point::Yield
            || self.points_since_write.iter().sum::<u64>() >= SPIN_POINTS - 1
            || self.numbered_points >= BUSY_POINTS
            || is_numbered && self.numbered_points == 0;
        if may_spin { self.look_for_spinning(kind, is_numbered) } else { Reply::Controlled }
    }

    #[cold]
    fn look_for_spinning(&mut self, kind: Point, is_numbered: bool) -> Reply {
        let limit = match (shared().is_quick.load(Relaxed), IS_CHILD.load(Relaxed)) {
            (0, false) => LIVELOCK_POINTS,
            (0, true) => LIVELOCK_POINTS / 10,
            _ => QUICK_LIVELOCK_POINTS,
        };
        let spun = self.points_since_write.iter().sum::<u64>();
        // Spinning counts as progress until the limit, so that a slow machine reports a livelock and not a hang. A loop
        // that writes resets the count, and so does not keep the watchdog away.
        if spun > self.longest_spin + SPIN_POINTS && spun <= limit {
            self.longest_spin = spun;
            shared().beat();
        }
        // A thread of the candidate's own may take any time to end the spinning, so only the timeout can judge that.
        if spun > limit && !has_own_threads() {
            let seen =
                format!("a thread passed {limit} scheduling points without a write, while every other had its turn");
            report_stuck(Kind::Livelock, &seen);
        }
        if kind == Point::Yield {
            self.sleeps = self.sleeps.saturating_add(1);
            let is_idle = self.give_way(false, true);
            if is_idle && has_own_threads() {
                rustix::thread::sched_yield();
            }
            return if is_idle || self.sleeps <= TIMED_SLEEPS { Reply::TimePasses } else { Reply::Controlled };
        }
        if self.points_since_write[usize::from(is_numbered)] % SPIN_POINTS == SPIN_POINTS - 1
            || is_numbered && self.numbered_points.is_multiple_of(BUSY_POINTS)
        {
            self.spun_on = (self.latest.address, 0);
            self.give_way(false, true);
        }
        Reply::Controlled
    }
}

fn report_stuck(kind: Kind, seen: &str) -> ! {
    if IS_CHILD.load(Relaxed) {
        // SAFETY: always allowed.
        unsafe { libc::_exit(STUCK_CHILD) }
    }
    conclude(&Report::Breach(Box::new(Finding::new(kind, None, "a valid call returns", seen))))
}

/// The points double as coverage for the fuzzer.
fn count_edge(from: u32, to: u32) {
    shared().reach_point(to);
    let [from, to] = [from, to].map(|site| site.wrapping_mul(0x9e37_79b1) >> 16);
    let counter = &shared().coverage[(from >> 1 ^ to) as usize % COVERAGE_BYTES];
    counter.store(counter.load(Relaxed).saturating_add(1), Relaxed);
}
