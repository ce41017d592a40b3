//! The cases that a campaign comes to for one candidate.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use lma_corpus::{Category, Corpus, Entry};
use lma_fuzz::regression::Conditions;
use lma_replayer::candidate::{Api, Feature, Promises, Tool};
use lma_replayer::{Candidate, Contract, Status};
use lmatrace::{Op, Profile, Trace};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use strum::{Display, EnumIter, IntoEnumIterator};

use crate::catalogue::graphs;
use crate::definition::Thresholds;
use crate::topic::Topic;
use crate::{Campaign, catalogue, group};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub campaign: Campaign,
    pub seed: u64,
    /// In the order in which a shard runs them.
    pub cases: Vec<Case>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub id: String,
    pub work: Work,
    pub seed: u64,
    /// The identity of its trace, if it has one.
    pub trace: Option<String>,
    /// For a trace from the user's corpus.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conditions: Option<Conditions>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Probe(Probe),
    Replay,
    /// Every input of a frozen corpus.
    Inputs,
    Faults,
    Schedules(u64),
    /// Every way to add up to so many steps of a collector.
    Interleavings(u32),
    StopTheWorld,
    Topic(Topic),
    Performance,
    /// Time and memory beside those of an earlier build.
    Against,
    Detector(Tool),
    Coverage(Thresholds),
    Soak,
    Mutation(usize),
    Fuzz(Target),
    /// A search that runs each trace on the earlier build too.
    Differential,
    /// It was clear beforehand that it cannot run.
    Skip(Status, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumIter, Serialize, Deserialize)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Probe {
    Malloc,
    Calloc,
    Realloc,
    AlignedAlloc,
    UsableSize,
    Collector,
}

/// What a search generates. Each takes in the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumIter, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Calls,
    Threads,
    Faults,
}

impl Plan {
    pub(crate) fn gate(&self) -> Option<String> {
        self.campaign.gate(self.cases.iter().any(|case| case.work == Work::Against))
    }
}

impl Work {
    /// Whether it goes on for as long as it is allowed to.
    pub fn is_open_ended(&self) -> bool {
        matches!(self, Work::Fuzz(_) | Work::Differential | Work::Mutation(_))
    }
}

/// A plan that is not on disk yet, with the trace of each case that has one.
pub struct Draft {
    pub plan: Plan,
    pub(crate) traces: BTreeMap<String, Trace>,
}

impl Draft {
    /// Without a `seed` here or in the campaign, it is the number of the day, so that one night's shards agree on it.
    pub fn new(
        campaign: &Campaign,
        candidate: &Candidate,
        against: Option<&Candidate>,
        corpus: &Corpus,
        seed: Option<u64>,
    ) -> anyhow::Result<Self> {
        for build in [candidate].into_iter().chain(against) {
            anyhow::ensure!(build.api != Api::Empty, "{} serves no memory, so it can only be timed", build.name);
        }
        let is_alike =
            against.is_none_or(|it| it.contract.collector.is_some() == candidate.contract.collector.is_some());
        anyhow::ensure!(is_alike, "no trace runs on both a garbage collector and an allocator whose caller frees");
        let today = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / 86_400;
        let plan =
            Plan { campaign: campaign.clone(), seed: seed.or(campaign.seed).unwrap_or(today), cases: Vec::new() };
        let mut draft = Self { plan, traces: BTreeMap::new() };
        draft.add_corpus(campaign, &candidate.contract, corpus)?;
        if let Some(promises) = &candidate.contract.collector {
            draft.add_collector_catalogue(campaign, promises);
        } else {
            draft.add_catalogue(campaign, candidate);
        }
        draft.add_topics(campaign, candidate);
        if let Some(earlier) = against {
            draft.add_gate(&candidate.contract.clone().common_with(earlier.contract.clone()));
        }
        draft.add_searches(campaign, candidate);
        for number in (1..=campaign.fuzz.as_ref().map_or(1, |fuzz| fuzz.seeds.get())).filter(|_| against.is_some()) {
            draft.add(format!("differential/{number}"), Work::Differential);
        }
        Ok(draft)
    }

