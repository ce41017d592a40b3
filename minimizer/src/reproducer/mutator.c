/* Plays the table of events. One that needs an object to which the mutator has no way is skipped. */
enum {
    NEW, ROOT, UNROOT, STORE, INIT, COPY, LOAD, HANDLE, PIN, BORROW, WEAK, FINALIZER, PUBLISH, DECOY, COLLECT,
    DETACH, END
};

struct event {
    uint32_t thread, verb, object, other, slot, from, count, size, kind, form, flag;
};
static const struct event *next;

/* References in hand are valid until this rises. */
static long safepoints = 1;
static uint32_t vacant_roots[OBJECTS + 1], vacant_count, pristine;

static uint32_t claim_root(uint32_t id)
{
    if (nodes[id].root == LMA_NO_ROOT)
        root_owners[nodes[id].root = vacant_count ? vacant_roots[--vacant_count] : root_count++] = id;
    return nodes[id].root;
}

static void release_root(struct node *node)
{
    if (node->root != LMA_NO_ROOT && !node->is_rooted && !node->resurrects)
        root_owners[vacant_roots[vacant_count++] = node->root] = 0, node->root = LMA_NO_ROOT;
}

static lma_ref take(uint32_t id, lma_ref found)
{
    nodes[id].held_at = safepoints;
    return nodes[id].held = identified(id, found);
}

static lma_ref acquire(uint32_t id)
{
    if (!id || !nodes[id].targets || nodes[id].held_at == safepoints)
        return nodes[id].held;
    if (nodes[id].is_rooted)
        return take(id, gc->get_root(nodes[id].root));
    begin_search();
    for (uint32_t root = 0; root < root_count; root++)
        if (nodes[root_owners[root]].is_rooted)
            reach(root_owners[root], 0, 0);
    spread(0);
    if (!is_reached(id))
        return NULL;
    uint32_t length = 0;
    for (uint32_t step = id; step; step = nodes[step].parent)
        queue[length++] = step;
    lma_ref found = gc->get_root(nodes[queue[--length]].root);
    for (; length > 0; length--) {
        uint32_t holder = queue[length], slot = nodes[queue[length - 1]].parent_slot;
        found = gc->load(identified(holder, found), port_slot(&nodes[holder], slot));
    }
    return take(id, found);
}

static void allocate(const struct event *event)
{
    uint32_t id = event->object;
    struct node *node = &nodes[id];
    unsigned char *data = malloc(event->size + 1);
    for (uint32_t offset = 0; offset < event->size; offset++)
        data[offset] = content(id, offset);
    *node = (struct node){.slots = event->count, .size = event->size, .hold = event->kind};
    node->root = LMA_NO_ROOT, node->inspected = inspections;
    uint32_t root = event->flag ? claim_root(id) : LMA_NO_ROOT;
    struct lma_request request = {id, data, event->size, root, event->count, event->kind, event->form};
    safepoints++;
    lma_ref object = gc->allocate(&request);
    free(data);
    if (object)
        node->targets = calloc(node->slots + 1, sizeof *node->targets), node->is_rooted = event->flag;
    release_root(node);
    if (has_worked)
        inspect(0);
    if (object)
        take(pristine = id, object);
}

static void store(const struct event *event, lma_ref object, lma_ref target)
{
    struct node *node = &nodes[event->object];
    uint32_t *place = &node->targets[event->slot == LMA_CLASS ? node->slots : event->slot];
    if (node->hold == LMA_EPHEMERON && event->slot != LMA_CLASS) {
        int has_key = peek(object, 0) != NULL;
        if (event->slot == 1 ? !has_key : has_key && gc->store(object, 1, NULL))
            return;
        node->targets[1] = event->slot == 1 ? *place : 0;
    }
    if (pristine != event->object || node->hold != LMA_STRONG || *place)
        pristine = 0;
    if ((pristine && gc->initialise ? gc->initialise : gc->store)(object, event->slot, target) == LMA_OK)
        *place = event->other;
}

