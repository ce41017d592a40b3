/* A small allocator with a free list for each power of two, and with one bug. */
#include <pthread.h>
#include <stddef.h>
#include <string.h>

enum { CLASSES = 24 };

struct header { struct header *next; size_t class; };

static _Alignas(16) char pool[1 << 28];
static size_t used;
static struct header *lists[CLASSES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *heap_malloc(size_t size)
{
    size_t class = 4;
    while (class < CLASSES && size > (size_t)1 << class)
        class++;
    if (class == CLASSES)
        return NULL;
    size_t bytes = sizeof(struct header) + ((size_t)1 << class);
    pthread_mutex_lock(&lock);
    struct header *block = lists[class];
    if (block) {
        lists[class] = block->next;
    } else if (bytes <= sizeof pool - used) {
        block = (struct header *)(pool + used);
        block->class = class;
        used += bytes;
    }
    pthread_mutex_unlock(&lock);
    return block ? block + 1 : NULL;
}

void heap_free(void *address)
{
    if (!address)
        return;
    struct header *block = (struct header *)address - 1;
    pthread_mutex_lock(&lock);
    block->next = lists[block->class];
    lists[block->class] = block;
    pthread_mutex_unlock(&lock);
}

void *heap_calloc(size_t count, size_t size)
{
    size_t bytes = count * size;
    void *block = heap_malloc(bytes);
    return block ? memset(block, 0, bytes) : NULL;
}
