//! Mutation testing: which small mistakes in the candidate's sources the suite would miss.

use std::fs;

use lma_fuzz::minimum;
use lma_replayer::candidate::Variant;
use lma_replayer::{Candidate, Options, Replayer, Status, Verdict};
use lmatrace::Trace;

use super::{Runner, Task, mutants};
use crate::CaseResult;
use crate::evidence::files;
use crate::result::{Figures, Mutants, Survivor};

/// A corpus can be far longer, and each survivor goes through all of the suite.
const MOST_GENERATED: usize = 300;
/// A mutant hangs only if a call also outlasts this many times the run's timeout.
const SLOWDOWN: u32 = 5;

enum Fate {
    Killed,
    Survived,
    NotReached,
    TimedOut,
    NotBuilt,
    Invalid,
}

impl Runner<'_> {
    pub(super) fn mutation(&mut self, task: &Task<'_>, most: usize) -> anyhow::Result<CaseResult> {
        let (sources, scratch) = (self.sources()?.clone(), tempfile::tempdir()?);
        let code = sources.editable(&scratch.path().canonicalize()?)?;
        files::write(&task.folder.join("build.log"), lma_fuzz::secrets::redact(&code.log, &self.candidate().env))?;
        let (library, original) = (&code.library, fs::read(&code.library)?);
        // The unchanged sources must pass first, so a mutant's failure cannot be put down to a wrong guess at the interface.
        let built = Candidate { is_guessed: false, ..self.candidate().with_build(library.clone(), Variant::Plain) };
        let replayer = || self.replayer_for(built.clone());
        let options = &self.run.manifest.options;
        let patient = Options { timeout: options.timeout * SLOWDOWN, ..options.clone() };
        let mut suite = self.passing_traces(&replayer())?;
        if suite.is_empty() {
            return Ok(CaseResult::of(Status::Blocked, "the unchanged sources pass no trace"));
        }

        // Where lines cannot be counted, every mutant is built and run.
        let unreached = self.unreached_lines(&suite).unwrap_or_default();
        let mut all = Vec::new();
        for file in &code.files {
            let has_generics = file.original.extension().is_none_or(|ending| ending != "c");
            all.extend(mutants::of(&file.text, has_generics).into_iter().map(|mutant| (file, mutant)));
        }
        fastrand::Rng::with_seed(task.case.seed).shuffle(&mut all);
        let mut tally = Mutants { possible: all.len(), ..Mutants::default() };
        let mut shortfall = None;
        for (file, mutant) in all {
            let judged = tally.score().total;
            if judged >= most || judged > 0 && !task.has_time() || (self.is_stopped)() {
                shortfall = minimum::shortfall(&[(judged as u64, minimum::OF_A_KIND.min(most as u64), "mutants")]);
                break;
            }
            let (text, line) = (mutant.apply(&file.text), mutant.line(&file.text));
            let name = sources.name_of(&file.original).to_string_lossy().into_owned();
            let fate = if unreached.contains(&(sources.name_of(&file.original), line as u32)) {
                Fate::NotReached
            } else if code.build_with(file, &text).is_err() {
                Fate::NotBuilt
            } else if fs::read(library)? == original {
                Fate::Invalid
            } else {
                judge(&replayer(), &patient, &mut suite)?
            };
            let survivor =
                Survivor { file: name, line, original: line_of(&file.text, line), mutated: line_of(&text, line) };
            match fate {
                Fate::Killed => tally.killed += 1,
                Fate::Survived => tally.survivors.push(survivor),
                Fate::NotReached => tally.not_reached.push(survivor),
                Fate::TimedOut => tally.timed_out += 1,
                Fate::NotBuilt => tally.not_built += 1,
                Fate::Invalid => tally.invalid += 1,
            }
        }

        for survivors in [&mut tally.survivors, &mut tally.not_reached] {
            survivors.sort_by_key(|survivor| (survivor.file.clone(), survivor.line));
        }
        let least = self.run.plan.campaign.mutation.as_ref().map_or(0.0, |it| it.min_score);
        let verdict = if tally.score().total == 0 {
            let status = if least > 0.0 { Status::Incomplete } else { Status::Unsupported };
            Verdict::new(status, Some("no mutant of the listed sources could be built and judged".into()))
        } else if shortfall.is_none() && tally.score().percent() < least {
            Verdict::new(Status::Fail, Some(format!("under {least}% of the mutants were killed")))
        } else {
            Verdict::new(if shortfall.is_some() { Status::Incomplete } else { Status::Pass }, shortfall)
        };
        Ok(CaseResult { detail: Some(tally.to_string()), figures: Some(Figures::Mutation(tally)), ..verdict.into() })
    }

    /// Only a trace that the unchanged sources pass can show a mutant up.
    fn passing_traces(&self, unchanged: &Replayer) -> anyhow::Result<Vec<Trace>> {
        let generated = self.generated_traces(&self.candidate().contract)?.take(MOST_GENERATED);
        let mut passing = Vec::new();
        for trace in self.named_traces()?.into_iter().chain(generated).take_while(|_| !(self.is_stopped)()) {
            if unchanged.replay(&trace)?.status == Status::Pass {
                passing.push(trace);
            }
        }
        Ok(passing)
    }
}

/// A mutant that is only slow, or only needs more memory than the run allows, has not been shown to be wrong.
fn judge(mutant: &Replayer, patient: &Options, suite: &mut [Trace]) -> anyhow::Result<Fate> {
    for index in 0..suite.len() {
        let mut verdict = mutant.replay(&suite[index])?;
        let was_slow = verdict.status == Status::Timeout;
        if was_slow {
            verdict = Replayer::new(mutant.candidate().clone(), patient.clone()).replay(&suite[index])?;
        }
        if verdict.finding.is_some() {
            // It is likely to kill the next one too.
            suite[..=index].rotate_right(1);
            return Ok(Fate::Killed);
        }
        // The rest of the suite could take hours on such a mutant, or fill the memory again and again.
        if was_slow {
            return Ok(Fate::TimedOut);
        } else if matches!(verdict.status, Status::ResourceKill | Status::Blocked | Status::InfraError) {
            return Ok(Fate::Invalid);
        }
    }
    Ok(Fate::Survived)
}

fn line_of(text: &[u8], number: usize) -> String {
    String::from_utf8_lossy(text).lines().nth(number - 1).unwrap_or_default().trim().into()
}
