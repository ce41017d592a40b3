//! The named traces of a campaign. Each is the same in every run and asks only what the contract promises.

pub mod graphs;
mod requests;
mod resizes;
mod threads;
mod workloads;

use lma_analysis::bench::{MIXED_CALLS, SMALL_CHURN};
use lma_analysis::script::{Block, Script};
use lma_replayer::Contract;
use lmatrace::Trace;

/// Cases by name.
pub type Section = &'static [(&'static str, fn(&mut Script<'_>))];

/// Their threads run in a fixed order, so each has the same result in every run.
pub const CONTRACT: [Section; 4] = [requests::CASES, resizes::CASES, threads::CASES, workloads::CASES];
/// Threads that really run at once.
pub const SMOKE: Section = &[("cross-thread", threads::cross_thread)];
/// Short enough to be run under each fault in turn.
pub const FAULTS: Section = &[
    ("growth", workloads::growth),
    ("resizes", resizes::across_the_heap),
    ("release", workloads::release),
    ("new-threads", threads::exit_with_live_blocks),
];
/// Short enough for random schedules to meet each of their races.
pub const SCHEDULES: Section = &[
    ("first-calls", threads::first_calls),
    ("remote-free", threads::frees_beside_the_owner),
    ("resize", threads::resizes_side_by_side),
    ("exit", threads::frees_beside_an_exit),
];
/// Long enough for a 99th percentile of their main calls.
pub const PERFORMANCE: Section = &[
    (SMALL_CHURN.name, |script| SMALL_CHURN.write(script, 1)),
    (MIXED_CALLS.name, |script| MIXED_CALLS.write(script, 1)),
];

pub fn traces(section: Section, contract: &Contract) -> impl Iterator<Item = (String, Trace)> {
    section.iter().map(|&(name, write)| {
        let mut script = Script::new(contract);
        write(&mut script);
        (name.to_owned(), script.finish())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_is_valid_and_keeps_to_the_contract() {
        let narrow = Contract { max_size: Some(5000), max_align: Some(64), remote_free: false, ..Contract::default() };
        for contract in [Contract::default(), narrow] {
            let sections = CONTRACT.into_iter().chain([SMOKE, FAULTS, SCHEDULES, PERFORMANCE]);
            for (name, trace) in sections.flat_map(|section| traces(section, &contract)) {
                trace.validate().unwrap_or_else(|cause| panic!("{name}: {cause}"));
                let is_admitted = |op: lmatrace::Op| contract.admits(op.size().unwrap_or(0), op.align().unwrap_or(1));
                assert!(trace.events.iter().all(|event| is_admitted(event.op)), "{name}");
                assert!(trace.calls() > 0 || contract.max_size.is_some(), "{name}");
            }
        }
    }
}
