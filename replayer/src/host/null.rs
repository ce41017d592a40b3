//! Runs the experiments that tell whether a null had a cause.

use lma_oracle::null::{self, LATER_EVENTS, MOST_EVENTS};
use lmatrace::{Checked, Concurrency, Header, Trace};

use crate::{Finding, Observed, Options, Status};

/// An experiment frees nothing, so on an allocator that touches what it hands out it could take all memory.
const MOST_MEMORY: u64 = 1 << 30;

/// `number` is the event that was refused, among the `events` of a trace with this header. `observe` replays a trace.
pub fn judge(
    number: u64,
    header: &Header,
    events: impl Iterator<Item = Checked>,
    options: &Options,
    observe: impl Fn(&Trace, &Options) -> Option<Observed>,
) -> Option<Finding> {
    let last = (number <= MOST_EVENTS).then_some(number + LATER_EVENTS)?;
    let mut events: Vec<_> = events.take_while(|checked| checked.number <= last).collect();
    let refused = *events.get(number as usize - 1)?;
    events.retain(|Checked { event, .. }| event.process == refused.event.process && !event.op.is_process_wide());
    if header.concurrency == Concurrency::Serial || events.iter().all(|it| it.event.thread == refused.event.thread) {
        events.retain(|checked| checked.number <= number);
    }
    let options = Options { whole: 0, exploration: None, memory: options.memory.min(MOST_MEMORY), ..options.clone() };
    null::judge(&refused, &events, |mut trace| {
        trace.header.env.clone_from(&header.env);
        let run = observe(&trace, &options).filter(|run| run.verdict.status == Status::Pass)?;
        Some(run.observations.iter().take(trace.events.len()).map(|call| call.address != 0).collect())
    })
}
