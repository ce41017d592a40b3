//! Steps that name their function: other ways to ask for a block or to free one, heaps, marks, regions and checks.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use foldhash::HashMap;
use lma_candidate::calls::{Reply, Values};
use lma_candidate::{Candidate, DefaultHeap, Does, Role, Takes, Traits, Value};
use lma_oracle::heap::{Block, regions};
use lma_oracle::{Finding, Kind};
use lmatrace::{Call, HeapId, Label, Verb};
use strum::{EnumCount, IntoEnumIterator};

use super::steps::{Interpreter, Named};
use crate::protocol::batch::{Action, Step};
use crate::protocol::message::Report;
use crate::worker;

/// What the checks need of a description for every call, worked out once.
pub struct Described {
    /// By role: what a block needs to be given to its function, and has when that has made or resized it.
    pub needs: [Traits; Role::COUNT],
    pub gives: [Traits; Role::COUNT],
    pub keeps: Traits,
    pub default_heap: DefaultHeap,
    pub has_regions: AtomicBool,
    /// It has no other memory than those.
    is_confined: bool,
    /// A block can be freed without its heap, and so can leave it.
    pub can_leave: bool,
    /// How many marks the default heap has.
    pub depth: AtomicU16,
    /// Blocks and heaps that no function could free, which would look like a leak.
    pub abandoned: AtomicU64,
    /// The index of each function, by the digest of its label.
    indices: OnceLock<HashMap<u64, usize>>,
}

impl Described {
    pub fn new(Candidate { interface, description, .. }: &Candidate) -> Self {
        let (mut needs, mut gives) = ([Traits::all(); Role::COUNT], [Traits::empty(); Role::COUNT]);
        let default_heap = description.default_heap();
        for role in Role::iter() {
            let Some(function) = interface.get(role) else { continue };
            gives[role as usize] = function.gives() - Traits::ZEROED;
            // No block has all traits, so a free that needs the block's own heap is always chosen with care.
            if role != Role::Free || default_heap != DefaultHeap::OfThread {
                needs[role as usize] = function.needs();
            }
        }
        Self {
            needs,
            gives,
            keeps: interface.keeps(),
            default_heap,
            has_regions: description.usual_init().is_some().into(),
            is_confined: description.keeps_to_regions(),
            can_leave: description.has_free_without_heap(),
            depth: AtomicU16::new(0),
            abandoned: AtomicU64::new(0),
            indices: OnceLock::new(),
        }
    }
}

#[derive(Default)]
struct OpenHeap {
    handle: u64,
    marks: Vec<u64>,
}

thread_local! {
    /// The heaps that this thread has made, and the default heap's marks. They are gone by the time of the thread's key
    /// destructors, one of which may be the allocator's and delete them.
    static HEAPS: RefCell<HashMap<HeapId, OpenHeap>> = RefCell::default();
}

fn with_heaps<T>(action: impl FnOnce(&mut HashMap<HeapId, OpenHeap>) -> Option<T>) -> Option<T> {
    // A thread that first came here from a key destructor would register a destructor that never runs, and so leak.
    if worker::destructors::round() > 0 {
        return None;
    }
    HEAPS.try_with(|heaps| action(&mut heaps.borrow_mut())).ok().flatten()
}

fn call_of(step: Step, fields: u64, function: Label) -> Call {
    let mut call = Call::new(Verb::from_repr(step.choice).expect("the compiler has put it there"), function);
    call.failed = step.failed;
    call.of_size(step.size).with_fields(fields).expect("the compiler has put them there")
}

impl<'a> Interpreter<'a> {
    /// Gives the allocator its first region, which only the trace's first step can tell.
    #[cold]
    pub(super) fn start(&self) {
        let (heap, first) = (&self.checker.heap, self.view.steps[0]);
        let is_init = first.action == Action::Call && first.choice == Verb::Init as u8;
        let init = is_init.then(|| call_of(first, self.view.details[0].operands[1], Label::default()));
        if let Err(cause) = self.in_call(|| heap.start(init)) {
            self.check_regions();
            worker::conclude(&Report::Unsupported(cause));
        }
        self.in_call(|| heap.notify(Role::ThreadInit));
    }

