//! What a trace asks for, whichever allocator serves it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use lma_replayer::measure::CALLS_PER_MILLISECOND;
use lmatrace::{Entry, Mark, Name, Op, ProcessId, ProcessSummary, Reader, Summary, ThreadId};
use serde::Serialize;

use crate::exits::Exits;
use crate::fills::{Fills, Follower};

/// The share of calls that other threads than their process's first must make for a workload to count as threaded.
const THREADED_SHARE: f64 = 0.01;

pub(crate) const PAGE: u64 = 4096;
/// A larger block may be a reservation, so it counts as no more work than one of this size.
const LARGEST_COUNTED_BLOCK: u64 = 64 << 20;

/// In both histograms, entry `i` counts the values up to 2^i that the entry before it does not.
#[derive(Clone, Debug, Serialize)]
pub struct Workload {
    #[serde(flatten)]
    pub summary: Summary,
    /// Over all processes at one time.
    pub peak_live_bytes: u64,
    pub is_threaded: bool,
    pub is_collector: bool,
    /// The bytes of the requests that succeeded.
    pub sizes: Vec<u64>,
    /// For each freed object, the calls that its process made from its creation to its free.
    pub lifetimes: Vec<u64>,
    pub never_freed: u64,
    /// For each process that makes calls, their number plus the pages that they ask for.
    #[serde(skip)]
    pub(crate) work: BTreeMap<ProcessId, u64>,
    /// How many of the calls are to `operator new`.
    #[serde(skip)]
    pub(crate) new_calls: u64,
    /// How long the program ran, if the trace has times or `idle` events.
    #[serde(skip)]
    pub(crate) duration: Option<Duration>,
    /// For each process that has samples of its resident memory, how far it used its large blocks.
    #[serde(skip)]
    pub(crate) fills: BTreeMap<ProcessId, Fills>,
    /// For each process, the `detach` events of the threads that never exited.
    #[serde(skip)]
    pub(crate) cut_off: BTreeMap<ProcessId, Arc<[u64]>>,
    /// The most objects that each process has had live at once.
    #[serde(skip)]
    pub(crate) peak_objects: BTreeMap<ProcessId, u64>,
    /// The most of any one process, as in `LiveBlocks::peaks`.
    #[serde(skip)]
    filled_peaks: Vec<u64>,
}

#[derive(Default)]
struct Process {
    first_thread: Option<ThreadId>,
    calls: u64,
    pages: u64,
    live_bytes: u64,
    blocks: LiveBlocks,
    follower: Follower,
    exits: Exits,
    idle_millis: u64,
    /// The value of `calls` when each slot's object was created.
    births: Vec<u64>,
}

/// Follows how much memory a process's blocks would take if only those up to some size were filled.
#[derive(Default)]
struct LiveBlocks {
    /// The bytes beyond the first page of the live blocks. Entry `i` is for those up to `PAGE << i` that the entry
    /// before it does not count.
    tails: Vec<u64>,
    /// Entry `i` is the peak if the blocks up to `PAGE << i` are filled. The last one holds for any larger size.
    peaks: Vec<u64>,
    /// The most live bytes since `tails` last changed, which `peaks` does not include yet.
    recent_peak: u64,
}

impl LiveBlocks {
    /// A block changes its size, which is 0 before and after its life.
    #[inline]
    fn resize(&mut self, old: u64, new: u64, live_bytes: u64) {
        if old.max(new) > PAGE {
            let class = |size: u64| (u64::BITS - (size.saturating_sub(1) / PAGE).leading_zeros()) as usize;
            self.tails.resize(self.tails.len().max(class(old.max(new)) + 1), 0);
            self.update_peaks();
            self.tails[class(old)] = self.tails[class(old)].saturating_sub(old.saturating_sub(PAGE));
            self.tails[class(new)] = self.tails[class(new)].saturating_add(new.saturating_sub(PAGE));
        }
        self.recent_peak = self.recent_peak.max(live_bytes);
    }

    fn update_peaks(&mut self) {
        self.peaks.resize(self.tails.len().max(1), self.peaks.last().copied().unwrap_or(0));
        let mut filled = std::mem::take(&mut self.recent_peak);
        for (class, peak) in self.peaks.iter_mut().enumerate().rev() {
            *peak = filled.max(*peak);
            filled = filled.saturating_sub(self.tails.get(class).copied().unwrap_or(0));
        }
    }
}

