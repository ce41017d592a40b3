/* Notes which basic blocks of a crate have run, since Rust has no gcov. Each block calls the first function. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

/* A call takes five bytes, so no two share an entry of `is_listed`. */
enum { MOST_CALLS = 1 << 24 };
static uint8_t is_listed[MOST_CALLS];
static uint32_t offsets[MOST_CALLS], count;

extern const char __ehdr_start[] __attribute__((visibility("hidden")));

void __sanitizer_cov_trace_pc(void)
{
    uint32_t offset = (const char *)__builtin_return_address(0) - __ehdr_start;
    uint8_t *entry = &is_listed[offset / 4 % MOST_CALLS];
    if (!*entry && !__atomic_exchange_n(entry, 1, __ATOMIC_RELAXED))
        offsets[__atomic_fetch_add(&count, 1, __ATOMIC_RELAXED)] = offset;
}

/* Appends the return addresses to a file beside the library. */
__attribute__((visibility("default"))) void lma_gcov_dump(void)
{
    Dl_info library;
    char path[PATH_MAX];
    dladdr(__ehdr_start, &library);
    snprintf(path, sizeof path, "%s.blocks", library.dli_fname);
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    write(file, offsets, count * sizeof *offsets);
    close(file);
}
