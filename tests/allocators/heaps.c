/* An allocator with heaps, marks and many ways to resize and to free. $DEFECT names what is wrong with it.
 * It aborts at any call that its description in heaps.toml does not allow, so it also tests the lab. */
#include <assert.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { LIVE = 0x11fe11fe };

struct heap {
    int magic;
    pthread_t owner;
    size_t marks, count;
    struct block *newest;
};

struct block {
    void *chunk;
    struct heap *heap;
    struct block *older, *newer;
    size_t size, capacity, align, depth;
    int magic, is_zeroed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *latest;
static __thread int is_attached;

static int has(const char *defect)
{
    static const char *wanted;
    wanted = wanted ?: getenv("DEFECT") ?: "";
    return !strcmp(wanted, defect);
}

static struct block *header(char *address)
{
    struct block *block = (struct block *)address - 1;
    assert(block->magic == LIVE);
    return block;
}

static struct heap *own(struct heap *heap)
{
    assert(heap->magic == LIVE && pthread_equal(heap->owner, pthread_self()));
    return heap;
}

static void *make(struct heap *heap, size_t size, size_t align, int is_zeroed)
{
    size_t unit = align > 16 ? align : 16, capacity = (size + 32) & -32;
    char *chunk = size < 1ul << 40 ? malloc(sizeof(struct block) + unit + capacity) : NULL;
    assert(is_attached);
    if (!chunk)
        return NULL;
    char *address = (char *)(((uintptr_t)chunk + sizeof(struct block) + unit - 1) & -unit);
    struct block *block = (struct block *)address - 1;
    if (is_zeroed)
        memset(address, 0, has("realloc") ? size : capacity);
    pthread_mutex_lock(&lock);
    *(latest = block) = (struct block){chunk, heap, NULL, NULL, size, capacity, align, 0, LIVE, is_zeroed};
    if (heap) {
        block->depth = heap->marks, block->older = heap->newest, heap->newest = block, heap->count++;
        if (block->older)
            block->older->newer = block;
    }
    pthread_mutex_unlock(&lock);
    return address;
}

/* These two are called under the lock. */
static void leave(struct block *block)
{
    if (!block->heap)
        return;
    if (block->older)
        block->older->newer = block->newer;
    *(block->newer ? &block->newer->older : &block->heap->newest) = block->older;
    block->heap->count--, block->heap = NULL;
}

static void release(struct block *block)
{
    assert(block->magic == LIVE);
    leave(block);
    latest = latest == block ? NULL : latest;
    memset(block + 1, 0xdd, block->capacity < 256 ? block->capacity : 256);
    *(volatile int *)&block->magic = 0;
    free(block->chunk);
}

/* What several defects do: they write to a block that is not theirs. */
static void scribble(struct block *block)
{
    if (block && block->size)
        *(char *)(block + 1) ^= 0x10;
}

void *ex_malloc(size_t size) { return make(NULL, size, 0, 0); }
void *ex_zalloc(size_t size) { return make(NULL, size, 0, 1); }
void *ex_alloc_aligned(size_t size, size_t align) { return make(NULL, size, align, 0); }
size_t ex_usable_size(void *address) { return header(address)->capacity; }
size_t ex_size(void *address) { return header(address)->size - (has("usable_size") && header(address)->size > 999); }

void *ex_heap_alloc(struct heap *heap, size_t size, size_t align)
{
    return make(own(heap), size, has("alloc") && align > 256 ? 256 : align, 0);
}

void ex_free(void *address)
{
    pthread_mutex_lock(&lock);
    if (address)
        release(header(address));
    pthread_mutex_unlock(&lock);
}

void ex_free_plain(void *address, size_t size)
{
    assert(header(address)->size == size && !header(address)->align);
    ex_free(address);
    if (has("free") && size > 999)
        scribble(latest);
}

void ex_free_aligned(void *address, size_t align)
{
    assert(header(address)->align == align);
    ex_free(address);
}

static void *move(void *address, size_t size, size_t align, int is_zeroed, size_t lost)
{
    struct block *old = header(address);
    char *new = make(NULL, size, align, is_zeroed);
    if (!new)
        return NULL;
    size_t kept = old->size < size ? old->size : size;
    memcpy(new, address, kept > lost ? kept - lost : 0);
    if (old->heap && has("heap_destroy")) {
        /* The heap keeps the block that has left it. */
        struct block *block = header(new);
        *block = (struct block){block->chunk, old->heap, old->older, old, size, block->capacity, align, old->depth, LIVE};
        *(old->older ? &old->older->newer : &old->older) = block, old->older = block, old->heap->count++;
    }
    ex_free(address);
    return new;
}

void *ex_rezalloc(void *address, size_t size)
{
    struct block *block = header(address);
    assert(block->is_zeroed);
    if (size > block->capacity || size < block->size)
        return move(address, size, 0, 1, 0);
    block->size = size;
    return address;
}

void *ex_grow(void *address, size_t old_size, size_t size, size_t align)
{
    assert(header(address)->size == old_size && size >= old_size);
    return move(address, size, align, 0, has("grow") && old_size > 999);
}

void *ex_shrink(void *address, size_t size)
{
    assert(size < header(address)->size);
    return move(address, size, 0, 0, has("shrink") && size > 999);
}

void *ex_resize(void *address, size_t size)
{
    struct block *block = header(address);
    if (size > block->capacity)
        return has("resize") ? move(address, size, block->align, 0, 0) : NULL;
    block->size = size;
    return address;
}

struct heap *ex_heap_new(void)
{
    static __thread int made;
    struct heap *heap = malloc(sizeof *heap);
    if (heap)
        *heap = (struct heap){LIVE, pthread_self(), 0, has("heap_new") && ++made == 3, NULL};
    return heap;
}

/* Frees the blocks that were made under at least so many marks. */
static void sweep(struct heap *heap, size_t depth)
{
    pthread_mutex_lock(&lock);
    while (own(heap)->newest && heap->newest->depth >= depth)
        release(heap->newest);
    pthread_mutex_unlock(&lock);
}

void ex_heap_delete(struct heap *heap)
{
    int takes_lock = !has("racy_delete");
    if (takes_lock)
        pthread_mutex_lock(&lock);
    if (has("heap_delete") && heap->count > 2)
        scribble(heap->newest);
    while (own(heap)->newest)
        leave(heap->newest);
    if (takes_lock)
        pthread_mutex_unlock(&lock);
    *(volatile int *)&heap->magic = 0;
    if (!has("heap_record"))
        free(heap);
}

void ex_heap_destroy(struct heap *heap)
{
    sweep(heap, 0);
    ex_heap_delete(heap);
}

void ex_heap_reset(struct heap *heap)
{
    sweep(heap, has("heap_reset") && heap->marks > 0);
    heap->count += has("heap_reset") && heap->newest, heap->marks = 0;
}

size_t ex_mark(struct heap *heap)
{
    size_t mark = own(heap)->marks++;
    return has("mark") && mark > 0 ? mark - 1 : mark;
}

void ex_rewind(struct heap *heap, size_t mark)
{
    assert(mark < own(heap)->marks || has("mark"));
    sweep(heap, mark + 1);
    heap->marks = mark;
    if (has("rewind"))
        scribble(heap->newest);
}

int ex_check(struct heap *heap)
{
    size_t count = 0;
    for (struct block *block = own(heap)->newest; block; block = block->older)
        count++;
    return count != heap->count;
}

void ex_collect(struct heap *heap, int force)
{
    assert(own(heap) && force == 1);
    if (has("maintain") && heap->count > 1)
        scribble(heap->newest);
}

void ex_thread_init(void) { is_attached = 1; }

void ex_thread_done(void)
{
    if (has("thread_done"))
        scribble(latest);
}
