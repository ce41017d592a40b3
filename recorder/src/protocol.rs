//! The memory that the hook and the launcher share. Both compile this file.
//!
//! One anonymous file holds a [`Control`] block, a table of [`Slot`]s and a ring for each slot.
//! A thread takes a slot and writes records to its ring; the launcher reads them, and frees the
//! slot once the kernel has marked the thread dead. So nothing depends on how a program ends.

use core::arch::asm;
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};

pub const PAGE: usize = 4096;

/// The most threads that can be recorded at once, over all processes.
pub const MAX_SLOTS: usize = 16384;

pub const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
/// Carries a launch's id to the image that it starts.
pub const LAUNCH_ID_VARIABLE: &str = "LMA_LAB_LAUNCH";

/// The id of the launch of the first image. It is above every id that the hook gives out.
pub const FIRST_LAUNCH_ID: u64 = Kind::VALUE_MASK;

/// A program's name, padded with zeros.
pub type RawName = [u8; 16];
/// A library's path, ending in a zero.
pub type RawPath = [u8; 384];

/// What the launcher writes into its copy of the hook, which needs it before it has an environment.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// Ends in a zero, as does `memory_path`.
    pub hook_path: [u8; 48],
    pub memory_path: [u8; 48],
    pub layout: Layout,
    pub clock: Clock,
    /// The mean number of allocated bytes between two stacks: 0 for no stacks, and 1 for one at every allocation.
    pub sample_bytes: u64,
}

/// What the launcher asks of the hook in a process that it attaches to.
#[repr(C)]
pub struct Request {
    pub settings: Settings,
    /// A descriptor of the shared file.
    pub memory_file: usize,
    pub name: RawName,
    /// An upper bound on the number of threads that the process had when the hook was loaded.
    pub threads: usize,
    /// The addresses of variables that may point to the allocator's functions, padded with zeros.
    pub pointers: [usize; 4096],
}

impl Request {
    /// The hook's function that takes it.
    pub const ENTRY: &str = "lma_lab_attach";
}

#[repr(u64)]
pub enum Answer {
    Recording,
    /// Another launcher is recording the process.
    Busy,
    Unpatched,
    NoMemory,
}

/// How the calls of different threads are put in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Clock {
    /// The processor's cycle counter, where the kernel has found it in step on all cores.
    Cycles,
    /// One shared counter: right everywhere, but threads contend for it.
    Counter,
}

/// Where things are in the shared file. The first slots, which are taken first, have large rings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Layout {
    pub slots: usize,
    pub large_slots: usize,
    /// A power of two, as is `small_ring_bytes`.
    pub large_ring_bytes: usize,
    pub small_ring_bytes: usize,
}

impl Layout {
    /// The size of the control block with the slots that follow it.
    pub fn control_bytes(&self) -> usize {
        (size_of::<Control>() + self.slots * size_of::<Slot>()).next_multiple_of(PAGE)
    }

    /// Where a slot's [`RingHeader`] is. Its words follow on the next page.
    pub fn ring_offset(&self, slot: usize) -> usize {
        let large = slot.min(self.large_slots);
        self.control_bytes() + slot * PAGE + large * self.large_ring_bytes + (slot - large) * self.small_ring_bytes
    }

    /// The size of a slot's ring with its header.
    pub fn ring_span(&self, slot: usize) -> usize {
        self.ring_offset(slot + 1) - self.ring_offset(slot)
    }

    pub fn ring_words(&self, slot: usize) -> u64 {
        ((self.ring_span(slot) - PAGE) / size_of::<u64>()) as u64
    }
}

/// Keeps a value that one side writes often away from its neighbours.
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

#[repr(C)]
pub struct Control {
    pub launcher: RobustLock,
    /// `RECORDING`, `STOPPED` or `ABANDONED`.
    pub state: AtomicU32,
    /// A futex that the launcher sets to 1 before each round. Whoever has work for it clears that, and wakes it.
    pub doorbell: AtomicU32,
    /// Advances while the launcher works.
    pub heartbeat: AtomicU32,
    /// One more than the index of the highest slot that was ever taken.
    pub slots_used: AtomicU32,
    /// The last number given to an image, a fork or a launch.
    pub serial: AtomicU64,
    /// How many images have lost calls. The first of them are named in `losses`.
    pub loss_count: AtomicU32,
    pub losses: [Loss; 32],
    /// The time, under [`Clock::Counter`].
    pub counter: Padded<AtomicU64>,
    /// Advances every millisecond. A thread gives its next record a time when it sees that.
    pub tick: Padded<AtomicU32>,
    /// A futex that is `TICK_UNUSED`, `TICK_USED` or `TICKS_PAUSED`. Ticks pause while no thread needs them.
    pub tick_use: AtomicU32,
}

impl Control {
    pub const RECORDING: u32 = 0;
    pub const STOPPED: u32 = 1;
    /// The program gave up waiting for a launcher that made no progress.
    pub const ABANDONED: u32 = 2;

