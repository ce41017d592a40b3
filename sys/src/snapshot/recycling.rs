//! Gives a new mapping the cleared pages of one like it from before the latest restore, which saves their faults.
//!
//! The kernel still makes every mapping and chooses its address. The pages wait elsewhere and are moved in afterwards, so
//! an access outside the process's own mappings faults as it always would. Pages that are purged stay too, and are cleared.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use rustix::mm::{self, MprotectFlags, MremapFlags};

use super::pages::{PageMap, RESERVED, Wear, outside, pointer};
use crate::PAGE;

const SLOTS: usize = 40;
const SLOT_BYTES: usize = 16 << 30;
/// What one page table maps. Pages that keep their offset in it are moved a table at a time.
const TABLE_BYTES: usize = 2 << 20;
/// Fewer pages fault in more quickly than they are moved.
const LEAST_PAGES: usize = 2;
const MOST_PARKED_PAGES: usize = (256 << 20) / PAGE;
const MOST_UNUSED_RESTORES: u32 = 32;
/// A purge of more resident pages than this gives them back, since a trace could otherwise run the machine out of memory.
const MOST_PURGED_PAGES: usize = 8192;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A mapping that is in use, or whose pages are parked in its slot of the reserved space.
#[derive(Clone)]
struct Slot {
    /// As it was made, and the part of that which has not been unmapped since.
    whole: Range<usize>,
    rest: Range<usize>,
    flags: c_int,
    /// All of it has been writable since it was made.
    is_writable: bool,
    wear: Wear,
    /// `None` while it is in use.
    parked_for: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Slots([Option<Slot>; SLOTS]);

/// It is set only in a process with a snapshot.
static STATE: OnceLock<Mutex<Slots>> = OnceLock::new();
static PAGE_MAP: OnceLock<PageMap> = OnceLock::new();

fn with_slots(action: impl FnOnce(&mut Slots)) {
    if let Some(slots) = STATE.get() {
        action(&mut slots.lock().expect("nothing panics under it"));
    }
}

pub(super) fn start(page_map: PageMap) -> &'static PageMap {
    STATE.get_or_init(|| Mutex::new(Slots([const { None }; SLOTS])));
    PAGE_MAP.get_or_init(|| page_map)
}

pub(crate) fn is_on() -> bool {
    STATE.get().is_some()
}

impl Slot {
    fn parking(&self, index: usize) -> usize {
        RESERVED.start + (index + 1) * SLOT_BYTES + self.rest.start % TABLE_BYTES
    }

    /// One that was trimmed to an alignment fits only where it was. Anywhere else, the new mapping would end up in
    /// pieces that `mremap` refuses.
    fn fits(&self, whole: &Range<usize>, flags: c_int) -> bool {
        let is_alike = self.whole == *whole || self.rest == self.whole && self.whole.len() == whole.len();
        self.parked_for.is_some() && self.flags == flags && is_alike
    }

    /// Says whether the pages are now parked.
    unsafe fn park(&mut self, index: usize, page_map: &PageMap, room: usize) -> bool {
        let (rest, mut touched) = (self.rest.clone(), 0);
        self.wear.begin_round();
        // SAFETY: nothing uses the mapping any more. It is cleared only once it has proved to be whole and writable.
        unsafe {
            mm::mprotect(pointer(rest.start), rest.len(), MprotectFlags::READ | MprotectFlags::WRITE).is_ok()
                && page_map
                    .each_touched(rest.clone(), |run| {
                        touched += run.len() / PAGE;
                        (touched <= room).then(|| self.wear.clear(run));
                    })
                    .is_ok()
                && (LEAST_PAGES..=room).contains(&touched)
                && move_pages(rest.start, self.parking(index), rest.len())
        }
    }
}

unsafe fn move_pages(from: usize, to: usize, bytes: usize) -> bool {
    // SAFETY: the callers own both ranges.
    unsafe { mm::mremap_fixed(pointer(from), bytes, bytes, MremapFlags::MAYMOVE, pointer(to)).is_ok() }
}

impl Slots {
    /// The size of what is parked.
    pub(super) fn pages(&self) -> usize {
        self.0.iter().flatten().map(|slot| slot.rest.len() / PAGE).sum()
    }

    /// Puts these in the place of the slots that a restore has brought back.
    pub(super) fn offer(self) {
        with_slots(|slots| *slots = self);
    }

    /// Of a mapping that is cut in two, the larger part stays.
    fn cut(&mut self, gone: &Range<usize>) {
        for entry in &mut self.0 {
            let is_hit =
                |it: &&mut Slot| it.parked_for.is_none() && it.rest.start < gone.end && gone.start < it.rest.end;
            if let Some(slot) = entry.as_mut().filter(is_hit) {
                slot.rest = std::cmp::max_by_key(slot.rest.start..gone.start, gone.end..slot.rest.end, Range::len);
                entry.take_if(|slot| slot.rest.is_empty());
            }
        }
    }
}

