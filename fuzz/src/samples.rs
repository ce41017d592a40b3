//! The fuzzer's traces without an engine, for those who need a fixed set of them.

use lma_corpus::Corpus;
use lma_replayer::{Candidate, Options};
use lmatrace::Trace;

use crate::config::Config;
use crate::generate::Generator;
use crate::recipe::{self, Recipe};

pub struct Samples(Generator);

impl Samples {
    /// None of them needs the controlled scheduler, so any build of the candidate can run them.
    pub fn new(candidate: Candidate, options: Options, corpus: &Corpus) -> anyhow::Result<Self> {
        let mut config = Config::new(vec![candidate], options, corpus, Default::default());
        config.scope.controlled = false;
        config.generator().map(Self)
    }

    /// The trace of one of a corpus's inputs.
    pub fn of_input(&self, input: &[u8]) -> Trace {
        self.0.generate(&Recipe::decode(input))
    }

    pub fn of_seed(&self, seed: u64) -> Trace {
        self.of_input(&recipe::random(&mut fastrand::Rng::with_seed(seed)))
    }
}
