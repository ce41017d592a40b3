/* The functions of Boehm's collector that the adapter uses, and the adapter's state. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../link.h"
#include "lma_port.h"

struct stack_base { void *words[4]; };
typedef void (*boehm_finalizer)(void *object, void *data);
#define BOEHM_REGISTRATION (void *, boehm_finalizer, void *, boehm_finalizer *, void **)

#define BOEHM_FUNCTIONS(X) \
    X(void, GC_init, (void)) \
    X(void, GC_enable, (void)) \
    X(void, GC_disable, (void)) \
    X(void *, GC_malloc, (size_t)) \
    X(void *, GC_malloc_atomic, (size_t)) \
    X(void *, GC_malloc_uncollectable, (size_t)) \
    X(void *, GC_malloc_ignore_off_page, (size_t)) \
    X(void *, GC_malloc_atomic_ignore_off_page, (size_t)) \
    X(void *, GC_malloc_explicitly_typed, (size_t, size_t)) \
    X(void *, GC_malloc_explicitly_typed_ignore_off_page, (size_t, size_t)) \
    X(void *, GC_calloc_explicitly_typed, (size_t, size_t, size_t)) \
    X(size_t, GC_make_descriptor, (const size_t *, size_t)) \
    X(void *, GC_malloc_many, (size_t)) \
    X(void *, GC_memalign, (size_t, size_t)) \
    X(void *, GC_generic_malloc, (size_t, int)) \
    X(void **, GC_new_free_list, (void)) \
    X(unsigned, GC_new_kind, (void **, size_t, int, int)) \
    X(unsigned, GC_new_proc, (void *(*)(void *, void *, void *, size_t))) \
    X(void *, GC_mark_and_push, (void *, void *, void *, void **)) \
    X(void *, GC_realloc, (void *, size_t)) \
    X(void, GC_free, (void *)) \
    X(void *, GC_base, (void *)) \
    X(size_t, GC_size, (const void *)) \
    X(int, GC_get_all_interior_pointers, (void)) \
    X(void, GC_ptr_store_and_dirty, (void *, const void *)) \
    X(void, GC_end_stubborn_change, (const void *)) \
    X(void, GC_add_roots, (void *, void *)) \
    X(void, GC_remove_roots, (void *, void *)) \
    X(void *, GC_do_blocking, (void *(*)(void *), void *)) \
    X(void *, GC_call_with_gc_active, (void *(*)(void *), void *)) \
    X(void *, GC_call_with_alloc_lock, (void *(*)(void *), void *)) \
    X(size_t, GC_get_heap_size, (void)) \
    X(size_t, GC_get_unmapped_bytes, (void)) \
    X(int, GC_expand_hp, (size_t)) \
    X(void, GC_set_max_heap_size, (size_t)) \
    X(void, GC_set_free_space_divisor, (size_t)) \
    X(void, GC_set_full_freq, (int)) \
    X(void, GC_set_max_prior_attempts, (int)) \
    X(void, GC_set_warn_proc, (void (*)(char *, size_t))) \
    X(void, GC_ignore_warn_proc, (char *, size_t)) \
    X(void, GC_gcollect, (void)) \
    X(void, GC_gcollect_and_unmap, (void)) \
    X(int, GC_try_to_collect, (int (*)(void))) \
    X(void, GC_enable_incremental, (void)) \
    X(void, GC_start_incremental_collection, (void)) \
    X(int, GC_collect_a_little, (void)) \
    X(unsigned long, GC_get_gc_no, (void)) \
    X(void, GC_set_manual_vdb_allowed, (int)) \
    X(void, GC_set_time_limit, (unsigned long)) \
    X(void, GC_set_rate, (int)) \
    X(void, GC_set_finalize_on_demand, (int)) \
    X(int, GC_invoke_finalizers, (void)) \
    X(void, GC_register_finalizer, BOEHM_REGISTRATION) \
    X(void, GC_register_finalizer_no_order, BOEHM_REGISTRATION) \
    X(void, GC_register_finalizer_ignore_self, BOEHM_REGISTRATION) \
    X(void, GC_register_finalizer_unreachable, BOEHM_REGISTRATION) \
    X(int, GC_general_register_disappearing_link, (void **, const void *)) \
    X(int, GC_unregister_disappearing_link, (void **)) \
    X(int, GC_move_disappearing_link, (void **, void **)) \
    X(int, GC_register_long_link, (void **, const void *)) \
    X(int, GC_unregister_long_link, (void **))
/* A build may lack these. Each is then null. */
#define BOEHM_OPTIONAL_FUNCTIONS(X) \
    X(void, GC_allow_register_threads, (void)) \
    X(int, GC_get_stack_base, (struct stack_base *)) \
    X(int, GC_register_my_thread, (const struct stack_base *)) \
    X(int, GC_unregister_my_thread, (void)) \
    X(void, GC_init_gcj_malloc, (int, void *)) \
    X(void *, GC_gcj_malloc, (size_t, const void *)) \
    X(void, GC_init_finalized_malloc, (void)) \
    X(void *, GC_finalized_malloc, (size_t, const void *)) \
    X(void, GC_set_toggleref_func, (int (*)(void *))) \
    X(int, GC_toggleref_add, (void *, int))