    /// First, so that a bug which has come back shows at once.
    fn add_corpus(&mut self, campaign: &Campaign, contract: &Contract, corpus: &Corpus) -> anyhow::Result<()> {
        let shipped = if contract.collector.is_some() { Vec::new() } else { shipped(|it| contract.takes(it)) };
        self.add_traces("regression", Work::Replay, named(shipped));
        self.add_stored("regression", corpus.entries(Category::Regressions)?)?;
        if campaign.frozen_corpus {
            self.add_stored("finding", corpus.entries(Category::Findings)?)?;
            let is_empty = corpus.input_paths()?.is_empty();
            self.add("inputs", if is_empty { unsupported("the corpus has no inputs") } else { Work::Inputs });
        }
        Ok(())
    }

    fn add_stored(&mut self, group: &str, entries: Vec<Entry>) -> anyhow::Result<()> {
        for entry in entries {
            let conditions = Conditions::of(&entry)?;
            self.add_traces(group, Work::Replay, named(vec![entry]));
            self.plan.cases.last_mut().expect("it was just added").conditions = Some(conditions);
        }
        Ok(())
    }

    fn add_collector_catalogue(&mut self, campaign: &Campaign, promises: &Promises) {
        self.add("probe/collector", Work::Probe(Probe::Collector));
        self.add_traces("contract", Work::Replay, named(shipped(|profile| profile == Profile::Collector)));
        self.add_traces("contract/shape", Work::Replay, graphs::checked(promises));
        if campaign.faults {
            let can_be_refused = promises.has(Feature::Pressure);
            let work =
                if can_be_refused { Work::Faults } else { unsupported("it does not have the capability `pressure`") };
            self.add_traces("fault", work, graphs::short(promises));
        }
        if campaign.schedules > 0 {
            // A second step makes it about a thousand runs for each shape.
            let bound = if campaign.schedules >= 1000 { 2 } else { 1 };
            self.add_traces("schedule/interleavings", Work::Interleavings(bound), graphs::short(promises));
            self.add_traces("schedule/stop-the-world", Work::StopTheWorld, graphs::checked(promises));
        }
        if campaign.performance {
            self.add_traces("performance", Work::Performance, graphs::timed(promises));
        }
    }

    fn add_topics(&mut self, campaign: &Campaign, candidate: &Candidate) {
        for topic in Topic::iter().filter(|topic| topic.concerns(candidate.contract.collector.is_some())) {
            let (is_wanted, work) = match topic.is_controlled() {
                true => (campaign.schedules > 0, self.on_sources(candidate, Work::Topic(topic))),
                false => (campaign.fuzz.is_some(), Work::Topic(topic)),
            };
            if is_wanted {
                self.add(topic.to_string(), topic.objection(candidate).map_or(work, unsupported));
            }
        }
    }

    fn add_catalogue(&mut self, campaign: &Campaign, candidate: &Candidate) {
        let contract = &candidate.contract;
        let section = |section| catalogue::traces(section, contract);
        Probe::iter()
            .filter(|&probe| probe != Probe::Collector)
            .for_each(|probe| self.add(format!("probe/{probe}"), Work::Probe(probe)));
        self.add_traces("contract", Work::Replay, catalogue::CONTRACT.into_iter().flat_map(section));
        self.add_traces("smoke", Work::Replay, section(catalogue::SMOKE));
        if campaign.misuse {
            self.add_traces("misuse", Work::Replay, lma_fuzz::misuse::traces(candidate));
        }
        if campaign.faults {
            self.add_traces("fault", Work::Faults, section(catalogue::FAULTS));
        }
        if campaign.schedules > 0 {
            let work = self.on_sources(candidate, Work::Schedules(campaign.schedules));
            let work = if contract.threads { work } else { unsupported("the contract rules threads out") };
            self.add_traces("schedule", work, section(catalogue::SCHEDULES));
        }
        if campaign.performance {
            self.add_traces("performance", Work::Performance, section(catalogue::PERFORMANCE));
        }
    }

    /// `contract` is what both builds promise.
    fn add_gate(&mut self, contract: &Contract) {
        if contract.collector.is_some() {
            let reason = "a collector is timed by the clock, so a busy machine could fail an identical build";
            return self.add("performance/against", unsupported(reason));
        }
        for workload in &lma_analysis::bench::BUILT_IN {
            if workload.is_about_threads && !(contract.threads && contract.remote_free) {
                let id = format!("performance/against/{}", workload.name);
                self.add(id, unsupported("a contract rules out threads that free each other's blocks"));
            } else {
                let trace = workload.trace(contract, if workload.is_about_threads { 2 } else { 1 });
                self.add_traces("performance/against", Work::Against, [(workload.name.into(), trace)].into_iter());
            }
        }
    }

