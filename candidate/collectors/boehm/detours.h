/* Detours: each uses one part of the collector's interface on objects of its own, and checks the result itself.
 *
 * Those objects hang from the thread's stack alone. Any allocation may fail. */
struct boehm_node {
    struct boehm_node *left, *next, *right;
    uintptr_t stamp;
};
/* No stamp looks like a pointer. */
#define FRESH ((uintptr_t)0xf5e5f5e5f5e5f5e5)
#define FINALIZED (~(uintptr_t)1)
/* Keeps a pointer on the stack or in a register up to here. */
#define KEEP(pointer) ({ __asm__ volatile("" : : "r"(pointer) : "memory"); })

/* The links of objects that must outlive the detour. They hold no pointer, and the collector clears them. */
enum { MOST_WITNESSES = 96 };
struct boehm_witnesses {
    void *links[MOST_WITNESSES];
    int count;
};

static void *boehm_witness(struct boehm_witnesses *all, void *object)
{
    if (object && all->count < MOST_WITNESSES) {
        all->links[all->count] = (void *)1;
        all->count += GC_register_long_link(&all->links[all->count], GC_base(object)) == 0;
    }
    return object;
}

/* Lets the collector work once more, and checks that all are still there. */
static void boehm_hear(struct boehm_witnesses *all, const char *otherwise)
{
    boehm_work(UINT32_MAX);
    for (; all->count > 0; all->count--) {
        void **link = &all->links[all->count - 1];
        boehm_check(GC_unregister_long_link(link) && *link, otherwise);
    }
}

static struct boehm_node *boehm_node(struct boehm_node *next)
{
    struct boehm_node *node = GC_malloc(sizeof *node);
    if (node) {
        boehm_check(boehm_is_filled(node, sizeof *node, 0), "a new object that may hold pointers is not cleared");
        node->stamp = FRESH;
        GC_ptr_store_and_dirty(&node->next, next);
    }
    return node;
}

/* Hangs a new node from this place, and watches that. */
static void boehm_hang(struct boehm_witnesses *all, void *place)
{
    GC_ptr_store_and_dirty(place, boehm_witness(all, boehm_node(NULL)));
}

static void boehm_resurrect(void *object, void *keeper)
{
    GC_ptr_store_and_dirty(&((struct boehm_node *)keeper)->next, object);
}

/* A list whose nodes each leave an entry on the mark stack, which overflows. It may be reached only by a finalizer. */
static void boehm_overflow_mark_stack(struct boehm_witnesses *all, unsigned number)
{
    enum { NODES = 5000 };
    struct boehm_node *volatile head = NULL, *keeper = boehm_node(NULL), *node;
    for (int count = 0; keeper && count < NODES && (node = boehm_node(head)); count++) {
        head = node;
        GC_ptr_store_and_dirty(&node->left, boehm_node(count % 61 ? NULL : boehm_witness(all, boehm_node(NULL))));
        GC_ptr_store_and_dirty(&node->right, boehm_node(NULL));
        /* What was to hang from there is garbage. */
        if (!node->left)
            while (all->count > 0)
                GC_unregister_long_link(&all->links[--all->count]);
    }
    boehm_finalizer registered = NULL;
    for (int round = 0; head && number % 2 && round < 2; round++)
        GC_register_finalizer(head, boehm_resurrect, keeper, &registered, NULL);
    head = registered ? NULL : head, node = NULL;
    boehm_hear(all, "an object in a long list was freed");
    KEEP(keeper), KEEP(head);
}

/* An array of structures, in each of which two words are pointers. */
static void boehm_use_typed_array(struct boehm_witnesses *all, unsigned number)
{
    size_t words = number % 2 ? 70 : 3 + number / 2 % 3, count = (size_t[]){3, 55, 400}[number / 2 % 3], bitmap[2] = {1};
    bitmap[(words - 1) / WORD_BITS] |= (size_t)1 << (words - 1) % WORD_BITS;
    void **array = GC_calloc_explicitly_typed(count, words * sizeof *array, GC_make_descriptor(bitmap, words));
    for (size_t left = count; array && left > 0; left -= 1 + (count - left) / 2 < left ? 1 + (count - left) / 2 : left)
        boehm_hang(all, &array[left * words - 1]), boehm_hang(all, &array[(count - left) * words]);
    boehm_hear(all, "an object that a typed array refers to was freed");
    KEEP(array);
}

