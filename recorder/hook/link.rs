//! The hook's side of the shared memory: the control block, the slots and their rings.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::protocol::{Control, MAX_SLOTS, PAGE, RawName, RingHeader, Settings, Slot};
use crate::{arch, sys, text};

/// The launcher finds this by its section, and fills it in if it preloads the hook.
#[unsafe(link_section = ".lma_settings")]
#[used]
// SAFETY: zeros are valid for each of its fields.
static mut SETTINGS: Settings = unsafe { core::mem::zeroed() };

static CURRENT: AtomicPtr<Recording> = AtomicPtr::new(core::ptr::null_mut());

/// What a process has of one recording. It is never unmapped, since threads notice its end only with their next call.
struct Recording {
    control: &'static Control,
    settings: Settings,
    previous: Option<Link>,
    /// The address of what `unwind` keeps for this recording, or 0.
    unwinder: AtomicUsize,
    /// Where this process has mapped each slot's ring. A thread cannot unmap its own, since it never
    /// knows that a call is its last, so the next thread in that slot uses it again.
    rings: [AtomicUsize; MAX_SLOTS],
}

const POLL_MILLISECONDS: u64 = 100;
/// The program stops waiting for a launcher that has done nothing for this many polls.
const MAX_IDLE_POLLS: u32 = 50;
const BRIEF_IDLE_POLLS: u32 = 10;

fn preload_settings() -> &'static Settings {
    // SAFETY: nothing writes to it once the hook is loaded. `black_box` hides its initial value.
    unsafe { &*core::hint::black_box(&raw const SETTINGS) }
}

pub fn is_preloaded() -> bool {
    preload_settings().hook_path[0] != 0
}

pub fn hook_path() -> &'static CStr {
    text::until_zero(&Link::get().map_or(preload_settings(), |link| &link.0.settings).hook_path)
}

/// A slot's ring, as this process maps it.
#[derive(Clone, Copy)]
pub struct Ring {
    pub header: &'static RingHeader,
    /// One less than the number of words.
    pub mask: u64,
    pub slot: &'static Slot,
    link: Link,
}

impl Ring {
    /// Gives back the slot and the memory, if they are this thread's and their recording is over.
    pub fn leave(self) {
        if self.link.is_over() && self.slot.thread.holder() == sys::thread_id() {
            // SAFETY: this thread holds the lock, so the ring is mapped, and nobody will read it.
            unsafe {
                sys::discard(&raw const *self.header as usize, PAGE + (self.mask as usize + 1) * size_of::<u64>());
                self.slot.thread.release();
            }
        }
    }

    #[inline(always)]
    pub fn write(self, position: u64, word: u64) {
        self.word(position).store(word, Relaxed);
    }

    pub fn read(self, position: u64) -> u64 {
        self.word(position).load(Relaxed)
    }

    #[inline(always)]
    pub fn link(self) -> Link {
        self.link
    }

    /// The words ahead are in the cache of the launcher's core. Without a prefetch, the allocator's next atomic
    /// instruction would have to wait for the store to them.
    #[inline(always)]
    pub fn prefetch_after(self, position: u64) {
        const WORDS_AHEAD: u64 = 64;
        arch::prefetch_for_write(self.word(position + WORDS_AHEAD));
    }

    #[inline(always)]
    fn word(self, position: u64) -> &'static AtomicU64 {
        let words = (&raw const *self.header as usize + PAGE) as *const AtomicU64;
        // SAFETY: the words follow the header's page, and the mask keeps the index among them.
        unsafe { &*words.add((position & self.mask) as usize) }
    }
}

