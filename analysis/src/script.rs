//! Writes the calls of a fixed trace down, and leaves out those that the contract does not admit.

use lma_replayer::Contract;
use lmatrace::{Concurrency, Entry, Event, Header, ObjectId, Op, Origin, ThreadId, Trace};

/// `None` stands for a request that was left out. Whatever is done to it is left out too.
pub type Block = Option<ObjectId>;

pub struct Script<'a> {
    pub contract: &'a Contract,
    /// The thread that makes the next call.
    pub thread: ThreadId,
    /// Always seeded alike, so that a trace is the same in every run.
    pub rng: fastrand::Rng,
    trace: Trace,
    objects: ObjectId,
    threads: ThreadId,
}

impl<'a> Script<'a> {
    pub fn new(contract: &'a Contract) -> Self {
        let trace = Trace::new(Header { concurrency: Concurrency::Serial, ..Header::new(Origin::Generated) });
        let mut script = Self { contract, thread: 0, rng: fastrand::Rng::with_seed(1), trace, objects: 0, threads: 0 };
        script.push(Op::Attach);
        script
    }

    /// Lets the threads run at once, in place of one event at a time.
    pub fn race(&mut self) {
        self.trace.header.concurrency = Concurrency::Jittered;
    }

    pub fn push(&mut self, op: Op) {
        self.trace.events.push(Event::new(self.thread, op));
    }

    /// Starts a thread, which then has the turn.
    pub fn spawn(&mut self) -> ThreadId {
        self.threads += 1;
        self.thread = self.threads;
        self.push(Op::Attach);
        self.thread
    }

    /// Ends the thread that has the turn, and goes back to the main one.
    pub fn exit(&mut self) {
        self.push(Op::Detach);
        self.thread = 0;
    }

    /// Makes the request with a fresh object.
    pub fn request(&mut self, op: Op) -> Block {
        let mut op = self.contract.fit(op)?;
        if let Some(object) = op.object_mut() {
            self.objects += 1;
            *object = self.objects;
        }
        self.push(op);
        op.object()
    }

    pub fn malloc(&mut self, size: u64) -> Block {
        self.request(Op::malloc(0, size))
    }

    pub fn mallocs(&mut self, sizes: impl IntoIterator<Item = u64>) -> Vec<Block> {
        sizes.into_iter().map(|size| self.malloc(size)).collect()
    }

    pub fn calloc(&mut self, count: u64, size: u64) -> Block {
        self.request(Op::Calloc { object: 0, count, size, failed: false })
    }

    pub fn aligned(&mut self, size: u64, align: u64, via: Entry) -> Block {
        self.request(Op::Alloc { object: 0, size, align, via, failed: false })
    }

    pub fn realloc_null(&mut self, size: u64) -> Block {
        self.request(Op::Realloc { object: 0, size, from_null: true, failed: false })
    }

    /// Does something to a block, such as resizing or checking it.
    pub fn apply(&mut self, block: Block, op: impl FnOnce(ObjectId) -> Op) {
        if let Some(op) = block.map(op).and_then(|op| self.contract.fit(op)) {
            self.push(op);
        }
    }

    pub fn realloc(&mut self, block: Block, size: u64) {
        self.apply(block, |object| Op::realloc(object, size));
    }

    pub fn free(&mut self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.apply(block, Op::free));
    }

    pub fn free_batch(&mut self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.apply(block, |object| Op::FreeBatch { object }));
    }

    /// A size from 1 to `most`, where each doubling is as likely as the next.
    pub fn size_up_to(&mut self, most: u64) -> u64 {
        let bits = self.rng.u32(3..=most.ilog2());
        self.rng.u64(1..=1 << bits)
    }

    /// Marks a round that frees all that it creates. The replay repeats it for as long as the heap grows.
    pub fn steady_cycle(&mut self, round: impl FnOnce(&mut Self)) {
        self.push(Op::Snapshot);
        round(self);
        self.thread = 0;
        self.push(Op::Snapshot);
    }

    /// Adds the edges between threads.
    pub fn finish(mut self) -> Trace {
        let written = self.trace.events.len();
        self.trace.repair();
        assert_eq!(self.trace.events.len(), written, "a script uses a block or a thread that is gone");
        self.trace
    }
}
