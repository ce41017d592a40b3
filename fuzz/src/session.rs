//! One run of `fuzz`: it starts the engines, listens to them, and has their failures triaged.

use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Context;
use lma_corpus::{Category, Corpus};
use lma_replayer::candidate::{Api, Tool, has_hidden_orderings};
use lma_replayer::{Candidate, Options, Replayer, Status};
use lmatrace::{Reader, Trace};
use serde::Serialize;

pub use crate::backlog::Observer;
use crate::backlog::{Backlog, Flags, Work};
use crate::config::Config;
use crate::coverage::{Coverage, Progress};
use crate::engine::{self, Engine};
pub use crate::note::Counts;
use crate::note::Note;
use crate::smoke::Smoke;
pub use crate::triage::Unconfirmed;
use crate::triage::{Sample, Triage};
use crate::{Cost, Method, Reported, minimum};

const TICK: Duration = Duration::from_millis(100);
/// The time for the opening stress test on each candidate. It has the processors to itself at first, and then goes on
/// while the size classes are learned and the engines start.
const SMOKE_TIME: Duration = Duration::from_millis(300);
const SMOKE_TIME_ALONE: Duration = Duration::from_millis(60);

pub struct Plan {
    pub candidate: Candidate,
    pub against: Option<Candidate>,
    pub options: Options,
    pub engine: Engine,
    pub time: Duration,
    pub seed: u64,
    pub jobs: usize,
    pub max_findings: usize,
    pub threads: bool,
    pub faults: bool,
    pub without: Vec<Method>,
    pub out: PathBuf,
    pub corpus: Corpus,
}

/// The defaults for a search, which cannot wait long for each hang or let each job take most of the machine.
pub fn default_options() -> Options {
    let defaults = Options::default();
    Options { timeout: Duration::from_secs(2), memory: defaults.memory.min(crate::confirm::SEARCH_MEMORY), ..defaults }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub status: Status,
    pub reason: Option<String>,
    pub seed: u64,
    /// From the start of the search to the end of the last reduction. Building the candidate comes before.
    pub seconds: f64,
    /// Over the time of the search, without the reductions that follow it.
    pub traces_per_second: f64,
    pub coverage: Option<Coverage>,
    #[serde(flatten)]
    pub counts: Counts,
    pub findings: Vec<Reported>,
    pub costs: Vec<Cost>,
    pub unconfirmed: Vec<Unconfirmed>,
}

/// What the engines have told so far.
struct Totals {
    counts: Counts,
    /// The reason of the latest inconclusive trace.
    trouble: Option<String>,
    coverage: Option<Progress>,
    seconds: f64,
}

impl Outcome {
    pub fn not_run(status: Status, reason: Option<String>, seed: u64) -> Self {
        Self { status, reason, seed, ..Self::default() }
    }
}

