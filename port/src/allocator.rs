//! An `Allocator` as a table of C functions, to which the lab passes each `Layout` as a size and an alignment.
//!
//! The trait is named only by the macro, so it is that of whichever `allocator-api2` the allocator's own crate uses.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::{NonNull, null_mut};

pub const TABLE: &str = "lma_port_allocator_v1";

type Allocate = unsafe extern "C" fn(usize, usize) -> *mut u8;
type Resize = unsafe extern "C" fn(*mut u8, usize, usize, usize, usize) -> *mut u8;

/// What [`export_allocator!`](crate::export_allocator) defines. The lab describes it in `interfaces/allocator.toml`.
#[repr(C)]
pub struct Table {
    abi_version: u32,
    is_sync: bool,
    new: unsafe extern "C" fn(),
    allocate: Allocate,
    allocate_zeroed: Allocate,
    deallocate: unsafe extern "C" fn(*mut u8, usize, usize),
    grow: Resize,
    grow_zeroed: Resize,
    shrink: Resize,
    grow_or_shrink: unsafe extern "C" fn(*mut u8, usize, usize, usize) -> *mut u8,
}

pub const IS_SYNC_OFFSET: usize = core::mem::offset_of!(Table, is_sync);

/// Exports a value that implements `allocator_api2::alloc::Allocator`, or whose references do.
///
/// The lab makes the value once. It uses threads only if the type is `Sync`.
///
/// ```ignore
/// lma_port::export_allocator!(bumpalo::Bump = bumpalo::Bump::new());
/// ```
#[macro_export]
macro_rules! export_allocator {
    ($type:ty = $value:expr) => {
        const _: () = {
            static mut LMA_VALUE: ::core::mem::MaybeUninit<$type> = ::core::mem::MaybeUninit::uninit();
            struct LmaExported;
            impl $crate::allocator::Exported for LmaExported {
                unsafe fn new() {
                    let value = ::core::mem::MaybeUninit::new($value);
                    // SAFETY: nothing uses it yet.
                    unsafe { (&raw mut LMA_VALUE).write(value) }
                }

                unsafe fn call(call: $crate::allocator::Call) -> Option<::core::ptr::NonNull<[u8]>> {
                    use ::allocator_api2::alloc::Allocator;
                    use $crate::allocator::Call::*;
                    // SAFETY: the value has been made, and the caller keeps to the trait's rules.
                    unsafe {
                        let it = &*(&raw const LMA_VALUE).cast::<$type>();
                        match call {
                            Allocate(layout) => Allocator::allocate(&it, layout).ok(),
                            AllocateZeroed(layout) => Allocator::allocate_zeroed(&it, layout).ok(),
                            Grow(block, old, new) => Allocator::grow(&it, block, old, new).ok(),
                            GrowZeroed(block, old, new) => Allocator::grow_zeroed(&it, block, old, new).ok(),
                            Shrink(block, old, new) => Allocator::shrink(&it, block, old, new).ok(),
                            Deallocate(block, layout) => {
                                Allocator::deallocate(&it, block, layout);
                                None
                            }
                        }
                    }
                }
            }
            #[unsafe(export_name = "lma_port_allocator_v1")]
            static LMA_PORT_ALLOCATOR: $crate::allocator::Table = {
                #[allow(unused_imports, reason = "it is used only for a type that is not Sync")]
                use $crate::allocator::NotSync;
                $crate::allocator::Table::of::<LmaExported>($crate::allocator::Probe::<$type>::IS_SYNC)
            };
        };
    };
}

/// Tells whether a type is `Sync`: its own constant comes before the trait's, where the bound holds.
#[doc(hidden)]
pub struct Probe<T>(PhantomData<T>);

impl<T: Sync> Probe<T> {
    pub const IS_SYNC: bool = true;
}

#[doc(hidden)]
pub trait NotSync {
    const IS_SYNC: bool = false;
}

impl<T> NotSync for Probe<T> {}

