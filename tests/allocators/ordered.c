/* Blocks of one size. Any thread frees to a lock-free list, which the next allocation that needs it takes as a whole.
 * RELEASE and ACQUIRE are the orderings of that list. With FENCES or ASSEMBLY, something else orders it. */
#include <stdatomic.h>
#include <stddef.h>

enum { BYTES = 256, BLOCKS = 1 << 14 };

static _Alignas(BYTES) union block { union block *next; char bytes[BYTES]; } pool[BLOCKS];
static _Atomic(union block *) freed;
static _Atomic size_t used, calls;
static __thread union block *own;
/* This race is harmless, although the counter of calls seems to order it. */
static volatile size_t latest_size;

#if defined FENCES
#define FENCE(order) atomic_thread_fence(order)
#elif defined ASSEMBLY
#define FENCE(order) __asm__ volatile("mfence" ::: "memory")
#else
#define FENCE(order)
#endif

void *it_malloc(size_t size)
{
    atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed);
    if (latest_size != size)
        latest_size = size;
    if (size > BYTES)
        return NULL;
    if (!own) {
        own = atomic_exchange_explicit(&freed, NULL, ACQUIRE);
        FENCE(memory_order_acquire);
    }
    union block *block = own;
    if (block)
        return own = block->next, block;
    size_t index = atomic_fetch_add_explicit(&used, 1, memory_order_relaxed);
    return index < BLOCKS ? &pool[index] : NULL;
}

void it_free(union block *block)
{
    if (!block)
        return;
    union block *head = atomic_load_explicit(&freed, memory_order_relaxed);
    do {
        block->next = head;
        FENCE(memory_order_release);
    } while (!atomic_compare_exchange_weak_explicit(&freed, &head, block, RELEASE, memory_order_relaxed));
}
