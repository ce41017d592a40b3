//! The rules that every trace obeys, checked one event at a time.

mod collector;
mod heaps;
mod objects;
mod order;

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::budget::Budget;
use crate::*;
use collector::Rules;
use heaps::{Context, Heaps};
use objects::{Object, Objects};
use order::Order;

/// Distinct gaps that a summary lists by name; further ones are counted without it.
const NAMED_GAPS: usize = 1000;

/// A valid event, with what follows from the events before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checked {
    pub event: Event,
    pub number: u64,
    /// For an event with an object: an index, dense in its process, that is the object's while it lives.
    pub slot: u32,
    /// For an event with an object: how many reallocs of it have succeeded, this one included.
    pub generation: u32,
    /// Requested bytes live in the process after this event.
    pub live_bytes: u64,
}

#[derive(Default)]
struct Process {
    objects: Objects,
    order: Order,
    graph: Rules,
    heaps: Option<Box<Heaps>>,
    /// The thread of the latest event, if it is still attached.
    running: Option<ThreadId>,
    is_unloaded: bool,
    summary: ProcessSummary,
}

impl Process {
    #[cold]
    fn check_heaps(&mut self, event: Event, number: u64, is_new_thread: bool) -> Result<(), Violation> {
        let slot = event.op.object().and_then(|object| self.objects.find(object));
        let context = Context {
            number,
            threads: self.order.threads() + u64::from(is_new_thread),
            latest_barrier: self.order.latest_barrier(),
            used_at: slot.map(|slot| self.objects.at(slot).used_at),
        };
        self.heaps.get_or_insert_default().check(event, context)
    }

    fn summary(&self) -> ProcessSummary {
        ProcessSummary {
            threads: self.order.threads(),
            live_objects_at_end: self.objects.len(),
            ..self.summary.clone()
        }
    }
}

/// Its memory follows the live objects, not the length of the trace.
#[derive(Default)]
pub struct Validator {
    quota: Option<u64>,
    allows_abuse: bool,
    is_collector: bool,
    budget: Budget,
    events: u64,
    threads: u64,
    /// How many edges the searches for indirect paths have looked at.
    search_steps: u64,
    // These three are current counts, summed over all processes.
    live_objects: u64,
    attached_threads: u64,
    pairs: u64,
    /// The process of the latest event, kept out of the map to save a lookup.
    current: Option<Box<Process>>,
    others: HashMap<ProcessId, Box<Process>>,
    ended: HashMap<ProcessId, ProcessSummary>,
    gaps: BTreeMap<(GapCause, Name), u64>,
}

impl Validator {
    pub fn new(header: &Header) -> Self {
        Self::within(header, Budget::default())
    }

    pub(crate) fn within(header: &Header, budget: Budget) -> Self {
        let (allows_abuse, is_collector) = (header.profile == Profile::Misuse, header.profile == Profile::Collector);
        Self { quota: header.quota, allows_abuse, is_collector, budget, ..Self::default() }
    }

    /// The number of events accepted so far.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// Accepts the next event. After a refusal the trace can go on as if that event were absent.
    #[inline(always)]
    pub fn check(&mut self, event: Event) -> Result<Checked, Violation> {
        let number = self.events + 1;
        self.budget.check(Resource::Events, number)?;
        let mut checked = Checked { event, number, slot: 0, generation: 0, live_bytes: 0 };
        if event.op.is_process_wide() {
            self.check_process_wide(event)?;
        } else {
            if self.current.as_ref().is_none_or(|process| process.summary.process != event.process) {
                self.enter(event.process)?;
            }
            self.check_in_thread(&mut checked)?;
        }
        self.events = number;
        Ok(checked)
    }

    /// As [`Validator::check`], but the error has the number of the event.
    #[inline]
    pub fn accept(&mut self, event: Event) -> Result<Checked, Error> {
        self.check(event).map_err(|violation| Error::Invalid { number: self.events + 1, line: None, violation })
    }

