//! One process image: merges its threads' records by time and turns them into events.

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};

use lmatrace::addresses::{AddressSpace, BATCH_CALLS, Fork, MissingFree, PlainCall, Resizing, Verb};
use lmatrace::{Entry, GapCause, Mark, Misuse, Name, Op, ProcessId, Resident, ThreadId};

use crate::inspect::Obstacle;
use crate::launches::Launches;
use crate::memory::before_zero;
use crate::note::Note;
use crate::observed::Observed;
use crate::protocol::{ImageInfo, Kind};
use crate::ring::{Record, Ring, SitesByHash};
use crate::sink::Sink;
use crate::sites::Sites;
use crate::timeline::{Cursor, Timeline};

/// What all images use during one round of reading.
pub struct Round<'a> {
    /// Records from this time on wait for the next round.
    pub now: u64,
    pub timeline: &'a Timeline<'a>,
    pub launches: &'a mut Launches,
    pub sites: &'a mut Sites,
}

pub struct Thread {
    pub slot: usize,
    pub ring: Ring,
    /// It is checked before the ring is refreshed, so the ring then holds the thread's last record.
    pub has_ended: bool,
    /// Its id in the trace, which it gets with its first record.
    id: Option<ThreadId>,
    /// The reallocs that have begun and not ended. There are several only if a signal handler interrupted one. `None`
    /// stands for a realloc of an unknown block.
    resizes: Vec<Option<Resizing>>,
}

impl Thread {
    pub fn new(slot: usize, ring: Ring) -> Self {
        Self { slot, ring, has_ended: false, id: None, resizes: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.has_ended && self.ring.is_empty()
    }
}

pub struct Image {
    pub process: ProcessId,
    name: Name,
    space: AddressSpace,
    observed: Observed,
    cursor: Cursor,
    /// The latest sample that was written, and one that is written after this round's events.
    resident: Option<Resident>,
    pub sample: Option<Resident>,
    sites: SitesByHash,
    /// Calls that have been read and not yet turned into events. There are none between rounds.
    batch: Box<[PlainCall; BATCH_CALLS]>,
    batched: usize,
    /// No call can have been missed, so one that makes no sense is the program's fault.
    pub sees_every_call: bool,
    /// Set if it has blocks from before the recording. Each thread may have been inside one call at the attachment,
    /// which can still return a block unseen: these are the calls that may yet turn up.
    pub calls_in_flight: Option<u16>,
    /// Set once inconsistent calls have been reported, so that later ones add no further gap.
    has_reported: bool,
}

impl Image {
    pub fn begin(
        parent: Option<ProcessId>,
        info: &ImageInfo,
        origin: Option<Fork>,
        sees_every_call: bool,
        timeline: &Timeline,
        sink: &mut Sink,
    ) -> Self {
        let (name, mut cursor) = (Name::new(before_zero(&info.name)), Cursor::default());
        let process = sink.begin_process(parent, name, timeline.advance(&mut cursor, info.started));
        let (space, batch) = (AddressSpace::new(process, origin), Box::new([PlainCall::default(); _]));
        let (observed, resident, sites) = (Observed::new(info.pid), None, SitesByHash::default());
        Self {
            process,
            name,
            space,
            observed,
            cursor,
            resident,
            sample: None,
            sites,
            batch,
            batched: 0,
            sees_every_call,
            calls_in_flight: None,
            has_reported: false,
        }
    }

    /// Turns the threads' records from before the round into events.
    ///
    /// A record that is not visible yet can have an earlier time, but then none of these depends on it.
    pub fn read(&mut self, threads: &mut [Thread], round: &mut Round, sink: &mut Sink) {
        let latest = round.now.saturating_sub(1);
        let due = |index: usize, thread: &Thread| {
            thread.ring.next_time().filter(|&time| time <= latest).map(|time| Reverse((time, index)))
        };
        let mut queue: BinaryHeap<_> = threads.iter().enumerate().filter_map(|(index, it)| due(index, it)).collect();
        let mut next = queue.pop();
        while let Some(Reverse((time, index))) = next {
            round.timeline.memory.advance_heartbeat();
            self.advance_to(time, round.timeline, sink);
            let thread = &mut threads[index];
            let others = queue.peek().map_or(latest, |&Reverse((time, _))| time);
            self.read_thread(thread, others.min(self.cursor.valid_until - 1), round, sink);
            next = match (due(index, thread), queue.peek_mut()) {
                (Some(later), Some(mut earliest)) if later < *earliest => {
                    Some(std::mem::replace(&mut *earliest, later))
                }
                (None, Some(earliest)) => Some(PeekMut::pop(earliest)),
                (later, _) => later,
            };
        }
        self.take_batch(sink);
        for thread in threads {
            thread.ring.release();
            if thread.is_done() && thread.id.is_some() {
                self.advance_to(round.now, round.timeline, sink);
            }
            self.detach_if_done(thread, sink);
        }
        if let Some(resident) = self.sample.take() {
            self.advance_to(round.now, round.timeline, sink);
            self.resident = Some(resident);
            sink.mark(&Mark::Resident { process: self.process, resident });
        }
    }

