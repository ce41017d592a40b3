/* The Boehm-Demers-Weiser collector, 8.2 or later, as a collector port.
 *
 * It is conservative, so it promises nothing about garbage. It is off except where the trace lets it work. Incremental
 * mode begins with the first event that needs it. The adapter then reports dirty objects itself, unless
 * LMA_BOEHM_DIRTY_PAGES is `protected`, and a time limit of zero makes marking independent of the clock. */
#include "library.h"
#include "kinds.h"
#include "detours.h"

enum { FIRST_DETOUR_WAY = 16 };

static _Thread_local struct {
    int way;
    /* What the lab has retained, in an uncollectable array. It releases all at once. */
    void **retained;
    size_t retained_count, released_count, room;
} boehm_thread;

/* Each group of roots is twice as large as the one before, and is known to the collector in the next of three ways. */
static void **_Atomic boehm_root_groups[32];

static void boehm_open_runtime(const struct lma_runtime_host *host)
{
    boehm.runtime = host;
}

/* The collector aborts on purpose if it has no memory to set one of these up, so that is done before any refusal. */
static void boehm_make_tables(void)
{
    void *object = GC_malloc(1), *link = object;
    boehm_describe(1);
    GC_register_finalizer(object, boehm_resurrect, NULL, NULL, NULL), GC_register_finalizer(object, NULL, NULL, NULL, NULL);
    GC_general_register_disappearing_link(&link, object), GC_unregister_disappearing_link(&link);
    GC_register_long_link(&link, object), GC_unregister_long_link(&link);
    GC_free(object);
}

static int boehm_open(const struct lma_host *host)
{
    const char *dirty_pages = getenv("LMA_BOEHM_DIRTY_PAGES");
    boehm.host = host;
    setenv("GC_MARKERS", "1", 0);
    /* Otherwise it would depend on the kernel whether the collector protects pages or asks which are dirty. */
    setenv("GC_USE_GETWRITEWATCH", "0", 0);
    GC_set_manual_vdb_allowed(!dirty_pages || strcmp(dirty_pages, "protected"));
    GC_set_finalize_on_demand(1);
    GC_init();
    if (GC_allow_register_threads)
        GC_allow_register_threads();
    GC_set_warn_proc(GC_ignore_warn_proc);
    GC_set_time_limit(0);
    GC_set_rate(1);
    boehm_open_kinds();
    boehm_open_detours();
    boehm_make_tables();
    GC_disable();
    return LMA_OK;
}

static void **boehm_root(uint32_t root)
{
    enum { UNCOLLECTABLE, REGISTERED, FROM_STATIC_DATA, PLACES };
    int group = 62 - __builtin_clzll(root + 2ULL);
    size_t count = (size_t)2 << group, bytes = count * sizeof(void *);
    if (!boehm_root_groups[group]) {
        pthread_mutex_lock(&boehm.lock);
        void **roots = boehm_root_groups[group];
        if (!roots && group % PLACES == REGISTERED && (roots = calloc(1, bytes)))
            GC_add_roots(roots, roots + count);
        boehm_root_groups[group] = roots ? roots : (group % PLACES == UNCOLLECTABLE ? GC_malloc_uncollectable : GC_malloc)(bytes);
        pthread_mutex_unlock(&boehm.lock);
    }
    return &boehm_root_groups[group][root + 2ULL - count];
}

static lma_ref boehm_get_root(uint32_t root)
{
    return boehm_target_of(*boehm_root(root));
}

static void boehm_set_root(uint32_t root, lma_ref target)
{
    void **place = boehm_root(root);
    *place = boehm_pointer_to(target, boehm_thread.way);
    if (GC_base(place))
        GC_end_stubborn_change(place);
    KEEP(target);
}

static void boehm_retain(lma_ref object)
{
    if (boehm_thread.retained_count == boehm_thread.room) {
        size_t bytes = (boehm_thread.room = 2 * boehm_thread.room + 16) * sizeof object;
        void **old = boehm_thread.retained;
        boehm_thread.retained = GC_malloc_uncollectable(bytes);
        for (size_t index = 0; index < boehm_thread.retained_count; index++)
            GC_ptr_store_and_dirty(&boehm_thread.retained[index], old[index]);
        GC_free(old);
    }
    GC_ptr_store_and_dirty(&boehm_thread.retained[boehm_thread.retained_count++], object);
}