impl Workload {
    /// Also validates the whole trace.
    pub(crate) fn of(mut trace: Reader<'_>) -> Result<Self, lmatrace::Error> {
        let mut processes = HashMap::<ProcessId, Process>::default();
        let (mut sizes, mut lifetimes) = (Vec::new(), Vec::new());
        let (mut live_bytes, mut peak_live_bytes, mut side_calls, mut new_calls) = (0u64, 0, 0, 0);
        let (mut work, mut filled_peaks) = (BTreeMap::new(), vec![0; u64::BITS as usize]);
        let (mut fills, mut peak_objects, mut idle_millis) = (BTreeMap::new(), BTreeMap::new(), 0);
        let (mut cut_off, is_recorded) = (BTreeMap::new(), trace.header().origin == lmatrace::Origin::Recorded);
        let mut end = |id, mut process: Process| {
            fills.extend(process.follower.finish().map(|it| (id, it)));
            cut_off.extend(is_recorded.then(|| (id, process.exits.cut_off())));
            peak_objects.insert(id, process.births.len() as u64);
            idle_millis = process.idle_millis.max(idle_millis);
            work.extend((process.calls > 0).then_some((id, process.calls + process.pages)));
            process.blocks.update_peaks();
            let own = &process.blocks.peaks;
            for (class, peak) in filled_peaks.iter_mut().enumerate() {
                *peak = own[class.min(own.len() - 1)].max(*peak);
            }
        };
        while let Some(checked) = trace.read_with(&mut |mark| {
            if let Some(process) = mark.process().and_then(|id| processes.get_mut(&id)) {
                process.follower.mark(mark);
                if let Mark::Time { ns, .. } = *mark {
                    process.exits.now_ns = ns;
                }
            }
            Ok(())
        })? {
            let (op, slot) = (checked.event.op, checked.slot as usize);
            if matches!(op, Op::End) {
                let ended = processes.remove(&checked.event.process).unwrap_or_default();
                live_bytes = live_bytes.saturating_sub(ended.live_bytes);
                end(checked.event.process, ended);
            }
            if op.is_process_wide() {
                continue;
            }
            let process = processes.entry(checked.event.process).or_default();
            process.calls += u64::from(op.is_call());
            new_calls += u64::from(matches!(op, Op::Alloc { via: Entry::New, .. }));
            side_calls += u64::from(
                op.is_call() && *process.first_thread.get_or_insert(checked.event.thread) != checked.event.thread,
            );
            live_bytes = live_bytes.saturating_sub(process.live_bytes).saturating_add(checked.live_bytes);
            if let Op::Idle { millis } = op {
                process.idle_millis += u64::from(millis);
            }
            process.follower.push(&checked);
            process.exits.push(&checked);
            if checked.live_bytes != process.live_bytes {
                let new = op.size().unwrap_or(0);
                let old = process.live_bytes.saturating_add(new).saturating_sub(checked.live_bytes);
                process.blocks.resize(old, new, checked.live_bytes);
                process.pages += new.saturating_sub(old).min(LARGEST_COUNTED_BLOCK) / PAGE;
            }
            process.live_bytes = checked.live_bytes;
            peak_live_bytes = live_bytes.max(peak_live_bytes);

            if let Some(size) = op.size().filter(|_| op.is_call() && !op.failed()) {
                count(&mut sizes, size);
            }
            if op.creates() && op.object().is_some() {
                process.births.resize(process.births.len().max(slot + 1), 0);
                process.births[slot] = process.calls;
            } else if op.frees() {
                count(&mut lifetimes, process.calls - process.births[slot]);
            }
        }
        processes.into_iter().for_each(|(id, process)| end(id, process));
        let is_collector = trace.header().profile == lmatrace::Profile::Collector;
        let summary = trace.finish()?;
        let never_freed = summary.processes.iter().map(|process| process.live_objects_at_end).sum();
        let is_threaded = side_calls as f64 > summary.calls as f64 * THREADED_SHARE;
        let stated =
            (idle_millis > 0).then(|| Duration::from_millis(idle_millis + summary.calls / CALLS_PER_MILLISECOND));
        let duration = summary.duration_ns.map(Duration::from_nanos).or(stated);
        Ok(Self {
            duration,
            fills,
            cut_off,
            peak_objects,
            summary,
            peak_live_bytes,
            is_threaded,
            is_collector,
            sizes,
            lifetimes,
            never_freed,
            work,
            new_calls,
            filled_peaks,
        })
    }

    /// The most that one process holds if blocks up to `limit`, a power of two, are filled, and a page of the others.
    pub(crate) fn filled_peak(&self, limit: u64) -> u64 {
        self.filled_peaks[(limit / PAGE).ilog2() as usize]
    }

    /// How many processes of the largest one's size it takes to hold what all have live at one time.
    pub(crate) fn overlap(&self) -> u64 {
        (self.peak_live_bytes as f64 / self.largest_process().peak_live_bytes.max(1) as f64).round().max(1.0) as u64
    }

    /// The allocator that served most of the work, if the trace names it.
    pub(crate) fn allocator(&self) -> Option<Name> {
        let mut work = BTreeMap::<Option<Name>, u64>::new();
        for process in &self.summary.processes {
            *work.entry(process.allocator).or_default() += self.work.get(&process.process).unwrap_or(&0);
        }
        work.into_iter().max_by_key(|&(_, work)| work)?.0
    }

    /// The one whose memory is followed over time.
    pub(crate) fn largest_process(&self) -> &ProcessSummary {
        let processes = self.summary.processes.iter().filter(|process| process.calls > 0);
        processes.max_by_key(|process| (process.peak_live_bytes, process.calls)).expect("a call has a process")
    }
}

#[inline]
fn count(histogram: &mut Vec<u64>, value: u64) {
    let bucket = value.next_power_of_two().ilog2() as usize;
    if bucket >= histogram.len() {
        histogram.resize(bucket + 1, 0);
    }
    histogram[bucket] += 1;
}
