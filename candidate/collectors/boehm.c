/* The Boehm-Demers-Weiser collector, 8.2 or later, as a collector port.
 *
 * It is conservative, so it promises nothing about garbage. A long link to each object shows when that is freed.
 * Incremental mode begins with the first event that needs it. The adapter then reports dirty objects itself, and a time
 * limit of zero makes marking independent of the clock. */
#include <stdlib.h>
#include <string.h>

#include "link.h"
#include "lma_port.h"

struct stack_base { void *words[4]; };

#define BOEHM_FUNCTIONS(X) \
    X(void, GC_init, (void)) \
    X(void, GC_enable, (void)) \
    X(void, GC_disable, (void)) \
    X(void *, GC_malloc, (size_t)) \
    X(void *, GC_malloc_atomic, (size_t)) \
    X(void *, GC_malloc_uncollectable, (size_t)) \
    X(void *, GC_malloc_ignore_off_page, (size_t)) \
    X(void *, GC_malloc_explicitly_typed, (size_t, size_t)) \
    X(size_t, GC_make_descriptor, (const size_t *, size_t)) \
    X(void *, GC_realloc, (void *, size_t)) \
    X(int, GC_get_all_interior_pointers, (void)) \
    X(void, GC_ptr_store_and_dirty, (void *, const void *)) \
    X(size_t, GC_get_heap_size, (void)) \
    X(size_t, GC_get_unmapped_bytes, (void)) \
    X(void, GC_set_max_heap_size, (size_t)) \
    X(void, GC_set_free_space_divisor, (size_t)) \
    X(void, GC_set_full_freq, (int)) \
    X(void, GC_set_warn_proc, (void (*)(char *, size_t))) \
    X(void, GC_ignore_warn_proc, (char *, size_t)) \
    X(void, GC_gcollect_and_unmap, (void)) \
    X(void, GC_free, (void *)) \
    X(void, GC_gcollect, (void)) \
    X(void, GC_enable_incremental, (void)) \
    X(void, GC_start_incremental_collection, (void)) \
    X(int, GC_collect_a_little, (void)) \
    X(unsigned long, GC_get_gc_no, (void)) \
    X(void, GC_set_manual_vdb_allowed, (int)) \
    X(void, GC_end_stubborn_change, (const void *)) \
    X(void, GC_set_time_limit, (unsigned long)) \
    X(void, GC_set_rate, (int)) \
    X(void, GC_set_finalize_on_demand, (int)) \
    X(int, GC_invoke_finalizers, (void)) \
    X(void, GC_register_finalizer_no_order, (void *, void (*)(void *, void *), void *, void *, void *)) \
    X(int, GC_general_register_disappearing_link, (void **, const void *)) \
    X(int, GC_unregister_disappearing_link, (void **)) \
    X(int, GC_move_disappearing_link, (void **, void **)) \
    X(int, GC_register_long_link, (void **, const void *))
/* Only a build for threads has these. */
#define BOEHM_THREAD_FUNCTIONS(X) \
    X(void, GC_allow_register_threads, (void)) \
    X(int, GC_get_stack_base, (struct stack_base *)) \
    X(int, GC_register_my_thread, (const struct stack_base *)) \
    X(int, GC_unregister_my_thread, (void))
BOEHM_FUNCTIONS(LMA_DECLARE)
BOEHM_THREAD_FUNCTIONS(LMA_DECLARE)

struct boehm_object {
    uint64_t id;
    uint32_t slots;
    uint8_t is_weak, finalizer_way;
    void *targets[]; /* and then the data */
};

/* In memory that the collector does not scan. */
struct boehm_watch {
    void *link;
    uint64_t id;
    struct boehm_watch *next;
};

static struct {
    const struct lma_host *host;
    const struct lma_runtime_host *runtime;
    void **roots;
    size_t root_count;
    struct boehm_watch *watches;
    unsigned long collections;
    int is_incremental, is_in_cycle, way, eagerness;
} boehm;

static const char *boehm_link_threads(lma_find find, void *library)
{
    BOEHM_THREAD_FUNCTIONS(LMA_LINK)
    return NULL;
}

const char *lma_boehm_link(lma_find find, void *library)
{
    BOEHM_FUNCTIONS(LMA_LINK)
    if (boehm_link_threads(find, library))
        GC_allow_register_threads = NULL;
    return NULL;
}

static void boehm_open_runtime(const struct lma_runtime_host *host)
{
    boehm.runtime = host;
}

static int boehm_open(const struct lma_host *host)
{
    boehm.host = host;
    setenv("GC_MARKERS", "1", 0);
    GC_set_manual_vdb_allowed(1);
    GC_set_finalize_on_demand(1);
    GC_init();
    if (GC_allow_register_threads)
        GC_allow_register_threads();
    GC_set_warn_proc(GC_ignore_warn_proc);
    GC_set_time_limit(0);
    GC_set_rate(1);
    /* Links and finalizers take memory too, and must not set off a collection. */
    GC_disable();
    return LMA_OK;
}

