//! Reads all rings in rounds, and follows images and threads from their start to their end.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use lmatrace::{GapCause, Mark, Name, Op};
use memmap2::MmapRaw;
use rustix::io::Errno;
use rustix::process::Pid;

use crate::allocators::allocator_name;
use crate::image::{Image, Round, Thread};
use crate::launches::Launches;
use crate::memory::{SharedMemory, before_zero};
use crate::note::Note;
use crate::protocol::{ImageInfo, Slot};
use crate::ring::Ring;
use crate::sink::Sink;
use crate::sites::Sites;
use crate::timeline::Timeline;

/// The least time between two samples of resident memory, and how much each further process adds to it.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
const SAMPLE_INTERVAL_PER_IMAGE: Duration = Duration::from_millis(2);

/// An image that has a slot, or had one.
struct KnownImage {
    info: ImageInfo,
    threads: Vec<Thread>,
    /// It is begun one round after it was found, because only then has its parent been read up to the fork.
    image: Option<Image>,
    is_new: bool,
    /// Its process has ended or has run another program.
    is_gone: bool,
}

pub struct Collector<'a> {
    pub memory: &'a SharedMemory,
    pub timeline: &'a Timeline<'a>,
    sites: Sites,
    next_sample: Instant,
    /// By serial number, so parents come before their children.
    images: BTreeMap<u64, KnownImage>,
    /// The latest image of each process.
    by_pid: HashMap<u32, u64>,
    /// For each slot, whether a `Thread` is reading its ring.
    is_slot_read: Vec<bool>,
    spare_rings: HashMap<usize, MmapRaw>,
    launches: Launches,
    lossy_images: HashSet<u64>,
    /// Calls were lost, and it is not known whose.
    is_lossy: bool,
    /// False for a process in another pid namespace. Its exit goes unnoticed, so its images last until the recording
    /// ends.
    pub knows_pids: bool,
}

impl<'a> Collector<'a> {
    pub fn new(timeline: &'a Timeline, launches: Launches) -> Self {
        let memory = timeline.memory;
        Self {
            memory,
            timeline,
            sites: Sites::default(),
            next_sample: Instant::now(),
            images: BTreeMap::new(),
            by_pid: HashMap::default(),
            is_slot_read: vec![false; memory.layout().slots],
            spare_rings: HashMap::default(),
            launches,
            lossy_images: HashSet::default(),
            is_lossy: false,
            knows_pids: true,
        }
    }

    /// One round. Returns whether it left work for another.
    ///
    /// The order of the steps matters: each must see everything that had happened when the previous one ran.
    pub fn collect(&mut self, sink: &mut Sink) -> bool {
        let ended = self.find_ended();
        let now = self.timeline.tick();
        self.find_threads(sink);
        self.refresh_threads();
        self.find_losses(sink);

        let is_sampling = Instant::now() >= self.next_sample;
        if is_sampling {
            self.next_sample =
                Instant::now() + SAMPLE_INTERVAL.max(SAMPLE_INTERVAL_PER_IMAGE * self.images.len() as u32);
        }
        let serials: Vec<u64> = self.images.keys().copied().collect();
        for serial in serials {
            self.begin_if_ready(serial, sink);
            self.read(serial, now, is_sampling, sink);
        }
        for serial in ended {
            self.end_if_idle(serial, sink);
        }
        self.images.values().any(|known| known.image.is_none())
    }

    /// Writes everything that has been collected to the file.
    pub fn flush(&mut self, sink: &mut Sink) {
        self.images.values_mut().filter_map(|known| known.image.as_mut()).for_each(|image| image.flush(sink));
        sink.flush();
    }

    /// Ends the recording. If it `is_cut_off`, the program is still running.
    ///
    /// Returns how long the launcher should stay, for programs that are about to load the hook from it.
    pub fn finish(mut self, sink: &mut Sink, is_cut_off: bool) -> Duration {
        // A program that runs on gets a last sample of its resident memory.
        self.next_sample = Instant::now();
        // A running program can keep adding images, but two rounds reach all that there are now.
        if self.collect(sink) && self.collect(sink) && !is_cut_off {
            while self.collect(sink) {}
        }
        self.memory.stop();
        for known in self.images.into_values() {
            known.threads.iter().for_each(|thread| thread.ring.wake());
            known.image.into_iter().for_each(|image| image.end(self.timeline, sink));
        }
        self.memory.discard_rings();
        let time_needed = self.launches.time_still_needed();
        self.launches.finish(is_cut_off, sink);
        time_needed
    }

    /// The images that have ended. One without slots may still be running, since a thread gets a slot only with its
    /// first call.
    fn find_ended(&self) -> Vec<u64> {
        let has_exited = |pid| {
            Pid::from_raw(pid as i32).is_none_or(|pid| rustix::process::test_kill_process(pid) == Err(Errno::SRCH))
        };
        let has_ended = |known: &KnownImage| {
            known.threads.is_empty() && (known.is_gone || (self.knows_pids && has_exited(known.info.pid)))
        };
        self.images.iter().filter(|(_, known)| has_ended(known)).map(|(&serial, _)| serial).collect()
    }

    fn find_threads(&mut self, sink: &mut Sink) {
        for (index, slot) in self.memory.slots().iter().enumerate() {
            if self.is_slot_read[index] || slot.state.load(SeqCst) != Slot::READY {
                continue;
            }
            let Ok(mapping) = self.spare_rings.remove(&index).map_or_else(|| self.memory.map_ring(index), Ok) else {
                // A thread whose ring is never read would wait for ever.
                self.memory.abandon();
                return self.lose_unnamed(sink);
            };
            self.is_slot_read[index] = true;
            let ring = Ring::new(mapping);
            self.known(ring.image()).threads.push(Thread::new(index, ring));
        }
    }