static void boehm_use_aligned(struct boehm_witnesses *all, unsigned number)
{
    void **kept[8] = {0};
    for (size_t index = 0; index < 8; index++) {
        size_t alignment = (size_t)32 << index, words = 1 + (number * 37 + index * 101) % (index % 2 ? 9 : 700);
        if (!(kept[index] = boehm_witness(all, GC_memalign(alignment, words * sizeof(void *)))))
            continue;
        boehm_check((uintptr_t)kept[index] % alignment == 0, "GC_memalign has given a misaligned object");
        boehm_check(boehm_is_filled(kept[index], words * sizeof(void *), 0), "an aligned object is not cleared");
        boehm_hang(all, &kept[index][words - 1]);
    }
    boehm_hear(all, "an aligned object or its target was freed");
    KEEP(kept);
}

/* Blocks of all sizes are resized and freed by hand, between collections. Each is filled with its number. */
static void boehm_free_by_hand(struct boehm_witnesses *all, unsigned number)
{
    enum { BLOCKS = 12, ROUNDS = 80 };
    unsigned char *blocks[BLOCKS] = {0};
    size_t sizes[BLOCKS] = {0};
    for (unsigned round = 0, random = number; round < ROUNDS + BLOCKS; round++) {
        random = random * 1103515245 + 12345;
        size_t index = round < ROUNDS ? (random >> 8) % BLOCKS : round - ROUNDS, size = 1 + (random >> 12) % (40 << index / 2 * 2);
        unsigned char *old = blocks[index], filling = 0x80 + index;
        boehm_check(boehm_is_filled(old, sizes[index], filling), "the contents of an object have changed");
        if (round >= ROUNDS || (old && random >> 30 == 0)) {
            GC_free(old);
            blocks[index] = NULL, sizes[index] = 0;
            continue;
        }
        void *(*allocate[])(size_t) = {GC_malloc, GC_malloc_atomic, GC_malloc_uncollectable};
        unsigned char *moved = old ? GC_realloc(old, size) : allocate[index % 3](size);
        if (!moved)
            continue;
        boehm_check(boehm_is_filled(moved, size < sizes[index] ? size : sizes[index], filling), "GC_realloc has lost contents");
        boehm_check(old || index % 3 == 1 || boehm_is_filled(moved, size, 0), "a new object that may hold pointers is not cleared");
        blocks[index] = memset(moved, filling, sizes[index] = size);
        if (round % 32 == 31)
            boehm_work(number % 2 ? UINT32_MAX : 3);
    }
    (void)all;
}

/* Nothing that the collector can see refers to these, and they have to keep their targets. */
static void boehm_use_uncollectable(struct boehm_witnesses *all, unsigned number)
{
    volatile uintptr_t hidden[6];
    for (size_t index = 0; index < 6; index++) {
        size_t words = (1 + number % 3) << index * 2;
        void **block = GC_malloc_uncollectable(words * sizeof *block);
        if (index == 3)
            boehm_work(number % 4);
        if ((hidden[index] = ~(uintptr_t)block), block)
            boehm_hang(all, &block[words - 1]);
    }
    boehm_hear(all, "an object that an uncollectable one refers to was freed");
    for (size_t index = 0; index < 6; index++)
        GC_free((void *)~hidden[index]);
}

static void boehm_use_batches(struct boehm_witnesses *all, unsigned number)
{
    size_t size = 16 << number % 7;
    void **batch = GC_malloc_many(size);
    for (void **object = batch; object; object = *object)
        boehm_check(boehm_is_filled(boehm_witness(all, object + 1), size - sizeof *object, 0), "an object of a batch is not cleared");
    boehm_hear(all, "an object of a batch was freed");
    KEEP(batch);
}

struct boehm_descent { struct boehm_witnesses *all; unsigned depth; };
static void *boehm_descend(void *argument);

static void *boehm_descend_while_blocking(void *argument)
{
    return GC_call_with_gc_active(boehm_descend, argument);
}

/* Each frame holds an object. Between some of them, the thread has told the collector that it is blocked. */
static void *boehm_descend(void *argument)
{
    struct boehm_descent below = *(struct boehm_descent *)argument;
    struct boehm_node *node = boehm_witness(below.all, boehm_node(NULL));
    if (below.depth-- == 0)
        boehm_hear(below.all, "an object that the stack or a register refers to was freed");
    else
        below.depth % 5 == 3 ? GC_do_blocking(boehm_descend_while_blocking, &below) : boehm_descend(&below);
    KEEP(node);
    return NULL;
}

