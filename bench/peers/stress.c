/* A generic allocator stress test; the baseline, tuned to no defect.
 *   cc -O2 stress.c -o stress -pthread -ldl && ./stress LIBRARY PREFIX SECONDS [SEED [MAX_ALIGN]]
 * Rounds of 8 short-lived threads allocate random sizes, keep some blocks, and pass others through a shared table.
 * Exits 0 if all is well; exits 1 or crashes on corruption; dies by SIGALRM on a hang. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 8, KEPT = 500, SHARED = 1000, STEPS = 20000 };
static void *(*x_malloc)(size_t), *(*x_calloc)(size_t, size_t), *(*x_realloc)(void *, size_t);
static void *(*x_aligned_alloc)(size_t, size_t), (*x_free)(void *);
static _Atomic(uint64_t *) shared[SHARED];
static double start;
static unsigned alignments = 13;

static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
static void fail(const char *why) { printf("FAIL after %.2f s: %s\n", now() - start, why); fflush(stdout); _exit(1); }
static uint64_t rnd(uint64_t *s) {
    uint64_t z = *s += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* Sizes are in words. 90% are up to 1 KiB, 9% up to 32 KiB, 0.9% up to 512 KiB, 0.1% up to 8 MiB. */
static size_t pick_words(uint64_t *s) {
    unsigned r = rnd(s) % 1000, bits = r < 900 ? 1 + rnd(s) % 7 : r < 990 ? 8 + rnd(s) % 5 : r < 999 ? 13 + rnd(s) % 4 : 17 + rnd(s) % 4;
    return 2 + rnd(s) % ((size_t)1 << bits);
}

/* Word 0 holds a tag and the size. The first 512 bytes are filled, then a word in every 4 KiB, and the last word. */
#define EACH(i, n) for (size_t i = 1; i < (n); i = i < 64 || i == (n) - 1 ? i + 1 : i + 512 < (n) ? i + 512 : (n) - 1)
static size_t words_of(uint64_t head) { return head & 0xffffff; }
static void fill(uint64_t *p, size_t n, uint64_t *s) { p[0] = rnd(s) << 24 | n; EACH(i, n) p[i] = p[0] * (2 * i + 1); }
static void check(uint64_t *p, size_t limit) {
    uint64_t head = p[0];
    if (words_of(head) < 2) fail("contents changed");
    EACH(i, words_of(head)) if (i < limit && p[i] != head * (2 * i + 1)) fail("contents changed");
}
static void release(uint64_t *p) { if (p) { check(p, SIZE_MAX); p[0] = 0; x_free(p); } }

static uint64_t *obtain(uint64_t *s) {
    size_t n = pick_words(s), align = 8;
    unsigned r = rnd(s) % 10;
    if (r == 0) align = (size_t)16 << rnd(s) % alignments, n = (n * 8 + align - 1) / align * align / 8;
    uint64_t *p = r == 0 ? x_aligned_alloc(align, n * 8) : r < 3 ? x_calloc(n, 8) : x_malloc(n * 8);
    if (!p) fail("out of memory");
    if ((uintptr_t)p % align) fail("misaligned");
    if (r == 1 || r == 2) { if (p[0]) fail("calloc is not zero"); EACH(i, n) if (p[i]) fail("calloc is not zero"); }
    fill(p, n, s);
    return p;
}

static void *work(void *seed) {
    uint64_t s = (uintptr_t)seed, *kept[KEPT] = {0};
    for (int steps = 1 + rnd(&s) % STEPS; steps--;) {
        uint64_t **slot = &kept[rnd(&s) % KEPT];
        unsigned r = rnd(&s) % 10;
        if (!*slot) *slot = obtain(&s);
        else if (r < 5) release(*slot), *slot = 0;
        else if (r < 9) *slot = atomic_exchange(&shared[rnd(&s) % SHARED], *slot);
        else {
            size_t n = pick_words(&s);
            check(*slot, SIZE_MAX);
            if (!(*slot = x_realloc(*slot, n * 8))) fail("out of memory");
            check(*slot, n), fill(*slot, n, &s);
        }
    }
    for (int i = 0; i < KEPT; i++) release(kept[i]);
    return 0;
}

static void *find(void *lib, const char *prefix, const char *name) {
    char full[99];
    snprintf(full, sizeof full, "%s%s", prefix, name);
    void *f = dlsym(lib, full);
    if (!f) fprintf(stderr, "no %s\n", full), exit(2);
    return f;
}

int main(int argc, char **argv) {
    if (argc < 4) return fprintf(stderr, "usage: stress LIBRARY PREFIX SECONDS [SEED [MAX_ALIGN]]\n"), 2;
    void *lib = dlopen(argv[1], RTLD_NOW);
    if (!lib) return fprintf(stderr, "%s\n", dlerror()), 2;
#define FIND(f) x_##f = find(lib, argv[2], #f)
    FIND(malloc), FIND(calloc), FIND(realloc), FIND(aligned_alloc), FIND(free);
    uint64_t s = argc > 4 ? strtoull(argv[4], 0, 0) : (uint64_t)getpid();
    while (argc > 5 && alignments > 1 && (size_t)8 << alignments > strtoull(argv[5], 0, 0)) alignments--;
    long rounds = 0;
    for (start = now(); now() - start < atof(argv[3]); rounds++) {
        pthread_t t[THREADS];
        alarm(10);
        for (int i = 0; i < THREADS; i++) if (pthread_create(&t[i], 0, work, (void *)rnd(&s))) return 2;
        for (int i = 0; i < THREADS; i++) pthread_join(t[i], 0);
        for (int i = 0; i < SHARED; i++) if (rnd(&s) % 2) release(atomic_exchange(&shared[i], 0));
    }
    for (int i = 0; i < SHARED; i++) release(shared[i]);
    printf("ok, %ld rounds\n", rounds);
}
