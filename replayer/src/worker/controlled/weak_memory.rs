//! Lets a plain read see an older value where an atomic lacks the acquire or the release that would order it.
//!
//! Only that is modelled: the read must come after the write through a chain of atomics, and not through the orderings
//! that they declare. A race that no atomic is part of, such as an unlocked look at a counter, reads as usual. The old
//! value is a finding only if the allocator then breaks a rule. Wherever the model is unsure, it orders more than C11 does.

use foldhash::HashMap;
use lmatrace::{Point, ThreadId};

/// C11's `memory_order`, as the compiler passes it.
const RELAXED: u8 = 0;
const RELEASE: u8 = 3;

/// What the candidate is about to do at a point.
#[derive(Clone, Copy)]
pub struct Operation {
    pub kind: Point,
    pub address: usize,
    /// For a plain access its size, or 0 if that is not known. For an atomic, its order.
    pub detail: u8,
}

/// For each thread, the latest of its writes that have come before.
#[derive(Clone, Default)]
struct Clock(Vec<u32>);

impl Clock {
    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &theirs)| *own = theirs.max(*own));
    }

    fn has(&self, write: &Write) -> bool {
        self.0.get(write.thread).is_some_and(|&time| time >= write.time)
    }
}

#[derive(Clone, Default)]
struct Clocks {
    /// By the orderings that the atomics declare, and as if all were sequentially consistent.
    declared: Clock,
    strongest: Clock,
}

impl Clocks {
    fn join(&mut self, other: &Self) {
        self.declared.join(&other.declared);
        self.strongest.join(&other.strongest);
    }
}

#[derive(Default)]
struct Thread {
    clocks: Clocks,
    /// Its clock at its latest release fence, and what its next acquire fence will add.
    fenced: Clock,
    observed: Clock,
    /// The locks that its call has taken. The end of a `pthread_once` is not seen, so they count as released all along.
    locks: Vec<usize>,
    /// Whether its call reads old values.
    is_behind: bool,
    /// Names the latest barrier that it has passed.
    barrier: u32,
}

struct Write {
    thread: usize,
    time: u32,
    bytes: u8,
    old: u64,
    new: u64,
}

/// A word that holds an old value until the thread that reads it comes to its next point.
struct Swapped {
    address: usize,
    bytes: u8,
    old: u64,
    new: u64,
}

#[derive(Default)]
pub struct WeakMemory {
    indices: HashMap<ThreadId, usize>,
    threads: Vec<Thread>,
    /// What has been released through each atomic or lock, and at 0 through sequentially consistent fences.
    released: HashMap<usize, Clocks>,
    writes: HashMap<usize, Write>,
    /// The address of a write whose new value is not known yet.
    writing: Option<usize>,
    swapped: Option<Swapped>,
    time: u32,
}

/// # Safety
/// The bytes, at most eight, are readable.
unsafe fn read(address: usize, bytes: u8) -> u64 {
    let mut value = [0; 8];
    // SAFETY: the caller's promise.
    unsafe { value.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, bytes.into()) };
    u64::from_le_bytes(value)
}

/// # Safety
/// The bytes, at most eight, are writable.
unsafe fn write(address: usize, bytes: u8, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut u8).copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), bytes.into()) }
}

impl WeakMemory {
    /// Is called as an event begins, which the trace orders after a barrier and after the `sources`. A new thread comes
    /// after all others, since it may get the stack of one that has exited.
    pub fn begin(&mut self, thread: ThreadId, barrier: u32, sources: [Option<ThreadId>; 2]) {
        let is_new = !self.indices.contains_key(&thread);
        let me = *self.indices.entry(thread).or_insert(self.threads.len());
        self.threads.resize_with(self.indices.len(), Thread::default);
        let follows_all = std::mem::replace(&mut self.threads[me].barrier, barrier) != barrier || is_new;
        for (_, &source) in self.indices.iter().filter(|&(&other, _)| follows_all || sources.contains(&Some(other))) {
            let theirs = self.threads[source].clocks.clone();
            self.threads[me].clocks.join(&theirs);
        }
    }

    pub fn end(&mut self, thread: ThreadId) {
        self.finish_access();
        let thread = &mut self.threads[self.indices[&thread]];
        thread.is_behind = false;
        thread.locks.drain(..).for_each(|lock| self.released.entry(lock).or_default().join(&thread.clocks));
    }

    /// Is called last on a thread that exits. The C library clears its thread-local data unseen, and gives it to another.
    pub fn exit(&mut self) {
        self.finish_access();
        let modules = lma_sys::loaded_modules();
        self.writes.retain(|address, _| !modules.iter().any(|module| module.thread_locals.contains(address)));
    }

