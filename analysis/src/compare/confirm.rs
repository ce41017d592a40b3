//! Runs the real program as it is and under the allocators that lead the replay.

use std::time::{Duration, Instant};

use super::choice::leanest;
use super::preload::{Preload, drop_in, lacks_new};
use super::result::{Entry, FEWEST_REAL_RUNS, RealRuns};
use super::settings::Settings;
use crate::interval::{Interval, leaders};
use crate::program::Program;
use crate::runner::{Mode, Order, Run};
use crate::served::is_built_in;
use crate::workload::Workload;

const MOST_ROUNDS: usize = 21;
/// So many of the fastest are run even if the replay tells them apart.
const LEADERS: usize = 2;
/// A run is stopped at this multiple of the recorded one, and `GRACE` more.
const LIMIT_FACTOR: f64 = 5.0;
const GRACE: Duration = Duration::from_secs(10);
/// A run has not done the same job if the recorded one did this multiple of its work and `WORK_MARGIN` more.
const WORK_FACTOR: u64 = 4;
const WORK_MARGIN: u64 = 1000;
/// The kernel gives the processor time of a running server in steps of this.
const CLOCK_TICK_SECONDS: f64 = 0.01;

pub struct Confirmation<'a> {
    pub program: &'a Program,
    pub workload: &'a Workload,
    pub settings: &'a Settings,
    /// Hears what comes next, and sees the entries so far.
    pub progress: &'a dyn Fn(&str, &[Entry]),
}

/// The runs under one allocator.
struct Trial {
    /// Its index among the entries.
    entry: usize,
    order: Order,
    timed: Vec<Run>,
    /// A hash of what each run printed.
    outputs: Vec<u64>,
    keeps_outputs: bool,
}

fn failed(cause: impl std::fmt::Display) -> String {
    format!("cannot run the program again: {cause}")
}

