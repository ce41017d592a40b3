//! One process, checked for hours, whose objects outlive the changes in its workload.

use std::time::Instant;

use fastrand::Rng;
use lma_analysis::units::{bytes, count};
use lma_fuzz::minimum;
use lma_replayer::{Contract, Status, Verdict, growth};
use lmatrace::{Concurrency, Event, Header, Op, Origin, ThreadId, Trace, Validator};

use super::{Runner, Task};
use crate::CaseResult;
use crate::result::{Figures, HeapSize};

const OBJECTS: usize = 4000;
const ROUND_CALLS: usize = 20_000;
/// With fewer, objects do not grow old, and a heap that grows cannot be told from one that levels off.
const LEAST_ROUNDS: u64 = 100;
/// A long soak is paced to this many rounds, which keeps it within the events that a trace may have.
const MOST_ROUNDS: u32 = 400_000;
/// A failure within this many events is reduced. A later one is repeated from its seed.
const REDUCIBLE_EVENTS: u64 = 2_000_000;
const CHARTED_POINTS: usize = 200;

/// Each round has its own sizes and its own level of live objects, and ends with a snapshot.
struct Rounds {
    rng: Rng,
    is_live: Vec<bool>,
    largest: u64,
    /// The latest of the threads that help for one round each, if the contract allows them.
    helper: Option<ThreadId>,
}

impl Rounds {
    fn new(contract: &Contract, seed: u64) -> Self {
        let helper = (contract.threads && contract.remote_free).then_some(0);
        let largest = contract.max_size.unwrap_or(u64::MAX).max(1);
        Self { rng: Rng::with_seed(seed), is_live: vec![false; OBJECTS], largest, helper }
    }

    fn churn(&mut self, thread: ThreadId, calls: usize, events: &mut Vec<Event>) {
        let (most, level) = (self.largest.min(1 << self.rng.u32(5..14)), self.rng.u8(64..));
        // Objects beyond this are left alone, and so grow old.
        let reach = OBJECTS >> self.rng.u32(..3);
        for _ in 0..calls {
            let (index, size, stays) = (self.rng.usize(..reach), self.rng.u64(1..=most), self.rng.u8(..) < level);
            let object = index as u64 + 1;
            let op = match (std::mem::replace(&mut self.is_live[index], stays), stays) {
                (false, false) => continue,
                (false, true) => Op::malloc(object, size),
                (true, true) => Op::realloc(object, size),
                (true, false) => Op::free(object),
            };
            events.push(Event::new(thread, op));
        }
    }
}

impl Iterator for Rounds {
    type Item = Vec<Event>;

    fn next(&mut self) -> Option<Vec<Event>> {
        let mut events = Vec::new();
        self.churn(0, ROUND_CALLS / 4 * 3, &mut events);
        self.helper = self.helper.map(|latest| latest + 1);
        if let Some(helper) = self.helper {
            events.extend([Event::new(0, Op::Barrier), Event::new(helper, Op::Attach)]);
            self.churn(helper, ROUND_CALLS / 4, &mut events);
            events.push(Event::new(helper, Op::Detach));
        }
        events.push(Event::new(0, Op::Snapshot));
        Some(events)
    }
}

impl Runner<'_> {
    pub(super) fn soak(&mut self, task: &Task<'_>) -> anyhow::Result<CaseResult> {
        let contract = self.candidate().contract.clone();
        let header = Header { concurrency: Concurrency::Serial, ..Header::new(Origin::Generated) };
        let is_due = |round: u32| {
            std::thread::sleep(
                (task.start + task.time / MOST_ROUNDS * round).saturating_duration_since(Instant::now()),
            );
            round == 0 || task.has_time() && !(self.is_stopped)()
        };
        let rounds = Rounds::new(&contract, task.case.seed).zip(0..).take_while(|&(_, round)| is_due(round));
        let (mut validator, mut moments) = (Validator::new(&header), Vec::new());
        let events = rounds.flat_map(|(events, _)| events).map(|event| {
            let checked = validator.accept(event)?;
            moments
                .extend((event.op == Op::Snapshot).then(|| (task.start.elapsed().as_secs_f64(), checked.live_bytes)));
            Ok(checked)
        });
        let run = self.replayer.replay_events(&header, events)?;
        let timeline = moments.into_iter().zip(run.heap_sizes);
        let timeline: Vec<_> =
            timeline.map(|((seconds, live_bytes), heap_bytes)| HeapSize { seconds, live_bytes, heap_bytes }).collect();

        let failing_event = run.verdict.finding.as_ref().map(|finding| finding.event.unwrap_or(0));
        let too_few = minimum::shortfall(&[(timeline.len() as u64, LEAST_ROUNDS, "rounds")]);
        let mut result = match (failing_event, unbounded_growth(&timeline, &contract)) {
            (Some(event @ ..=REDUCIBLE_EVENTS), _) => {
                let events = Rounds::new(&contract, task.case.seed).flatten().take(event as usize).collect();
                self.explain(task, &self.replayer.ignoring(&[]), &Trace { header, events }, run.verdict)?
            }
            (None, Some(reason)) => Verdict { status: Status::Fail, reason: Some(reason), ..run.verdict }.into(),
            _ if run.verdict.status == Status::Pass && too_few.is_some() => {
                Verdict { status: Status::Incomplete, reason: too_few, ..run.verdict }.into()
            }
            _ => run.verdict.into(),
        };
        let lasted = std::time::Duration::from_secs(task.start.elapsed().as_secs());
        let calls = count(result.verdict.calls as f64);
        result.detail.get_or_insert(format!("{calls} calls in {}", humantime::format_duration(lasted)));
        let stretches = timeline.chunks(timeline.len().div_ceil(CHARTED_POINTS).max(1));
        let peaks = stretches.filter_map(|stretch| stretch.iter().max_by_key(|size| size.heap_bytes).copied());
        Ok(CaseResult { figures: Some(Figures::Soak(peaks.collect())), ..result })
    }
}

/// A heap that has outgrown what caches and fragmentation explain, and is not slowing down.
fn unbounded_growth(timeline: &[HeapSize], contract: &Contract) -> Option<String> {
    let peak_within = |rounds: usize| timeline[..rounds].iter().map(|size| size.heap_bytes).max();
    let (first, halfway, last) =
        (timeline.first()?.heap_bytes, peak_within(timeline.len() / 2)?, peak_within(timeline.len())?);
    let live = timeline.iter().map(|size| size.live_bytes).max()?;
    let explained = growth::explained_bytes(contract.cache_bytes, live);
    let is_leak =
        growth::looks_unbounded(last - first, explained, (halfway - first).max(1) as f64, (last - halfway) as f64);
    let [grown, live] = [last - first, live].map(|it| bytes(it as f64));
    is_leak.then(|| format!("the heap grew by {grown} with at most {live} live, and was not slowing down"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heap_may_be_large_but_must_level_off() {
        let grows = |mebibytes: fn(u64) -> u64| {
            let size = |round| HeapSize { seconds: 0.0, live_bytes: 1 << 20, heap_bytes: mebibytes(round) << 20 };
            unbounded_growth(&(0..100).map(size).collect::<Vec<_>>(), &Contract::default()).is_some()
        };
        assert!(grows(|round| 2 * round));
        assert!(!grows(|round| round), "a cache may still be filling");
        assert!(!grows(|round| 20 * round.min(40)));
    }
}
