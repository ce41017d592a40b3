//! The verdict of a run, from which the terminal, JSON and every report are drawn.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lma_fuzz::Reported;
use lma_replayer::Status;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use crate::changes::Changes;
use crate::plan::Case;
use crate::result::relocate;
use crate::waiver::Waiver;
use crate::{Campaign, CaseResult, Plan};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub status: Status,
    pub reason: String,
    /// What the campaign demands for a pass, if that is more than no fault.
    pub gate: Option<String>,
    /// Whether every planned case has a result.
    pub complete: bool,
    pub seed: u64,
    pub cases: Vec<CaseResult>,
    /// One for each signature.
    pub findings: Vec<Distinct>,
    pub expired_waivers: Vec<Waiver>,
    pub changes: Option<Changes>,
    /// The candidate's exported functions that no case could call.
    #[serde(default)]
    pub undescribed: Vec<String>,
}

/// The steadiest and shortest form of a finding, and where it showed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Distinct {
    #[serde(flatten)]
    pub reported: Reported,
    pub cases: Vec<String>,
}

impl Summary {
    /// `results` has an entry for each case, which is `None` where it has not run.
    pub(crate) fn new(plan: &Plan, results: Vec<(&Case, Option<CaseResult>)>, today: &str) -> Self {
        let complete = results.iter().all(|(_, result)| result.as_ref().is_some_and(CaseResult::is_final));
        let waivers = &plan.campaign.waivers;
        let fill_in = |(case, result): (&Case, Option<CaseResult>)| {
            let reason = "its shard is missing, was stopped or ran out of time";
            let result =
                CaseResult { id: case.id.clone(), ..result.unwrap_or(CaseResult::of(Status::Incomplete, reason)) };
            CaseResult { waivers: excusing(waivers, &result, today), ..result }
        };
        let cases: Vec<_> = results.into_iter().map(fill_in).collect();
        Self {
            undescribed: Vec::new(),
            status: overall(&cases, &plan.campaign, complete),
            reason: tally(&cases),
            gate: plan.gate(),
            complete,
            seed: plan.seed,
            findings: distinct(&cases),
            expired_waivers: waivers.iter().filter(|waiver| waiver.has_expired(today)).cloned().collect(),
            changes: None,
            cases,
        }
    }

    /// For a run that ends before it has begun.
    pub fn not_run(status: Status, reason: String) -> Self {
        Self { status, reason, ..Self::default() }
    }

    pub(crate) fn planned(plan: &Plan, cases: Vec<CaseResult>) -> Self {
        let reason =
            format!("{} cases, of which {} can run", cases.len(), count(&cases, |it| it.verdict.reason.is_none()));
        Self { cases, gate: plan.gate(), seed: plan.seed, ..Self::not_run(Status::Planned, reason) }
    }

    /// With paths that can be opened from here.
    pub fn seen_from(mut self, run: &Path) -> Self {
        let of_cases = self.cases.iter_mut().flat_map(|case| &mut case.findings);
        let findings = of_cases.chain(self.findings.iter_mut().map(|finding| &mut finding.reported));
        relocate(findings, |path| PathBuf::from_iter([run, path]));
        self
    }
}

fn count(cases: &[CaseResult], is_counted: impl Fn(&CaseResult) -> bool) -> usize {
    cases.iter().filter(|case| is_counted(case)).count()
}

/// The waivers that excuse a failed case: one for each of its findings, or none at all.
fn excusing(waivers: &[Waiver], result: &CaseResult, today: &str) -> Vec<Waiver> {
    // A failure that is no finding, such as a missed threshold, has no signature to be waived by.
    let signatures = result.signatures().into_iter().map(Some).chain(result.verdict.finding.is_none().then_some(None));
    let find =
        |signature| waivers.iter().find(|it| !it.has_expired(today) && it.covers(&result.id, signature)).cloned();
    signatures.map(find).collect::<Option<_>>().filter(|_| result.is_fault()).unwrap_or_default()
}

fn overall(cases: &[CaseResult], campaign: &Campaign, complete: bool) -> Status {
    let is_wanting = |case: &CaseResult| Outcome::of(case) == Outcome::NotRun && !campaign.is_optional(&case.id);
    if cases.iter().any(|case| Outcome::of(case) == Outcome::Failed) {
        Status::Fail
    } else if !complete || cases.iter().any(is_wanting) {
        Status::Incomplete
    } else if cases.iter().any(CaseResult::applies) {
        Status::Pass
    } else {
        Status::Unsupported
    }
}

fn tally(cases: &[CaseResult]) -> String {
    let parts: Vec<_> = Outcome::counts(cases).map(|(outcome, count)| format!("{count} {outcome}")).collect();
    format!("of {} cases, {}", cases.len(), parts.join(", "))
}

/// What a case's status means for its run, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumIter, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[strum(to_string = "failed")]
    Failed,
    #[strum(to_string = "failed under a waiver")]
    Waived,
    #[strum(to_string = "could not run")]
    NotRun,
    #[strum(to_string = "passed")]
    Passed,
    #[strum(to_string = "did not apply")]
    NotApplicable,
}

impl Outcome {
    pub fn of(case: &CaseResult) -> Self {
        match (case.is_fault(), case.waivers.is_empty()) {
            (true, true) => Outcome::Failed,
            (true, false) => Outcome::Waived,
            _ if case.has_passed() => Outcome::Passed,
            _ if case.applies() => Outcome::NotRun,
            _ => Outcome::NotApplicable,
        }
    }

    /// Those that any of the cases have, and how many do.
    pub fn counts(cases: &[CaseResult]) -> impl Iterator<Item = (Self, usize)> {
        Self::iter().map(|it| (it, count(cases, |case| Self::of(case) == it))).filter(|&(_, count)| count > 0)
    }
}

fn distinct(cases: &[CaseResult]) -> Vec<Distinct> {
    let mut reports: Vec<_> = cases.iter().flat_map(|case| &case.findings).collect();
    reports.sort_by_key(|reported| (reported.reproduced < reported.runs, reported.calls));
    let mut best = BTreeMap::new();
    for reported in reports {
        best.entry(&reported.signature).or_insert(reported);
    }
    let with_cases = |reported: &Reported| {
        let showing = cases.iter().filter(|case| case.signatures().contains(&reported.signature));
        Distinct { reported: reported.clone(), cases: showing.map(|case| case.id.clone()).collect() }
    };
    best.into_values().map(with_cases).collect()
}