/// Is told of each mapping that `mmap` has made, with the arguments of that call.
///
/// # Safety
/// Nothing has used the mapping yet.
pub unsafe fn mapped(start: usize, bytes: usize, access: c_int, flags: c_int) {
    let (whole, flags) =
        (start..start + bytes.next_multiple_of(PAGE), flags & !(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE));
    with_slots(|slots| {
        slots.cut(&whole);
        if flags & !libc::MAP_NORESERVE != libc::MAP_PRIVATE | libc::MAP_ANONYMOUS || bytes > SLOT_BYTES - TABLE_BYTES {
            return;
        }
        let fitting = slots.0.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.clone()?)));
        let best = fitting.filter(|(_, slot)| slot.fits(&whole, flags)).max_by_key(|(_, slot)| slot.whole == whole);
        let is_writable = access == READ_WRITE;
        let mut new =
            Slot { whole: whole.clone(), rest: whole, flags, is_writable, wear: Wear::default(), parked_for: None };
        if let Some((index, old)) = best {
            let (to, bytes) = (start + old.rest.start - old.whole.start, old.rest.len());
            // SAFETY: zeros take the place of zeros in a mapping that is not in use yet. A move that fails may have
            // unmapped its target, which is then mapped again.
            unsafe {
                if !move_pages(old.parking(index), to, bytes) {
                    libc::mmap(pointer(to), bytes, access, flags | libc::MAP_FIXED, -1, 0);
                    return;
                }
                if !is_writable {
                    libc::mprotect(pointer(to), bytes, access);
                }
            }
            (slots.0[index], new.wear) = (None, old.wear);
        }
        slots.0.iter_mut().find(|slot| slot.is_none()).map(|vacant| vacant.insert(new));
    });
}

/// Is told of the pages that are unmapped or remapped.
pub fn forget(pages: Range<usize>) {
    with_slots(|slots| slots.cut(&pages));
}

/// Is told of each `mprotect`, before it is made.
pub fn protecting(pages: Range<usize>, access: c_int) {
    with_slots(|slots| {
        let hit = slots.0.iter_mut().flatten().filter(|it| it.rest.start < pages.end && pages.start < it.rest.end);
        hit.filter(|it| it.parked_for.is_none()).for_each(|slot| slot.is_writable &= access == READ_WRITE);
    });
}

/// There is one if the range lies in one private, anonymous mapping that has been writable all along.
pub(super) fn page_map_of(range: &Range<usize>) -> Option<&'static PageMap> {
    let mut is_ours = false;
    with_slots(|slots| {
        let holds = |it: &Slot| it.rest.start <= range.start && range.end <= it.rest.end;
        is_ours = slots.0.iter().flatten().any(|it| it.parked_for.is_none() && it.is_writable && holds(it));
    });
    PAGE_MAP.get().filter(|_| is_ours)
}

/// Does what `MADV_DONTNEED` would, but keeps the pages. Returns false if the kernel has to do it.
///
/// # Safety
/// The caller gives up the contents.
pub unsafe fn purge(pages: Range<usize>) -> bool {
    let (mut touched, mut wear) = (0, Wear::default());
    let mut clear = |run: Range<usize>| {
        touched += run.len() / PAGE;
        // SAFETY: it is writable anonymous memory.
        (touched <= MOST_PURGED_PAGES).then(|| unsafe { wear.clear(run) });
    };
    let page_map = page_map_of(&pages).filter(|_| pages.start.is_multiple_of(PAGE));
    page_map.is_some_and(|map| map.each_touched(pages, &mut clear).is_ok())
        && touched <= MOST_PURGED_PAGES
        && !wear.was_wasteful()
}

/// Clears and parks the mappings that are in use, except inside the `snapshot`. `None` if a thread was ended in here.
///
/// # Safety
/// Nothing uses those mappings any more.
pub(super) unsafe fn park(page_map: &PageMap, snapshot: &[Range<usize>]) -> Option<Slots> {
    let (mut slots, mut room) = (STATE.get()?.try_lock().ok()?.clone(), MOST_PARKED_PAGES);
    for (index, entry) in slots.0.iter_mut().enumerate() {
        let Some(slot) = entry else { continue };
        // SAFETY: the caller's promise, and parked pages belong to their slot alone.
        let stays = unsafe {
            match slot.parked_for {
                Some(restores) if restores < MOST_UNUSED_RESTORES && slot.wear.kept_pages <= room => true,
                Some(_) => mm::munmap(pointer(slot.parking(index)), slot.rest.len()).is_err(),
                None => {
                    outside(snapshot, slot.rest.clone()).next() == Some(slot.rest.clone())
                        && slot.park(index, page_map, room)
                }
            }
        };
        slot.parked_for = Some(slot.parked_for.map_or(0, |restores| restores + 1));
        room = room.saturating_sub(if stays { slot.wear.kept_pages } else { 0 });
        entry.take_if(|_| !stays);
    }
    Some(slots)
}