/// An error is bad input or a folder that cannot be written. All else is in the outcome's status.
pub fn run(plan: &Plan, observer: &dyn Observer) -> anyhow::Result<Outcome> {
    let is_collector = plan.candidate.contract.collector.is_some();
    if plan.against.as_ref().is_some_and(|other| other.contract.collector.is_some() != is_collector) {
        let reason = "no trace runs on both a garbage collector and an allocator whose caller frees";
        return Ok(Outcome::not_run(Status::Unsupported, Some(reason.into()), plan.seed));
    }
    let candidates: Vec<_> = [&plan.candidate]
        .into_iter()
        .chain(&plan.against)
        .map(|it| lma_replayer::prepared(it.clone(), &plan.options))
        .collect();
    let replayers: Vec<_> =
        candidates.iter().map(|candidate| Replayer::new(candidate.clone(), plan.options.clone())).collect();
    if let Some(verdict) =
        replayers.iter().find_map(|replayer| replayer.probe().err().filter(|verdict| verdict.finding.is_none()))
    {
        return Ok(Outcome::not_run(verdict.status, verdict.reason, plan.seed));
    }
    if candidates.iter().any(|candidate| candidate.api == Api::Empty) {
        return Ok(Outcome::not_run(Status::Unsupported, Some("`empty` serves no memory".into()), plan.seed));
    }
    for folder in [&plan.out, &plan.corpus.inputs()] {
        std::fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
    }
    let scratch = tempfile::Builder::new().prefix("lma-lab-").tempdir()?;
    let mut config = Config::new(
        candidates,
        plan.options.clone(),
        &Corpus::at(std::path::absolute(plan.corpus.root())?),
        scratch.path().into(),
    );
    (config.scope.threads, config.scope.faults) = (plan.threads, plan.faults);
    config.without.clone_from(&plan.without);
    let is_wanted = config.scope.controlled && plan.threads && plan.candidate.contract.threads;
    let scheduled = is_wanted.then(|| scheduled_build(&replayers, observer)).flatten();
    config.scope.controlled = scheduled.is_some();
    config.has_weak_memory = scheduled.is_some_and(|build| !has_hidden_orderings(build));
    // Builds what the engines need and reads the seeds, so that a mistake in either shows once and as itself.
    let instrumented = crate::search::Search::new(&config, None)?.instrumented().clone();
    let coverage = instrumented
        .coverage_runtime
        .and_then(|_| Progress::new(instrumented.library, scheduled.map(|build| build.library.clone())));
    let generator = config.generator()?;
    let (start, mut totals) =
        (Instant::now(), Totals { coverage, counts: Counts::default(), trouble: None, seconds: 0.0 });

    let (sender, receiver) = mpsc::channel();
    let mut triage = Triage::new(&replayers, &plan.corpus, &plan.out);
    replay_corpus(&plan.corpus, &replayers, &sender)?;
    let flags = Flags { has_new_signature: triage.has_new_signature.clone(), ..Flags::default() };
    let (searched, triaged) = std::thread::scope(|scope| {
        let triaging = scope.spawn(|| {
            let outcome = Backlog::new(receiver, plan.jobs, plan.max_findings, &flags, observer).work_off(&mut triage);
            flags.is_enough.store(true, Relaxed);
            outcome
        });
        let open = |(side, replayer)| {
            let (smoke, failures) = (Smoke::new(side, replayer, &generator, SMOKE_TIME.min(plan.time)), sender.clone());
            let config = &config;
            scope.spawn(move || smoke.run(config, plan.seed, |sample| _ = failures.send(Work::Failure(sample))))
        };
        let openings: Vec<_> = replayers.iter().enumerate().map(open).collect();
        std::thread::sleep(SMOKE_TIME_ALONE.min(plan.time));
        let config = config.clone().learned();
        totals.seconds = start.elapsed().as_secs_f64();
        let start = Instant::now();
        tracing::debug!(size_classes = ?config.size_classes, scope = ?config.scope, config.has_weak_memory, "what the generators know");
        let go_on = || start.elapsed() < plan.time && !flags.is_enough.load(Relaxed) && !observer.is_cancelled();
        let searched = search(plan, &config, sender, &flags, &mut totals, go_on, observer);
        for opening in openings {
            totals.counts = totals.counts + opening.join().expect("the stress test does not panic");
        }
        (searched, triaging.join().expect("triage does not panic"))
    });
    triaged?;

    let findings = triage.conclude()?;
    let Totals { counts, trouble, coverage, seconds: searched_for } = totals;
    let is_missing = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::NotFound;
    let (status, reason) = match searched {
        _ if !findings.is_empty() => (Status::Fail, Some(format!("{} finding(s)", findings.len()))),
        Err(cause) if cause.downcast_ref().is_some_and(is_missing) => (Status::Blocked, Some(cause.to_string())),
        Err(cause) => (Status::InfraError, Some(format!("{cause:#}"))),
        Ok(_) if counts.traces <= counts.inconclusive => (
            Status::Incomplete,
            Some(trouble.unwrap_or_else(|| "no request was served before the search ended".into())),
        ),
        Ok(_) if let Some(reason) = shortfall(plan, &config, &counts) => (Status::Incomplete, Some(reason)),
        Ok(_) => (Status::Pass, None),
    };
    let (seconds, unconfirmed) = (start.elapsed().as_secs_f64(), triage.unconfirmed());
    Ok(Outcome {
        status,
        reason,
        seed: plan.seed,
        seconds,
        traces_per_second: counts.traces as f64 / searched_for.max(TICK.as_secs_f64()),
        coverage: coverage.as_ref().map(Progress::conclude),
        counts,
        findings,
        costs: triage.costs.all,
        unconfirmed,
    })
}

