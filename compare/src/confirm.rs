//! Runs the real program under the allocators that lead the replay.

use std::io;
use std::time::{Duration, Instant};

use crate::interval::leaders;
use crate::preload::{drop_in, environment};
use crate::runner::{self, Order, Run};
use crate::{Entry, Interval, Program, RealRuns, Settings, Workload};

const FEWEST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 21;
/// So many of the fastest are run even if the replay tells them apart.
const LEADERS: usize = 2;
/// A run is stopped at this multiple of the recorded one, and `GRACE` more.
const LIMIT_FACTOR: u32 = 5;
const GRACE: Duration = Duration::from_secs(10);
/// Recording slows no program by this factor and `RECORDING_SETUP` more, so a run that short has done other work.
const SHORTEST_FACTOR: f64 = 8.0;
const RECORDING_SETUP: f64 = 0.2;

struct Trial<'a> {
    entry: &'a mut Entry,
    order: Order,
    runs: Vec<Run>,
}

/// The error says why real runs can tell nothing.
pub fn confirm(
    program: &Program,
    entries: &mut [Entry],
    workload: &Workload,
    settings: &Settings,
    progress: &dyn Fn(&str),
) -> Result<(), String> {
    if program.recording.status.code().is_none() {
        return Err("a signal ended the program, so it cannot be run the same way again".into());
    }
    let names = choose(entries, workload);
    if names.len() < 2 {
        return Err("fewer than two of the allocators that passed can be preloaded into a program".into());
    }
    let failed = |cause: io::Error| format!("cannot run the program again: {cause}");
    let links = tempfile::tempdir().map_err(failed)?;
    let limit = program.recording.wall_time * LIMIT_FACTOR + GRACE;
    let mut trials = Vec::new();
    for (index, entry) in entries.iter_mut().filter(|entry| names.contains(&entry.name)).enumerate() {
        let env = environment(entry, &links.path().join(format!("{index}.so"))).map_err(failed)?;
        trials.push(Trial { entry, order: Order { env, limit }, runs: Vec::new() });
    }

    let start = Instant::now();
    for round in 1..=MOST_ROUNDS {
        fastrand::shuffle(&mut trials);
        for trial in trials.iter_mut().filter(|trial| trial.entry.real_failure.is_none()) {
            progress(&format!("running the program with {}, round {round}", trial.entry.name));
            let run = runner::run(&program.command, program.input().map_err(failed)?, &trial.order).map_err(failed)?;
            if let Some(deviation) = deviation(&run, program) {
                // If the program does the same with nothing changed, the allocator is not the cause.
                let unchanged = Order { env: Vec::new(), limit };
                let control =
                    runner::run(&program.command, program.input().map_err(failed)?, &unchanged).map_err(failed)?;
                if trial.entry.is_baseline() || self::deviation(&control, program).is_some() {
                    return Err(format!("when run again, the program {deviation}"));
                }
                trial.entry.real_failure = Some(format!("the program {deviation}"));
            }
            trial.runs.push(run);
        }
        trials.retain(|trial| trial.entry.real_failure.is_none());
        let is_clear = || intervals(&trials, |run| run.seconds).into_iter().flatten().all(Interval::is_narrow);
        if round >= FEWEST_ROUNDS && (start.elapsed() >= settings.patience || is_clear()) {
            break;
        }
    }

    let (wall, cpu) = (intervals(&trials, |run| run.seconds), intervals(&trials, |run| run.cpu_seconds));
    for ((trial, seconds), cpu_seconds) in trials.into_iter().zip(wall).zip(cpu) {
        let peak = Interval::of(&trial.runs.iter().map(|run| run.peak_rss_bytes).collect::<Vec<_>>());
        trial.entry.real = seconds.zip(cpu_seconds).zip(peak).map(|((seconds, cpu_seconds), peak_rss_bytes)| {
            RealRuns { runs: trial.runs.len(), seconds, cpu_seconds, peak_rss_bytes }
        });
    }
    Ok(())
}

/// A replay ranks threaded programs poorly, so for those all are run.
fn choose(entries: &[Entry], workload: &Workload) -> Vec<String> {
    let mut able: Vec<_> = entries.iter().filter(|entry| entry.is_contender() && drop_in(entry).is_some()).collect();
    let median = |entry: &Entry| entry.seconds.map_or(f64::INFINITY, |seconds| seconds.median);
    able.sort_by(|one, other| median(one).total_cmp(&median(other)));
    let tied = leaders(able.iter().copied(), |entry| entry.seconds);
    let is_chosen = |&(rank, entry): &(usize, &&Entry)| {
        workload.is_threaded || rank < LEADERS || entry.is_baseline() || tied.iter().any(|it| it.name == entry.name)
    };
    able.iter().enumerate().filter(is_chosen).map(|(_, entry)| entry.name.clone()).collect()
}

/// How a run differs from the recorded one.
fn deviation(run: &Run, program: &Program) -> Option<String> {
    let recorded = &program.recording;
    let is_short = run.seconds * SHORTEST_FACTOR + RECORDING_SETUP < recorded.wall_time.as_secs_f64();
    match run.status() {
        None => Some("ran far longer than when it was recorded, and was stopped".into()),
        Some(status) if status != recorded.status => Some(format!("ended with {status}")),
        Some(_) if is_short => Some("ended far sooner than when it was recorded".into()),
        Some(_) => None,
    }
}

fn intervals(trials: &[Trial<'_>], figure: fn(&Run) -> f64) -> Vec<Option<Interval>> {
    let series: Vec<Vec<f64>> = trials.iter().map(|trial| trial.runs.iter().map(figure).collect()).collect();
    Interval::of_rounds(&series)
}