impl Confirmation<'_> {
    /// The error says why real runs can tell nothing.
    pub fn run(&self, entries: &mut [Entry]) -> Result<(), String> {
        self.check_program()?;
        let chosen = choose(entries, self.workload);
        if chosen.len() < 2 {
            return Err("no other allocator that passed can be preloaded into a program".into());
        }
        let mut trials = self.trials(&chosen, entries)?;
        let outcome =
            self.time(&mut trials, entries, &|_| false).and_then(|()| self.judge_outputs(&mut trials, entries));
        outcome.inspect_err(|_| entries.iter_mut().for_each(|entry| entry.real = None))
    }

    /// The same for two tunings, which may stop early once the result `is_settled`. Their output is not compared, since a
    /// program that reports its own time or memory is meant to print something else.
    pub fn run_pair(
        &self,
        entries: &mut [Entry],
        pair: [usize; 2],
        is_settled: &dyn Fn(&[Entry]) -> bool,
    ) -> Result<(), String> {
        self.check_program()?;
        let mut trials = self.trials(&pair, entries)?;
        trials.iter_mut().for_each(|trial| (trial.outputs, trial.keeps_outputs) = (Vec::new(), false));
        let outcome = self.time(&mut trials, entries, is_settled);
        outcome.inspect_err(|_| entries.iter_mut().for_each(|entry| entry.real = None))
    }

    fn check_program(&self) -> Result<(), String> {
        let recorded = &self.program.recorded;
        if recorded.status().and_then(|status| status.code()).is_none() {
            return Err("a signal ended the program, so it cannot be run the same way again".into());
        }
        if recorded.served.busiest().is_some_and(is_built_in) {
            return Err("a preloaded allocator cannot replace the one that is compiled into the program".into());
        }
        if let names @ [_, ..] = &recorded.served.out_of_reach[..] {
            return Err(format!("a preloaded allocator would not take the calls of {}", names.join(", ")));
        }
        Ok(())
    }

    fn trials(&self, chosen: &[usize], entries: &mut [Entry]) -> Result<Vec<Trial>, String> {
        let mut trials = Vec::new();
        for &entry in chosen {
            trials.extend(self.verify(entry, entries)?);
        }
        if trials.len() < 2 { Err("the program did not run on any other allocator".into()) } else { Ok(trials) }
    }

    /// Records one run, which is not timed, to see whether the allocator really serves the program.
    fn verify(&self, index: usize, entries: &mut [Entry]) -> Result<Option<Trial>, String> {
        (self.progress)(&format!("checking that the program runs on {}", entries[index].name), entries);
        let (entry, scratch) = (&mut entries[index], &self.program.scratch);
        if let Some(remark) = lacks_new(entry, self.program, self.workload) {
            (entry.real_remark, entry.is_out_of_reach) = (Some(remark), true);
            return Ok(None);
        }
        let preload = Preload::of(entry, self.program, &scratch.join(index.to_string())).map_err(failed)?;
        let limit = Some(Duration::from_secs_f64(self.program.recorded.seconds * LIMIT_FACTOR) + GRACE);
        let trace = scratch.join("again.lmat").into();
        let mode = Mode::Recorded { trace, options: Default::default(), finds_allocators: true };
        let order = Order { env: preload.env_to_verify.clone(), limit, mode, ..Order::default() };
        let Some((run, output)) = self.attempt(&order, entry)? else { return Ok(None) };

        entry.real_remark = preload.obstacle(entry, self.program, &run.served);
        entry.is_out_of_reach = entry.real_remark.is_some();
        // This run of the baseline comes before all others, so it shows output that changes with the clock.
        let outputs = Vec::from_iter(entry.is_baseline.then_some(output));
        let order = Order { env: preload.env, limit, ..Order::default() };
        Ok((!entry.is_out_of_reach).then_some(Trial {
            entry: index,
            order,
            timed: Vec::new(),
            outputs,
            keeps_outputs: true,
        }))
    }

    fn time(
        &self,
        trials: &mut Vec<Trial>,
        entries: &mut [Entry],
        is_settled: &dyn Fn(&[Entry]) -> bool,
    ) -> Result<(), String> {
        let start = Instant::now();
        for round in 1..=MOST_ROUNDS {
            fastrand::shuffle(trials);
            for trial in trials.iter_mut() {
                (self.progress)(
                    &format!("running the program with {}, round {round}", entries[trial.entry].name),
                    entries,
                );
                if let Some((run, output)) = self.attempt(&trial.order, &mut entries[trial.entry])? {
                    trial.timed.push(run);
                    trial.outputs.extend(trial.keeps_outputs.then_some(output));
                }
            }
            trials.retain(|trial| entries[trial.entry].real_failure.is_none());
            self.report(trials, entries);
            let is_clear = || intervals(trials, |run| run.seconds).into_iter().flatten().all(Interval::is_narrow);
            let is_enough = round >= FEWEST_REAL_RUNS && (start.elapsed() >= self.settings.patience || is_clear());
            if is_enough || is_settled(entries) {
                break;
            }
        }
        Ok(())
    }

    /// `None` if the run went wrong and the allocator is to blame, which rules it out.
    fn attempt(&self, order: &Order, entry: &mut Entry) -> Result<Option<(Run, u64)>, String> {
        let (run, output) = self.program.run(order).map_err(failed)?;
        let Some(deviation) = self.deviation(&run, order) else { return Ok(Some((run, output))) };
        // If the program does the same with nothing changed, the allocator is not the cause.
        let unchanged = Order { env: Vec::new(), ..order.clone() };
        if entry.is_baseline || self.deviation(&self.program.run(&unchanged).map_err(failed)?.0, order).is_some() {
            return Err(format!("when run again, {deviation}"));
        }
        (entry.real_failure, entry.real) = (Some(deviation), None);
        Ok(None)
    }

    /// How a run differs from the recorded one. Being faster is no difference, since that is what is looked for.
    fn deviation(&self, run: &Run, order: &Order) -> Option<String> {
        let recorded = &self.program.recorded;
        let did_less = run.served.work * WORK_FACTOR + WORK_MARGIN < recorded.served.work;
        match run.status() {
            _ if run.fault.is_some() => run.fault.clone(),
            None => Some("the program ran far longer than when it was recorded, and was stopped".into()),
            Some(status) if Some(status) != recorded.status() => Some(format!("the program ended with {status}")),
            Some(_) if matches!(order.mode, Mode::Recorded { .. }) && did_less => {
                Some("the program allocated far less than when it was recorded".into())
            }
            Some(_) => None,
        }
    }

    /// Gives each entry the figures of its runs so far, unless some of them printed something else.
    fn report(&self, trials: &[Trial], entries: &mut [Entry]) {
        let cpu_margin = if self.program.server.is_some() { CLOCK_TICK_SECONDS } else { 0.0 };
        let (wall, cpu) = (intervals(trials, |run| run.seconds), intervals(trials, |run| run.cpu_seconds));
        for (((trial, seconds), cpu_seconds), differing) in
            trials.iter().zip(wall).zip(cpu).zip(differences(trials, entries))
        {
            let entry = &mut entries[trial.entry];
            let peak = Interval::of(&trial.timed.iter().map(|run| run.peak_rss_bytes).collect::<Vec<_>>());
            let means: Option<Vec<_>> = trial.timed.iter().map(|run| run.mean_rss_bytes).collect();
            let figures = seconds.zip(cpu_seconds).zip(peak).filter(|_| differing == 0);
            entry.real = figures.map(|((seconds, cpu_seconds), peak_rss_bytes)| RealRuns {
                runs: trial.timed.len(),
                seconds,
                cpu_seconds: cpu_seconds.at_least(cpu_margin),
                peak_rss_bytes,
                mean_rss_bytes: means.and_then(|means| Interval::of(&means)),
                is_server: self.program.server.is_some(),
            });
            entry.real_remark = (differing > 0)
                .then(|| format!("the program's output differed in {differing} of {} runs", trial.outputs.len()));
        }
    }

    /// Rules out the allocators under which a program with stable output mostly prints something else.
    fn judge_outputs(&self, trials: &mut [Trial], entries: &mut [Entry]) -> Result<(), String> {
        if differences(trials, entries).iter().all(|&count| count == 0) {
            return Ok(());
        }
        // The output may hold a coarse time or size, which another allocator changes rightly. Then this run changes it too.
        (self.progress)("checking that the program's output is stable", entries);
        let baseline = trials.iter_mut().find(|trial| entries[trial.entry].is_baseline).expect("it is never dropped");
        let shortest = baseline.timed.iter().map(|run| run.seconds).fold(f64::INFINITY, f64::min);
        let paused = Order { mode: Mode::Paused(Duration::from_secs_f64(shortest / 2.0)), ..baseline.order.clone() };
        let (run, output) = self.program.run(&paused).map_err(failed)?;
        baseline.outputs.extend(self.deviation(&run, &paused).is_none().then_some(output));

        self.report(trials, entries);
        for (trial, count) in trials.iter().zip(differences(trials, entries)) {
            if count * 2 > trial.outputs.len() {
                entries[trial.entry].real_remark = None;
                entries[trial.entry].real_failure = Some("the program's output differs from its usual one".into());
            }
        }
        Ok(())
    }
}

