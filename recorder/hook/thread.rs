//! Writes a thread's records to its ring. This is the hot path: no lock and no shared counter.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;

use crate::link::{Link, Ring};
use crate::process::{self, Mode};
use crate::protocol::{Kind, ModuleInfo, Slot};
use crate::sampler::Sampler;
use crate::text::Text;
use crate::unwind::{Readable, Stack, Unwinder};
use crate::{arch, sys};

/// How much a thread writes before it checks again how far the launcher has read, and wakes it if need be.
const MAX_BATCH_WORDS: u64 = 1 << 15;

/// What each thread has. It starts as all zeros.
struct Storage {
    thread: Thread,
    /// For a signal handler that makes calls in the middle of a record. It counts as another thread.
    handler: Thread,
}

const _: () = assert!(size_of::<Storage>() <= arch::THREAD_STORAGE_BYTES);

pub struct Thread {
    /// The process's mode when this thread last looked.
    mode: Cell<Mode>,
    /// `None` if no slot could be had.
    ring: Cell<Option<Ring>>,
    head: Cell<u64>,
    /// Records that start before this position fit without another look at the launcher.
    limit: Cell<u64>,
    /// The launcher's tick at the latest record that has a time.
    tick: Cell<u32>,
    sampler: Sampler,
    stack_pages: Cell<Readable>,
    /// Set while a record is written, when a signal handler must keep out of the ring.
    writing: Cell<bool>,
    pub caller: Cell<Caller>,
    /// The size and the alignment, or 0, that `Caller::OperatorNew` was asked for.
    pub new_request: Cell<[usize; 2]>,
    /// The serial number of the fork that this thread is making.
    pub fork: Cell<u64>,
}

/// Who makes the next call to an entry point.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Caller {
    Program,
    Allocator,
    OperatorNew,
}

#[inline(always)]
pub fn current() -> &'static Thread {
    &storage().thread
}

#[inline(always)]
fn storage() -> &'static Storage {
    // SAFETY: zeros are a valid `Storage`, which is not `Sync` and so stays with its thread.
    unsafe { &*arch::thread_storage().cast() }
}

impl Thread {
    /// Returns whether the record was written. One copy serves all entry points, which keeps the hook small.
    #[inline(never)]
    pub fn record<const N: usize>(&self, kind: Kind, value: u64, arguments: [usize; N]) -> bool {
        let header = (kind as u64) << Kind::SHIFT | value & Kind::VALUE_MASK;
        // The usual case calls no function, so that it has no registers to save.
        let is_written = !self.writing.get()
            && self.exclusively(
                #[inline(always)]
                || {
                    let is_timed = self.mode.get().is_timed();
                    let Some(ring) = self.ready_ring() else { return false };
                    (is_timed || ring.link().tick() == self.tick.get())
                        && self.skips_site(header, &arguments)
                        && self.append_with(ring, header, is_timed, None, &arguments)
                },
            );
        is_written || self.record_unusual(header, arguments)
    }

    #[inline(never)]
    fn record_unusual<const N: usize>(&self, header: u64, arguments: [usize; N]) -> bool {
        if self.writing.get() {
            return self.record_in_handler(header, &arguments);
        }
        if self.mode.get() == Mode::OFF && process::mode() == Mode::OFF {
            return false;
        }
        self.exclusively(|| match self.ready_ring() {
            Some(ring) => self.write(ring, header, &arguments),
            None => self.prepare_and_write(header, &arguments),
        })
    }

    /// The ring, if a record can be written to it without another look at the launcher.
    #[inline(always)]
    fn ready_ring(&self) -> Option<Ring> {
        if self.mode.get() == process::mode() && self.head.get() < self.limit.get() { self.ring.get() } else { None }
    }

    #[cold]
    #[inline(never)]
    fn record_in_handler(&self, header: u64, arguments: &[usize]) -> bool {
        // If the signal came while the thread was claiming its slot, the handler cannot claim one, and the call is
        // reported as lost.
        let writer = if self.has_slot() { &storage().handler } else { self };
        writer.exclusively(|| writer.prepare_and_write(header, arguments))
    }

    #[cold]
    #[inline(never)]
    fn prepare_and_write(&self, header: u64, arguments: &[usize]) -> bool {
        self.prepare() && self.ring.get().is_some_and(|ring| self.write(ring, header, arguments))
    }

    fn write(&self, ring: Ring, header: u64, arguments: &[usize]) -> bool {
        if self.skips_site(header, arguments) {
            self.append(ring, header, None, arguments)
        } else {
            self.write_with_site(header, arguments)
        }
    }

    /// The arguments of a call, if it has any, start with a size.
    #[inline(always)]
    fn skips_site(&self, header: u64, arguments: &[usize]) -> bool {
        let bytes = match *arguments {
            [] => return true,
            [size, count] if Kind::code_of_header(header) == Kind::Calloc as u8 => size.saturating_mul(count),
            [size, ..] => size,
        };
        self.sampler.skips(bytes as u64)
    }

