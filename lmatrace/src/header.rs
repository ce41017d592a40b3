//! What a trace says about itself, before and after its events.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr};

use crate::limits;

pub const FORMAT_VERSION: u32 = 1;
/// The version of the function that gives objects their contents.
pub const PAYLOAD_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    pub origin: Origin,
    /// Seeds the contents of objects.
    pub seed: u64,
    pub concurrency: Concurrency,
    /// The most requested bytes that one process has live at a time.
    pub quota: Option<u64>,
    pub profile: Profile,
    /// The allocator's options, as environment variables. A replay takes only those that the candidate lists.
    pub env: BTreeMap<String, String>,
}

impl Header {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            seed: 0,
            concurrency: Concurrency::Free,
            quota: None,
            profile: Profile::Manual,
            env: BTreeMap::new(),
        }
    }

    /// Adds a variable from a file, where it stands as `NAME=VALUE`.
    pub(crate) fn read_variable(&mut self, setting: &str) -> Result<(), String> {
        match setting.split_once('=').filter(|(name, _)| !name.is_empty() && !setting.contains('\0')) {
            _ if setting.len() > limits::VARIABLE_BYTES => {
                Err(format!("a variable is past the limit of {} bytes", limits::VARIABLE_BYTES))
            }
            _ if self.env.len() == limits::VARIABLES => {
                Err(format!("more than the limit of {} variables", limits::VARIABLES))
            }
            None => Err(format!("{setting:?} is not like NAME=VALUE")),
            Some((name, value)) => match self.env.insert(name.into(), value.into()) {
                Some(_) => Err(format!("{name:?} is set twice")),
                None => Ok(()),
            },
        }
    }

    /// How the threads are run. Those of a collector's trace take turns, unless it is controlled or jittered.
    pub fn schedule(&self) -> Concurrency {
        let takes_turns = self.profile == Profile::Collector && self.concurrency == Concurrency::Free;
        if takes_turns { Concurrency::Serial } else { self.concurrency }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, Serialize)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Origin {
    Recorded,
    Imported,
    Generated,
    Reduced,
}

/// How a replay schedules the threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Concurrency {
    /// Threads run freely between their edges.
    Free,
    /// One event at a time, in the order of the file.
    Serial,
    /// As `Free`, while a fast timer stops threads at random instructions.
    Jittered,
    /// As `Serial`, but for the calls that a `preempt` event interrupts inside the candidate.
    Controlled,
}

/// The kind of candidate that a trace needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Profile {
    /// An allocator whose caller frees.
    Manual,
    /// The same, misused on purpose.
    Misuse,
    /// A garbage collector.
    Collector,
}

/// Why a trace ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, FromRepr, Serialize)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Ending {
    Complete,
    /// The recording stopped at its `--duration` while the program ran on.
    TimeLimit,
    /// The recording stopped at its `--max-size` while the program ran on.
    SizeLimit,
    /// The file lacks its end, or was made from one that did.
    CutShort,
}
