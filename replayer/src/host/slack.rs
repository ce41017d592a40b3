//! Lets threads that share no blocks run apart from each other while they are timed.
//!
//! In a real program, the kernel keeps a thread near those that wake it, and much of an allocator's cost is whether the
//! blocks stay in that processor's cache. Threads that all wait for each other are scattered, which hides that.

use foldhash::HashMap;
use lmatrace::ThreadId;

use crate::protocol::batch::{Action, NO_RUN, Run, Step};

/// No thread gets ahead of any other by more requested bytes than this, so that the heap stays near the program's.
const MOST_BYTES_AHEAD: u64 = 64 << 20;

#[derive(Default)]
pub struct Slack {
    /// For each thread, the one that has most lately had to wait for it.
    consumers: HashMap<ThreadId, ThreadId>,
    /// Each thread's latest run among the first `swept`.
    old_runs: HashMap<ThreadId, u32>,
    swept: u32,
    /// For each run, the bytes that the batch asks for up to its end.
    bytes: Vec<u64>,
    /// Every run before this one must be over.
    horizon: u32,
}

impl Slack {
    pub fn begin_batch(&mut self) {
        // Threads come and go, so only those that have just run are remembered.
        self.consumers.retain(|thread, _| self.old_runs.contains_key(thread));
        self.old_runs.clear();
        self.bytes.clear();
        (self.swept, self.horizon) = (0, 0);
    }

    pub fn pass_barrier(&mut self, run: u32) {
        self.horizon = run + 1;
    }

    /// For a run of `thread` that follows `runs`, with an edge from `source`. Gives the index before which all runs must
    /// be over, and its consumer's latest run before the `strict` horizon.
    pub fn admit(
        &mut self,
        runs: &[Run],
        steps: &[Step],
        strict: u32,
        thread: ThreadId,
        source: Option<ThreadId>,
    ) -> (u32, u32) {
        let earlier = self.bytes.last().copied().unwrap_or(0);
        let asks = |step: &&Step| {
            matches!(
                step.action,
                Action::Malloc | Action::Calloc | Action::Realloc | Action::ReallocNull | Action::Aligned
            )
        };
        let sum = |run: &Run| {
            steps[run.start as usize..].iter().filter(asks).fold(earlier, |sum, it| sum.saturating_add(it.size))
        };
        self.bytes.extend(runs.last().map(sum));
        let all = self.bytes.last().copied().unwrap_or(0);
        while self.horizon < strict && all - self.bytes[self.horizon as usize] > MOST_BYTES_AHEAD {
            self.horizon += 1;
        }
        self.old_runs.extend((self.swept..strict).map(|index| (runs[index as usize].thread, index)));
        self.swept = strict;
        self.consumers.extend(source.map(|source| (source, thread)));
        (
            self.horizon,
            self.consumers.get(&thread).and_then(|consumer| self.old_runs.get(consumer)).map_or(NO_RUN, |&run| run),
        )
    }
}