static void boehm_use_stack(struct boehm_witnesses *all, unsigned number)
{
    boehm_descend(&(struct boehm_descent){all, 2 + number % 16});
}

static void boehm_finalize_in_order(void *object, void *data)
{
    struct boehm_node *node = object, *own = data;
    boehm_check(node->stamp == FRESH, "an object was finalized twice, or freed before its finalizer ran");
    boehm_check(!node->next || node->next->stamp == FRESH, "an object was finalized before one that refers to it");
    boehm_check(!own || own->stamp == FRESH, "the data of a finalizer was freed");
    node->stamp = FINALIZED;
}

/* Lists whose finalizers must run from head to tail. They do so in later collections. */
static void boehm_order_finalizers(struct boehm_witnesses *all, unsigned number)
{
    for (unsigned list = 0; list < 2 + number % 40; list++) {
        struct boehm_node *node = NULL;
        for (unsigned length = 0; length < 3 && (node = boehm_node(node)); length++) {
            GC_ptr_store_and_dirty(&node->left, list % 2 ? node : NULL);
            (list % 2 ? GC_register_finalizer_ignore_self : GC_register_finalizer)(node, boehm_finalize_in_order, boehm_node(NULL), NULL, NULL);
        }
    }
    boehm_hear(all, "");
    for (int count = 0; count < 300 && boehm_node(NULL); count++)
        ;
}

/* The table of links grows, and its entries move, while their targets stay reachable. */
static void boehm_use_links(struct boehm_witnesses *all, unsigned number)
{
    enum { LINKS = 200 };
    void *links[2 * LINKS], **places[LINKS];
    struct boehm_node *head = NULL, *node;
    unsigned count = 0;
    for (; count < LINKS && (node = boehm_node(head)); count++) {
        head = node, links[count] = links[LINKS + count] = (void *)1, places[count] = &links[count];
        if (GC_general_register_disappearing_link(places[count], node))
            break;
        if (count == number % LINKS)
            boehm_work(number % 5);
        if (count % 2 && !GC_move_disappearing_link(places[count / 2], &links[LINKS + count / 2]))
            places[count / 2] = &links[LINKS + count / 2];
    }
    boehm_hear(all, "");
    while (count-- > 0)
        boehm_check(GC_unregister_disappearing_link(places[count]) && *places[count], "a link to a reachable object has disappeared");
    KEEP(head);
}

/* Objects that are described by their class, as those of gcj are. */
static void boehm_use_classes(struct boehm_witnesses *all, unsigned number)
{
    enum { BITMAP_TAG = 1 };
    /* The highest bit stands for the first word. */
    static const size_t class[] = {0, (size_t)1 << (WORD_BITS - 2) | (size_t)1 << (WORD_BITS - 4) | BITMAP_TAG};
    void **head = NULL, **object;
    for (unsigned count = 0; GC_gcj_malloc && count < 40 && (object = GC_gcj_malloc(32 << (number + count % 2 * 7) % 9, class)); count++) {
        GC_ptr_store_and_dirty(&object[1], head);
        boehm_hang(all, &(head = object)[3]);
    }
    boehm_hear(all, "an object that a gcj object refers to was freed");
    KEEP(head);
}

static void boehm_disclaim(void *object, void *unused)
{
    struct boehm_node *target = *(struct boehm_node **)object;
    boehm_check(!target || target->stamp == FRESH, "an object was freed before the sweep finalized one that refers to it");
    (void)unused;
}

/* Objects that the sweep finalizes. */
static void boehm_use_disclaiming(struct boehm_witnesses *all, unsigned number)
{
    static const struct { boehm_finalizer function; void *data; } closure = {boehm_disclaim, NULL};
    void *kept[8] = {0}, *object;
    for (unsigned count = 0; GC_finalized_malloc && count < 100 && (object = GC_finalized_malloc(8 << number % 6, &closure)); count++)
        if (count < 8)
            boehm_hang(all, kept[count] = boehm_witness(all, object));
        else
            GC_ptr_store_and_dirty(object, boehm_node(NULL));
    boehm_hear(all, "a reachable object with a disclaim procedure, or its target, was freed");
    KEEP(kept);
}