static int pin(struct node *node, lma_ref object, int is_pinned)
{
    if (!node->pinned_at == !is_pinned)
        return 1;
    if (gc->pin && gc->pin(object, is_pinned))
        return 0;
    node->pinned_at = is_pinned ? view_of(object).address : NULL, node->is_borrowed = 0;
    return 1;
}

static void edit(const struct event *event)
{
    uint32_t id = event->object, slot = event->slot == LMA_CLASS ? nodes[id].slots : event->slot;
    struct node *node = &nodes[id], *source = &nodes[event->other];
    lma_ref object = acquire(id), other = object ? acquire(event->other) : NULL, found;
    if (!object || (event->other && !other))
        return;
    int roots_it = event->verb == ROOT;
    switch (event->verb) {
    case STORE: case INIT: store(event, object, other); break;
    case COPY:
        if (is_strong(node, 0) && is_strong(source, 0) && !gc->copy(object, slot, other, event->from, event->count))
            memmove(node->targets + slot, source->targets + event->from, event->count * sizeof *node->targets);
        break;
    case LOAD:
        if ((found = gc->load(object, event->slot)) || is_strong(node, slot))
            take(node->targets[slot], found), has_revived |= !is_strong(node, slot);
        break;
    case PIN: pin(node, object, event->flag); break;
    case BORROW:
        if ((roots_it = pin(node, object, 1)))
            node->is_borrowed = 1, node->data_at = view_of(object).data;
        break;
    case WEAK:
        if (gc->set_weak(object, event->flag))
            break;
        node->is_unsettled |= (node->hold == LMA_WEAK) != event->flag;
        node->hold = event->flag ? LMA_WEAK : LMA_STRONG;
        break;
    case FINALIZER:
        if (!node->has_finalizer && !gc->set_finalizer(object, event->flag ? claim_root(id) : LMA_NO_ROOT))
            node->has_finalizer = 1, node->resurrects = event->flag;
        release_root(node);
        break;
    case PUBLISH: roots_it = !gc->publish || !gc->publish(object); break;
    case DECOY:
        node->decoy = (uintptr_t)view_of(other).address;
        memcpy(view_of(object).data, &node->decoy, sizeof node->decoy);
    }
    if (roots_it)
        gc->set_root(claim_root(id), object), node->is_rooted = 1;
}

static void play(const struct event *event)
{
    struct node *node = &nodes[event->object];
    lma_ref found;
    if (event->verb != INIT && event->verb != LOAD)
        pristine = 0;
    switch (event->verb) {
    case NEW: allocate(event); break;
    case COLLECT:
        safepoints++;
        gc->collect(event->kind, event->count);
        inspect(event->kind == LMA_FULL);
        break;
    case UNROOT:
        if (node->is_rooted)
            gc->set_root(node->root, NULL), node->is_rooted = node->is_borrowed = 0, release_root(node);
        break;
    case HANDLE:
        if (node->targets && !node->is_freed && (found = gc->find(event->object)))
            take(event->object, found), has_revived = 1;
        break;
    case DETACH:
        if (event->thread > 0 && gc->detach)
            gc->detach();
        break;
    default: edit(event);
    }
}

/* The threads take turns, in the order of the table. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_passed = PTHREAD_COND_INITIALIZER;

static void *play_thread(void *number)
{
    pthread_mutex_lock(&turn);
    for (int is_attached = !number;; is_attached = 1) {
        while (next->thread != (uintptr_t)number)
            pthread_cond_wait(&turn_passed, &turn);
        if (next->verb == END)
            return NULL;
        if (!is_attached && gc->attach)
            gc->attach();
        has_progressed = 1;
        play(next++);
        pthread_cond_broadcast(&turn_passed);
    }
}

static void bind_candidate(const char *path)
{
    static const struct lma_host host = {on_freed, on_finalized, on_worked};
    if (!(gc = collector_table()) || gc->open(&host))
        CANNOT_TEST("%s is not this kind of collector", path);
}

static void run_scenario(void)
{
    pthread_t thread;
    for (uintptr_t number = 1; number < THREADS; number++)
        pthread_create(&thread, NULL, play_thread, (void *)number);
    play_thread(NULL);
    inspect(0);
}
