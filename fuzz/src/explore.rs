//! Systematic searches around one trace: its fault sites, its schedules, and when its collector works.

use std::collections::BTreeMap;
use std::path::Path;

use lma_corpus::Corpus;
use lma_replayer::{Exploration, MOST_PREEMPTIONS, Observed, Options, Replayer, Status, Verdict};
use lmatrace::{At, Concurrency, Event, Location, Op, Profile, Site, Trace};
use strum::IntoEnumIterator;

use crate::triage::{Sample, Triage};
use crate::{Reported, interleave, minimum};

/// Fails each call at each site in turn, once and then for good, up to the `most`th. Also limits the address space.
///
/// `run` says whether the injection fired, or ends the sweep with `None`. Gives whether the sweep was complete.
pub fn sweep_faults(
    trace: &Trace,
    most: u32,
    mut run: impl FnMut(&Trace) -> anyhow::Result<Option<bool>>,
) -> anyhow::Result<bool> {
    let is_threaded = trace.events.iter().any(|event| event.thread != 0);
    let mut is_complete = true;
    for (site, lasting) in Site::iter().flat_map(|site| [(site, false), (site, true)]) {
        for nth in 1..=most {
            match run(&injected(trace, Op::Fault { site, nth, lasting }))? {
                None => return Ok(false),
                Some(false) => break,
                Some(true) => is_complete &= nth < most,
            }
        }
    }
    // With threads, a limit would also starve glibc of what it needs to start them.
    for bytes in [0].into_iter().chain((16..40).map(|shift| 1 << shift)).filter(|_| !is_threaded) {
        match run(&injected(trace, Op::Limit { bytes }))? {
            None => return Ok(false),
            Some(false) => break,
            Some(true) => {}
        }
    }
    Ok(is_complete)
}

/// The trace under one injection, and then a few requests that show whether the heap works again.
fn injected(trace: &Trace, injection: Op) -> Trace {
    let is_kept = |event: &&Event| !event.op.injects() && !matches!(event.op, Op::Recover | Op::Snapshot);
    let mut events: Vec<Event> = trace.events.iter().filter(is_kept).copied().collect();
    let Some(&first) = events.first() else { return trace.clone() };
    // The main thread must outlast the trace.
    events.retain(|event| !(event.thread == first.thread && matches!(event.op, Op::Attach | Op::Detach)));
    let mut sizes: Vec<_> =
        events.iter().filter(|event| !event.op.failed()).filter_map(|event| event.op.size()).collect();
    sizes.sort_unstable();
    sizes.dedup_by_key(|size| size.leading_zeros());
    let unused = events.iter().filter_map(|event| event.op.object()).max().unwrap_or(0).wrapping_add(1);
    let afterwards = sizes.into_iter().flat_map(|size| [Op::malloc(unused, size), Op::free(unused)]);

    let on_main = |op| Event { op, after: None, ..first };
    let events =
        [on_main(injection)].into_iter().chain(events).chain([Op::Recover].into_iter().chain(afterwards).map(on_main));
    let mut injected = Trace { header: trace.header.clone(), events: events.collect() };
    injected.repair();
    injected
}

#[derive(Clone, Copy, Debug)]
pub enum Strategy {
    Faults,
    /// Probabilistic concurrency testing, for this many schedules.
    Pct {
        depth: u32,
        seed: u64,
        runs: u64,
    },
    /// Every schedule with at most this many preemptions.
    Exhaustive {
        bound: u32,
    },
    /// Every way to put at most this many more steps of a collector between the events.
    Interleavings {
        bound: u32,
    },
    /// The trace beside its twin that only ever collects in full.
    StopTheWorld,
}

#[derive(Debug, serde::Serialize)]
pub struct Outcome {
    pub status: Status,
    pub reason: String,
    /// Variants that ran, not counting injections that never fired.
    pub runs: u64,
    pub findings: Vec<Reported>,
}

struct Explorer<'a> {
    replayer: &'a Replayer,
    go_on: &'a (dyn Fn(u64) -> bool + Sync),
    runs: u64,
    /// The first failing variant of each signature.
    failures: Vec<Sample>,
    /// Why a variant could not be run.
    obstacle: Option<Verdict>,
    /// Why the latest variant that ran gave no verdict.
    unjudged: Option<String>,
}

