/* Reference counts, with trial deletion over the whole heap for cycles. It asks before it takes memory, and collects
 * when it is refused. An object's slots are allocated by its first store. */
#include <stdlib.h>
#include <string.h>

#include <lma_port.h>

struct object {
    struct object *next, **link, **targets, *next_in_work;
    uint64_t id;
    long count, outside;
    uint16_t slots;
    char is_marked, data[];
};

static const struct lma_host *host;
static const struct lma_runtime_host *runtime;
static const char *chosen_defect;
static struct object *all, **roots;
static size_t root_count;

#define DEFECT(name) (!strcmp(chosen_defect, name))
#define EACH_TARGET(holder) \
    for (struct object **slot = holder->targets; slot && slot < holder->targets + holder->slots; slot++) \
        if (*slot)

static void open_runtime(const struct lma_runtime_host *the_host)
{
    runtime = the_host;
}

static int open_heap(const struct lma_host *the_host)
{
    host = the_host;
    chosen_defect = getenv("DEFECT") ? getenv("DEFECT") : "";
    return LMA_OK;
}

static void push(struct object **work, struct object *object)
{
    object->next_in_work = *work, *work = object;
}

static void destroy(struct object *object)
{
    host->freed(object->id);
    if ((*object->link = object->next))
        object->next->link = object->link;
    free(object->targets);
    free(object);
}

static void retain(lma_ref object)
{
    if (object)
        ((struct object *)object)->count++;
}

static void release(lma_ref reference)
{
    struct object *work = NULL, *object = reference;
    if (object && --object->count == 0)
        push(&work, object);
    while ((object = work)) {
        work = object->next_in_work;
        EACH_TARGET(object)
            if (--(*slot)->count == 0 && !DEFECT("children_wait_for_the_collector"))
                push(&work, *slot);
        destroy(object);
    }
}

static void collect(int kind, uint32_t steps)
{
    (void)kind, (void)steps;
    struct object *work = NULL;
    for (struct object *it = all; it; it = it->next)
        it->outside = it->count;
    for (struct object *it = all; it; it = it->next)
        EACH_TARGET(it)
            (*slot)->outside -= *slot != it || !DEFECT("own_edge_counts_as_outside");
    for (struct object *it = all; it; it = it->next)
        if ((it->is_marked = it->outside > 0))
            push(&work, it);
    for (struct object *it; (it = work);) {
        work = it->next_in_work;
        EACH_TARGET(it)
            if (!(*slot)->is_marked)
                (*slot)->is_marked = 1, push(&work, *slot);
    }
    for (struct object *it = all; it; it = it->next)
        if (!it->is_marked) {
            push(&work, it);
            EACH_TARGET(it)
                (*slot)->count--;
        }
    for (struct object *it; (it = work); destroy(it)) {
        work = it->next_in_work;
        if (DEFECT("cycle_is_freed_twice") && it->targets)
            host->freed(it->id);
    }
}

static void *take_memory(size_t size)
{
    if (!runtime->may_allocate()) {
        collect(LMA_FULL, 0);
        if (!runtime->may_allocate())
            return NULL;
    }
    return calloc(1, size);
}

static void replace(struct object **place, lma_ref target)
{
    struct object *old = *place;
    if (!DEFECT("store_of_same_target_is_not_counted") || old != target)
        retain(target);
    *place = target;
    release(old);
}

static void set_root(uint32_t root, lma_ref target)
{
    if (root >= root_count) {
        roots = realloc(roots, 2 * (root + 1) * sizeof *roots);
        while (root_count < 2 * (root + 1))
            roots[root_count++] = NULL;
    }
    replace(&roots[root], target);
}

static lma_ref allocate(const struct lma_request *request)
{
    struct object *object = take_memory(sizeof *object + request->size);
    if (!object)
        return NULL;
    *object = (struct object){all, &all, .id = request->id, .count = 1, .slots = request->slots};
    memcpy(object->data, request->data, request->size);
    if (all)
        all->link = &object->next;
    all = object;
    if (request->root != LMA_NO_ROOT)
        set_root(request->root, object);
    return object;
}

static int store(lma_ref reference, uint16_t slot, lma_ref target)
{
    struct object *object = reference;
    if (!object->targets && !(object->targets = take_memory(object->slots * sizeof object))) {
        if (DEFECT("failed_store_is_counted"))
            retain(target);
        return DEFECT("failed_store_says_it_is_done") ? LMA_OK : LMA_ENOMEM;
    }
    replace(&object->targets[slot], target);
    return LMA_OK;
}

static lma_ref get_root(uint32_t root)
{
    return roots[root];
}

static lma_ref load(lma_ref reference, uint16_t slot)
{
    struct object *object = reference;
    return object->targets ? object->targets[slot] : NULL;
}

static void view(lma_ref reference, struct lma_view *out)
{
    struct object *object = reference;
    *out = (struct lma_view){object->id, object, object->data};
}

const struct lma_port_collector lma_port_collector_v1 = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_COUNTED | LMA_PRESSURE | LMA_RAW_DATA,
    .cycles = 1,
    .open = open_heap,
    .allocate = allocate,
    .collect = collect,
    .get_root = get_root,
    .set_root = set_root,
    .load = load,
    .store = store,
    .view = view,
};

const struct lma_port_runtime lma_port_runtime_v1 = {
    .abi_version = LMA_PORT_VERSION,
    .open = open_runtime,
    .retain = retain,
    .release = release,
};
