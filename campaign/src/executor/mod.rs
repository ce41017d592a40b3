//! Starts a process for each shard that has work left. The run's folder is all that they share.

mod local;
mod slurm;

use std::ffi::OsString;
use std::time::Duration;

use crate::evidence::files;
use crate::{CaseResult, Run, shard};

/// The hidden command of this executable that runs one shard, or with no shard concludes the run.
pub const JOB_COMMAND: &str = "campaign-job";
const TICK: Duration = Duration::from_millis(100);
/// In the folder of each shard.
const LOG: &str = "output.log";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Executor {
    #[default]
    Local,
    Slurm,
}

/// Is told how the run is going.
pub trait Progress {
    fn begin(&self, pending_cases: usize);
    fn finished(&self, result: &CaseResult);
    fn note(&self, text: &str);
    fn is_cancelled(&self) -> bool;
}

/// Shards that have been set going.
trait Jobs {
    fn have_ended(&mut self) -> anyhow::Result<bool>;
    /// Asks them to stop. What they have finished stays.
    fn cancel(&mut self);
}

impl Executor {
    /// Says what this machine lacks for it, before a run is made.
    pub fn obstacle(self) -> Option<String> {
        (self == Executor::Slurm).then(slurm::obstacle).flatten()
    }

    /// Runs what is missing, and returns when no shard is running. `jobs` is the number of engines in each shard.
    pub fn execute(self, run: &Run, jobs: Option<usize>, progress: &dyn Progress) -> anyhow::Result<()> {
        let _claim = files::claim(&run.root)?;
        let numbers = (1..=run.manifest.shards).filter(|&number| run.manifest.shard.is_none_or(|only| only == number));
        let mut queues: Vec<_> = numbers.map(|number| (number, shard::pending(run, number))).collect();
        queues.retain(|(_, cases)| !cases.is_empty());
        let numbers: Vec<_> = queues.iter().map(|&(number, _)| number).collect();
        if run.is_sealed() || numbers.is_empty() {
            return Ok(());
        }
        progress.begin(queues.iter().map(|(_, cases)| cases.len()).sum());
        numbers.iter().try_for_each(|&number| std::fs::create_dir_all(run.shard_folder(number)))?;
        let mut started: Box<dyn Jobs> = match self {
            Executor::Local => Box::new(local::Processes::start(run, &numbers, jobs)?),
            Executor::Slurm => Box::new(slurm::Array::submit(run, &numbers, jobs.unwrap_or(1), progress)?),
        };

        let (mut have_ended, mut is_cancelled) = (false, false);
        while !have_ended {
            std::thread::sleep(TICK);
            if progress.is_cancelled() && !std::mem::replace(&mut is_cancelled, true) {
                started.cancel();
            }
            have_ended = started.have_ended()?;
            // A shard finishes its cases in order, so only its next one is looked for.
            for (_, cases) in &mut queues {
                let results: Vec<_> = cases.iter().map_while(|case| run.result(&case.id)).collect();
                cases.drain(..results.len());
                results.iter().for_each(|result| progress.finished(result));
            }
        }
        for (number, cases) in queues.iter().filter(|(_, cases)| !cases.is_empty()) {
            let log = std::fs::read_to_string(run.shard_folder(*number).join(LOG)).unwrap_or_default();
            let last_words = log.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
            progress.note(&format!("shard {number} ended with {} case(s) left{last_words}", cases.len()));
        }
        Ok(())
    }
}

/// The program and its first arguments.
fn job_words(run: &Run) -> std::io::Result<[OsString; 3]> {
    Ok([std::env::current_exe()?.into(), JOB_COMMAND.into(), run.root.clone().into()])
}