BOEHM_FUNCTIONS(LMA_DECLARE)
BOEHM_OPTIONAL_FUNCTIONS(LMA_DECLARE)

const char *lma_boehm_link(lma_find find, void *library)
{
#define BOEHM_LINK_IF_THERE(result, name, parameters) *(void **)&name = find(library, #name);
    BOEHM_FUNCTIONS(LMA_LINK)
    BOEHM_OPTIONAL_FUNCTIONS(BOEHM_LINK_IF_THERE)
    return NULL;
}

/* Its long link shows when an object is freed. It lies in memory that the collector does not scan. */
struct boehm_watch {
    void *link;
    uint64_t id;
    struct boehm_watch *next;
};

static struct {
    const struct lma_host *host;
    const struct lma_runtime_host *runtime;
    /* For the next three, and for the growth of the roots. */
    pthread_mutex_t lock;
    struct boehm_watch *watches;
    unsigned long collections;
    int threads_at_work;
    _Atomic int is_incremental, is_in_cycle, eagerness, attached_threads;
    unsigned own_kind;
} boehm = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void boehm_check(int holds, const char *otherwise)
{
    if (!holds)
        boehm.runtime->failed(otherwise);
}

static int boehm_is_filled(const void *memory, size_t size, unsigned char filling)
{
    const unsigned char *bytes = memory;
    return size == 0 || (bytes[0] == filling && !memcmp(bytes, bytes + 1, size - 1));
}

/* Begins a stretch in which the collector may work, and in which it may be refused memory. It takes that in large
 * pieces, so a refusal keeps the heap from growing. That would also hit the links and roots of other threads. */
static void boehm_begin_work(void)
{
    pthread_mutex_lock(&boehm.lock);
    if (boehm.threads_at_work++ == 0)
        GC_enable();
    pthread_mutex_unlock(&boehm.lock);
    if (!boehm.attached_threads && !boehm.runtime->may_allocate())
        GC_set_max_heap_size(GC_get_heap_size() + GC_get_unmapped_bytes());
}

static void *boehm_count_collections(void *unused)
{
    return (void)unused, (void *)GC_get_gc_no();
}

static void boehm_end_work(void)
{
    GC_set_max_heap_size(0);
    pthread_mutex_lock(&boehm.lock);
    if (--boehm.threads_at_work == 0)
        GC_disable();
    unsigned long collections = (unsigned long)GC_call_with_alloc_lock(boehm_count_collections, NULL);
    if (collections != boehm.collections) {
        boehm.collections = collections, boehm.is_in_cycle = 0;
        boehm.host->worked();
        for (struct boehm_watch **place = &boehm.watches, *watch; (watch = *place);)
            if (__atomic_load_n(&watch->link, __ATOMIC_RELAXED))
                place = &watch->next;
            else
                boehm.host->freed(watch->id), *place = watch->next, free(watch);
    }
    pthread_mutex_unlock(&boehm.lock);
}

/* A whole collection, or this many steps of an incremental one. */
static void boehm_work(uint32_t steps)
{
    boehm.is_incremental ? GC_start_incremental_collection() : GC_gcollect();
    while (steps-- > 0 && GC_collect_a_little())
        ;
}

static _Thread_local long boehm_polls_left;

static int boehm_should_stop(void)
{
    return boehm_polls_left-- <= 0;
}

/* Begins a full collection, and gives it up after a while. */
static void boehm_abandon_collection(long polls)
{
    boehm_polls_left = polls;
    GC_try_to_collect(boehm_should_stop);
}
