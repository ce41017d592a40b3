/* Runs a scenario on several threads. */
//: place
/* Every thread walks through the one scenario, and makes the calls that are marked as its own. */
struct place {
    int self, previous, label;
    long step, latest[THREADS];
};

/* With more threads than this, spinning would keep the awaited one from running. */
enum { MOST_SPINNING = 8 };

static _Atomic long progress[THREADS], turn;
static pthread_t handles[THREADS];
static struct place starts[THREADS];
static void scenario(struct place at);

/* ThreadSanitizer, where it is loaded, cannot see these threads wait for each other by itself. */
void __tsan_acquire(void *) __attribute__((weak)), __tsan_release(void *) __attribute__((weak));

/* Waits for the thread's latest step, or until the turn has passed on to `step`. */
static void await_thread_or(const struct place *at, int thread, long step) {
    for (long spins = 0, seen; (seen = progress[thread]) < at->latest[thread] && turn < step; spins++)
        if (spins > 100)
            THREADS > MOST_SPINNING ? syscall(SYS_futex, &progress[thread], 0 /* FUTEX_WAIT */, (int)seen, NULL) : sched_yield();
    if (__tsan_acquire && at->latest[thread])
        __tsan_acquire(&handles[thread]);
}

static void await_thread(const struct place *at, int thread) { await_thread_or(at, thread, __LONG_MAX__); }

static void await_all(const struct place *at) {
    for (int thread = 0; thread < THREADS; thread++)
        await_thread(at, thread);
}

static int is_mine(struct place *at, int thread) {
    if (IN_ORDER && at->self == thread)
        await_thread_or(at, at->previous, at->step);
    at->latest[at->previous = thread] = ++at->step;
    return at->self == thread;
}

static void finish(int thread, long step) {
    if (__tsan_release)
        __tsan_release(&handles[thread]);
    progress[thread] = step;
    if (turn < step)
        turn = step;
    if (THREADS > MOST_SPINNING)
        syscall(SYS_futex, &progress[thread], 1 /* FUTEX_WAKE */, THREADS);
}

static void jitter(void);

static void *live(void *start) {
    static _Atomic int started; /* Later threads get no padding, which would look like a leak in a cycle. */
    for (int padding = started++ < THREADS ? rand() % 40 : 0; padding > 0; padding--) {
        char *earlier = block;
        block = malloc(rand() % (padding % 4 ? 200 : 4000));
        free(rand() % 2 ? earlier : NULL);
    }
    library ? (void)THREAD_INIT : (void)0;
    jitter();
    scenario(*(struct place *)start);
    return NULL;
}

static void start_thread(const struct place *at, int thread) {
    /* In a later round of a cycle, it may still be running. */
    if (handles[thread])
        return;
    starts[thread] = *at;
    starts[thread].self = starts[thread].label = thread;
    NEED(!pthread_create(&handles[thread], NULL, live, &starts[thread]));
}

#define ON(thread, ...) if (is_mine(&at, thread)) __VA_ARGS__, finish(thread, at.step)
#define AFTER(thread, source) if (at.self == thread) await_thread(&at, source)
#define BARRIER(thread, ...) if (at.self == thread) await_all(&at); ON(thread, __VA_ARGS__); await_thread(&at, thread)
#define START(thread) if (at.self == 0) start_thread(&at, thread); __attribute__((fallthrough)); case thread:
#define EXIT(thread) if (is_mine(&at, thread)) return library ? (void)THREAD_DONE : (void)0; if (at.self == 0) pthread_join(handles[thread], NULL), handles[thread] = 0, finish(thread, at.step)
#define NOTHING (void)0
/* A thread that has not exited must not run its destructors. */
#define END BARRIER(0, NOTHING); while (at.self != 0) pause()

static __thread timer_t jitter_timer;
static __thread long interval;

/* The next stop is timed from the end of this one, and ever later. A fixed period starves the thread on a slow machine. */
static void on_timer(int signal) {
    int saved = errno;
    (void)signal;
    nanosleep(&(struct timespec){0, 1000}, NULL);
    timer_settime(jitter_timer, 0, &(struct itimerspec){.it_value = {0, interval += 200}}, NULL);
    errno = saved;
}

/* In most rounds, stops this thread at random instructions, which widens the window of a race. */
static void jitter(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG, ._sigev_un._tid = gettid()};
    interval = 20000 + rand() % (10000 << rand() % 5);
    if (IN_ORDER || rand() % 4 == 0 || timer_create(CLOCK_MONOTONIC, &event, &jitter_timer))
        return;
    sigaction(SIGURG, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL);
    timer_settime(jitter_timer, 0, &(struct itimerspec){.it_value = {0, 1 + rand() % (1000 << rand() % 7)}}, NULL);
}
//: IN_DESTRUCTOR
/* The thread begins to exit, and goes on with the scenario from a key destructor in the given round. */
static pthread_key_t exit_key;
static __thread struct { struct place at; int round, wanted; } exiting;

static void go_on_exiting(void *value) {
    ++exiting.round < exiting.wanted ? (void)pthread_setspecific(exit_key, value) : scenario(exiting.at);
}

/* Destructors are called in the order of their keys, so the lower ones are left to the library. */
__attribute__((constructor)) static void create_exit_key(void) {
    pthread_key_t lower[32];
    int count = 0;
    while (!pthread_key_create(&exit_key, go_on_exiting) && exit_key < 31)
        lower[count++] = exit_key;
    while (count > 0)
        pthread_key_delete(lower[--count]);
}

#define IN_DESTRUCTOR(thread, round) if (is_mine(&at, thread)) { \
    at.label = -__LINE__, exiting.at = at, exiting.wanted = round; \
    return (void)pthread_setspecific(exit_key, &exiting); \
    case -__LINE__: finish(thread, at.step); }
//: WHILE_ALL
static _Atomic long last_round;
#define WHILE_ALL(condition) while (({ BARRIER(0, (void)(last_round = condition ? 0 : at.step)); last_round != at.step; }))