/* Ends a stretch in which the collector was allowed to work. */
static void boehm_note_freed(void)
{
    GC_disable();
    if (GC_get_gc_no() == boehm.collections)
        return;
    boehm.collections = GC_get_gc_no();
    boehm.is_in_cycle = 0;
    boehm.host->worked();
    for (struct boehm_watch **place = &boehm.watches, *watch; (watch = *place);) {
        if (watch->link) {
            place = &watch->next;
            continue;
        }
        boehm.host->freed(watch->id);
        *place = watch->next;
        free(watch);
    }
}

static void boehm_report(void)
{
    boehm_note_freed();
    GC_invoke_finalizers();
}

/* In every other way, an edge is a pointer to the inside of its target. */
static void *boehm_pointer_to(struct boehm_object *target)
{
    return target && boehm.way % 2 && GC_get_all_interior_pointers() ? (void *)&target->slots : target;
}

static lma_ref boehm_target_of(void *pointer)
{
    return (uintptr_t)pointer % 16 ? (char *)pointer - offsetof(struct boehm_object, slots) : pointer;
}

/* The collector takes memory in large pieces, so a refusal keeps its heap from growing until the call is over. */
static void boehm_ask_for_memory(void)
{
    if (!boehm.runtime->may_allocate())
        GC_set_max_heap_size(GC_get_heap_size() + GC_get_unmapped_bytes());
}

static void *boehm_malloc(size_t size, uint16_t slots, int has_pointers)
{
    enum { PLAIN, IGNORING_OFF_PAGE, TYPED, GROWN, ALLOCATION_WAYS };
    enum { HEAD_WORDS = sizeof(struct boehm_object) / sizeof(void *), MOST_TYPED_SLOTS = 16 };
    int way = boehm.way % ALLOCATION_WAYS;
    if (way == GROWN) {
        void *small = (has_pointers ? GC_malloc : GC_malloc_atomic)(1);
        return small ? GC_realloc(small, size) : NULL;
    }
    if (has_pointers && way == TYPED && slots <= MOST_TYPED_SLOTS) {
        size_t bitmap = (((size_t)1 << slots) - 1) << HEAD_WORDS;
        return GC_malloc_explicitly_typed(size, GC_make_descriptor(&bitmap, HEAD_WORDS + slots));
    }
    return (!has_pointers ? GC_malloc_atomic : way == IGNORING_OFF_PAGE ? GC_malloc_ignore_off_page : GC_malloc)(size);
}

static lma_ref boehm_get_root(uint32_t root)
{
    return boehm_target_of(boehm.roots[root]);
}

static void boehm_set_root(uint32_t root, lma_ref target)
{
    if (root >= boehm.root_count) {
        size_t count = 2 * (size_t)root + 16;
        void **roots = GC_malloc_uncollectable(count * sizeof *roots);
        if (boehm.roots)
            memcpy(roots, boehm.roots, boehm.root_count * sizeof *roots);
        GC_free(boehm.roots);
        boehm.roots = roots, boehm.root_count = count;
    }
    boehm.roots[root] = boehm_pointer_to(target);
    GC_end_stubborn_change(&boehm.roots[root]);
}

static lma_ref boehm_allocate(const struct lma_request *request)
{
    size_t head = sizeof(struct boehm_object) + request->slots * sizeof(void *);
    int is_weak = request->hold == LMA_WEAK;
    GC_enable();
    boehm_ask_for_memory();
    if (boehm.eagerness > 0) {
        boehm.host->worked();
        if (boehm.is_incremental)
            GC_start_incremental_collection();
        else
            GC_gcollect();
        for (int step = 0; step < boehm.eagerness && GC_collect_a_little(); step++)
            ;
    }
    struct boehm_object *object = boehm_malloc(head + request->size, request->slots, !is_weak && request->slots);
    GC_set_max_heap_size(0);
    boehm_note_freed();
    struct boehm_watch *watch = object ? malloc(sizeof *watch) : NULL;
    if (!watch)
        return NULL;
    memset(object, 0, head);
    memcpy((char *)object + head, request->data, request->size);
    object->id = request->id, object->slots = request->slots, object->is_weak = is_weak;
    *watch = (struct boehm_watch){object, request->id, boehm.watches};
    boehm.watches = watch;
    GC_register_long_link(&watch->link, object);
    if (request->root != LMA_NO_ROOT)
        boehm_set_root(request->root, object);
    GC_invoke_finalizers();
    return object;
}

static void boehm_collect(int work, uint32_t steps)
{
    GC_enable();
    if (work != LMA_FULL && !boehm.is_incremental) {
        GC_enable_incremental();
        boehm.is_incremental = 1;
    }
    boehm_ask_for_memory();
    if (work == LMA_FULL)
        GC_gcollect();
    else if (work != LMA_FINISH && !boehm.is_in_cycle) {
        boehm.is_in_cycle = 1;
        GC_start_incremental_collection();
    }
    /* Most of its incremental cycles keep the marks of the one before, which is what it has for a minor collection. */
    if (work == LMA_FINISH || work == LMA_MINOR)
        steps = UINT32_MAX;
    while (work != LMA_FULL && steps-- > 0 && GC_collect_a_little())
        ;
    GC_set_max_heap_size(0);
    boehm_report();
}

