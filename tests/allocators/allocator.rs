//! An `Allocator` that is not `Sync`, over the system's. $DEFECT names what is wrong with it.

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator, Global};

struct Counting {
    live: Cell<usize>,
    defect: String,
}

unsafe impl Allocator for &Counting {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        Global.allocate(layout).inspect(|_| self.live.set(self.live.get() + 1))
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        self.live.set(self.live.get().checked_sub(1).unwrap());
        unsafe { Global.deallocate(block, layout) }
    }

    unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        assert!(new.size() >= old.size());
        unsafe { if self.defect == "dirty" { Global.grow(block, old, new) } else { Global.grow_zeroed(block, old, new) } }
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        assert!(new.size() <= old.size());
        if self.defect == "stays" && new.size() > 0 {
            return Ok(NonNull::slice_from_raw_parts(block, new.size()));
        }
        unsafe { Global.shrink(block, old, new) }
    }
}

lma_port::export_allocator!(Counting = Counting { live: Cell::new(0), defect: std::env::var("DEFECT").unwrap_or_default() });
