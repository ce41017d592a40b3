//! Stops a call, and adds calls of another thread that are likely to use the same data meanwhile.
//!
//! A run in which the calls take turns hides many conflicts: once the first has claimed a page, the second never looks at
//! it. So the second call is made up, and not taken from the trace.

use fastrand::Rng;
use foldhash::HashMap;
use lmatrace::{At, DESTRUCTOR_ROUNDS, Event, Header, Location, ObjectId, Op, ThreadId, Trace};

use super::stops::{most_probes, probe_count, size_at};
use crate::generate::{Live, magnitude, weighted};

const MOST_CALLS: u64 = 12;
/// The blocks of one size mostly lie in pages of so many bytes, and a contest makes at most so many to fill one.
const PAGE_BYTES: u64 = 64 << 10;
const MOST_FILLING: u64 = 70;
/// Of the rest of the trace. Damage mostly shows soon, or not at all.
const LATER_EVENTS: u64 = 120;

#[derive(Clone, Copy, PartialEq)]
enum Deed {
    Allocate,
    Free,
    Exit,
    Maintain,
    /// Has the page that the stopped call is about given up, and used again.
    Recycle,
}

impl Deed {
    fn of(op: Op) -> Self {
        match op {
            Op::Detach => Self::Exit,
            Op::Maintain => Self::Maintain,
            op if op.frees() => Self::Free,
            _ => Self::Allocate,
        }
    }
}

/// Whether any thread may allocate, and free what the contract lets it, at any point of the trace.
pub fn is_possible(trace: &Trace) -> bool {
    trace.ops().all(|op| match op {
        Op::Call(call) => call.heap == 0 && call.verb.has_object(),
        Op::Destructor { round } => round < DESTRUCTOR_ROUNDS,
        Op::Graph(_) => false,
        _ => true,
    })
}

const DEEDS: [(u32, Deed); 5] =
    [(4, Deed::Allocate), (3, Deed::Free), (1, Deed::Exit), (1, Deed::Maintain), (4, Deed::Recycle)];

/// A trace that is being extended around a stopped call, and its state so far.
struct Contest<'a> {
    events: Vec<Event>,
    call: Event,
    /// The call that the rival's are like, and the size that it is about.
    model: Op,
    size: u64,
    has_remote_frees: bool,
    running: Vec<ThreadId>,
    /// Those that `free` may take.
    blocks: Vec<Live>,
    /// The new thread that takes the place of each one that has been made to exit.
    heirs: HashMap<ThreadId, ThreadId>,
    latest_thread: ThreadId,
    latest_object: ObjectId,
    rng: &'a mut Rng,
}

impl<'a> Contest<'a> {
    /// Takes no event yet.
    fn new(trace: &Trace, position: usize, has_remote_frees: bool, rng: &'a mut Rng) -> Option<Self> {
        let (call, size) = (trace.events[position], size_at(trace, position)?);
        let (events, running, blocks, heirs) = Default::default();
        let latest_thread = trace.events.iter().map(|event| event.thread).max()?;
        let latest_object = trace.ops().filter_map(|op| op.object()).max().unwrap_or(0);
        let model = call.op;
        Some(Self {
            events,
            call,
            model,
            size,
            has_remote_frees,
            running,
            blocks,
            heirs,
            latest_thread,
            latest_object,
            rng,
        })
    }

    fn push(&mut self, event @ Event { thread, op, .. }: Event) {
        self.running.retain(|&other| other != thread);
        self.running.extend((op != Op::Detach).then_some(thread));
        if let Some(object) = op.object().filter(|_| op.is_call()) {
            self.blocks.retain(|block| block.object != object);
            let size = op.size().filter(|_| !matches!(op, Op::Call(_)) && !op.failed());
            self.blocks.extend(size.map(|size| Live { object, size, owner: thread }));
        }
        self.events.push(event);
    }

    fn new_thread(&mut self) -> ThreadId {
        self.latest_thread += 1;
        self.latest_thread
    }

    fn heir(&self, thread: ThreadId) -> ThreadId {
        self.heirs.get(&thread).map_or(thread, |&heir| self.heir(heir))
    }

