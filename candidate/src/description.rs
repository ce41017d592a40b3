//! All of a candidate's functions, which a trace can call by their labels.

use std::sync::Arc;

use lmatrace::{Call, Entry, Label, Verb};
use serde::{Deserialize, Serialize};

use crate::contract::{Contract, ReallocZero};
use crate::function::{Arg, Does, Function, MOST_ARGS, Value};
use crate::interface::{Interface, Request, Role};
use crate::traits::Traits;

/// The size of the region that an allocator gets when a trace does not begin with `init`.
const USUAL_REGION_BYTES: u64 = 64 << 20;

/// It is shared, since a search copies its candidate for each trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<Function>", into = "Vec<Function>")]
pub struct Description(Arc<Vec<Function>>);

impl From<Vec<Function>> for Description {
    fn from(functions: Vec<Function>) -> Self {
        Self(functions.into())
    }
}

impl From<Description> for Vec<Function> {
    fn from(description: Description) -> Self {
        Arc::unwrap_or_clone(description.0)
    }
}

/// What the argument `heap` is in a call that names no heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultHeap {
    /// There is none, and such calls go to functions without that argument.
    Implicit,
    /// What `init` has returned.
    OfInit,
    /// Every function that allocates needs a heap, so the lab makes one for each thread.
    OfThread,
}

impl std::ops::Deref for Description {
    type Target = [Function];

    fn deref(&self) -> &[Function] {
        &self.0
    }
}

impl Description {
    /// A shipped function is left out if the library lacks what it depends on. For a manifest's, that is an error.
    pub(crate) fn new(functions: Vec<Function>) -> Result<Self, String> {
        let mut this = Self::from(functions);
        if this.iter().any(|function| function.binds_blocks) {
            this.edit().iter_mut().filter(|it| it.takes(Value::Heap)).for_each(|function| function.binds_blocks = true);
        }
        // A mark may know its heap. The lab passes that all the same, in a register that the function ignores.
        if this.iter().any(|function| function.does == Does::Mark && function.takes(Value::Heap)) {
            let lacks_it =
                |it: &&mut Function| it.takes(Value::Mark) && !it.takes(Value::Heap) && it.args.len() < MOST_ARGS;
            this.edit().iter_mut().filter(lacks_it).for_each(|rewind| rewind.args.push(Arg::Value(Value::Heap)));
        }
        while let Some((index, cause)) = this.iter().enumerate().find_map(|(at, it)| Some((at, this.lack(it)?))) {
            let function = this.edit().remove(index);
            if function.line.is_some() {
                return Err(function.refusal(cause));
            }
        }
        for index in 0..this.len() {
            let first = this[index].label;
            for number in 2.. {
                if this[..index].iter().all(|earlier| earlier.label != this[index].label) {
                    break;
                }
                this.edit()[index].label = format!("{first}.{number}").parse()?;
            }
        }
        Ok(this)
    }

    fn edit(&mut self) -> &mut Vec<Function> {
        Arc::make_mut(&mut self.0)
    }

