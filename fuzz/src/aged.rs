//! Runs trace after trace on one heap, with the same threads.
//!
//! That saves the page faults and the threads' starts of a fresh heap, and a heap that one trace has filled serves many
//! more. It also reaches states that only a long history does. A failure comes with that whole history.

use fastrand::Rng;
use foldhash::HashMap;
use lma_replayer::{Observed, Ongoing, Options, Replayer, Then};
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Profile, ThreadId, Trace, Verb};

/// Past any of these, the next trace gets a new heap.
const MOST_EVENTS: usize = 200_000;
const MOST_TRACES: u32 = 400;
const MOST_LEFT_BLOCKS: usize = 20_000;
const MOST_LEFT_BYTES: u64 = 256 << 20;

/// Whether the trace means the same after others, and leaves nothing but blocks and threads behind.
pub fn can_continue(trace: &Trace) -> bool {
    let is_plain = |op: Op| match op {
        Op::Call(call) => {
            call.heap == 0
                && (call.verb.has_object() || matches!(call.verb, Verb::FreeNull | Verb::Maintain | Verb::Check))
        }
        Op::Attach | Op::Detach | Op::Checkpoint | Op::Barrier | Op::Maintain => true,
        Op::Idle { .. } | Op::YieldHint { .. } => true,
        _ => op.is_call() || op.object().is_some(),
    };
    let Header { profile, concurrency, .. } = trace.header;
    profile == Profile::Manual && concurrency != Concurrency::Controlled && trace.ops().all(is_plain)
}

/// A block that an earlier trace has left live.
struct Left {
    object: ObjectId,
    size: u64,
    owner: ThreadId,
}

pub struct AgedHeap {
    replay: Ongoing,
    options: Options,
    traces: u32,
    /// The running thread that plays each thread of a trace. The main one is 0 in both.
    threads: HashMap<ThreadId, ThreadId>,
    latest_thread: ThreadId,
    latest_object: ObjectId,
    left: Vec<Left>,
    left_bytes: u64,
}

impl AgedHeap {
    pub fn new(header: &Header, options: Options) -> Self {
        Self {
            replay: Ongoing::new(Header { quota: None, ..header.clone() }),
            options,
            traces: 0,
            threads: HashMap::from_iter([(0, 0)]),
            latest_thread: 0,
            latest_object: 0,
            left: Vec::new(),
            left_bytes: 0,
        }
    }

    pub fn history(&self) -> &Trace {
        &self.replay.trace
    }

    /// Whether it takes another trace.
    pub fn is_open(&self) -> bool {
        self.replay.is_open()
    }

    /// `then` applies unless the heap has had its last trace.
    pub fn observe(
        &mut self,
        replayer: &Replayer,
        trace: &Trace,
        then: Then,
        rng: &mut Rng,
    ) -> Result<Observed, lmatrace::Error> {
        self.replay.trace.events.push(Event::new(0, Op::Barrier));
        if rng.u8(..4) == 0 {
            self.make_holes(replayer.candidate().contract.remote_free, rng);
        }
        self.append(trace);
        self.traces += 1;
        let is_last = self.history().events.len() > MOST_EVENTS
            || self.traces == MOST_TRACES
            || self.left.len() > MOST_LEFT_BLOCKS
            || self.left_bytes > MOST_LEFT_BYTES;
        let run = replayer.observe_more(&mut self.replay, &self.options, if is_last { Then::End } else { then })?;
        // A heap that is full would refuse most of what comes next.
        if self.is_open() && run.verdict.refused > 0 { self.close(replayer, run) } else { Ok(run) }
    }

    /// Checks the blocks that are left, and ends the worker. Gives `latest` unless that shows something.
    pub fn close(&mut self, replayer: &Replayer, latest: Observed) -> Result<Observed, lmatrace::Error> {
        self.replay.trace.events.push(Event::new(0, Op::Barrier));
        let last = replayer.observe_more(&mut self.replay, &self.options, Then::End)?;
        Ok(if last.verdict.finding.is_some() { last } else { latest })
    }

    /// Frees every nth block of a stretch of those that are left.
    fn make_holes(&mut self, has_remote_frees: bool, rng: &mut Rng) {
        let (start, stride, mut index) = (rng.usize(..=self.left.len()) * rng.usize(..2), rng.usize(1..=4), 0);
        let is_chosen = |block: &mut Left| {
            index += 1;
            index % stride == 0 && (has_remote_frees || block.owner == 0)
        };
        for block in self.left.extract_if(start.., is_chosen) {
            self.left_bytes -= block.size;
            self.replay.trace.events.push(Event::new(0, Op::free(block.object)));
        }
        self.replay.trace.events.push(Event::new(0, Op::Barrier));
    }

    fn append(&mut self, trace: &Trace) {
        let (mut live, mut latest) = (Vec::<Option<Left>>::new(), (0, 0));
        let mut exited = HashMap::default();
        for &(mut event) in &trace.events {
            let own = event.thread;
            if event.op == Op::Attach && self.threads.contains_key(&own) {
                continue;
            }
            if latest.0 != own {
                let start = || {
                    self.latest_thread += 1;
                    self.latest_thread
                };
                latest = (own, *self.threads.entry(own).or_insert_with(start));
            }
            event.thread = latest.1;
            event.after = event.after.and_then(|source| self.threads.get(&source).or(exited.get(&source)).copied());
            if event.op == Op::Detach {
                exited.extend(self.threads.remove_entry(&own));
            }
            let (op, size) = (event.op, event.op.size().filter(|_| !event.op.failed()));
            if let Some(object) = event.op.object_mut() {
                // A generator numbers its objects from 1.
                let index = *object as usize;
                *object += self.latest_object;
                live.resize_with(live.len().max(index + 1), || None);
                if size.is_some() || op.frees() {
                    live[index] = size.map(|size| Left { object: *object, size, owner: event.thread });
                }
            }
            self.replay.trace.events.push(event);
        }
        self.latest_object += live.len() as ObjectId;
        self.left_bytes += live.iter().flatten().map(|block| block.size).sum::<u64>();
        self.left.extend(live.into_iter().flatten());
    }
}

#[cfg(test)]
mod tests {
    use lmatrace::Origin;

    use super::*;

    #[test]
    fn traces_that_share_names_make_a_valid_history() {
        let after = |source, event| Event { after: Some(source), ..event };
        let events = vec![
            Event::new(0, Op::Attach),
            Event::new(1, Op::malloc(1, 8)),
            Event::new(2, Op::Attach),
            Event::new(2, Op::malloc(2, 16)),
            Event::new(2, Op::Detach),
            after(2, Event::new(1, Op::free(2))),
        ];
        let trace = Trace { header: Header::new(Origin::Generated), events };
        let (mut heap, rng) = (AgedHeap::new(&trace.header, Options::default()), &mut Rng::with_seed(1));
        for _ in 0..9 {
            heap.replay.trace.events.push(Event::new(0, Op::Barrier));
            heap.append(&trace);
        }
        assert_eq!((heap.left.len(), heap.left_bytes, heap.latest_thread), (9, 72, 10));
        heap.replay.trace.events.push(Event::new(0, Op::Barrier));
        (0..3).for_each(|_| heap.make_holes(true, rng));
        assert!(heap.left.len() < 9 && heap.left_bytes == 8 * heap.left.len() as u64);
        assert_eq!(heap.history().validate().map_err(|cause| cause.to_string()), Ok(()));
    }
}
