/* Four threads whose memory is high for one known reason, which the argument names. It ends with its blocks live, and
 * prints its anonymous resident memory. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SITE __attribute__((noinline)) static
enum { THREADS = 4, ITEMS = 20000, MIB = 1 << 20 };

static const char *cause;
static pthread_barrier_t barrier;
static void *items[THREADS][ITEMS];

static long resident(void)
{
    char line[100];
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "RssAnon: %ld", &kibibytes);
    fclose(status);
    return kibibytes * 1024;
}

/* The empty statement keeps the call from being a jump, and the block from being optimised away. */
#define RETURN(block)                                                                                                  \
    void *made = (block);                                                                                              \
    __asm__ volatile("" : : "r"(made) : "memory");                                                                     \
    return made

SITE void *get(size_t size) { RETURN(memset(malloc(size), 1, size)); }
SITE void *parse_row(void) { RETURN(get(600)); }
SITE void *intern_name(void) { RETURN(get(600)); }
SITE void *queue_retry(void) { RETURN(get(3000)); }
SITE void *load_model(void) { RETURN(get(MIB / 4)); }
SITE void *reserve_log(void) { RETURN(malloc(40 * MIB)); }
SITE void *append_line(void *text, size_t size) { RETURN(realloc(text, size)); }

static void serve(int ticks, int leaks)
{
    for (int tick = 0; tick < ticks; tick++) {
        void *text = NULL;
        for (int i = 0; i < 100; i++) {
            free(parse_row());
            text = i % 20 ? text : append_line(text, 100 + i);
        }
        free(text);
        for (int i = 0; i < leaks; i++)
            queue_retry();
        usleep(10000);
    }
}

static void *work(void *argument)
{
    long self = (long)argument;
    int is_leak = !strcmp(cause, "leak"), is_live = !strcmp(cause, "live");
    for (int i = 0; i < (is_live ? 48 : is_leak ? 8 : 0); i++)
        load_model();
    if (!is_leak && !is_live) {
        for (int i = 0; i < ITEMS; i++) {
            items[self][i] = parse_row();
            if (!strcmp(cause, "fragmentation") ? i % 7 == 0 : i == ITEMS - 1)
                intern_name();
        }
        pthread_barrier_wait(&barrier);
        for (int i = 0; i < ITEMS; i++)
            free(items[(self + 1) % THREADS][i]);
    }
    serve(is_live ? 200 : 100, is_leak ? 40 : 0);
    pthread_barrier_wait(&barrier);
    if (!self) {
        printf("%ld\n", resident());
        fflush(stdout);
        _exit(0);
    }
    for (;;)
        pause();
}

int main(int argc, char **argv)
{
    cause = argv[1];
    reserve_log();
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (long i = 1; i < THREADS; i++)
        pthread_create(&(pthread_t){0}, NULL, work, (void *)i);
    work(0);
}
