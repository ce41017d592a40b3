//! Calls into a collector's table, and what the collector says back.
//!
//! Each [`Ref`] that is passed in came from the collector since its latest `allocate` or `collect`, and each slot is
//! one that the object has. The mutator and the validator see to that.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use lma_candidate::{Feature, Promises};
use lma_oracle::graph::{Answer, Collector, Data, LoggedCall, Notice, Ref, View};
use lma_port::collector::{self, NO_ROOT, RUNTIME_TABLE, Request, Runtime, TABLE};
use lma_sys::{Library, ticks};
use lmatrace::ObjectId;
use lmatrace::graph::{CLASS, Hold, Layout, Refusal, Slot, Way, Work};

use super::host;
use crate::protocol::message::{self, Report};
use crate::worker::{self, controlled::uninterrupted};

thread_local! {
    /// The number of this thread's latest call.
    static LATEST_CALL: Cell<u64> = const { Cell::new(0) };
    /// The number of the event that this thread is in, or was in last.
    pub static EVENT: Cell<u64> = const { Cell::new(0) };
    /// For each call of the current event that can fail.
    static REFUSAL: Cell<Refusal> = const { Cell::new(Refusal::NONE) };
    /// The way that this thread has set last.
    static WAY: Cell<Way> = const { Cell::new(0) };
}

pub type Tables = (&'static collector::Collector, &'static Runtime);

pub struct Port {
    gc: &'static collector::Collector,
    runtime: &'static Runtime,
    logs_calls: bool,
    /// The way that any thread has set last.
    way: AtomicU8,
    /// Only a build for the controlled scheduler has it. It says whether the collector has threads of its own.
    run_own_threads: Option<extern "C" fn() -> c_int>,
    calls: AtomicU64,
    /// Spent inside the collector.
    ticks: AtomicU64,
    opened: (Instant, u64),
    busy_nanos: AtomicU64,
}

/// An argument as the table takes it, and as a reproducer spells it.
trait Argument<Raw> {
    fn raw(self) -> Raw;
    fn text(self) -> String;
}

impl Argument<collector::Ref> for Ref {
    fn raw(self) -> collector::Ref {
        collector::Ref(NonNull::with_exposed_provenance(self.address))
    }

    fn text(self) -> String {
        format!("use({self})")
    }
}

impl Argument<Option<collector::Ref>> for Option<Ref> {
    fn raw(self) -> Option<collector::Ref> {
        self.map(Ref::raw)
    }

    fn text(self) -> String {
        self.map_or("NULL".into(), Ref::text)
    }
}

impl<N: Into<i64>> Argument<N> for (N,) {
    fn raw(self) -> N {
        self.0
    }

    fn text(self) -> String {
        self.0.into().to_string()
    }
}

/// Whether a call leaves the heap as it is, and what it gives.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Changes,
    /// It changes the heap, and gives a status.
    Answers,
    Gives,
    OnlyGives,
    Views,
}

/// Logs and times a call of a function that `open` has found to be there.
macro_rules! call {
    ($port:ident, $effect:ident, $function:ident($($argument:expr),*)) => {
        call!($port, $effect, gc.$function($($argument),*))
    };
    ($port:ident, $effect:ident, $table:ident.$function:ident($($argument:expr),*)) => {{
        let name = concat!(stringify!($table), "->", stringify!($function));
        let text = || format!("{name}({})", <[String]>::join(&[$($argument.text()),*], ", "));
        let function = $port.$table.$function.expect("the contract admits the event");
        // SAFETY: see the top of the file.
        $port.timed(Effect::$effect, text, || unsafe { function($($argument.raw()),*) })
    }};
}

