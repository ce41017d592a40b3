//! Clocks that can be hurried, so that memory which an allocator keeps for some seconds need not be waited for.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

static SECONDS_AHEAD: AtomicI64 = AtomicI64::new(0);

pub fn replacement(name: &str) -> Option<*const ()> {
    Some(match name {
        "clock_gettime" => clock_gettime as _,
        "gettimeofday" => gettimeofday as _,
        "time" => time as _,
        _ => return None,
    })
}

/// While the clocks are hurried, each reading is a second later than the one before. They never go back.
fn lead() -> i64 {
    SECONDS_AHEAD.fetch_add(super::board().hurries_clocks.load(Relaxed).into(), Relaxed)
}

extern "C" fn clock_gettime(clock: libc::clockid_t, now: &mut libc::timespec) -> c_int {
    // SAFETY: it writes only to `now`.
    let outcome = unsafe { libc::clock_gettime(clock, now) };
    now.tv_sec = now.tv_sec.wrapping_add(lead());
    outcome
}

extern "C" fn gettimeofday(now: Option<&mut libc::timeval>, zone: *mut c_void) -> c_int {
    let Some(now) = now else { return 0 };
    // SAFETY: the arguments are the candidate's own, for this very function.
    let outcome = unsafe { libc::gettimeofday(now, zone.cast()) };
    now.tv_sec = now.tv_sec.wrapping_add(lead());
    outcome
}

extern "C" fn time(copy: Option<&mut libc::time_t>) -> libc::time_t {
    // SAFETY: null is allowed.
    let now = unsafe { libc::time(std::ptr::null_mut()) } + lead();
    copy.into_iter().for_each(|copy| *copy = now);
    now
}
