//! The places in a library that were instrumented for coverage.

use std::path::Path;

use iced_x86::Mnemonic;
use object::{Object, ObjectSection};

use crate::machine_code::{MachineCode, Target};

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    /// The number under which `runtime/coverage.c` notes that it was reached.
    pub id: u32,
    /// An instruction of the edge, if the library tells.
    pub address: Option<u64>,
}

/// Empty for a library without instrumentation, or with a kind whose edges cannot be counted.
pub fn edges(library: &Path) -> Vec<Edge> {
    let bytes = std::fs::read(library).unwrap_or_default();
    let Some(code) = MachineCode::parse(&bytes) else { return Vec::new() };
    let hooks = ["__sanitizer_cov_trace_pc", "__sanitizer_cov_trace_pc_guard"].map(|name| Some(Target::Import(name)));
    let calls = code.instructions().filter(|it| it.mnemonic() == Mnemonic::Call && hooks.contains(&code.target(it)));
    let calls: Vec<_> = calls.map(|call| Edge { id: call.next_ip() as u32 / 4, address: Some(call.ip()) }).collect();
    if !calls.is_empty() {
        return calls;
    }
    // Otherwise the code counts by itself, in a byte or under a guard of four bytes. Guards are numbered from 1.
    let section = |name| code.file.section_by_name(name).map(|it| it.address()..it.address() + it.size());
    let kinds = [("__sancov_cntrs", 1, 0), ("__sancov_bools", 1, 0), ("__sancov_guards", 4, 1)];
    let ids = kinds.into_iter().find_map(|(name, bytes, first)| {
        section(name).map(|counters| first..first + ((counters.end - counters.start) / bytes) as u32)
    });
    let mut addresses = code.pointers_in(section("__sancov_pcs").unwrap_or_default());
    ids.unwrap_or_default().map(|id| Edge { id, address: addresses.next() }).collect()
}
