//! Tells whether two reduced failures have one cause.
//!
//! How a damaged heap fails is mostly chance, so a cause is known by what its failures cannot do without. That is found by
//! experiment: each ingredient is taken out of the trace in turn.

mod experiments;
mod ingredient;
mod race;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lma_minimizer::race::is_preempted;
use lma_replayer::{Kind, Replayer, Signature};
use lmatrace::Trace;

use crate::confirm::{Reduced, serial};
pub use experiments::is_damage;
use experiments::{Experiments, general};
use ingredient::{Ingredient, LARGE_BYTES, SMALL_BYTES};
use race::Place;

/// After this long, the experiments on one failure are cut to the fewest that will do.
const TIME: Duration = Duration::from_secs(2);
/// A trace this short has little to spare, however its reduction ended.
const FEW_CALLS: u64 = 12;
const MANY_CALLS: u64 = 100;
const CALLS_FOR_A_REALLOC: u64 = 7;
/// In a longer trace, a size may be needed only for the number of its blocks that fill a page.
const CALLS_FOR_ONE_SIZE: u64 = 4;

#[derive(Debug)]
pub struct Cause {
    signature: Signature,
    symptoms: BTreeSet<Signature>,
    needs: BTreeSet<Ingredient>,
    place: Option<Place>,
    /// Of the trace's requests, if its reduction has lowered them as far as it can.
    largest_size: Option<u64>,
    is_reduced: bool,
}

fn experiments<'a>(failure: &'a Reduced, replayer: &'a Replayer) -> Experiments<'a> {
    Experiments { failure, replayer, deadline: Instant::now() + TIME }
}

impl Cause {
    pub fn of(failure: &Reduced, is_cut_short: bool, replayer: &Replayer) -> Self {
        let (experiments, trace) = (experiments(failure, replayer), &failure.trace);
        let signature = general(&failure.finding.signature);
        let is_reduced = !is_cut_short || trace.calls() <= FEW_CALLS;
        if experiments.needs(Ingredient::Race) {
            // Its calls only bring the threads to the place, and there are many ways to do that.
            let (symptoms, needs) = ([signature.clone()].into(), [Ingredient::Race].into());
            return Self { signature, symptoms, needs, place: Place::of(&experiments), largest_size: None, is_reduced };
        }
        let sizes: BTreeSet<_> = trace.sizes().filter(|&size| size > 16).collect();
        let only_size = sizes.first().filter(|_| sizes.len() == 1 && trace.calls() <= CALLS_FOR_ONE_SIZE);
        let only_size = only_size.filter(|&&size| !experiments.fails_with_larger_sizes(size));
        let ingredients = Ingredient::GENERAL.into_iter().skip(1).chain(only_size.map(|&size| Ingredient::Size(size)));
        let symptoms = experiments.symptoms();
        // The block is damaged without the call that is refused, too, so that call only brings it to light.
        let is_probe = failure.finding.kind == Kind::FailedReallocDamagedBlock && symptoms.len() > 1;
        let may_need = |it: &Ingredient| !is_probe || !matches!(it, Ingredient::HugeSize | Ingredient::Realloc);
        // It is slow to find out with many blocks, and says nothing until the sizes have been lowered.
        let is_telling = |it: &Ingredient| is_reduced || *it != Ingredient::SmallSizes;
        Self {
            signature,
            symptoms,
            needs: ingredients.filter(|it| may_need(it) && is_telling(it) && experiments.needs(*it)).collect(),
            place: None,
            largest_size: trace.sizes().max().filter(|_| is_reduced),
            is_reduced,
        }
    }

    /// Of two traces with as many calls, the one with fewer of these is the better one to explain the other.
    pub fn ingredients(&self) -> usize {
        self.needs.len()
    }

    /// A form of a trace that cannot fail of this cause, if one is known. `fails` runs a trace.
    pub fn ruled_out_of(&self, trace: &Trace, fails: impl Fn(&Trace) -> bool) -> Option<Trace> {
        if !self.needs.contains(&Ingredient::Race) && is_preempted(trace) && !fails(&serial(trace)) {
            return Some(trace.clone());
        }
        let is_certain = |it: &&Ingredient| it.is_decisive() || matches!(it, Ingredient::Size(_)) && self.damages();
        let certain = self.needs.iter().find(is_certain)?;
        // One request can be refused at several system calls.
        let is_alike = |it: &Ingredient| matches!((it, certain), (Ingredient::Fault(_), Ingredient::Fault(_)));
        let all = Ingredient::GENERAL.into_iter().filter(is_alike).chain([*certain]);
        Some(all.fold(trace.clone(), |trace, ingredient| ingredient.taken_from(&trace).unwrap_or(trace)))
    }

