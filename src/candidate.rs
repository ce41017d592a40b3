//! The arguments of every command that runs a candidate.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueHint::FilePath;
use lma_replayer::candidate::{Tool, registry};
use lma_replayer::{Candidate, Options, Replayer, Signature, Status, candidate};

use crate::terminal;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A name from `lma-lab allocators`, a shared library, or a manifest (.toml)
    #[arg(short, long, value_name = "CANDIDATE", value_hint = FilePath)]
    pub allocator: String,
    #[command(flatten)]
    checks: Checks,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Checks {
    #[command(flatten)]
    limits: Limits,
    /// Run it under asan, ubsan, tsan or msan, which need its sources, or under valgrind
    #[arg(long, value_name = "TOOL", ignore_case = true, value_parser = terminal::one_of::<Tool>())]
    detector: Option<Tool>,
    /// Look past findings of this kind or signature; may be repeated
    #[arg(long, value_name = "FINDING", value_parser = parse_ignored)]
    ignore: Vec<Signature>,
    /// Check every byte of large blocks too, instead of samples
    #[arg(long)]
    full: bool,
}

#[derive(clap::Args)]
pub struct Limits {
    /// How long the allocator may go without finishing a call before that is a TIMEOUT, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// The most memory that the allocator's process may take before that is a RESOURCE_KILL, such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    max_memory: Option<ByteSize>,
}

impl Args {
    pub fn resolve(&self) -> Result<Candidate, candidate::Error> {
        self.resolve_other(&self.allocator)
    }

    /// Another candidate under the same detector.
    pub fn resolve_other(&self, text: &str) -> Result<Candidate, candidate::Error> {
        self.checks.detected(resolve(text)?)
    }

    pub fn replayer(&self) -> Result<Replayer, candidate::Error> {
        self.checks.replayer(resolve(&self.allocator)?, Options::default())
    }

    pub fn options(&self, defaults: Options) -> Options {
        self.checks.options(defaults)
    }
}

impl Checks {
    fn detected(&self, candidate: Candidate) -> Result<Candidate, candidate::Error> {
        self.detector.into_iter().try_fold(candidate, lma_replayer::with_detector)
    }

    pub fn replayer(&self, candidate: Candidate, defaults: Options) -> Result<Replayer, candidate::Error> {
        Ok(Replayer::new(self.detected(candidate)?, self.options(defaults)))
    }

    fn options(&self, defaults: Options) -> Options {
        let whole = if self.full { Options::EVERY_BYTE } else { defaults.whole };
        Options { ignored: self.ignore.clone(), whole, ..self.limits.options(defaults) }
    }
}

impl Limits {
    pub fn options(&self, defaults: Options) -> Options {
        Options {
            timeout: self.timeout.unwrap_or(defaults.timeout),
            memory: self.max_memory.map_or(defaults.memory, |size| size.as_u64()),
            ..defaults
        }
    }
}

/// Says what the lab found out by itself.
pub fn resolve(text: &str) -> Result<Candidate, candidate::Error> {
    let candidate = Candidate::resolve(text)?;
    let (library, contract) = (&candidate.library, &candidate.contract);
    tracing::debug!(name = candidate.name, ?library, api = ?candidate.api, ?contract, "resolved");
    candidate.discovered.iter().for_each(|discovered| terminal::tell(format_args!("{}: {discovered}", candidate.name)));
    Ok(candidate)
}

/// What a PASS says nothing about.
pub fn not_described(status: Status, names: &[String]) -> Option<String> {
    const MOST_LISTED: usize = 60;
    let mut listed: Vec<_> = names.iter().map(|name| name.escape_debug().to_string()).collect();
    // The mangled names of a C++ library are mostly its insides.
    listed.sort_by_key(|name| name.starts_with("_Z"));
    let rest = listed.split_off(MOST_LISTED.min(names.len())).len();
    listed.extend((rest > 0).then(|| format!("and {rest} more, which --json lists")));
    (status == Status::Pass && !names.is_empty())
        .then(|| format!("exported but not described, so never called: {}", listed.join(", ")))
}

/// The files behind `-a TEXT`, which no output may replace.
pub fn files(text: &str, candidate: &Candidate) -> Vec<PathBuf> {
    let sources = candidate.sources.iter().flat_map(candidate::Sources::files);
    let named = registry::find(text).is_none().then(|| text.into());
    sources.chain(named).chain(candidate.drop_in.clone()).chain([candidate.plain_library().into()]).collect()
}

fn parse_ignored(text: &str) -> Result<Signature, String> {
    let signature: Signature = text.parse()?;
    let kind = signature.kind;
    kind.can_be_ignored().then_some(signature).ok_or_else(|| format!("a replay cannot go on past a {kind}"))
}

/// A shorter one would blame the allocator for a busy machine.
fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    anyhow::ensure!(timeout >= Duration::from_millis(100), "it must be at least 100ms");
    Ok(timeout)
}

/// A bare number is bytes, and one this small was meant as something else.
fn parse_memory(text: &str) -> Result<ByteSize, String> {
    Some(text.parse()?).filter(|&size| size >= ByteSize::mb(1)).ok_or("it needs a unit, as in 500MB or 4GiB".into())
}
