/* The main thread and three workers share tasks, and hand their results to whoever comes next.
 * Usage: pool PARSE_BYTES RENDER_BYTES. Two runs differ in who does what, and in how much is live at once. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { TASKS = 400, BLOCKS = 100 };
static atomic_int next;
static _Atomic(void *) result;
static size_t parse_bytes, render_bytes;

static void *parse(void) { return malloc(parse_bytes); }
static void *render(void) { return malloc(render_bytes); }

static void work(void)
{
    while (atomic_fetch_add(&next, 1) < TASKS) {
        void *blocks[BLOCKS];
        for (int i = 0; i < BLOCKS; i++)
            blocks[i] = i % 2 ? parse() : render();
        if (rand() % 50 == 0)
            sched_yield();
        for (int i = 0; i < BLOCKS; i++)
            free(i ? blocks[i] : atomic_exchange(&result, blocks[i]));
    }
}

static void *worker(void *unused)
{
    work();
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t threads[3];
    if (argc != 3)
        return 2;
    parse_bytes = atol(argv[1]);
    render_bytes = atol(argv[2]);
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, worker, NULL);
    work();
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}
