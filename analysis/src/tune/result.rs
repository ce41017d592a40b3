//! The result of a search for settings, as figures and in words.

use std::collections::BTreeMap;

use lma_replayer::Status;
use serde::Serialize;

use super::goal::{self, Goal};
use super::search::Search;
use super::variants::Variant;
use crate::compare::{Comparison, Entry, FEWEST_REAL_RUNS, RealRuns, Recommendation, Table, preload};
use crate::interval::Interval;
use crate::program::Program;
use crate::units::{bytes, seconds};

type Variables = BTreeMap<String, String>;

/// What the advice rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    BetterInRealRuns,
    BetterInReplay,
    // With these the reference stays.
    NoGainInReplay,
    NoGainInRealRuns,
    FailsInRealRuns,
}

/// The indices are among the variants that were measured afresh.
pub struct Outcome {
    /// The program's own allocator if that takes part, or else the leader's, without settings.
    pub reference: usize,
    /// The best in the replay.
    pub leader: usize,
    pub ground: Ground,
    /// Why real runs could tell nothing.
    pub obstacle: Option<String>,
}

pub struct Tuning {
    goal: Goal,
    /// The fresh measurement of the variants that are shown, with the advice.
    pub comparison: Comparison,
    /// What each of them sets.
    variables: Vec<Variables>,
    /// The index of the advised one.
    best: Option<usize>,
    tried: usize,
    failures: Vec<Failure>,
}

/// A variant with settings that dropped out of the search.
#[derive(Serialize)]
struct Failure {
    name: String,
    env: Variables,
    status: Status,
    reason: Option<String>,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    env: &'a Variables,
    status: Status,
    reason: &'a Option<String>,
    seconds: Option<Interval>,
    mean_rss_bytes: Option<u64>,
    peak_rss_bytes: Option<u64>,
    end_rss_bytes: Option<u64>,
    real: &'a Option<RealRuns>,
}

impl Tuning {
    /// `variants` are the last of the comparison's entries.
    pub(super) fn new(
        mut comparison: Comparison,
        variants: &[Variant],
        search: &Search<'_>,
        outcome: Option<Outcome>,
        program: Option<&Program>,
    ) -> Self {
        let (goal, allocators) = (search.goal, search.allocators);
        let added = comparison.allocators.len() - variants.len();
        let own = variants.iter().map(|variant| variant.variables(allocators));
        let variables: Vec<_> = std::iter::repeat_n(Variables::new(), added).chain(own).collect();
        let outcome = outcome.map(|it| Outcome { reference: it.reference + added, leader: it.leader + added, ..it });
        let failures = search.failures.iter().filter(|(variant, _)| !variant.values.is_empty());
        let failures = failures.map(|(variant, verdict)| Failure {
            name: allocators[variant.allocator].candidate.name.clone(),
            env: variant.variables(allocators),
            status: verdict.status,
            reason: verdict.reason.clone(),
        });
        let is_change = |it: &Outcome| matches!(it.ground, Ground::BetterInRealRuns | Ground::BetterInReplay);
        let best = outcome.as_ref().map(|it| if is_change(it) { it.leader } else { it.reference });
        let best = best.filter(|&best| comparison.allocators[best].real_failure.is_none());
        comparison.recommendation = None;
        let hurried = "the time ran out before each setting was tried by itself; a longer --time may find more";
        comparison.caveats.extend(search.was_hurried().then(|| hurried.into()));
        let mut tuning =
            Self { goal, comparison, variables, best, tried: search.tried(), failures: failures.collect() };
        if let Some((outcome, best)) = outcome.zip(best) {
            tuning.comparison.recommendation = Some(tuning.advise(&outcome, best, program));
            tuning.drop_alternatives_without_gain(outcome.leader, best);
        }
        tuning
    }

    /// Leaves out the variants that only seemed to trade one measure for the other.
    fn drop_alternatives_without_gain(&mut self, leader: usize, best: usize) {
        let (entries, other) = (&mut self.comparison.allocators, self.goal.other());
        for index in (leader + 1..entries.len()).rev().filter(|&index| index != best) {
            let figures = other.in_replay(&entries[best]).zip(other.in_replay(&entries[index]));
            if !self.variables[index].is_empty() && figures.is_some_and(|(before, after)| !other.is_gain(before, after))
            {
                entries.remove(index);
                self.variables.remove(index);
            }
        }
    }