    pub fn sample_resident(&self, timeline: &Timeline) -> Option<Resident> {
        self.observed.resident(timeline.memory).filter(|&resident| Some(resident) != self.resident)
    }

    /// Writes a time mark if one is due. No event is held back past it.
    #[inline(always)]
    fn advance_to(&mut self, time: u64, timeline: &Timeline, sink: &mut Sink) {
        if time >= self.cursor.valid_until
            && let Some(ns) = timeline.advance(&mut self.cursor, time)
        {
            self.take_batch(sink);
            self.flush(sink);
            sink.mark(&Mark::Time { process: self.process, ns });
        }
    }

    pub fn fork(&mut self, sink: &mut Sink) -> Fork {
        self.space.fork(sink)
    }

    pub fn flush(&mut self, sink: &mut Sink) {
        self.space.flush(sink);
    }

    pub fn end(mut self, timeline: &Timeline, sink: &mut Sink) {
        self.advance_to(timeline.tick(), timeline, sink);
        self.flush(sink);
        sink.push_process_wide(self.process, Op::End);
    }

    #[inline(always)]
    fn read_thread(&mut self, thread: &mut Thread, latest: u64, round: &mut Round, sink: &mut Sink) {
        let id = *thread.id.get_or_insert_with(|| self.space.attach(sink));
        loop {
            self.batched += thread.ring.take_plain_calls(id, latest, &self.sites, &mut self.batch[self.batched..]);
            thread.ring.release_periodically();
            if self.batched == BATCH_CALLS {
                self.take_batch(sink);
            } else if let Some(record) = thread.ring.take(latest, &self.sites) {
                self.take_batch(sink);
                self.read_other(thread, id, record, round, sink);
            } else {
                return self.detach_if_done(thread, sink);
            }
        }
    }

    #[inline(never)]
    fn take_batch(&mut self, sink: &mut Sink) {
        let end @ 1.. = std::mem::take(&mut self.batched) else { return };
        // The fast path stops at the first unusual call. More tend to follow, so the rest are handled one by one.
        for index in self.space.take_batch(&self.batch[..end], sink)..end {
            let PlainCall { thread, verb, address, size, site } = self.batch[index];
            self.space.set_site(site);
            let plain = |via| Op::Alloc { object: 0, size, align: 0, via, failed: address == 0 };
            match verb {
                Verb::Free => self.free(thread, address, sink),
                Verb::Malloc => self.create(thread, plain(Entry::Malloc), address, sink),
                Verb::New => self.create(thread, plain(Entry::New), address, sink),
            }
        }
    }

