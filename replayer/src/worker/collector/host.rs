//! What a collector calls back.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, MutexGuard};

use lma_oracle::graph::Notice;
use lma_port::collector::{Host, RuntimeHost};
use lmatrace::ObjectId;
use lmatrace::graph::Refusal;

static NOTICES: Mutex<Vec<Notice>> = Mutex::new(Vec::new());

thread_local! {
    /// For this thread's current call, with the requests for memory that it has made.
    static REFUSAL: Cell<(Refusal, u64)> = const { Cell::new((Refusal::NONE, 0)) };
}

pub static HOST: Host = Host { freed, finalized, worked };

pub fn for_runtime(is_checked: bool) -> &'static RuntimeHost {
    Box::leak(Box::new(RuntimeHost { may_allocate, failed, is_checked: is_checked.into() }))
}

fn notices() -> MutexGuard<'static, Vec<Notice>> {
    NOTICES.lock().expect("a panic ends the worker")
}

pub fn take_notices() -> Vec<Notice> {
    std::mem::take(&mut notices())
}

pub fn refuse(refusal: Refusal) {
    REFUSAL.set((refusal, 0));
}

extern "C" fn freed(object: ObjectId) {
    notices().push(Notice::Freed(object));
}

extern "C" fn finalized(object: ObjectId) {
    notices().push(Notice::Finalized(object));
}

extern "C" fn worked() {
    notices().push(Notice::Worked);
}

extern "C" fn may_allocate() -> c_int {
    let (refusal, requests) = REFUSAL.get();
    REFUSAL.set((refusal, requests + 1));
    let is_refused = refusal.count > 0 && refusal.covers(requests);
    if is_refused {
        notices().push(Notice::Refused);
    }
    (!is_refused).into()
}

unsafe extern "C" fn failed(what: *const c_char) {
    // SAFETY: the header asks for a string.
    let what = unsafe { CStr::from_ptr(what) }.to_string_lossy().into();
    notices().push(Notice::Failed(what));
}