    /// The argument `heap` for a block of this heap, or 0 if this thread has none to give.
    pub(super) fn handle(&self, heap: HeapId) -> u64 {
        match heap {
            0 => self.checker.heap.default_heap(),
            _ => with_heaps(|heaps| Some(heaps.get(&heap)?.handle)).unwrap_or(0),
        }
    }

    fn depth_of(&self, heap: HeapId) -> u16 {
        with_heaps(|heaps| Some(heaps.get(&heap)?.marks.len() as u16)).unwrap_or(0)
    }

    #[inline(never)]
    pub(super) fn named(&mut self, step: Step) {
        let description = &self.checker.candidate.description;
        let index = || description.iter().map(|function| function.label.digest()).zip(0..).collect();
        let [digest, fields] = self.detail().operands;
        let function = &description[self.checker.described.indices.get_or_init(index)[&digest]];
        if let Some(cause) = self.checker.heap.obstacle(function) {
            worker::conclude(&Report::Blocked(cause));
        }
        let call = call_of(step, fields, function.label);
        let named =
            Named { function, heap: call.heap, handle: self.handle(call.heap), depth: self.depth_of(call.heap) };
        // A heap is missing if the allocator has refused to make it.
        let lacks_heap = function.takes(Value::Heap) && named.handle == 0;
        let fits = |block: &Block| {
            !lacks_heap && block.traits.contains(function.needs()) && (call.heap == 0 || block.heap == call.heap)
        };
        let request = || function.request(call, &self.checker.candidate.contract);
        let step = Step { size: call.bytes(), ..step };
        let old = call.verb.has_object().then(|| Block::load(self.cell(step))).flatten();
        match call.verb {
            Verb::Alloc => match request().filter(|_| !lacks_heap) {
                Some(request) => self.create_with(step, request, Some(named)),
                None if lacks_heap => self.left_out(step),
                None => {}
            },
            Verb::Realloc => {
                let Some((old, request)) = old.filter(|old| old.traits.contains(function.needs())).zip(request())
                else {
                    return;
                };
                if fits(&old) && function.can_resize(old.size as u64, request.size) {
                    return self.resize_with(step, request, Some(named));
                }
                Block { traits: (old.traits & function.keeps()).at_size(request.size), ..old }.store(self.cell(step));
            }
            Verb::Free => match self.retire(self.cell(step)) {
                Some(block) if fits(&block) => _ = self.call(None, Some(&block), Some(named)),
                block => block.iter().for_each(|block| self.free(Some(block))),
            },
            Verb::UsableSize => old.filter(fits).into_iter().for_each(|block| self.ask_size(named, &block)),
            _ if lacks_heap => {}
            Verb::FreeNull => _ = self.invoke(named, Values { old_size: call.size, old_align: 1, ..Values::default() }),
            Verb::Maintain => _ = self.invoke(named, Values::default()),
            Verb::Check => self.let_it_check(named),
            Verb::Init => self.check_regions(),
            Verb::Extend => self.extend(named, call),
            _ => self.manage_heap(named, call),
        }
    }

    fn invoke(&self, Named { function, handle, .. }: Named<'_>, values: Values) -> Reply {
        // SAFETY: the heap is live, and so is a block or a mark among the values.
        self.in_call(|| unsafe { self.checker.heap.call_described(function, Values { heap: handle, ..values }) })
    }

    /// Frees a block that the function for plain frees may not be able to take.
    #[inline(never)]
    pub(super) fn free_otherwise(&self, block: &Block) {
        let Candidate { description, contract, .. } = &self.checker.candidate;
        let may_be_remote = self.checker.described.default_heap == DefaultHeap::OfThread && contract.remote_free;
        let handle = if block.heap == 0 && may_be_remote { 0 } else { self.handle(block.heap) };
        match description.free_for(block.traits, handle != 0) {
            Some(function) => _ = self.call(None, Some(block), Some(Named { function, heap: 0, handle, depth: 0 })),
            None => _ = self.checker.described.abandoned.fetch_add(1, Relaxed),
        }
    }