    fn known(&mut self, info: ImageInfo) -> &mut KnownImage {
        if !self.images.contains_key(&info.serial)
            && let Some(earlier) = self.by_pid.insert(info.pid, info.serial)
            && let Some(replaced) = self.images.get_mut(&earlier)
        {
            replaced.is_gone = true;
        }
        let new = || KnownImage { info, threads: Vec::new(), image: None, is_new: true, is_gone: false };
        self.images.entry(info.serial).or_insert_with(new)
    }

    fn refresh_threads(&mut self) {
        let slots = self.memory.slots();
        for thread in self.images.values_mut().flat_map(|known| &mut known.threads) {
            thread.has_ended = slots.get(thread.slot).is_none_or(|slot| !slot.thread.is_held());
            thread.ring.refresh();
        }
    }

    fn find_losses(&mut self, sink: &mut Sink) {
        let (named, has_more) = self.memory.losses();
        for (serial, name) in named {
            if self.lossy_images.insert(serial) {
                let image = self.images.get(&serial).and_then(|known| known.image.as_ref());
                sink.gap(image.map_or(0, |image| image.process), GapCause::Lost, name);
            }
        }
        if has_more || self.memory.is_abandoned() {
            self.lose_unnamed(sink);
        }
    }

    fn lose_unnamed(&mut self, sink: &mut Sink) {
        if !std::mem::replace(&mut self.is_lossy, true) {
            let (cause, name) = (GapCause::Lost, Name::new(b"others"));
            sink.push_process_wide(0, Op::Gap { cause, name });
            sink.note(if self.memory.is_abandoned() { Note::Abandoned } else { Note::Gap { name, cause } });
        }
    }

    fn begin_if_ready(&mut self, serial: u64, sink: &mut Sink) {
        let Some(known) = self.images.get_mut(&serial).filter(|known| known.image.is_none()) else { return };
        let (info, is_new) = (known.info, std::mem::take(&mut known.is_new));
        let forked_from = self.images.get_mut(&info.forked_from).filter(|_| info.forked_from < serial);
        if is_new || forked_from.as_ref().is_some_and(|parent| parent.image.is_none()) {
            return;
        }

        let name = Name::new(before_zero(&info.name));
        let is_attached = info.threads_at_attachment > 0;
        let mut sees_every_call = info.sees_every_call == 1 && !is_attached;
        let mut image = if info.forked_from == 0 {
            let (parent, gap) = self.launches.claim_exec(&info);
            let image = Image::begin(parent, &info, None, sees_every_call && gap.is_none(), self.timeline, sink);
            gap.into_iter().for_each(|cause| sink.gap(image.process, cause, name));
            if is_attached {
                sink.push_process_wide(image.process, Op::Gap { cause: GapCause::Attached, name });
            }
            if info.launches_unseen == 1 {
                sink.note(Note::LaunchesUnseen { name });
            }
            image
        } else {
            let parent = forked_from.and_then(|parent| parent.image.as_mut());
            let announced = self.launches.claim_fork(info.fork);
            sees_every_call &= announced.is_some()
                && !self.lossy_images.contains(&info.forked_from)
                && parent.as_ref().is_none_or(|parent| parent.sees_every_call);
            // For a fork that the hook did not see, the parent's present blocks are the best guess.
            let origin = announced.or_else(|| parent.map(|parent| (parent.process, parent.fork(sink))));
            let (parent, fork) = origin.inspect(|(_, fork)| fork.end()).unzip();
            Image::begin(parent, &info, fork, sees_every_call, self.timeline, sink)
        };
        sink.allocators.add(image.process, before_zero(&info.allocator));
        if let Some(library) = sink.allocators.of(image.process) {
            let name = Name::new(allocator_name(library).as_bytes());
            sink.mark(&Mark::Allocator { process: image.process, name });
        }
        image.calls_in_flight = is_attached.then_some(info.threads_at_attachment);
        self.images.entry(serial).and_modify(|known| known.image = Some(image));
    }

    fn read(&mut self, serial: u64, now: u64, is_sampling: bool, sink: &mut Sink) {
        let Some(KnownImage { image: Some(image), threads, .. }) = self.images.get_mut(&serial) else { return };
        image.sees_every_call &= !self.is_lossy && !self.lossy_images.contains(&serial);
        // It is asked afterwards too, since the sample may be of the program that an exec has put in its place.
        let is_held = |slot: usize| self.memory.slots().get(slot).is_some_and(|slot| slot.thread.is_held());
        let is_running = || threads.iter().any(|thread| is_held(thread.slot));
        let resident = (is_sampling && is_running()).then(|| image.sample_resident(self.timeline)).flatten();
        image.sample = resident.filter(|_| is_running());
        let round = &mut Round { now, timeline: self.timeline, launches: &mut self.launches, sites: &mut self.sites };
        image.read(threads, round, sink);
        for Thread { slot, ring, .. } in threads.extract_if(.., |thread| thread.is_done()) {
            self.spare_rings.insert(slot, ring.into_mapping());
            self.is_slot_read[slot] = false;
            self.memory.slots().get(slot).inspect(|slot| slot.state.store(Slot::FREE, SeqCst));
        }
    }

    fn end_if_idle(&mut self, serial: u64, sink: &mut Sink) {
        if self.images[&serial].threads.is_empty()
            && let Some(KnownImage { info, image: Some(image), .. }) = self.images.remove(&serial)
        {
            image.end(self.timeline, sink);
            if self.by_pid.get(&info.pid) == Some(&serial) {
                self.by_pid.remove(&info.pid);
            }
        }
    }
}
