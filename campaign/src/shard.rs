//! Runs the cases of one shard within its time.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use lma_fuzz::secrets::redact;
use lma_replayer::candidate::{Tool, Variant};
use lma_replayer::{Candidate, Status, Verdict};

use crate::cases::Runner;
use crate::evidence::{files, machine};
use crate::partition::cases;
pub use crate::partition::validate;
use crate::plan::{Case, Work};
use crate::{CaseResult, Plan, Run, Summary};

/// Cases still begin this long after the time is up, so that a short budget shortens searches and drops no case.
const GRACE: Duration = Duration::from_secs(300);
/// The share of the time left that a case of fixed work may spend on extras, such as further traces.
const EXTRAS: u32 = 20;
/// The same for each of the many cases about a topic, which the searches cover too.
const TOPICS: u32 = 60;
/// How long a differential search lasts in a campaign that names no time.
const DIFFERENTIAL: Duration = Duration::from_secs(10);

/// What `--plan` shows.
pub fn preview(plan: &Plan, shards: u32, only: Option<u32>) -> Summary {
    let planned = |case: &Case| {
        let verdict = match &case.work {
            Work::Skip(status, reason) => Verdict::new(Status::Planned, Some(format!("will be {status}: {reason}"))),
            _ => Verdict::new(Status::Planned, None),
        };
        CaseResult { id: case.id.clone(), ..verdict.into() }
    };
    Summary::planned(plan, cases(plan, shards, only).map(planned).collect())
}

pub(crate) fn pending(run: &Run, number: u32) -> Vec<&Case> {
    cases(&run.plan, run.manifest.shards, Some(number)).filter(|case| !run.is_done(&case.id)).collect()
}

/// Runs the cases of a shard that have no result yet. `jobs` is the number of engines in each search.
pub fn run(run: &Run, number: u32, jobs: usize, is_cancelled: &(dyn Fn() -> bool + Sync)) -> anyhow::Result<()> {
    validate(run.manifest.shards, Some(number))?;
    ensure!(!run.is_sealed(), "{} is finished", run.root.display());
    let folder = run.shard_folder(number);
    let _claim = files::claim(&folder)?;
    let (pending, candidate) = (pending(run, number), run.candidate()?);
    ensure!(
        candidate.sources.is_some() == run.manifest.build.sources_id.is_some(),
        "the candidate's sources or the compiler are not those that this run began with"
    );
    machine::record(&folder)?;
    build(&candidate, &pending, &folder.join("build"))?;
    let mut env = candidate.env.clone();
    if run.manifest.against.is_some() {
        let (earlier, mut shared) = (run.against()?, pending.clone());
        shared.retain(|case| case.work == Work::Differential);
        build(&earlier, &shared, &folder.join("build-against"))?;
        env.extend(earlier.env);
    }

    let campaign = &run.plan.campaign;
    let soak = campaign.soak.filter(|_| pending.iter().any(|case| case.work == Work::Soak)).unwrap_or_default();
    let deadline = campaign.time.map(|time| Instant::now() + time + soak);
    let is_stopped = || is_cancelled() || deadline.is_some_and(|deadline| Instant::now() > deadline + GRACE);
    let mut runner = Runner::new(run, candidate, &run.root, &folder, jobs, &is_stopped)?;
    for (index, case) in pending.iter().enumerate().take_while(|_| !is_stopped()) {
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let searches = pending[index..].iter().filter(|case| case.work.is_open_ended()).count() as u32;
        let time = match case.work {
            Work::Soak => soak,
            Work::Differential if deadline.is_none() && campaign.fuzz.is_none() => DIFFERENTIAL,
            Work::Fuzz(_) | Work::Differential => {
                campaign.fuzz.as_ref().and_then(|fuzz| fuzz.time).unwrap_or(left).min(left / searches)
            }
            Work::Topic(_) => campaign.fuzz.as_ref().and_then(|fuzz| fuzz.time).unwrap_or(left).min(left) / TOPICS,
            Work::Mutation(_) => left / searches,
            _ => left / EXTRAS,
        };
        let result = runner.run(case, time);
        // A case that was cut short has not passed.
        if result.is_fault() || !is_stopped() {
            run.save(&result.redacted(&env)?)?;
        }
    }
    Ok(())
}

/// Builds what the cases need before the clock starts, and keeps the logs under names that start with `logs`.
/// A failure shows again in the case itself.
fn build(candidate: &Candidate, cases: &[&Case], logs: &Path) -> anyhow::Result<()> {
    let Some(sources) = &candidate.sources else { return Ok(()) };
    let needs = |case: &&Case| match case.work {
        Work::Fuzz(_) | Work::Differential if candidate.contract.threads => vec![Variant::Coverage, Variant::Scheduled],
        Work::Fuzz(_) | Work::Differential => vec![Variant::Coverage],
        Work::Schedules(_) => vec![Variant::Scheduled],
        Work::Topic(topic) if topic.is_controlled() => vec![Variant::Scheduled],
        Work::Detector(tool) if tool != Tool::Valgrind => vec![Variant::Sanitized(tool)],
        _ => Vec::new(),
    };
    let mut logged = BTreeSet::new();
    for variant in [Variant::Plain].into_iter().chain(cases.iter().flat_map(needs)) {
        let name = match variant {
            Variant::Sanitized(tool) => tool.to_string(),
            _ => variant.to_string(),
        };
        if logged.insert(name.clone()) {
            let log = match sources.build(variant) {
                Ok(library) => std::fs::read(library.with_extension("log")).unwrap_or("taken from the cache\n".into()),
                Err(cause) => cause.to_string().into(),
            };
            files::write(
                format!("{}-{name}.log", logs.display()).as_ref(),
                redact(&String::from_utf8_lossy(&log), &candidate.env),
            )?;
        }
    }
    Ok(())
}
