//! The port: the interface through which lma-lab reaches an allocator that does not look like `malloc`.
//!
//! `include/lma_port.h` defines it for C. Rust has [`export!`] for a `GlobalAlloc`, [`export_allocator!`] for an
//! `Allocator`, and [`collector`].

#![no_std]

pub mod allocator;
pub mod collector;
pub mod global;
mod recorded;

pub use recorded::Recorded;

use core::ffi::c_int;

pub const C_HEADER: &str = include_str!("../include/lma_port.h");

/// The files of this crate, which the lab builds a user's crate against.
#[doc(hidden)]
pub const CRATE: &[(&str, &str)] = &[
    ("include/lma_port.h", C_HEADER),
    ("src/allocator.rs", include_str!("allocator.rs")),
    ("src/collector.rs", include_str!("collector.rs")),
    ("src/global.rs", include_str!("global.rs")),
    ("src/lib.rs", include_str!("lib.rs")),
    ("src/recorded.rs", include_str!("recorded.rs")),
];

pub const VERSION: u32 = 1;

pub const OK: c_int = 0;
pub const ENOMEM: c_int = 12;
pub const EINVAL: c_int = 22;
pub const EOVERFLOW: c_int = 75;

/// Exports a `static` that implements `GlobalAlloc` from this library or program.
///
/// It defines `LMA_PORT`, with which a test also checks the allocator without a library.
///
/// ```
/// static HEAP: std::alloc::System = std::alloc::System;
/// lma_port::export!(HEAP);
/// ```
#[macro_export]
macro_rules! export {
    ($allocator:path) => {
        #[unsafe(export_name = "lma_port_global_v1")]
        pub static LMA_PORT: $crate::global::Global = {
            struct LmaExported;
            impl $crate::global::Exported for LmaExported {
                fn allocator() -> &'static (impl ::core::alloc::GlobalAlloc + 'static) {
                    &$allocator
                }
            }
            $crate::global::Global::of::<LmaExported>(stringify!($allocator))
        };
    };
}
