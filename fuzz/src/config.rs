//! What a session hands to its engines.

use std::path::PathBuf;

use anyhow::Context;
use lma_corpus::{Category, Corpus};
use lma_replayer::candidate::Description;
use lma_replayer::{Candidate, Contract, Options, Replayer};
use lmatrace::{Op, Reader};
use serde::{Deserialize, Serialize};

use crate::confirm::LIGHT_BYTES;
use crate::generate::{Functions, Generator, Scope};
use crate::method::Method;
use crate::size_classes::SizeClasses;

const SPLICE_CALLS: usize = 200_000;

/// All that an engine's process needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// The candidate, and the one that it is run against.
    pub candidates: Vec<Candidate>,
    pub options: Options,
    pub size_classes: SizeClasses,
    pub scope: Scope,
    /// Whether the controlled scheduler sees all that orders the first candidate's threads, so that it can make reads stale.
    pub has_weak_memory: bool,
    pub without: Vec<Method>,
    pub corpus: PathBuf,
    /// Holds the session's socket and the traces on their way to it.
    pub scratch: PathBuf,
}

impl Config {
    pub fn new(candidates: Vec<Candidate>, options: Options, corpus: &Corpus, scratch: PathBuf) -> Self {
        let size_classes = SizeClasses::default();
        let controlled = candidates.iter().all(Candidate::is_controllable);
        let scope = Scope { threads: true, faults: true, controlled };
        let (without, corpus) = (Vec::new(), corpus.root().into());
        Self { candidates, options, size_classes, scope, has_weak_memory: false, without, corpus, scratch }
    }

    /// With the first candidate's size classes.
    pub fn learned(self) -> Self {
        let options = Options { whole: LIGHT_BYTES, ..self.options.clone() };
        Self { size_classes: SizeClasses::learn(&Replayer::new(self.candidates[0].clone(), options)), ..self }
    }

    pub fn generator(&self) -> anyhow::Result<Generator> {
        let contract = self.candidates.iter().map(|candidate| candidate.contract.clone()).reduce(Contract::common_with);
        let descriptions = self.candidates.iter().map(|candidate| candidate.description.clone());
        Ok(Generator {
            functions: Functions::new(descriptions.reduce(Description::common_with).unwrap_or_default()),
            contract: contract.context("there is no candidate")?,
            size_classes: self.size_classes.clone(),
            scope: self.scope,
            without: self.without.clone(),
            splices: splices(&Corpus::at(&self.corpus))?,
        })
    }

    pub fn socket(&self) -> PathBuf {
        self.scratch.join("socket")
    }
}

/// The calls at the start of each trace that the user put into the corpus.
fn splices(corpus: &Corpus) -> anyhow::Result<Vec<Vec<Op>>> {
    let read = |path: &PathBuf| -> Result<Vec<Op>, lmatrace::Error> {
        let mut reader = Reader::open(path)?;
        let ops = reader.events().take(SPLICE_CALLS).map(|checked| checked.map(|checked| checked.event.op));
        // A size that merely failed when it was recorded might be served here, and take all memory.
        ops.filter(|op| {
            !op.as_ref().is_ok_and(|op| op.failed() || !op.is_call() || matches!(op, Op::Graph(_) | Op::Call(_)))
        })
        .collect()
    };
    corpus.paths(Category::Seeds)?.iter().map(|path| read(path).with_context(|| path.display().to_string())).collect()
}