    /// Is called first at each point, before another thread can run. An unlock has happened by then.
    pub fn arrive(&mut self, thread: ThreadId, Operation { kind, address, .. }: Operation) {
        self.finish_access();
        if kind == Point::Unlocked {
            let thread = &mut self.threads[self.indices[&thread]];
            thread.locks.retain(|&lock| lock != address);
            self.released.entry(address).or_default().join(&thread.clocks);
        }
    }

    /// Is called when a thread has waited, and tries its lock again.
    pub fn wake(&mut self, thread: ThreadId) {
        let me = self.indices[&thread];
        self.threads[me].locks.clone().into_iter().for_each(|lock| self.acquire_lock(me, lock, true));
    }

    fn finish_access(&mut self) {
        if let Some((address, write)) = self.writing.take().and_then(|it| Some((it, self.writes.get_mut(&it)?))) {
            // SAFETY: as below.
            write.new = unsafe { read(address, write.bytes) };
        }
        if let Some(Swapped { address, bytes, old, new }) = self.swapped.take() {
            // SAFETY: the word was written at the previous point, and unmapping it would have passed one.
            unsafe {
                // Code without points, such as `memset`, may have written it since.
                if read(address, bytes) == old {
                    write(address, bytes, new);
                }
            }
        }
    }

    /// Whether this is a read that could see another value than the latest.
    pub fn may_be_stale(&self, thread: ThreadId, operation: Operation) -> bool {
        self.stale_value(self.indices[&thread], operation).is_some()
    }

    fn stale_value(&self, me: usize, Operation { kind, address, detail }: Operation) -> Option<Swapped> {
        let (clocks, write) = (&self.threads[me].clocks, self.writes.get(&address).filter(|_| kind == Point::Read)?);
        let is_missed = write.bytes == detail && clocks.strongest.has(write) && !clocks.declared.has(write);
        // SAFETY: the candidate has written these bytes, and has changed no mapping since.
        let is_latest = is_missed && unsafe { read(address, detail) } == write.new;
        (is_latest && write.new != write.old).then_some(Swapped {
            address,
            bytes: detail,
            old: write.old,
            new: write.new,
        })
    }

    /// From now on the thread's call reads old values where it may.
    pub fn fall_behind(&mut self, thread: ThreadId) {
        self.threads[self.indices[&thread]].is_behind = true;
    }

    /// Is called last at each point, when nothing can come between it and the operation.
    pub fn leave(&mut self, thread: ThreadId, operation @ Operation { kind, address, detail }: Operation) {
        let me = self.indices[&thread];
        match kind {
            Point::Read => self.read_plainly(me, operation),
            Point::Write => self.write_plainly(me, operation),
            Point::Load | Point::Store | Point::Atomic | Point::CompareAndSwap if address != 0 => {
                self.acquire_lock(me, address, false);
                self.use_atomic(me, operation);
            }
            Point::Atomic => self.fence(me, detail),
            // It maps, unmaps or purges memory, which the kernel orders.
            Point::Call if address == 0 => self.writes.clear(),
            Point::Call => {
                self.acquire_lock(me, address, true);
                self.threads[me].locks.push(address);
            }
            _ => {}
        }
    }

    fn read_plainly(&mut self, me: usize, operation: Operation) {
        if let Some(swapped) = self.stale_value(me, operation).filter(|_| self.threads[me].is_behind) {
            // SAFETY: as in `stale_value`.
            unsafe { write(swapped.address, swapped.bytes, swapped.old) };
            // A loop that waits for the new value gets it in its next round.
            self.writes.remove(&operation.address);
            self.swapped = Some(swapped);
        } else if let Some(write) =
            self.writes.get(&operation.address).filter(|it| !self.threads[me].clocks.declared.has(it))
        {
            // It has seen the write, and the word may be a volatile flag that hands over the earlier ones.
            let theirs = self.threads[write.thread].clocks.clone();
            self.threads[me].clocks.join(&theirs);
        } else if self.released.contains_key(&operation.address) {
            self.acquire_lock(me, operation.address, true);
        }
    }

    fn write_plainly(&mut self, me: usize, Operation { address, detail: bytes, .. }: Operation) {
        self.time += 1;
        let clocks = &mut self.threads[me].clocks;
        for Clock(times) in [&mut clocks.declared, &mut clocks.strongest] {
            times.resize(times.len().max(me + 1), 0);
            times[me] = self.time;
        }
        // A volatile store may release a lock that an atomic takes.
        self.released.get_mut(&address).into_iter().for_each(|word| word.join(clocks));
        let bytes = if bytes <= 8 { bytes } else { 0 };
        // SAFETY: the candidate is about to write these bytes. If it cannot, the fault is its own.
        let old = unsafe { read(address, bytes) };
        self.writes.insert(address, Write { thread: me, time: self.time, bytes, old, new: old });
        self.writing = Some(address);
    }

