/* Each do_ function makes one call and checks the answer. Null is never a fault by itself. */

enum pattern { RANDOM, ZEROS, ONES, EVEN_BITS, ODD_BITS, WALKING_BIT };
enum entry { ALIGNED_ALLOC, POSIX_MEMALIGN, MEMALIGN };

/* Object 0 stands for null, and for the result of a call that is expected to fail. */
static struct block {
    unsigned char *_Atomic address;
    _Atomic size_t extent, changes;
    size_t size, align;
    uint64_t seed;
    enum pattern pattern;
} blocks[OBJECTS + 1];
static _Atomic long refusals;

static void set_contents(struct block *block, long object, enum pattern pattern, uint64_t seed)
{
    uint64_t mixed = ((SEED ^ seed << 32) + object) * 0x9e3779b97f4a7c15;
    block->seed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15;
    block->pattern = pattern;
}

static unsigned char content(const struct block *block, size_t offset)
{
    static const unsigned char plain[] = {[ONES] = 0xff, [EVEN_BITS] = 0x55, [ODD_BITS] = 0xaa};
    if (block->pattern == RANDOM)
        return (block->seed + offset / 8 * 0x9e3779b97f4a7c15) >> offset % 8 * 8 | 1;
    return block->pattern == WALKING_BIT ? 1 << offset % 8 : plain[block->pattern];
}

/* Visits the start and the end of a large block, and samples in between. */
static size_t next_offset(size_t offset, size_t size)
{
    if (++offset < WHOLE || offset + 4096 >= size || offset % 4096 % 64 || offset % 4096 == 0)
        return offset;
    size_t step = ((size_t)1 << (63 - __builtin_clzl(offset))) / 16;
    offset += (step < 4096 ? 4096 : step) - 64;
    return offset + 4096 < size ? offset : size - 4096;
}

/* It seldom writes, so that threads do not meet here. */
static void note_progress(void)
{
    if (!has_progressed)
        has_progressed = 1;
}

/* Single steps through a block's contents would take minutes. */
#ifdef PAUSES
static void resume_stepping(int is_on);
#else
#define resume_stepping(is_on)
#endif

static void fill(struct block *block)
{
    unsigned char *address = block->address;
    resume_stepping(0);
    note_progress();
    for (size_t offset = 0; offset < block->size; offset = next_offset(offset, block->size))
        address[offset] = content(block, offset);
    resume_stepping(1);
}

static void compare(long object, const struct block *block, const unsigned char *address, size_t end, const char *when)
{
    resume_stepping(0);
    note_progress();
    for (size_t offset = 0; offset < block->size && offset < end; offset = next_offset(offset, block->size))
        if (address[offset] != content(block, offset))
            FAIL("%s, byte %zu of object %ld is %#04x and not %#04x", when, offset, object, address[offset], content(block, offset));
    resume_stepping(1);
}

static size_t natural_align(size_t size)
{
    return MIN_ALIGN ? MIN_ALIGN : size >= 16 ? 16 : size >= 8 ? 8 : size >= 4 ? 4 : size >= 2 ? 2 : 1;
}

/* Takes no lock, which would hide races. A block that changes while it is looked at is passed over. */
static void admit(long object, struct block *block, unsigned char *address, size_t size, size_t align)
{
    size_t extent = size, top = (size_t)1 << 47;
    if (size >= top || (uintptr_t)address >= top - size)
        FAIL("a request for %zu bytes got %p, which cannot hold them", size, address);
    if ((uintptr_t)address % align)
        FAIL("object %ld at %p is not aligned to %zu", object, address, align);
    if (heap.usable_size && ((extent = heap.usable_size(address)) < size || extent >= top - (uintptr_t)address))
        FAIL("object %ld has %zu bytes, and a usable size of %zu", object, size, extent);
    block->extent = size ? extent : ZERO_SIZE_UNIQUE * (extent ? extent : 1);
    block->address = address;
    resume_stepping(0);
    for (struct block *other = blocks; other <= blocks + OBJECTS && block->extent; other++) {
        size_t changes = other->changes;
        unsigned char *start = other->address, *end = start + other->extent;
        if (other != block && start && start < end && start < address + block->extent && address < end && changes == other->changes)
            FAIL("object %ld at %p overlaps object %ld at %p", object, address, (long)(other - blocks), start);
    }
    resume_stepping(1);
}