    #[inline(never)]
    fn read_other(&mut self, thread: &mut Thread, id: ThreadId, record: Record, round: &mut Round, sink: &mut Sink) {
        let Record { kind, value, arguments: [size, second], site } = record;
        let Round { timeline, launches, sites, .. } = round;
        self.space.set_site(site);
        let (object, failed) = (0, value == 0);
        let plain = |via| Op::Alloc { object, size, align: 0, via, failed };
        let aligned = |via| {
            // memalign accepts any alignment, and rounds it up.
            let align = if failed || second == 0 { second } else { second.checked_next_power_of_two().unwrap_or(0) };
            Op::Alloc { object, size, align, via, failed }
        };
        let from_null = Op::Realloc { object, size, from_null: true, failed };
        let creation = match kind {
            Kind::Malloc => plain(Entry::Malloc),
            Kind::New => plain(Entry::New),
            Kind::AlignedAlloc => aligned(Entry::AlignedAlloc),
            Kind::PosixMemalign => aligned(Entry::PosixMemalign),
            Kind::Memalign => aligned(Entry::Memalign),
            Kind::AlignedNew => aligned(Entry::New),
            Kind::Calloc => Op::Calloc { object, count: second, size, failed },
            Kind::ReallocNull => from_null,
            Kind::ResizeBegin => {
                let resizing = self.use_block(id, value, sink, |space, sink| space.begin_resize(id, value, sink));
                return thread.resizes.push(resizing);
            }
            Kind::ResizeEnd => match thread.resizes.pop().flatten() {
                Some(resizing) => {
                    let placed = self.space.end_resize(id, resizing, value, size, sink);
                    return placed.unwrap_or_else(|MissingFree(_)| self.report_unseen_calls(sink));
                }
                None if failed => return,
                // The old block is unknown, but the program will use the new one, so that is recorded as an allocation.
                None => from_null,
            },
            Kind::Internal => return self.space.note_internal(value),
            Kind::ForkBegin => return launches.begin_fork(value, self.process, self.fork(sink)),
            Kind::ForkEnd => return launches.end_fork(value),
            Kind::Launch => {
                self.flush(sink);
                let obstacle = launches.expect(value, Some(self.process), &thread.ring.path());
                return thread.ring.answer_launch(obstacle.is_none_or(Obstacle::tolerates_hook));
            }
            Kind::Loaded => {
                let pid = self.observed.pid(timeline.memory).filter(|_| !self.has_reported);
                let library = (value == 1).then(|| thread.ring.path());
                let inspect = |pid| launches.inspector.has_unseen_allocator(pid, library);
                if pid.is_some_and(|pid| timeline.while_busy(|| inspect(pid))) {
                    self.sees_every_call = false;
                    self.report_bypass(sink);
                }
                return thread.ring.release();
            }
            // A process that was too brief for any other sample is not worth the time.
            Kind::Exit if self.resident.is_none() => return,
            Kind::Exit => {
                let is_running = || timeline.memory.slots()[thread.slot].thread.is_held();
                return self.sample = self.sample_resident(timeline).filter(|_| is_running());
            }
            Kind::LaunchAtRisk => return launches.mark_at_risk(value),
            Kind::LaunchFailed => return launches.cancel(value),
            Kind::Bypass => return self.report_bypass(sink),
            Kind::Direct => return sink.allocators.add_direct_block(self.process),
            Kind::Module => {
                let info = timeline.while_busy(|| sites.modules.describe(&self.observed, value, timeline.memory, sink));
                return thread.ring.answer_module(info);
            }
            Kind::Stack => {
                let site = sites.define(&thread.ring.stack(size), timeline, sink);
                return self.sites.extend(site.map(|site| (value, site)));
            }
            Kind::Free => return self.free(id, value, sink),
        };
        self.create(id, creation, value, sink);
    }

    fn free(&mut self, thread: ThreadId, address: u64, sink: &mut Sink) {
        self.use_block(thread, address, sink, |space, sink| space.free(thread, address, sink));
    }

    /// Makes a call that needs a block at `address`. One from before the attachment is inherited first, with no size.
    fn use_block<R>(
        &mut self,
        thread: ThreadId,
        address: u64,
        sink: &mut Sink,
        call: impl Fn(&mut AddressSpace, &mut Sink) -> Result<R, Misuse>,
    ) -> Option<R> {
        let misuse = match call(&mut self.space, sink) {
            Ok(result) => return Some(result),
            Err(misuse) => misuse,
        };
        match (misuse, &mut self.calls_in_flight) {
            (Misuse::UnknownFree | Misuse::UnknownRealloc, Some(_)) => {}
            (_, Some(calls @ 1..)) => *calls -= 1,
            _ => {
                self.report_misuse(thread, misuse, sink);
                return None;
            }
        }
        self.create(thread, Op::Inherit { object: 0, size: 0, align: 0 }, address, sink);
        call(&mut self.space, sink).ok()
    }

    fn create(&mut self, thread: ThreadId, op: Op, address: u64, sink: &mut Sink) {
        if let Err(MissingFree(_)) = self.space.create(thread, op, address, sink) {
            self.report_unseen_calls(sink);
        }
    }

    #[inline(always)]
    fn detach_if_done(&mut self, thread: &mut Thread, sink: &mut Sink) {
        if thread.ring.is_damaged() {
            self.report_unseen_calls(sink);
        }
        if thread.is_done()
            && let Some(id) = thread.id.take()
        {
            self.take_batch(sink);
            self.space.detach(id, sink);
        }
    }

    #[cold]
    fn report_misuse(&mut self, thread: ThreadId, kind: Misuse, sink: &mut Sink) {
        if !self.sees_every_call {
            return self.report_unseen_calls(sink);
        }
        self.space.emit(thread, Op::Misuse { kind }, sink);
        sink.note(Note::Misuse { name: self.name, kind });
        // After a double free, an allocator may well give one block out twice.
        self.has_reported = true;
    }

    fn report_bypass(&mut self, sink: &mut Sink) {
        self.has_reported = true;
        sink.gap(self.process, GapCause::BuiltInAllocator, self.name);
    }

    #[cold]
    fn report_unseen_calls(&mut self, sink: &mut Sink) {
        if !std::mem::replace(&mut self.has_reported, true) {
            self.sees_every_call = false;
            sink.push_process_wide(self.process, Op::Gap { cause: GapCause::Lost, name: self.name });
            sink.note(Note::UnseenCalls { name: self.name });
        }
    }
}
