/* Passes its calls on, and keeps a record of each block. With a macro, it uses one value that nothing has set. Without one,
 * it uses values that only the C library and the kernel have set, which is no fault. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct record { size_t size; unsigned is_large : 1, is_old : 1; };
static int seen;

void __msan_poison(const volatile void *address, size_t size);

static void look_at(const struct record *record)
{
    if (record->is_large)
        seen++;
#ifdef OF_THE_HEAP
    if (record->is_old)
        seen++;
#endif
}

static int is_odd(size_t size) { return size % 2; }

void *it_malloc(size_t size)
{
    struct timespec now;
    struct record local, *kept = malloc(sizeof *kept);
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    local.size = size;
#ifndef OF_THE_STACK
    local.is_large = size > 100;
#endif
#if defined MARKED && defined __clang__
    __msan_poison(&local.size, sizeof local.size);
#endif
    if (!kept)
        return NULL;
    if (now.tv_nsec % 2)
        seen++;
    if (is_odd(local.size))
        seen++;
    *kept = local;
    look_at(kept);
    free(kept);
    return malloc(size);
}

void it_free(void *block) { free(block); }
