//! Loads a candidate into this process, and calls it. This is the Rust side of `runtime/calls.c`.

use std::cell::Cell;
use std::ffi::CString;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock, RwLock, RwLockReadGuard};

use lma_sys::{Library, Region};
use lmatrace::{Call, Verb};
use strum::EnumCount;

use crate::candidate::ANCHOR;
use crate::{Api, Arg, Candidate, DefaultHeap, Description, Does, Function, MOST_ARGS, Role, Value, Variant};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Bound {
    address: usize,
    numbers: [usize; MOST_ARGS],
    indices: [u8; MOST_ARGS],
    returns: u8,
    takes_one_value: bool,
}

/// What a call may be given. A function takes those that its description names.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Values {
    /// Of each element of a block, or of a region.
    pub size: u64,
    pub count: u64,
    pub align: u64,
    /// A block, a region or a mark.
    pub block: u64,
    pub old_size: u64,
    pub old_align: u64,
    pub heap: u64,
}

/// Where `runtime/calls.c` has a value.
fn index_of(value: Value) -> u8 {
    match value {
        Value::Size | Value::RegionSize => 1,
        Value::Count => 2,
        Value::Align => 3,
        Value::Block | Value::Region | Value::Mark => 4,
        Value::OldSize => 5,
        Value::OldAlign => 6,
        Value::Heap => 7,
        Value::Out => 8,
    }
}

#[repr(C)]
pub struct Reply {
    /// The new block, however the function gives it, or 0.
    pub block: u64,
    pub result: u64,
    pub out: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub enum TimedAction {
    #[default]
    Skip,
    Release,
    Create,
    Resize,
    ReleaseNull,
    ReleaseBatch,
    Maintain,
}

/// A step of the timed loop. The fields `…_for_null` serve a resize whose object has no block.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TimedStep {
    pub action: TimedAction,
    pub role: u8,
    pub role_for_null: u8,
    /// A role, or 0.
    pub emulates: u8,
    pub cell: u32,
    pub size: u64,
    pub factors: [u64; 2],
    pub align: u64,
    pub align_for_null: u32,
    pub failed: bool,
}

/// A block's address, and its size and alignment. The address is 0 where there is none.
pub type TimedCell = [AtomicU64; 2];

#[repr(C)]
pub struct TimedRun {
    pub steps: *const TimedStep,
    /// Null, or where the time of each call goes.
    pub call_times: *const AtomicU64,
    pub length: usize,
    pub cells: *const TimedCell,
    /// Each page of a block up to this size is written to, and only the first page of a larger one. With 0, none is.
    pub fill_limit: u64,
    pub realloc_zero_keeps: bool,
    /// The result: how many requests that succeeded in the trace got null.
    pub refused: u64,
}

type Drive = unsafe extern "C" fn(*const Bound, *mut TimedRun, u64);

unsafe extern "C" {
    fn lma_call(functions: *const Bound, role: u32, given: &Values) -> Reply;
    fn lma_drive(functions: *const Bound, run: *mut TimedRun, heap: u64);
}

/// A candidate's functions, and what the lab holds in order to call them.
pub struct Heap {
    /// By [`Role`].
    functions: [Bound; Role::COUNT],
    /// In the order of the description. Each is bound when it is first needed, since a trace calls few of them.
    described: OnceLock<Vec<OnceLock<Result<Bound, String>>>>,
    symbols: Mutex<Symbols>,
    drive: Drive,
    description: Description,
    default_heap: DefaultHeap,
    /// What `init` has returned, once it has been called, or why the allocator cannot be used.
    initial_heap: OnceLock<Result<u64, String>>,
    regions: RwLock<Vec<Region>>,
}

thread_local! {
    /// The heap that the lab has made for this thread, under [`DefaultHeap::OfThread`]. With the box it has a destructor,
    /// and so is gone by the time of the thread's key destructors, one of which may delete the heap.
    static OWN_HEAP: Box<Cell<u64>> = Box::default();
}

/// Every function of the `empty` candidate. Its blocks must not be touched.
extern "C" fn nothing() -> usize {
    1
}

impl Candidate {
    /// Opens its library for good, after the runtime that it needs.
    pub fn open(&self) -> Result<Library, String> {
        self.coverage_runtime.iter().try_for_each(|runtime| Library::open(runtime, libc::RTLD_GLOBAL).map(drop))?;
        // Without RTLD_DEEPBIND, which the sanitizers refuse, its calloc would call glibc's malloc and not its own.
        Library::open(
            &self.library,
            if matches!(self.built_as, Variant::Sanitized(_)) { 0 } else { libc::RTLD_DEEPBIND },
        )
    }
}

/// Where a candidate's symbols are.
enum Symbols {
    Library(Library),
    /// Each of them is at this address.
    At(usize),
}

