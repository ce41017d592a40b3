/* System calls: those that change mappings, those that give random bytes, and futexes. */

/* A call that changes memory must not come after the atomic that hands that memory on. */
#define MAPPING(name) \
    WRAP(long, name, long a, long b, long c, long d, long e, long f) { AT(CALL, NULL); return __real_##name(a, b, c, d, e, f); }
MAPPING(mmap) MAPPING(mmap64) MAPPING(mremap) MAPPING(munmap) MAPPING(mprotect) MAPPING(madvise) MAPPING(sbrk)

/* The same bytes in every run, so that a schedule repeats. */
WRAP(ssize_t, getrandom, uint8_t *buffer, size_t size)
{
    static uint64_t state;
    for (size_t index = 0; index < size; index++)
        buffer[index] = (state = state * 6364136223846793005u + 1442695040888963407u) >> 56;
    return size;
}

WRAP(int, getentropy, void *buffer, size_t size) { return __wrap_getrandom(buffer, size) < 0; }

static long futex_wait(uint32_t site, volatile int *word, int operation, int expected, const struct timespec *time, long f)
{
    int reply = at(lma_schedule_has_point_numbers ? YIELD : CALL, site, word);
    unsigned seen = *wakes_of(word);
    if (!time && reply == UNCONTROLLED)
        return __real_syscall(SYS_futex, (long)word, operation, expected, 0, 0, f);
    if (lma_schedule_has_point_numbers && (!time || reply == CONTROLLED))
        return 0;
    if (*word != expected)
        return errno = EAGAIN, -1;
    if (!time)
        return await_wake(site, word, seen), 0;
    struct timeout timeout = timeout_at(nanoseconds(time) + ((operation & FUTEX_CMD_MASK) == FUTEX_WAIT ? now : 0));
    while (*wakes_of(word) == seen && *word == expected)
        if (!keep_waiting(&timeout, site, word))
            return errno = ETIMEDOUT, -1;
    return 0;
}

static long futex(uint32_t site, volatile int *word, int operation, long c, long d, long e, long f)
{
    switch (operation & FUTEX_CMD_MASK) {
    case FUTEX_WAIT:
    case FUTEX_WAIT_BITSET:
        return futex_wait(site, word, operation, c, (void *)d, f);
    case FUTEX_LOCK_PI:
        UNTIL_DONE(CALL | UNNUMBERED, word, __real_syscall(SYS_futex, (long)word, FUTEX_TRYLOCK_PI | (operation & FUTEX_PRIVATE_FLAG), 0, 0, 0, 0), -1)
        break;
    case FUTEX_WAKE_OP:
        ++*wakes_of((void *)e);
        /* fall through */
    default:
        ++*wakes_of(word);
    }
    return __real_syscall(SYS_futex, (long)word, operation, c, d, e, f);
}

WRAP(long, syscall, long number, long a, long b, long c, long d, long e, long f)
{
    switch (number) {
    case SYS_getrandom:
        return __wrap_getrandom((void *)a, b);
    case SYS_futex:
        return futex(SITE, (void *)a, b, c, d, e, f);
    case SYS_clock_gettime:
        *(struct timespec *)b = read_clock(MICROSECOND);
        return 0;
    case SYS_nanosleep:
        return sleep_for(YIELD | UNNUMBERED, SITE, nanoseconds((void *)a));
    case SYS_sched_yield:
        AT(YIELD | UNNUMBERED, NULL);
    }
    return __real_syscall(number, a, b, c, d, e, f);
}
