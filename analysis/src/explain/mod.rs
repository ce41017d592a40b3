//! Answers "why is its memory so high, and which code is the cause?".
//!
//! One process is replayed at its own pace. At each reading, the live blocks and the kernel's list of resident `pages`
//! split its memory into parts. `growth` finds the leaks among the `sites`, and `remedies` tries what might help.

mod growth;
mod pages;
mod readings;
mod remedies;
mod report;
mod result;
mod sites;
mod words;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use foldhash::HashSet;
use lma_replayer::candidate::{self, registry};
use lma_replayer::measure::{Benchmark, Extent, MemoryPlan};
use lma_replayer::{Candidate, Options, Verdict};
use lmatrace::{ProcessId, ProcessSummary, Reader, Summary};

use crate::by_site::BySite;
use crate::compare::{Entry, baseline};
use crate::extent;
use crate::program::Program;
use crate::units::bytes;
use crate::workload::Workload;
use readings::Readings;
use remedies::Trials;
pub use result::*;
use sites::Culprits;

/// Each reading visits every live block. There are as many readings as take this many visits, and one more for
/// this many calls.
const VISITS: u64 = 20_000_000;
const CALLS_PER_VISIT: u64 = 4;
const FEWEST_STEPS: u64 = 8;
const MOST_STEPS: u64 = 100;
/// A step of the plan can give a reading by time, one by calls and a part of one for a peak.
const READINGS_PER_STEP: u64 = 3;
/// A program that frees all but this share of its blocks in this share of its time is exiting.
const LEFT_AT_EXIT: f64 = 0.05;
const EXITING: f64 = 0.15;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] lmatrace::Error),
    #[error(transparent)]
    Candidate(#[from] candidate::Error),
    #[error("{0}")]
    BadInput(String),
    /// The replay did not get to its end.
    #[error("{}", .0.reason.as_deref().unwrap_or_default())]
    Stopped(Box<Verdict>),
}

pub struct Request<'a> {
    /// A file, which is read several times.
    pub trace: &'a Path,
    pub program: Option<&'a Program>,
    /// `None` for the program's own.
    pub allocator: Option<Candidate>,
    /// `None` for the one with most memory.
    pub process: Option<ProcessId>,
    pub options: Options,
    /// Hears what is done next.
    pub progress: &'a (dyn Fn(&str) + Sync),
}

