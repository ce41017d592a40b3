/* The threads that the candidate starts. Those of an allocator run freely.
 *
 * Those of a collector run only in place of one of the lab's threads: while that waits for something, and at the end of
 * a `collect` event. Each goes on until it has to wait. Its points count as those of the event, so it is preempted,
 * replayed and reduced like any call. */

extern const char lma_port_collector_v1[] __attribute__((weak));
long __real_syscall(long, long, long, long, long, long, long);
int __real_sched_yield(void), __real_pthread_create(void *, void *, void *, void *);

/* A forked child has none of its parent's. */
static pid_t process_with_free_threads;

__attribute__((visibility("default"))) int lma_schedule_has_own_threads(void)
{
    return process_with_free_threads && process_with_free_threads == getpid();
}

/* The first takes the current event from the thread that has it, or gives it to one that has none. The second ends the
 * replay, since a thread waits in a way that has no wrapper. */
__attribute__((visibility("default"))) void (*lma_schedule_pass_event)(void), (*lma_schedule_give_up)(void);

struct own_thread {
    struct own_thread *next;
    void *(*routine)(void *), *argument;
    _Atomic int is_running, is_taken;
    /* What it did in its latest turn. */
    int has_moved, has_deadline, ended_task;
};

/* A thread that passes this many points without a write, or in all, is taken to wait for another. */
enum { IDLE_POINTS = 500, BUSY_POINTS = 20000 };
static __thread struct own_thread *this_own_thread;
static __thread unsigned idle_points, busy_points;
static _Atomic unsigned all_points;

static void pass_event(void)
{
    if (lma_schedule_pass_event)
        lma_schedule_pass_event();
}

static void set_running(struct own_thread *thread, int is_running)
{
    pass_event();
    thread->is_running = is_running;
    __real_syscall(SYS_futex, (long)&thread->is_running, FUTEX_WAKE_PRIVATE, 1, 0, 0, 0);
}

static void await_running(struct own_thread *thread, int is_running)
{
    static const struct timespec patience = {1, 0};
    int saved = errno;
    for (unsigned before; before = all_points, thread->is_running != is_running;) {
        long timeout = is_running ? 0 : (long)&patience;
        long outcome = __real_syscall(SYS_futex, (long)&thread->is_running, FUTEX_WAIT_PRIVATE, !is_running, timeout, 0, 0);
        if (outcome && errno == ETIMEDOUT && all_points == before && lma_schedule_give_up)
            lma_schedule_give_up();
    }
    errno = saved;
    pass_event();
}

static void end_own_thread(void *argument)
{
    struct own_thread *thread = argument;
    this_own_thread = NULL;
    thread->has_moved = 1, thread->ended_task = __real_syscall(SYS_gettid, 0, 0, 0, 0, 0, 0);
    set_running(thread, 0);
}

static void *live_as_own_thread(void *argument)
{
    struct own_thread *thread = this_own_thread = argument;
    void *result;
    await_running(thread, 1);
    pthread_cleanup_push(end_own_thread, thread);
    result = thread->routine(thread->argument);
    pthread_cleanup_pop(1);
    return result;
}

struct turns { int count, has_moved, has_deadline; };

/* Gives a turn to each thread that is not stopped in the middle of another event. */
static struct turns run_own_threads(void)
{
    struct turns turns = {0};
    for (struct own_thread *thread = own_threads; thread; thread = thread->next) {
        if (thread->ended_task || atomic_exchange(&thread->is_taken, 1))
            continue;
        thread->has_moved = thread->has_deadline = 0;
        set_running(thread, 1);
        await_running(thread, 0);
        /* Otherwise it would depend on timing whether a join has to wait. */
        int saved = errno;
        while (thread->ended_task && !__real_syscall(SYS_tgkill, getpid(), thread->ended_task, 0, 0, 0, 0))
            __real_sched_yield();
        errno = saved;
        turns.count++, turns.has_moved |= thread->has_moved, turns.has_deadline |= thread->has_deadline;
        thread->is_taken = 0;
    }
    return turns;
}

/* For the end of a `collect` event. Says whether there are any. */
__attribute__((visibility("default"))) int lma_schedule_run_own_threads(void)
{
    /* One thread may wake another, and one that sleeps polls its deadline a millisecond at a time. */
    enum { ROUNDS = 8, POLLS = 128 };
    struct turns turns = run_own_threads();
    for (int poll = 0; poll < POLLS && !turns.has_moved && turns.has_deadline; poll++)
        turns = run_own_threads();
    for (int round = 0; round < ROUNDS && turns.has_moved && turns.count > 1; round++)
        turns = run_own_threads();
    return own_threads != NULL;
}

/* No thread may really wait, not even outside an event, since the one that it waits for would never get a turn. */
static int at_with_own_threads(int kind, uint32_t site, const volatile void *address)
{
    struct own_thread *me = this_own_thread;
    int point = (uint8_t)kind, waits = point >= YIELD;
    all_points++;
    idle_points = point == WRITE ? 0 : idle_points + 1;
    if (waits || idle_points >= IDLE_POINTS || ++busy_points >= BUSY_POINTS) {
        idle_points = busy_points = 0;
        if (me) {
            me->has_deadline = point == TIMED_WAIT;
            set_running(me, 0);
            await_running(me, 1);
            return TIME_PASSES;
        }
        struct turns turns = run_own_threads();
        /* The scheduler takes it for a deadlock if all of the lab's threads are blocked. */
        if (point == BLOCKED && turns.has_moved)
            kind = YIELD | UNNUMBERED;
        else if (point == BLOCKED && turns.has_deadline)
            kind = TIMED_WAIT;
    }
    if (me)
        me->has_moved = 1;
    return ask_scheduler(kind, site, address) ?: TIME_PASSES;
}

WRAP(int, pthread_create, void *handle, void *attributes, void *routine, void *argument)
{
    if (!lma_port_collector_v1) {
        process_with_free_threads = getpid();
        return __real_pthread_create(handle, attributes, routine, argument);
    }
    /* An import of `calloc` would be taken for the candidate's own, and turn the search for weak orderings off. */
    void *__libc_calloc(size_t, size_t);
    struct own_thread *thread = __libc_calloc(1, sizeof *thread), **end = &own_threads;
    if (!thread)
        return EAGAIN;
    thread->routine = routine, thread->argument = argument;
    int status = __real_pthread_create(handle, attributes, live_as_own_thread, thread);
    while (*end)
        end = &(*end)->next;
    if (!status)
        *end = thread;
    return status;
}

/* In glibc, C11's threads are those of pthreads, with the result in the low half. */
WRAP(int, thrd_create, void *handle, void *routine, void *argument)
{
    return __wrap_pthread_create(handle, NULL, routine, argument) ? thrd_error : thrd_success;
}

/* A collector may stop its mutators by a signal, whose handler runs freely. */
WRAP(int, pthread_kill, pthread_t thread, int signal)
{
    if (lma_port_collector_v1)
        process_with_free_threads = getpid();
    return __real_pthread_kill(thread, signal);
}
