//! A candidate's entry points as a table of C functions, whatever its interface.
//!
//! The timed loop and the adapters, in `c/`, are written in C so that the static binding can build them again on a
//! machine that has no Rust.

pub mod direct;
pub mod driver;
mod empty;
pub mod libmemalloc;
mod library;
mod malloc;
pub mod port;
mod standalone;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use lmatrace::Entry;
use serde::{Deserialize, Serialize};

use crate::candidate::{Api, Candidate};
use crate::message::Report;
use crate::{Finding, Kind, worker};

pub use library::Library;
pub use standalone::one_file;

pub type Address = *mut c_void;

/// Only the first two are required. The others are emulated or left out where they are missing.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Heap {
    pub malloc: unsafe extern "C" fn(usize) -> Address,
    pub free: unsafe extern "C" fn(Address),
    pub calloc: Option<unsafe extern "C" fn(usize, usize) -> Address>,
    pub realloc: Option<unsafe extern "C" fn(Address, usize) -> Address>,
    pub aligned_alloc: Option<unsafe extern "C" fn(usize, usize) -> Address>,
    pub posix_memalign: Option<unsafe extern "C" fn(*mut Address, usize, usize) -> c_int>,
    pub memalign: Option<unsafe extern "C" fn(usize, usize) -> Address>,
    pub usable_size: Option<unsafe extern "C" fn(Address) -> usize>,
    pub free_batch: Option<unsafe extern "C" fn(*const Address, usize)>,
    pub maintain: Option<unsafe extern "C" fn()>,
    pub attach_thread: Option<unsafe extern "C" fn()>,
    pub detach_thread: Option<unsafe extern "C" fn()>,
    /// The timed loop that goes with this table.
    pub drive: driver::Drive,
}

type OnBreach = unsafe extern "C" fn(*const c_char);

/// An adapter calls this, with a string literal, when it sees a wrong status.
unsafe extern "C" fn on_breach(seen: *const c_char) {
    // SAFETY: a literal ends in a null byte.
    let seen = unsafe { CStr::from_ptr(seen) }.to_string_lossy();
    let finding = Finding::new(Kind::WrongStatus, None, "a status that fits the call and its result", seen);
    worker::conclude(&Report::Breach(Box::new(finding)))
}

/// What binding a candidate showed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities {
    /// The symbols in use. Each was confirmed to come from the candidate's own library.
    pub symbols: Vec<String>,
    pub calloc: bool,
    pub realloc: bool,
    pub aligned: bool,
    pub usable_size: bool,
    pub free_batch: bool,
    pub maintain: bool,
    /// None of the above applies then.
    pub is_collector: bool,
}

/// Kinds of request that the lab can serve in a candidate's stead.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demands {
    pub calloc: bool,
    pub realloc: bool,
    pub aligned: bool,
    pub free_batch: bool,
}

impl Capabilities {
    /// All that the lab would emulate for this candidate.
    pub fn emulated(&self) -> Vec<String> {
        self.emulated_for(Demands { calloc: true, realloc: true, aligned: true, free_batch: true })
    }

    pub(crate) fn emulated_for(&self, demands: Demands) -> Vec<String> {
        let labels = [
            (demands.calloc && !self.calloc, "calloc by clearing"),
            (demands.realloc && !self.realloc, "realloc by copying"),
            (demands.aligned && !self.aligned, "alignment by over-allocating"),
            (demands.free_batch && !self.free_batch, "batch free by single frees"),
        ];
        labels.into_iter().filter(|label| label.0 && !self.is_collector).map(|label| label.1.into()).collect()
    }
}

