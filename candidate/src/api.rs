//! The interfaces that the lab knows by name.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::contract::{Contract, ReallocZero};
use crate::function::Function;
use crate::shipped;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Api {
    #[default]
    Malloc,
    Port,
    Libmemalloc,
    /// A `GlobalAlloc` behind `lma_port::export!`. A manifest may call it `port` as well.
    Rust,
    /// An `Allocator` behind `lma_port::export_allocator!`. A manifest may call it `port` as well.
    Allocator,
    /// A port with the collector's table. A manifest may call it `port` as well.
    Collector,
    Boehm,
    Lua,
    Python,
    /// Does nothing and serves no memory: the cost of the replay itself.
    Empty,
}

impl Api {
    /// The one that a library with these exports has.
    pub(crate) fn of(exports: &BTreeSet<String>) -> Self {
        [Api::Port, Api::Rust, Api::Allocator, Api::Libmemalloc, Api::Collector, Api::Boehm, Api::Lua, Api::Python]
            .into_iter()
            .find(|api| api.missing(exports).is_none())
            .unwrap_or_default()
    }

    /// The first symbol with a fixed name that it needs and that is not there.
    pub(crate) fn missing(self, exports: &BTreeSet<String>) -> Option<&'static str> {
        let needed: &[&str] = match self {
            Api::Port => &["lma_port_v1"],
            Api::Rust => &[lma_port::global::TABLE],
            Api::Allocator => &[lma_port::allocator::TABLE],
            Api::Libmemalloc => &["MEM_alloc", "MEM_calloc", "MEM_realloc", "MEM_free"],
            Api::Collector => &[lma_port::collector::TABLE],
            Api::Boehm => &["GC_malloc", "GC_gcollect"],
            Api::Lua => &["lua_newstate", "lua_newuserdatauv"],
            Api::Python => &["Py_InitializeEx", "PyGC_Enable"],
            Api::Malloc | Api::Empty => &[],
        };
        needed.iter().copied().find(|&symbol| !exports.contains(symbol))
    }

    /// Those of its functions whose symbols are defined.
    pub(crate) fn functions(
        self,
        prefix: &str,
        strategy: Strategy,
        is_defined: impl Fn(&str) -> bool,
    ) -> Vec<Function> {
        let files = match self {
            Api::Malloc | Api::Empty => shipped::MALLOC,
            Api::Port => &[include_str!("../interfaces/port.toml")],
            Api::Rust => &[include_str!("../interfaces/rust.toml")],
            Api::Allocator => &[include_str!("../interfaces/allocator.toml")],
            Api::Libmemalloc => &[include_str!("../interfaces/libmemalloc.toml")],
            Api::Collector | Api::Boehm | Api::Lua | Api::Python => &[],
        };
        let functions = files.iter().flat_map(|text| {
            let text = text.replace("\"{context}\"", "{ table = \"lma_port_v1\", slot = 1 }");
            shipped::functions(&text.replace("\"{strategy}\"", &(strategy as u8).to_string()), prefix, &is_defined)
        });
        functions.collect()
    }

    /// Fills in what the interface itself settles.
    pub(crate) fn complete(self, mut contract: Contract) -> Contract {
        if matches!(self, Api::Port | Api::Allocator | Api::Libmemalloc)
            && contract.realloc_zero == ReallocZero::Unspecified
        {
            contract.realloc_zero = ReallocZero::Keeps;
        }
        if self == Api::Libmemalloc {
            contract.min_align.get_or_insert(8);
        }
        if self == Api::Rust {
            (contract.realloc_keeps_alignment, contract.zero_size) = (true, false);
        }
        if self == Api::Allocator {
            (contract.realloc_keeps_alignment, contract.zero_size_unique) = (true, false);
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