    /// `other` is the one with the longer trace. Each comes with its failure.
    pub fn explains(&self, failure: &Reduced, (other, theirs): (&Self, &Reduced), replayer: &Replayer) -> bool {
        // A long trace needs much by mere chance, which is too little to set it apart from a failure just like it.
        let leads_to =
            |one: &Self, other: &Self| other.signature.kind == Kind::Crash && one.symptoms.contains(&other.signature);
        if !other.is_reduced && (leads_to(self, other) || failure.finding.signature == theirs.finding.signature) {
            return true;
        }
        let decisive = |cause: &Self| cause.needs.iter().copied().filter(|it| it.is_decisive()).collect::<Vec<_>>();
        // Plain calls that damage the heap are in any long trace, and what else that seems to need only arranges the heap.
        let is_long = |cause: &Self, failure: &Reduced| !cause.is_reduced && failure.trace.calls() > MANY_CALLS;
        let is_plain = self.symptoms.len() > 1 && self.needs.iter().all(|it| *it == Ingredient::SmallSizes);
        let is_as_vague = is_long(self, failure) && self.damages() && !self.needs.contains(&Ingredient::Race);
        if is_long(other, theirs) && other.damages() && (is_plain || is_as_vague) {
            return true;
        }
        if decisive(self) != decisive(other) {
            return false;
        }
        if self.needs.contains(&Ingredient::Race) {
            let Some((our_place, their_place)) = self.place.as_ref().zip(other.place.as_ref()) else {
                return self.signature == other.signature || self.damages() && other.damages();
            };
            return our_place.meets(their_place)
                || our_place.breaks(&experiments(theirs, replayer))
                || their_place.breaks(&experiments(failure, replayer));
        }
        let is_there = |ingredient: &Ingredient| match ingredient {
            Ingredient::SmallSizes => true,
            // Among this many calls, a `realloc` may only be the shortest way to arrange the heap.
            Ingredient::Realloc if failure.trace.calls() > CALLS_FOR_A_REALLOC && self.symptoms.len() > 2 => true,
            Ingredient::Size(_) => ingredient.is_in(&theirs.trace),
            _ => other.needs.contains(ingredient),
        };
        // These calls are so rare that two bugs hardly share one, whatever their symptoms and sizes.
        if [Ingredient::FreeOfNull, Ingredient::Region].iter().any(|rare| self.needs.contains(rare)) {
            return self.signature == other.signature || self.damages() || other.damages();
        }
        // The damage of one can crash just where the other does. That means nothing while a fault is still to come.
        if self.signature != other.signature
            && (leads_to(self, other) || leads_to(other, self))
            && decisive(self).is_empty()
        {
            return true;
        }
        if !self.needs.iter().all(is_there) || self.is_of_smaller_blocks(other) || other.is_of_smaller_blocks(self) {
            return false;
        }
        if self.damages() || self.signature.kind == Kind::Leak {
            // A crash that leaves no other trace, such as on a null pointer, explains only itself.
            let lingers =
                self.symptoms.len() > 1 || !matches!(self.signature.kind, Kind::Crash | Kind::Detector | Kind::Hang);
            // A wrong answer that is a bug of its own is soon reduced to a few calls. One from a damaged heap is not.
            let is_answer =
                matches!(other.signature.kind, Kind::Misaligned | Kind::CallocNotZero | Kind::ReallocLostContents);
            let may_follow = other.damages() || is_answer && !other.is_reduced;
            return !self.symptoms.is_disjoint(&other.symptoms) || lingers && self.damages() && may_follow;
        }
        // A wrong answer shows at once, so nothing in its trace is there only to bring it to light.
        let is_shared = |it: &Ingredient| it >= &Ingredient::SmallSizes || self.needs.contains(it);
        self.signature == other.signature && other.needs.iter().all(is_shared)
    }

    fn damages(&self) -> bool {
        self.symptoms.iter().any(|symptom| is_damage(symptom.kind))
    }

    fn is_of_smaller_blocks(&self, other: &Self) -> bool {
        self.needs.contains(&Ingredient::SmallSizes)
            && self.largest_size.is_some_and(|size| size <= SMALL_BYTES)
            && other.largest_size >= Some(LARGE_BYTES)
    }
}