    pub const TICK_UNUSED: u32 = 0;
    pub const TICK_USED: u32 = 1;
    pub const TICKS_PAUSED: u32 = 2;

    /// Reads the clock once all earlier loads are done, so that a time never precedes its cause.
    #[inline(always)]
    pub fn now(&self, clock: Clock) -> u64 {
        if clock == Clock::Counter {
            return self.counter.0.fetch_add(1, Ordering::SeqCst);
        }
        let (low, high): (u32, u32);
        // SAFETY: it only reads the cycle counter. It is not `nomem`, so no memory access moves across it.
        unsafe { asm!("lfence", "rdtsc", out("eax") low, out("edx") high, options(nostack, preserves_flags)) };
        u64::from(high) << 32 | u64::from(low)
    }

    /// # Safety
    /// `control` must point to a mapping of `layout.control_bytes()` that outlives `'a`.
    pub unsafe fn slots<'a>(control: *const Control, layout: &Layout) -> &'a [Slot] {
        // SAFETY: the slots follow the control block, and any bytes are valid for them.
        unsafe { core::slice::from_raw_parts(control.add(1).cast(), layout.slots) }
    }
}

/// An image that made calls which it could not write down.
#[repr(C)]
pub struct Loss {
    /// It is written after the name, so that the launcher never reads half a name.
    pub image: AtomicU64,
    pub name: [AtomicU8; 16],
}

#[repr(C, align(64))]
pub struct Slot {
    pub thread: RobustLock,
    /// `FREE`, `CLAIMED` or `READY`.
    pub state: AtomicU32,
}

impl Slot {
    pub const FREE: u32 = 0;
    pub const CLAIMED: u32 = 1;
    /// The lock is held and the ring's header is filled in.
    pub const READY: u32 = 2;
}

#[repr(C)]
pub struct RingHeader {
    /// How many words the thread has written.
    pub head: Padded<AtomicU64>,
    /// How many words the launcher has read.
    pub tail: Padded<AtomicU64>,
    /// A futex that is 1 while the thread waits for the launcher to read on.
    pub waiting: AtomicU32,
    /// The answer to a [`Kind::Launch`]: 1 if the hook may be preloaded.
    pub may_preload: AtomicU32,
    /// Written before the slot is ready.
    pub image: UnsafeCell<ImageInfo>,
    /// The file of a [`Kind::Launch`] or [`Kind::Loaded`], ending in a zero, or the [`ModuleInfo`] that answers a [`Kind::Module`].
    pub path: UnsafeCell<[u8; 3328]>,
}

const _: () = assert!(size_of::<RingHeader>() <= PAGE);

/// Describes the image that a thread belongs to. Serial numbers are 0 where they do not apply.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ImageInfo {
    pub serial: u64,
    /// The image that it was forked from.
    pub forked_from: u64,
    /// The fork that made it, if the hook saw that begin.
    pub fork: u64,
    /// The launch that started it.
    pub launch_id: u64,
    /// The time at which it joined the recording.
    pub started: u64,
    pub pid: u32,
    /// 1 if the hook knows every entry point of the image's allocator.
    pub sees_every_call: u8,
    /// 1 for a Go program, which starts others with system calls of its own.
    pub launches_unseen: u8,
    /// How many threads it or its ancestor had when the launcher attached, or 0 if it was recorded from its start.
    pub threads_at_attachment: u16,
    pub name: RawName,
    /// The library that serves its `malloc`. Empty if that is not known.
    pub allocator: RawPath,
}

/// A stretch of the program's code, and how to unwind through it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ModuleInfo {
    /// The same for one file in all processes, and never 0.
    pub id: u64,
    pub start: usize,
    pub end: usize,
    /// How far the code lies from the addresses that its file gives it.
    pub base: usize,
    /// Where its [`Row`]s are in the shared file.
    pub table_offset: usize,
    pub rows: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Row {
    pub address: u32,
    pub rule: Rule,
}

/// How to get from a frame to its caller's. The return address is the word below the caller's stack pointer.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Rule {
    /// The caller's stack pointer is this far from the register that `base` names.
    pub offset: i32,
    pub base: u8,
    /// How many words from the caller's stack pointer its frame pointer is saved, or 0 if that is unchanged.
    pub saved_bp: i8,
    /// The hook's own number for the module.
    pub module: u16,
}

impl Rule {
    /// The stack ends here.
    pub const LAST: Rule = Rule { offset: 0, base: 0, saved_bp: 0, module: 0 };
    pub const FROM_SP: u8 = 1;
    pub const FROM_BP: u8 = 2;
    /// GCC has realigned the stack. The caller's stack pointer is saved at `offset` from the frame pointer.
    pub const REALIGNED: u8 = 3;
}

