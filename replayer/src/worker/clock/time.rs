//! What the candidate's clocks show, in nanoseconds.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, clockid_t, timespec};

pub const MILLISECOND: i64 = 1_000_000;
pub const SECOND: i64 = 1000 * MILLISECOND;
/// A century, which stands for "never". Longer times are cut to it, so that sums of them do not overflow.
pub const LONGEST: i64 = 100 * 365 * 86_400 * SECOND;
/// A stopped clock creeps by about what this many readings cost, so that a loop which waits for it ends.
const READINGS_PER_CREEP: u32 = 64;
const CREEP: i64 = 1000;

/// How far the candidate's clocks are ahead of the system's, or of where they were stopped.
static AHEAD: AtomicI64 = AtomicI64::new(0);
/// The monotonic and the calendar time.
static STOPPED_AT: OnceLock<(i64, i64)> = OnceLock::new();

thread_local! {
    static READINGS: Cell<u32> = const { Cell::new(0) };
}

/// From now on, time passes only when the lab says so, however slow the replay is and however long it is paused.
pub fn stop() {
    STOPPED_AT.get_or_init(|| (system(CLOCK_MONOTONIC), system(CLOCK_REALTIME)));
}

pub fn is_stopped() -> bool {
    STOPPED_AT.get().is_some()
}

pub fn nanos(time: &timespec) -> i64 {
    time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec).clamp(0, 2 * LONGEST)
}

pub fn timespec_of(nanos: i64) -> timespec {
    timespec { tv_sec: nanos / SECOND, tv_nsec: nanos % SECOND }
}

pub fn system(clock: clockid_t) -> i64 {
    let mut time = timespec_of(0);
    // SAFETY: it writes only to `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    nanos(&time)
}

/// What the candidate's clock shows when the system's shows `real`.
fn shown(clock: clockid_t, real: i64) -> i64 {
    let base = match (clock, STOPPED_AT.get()) {
        (..0 | libc::CLOCK_PROCESS_CPUTIME_ID | libc::CLOCK_THREAD_CPUTIME_ID, _) => return real,
        (_, None) => real,
        (CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE | libc::CLOCK_TAI, Some(&(_, calendar))) => calendar,
        (_, Some(&(monotonic, _))) => monotonic,
    };
    base + AHEAD.load(Relaxed)
}

/// The same for a reading by the candidate. While the clocks are hurried, each is a second later than the one before.
pub fn read(clock: clockid_t, real: i64) -> i64 {
    READINGS.set(READINGS.get().wrapping_add(1));
    if crate::worker::shared().hurries_clocks.load(Relaxed) != 0 {
        move_by(SECOND);
    } else if is_stopped() && READINGS.get().is_multiple_of(READINGS_PER_CREEP) {
        move_by(CREEP);
    }
    shown(clock, real)
}

pub fn now() -> i64 {
    shown(CLOCK_MONOTONIC, system(CLOCK_MONOTONIC))
}

/// Which clock a deadline is meant for. The two are decades apart.
pub fn clock_of(deadline: &timespec) -> clockid_t {
    if nanos(deadline) > system(CLOCK_REALTIME) / 2 { CLOCK_REALTIME } else { CLOCK_MONOTONIC }
}

/// How long it is until a deadline of the candidate's.
pub fn until(deadline: &timespec) -> i64 {
    let clock = clock_of(deadline);
    (nanos(deadline) - shown(clock, system(clock))).clamp(0, LONGEST)
}

pub fn move_by(nanos: i64) {
    AHEAD.fetch_update(Relaxed, Relaxed, |ahead| Some((ahead + nanos).min(LONGEST))).ok();
}

/// Makes `now` at least this.
pub fn move_to(time: i64) {
    let base = STOPPED_AT.get().map_or_else(|| system(CLOCK_MONOTONIC), |&(monotonic, _)| monotonic);
    AHEAD.fetch_max((time - base).min(LONGEST), Relaxed);
}
