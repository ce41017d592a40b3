/* Keeps freed blocks mapped until a thread of its own finds that they have been free for ten seconds. Its constructor
 * starts that thread, and DEFECT names the way in which the thread waits. With "never" there is no thread. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DELAY_SECONDS = 10, PERIOD_SECONDS = 2 };

struct block {
    _Alignas(16) size_t bytes;
    struct block *next;
    time_t freed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *freed;

static struct timespec now(clockid_t clock, int later)
{
    struct timespec time;
    clock_gettime(clock, &time);
    time.tv_sec += later;
    return time;
}

void *dut_malloc(size_t size)
{
    size_t bytes = size + sizeof(struct block);
    struct block *block = bytes < size ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED)
        return NULL;
    block->bytes = bytes;
    return block + 1;
}

void dut_free(void *address)
{
    if (!address)
        return;
    struct block *block = (struct block *)address - 1;
    pthread_mutex_lock(&lock);
    *block = (struct block){block->bytes, freed, now(CLOCK_MONOTONIC, 0).tv_sec};
    freed = block;
    pthread_mutex_unlock(&lock);
}

static void wait_a_period(const char *way)
{
    static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    static pthread_mutex_t alone = PTHREAD_MUTEX_INITIALIZER;
    struct timespec calendar = now(CLOCK_REALTIME, PERIOD_SECONDS), steady = now(CLOCK_MONOTONIC, PERIOD_SECONDS);
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    pthread_mutex_lock(&alone);
    if (!strcmp(way, "sleep"))
        sleep(PERIOD_SECONDS);
    else if (!strcmp(way, "deadline"))
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &steady, NULL);
    else if (!strcmp(way, "condition"))
        while (!pthread_cond_timedwait(&condition, &alone, &calendar))
            continue;
    else if (!strcmp(way, "semaphore"))
        sem_timedwait(&semaphore, &calendar);
    else if (!strcmp(way, "poll"))
        poll(NULL, 0, PERIOD_SECONDS * 1000);
    else
        syscall(SYS_futex, &(int){0}, FUTEX_WAIT_BITSET_PRIVATE, 0, &steady, NULL, FUTEX_BITSET_MATCH_ANY);
    pthread_mutex_unlock(&alone);
}

static void *scavenge(void *way)
{
    for (;;) {
        wait_a_period(way);
        pthread_mutex_lock(&lock);
        for (struct block **link = &freed, *block; (block = *link);) {
            if (now(CLOCK_MONOTONIC, -DELAY_SECONDS).tv_sec >= block->freed) {
                *link = block->next;
                munmap(block, block->bytes);
            } else {
                link = &block->next;
            }
        }
        pthread_mutex_unlock(&lock);
    }
}

__attribute__((constructor)) static void start(void)
{
    char *way = getenv("DEFECT");
    if (strcmp(way, "never"))
        pthread_create(&(pthread_t){0}, NULL, scavenge, way);
    /* So that the thread is in its first wait before anyone else could act. */
    for (volatile int spin = 0; spin < 10000000; spin++)
        continue;
}