    fn acquire_lock(&mut self, me: usize, lock: usize, takes_released: bool) {
        let mut clocks = self.released.get(&lock).filter(|_| takes_released).cloned().unwrap_or_default();
        self.threads.iter().filter(|it| it.locks.contains(&lock)).for_each(|holder| clocks.join(&holder.clocks));
        self.threads[me].clocks.join(&clocks);
    }

    /// A compare-and-swap counts as having succeeded, and no store ends a release sequence.
    fn use_atomic(&mut self, me: usize, Operation { kind, address, detail: order }: Operation) {
        let (thread, word) = (&mut self.threads[me], self.released.entry(address).or_default());
        self.writes.remove(&address);
        if kind != Point::Store {
            thread.clocks.strongest.join(&word.strongest);
            if acquires(order) { &mut thread.clocks.declared } else { &mut thread.observed }.join(&word.declared);
        }
        if kind != Point::Load {
            word.strongest.join(&thread.clocks.strongest);
            word.declared.join(if order >= RELEASE { &thread.clocks.declared } else { &thread.fenced });
        }
    }

    fn fence(&mut self, me: usize, order: u8) {
        const SEQUENTIALLY_CONSISTENT: u8 = 5;
        let thread = &mut self.threads[me];
        if acquires(order) {
            thread.clocks.declared.join(&thread.observed);
        }
        if order >= SEQUENTIALLY_CONSISTENT {
            let fences = self.released.entry(0).or_default();
            thread.clocks.join(fences);
            fences.join(&thread.clocks);
        }
        if order >= RELEASE {
            thread.fenced.clone_from(&thread.clocks.declared);
        }
    }
}

fn acquires(order: u8) -> bool {
    order != RELAXED && order != RELEASE
}

#[cfg(test)]
mod tests {
    use Point::*;

    use super::*;

    const ACQUIRE: u8 = 2;
    const FLAG: usize = 8;

    /// One thread changes a word from 1 to 2 and then does `publish`. Another does `receive`, and reads the word.
    fn value_read(publish: &[(Point, usize, u8)], receive: &[(Point, usize, u8)]) -> u64 {
        let (mut memory, word) = (WeakMemory::default(), std::cell::Cell::new(1u64));
        let plain = |kind| [(kind, word.as_ptr().expose_provenance(), 8)];
        let pass = |memory: &mut WeakMemory, thread, points: &[(Point, usize, u8)]| {
            for &(kind, address, detail) in points {
                memory.arrive(thread, Operation { kind, address, detail });
                memory.leave(thread, Operation { kind, address, detail });
            }
        };
        [0, 1].into_iter().for_each(|thread| memory.begin(thread, 0, [None; 2]));
        pass(&mut memory, 0, &plain(Write));
        word.set(2);
        pass(&mut memory, 0, publish);
        memory.arrive(0, Operation { kind: Yield, address: 0, detail: 0 });
        memory.fall_behind(1);
        pass(&mut memory, 1, &[receive, &plain(Read)].concat());
        let seen = word.get();
        memory.end(1);
        assert_eq!(word.get(), 2);
        seen
    }

    #[test]
    fn a_read_is_stale_only_where_an_ordering_is_missing() {
        let (store, load, fence) =
            (|order| (Store, FLAG, order), |order| (Load, FLAG, order), |order| (Atomic, 0, order));
        assert_eq!(value_read(&[store(RELAXED)], &[load(ACQUIRE)]), 1);
        assert_eq!(value_read(&[store(RELEASE)], &[load(RELAXED)]), 1);
        assert_eq!(value_read(&[store(RELAXED), fence(RELEASE)], &[load(ACQUIRE)]), 1);
        assert_eq!(value_read(&[store(RELEASE)], &[load(ACQUIRE)]), 2);
        assert_eq!(value_read(&[fence(RELEASE), store(RELAXED)], &[load(RELAXED), fence(ACQUIRE)]), 2);
        // No atomic is involved, or a lock orders what a counter seems to.
        assert_eq!(value_read(&[], &[]), 2);
        assert_eq!(value_read(&[store(RELAXED), (Unlocked, 16, 0)], &[(Call, 16, 0), load(RELAXED)]), 2);
        assert_eq!(value_read(&[(Call, 16, 0), store(RELAXED)], &[(Call, 16, 0), load(RELAXED)]), 2);
    }
}
