/* An allocator for Lua. Each block has a header, which names the object that the block belongs to, and so shows when
 * that is freed.
 *
 * The model knows nothing of Lua's stacks, strings and prototypes. So that faults in them show too, a block always
 * moves when it is resized, has a guard behind it, and is poisoned and kept for a while after it was freed. */
struct header {
    uint64_t id;   /* 0 for a block whose end means nothing */
    uint32_t root; /* for its finalizer */
    uint16_t slots;
    uint8_t form, key, variant, finalizer_way;
    uint8_t is_weak : 1, has_finalizer : 1, has_mode_while_strong : 1;
};

struct lua_block {
    _Alignas(16) struct header header;
    size_t size;
};

/* Taken for a type tag, either filling says that the value is a pointer. Taken for a colour, the poison is white. */
enum { UNINITIALISED = 0xcd, POISON = 0xdd, GUARD = 0xfd };
enum { GUARD_BYTES = 32, QUARANTINED_BLOCKS = 2048, MOST_QUARANTINED_BYTES = 1 << 14 };
/* Where a collectable object has its type, and where a thread has it. These bytes are not poisoned, so that the
 * collector goes on to mark a freed object, which is a write. */
enum { TYPE_OFFSET = 8, THREAD_TYPE_OFFSET = 16 };

static struct {
    const struct lma_host *host;
    const struct lma_runtime_host *runtime;
    struct header *newest_userdata, *newest_thread;
    size_t thread_offset; /* of a lua_State from its header */
    /* Whether the current call can fail, and whether a request has failed in it. */
    int may_refuse, has_refused;
    struct lua_block *quarantine[QUARANTINED_BLOCKS];
    size_t freed, in_use;
} blocks;

/* Prepares an operation without any refusal, so that the requests are counted from the start of the operation itself. */
#define UNREFUSED(...) do { \
    int could_refuse = blocks.may_refuse; \
    blocks.may_refuse = 0, __VA_ARGS__, blocks.may_refuse = could_refuse; \
} while (0)

static void lua_check(int holds, const char *otherwise)
{
    if (!holds)
        blocks.runtime->failed(otherwise);
}

static int lua_is_filled(const unsigned char *bytes, size_t size, int filling)
{
    return size == 0 || (bytes[0] == filling && !memcmp(bytes, bytes + 1, size - 1));
}

static void lua_check_poison(const struct lua_block *freed)
{
    const unsigned char *bytes = (const unsigned char *)(freed + 1);
    size_t size = ~freed->size, head = size <= THREAD_TYPE_OFFSET ? size : THREAD_TYPE_OFFSET + 1;
    int is_intact = lua_is_filled(bytes + head, size - head, POISON);
    for (size_t at = 0; at < head; at++)
        is_intact &= at == TYPE_OFFSET || at == THREAD_TYPE_OFFSET || bytes[at] == POISON;
    lua_check(is_intact, "Lua has written to a block after it freed it");
}

static void lua_check_quarantine(void)
{
    for (size_t index = 0; index < QUARANTINED_BLOCKS && blocks.quarantine[index]; index++)
        lua_check_poison(blocks.quarantine[index]);
}

static void lua_quarantine(struct lua_block *freed)
{
    unsigned char *bytes = (unsigned char *)(freed + 1), type = bytes[TYPE_OFFSET], thread = bytes[THREAD_TYPE_OFFSET];
    size_t size = freed->size;
    lua_check(lua_is_filled(bytes + size, GUARD_BYTES, GUARD), "Lua has written past the end of a block");
    /* The compiler must not know that nothing reads it. */
    __asm__ volatile("" : : "r"(memset(bytes, POISON, size)) : "memory");
    bytes[TYPE_OFFSET] = type, bytes[THREAD_TYPE_OFFSET] = thread;
    freed->size = ~size;
    if (size <= MOST_QUARANTINED_BYTES) {
        struct lua_block **place = &blocks.quarantine[blocks.freed++ % QUARANTINED_BLOCKS], *oldest = *place;
        *place = freed;
        if ((freed = oldest))
            lua_check_poison(oldest);
    }
    free(freed);
}

/* As realloc. */
static struct lua_block *lua_move(struct lua_block *old, size_t size)
{
    struct lua_block *moved = NULL;
    if (size > 0) {
        if (!(moved = malloc(sizeof *moved + size + GUARD_BYTES)))
            return NULL;
        memset(moved + 1, UNINITIALISED, size);
        memset((char *)(moved + 1) + size, GUARD, GUARD_BYTES);
        if (old)
            memcpy(moved, old, sizeof *old + (old->size < size ? old->size : size));
    }
    if (old)
        lua_quarantine(old);
    return moved;
}

void __asan_init(void) __attribute__((weak));

/* AddressSanitizer also sees reads of a freed block, but only if that goes back to it. */
static int lua_checks_blocks(void)
{
    return blocks.runtime->is_checked && !__asan_init;
}

static void *lua_memory(void *unused, void *address, size_t old_size, size_t size)
{
    (void)unused;
    struct lua_block *old = address ? (struct lua_block *)address - 1 : NULL, *moved = NULL;
    if (old && old->size != old_size) {
        blocks.runtime->failed(old->size > SIZE_MAX / 2 ? "Lua has freed a block twice" : "Lua has mistaken the size of a block");
        return NULL;
    }
    if (size == 0) {
        if (old && old->header.id)
            blocks.host->freed(old->header.id);
        blocks.in_use -= old != NULL;
        lua_checks_blocks() ? (void)lua_move(old, 0) : free(old);
        return NULL;
    }
    if (size < SIZE_MAX / 2 && (!blocks.may_refuse || blocks.runtime->may_allocate()))
        moved = lua_checks_blocks() ? lua_move(old, size) : realloc(old, sizeof *old + size);
    if (!moved) {
        blocks.has_refused = 1;
        return NULL;
    }
    moved->size = size;
    if (!address) {
        moved->header = (struct header){0};
        blocks.in_use++;
        /* For a new block, the old size is the type of what it is for. */
        if (old_size == LUA_TUSERDATA)
            blocks.newest_userdata = &moved->header;
        if (old_size == LUA_TTHREAD)
            blocks.newest_thread = &moved->header;
    }
    return moved + 1;
}

static struct header *lua_header(State *state, int index)
{
    char *pointer = (char *)lua_topointer(state, index);
    switch (lua_type(state, index)) {
    case LUA_TUSERDATA: return *(struct header **)pointer;
    case LUA_TTHREAD: return (struct header *)(pointer - blocks.thread_offset);
    default: return &((struct lua_block *)pointer - 1)->header;
    }
}