static int boehm_toggle(void *object)
{
    enum { DROP, STRONG };
    return ((struct boehm_node *)object)->stamp == FRESH ? STRONG : DROP;
}

/* Objects that only the table of toggle references holds. */
static void boehm_use_toggles(struct boehm_witnesses *all, unsigned number)
{
    volatile uintptr_t hidden[48];
    unsigned count = 0;
    for (struct boehm_node *node; GC_toggleref_add && count <= number % 48 && (node = boehm_node(NULL)) && !GC_toggleref_add(node, 1);)
        hidden[count++] = ~(uintptr_t)boehm_witness(all, node), boehm_hang(all, &node->next);
    boehm_hear(all, "an object with a strong toggle reference, or its target, was freed");
    while (count-- > 0)
        ((struct boehm_node *)~hidden[count])->stamp = FINALIZED;
}

/* Areas of roots that come, grow and go. */
static void boehm_use_root_areas(struct boehm_witnesses *all, unsigned number)
{
    enum { AREAS = 6, WORDS = 8 };
    void *(*areas)[WORDS] = calloc(AREAS, sizeof *areas);
    if (!areas)
        return;
    for (int area = 0; area < AREAS; area++)
        GC_add_roots(areas[area], areas[area] + WORDS / 2), GC_add_roots(areas[area], areas[area] + WORDS - 1);
    GC_remove_roots(areas[number % AREAS], areas[number % AREAS] + WORDS);
    for (unsigned area = 0; area < AREAS; area++)
        for (int word = 0; word < WORDS - 1 && area != number % AREAS; word += WORDS - 2)
            areas[area][word] = boehm_witness(all, boehm_node(NULL));
    boehm_hear(all, "an object that a registered root refers to was freed");
    GC_remove_roots(areas, areas + AREAS);
    free(areas);
}

/* A list grows while collections are begun and given up. */
static void boehm_abandon_collections(struct boehm_witnesses *all, unsigned number)
{
    struct boehm_node *head = boehm_node(NULL);
    for (struct boehm_node *node = head; node && all->count < 12; node = node->next)
        boehm_abandon_collection((number + 3 * all->count) % 40), boehm_hang(all, &node->next);
    boehm_hear(all, "an object was freed after a collection was given up");
    KEEP(head);
}

/* Objects of many pages, which only a pointer to their last word keeps, while the heap grows and is unmapped. */
static void boehm_use_large_objects(struct boehm_witnesses *all, unsigned number)
{
    void **volatile ends[4] = {0};
    for (size_t index = 0; index < 8 && GC_get_all_interior_pointers(); index++) {
        size_t words = (511 + number % 4) << (index + number) % 8;
        void **block = GC_malloc(words * sizeof *block);
        boehm_check(!block || boehm_is_filled(block, words * sizeof *block, 0), "a large object is not cleared");
        if (block && index % 2)
            boehm_hang(all, ends[index / 2] = boehm_witness(all, block + words - 1));
        else if (block)
            memset(block, 0xee, words * sizeof *block);
        if (index == number % 8)
            GC_gcollect_and_unmap(), GC_gcollect_and_unmap();
    }
    boehm_hear(all, "a large object or its target was freed");
    KEEP(ends);
}

static void boehm_open_detours(void)
{
    if (GC_init_gcj_malloc)
        GC_init_gcj_malloc(0, NULL);
    if (GC_init_finalized_malloc)
        GC_init_finalized_malloc();
    if (GC_set_toggleref_func)
        GC_set_toggleref_func(boehm_toggle);
}

/* The `number` varies what the detour does. */
static void boehm_take_detour(unsigned which, unsigned number)
{
    static void (*const detours[])(struct boehm_witnesses *, unsigned) = {
        boehm_overflow_mark_stack, boehm_use_typed_array, boehm_use_aligned, boehm_free_by_hand, boehm_use_uncollectable,
        boehm_use_batches, boehm_use_stack, boehm_order_finalizers, boehm_use_links, boehm_use_classes, boehm_use_disclaiming,
        boehm_use_toggles, boehm_use_root_areas, boehm_abandon_collections, boehm_use_large_objects,
    };
    struct boehm_witnesses all = {.count = 0};
    boehm_begin_work();
    detours[which % (sizeof detours / sizeof *detours)](&all, number);
    boehm_end_work();
    GC_invoke_finalizers();
}