static void *retire(long object)
{
    struct block *block = &blocks[object];
    unsigned char *address = block->address;
    if (address)
        compare(object, block, address, SIZE_MAX, "while it was live");
    block->address = NULL;
    block->changes++;
    return address;
}

static void created(long object, void *address, size_t size, size_t align, int is_zeroed)
{
    struct block unexpected = {0}, *block = object ? &blocks[object] : &unexpected;
    refusals += !address && object && size;
    if (!address)
        return;
    block->size = size;
    block->align = align;
    admit(object, block, address, size, align ? align : natural_align(size));
    set_contents(block, object, ZEROS, 0);
    if (is_zeroed)
        compare(object, block, address, size, "after calloc");
    set_contents(block, object, RANDOM, 0);
    fill(block);
    if (!object)
        heap.free(address);
}

void do_malloc(long object, size_t size)
{
    created(object, heap.malloc(size), size, 0, 0);
}

void do_calloc(long object, size_t count, size_t size)
{
    size_t total = size && count > SIZE_MAX / size ? SIZE_MAX : count * size;
    created(object, heap.calloc ? heap.calloc(count, size) : heap.malloc(total), total, 0, heap.calloc != NULL);
}

void do_aligned(long object, enum entry via, size_t align, size_t size)
{
    void *(*returning)(size_t, size_t) = (via == MEMALIGN || !heap.aligned_alloc) && heap.memalign ? heap.memalign : heap.aligned_alloc;
    size_t asked = align < sizeof(void *) ? sizeof(void *) : align;
    void *address;
    if (heap.posix_memalign && (via == POSIX_MEMALIGN || !returning))
        created(object, heap.posix_memalign(&address, asked, size) ? NULL : address, size, align, 0);
    else if (returning)
        created(object, returning(asked, size), size, align, 0);
    else
        do_malloc(object, size + align - 1 < size ? SIZE_MAX : size + align - 1);
}

static void *realloc_by_copying(void *old, size_t old_size, size_t size)
{
    void *moved = heap.malloc(size);
    if (moved && old) {
        memmove(moved, old, old_size < size ? old_size : size);
        heap.free(old);
    }
    return moved;
}

void do_realloc(long object, size_t size)
{
    struct block *block = &blocks[object];
    unsigned char *old = retire(object);
    unsigned char *moved = heap.realloc ? heap.realloc(old, size) : realloc_by_copying(old, block->size, size);
    if (!old) {
        created(object, moved, size, 0, 0);
    } else if (moved) {
        admit(object, block, moved, size, REALLOC_KEEPS_ALIGNMENT && heap.realloc && block->align > 1 ? block->align : natural_align(size));
        compare(object, block, moved, size, "after realloc");
        block->size = size;
        fill(block);
    } else if (size || REALLOC_ZERO_KEEPS || !heap.realloc) {
        refusals += size && size < (size_t)1 << 47;
        admit(object, block, old, block->size, 1);
        compare(object, block, old, SIZE_MAX, "after a failed realloc");
    }
}

void do_free(long object)
{
    void *address = retire(object);
    if (address || !object)
        heap.free(address);
}

void do_free_batch(size_t count, const long *objects)
{
    void *addresses[count];
    size_t live = 0;
    for (size_t index = 0; index < count; index++)
        live += (addresses[live] = retire(objects[index])) != NULL;
    if (heap.free_batch)
        heap.free_batch(addresses, live);
    for (size_t index = 0; index < live && !heap.free_batch; index++)
        heap.free(addresses[index]);
}

void do_check(long object)
{
    if (blocks[object].address)
        compare(object, &blocks[object], blocks[object].address, SIZE_MAX, "while it was live");
}

void do_check_all(void)
{
    for (long object = 1; object <= OBJECTS; object++)
        do_check(object);
}

void do_write(long object, enum pattern pattern, uint64_t seed)
{
    do_check(object);
    set_contents(&blocks[object], object, pattern, seed);
    if (blocks[object].address)
        fill(&blocks[object]);
}

void notify(void (*function)(void))
{
    if (function)
        function();
}
