//! Answers "which settings should I ship?".
//!
//! [`tune`] finds the `settings` that each allocator knows, and has `search` look for the best of those `variants` for the
//! `goal`. A comparison of its own then checks and measures what was found, and real runs have the last word. The
//! `result` is one [`Tuning`].

mod goal;
mod result;
mod search;
mod settings;
mod variants;

use std::path::Path;
use std::time::Duration;

use lma_replayer::Candidate;
use lmatrace::Reader;

use crate::compare::confirm::Confirmation;
use crate::compare::replays::Replays;
use crate::compare::{self, Entry, Progress, Settings, baseline, preload};
use crate::extent;
use crate::program::Program;
use crate::workload::Workload;

pub use goal::Goal;
pub use result::Tuning;
use result::{Ground, Outcome};
use search::{Found, Search};
use variants::{Allocator, Variant};

/// Real runs for memory may stop after so many rounds, if the gap is wide.
const FEWEST_MEMORY_ROUNDS: usize = 3;

pub struct Request {
    pub candidates: Vec<Candidate>,
    /// Whether the program's own allocator may win even if it is none of the candidates.
    pub adds_baseline: bool,
    pub goal: Goal,
    /// For the search. The measurements that confirm its result come on top.
    pub time: Duration,
    pub settings: Settings,
}

#[derive(Debug, thiserror::Error)]
pub enum TuneError {
    #[error(transparent)]
    Compare(#[from] compare::Error),
    #[error("a collector's resident memory is not measured, so it can be tuned only for time")]
    CollectorMemory,
}

impl From<lmatrace::Error> for TuneError {
    fn from(error: lmatrace::Error) -> Self {
        Self::Compare(error.into())
    }
}

pub fn has_settings(candidate: &Candidate) -> bool {
    !settings::Settings::of(candidate).all.is_empty()
}

/// `trace` is a file, which is read many times. `progress` hears what is done next.
pub fn tune(
    trace: &Path,
    program: Option<&Program>,
    request: &Request,
    progress: &dyn Fn(&str),
) -> Result<Tuning, TuneError> {
    let (workload, goal) = (Workload::of(Reader::open(trace)?)?, request.goal);
    if workload.summary.calls == 0 {
        return Err(compare::Error::NoCalls.into());
    } else if workload.is_collector && goal == Goal::Memory {
        return Err(TuneError::CollectorMemory);
    }
    let allocators = allocators(request, program, &workload);
    let resident = extent::resident(program, &workload, &request.settings.options);
    let replays = Replays::new(trace, &workload, resident, &request.settings, &|_, _, _| {});
    let mut search = Search::new(&allocators, goal, &replays, request.time, progress);
    let Found { winner, rival, others } = search.run()?;

    let own = allocators.iter().position(|it| it.is_baseline).map(Variant::untuned);
    let changes = winner.into_iter().flat_map(|winner| [Variant::untuned(winner.allocator), winner]);
    let steps: Vec<_> = own.into_iter().chain(changes).chain(rival).collect();
    let untuned = (0..allocators.len()).map(Variant::untuned).filter(|it| steps.contains(it) || others.contains(it));
    let variants: Vec<_> =
        untuned.chain(steps.iter().chain(&others).filter(|it| !it.values.is_empty()).cloned()).collect();
    let entries = variants.iter().map(|variant| variant.candidate(&allocators).into()).collect();
    let settings = Settings { confirms: false, ..request.settings.clone() };
    let listener = |Progress { activity, .. }: Progress<'_>| progress(&format!("measuring afresh: {activity}"));
    let mut comparison = compare::compare(trace, program, entries, &settings, &listener)?;
    // The comparison puts the program's own allocator first if it is not among them.
    let added = comparison.allocators.len() - variants.len();
    let entries = &mut comparison.allocators[added..];
    entries
        .iter_mut()
        .zip(&variants)
        .for_each(|(it, variant)| it.name = allocators[variant.allocator].candidate.name.clone());

    let index = |variant: &Variant| variants.iter().position(|it| it == variant).expect("it was measured");
    let steps = steps.iter().map(index);
    let outcome = choose(steps, entries, goal).map(|outcome| match program.filter(|_| request.settings.confirms) {
        Some(program) if outcome.ground == Ground::BetterInReplay => {
            let progress = &|activity: &str, _: &[Entry]| progress(activity);
            confirm(
                outcome,
                &Confirmation { program, workload: &workload, settings: &settings, progress },
                entries,
                goal,
            )
        }
        _ => outcome,
    });
    Ok(Tuning::new(comparison, &variants, &search, outcome, program))
}

fn allocators(request: &Request, program: Option<&Program>, workload: &Workload) -> Vec<Allocator> {
    let mut entries: Vec<_> = request.candidates.iter().cloned().map(Entry::from).collect();
    Entry::make_names_unique(&mut entries);
    baseline::mark(&mut entries, program, workload.allocator());
    let unwanted = if request.adds_baseline { 0 } else { entries.len() - request.candidates.len() };
    let allocator = |Entry { name, candidate, is_baseline, .. }| {
        let candidate = Candidate { name, ..candidate? };
        Some(Allocator { settings: settings::Settings::of(&candidate), candidate, is_baseline })
    };
    entries.into_iter().skip(unwanted).filter_map(allocator).collect()
}

/// Each of the `steps` is taken only for a clear gain over those before it, which the search has preferred.
fn choose(steps: impl Iterator<Item = usize>, entries: &[Entry], goal: Goal) -> Option<Outcome> {
    let mut measured = steps.filter_map(|step| Some((step, goal.in_replay(&entries[step])?)));
    let first = measured.next()?;
    let (best, _) = measured.fold(first, |best, step| if goal.is_gain(best.1, step.1) { step } else { best });
    let ground = if best == first.0 { Ground::NoGainInReplay } else { Ground::BetterInReplay };
    Some(Outcome { reference: first.0, leader: best, ground, obstacle: None })
}

/// Real runs overrule the replay.
fn confirm(outcome: Outcome, confirmation: &Confirmation<'_>, entries: &mut [Entry], goal: Goal) -> Outcome {
    let pair = [outcome.reference, outcome.leader];
    if pair.iter().any(|&index| preload::drop_in(&entries[index]).is_none()) {
        return Outcome { obstacle: Some("the allocator cannot be preloaded into a program".into()), ..outcome };
    }
    // Memory varies far less than time, so a wide gap needs few runs.
    let is_settled = |entries: &[Entry]| {
        let [Some(before), Some(after)] = pair.map(|index| entries[index].real.as_ref()) else { return false };
        let (runs, [before, after]) = (after.runs, goal::real_memory(before, after));
        goal == Goal::Memory && runs >= FEWEST_MEMORY_ROUNDS && goal::is_far_lower(before, after)
    };
    let obstacle = confirmation.run_pair(entries, pair, &is_settled).err();
    let [reference, leader] = pair.map(|index| &entries[index]);
    let ground = match reference.real.as_ref().zip(leader.real.as_ref()) {
        _ if leader.real_failure.is_some() => Ground::FailsInRealRuns,
        Some((before, after)) if goal.is_real_gain(before, after) => Ground::BetterInRealRuns,
        Some(_) => Ground::NoGainInRealRuns,
        None => Ground::BetterInReplay,
    };
    let obstacle = [&leader.real_remark, &reference.real_failure, &reference.real_remark, &obstacle]
        .into_iter()
        .find_map(Clone::clone);
    Outcome { ground, obstacle, ..outcome }
}