static void boehm_release(lma_ref object)
{
    (void)object;
    if (++boehm_thread.released_count == boehm_thread.retained_count) {
        memset(boehm_thread.retained, 0, boehm_thread.retained_count * sizeof object);
        boehm_thread.retained_count = boehm_thread.released_count = 0;
    }
}

static lma_ref boehm_allocate(const struct lma_request *request)
{
    boehm_begin_work();
    if (boehm.eagerness > 0) {
        boehm.host->worked();
        boehm_work(boehm.eagerness);
    }
    struct boehm_object *object = boehm_make_object(request, boehm_thread.way);
    boehm_end_work();
    struct boehm_watch *watch = object ? malloc(sizeof *watch) : NULL;
    if (!watch)
        return NULL;
    boehm_retain(object);
    *watch = (struct boehm_watch){.link = (void *)1, .id = request->id};
    GC_register_long_link(&watch->link, object);
    pthread_mutex_lock(&boehm.lock);
    watch->next = boehm.watches, boehm.watches = watch;
    pthread_mutex_unlock(&boehm.lock);
    if (request->root != LMA_NO_ROOT)
        boehm_set_root(request->root, object);
    GC_invoke_finalizers();
    return object;
}

static void boehm_collect(int work, uint32_t steps)
{
    boehm_begin_work();
    if (work != LMA_FULL && !boehm.is_incremental) {
        GC_enable_incremental();
        boehm.is_incremental = 1;
    }
    if (work == LMA_FULL)
        GC_gcollect();
    else if (work != LMA_FINISH && !atomic_exchange(&boehm.is_in_cycle, 1))
        GC_start_incremental_collection();
    /* Most of its incremental cycles keep the marks of the one before, which is what it has for a minor collection. */
    if (work == LMA_FINISH || work == LMA_MINOR)
        steps = UINT32_MAX;
    while (work != LMA_FULL && steps-- > 0 && GC_collect_a_little())
        ;
    boehm_end_work();
    GC_invoke_finalizers();
}

static void boehm_tune(uint8_t parameter, uint8_t value)
{
    enum { EAGERNESS, FREE_SPACE_DIVISOR, FULL_FREQUENCY, RATE, UNMAPPING, ABANDONING, ATTEMPTS, GROWTH, PARAMETERS };
    boehm_begin_work();
    switch (parameter % PARAMETERS) {
    case EAGERNESS: boehm.eagerness = value; break;
    case FREE_SPACE_DIVISOR: GC_set_free_space_divisor(value + 1u); break;
    case FULL_FREQUENCY: GC_set_full_freq(value); break;
    case RATE: GC_set_rate(value + 1); break;
    case UNMAPPING: GC_gcollect_and_unmap(); break;
    case ABANDONING: boehm_abandon_collection(value); break;
    case ATTEMPTS: GC_set_max_prior_attempts(value % 4); break;
    case GROWTH: GC_expand_hp(4096u * value);
    }
    boehm_end_work();
    GC_invoke_finalizers();
}

static void *boehm_read(void *place)
{
    return *(void **)place;
}

/* Another thread may have found the target of a link dead, and not yet have cleared the link. */
static lma_ref boehm_load(lma_ref reference, uint16_t slot)
{
    struct boehm_object *object = reference;
    void **place = &object->targets[slot];
    return object->is_weak ? GC_call_with_alloc_lock(boehm_read, place) : boehm_target_of(*place);
}

static void boehm_store_link(void **place, lma_ref target, int way)
{
    enum { SHORT, MOVED, LONG };
    if (!GC_unregister_disappearing_link(place))
        GC_unregister_long_link(place);
    void *first_place = *place = target;
    if (!target)
        return;
    if (way % 4 == LONG) {
        GC_register_long_link(place, target);
    } else if (way % 4 == MOVED) {
        GC_general_register_disappearing_link(&first_place, target);
        GC_move_disappearing_link(&first_place, place);
    } else {
        GC_general_register_disappearing_link(place, target);
    }
}

