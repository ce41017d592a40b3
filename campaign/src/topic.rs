//! The parts of what the fuzzer generates that also have a case of their own, so that a run says whether each was tried.

use std::collections::HashSet;

use lma_replayer::candidate::{Does, Feature};
use lma_replayer::{Candidate, release};
use lmatrace::{Concurrency, Op, Trace};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter};

/// A wave has more threads than this at once.
const FEW_THREADS: isize = 16;
/// The scheduler's log of a longer trace may overflow.
const CONTROLLED_EVENTS: usize = 300;
/// A longer trace could take minutes on an allocator that walks its lists.
const MOST_EVENTS: usize = 10_000;
const ALONE: &str = "unloading with no other thread";
const BESIDE_THREADS: &str = "unloading while other threads live on";

/// It is shown as the id of its case.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumIter, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    #[strum(to_string = "functions")]
    Functions,
    #[strum(to_string = "options")]
    Options,
    #[strum(to_string = "lifecycle/idle")]
    Idle,
    #[strum(to_string = "lifecycle/destructors")]
    Destructors,
    #[strum(to_string = "lifecycle/thread-waves")]
    ThreadWaves,
    #[strum(to_string = "lifecycle/unload")]
    Unload,
    #[strum(to_string = "lifecycle/large-heap")]
    LargeHeap,
    #[strum(to_string = "lifecycle/returns-memory")]
    ReturnsMemory,
    #[strum(to_string = "schedule/weak-memory")]
    WeakMemory,
    #[strum(to_string = "schedule/concurrent")]
    Concurrent,
}

impl Topic {
    pub fn is_controlled(self) -> bool {
        matches!(self, Self::WeakMemory | Self::Concurrent)
    }

    /// Whether it is one for this kind of candidate.
    pub fn concerns(self, is_collector: bool) -> bool {
        self == Self::Options || is_collector == (self == Self::Concurrent)
    }

    /// Why it does not apply, if that is clear beforehand.
    pub fn objection(self, candidate: &Candidate) -> Option<&'static str> {
        let contract = &candidate.contract;
        let is_concurrent = contract.collector.iter().any(|promises| promises.has(Feature::Concurrent));
        Some(match self {
            Self::Functions if self.subjects(candidate).is_empty() => "the other cases call all that is described",
            Self::Options if self.subjects(candidate).is_empty() => "it needs a manifest with `[vary]`",
            Self::Destructors | Self::ThreadWaves | Self::WeakMemory if !contract.threads => {
                "the contract rules threads out"
            }
            Self::Destructors if contract.destructor_rounds == 0 => "the contract has `destructor_rounds = 0`",
            Self::Unload if !contract.unload => "the contract does not have `unload = true`",
            Self::LargeHeap if !contract.admits(1 << 20, 1) => "the contract rules large blocks out",
            Self::ReturnsMemory if contract.returns_memory_within.is_none() => {
                "the contract does not have `returns_memory_within`"
            }
            Self::Concurrent if !is_concurrent => "it does not collect beside its mutator",
            _ => return None,
        })
    }

    /// What its case has to try, such as each further function or each value of each option. Most have only one
    /// subject, which needs no name.
    pub fn subjects(self, Candidate { description, interface, vary, contract, .. }: &Candidate) -> Vec<String> {
        match self {
            Self::Functions => {
                let named = description.iter().filter(|it| it.does.verb().is_some() && it.does != Does::Init);
                let further = named.filter(|&function| interface.functions().all(|(_, plain)| plain != function));
                further.map(|function| function.label.to_string()).collect()
            }
            Self::Options => {
                vary.iter().flat_map(|(name, values)| values.iter().map(move |it| setting(name, it))).collect()
            }
            Self::Unload => {
                [ALONE].into_iter().chain(contract.threads.then_some(BESIDE_THREADS)).map(Into::into).collect()
            }
            _ => vec![String::new()],
        }
    }

    /// The subjects that a trace tries.
    pub fn tried_by(self, trace: &Trace) -> Vec<String> {
        let is_there = match self {
            Self::ReturnsMemory => release::is_asked_for(trace.ops()),
            _ if trace.events.len() > MOST_EVENTS || trace.calls() == 0 => false,
            // A fault that does not fire would leave it without a verdict, and a cycle is repeated for seconds.
            _ if trace.ops().any(|op| op.injects() || op == Op::Snapshot && self != Self::ThreadWaves) => false,
            Self::Functions => {
                let calls =
                    trace.ops().filter_map(|op| if let Op::Call(call) = op { Some(call.function) } else { None });
                return calls.collect::<HashSet<_>>().iter().map(ToString::to_string).collect();
            }
            Self::Options => return trace.header.env.iter().map(|(name, value)| setting(name, value)).collect(),
            Self::Idle => trace.ops().any(|op| matches!(op, Op::Idle { .. })) && !release::is_asked_for(trace.ops()),
            Self::Destructors => trace.ops().any(|op| matches!(op, Op::Destructor { .. })),
            Self::ThreadWaves => {
                let mut running = 0;
                trace.ops().any(|op| {
                    running += isize::from(op == Op::Attach) - isize::from(op == Op::Detach);
                    running > FEW_THREADS
                })
            }
            Self::Unload => {
                let Some(at) = trace.ops().position(|op| op == Op::Unload) else { return Vec::new() };
                let (before, after) = trace.events.split_at(at);
                let has_called = |thread| before.iter().any(|it| it.thread == thread && it.op.is_call());
                let is_outlived = after.iter().any(|it| it.op == Op::Detach && has_called(it.thread));
                return vec![if is_outlived { BESIDE_THREADS } else { ALONE }.into()];
            }
            Self::LargeHeap => trace.checked().flatten().any(|checked| checked.live_bytes > u32::MAX.into()),
            Self::WeakMemory | Self::Concurrent => {
                trace.header.concurrency == Concurrency::Controlled && trace.events.len() <= CONTROLLED_EVENTS
            }
        };
        Vec::from_iter(is_there.then(String::new))
    }
}

fn setting(name: &str, value: &str) -> String {
    format!("{name}={value}")
}
