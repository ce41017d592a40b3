//! Which lines, functions and branches of the candidate's sources the suite reaches. For C and C++, gcov says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use lma_replayer::candidate::blocks::{self, Part, PartKind};
use lma_replayer::candidate::{Error, Sources, Variant};
use lma_replayer::{Replayer, Status, Verdict};
use lmatrace::Trace;
use serde::Deserialize;

use super::{Runner, Task};
use crate::CaseResult;
use crate::definition::Thresholds;
use crate::evidence::{files, machine};
use crate::exclusion::Exclusion;
use crate::result::{Coverage, Figures, Reach, Share, totals};

const LIBRARY: &str = "counting.so";

/// What `gcov --json-format` prints for one object file.
#[derive(Deserialize)]
struct Unit {
    current_working_directory: PathBuf,
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    file: PathBuf,
    lines: Vec<Line>,
    functions: Vec<Function>,
}

#[derive(Deserialize)]
struct Line {
    line_number: u32,
    count: f64,
    branches: Vec<Branch>,
}

#[derive(Deserialize)]
struct Branch {
    count: f64,
    throw: bool,
}

#[derive(Deserialize)]
struct Function {
    demangled_name: String,
    start_line: u32,
    execution_count: f64,
}

/// Whether each part of a file was reached. A header is counted once, however many files include it.
#[derive(Default)]
struct Marks {
    lines: BTreeMap<u32, bool>,
    branches: BTreeMap<(u32, usize), bool>,
    /// Each with its first line.
    functions: BTreeMap<(u32, String), bool>,
}

impl Runner<'_> {
    pub(super) fn coverage(&mut self, task: &Task<'_>, least: Thresholds) -> anyhow::Result<CaseResult> {
        let (sources, scratch) = (self.sources()?.clone(), tempfile::tempdir()?);
        let (counting, log) = self.counting(scratch.path())?;
        files::write(&task.folder.join("build.log"), log)?;

        let traces = self.named_traces()?.into_iter().chain(self.generated_traces(&self.candidate().contract)?);
        let mut result = self.sweep(traces, |runner, trace| match counting.replay(trace)? {
            // The counting is not to be blamed on the candidate, so only its plain build can fail the case.
            verdict if verdict.finding.is_some() => runner.check(task, trace),
            verdict => Ok(verdict.into()),
        })?;
        if !result.has_passed() && !result.is_fault() {
            return Ok(result);
        }

        let mut marks = marks(scratch.path(), &sources)?;
        let stale = exclude(&mut marks, &self.run.plan.campaign.exclusions, &sources);
        let coverage: Coverage =
            marks.into_iter().map(|(path, it)| (path.to_string_lossy().into(), it.reach())).collect();
        let [lines, functions, branches] = totals(&coverage);
        let parts = [
            ("lines", lines, least.lines),
            ("functions", functions, least.functions),
            ("branches", branches, least.branches),
        ];
        let missed = parts.iter().filter(|(_, share, least)| share.percent() < *least);
        let missed: Vec<_> =
            missed.map(|(name, _, least)| format!("under {least}% of the {name}")).chain(stale).collect();
        if result.has_passed() && lines.reached == 0 {
            return Ok(CaseResult::of(Status::Blocked, "no line of the sources was counted"));
        }
        if !missed.is_empty() {
            let reasons: Vec<_> = missed.into_iter().chain(result.verdict.reason).collect();
            result.verdict = Verdict::new(Status::Fail, Some(reasons.join(", ")));
        }
        result.detail = Some(parts.map(|(name, share, _)| format!("{name} {share}")).join(", "));
        Ok(CaseResult { figures: Some(Figures::Coverage(coverage)), ..result })
    }

    /// The lines with code that none of these traces reaches, each with its file.
    pub(super) fn unreached_lines(&self, traces: &[Trace]) -> anyhow::Result<BTreeSet<(PathBuf, u32)>> {
        let scratch = tempfile::tempdir()?;
        let (counting, _) = self.counting(scratch.path())?;
        for trace in traces {
            anyhow::ensure!(counting.replay(trace)?.status == Status::Pass, "a run that fails leaves no counts");
        }
        let unreached = |(file, marks): (PathBuf, Marks)| {
            marks.lines.into_iter().filter(|it| !it.1).map(move |it| (file.clone(), it.0))
        };
        Ok(marks(scratch.path(), self.sources()?)?.into_iter().flat_map(unreached).collect())
    }

    /// A build that counts in this folder, and its log.
    fn counting(&self, folder: &Path) -> anyhow::Result<(Replayer, String)> {
        let log = self.sources()?.build_at(&folder.join(LIBRARY), Variant::Gcov)?;
        let mut candidate = self.candidate().with_build(folder.join(LIBRARY), Variant::Gcov);
        // Repeating a steady cycle is the business of its own case.
        candidate.contract.reclaims = false;
        Ok((self.replayer_for(candidate), log))
    }
}

fn marks(folder: &Path, sources: &Sources) -> Result<BTreeMap<PathBuf, Marks>, Error> {
    match sources.is_crate() {
        true => Ok(marks_of_crate(&folder.join(LIBRARY), sources)),
        false => Ok(marks_of_units(read_counts(folder, sources)?, sources)),
    }
}

