/* A simulated clock, so that a schedule means the same in every run. It moves a little with each reading, and otherwise
 * only when the scheduler says that time passes. A deadline therefore never expires just because the thread that holds
 * a lock has been preempted. */

enum { MICROSECOND = 1000, MILLISECOND = 1000000, SECOND = 1000000000 };

/* In nanoseconds. It stands for every clock of the system. */
static _Atomic int64_t now = SECOND;

/* Times more than a century away, which stand for "never", are cut so that sums of them do not overflow. */
static int64_t nanoseconds(const struct timespec *time)
{
    const int64_t most = INT64_MAX / 2 / SECOND;
    return time->tv_sec < 0 ? 0 : time->tv_sec > most ? most * SECOND : time->tv_sec * SECOND + time->tv_nsec;
}

static struct timespec timespec_of(int64_t time)
{
    return (struct timespec){time / SECOND, time % SECOND};
}

static void advance_to(int64_t time)
{
    for (int64_t old = now; old < time && !atomic_compare_exchange_weak(&now, &old, time);)
        continue;
}

/* For a trace's idle time. */
__attribute__((visibility("default"))) void lma_schedule_advance(int64_t duration) { now += duration; }

int __real_clock_gettime(clockid_t, struct timespec *), __real_nanosleep(const struct timespec *, struct timespec *);

/* A thread that runs freely may read the clock at any rate, so for it the clock moves by the real time that has passed. */
static struct timespec read_clock(int64_t step)
{
    static _Atomic int64_t latest_real;
    if (lma_schedule_has_own_threads() && at(LOAD, 0, NULL) == UNCONTROLLED) {
        struct timespec real;
        __real_clock_gettime(CLOCK_MONOTONIC, &real);
        int64_t before = atomic_exchange(&latest_real, nanoseconds(&real));
        step = before && before < nanoseconds(&real) ? nanoseconds(&real) - before : step;
    }
    return timespec_of(atomic_fetch_add(&now, step) + step);
}

/* Stored traces depend on the longer step, which only the candidate's own calls of this function take. */
WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    *time = read_clock(SITE ? 250 * MICROSECOND : MICROSECOND);
    return 0;
}

WRAP(int, timespec_get, struct timespec *time, int base)
{
    *time = read_clock(MICROSECOND);
    return base;
}

WRAP(int, gettimeofday, struct timeval *time, void *zone)
{
    struct timespec exact = read_clock(MICROSECOND);
    if (time)
        *time = (struct timeval){exact.tv_sec, exact.tv_nsec / MICROSECOND};
    return 0;
}

WRAP(time_t, time, time_t *copy)
{
    time_t seconds = read_clock(MICROSECOND).tv_sec;
    return copy ? *copy = seconds : seconds;
}

/* Only a thread that runs freely needs real time to get on. */
static void really_sleep_if_needed(int reply, int64_t duration)
{
    int saved = errno;
    struct timespec left = timespec_of(duration);
    if (reply == UNCONTROLLED || lma_schedule_has_own_threads())
        while (__real_nanosleep(&left, &left) && errno == EINTR)
            continue;
    errno = saved;
}

/* A wait with a deadline polls, at intervals that grow to a millisecond. */
struct timeout {
    int64_t deadline, left, interval;
};

static struct timeout timeout_at(int64_t deadline)
{
    return (struct timeout){deadline, deadline - now, 16 * MICROSECOND};
}

/* Lets other threads go on. Gives false once the time is up. */
static int keep_waiting(struct timeout *timeout, uint32_t site, const volatile void *address)
{
    if (timeout->left <= 0 || now >= timeout->deadline) {
        advance_to(timeout->deadline);
        return 0;
    }
    int reply = at(TIMED_WAIT, site, address);
    if (reply != CONTROLLED) {
        really_sleep_if_needed(reply, timeout->interval);
        timeout->left -= timeout->interval;
        /* A background thread that only waits leaves the clock alone, so that it does not disturb a schedule. */
        if (reply == TIME_PASSES)
            advance_to(timeout->deadline - timeout->left);
        timeout->interval = timeout->interval < MILLISECOND / 2 ? 2 * timeout->interval : MILLISECOND;
    }
    return 1;
}

static int sleep_for(int kind, uint32_t site, int64_t duration)
{
    int64_t end = now + duration;
    int reply = at(kind, site, NULL);
    if (reply != CONTROLLED) {
        really_sleep_if_needed(reply, duration);
        advance_to(end);
    }
    return 0;
}

WRAP(int, sched_yield, void) { return AT(YIELD, NULL) ? 0 : __real_sched_yield(); }
WRAP(int, thrd_yield, void) { return AT(YIELD, NULL) ? 0 : __real_sched_yield(); }
WRAP(int, usleep, useconds_t microseconds) { return sleep_for(YIELD, SITE, (int64_t)microseconds * MICROSECOND); }
WRAP(int, sleep, unsigned seconds) { return sleep_for(YIELD, SITE, (int64_t)seconds * SECOND); }
WRAP(int, nanosleep, const struct timespec *time, struct timespec *left) { return sleep_for(YIELD, SITE, nanoseconds(time)); }
WRAP(int, thrd_sleep, const struct timespec *time) { return sleep_for(YIELD | UNNUMBERED, SITE, nanoseconds(time)); }

WRAP(int, clock_nanosleep, clockid_t clock, int flags, const struct timespec *time)
{
    return sleep_for(YIELD | UNNUMBERED, SITE, nanoseconds(time) - (flags & TIMER_ABSTIME ? now : 0));
}

/* Without descriptors, these two are old ways to sleep. */
WRAP(int, poll, struct pollfd *files, nfds_t count, int milliseconds)
{
    if (count || milliseconds < 0)
        return __real_poll(files, count, milliseconds);
    return sleep_for(YIELD | UNNUMBERED, SITE, (int64_t)milliseconds * MILLISECOND);
}

WRAP(int, select, int count, fd_set *reading, fd_set *writing, fd_set *failing, struct timeval *time)
{
    if (count || !time)
        return __real_select(count, reading, writing, failing, time);
    return sleep_for(YIELD | UNNUMBERED, SITE, nanoseconds(&(struct timespec){time->tv_sec, time->tv_usec * MICROSECOND}));
}
