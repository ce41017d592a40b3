//! The fuzzer's traces without an engine, for those who need a fixed set of them.

use fastrand::Rng;
use lma_corpus::Corpus;
use lma_replayer::{Access, Candidate, Options};
use lmatrace::Trace;

use crate::aim::StaleReads;
use crate::config::Config;
use crate::generate::Generator;
use crate::recipe::{self, Recipe};
use crate::vary::Vary;

/// So many seeds in a row have the same options, since other options need another process.
const SEEDS_WITH_SAME_OPTIONS: u64 = 8;

pub struct Samples {
    generator: Generator,
    vary: Vary,
}

impl Samples {
    /// None of them needs the controlled scheduler, so any build of the candidate can run them.
    pub fn new(candidate: Candidate, options: Options, corpus: &Corpus) -> anyhow::Result<Self> {
        let vary = Vary::new(candidate.vary.clone());
        let mut config = Config::new(vec![candidate], options, corpus, Default::default()).learned();
        config.scope.controlled = false;
        Ok(Self { generator: config.generator()?, vary })
    }

    /// With traces for the controlled scheduler among them.
    pub fn controlled(mut self) -> Self {
        self.generator.scope.controlled = true;
        self
    }

    /// The trace of one of a corpus's inputs.
    pub fn of_input(&self, input: &[u8]) -> Trace {
        self.generator.generate(&Recipe::decode(input))
    }

    pub fn of_seed(&self, seed: u64) -> Trace {
        let mut trace = self.of_input(&recipe::random(&mut Rng::with_seed(seed)));
        trace.header.env = self.vary.choose(&mut Rng::with_seed(seed / SEEDS_WITH_SAME_OPTIONS));
        trace
    }

    /// Gives variants of a controlled trace, in each of which one of its `reads` that lack an ordering sees an old value.
    pub fn with_stale_reads(seed: u64) -> impl FnMut(&Trace, &[Access]) -> Vec<Trace> {
        let (mut tried, mut rng) = (StaleReads::default(), Rng::with_seed(seed));
        move |trace, reads| tried.aim(trace, reads, &mut rng)
    }
}