impl Symbols {
    fn address(&mut self, name: &str, slot: Option<usize>) -> Result<usize, String> {
        let symbol: usize = match self {
            // SAFETY: an address has the size of a pointer.
            Self::Library(library) => unsafe { library.required(name)? },
            Self::At(address) => *address,
        };
        let table = std::ptr::with_exposed_provenance::<usize>(symbol);
        // SAFETY: the description says that the symbol is a table. Those of the port start with their version.
        match slot.map(|slot| unsafe { (*table as u32, *table.add(slot)) }) {
            Some((lma_port::VERSION, word)) => Ok(word),
            Some(_) => Err(format!("{name} must have abi_version {}", lma_port::VERSION)),
            None => Ok(symbol),
        }
    }

    fn bind(&mut self, Function { name, slot, args, returns, .. }: &Function) -> Result<Bound, String> {
        let address = Some(self.address(name, *slot)?).filter(|&it| it != 0);
        let mut bound = Bound {
            address: address.ok_or_else(|| format!("{name} has a null function"))?,
            returns: returns.map_or(0, |returns| returns as u8),
            takes_one_value: matches!(args[..], [Arg::Value(Value::Size | Value::Block)]),
            ..Bound::default()
        };
        for (position, arg) in args.iter().enumerate() {
            (bound.indices[position], bound.numbers[position]) = match arg {
                Arg::Value(value) => (index_of(*value), 0),
                Arg::Number(number) => (0, *number as usize),
                Arg::Log { plus, .. } => (0, *plus as usize),
                Arg::Text { text } => {
                    (0, CString::new(&text[..]).map_err(|cause| cause.to_string())?.into_raw() as usize)
                }
                Arg::Word { table, slot } => (0, self.address(table, Some(*slot))?),
            };
        }
        Ok(bound)
    }
}

impl Heap {
    /// `library` is the candidate's, if it has one.
    pub fn bind(candidate: &Candidate, library: Option<&mut Library>) -> Result<Self, String> {
        let mut symbols = match &library {
            Some(library) => Symbols::Library(Library::clone(library)),
            None if candidate.api == Api::Empty => Symbols::At(nothing as *const () as usize),
            None => Symbols::At((&raw const ANCHOR).addr().wrapping_add(candidate.linked.ok_or("it has no library")?)),
        };
        let Candidate { interface, description, .. } = candidate;
        let mut functions = <[Bound; Role::COUNT]>::default();
        // An allocator that cannot free one block is left with it.
        functions[Role::Free as usize].address = nothing as *const () as usize;
        for (role, function) in interface.functions() {
            functions[role as usize] = symbols.bind(function)?;
        }
        if let (Some(library), Symbols::Library(own)) = (library, &mut symbols) {
            library.used = std::mem::take(&mut own.used);
        }
        let mut heap = Self {
            functions,
            described: OnceLock::new(),
            symbols: Mutex::new(symbols),
            drive: lma_drive,
            default_heap: description.default_heap(),
            description: description.clone(),
            initial_heap: OnceLock::new(),
            regions: RwLock::default(),
        };
        if let Some(driver) = &candidate.driver {
            let mut driver = Library::open(&driver.library, libc::RTLD_DEEPBIND)?;
            // SAFETY: these are their types in the static binding's source.
            unsafe {
                if driver.required::<unsafe extern "C" fn() -> usize>("lma_static_malloc")?()
                    != heap.functions[0].address
                {
                    return Err("the static binding was linked to another library's malloc".into());
                }
                heap.drive = driver.required("lma_drive")?;
            }
        }
        if description.usual_init().is_none() {
            heap.start(None)?;
        }
        Ok(heap)
    }

    /// Calls `init` unless that has been done. One that needs a region gets that of `init`, or else the usual one.
    pub fn start(&self, init: Option<Call>) -> Result<(), String> {
        let call = || {
            let values = match init.or(self.description.usual_init()) {
                Some(init) => self.add_region(init).map_err(|cause| format!("no region for it: {cause}"))?,
                None => Values::default(),
            };
            if self.functions[Role::Init as usize].address == 0 {
                return Ok(0);
            }
            // SAFETY: it is there, and takes no block.
            let Reply { block, result, .. } = unsafe { self.call(Role::Init, values) };
            let has_no_heap = block == 0 && self.default_heap == DefaultHeap::OfInit;
            match self.description.first(Does::Init).filter(|init| has_no_heap || init.has_failed(result)) {
                Some(init) => Err(format!("{} has reported a failure", init.mention())),
                None => Ok(block),
            }
        };
        self.initial_heap.get_or_init(call).clone().map(drop)
    }

    #[inline]
    pub fn has_started(&self) -> bool {
        self.initial_heap.get().is_some()
    }

