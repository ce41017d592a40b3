//! Takes this process back to an earlier moment, at a small part of the cost of a new process.
//!
//! All private memory is restored, that of the C library and of the lab too, so nothing in the process needs a way of
//! its own to start afresh. Of the kernel's state, it restores mappings, the program break, threads, timers and the
//! choice of processors. It fails if a descriptor is left open, or if the address space has another size afterwards.

mod pages;
pub mod recycling;
pub mod sparse;
mod tasks;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use procfs::process::{MMPermissions, MMapPath, Process};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::maps::mappings;
use crate::{MAPPING_NAME, PAGE};
use pages::{PageMap, RESERVED, Wear, outside, pointer};
use tasks::Tasks;

/// Comparing more than this at each restore would take longer than a new process does.
const MOST_SAVED_BYTES: usize = 16 << 20;
const MOST_SAVED_RANGES: usize = 512;

/// It must stay on the main thread's stack, which is the only memory that is not restored.
pub struct Snapshot {
    /// Every list here is sorted.
    mapped: Vec<Range<usize>>,
    anonymous: Vec<(Range<usize>, MprotectFlags)>,
    /// The same with neighbours joined, since each takes a system call to search, and those that cannot be written.
    spans: Vec<Range<usize>>,
    unwritable: Vec<Range<usize>>,
    /// The contents of these lie one after the other at the start of `RESERVED`. All other anonymous memory was zeros.
    saved: Vec<Range<usize>>,
    wear: Wear,
    program_break: usize,
    size: [usize; 2],
    free_descriptor: i32,
    page_map: &'static PageMap,
    statm: File,
    tasks: Tasks,
}

fn refuse<T>(why: &str) -> io::Result<T> {
    Err(io::Error::other(why))
}

/// With 0, it only tells where the break is.
fn move_break(to: usize) -> usize {
    // SAFETY: the callers give up only memory that is no longer in use.
    unsafe { libc::syscall(libc::SYS_brk, to) as usize }
}

/// The lowest descriptor that is not open. `open` is any that is.
fn free_descriptor(open: &File) -> io::Result<i32> {
    Ok(rustix::io::dup(open)?.as_raw_fd())
}

impl Snapshot {
    /// Runs `load`, and takes a snapshot of the result. It fails if the process then has state that cannot be restored,
    /// or if the kernel is older than Linux 6.7. No other thread may be running.
    pub fn after(load: impl FnOnce()) -> io::Result<Self> {
        let (page_map, statm, tasks) = (PageMap::open()?, File::open("/proc/self/statm")?, Tasks::note()?);
        let free_before = free_descriptor(&statm)?;
        let page_map = recycling::start(page_map);
        load();
        if free_descriptor(&statm)? != free_before || !tasks.is_alone()? {
            return refuse("it keeps a file open or a thread running");
        }
        let mut snapshot = Self {
            mapped: vec![RESERVED],
            anonymous: Vec::new(),
            spans: Vec::new(),
            unwritable: Vec::new(),
            // Written to now, since a page that is first touched during the search for touched pages could be missed.
            saved: vec![RESERVED; MOST_SAVED_RANGES],
            wear: Wear::default(),
            program_break: move_break(0),
            size: [0; 2],
            free_descriptor: free_before,
            page_map,
            statm,
            tasks,
        };
        let before = snapshot.read_size()?;
        let data = snapshot.read_layout()?;
        if snapshot.read_size()? != before {
            return refuse("its mappings changed while they were read");
        }
        snapshot.save(&data)?;
        snapshot.size = snapshot.read_size()?;
        Ok(snapshot)
    }

    /// Returns the writable mappings of files.
    fn read_layout(&mut self) -> io::Result<Vec<Range<usize>>> {
        let mut data = Vec::new();
        for map in mappings(&Process::myself().map_err(io::Error::other)?).ok_or(io::ErrorKind::NotFound)? {
            let range = map.address.0 as usize..map.address.1 as usize;
            let access = [
                (MMPermissions::READ, MprotectFlags::READ),
                (MMPermissions::WRITE, MprotectFlags::WRITE),
                (MMPermissions::EXECUTE, MprotectFlags::EXEC),
            ];
            let access: MprotectFlags =
                access.into_iter().filter(|it| map.perms.contains(it.0)).map(|it| it.1).collect();
            let is_labs =
                |path: &std::path::Path| path.to_string_lossy().starts_with(&format!("/memfd:{MAPPING_NAME}"));
            match &map.pathname {
                MMapPath::Vsyscall => continue,
                _ if range.start < RESERVED.end && RESERVED.start < range.end => {
                    return refuse("it maps reserved space");
                }
                MMapPath::Path(path) if is_labs(path) => {}
                // The C library maps its table of character sets like this.
                MMapPath::Path(_) if access == MprotectFlags::READ => {}
                _ if map.perms.contains(MMPermissions::SHARED) => return refuse("it has shared memory"),
                MMapPath::Anonymous | MMapPath::Heap => self.anonymous.push((range.clone(), access)),
                MMapPath::Other(name) if name.starts_with("anon:") => self.anonymous.push((range.clone(), access)),
                MMapPath::Stack => {}
                _ => data.extend(map.perms.contains(MMPermissions::WRITE).then(|| range.clone())),
            }
            self.mapped.push(range);
        }
        self.mapped.sort_by_key(|range| range.start);
        for (range, access) in &self.anonymous {
            match self.spans.last_mut() {
                Some(span) if span.end == range.start => span.end = range.end,
                _ => self.spans.push(range.clone()),
            }
            self.unwritable.extend((!access.contains(MprotectFlags::WRITE)).then(|| range.clone()));
        }
        Ok(data)
    }