/// Also gives the totals of the trace.
pub fn explain(request: &Request<'_>) -> Result<(Explanation, Summary), Error> {
    let Request { trace, options, progress, .. } = request;
    progress("reading the trace");
    let profile = || BySite::of_one_process(Reader::open(trace)?, request.process);
    let (workload, profile) = rayon::join(|| Workload::of(Reader::open(trace)?), profile);
    let workload = workload?;
    if workload.is_collector {
        return Err(Error::BadInput("it is a collector's trace; `lma-lab graph` shows what is alive in one".into()));
    }
    let (process, profile) = profile?.ok_or_else(|| {
        Error::BadInput(match request.process {
            Some(id) => format!("it has no process {id} that allocates; `lma-lab info` lists its processes"),
            None => "there is no allocation to explain".into(),
        })
    })?;
    let process = workload.summary.processes.iter().find(|it| it.process == process).expect("both have read the trace");
    let mut caveats = Vec::from_iter(other_processes(&workload, process));
    let (candidate, others, is_own) = allocators(request, &workload, process, &mut caveats)?;

    let resident = extent::resident(request.program, &workload, options);
    let extent = Extent {
        processes: BTreeMap::from([(process.process, 1.0)]),
        ..extent::of(&workload, extent::fill_limit(&workload, resident, options.memory))
    };
    let objects = workload.peak_objects[&process.process].max(1);
    let steps = ((VISITS + process.calls / CALLS_PER_VISIT) / objects / READINGS_PER_STEP)
        .clamp(FEWEST_STEPS, MOST_STEPS) as u32;
    let plan = MemoryPlan { steps, maintains: true, ..extent::following(process, Duration::ZERO) };
    progress(&format!("replaying on {}", candidate.name));
    let (mut readings, after_maintain) = survey(request, &candidate, &extent, plan, workload.summary.sample_bytes)?;

    let mut sites = sites::describe(&readings, &profile);
    drop(profile);
    growth::mark(&mut readings.timeline, &mut sites);
    let Readings { mut timeline, peak, blocks, .. } = readings;
    let (peak, end) = (moment(&timeline, peak, &sites), moment(&timeline, timeline.len() - 1, &sites));
    let focus = focus(&timeline, &peak.point);
    let [at_peak, at_end] = blocks;
    let (moment, blocks) = if focus == Focus::Peak { (&peak, at_peak) } else { (&end, at_end) };
    let culprits = Culprits::of(moment.cause, &moment.point, &sites);
    let culprits = culprits.as_ref().map(|it| (it, &sites[it.sites[0] as usize]));

    let (cause, parts) = (moment.cause, moment.point.parts);
    let plan = MemoryPlan { steps: FEWEST_STEPS as u32, ..plan };
    let trials = Trials {
        trace,
        candidate: &candidate,
        others: &others,
        options,
        extent: &extent,
        plan,
        focus,
        cause,
        parts,
        progress: *progress,
    };
    let is_sampled = workload.summary.sample_bytes.is_some();
    let mut remedies = Vec::from_iter(trials.give_back(after_maintain));
    if let Some((culprits, site)) = culprits {
        let theirs: HashSet<_> = culprits.sites.iter().collect();
        let births = blocks.into_iter().filter(|(_, site)| theirs.contains(site)).map(|(birth, _)| birth);
        remedies.extend(trials.without(culprits, site, (!is_sampled).then(|| births.collect()))?);
    }
    remedies.extend(trials.other_allocators()?);
    remedies.sort_by_key(|remedy| remedy.resident_bytes.unwrap_or(u64::MAX));

    let answer = words::Answer {
        allocator: &candidate.name,
        focus,
        peak: &peak,
        end: &end,
        timeline: &timeline,
        culprits,
        is_own,
    };
    let mut reasons = answer.sentences();
    caveats.extend(answer.disagreement());
    caveats.extend(missing_figures(&candidate, &workload));
    sites::sort(&mut sites, &mut timeline, moment.index);
    let renumbered = |moment: Moment| Moment { point: timeline[moment.index].clone(), ..moment };
    let (peak, end) = (renumbered(peak), renumbered(end));
    let explanation = Explanation {
        allocator: candidate.name,
        cause: end.cause,
        culprit: end.culprit.clone(),
        headline: reasons.remove(0),
        reasons,
        focus,
        remedies,
        peak,
        end,
        timeline,
        sites,
        has_sites: workload.summary.has_sites,
        is_sampled,
        process: process.process,
        program: process.name,
        calls: process.calls,
        caveats,
    };
    Ok((explanation, workload.summary))
}

fn other_processes(workload: &Workload, chosen: &ProcessSummary) -> Option<String> {
    let others = workload.summary.processes.iter().filter(|it| it.calls > 0 && it.process != chosen.process);
    // Shells and other helpers are not worth a word.
    let next = others.clone().max_by_key(|process| process.peak_live_bytes);
    let next = next.filter(|next| next.peak_live_bytes >= chosen.peak_live_bytes / 20)?;
    Some(format!(
        "this is process {} ({}), one of {}. The largest other one has {} live at its peak; `--process {}` explains it",
        chosen.process,
        chosen.name,
        others.count() + 1,
        bytes(next.peak_live_bytes as f64),
        next.process
    ))
}

/// The allocator to explain, the installed ones beside it, and whether the program ran on it.
fn allocators(
    request: &Request<'_>,
    workload: &Workload,
    process: &ProcessSummary,
    caveats: &mut Vec<String>,
) -> Result<(Candidate, Vec<Candidate>, bool), Error> {
    let mut entries: Vec<Entry> = registry::mallocs().filter_map(|it| it.candidate().ok()).map(Entry::from).collect();
    // A program's runs tell the very library, but only for the processes that do most of the work.
    baseline::mark(
        &mut entries,
        request.program.filter(|_| process.allocator == workload.allocator()),
        process.allocator,
    );
    let own = entries.iter().find(|entry| entry.is_baseline).and_then(|entry| entry.candidate.clone());
    let candidate = request.allocator.clone().or(own.clone()).ok_or_else(|| {
        let name = process.allocator.map_or("an allocator".into(), |name| name.to_string());
        candidate::Error::Blocked(format!(
            "the program ran on {name}, which is not installed here; name its library or another allocator with -a"
        ))
    })?;
    if candidate.contract.collector.is_some() || candidate.api == candidate::Api::Empty {
        return Err(Error::BadInput(format!("{} is no allocator whose memory could be explained", candidate.name)));
    }
    if request.allocator.is_none() && process.allocator.is_none() {
        caveats.push(format!("this trace does not name its program's allocator, so {} is assumed", candidate.name));
    }
    let is_it = |other: &Candidate| other.library == candidate.library && other.env == candidate.env;
    let others = entries.into_iter().filter_map(|entry| entry.candidate).filter(|other| !is_it(other)).collect();
    let is_own = own.as_ref().is_some_and(is_it);
    Ok((candidate, others, is_own))
}

