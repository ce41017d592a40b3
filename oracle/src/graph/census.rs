//! Statistics of what a collector did during a trace. They are reported, and never judged.

use std::fmt;

use lmatrace::ObjectId;
use serde::{Deserialize, Serialize};

const LISTED_OBJECTS: u64 = 256;

/// Bytes are those that were asked for: eight for each slot, and the data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub objects: u64,
    pub allocated_bytes: u64,
    pub freed_objects: u64,
    /// Garbage that the latest completed collection left, floating or retained conservatively.
    pub retained_bytes: Option<u64>,
    /// The most that any completed collection left.
    pub peak_retained_bytes: Option<u64>,
    /// Counted at the latest inspection.
    pub reachable_objects: u64,
    pub weak_slots_cleared: u64,
    pub finalizers_run: u64,
    /// Events that were not made, since the mutator had no way to an object or the collector declined it.
    pub skipped: u64,
    /// The runtime's own requests for memory that were refused.
    #[serde(default)]
    pub refusals: u64,
    /// The steps after which only what the collector reported was checked, and not the whole heap.
    #[serde(default)]
    pub partly_checked_steps: u64,
    /// The first objects that were freed, by event.
    pub freed: Vec<Freed>,
    /// What is left at the end, if that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
}

/// The bytes that are not freed, by the reason for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub reachable_bytes: u64,
    /// For a pin, or for a finalizer that has yet to run or has only just run.
    pub held_bytes: u64,
    /// Garbage that has not yet been through as many full collections as the contract allows.
    pub floating_bytes: u64,
    /// Garbage that has outlived a full collection, where the contract promises nothing.
    pub conservative_bytes: u64,
    /// Garbage that has outlived what the contract allows.
    pub leaked_bytes: u64,
    /// Those that were asked about, or else those that keep the most alive.
    pub objects: Vec<Retained>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retained {
    pub object: ObjectId,
    /// Its own, and those of all that would go with it. 0 if it is gone.
    pub bytes: u64,
    /// The shortest path to it, or why there is none.
    pub path: String,
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reachable_bytes, held_bytes, floating_bytes, conservative_bytes, leaked_bytes, objects } = self;
        writeln!(f, "still alive: {reachable_bytes} bytes reachable, {held_bytes} held for pins and finalizers")?;
        write!(
            f,
            "garbage: {floating_bytes} bytes floating, {conservative_bytes} retained conservatively, {leaked_bytes} leaked"
        )?;
        objects.iter().try_for_each(|it| write!(f, "\n  o{} alone keeps {} bytes: {}", it.object, it.bytes, it.path))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freed {
    pub event: u64,
    /// In ascending order.
    pub objects: Vec<ObjectId>,
}

impl Census {
    pub(super) fn note_freed(&mut self, event: u64, object: ObjectId) {
        self.freed_objects += 1;
        match self.freed.last_mut() {
            _ if self.freed_objects > LISTED_OBJECTS => {}
            Some(Freed { event: latest, objects }) if *latest == event => {
                objects.insert(objects.partition_point(|&earlier| earlier < object), object);
            }
            _ => self.freed.push(Freed { event, objects: vec![object] }),
        }
    }

    pub(super) fn note_retained(&mut self, bytes: u64) {
        self.retained_bytes = Some(bytes);
        self.peak_retained_bytes = self.peak_retained_bytes.max(Some(bytes));
    }

    /// Adds the counts of another process of the same trace.
    pub fn absorb(&mut self, other: Self) {
        self.objects += other.objects;
        self.allocated_bytes += other.allocated_bytes;
        self.freed_objects += other.freed_objects;
        self.retained_bytes = self.retained_bytes.into_iter().chain(other.retained_bytes).reduce(|sum, it| sum + it);
        self.peak_retained_bytes = self.peak_retained_bytes.max(other.peak_retained_bytes);
        self.reachable_objects += other.reachable_objects;
        self.weak_slots_cleared += other.weak_slots_cleared;
        self.finalizers_run += other.finalizers_run;
        self.skipped += other.skipped;
        self.refusals += other.refusals;
        self.partly_checked_steps += other.partly_checked_steps;
        self.freed.extend(other.freed);
        self.retention = other.retention.or(self.retention.take());
    }
}

impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it freed {} of {} objects, ", self.freed_objects, self.objects)?;
        write!(f, "cleared {} weak slot(s) and ran {} finalizer(s)", self.weak_slots_cleared, self.finalizers_run)?;
        if let Some((latest, peak)) = self.retained_bytes.zip(self.peak_retained_bytes) {
            write!(f, "\nits last collection left {latest} bytes of garbage, and none left more than {peak}")?;
        }
        if self.refusals > 0 {
            write!(f, "\nit was refused memory {} time(s)", self.refusals)?;
        }
        if self.skipped > 0 {
            write!(
                f,
                "\n{} event(s) were skipped: an object was out of reach, or the collector declined or had no memory",
                self.skipped
            )?;
        }
        self.retention.iter().try_for_each(|retention| write!(f, "\n{retention}"))
    }
}

/// What one event caused, which the fuzzer uses as feedback.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    pub was_made: bool,
    /// The collector did some work.
    pub collected: bool,
    pub freed: bool,
    pub cleared: bool,
    pub finalized: bool,
}

impl Effects {
    pub fn bits(self) -> u64 {
        [self.finalized, self.cleared, self.freed, self.was_made]
            .into_iter()
            .fold(0, |bits, it| bits << 1 | u64::from(it))
    }
}