fn shortfall(plan: &Plan, config: &Config, counts: &Counts) -> Option<String> {
    let has_threads = plan.threads && config.candidates.iter().all(|candidate| candidate.contract.threads);
    let is_under_valgrind = plan.candidate.detector.as_ref().is_some_and(|detector| detector.tool == Tool::Valgrind);
    minimum::shortfall(&[
        // Most of those on an aged heap are a few calls long.
        (
            counts.traces - counts.continued_traces,
            if is_under_valgrind { minimum::VALGRIND_TRACES } else { minimum::TRACES },
            "traces on a fresh heap",
        ),
        (counts.threaded_traces, if has_threads { minimum::OF_A_KIND } else { 0 }, "traces with threads"),
    ])
}

/// The first candidate's build for the controlled scheduler, if every candidate has one.
fn scheduled_build<'a>(replayers: &'a [Replayer], observer: &dyn Observer) -> Option<&'a Candidate> {
    let builds: Result<Vec<_>, _> = replayers.iter().map(Replayer::scheduled_candidate).collect();
    let builds =
        builds.inspect_err(|cause| observer.note(&format!("going on without the controlled scheduler: {cause}")));
    builds.ok()?.into_iter().next()
}

/// What failed in earlier runs is tried first.
fn replay_corpus(corpus: &Corpus, replayers: &[Replayer], sender: &Sender<Work>) -> anyhow::Result<()> {
    for entry in [corpus.entries(Category::Findings)?, corpus.entries(Category::Regressions)?].concat() {
        for (side, replayer) in replayers.iter().enumerate() {
            if let Some(finding) = replayer.replay(&entry.trace)?.finding {
                sender.send(Work::Failure(Sample::new(side, finding.signature, entry.trace.clone()))).ok();
            }
        }
    }
    Ok(())
}

/// Runs the engines.
fn search(
    plan: &Plan,
    config: &Config,
    sender: Sender<Work>,
    flags: &Flags,
    totals: &mut Totals,
    go_on: impl Fn() -> bool,
    observer: &dyn Observer,
) -> anyhow::Result<()> {
    engine::save_config(config)?;
    let socket = UnixDatagram::bind(config.socket())?;
    socket.set_read_timeout(Some(TICK))?;
    let mut seeds = fastrand::Rng::with_seed(plan.seed);
    let mut jobs = (0..plan.jobs)
        .map(|index| plan.engine.start(config, index, seeds.u32(1..1 << 31)))
        .collect::<Result<Vec<_>, _>>()?;
    let take = |path: &Path| {
        let trace = Trace::read(Reader::open(path)?)?.0;
        std::fs::remove_file(path)?;
        anyhow::Ok(trace)
    };
    let (start, earlier_seconds, mut buffer) = (Instant::now(), totals.seconds, vec![0; 1 << 16]);
    let mut signatures = foldhash::HashSet::default();
    loop {
        if !go_on() && !jobs.is_empty() {
            jobs.clear();
            socket.set_nonblocking(true)?;
        }
        if let Some(failure) = jobs.iter_mut().find_map(|job| job.failure()) {
            anyhow::bail!(failure);
        }
        totals.seconds = earlier_seconds + start.elapsed().as_secs_f64();
        observer.progress(&totals.counts, totals.coverage.as_ref().map(Progress::counts), start.elapsed());
        let work = match socket.recv(&mut buffer).map(|length| serde_json::from_slice(&buffer[..length])) {
            Err(_) if jobs.is_empty() => break,
            Err(_) => continue,
            Ok(note) => match note? {
                Note::Progress(counts, reason) => {
                    (totals.counts, totals.trouble) = (totals.counts + counts, reason.or(totals.trouble.take()));
                    continue;
                }
                Note::Reached(places) => {
                    totals.coverage.iter_mut().for_each(|coverage| coverage.note(&places));
                    continue;
                }
                Note::Failure { side, signature, ignored, found_by, trace } => {
                    Work::Failure(Sample { ignored, found_by, ..Sample::new(side, signature, take(&trace)?) })
                }
                Note::Cost { side, trace } => Work::Cost(side, take(&trace)?),
            },
        };
        let is_new = matches!(&work, Work::Failure(sample) if signatures.insert(sample.signature.clone()));
        sender.send(work).ok();
        flags.has_new_signature.fetch_or(is_new, Relaxed);
    }
    // Ctrl-C does not wait for the proof of a leak either.
    flags.has_new_signature.fetch_or(observer.is_cancelled(), Relaxed);
    plan.engine.import_inputs(config)
}

/// Short enough to type, and for any JSON reader to keep exact.
pub fn random_seed() -> u64 {
    fastrand::u64(..1_000_000_000)
}
