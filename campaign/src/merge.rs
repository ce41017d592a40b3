//! Joins the folders of shards into a new run.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::evidence::{Build, case_path, files};
use crate::summary::Outcome;
use crate::{CaseResult, Manifest, Run, Surroundings};

/// Runs that have been seen to belong together.
pub struct Parts(Vec<Run>);

impl Parts {
    /// Each folder is a run's, or has runs below it. One that has none may be all that a killed shard left.
    pub fn find(folders: &[PathBuf]) -> anyhow::Result<Self> {
        let mut parts = Vec::new();
        for folder in folders {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
            for root in Run::roots_under(folder) {
                let part = Run::open(&root)?;
                // A merge copies whole folders, so here a file that was added counts too.
                parts.push(if part.is_sealed() { part.verify().map(|_| part) } else { part.unchanged() }?);
            }
        }
        parts.sort_by_key(|part| (part.manifest.shard.is_none(), part.manifest.shard));
        let first = parts.first().context("there is no run in these folders")?;
        for part in &parts {
            if let Some(what) = difference(first, part) {
                let [first, other] = [first, part].map(|run| run.root.display());
                anyhow::bail!("{first} and {other} are not shards of one run: they differ in {what}");
            }
        }
        Ok(Self(parts))
    }

    /// The result is as unfinished as its parts are, and can be resumed.
    pub fn merge(&self, surroundings: &Surroundings) -> anyhow::Result<Run> {
        let first = &self.0[0];
        let manifest = Manifest { shard: None, ..first.manifest.clone() };
        Run::begin(first.plan.clone(), manifest, surroundings, |merged| {
            merged.cases().try_for_each(|case| self.take_worst(&case.id, merged))?;
            for (part, folder) in self.0.iter().flat_map(|part| ["candidate", "corpus", "shards"].map(|it| (part, it)))
            {
                files::copy_missing(&part.root.join(folder), &merged.root.join(folder))?;
            }
            Ok(())
        })
    }

    /// Where a case ran more than once, a pass does not make up for a failure.
    fn take_worst(&self, id: &str, merged: &Run) -> anyhow::Result<()> {
        let mut attempts: Vec<_> = self.0.iter().filter_map(|part| Some((part, part.result(id)?))).collect();
        attempts.sort_by_key(|(_, result)| (!result.is_final(), Outcome::of(result)));
        let source = attempts.first().map_or(&self.0[0], |&(part, _)| part);
        files::copy_missing(&source.root.join(case_path(id)), &merged.root.join(case_path(id)))?;
        match attempts.first() {
            Some((_, worst)) if worst.is_fault() && attempts.iter().any(|(_, result)| result.has_passed()) => {
                merged.save(&CaseResult { detail: Some("flaky: it passed in another attempt".into()), ..worst.clone() })
            }
            _ => Ok(()),
        }
    }
}

fn difference(first: &Run, other: &Run) -> Option<&'static str> {
    let (ours, theirs) = (&first.manifest, &other.manifest);
    let setup = |Build { candidate: it, build_id, .. }: &Build| {
        let manifest = (it.env.clone(), it.vary.clone(), it.contract.clone(), it.description.clone());
        (build_id.clone(), it.name.clone(), it.prefix.clone(), it.strategy, manifest)
    };
    let differences = [
        (setup(&ours.build) != setup(&theirs.build), "the candidate"),
        (ours.against.as_ref().map(setup) != theirs.against.as_ref().map(setup), "the build of --against"),
        (first.plan.campaign.name != other.plan.campaign.name, "the campaign"),
        (ours.shards != theirs.shards, "the number of shards"),
        (first.plan.seed != other.plan.seed, "the seed; give each the same --seed"),
        (first.plan.cases != other.plan.cases, "their cases; give each the same campaign and corpus"),
    ];
    differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
}
