//! Tells whether two reduced failures have one cause.
//!
//! That takes two kinds of evidence. Variations of both traces must lead to a common symptom, and the longer trace must
//! contain what the shorter one cannot do without. Either alone would join two bugs that both damage the heap.

mod symptoms;
mod trigger;

use std::collections::BTreeSet;
use std::time::Duration;

use lma_replayer::{Replayer, Signature};

use crate::Reduced;
use trigger::Trigger;

#[derive(Debug)]
pub struct Cause {
    signature: Signature,
    symptoms: BTreeSet<Signature>,
    trigger: Trigger,
}

impl Cause {
    /// It runs variations of the trace for about `time`. A trace whose reduction was cut short may have events that it
    /// does not need.
    pub fn of(reduced: &Reduced, is_cut_short: bool, replayer: &Replayer, time: Duration) -> Self {
        Self {
            signature: symptoms::general(&reduced.finding.signature),
            symptoms: symptoms::of(reduced, replayer, time),
            trigger: Trigger::of(reduced, is_cut_short),
        }
    }

    /// `other` is the one with the longer trace.
    pub fn explains(&self, other: &Self) -> bool {
        let damages = |cause: &Self| cause.symptoms.iter().any(symptoms::is_damage);
        let mut common = self.symptoms.intersection(&other.symptoms);
        // A race of free-running threads shows too rarely for its variations to tell anything.
        let is_related = common.any(|symptom| *symptom == self.signature || symptoms::is_damage(symptom))
            || (self.trigger.is_flaky || other.trigger.is_flaky) && damages(self) && damages(other);
        is_related && self.trigger.is_within(&other.trigger)
    }
}
