//! The named traces for a garbage collector: each of the fuzzer's shapes, at the size that a kind of case needs.

use lma_fuzz::Shape;
use lma_replayer::candidate::Promises;
use lmatrace::Trace;
use strum::VariantNames;

pub fn checked(promises: &Promises) -> impl Iterator<Item = (String, Trace)> {
    of(promises, Shape::VARIANTS, 100)
}

/// Short enough to be run under each refusal of memory, and with a step of the collector at each place.
pub fn short(promises: &Promises) -> impl Iterator<Item = (String, Trace)> {
    of(promises, Shape::VARIANTS, 3)
}

/// Long enough for a 99th percentile of their main calls.
pub fn timed(promises: &Promises) -> impl Iterator<Item = (String, Trace)> {
    of(promises, &["cycles", "old-to-young"], 40_000)
}

fn of(promises: &Promises, names: &'static [&str], size: usize) -> impl Iterator<Item = (String, Trace)> {
    names.iter().map(move |&name| (name.into(), lma_fuzz::workload(promises, name.parse().expect("a shape"), size, 1)))
}