static int boehm_store(lma_ref reference, uint16_t slot, lma_ref target)
{
    struct boehm_object *object = reference;
    void **place = &object->targets[slot];
    int way = boehm_thread.way;
    if (way >= FIRST_DETOUR_WAY)
        boehm_take_detour(way - FIRST_DETOUR_WAY, object->size + object->slots);
    if (object->is_weak) {
        boehm_store_link(place, target, way);
    } else if (way / 2 % 2) {
        GC_ptr_store_and_dirty(place, boehm_pointer_to(target, way));
    } else {
        *place = boehm_pointer_to(target, way);
        GC_end_stubborn_change(place);
    }
    return LMA_OK;
}

/* Between a copy and the report of it, only the stack keeps a target that has moved within one object. */
static int boehm_copy(lma_ref reference, uint16_t slot, lma_ref source, uint16_t from, uint16_t count)
{
    void **to = ((struct boehm_object *)reference)->targets + slot, *targets[count + 1];
    memcpy(targets, ((struct boehm_object *)source)->targets + from, count * sizeof *to);
    memcpy(to, targets, count * sizeof *to);
    GC_end_stubborn_change(reference);
    KEEP(targets);
    return LMA_OK;
}

static void boehm_view(lma_ref reference, struct lma_view *out)
{
    struct boehm_object *object = reference;
    *out = (struct lma_view){object->id, object, object->targets + object->slots};
}

enum { NOTHING_MORE, ALLOCATES, COLLECTS, DEEDS };

static void boehm_finalize(void *reference, void *root)
{
    struct boehm_object *object = reference;
    if ((uintptr_t)root != LMA_NO_ROOT)
        boehm_set_root((uint32_t)(uintptr_t)root, object);
    boehm.host->finalized(object->id);
    int deed = object->finalizer_way % DEEDS;
    if (deed != NOTHING_MORE) {
        boehm_begin_work();
        deed == ALLOCATES ? (void)GC_malloc(5000) : GC_gcollect();
        boehm_end_work();
    }
}

/* The way chooses what the finalizer does, how it is ordered, and whether it replaces another. */
static int boehm_set_finalizer(lma_ref object, uint32_t root)
{
    void (*ways[])BOEHM_REGISTRATION = {GC_register_finalizer_no_order, GC_register_finalizer,
                                        GC_register_finalizer_ignore_self, GC_register_finalizer_unreachable};
    int way = ((struct boehm_object *)object)->finalizer_way = boehm_thread.way;
    if (way >= 12)
        GC_register_finalizer(object, boehm_finalize_in_order, NULL, NULL, NULL);
    if (way >= 14)
        GC_register_finalizer(object, NULL, NULL, NULL, NULL);
    ways[way / DEEDS % 4](object, boehm_finalize, (void *)(uintptr_t)root, NULL, NULL);
    return LMA_OK;
}

static void boehm_set_way(uint8_t way)
{
    boehm_thread.way = way;
}

static void boehm_attach(void)
{
    struct stack_base base;
    boehm.attached_threads++;
    if (GC_get_stack_base(&base) == 0)
        GC_register_my_thread(&base);
}

static void boehm_detach(void)
{
    GC_free(boehm_thread.retained);
    boehm_thread.retained = NULL, boehm_thread.room = 0;
    /* This finishes the current cycle. */
    boehm_begin_work();
    GC_unregister_my_thread();
    boehm_end_work();
    boehm.attached_threads--;
}

const struct lma_port_collector lma_boehm_table = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_INCREMENTAL | LMA_GENERATIONAL | LMA_WEAK_SLOTS | LMA_FINALIZERS | LMA_BULK_COPY | LMA_PINS |
                    LMA_RAW_DATA | LMA_THREADS | LMA_OVERLAPPING | LMA_PRESSURE | LMA_WAYS | LMA_TUNING,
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
    .retain = boehm_retain,
    .release = boehm_release,
};