    /// Where the zeros must begin once a function that zeroes has resized this block.
    pub(super) fn zeros_start(&self, named: Named<'_>, old: &Block) -> usize {
        if named.function.conditions.contains(&Takes::Zeroed) {
            return old.size;
        }
        // The model may know less than the usable size.
        let usable = self.usable_size(old.address as u64, old.traits, Some(named), true);
        usable.map_or(old.usable, |usable| old.size.max(usable as usize))
    }

    fn ask_size(&self, named: Named<'_>, block: &Block) {
        let usable = self.invoke(named, Values { block: block.address as u64, ..Values::default() }).result;
        if usable < block.size as u64 {
            let expected = format!("a usable size of at least {}", block.size);
            let finding = Finding::new(Kind::UsableSize, None, expected, usable.to_string());
            let assertion = "!is_live({object}) || answer >= size_of_object({object})";
            self.report(Finding { objects: vec![block.object], ..finding.asserting(assertion) });
        }
    }

    fn let_it_check(&self, named: Named<'_>) {
        let (function, result) = (named.function, self.invoke(named, Values::default()).result);
        if function.has_failed(result) {
            let seen = if function.has_failed(0) { "false".into() } else { (result as i32).to_string() };
            let expected = format!("{} finds nothing wrong", function.name);
            self.report(
                Finding::new(Kind::Inconsistent, None, expected, format!("it returned {seen}")).asserting("!answer"),
            );
        }
    }

    #[inline(never)]
    pub(super) fn check_place(&self, block: &Block) {
        let is_confined = self.checker.described.is_confined;
        regions::stray(&self.checker.heap.regions(), block, is_confined).into_iter().for_each(|it| self.report(it));
    }

    pub(super) fn check_regions(&self) {
        regions::overrun(&self.checker.heap.regions()).into_iter().for_each(|finding| self.report(finding));
    }

    fn extend(&self, named: Named<'_>, call: Call) {
        // A region that grows takes its margin in.
        self.check_regions();
        let heap = &self.checker.heap;
        self.checker.described.has_regions.store(true, Relaxed);
        let values =
            if named.function.takes(Value::Region) { heap.add_region(call).map(Some) } else { heap.grow_region(call) };
        match values {
            Ok(values) => values.into_iter().for_each(|values| _ = self.invoke(named, values)),
            Err(cause) => worker::conclude(&Report::Unsupported(format!("a region cannot be mapped: {cause}"))),
        }
        self.check_regions();
    }

    fn manage_heap(&self, named: Named<'_>, Call { verb, heap, count, .. }: Call) {
        let depth = if verb == Verb::Rewind { named.depth.saturating_sub(count.into()) } else { 0 };
        if verb.frees_many() {
            let is_freed = |block: Block| block.heap == heap && (verb != Verb::Rewind || block.depth > depth);
            self.cells.iter().filter(|cell| Block::load(cell).is_some_and(is_freed)).for_each(|it| _ = self.retire(it));
        }
        let mark = with_heaps(|heaps| heaps.get(&heap)?.marks.get(usize::from(depth)).copied());
        let Reply { block, result, .. } = self.invoke(named, Values { block: mark.unwrap_or(0), ..Values::default() });
        if named.function.does == Does::Mark && named.function.has_failed(result) {
            worker::conclude(&Report::Unsupported(format!("{} has reported a failure", named.function.mention())));
        }
        let is_kept = with_heaps(|heaps| {
            match verb {
                Verb::HeapNew => _ = heaps.insert(heap, OpenHeap { handle: block, marks: Vec::new() }),
                Verb::Mark => heaps.entry(heap).or_default().marks.push(block),
                _ if verb.ends_heap() => _ = heaps.remove(&heap),
                _ => heaps.entry(heap).or_default().marks.truncate(depth.into()),
            }
            Some(())
        });
        self.checker.described.abandoned.fetch_add(is_kept.is_none().into(), Relaxed);
        if heap == 0 {
            self.checker.described.depth.store(self.depth_of(0), Relaxed);
        }
    }
}
