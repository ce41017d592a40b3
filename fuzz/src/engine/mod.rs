//! The glue to libFuzzer and AFL++.
//!
//! An engine never shares a process with the candidate. It sees only counters, so a crash cannot end it and its own
//! allocations cannot disturb the heap under test.

mod afl;
#[cfg(feature = "libfuzzer")]
mod libfuzzer;

use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use lma_replayer::candidate::toolchain::Packages;
use rustix::process::{Pid, Signal};

use crate::config::Config;
use crate::search::Search;

/// The hidden command of this executable that calls [`serve`].
pub const COMMAND: &str = "fuzz-engine";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Engine {
    Libfuzzer,
    Afl,
}

/// One engine's process, which is ended when this is dropped.
pub(crate) struct Job {
    process: Child,
    log: PathBuf,
}

impl Engine {
    /// `config` has been saved in its scratch folder.
    pub(crate) fn start(self, config: &Config, index: usize, seed: u32) -> anyhow::Result<Job> {
        let mut server = Command::new(std::env::current_exe()?);
        server.arg(COMMAND).arg(self.to_string()).arg(&config.scratch).arg(seed.to_string());
        let mut command = match self {
            Engine::Libfuzzer => server,
            Engine::Afl => afl::command(config, index, seed, &server)?,
        };
        let log = config.scratch.join(format!("engine-{index}.log"));
        let output = std::fs::File::create(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        let process = command.spawn().with_context(|| match self {
            Engine::Libfuzzer => "cannot start an engine".into(),
            Engine::Afl => format!("cannot run afl-fuzz; {}", Packages("afl++", "american-fuzzy-lop", "afl++")),
        })?;
        Ok(Job { process, log })
    }

    /// Moves what the engines found into the corpus, where they do not write to it themselves.
    pub(crate) fn import_inputs(self, config: &Config) -> anyhow::Result<()> {
        if self == Engine::Afl { afl::import_inputs(config) } else { Ok(()) }
    }
}

impl Job {
    /// The end of the engine's log, if it has exited by itself.
    pub fn failure(&mut self) -> Option<String> {
        let status = self.process.try_wait().ok()??;
        let log = std::fs::read(&self.log).unwrap_or_default();
        Some(format!(
            "an engine ended with {status}: {}",
            String::from_utf8_lossy(&log[log.len().saturating_sub(1000)..]).trim()
        ))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Not SIGKILL, since afl-fuzz has shared memory to give back.
        if self.process.try_wait().is_ok_and(|status| status.is_none()) {
            rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM).ok();
            self.process.wait().ok();
        }
    }
}

pub(crate) fn save_config(config: &Config) -> anyhow::Result<()> {
    // An engine uses the very builds that the session has, even if the sources are edited meanwhile.
    let builds: Vec<_> = config.candidates.iter().flat_map(|it| &it.sources).map(|it| it.builds()).collect();
    Ok(std::fs::write(config.scratch.join("config.json"), serde_json::to_vec(&(config, builds))?)?)
}

/// Runs an engine until its session ends it.
pub fn serve(engine: Engine, scratch: &Path, seed: u32) -> anyhow::Result<()> {
    let (config, builds): (Config, Vec<Vec<_>>) = serde_json::from_slice(&std::fs::read(scratch.join("config.json"))?)?;
    config.candidates.iter().flat_map(|it| &it.sources).zip(builds).for_each(|(it, builds)| it.adopt(&builds));
    let session = UnixDatagram::unbound()?;
    session.connect(config.socket())?;
    let search = Search::new(&config, Some(session))?.seeded(seed.into());
    match engine {
        #[cfg(feature = "libfuzzer")]
        Engine::Libfuzzer => libfuzzer::serve(search, &lma_corpus::Corpus::at(&config.corpus).inputs(), seed),
        #[cfg(not(feature = "libfuzzer"))]
        Engine::Libfuzzer => anyhow::bail!("this build has no libFuzzer to seed with {seed}"),
        Engine::Afl => afl::serve(search),
    }
}
