//! How much memory the workers hold, less the lab's own share.
//!
//! That share is what the empty adapter's worker holds at the same step: the same batch, cells and thread stacks.

use std::time::Duration;

use lmatrace::{Checked, Op, ProcessId, Reader};
use procfs::process::Process;

use super::benchmark::Benchmark;
use super::pace::Marks;
use super::round::{Meter, Pause};
use crate::protocol::batch::Action;

/// A peak of live bytes gets a reading of its own if it tops the earlier ones by this many steps of the plan, and by
/// `LEAST_RISE`.
const RISE_STEPS: u64 = 4;
const LEAST_RISE: u64 = 64 << 10;
/// The processes that are not followed are read this many times less often.
const OTHERS_STRIDE: u32 = 8;

/// Which process is followed over time.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub process: ProcessId,
    pub calls: u64,
    pub peak_live_bytes: u64,
    /// It is read at this many even steps of its calls, and as many of its time.
    pub steps: u32,
    /// How long its workers are left alone after their last call, on their own clock.
    pub idle: Duration,
    /// Whether they are then asked to give memory back.
    pub maintains: bool,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Reading {
    /// The process's calls so far, and the time since its first event if the trace tells.
    pub calls: u64,
    pub time_ns: Option<u64>,
    pub live_bytes: u64,
    pub rss_bytes: u64,
    /// Old kernels do not tell.
    pub pss_bytes: Option<u64>,
}

/// A figure is `None` where the kernel or the trace does not tell.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// The most that any one process held.
    pub peak_rss_bytes: Option<u64>,
    /// What all processes held together, averaged over the program's time.
    pub mean_rss_bytes: Option<u64>,
    /// The rest is about the process that is followed.
    pub end_rss_bytes: Option<u64>,
    pub timeline: Vec<Reading>,
    pub after_idle: Option<Reading>,
    pub after_maintain: Option<u64>,
}

impl Benchmark {
    pub fn memory(&mut self, trace: Reader<'_>, plan: MemoryPlan) -> Result<Vec<Footprint>, lmatrace::Error> {
        Ok(self.run(trace, &Marks::default(), MemoryMeter::new(self, plan))?.footprints)
    }
}

#[derive(Clone, Copy, Default)]
struct Moment {
    calls: u64,
    time: Duration,
    live_bytes: u64,
}

#[derive(Default)]
pub(super) struct State {
    now: Moment,
    /// The moment before the event at which a reading was due.
    due: Moment,
    latest_read: Moment,
    /// The next even steps.
    next_calls: u64,
    next_time: Duration,
    /// Whether the latest event was part of a batch free, which a reading must not cut in two.
    is_in_batch: bool,
    /// The most live bytes at any reading.
    highest_read: u64,
}

pub(super) struct MemoryMeter {
    plan: MemoryPlan,
    duration: Option<Duration>,
    rise: u64,
    pub footprints: Vec<Footprint>,
}

impl MemoryMeter {
    pub fn new(benchmark: &Benchmark, plan: MemoryPlan) -> Self {
        let duration = benchmark.extent.duration.filter(|duration| !duration.is_zero());
        let rise = (plan.peak_live_bytes / u64::from(plan.steps)).saturating_mul(RISE_STEPS).max(LEAST_RISE);
        Self { plan, duration, rise, footprints: vec![Footprint::default(); benchmark.subjects()] }
    }

    fn reading(&self, usage: Usage, Moment { calls, time, live_bytes }: Moment) -> Reading {
        let time_ns = self.duration.map(|_| time.as_nanos() as u64);
        Reading { calls, time_ns, live_bytes, rss_bytes: usage.rss, pss_bytes: usage.pss }
    }

    /// Takes the figures that the plan wants once the followed process has made its last call.
    pub fn after_end(&mut self, state: &State, pause: &mut Pause<'_>) {
        if !pause.is_last || pause.process != self.plan.process {
            return;
        }
        if !self.plan.idle.is_zero() {
            pause.play(Action::Idle, self.plan.idle.as_micros().try_into().unwrap_or(u64::MAX));
            for (subject, usage) in usages(pause) {
                self.footprints[subject].after_idle = Some(self.reading(usage, state.now));
            }
        }
        if self.plan.maintains {
            pause.play(Action::Maintain, 0);
            usages(pause).for_each(|(subject, usage)| self.footprints[subject].after_maintain = Some(usage.rss));
        }
    }

