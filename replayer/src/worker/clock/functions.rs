//! The C library's functions that read a clock or wait for one, as a candidate gets them.

use std::cell::OnceCell;
use std::ffi::{c_int, c_long, c_uint, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, ETIMEDOUT, clockid_t, timespec, timeval};

use super::own_threads::{Waker, is_own, pthread_create, wait_for};
use super::time::{self, LONGEST, MILLISECOND, SECOND, nanos, timespec_of};

type Object = *mut c_void;
type ClockWait = unsafe extern "C-unwind" fn(Object, Object, clockid_t, *const timespec) -> c_int;

/// The C library's own. A thread can be cancelled in them, which unwinds.
mod real {
    use super::*;

    unsafe extern "C-unwind" {
        pub fn pthread_cond_timedwait(condition: Object, lock: Object, deadline: *const timespec) -> c_int;
        pub fn sem_timedwait(semaphore: Object, deadline: *const timespec) -> c_int;
        pub fn nanosleep(time: *const timespec, left: *mut timespec) -> c_int;
        pub fn poll(files: Object, count: u64, millis: c_int) -> c_int;
        pub fn select(count: c_int, reading: Object, writing: Object, failing: Object, time: *mut timeval) -> c_int;
    }
}

/// `pthread_cond_clockwait`, which glibc lacks before 2.30.
static CLOCK_WAIT: OnceLock<Option<ClockWait>> = OnceLock::new();

/// The spawner does this once, so that a thread which a candidate's constructor starts is on this clock too.
pub fn interpose() -> io::Result<()> {
    // SAFETY: that is the function's type, and the replacements have the types of their namesakes.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"pthread_cond_clockwait".as_ptr());
        CLOCK_WAIT.get_or_init(|| std::mem::transmute::<Object, Option<ClockWait>>(found));
        lma_sys::interpose(replacement)
    }
}

fn replacement(name: &str) -> Option<*const ()> {
    Some(match name {
        "clock_gettime" => clock_gettime as _,
        "timespec_get" => timespec_get as _,
        "gettimeofday" => gettimeofday as _,
        "time" => time as _,
        "clock_nanosleep" => clock_nanosleep as _,
        "nanosleep" | "thrd_sleep" => nanosleep as _,
        "usleep" => usleep as _,
        "sleep" => sleep as _,
        "poll" => poll as _,
        "select" => select as _,
        "pthread_cond_timedwait" => pthread_cond_timedwait as _,
        "pthread_cond_clockwait" => pthread_cond_clockwait as _,
        "cnd_timedwait" => cnd_timedwait as _,
        "sem_timedwait" => sem_timedwait as _,
        "sem_clockwait" => sem_clockwait as _,
        "pthread_mutex_timedlock" => pthread_mutex_timedlock as _,
        "pthread_mutex_clocklock" => pthread_mutex_clocklock as _,
        "pthread_create" => pthread_create as _,
        "syscall" => syscall as _,
        _ => return None,
    })
}

extern "C" fn clock_gettime(clock: clockid_t, now: &mut timespec) -> c_int {
    // SAFETY: it writes only to `now`. The real call is always made, so that a reading keeps its cost.
    let status = unsafe { libc::clock_gettime(clock, now) };
    if status == 0 {
        *now = timespec_of(time::read(clock, nanos(now)));
    }
    status
}

fn calendar() -> timespec {
    timespec_of(time::read(CLOCK_REALTIME, time::system(CLOCK_REALTIME)))
}

extern "C" fn timespec_get(now: &mut timespec, base: c_int) -> c_int {
    *now = calendar();
    base
}

extern "C" fn gettimeofday(now: Option<&mut timeval>, _zone: Object) -> c_int {
    let timespec { tv_sec, tv_nsec } = calendar();
    now.into_iter().for_each(|now| *now = timeval { tv_sec, tv_usec: tv_nsec / 1000 });
    0
}

