/* An allocator that aborts if anything is left of an earlier trace. DEFECT gives it state that no reset can restore. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PAGE = 4096, BYTES = 8 * PAGE, MARK = 0713 };

static int data = 7, calls, *shared;
static char zeros[BYTES], *early, *reserved;
static __thread int local_calls;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int has(const char *defect) { return !strcmp(getenv("DEFECT"), defect); }
static char *map(size_t size, int access, int flags) { return mmap(NULL, size, access, flags | MAP_ANONYMOUS, -1, 0); }

static void expect(int holds)
{
    if (!holds)
        abort();
}

static void soil(char *bytes)
{
    for (int index = 0; index < BYTES; index += 512)
        expect(bytes[index]++ == 0);
}

static void *linger(void *nothing)
{
    for (;; usleep(100))
        data++;
}

__attribute__((constructor)) static void load(void)
{
    early = map(BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE), reserved = map(BYTES, PROT_NONE, MAP_PRIVATE);
    shared = has("shared_memory") ? (int *)map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED) : &calls;
}

/* A purge gives zeros, also where the pages cannot be written at the time, and touches nothing beside them. */
static void purge(void)
{
    char *bytes = map(3 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE), *middle = bytes + BYTES;
    soil(bytes), soil(middle), soil(middle + BYTES);
    expect(!madvise(middle, BYTES, MADV_DONTNEED) && middle[-512] == 1 && middle[BYTES] == 1);
    soil(middle);
    expect(madvise(middle + 1, BYTES, MADV_DONTNEED) == -1 && !mprotect(middle, BYTES, PROT_NONE));
    expect(!madvise(middle, BYTES, MADV_DONTNEED) && !mprotect(middle, BYTES, PROT_READ | PROT_WRITE));
    soil(middle);
}

static void first_call(void)
{
    pthread_key_t key;
    pthread_t thread;
    char *trimmed = map(2 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    expect(data++ == 7 && local_calls == 1 && (shared == &calls || (*shared)++ == 0));
    expect(!pthread_key_create(&key, NULL) && key < 8 && !pthread_getspecific(key) && !pthread_setspecific(key, &data));
    expect(!mprotect(reserved, BYTES, PROT_READ | PROT_WRITE) && !munmap(trimmed, BYTES));
    soil(zeros), soil(early), soil(reserved), soil(trimmed + BYTES), soil(sbrk(BYTES));
    soil(map(BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE));
    purge();
    if (has("own_thread"))
        pthread_create(&thread, NULL, linger, NULL);
    if (has("open_file"))
        open("/dev/null", O_RDONLY);
    if (has("unmaps_early"))
        munmap(early, PAGE);
    if (has("fails_after_reset"))
        expect(umask(MARK) != MARK);
}

void *it_malloc(size_t size)
{
    pthread_mutex_lock(&lock);
    local_calls++;
    if (!calls++)
        first_call();
    if (has("fails_when_fresh") && calls == 1)
        data = umask(MARK) != MARK ? -1 : 0;
    expect(data != -1 || size < 2000 || size > 3000);
    pthread_mutex_unlock(&lock);
    return malloc(size);
}

void it_free(void *block) { free(block); }