#[derive(Clone, Copy)]
pub struct Link(&'static Recording);

impl Link {
    /// Opens the recording that the hook was preloaded for, unless one came along through a fork.
    pub fn connect() -> Option<Link> {
        if Link::get().is_none() {
            let settings = preload_settings();
            sys::with_file(text::until_zero(&settings.memory_path), |file| Link::open(settings, file))?.make_current();
        }
        Link::get()
    }

    pub fn open(settings: &Settings, file: usize) -> Option<Link> {
        let control = sys::map_file(file, settings.layout.control_bytes())? as *const Control;
        let (recording, previous) = (sys::map_zeros(size_of::<Recording>())? as *mut Recording, Link::get());
        // SAFETY: both mappings are new and stay for good. Any bytes are valid for the first, and zeros for the rest.
        let link = unsafe {
            (&raw mut (*recording).control).write(&*control);
            (&raw mut (*recording).settings).write(*settings);
            (&raw mut (*recording).previous).write(previous);
            Link(&*recording)
        };
        if let Some(previous) = previous {
            // Serial numbers go on from the last recording, because a changed number is how a thread notices a new one.
            link.0.control.serial.store(previous.next_serial(), Relaxed);
            // The latest recording keeps its rings, since a thread may still be writing to one.
            core::iter::successors(previous.0.previous, |older| older.0.previous).for_each(Link::unmap_idle_rings);
        }
        Some(link)
    }

    pub fn make_current(self) {
        CURRENT.store((&raw const *self.0).cast_mut(), Release);
    }

    #[inline(always)]
    pub fn get() -> Option<Link> {
        // SAFETY: it is null or a mapping that is never removed.
        unsafe { CURRENT.load(Acquire).as_ref().map(Link) }
    }

    /// Whether the launcher has stopped reading for good.
    fn is_over(self) -> bool {
        self.0.control.state.load(Acquire) == Control::STOPPED || !self.0.control.launcher.is_held()
    }

    pub fn is_recording(self) -> bool {
        self.0.control.state.load(Acquire) == Control::RECORDING && self.0.control.launcher.is_held()
    }

    pub fn next_serial(self) -> u64 {
        self.0.control.serial.fetch_add(1, Relaxed) + 1
    }

    #[inline(always)]
    pub fn now(self) -> u64 {
        self.0.control.now(self.0.settings.clock)
    }

    #[inline(always)]
    pub fn tick(self) -> u32 {
        self.0.control.tick.0.load(Relaxed)
    }

    /// Says that the latest tick was used, so that another follows.
    #[cold]
    pub fn ask_for_tick(self) {
        if self.0.control.tick_use.swap(Control::TICK_USED, SeqCst) == Control::TICKS_PAUSED {
            sys::wake(&self.0.control.tick_use);
        }
    }

    pub fn sample_bytes(self) -> u64 {
        self.0.settings.sample_bytes
    }

    pub fn unwinder(self) -> &'static AtomicUsize {
        &self.0.unwinder
    }

    /// Maps a table that the launcher has added to the shared file.
    pub fn map_table(self, offset: usize, bytes: usize) -> Option<usize> {
        let start = &raw const *self.0.control as usize;
        // SAFETY: the launcher has written that range.
        (bytes > 0).then(|| unsafe { sys::map_further(start, offset, bytes.next_multiple_of(PAGE)) })?
    }

    pub fn wake_launcher(self) {
        if self.0.control.doorbell.swap(0, SeqCst) == 1 {
            sys::wake(&self.0.control.doorbell);
        }
    }

    /// Waits until the launcher has read up to `position`. Returns false if it never will.
    pub fn wait_until_read(self, ring: Ring, position: u64) -> bool {
        let is_read = self.wait_unless_stalled(ring, position, MAX_IDLE_POLLS);
        if !is_read {
            let _ = self.0.control.state.compare_exchange(Control::RECORDING, Control::ABANDONED, SeqCst, SeqCst);
        }
        is_read
    }

    /// The same for a thread that can do without an answer. It gives up sooner, and the recording goes on.
    pub fn wait_briefly(self, ring: Ring, position: u64) {
        self.wait_unless_stalled(ring, position, BRIEF_IDLE_POLLS);
    }

    fn wait_unless_stalled(self, ring: Ring, position: u64, max_idle_polls: u32) -> bool {
        let (mut heartbeat, mut idle_polls) = (self.0.control.heartbeat.load(Relaxed), 0);
        loop {
            ring.header.waiting.store(1, SeqCst);
            if !self.is_recording() || idle_polls >= max_idle_polls {
                return false;
            }
            if ring.header.tail.0.load(SeqCst) >= position {
                ring.header.waiting.store(0, Relaxed);
                return true;
            }
            self.wake_launcher();
            // It counts polls instead of time, so that a pause of both processes by Ctrl-Z is not taken for a stall.
            idle_polls += u32::from(sys::wait(&ring.header.waiting, 1, POLL_MILLISECONDS));
            if core::mem::replace(&mut heartbeat, self.0.control.heartbeat.load(Relaxed)) != heartbeat {
                idle_polls = 0;
            }
        }
    }

    /// Claims the lowest free slot, and maps its ring.
    pub fn claim_slot(self) -> Option<Ring> {
        let layout = &self.0.settings.layout;
        // A large ring would take address space that the program may need.
        let first = if sys::is_address_space_limited() { layout.large_slots } else { 0 };
        let (index, slot) = self.slots().iter().enumerate().skip(first).find(|(_, slot)| {
            slot.state.load(Relaxed) == Slot::FREE
                && slot.state.compare_exchange(Slot::FREE, Slot::CLAIMED, Acquire, Relaxed).is_ok()
        })?;
        let Some(ring) = self.map_ring(index, slot) else {
            slot.state.store(Slot::FREE, Release);
            return None;
        };
        self.0.control.slots_used.fetch_max(index as u32 + 1, SeqCst);
        Some(ring)
    }

    fn slots(self) -> &'static [Slot] {
        // SAFETY: `open` mapped that much, for good.
        unsafe { Control::slots(self.0.control, &self.0.settings.layout) }
    }

    fn map_ring(self, index: usize, slot: &'static Slot) -> Option<Ring> {
        let (layout, mapping) = (&self.0.settings.layout, self.0.rings.get(index)?);
        // SAFETY: the layout keeps every ring within the file, and zeros are a valid header.
        unsafe {
            if mapping.load(Relaxed) == 0 {
                let start = &raw const *self.0.control as usize;
                mapping.store(sys::map_further(start, layout.ring_offset(index), layout.ring_span(index))?, Relaxed);
                // Slots of threads that have ended may be waiting to be freed.
                self.wake_launcher();
            }
            let header = &*(mapping.load(Relaxed) as *const RingHeader);
            Some(Ring { header, mask: layout.ring_words(index) - 1, slot, link: self })
        }
    }

    /// For a recording that is long over: frees the rings whose threads have left them or have ended.
    fn unmap_idle_rings(self) {
        let is_idle = |slot: usize| self.slots().get(slot).is_some_and(|slot| !slot.thread.is_held());
        for (start, bytes) in self.take_rings(is_idle) {
            // SAFETY: no thread has it, and none can claim it.
            unsafe {
                sys::discard(start, bytes);
                sys::unmap(start, bytes);
            }
        }
    }

    /// Forgets the mappings of the chosen slots' rings, and returns the start and the length of each.
    pub fn take_rings(self, is_chosen: impl Fn(usize) -> bool) -> impl Iterator<Item = (usize, usize)> {
        let rings = self.0.rings.iter().enumerate().take(self.0.control.slots_used.load(Relaxed) as usize);
        let mapped = rings.filter(move |(slot, start)| start.load(Relaxed) != 0 && is_chosen(*slot));
        mapped.map(|(slot, start)| (start.swap(0, Relaxed), self.0.settings.layout.ring_span(slot)))
    }

    pub fn report_loss(self, image: u64, name: RawName) {
        if let Some(loss) = self.0.control.losses.get(self.0.control.loss_count.fetch_add(1, SeqCst) as usize) {
            loss.name.iter().zip(name).for_each(|(place, byte)| place.store(byte, Relaxed));
            loss.image.store(image, SeqCst);
        }
    }
}