extern "C" fn time(copy: Option<&mut libc::time_t>) -> libc::time_t {
    let now = calendar().tv_sec;
    copy.into_iter().for_each(|copy| *copy = now);
    now
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

fn set_errno(value: c_int) {
    // SAFETY: it is this thread's.
    unsafe { *libc::__errno_location() = value };
}

/// A deadline for the system's clock.
fn after(clock: clockid_t, nanos: i64) -> timespec {
    timespec_of(time::system(clock) + nanos)
}

/// For a function that fails with -1 and `errno`. Gives `None` if the time ran out.
fn unless_timed_out<R: PartialEq + From<i8>>(result: R) -> Option<(R, c_int)> {
    (result != R::from(-1) || errno() != ETIMEDOUT).then(|| (result, errno()))
}

/// Passes on what such a function gave. `errno` is set again, since the lab has made other calls meanwhile.
fn or_timed_out<R: From<i8>>(outcome: Option<(R, c_int)>) -> R {
    let (result, errno) = outcome.unwrap_or((R::from(-1), ETIMEDOUT));
    set_errno(errno);
    result
}

/// Gives 0, or -1 with what is `left` if a signal came.
fn sleep_for(duration: i64, left: Option<&mut timespec>) -> c_int {
    thread_local! {
        /// It is never freed, so that the lab can post it whatever has become of the thread.
        static ALARM: OnceCell<Object> = const { OnceCell::new() };
    }
    let (duration, saved) = (duration.min(LONGEST), errno());
    let end = time::now() + duration;
    // SAFETY: zeros are a semaphore with the value 0 in glibc, and the times outlive the calls.
    let was_interrupted = unsafe {
        if is_own() {
            let new = || Box::into_raw(Box::new(std::mem::zeroed::<libc::sem_t>())).cast();
            let alarm = ALARM.with(|alarm| *alarm.get_or_init(new));
            let wait = |nanos| real::sem_timedwait(alarm, &after(CLOCK_REALTIME, nanos));
            wait_for(duration, Waker::Semaphore(alarm.addr()), |it| {
                (wait(it) != 0 && errno() == libc::EINTR).then_some(())
            })
        } else {
            wait_for(duration, Waker::Polls, |it| (real::nanosleep(&timespec_of(it), null_mut()) != 0).then_some(()))
        }
    };
    if was_interrupted.is_none() {
        set_errno(saved);
        return 0;
    }
    left.into_iter().for_each(|left| *left = timespec_of((end - time::now()).max(0)));
    set_errno(libc::EINTR);
    -1
}

// The time and what is left of it are often the same variable, so these take pointers.
unsafe extern "C-unwind" fn nanosleep(time: *const timespec, left: *mut timespec) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    unsafe { sleep_for(nanos(&time.read()), left.as_mut()) }
}

unsafe extern "C-unwind" fn clock_nanosleep(
    _: clockid_t,
    how: c_int,
    time: *const timespec,
    left: *mut timespec,
) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    let status = unsafe {
        if how & libc::TIMER_ABSTIME == 0 { nanosleep(time, left) } else { sleep_for(time::until(&*time), None) }
    };
    if status == 0 { 0 } else { libc::EINTR }
}

extern "C-unwind" fn usleep(micros: c_uint) -> c_int {
    sleep_for(i64::from(micros) * 1000, None)
}

extern "C-unwind" fn sleep(seconds: c_uint) -> c_uint {
    let mut left = timespec_of(0);
    sleep_for(i64::from(seconds) * SECOND, Some(&mut left));
    left.tv_sec as c_uint
}

unsafe extern "C-unwind" fn poll(files: Object, count: u64, millis: c_int) -> c_int {
    // SAFETY: the files are the candidate's own.
    let wait = |millis| unsafe { real::poll(files, count, millis) };
    if millis <= 0 {
        return wait(millis);
    }
    let wait = |nanos: i64| Some(wait(((nanos + MILLISECOND - 1) / MILLISECOND) as c_int)).filter(|&ready| ready != 0);
    wait_for(i64::from(millis) * MILLISECOND, Waker::Polls, wait).unwrap_or(0)
}

/// Without descriptors it is an old way to sleep.
unsafe extern "C-unwind" fn select(
    count: c_int,
    read: Object,
    write: Object,
    fail: Object,
    time: *mut timeval,
) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    match unsafe { time.as_ref() }.filter(|_| count == 0) {
        Some(time) => sleep_for(nanos(&timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec * 1000 }), None),
        // SAFETY: as above.
        None => unsafe { real::select(count, read, write, fail, time) },
    }
}

/// For a function that takes a deadline and gives an error's number.
fn wait_until(deadline: &timespec, waker: Waker, wait: impl Fn(&timespec) -> c_int) -> c_int {
    let clock = time::clock_of(deadline);
    let wait = |nanos| Some(wait(&after(clock, nanos))).filter(|&status| status != ETIMEDOUT);
    wait_for(time::until(deadline), waker, wait).unwrap_or(ETIMEDOUT)
}