/// Checks that the tables have what the collector promises, and opens it.
pub fn open((table, runtime): Tables, promises: &Promises, is_checked: bool) -> Result<Tables, String> {
    let lacks = |feature| !promises.has(feature);
    let functions = [
        ("open", table.open.is_some()),
        ("allocate", table.allocate.is_some()),
        ("collect", table.collect.is_some()),
        ("get_root", table.get_root.is_some()),
        ("set_root", table.set_root.is_some()),
        ("load", table.load.is_some()),
        ("store", table.store.is_some()),
        ("view", table.view.is_some()),
        ("copy", table.copy.is_some() || lacks(Feature::BulkCopy)),
        ("find", table.find.is_some() || lacks(Feature::Handles)),
        ("set_weak", table.set_weak.is_some() || lacks(Feature::WeakModes)),
        ("set_finalizer", table.set_finalizer.is_some() || lacks(Feature::Finalizers)),
    ];
    let runtime_functions = [
        ("open", runtime.open.is_some() || lacks(Feature::Pressure)),
        ("set_way", runtime.set_way.is_some() || lacks(Feature::Ways)),
        ("tune", runtime.tune.is_some() || lacks(Feature::Tuning)),
        (
            "retain",
            runtime.retain.is_some()
                || runtime.release.is_none()
                    && [Feature::Counted, Feature::Concurrent, Feature::Overlapping].into_iter().all(lacks),
        ),
        ("release", runtime.release.is_some() || runtime.retain.is_none()),
    ];
    for (table, functions) in [(TABLE, &functions[..]), (RUNTIME_TABLE, &runtime_functions)] {
        if let Some((name, _)) = functions.iter().find(|function| !function.1) {
            return Err(format!("{table} needs the function {name}"));
        }
    }
    // SAFETY: nothing has been called yet.
    runtime.open.inspect(|open| unsafe { open(host::for_runtime(is_checked)) });
    // SAFETY: only the runtime has been opened.
    match table.open.map_or(lma_port::EINVAL, |open| unsafe { open(&host::HOST) }) {
        lma_port::OK => Ok((table, runtime)),
        status => Err(format!("the collector does not open: {}", std::io::Error::from_raw_os_error(status))),
    }
}

impl Port {
    /// The tables are from [`open`].
    pub fn new((gc, runtime): Tables, library: &mut Library, logs_calls: bool) -> Self {
        // SAFETY: this is its type in runtime/schedule/own_threads.c.
        let run_own_threads = unsafe { library.symbol("lma_schedule_run_own_threads") };
        let ([calls, spent, busy_nanos], opened) = (Default::default(), (Instant::now(), ticks()));
        Self { gc, runtime, logs_calls, way: 0.into(), run_own_threads, calls, ticks: spent, opened, busy_nanos }
    }

    /// Whether each thread has its own way and its own retained references.
    pub fn keeps_threads_apart(&self) -> bool {
        self.gc.capabilities & collector::OVERLAPPING != 0
    }

    pub fn ticks(&self) -> u64 {
        self.ticks.load(Relaxed)
    }

    /// The time spent inside the collector. It never decreases, although the rate of the ticks is measured anew each
    /// time.
    pub fn busy(&self) -> Duration {
        let share = self.ticks() as f64 / ticks().saturating_sub(self.opened.1).max(1) as f64;
        let nanos = self.opened.0.elapsed().mul_f64(share).as_nanos() as u64;
        Duration::from_nanos(self.busy_nanos.fetch_max(nanos, Relaxed).max(nanos))
    }