    /// Makes `id` the current process, and says whether it is new.
    fn enter(&mut self, id: ProcessId) -> Result<bool, Violation> {
        if let Some(previous) = self.current.take() {
            self.others.insert(previous.summary.process, previous);
        }
        self.current = self.others.remove(&id);
        if self.current.is_some() {
            return Ok(false);
        }
        if self.ended.contains_key(&id) {
            return Err(Violation::EndedProcess(id));
        }
        self.budget.check(Resource::Processes, (self.others.len() + self.ended.len()) as u64 + 1)?;
        self.budget.check(Resource::LiveProcesses, self.others.len() as u64 + 1)?;
        self.current.insert(Box::default()).summary.process = id;
        Ok(true)
    }

    #[cold]
    fn check_process_wide(&mut self, event: Event) -> Result<(), Violation> {
        if let Op::Gap { cause, name } = event.op {
            let named = self.gaps.len() < NAMED_GAPS || self.gaps.contains_key(&(cause, name));
            *self.gaps.entry((cause, if named { name } else { Name::default() })).or_default() += 1;
            return Ok(());
        }
        let is_new = self.enter(event.process)?;
        let process = self.current.as_mut().expect("just entered");
        match event.op {
            Op::Begin { .. } if !is_new => return Err(Violation::LateBegin(event.process)),
            Op::Begin { parent, name } => (process.summary.parent, process.summary.name) = (parent, name),
            _ => {
                self.live_objects -= process.objects.len();
                self.attached_threads -= process.order.attached_threads();
                self.pairs -= process.order.pairs();
                self.ended.insert(event.process, process.summary());
                self.current = None;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn check_in_thread(&mut self, checked: &mut Checked) -> Result<(), Violation> {
        let Checked { event: Event { thread, after, op, .. }, number, .. } = *checked;
        let process = self.current.as_deref_mut().expect("entered by the caller");

        let attached = if process.running == Some(thread) { Some(true) } else { process.order.is_attached(thread) };
        match attached {
            // The thread's exit was preempted.
            Some(false) if matches!(op, Op::Resume) && after.is_none() => {
                checked.live_bytes = process.summary.live_bytes_at_end;
                return Ok(());
            }
            Some(false) => return Err(Violation::DetachedThread(thread)),
            Some(true) if matches!(op, Op::Attach) => return Err(Violation::LateAttach(thread)),
            _ if self.is_collector => process.graph.check(&process.objects, thread, op)?,
            _ if matches!(op, Op::Graph(_)) => return Err(Violation::CollectorEvent),
            _ if matches!(op, Op::Abuse { .. }) && !self.allows_abuse => return Err(Violation::Abuse),
            _ if matches!(op, Op::Destructor { round } if !(1..=DESTRUCTOR_ROUNDS).contains(&round)) => {
                return Err(Violation::Round);
            }
            _ if process.is_unloaded && !op.can_follow_unload() => return Err(Violation::Unloaded),
            _ => {}
        }
        if attached.is_none() {
            self.budget.check(Resource::Threads, self.threads + 1)?;
            self.budget.check(Resource::LiveThreads, self.attached_threads + 1)?;
        }
        if let Some(source) = after {
            if source == thread || process.order.is_attached(source).is_none() {
                return Err(Violation::Cycle(source));
            }
            self.budget.check(Resource::ThreadPairs, self.pairs + 1)?;
        }
        if process.heaps.is_some() || matches!(op, Op::Call(_)) {
            process.check_heaps(checked.event, number, attached.is_none())?;
        }

        if let Some(id) = op.object() {
            let mut object = Object { size: 0, used_at: number, used_by: thread, generation: 0 };
            let found = process.objects.find(id);
            match (found, op.creates()) {
                (None, false) => return Err(Violation::DeadObject(id)),
                (Some(_), true) => return Err(Violation::LiveObject(id)),
                (None, true) => self.budget.check(Resource::LiveObjects, self.live_objects + 1)?,
                (Some(slot), false) => {
                    let Object { size, used_at, used_by: owner, generation } = *process.objects.at(slot);
                    if owner != thread && !process.order.leads_directly(owner, used_at, thread, after) {
                        if self.search_steps > limits::SEARCH_STEPS + number * limits::SEARCH_STEPS_PER_EVENT {
                            return Err(Violation::Indirect { owner });
                        }
                        let steps = process.order.search(owner, used_at, thread, after);
                        self.search_steps += steps.ok_or(Violation::Unordered { object: id, owner })? as u64;
                    }
                    (object.size, object.generation) = (size, generation);
                }
            }

            let others_live = process.summary.live_bytes_at_end - object.size;
            if let Some(size) = op.size().filter(|_| !op.failed()) {
                check_request(size, op.align(), others_live, self.quota)?;
                object.size = size;
                object.generation = object.generation.wrapping_add(found.is_some().into());
            }

            checked.generation = object.generation;
            checked.slot = match found {
                None => {
                    self.live_objects += 1;
                    process.objects.insert(id, object)
                }
                Some(slot) if op.frees() => {
                    self.live_objects -= 1;
                    process.objects.remove(id, slot);
                    object.size = 0;
                    slot
                }
                Some(slot) => {
                    *process.objects.at(slot) = object;
                    slot
                }
            };
            process.summary.live_bytes_at_end = others_live + object.size;
            process.summary.peak_live_bytes = process.summary.peak_live_bytes.max(others_live + object.size);
        }

        if attached.is_none() {
            self.threads += 1;
            self.attached_threads += 1;
            process.order.attach(thread);
        }
        if let Some(source) = after {
            self.pairs += u64::from(process.order.add_edge(number, source, thread));
        }
        if let Some(heaps) = &mut process.heaps {
            heaps.accept(checked.event, number);
        }
        process.running = Some(thread);
        process.summary.calls += u64::from(op.is_call());
        process.summary.failed_calls += u64::from(op.failed());
        match op {
            Op::Detach => {
                self.attached_threads -= 1;
                self.pairs -= process.order.detach(thread);
                process.running = None;
            }
            Op::Misuse { kind } => {
                process.summary.misuses += 1;
                process.summary.first_misuse.get_or_insert(kind);
                process.summary.first_misuse_event.get_or_insert(number);
            }
            Op::Graph(op) => process.graph.accept(thread, op, checked.slot),
            _ if op.is_barrier() => {
                process.is_unloaded |= matches!(op, Op::Unload);
                process.order.barrier(number);
            }
            _ => {}
        }
        checked.live_bytes = process.summary.live_bytes_at_end;
        Ok(())
    }

    /// The totals of the events so far, for a trace that ends in this way.
    pub fn summary(&self, ending: Ending) -> Summary {
        let running = self.current.iter().chain(self.others.values()).map(|process| process.summary());
        let mut processes: Vec<_> = running.chain(self.ended.values().cloned()).collect();
        processes.sort_by_key(|process| process.process);
        Summary {
            duration_ns: None,
            has_sites: false,
            sample_bytes: None,
            complete: ending != Ending::CutShort && self.gaps.is_empty(),
            ending,
            events: self.events,
            calls: processes.iter().map(|process| process.calls).sum(),
            processes,
            gaps: self.gaps.iter().map(|(&(cause, name), &times)| Gap { cause, name, times }).collect(),
        }
    }
}

/// Whether a request can have succeeded.
#[inline]
fn check_request(size: u64, align: Option<u64>, others_live: u64, quota: Option<u64>) -> Result<(), Violation> {
    let live = others_live.saturating_add(size);
    match (align, quota) {
        _ if live > limits::OBJECT_BYTES => Err(Violation::Overflow),
        (Some(align), _) if !align.is_power_of_two() => Err(Violation::Alignment(align)),
        (_, Some(quota)) if live > quota => Err(Violation::Quota { live, quota }),
        _ => Ok(()),
    }
}
