//! Turns the times of a trace into `idle` events, which move a candidate's clock and take no real time.

use std::cell::Cell;
use std::time::Duration;

use foldhash::HashMap;
use lmatrace::{Checked, Error, Event, Mark, Op, ProcessId, Reader, SiteId, ThreadId};

/// The pace that is assumed for a trace without times.
pub const CALLS_PER_MILLISECOND: u64 = 4096;
/// In a long trace, the clock moves in steps of more than a millisecond, so that there are no more than this.
const MOST_STEPS: u128 = 200_000;
const NANOS_PER_MILLI: u64 = 1_000_000;

/// What the marks say about the event that was read last.
#[derive(Default)]
pub(super) struct Marks {
    pub site: Cell<Option<SiteId>>,
    pub anonymous_bytes: Cell<Option<u64>>,
}

/// The events of the processes that are replayed. Those that it adds have the number 0.
pub(super) struct Paced<'a, 'r, F> {
    trace: Reader<'r>,
    is_replayed: F,
    marks: &'a Marks,
    /// `None` if no time is to pass.
    step_millis: Option<u64>,
    /// The time that each process's candidate has been told.
    told: HashMap<ProcessId, u64>,
    /// The process of the latest event, and whether it is replayed. Events come in long runs from one process.
    latest: Option<(ProcessId, bool)>,
    /// How many more events can pass before the time is looked at again.
    unchecked: u64,
    held: Option<Checked>,
}

impl<'a, 'r, F: Fn(ProcessId) -> bool> Paced<'a, 'r, F> {
    pub fn new(trace: Reader<'r>, duration: Option<Duration>, marks: &'a Marks, is_replayed: F) -> Self {
        let step = duration.map_or(1, |duration| duration.as_millis().div_ceil(MOST_STEPS).max(1) as u64);
        let step_millis = (trace.header().profile != lmatrace::Profile::Collector).then_some(step);
        Self {
            trace,
            is_replayed,
            marks,
            step_millis,
            told: HashMap::default(),
            latest: None,
            unchecked: 0,
            held: None,
        }
    }

    /// The time that passes before this event.
    #[inline(never)]
    fn idle_before(
        &mut self,
        Checked { event: Event { process, op, .. }, .. }: &Checked,
        is_due: bool,
    ) -> Option<Checked> {
        // These belong to the event before or after them, or are not replayed.
        if matches!(op, Op::FreeBatch { .. } | Op::Begin { .. } | Op::Gap { .. }) || op.is_scheduling() {
            return None;
        }
        let streams = self.trace.streams();
        self.marks.anonymous_bytes.set(streams.resident(*process).and_then(|resident| resident.anonymous));
        let (step, time) = (self.step_millis?, streams.time(*process).map(|ns| ns / NANOS_PER_MILLI));
        if is_due {
            self.unchecked = CALLS_PER_MILLISECOND;
        }
        // Its first event is when its heap begins.
        let is_new = !self.told.contains_key(process);
        let told = self.told.entry(*process).or_insert(time.unwrap_or(0));
        let millis = time.map_or(u64::from(is_due && !is_new), |time| time.saturating_sub(*told));
        let millis = if millis >= step || time.is_none() { millis } else { 0 };
        *told += millis;
        if matches!(*op, Op::End) {
            self.told.remove(process);
        }
        idle(*process, millis)
    }

    /// The time from the last event of a process that has not ended to the end of the recording.
    #[cold]
    fn idle_at_end(&mut self) -> Option<Checked> {
        while let Some(&process) = self.told.keys().next() {
            let (told, streams) = (self.told.remove(&process)?, self.trace.streams());
            self.marks.anonymous_bytes.set(streams.resident(process).and_then(|resident| resident.anonymous));
            let millis = streams.time(process).map_or(0, |ns| (ns / NANOS_PER_MILLI).saturating_sub(told));
            if millis > 0 {
                return idle(process, millis);
            }
        }
        None
    }
}

fn idle(process: ProcessId, millis: u64) -> Option<Checked> {
    let op = Op::Idle { millis: millis.try_into().unwrap_or(u32::MAX) };
    // A process that waits its turn is validated again, so the event is on a thread of its own.
    let event = Event { process, ..Event::new(ThreadId::MAX, op) };
    (millis > 0).then_some(Checked { event, number: 0, slot: 0, generation: 0, live_bytes: 0 })
}

impl<F: Fn(ProcessId) -> bool> Iterator for Paced<'_, '_, F> {
    type Item = Result<Checked, Error>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.held.is_some() {
            return self.held.take().map(Ok);
        }
        let mut has_news = false;
        loop {
            let on_mark = &mut |mark: &Mark| {
                has_news |= !mark.is_about_sites();
                Ok(())
            };
            let checked = match self.trace.read_with(on_mark) {
                Ok(Some(checked)) => checked,
                Ok(None) => return self.idle_at_end().map(Ok),
                Err(error) => return Some(Err(error)),
            };
            let process = checked.event.process;
            if self.latest.is_none_or(|latest| latest.0 != process) {
                (self.latest, has_news) = (Some((process, (self.is_replayed)(process))), true);
            }
            if self.latest.is_some_and(|latest| latest.1) {
                self.marks.site.set(self.trace.streams().site(checked.number));
                let is_due = self.unchecked == 0;
                self.unchecked = self.unchecked.saturating_sub(1);
                if (has_news || is_due || matches!(checked.event.op, Op::End))
                    && let Some(idle) = self.idle_before(&checked, is_due)
                {
                    self.held = Some(checked);
                    return Some(Ok(idle));
                }
                return Some(Ok(checked));
            }
        }
    }
}
