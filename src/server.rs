//! The arguments that make a program a server, which the lab drives and stops.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use lma_analysis::Server;

use crate::terminal;

const HEADING: &str = "Servers";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A shell command that succeeds while the server answers, such as 'redis-cli ping'
    #[arg(long, help_heading = HEADING, value_name = "COMMAND", requires_all = ["load", "command"], value_parser = script())]
    ready: Option<OsString>,
    /// A shell command that gives the server a fixed amount of work; the server is stopped after it
    #[arg(long, help_heading = HEADING, value_name = "COMMAND", requires = "ready", value_parser = script())]
    load: Option<OsString>,
    /// How long the server may take to answer
    #[arg(long, help_heading = HEADING, value_name = "DURATION", requires = "ready", default_value = "30s")]
    ready_timeout: humantime::Duration,
    /// How long the server may take to end after SIGTERM, before it is killed
    #[arg(long, help_heading = HEADING, value_name = "DURATION", requires = "ready", default_value = "10s")]
    stop_timeout: humantime::Duration,
}

impl Args {
    pub fn server(&self) -> Option<Server> {
        let (ready, load) = self.ready.clone().zip(self.load.clone())?;
        let [ready_timeout, stop_timeout] = [self.ready_timeout, self.stop_timeout].map(Duration::from);
        Some(Server { ready, load, ready_timeout, stop_timeout, ports: Vec::new() })
    }

    /// The files that its commands are known to read.
    pub fn files(&self) -> Vec<PathBuf> {
        let words = [&self.ready, &self.load].into_iter().filter_map(|script| shlex::split(script.as_ref()?.to_str()?));
        words.flat_map(|words| terminal::program_files(&Vec::from_iter(words.into_iter().map(Into::into)))).collect()
    }
}

/// An empty command would succeed, and is mostly a variable that was not set.
fn script() -> impl TypedValueParser<Value = OsString> {
    let is_blank = |text: &OsString| text.as_encoded_bytes().trim_ascii().is_empty();
    OsStringValueParser::new().try_map(move |text| if is_blank(&text) { Err("it is empty") } else { Ok(text) })
}
