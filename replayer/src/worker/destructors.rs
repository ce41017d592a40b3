//! Lets a thread go on from inside the destructor of a key, after the candidate's own destructors of the same round.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;

/// glibc calls destructors in the order of their keys, and allocates memory for the value of any key above this one.
const LAST_PLAIN_KEY: libc::pthread_key_t = 31;

struct Deferred {
    round: u8,
    action: Box<dyn FnOnce()>,
}

/// The keys below it are left free, since a candidate may create its own only at its first call.
static KEY: LazyLock<libc::pthread_key_t> = LazyLock::new(|| {
    let mut lower = Vec::new();
    loop {
        let mut key = 0;
        // SAFETY: the destructor gets only values from `defer`, and the keys that are deleted were never used.
        unsafe {
            if libc::pthread_key_create(&mut key, Some(on_exit)) != 0 {
                break lower.pop().unwrap_or_else(|| super::give_up("the candidate has taken every thread key"));
            } else if key >= LAST_PLAIN_KEY {
                lower.into_iter().for_each(|key| _ = libc::pthread_key_delete(key));
                break key;
            }
        }
        lower.push(key);
    }
});

thread_local! {
    static ROUND: Cell<u8> = const { Cell::new(0) };
}

/// The round of destructors that this thread is in, or 0 before it exits.
pub fn round() -> u8 {
    ROUND.get()
}

/// Runs `action` in a later round. The caller must then return from the thread's function or from its own action.
pub fn defer(round: u8, action: impl FnOnce() + 'static) {
    register(Box::new(Deferred { round, action: Box::new(action) }));
}

fn register(deferred: Box<Deferred>) {
    // SAFETY: the key exists.
    unsafe { libc::pthread_setspecific(*KEY, Box::into_raw(deferred).cast()) };
}

unsafe extern "C" fn on_exit(value: *mut c_void) {
    // SAFETY: `register` has given the box up.
    let deferred = unsafe { Box::from_raw(value.cast::<Deferred>()) };
    ROUND.set(round() + 1);
    if round() < deferred.round { register(deferred) } else { (deferred.action)() }
}
