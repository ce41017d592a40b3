//! Reads one thread's records. The program can scribble on them, so nothing in them is trusted.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use foldhash::HashMap;
use lmatrace::addresses::{PlainCall, Verb};
use lmatrace::{SiteId, ThreadId};
use memmap2::MmapRaw;
use rustix::thread::futex;

use crate::memory::before_zero;
use crate::protocol::{ImageInfo, Kind, ModuleInfo, PAGE, RingHeader};

/// The call sites of one image, by the hashes of their stacks.
pub type SitesByHash = HashMap<u64, SiteId>;

#[derive(Clone, Copy)]
pub struct Record {
    pub kind: Kind,
    /// An address or a serial number.
    pub value: u64,
    /// Only those that the kind has mean anything.
    pub arguments: [u64; 2],
    pub site: Option<SiteId>,
}

pub struct Ring {
    mapping: MmapRaw,
    mask: u64,
    /// How far it has been read.
    position: u64,
    /// How far the thread had written at the start of this round.
    end: u64,
    /// The position up to which the thread has been told that it may overwrite.
    released: u64,
    is_damaged: bool,
}

impl Ring {
    /// A mapping can be used again for the next thread in the same slot.
    pub fn new(mapping: MmapRaw) -> Self {
        let mask = ((mapping.len() - PAGE) / size_of::<u64>() - 1) as u64;
        Self { mapping, mask, position: 0, end: 0, released: 0, is_damaged: false }
    }

    pub fn into_mapping(self) -> MmapRaw {
        self.mapping
    }

    pub fn image(&self) -> ImageInfo {
        // SAFETY: it was written before the slot became ready, and any bytes are valid for it.
        unsafe { self.header().image.get().read_volatile() }
    }

    /// Looks how far the thread has written.
    pub fn refresh(&mut self) {
        self.end = self.header().head.0.load(Acquire);
        if self.end.wrapping_sub(self.position) > self.mask + 1 {
            (self.position, self.is_damaged) = (self.end, true);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.position == self.end
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// The time of the next record, or 0 if it has none, as most have while the process has one thread.
    #[inline(always)]
    pub fn next_time(&self) -> Option<u64> {
        (!self.is_empty()).then(|| self.head_at(self.position).1)
    }

    /// Fills `calls` for as long as the next record is a plain call from no later than `latest`. Returns their number.
    #[inline(always)]
    pub fn take_plain_calls(
        &mut self,
        thread: ThreadId,
        latest: u64,
        sites: &SitesByHash,
        calls: &mut [PlainCall],
    ) -> usize {
        const FREE: u8 = Kind::Free as u8;
        const MALLOC: u8 = Kind::Malloc as u8;
        const NEW: u8 = Kind::New as u8;
        let (mut position, mut taken) = (self.position, 0);
        while let Some(call) = calls.get_mut(taken) {
            let (header, time, argument) = self.head_at(position);
            let (verb, next) = match Kind::code_of_header(header) {
                FREE => (Verb::Free, argument),
                MALLOC => (Verb::Malloc, argument.wrapping_add(1)),
                NEW => (Verb::New, argument.wrapping_add(1)),
                _ => break,
            };
            if time > latest || !self.is_written(position, next) {
                break;
            }
            *call = PlainCall {
                thread,
                verb,
                address: header & Kind::VALUE_MASK,
                size: self.word(argument),
                site: self.site(header, argument, sites),
            };
            (position, taken) = (next, taken + 1);
        }
        self.position = position;
        taken
    }

    /// The next record of any kind, unless its time is after `latest`.
    #[inline(always)]
    pub fn take(&mut self, latest: u64, sites: &SitesByHash) -> Option<Record> {
        self.next_time().filter(|&time| time <= latest)?;
        let (header, _, argument) = self.head_at(self.position);
        let frames = |kind| if kind == Kind::Stack { self.word(argument).min(Kind::MAX_DEPTH) } else { 0 };
        let end_of = |kind: Kind| argument.wrapping_add(kind.arguments() + frames(kind));
        let Some(kind) = Kind::of_header(header).filter(|&kind| self.is_written(self.position, end_of(kind))) else {
            (self.position, self.is_damaged) = (self.end, true);
            return None;
        };
        self.position = end_of(kind);
        let arguments = [self.word(argument), self.word(argument.wrapping_add(1))];
        Some(Record { kind, value: header & Kind::VALUE_MASK, arguments, site: self.site(header, argument, sites) })
    }

    /// The frames of the stack record just read, which has this `depth`.
    pub fn stack(&self, depth: u64) -> Vec<u64> {
        (0..depth.min(Kind::MAX_DEPTH)).rev().map(|back| self.word(self.position.wrapping_sub(back + 1))).collect()
    }

    #[inline(always)]
    fn site(&self, header: u64, arguments: u64, sites: &SitesByHash) -> Option<SiteId> {
        if header & Kind::SITED == 0 { None } else { sites.get(&self.word(arguments.wrapping_sub(1))).copied() }
    }

    /// Releases each quarter of the ring once it is read, so that a fast thread need not wait for the end of the round.
    #[inline(always)]
    pub fn release_periodically(&mut self) {
        if self.position.wrapping_sub(self.released) > self.mask / 4 {
            self.release();
        }
    }

    pub fn wake(&self) {
        if self.header().waiting.swap(0, SeqCst) == 1 {
            futex::wake(&self.header().waiting, futex::Flags::empty(), 1).ok();
        }
    }

    /// The file that the launch record just read is about.
    pub fn path(&self) -> PathBuf {
        // SAFETY: the thread leaves it alone until that record is released, and any bytes are valid for it.
        let path = unsafe { self.header().path.get().read() };
        OsStr::from_bytes(before_zero(&path)).into()
    }

    pub fn answer_launch(&mut self, may_preload: bool) {
        self.header().may_preload.store(may_preload.into(), Release);
        self.release();
    }

    pub fn answer_module(&mut self, info: ModuleInfo) {
        // SAFETY: the buffer is larger, and the thread leaves it alone until the record is released.
        unsafe { self.header().path.get().cast::<ModuleInfo>().write_unaligned(info) };
        self.release();
    }

    /// Lets the thread reuse what has been read, and wakes it if it waits for that. A question must be answered first.
    pub fn release(&mut self) {
        if self.released != self.position {
            self.released = self.position;
            self.header().tail.0.store(self.position, SeqCst);
            self.wake();
        }
    }

    /// The header and the time of the record at `position`, and where its arguments start.
    #[inline(always)]
    fn head_at(&self, position: u64) -> (u64, u64, u64) {
        let (header, second) = (self.word(position), position.wrapping_add(1));
        let arguments = second.wrapping_add(u64::from(header & Kind::SITED != 0));
        if header & Kind::TIMED == 0 {
            (header, 0, arguments)
        } else {
            (header, self.word(second), arguments.wrapping_add(1))
        }
    }

    #[inline(always)]
    fn is_written(&self, from: u64, to: u64) -> bool {
        to.wrapping_sub(from) <= self.end.wrapping_sub(from)
    }

    fn header(&self) -> &RingHeader {
        // SAFETY: the mapping starts with it, and any bytes are valid for it.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    #[inline(always)]
    fn word(&self, position: u64) -> u64 {
        let index = (position & self.mask) as usize;
        // SAFETY: the words follow the header's page, and the mask keeps the index among them.
        unsafe { &*self.mapping.as_ptr().add(PAGE).cast::<AtomicU64>().add(index) }.load(Relaxed)
    }
}
