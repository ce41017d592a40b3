//! What a campaign asks for: a TOML file, of which five are built in.

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use lma_analysis::bench::gate::Tolerance;
use lma_replayer::candidate::Tool;
use serde::{Deserialize, Serialize};

use crate::exclusion::Exclusion;
use crate::group;
use crate::waiver::Waiver;

pub const BUILT_IN: [(&str, &str); 5] = [
    ("pr", include_str!("../campaigns/pr.toml")),
    ("nightly", include_str!("../campaigns/nightly.toml")),
    ("weekly", include_str!("../campaigns/weekly.toml")),
    ("release", include_str!("../campaigns/release.toml")),
    ("all-applicable", include_str!("../campaigns/all-applicable.toml")),
];

const LONGEST: Duration = Duration::from_secs(30 * 86_400);

/// Probes, regressions, contract cases and the smoke test are part of each. `docs/campaigns.md` explains the keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Campaign {
    pub name: String,
    /// For each shard, beside the soak.
    #[serde(with = "humantime_serde")]
    pub time: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub soak: Option<Duration>,
    pub seed: Option<u64>,
    pub frozen_corpus: bool,
    pub needs_sources: bool,
    pub faults: bool,
    pub misuse: bool,
    pub performance: bool,
    pub schedules: u64,
    pub detectors: Vec<Tool>,
    pub optional: Vec<String>,
    pub fuzz: Option<Fuzz>,
    pub coverage: Option<Thresholds>,
    pub mutation: Option<Mutation>,
    pub against: Tolerance,
    #[serde(rename = "exclusion")]
    pub exclusions: Vec<Exclusion>,
    #[serde(rename = "waiver")]
    pub waivers: Vec<Waiver>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fuzz {
    /// How many searches each target gets.
    pub seeds: NonZeroU16,
    /// The most for one search.
    #[serde(with = "humantime_serde")]
    pub time: Option<Duration>,
    pub max_findings: NonZeroUsize,
    /// The fewest traces with which a search passes. It can only raise the fuzzer's own minimum.
    pub min_traces: u64,
}

impl Default for Fuzz {
    fn default() -> Self {
        let max_findings = NonZeroUsize::new(30).expect("not zero");
        Self { seeds: NonZeroU16::MIN, time: None, max_findings, min_traces: lma_fuzz::minimum::TRACES }
    }
}

/// The least percentages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    pub lines: f64,
    pub functions: f64,
    pub branches: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mutation {
    pub mutants: NonZeroUsize,
    /// The least percentage of the mutants that must be killed.
    #[serde(default)]
    pub min_score: f64,
}

impl Campaign {
    /// Takes a built-in name or the path of a file. `budget` replaces every time that the campaign names.
    pub fn resolve(text: &str, budget: Option<Duration>) -> anyhow::Result<Self> {
        let (name, source) = match Self::built_in(text) {
            Some(source) => (text.to_lowercase(), source.to_owned()),
            None => {
                let (path, names) = (Path::new(text), BUILT_IN.map(|(name, _)| name).join(", "));
                ensure!(path.exists(), "no campaign is named {text:?}; give a file or one of {names}");
                let source = std::fs::read_to_string(path).with_context(|| text.to_owned())?;
                (path.file_stem().unwrap_or_default().to_string_lossy().into(), source)
            }
        };
        Self::parse(name, &source, budget).with_context(|| format!("campaign {text}"))
    }

    /// The text of a built-in campaign's file.
    pub fn built_in(name: &str) -> Option<&'static str> {
        BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, source)| source)
    }

    fn parse(default_name: String, source: &str, budget: Option<Duration>) -> anyhow::Result<Self> {
        let mut campaign: Self = toml::from_str(source)?;
        campaign.name = Some(campaign.name.trim()).filter(|name| !name.is_empty()).map_or(default_name, str::to_owned);
        if let Some(budget) = budget {
            campaign.soak = campaign.soak.map(|soak| soak.min(budget / 3));
            campaign.time = Some(budget - campaign.soak.unwrap_or_default());
            campaign.fuzz.iter_mut().for_each(|fuzz| fuzz.time = None);
        }
        campaign.validate().map(|()| campaign)
    }

    fn validate(&self) -> anyhow::Result<()> {
        let search_time = self.fuzz.as_ref().and_then(|fuzz| fuzz.time);
        for (key, time) in [("time", self.time), ("soak", self.soak), ("fuzz.time", search_time)] {
            let is_sound = time.is_none_or(|time| !time.is_zero() && time <= LONGEST);
            ensure!(is_sound, "`{key}` must be more than zero and at most 30 days");
        }
        ensure!(self.fuzz.is_none() || self.time.or(search_time).is_some(), "fuzzing needs `time` or `fuzz.time`");
        let Thresholds { lines, functions, branches } = self.coverage.unwrap_or_default();
        let is_percentage = |least: &f64| (0.0..=100.0).contains(least);
        ensure!([lines, functions, branches].iter().all(is_percentage), "a coverage threshold is from 0 to 100");
        ensure!(self.mutation.iter().all(|it| is_percentage(&it.min_score)), "`mutation.min_score` is from 0 to 100");
        let is_tolerance = |percent: &f64| percent.is_finite() && *percent >= 1.0;
        ensure!(
            [self.against.slower, self.against.larger].iter().all(is_tolerance),
            "`against` takes percentages from 1 up"
        );
        ensure!(self.exclusions.is_empty() || self.coverage.is_some(), "an exclusion needs `[coverage]`");
        self.exclusions
            .iter()
            .zip(1..)
            .try_for_each(|(it, number)| it.validate().context(format!("exclusion {number}")))?;
        self.optional.iter().try_for_each(|optional| group::validate(optional)).context("`optional`")?;
        self.waivers.iter().zip(1..).try_for_each(|(it, number)| it.validate().context(format!("waiver {number}")))
    }

    /// What a pass takes, beside that no case finds a fault. `None` if that is all.
    pub(crate) fn gate(&self, has_earlier_build: bool) -> Option<String> {
        let coverage = self.coverage.filter(|least| *least != Thresholds::default()).map(|least| {
            let Thresholds { lines, functions, branches } = least;
            let excluded = self.exclusions.len();
            let excluded = if excluded > 0 { format!(" outside {excluded} exclusion(s)") } else { String::new() };
            format!("at least {lines}% of the lines, {functions}% of the functions and {branches}% of the branches{excluded}")
        });
        let traces = self.fuzz.as_ref().map(|it| it.min_traces).filter(|&least| least > lma_fuzz::minimum::TRACES);
        let score = self.mutation.as_ref().map(|it| it.min_score).filter(|&least| least > 0.0);
        let Tolerance { slower, larger } = self.against;
        let demands = [
            coverage,
            traces.map(|least| format!("at least {least} traces in each search")),
            score.map(|least| format!("at least {least}% of the mutants killed")),
            has_earlier_build.then(|| format!("at most {slower}% slower and {larger}% larger than the earlier build")),
        ];
        let demands = demands.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let rest = if has_earlier_build { "" } else { ". Speed and memory are judged only with --against" };
        (!demands.is_empty()).then(|| format!("no fault in any case; {demands}{rest}"))
    }

    pub(crate) fn is_optional(&self, id: &str) -> bool {
        self.optional.iter().any(|optional| group::is_within(id, optional))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_covers_the_soak_too() {
        for (name, _) in BUILT_IN {
            let campaign = Campaign::resolve(name, Some(Duration::from_secs(90))).unwrap();
            assert_eq!(campaign.time.unwrap() + campaign.soak.unwrap_or_default(), Duration::from_secs(90));
        }
    }
}