    /// What a function needs of the others and does not have.
    fn lack(&self, function: &Function) -> Option<&'static str> {
        let any = |does, value| self.iter().any(|it| it.does == does && it.takes(value));
        let has = |does| self.first(does).is_some();
        let is_fed = |it: &Function| it.does == Does::Alloc && it.gives().contains(function.needs());
        let has_heap = function.takes(Value::Heap);
        let is_partner = |does| self.iter().any(|it| it.does == does && it.takes(Value::Heap) == has_heap);
        Some(match function.does {
            _ if has_heap && !has(Does::HeapNew) && !has(Does::Init) => {
                "takes a heap, but no function does heap_new or init"
            }
            _ if function.takes(Value::Block) && !self.iter().any(is_fed) => "takes blocks that no function makes",
            Does::HeapNew if !any(Does::Alloc, Value::Heap) => "makes heaps, but no function allocates from one",
            Does::HeapDelete | Does::HeapDestroy if !has_heap && has(Does::HeapNew) => "needs the argument \"heap\"",
            Does::ThreadInit | Does::ThreadDone if has_heap && has(Does::HeapNew) => {
                "can take only the heap that init returns"
            }
            Does::Extend if has_heap && has(Does::HeapNew) => "can extend only the heap that init returns",
            Does::Extend if !any(Does::Init, Value::Region) && !any(Does::Extend, Value::Region) => {
                "continues the last region, but no function takes one"
            }
            Does::Mark if !is_partner(Does::Rewind) => "needs a rewind that takes a heap exactly if it does",
            Does::Rewind if !is_partner(Does::Mark) => "needs a mark that takes a heap exactly if it does",
            _ => return None,
        })
    }

    /// Those that `other` has too, for traces that run on both.
    pub fn common_with(mut self, other: Self) -> Self {
        let is_alike = |ours: &Function, theirs: &Function| {
            *ours == Function { name: ours.name.clone(), line: ours.line, confirmed: ours.confirmed, ..theirs.clone() }
        };
        self.edit().retain(|ours| other.iter().any(|theirs| is_alike(ours, theirs)));
        self
    }

    pub fn position(&self, label: Label) -> Option<usize> {
        self.iter().position(|function| function.label == label)
    }

    pub fn labelled(&self, label: Label) -> Option<&Function> {
        self.iter().find(|function| function.label == label)
    }

    pub fn first(&self, does: Does) -> Option<&Function> {
        self.iter().find(|function| function.does == does)
    }

    pub fn default_heap(&self) -> DefaultHeap {
        let allocates_without = self.iter().any(Interface::allocates_without_heap);
        match self.first(Does::HeapNew) {
            Some(_) if !allocates_without => DefaultHeap::OfThread,
            None if self.iter().any(|function| function.takes(Value::Heap)) => DefaultHeap::OfInit,
            _ => DefaultHeap::Implicit,
        }
    }

    /// The first call of a trace that does not begin with `init`, if the allocator needs a region.
    pub fn usual_init(&self) -> Option<Call> {
        let init = self.first(Does::Init).filter(|init| init.takes(Value::Region))?;
        let size = USUAL_REGION_BYTES.clamp(*init.region_sizes().start(), *init.region_sizes().end());
        Some(Call::new(Verb::Init, init.label).of_size(size).aligned_to(init.region_align().max(4096)))
    }

    /// Whether every block must lie in a region of the lab's.
    pub fn keeps_to_regions(&self) -> bool {
        self.first(Does::Init).is_some_and(|init| init.takes(Value::Region) && !init.own_memory)
    }

    /// The function that frees a block which the one that was asked for cannot take.
    pub fn free_for(&self, traits: Traits, has_heap: bool) -> Option<&Function> {
        let fitting = self.iter().filter(|it| it.does == Does::Free && traits.contains(it.needs()));
        fitting.filter(|it| has_heap || !it.takes(Value::Heap)).min_by_key(|it| it.takes(Value::Heap))
    }

    /// The first function that can free such a block of the default heap, and that is told this about it.
    pub fn free_taking(&self, value: Value, traits: Traits) -> Option<&Function> {
        let has_heap = self.default_heap() != DefaultHeap::Implicit;
        let fits = |it: &&Function| traits.contains(it.needs()) && (has_heap || !it.takes(Value::Heap));
        self.iter().filter(|it| it.does == Does::Free && it.takes(value)).find(fits)
    }

    pub fn has_free_without_heap(&self) -> bool {
        self.iter().any(|function| function.does == Does::Free && !function.takes(Value::Heap))
    }

    /// Takes back the promises that these functions cannot keep.
    pub(crate) fn narrow(&self, contract: &mut Contract) {
        let has = |does| self.first(does).is_some();
        contract.remote_free &= !has(Does::HeapNew) || !has(Does::Free) || self.has_free_without_heap();
        contract.reclaims &= self.iter().filter_map(|it| it.does.verb()).any(|it| it == Verb::Free || it.frees_many());
    }

    /// Why its description does not allow a call, if it does not.
    pub fn objection(&self, call: Call) -> Option<&'static str> {
        let Some(function) = self.labelled(call.function) else { return Some("is not described") };
        let does_that = match (call.verb, function.does) {
            (Verb::Alloc, Does::Realloc) | (Verb::FreeNull, Does::Free) => function.takes_null,
            (Verb::Init, _) => self.usual_init().is_some_and(|init| init.function == call.function),
            (verb, does) => does.verb() == Some(verb),
        };
        let needs_heap = function.takes(Value::Heap) && self.default_heap() != DefaultHeap::OfInit;
        let align = call.align().unwrap_or(u64::MAX);
        Some(match call.verb {
            _ if !does_that => "is described as doing something else",
            Verb::HeapNew => return None,
            _ if call.heap != 0 && !function.takes(Value::Heap) => "takes no heap",
            _ if call.heap == 0 && needs_heap => "needs a heap",
            Verb::Init | Verb::Extend if !function.region_sizes().contains(&call.size) => {
                "takes no region of that size"
            }
            Verb::Init | Verb::Extend if align < function.region_align() => "needs a region with a larger alignment",
            Verb::Alloc | Verb::Realloc if call.align().is_some() && !function.takes(Value::Align) => {
                "takes no alignment"
            }
            Verb::Rewind if call.count > 1 && !function.takes(Value::Mark) => "goes back by only one mark",
            _ => return None,
        })
    }
}

impl Function {
    /// The arguments for a call that names it and asks for a block. There are none if the request is out of bounds.
    pub fn request(&self, call: Call, contract: &Contract) -> Option<Request> {
        let mut factors = match self.takes(Value::Count) {
            true => [call.count.into(), call.size],
            false => [1, call.size.checked_mul(call.count.into())?],
        };
        let mut align = match self.takes(Value::Align) {
            true => call.align().unwrap_or_else(|| contract.natural_align(call.bytes())),
            false => self.align.unwrap_or(0),
        };
        let role = match self.via {
            _ if self.does != Does::Alloc => Role::Realloc,
            Some(Entry::PosixMemalign) => {
                align = align.max(8);
                Role::PosixMemalign
            }
            Some(Entry::AlignedAlloc) => {
                factors[1] = factors[1].checked_next_multiple_of(align)?;
                Role::AlignedAlloc
            }
            _ if align != 0 => Role::AlignedAlloc,
            _ if self.zeroes => Role::Calloc,
            _ => Role::Malloc,
        };
        let size = factors[0].saturating_mul(factors[1]);
        let is_in_bounds = (self.min_size.unwrap_or(0)..=self.max_size.unwrap_or(u64::MAX)).contains(&size);
        // Null must mean that the old block is still live.
        let is_ambiguous = size == 0 && call.verb == Verb::Realloc && contract.realloc_zero != ReallocZero::Keeps;
        let is_allowed = is_in_bounds && !is_ambiguous && !(self.throws && call.failed) && contract.admits(size, align);
        is_allowed.then_some(Request { role, size, factors, align, emulates: None })
    }
}