/// The baseline comes first. A replay ranks threaded programs poorly, so for those all are run.
fn choose(entries: &[Entry], workload: &Workload) -> Vec<usize> {
    let mut able: Vec<_> = (0..entries.len()).collect();
    able.retain(|&it| !entries[it].is_baseline && entries[it].is_contender() && drop_in(&entries[it]).is_some());
    let median = |it: usize| entries[it].seconds.map_or(f64::INFINITY, |seconds| seconds.median);
    able.sort_by(|&one, &other| median(one).total_cmp(&median(other)));
    let tied = leaders(&able, |&it| entries[it].seconds);
    let leanest = leanest(entries.iter().filter(|it| it.is_contender())).first().map(|lean| &lean.name);
    let is_chosen = |(rank, it): &(usize, &usize)| {
        workload.is_threaded || *rank < LEADERS || tied.contains(it) || leanest == Some(&entries[**it].name)
    };
    let chosen = able.iter().enumerate().filter(is_chosen);
    entries.iter().position(|entry| entry.is_baseline).into_iter().chain(chosen.map(|(_, &it)| it)).collect()
}

/// For each trial, how many runs did not print what all of the baseline's did. All are 0 if its output is not stable.
fn differences(trials: &[Trial], entries: &[Entry]) -> Vec<usize> {
    let baseline = trials.iter().find(|trial| entries[trial.entry].is_baseline).map_or(&[][..], |it| &it.outputs);
    let usual = baseline.first().filter(|&first| baseline.iter().all(|output| output == first));
    let count = |trial: &Trial| trial.outputs.iter().filter(|&output| usual.is_some_and(|it| it != output)).count();
    trials.iter().map(count).collect()
}

fn intervals(trials: &[Trial], figure: fn(&Run) -> f64) -> Vec<Option<Interval>> {
    let series: Vec<Vec<f64>> = trials.iter().map(|trial| trial.timed.iter().map(figure).collect()).collect();
    Interval::of_rounds(&series)
}
