//! The things beyond `malloc` and `free` that a failure may need, and how each is taken out of a trace.

use lma_minimizer::race::is_preempted;
use lma_minimizer::{resize, unnamed};
use lmatrace::{Call, Event, Op, Site, Trace, Verb};

use crate::confirm::{is_racy, serial};

/// Arithmetic on a size from here on may not fit into 32 bits.
const HUGE_BYTES: u64 = 1 << 31;
pub const SMALL_BYTES: u64 = 256;
/// Few allocators serve this from the size classes of small blocks.
pub const LARGE_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ingredient {
    Race,
    /// `None` stands for every way in which the heap is refused more address space.
    Fault(Option<&'static str>),
    HugeSize,
    FreeOfNull,
    Region,
    Unload,

    Options,
    /// A function that a plain `malloc`, `realloc` or `free` cannot stand in for.
    NamedFunction,
    Alignment,
    Realloc,
    /// A `calloc` of several elements.
    Product,
    ZeroSize,
    ThreadExit,
    IdleTime,
    Fork,
    SmallSizes,
    /// A size within an eighth of this one.
    Size(u64),
}

use Ingredient::*;

impl Ingredient {
    /// All but [`Size`].
    pub const GENERAL: [Self; 19] = [
        Race,
        Fault(None),
        Fault(Some("munmap")),
        Fault(Some("madvise")),
        Fault(Some("mprotect")),
        HugeSize,
        FreeOfNull,
        Region,
        Unload,
        Options,
        NamedFunction,
        Alignment,
        Realloc,
        Product,
        ZeroSize,
        ThreadExit,
        IdleTime,
        Fork,
        SmallSizes,
    ];

    /// Whether it has to be part of the cause. The others may also just arrange the heap, or bring its damage to light.
    pub fn is_decisive(self) -> bool {
        self <= Unload
    }

    pub fn is_in(self, trace: &Trace) -> bool {
        self.taken_from(trace).is_some()
    }

    /// The nearest valid trace that does without it, or `None` if this one does.
    pub fn taken_from(self, trace: &Trace) -> Option<Trace> {
        let mut other = trace.clone();
        let mut replace = |new: &dyn Fn(Op) -> Option<Op>| {
            other.events.retain_mut(|event| new(event.op).map(|op| event.op = op).is_some());
        };
        let has_verb = |op: Op, wanted: Verb| matches!(op, Op::Call(Call { verb, .. }) if verb == wanted);
        match self {
            Race if is_racy(trace) || is_preempted(trace) => other = serial(trace),
            Race => {}
            Fault(_) => replace(&|op| Some(if fault_of(op) == Some(self) { Op::Barrier } else { op })),
            HugeSize => replace(&|op| (op.size() < Some(HUGE_BYTES)).then_some(op)),
            FreeOfNull => {
                replace(&|op| (op != Op::Free { object: None } && !has_verb(op, Verb::FreeNull)).then_some(op))
            }
            Region => replace(&|op| (!has_verb(op, Verb::Extend)).then_some(op)),
            Unload => replace(&|op| (op != Op::Unload).then_some(op)),
            Options => other.header.env.clear(),
            NamedFunction => replace(&|op| match op {
                Op::Call(call) if !call.verb.gives_memory() && call.verb != Verb::FreeNull => unnamed(call),
                _ => Some(op),
            }),
            Alignment => replace(&|op| match op {
                _ if op.align() <= Some(16) => Some(op),
                Op::Call(call) => Some(Op::Call(call.aligned_to(16))),
                Op::Alloc { object, size, via, failed, .. } => Some(Op::Alloc { object, size, align: 16, via, failed }),
                _ => Some(op),
            }),
            Realloc => other.events = without_reallocs(trace),
            Product => replace(&|op| match op {
                Op::Calloc { object, count: 2.., failed, .. } => {
                    Some(Op::Calloc { object, count: 1, size: op.size()?, failed })
                }
                _ => Some(op),
            }),
            ZeroSize => resize(&mut other, |size| size.max(1)),
            // An exit empties the thread's cache, and time lets memory go back. So does `maintain`.
            ThreadExit => {
                replace(&|op| Some(if matches!(op, Op::Detach | Op::Destructor { .. }) { Op::Maintain } else { op }))
            }
            IdleTime => replace(&|op| Some(if matches!(op, Op::Idle { .. }) { Op::Maintain } else { op })),
            Fork => replace(&|op| (op != Op::Fork).then_some(op)),
            SmallSizes => resize(&mut other, |size| if size <= SMALL_BYTES { 2 * LARGE_BYTES } else { size }),
            Size(near) => {
                resize(&mut other, |size| if size.abs_diff(near) <= near / 8 { near + near / 8 + 16 } else { size });
            }
        }
        (other != *trace).then(|| {
            other.repair();
            other
        })
    }
}

fn fault_of(op: Op) -> Option<Ingredient> {
    let site = match op {
        Op::Fault { site: Site::Munmap, .. } => Some("munmap"),
        Op::Fault { site: Site::Madvise, .. } => Some("madvise"),
        Op::Fault { site: Site::Mprotect, .. } => Some("mprotect"),
        _ => None,
    };
    op.injects().then_some(Fault(site))
}

/// Each `realloc` becomes the allocation of a new object and the free of the old one.
fn without_reallocs(trace: &Trace) -> Vec<Event> {
    let mut unused = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0);
    let (mut renamed, mut events) = (foldhash::HashMap::default(), Vec::new());
    for mut event in trace.events.iter().copied() {
        let (op, own) = (event.op, event.op.object());
        if op.creates() {
            renamed.remove(&own);
        }
        event.op.object_mut().into_iter().for_each(|object| *object = *renamed.get(&own).unwrap_or(object));
        if let (Some(size), Some(old), false) = (op.size(), event.op.object(), op.creates()) {
            unused = unused.wrapping_add(1);
            let (align, failed) = (op.align().unwrap_or(0), op.failed());
            let via = lmatrace::Entry::usual_for(align);
            events.push(Event { op: Op::Alloc { object: unused, size, align, via, failed }, ..event });
            if !failed {
                events.push(Event { op: Op::free(old), after: None, ..event });
                renamed.insert(own, unused);
            }
        } else {
            events.push(event);
        }
    }
    events
}
