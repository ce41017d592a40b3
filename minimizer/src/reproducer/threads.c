/* Every thread walks through the one scenario, and makes the calls that are marked as its own. */

struct place {
    int self, previous;
    long step, latest[THREADS];
};

static _Atomic long progress[THREADS], turn;
_Atomic long last_round;
static pthread_t handles[THREADS];
static struct place starts[THREADS];
static void scenario(struct place at);

static void await_thread(const struct place *at, int thread)
{
    for (int spins = 0; progress[thread] < at->latest[thread]; spins++)
        if (spins > 100)
            sched_yield();
}

static void await_all(const struct place *at)
{
    for (int thread = 0; thread < THREADS; thread++)
        await_thread(at, thread);
}

static int is_mine(struct place *at, int thread, int player)
{
    if (IN_ORDER && at->self == player)
        await_thread(at, at->previous);
    at->latest[at->previous = thread] = ++at->step;
    return at->self == player;
}

static void finish(int thread, long step)
{
    turn = progress[thread] = step;
}

static void jitter(void);

static void *live(void *start)
{
    shift_layout();
    notify(heap.attach_thread);
    jitter();
    scenario(*(struct place *)start);
    notify(heap.detach_thread);
    return NULL;
}

void start_thread(const struct place *at, int thread)
{
    /* In a later round of a cycle, it may still be running. */
    if (handles[thread])
        return;
    starts[thread] = *at;
    starts[thread].self = thread;
    if (pthread_create(&handles[thread], NULL, live, &starts[thread]))
        CANNOT_TEST("a thread cannot be started");
}

#define ON(thread, call) if (is_mine(&at, thread, thread)) call, finish(thread, at.step)
#define AFTER(thread, source) if (at.self == thread) await_thread(&at, source)
#define BARRIER(thread, call) if (at.self == thread) await_all(&at); ON(thread, call); await_thread(&at, thread)
#define START(thread) if (at.self == 0) start_thread(&at, thread); __attribute__((fallthrough)); case thread:
#define EXIT(thread) if (is_mine(&at, thread, thread)) return; if (at.self == 0) pthread_join(handles[thread], NULL), handles[thread] = 0, finish(thread, at.step)
#define NOTHING (void)0

static __thread timer_t jitter_timer;
static __thread long stride;

/* The next stop is timed from the end of this one, and ever later. A fixed period starves the thread on a slow machine. */
static void stumble(int signal)
{
    int saved = errno;
    (void)signal;
    nanosleep(&(struct timespec){0, 1000}, NULL);
    timer_settime(jitter_timer, 0, &(struct itimerspec){.it_value = {0, stride += 200}}, NULL);
    errno = saved;
}

/* In most rounds, stops this thread at random instructions, which widens the window of a race. */
static void jitter(void)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG, ._sigev_un._tid = gettid()};
    stride = 20000 + rand() % (10000 << rand() % 5);
    if (IN_ORDER || rand() % 4 == 0 || timer_create(CLOCK_MONOTONIC, &event, &jitter_timer))
        return;
    sigaction(SIGURG, &(struct sigaction){.sa_handler = stumble, .sa_flags = SA_RESTART}, NULL);
    timer_settime(jitter_timer, 0, &(struct itimerspec){.it_value = {0, 1 + rand() % (1000 << rand() % 7)}}, NULL);
}