    fn append(&self, ring: Ring, header: u64, stack: Option<u64>, arguments: &[usize]) -> bool {
        self.append_with(ring, header, self.mode.get().is_timed() || self.takes_tick(ring.link()), stack, arguments)
    }

    #[inline(always)]
    fn append_with(
        &self,
        ring: Ring,
        mut header: u64,
        is_timed: bool,
        stack: Option<u64>,
        arguments: &[usize],
    ) -> bool {
        let start = self.head.get();
        let mut head = start + 1;
        if is_timed {
            header |= Kind::TIMED;
            ring.write(head, ring.link().now());
            head += 1;
        }
        if let Some(hash) = stack {
            header |= Kind::SITED;
            ring.write(head, hash);
            head += 1;
        }
        ring.write(start, header);
        for &argument in arguments {
            ring.write(head, argument as u64);
            head += 1;
        }
        self.publish(ring, head);
        true
    }

    #[inline(always)]
    fn takes_tick(&self, link: Link) -> bool {
        let tick = link.tick();
        if tick == self.tick.get() {
            return false;
        }
        self.tick.set(tick);
        link.ask_for_tick();
        true
    }

    #[inline(always)]
    fn publish(&self, ring: Ring, head: u64) {
        ring.prefetch_after(head);
        self.head.set(head);
        ring.header.head.0.store(head, Release);
    }

    /// The stack is walked straight into the free part of the ring, and stays there only if it is a new one.
    #[inline(never)]
    fn write_with_site(&self, header: u64, arguments: &[usize]) -> bool {
        /// The header, the time and the depth.
        const STACK_HEAD: u64 = 3;
        self.sampler.draw();
        loop {
            if self.head.get() + STACK_HEAD + Kind::MAX_DEPTH >= self.limit.get() && !self.prepare() {
                return false;
            }
            let Some(ring) = self.ring.get() else { return false };
            let Some(unwinder) = Unwinder::of(ring.link()) else { return self.append(ring, header, None, arguments) };
            let (start, frames) = (self.head.get(), self.head.get() + STACK_HEAD);
            let max_depth = Kind::MAX_DEPTH.min(self.limit.get() - frames);
            let put = |depth, frame| ring.write(frames + depth, frame);
            let Stack { depth, hash } = match unwinder.walk(&self.stack_pages, max_depth, self.mode.get().image(), put)
            {
                Ok(stack) => stack,
                Err(address) if self.ask_for_module(ring, unwinder, address) => continue,
                Err(_) => return false,
            };
            let hash = hash & Kind::VALUE_MASK;
            if unwinder.sent(hash).load(Acquire) != hash {
                (frames..frames + depth).for_each(|frame| ring.write(frame, unwinder.locate(ring.read(frame))));
                ring.write(start, Kind::TIMED | (Kind::Stack as u64) << Kind::SHIFT | hash);
                ring.write(start + 1, ring.link().now());
                ring.write(start + 2, depth);
                self.publish(ring, frames + depth);
                // Another thread that sees this takes a later time, so the launcher reads the stack first.
                unwinder.sent(hash).store(hash, Release);
            }
            return self.append(ring, header, Some(hash), arguments);
        }
    }

    /// Has the launcher read the module at `address` now.
    pub fn introduce_module(&self, unwinder: &Unwinder, address: usize) {
        self.exclusively(|| {
            self.prepare() && self.ring.get().is_some_and(|ring| self.ask_for_module(ring, unwinder, address))
        });
    }

    #[cold]
    fn ask_for_module(&self, ring: Ring, unwinder: &Unwinder, address: usize) -> bool {
        self.append(ring, (Kind::Module as u64) << Kind::SHIFT | address as u64, None, &[]);
        let is_answered = ring.link().wait_until_read(ring, self.head.get());
        if is_answered {
            // SAFETY: the launcher wrote the answer before it released the record, and any bytes are valid for it.
            unwinder.add(ring.link(), unsafe { ring.header.path.get().cast::<ModuleInfo>().read_unaligned() });
        }
        is_answered
    }

    /// Makes this thread and its image known to the launcher. Returns whether it is being recorded.
    pub fn join(&self) -> bool {
        self.exclusively(|| self.prepare())
    }

    /// Tells the launcher of a program that is about to start, and returns whether it can take the hook.
    pub fn ask_to_preload(&self, launch_id: u64, write_path: impl FnOnce(&mut Text)) -> bool {
        let (Some(link), Some(ring)) = (Link::get(), self.ring.get()) else { return false };
        // SAFETY: the launcher reads the path only while this thread waits for it below.
        let mut path = Text::new(unsafe { &mut *ring.header.path.get() });
        write_path(&mut path);
        path.finish();
        self.record(Kind::Launch, launch_id, [])
            && self.ring.get().is_some_and(|now| core::ptr::eq(now.header, ring.header))
            && link.wait_until_read(ring, self.head.get())
            && ring.header.may_preload.load(Acquire) == 1
    }