    fn add_searches(&mut self, campaign: &Campaign, candidate: &Candidate) {
        let is_collector = candidate.contract.collector.is_some();
        for tool in Tool::iter().filter(|tool| campaign.detectors.contains(tool)) {
            let work = match tool {
                Tool::Valgrind if candidate.is_system() => unsupported("Valgrind replaces the system's allocator"),
                Tool::Valgrind if is_collector => unsupported("Valgrind objects to a collector's scans of memory"),
                Tool::Valgrind => Work::Detector(tool),
                Tool::Tsan if !candidate.contract.threads => unsupported("the contract rules threads out"),
                _ => self.on_sources(candidate, Work::Detector(tool)),
            };
            self.add(format!("detector/{tool}"), work);
        }
        if let Some(thresholds) = campaign.coverage {
            self.add("coverage", self.on_sources(candidate, Work::Coverage(thresholds)));
        }
        if campaign.soak.is_some() && !is_collector {
            // A soak frees one block at a time.
            let reclaims = candidate.contract.reclaims && candidate.interface.has(lma_replayer::candidate::Role::Free);
            self.add("soak", if reclaims { Work::Soak } else { unsupported("it does not reuse single freed blocks") });
        }
        if let Some(mutation) = &campaign.mutation {
            self.add("mutation", self.on_sources(candidate, Work::Mutation(mutation.mutants.get())));
        }
        for target in Target::iter().filter(|&target| target != Target::Faults || !is_collector) {
            let work = match target {
                Target::Threads if !candidate.contract.threads => unsupported("the contract rules threads out"),
                Target::Faults if !candidate.contract.survives_refusal => unsupported("the contract rules faults out"),
                _ => Work::Fuzz(target),
            };
            for number in 1..=campaign.fuzz.as_ref().map_or(0, |fuzz| fuzz.seeds.get()) {
                self.add(format!("fuzz/{target}/{number}"), work.clone());
            }
        }
    }

    fn on_sources(&self, candidate: &Candidate, work: Work) -> Work {
        let status = if self.plan.campaign.needs_sources { Status::Blocked } else { Status::Unsupported };
        if candidate.sources.is_some() {
            work
        } else {
            Work::Skip(status, "it needs a manifest with `sources` or a build".into())
        }
    }

    fn add(&mut self, id: impl Into<String>, work: Work) {
        let id = id.into();
        debug_assert!(group::validate(&id).is_ok(), "a campaign could not name {id}");
        // Short enough to type, and for any JSON reader to keep exact.
        let seed = stable_hash(&format!("{}/{id}", self.plan.seed)) % 1_000_000_000;
        let trace = self.traces.get(&id).map(lma_corpus::identity);
        self.plan.cases.push(Case { id, work, seed, trace, conditions: None });
    }

    fn add_traces(&mut self, group: &str, work: Work, traces: impl Iterator<Item = (String, Trace)>) {
        for (name, trace) in traces {
            let mut id = format!("{group}/{name}");
            // The names of users' files may come to nothing, or to the same.
            while id.ends_with('/') || self.traces.contains_key(&id) {
                id.push('_');
            }
            let is_empty = trace.events.iter().all(|event| event.op == Op::Attach || event.op.is_barrier());
            self.traces.insert(id.clone(), trace);
            self.add(id, if is_empty { unsupported("the contract admits none of its requests") } else { work.clone() });
        }
    }
}

fn shipped(is_wanted: impl Fn(Profile) -> bool) -> Vec<Entry> {
    lma_corpus::shipped().into_iter().filter(|entry| is_wanted(entry.trace.header.profile)).collect()
}

fn named(entries: Vec<Entry>) -> impl Iterator<Item = (String, Trace)> {
    // A folder's name is cut at 100 letters, which must leave room for the marks that tell equal names apart.
    entries.into_iter().map(|entry| (format!("{:.80}", lma_corpus::plain_name(&entry.name)), entry.trace))
}

fn unsupported(reason: &str) -> Work {
    Work::Skip(Status::Unsupported, reason.into())
}

/// The same on every machine and in every version.
pub fn stable_hash(text: &str) -> u64 {
    u64::from_le_bytes(*Sha256::digest(text).first_chunk().expect("a digest is longer"))
}