/// A record is a header word, a time and the hash of a stack if the header says so, and the arguments of its kind.
///
/// The header holds the kind in its top byte, and below that an address or a serial number.
/// A release is written before the real call and an acquisition after it. So a record is visible
/// before any call that depends on it takes its time, and no address seems to be live twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Free,
    /// A realloc gives up its block. `ResizeEnd` follows.
    ResizeBegin,
    /// A block that the allocator took for itself, inside another call.
    Internal,
    ForkBegin,
    ForkEnd,
    /// An exec or a spawn is about to happen. The thread waits until this is read.
    Launch,
    /// The new image may run without the hook.
    LaunchAtRisk,
    LaunchFailed,
    /// The process has loaded code: any, or if the value is 1 only the file in the ring's header. The thread waits until this is read.
    Loaded,
    /// The process is exiting. The thread waits briefly, for a last sample of its resident memory.
    Exit,
    /// The program has called its built-in allocator without passing an entry point, or has made a new namespace.
    Bypass,
    /// The next call asks another library for a block than the one that serves `malloc`.
    Direct,
    /// A stack has a frame at this address, whose module the hook does not know. The thread waits until this is read.
    Module,
    /// Defines the stack with this hash. Its depth follows, and then for each frame, innermost first, the module's id
    /// above 32 bits with the address in its file.
    Stack,
    // With a size.
    Malloc,
    New,
    ReallocNull,
    ResizeEnd,
    // With a size and a count.
    Calloc,
    // With a size and an alignment.
    AlignedAlloc,
    PosixMemalign,
    Memalign,
    AlignedNew,
}

impl Kind {
    pub const SHIFT: u32 = 56;
    /// Set in a header that a time follows. A process with one thread needs one only after each tick.
    pub const TIMED: u64 = 1 << 63;
    /// Set in the header of an allocation that has a call site.
    pub const SITED: u64 = 1 << 62;
    pub const MAX_DEPTH: u64 = 256;
    pub const VALUE_MASK: u64 = (1 << Self::SHIFT) - 1;
    /// For every kind but a stack.
    pub const MAX_RECORD_WORDS: u64 = 5;

    pub fn code_of_header(header: u64) -> u8 {
        ((header & !(Self::TIMED | Self::SITED)) >> Self::SHIFT) as u8
    }

    pub fn of_header(header: u64) -> Option<Kind> {
        let code = Self::code_of_header(header);
        // SAFETY: the variants are numbered from 0 without holes, and `AlignedNew` is the last.
        (code <= Kind::AlignedNew as u8).then(|| unsafe { core::mem::transmute::<u8, Kind>(code) })
    }

    pub fn arguments(self) -> u64 {
        u64::from(self as u8 >= Kind::Stack as u8) + u64::from(self as u8 >= Kind::Calloc as u8)
    }
}

/// A robust mutex that a thread holds for life. The kernel marks it on exit, exec and SIGKILL.
#[repr(C, align(8))]
pub struct RobustLock {
    /// The futex with which glibc's `pthread_mutex_t` begins.
    owner: AtomicU32,
    rest: UnsafeCell<[u32; 9]>,
    /// A futex on the hook's own robust list, for a thread to which glibc cannot give a robust mutex.
    pub futex: AtomicU32,
    pub futex_link: AtomicUsize,
}

// Every glibc has these in libc itself. Before 2.34 they do nothing until libpthread is loaded.
unsafe extern "C" {
    fn pthread_mutex_init(mutex: *mut c_void, attributes: *const u32) -> c_int;
    fn pthread_mutex_lock(mutex: *mut c_void) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut c_void) -> c_int;
}

impl RobustLock {
    const THREAD_ID_MASK: u32 = 0x3fff_ffff;
    /// A `pthread_mutexattr_t`. The functions that would set it are in libpthread before glibc 2.34.
    const ROBUST_AND_SHARED: u32 = 0xc000_0000;

    /// Returns whether the mutex is now held.
    ///
    /// # Safety
    /// No living thread may hold it, and it must stay mapped until it is released or this thread ends.
    pub unsafe fn hold(&self) -> bool {
        // SAFETY: it is large enough for its C type, and the caller vouches for the rest.
        unsafe {
            pthread_mutex_init(self.as_mutex(), &Self::ROBUST_AND_SHARED) == 0
                && pthread_mutex_lock(self.as_mutex()) == 0
                && self.owner.load(Ordering::Relaxed) & Self::THREAD_ID_MASK != 0
        }
    }

    /// # Safety
    /// The calling thread must hold it.
    pub unsafe fn release(&self) {
        if self.futex.swap(0, Ordering::Release) == 0 {
            // SAFETY: `hold` made it a mutex.
            unsafe { pthread_mutex_unlock(self.as_mutex()) };
        }
    }

    pub fn is_held(&self) -> bool {
        self.holder() != 0
    }

    /// A thread id, or 0.
    pub fn holder(&self) -> u32 {
        // A thread that moves to the mutex takes it before it clears `futex`, so `futex` is read first.
        (self.futex.load(Ordering::Acquire) | self.owner.load(Ordering::Acquire)) & Self::THREAD_ID_MASK
    }

    fn as_mutex(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }
}
