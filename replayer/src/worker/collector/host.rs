//! What a collector calls back.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use lma_oracle::graph::Notice;
use lma_port::collector::{Host, RuntimeHost};
use lmatrace::ObjectId;
use lmatrace::graph::Refusal;

struct State {
    notices: Vec<Notice>,
    refusal: Refusal,
    /// The requests for memory since `refusal` was set.
    requests: u64,
}

static STATE: Mutex<State> = Mutex::new(State { notices: Vec::new(), refusal: Refusal::NONE, requests: 0 });
/// Saves most requests from taking the lock.
static IS_REFUSING: AtomicBool = AtomicBool::new(false);

pub static HOST: Host = Host { freed, finalized, worked };

pub fn for_runtime(is_checked: bool) -> &'static RuntimeHost {
    Box::leak(Box::new(RuntimeHost { may_allocate, failed, is_checked: is_checked.into() }))
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().expect("a panic ends the worker")
}

pub fn take_notices() -> Vec<Notice> {
    std::mem::take(&mut state().notices)
}

pub fn refuse(refusal: Refusal) {
    let mut state = state();
    (state.refusal, state.requests) = (refusal, 0);
    IS_REFUSING.store(refusal.count > 0, Relaxed);
}

extern "C" fn freed(object: ObjectId) {
    state().notices.push(Notice::Freed(object));
}

extern "C" fn finalized(object: ObjectId) {
    state().notices.push(Notice::Finalized(object));
}

extern "C" fn worked() {
    state().notices.push(Notice::Worked);
}

extern "C" fn may_allocate() -> c_int {
    if !IS_REFUSING.load(Relaxed) {
        return 1;
    }
    let mut state = state();
    let is_refused = state.refusal.covers(state.requests);
    state.requests += 1;
    state.notices.extend(is_refused.then_some(Notice::Refused));
    (!is_refused).into()
}

unsafe extern "C" fn failed(what: *const c_char) {
    // SAFETY: the header asks for a string.
    let what = unsafe { CStr::from_ptr(what) }.to_string_lossy().into();
    state().notices.push(Notice::Failed(what));
}
