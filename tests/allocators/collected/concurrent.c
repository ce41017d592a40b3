/* A concurrent mark-and-sweep collector that keeps a snapshot of the graph at the start of each cycle.
 *
 * While it marks, the mutators shade each reference that they give up, and allocate black. The collector waits for their
 * current calls to end: so that no call misses the start of the cycle, and before it takes the marking for complete.
 *
 * A cycle runs on the thread that asks for it, or with MARKER=own in the environment on a thread of the collector. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <lma_port.h>

enum { MOST_ROOTS = 1 << 21, MOST_THREADS = 64 };

struct object {
    struct object *next, *next_grey;
    uint64_t id;
    /* It is marked if this is the number of the current cycle. */
    _Atomic unsigned cycle, retained;
    uint16_t slots;
    struct object *_Atomic targets[]; /* and then the data */
};

static const struct lma_host *host;
static const char *chosen_defect;
#define DEFECT(name) (!strcmp(chosen_defect, name))

static struct object *_Atomic roots[MOST_ROOTS], *_Atomic all, *_Atomic greys;
static _Atomic uint32_t root_count;
/* Twice the number of the cycle, and one more while it marks. */
static _Atomic unsigned phase;
/* One for each thread, which is odd while that is in a call. */
static _Atomic unsigned all_calls[MOST_THREADS], thread_count = 1;
static _Thread_local _Atomic unsigned *calls = all_calls;
static pthread_mutex_t collecting = PTHREAD_MUTEX_INITIALIZER;

static struct {
    int is_there;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned asked, done;
} marker = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static void *run_marker(void *unused);

static void attach(void)
{
    calls = &all_calls[thread_count++ % MOST_THREADS];
}

static int open_heap(const struct lma_host *the_host)
{
    host = the_host;
    chosen_defect = getenv("DEFECT") ? getenv("DEFECT") : "";
    pthread_t thread;
    marker.is_there = getenv("MARKER") && !strcmp(getenv("MARKER"), "own");
    return marker.is_there ? pthread_create(&thread, NULL, run_marker, NULL) : LMA_OK;
}

static void push(struct object *_Atomic *list, struct object *object, struct object **link)
{
    *link = *list;
    while (!atomic_compare_exchange_strong(list, link, object))
        ;
}

static void shade(struct object *object)
{
    unsigned now = phase;
    if (object && now % 2 && atomic_exchange(&object->cycle, now / 2) != now / 2)
        push(&greys, object, &object->next_grey);
}

static void handshake(void)
{
    unsigned count = DEFECT("handshake_with_one_mutator") ? 1 : thread_count;
    for (unsigned thread = 0; thread < count && thread < MOST_THREADS; thread++)
        for (unsigned seen = all_calls[thread]; seen % 2 && all_calls[thread] == seen;)
            sched_yield();
}

static struct object *take_greys(void)
{
    if (!DEFECT("grey_list_is_not_atomic"))
        return atomic_exchange(&greys, NULL);
    struct object *taken = greys;
    greys = NULL;
    return taken;
}

static void mark(void)
{
    phase += 3;
    if (!DEFECT("no_first_handshake"))
        handshake();
    for (struct object *it = all; it; it = it->next)
        if (it->retained)
            shade(it);
    for (uint32_t root = 0; root < root_count; root++)
        shade(roots[root]);
    do {
        for (struct object *it; (it = take_greys());)
            for (; it; it = it->next_grey)
                for (int slot = 0; slot < it->slots; slot++)
                    shade(it->targets[slot]);
        if (!DEFECT("no_last_handshake"))
            handshake();
    } while (greys && !DEFECT("ends_with_greys_left"));
    phase--;
    /* A barrier that began during this cycle must not end during the next. */
    handshake();
    greys = NULL;
}

static void run_cycle(void)
{
    pthread_mutex_lock(&collecting);
    mark();
    for (struct object *next = atomic_exchange(&all, NULL), *it; (it = next);) {
        next = it->next;
        if (it->cycle == phase / 2) {
            push(&all, it, &it->next);
        } else {
            host->freed(it->id);
            free(it);
        }
    }
    pthread_mutex_unlock(&collecting);
}

static void *run_marker(void *unused)
{
    for (pthread_mutex_lock(&marker.lock);; pthread_cond_broadcast(&marker.changed)) {
        while (marker.done == marker.asked)
            pthread_cond_wait(&marker.changed, &marker.lock);
        unsigned asked = marker.asked;
        pthread_mutex_unlock(&marker.lock);
        run_cycle();
        pthread_mutex_lock(&marker.lock);
        marker.done = asked;
    }
    return unused;
}

/* Only a full collection waits for the marker. */
static void collect(int work, uint32_t steps)
{
    (void)steps;
    if (!marker.is_there)
        return run_cycle();
    pthread_mutex_lock(&marker.lock);
    unsigned asked = ++marker.asked;
    pthread_cond_broadcast(&marker.changed);
    while (work == LMA_FULL && marker.done < asked)
        pthread_cond_wait(&marker.changed, &marker.lock);
    pthread_mutex_unlock(&marker.lock);
}

static void replace(struct object *_Atomic *place, struct object *target, int has_barrier)
{
    ++*calls;
    if (has_barrier)
        shade(*place);
    *place = target;
    ++*calls;
}

static void set_root(uint32_t root, lma_ref target)
{
    for (uint32_t count = root_count; count <= root; count = root_count)
        if (DEFECT("root_count_is_not_atomic"))
            root_count = root + 1;
        else
            atomic_compare_exchange_strong(&root_count, &count, root + 1);
    replace(&roots[root], target, !DEFECT("root_skips_barrier"));
}

static int store(lma_ref object, uint16_t slot, lma_ref target)
{
    replace(&((struct object *)object)->targets[slot], target, !DEFECT("no_deletion_barrier"));
    return LMA_OK;
}

static lma_ref allocate(const struct lma_request *request)
{
    struct object *object = calloc(1, sizeof *object + request->slots * sizeof object + request->size);
    if (!object || (request->root != LMA_NO_ROOT && request->root >= MOST_ROOTS))
        return free(object), NULL;
    object->id = request->id, object->slots = request->slots, object->retained = 1;
    memcpy(object->targets + object->slots, request->data, request->size);
    ++*calls;
    object->cycle = phase / 2 - DEFECT("allocates_white");
    push(&all, object, &object->next);
    ++*calls;
    if (request->root != LMA_NO_ROOT)
        set_root(request->root, object);
    return object;
}

static void retain(lma_ref object)
{
    ((struct object *)object)->retained++;
}

static void release(lma_ref object)
{
    ++*calls;
    shade(object);
    ((struct object *)object)->retained--;
    ++*calls;
}

static lma_ref get_root(uint32_t root)
{
    return roots[root];
}

static lma_ref load(lma_ref object, uint16_t slot)
{
    return ((struct object *)object)->targets[slot];
}

static void view(lma_ref reference, struct lma_view *out)
{
    struct object *object = reference;
    *out = (struct lma_view){object->id, object, object->targets + object->slots};
}

const struct lma_port_collector lma_port_collector_v1 = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_INCREMENTAL | LMA_THREADS | LMA_CONCURRENT | LMA_OVERLAPPING,
    .cycles = 1,
    .open = open_heap,
    .allocate = allocate,
    .collect = collect,
    .get_root = get_root,
    .set_root = set_root,
    .load = load,
    .store = store,
    .view = view,
    .attach = attach,
};

const struct lma_port_runtime lma_port_runtime_v1 = {.abi_version = LMA_PORT_VERSION, .retain = retain, .release = release};
