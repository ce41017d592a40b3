//! Cases that pick, from what the fuzzer generates, the traces about one topic.

use std::collections::BTreeMap;

use lma_fuzz::{Samples, minimum};
use lma_replayer::candidate::{Variant, has_hidden_orderings};
use lma_replayer::{Exploration, Observed, Options, Status};
use lmatrace::Trace;

use super::{Runner, Task};
use crate::CaseResult;
use crate::topic::Topic;

/// The traces for each subject: always the first number, and up to the second while there is time.
const TRACES: (u64, u64) = (3, 300);
/// A case ends when so many traces in a row have had nothing that it still needs.
const MOST_MISSES: usize = 1000;

impl Runner<'_> {
    pub(super) fn topic(&mut self, task: &Task<'_>, topic: Topic) -> anyhow::Result<CaseResult> {
        let mut samples =
            Samples::new(self.candidate().clone(), self.run.manifest.options.clone(), &self.run.corpus())?;
        let (mut least, mut most) = TRACES;
        if topic.is_controlled() {
            let build = self.candidate().with_build(self.sources()?.build(Variant::Scheduled)?, Variant::Scheduled);
            if topic == Topic::WeakMemory && has_hidden_orderings(&build) {
                return Ok(CaseResult::of(
                    Status::Unsupported,
                    "it may order its threads in ways that the lab cannot see",
                ));
            }
            (samples, least, most) = (samples.controlled(), minimum::SCHEDULES, self.run.plan.campaign.schedules);
        }
        let mut counts: BTreeMap<_, u64> = topic.subjects(self.candidate()).into_iter().map(|it| (it, 0)).collect();
        let mut seeds = task.case.seed << 32..;
        let traces = std::iter::from_fn(|| {
            let wanted = if task.has_time() { most.max(least) } else { least };
            let is_wanting = counts.values().any(|&count| count < wanted);
            seeds.by_ref().take(if is_wanting { MOST_MISSES } else { 0 }).map(|seed| samples.of_seed(seed)).find(
                |trace| {
                    let tried = topic.tried_by(trace);
                    let is_needed = tried.iter().any(|it| counts.get(it).is_some_and(|&count| count < wanted));
                    tried
                        .into_iter()
                        .filter(|_| is_needed)
                        .for_each(|it| _ = counts.entry(it).and_modify(|count| *count += 1));
                    is_needed
                },
            )
        });

        let (mut with_stale_reads, mut stale_reads) = (Samples::with_stale_reads(task.case.seed), 0);
        let mut rng = fastrand::Rng::with_seed(task.case.seed);
        let mut result = self.sweep(traces, |runner, trace| {
            let exploration = match topic {
                Topic::WeakMemory => Some(Exploration::LogStaleReads),
                Topic::Concurrent => Some(Exploration::random(&mut rng)),
                _ => None,
            };
            let (mut result, Observed { accesses, .. }) = runner.observed(task, trace, exploration)?;
            if topic == Topic::WeakMemory && result.has_passed() {
                for stale in with_stale_reads(trace, &accesses) {
                    stale_reads += 1;
                    result =
                        Some(runner.observed(task, &stale, None)?.0).filter(CaseResult::is_fault).unwrap_or(result);
                }
            }
            Ok(result)
        })?;

        let untried: Vec<_> =
            counts.iter().filter(|(_, count)| **count == 0).map(|(subject, _)| &subject[..]).collect();
        let (tried, all) = (counts.len() - untried.len(), counts.len());
        if tried == 0 {
            return Ok(CaseResult::of(Status::Unsupported, "the generators make no such trace for it"));
        }
        let remarks = [
            (topic == Topic::Functions).then(|| format!("{tried} of {all} functions called")),
            (topic == Topic::Options).then(|| format!("{tried} of {all} settings tried")),
            (topic == Topic::WeakMemory).then(|| format!("{stale_reads} read(s) without an ordering saw an old value")),
            (!untried.is_empty()).then(|| format!("not tried: {}", untried.join(", "))),
        ];
        result.detail =
            Some(result.detail.into_iter().chain(remarks.into_iter().flatten()).collect::<Vec<_>>().join("; "));
        Ok(result)
    }

    fn observed(
        &mut self,
        task: &Task<'_>,
        trace: &Trace,
        exploration: Option<Exploration>,
    ) -> anyhow::Result<(CaseResult, Observed)> {
        let run = self.replayer.observe(trace, &Options { exploration, ..self.replayer.options().clone() })?;
        let result = match run.verdict.finding {
            Some(_) => self.explain(task, &self.plain(), &run.scheduled(trace), run.verdict.clone())?,
            None => run.verdict.clone().into(),
        };
        Ok((result, run))
    }
}