/// Findings are reduced and saved under `out`, as the fuzzer's are. `go_on` is told the number of runs so far.
pub fn explore(
    replayer: &Replayer,
    trace: &Trace,
    strategy: Strategy,
    out: &Path,
    corpus: &Corpus,
    go_on: &(dyn Fn(u64) -> bool + Sync),
) -> anyhow::Result<Outcome> {
    let is_collector = trace.header.profile == Profile::Collector;
    let applies = match strategy {
        Strategy::Interleavings { .. } | Strategy::StopTheWorld => is_collector,
        Strategy::Pct { .. } | Strategy::Exhaustive { .. } => replayer.candidate().contract.allows_overlap(),
        _ => true,
    };
    if !applies {
        let reason = format!("this search does not apply to a trace of the {} profile", trace.header.profile);
        return Ok(Outcome { status: Status::Unsupported, reason, runs: 0, findings: Vec::new() });
    }
    let mut explorer = Explorer { replayer, go_on, runs: 0, failures: Vec::new(), obstacle: None, unjudged: None };
    let busiest =
        trace.checked().flatten().max_by_key(|checked| checked.live_bytes).map(|checked| checked.event.process);
    let mut trace = trace.clone();
    trace.events.retain(|event| Some(event.process) == busiest && !event.op.is_process_wide());
    trace.renumber();
    if matches!(strategy, Strategy::Pct { .. } | Strategy::Exhaustive { .. }) {
        trace.header.concurrency = Concurrency::Controlled;
        trace.events.retain(|event| !event.op.is_scheduling());
        trace.repair();
    }
    let (is_complete, scope) = match strategy {
        Strategy::Faults if is_collector => explorer.refusals(&trace)?,
        Strategy::Faults => explorer.faults(&trace)?,
        Strategy::Pct { depth, seed, runs } => {
            (explorer.pct(&trace, depth, seed, runs)?, format!("random schedules of depth {depth}"))
        }
        Strategy::Exhaustive { bound } => {
            (explorer.exhaust(&trace, None, bound)?, format!("every schedule with at most {bound} preemption(s)"))
        }
        Strategy::Interleavings { bound } => {
            let promises = replayer.candidate().contract.collector.clone().unwrap_or_default();
            let mut run = |trace: &Trace| Ok(explorer.run(trace, None)?.is_some());
            let is_complete = interleave::each_interleaving(&trace, &promises, (0, bound), &mut run)?;
            (is_complete, format!("every interleaving with at most {bound} more step(s) of the collector"))
        }
        Strategy::StopTheWorld => explorer.against_stop_the_world(&trace)?,
    };

    let Explorer { runs, failures, obstacle, unjudged, .. } = explorer;
    let mut triage = Triage::new(std::slice::from_ref(replayer), corpus, out);
    for sample in &failures {
        triage.take_at_once(sample, &|| go_on(runs))?;
    }
    let findings = triage.conclude()?;
    let (status, reason) = match obstacle {
        _ if !findings.is_empty() => (Status::Fail, format!("{} finding(s) under {scope}", findings.len())),
        Some(verdict) => (verdict.status, verdict.reason.unwrap_or_default()),
        None if !failures.is_empty() => {
            (Status::Incomplete, format!("{} showed once and never again", failures[0].signature))
        }
        None if !is_complete => (Status::Incomplete, format!("stopped before it had tried {scope}")),
        None if runs == 0 => (Status::Incomplete, unjudged.unwrap_or("nothing was run".into())),
        None if let Some(reason) = shortcoming(strategy, &trace, runs) => (Status::Incomplete, reason),
        None => (Status::Pass, format!("nothing found under {scope}")),
    };
    Ok(Outcome { status, reason, runs, findings })
}

/// Why a search that came to its end has still shown nothing.
fn shortcoming(strategy: Strategy, trace: &Trace, runs: u64) -> Option<String> {
    let has_threads = trace.events.windows(2).any(|pair| pair[0].thread != pair[1].thread);
    match strategy {
        Strategy::Pct { .. } | Strategy::Exhaustive { .. } if !has_threads => {
            Some("the trace has only one thread, and so only one schedule".into())
        }
        Strategy::Pct { .. } => minimum::shortfall(&[(runs, minimum::SCHEDULES, "schedules")]),
        Strategy::Exhaustive { bound: 1.. } | Strategy::Interleavings { bound: 1.. } if runs == 1 => {
            Some("there was no place to vary the trace, so it only ran as it is".into())
        }
        _ => None,
    }
}