unsafe extern "C-unwind" fn pthread_cond_timedwait(condition: Object, lock: Object, deadline: &timespec) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    wait_until(deadline, Waker::Condition(condition.addr()), |it| unsafe {
        real::pthread_cond_timedwait(condition, lock, it)
    })
}

unsafe extern "C-unwind" fn pthread_cond_clockwait(
    condition: Object,
    lock: Object,
    clock: clockid_t,
    deadline: &timespec,
) -> c_int {
    let Some(&Some(real)) = CLOCK_WAIT.get() else { return libc::ENOSYS };
    // SAFETY: they are the candidate's own arguments.
    wait_until(deadline, Waker::Condition(condition.addr()), |it| unsafe { real(condition, lock, clock, it) })
}

unsafe extern "C-unwind" fn cnd_timedwait(condition: Object, lock: Object, deadline: &timespec) -> c_int {
    const THRD_ERROR: c_int = 2;
    const THRD_TIMEDOUT: c_int = 4;
    // SAFETY: glibc's C11 types are those of pthreads.
    match unsafe { pthread_cond_timedwait(condition, lock, deadline) } {
        0 => 0,
        ETIMEDOUT => THRD_TIMEDOUT,
        _ => THRD_ERROR,
    }
}

unsafe extern "C-unwind" fn sem_timedwait(semaphore: Object, deadline: &timespec) -> c_int {
    // SAFETY: it is the candidate's own semaphore. To post it would change its count, so the thread polls.
    let wait = |nanos| unless_timed_out(unsafe { real::sem_timedwait(semaphore, &after(CLOCK_REALTIME, nanos)) });
    or_timed_out(wait_for(time::until(deadline), Waker::Polls, wait))
}

unsafe extern "C-unwind" fn sem_clockwait(semaphore: Object, _: clockid_t, deadline: &timespec) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    unsafe { sem_timedwait(semaphore, deadline) }
}

unsafe extern "C" fn pthread_mutex_timedlock(lock: Object, deadline: &timespec) -> c_int {
    // The controlled scheduler tries a lock with a deadline before 1970, which unlike the present takes no sleep.
    let real = |nanos| if deadline.tv_sec < 0 { *deadline } else { after(CLOCK_REALTIME, nanos) };
    // SAFETY: it is the candidate's own lock.
    let wait = |nanos| unsafe { libc::pthread_mutex_timedlock(lock.cast(), &real(nanos)) };
    wait_for(time::until(deadline), Waker::Polls, |it| Some(wait(it)).filter(|&it| it != ETIMEDOUT))
        .unwrap_or(ETIMEDOUT)
}

unsafe extern "C" fn pthread_mutex_clocklock(lock: Object, _: clockid_t, deadline: &timespec) -> c_int {
    // SAFETY: they are the candidate's own arguments.
    unsafe { pthread_mutex_timedlock(lock, deadline) }
}

/// Rust's and C++'s libraries wait on a futex through this.
///
/// # Safety
/// As for the C library's.
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    let command = b as c_int & libc::FUTEX_CMD_MASK;
    let waker = Waker::Futex { address: a as usize, private_flag: b as c_int & libc::FUTEX_PRIVATE_FLAG };
    // SAFETY: the arguments are the candidate's own, but for times that outlive the call.
    unsafe {
        let wait = |time: timespec| unless_timed_out(libc::syscall(number, a, b, c, &raw const time, e, f));
        match (number, command) {
            (libc::SYS_clock_gettime, _) if b != 0 => clock_gettime(a as clockid_t, &mut *(b as *mut timespec)).into(),
            (libc::SYS_nanosleep, _) if a != 0 => nanosleep(a as _, b as _).into(),
            (libc::SYS_futex, libc::FUTEX_WAIT) if d != 0 => {
                or_timed_out(wait_for(nanos(&*(d as *const timespec)).min(LONGEST), waker, |it| wait(timespec_of(it))))
            }
            (libc::SYS_futex, libc::FUTEX_WAIT_BITSET) if d != 0 => {
                let clock = if b as c_int & libc::FUTEX_CLOCK_REALTIME == 0 { CLOCK_MONOTONIC } else { CLOCK_REALTIME };
                or_timed_out(wait_for(time::until(&*(d as *const timespec)), waker, |it| wait(after(clock, it))))
            }
            _ => libc::syscall(number, a, b, c, d, e, f),
        }
    }
}
