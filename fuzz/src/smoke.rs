//! A brief stress test, which runs while the search learns the size classes and starts its engines.
//!
//! Most shallow bugs show in a few thousand random calls, which take a small part of that time.

use std::time::Duration;

use fastrand::Rng;
use lma_replayer::{Finding, Kind, Options, Replayer};
use lmatrace::{Header, Origin};

use crate::aged::AgedHeap;
use crate::confirm::SPARSE_BYTES;
use crate::generate::Generator;
use crate::method::{Class, Method};
use crate::note::Counts;
use crate::triage::Sample;

/// The first rounds, with their microseconds. One with threads needs more, since it has to start them.
const ROUNDS: [(Class, u64); 10] = {
    use Class::*;
    let [plain, large, contended] = [(Stress, 100), (LargeStress, 100), (ContendedStress, 500)];
    [plain, plain, large, contended, plain, (ThreadedStress, 400), plain, contended, large, contended]
};

/// After so many short rounds, every fifth one keeps many blocks live. It has so many calls more each time, up to the most.
const SHORT_ROUNDS: u64 = 15;
const TALL_CALLS: u64 = 4000;
const MOST_TALL_CALLS: u64 = 20_000;

/// Runs rounds until one fails, or for as long as `go_on` says.
pub fn first_failure(
    (side, replayer): (usize, &Replayer),
    generator: &Generator,
    counts: &mut Counts,
    rng: &mut Rng,
    go_on: impl Fn() -> bool,
) -> Option<Sample> {
    // It is not known yet how much the heap holds.
    let options = replayer.options().ignoring(&[Kind::NullWithoutCause.into()]);
    let whole = if options.whole == Options::EVERY_BYTE { options.whole } else { SPARSE_BYTES };
    let options = Options { whole, only_judges: true, ..options };
    let mut heap = None::<AgedHeap>;
    for ((class, micros), index) in
        ROUNDS.into_iter().filter(|&(class, _)| generator.can_stress(class)).cycle().zip(0..)
    {
        // Short rounds try more mixes of calls, and give an easy bug a short trace.
        let most = if class == Class::ContendedStress { 2 } else { 4 };
        let (micros, burst) =
            (micros * (1 + index / ROUNDS.len() as u64).min(most), if index % 7 == 6 { 8 } else { 1 });
        let round = match (index.checked_sub(SHORT_ROUNDS), class) {
            (Some(later), Class::Stress | Class::ThreadedStress) if later % 5 == 0 => {
                generator.tall_stress(class, (TALL_CALLS * (1 + later / 5)).min(MOST_TALL_CALLS) as usize, rng)
            }
            _ => generator.stress(class, Duration::from_micros(micros), burst, rng),
        };
        heap.take_if(|heap| !heap.is_open());
        let heap = heap.get_or_insert_with(|| AgedHeap::new(&Header::new(Origin::Generated), options.clone()));
        let run = go_on().then(|| heap.observe(replayer, &round, rng).ok())??;
        *counts = *counts + Counts::of_continued(&round, &run);
        let Some(finding) = run.verdict.finding else { continue };
        let is_alike = |other: Finding| other.signature == finding.signature;
        let options = Options { is_quick: finding.kind == Kind::Hang, ..options };
        let fails_alone = replayer.observe(&round, &options).is_ok_and(|it| it.verdict.finding.is_some_and(is_alike));
        let sample = Sample::new(side, finding.signature, if fails_alone { round } else { heap.history().clone() });
        let met_at = run.ended_at.unwrap_or(sample.met_at);
        return Some(Sample { found_by: vec![Method::Class(class)], met_at, ..sample });
    }
    None
}
