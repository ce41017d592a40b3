//! What happens at each scheduling point inside the candidate: mostly nothing, sometimes a switch of threads.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use lmatrace::ThreadId;

use super::chooser::{CHOOSER, Chooser};
use super::give_way;
use super::plan::State;
use super::recurrence::Recurrence;
use crate::board::{COVERAGE_BYTES, Outcome};
use crate::message::Report;
use crate::worker::{board, conclude};
use crate::{Finding, Kind, Point};

/// A thread that passes this many points without a write is taken to spin, and gives way.
const SPIN_POINTS: u64 = 2000;
/// It also gives way this often whatever it does, since some spin loops write.
const BUSY_POINTS: u32 = 50_000;
const LIVELOCK_POINTS: u64 = 20_000_000;
/// Reached well before a hasty supervisor takes the call for a hang.
const HASTY_LIVELOCK_POINTS: u64 = 100_000;
/// The exit code of a forked child that waits for a thread that it does not have.
pub const STUCK_CHILD: i32 = 87;

pub type Hook = extern "C" fn(Point, u32, usize) -> c_int;

/// The event that this thread is in.
#[derive(Clone, Copy)]
struct Call {
    thread: ThreadId,
    /// The point and the length of the trace's preemption, or zeros.
    planned: [u32; 2],
    step: u32,
    outcome: &'static Outcome,
    points: u32,
    points_since_write: u64,
    /// Whether it has done anything since it last found a lock taken.
    has_moved: bool,
    previous_site: u32,
    landmark: u32,
}

impl Call {
    fn log(&self, point: Point, address: usize) {
        if CHOOSER.get().is_some_and(Chooser::surveys) {
            board().log(self.step, self.landmark, point as u32, address as u64);
        }
    }

    fn wait(&self, moves: u64, is_spinning: bool) -> State {
        self.outcome.landmark.compare_exchange(0, self.landmark, Relaxed, Relaxed).ok();
        State::Waiting { moves, is_spinning }
    }
}

thread_local! {
    static CALL: Cell<Option<Call>> = const { Cell::new(None) };
    /// How often this call has passed each site. A clash of hashes only changes what a landmark is called.
    static VISITS: [Cell<u8>; 512] = const { [const { Cell::new(0) }; _] };
}

/// Written only by the thread whose turn it is.
static PASSED: AtomicU64 = AtomicU64::new(0);
static IS_CHILD: AtomicBool = AtomicBool::new(false);

pub fn passed() -> u64 {
    PASSED.load(Relaxed)
}

pub fn begin(thread: ThreadId, planned: [u32; 2], step: u32, outcome: &'static Outcome) {
    PASSED.store(passed() + 1, Relaxed);
    VISITS.with(|visits| visits.iter().for_each(|count| count.set(0)));
    CALL.set(Some(Call {
        thread,
        planned,
        step,
        outcome,
        points: 0,
        points_since_write: 0,
        has_moved: true,
        previous_site: 0,
        landmark: 0,
    }));
}

/// Gives the thread, if it was in an event.
pub fn end() -> Option<ThreadId> {
    CALL.take().map(|call| call.thread)
}

/// In the child of a fork there is nobody to give way to.
pub fn enter_child() {
    IS_CHILD.store(true, Relaxed);
}

pub extern "C" fn hook(point: Point, site: u32, address: usize) -> c_int {
    let Some(mut call) = CALL.get() else { return 0 };
    PASSED.store(passed() + 1, Relaxed);
    call.points_since_write = match point {
        Point::Write => 0,
        Point::Yield => call.points_since_write + SPIN_POINTS / 10,
        _ => call.points_since_write + 1,
    };
    if IS_CHILD.load(Relaxed) {
        if point == Point::Blocked || call.points_since_write > livelock_points().min(LIVELOCK_POINTS / 10) {
            // SAFETY: always allowed.
            unsafe { libc::_exit(STUCK_CHILD) }
        }
    } else if point == Point::Blocked {
        let has_moved = std::mem::take(&mut call.has_moved);
        give_way(call.thread, |plan| {
            plan.moves += u64::from(has_moved);
            Some(call.wait(plan.moves, false))
        });
        call.log(point, address);
    } else {
        pass(&mut call, point, site, address);
    }
    CALL.set(Some(call));
    1
}

#[inline]
fn pass(call: &mut Call, point: Point, site: u32, address: usize) {
    (call.points, call.has_moved) = (call.points.wrapping_add(1), true);
    call.outcome.points.store(call.points, Relaxed);
    let scattered = site.wrapping_mul(0x9e37_79b1) >> 16;
    count(scattered ^ std::mem::replace(&mut call.previous_site, scattered >> 1));
    let visits = VISITS.with(|visits| {
        let count = &visits[scattered as usize % visits.len()];
        count.set(count.get().saturating_add(1));
        count.get()
    });
    call.landmark = site << 8 | u32::from(visits);

    // A loop's further rounds would mostly fill the log.
    let is_logged = visits <= 2 || !matches!(point, Point::Read | Point::Write | Point::Load) && visits < u8::MAX;
    // That has happened by now. Any other access happens after the pause.
    if is_logged && point == Point::Unlocked {
        call.log(point, address);
    }

    let pause = match CHOOSER.get() {
        Some(chooser) if call.outcome.preempted_at.load(Relaxed) == 0 => {
            chooser.pause(call.thread, point, call.landmark, address, call.planned)
        }
        Some(_) => None,
        None => (call.points == call.planned[0]).then_some(call.planned[1]),
    };
    if let Some(events) = pause {
        call.outcome.preempted_at.store(call.points, Relaxed);
        call.outcome.preempted_for.store(events, Relaxed);
        call.outcome.landmark.store(call.landmark, Relaxed);
        give_way(call.thread, |plan| {
            call.outcome.preempted_after.store(plan.finished as u32, Relaxed);
            plan.moves += 1;
            if let Some(times) = CHOOSER.get().and_then(|chooser| chooser.recurrences(point, events)) {
                plan.watch(call.thread, Recurrence::new(address, times, plan.finished, call.outcome));
            }
            Some(State::Paused { until: plan.finished + u64::from(events) })
        });
    } else if call.points_since_write > livelock_points() {
        let seen = format!(
            "a thread passed {} scheduling points without a write, while every other had its turn",
            livelock_points()
        );
        conclude(&Report::Breach(Box::new(Finding::new(Kind::Livelock, None, "a valid call returns", seen))));
    } else if point == Point::Yield
        || call.points_since_write % SPIN_POINTS == SPIN_POINTS - 1
        || call.points.is_multiple_of(BUSY_POINTS)
    {
        give_way(call.thread, |plan| plan.is_anyone_paused().then(|| call.wait(plan.moves, true)));
    }
    if is_logged && point != Point::Unlocked {
        call.log(point, address);
    }
}

fn livelock_points() -> u64 {
    if board().is_hasty.load(Relaxed) == 0 { LIVELOCK_POINTS } else { HASTY_LIVELOCK_POINTS }
}

/// The points double as coverage.
fn count(edge: u32) {
    let counter = &board().coverage[edge as usize % COVERAGE_BYTES];
    counter.store(counter.load(Relaxed).saturating_add(1), Relaxed);
}
