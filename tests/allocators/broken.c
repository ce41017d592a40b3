/* A small sound allocator with one defect for each oracle. The variable DEFECT switches on one, or two as a+b. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define POOL_BYTES ((size_t)1 << 30)

struct header {
    size_t capacity;
    struct header *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct header *free_list;
static char *pool, *newest;
static size_t used;

static int has(const char *defect)
{
    static const char *chosen;
    if (!chosen)
        chosen = getenv("DEFECT") ? getenv("DEFECT") : "";
    const char *second = strchr(chosen, '+');
    return second ? !strcmp(second + 1, defect) || !strncmp(chosen, defect, second - chosen) : !strcmp(chosen, defect);
}

static struct header *header_of(void *block)
{
    return (struct header *)((uintptr_t)block & -16) - 1;
}

static char *carve(size_t size, size_t align)
{
    if (!pool)
        pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (struct header **link = &free_list; *link; link = &(*link)->next) {
        struct header *found = *link;
        if (found->capacity == size && (uintptr_t)(found + 1) % align == 0) {
            *link = found->next;
            return (char *)(found + 1);
        }
    }
    char *block = (char *)(((uintptr_t)pool + used + sizeof(struct header) + align - 1) & -align);
    if (block + size > pool + (has("small_leaky_pool") ? 1 << 16 : POOL_BYTES))
        return NULL;
    used = block + size - pool;
    header_of(block)->capacity = size;
    return block;
}

static void *take(size_t size, size_t align)
{
    if (has("refuses") || align > POOL_BYTES || (size > POOL_BYTES && !has("size_wraps")))
        return NULL;
    pthread_mutex_lock(&lock);
    char *block = has("overlap") && newest ? newest : carve((size + 15) & -16, align < 16 ? 16 : align);
    if (has("scribbles") && newest)
        newest[5] ^= 0x40;
    newest = block;
    pthread_mutex_unlock(&lock);
    return block;
}

void *dut_malloc(size_t size)
{
    if (has("unmapped"))
        return (char *)memset(take(size, 4096), 0, size) + mprotect(newest, size, PROT_READ);
    if (has("greedy"))
        memset(take(POOL_BYTES / 2, 16), 1, POOL_BYTES / 2), sleep(60);
    size_t offset = has("misaligned") && size < POOL_BYTES ? 8 : 0;
    char *block = take(size + offset, 16);
    return block ? block + offset : NULL;
}

void *dut_aligned_alloc(size_t align, size_t size)
{
    return take(size, has("ignores_alignment") ? 16 : align);
}

__attribute__((noinline)) static void spin_for_ever(void)
{
    for (volatile int spinning = 1; spinning;) {
    }
}

__attribute__((noinline)) static void unlink_block(struct header *block)
{
    *(struct header *volatile *)block->capacity = block;
}

__attribute__((noinline)) static int descend(volatile int *depth)
{
    volatile int deeper = *depth + 1;
    return deeper ? descend(&deeper) + deeper : 0;
}

/* No fault: a block is used again once it has been free for a minute. */
static struct header *ripened(struct header *freed)
{
    static struct header *oldest, *latest;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *(time_t *)(freed + 1) = now.tv_sec + 60;
    freed->next = NULL;
    *(oldest ? &latest->next : &oldest) = freed;
    latest = freed;
    struct header *ripe = *(time_t *)(oldest + 1) <= now.tv_sec ? oldest : NULL;
    oldest = ripe ? ripe->next : oldest;
    return ripe;
}

void dut_free(void *block)
{
    static pthread_t first_thread;
    if (!block || has("leaks") || has("small_leaky_pool"))
        return;
    if (has("crashes"))
        unlink_block(header_of(block));
    if (has("aborts"))
        fputs("invalid chunk\n", stderr), abort();
    if (has("recurses"))
        descend(&(volatile int){0});
    if (has("complains"))
        printf("a list is damaged");
    while (has("maps_for_ever")) {
        *(char *)mmap(NULL, 1 << 26, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) = 1;
        usleep(100);
    }
    if (has("exits"))
        _exit(0);
    pthread_mutex_lock(&lock);
    if (!first_thread)
        first_thread = pthread_self();
    if (has("hangs") && !pthread_equal(first_thread, pthread_self()))
        spin_for_ever();
    struct header *freed = has("quarantines") ? ripened(header_of(block)) : header_of(block);
    if (freed) {
        freed->next = free_list;
        free_list = freed;
    }
    pthread_mutex_unlock(&lock);
}

#ifndef MINIMAL
size_t dut_malloc_usable_size(void *block)
{
    return header_of(block)->capacity - (uintptr_t)block % 16 + (has("overstates") ? 64 : has("understates") ? -16 : 0);
}

void *dut_calloc(size_t count, size_t size)
{
    size_t total;
    if (__builtin_mul_overflow(count, size, &total) && !has("product_wraps"))
        return NULL;
    void *block = take(total, 16);
    if (block && total > 2 && has("one_dirty_byte")) {
        ((char *)memset(block, 0, total))[total / 3] = 1;
        return block;
    }
    return block && !has("dirty_calloc") ? memset(block, 0, total) : block;
}

void *dut_realloc(void *block, size_t size)
{
    void *moved = take(size, 16);
    if (block && moved) {
        size_t kept = header_of(block)->capacity < size ? header_of(block)->capacity : size;
        memcpy(moved, block, has("short_copy") && kept ? kept - 1 : kept);
        dut_free(block);
    } else if (block && has("failure_clears")) {
        memset(block, 0, 1);
    }
    return moved;
}
#endif
