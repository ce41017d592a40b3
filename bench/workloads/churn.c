/* Makes any number of calls with a live heap that stays small.
 * Usage: churn CALLS THREADS AT_ONCE. The threads run in waves, and all of a wave are alive together. */
#include <pthread.h>
#include <stdlib.h>

enum { LIVE_BLOCKS = 65536, MAX_AT_ONCE = 4096, STACK_BYTES = 1 << 16 };

/* Each wave takes over the blocks that the one before it left. */
static void *blocks[LIVE_BLOCKS];
static long calls_each, at_once;
static pthread_barrier_t everyone;

static void *work(void *argument)
{
    long number = (long)argument, count = LIVE_BLOCKS / at_once;
    void **own = blocks + number % at_once * count;
    unsigned state = number + 1;
    pthread_barrier_wait(&everyone);
    for (long call = 0; call < calls_each; call += 2) {
        state = state * 1664525 + 1013904223;
        /* Most blocks are temporaries. */
        void **place = own + (state >> 8) % (state >> 29 ? 8 : count);
        free(*place);
        *place = malloc(16 << (state >> 26) % 6);
    }
    pthread_barrier_wait(&everyone);
    return NULL;
}

int main(int argc, char **argv)
{
    static pthread_t wave[MAX_AT_ONCE];
    if (argc != 4)
        return 2;
    long threads = atol(argv[2]);
    at_once = atol(argv[3]);
    if (at_once < 1 || at_once > MAX_AT_ONCE || threads < at_once || threads % at_once != 0)
        return 2;
    calls_each = atol(argv[1]) / threads;
    pthread_barrier_init(&everyone, NULL, at_once);
    if (threads == 1)
        return work(0) != NULL;

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (long first = 0; first < threads; first += at_once) {
        for (long i = 0; i < at_once; i++)
            if (pthread_create(&wave[i], &attributes, work, (void *)(first + i)) != 0)
                return 1;
        for (long i = 0; i < at_once; i++)
            pthread_join(wave[i], NULL);
    }
}