impl Explorer<'_> {
    /// `None` if the exploration is over.
    fn run(&mut self, trace: &Trace, exploration: Option<Exploration>) -> anyhow::Result<Option<Observed>> {
        if !(self.go_on)(self.runs) {
            return Ok(None);
        }
        let run = self.replayer.observe(trace, &Options { exploration, ..self.replayer.options().clone() })?;
        match (run.verdict.finding.as_ref().map(|finding| &finding.signature), run.verdict.status) {
            (Some(signature), _) if self.failures.iter().all(|known| known.signature != *signature) => {
                self.failures.push(Sample::new(0, signature.clone(), run.scheduled(trace)));
            }
            (Some(_), _) | (None, Status::Pass) => {}
            (None, Status::Incomplete) => {
                self.unjudged.clone_from(&run.verdict.reason);
                return Ok(Some(run));
            }
            (None, _) => {
                self.obstacle = Some(run.verdict);
                return Ok(None);
            }
        }
        self.runs += 1;
        Ok(Some(run))
    }

    /// Says which faults fired, since a candidate may make its system calls where they cannot be made to fail.
    fn faults(&mut self, trace: &Trace) -> anyhow::Result<(bool, String)> {
        let mut fired = BTreeMap::<String, u64>::new();
        let is_complete = sweep_faults(trace, u32::MAX, |trace| {
            let has_fired = self.run(trace, None)?.map(|run| run.verdict.faults_fired > 0);
            if has_fired == Some(true) {
                let kind = match trace.events[0].op {
                    Op::Fault { site, .. } => format!("failure(s) of {site}"),
                    _ => "limit(s) on the address space".into(),
                };
                *fired.entry(kind).or_default() += 1;
            }
            Ok(has_fired)
        })?;
        let kinds: Vec<_> = fired.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        Ok((is_complete, format!("every fault that could be made to fire ({})", kinds.join(", "))))
    }

    fn refusals(&mut self, trace: &Trace) -> anyhow::Result<(bool, String)> {
        let mut fired = 0;
        let is_complete = interleave::each_refusal(trace, &mut |trace| {
            // A run that fails has no count, and may have failed for another reason, so later requests are not tried.
            let has_fired = self.run(trace, None)?.map(|run| run.verdict.collector.is_some_and(|it| it.refusals > 0));
            fired += u64::from(has_fired == Some(true));
            Ok(has_fired)
        })?;
        if fired == 0 && is_complete {
            let reason = "the runtime asked for no memory that could be refused";
            self.obstacle = Some(Verdict::new(Status::Incomplete, Some(reason.into())));
        }
        Ok((is_complete, format!("every refusal of the runtime's requests for memory ({fired} fired)")))
    }

    fn pct(&mut self, trace: &Trace, depth: u32, seed: u64, runs: u64) -> anyhow::Result<bool> {
        let Some(points) = self.run(trace, None)?.map(|run| run.points()) else { return Ok(false) };
        for seed in (1..runs).map(|run| seed.wrapping_add(run)) {
            if self.run(trace, Some(Exploration::Pct { seed, depth, points }))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Each run is judged by the model. What may differ between the two is only reported.
    fn against_stop_the_world(&mut self, trace: &Trace) -> anyhow::Result<(bool, String)> {
        let given = interleave::settled(trace);
        let mut describe = |trace: &Trace| {
            anyhow::Ok(self.run(trace, None)?.map(|Observed { verdict, .. }| match verdict.collector {
                Some(census) if verdict.status == Status::Pass => format!(
                    "{} reachable object(s) at the end, at most {} bytes of garbage left",
                    census.reachable_objects,
                    census.peak_retained_bytes.unwrap_or(0)
                ),
                _ => verdict.status.to_string(),
            }))
        };
        Ok(match describe(&given)?.zip(describe(&interleave::stop_the_world(&given))?) {
            Some((given, twin)) => (true, format!("its own collections ({given}) and full ones alone ({twin})")),
            None => (false, "its own collections and full ones alone".into()),
        })
    }

    /// Adds up to `bound` preemptions after the `latest` one, which comes with the index of its call.
    fn exhaust(&mut self, trace: &Trace, latest: Option<(usize, Location)>, bound: u32) -> anyhow::Result<bool> {
        let Some(run) = self.run(trace, (bound > 0).then_some(Exploration::LogAllPoints))? else { return Ok(false) };
        if bound == 0 || run.verdict.finding.is_some() {
            return Ok(true);
        }
        let mut is_past_latest = false;
        for access in &run.accesses {
            let index = access.event as usize - 1;
            let stops = trace.events[..index].iter().rev().take_while(|it| matches!(it.op, Op::Preempt { .. })).count();
            let is_later = latest.is_none_or(|(call, _)| index > call || index == call && is_past_latest);
            is_past_latest |= latest == Some((index, access.location));
            if !is_later || stops >= MOST_PREEMPTIONS {
                continue;
            }
            let thread = trace.events[index].thread;
            // Earlier calls that are still paused can go on meanwhile, as well as later ones.
            let is_other = |(position, event): &(usize, &Event)| {
                event.thread != thread && (*position > index) != matches!(event.op, Op::Preempt { .. })
            };
            for events in 1..=trace.events.iter().enumerate().filter(is_other).count() as u32 {
                let (mut preempted, op) = (trace.clone(), Op::Preempt { at: At::Location(access.location), events });
                preempted.events.insert(index, Event { op, after: None, ..trace.events[index] });
                if !self.exhaust(&preempted, Some((index + 1, access.location)), bound - 1)? {
                    return Ok(false);
                }
            }
        }
        // The log of a long trace may have overflowed.
        Ok(run.accesses.len() as u64 >= run.points())
    }
}