    /// Reports a call before it is made, since it may never return.
    #[inline]
    fn log(&self, effect: Effect, text: impl FnOnce() -> String) {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static THREAD: u32 = THREADS.fetch_add(1, Relaxed));
        LATEST_CALL.set(self.calls.fetch_add(1, Relaxed) + 1);
        if self.logs_calls {
            let letter = match effect {
                Effect::Changes => None,
                Effect::Answers => Some('s'),
                Effect::Gives | Effect::OnlyGives => Some('r'),
                Effect::Views => Some('v'),
            };
            let result = letter.map(|letter| format!("{letter}{}", self.calls()));
            let only_reads = matches!(effect, Effect::OnlyGives | Effect::Views);
            let call = LoggedCall {
                thread: THREAD.with(|number| *number),
                event: EVENT.get(),
                result,
                text: text(),
                only_reads,
            };
            message::send(worker::SOCKET, &Report::Calling(call)).ok();
        }
    }

    #[inline]
    fn timed<T>(&self, effect: Effect, text: impl FnOnce() -> String, call: impl FnOnce() -> T) -> T {
        self.log(effect, text);
        let start = ticks();
        let result = if effect == Effect::OnlyGives { uninterrupted(call) } else { call() };
        // The time matters only in a replay whose threads take turns, so this needs no locked instruction.
        self.ticks.store(self.ticks() + ticks().saturating_sub(start), Relaxed);
        result
    }

    /// Makes a call under the event's refusal. A reproducer goes on only if the `outcome`, an expression, is the same.
    fn refusing<T>(&self, call: impl FnOnce() -> T, outcome: impl FnOnce(&T) -> String) -> T {
        let refusal @ Refusal { skip, count, every } = REFUSAL.get();
        if count == 0 {
            return call();
        }
        self.log(Effect::Changes, || format!("refuse({skip}, {count}, {every})"));
        host::refuse(refusal);
        let result = call();
        host::refuse(Refusal::NONE);
        let outcome = outcome(&result);
        self.log(Effect::Changes, || format!("go_on_if({outcome})"));
        result
    }

    fn answer(&self, call: impl FnOnce() -> c_int) -> Answer {
        match self.refusing(call, |status| format!("s{} == {status}", self.calls())) {
            lma_port::OK => Answer::Done,
            lma_port::ENOMEM => Answer::OutOfMemory,
            _ => Answer::Declined,
        }
    }

    fn numbered(&self, found: Option<collector::Ref>) -> Option<Ref> {
        found.map(|found| Ref { address: found.0.expose_provenance(), call: self.calls() })
    }

    /// Unlike the mutator's `collect`, it is never refused memory.
    pub fn work(&self, work: Work, steps: u32) {
        let text = || format!("gc->collect(LMA_{}, {steps})", work.to_string().to_uppercase());
        // SAFETY: see the top of the file.
        self.timed(Effect::Changes, text, || self.gc.collect.map(|collect| unsafe { collect(work as c_int, steps) }));
        if self.run_own_threads.is_some_and(|run| run() != 0) {
            self.log(Effect::Changes, || LoggedCall::OWN_THREADS.into());
        }
    }

    pub fn attach(&self) {
        self.gc.attach.inspect(|_| call!(self, Changes, attach()));
    }

    pub fn detach(&self) {
        self.gc.detach.inspect(|_| call!(self, Changes, detach()));
    }
}

impl Collector for Port {
    fn prepare(&self, way: Way, refusal: Refusal) {
        REFUSAL.set(refusal);
        let latest = [self.way.load(Relaxed), WAY.replace(way)][usize::from(self.keeps_threads_apart())];
        if self.runtime.set_way.is_some() && latest != way {
            self.way.store(way, Relaxed);
            call!(self, Changes, runtime.set_way((way,)));
        }
    }

    fn tune(&self, parameter: u8, value: u8) {
        call!(self, Changes, runtime.tune((parameter,), (value,)))
    }

    fn retain(&self, object: Ref) {
        self.runtime.retain.inspect(|_| call!(self, Changes, runtime.retain(object)));
    }

    fn release(&self, object: Ref) {
        call!(self, Changes, runtime.release(object))
    }

    fn needs_release(&self) -> bool {
        self.runtime.release.is_some()
    }

    fn allocate(&self, id: ObjectId, layout: Layout, data: &[u8], root: Option<u32>) -> Option<Ref> {
        let Layout { slots, size, hold, form, .. } = layout;
        assert_eq!(data.len(), size as usize);
        let request =
            Request { id, data: data.as_ptr(), size, root: root.unwrap_or(NO_ROOT), slots, hold: hold as u8, form };
        let root = || root.map_or("LMA_NO_ROOT".into(), |root| root.to_string());
        let text =
            || format!("allocate({id}, {slots}, {size}, LMA_{}, {form}, {})", hold.to_string().to_uppercase(), root());
        // SAFETY: see the top of the file.
        let call = || self.numbered(self.timed(Effect::Gives, text, || unsafe { self.gc.allocate?(&request) }));
        self.refusing(call, |found| format!("r{} {} NULL", self.calls(), if found.is_some() { "!=" } else { "==" }))
    }

    fn collect(&self, work: Work, steps: u32) {
        self.refusing(|| self.work(work, steps), |()| "1".into());
    }