    fn request(&mut self) -> Op {
        let mut op = if self.model.creates() && !self.model.failed() { self.model } else { Op::malloc(0, self.size) };
        self.latest_object += 1;
        *op.object_mut().expect("it creates one") = self.latest_object;
        op
    }

    fn allocate(&mut self, threads: impl Iterator<Item = ThreadId>) {
        for thread in threads.take(most_probes(self.size)) {
            let request = self.request();
            self.push(Event::new(thread, request));
        }
    }

    /// Memory that has gone back to the shared heap is reused for other sizes too.
    fn allocate_other_size(&mut self, thread: ThreadId) {
        let size = match self.rng.u8(..3) {
            0 => magnitude(self.rng.f64().sqrt(), self.size),
            _ => self.rng.u64(self.size / 2..=self.size),
        };
        for _ in 0..self.rng.u8(1..=2) {
            self.latest_object += 1;
            self.push(Event::new(thread, Op::malloc(self.latest_object, size)));
        }
    }

    fn may_free(&self, thread: ThreadId, block: &Live) -> bool {
        self.has_remote_frees || block.owner == thread
    }

    fn free_neighbours(&mut self, thread: ThreadId, count: usize) {
        let (own, mut blocks) = (self.call.op.object(), self.blocks.clone());
        blocks.retain(|block| Some(block.object) != own && self.may_free(thread, block));
        // Blocks of one size that were allocated at about the same time share a page.
        let distance = |block: &Live| self.model.object().map_or(0, |near| near.abs_diff(block.object));
        blocks.sort_by_cached_key(|block| (block.size != self.size, distance(block) * self.rng.u64(1..4)));
        blocks.iter().take(count).for_each(|block| self.push(Event::new(thread, Op::free(block.object))));
    }

    fn act(&mut self, thread: ThreadId, deed: Deed, is_first: bool) {
        let count = magnitude(self.rng.f64().powi(if is_first { 2 } else { 1 }), MOST_CALLS) as usize;
        match deed {
            Deed::Recycle => self.recycle(thread),
            Deed::Allocate if self.rng.u8(..if is_first { 6 } else { 3 }) == 0 => self.allocate_other_size(thread),
            Deed::Allocate => self.allocate(std::iter::repeat_n(thread, count)),
            Deed::Free => self.free_neighbours(thread, count),
            Deed::Exit if thread != self.events[0].thread => {
                self.allocate((!self.running.contains(&thread)).then_some(thread).into_iter());
                self.push(Event::new(thread, Op::Detach));
                self.retire(thread);
            }
            Deed::Exit | Deed::Maintain => self.push(Event::new(thread, Op::Maintain)),
        }
    }

    fn recycle(&mut self, thread: ThreadId) {
        // An allocator keeps the page that it is allocating from.
        let filling = (PAGE_BYTES / self.size.max(1) + 2).min(MOST_FILLING) as usize;
        self.rng.bool().then(|| self.allocate(std::iter::repeat_n(thread, filling)));
        self.free_neighbours(thread, 3 * MOST_FILLING as usize);
        self.rng.bool().then(|| self.act(thread, Deed::Maintain, false));
        match self.rng.bool() {
            true => self.allocate(std::iter::repeat_n(thread, 2 * filling)),
            false => self.allocate_other_size(thread),
        }
        self.rng.bool().then(|| self.act(thread, Deed::Exit, false));
    }

    fn retire(&mut self, thread: ThreadId) {
        let heir = self.new_thread();
        self.heirs.insert(thread, heir);
    }

    /// `owner` is that of the block that the stopped call is about.
    fn choose_rival(&mut self, deed: Deed, owner: Option<ThreadId>) -> ThreadId {
        let may_act =
            |&thread: &ThreadId| thread != self.call.thread && (deed != Deed::Exit || thread != self.events[0].thread);
        let others: Vec<_> = self.running.iter().copied().filter(may_act).collect();
        let owner = owner.filter(|owner| others.contains(owner) && self.rng.bool());
        let chosen = owner.or(self.rng.choice(others).filter(|_| deed == Deed::Exit || self.rng.u8(..4) > 0));
        chosen.unwrap_or_else(|| self.new_thread())
    }