    /// Joins the recording, and waits while the launcher looks for allocators in the code that the process has loaded.
    /// Given the path of the only `library` that is new, it looks at just that.
    pub fn show_modules(&self, library: Option<&[u8]>) {
        let is_named = library.filter(|_| self.join()).zip(self.ring.get()).is_some_and(|(library, ring)| {
            // SAFETY: the launcher reads the path only while this thread waits for it below.
            !Text::new(unsafe { &mut *ring.header.path.get() }).push(library).finish().is_empty()
        });
        if self.record(Kind::Loaded, is_named.into(), [])
            && let (Some(link), Some(ring)) = (Link::get(), self.ring.get())
        {
            link.wait_until_read(ring, self.head.get());
        }
    }

    pub fn announce_exit(&self) {
        if self.has_slot()
            && self.record(Kind::Exit, 0, [])
            && let Some(ring) = self.ring.get()
        {
            ring.link().wait_briefly(ring, self.head.get());
        }
    }

    /// A libpthread that is loaded late replaces the robust list of `take_slot`, but brings robust mutexes.
    pub fn renew_lock(&self) {
        if let Some(Ring { slot, .. }) = self.ring.get().filter(|_| self.has_slot())
            && slot.thread.futex.load(Relaxed) != 0
            && !sys::has_own_robust_list()
            // SAFETY: the slot is this thread's, and its mutex is unused so far.
            && unsafe { slot.thread.hold() }
        {
            slot.thread.futex.store(0, Release);
        }
    }

    fn has_slot(&self) -> bool {
        self.ring.get().is_some() && self.mode.get().image() == process::mode().image()
    }

    #[inline(always)]
    fn exclusively(&self, body: impl FnOnce() -> bool) -> bool {
        if self.writing.replace(true) {
            process::report_loss();
            return false;
        }
        compiler_fence(SeqCst);
        let done = body();
        compiler_fence(SeqCst);
        self.writing.set(false);
        done
    }

    /// Catches up with the process's mode, and makes room for a record.
    #[cold]
    #[inline(never)]
    fn prepare(&self) -> bool {
        loop {
            self.limit.set(0);
            let joined = process::join(self.fork.get());
            let mode = joined.map_or(Mode::OFF, |(_, mode)| mode);
            if self.mode.get().image() != mode.image() {
                self.ring.take().into_iter().for_each(Ring::leave);
                self.head.set(0);
                self.ring.set(joined.and_then(|(link, _)| take_slot(link)));
                if let Some((link, _)) = joined {
                    self.sampler.start(link.sample_bytes(), link.now() ^ (&raw const *self as u64).rotate_left(24));
                }
            }
            self.mode.set(mode);
            let Some((link, _)) = joined else { return false };
            let has_room = self.ring.get().is_some_and(|ring| self.make_room(link, ring));
            // The mode is read again, since a second thread or even another recording may have started during the wait.
            let latest = process::mode();
            if latest.image() == mode.image() {
                self.mode.set(latest);
                return has_room;
            }
        }
    }

    fn make_room(&self, link: Link, ring: Ring) -> bool {
        let (head, capacity) = (self.head.get(), ring.mask + 1);
        let batch = batch_words(ring);
        let unread = head - ring.header.tail.0.load(Acquire).min(head);
        if unread >= batch / 2 {
            link.wake_launcher();
        }
        if unread + batch > capacity && !link.wait_until_read(ring, head + batch - capacity) {
            return false;
        }
        self.limit.set(head + batch - Kind::MAX_RECORD_WORDS);
        // On a busy machine a tick can be late, so each batch starts with a time too.
        self.tick.set(link.tick().wrapping_sub(1));
        true
    }
}

fn batch_words(ring: Ring) -> u64 {
    MAX_BATCH_WORDS.min((ring.mask + 1) / 4)
}

fn take_slot(link: Link) -> Option<Ring> {
    let is_first = process::add_thread();
    let Some(ring @ Ring { slot, .. }) = link.claim_slot() else {
        process::report_loss();
        return None;
    };
    // SAFETY: the slot is this thread's alone until it is ready, and stays mapped for good.
    unsafe {
        // After a fork that glibc did not make, the kernel has no list and glibc has the wrong thread id.
        let has_mutex = (!is_first || sys::robust_list() != Some(0)) && slot.thread.hold();
        if has_mutex {
            slot.thread.futex.store(0, Release);
        } else if is_first || sys::has_own_robust_list() {
            slot.thread.futex.store(sys::thread_id(), Relaxed);
            sys::add_robust_futex(&slot.thread, is_first);
        } else {
            process::report_loss();
            return None;
        }
        ring.header.image.get().write(process::info());
    }
    ring.header.head.0.store(0, Relaxed);
    ring.header.tail.0.store(0, Relaxed);
    slot.state.store(Slot::READY, SeqCst);
    Some(ring)
}
