//! Gives a new mapping the cleared pages of one like it from before the latest restore, which saves their faults.
//!
//! The kernel still makes every mapping and chooses its address. The pages wait elsewhere and are moved in afterwards, so
//! an access outside the process's own mappings faults as it always would.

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
const MOST_PARKED_PAGES: usize = (128 << 20) / PAGE;
const MOST_UNUSED_RESTORES: u32 = 32;

/// A mapping that is in use, or whose pages are parked in its slot of the reserved space.
#[derive(Clone)]
struct Slot {
    /// As it was made, and the part of that which has not been unmapped since.
    whole: Range<usize>,
    rest: Range<usize>,
    flags: c_int,
    wear: Wear,
    /// `None` while it is in use.
    parked_for: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Slots([Option<Slot>; SLOTS]);

/// It is set only in a process with a snapshot.
static STATE: OnceLock<Mutex<Slots>> = OnceLock::new();

fn with_slots(action: impl FnOnce(&mut Slots)) {
    if let Some(slots) = STATE.get() {
        action(&mut slots.lock().expect("nothing panics under it"));
    }
}

pub(super) fn start() {
    STATE.get_or_init(|| Mutex::new(Slots([const { None }; SLOTS])));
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
        // SAFETY: nothing uses the mapping any more. It is cleared only once it has proved to be whole and writable.
        unsafe {
            self.wear.is_worth_keeping()
                && page_map.each_touched(rest.clone(), |run| touched += run.len() / PAGE).is_ok()
                && (LEAST_PAGES..=room).contains(&touched)
                && mm::mprotect(pointer(rest.start), rest.len(), MprotectFlags::READ | MprotectFlags::WRITE).is_ok()
                && page_map.each_touched(rest.clone(), |run| self.wear.clear(run, true)).is_ok()
                && move_pages(rest.start, self.parking(index), rest.len())
        }
    }
}

unsafe fn move_pages(from: usize, to: usize, bytes: usize) -> bool {
    // SAFETY: the callers own both ranges.
    unsafe { mm::mremap_fixed(pointer(from), bytes, bytes, MremapFlags::MAYMOVE, pointer(to)).is_ok() }
}

impl Slots {
    /// Puts these in the place of the slots that a restore has brought back. Returns the size of what is parked, in pages.
    pub(super) fn offer(self) -> usize {
        let pages = self.0.iter().flatten().map(|slot| slot.rest.len() / PAGE).sum();
        start();
        with_slots(|slots| *slots = self);
        pages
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
        let mut new = Slot { whole: whole.clone(), rest: whole, flags, wear: Wear::default(), parked_for: None };
        if let Some((index, old)) = best {
            let (to, bytes) = (start + old.rest.start - old.whole.start, old.rest.len());
            // SAFETY: zeros take the place of zeros in a mapping that is not in use yet. A move that fails may have
            // unmapped its target, which is then mapped again.
            unsafe {
                if !move_pages(old.parking(index), to, bytes) {
                    libc::mmap(pointer(to), bytes, access, flags | libc::MAP_FIXED, -1, 0);
                    return;
                }
                if access != libc::PROT_READ | libc::PROT_WRITE {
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
