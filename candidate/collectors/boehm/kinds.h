/* The kinds of object, how each is allocated, and the pointers that refer to one. */
struct boehm_object {
    uint64_t id;
    uint32_t size;
    uint16_t slots;
    uint8_t is_weak : 1, needs_near_pointer : 1, finalizer_way;
    void *targets[]; /* and then the data */
};

enum { HEAD_WORDS = sizeof(struct boehm_object) / sizeof(void *), WORD_BITS = 64 };
enum { MOST_TYPED_SLOTS = 4000, MOST_SLOTS_OF_OWN_KIND = 12, MOST_BYTES_IN_A_BATCH = 2000 };
/* The way chooses among the first four, unless the form chooses one of the others. */
enum boehm_kind { PLAIN, IGNORING_OFF_PAGE, TYPED, GROWN, TYPED_OFF_PAGE, FROM_BATCH, OWN_KIND, SHRUNK, STRETCHED, KINDS };

/* The mark procedure of OWN_KIND. It may be given an object that is not in use, which has no slots. */
static void *boehm_mark_object(void *address, void *top, void *limit, size_t unused)
{
    struct boehm_object *object = address;
    for (int slot = 0; slot < object->slots && slot < MOST_SLOTS_OF_OWN_KIND; slot++) {
        void *target = __atomic_load_n(&object->targets[slot], __ATOMIC_RELAXED);
        top = target ? GC_mark_and_push(target, top, limit, address) : top;
    }
    return (void)unused, top;
}

static void boehm_open_kinds(void)
{
    enum { TAG_BITS = 2, PROCEDURE_TAG = 2 };
    boehm.own_kind = GC_new_kind(GC_new_free_list(), GC_new_proc(boehm_mark_object) << TAG_BITS | PROCEDURE_TAG, 0, 1);
}

static size_t boehm_describe(uint16_t slots)
{
    size_t bitmap[(HEAD_WORDS + MOST_TYPED_SLOTS) / WORD_BITS + 1] = {0};
    for (size_t word = HEAD_WORDS; word < HEAD_WORDS + (size_t)slots; word++)
        bitmap[word / WORD_BITS] |= (size_t)1 << word % WORD_BITS;
    return GC_make_descriptor(bitmap, HEAD_WORDS + slots);
}

/* `pointers` is the number of slots that the collector has to follow. */
static void *boehm_malloc(enum boehm_kind kind, size_t size, uint16_t pointers)
{
    void *(*plain)(size_t) = pointers ? GC_malloc : GC_malloc_atomic, **first;
    switch (kind) {
    case IGNORING_OFF_PAGE: return (pointers ? GC_malloc_ignore_off_page : GC_malloc_atomic_ignore_off_page)(size);
    case GROWN: case SHRUNK: case STRETCHED:
        first = plain(kind == GROWN ? 1 : kind == SHRUNK ? 3 * size : size - size / 4);
        return first ? GC_realloc(first, size) : NULL;
    case TYPED: case TYPED_OFF_PAGE:
        if (!pointers || pointers > MOST_TYPED_SLOTS)
            break;
        return (kind == TYPED ? GC_malloc_explicitly_typed : GC_malloc_explicitly_typed_ignore_off_page)(size, boehm_describe(pointers));
    case FROM_BATCH:
        if (!pointers || size > MOST_BYTES_IN_A_BATCH)
            break;
        if ((first = GC_malloc_many(size)))
            *first = NULL;
        return first;
    case OWN_KIND:
        if (pointers && pointers <= MOST_SLOTS_OF_OWN_KIND)
            return GC_generic_malloc(size, boehm.own_kind);
    default:;
    }
    return plain(size);
}

static struct boehm_object *boehm_make_object(const struct lma_request *request, int way)
{
    size_t head = sizeof(struct boehm_object) + request->slots * sizeof(void *), size = head + request->size;
    enum boehm_kind kind = request->form % KINDS > GROWN ? request->form % KINDS : way % (GROWN + 1);
    uint16_t pointers = request->hold == LMA_WEAK ? 0 : request->slots;
    struct boehm_object *object = boehm_malloc(kind, size, pointers);
    if (!object)
        return NULL;
    if (boehm.runtime->is_checked) {
        boehm_check(GC_base(object) == object && GC_size(object) >= size, "a new object has another start or size than it should");
        boehm_check(!pointers || boehm_is_filled(object, size, 0), "a new object that may hold pointers is not cleared");
    }
    memset(object, 0, head);
    memcpy((char *)object + head, request->data, request->size);
    object->id = request->id, object->size = request->size, object->slots = request->slots;
    object->is_weak = request->hold == LMA_WEAK, object->needs_near_pointer = kind == IGNORING_OFF_PAGE || kind == TYPED_OFF_PAGE;
    return object;
}

/* In every other way, an edge points to the inside of its target: into its head, or near its end. */
static void *boehm_pointer_to(struct boehm_object *target, int way)
{
    if (!target || way % 2 == 0 || !GC_get_all_interior_pointers())
        return target;
    if (way / 4 % 2 == 0 || target->needs_near_pointer)
        return &target->size;
    return (void *)((((uintptr_t)(target->targets + target->slots) + target->size - 1) & -16) + 1);
}

static lma_ref boehm_target_of(void *pointer)
{
    switch ((uintptr_t)pointer % 16) {
    case 0: return pointer;
    case 1: return GC_base(pointer);
    default: return (char *)pointer - offsetof(struct boehm_object, size);
    }
}
