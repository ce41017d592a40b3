/* The runtime for MemorySanitizer's instrumentation, in the form that Clang makes for -fsanitize=kernel-memory.
 *
 * LLVM's own runtime cannot be loaded into a running program, and takes whatever uninstrumented code has written, such as
 * the lab, the kernel or Rust's std, for uninitialised. This one fills new memory with a known byte. Memory that no longer
 * holds that byte has been written, whoever did it. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

/* No text in UTF-8 has this byte. */
#define FILL 0xf5
/* Addresses that are this far apart share their shadow, which can hide a fault but not fake one. */
#define SPAN (1ul << 36)
/* Only the start of a block from the C library is filled, so that a huge one stays untouched. */
#define MOST_FILLED (1ul << 16)

__attribute__((visibility("hidden"))) extern const char __ehdr_start[], _end[];

/* For each byte: its bits that are uninitialised, its value when it became so (xor FILL), and where it came from. An origin
 * is the offset of a variable's name in this library, for four bytes. */
static uint8_t *shadows, *values, *origins;

/* The instrumentation passes the shadows of arguments and results through this. */
static __thread _Alignas(16) struct { char arguments[800], rest[3216]; } context;

static size_t offset_of(const void *address)
{
    static uint8_t *tables;
    if (!__atomic_load_n(&shadows, __ATOMIC_ACQUIRE)) {
        /* The room after each table is for a range that starts near its end. */
        uint8_t *none = NULL, *ours = mmap(NULL, 6 * SPAN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (ours == MAP_FAILED)
            perror("no address space for MemorySanitizer"), _exit(2);
        madvise(ours, 6 * SPAN, MADV_NOHUGEPAGE);
        if (!__atomic_compare_exchange_n(&tables, &none, ours, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            munmap(ours, 6 * SPAN);
        values = tables + 2 * SPAN, origins = tables + 4 * SPAN;
        __atomic_store_n(&shadows, tables, __ATOMIC_RELEASE);
    }
    return (uintptr_t)address % SPAN;
}

static uint64_t word_at(const void *address)
{
    return *(const volatile uint64_t *)address;
}

/* Pages of a table that hold only zeros are not written to, and so take no memory. */
static void clear(uint8_t *table, size_t size)
{
    for (size_t at = 0; at < size; at++)
        if ((uintptr_t)(table + at) % 8 == 0 && size - at >= 8 && !word_at(table + at))
            at += 7;
        else if (table[at])
            table[at] = 0;
}

/* Marks each word as initialised that has changed behind the instrumentation's back. Says whether any other is left. */
static int refresh(const void *address, size_t size)
{
    const char *word = (const char *)((uintptr_t)address & -8), *end = (const char *)address + size;
    int is_left = 0;
    for (size_t at = offset_of(word); size > 0 && word < end; word += 8, at += 8) {
        uint64_t unknown = word_at(shadows + at);
        if (unknown && (word_at(word) ^ word_at(values + at) ^ FILL * 0x0101010101010101ul) & unknown)
            *(volatile uint64_t *)(shadows + at) = unknown = 0;
        is_left |= unknown != 0;
    }
    return is_left;
}

static void mark(const void *address, size_t size, const char *name)
{
    size_t at = offset_of(address);
    for (size_t group = at & -4; group < at + size; group += 4)
        *(uint32_t *)(origins + group) = name - __ehdr_start;
}

static void *fill(void *address, size_t size, const char *name)
{
    size_t at = offset_of(address);
    memset(address, FILL, size);
    memset(shadows + at, 0xff, size);
    clear(values + at, size);
    mark(address, size, name);
    return address;
}

struct metadata { void *shadow, *origin; };

struct metadata __msan_metadata_ptr_for_store_n(void *address, size_t size)
{
    size_t at = offset_of(address);
    clear(values + at, size);
    return (struct metadata){shadows + at, origins + (at & -4)};
}

struct metadata __msan_metadata_ptr_for_load_n(void *address, size_t size)
{
    size_t at = offset_of(address);
    refresh(address, size);
    return (struct metadata){shadows + at, origins + (at & -4)};
}

#define SIZED(size) \
    struct metadata __msan_metadata_ptr_for_load_##size(void *address) { return __msan_metadata_ptr_for_load_n(address, size); } \
    struct metadata __msan_metadata_ptr_for_store_##size(void *address) { return __msan_metadata_ptr_for_store_n(address, size); }
SIZED(1) SIZED(2) SIZED(4) SIZED(8)

/* Each function asks for it first. Its caller may be uninstrumented, and would then have left another call's shadows. */
void *__msan_get_context_state(void)
{
    memset(context.arguments, 0, sizeof context.arguments);
    return &context;
}

void __msan_poison_alloca(void *address, size_t size, const char *name) { fill(address, size, name); }

void __msan_unpoison(const volatile void *address, size_t size)
{
    size_t at = offset_of((const void *)address);
    clear(shadows + at, size);
}

void __msan_unpoison_alloca(void *address, size_t size) { __msan_unpoison(address, size); }
void __msan_instrument_asm_store(void *address, size_t size) { __msan_unpoison(address, size); }
void __msan_unpoison_string(const char *text) { __msan_unpoison(text, strlen(text) + 1); }
void __msan_unpoison_param(size_t count) {}
void __msan_set_origin(void *address, size_t size, uint32_t origin) {}
uint32_t __msan_chain_origin(uint32_t origin) { return origin; }

/* The allocator's own annotations must leave the bytes as they are. A zero is not marked, since it would still be there
 * after the kernel had replaced its page. The memory may not be readable, so the kernel is asked to copy its
 * start, which is where an allocator keeps its records. */
void __msan_poison(const volatile void *address, size_t size)
{
    size_t at = offset_of((const void *)address);
    uint8_t bytes[256];
    struct iovec to = {bytes, size < sizeof bytes ? size : sizeof bytes}, from = {(void *)address, to.iov_len};
    int saved = errno;
    ssize_t copied = process_vm_readv(getpid(), &to, 1, &from, 1, 0);
    errno = saved;
    for (ssize_t index = 0; index < copied; index++)
        values[at + index] = bytes[index] ^ FILL, shadows[at + index] = bytes[index] ? 0xff : 0;
    mark((const void *)address, copied > 0 ? copied : 0, "memory that the allocator has marked");
}

void __msan_allocated_memory(const volatile void *address, size_t size) { __msan_poison(address, size); }

void *__msan_memset(void *to, int byte, size_t size)
{
    __msan_unpoison(to, size);
    return memset(to, byte, size);
}

void *__msan_memmove(void *to, const void *from, size_t size)
{
    size_t source = offset_of(from), target = offset_of(to);
    if (refresh(from, size)) {
        memmove(shadows + target, shadows + source, size);
        memmove(values + target, values + source, size);
        memmove(origins + (target & -4), origins + (source & -4), (size + 3) & -4);
    } else {
        clear(shadows + target, size);
    }
    return memmove(to, from, size);
}

void *__msan_memcpy(void *to, const void *from, size_t size) { return __msan_memmove(to, from, size); }

/* The lab knows the report by this function's name on the stack. */
__attribute__((noinline, visibility("default"))) void __msan_warning(uint32_t origin)
{
    /* Before version 15, Clang names a variable ----name@function. */
    const char *name = origin && origin < _end - __ehdr_start ? __ehdr_start + origin : "";
    name += strspn(name, "-");
    int length = strcspn(name, "@");
    dprintf(2, "MemorySanitizer: use-of-uninitialized-value%s%.*s\n", length ? ", from " : "", length, name);
    __builtin_trap();
}

intptr_t __msan_test_shadow(const volatile void *address, size_t size)
{
    size_t at = offset_of((const void *)address);
    refresh((const void *)address, size);
    for (size_t index = 0; index < size; index++)
        if (shadows[at + index])
            return index;
    return -1;
}

void __msan_check_mem_is_initialized(const volatile void *address, size_t size)
{
    if (__msan_test_shadow(address, size) >= 0)
        __msan_warning(0);
}

void *__real_malloc(size_t size);

/* The linker also sends calls of the allocator's own malloc here, whose blocks may be known to be zero. */
void *__wrap_malloc(size_t size)
{
    void *(*volatile real)(size_t) = __real_malloc, *block = real(size);
    int is_own = (const char *)real >= __ehdr_start && (const char *)real < _end;
    return block && !is_own ? fill(block, size < MOST_FILLED ? size : MOST_FILLED, "a block from malloc") : block;
}
