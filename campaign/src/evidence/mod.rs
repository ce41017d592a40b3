//! The folder of a run. Every file in it appears by rename, so a kill or a full disk leaves no half of one.

pub mod files;
pub mod machine;
mod seal;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use lma_corpus::{Corpus, plain_name};
use lma_fuzz::secrets::{WITHHELD, is_secret};
use lma_replayer::{Candidate, Options};
use lmatrace::Trace;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::plan::Case;
use crate::{CaseResult, Draft, Plan, Summary, partition};
use files::{read_json, write_json};

pub const SUMMARY: &str = "summary.json";
const MANIFEST: &str = "manifest.json";
/// Written last, so a folder that has it can be resumed.
const PLAN: &str = "plan.json";
const LIBRARY: &str = "candidate/library.so";
const EARLIER_LIBRARY: &str = "candidate/against.so";
/// DATE/CANDIDATE/CAMPAIGN/RUN-ID, and two levels to spare for the folders that hold the shards of other machines.
const SEARCH_DEPTH: usize = 6;

/// What was tested, and how.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub id: String,
    pub started: String,
    #[serde(flatten)]
    pub build: Build,
    /// The earlier build that it is run against.
    pub against: Option<Build>,
    pub options: Options,
    pub shards: u32,
    /// The only shard that this folder is for.
    pub shard: Option<u32>,
    /// The corpus that it started from and feeds.
    pub corpus: PathBuf,
    pub baseline: Option<PathBuf>,
    /// The variables whose values are withheld from the candidates. They reach the shards through their environment.
    #[serde(skip)]
    pub secrets: BTreeMap<String, String>,
}

/// A candidate, and what identifies its code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub candidate: Candidate,
    pub build_id: String,
    /// Covers the sources, their headers, the flags and the compiler.
    pub sources_id: Option<String>,
}

/// Where a new run goes, and what it refers to.
pub struct Surroundings {
    pub out: PathBuf,
    pub corpus: Corpus,
    /// Without one, it is the latest finished run in `out` of the same candidate, campaign and shard.
    pub baseline: Option<Run>,
}

pub struct Run {
    pub root: PathBuf,
    pub manifest: Manifest,
    pub plan: Plan,
}

impl Manifest {
    pub fn new(
        candidate: Candidate,
        mut against: Option<Candidate>,
        options: Options,
        shards: u32,
        shard: Option<u32>,
    ) -> anyhow::Result<Self> {
        // A finding tells by the name whose it is.
        against.iter_mut().filter(|it| it.name == candidate.name).for_each(|it| it.name += " (old)");
        let mut secrets = BTreeMap::new();
        let build = Build::new(candidate, &mut secrets)?;
        let against = against.map(|it| Build::new(it, &mut secrets)).transpose()?;
        // These are settled when the run gets its folder.
        let (id, started, corpus, baseline) = Default::default();
        Ok(Self { id, started, build, against, options, shards, shard, corpus, baseline, secrets })
    }
}

impl Build {
    /// Moves the values of the candidate's secret variables to `secrets`.
    fn new(mut candidate: Candidate, secrets: &mut BTreeMap<String, String>) -> anyhow::Result<Self> {
        let build_id = candidate.build_id().with_context(|| candidate.library.display().to_string())?;
        let sources_id = candidate.sources.as_ref().map(|sources| sources.fingerprint()).transpose()?;
        for (name, value) in candidate.env.iter_mut().filter(|(name, value)| is_secret(name, value)) {
            ensure!(
                secrets.entry(name.clone()).or_insert(value.clone()) == value,
                "the two builds differ in the secret {name}"
            );
            *value = WITHHELD.into();
        }
        Ok(Self { candidate, build_id, sources_id })
    }

