//! The table of a garbage collector. `include/lma_port.h` documents each item.

use core::ffi::{c_char, c_int, c_void};
use core::ptr::NonNull;

pub const TABLE: &str = "lma_port_collector_v1";
pub const RUNTIME_TABLE: &str = "lma_port_runtime_v1";

pub const INCREMENTAL: u32 = 1 << 0;
pub const GENERATIONAL: u32 = 1 << 1;
pub const WEAK_SLOTS: u32 = 1 << 2;
pub const EPHEMERONS: u32 = 1 << 3;
pub const WEAK_MODES: u32 = 1 << 4;
pub const FINALIZERS: u32 = 1 << 5;
pub const CLASSES: u32 = 1 << 6;
pub const BULK_COPY: u32 = 1 << 7;
pub const PINS: u32 = 1 << 8;
pub const HANDLES: u32 = 1 << 9;
pub const RAW_DATA: u32 = 1 << 10;
pub const THREADS: u32 = 1 << 11;
pub const PRESSURE: u32 = 1 << 12;
pub const WAYS: u32 = 1 << 13;
pub const TUNING: u32 = 1 << 14;
pub const COUNTED: u32 = 1 << 15;
pub const CONCURRENT: u32 = 1 << 16;
pub const OVERLAPPING: u32 = 1 << 17;

pub const START: c_int = 0;
pub const MARK: c_int = 1;
pub const FINISH: c_int = 2;
pub const MINOR: c_int = 3;
pub const FULL: c_int = 4;

pub const STRONG: u8 = 0;
pub const WEAK: u8 = 1;
pub const EPHEMERON: u8 = 2;

pub const CLASS: u16 = u16::MAX;
pub const NO_ROOT: u32 = u32::MAX;

/// Valid until the next `allocate` or `collect`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Ref(pub NonNull<c_void>);

// SAFETY: it is only ever passed back to the collector, whose capabilities say which calls may overlap.
unsafe impl Send for Ref {}

#[repr(C)]
pub struct Host {
    pub freed: extern "C" fn(u64),
    pub finalized: extern "C" fn(u64),
    pub worked: extern "C" fn(),
}

#[repr(C)]
pub struct Request {
    pub id: u64,
    pub data: *const u8,
    pub size: u32,
    pub root: u32,
    pub slots: u16,
    pub hold: u8,
    pub form: u8,
}

#[repr(C)]
pub struct View {
    pub id: u64,
    pub address: *const c_void,
    pub data: *mut u8,
}

pub type Load = unsafe extern "C" fn(Ref, u16) -> Option<Ref>;
pub type Store = unsafe extern "C" fn(Ref, u16, Option<Ref>) -> c_int;
pub type Switch = unsafe extern "C" fn(Ref, c_int) -> c_int;

#[repr(C)]
pub struct Collector {
    pub abi_version: u32,
    pub capabilities: u32,
    pub cycles: u32,
    pub open: Option<unsafe extern "C" fn(&'static Host) -> c_int>,
    pub allocate: Option<unsafe extern "C" fn(&Request) -> Option<Ref>>,
    pub collect: Option<unsafe extern "C" fn(c_int, u32)>,
    pub get_root: Option<unsafe extern "C" fn(u32) -> Option<Ref>>,
    pub set_root: Option<unsafe extern "C" fn(u32, Option<Ref>)>,
    pub load: Option<Load>,
    pub store: Option<Store>,
    pub view: Option<unsafe extern "C" fn(Ref, &mut View)>,
    pub peek: Option<Load>,
    pub initialise: Option<Store>,
    pub copy: Option<unsafe extern "C" fn(Ref, u16, Ref, u16, u16) -> c_int>,
    pub find: Option<unsafe extern "C" fn(u64) -> Option<Ref>>,
    pub pin: Option<Switch>,
    pub set_weak: Option<Switch>,
    pub set_finalizer: Option<unsafe extern "C" fn(Ref, u32) -> c_int>,
    pub publish: Option<unsafe extern "C" fn(Ref) -> c_int>,
    pub attach: Option<unsafe extern "C" fn()>,
    pub detach: Option<unsafe extern "C" fn()>,
}

impl Collector {
    /// A table without any function, to fill in.
    pub const EMPTY: Self = Self {
        abi_version: crate::VERSION,
        capabilities: 0,
        cycles: 0,
        open: None,
        allocate: None,
        collect: None,
        get_root: None,
        set_root: None,
        load: None,
        store: None,
        view: None,
        peek: None,
        initialise: None,
        copy: None,
        find: None,
        pin: None,
        set_weak: None,
        set_finalizer: None,
        publish: None,
        attach: None,
        detach: None,
    };
}

#[repr(C)]
pub struct RuntimeHost {
    pub may_allocate: extern "C" fn() -> c_int,
    pub failed: unsafe extern "C" fn(*const c_char),
    pub is_checked: c_int,
}

#[repr(C)]
pub struct Runtime {
    pub abi_version: u32,
    pub open: Option<unsafe extern "C" fn(&'static RuntimeHost)>,
    pub set_way: Option<unsafe extern "C" fn(u8)>,
    pub tune: Option<unsafe extern "C" fn(u8, u8)>,
    pub retain: Option<unsafe extern "C" fn(Ref)>,
    pub release: Option<unsafe extern "C" fn(Ref)>,
}

impl Runtime {
    /// A table without any function, to fill in.
    pub const EMPTY: Self =
        Self { abi_version: crate::VERSION, open: None, set_way: None, tune: None, retain: None, release: None };
}