    pub fn regions(&self) -> RwLockReadGuard<'_, Vec<Region>> {
        self.regions.read().expect("a panic ends the worker")
    }

    /// Maps the region that a call hands over, and gives the call's arguments.
    pub fn add_region(&self, call: Call) -> io::Result<Values> {
        let region = Region::new(call.size as usize, call.align().unwrap_or(4096) as usize)?;
        let values = Values { block: region.bytes.start as u64, size: call.size, ..Values::default() };
        self.regions.write().expect("a panic ends the worker").push(region);
        Ok(values)
    }

    /// The same for a call that continues the last region. There are none without a region that has room.
    pub fn grow_region(&self, call: Call) -> io::Result<Option<Values>> {
        let mut regions = self.regions.write().expect("a panic ends the worker");
        let has_grown = regions.last_mut().map_or(Ok(false), |region| region.grow(call.size as usize))?;
        Ok(has_grown.then_some(Values { size: call.size, ..Values::default() }))
    }

    /// The argument `heap` for a call of this thread that names no heap, or 0.
    #[inline(always)]
    pub fn default_heap(&self) -> u64 {
        match self.default_heap {
            DefaultHeap::Implicit => 0,
            DefaultHeap::OfInit => self.initial_heap.get().and_then(|it| it.as_ref().ok()).map_or(0, |&heap| heap),
            DefaultHeap::OfThread => OWN_HEAP.try_with(|heap| heap.get()).unwrap_or(0),
        }
    }

    fn bound(&self, function: &Function) -> &Result<Bound, String> {
        let all = self.described.get_or_init(|| vec![OnceLock::new(); self.description.len()]);
        let index = self.description.position(function.label).expect("it is described");
        all[index].get_or_init(|| self.symbols.lock().expect("a panic ends the worker").bind(function))
    }

    /// Why a function of the description cannot be called, if it cannot.
    pub fn obstacle(&self, function: &Function) -> Option<String> {
        self.bound(function).as_ref().err().cloned()
    }

    /// Calls a function of the description. One with an [obstacle](Self::obstacle) only seems to return 0.
    ///
    /// # Safety
    /// As for [`Self::call`], and each heap and mark among the values is live.
    pub unsafe fn call_described(&self, function: &Function, values: Values) -> Reply {
        let Ok(mut bound) = *self.bound(function) else { return Reply { block: 0, result: 0, out: 0 } };
        for (arg, number) in function.args.iter().zip(&mut bound.numbers) {
            if let Arg::Log { log2, .. } = arg {
                *number += if *log2 == Value::Align { values.align } else { values.old_align }.max(1).ilog2() as usize;
            }
        }
        // SAFETY: the caller vouches for it.
        unsafe { lma_call(&bound, 0, &values) }
    }

    /// Calls the first function that does this, on the default heap.
    fn call_first(&self, verb: Verb) -> Option<Reply> {
        let function = self.description.iter().find(|function| function.does.verb() == Some(verb))?;
        // SAFETY: it takes no block, and the heap is this thread's.
        Some(unsafe { self.call_described(function, Values { heap: self.default_heap(), ..Values::default() }) })
    }

    /// # Safety
    /// The candidate has a function for the role, and each block among the values is null or live.
    #[inline(always)]
    pub unsafe fn call(&self, role: Role, values: Values) -> Reply {
        let function = &self.functions[role as usize];
        // SAFETY: the caller vouches for it.
        unsafe {
            // A plain malloc or free is called directly, as in the C code, which keeps its values in registers.
            if function.takes_one_value && function.returns == 0 {
                let result = std::mem::transmute::<usize, extern "C" fn(u64) -> u64>(function.address)(
                    values.size | values.block,
                );
                return Reply { block: result, result, out: u64::MAX };
            }
            lma_call(self.functions.as_ptr(), role as u32, &values)
        }
    }

    /// Calls the function for a role that takes no value, such as `Maintain`, if the candidate has one. A thread's own
    /// heap begins with `ThreadInit` and ends with `ThreadDone`.
    pub fn notify(&self, role: Role) {
        let (is_own, heap) = (self.default_heap == DefaultHeap::OfThread, self.default_heap());
        let set_own = |heap| _ = OWN_HEAP.try_with(|own| own.set(heap));
        if is_own && role == Role::ThreadDone && heap != 0 {
            self.call_first(Verb::HeapDelete);
            set_own(0);
        }
        let Bound { address, indices, .. } = self.functions[role as usize];
        if address != 0 && (heap != 0 || !indices.contains(&index_of(Value::Heap))) {
            // SAFETY: it is there, and takes no block.
            unsafe { self.call(role, Values { heap, ..Values::default() }) };
        }
        if is_own && role == Role::ThreadInit {
            set_own(self.call_first(Verb::HeapNew).map_or(0, |reply| reply.block));
        }
    }

    /// # Safety
    /// The run's pointers are valid for its length and its steps' cells, which no other thread uses meanwhile.
    pub unsafe fn drive(&self, run: &mut TimedRun) {
        // SAFETY: the caller vouches for it.
        unsafe { (self.drive)(self.functions.as_ptr(), run, self.default_heap()) }
    }
}