static void boehm_tune(uint8_t parameter, uint8_t value)
{
    enum { EAGERNESS, FREE_SPACE_DIVISOR, FULL_FREQUENCY, RATE, UNMAPPING, PARAMETERS };
    switch (parameter % PARAMETERS) {
    case EAGERNESS: boehm.eagerness = value; break;
    case FREE_SPACE_DIVISOR: GC_set_free_space_divisor(value + 1u); break;
    case FULL_FREQUENCY: GC_set_full_freq(value); break;
    case RATE: GC_set_rate(value + 1); break;
    case UNMAPPING:
        GC_enable();
        GC_gcollect_and_unmap();
        boehm_report();
    }
}

static lma_ref boehm_load(lma_ref object, uint16_t slot)
{
    return boehm_target_of(((struct boehm_object *)object)->targets[slot]);
}

static int boehm_store(lma_ref reference, uint16_t slot, lma_ref target)
{
    struct boehm_object *object = reference;
    void **place = &object->targets[slot];
    if (object->is_weak && *place)
        GC_unregister_disappearing_link(place);
    if (!object->is_weak && boehm.way / 2 % 2) {
        GC_ptr_store_and_dirty(place, boehm_pointer_to(target));
    } else if (!object->is_weak) {
        *place = boehm_pointer_to(target);
        GC_end_stubborn_change(place);
    } else if ((*place = target) && boehm.way % 2) {
        static void *first_place;
        GC_general_register_disappearing_link(&first_place, target);
        GC_move_disappearing_link(&first_place, place);
    } else if (target) {
        GC_general_register_disappearing_link(place, target);
    }
    return LMA_OK;
}

static int boehm_copy(lma_ref reference, uint16_t slot, lma_ref source, uint16_t from, uint16_t count)
{
    struct boehm_object *object = reference;
    memmove(object->targets + slot, ((struct boehm_object *)source)->targets + from, count * sizeof(void *));
    GC_end_stubborn_change(object);
    return LMA_OK;
}

static void boehm_view(lma_ref reference, struct lma_view *out)
{
    struct boehm_object *object = reference;
    *out = (struct lma_view){object->id, object, object->targets + object->slots};
}

static void boehm_finalize(void *reference, void *root)
{
    enum { NOTHING, ALLOCATES, COLLECTS, DEEDS };
    struct boehm_object *object = reference;
    boehm.host->finalized(object->id);
    if ((uintptr_t)root != LMA_NO_ROOT)
        boehm_set_root((uint32_t)(uintptr_t)root, object);
    int deed = object->finalizer_way % DEEDS;
    if (deed != NOTHING) {
        GC_enable();
        deed == ALLOCATES ? (void)GC_malloc(5000) : GC_gcollect();
        boehm_note_freed();
    }
}

static int boehm_set_finalizer(lma_ref object, uint32_t root)
{
    ((struct boehm_object *)object)->finalizer_way = boehm.way;
    GC_register_finalizer_no_order(object, boehm_finalize, (void *)(uintptr_t)root, NULL, NULL);
    return LMA_OK;
}

static void boehm_set_way(uint8_t way)
{
    boehm.way = way;
}

/* Calls never overlap, so a build without threads only misses their stacks, which hold nothing across a collection. */
static void boehm_attach(void)
{
    struct stack_base base;
    if (GC_allow_register_threads && GC_get_stack_base(&base) == 0)
        GC_register_my_thread(&base);
}

static void boehm_detach(void)
{
    if (GC_allow_register_threads)
        GC_unregister_my_thread();
}

const struct lma_port_collector lma_boehm_table = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_INCREMENTAL | LMA_GENERATIONAL | LMA_WEAK_SLOTS | LMA_FINALIZERS | LMA_BULK_COPY | LMA_PINS |
                    LMA_RAW_DATA | LMA_THREADS | LMA_PRESSURE | LMA_WAYS | LMA_TUNING,
    .open = boehm_open,
    .allocate = boehm_allocate,
    .collect = boehm_collect,
    .get_root = boehm_get_root,
    .set_root = boehm_set_root,
    .load = boehm_load,
    .store = boehm_store,
    .view = boehm_view,
    .copy = boehm_copy,
    .set_finalizer = boehm_set_finalizer,
    .attach = boehm_attach,
    .detach = boehm_detach,
};

const struct lma_port_runtime lma_boehm_runtime = {
    .abi_version = LMA_PORT_VERSION,
    .open = boehm_open_runtime,
    .set_way = boehm_set_way,
    .tune = boehm_tune,
};