    /// Reads every worker.
    pub fn take(&mut self, state: &mut State, pause: &Pause<'_>) {
        let is_followed = pause.process == self.plan.process;
        let moment = if pause.is_last { state.now } else { state.due };
        let held = moment.time - std::mem::replace(&mut state.latest_read, moment).time;
        for (subject, usage) in usages(pause) {
            let reading = self.reading(usage, moment);
            let footprint = &mut self.footprints[subject];
            footprint.peak_rss_bytes = footprint.peak_rss_bytes.max(Some(usage.peak));
            footprint.mean_rss_bytes = self.duration.map(|duration| {
                let share = held.div_duration_f64(duration) * pause.weight;
                footprint.mean_rss_bytes.unwrap_or(0) + (usage.rss as f64 * share) as u64
            });
            if is_followed {
                footprint.timeline.push(reading);
                footprint.end_rss_bytes = pause.is_last.then_some(usage.rss);
            }
        }
        state.highest_read = state.highest_read.max(moment.live_bytes);
        if moment.time >= state.next_time {
            let stride = if is_followed { 1 } else { OTHERS_STRIDE };
            state.next_time = moment.time.saturating_add(self.longest_idle().saturating_mul(stride));
        }
        if moment.calls >= state.next_calls {
            state.next_calls = moment.calls + self.plan.calls.div_ceil(self.plan.steps.into()).max(1);
        }
    }
}

impl Meter for MemoryMeter {
    type State = State;

    fn longest_idle(&self) -> Duration {
        self.duration.map_or(Duration::MAX, |duration| (duration / self.plan.steps).max(Duration::from_millis(1)))
    }

    #[inline(always)]
    fn is_due(&mut self, state: &mut State, next: &Checked) -> bool {
        let (now, op) = (state.now, &next.event.op);
        let mut is_wanted = now.time >= state.next_time && !now.time.is_zero();
        if let Op::Idle { millis } = *op {
            state.now.time += Duration::from_millis(millis.into());
            // What a burst of calls has left may stay for all of a long pause, or be the peak.
            is_wanted |= state.now.time >= state.next_time && now.calls > state.latest_read.calls;
        } else {
            (state.now.calls, state.now.live_bytes) = (now.calls + u64::from(op.is_call()), next.live_bytes);
        }
        if next.event.process == self.plan.process {
            let is_high = || {
                let is_peak = now.live_bytes == self.plan.peak_live_bytes && now.live_bytes > state.highest_read;
                is_peak || now.live_bytes > state.highest_read.saturating_add(self.rise)
            };
            is_wanted |= now.calls >= state.next_calls || state.now.live_bytes < now.live_bytes && is_high();
        }
        let was_in_batch = std::mem::replace(&mut state.is_in_batch, matches!(op, Op::FreeBatch { .. }));
        // Before the first call there is no thread to play a batch.
        let is_due = is_wanted && now.calls > 0 && !(was_in_batch && state.is_in_batch);
        if is_due {
            state.due = now;
        }
        is_due
    }

    fn read(&mut self, state: &mut State, pause: &mut Pause<'_>) {
        self.take(state, pause);
        self.after_end(state, pause);
    }
}

/// Resident bytes, without the pages of files: code is shared with every other user of a library.
#[derive(Clone, Copy)]
struct Usage {
    rss: u64,
    pss: Option<u64>,
    /// From the kernel's high-water mark, which also sees what came and went between two readings.
    peak: u64,
}

fn usages<'a>(pause: &'a Pause<'_>) -> impl Iterator<Item = (usize, Usage)> + 'a {
    let lab = pause.worker(0).and_then(|worker| Usage::of(&worker.process()?));
    let candidates = pause.subjects().skip(1);
    candidates.filter_map(move |(subject, worker)| Some((subject, Usage::of(&worker.process()?)?.less(lab?))))
}

impl Usage {
    fn of(worker: &Process) -> Option<Self> {
        let status = worker.status().ok()?;
        let bytes = |kibibytes: Option<u64>| Some(kibibytes? << 10);
        // The sums in `status` lag behind by some pages for each thread or processor; `smaps_rollup` counts.
        let rollup = worker.smaps_rollup().ok().and_then(|rollup| rollup.memory_map_rollup.0.into_iter().next());
        let counted = |key: &str| rollup.as_ref()?.extension.map.get(key).copied();
        let rss = counted("Anonymous").or(bytes(status.rssanon))? + bytes(status.rssshmem)?;
        let pss = counted("Pss_Anon").zip(counted("Pss_Shmem")).map(|(own, shared)| own + shared);
        Some(Self { rss, pss, peak: rss + bytes(status.vmhwm)?.saturating_sub(bytes(status.vmrss)?) })
    }

    fn less(self, lab: Self) -> Self {
        let rss = self.rss.saturating_sub(lab.rss);
        let pss = self.pss.zip(lab.pss).map(|(all, lab)| all.saturating_sub(lab).min(rss));
        Self { rss, pss, peak: self.peak.saturating_sub(lab.peak).max(rss) }
    }
}
