//! What came of one case.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use lma_analysis::bench::gate::SideBySide;
use lma_analysis::{Interval, Latency};
use lma_fuzz::Reported;
use lma_fuzz::secrets::redact;
use lma_replayer::{Signature, Status, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::waiver::Waiver;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CaseResult {
    pub id: String,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub seconds: f64,
    /// What a status does not say, such as how much a search tried.
    pub detail: Option<String>,
    /// Confirmed and reduced. In the evidence, their paths start at the run's folder.
    pub findings: Vec<Reported>,
    /// Of a case with many traces: all that it met, also those that another case has reduced.
    #[serde(default)]
    pub met: BTreeSet<Signature>,
    pub figures: Option<Figures>,
    /// Filled in by the summary, for a failure that is excused.
    pub waivers: Vec<Waiver>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figures {
    Performance(Performance),
    Against(SideBySide),
    Coverage(Coverage),
    Mutation(Mutants),
    Soak(Vec<HeapSize>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Performance {
    pub processor: String,
    pub seconds: Interval,
    /// The same replay on the empty adapter, which tells how fast the machine was.
    pub empty_seconds: Option<Interval>,
    pub peak_rss_bytes: Option<Interval>,
    pub latency_ns: BTreeMap<String, Latency>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub reached: usize,
    pub total: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reach {
    pub lines: Share,
    pub functions: Share,
    pub branches: Share,
    /// Runs of lines, from the first to the last.
    pub unreached_lines: Vec<(u32, u32)>,
    pub unreached_functions: Vec<String>,
}

/// By source file.
pub type Coverage = BTreeMap<String, Reach>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mutants {
    pub possible: usize,
    pub killed: usize,
    pub survivors: Vec<Survivor>,
    /// On lines that no trace reaches.
    pub not_reached: Vec<Survivor>,
    /// This and the next two count for neither side.
    pub timed_out: usize,
    pub not_built: usize,
    /// They changed no code, or only ran out of memory.
    pub invalid: usize,
}

impl Mutants {
    /// The killed ones among those that count.
    pub fn score(&self) -> Share {
        Share { reached: self.killed, total: self.killed + self.survivors.len() + self.not_reached.len() }
    }
}

impl std::fmt::Display for Mutants {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { possible, timed_out, not_built, invalid, .. } = self;
        let (score, survived, not_reached) = (self.score(), self.survivors.len(), self.not_reached.len());
        write!(
            f,
            "killed {score}; {survived} survived, {not_reached} not reached, {timed_out} timed out, {not_built} not built, \
             {invalid} without effect or out of memory; {possible} are possible"
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survivor {
    pub file: String,
    pub line: usize,
    pub original: String,
    pub mutated: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeapSize {
    pub seconds: f64,
    pub live_bytes: u64,
    pub heap_bytes: u64,
}

impl From<Verdict> for CaseResult {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, ..Self::default() }
    }
}

impl CaseResult {
    pub(crate) fn of(status: Status, reason: impl Into<String>) -> Self {
        Verdict::new(status, Some(reason.into())).into()
    }

    pub(crate) fn passed(detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..Verdict::new(Status::Pass, None).into() }
    }

    /// Every report is drawn from the results, and what the candidate or a tool printed can be anywhere in one.
    pub(crate) fn redacted(&self, env: &BTreeMap<String, String>) -> serde_json::Result<Self> {
        fn redact_all(value: &mut Value, env: &BTreeMap<String, String>) {
            match value {
                Value::String(text) => *text = redact(text, env),
                Value::Array(items) => items.iter_mut().for_each(|item| redact_all(item, env)),
                Value::Object(fields) => {
                    *fields = std::mem::take(fields).into_iter().map(|(key, it)| (redact(&key, env), it)).collect();
                    fields.values_mut().for_each(|field| redact_all(field, env));
                }
                _ => {}
            }
        }
        let mut value = serde_json::to_value(self)?;
        redact_all(&mut value, env);
        // Ids and the relative paths of findings are looked up later, so they stay as they are.
        let mut result = Self { id: self.id.clone(), ..serde_json::from_value(value)? };
        for (ours, original) in result.findings.iter_mut().zip(&self.findings) {
            *ours = Reported { detail: ours.detail.clone(), ..original.clone() };
        }
        Ok(result)
    }

    pub fn is_fault(&self) -> bool {
        self.verdict.status.exit_code() == 1
    }

    pub fn has_passed(&self) -> bool {
        matches!(self.verdict.status, Status::Pass | Status::ExpectedDetection)
    }

    /// Whether it concerns something that the candidate has or promises.
    pub fn applies(&self) -> bool {
        !matches!(self.verdict.status, Status::Unsupported | Status::NotImplemented)
    }

    /// Only a failure of the lab is tried again. Whatever the candidate did stands.
    pub(crate) fn is_final(&self) -> bool {
        self.verdict.status != Status::InfraError
    }

    pub(crate) fn signatures(&self) -> BTreeSet<&Signature> {
        let own = self.verdict.finding.iter().map(|finding| &finding.signature);
        own.chain(self.findings.iter().map(|finding| &finding.signature)).chain(&self.met).collect()
    }

    /// Its reason or its detail, with what qualifies them.
    pub fn remark(&self) -> String {
        let Verdict { reason, refused, sampled, emulated, .. } = &self.verdict;
        let qualifiers = [
            (*refused > 0).then(|| format!("{refused} request(s) refused")),
            (*sampled > 0).then(|| format!("{sampled} large block(s) checked in samples")),
            (!emulated.is_empty()).then(|| format!("emulated by the lab: {}", emulated.join(", "))),
        ];
        let waivers: BTreeSet<_> =
            self.waivers.iter().map(|waiver| format!("waived until {}: {}", waiver.expires, waiver.reason)).collect();
        let parts = [reason.clone(), self.detail.clone()].into_iter().chain(qualifiers).flatten();
        parts.chain(waivers).collect::<Vec<_>>().join("; ")
    }
}

/// Gives each file of each finding another path.
pub fn relocate<'a>(findings: impl IntoIterator<Item = &'a mut Reported>, place: impl Fn(&Path) -> PathBuf) {
    for path in findings
        .into_iter()
        .flat_map(|it| [&mut it.trace, &mut it.reproducer, &mut it.report].into_iter().chain(&mut it.rust_test))
    {
        *path = place(path);
    }
}

impl Share {
    /// Where there is nothing to reach, nothing is missed.
    pub fn percent(self) -> f64 {
        if self.total == 0 { 100.0 } else { 100.0 * self.reached as f64 / self.total as f64 }
    }
}

impl std::fmt::Display for Share {
    /// Rounded down, so that a threshold that was missed never looks met.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} ({:.1}%)", self.reached, self.total, (self.percent() * 10.0).floor() / 10.0)
    }
}

/// Lines, functions and branches over all files.
pub fn totals(coverage: &Coverage) -> [Share; 3] {
    let sum = |part: fn(&Reach) -> Share| Share {
        reached: coverage.values().map(|file| part(file).reached).sum(),
        total: coverage.values().map(|file| part(file).total).sum(),
    };
    [sum(|file| file.lines), sum(|file| file.functions), sum(|file| file.branches)]
}