/// Also gives what is resident once the allocator has been asked to give memory back.
fn survey(
    request: &Request<'_>,
    candidate: &Candidate,
    extent: &Extent,
    plan: MemoryPlan,
    sample_bytes: Option<u64>,
) -> Result<(Readings, Option<u64>), Error> {
    let mut benchmark = Benchmark::new(std::slice::from_ref(candidate), &request.options, extent.clone());
    let mut readings = Readings::new(sample_bytes);
    let footprint = benchmark.survey(Reader::open(request.trace)?, plan, |survey| readings.add(&survey))?;
    if let Some(verdict) = benchmark.failure(1).or(benchmark.failure(0)) {
        let reason =
            format!("the replay on {} stopped: {}", candidate.name, verdict.reason.as_deref().unwrap_or_default());
        return Err(Error::Stopped(Box::new(Verdict { reason: Some(reason), ..verdict.clone() })));
    }
    if readings.failure.is_some() || footprint.end_rss_bytes.is_none() {
        let cause = readings.failure.map_or(String::new(), |cause| format!(": {cause}"));
        return Err(
            candidate::Error::Blocked(format!("this kernel does not tell which pages are resident{cause}")).into()
        );
    }
    Ok((readings, footprint.after_maintain))
}

fn moment(timeline: &[Point], index: usize, sites: &[Site]) -> Moment {
    let point = timeline[index].clone();
    let shares = [
        (point.growing_bytes, Cause::Leak),
        (point.parts.stranded_bytes, Cause::Fragmentation),
        (point.parts.cached_bytes, Cause::Cache),
        (point.parts.live_bytes - point.growing_bytes.min(point.parts.live_bytes), Cause::Live),
    ];
    let (_, cause) = shares.into_iter().max_by_key(|share| share.0).expect("there are four");
    let culprits = Culprits::of(cause, &point, sites).filter(|_| cause != Cause::Cache);
    let culprit = culprits.map(|it| sites[it.sites[0] as usize].clone()).filter(|site| !site.frames.is_empty());
    Moment { point, cause, culprit, index }
}

/// The end, unless memory was far higher before, or the end only shows a program that has cleaned up to exit.
fn focus(timeline: &[Point], peak: &Point) -> Focus {
    let (place, end) = (|point: &Point| point.time_ns.unwrap_or(point.calls) as f64, &timeline[timeline.len() - 1]);
    let late = timeline.iter().filter(|point| place(point) >= place(end) * (1.0 - EXITING));
    let held_late = late.map(|point| point.requested_bytes).max().unwrap_or(0);
    let has_exited =
        held_late * 4 > peak.requested_bytes && (end.requested_bytes as f64) < held_late as f64 * LEFT_AT_EXIT;
    if has_exited || end.parts.resident_bytes * 2 < peak.parts.resident_bytes { Focus::Peak } else { Focus::End }
}

fn missing_figures(candidate: &Candidate, workload: &Workload) -> impl Iterator<Item = String> {
    let no_usable_size = !candidate.interface.has(candidate::Role::UsableSize);
    [
        (!workload.summary.has_sites).then(|| {
            "this trace has no call sites, so blocks are told apart by their sizes. To see the code, run `lma-lab explain \
             -- PROGRAM`, or record with `--stacks all` or `--stacks sampled`"
                .into()
        }),
        workload.duration.is_none().then(|| "this trace has no times, so an allocator that gives memory back after a delay is given none".into()),
        no_usable_size.then(|| format!("{} does not tell usable sizes, so its rounding counts as stranded", candidate.name)),
    ]
    .into_iter()
    .flatten()
}
