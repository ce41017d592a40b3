/* An allocator with a life beyond its calls: a record for each thread, a timer for freed mappings, and a destructor. It
 * is sound unless DEFECT names one of the faults below. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, SMALL = 256, CLASSES = SMALL / 16 + 1, SPARE_RECORDS = 24, PURGE_MILLIS = 100, CHUNK = 1 << 20 };

/* Stands before each block. `next` links it while it is free. */
struct header {
    size_t size;
    struct header *next;
};
struct record {
    struct header *cached[CLASSES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t key;
static struct header *free_lists[CLASSES], *retained;
static struct record *spare[SPARE_RECORDS];
static size_t spare_count, running, mapped, requests, purges, chunk_left, live_small;
static long retained_since;
static char *chunk;
static const char *defect = "";
static __thread struct record *own;
static __thread int rounds;

static int has(const char *name) { return *defect == *name && !strcmp(defect, name); }

static int is_set(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }

static long millis(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void *map(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static void *carve(size_t size) {
    if (chunk_left < size)
        chunk_left = (chunk = map(CHUNK)) ? CHUNK : 0;
    return chunk_left ? memset(chunk + (chunk_left -= size), 0, size) : NULL;
}

static void purge(void) {
    long waited = retained ? millis() - retained_since : 0;
    if (waited < PURGE_MILLIS || has("never_purges") || (has("purges_once") && purges > 0))
        return;
    if (has("overdue_purge") && waited > 60000)
        abort();
    for (purges++; retained;) {
        struct header *gone = retained;
        size_t size = gone->size + sizeof *gone;
        retained = gone->next, mapped -= size;
        if (munmap(gone, size))
            madvise(gone, size, MADV_DONTNEED);
    }
}

static void on_thread_exit(void *value) {
    /* It comes back in every round, to count them. */
    pthread_setspecific(key, value);
    if (rounds++ > 0 || !own)
        return;
    pthread_mutex_lock(&lock);
    for (struct header **cached = own->cached; cached < own->cached + CLASSES; *cached++ = NULL)
        if (*cached)
            (*cached)->next = free_lists[cached - own->cached], free_lists[cached - own->cached] = *cached;
    if (spare_count < SPARE_RECORDS)
        spare[spare_count++] = own;
    else if (has("leaks_address_space"))
        madvise(own, PAGE, MADV_DONTNEED);
    else
        munmap(own, PAGE);
    own = has("stale_record") ? own : NULL;
    running--;
    pthread_mutex_unlock(&lock);
}

static void enter(void) {
    pthread_mutex_lock(&lock);
    if (!strncmp(defect, "round_", 6) && rounds == atoi(defect + 6))
        abort();
    if (!own && rounds == 0 && (own = spare_count ? spare[--spare_count] : map(PAGE))) {
        pthread_setspecific(key, own);
        if (++running > 64 && has("thread_table"))
            abort();
        if (has("leaks_records"))
            carve(304);
    }
    purge();
}

static struct header *take_small(size_t size) {
    struct header *header = own ? own->cached[size / 16] : NULL;
    if (header)
        return own->cached[size / 16] = NULL, header;
    if ((header = free_lists[size / 16]))
        return free_lists[size / 16] = header->next, header;
    return carve(size + sizeof *header);
}

static struct header *take_large(size_t size) {
    struct header *header = retained;
    if (header && header->size == size)
        return retained = header->next, header;
    if ((header = map(size + sizeof *header)) && (mapped += size + sizeof *header) >> 32 && size < 1 << 30 && has("heap_offsets"))
        abort();
    return header;
}

void *life_malloc(size_t size) {
    if (size > SIZE_MAX / 2 || (has("null_for_a_size") && size >> 10 == 5))
        return NULL;
    /* It stands for the caches of heaps that threads pass on, which fill only as those meet ever other sizes. */
    static int fills;
    if (has("slow_caches") && !own && size == 200 && fills++ < 12000)
        carve(1024);
    if (has("needs_options") && size > SMALL && is_set("LIFE_ARENAS", "2") && is_set("LIFE_MODE", "fast #1"))
        abort();
    size = size <= SMALL ? (size + 15) & -16 : ((size + sizeof(struct header) + PAGE - 1) & -PAGE) - sizeof(struct header);
    enter();
    int is_refused = (++requests % 50 == 0 && has("null_now_and_then")) || (has("bounded") && mapped + size > 1 << 20);
    struct header *header = is_refused ? NULL : size <= SMALL ? take_small(size) : take_large(size);
    if (header && size <= SMALL && ++live_small > UINT16_MAX && has("counts_in_16_bits"))
        abort();
    pthread_mutex_unlock(&lock);
    return header ? header->size = size, header + 1 : NULL;
}

void life_free(void *block) {
    struct header *header = (struct header *)block - 1;
    /* Small blocks are held back for good, as by a very long quarantine. */
    if (!block || (has("quarantine") && header->size <= SMALL))
        return;
    enter();
    live_small -= header->size <= SMALL;
    if (header->size > SMALL) {
        retained_since = retained ? retained_since : millis();
        header->next = retained, retained = header;
    } else if (own && !own->cached[header->size / 16]) {
        own->cached[header->size / 16] = header;
    } else {
        header->next = free_lists[header->size / 16], free_lists[header->size / 16] = header;
    }
    pthread_mutex_unlock(&lock);
}

void *life_realloc(void *old, size_t size) {
    size_t kept = old ? ((struct header *)old - 1)->size : 0;
    void *block = life_malloc(size);
    if (block && old) {
        kept = has("cuts_sizes") ? (uint32_t)kept : kept;
        memcpy(block, old, kept < size ? kept : size);
        life_free(old);
    }
    return block;
}

/* A heap is no more than a record here. */
void *life_new_arena(void) { return map(2 * PAGE); }

void life_end_arena(void *heap) { munmap(heap, has("leaks_heaps") ? PAGE : 2 * PAGE); }

void *life_from_arena(void *heap, size_t size) { return heap ? life_malloc(size) : NULL; }

__attribute__((constructor)) static void on_load(void) {
    defect = getenv("DEFECT") ?: "";
    pthread_key_create(&key, on_thread_exit);
}

__attribute__((destructor)) static void on_unload(void) {
    if (!has("keeps_key"))
        pthread_key_delete(key);
}