    fn label(&self, index: usize) -> String {
        let name = &self.comparison.allocators[index].name;
        match &self.variables[index] {
            none if none.is_empty() => format!("{name} untuned"),
            variables => format!("{name} with {}", assignments(variables)),
        }
    }

    fn advise(&self, outcome: &Outcome, best: usize, program: Option<&Program>) -> Recommendation {
        let (entries, goal) = (&self.comparison.allocators, self.goal);
        let (entry, leader) = (&entries[best], self.label(outcome.leader));
        let mut reasons = match outcome.ground {
            Ground::BetterInRealRuns | Ground::BetterInReplay => Vec::new(),
            Ground::NoGainInReplay => vec![format!("Nothing that was tried needs clearly less {goal}.")],
            Ground::NoGainInRealRuns => vec![format!("The replay favours {leader}, but real runs show no clear gain.")],
            Ground::FailsInRealRuns => {
                vec![format!("The replay favours {leader}, but the real program fails with it.")]
            }
        };
        if !matches!(outcome.ground, Ground::NoGainInReplay | Ground::FailsInRealRuns) {
            reasons.extend(self.changes(outcome.reference, outcome.leader));
        }
        if outcome.ground == Ground::BetterInReplay {
            reasons.push(match &outcome.obstacle {
                Some(obstacle) => format!("Not confirmed by real runs: {obstacle}."),
                None => "This rests on replay alone, which leaves out the program's own work and caches.".into(),
            });
        }
        let own = entries.iter().find(|it| it.is_baseline && self.comparison.baseline.is_some());
        let is_better = |own: &&Entry| {
            goal.in_replay(entry).zip(goal.in_replay(own)).is_some_and(|(ours, theirs)| goal.is_gain(ours, theirs))
        };
        reasons.extend(
            own.filter(is_better).map(|own| format!("The program's own {} needs less {goal} still.", own.name)),
        );

        let [apply, apply_with_arguments] =
            [false, true].map(|arguments| preload::tuning_command(entry, program, arguments));
        reasons.extend(apply.1);
        Recommendation {
            name: entry.name.clone(),
            headline: format!("{} {}", if entry.is_baseline { "Keep" } else { "Use" }, self.label(best)),
            apply: apply.0,
            apply_with_arguments: apply_with_arguments.0,
            confirmed: outcome.ground == Ground::BetterInRealRuns,
            reasons,
        }
    }

    /// What changes from one variant to another.
    fn changes(&self, from: usize, to: usize) -> Vec<String> {
        let change =
            |what: &str, [before, after]: [Interval; 2], unit: fn(f64) -> String, is_clear: fn(_, _) -> bool| {
                let percent = (after.median / before.median.max(f64::MIN_POSITIVE) - 1.0) * 100.0;
                let is_tie = !is_clear(before, after) && !is_clear(after, before);
                let verdict = if is_tie { "a tie".into() } else { format!("{percent:+.0}%") };
                format!("{what} goes from {} to {} ({verdict})", unit(before.median), unit(after.median))
            };
        let is_apart: fn(Interval, Interval) -> bool = |before, after| after.high < before.low;
        let [before, after] = [from, to].map(|index| &self.comparison.allocators[index]);
        let real = before.real.as_ref().zip(after.real.as_ref()).map(|(before, after)| {
            let is_clear = if after.runs < FEWEST_REAL_RUNS { goal::is_far_lower } else { is_apart };
            format!(
                "In real runs, {}, {} and {}.",
                change("memory", goal::real_memory(before, after), bytes, is_clear),
                change("time", [before.seconds, after.seconds], seconds, is_clear),
                change("CPU time", [before.cpu_seconds, after.cpu_seconds], seconds, is_clear)
            )
        });
        let replayed = |goal: Goal, unit| {
            let figures = [goal.in_replay(before)?, goal.in_replay(after)?];
            Some(format!("In the replay, the allocator's {}.", change(&goal.to_string(), figures, unit, is_apart)))
        };
        let against = format!("These figures compare it with {}.", self.label(from));
        let lines = [Some(against), real, replayed(Goal::Memory, bytes), replayed(Goal::Time, seconds)];
        lines.into_iter().flatten().collect()
    }