    /// Damage to what an allocator knows of a block shows when that is freed, most of all by a thread with nothing cached.
    fn free_some(&mut self, threads: &[ThreadId]) {
        let (mut thread, odds, is_mixed) =
            (threads[self.rng.usize(..threads.len())], self.rng.u8(1..=3), self.rng.u8(..3) > 0);
        for block in self.blocks.clone().into_iter().rev().take(LATER_EVENTS as usize) {
            // A page then gets frees both from its owner and from others.
            if is_mixed && self.rng.bool() {
                thread = threads[self.rng.usize(..threads.len())];
            }
            if self.may_free(thread, &block) && self.rng.u8(..odds) == 0 {
                self.push(Event::new(thread, Op::free(block.object)));
            }
        }
    }

    /// An exit goes through all that a thread has, such as its queue of remote frees. New threads take over what is left.
    fn exit_all(&mut self) {
        let mut threads = self.running.clone();
        self.rng.shuffle(&mut threads);
        threads.extend([self.new_thread(), self.new_thread()]);
        threads.into_iter().for_each(|thread| self.act(thread, Deed::Exit, false));
    }

    /// What the stopped call has in hand may have to be given up, and then be used again.
    fn act_further(&mut self, rival: ThreadId, count: u8) {
        for _ in 0..count {
            let deed = weighted(self.rng.u8(..), &DEEDS);
            let thread = if self.rng.u8(..4) == 0 { self.choose_rival(deed, None) } else { self.heir(rival) };
            self.act(thread, deed, false);
        }
    }

    /// Adds calls that make damage show, after the stopped one has gone on. They may be the `rest` of its trace.
    fn conclude(mut self, header: &Header, rival: ThreadId, rest: &[Event]) -> Trace {
        (self.call.op == Op::Detach).then(|| self.retire(self.call.thread));
        // What the call has left behind may do harm only once its page has had another use.
        let count = self.rng.u8(..6).saturating_sub(3);
        self.act_further(rival, count);
        // These make a damaged free list hand out a bad block. New threads take over what the exited ones have left.
        let threads = [self.heir(self.call.thread), self.heir(rival), self.new_thread()];
        let probing = threads.into_iter().take(if self.heirs.is_empty() { 2 } else { 3 }).cycle();
        let leaves_blocks = !self.heirs.is_empty() && !self.has_remote_frees;
        let count = probe_count(self.size, self.rng);
        let frees = rest.is_empty() || leaves_blocks || self.rng.bool();
        if !frees || self.rng.bool() {
            self.allocate(probing.clone().take(count));
        }
        if frees {
            for _ in 0..self.rng.u8(1..=3) {
                self.free_some(&threads);
                self.allocate(probing.clone().take(count.clamp(16, 48)));
            }
            self.rng.bool().then(|| self.exit_all());
        } else {
            for &event in rest.iter().take(magnitude(self.rng.f64().sqrt(), LATER_EVENTS) as usize) {
                self.events.push(Event { thread: self.heir(event.thread), ..event });
            }
        }
        let mut contested = Trace { header: header.clone(), events: self.events };
        contested.repair();
        contested
    }
}

