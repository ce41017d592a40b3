//! How a run differs from an earlier one.

use lma_analysis::{Interval, units};
use serde::{Deserialize, Serialize};

use crate::CaseResult;
use crate::result::{Figures, Performance};

/// Intervals cover the noise within one run. From one night to the next, a machine varies by about this much more.
const DRIFT: f64 = 0.05;
/// The kernel's counts of resident memory are no finer.
const LEAST_BYTES: f64 = 131_072.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    /// The id of the earlier run.
    pub baseline: String,
    pub new: Vec<String>,
    pub still_failing: Vec<String>,
    pub fixed: Vec<String>,
    /// They failed then, and did not run now or are searches that may only have missed the bug.
    pub not_seen_again: Vec<String>,
    /// Speed and memory, beyond the noise.
    pub shifts: Vec<String>,
}

impl Changes {
    pub fn between(baseline: String, earlier: &[CaseResult], now: &[CaseResult]) -> Self {
        let mut changes = Self { baseline, ..Self::default() };
        let was_known = |signature| earlier.iter().any(|case| case.signatures().contains(signature));
        for case in now {
            let before = earlier.iter().find(|before| before.id == case.id);
            let list = match (before.is_some_and(CaseResult::is_fault), case.is_fault()) {
                (true, true) if case.signatures().into_iter().all(was_known) => Some(&mut changes.still_failing),
                (_, true) => Some(&mut changes.new),
                (true, false) if case.has_passed() && !is_randomised(case) => Some(&mut changes.fixed),
                (true, false) => Some(&mut changes.not_seen_again),
                (false, false) => None,
            };
            list.into_iter().for_each(|list| list.push(case.id.clone()));
            if let (Some(Figures::Performance(then)), Some(Figures::Performance(now))) =
                (before.and_then(|before| before.figures.as_ref()), &case.figures)
            {
                changes.shifts.extend(shifts(then, now).map(|shift| format!("{}: {shift}", case.id)));
            }
        }
        changes
    }

    /// The lists that have something in them, under their titles.
    pub fn lists(&self) -> Vec<(&'static str, &[String])> {
        let lists: [(_, &[_]); 5] = [
            ("new", &self.new),
            ("still failing", &self.still_failing),
            ("fixed", &self.fixed),
            ("not seen again", &self.not_seen_again),
            ("speed and memory", &self.shifts),
        ];
        lists.into_iter().filter(|(_, list)| !list.is_empty()).collect()
    }
}

/// Whether a pass is no proof that an earlier failure is gone.
fn is_randomised(case: &CaseResult) -> bool {
    ["fuzz", "differential", "schedule", "smoke"].iter().any(|group| crate::group::is_within(&case.id, group))
}

/// Whether `now` lies above `then` or below it, or `None` if they overlap.
fn has_risen(then: Interval, now: Interval, least: f64) -> Option<bool> {
    let [then, now] = [then, now].map(|it| it.at_least(least.max(it.median * DRIFT)));
    (now.low > then.high || now.high < then.low).then_some(now.median > then.median)
}

fn shifts(then: &Performance, now: &Performance) -> impl Iterator<Item = String> {
    // A time counts only if it has also moved against the empty adapter's, which moves with the machine.
    let time = then.empty_seconds.zip(now.empty_seconds).filter(|_| then.processor == now.processor);
    let time = time.and_then(|(empty_then, empty_now)| {
        let (pace, Interval { median, low, high }) = (empty_then.median / empty_now.median, now.seconds);
        let levelled = Interval { median: median * pace, low: low * pace, high: high * pace };
        let is_slower = has_risen(then.seconds, now.seconds, 0.0)?;
        let [from, to] = [then.seconds.median, median].map(units::seconds);
        (has_risen(then.seconds, levelled, 0.0)? == is_slower)
            .then(|| format!("{}, from {from} to {to}", if is_slower { "slower" } else { "faster" }))
    });
    let memory = then.peak_rss_bytes.zip(now.peak_rss_bytes).and_then(|(then, now)| {
        let [from, to] = [then.median, now.median].map(units::bytes);
        Some(format!(
            "{} memory, from {from} to {to}",
            if has_risen(then, now, LEAST_BYTES)? { "more" } else { "less" }
        ))
    });
    time.into_iter().chain(memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(seconds: f64, empty_seconds: f64, mebibytes: f64) -> Performance {
        Performance {
            processor: "the same".into(),
            seconds: Interval::of(&[seconds]).unwrap(),
            empty_seconds: Interval::of(&[empty_seconds]),
            peak_rss_bytes: Interval::of(&[mebibytes * 1_048_576.0]),
            latency_ns: Default::default(),
        }
    }

    #[test]
    fn only_what_the_machine_does_not_explain_is_a_shift() {
        let since = |now| shifts(&measured(1.0, 0.1, 10.0), &now).collect::<Vec<_>>();
        assert_eq!(
            since(measured(1.5, 0.1, 5.0)),
            ["slower, from 1.00 s to 1.50 s", "less memory, from 10.0 MiB to 5.0 MiB"]
        );
        let elsewhere = Performance { processor: "another".into(), ..measured(1.5, 0.1, 10.0) };
        for noise in [measured(1.08, 0.1, 10.5), measured(1.5, 0.15, 10.0), measured(1.0, 0.2, 10.0), elsewhere] {
            assert_eq!(since(noise), [""; 0]);
        }
    }
}