    /// A candidate at fault, under any settings, outweighs one that could not run.
    pub fn exit_code(&self) -> u8 {
        match self.comparison.exit_code() {
            _ if self.failures.iter().any(|failure| failure.status.exit_code() == 1) => 1,
            0 if self.best.is_none() => Status::Incomplete.exit_code(),
            code => code,
        }
    }

    /// Best first, and those without a figure last.
    fn ranked(&self) -> Vec<(usize, Row<'_>)> {
        let entries = &self.comparison.allocators;
        let rows = entries.iter().zip(&self.variables).map(|(entry, env)| Row {
            name: &entry.name,
            env,
            status: entry.status,
            reason: &entry.reason,
            seconds: entry.seconds,
            mean_rss_bytes: Goal::Memory.in_replay(entry).map(|mean| mean.median as u64),
            peak_rss_bytes: entry.peak_rss_bytes,
            end_rss_bytes: entry.memory.as_ref().and_then(|memory| Some(memory.timeline.last()?.rss_bytes)),
            real: &entry.real,
        });
        let mut rows: Vec<_> = rows.enumerate().collect();
        let median = |index: usize| self.goal.in_replay(&entries[index]).map_or(f64::INFINITY, |it| it.median);
        rows.sort_by(|one, other| median(one.0).total_cmp(&median(other.0)));
        rows
    }

    pub fn json(&self) -> serde_json::Value {
        let Comparison { recommendation, baseline, environment, caveats, .. } = &self.comparison;
        let mut best = serde_json::json!(recommendation);
        self.best.iter().for_each(|&index| best["env"] = serde_json::json!(self.variables[index]));
        serde_json::json!({
            "for": self.goal,
            "best": best,
            "baseline": baseline,
            "variants": Vec::from_iter(self.ranked().into_iter().map(|(_, row)| row)),
            "tried": self.tried,
            "failures": self.failures,
            "environment": environment,
            "caveats": caveats,
        })
    }

    pub fn table(&self) -> Table {
        let (entries, size) = (&self.comparison.allocators, |size: Option<u64>| size.map(|size| bytes(size as f64)));
        let row = |(index, row): (usize, Row<'_>)| {
            let is_own = entries[index].is_baseline && self.comparison.baseline.is_some();
            let marks = [(self.best == Some(index), "best"), (is_own, "as it is")];
            let marks: Vec<_> = marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
            let settings = Vec::from_iter(row.env.iter().map(|(name, value)| format!("{name}={value}"))).join("\n");
            let time = row.seconds.map(|time| seconds(time.median));
            let figures = [time, size(row.mean_rss_bytes), size(row.peak_rss_bytes), size(row.end_rss_bytes)];
            [row.name.into(), settings, marks.join(", ")]
                .into_iter()
                .chain(figures.map(crate::compare::tables::or_unavailable))
                .collect()
        };
        let mut notes = vec![format!("{} variants were tried, and these were then measured afresh.", self.tried)];
        let shell = Some(&self.comparison.environment).filter(|variables| !variables.is_empty());
        notes.extend(shell.map(|variables| format!("Measured with these from the shell: {}", assignments(variables))));
        for (index, entry) in entries.iter().enumerate() {
            let remarks =
                [entry.reason.as_ref().map(|it| format!("{}, {it}", entry.status)), entry.real_failure.clone()];
            notes.extend(remarks.into_iter().flatten().map(|remark| format!("{}: {remark}", self.label(index))));
        }
        notes.extend(self.failures.iter().map(|Failure { name, env, status, reason }| {
            format!("{name} with {}: {status}, {}", assignments(env), reason.as_deref().unwrap_or_default())
        }));
        Table {
            title: "Replay",
            head: vec!["allocator", "settings", "", "time", "mean RSS", "peak RSS", "at the end"],
            words: 3,
            rows: self.ranked().into_iter().map(row).collect(),
            notes,
        }
    }
}

fn assignments(variables: &Variables) -> String {
    Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
}