    fn root(&self, root: u32) -> Option<Ref> {
        self.numbered(call!(self, OnlyGives, get_root((root,))))
    }

    fn set_root(&self, root: u32, target: Option<Ref>) {
        call!(self, Changes, set_root((root,), target))
    }

    fn load(&self, object: Ref, slot: Slot) -> Option<Ref> {
        self.numbered(call!(self, Gives, load(object, (slot,))))
    }

    fn peek(&self, object: Ref, slot: Slot) -> Option<Ref> {
        self.numbered(match self.gc.peek {
            Some(_) => call!(self, OnlyGives, peek(object, (slot,))),
            None => call!(self, OnlyGives, load(object, (slot,))),
        })
    }

    fn find(&self, object: ObjectId) -> Option<Ref> {
        // SAFETY: see the top of the file.
        self.numbered(self.timed(Effect::Gives, || format!("gc->find({object})"), || unsafe { self.gc.find?(object) }))
    }

    /// This call is not timed, since a real mutator would not make it.
    fn view(&self, object: Ref) -> View {
        self.log(Effect::Views, || format!("view({})", object.text()));
        let mut view = collector::View { id: 0, address: std::ptr::null(), data: std::ptr::null_mut() };
        // SAFETY: see the top of the file.
        uninterrupted(|| unsafe { self.gc.view.expect("open has found it")(object.raw(), &mut view) });
        View {
            id: view.id,
            address: view.address.addr(),
            data: Data(view.data.expose_provenance()),
            call: self.calls(),
        }
    }

    fn store(&self, object: Ref, slot: Slot, target: Option<Ref>, is_first: bool) -> Answer {
        self.answer(|| match self.gc.initialise.filter(|_| is_first) {
            Some(_) => call!(self, Answers, initialise(object, (slot,), target)),
            None => call!(self, Answers, store(object, (slot,), target)),
        })
    }

    fn copy(&self, object: Ref, slot: Slot, source: Ref, from: Slot, count: u16) -> Answer {
        self.answer(|| call!(self, Answers, copy(object, (slot,), source, (from,), (count,))))
    }

    fn pin(&self, object: Ref, is_pinned: bool) -> Answer {
        let call = || call!(self, Answers, pin(object, (c_int::from(is_pinned),)));
        self.gc.pin.map_or(Answer::Done, |_| self.answer(call))
    }

    fn set_weak(&self, object: Ref, is_weak: bool) -> Answer {
        self.answer(|| call!(self, Answers, set_weak(object, (c_int::from(is_weak),))))
    }

    fn set_finalizer(&self, object: Ref, root: Option<u32>) -> Answer {
        self.answer(|| call!(self, Answers, set_finalizer(object, (root.unwrap_or(NO_ROOT),))))
    }

    fn publish(&self, object: Ref) -> Answer {
        self.gc.publish.map_or(Answer::Done, |_| self.answer(|| call!(self, Answers, publish(object))))
    }

    fn write_address(&self, object: View, target: View) {
        self.log(Effect::Changes, || format!("write_address({object}, {target})"));
        // SAFETY: the validator has seen that the object has a word of data.
        unsafe { std::ptr::with_exposed_provenance_mut::<usize>(object.data.0).write_unaligned(target.address) }
    }

    fn take_notices(&self) -> Vec<Notice> {
        host::take_notices()
    }

    fn calls(&self) -> u64 {
        LATEST_CALL.get()
    }

    fn progress(&self) -> &AtomicU64 {
        &worker::shared().heartbeats
    }
}

// The trace's enums are passed to the port as numbers, so the two must agree.
const _: () = {
    use collector::*;
    assert!(matches!([Hold::Strong as u8, Hold::Weak as u8, Hold::Ephemeron as u8], [STRONG, WEAK, EPHEMERON]));
    assert!(matches!([Work::Start as c_int, Work::Mark as c_int, Work::Finish as c_int], [START, MARK, FINISH]));
    assert!(matches!([Work::Minor as c_int, Work::Full as c_int], [MINOR, FULL]));
};
const _: () = assert!(CLASS == collector::CLASS);
