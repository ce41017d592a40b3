//! The C entry points of allocators.

use core::ffi::c_int;
use core::ptr;

use crate::calls::{Block, acquire, release, resize};
use crate::entry;
use crate::protocol::{Kind, PAGE};

macro_rules! standard_entry_points {
    (#[$linkage:meta]) => {
        entry_points! { STANDARD, #[$linkage]
            fn malloc(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
            fn calloc(real, count: usize, size: usize) -> Block {
                acquire(Kind::Calloc, [size, count], || real(count, size))
            }
            fn realloc(real, block: Block, size: usize) -> Block { resize(block, size, || real(block, size)) }
            fn free(real, block: Block) { release(block, || real(block)) }
            fn aligned_alloc(real, align: usize, size: usize) -> Block {
                acquire(Kind::AlignedAlloc, [size, align], || real(align, size))
            }
            fn posix_memalign(real, out: *mut Block, align: usize, size: usize) -> c_int {
                let mut error = 0;
                acquire(Kind::PosixMemalign, [size, align], || {
                    error = real(out, align, size);
                    // SAFETY: the real function has just written to it.
                    if error == 0 { unsafe { *out } } else { ptr::null_mut() }
                });
                error
            }
            fn memalign(real, align: usize, size: usize) -> Block {
                acquire(Kind::Memalign, [size, align], || real(align, size))
            }
            fn valloc(real, size: usize) -> Block { acquire(Kind::Memalign, [size, PAGE], || real(size)) }
            fn pvalloc(real, size: usize) -> Block { acquire(Kind::Memalign, [size, PAGE], || real(size)) }
        }
    };
}

standard_entry_points!(#[unsafe(no_mangle)]);

/// For callers that look glibc's functions up in glibc itself, whatever the program's allocator is.
pub mod glibc {
    use super::*;

    standard_entry_points!(#[inline(never)]);
}

entry_points! { ALIASES, #[unsafe(no_mangle)]
    fn reallocarray(real, block: Block, count: usize, size: usize) -> Block {
        if entry::program_has_malloc() {
            return real(block, count, size);
        }
        // glibc's calls realloc, and would count twice. A product that overflows fails here too.
        // SAFETY: the caller vouches for the block.
        unsafe { realloc(block, count.saturating_mul(size)) }
    }
    fn cfree(real, block: Block) { release(block, || real(block)) }
    fn __libc_malloc(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
    fn __libc_calloc(real, count: usize, size: usize) -> Block {
        acquire(Kind::Calloc, [size, count], || real(count, size))
    }
    fn __libc_realloc(real, block: Block, size: usize) -> Block { resize(block, size, || real(block, size)) }
    fn __libc_free(real, block: Block) { release(block, || real(block)) }
    fn __libc_memalign(real, align: usize, size: usize) -> Block {
        acquire(Kind::Memalign, [size, align], || real(align, size))
    }
    fn __libc_valloc(real, size: usize) -> Block { acquire(Kind::Memalign, [size, PAGE], || real(size)) }
    fn __libc_pvalloc(real, size: usize) -> Block { acquire(Kind::Memalign, [size, PAGE], || real(size)) }
}

// These are wrapped only where a loaded library defines them.
entry_points! { EXTENSIONS, #[inline(never)]
    fn free_sized(real, block: Block, size: usize) { release_sized(block, || real(block, size)) }
    fn free_aligned_sized(real, block: Block, align: usize, size: usize) {
        release_sized(block, || real(block, align, size))
    }

    fn mallocx(real, size: usize, flags: c_int) -> Block {
        const LOG_ALIGN_MASK: c_int = 0x3f;
        const ZERO: c_int = 0x40;
        match (flags & LOG_ALIGN_MASK, flags & ZERO) {
            (0, 0) => acquire(Kind::Malloc, [size], || real(size, flags)),
            (0, _) => acquire(Kind::Calloc, [size, 1], || real(size, flags)),
            (log_align, _) => acquire(Kind::Memalign, [size, 1 << log_align], || real(size, flags)),
        }
    }
    fn rallocx(real, block: Block, size: usize, flags: c_int) -> Block {
        resize(block, size, || real(block, size, flags))
    }
    fn xallocx(real, block: Block, size: usize, extra: usize, flags: c_int) -> usize {
        let mut usable = 0;
        resize(block, size, || {
            usable = real(block, size, extra, flags);
            if usable >= size { block } else { ptr::null_mut() }
        });
        usable
    }
    fn dallocx(real, block: Block, flags: c_int) { release(block, || real(block, flags)) }
    fn sdallocx(real, block: Block, size: usize, flags: c_int) { release(block, || real(block, size, flags)) }

    fn tc_malloc(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
    fn tc_malloc_skip_new_handler(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
    fn tc_calloc(real, count: usize, size: usize) -> Block { acquire(Kind::Calloc, [size, count], || real(count, size)) }
    fn tc_realloc(real, block: Block, size: usize) -> Block { resize(block, size, || real(block, size)) }
    fn tc_memalign(real, align: usize, size: usize) -> Block {
        acquire(Kind::Memalign, [size, align], || real(align, size))
    }
    fn tc_free(real, block: Block) { release(block, || real(block)) }
    fn tc_free_sized(real, block: Block, size: usize) { release(block, || real(block, size)) }

    fn mi_malloc(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
    fn mi_zalloc(real, size: usize) -> Block { acquire(Kind::Calloc, [size, 1], || real(size)) }
    fn mi_calloc(real, count: usize, size: usize) -> Block { acquire(Kind::Calloc, [size, count], || real(count, size)) }
    fn mi_realloc(real, block: Block, size: usize) -> Block { resize(block, size, || real(block, size)) }
    fn mi_malloc_aligned(real, size: usize, align: usize) -> Block {
        acquire(Kind::Memalign, [size, align], || real(size, align))
    }
    fn mi_free(real, block: Block) { release(block, || real(block)) }
    fn mi_free_size(real, block: Block, size: usize) { release(block, || real(block, size)) }
}

/// Where glibc has the C23 functions they call `free`, which must not count again.
fn release_sized(block: Block, real: impl FnOnce()) {
    if entry::program_has_malloc() {
        real();
    } else if entry::allocator_is_glibc() {
        // SAFETY: the caller vouches for the block.
        unsafe { free(block) }
    } else {
        release(block, real);
    }
}
