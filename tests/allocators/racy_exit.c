/* A bump allocator. With DEFECT=rewinds, an exiting thread writes back an old count, if that has changed twice meanwhile. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static _Alignas(16) char pool[1 << 16];
static _Atomic size_t used;
static pthread_key_t key;
static int rewinds;

static void on_exit_of_thread(void *unused)
{
    size_t first = used;
    size_t second = used;
    size_t third = used;
    if (rewinds && first != second && second != third)
        used = first;
}

__attribute__((constructor)) static void start(void)
{
    rewinds = getenv("DEFECT") && !strcmp(getenv("DEFECT"), "rewinds");
    pthread_key_create(&key, on_exit_of_thread);
}

void *bump_malloc(size_t size)
{
    size_t start = size > 256 ? sizeof pool : atomic_fetch_add(&used, 256);
    pthread_setspecific(key, pool);
    return start < sizeof pool ? pool + start : NULL;
}

void bump_free(void *block)
{
}
