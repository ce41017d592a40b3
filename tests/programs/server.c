/* A server whose clients talk to it through files, in the working directory.
 *
 * It is up while `pid` names a living process. When `request` appears, it makes blocks of a marked size and removes
 * that file. It frees them as it shuts down. Each of its processes adds its id to `pids`. The argument changes its ways. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCKS = 1000, BLOCK_SIZE = 20011, WORKERS = 3 };
static void *volatile blocks[BLOCKS];
static volatile sig_atomic_t must_stop;

static void on_term(int signal) { must_stop = signal; }

static void note_id(const char *path, int flags) {
    int file = open(path, O_WRONLY | O_CREAT | flags, 0644);
    dprintf(file, "%d\n", getpid());
    close(file);
}

static void fill(void) {
    for (int i = 0; i < BLOCKS; i++) blocks[i] = memset(malloc(BLOCK_SIZE), 1, BLOCK_SIZE);
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
    signal(SIGTERM, strcmp(way, "deaf") ? on_term : SIG_IGN);
    if (!strcmp(way, "daemon") && daemon(1, 1)) return 1;
    note_id("pids", O_APPEND);
    printf("started as %d\n", getpid());
    fflush(stdout);

    /* The workers share what their parent made, and outlive it. */
    if (!strcmp(way, "workers")) fill();
    for (int i = 0; i < WORKERS && !strcmp(way, "workers"); i++) {
        if (fork() == 0) {
            setsid();
            note_id("pids", O_APPEND);
            while (!must_stop) usleep(5000);
            _exit(0);
        }
    }

    note_id("pid", O_TRUNC);
    for (; !must_stop; usleep(5000)) {
        if (access("request", F_OK)) continue;
        if (!strcmp(way, "crash")) abort();
        if (!strcmp(way, "quit")) return 0;
        fill();
        unlink("request");
    }
    for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
    if (!strcmp(way, "crash_at_end")) abort();
    note_id("stopped", O_TRUNC);
    return 0;
}
