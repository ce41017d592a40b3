/* The adapter for the port. */
#include "heap.h"
#include "lma_port.h"

/* Mirrors Bound in heap/port.rs. */
struct bound {
    const struct lma_port *port;
    const struct lma_port_realloc *realloc;
    const struct lma_port_zeroed *zeroed;
    const struct lma_port_batch *batch;
    const struct lma_port_threads *threads;
    const struct lma_port_maintenance *maintenance;
    const struct lma_port_statistics *statistics;
    size_t min_align;
};

#ifdef LMA_STATIC
static const struct bound bound = {
    &lma_port_v1,
    OPTIONAL(lma_port_realloc_v1, lma_port_realloc_v1),
    OPTIONAL(lma_port_zeroed_v1, lma_port_zeroed_v1),
    OPTIONAL(lma_port_batch_v1, lma_port_batch_v1),
    OPTIONAL(lma_port_threads_v1, lma_port_threads_v1),
    OPTIONAL(lma_port_maintenance_v1, lma_port_maintenance_v1),
    OPTIONAL(lma_port_statistics_v1, lma_port_statistics_v1),
    MIN_ALIGN,
};
#else
static struct bound bound;
#endif

/* What *out holds before a call, to show a port that leaves it alone. */
#define UNSET ((void *)UINTPTR_MAX)

/* As Contract::natural_align. */
INLINE size_t plain_align(size_t size)
{
    if (bound.min_align)
        return bound.min_align;
    return size >= 16 ? 16 : size >= 8 ? 8 : size >= 4 ? 4 : size >= 2 ? 2 : 1;
}

INLINE void *result(int status, void *out, size_t size)
{
    if (status == LMA_OK) {
        if (out == UNSET || (!out && size))
            breach("LMA_OK without a block");
    } else if (status != LMA_ENOMEM && status != LMA_EINVAL && status != LMA_EOVERFLOW) {
        breach("a status that the port does not define");
    } else if (out) {
        breach("a failure that does not set *out to null");
    }
    return out;
}

static void *lma_adapt_aligned(size_t align, size_t size)
{
    void *out = UNSET;
    size_t least = plain_align(size);
    int status = bound.port->allocate(bound.port->context, size, align < least ? least : align, &out);
    return result(status, out, size);
}

static void *lma_adapt_allocate(size_t size)
{
    return lma_adapt_aligned(1, size);
}

static void lma_adapt_release(void *address)
{
    if (address)
        bound.port->deallocate(bound.port->context, address);
}

static void *lma_adapt_allocate_zeroed(size_t count, size_t each)
{
    void *out = UNSET;
    size_t size;
    if (__builtin_mul_overflow(count, each, &size))
        return NULL;
    int status = bound.zeroed->allocate_zeroed(bound.port->context, size, plain_align(size), &out);
    return result(status, out, size);
}

static void *lma_adapt_resize(void *address, size_t size)
{
    void *out = UNSET;
    if (!address)
        return lma_adapt_allocate(size);
    int status = bound.realloc->reallocate(bound.port->context, address, size, plain_align(size), &out);
    /* Even at size 0 success needs a block, since null says that the old one is still live. */
    return result(status, out, 1);
}

static size_t lma_adapt_usable_size(void *address)
{
    return bound.statistics->usable_size(bound.port->context, address);
}

static void lma_adapt_release_all(void *const *addresses, size_t count)
{
    bound.batch->deallocate_all(bound.port->context, addresses, count);
}

static void lma_adapt_maintain(void)
{
    bound.maintenance->maintain(bound.port->context);
}

static void lma_adapt_attach_thread(void)
{
    bound.threads->attach(bound.port->context);
}

static void lma_adapt_detach_thread(void)
{
    bound.threads->detach(bound.port->context);
}

INLINE struct heap table(void)
{
    return (struct heap){
        .allocate = lma_adapt_allocate,
        .release = lma_adapt_release,
        .allocate_zeroed = bound.zeroed ? lma_adapt_allocate_zeroed : NULL,
        .resize = bound.realloc ? lma_adapt_resize : NULL,
        .aligned_alloc = lma_adapt_aligned,
        .usable_size = bound.statistics ? lma_adapt_usable_size : NULL,
        .release_all = bound.batch ? lma_adapt_release_all : NULL,
        .maintain = bound.maintenance ? lma_adapt_maintain : NULL,
        .attach_thread = bound.threads ? lma_adapt_attach_thread : NULL,
        .detach_thread = bound.threads ? lma_adapt_detach_thread : NULL,
        .drive = lma_drive,
    };
}

#ifndef LMA_STATIC
struct heap lma_port_heap(const struct bound *found, void (*on_breach)(const char *))
{
    bound = *found;
    lma_on_breach = on_breach;
    return table();
}
#endif