#[doc(hidden)]
pub enum Call {
    Allocate(Layout),
    AllocateZeroed(Layout),
    Deallocate(NonNull<u8>, Layout),
    Grow(NonNull<u8>, Layout, Layout),
    GrowZeroed(NonNull<u8>, Layout, Layout),
    Shrink(NonNull<u8>, Layout, Layout),
}

#[doc(hidden)]
pub trait Exported {
    /// # Safety
    /// It is called once, before the other.
    #[expect(clippy::new_ret_no_self, reason = "the value goes into a static")]
    unsafe fn new();
    /// # Safety
    /// As for the trait's method.
    unsafe fn call(call: Call) -> Option<NonNull<[u8]>>;
}

const GROW: u8 = 0;
const GROW_ZEROED: u8 = 1;
const SHRINK: u8 = 2;

impl Table {
    #[doc(hidden)]
    pub const fn of<E: Exported>(is_sync: bool) -> Self {
        Self {
            abi_version: crate::VERSION,
            is_sync,
            new: new::<E>,
            allocate: allocate::<E, false>,
            allocate_zeroed: allocate::<E, true>,
            deallocate: deallocate::<E>,
            grow: resize::<E, GROW>,
            grow_zeroed: resize::<E, GROW_ZEROED>,
            shrink: resize::<E, SHRINK>,
            grow_or_shrink: grow_or_shrink::<E>,
        }
    }
}

/// A block may be longer than was asked for, and all of it is the caller's. Zeroing the rest shows a length that is too
/// large, and leaves `grow_zeroed` nothing but zeros to preserve there.
unsafe fn request<E: Exported>(size: usize, align: usize, call: impl FnOnce(Layout) -> Call) -> *mut u8 {
    // SAFETY: the caller vouches for the call, and the allocator for the length.
    unsafe {
        let Some(block) = Layout::from_size_align(size, align).ok().and_then(|layout| E::call(call(layout))) else {
            return null_mut();
        };
        assert!(block.len() >= size, "a block of {} bytes was returned for {size}", block.len());
        block.cast::<u8>().add(size).write_bytes(0, block.len() - size);
        block.cast().as_ptr()
    }
}

unsafe extern "C" fn new<E: Exported>() {
    // SAFETY: the lab calls it once, first.
    unsafe { E::new() }
}

unsafe extern "C" fn allocate<E: Exported, const ZEROED: bool>(size: usize, align: usize) -> *mut u8 {
    // SAFETY: any layout may be asked for.
    unsafe { request::<E>(size, align, if ZEROED { Call::AllocateZeroed } else { Call::Allocate }) }
}

unsafe extern "C" fn deallocate<E: Exported>(block: *mut u8, size: usize, align: usize) {
    // SAFETY: the caller passes a live block with its layout.
    unsafe { E::call(Call::Deallocate(NonNull::new_unchecked(block), Layout::from_size_align_unchecked(size, align))) };
}

unsafe extern "C" fn resize<E: Exported, const HOW: u8>(
    block: *mut u8,
    old_size: usize,
    old_align: usize,
    size: usize,
    align: usize,
) -> *mut u8 {
    let method = [Call::Grow, Call::GrowZeroed, Call::Shrink][usize::from(HOW)];
    // SAFETY: as in `deallocate`, and the caller keeps to the method's direction.
    unsafe {
        let (block, old) = (NonNull::new_unchecked(block), Layout::from_size_align_unchecked(old_size, old_align));
        request::<E>(size, align, |new| method(block, old, new))
    }
}

unsafe extern "C" fn grow_or_shrink<E: Exported>(
    block: *mut u8,
    old_size: usize,
    align: usize,
    size: usize,
) -> *mut u8 {
    let resize: Resize = if size >= old_size { resize::<E, GROW> } else { resize::<E, SHRINK> };
    // SAFETY: as there.
    unsafe { resize(block, old_size, align, size, align) }
}
