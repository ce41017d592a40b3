use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Context;
use clap::ValueHint::FilePath;
use lma_analysis::{Goal, Request, Settings, Tuning, has_settings};
use lma_fuzz::secrets;
use lma_replayer::candidate::Error::Blocked;
use lma_replayer::candidate::registry;
use lma_replayer::{Candidate, Options};

use crate::subject::{self, Recording};
use crate::{candidate, compare, terminal};

/// Find the allocator settings to ship
///
/// It records the program, replays that under the documented settings of glibc, jemalloc, mimalloc and tcmalloc or under
/// those of a manifest's [vary], runs the program again to confirm the winner, and prints the line that applies it. Given
/// a trace, it does the replays alone.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab tune --for memory -- ./service --its-args\n  lma-lab tune app.lmat -a jemalloc --time 2m",
    override_usage = "lma-lab tune [OPTIONS] -- PROGRAM [ARGS]...\n       lma-lab tune [OPTIONS] TRACE"
)]
pub struct Args {
    #[command(flatten)]
    subject: subject::Args,
    /// A name, a shared library or a manifest; repeat it for each [default: the program's own, and every installed one
    /// that has settings]
    #[arg(short, long = "allocator", value_name = "CANDIDATE", value_hint = FilePath)]
    allocators: Vec<String>,
    /// What to make small; memory is resident memory, averaged over the program's time
    #[arg(long = "for", value_name = "GOAL", default_value_t = Goal::Time, ignore_case = true, value_parser = terminal::one_of::<Goal>())]
    goal: Goal,
    /// How long to search; confirming the winner comes on top
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Run the program only once, to record it
    #[arg(long)]
    no_confirm: bool,
    #[command(flatten)]
    limits: candidate::Limits,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// How often the wait for a result looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(20);
/// The share of the time of the search for which the last replays, and then the real runs, go on narrowing their intervals.
const PATIENCE: f64 = 0.1;

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let candidates = candidates(&args.allocators)?;
    let files = args.allocators.iter().zip(&candidates).flat_map(|(name, candidate)| candidate::files(name, candidate));
    args.subject.check_outputs(files.collect(), None)?;
    let (is_cancelled, runs_again) = (&terminal::cancellation()?, !args.no_confirm);
    if runs_again && args.subject.trace.is_none() {
        terminal::tell(
            "the program runs once now to be recorded, and will run again to confirm a gain; use --no-confirm for one \
             that must run only once",
        );
    }
    let subject =
        args.subject.open(Recording { verb: "tune", options: Default::default(), runs_again, is_cancelled })?;
    let settings = Settings {
        options: args.limits.options(Options::default()),
        touches: true,
        is_detailed: false,
        patience: args.time.mul_f64(PATIENCE),
        idle: Duration::ZERO,
        confirms: runs_again,
    };
    let adds_baseline = args.allocators.is_empty();
    let request = Request { candidates, adds_baseline, goal: args.goal, time: args.time, settings };

    // On another thread, so that Ctrl-C need not wait for a replay. That thread's workers end with this process.
    let (bar, (sender, result)) = (terminal::spinner(), mpsc::channel());
    let (trace, program, shown) = (subject.trace.clone(), subject.program.clone(), bar.clone());
    let progress = move |activity: &str| shown.set_message(activity.to_owned());
    std::thread::spawn(move || {
        sender.send(lma_analysis::tune(&trace, program.as_deref(), &request, &progress)).is_ok()
    });
    let outcome = loop {
        match result.recv_timeout(TICK) {
            _ if is_cancelled.load(Relaxed) => {
                break Err(Blocked("interrupted before anything was confirmed".into()).into());
            }
            Err(RecvTimeoutError::Timeout) => {}
            outcome => {
                break outcome.expect("the search has panicked").with_context(|| terminal::about(&subject.named));
            }
        }
    };
    bar.finish_and_clear();
    report(outcome?, args.json)
}

fn candidates(names: &[String]) -> anyhow::Result<Vec<Candidate>> {
    if names.is_empty() {
        return Ok(registry::mallocs().filter_map(|entry| entry.candidate().ok()).filter(has_settings).collect());
    }
    let candidates = names.iter().map(|name| candidate::resolve(name)).collect::<Result<Vec<_>, _>>()?;
    anyhow::ensure!(
        candidates.iter().any(has_settings),
        "no setting of {} is known; list its variables under [vary] in a manifest",
        names.join(" or ")
    );
    Ok(candidates)
}

fn report(mut tuning: Tuning, as_json: bool) -> anyhow::Result<ExitCode> {
    let comparison = &mut tuning.comparison;
    comparison.caveats.extend(terminal::caveats(&comparison.workload.summary));
    comparison.withhold(secrets::is_secret, secrets::WITHHELD);
    if as_json {
        tuning.comparison.caveats.iter().for_each(terminal::tell);
        terminal::print_json(&tuning.json())?;
    } else {
        terminal::print(compare::describe(vec![tuning.table()], &tuning.comparison))?;
    }
    Ok(tuning.exit_code().into())
}