    /// The candidate as it was tested. Its library may be the `copy` in the evidence, and changed sources are left out.
    fn restore(&self, copy: PathBuf) -> anyhow::Result<Candidate> {
        let mut candidate = self.candidate.clone();
        if !candidate.build_id().is_ok_and(|id| id == self.build_id) {
            candidate.library = copy;
        }
        candidate.sources.take_if(|sources| sources.fingerprint().ok() != self.sources_id);
        for (name, value) in candidate.env.iter_mut().filter(|(_, value)| *value == WITHHELD) {
            *value = std::env::var(name).with_context(|| format!("set {name}, which the evidence withholds"))?;
        }
        Ok(candidate.described())
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// YYYY-MM-DD, in UTC.
pub fn day_of(time: &str) -> &str {
    time.split_once('T').map_or(time, |(day, _)| day)
}

fn folder_name(text: &str) -> String {
    Some(plain_name(text)).filter(|name| !name.is_empty()).unwrap_or("unnamed".into())
}

/// Under the root of a run.
pub fn case_path(id: &str) -> PathBuf {
    ["cases"].into_iter().chain(id.split('/')).map(folder_name).collect()
}

impl Run {
    pub fn create(draft: Draft, manifest: Manifest, surroundings: &Surroundings) -> anyhow::Result<Self> {
        Self::begin(draft.plan, manifest, surroundings, |run| {
            run.builds().try_for_each(|(build, copy)| files::copy(&build.candidate.library, &copy))?;
            for (original, copy) in surroundings.corpus.folders().iter().zip(&run.corpus().folders()) {
                files::copy_missing(original, copy)?;
            }
            let save = |(id, trace): (&String, &Trace)| {
                files::write(&run.trace_path(id), trace.to_bytes(lmatrace::Form::Binary))
            };
            draft.traces.iter().try_for_each(save)
        })
    }

    /// Makes a folder that says INCOMPLETE from its first file on, and has `fill` put into it what the cases need.
    pub(crate) fn begin(
        plan: Plan,
        manifest: Manifest,
        surroundings: &Surroundings,
        fill: impl FnOnce(&Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let (started, out) = (now(), std::path::absolute(&surroundings.out)?);
        let digits: String = started.chars().filter(char::is_ascii_digit).collect();
        let id = format!("{}-{}-{:06x}", &digits[..8], &digits[8..14], fastrand::u32(..1 << 24));
        let series =
            PathBuf::from_iter([&manifest.build.candidate.name, &plan.campaign.name].map(|name| folder_name(name)));
        let root = out.join(day_of(&started)).join(&series).join(&id);
        let baseline = match &surroundings.baseline {
            Some(run) => Some(run.root.clone()),
            None => Self::latest(&out, &series, &manifest, &plan).map(|run| run.root),
        };
        let corpus = std::path::absolute(surroundings.corpus.root())?;
        let run = Self { root, plan, manifest: Manifest { id, started, corpus, baseline, ..manifest } };

        let unfinished = Summary::new(&run.plan, run.cases().map(|case| (case, None)).collect(), "");
        write_json(&run.root.join(SUMMARY), &unfinished)?;
        write_json(&run.root.join(MANIFEST), &run.manifest)?;
        machine::record(&run.root)?;
        fill(&run)?;
        write_json(&run.root.join(PLAN), &run.plan)?;
        Ok(run)
    }

    fn latest(out: &Path, series: &Path, like: &Manifest, plan: &Plan) -> Option<Self> {
        let children = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let runs = children(out).flat_map(|day| children(&day.join(series))).filter_map(|root| Self::open(&root).ok());
        let part = |manifest: &Manifest| manifest.shard.map(|shard| (shard, manifest.shards));
        // Different names can come to the same folder.
        runs.filter(|run| {
            run.manifest.build.candidate.name == like.build.candidate.name
                && run.plan.campaign.name == plan.campaign.name
        })
        .filter(|run| run.is_sealed() && part(&run.manifest) == part(like))
        .max_by_key(|run| run.manifest.started.clone())
    }

    pub fn open(root: &Path) -> anyhow::Result<Self> {
        ensure!(root.join(PLAN).is_file(), "{} is not the folder of a run: it has no {PLAN}", root.display());
        let (manifest, plan): (Manifest, _) = (read_json(&root.join(MANIFEST))?, read_json(&root.join(PLAN))?);
        partition::validate(manifest.shards, manifest.shard)
            .with_context(|| root.join(MANIFEST).display().to_string())?;
        Ok(Self { root: std::path::absolute(root)?, manifest, plan })
    }

    /// Takes a run's folder, or its id, which is looked for under `runs` and then under the current folder.
    pub fn find(name: &Path) -> anyhow::Result<Self> {
        if name.is_dir() {
            return Self::open(name);
        }
        let mut roots = ["runs", "."].into_iter().flat_map(|folder| Self::roots_under(Path::new(folder)));
        match roots.find(|root| root.file_name() == Some(name.as_os_str())) {
            Some(root) => Self::open(&root),
            None => bail!("{} is neither the folder of a run nor the id of one below here", name.display()),
        }
    }

    /// The folder itself, if it is a run's.
    pub(crate) fn roots_under(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = WalkDir::new(folder).max_depth(SEARCH_DEPTH).sort_by_file_name().into_iter().flatten();
        entries
            .map(walkdir::DirEntry::into_path)
            .filter(|root| [PLAN, MANIFEST].iter().all(|it| root.join(it).is_file()))
    }

    pub fn candidate(&self) -> anyhow::Result<Candidate> {
        self.manifest.build.restore(self.root.join(LIBRARY))
    }

    /// The earlier build, in a run that has one.
    pub(crate) fn against(&self) -> anyhow::Result<Candidate> {
        self.manifest.against.as_ref().context("the run has no earlier build")?.restore(self.root.join(EARLIER_LIBRARY))
    }

    /// Each with the path of its library's copy.
    fn builds(&self) -> impl Iterator<Item = (&Build, PathBuf)> {
        let builds = [&self.manifest.build].into_iter().chain(&self.manifest.against);
        builds.zip([LIBRARY, EARLIER_LIBRARY].map(|name| self.root.join(name)))
    }

    /// The corpus as it was when the run began.
    pub(crate) fn corpus(&self) -> Corpus {
        Corpus::at(self.root.join("corpus"))
    }

    pub(crate) fn shard_folder(&self, number: u32) -> PathBuf {
        self.root.join(format!("shards/{number}"))
    }

    /// Those that this folder answers for.
    pub(crate) fn cases(&self) -> impl Iterator<Item = &Case> {
        partition::cases(&self.plan, self.manifest.shards, self.manifest.shard)
    }

    pub(crate) fn trace_path(&self, id: &str) -> PathBuf {
        self.root.join(case_path(id)).join("trace.lmat")
    }

    pub(crate) fn trace(&self, id: &str) -> anyhow::Result<Trace> {
        Ok(lma_corpus::Entry::open(&self.trace_path(id))?.trace)
    }

    fn result_path(&self, id: &str) -> PathBuf {
        self.root.join(case_path(id)).join("result.json")
    }

    /// `None` too for one that cannot be read, which then runs again.
    pub(crate) fn result(&self, id: &str) -> Option<CaseResult> {
        read_json(&self.result_path(id)).ok().filter(|result: &CaseResult| result.id == id)
    }

    pub(crate) fn is_done(&self, id: &str) -> bool {
        self.result(id).is_some_and(|result| result.is_final())
    }

    pub(crate) fn save(&self, result: &CaseResult) -> anyhow::Result<()> {
        ensure!(!self.is_sealed(), "{} is finished, and is never written to again", self.root.display());
        write_json(&self.result_path(&result.id), result)
    }

    pub fn summary(&self) -> anyhow::Result<Summary> {
        read_json(&self.root.join(SUMMARY))
    }
}
