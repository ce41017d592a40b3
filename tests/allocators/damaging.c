/* A bump allocator that reuses the latest freed block of 64 bytes. Each of its defects shows in several ways. */
#include <stdlib.h>
#include <string.h>

enum { HEADER = 16, LISTED = 64, LARGE = 500000, OLD = 2500 };

static _Alignas(16) char pool[1 << 28], *top = pool, *listed;

static int has(const char *defect) { return strstr(getenv("DEFECT"), defect) != NULL; }
static size_t *size_of(char *block) { return (size_t *)(block - HEADER); }

void *it_malloc(size_t size)
{
    static unsigned requests, reuses;
    char *block = listed;
    requests++, reuses += size == LISTED && block;
    /* An old heap trips over the block that a young one hands out twice. */
    if (has("trips_when_old") && requests > OLD && size == LISTED && reuses > 1)
        __builtin_trap();
    if (size == LISTED && block)
        return listed = has("stays_listed") ? block : NULL, block;
    if (size > sizeof pool || size + 3 * HEADER > (size_t)(pool + sizeof pool - top))
        return NULL;
    block = top + HEADER + (has("misaligned") && size == 5000 ? 8 : 0);
    top += 2 * HEADER + (size + 15) / 16 * 16;
    return *size_of(block) = size, block;
}

void it_free(char *block)
{
    if (block && *size_of(block) == LISTED)
        listed = block;
}

void *it_calloc(size_t count, size_t size)
{
    char *block = __builtin_mul_overflow(count, size, &size) ? NULL : it_malloc(size);
    return block ? memset(block, 0, size) : NULL;
}

void *it_realloc(char *old, size_t size)
{
    char *block = it_malloc(size);
    if (block && old) {
        memmove(block, old, size < *size_of(old) ? size : *size_of(old));
        if (has("writes_ahead") && *size_of(old) > LARGE && old + *size_of(old) + 128 < block)
            old[*size_of(old) + 64] = 0;
        it_free(old);
    }
    return block;
}
