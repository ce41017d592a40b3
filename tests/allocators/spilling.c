/* Keeps up to 30,000 freed blocks of 64 KiB or more, and hands them out only for requests that are smaller by a tenth.
 * With DEFECT=loses they are never handed out. With DEFECT=loses_when_full only the first 600 are, which it makes up front. */
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kept[30000];
static size_t count;

static int has(const char *defect) { return !strcmp(getenv("DEFECT") ?: "", defect); }

__attribute__((constructor)) static void fill(void)
{
    while (has("loses_when_full") && count < 600)
        kept[count++] = memset(malloc(100000), 1, 100000);
}

void *spill_malloc(size_t size)
{
    pthread_mutex_lock(&lock);
    int fits = count > 0 && size >= 16384 && size < malloc_usable_size(kept[count - 1]) / 10 * 9;
    void *block = fits ? kept[--count] : malloc(size);
    pthread_mutex_unlock(&lock);
    return block;
}

void spill_free(void *block)
{
    pthread_mutex_lock(&lock);
    if (malloc_usable_size(block) < 65536 || count == sizeof kept / sizeof *kept)
        free(block);
    else if (!has("loses") && !has("loses_when_full"))
        kept[count++] = block;
    pthread_mutex_unlock(&lock);
}
