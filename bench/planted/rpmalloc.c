/* rpmalloc leaves it to the program to begin and end each thread's heap. */
#include <pthread.h>

#include "rpmalloc/rpmalloc.c"

static pthread_key_t key;

static void leave(void *unused) { rpmalloc_thread_finalize(1); }

__attribute__((constructor)) static void begin(void)
{
    pthread_key_create(&key, leave);
    rpmalloc_initialize();
}

static void enter(void)
{
    if (!rpmalloc_is_thread_initialized()) {
        rpmalloc_thread_initialize();
        pthread_setspecific(key, &key);
    }
}

#define ENTER enter
#define OWN(name) rp##name
#include "family.h"
