#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define FAIL(...) (dprintf(2, "BUG: " __VA_ARGS__), dprintf(2, "\n"), _exit(1))
#define CANNOT_TEST(...) (dprintf(2, "cannot test: " __VA_ARGS__), dprintf(2, "\n"), _exit(2))

static void *library;
static struct link_map *library_map;

/* Only the first two are required. */
static struct {
    void *(*malloc)(size_t);
    void (*free)(void *);
    void *(*calloc)(size_t, size_t);
    void *(*realloc)(void *, size_t);
    void *(*aligned_alloc)(size_t, size_t);
    void *(*memalign)(size_t, size_t);
    int (*posix_memalign)(void **, size_t, size_t);
    size_t (*usable_size)(void *);
    void (*free_batch)(void *const *, size_t);
    void (*maintain)(void);
    void (*attach_thread)(void);
    void (*detach_thread)(void);
} heap __attribute__((unused)); /* A collector has none. */

/* Unlike dlsym, it never falls through to glibc. */
void *own_symbol(const char *prefix, const char *function)
{
    char name[256];
    Dl_info info;
    void *owner;
    snprintf(name, sizeof name, "%s%s", prefix, function);
    void *symbol = dlsym(library, name);
    return dladdr1(symbol, &info, &owner, RTLD_DL_LINKMAP) && owner == library_map ? symbol : NULL;
}

static long round_number;
static volatile sig_atomic_t has_progressed = 1;

/* Whether a fault shows can depend on where the system puts things. Later rounds move them. */
static void shift_layout(void)
{
    for (long count = round_number > 1 ? rand() % 40 : 0; count > 0; count--) {
        void *volatile padding = malloc(rand() % 200);
        (void)padding;
    }
    if (round_number > 1)
        mmap(NULL, 4096L << rand() % 12, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
