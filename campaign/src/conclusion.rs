//! Ends a run: its summary, its reports, its seal, and what it leaves for the next one.

use lma_corpus::{Category, Corpus, Entry};

use crate::changes::Changes;
use crate::evidence::{SUMMARY, day_of, files, now};
use crate::{Run, Summary, report};

/// Sums up the results that the folder holds. A finished run is only read. `warn` hears what does not alter the verdict.
pub fn conclude(run: &Run, warn: &dyn Fn(&str)) -> anyhow::Result<Summary> {
    if run.is_sealed() {
        run.verify()?;
        return run.summary();
    }
    let results = run.cases().map(|case| (case, run.result(&case.id))).collect();
    let mut summary = Summary::new(&run.plan, results, day_of(&now()));
    summary.undescribed = run.manifest.build.candidate.undescribed();
    summary.changes = changes(run, &summary).unwrap_or_else(|cause| {
        warn(&format!("not compared with the earlier run: {cause:#}"));
        None
    });
    // A single shard leaves that to the merge, so that all shards of a night start from the same corpus.
    if run.manifest.shard.is_none()
        && !run.plan.campaign.frozen_corpus
        && let Err(cause) = feed_corpus(run, &summary)
    {
        warn(&format!("the corpus was not brought up to date: {cause:#}"));
    }
    let mut reports = report::render(run, &summary);
    reports.push((SUMMARY, serde_json::to_string_pretty(&summary)? + "\n"));
    run.publish(&reports, summary.complete)?;
    Ok(summary)
}

fn changes(run: &Run, summary: &Summary) -> anyhow::Result<Option<Changes>> {
    let Some(root) = &run.manifest.baseline else { return Ok(None) };
    let earlier = Run::open(root)?.unchanged()?;
    Ok(Some(Changes::between(earlier.manifest.id.clone(), &earlier.summary()?.cases, &summary.cases)))
}

fn feed_corpus(run: &Run, summary: &Summary) -> anyhow::Result<()> {
    let corpus = Corpus::at(&run.manifest.corpus);
    for number in 1..=run.manifest.shards {
        files::copy_missing(&Corpus::at(run.shard_folder(number).join("corpus")).inputs(), &corpus.inputs())?;
    }
    let promoted = corpus.regressions()?;
    for finding in &summary.findings {
        let Entry { trace, provenance, .. } = Entry::open(&run.root.join(&finding.reported.trace))?;
        if !promoted.iter().any(|entry| entry.covers(&trace, &provenance)) {
            corpus.add(Category::Findings, &finding.reported.signature.to_string(), &trace, &provenance)?;
        }
    }
    Ok(())
}
