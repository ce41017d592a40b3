/* A bump allocator under two locks. DEFECT switches on one fault that needs threads, refused memory or a detector. */
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POOL = 1 << 26, PAGE = 4096, RECYCLED = 2 * PAGE };

static pthread_mutex_t outer = PTHREAD_MUTEX_INITIALIZER, inner = PTHREAD_MUTEX_INITIALIZER;
static const char *defect;
static char *pool, classes[8];
static volatile size_t used;
static volatile int total = INT_MAX;
static atomic_int inside;
static _Atomic(char *) spare;
static int has_given_up;

__attribute__((constructor)) static void choose(void)
{
    defect = getenv("DEFECT") ? getenv("DEFECT") : "";
}

static int has(const char *name)
{
    return !strcmp(defect, name);
}

static void *bump(size_t size)
{
    if (!pool && !has_given_up) {
        pool = mmap(NULL, POOL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pool == MAP_FAILED && !has("unchecked"))
            pool = NULL, has_given_up = has("wedged");
    }
    size_t start = used;
    if (has("dawdles"))
        usleep(2000);
    if (!pool || size > POOL / 2 || start > POOL / 2 - 32)
        return NULL;
    *(size_t *)(pool + start) = size;
    used = start + 32 + size / 16 * 16;
    return pool + start + 16;
}

void *racy_malloc(size_t size)
{
    if (has("out_of_bounds"))
        ((volatile char *)classes)[size / 8] = 1;
    if (has("signed_overflow"))
        total += (int)size;
    char *recycled = size == RECYCLED ? atomic_exchange(&spare, NULL) : NULL;
    if (recycled)
        return recycled;
    if (has("unlocked") || has("dawdles"))
        return bump(size);
    if (has("too_polite"))
        for (inside++; inside > 1;) {
        }
    pthread_mutex_lock(&outer), pthread_mutex_lock(&inner);
    void *block = bump(size);
    pthread_mutex_unlock(&inner), pthread_mutex_unlock(&outer);
    if (has("too_polite"))
        inside--;
    return block;
}

void racy_free(void *block)
{
    if (has("late_purge") && block && ((size_t *)block)[-2] == RECYCLED) {
        spare = block;
        madvise((void *)(((size_t)block + PAGE) & -PAGE), PAGE, MADV_DONTNEED);
    }
    if (has("lock_order") && block) {
        pthread_mutex_lock(&inner), pthread_mutex_lock(&outer);
        pthread_mutex_unlock(&outer), pthread_mutex_unlock(&inner);
    }
}