/// Takes out what is excluded and was not reached. Gives a complaint for each exclusion that has nothing of the kind.
fn exclude(files: &mut BTreeMap<PathBuf, Marks>, exclusions: &[Exclusion], sources: &Sources) -> Vec<String> {
    let mut is_needed = |exclusion: &Exclusion| {
        let path = sources.directory().join(&exclusion.file);
        let (Some(marks), Ok(text)) = (files.get_mut(&sources.name_of(&path)), std::fs::read(&path)) else {
            return false;
        };
        let (lines, count) = (exclusion.lines(&String::from_utf8_lossy(&text)), Marks::count(marks));
        marks.lines.retain(|line, is_reached| *is_reached || !lines.contains(line));
        marks.branches.retain(|(line, _), is_reached| *is_reached || !lines.contains(line));
        marks.functions.retain(|(line, _), is_reached| *is_reached || !lines.contains(line));
        marks.count() < count
    };
    let stale = exclusions.iter().zip(1..).filter(|(exclusion, _)| !is_needed(exclusion));
    stale
        .map(|(it, number)| {
            format!("exclusion {number} is stale: it covers nothing unreached in {}", it.file.display())
        })
        .collect()
}

fn read_counts(objects: &Path, sources: &Sources) -> Result<Vec<Unit>, Error> {
    let blocked = |cause: &dyn std::fmt::Display| {
        Error::Blocked(format!("coverage needs gcc 9 or later, and the gcov that matches it as $GCOV: {cause}"))
    };
    let mut gcov = machine::gcov();
    gcov.args(["--json-format", "--stdout", "--branch-probabilities"]).current_dir(objects);
    let output = gcov.args((0..sources.files().len()).map(|index| format!("{index}.o"))).output();
    let output = output.map_err(|cause| blocked(&cause))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    // It only warns of counts in another compiler's format, and then reads them wrongly.
    if !output.status.success() || complaints.contains("version") {
        return Err(blocked(&complaints.lines().next().unwrap_or("it failed")));
    }
    let units = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    units.collect::<Result<_, _>>().map_err(|cause| blocked(&cause))
}

fn marks_of_crate(library: &Path, sources: &Sources) -> BTreeMap<PathBuf, Marks> {
    let mut files = BTreeMap::<PathBuf, Marks>::new();
    for Part { file, line, kind, is_reached } in blocks::parts(library, sources.root()).unwrap_or_default() {
        let marks = files.entry(file).or_default();
        *match kind {
            PartKind::Line => marks.lines.entry(line).or_default(),
            PartKind::Branch(index) => marks.branches.entry((line, index)).or_default(),
            PartKind::Function(name) => marks.functions.entry((line, name)).or_default(),
        } |= is_reached;
    }
    files.into_iter().map(|(file, marks)| (sources.name_of(&file), marks)).collect()
}

fn marks_of_units(units: Vec<Unit>, sources: &Sources) -> BTreeMap<PathBuf, Marks> {
    let listed: Vec<_> = sources.files().iter().map(|file| sources.name_of(file)).collect();
    let mut marks = BTreeMap::<PathBuf, Marks>::new();
    let files = units.into_iter().flat_map(|Unit { current_working_directory, files }| {
        files.into_iter().map(move |it| File { file: current_working_directory.join(&it.file), ..it })
    });
    for File { file, lines, functions } in files {
        let path = sources.name_of(&file);
        // The inline functions of the system's headers are not the candidate's.
        if ["/usr/include", "/usr/lib"].iter().any(|system| path.starts_with(system)) && !listed.contains(&path) {
            continue;
        }
        let marks = marks.entry(path).or_default();
        for Line { line_number, count, branches } in lines {
            *marks.lines.entry(line_number).or_default() |= count > 0.0;
            for (index, branch) in branches.iter().enumerate().filter(|(_, branch)| !branch.throw) {
                *marks.branches.entry((line_number, index)).or_default() |= branch.count > 0.0;
            }
        }
        for function in functions {
            *marks.functions.entry((function.start_line, function.demangled_name)).or_default() |=
                function.execution_count > 0.0;
        }
    }
    marks
}

fn share<K>(marks: &BTreeMap<K, bool>) -> Share {
    Share { reached: marks.values().filter(|&&is_reached| is_reached).count(), total: marks.len() }
}

impl Marks {
    fn count(&self) -> usize {
        self.lines.len() + self.branches.len() + self.functions.len()
    }

    fn reach(self) -> Reach {
        let lines = Vec::from_iter(&self.lines);
        let unreached = lines.chunk_by(|first, second| first.1 == second.1).filter(|run| !run[0].1);
        Reach {
            lines: share(&self.lines),
            functions: share(&self.functions),
            branches: share(&self.branches),
            unreached_lines: unreached.map(|run| (*run[0].0, *run[run.len() - 1].0)).collect(),
            unreached_functions: self.functions.into_iter().filter(|it| !it.1).map(|((_, name), _)| name).collect(),
        }
    }
}