impl Heap {
    /// Loads the candidate into this process, for good.
    pub fn bind(candidate: &Candidate) -> Result<(Self, Capabilities), String> {
        let (mut heap, symbols) = match candidate.api {
            Api::Malloc => malloc::bind(candidate)?,
            Api::Port => port::bind(candidate)?,
            Api::Libmemalloc => libmemalloc::bind(candidate)?,
            Api::Collector | Api::Boehm | Api::Lua => return Err("a collector has no malloc and free".into()),
            Api::Empty => (empty::heap(), Vec::new()),
        };
        if let Some(driver) = &candidate.driver {
            heap = direct::bind(&driver.library, candidate.api, heap)?;
        }
        let capabilities = Capabilities {
            symbols,
            calloc: heap.calloc.is_some(),
            realloc: heap.realloc.is_some(),
            aligned: heap.aligns(),
            usable_size: heap.usable_size.is_some(),
            free_batch: heap.free_batch.is_some(),
            maintain: heap.maintain.is_some(),
            is_collector: false,
        };
        Ok((heap, capabilities))
    }

    fn minimal(malloc: unsafe extern "C" fn(usize) -> Address, free: unsafe extern "C" fn(Address)) -> Self {
        Self {
            malloc,
            free,
            calloc: None,
            realloc: None,
            aligned_alloc: None,
            posix_memalign: None,
            memalign: None,
            usable_size: None,
            free_batch: None,
            maintain: None,
            attach_thread: None,
            detach_thread: None,
            drive: driver::lma_drive,
        }
    }

    pub fn aligns(&self) -> bool {
        self.aligned_alloc.is_some() || self.posix_memalign.is_some() || self.memalign.is_some()
    }

    #[inline]
    pub fn allocate(&self, size: usize) -> Address {
        // SAFETY: any size is a valid request.
        unsafe { (self.malloc)(size) }
    }

    /// Uses the entry point that the trace names if there is one, and else any other. `align` is a power of two.
    pub fn allocate_aligned(&self, size: usize, align: usize, via: Entry) -> Address {
        let returning = if via == Entry::Memalign { self.memalign.or(self.aligned_alloc) } else { self.aligned_alloc };
        // SAFETY: a power of two is a valid alignment, and posix_memalign gets at least that of a pointer.
        unsafe {
            match (self.posix_memalign, returning.or(self.memalign)) {
                (Some(posix_memalign), other) if via == Entry::PosixMemalign || other.is_none() => {
                    let mut address = null_mut();
                    let failure = posix_memalign(&mut address, align.max(size_of::<Address>()), size);
                    if failure == 0 { address } else { null_mut() }
                }
                // C11 leaves aligned_alloc undefined for an alignment that the implementation does not support.
                (_, Some(function)) => function(align.max(size_of::<Address>()), size),
                (_, None) => null_mut(),
            }
        }
    }

    #[inline]
    pub fn allocate_zeroed(&self, count: usize, size: usize) -> Address {
        if let Some(calloc) = self.calloc {
            // SAFETY: any count and size are a valid request.
            return unsafe { calloc(count, size) };
        }
        let Some(total) = count.checked_mul(size) else { return null_mut() };
        let address = self.allocate(total);
        if !address.is_null() {
            // SAFETY: the candidate has just handed out this many bytes.
            unsafe { address.write_bytes(0, total) };
        }
        address
    }

    /// # Safety
    /// `address` is null, or a live block of `old_size` bytes from this heap.
    #[inline]
    pub unsafe fn resize(&self, address: Address, old_size: usize, size: usize) -> Address {
        // SAFETY: the caller vouches for the old block, and the candidate for the new one.
        unsafe {
            if let Some(realloc) = self.realloc {
                return realloc(address, size);
            }
            let moved = self.allocate(size);
            if !moved.is_null() && !address.is_null() {
                moved.copy_from(address, old_size.min(size));
                (self.free)(address);
            }
            moved
        }
    }

    /// # Safety
    /// Each address is a live block from this heap.
    pub unsafe fn release_all(&self, addresses: &[Address]) {
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            match self.free_batch {
                Some(free_batch) => free_batch(addresses.as_ptr(), addresses.len()),
                None => addresses.iter().for_each(|&address| (self.free)(address)),
            }
        }
    }

    /// Calls `maintain`, `attach_thread` or `detach_thread`, if the candidate has it.
    pub fn notify(&self, which: impl Fn(&Self) -> Option<unsafe extern "C" fn()>) {
        if let Some(function) = which(self) {
            // SAFETY: these take no argument and have no precondition.
            unsafe { function() }
        }
    }
}
