//! A brief stress test, which runs while the search is still learning the size classes and starting its engines.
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

/// A round with threads takes longer than one without, since it has to start them.
const ROUNDS: [(Class, Duration); 4] = {
    let plain = (Class::Stress, Duration::from_micros(100));
    [plain, plain, plain, (Class::ThreadedStress, Duration::from_micros(400))]
};

/// Runs rounds until one fails, or for as long as `go_on` says.
pub fn first_failure(
    replayer: &Replayer,
    generator: &Generator,
    without: &[Method],
    counts: &mut Counts,
    rng: &mut Rng,
    go_on: impl Fn() -> bool,
) -> Option<Sample> {
    // It is not known yet how much the heap holds.
    let options = replayer.options().ignoring(&[Kind::NullWithoutCause.into()]);
    let options = Options { whole: SPARSE_BYTES, only_judges: true, ..options };
    let is_wanted = |&(class, _): &(Class, _)| generator.can_stress(class) && !without.contains(&Method::Class(class));
    let mut heap = None::<AgedHeap>;
    for ((class, time), index) in ROUNDS.into_iter().filter(is_wanted).cycle().zip(0..) {
        // Short rounds try more mixes of calls, and give an easy bug a short trace.
        let (time, burst) = (time * (1 + index / 8).min(4), if index % 5 == 4 { 8 } else { 1 });
        let round = generator.stress(time, class == Class::ThreadedStress, burst, rng);
        heap.take_if(|heap| !heap.is_open());
        let heap = heap.get_or_insert_with(|| AgedHeap::new(&Header::new(Origin::Generated), options.clone()));
        let run = go_on().then(|| heap.observe(replayer, &round, rng).ok())??;
        let traces = u64::from(run.served > 0 || run.verdict.finding.is_some());
        *counts = *counts + Counts { traces, continued_traces: traces, calls: run.verdict.calls, ..Counts::default() };
        let Some(finding) = run.verdict.finding else { continue };
        let is_alike = |other: Finding| other.signature == finding.signature;
        let options = Options { is_quick: finding.kind == Kind::Hang, ..options };
        let fails_alone = replayer.observe(&round, &options).is_ok_and(|it| it.verdict.finding.is_some_and(is_alike));
        let sample = Sample::new(0, finding.signature, if fails_alone { round } else { heap.history().clone() });
        let met_at = run.ended_at.unwrap_or(sample.met_at);
        return Some(Sample { found_by: vec![Method::Class(class)], met_at, ..sample });
    }
    None
}
