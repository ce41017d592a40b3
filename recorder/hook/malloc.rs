//! The C entry points of allocators.

use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;

use crate::bind::{HAS_SECOND_ALLOCATOR, PROGRAM_HAS_MALLOC};
use crate::calls::{Block, acquire, enter, release, resize};
use crate::protocol::{Kind, PAGE};
use crate::thread::{self, Caller};

macro_rules! standard_entry_points {
    ($group:ident, #[$linkage:meta]) => {
        entry_points! { $group, #[$linkage]
            fn malloc | __libc_malloc(real, size: usize) -> Block { acquire(Kind::Malloc, [size], || real(size)) }
            fn calloc | __libc_calloc(real, count: usize, size: usize) -> Block {
                acquire(Kind::Calloc, [size, count], || real(count, size))
            }
            fn realloc | __libc_realloc(real, block: Block, size: usize) -> Block {
                resize(block, size, || real(block, size))
            }
            fn free | cfree | __libc_free(real, block: Block) -> () { release(block, || real(block)) }
            fn aligned_alloc(real, align: usize, size: usize) -> Block {
                acquire(Kind::AlignedAlloc, [size, align], || real(align, size))
            }
            fn posix_memalign(real, out: *mut Block, align: usize, size: usize) -> c_int {
                store_aligned(out, align, size, real)
            }
            fn memalign | __libc_memalign(real, align: usize, size: usize) -> Block {
                acquire(Kind::Memalign, [size, align], || real(align, size))
            }
            fn valloc | pvalloc | __libc_valloc | __libc_pvalloc(real, size: usize) -> Block {
                acquire(Kind::Memalign, [size, PAGE], || real(size))
            }
        }
    };
}

standard_entry_points!(Standard, #[unsafe(no_mangle)]);

mod glibc {
    use super::*;

    standard_entry_points!(Glibc, #[inline(never)]);
}

entry_points! { Alias, #[unsafe(no_mangle)]
    fn reallocarray(real, block: Block, count: usize, size: usize) -> Block {
        // glibc's calls realloc, and would count twice. A product that overflows fails in realloc too.
        if PROGRAM_HAS_MALLOC.load(Relaxed) { real(block, count, size) } else { realloc(block, count.saturating_mul(size)) }
    }
}

// The functions that only some allocators have, and the C library's that an allocator may replace.
// They are wrapped only in an allocator: glibc's and libbsd's versions call `malloc`, which is recorded.
entry_points! { Extension, #[inline(never)]
    fn tc_malloc | tc_malloc_skip_new_handler | mi_malloc(real, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::Malloc, [size], || real(size))
    }
    fn tc_calloc | mi_calloc(real, count: usize, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::Calloc, [size, count], || real(count, size))
    }
    fn mi_zalloc(real, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::Calloc, [size, 1], || real(size))
    }
    fn tc_memalign | mi_memalign(real, align: usize, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::Memalign, [size, align], || real(align, size))
    }
    fn mi_malloc_aligned(real, size: usize, align: usize) -> Block {
        note_direct_call();
        acquire(Kind::Memalign, [size, align], || real(size, align))
    }
    fn __aligned_alloc | mi_aligned_alloc(real, align: usize, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::AlignedAlloc, [size, align], || real(align, size))
    }
    fn __posix_memalign | tc_posix_memalign | mi_posix_memalign(real, out: *mut Block, align: usize, size: usize) -> c_int {
        note_direct_call();
        store_aligned(out, align, size, real)
    }
    fn tc_valloc | tc_pvalloc | mi_valloc | mi_pvalloc(real, size: usize) -> Block {
        note_direct_call();
        acquire(Kind::Memalign, [size, PAGE], || real(size))
    }
    fn mallocx(real, size: usize, flags: c_int) -> Block {
        note_direct_call();
        with_flags(size, flags, || real(size, flags))
    }

    fn strdup | __strdup | canonicalize_file_name | mi_strdup | mi_mbsdup(real, text: usize) -> Block {
        string::<u8>(|| real(text))
    }
    fn strndup | __strndup | mi_strndup(real, text: usize, limit: usize) -> Block { string::<u8>(|| real(text, limit)) }
    fn wcsdup(real, text: usize) -> Block { string::<u32>(|| real(text)) }
    fn mi_wcsdup(real, text: usize) -> Block { string::<u16>(|| real(text)) }
    fn realpath | mi_realpath(real, path: usize, buffer: Block) -> Block {
        if buffer.is_null() { string::<u8>(|| real(path, buffer)) } else { real(path, buffer) }
    }

    fn tc_realloc | mi_realloc(real, block: Block, size: usize) -> Block { resize(block, size, || real(block, size)) }
    fn mi_reallocn | mi_reallocarray(real, block: Block, count: usize, size: usize) -> Block {
        resize(block, count.saturating_mul(size), || real(block, count, size))
    }
    fn reallocarr | mi_reallocarr(real, place: *mut Block, count: usize, size: usize) -> c_int {
        if place.is_null() {
            return real(place, count, size);
        }
        let mut error = 0;
        // SAFETY: the caller passes the variable that holds its block.
        let block = || unsafe { *place };
        resize(block(), count.saturating_mul(size), || {
            error = real(place, count, size);
            if error == 0 { block() } else { ptr::null_mut() }
        });
        error
    }
    fn reallocf(real, block: Block, size: usize) -> Block {
        if PROGRAM_HAS_MALLOC.load(Relaxed) {
            return real(block, size);
        }
        free_on_failure(realloc(block, size), block, size, |block| free(block))
    }
    fn mi_reallocf(_, block: Block, size: usize) -> Block {
        free_on_failure(mi_realloc(block, size), block, size, |block| mi_free(block, 0, 0))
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

    // A size, an alignment or flags follow the block in some of these. They are passed on unread.
    fn free_sized | free_aligned_sized | __libc_cfree | vfree | dallocx | sdallocx | tc_free | tc_cfree | tc_free_sized
        | mi_free | mi_free_size | mi_free_aligned | mi_free_size_aligned(real, block: Block, second: usize, third: usize) -> () {
        release(block, || real(block, second, third))
    }
}

