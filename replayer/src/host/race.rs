//! Finds the accesses that make a controlled failure a race, and their source lines.

use std::collections::BTreeSet;

use lma_candidate::{Variant, own_frame};
use lma_oracle::{Finding, RaceStep};
use lma_sys::Symbols;
use lmatrace::{Concurrency, Location, Point, Trace};

use super::observe::Access;
use super::supervisor::source_name;
use crate::{Exploration, Options, Replayer};

/// A trace with more has not been reduced, and no list would explain it.
const MOST_PREEMPTIONS: usize = 6;

impl Replayer {
    /// Runs the trace of a finding once more, to fill in its `race`. Without a preemption there is none.
    pub fn add_race(&self, trace: &Trace, finding: &mut Finding) {
        finding.race = self.race(trace, finding).unwrap_or_default();
    }

    fn race(&self, trace: &Trace, finding: &Finding) -> Option<Vec<RaceStep>> {
        let sources =
            self.candidate().sources.as_ref().filter(|_| trace.header.schedule() == Concurrency::Controlled)?;
        let options = Options { exploration: Some(Exploration::LogAllPoints), ..self.options().clone() };
        let run = self.observe(trace, &options).ok()?;
        run.verdict.finding.filter(|again| again.signature == finding.signature)?;
        let pauses = &run.preemptions;
        let (mut shown, mut before_pause) = (BTreeSet::new(), BTreeSet::new());
        for &(event, place) in pauses.iter().filter(|_| pauses.len() <= MOST_PREEMPTIONS) {
            let (last, conflict) = around_pause(&run.accesses, event, place);
            before_pause.extend(last);
            shown.extend(conflict.into_iter().chain(last));
        }

        let symbols = Symbols::open(&sources.build(Variant::Scheduled).ok()?)?;
        let steps = shown.into_iter().map(|index| {
            let Access { event, location, site, address, .. } = run.accesses[index];
            let frame = own_frame(symbols.frames(u64::from(site).saturating_sub(1)));
            let text = frame.file.as_ref().zip(frame.line).and_then(|(file, line)| {
                Some(std::fs::read_to_string(file).ok()?.lines().nth(line.checked_sub(1)? as usize)?.trim().to_owned())
            });
            RaceStep {
                thread: trace.events[event as usize - 1].thread,
                event,
                does: location.kind.to_string(),
                address,
                function: frame.function,
                file: frame.file.map(|file| source_name(&file, Some(sources.root()))),
                line: frame.line,
                text: text.map(|text| text.replace(char::is_control, " ")),
                is_preempted: before_pause.contains(&index),
            }
        });
        Some(steps.collect())
    }
}

fn writes(access: &Access) -> bool {
    matches!(access.location.kind, Point::Write | Point::Store | Point::Atomic | Point::CompareAndSwap)
}

fn touches(access: &Access, address: u64) -> bool {
    address != 0
        && access.address == address
        && (writes(access) || matches!(access.location.kind, Point::Read | Point::Load))
}

/// The last access of a call before its pause, and those of the conflict that is nearest to the pause: what another
/// call did to a word meanwhile, and what this one did to that word before and after. They are indices into `log`.
fn around_pause(log: &[Access], event: u64, place: Location) -> (Option<usize>, Vec<usize>) {
    let own: Vec<_> = (0..log.len()).filter(|&index| log[index].event == event).collect();
    // An unlock has happened by the time of its pause. Any other access comes after it.
    let at = own.iter().position(|&index| log[index].location == place);
    let (before, after) = own.split_at(at.map_or(own.len(), |at| at + usize::from(place.kind == Point::Unlocked)));
    let last = before.last().copied();
    let meanwhile = last.map_or(0, |last| last + 1)..after.first().copied().unwrap_or(log.len());
    let others: Vec<_> = meanwhile.filter(|&index| last.is_some() || log[index].event > event).collect();

    let by_distance = (0..own.len()).flat_map(|step| [before.iter().rev().nth(step), after.get(step)]).flatten();
    let conflicts = by_distance.filter(|&&ours| touches(&log[ours], log[ours].address)).filter_map(|&ours| {
        let is_same_word = |index: &usize| touches(&log[*index], log[ours].address);
        let write = others.iter().copied().filter(is_same_word).find(|&index| writes(&log[index]));
        let theirs = write.or(others.iter().copied().find(is_same_word).filter(|_| writes(&log[ours])))?;
        let earlier = before.iter().copied().rfind(is_same_word);
        Some(
            [earlier, Some(theirs), after.iter().copied().find(is_same_word), Some(ours)]
                .into_iter()
                .flatten()
                .collect(),
        )
    });
    (last, conflicts.into_iter().next().unwrap_or_default())
}