/// The call at `position` stops at `here`. A rival that does the same may stop too, at `further` on that call's path, so
/// that both are inside the same stretch of code. With the position of a `model`, the rival does as that call did.
pub fn with_rival(
    trace: &Trace,
    position: usize,
    [here, further]: [Location; 2],
    model: Option<usize>,
    has_remote_frees: bool,
    rng: &mut Rng,
) -> Option<Trace> {
    let mut contest = Contest::new(trace, position, has_remote_frees, rng)?;
    let (call, stop) = (contest.call, |thread, at| Event::new(thread, Op::Preempt { at: At::Location(at), events: 0 }));
    trace.events[..position].iter().for_each(|&event| contest.push(event));
    let owner = contest.blocks.iter().find(|block| Some(block.object) == call.op.object()).map(|block| block.owner);
    [stop(call.thread, here), call].into_iter().for_each(|event| contest.push(event));

    let own_deed = Deed::of(call.op);
    let (deed, thread) = match model.map(|position| (position, trace.events[position])) {
        Some((position, Event { thread, op, .. })) => {
            (contest.model, contest.size) = (op, size_at(trace, position).unwrap_or(contest.size));
            (
                if contest.rng.u8(..3) == 0 { Deed::Recycle } else { Deed::of(op) },
                Some(thread).filter(|thread| contest.running.contains(thread)),
            )
        }
        None if contest.rng.u8(..5) < 2 => (own_deed, None),
        None => (weighted(contest.rng.u8(..), &DEEDS), None),
    };
    let rival = thread.unwrap_or_else(|| contest.choose_rival(deed, owner));
    contest.act(rival, deed, true);
    let last = contest.events.len() - 1;
    let stops_too = deed == own_deed && last > position + 1 && contest.rng.bool();
    if stops_too {
        contest.events.insert(last, stop(rival, further));
    } else {
        let count = contest.rng.u8(..5).saturating_sub(1);
        contest.act_further(rival, count);
    }
    contest.events.push(Event::new(call.thread, Op::Resume));
    contest.events.extend(stops_too.then_some(Event::new(rival, Op::Resume)));
    Some(contest.conclude(&trace.header, rival, &trace.events[position + 1..]))
}

/// The positions of the stopped call and of its `resume`, in a trace from [`with_rival`] that stops no other.
pub fn pause(trace: &Trace) -> Option<[usize; 2]> {
    let mut stops = trace.ops().zip(1..).filter(|(op, _)| matches!(op, Op::Preempt { .. }));
    let call = stops.next().filter(|_| stops.next().is_none())?.1;
    Some([call, trace.ops().position(|op| op == Op::Resume)?])
}

/// The same contest, in which the rival may do more, with other calls after it.
pub fn extended(trace: &Trace, has_remote_frees: bool, rng: &mut Rng) -> Option<Trace> {
    let [call, resume] = pause(trace)?;
    let mut contest = Contest::new(trace, call, has_remote_frees, rng)?;
    trace.events[..resume].iter().for_each(|&event| contest.push(event));
    for exit in trace.events[call + 1..resume].iter().filter(|event| event.op == Op::Detach) {
        contest.retire(exit.thread);
    }
    let rival = Some(trace.events[resume - 1].thread).filter(|&thread| thread != contest.call.thread)?;
    let count = contest.rng.u8(..3);
    contest.act_further(rival, count);
    contest.events.push(trace.events[resume]);
    Some(contest.conclude(&trace.header, rival, &[]))
}

#[cfg(test)]
mod tests {
    use lmatrace::Point;

    use super::*;

    #[test]
    fn a_rival_frees_no_block_of_another_thread_unless_it_may() {
        let text = "LMA-TRACE/1; concurrency controlled; attach; t1 alloc o1 size=64; t2 alloc o2 size=64; \
            t1 alloc o3 size=64; t1 free o1; t1 detach; t2 free o2; finish";
        let trace = Trace::from_bytes(text.replace(';', "\n").as_bytes()).unwrap();
        let place = Location { function: Default::default(), line: 1, kind: Point::Atomic, nth: 1 };
        let has_remote_free = |is_allowed| {
            let variant = |seed| {
                with_rival(
                    &trace,
                    1 + seed as usize % 6,
                    [place; 2],
                    (seed % 5 > 1).then_some(seed as usize % 7),
                    is_allowed,
                    &mut Rng::with_seed(seed),
                )
            };
            (0..600).filter_map(variant).any(|variant| {
                assert!(variant.validate().is_ok() && variant.ops().any(|op| op == Op::Resume));
                let owner = |object| variant.events.iter().find(|it| it.op.object() == object).map(|it| it.thread);
                variant.events.iter().any(|event| event.op.frees() && owner(event.op.object()) != Some(event.thread))
            })
        };
        assert_eq!([false, true].map(has_remote_free), [false, true]);
    }
}
