//! SHA256SUMS, which marks a run as finished and shows any later change.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use lma_replayer::Candidate;
use sha2::{Digest, Sha256};

use super::Run;
use super::files::{about, files_under, stage};

const SUMS: &str = "SHA256SUMS";

/// The hexadecimal digest of each file, by its name as `sha256sum` writes it.
type Sums = BTreeMap<String, String>;

impl Run {
    pub fn is_sealed(&self) -> bool {
        self.root.join(SUMS).exists()
    }

    /// Replaces the reports. All are written before any is renamed, so a full disk leaves the earlier ones.
    pub(crate) fn publish(&self, reports: &[(&str, String)], seals: bool) -> anyhow::Result<()> {
        let mut files = reports.to_vec();
        if seals {
            let mut sums = self.sums()?;
            sums.extend(reports.iter().map(|(name, text)| (name.to_string(), hex::encode(Sha256::digest(text)))));
            let line = |(name, sum): (String, String)| {
                format!("{}{sum}  {name}\n", if name.contains('\\') { "\\" } else { "" })
            };
            files.push((SUMS, sums.into_iter().map(line).collect()));
        }
        let staged = files.iter().map(|(name, text)| stage(&self.root.join(name), text.as_bytes()));
        for mut file in staged.collect::<Result<Vec<_>, _>>()? {
            file.commit().with_context(about(&self.root))?;
        }
        Ok(())
    }

    /// Refuses evidence that was edited. Files that were only put beside it, such as a compiled reproducer, do no harm.
    pub fn unchanged(self) -> anyhow::Result<Self> {
        if self.is_sealed() {
            self.compare_sums(|added| added.starts_with("corpus/"))?;
        } else {
            self.compare_with_plan()?;
        }
        Ok(self)
    }

    /// An unfinished run has no sums yet, but its plan and its manifest identify its traces and its library.
    fn compare_with_plan(&self) -> anyhow::Result<()> {
        let changed = |path: &Path| format!("{} was changed after the run began", path.display());
        for case in &self.plan.cases {
            let path = self.trace_path(&case.id);
            if let Some(planned) = case.trace.as_ref().filter(|_| path.exists()) {
                ensure!(*planned == lma_corpus::identity(&self.trace(&case.id)?), changed(&path));
            }
        }
        for (build, library) in self.builds().filter(|(_, library)| library.exists()) {
            let copy = Candidate { library, ..build.candidate.clone() };
            ensure!(copy.build_id()? == build.build_id, changed(&copy.library));
        }
        Ok(())
    }

    /// Anything that is added to a run's folder would break its seal.
    pub fn refuse_writing_into(folder: &Path) -> anyhow::Result<()> {
        let absolute = std::path::absolute(folder)?;
        let existing = absolute.ancestors().find_map(|above| above.canonicalize().ok()).unwrap_or_default();
        match existing.ancestors().find(|above| Self::open(above).is_ok()) {
            Some(run) => bail!("{} is within the evidence in {}; name another folder", folder.display(), run.display()),
            None => Ok(()),
        }
    }

    /// Gives the number of files in a sealed run, if each is as it was.
    pub fn verify(&self) -> anyhow::Result<usize> {
        self.compare_sums(|_| true)
    }

    fn compare_sums(&self, minds_addition: fn(&str) -> bool) -> anyhow::Result<usize> {
        let path = self.root.join(SUMS);
        let text = fs::read_to_string(&path).with_context(about(&path))?;
        let lines = text.lines().filter_map(|line| line.trim_start_matches('\\').split_once("  "));
        let (listed, present): (Sums, _) = (lines.map(|(sum, name)| (name.into(), sum.into())).collect(), self.sums()?);
        let difference = |name: &String| match (listed.get(name), present.get(name)) {
            (Some(_), None) => Some(format!("{name} is missing")),
            (None, Some(_)) => minds_addition(name).then(|| format!("{name} was added")),
            (then, now) => (then != now).then(|| format!("{name} was changed")),
        };
        let names: BTreeSet<_> = listed.keys().chain(present.keys()).collect();
        let differences: Vec<_> = names.into_iter().filter_map(difference).collect();
        ensure!(
            differences.is_empty(),
            "{} does not match its {SUMS}: {}",
            self.root.display(),
            differences.join(", ")
        );
        Ok(listed.len())
    }

    fn sums(&self) -> anyhow::Result<Sums> {
        let sum = |name: &Path| {
            let (path, mut hash) = (self.root.join(name), Sha256::new());
            File::open(&path).and_then(|mut file| io::copy(&mut file, &mut hash)).with_context(about(&path))?;
            Ok((name.to_string_lossy().replace('\\', "\\\\").replace('\n', "\\n"), hex::encode(hash.finalize())))
        };
        files_under(&self.root)?.iter().filter(|name| *name != Path::new(SUMS)).map(|name| sum(name)).collect()
    }
}
