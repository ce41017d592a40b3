//! Keeps a corpus's coverage with fewer inputs.

use foldhash::HashSet;
use lma_corpus::Corpus;
use lma_replayer::{Candidate, Options};

use crate::config::Config;
use crate::search::Search;

#[derive(Debug, serde::Serialize)]
pub struct Pruned {
    pub inputs_before: usize,
    pub inputs: usize,
    /// Reached by the inputs before, and by those that are left.
    pub features: usize,
}

/// Only the fuzzer's own inputs are removed, never a finding, a regression or a seed.
pub fn prune(corpus: &Corpus, candidate: Candidate, options: Options, on_input: impl Fn()) -> anyhow::Result<Pruned> {
    let scratch = tempfile::tempdir()?;
    let config = Config::new(vec![candidate], options, corpus, scratch.path().into()).learned();
    let mut search = Search::new(&config, None)?;
    let paths = corpus.input_paths()?;
    let mut inputs = Vec::new();
    for path in &paths {
        let counters = search.test(&std::fs::read(path)?)?;
        inputs.push((path, counters.map(|counters| counters.features().collect::<Vec<_>>()).unwrap_or_default()));
        on_input();
    }
    anyhow::ensure!(
        paths.is_empty() || inputs.iter().any(|input| !input.1.is_empty()),
        "no input ran on this candidate, so none was removed"
    );

    inputs.sort_by_key(|input| std::cmp::Reverse(input.1.len()));
    let (mut covered, mut kept) = (HashSet::default(), 0);
    for (path, features) in inputs {
        // An input that failed has no features, and may be all that is left of a bug.
        let (before, has_failed) = (covered.len(), features.is_empty());
        covered.extend(features);
        if covered.len() > before || has_failed {
            kept += 1;
        } else {
            std::fs::remove_file(path)?;
        }
    }
    Ok(Pruned { inputs_before: paths.len(), inputs: kept, features: covered.len() })
}