/// A preloaded allocator does not get the calls that a program makes to its linked one by that one's own names.
#[inline(always)]
fn note_direct_call() {
    let thread = thread::current();
    if HAS_SECOND_ALLOCATOR.load(Relaxed) && thread.caller.get() == Caller::Program {
        thread.record(Kind::Direct, 0, []);
    }
}

/// Records a call of jemalloc's `mallocx`.
#[inline(always)]
pub fn with_flags(size: usize, flags: c_int, real: impl FnOnce() -> Block) -> Block {
    const LOG_ALIGN_MASK: c_int = 0x3f;
    const ZERO: c_int = 0x40;
    match (flags & LOG_ALIGN_MASK, flags & ZERO) {
        (0, 0) => acquire(Kind::Malloc, [size], real),
        (0, _) => acquire(Kind::Calloc, [size, 1], real),
        (log_align, _) => acquire(Kind::Memalign, [size, 1 << log_align], real),
    }
}

#[inline(always)]
fn store_aligned(
    out: *mut Block,
    align: usize,
    size: usize,
    real: impl Fn(*mut Block, usize, usize) -> c_int,
) -> c_int {
    let mut error = 0;
    acquire(Kind::PosixMemalign, [size, align], || {
        error = real(out, align, size);
        // SAFETY: the real function has just written to it.
        if error == 0 { unsafe { *out } } else { ptr::null_mut() }
    });
    error
}

/// Records a new string of `Char`s as the `malloc` that the C library would have made for it.
pub fn string<Char: Default + PartialEq>(real: impl FnOnce() -> Block) -> Block {
    let block = enter(real);
    if block.is_null() {
        return block;
    }
    // SAFETY: the string ends in a zero.
    let length = (0..).take_while(|&index| unsafe { *block.cast::<Char>().add(index) != Char::default() }).count();
    acquire(Kind::Malloc, [(length + 1) * size_of::<Char>()], || block)
}

/// `reallocf` is made of two calls, so that its release is recorded before another thread can get the address.
fn free_on_failure(resized: Block, block: Block, size: usize, free: impl Fn(Block)) -> Block {
    if resized.is_null() && !block.is_null() && size != 0 {
        free(block);
    }
    resized
}
