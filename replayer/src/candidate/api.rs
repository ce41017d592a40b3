//! The interfaces that the lab can bind.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Contract, ReallocZero};
use crate::heap::{libmemalloc, port};

/// The shape of a candidate's interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Api {
    #[default]
    Malloc,
    Port,
    Libmemalloc,
    /// A port with the collector's table. A manifest may call it `port` as well.
    Collector,
    Boehm,
    Lua,
    /// Does nothing and serves no memory: the cost of the replay itself.
    Empty,
}

impl Api {
    /// The one that a library with these exports has.
    pub(super) fn of(exports: &BTreeSet<String>) -> Self {
        [Api::Port, Api::Libmemalloc, Api::Collector, Api::Boehm, Api::Lua]
            .into_iter()
            .find(|api| api.missing(exports).is_none())
            .unwrap_or_default()
    }

    /// The first symbol with a fixed name that it needs and that is not there.
    pub(super) fn missing(self, exports: &BTreeSet<String>) -> Option<&'static str> {
        let needed: &[&str] = match self {
            Api::Port => &[port::MAIN_TABLE],
            Api::Libmemalloc => &libmemalloc::FUNCTIONS,
            Api::Collector => &[lma_port::collector::TABLE],
            Api::Boehm => &["GC_malloc", "GC_gcollect"],
            Api::Lua => &["lua_newstate", "lua_newuserdatauv"],
            Api::Malloc | Api::Empty => &[],
        };
        needed.iter().copied().find(|&symbol| !exports.contains(symbol))
    }

    /// Fills in what the interface itself settles.
    pub(super) fn complete(self, mut contract: Contract) -> Contract {
        if matches!(self, Api::Port | Api::Libmemalloc) && contract.realloc_zero == ReallocZero::Unspecified {
            contract.realloc_zero = ReallocZero::Keeps;
        }
        if self == Api::Libmemalloc {
            contract.min_align.get_or_insert(8);
        }
        contract
    }
}

/// How libmemalloc looks for a free block. The values are its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Strategy {
    #[default]
    #[serde(alias = "first-fit")]
    FirstFit,
    #[serde(alias = "next-fit")]
    NextFit,
    #[serde(alias = "best-fit")]
    BestFit,
}