    /// The heap must not change in here.
    fn save(&mut self, data: &[Range<usize>]) -> io::Result<()> {
        let (saved, mut fits) = (&mut self.saved, true);
        saved.clear();
        let mut add = |range, is_writable: bool| {
            fits &= is_writable && saved.len() < MOST_SAVED_RANGES;
            saved.extend(fits.then_some(range));
        };
        data.iter().for_each(|range| add(range.clone(), true));
        for (range, access) in &self.anonymous {
            self.page_map.each_touched(range.clone(), |run| add(run, access.contains(MprotectFlags::WRITE)))?;
        }
        saved.sort_unstable_by_key(|range| range.start);
        let bytes = saved.iter().map(Range::len).sum();
        if !fits || bytes > MOST_SAVED_BYTES {
            return refuse("it has too much data, or data that cannot be written");
        }
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: nothing is mapped there yet, and the saved pages are readable.
        unsafe {
            mm::mmap_anonymous(pointer(RESERVED.start), bytes, access, flags)?;
            self.saved_pages().for_each(|(page, copy)| pages::copy(page, copy));
        }
        Ok(())
    }

    /// The address of each saved page, and that of its copy.
    fn saved_pages(&self) -> impl Iterator<Item = (usize, usize)> {
        self.saved.iter().flat_map(|range| range.clone().step_by(PAGE)).zip(RESERVED.step_by(PAGE))
    }

    /// The pages of the address space, and those of them that are private and writable.
    fn read_size(&self) -> io::Result<[usize; 2]> {
        let mut text = [0; 128];
        let length = self.statm.read_at(&mut text, 0)?;
        let field = |index| str::from_utf8(&text[..length]).ok()?.split(' ').nth(index)?.parse().ok();
        Ok([0, 5].map(|index| field(index).unwrap_or(0)))
    }

    /// Ends every other thread, without its destructors, and restores the process. Says whether that worked.
    ///
    /// # Safety
    /// Nothing that was allocated or mapped since the snapshot is used again, and neither is anything on the stack that
    /// has changed since then and owns memory. After a failure, the heap may be gone, so the process only reports it and exits.
    #[inline(never)]
    pub unsafe fn restore(&mut self) -> bool {
        // SAFETY: the caller's promise. The error is dropped at once, and holds no memory.
        unsafe { self.try_restore() }.unwrap_or(false)
    }

    unsafe fn try_restore(&mut self) -> io::Result<bool> {
        if !self.tasks.restore()? || move_break(self.program_break) != self.program_break {
            return Ok(false);
        }
        // SAFETY: no other thread is left, and the caller has given up all that is newer than the snapshot.
        unsafe {
            let Some(parked) = recycling::park(self.page_map, &self.mapped) else { return Ok(false) };
            for gap in outside(&self.mapped, 0..self.mapped.last().map_or(0, |stack| stack.end)) {
                mm::munmap(pointer(gap.start), gap.len())?;
            }
            let size = self.size.map(|pages| pages + parked.pages());
            // A change of access shows in the number of writable pages.
            if self.read_size()? != size {
                // This fails where a part of the snapshot has been unmapped.
                for (range, access) in &self.anonymous {
                    mm::mprotect(pointer(range.start), range.len(), *access)?;
                }
                if self.read_size()? != size {
                    return Ok(false);
                }
            }
            self.restore_contents()?;
            parked.offer();
            Ok(free_descriptor(&self.statm)? == self.free_descriptor)
        }
    }

    unsafe fn restore_contents(&mut self) -> io::Result<()> {
        self.wear.begin_round();
        // SAFETY: these pages are mapped with the access that they had, and get the contents that they had.
        unsafe {
            for span in &self.spans {
                self.page_map.each_touched(span.clone(), |run| {
                    let mut start = run.start;
                    for writable in outside(&self.unwritable, run.clone()).chain(std::iter::once(run.end..run.end)) {
                        pages::give_back(std::mem::replace(&mut start, writable.end)..writable.start);
                        outside(&self.saved, writable).for_each(|part| self.wear.clear(part));
                    }
                })?;
            }
            self.saved_pages().for_each(|(page, copy)| pages::copy(copy, page));
        }
        Ok(())
    }
}
