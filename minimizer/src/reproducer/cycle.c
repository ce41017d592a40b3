static long resident_bytes(void)
{
    char text[128] = "";
    long resident = 0, shared = 0;
    int file = open("/proc/self/statm", O_RDONLY);
    if (read(file, text, sizeof text - 1) < 0 || sscanf(text, "%*d %ld %ld", &resident, &shared) != 2)
        CANNOT_TEST("/proc/self/statm cannot be read");
    close(file);
    return (resident - shared) * 4096;
}

/* Each reading is a second later than the one before, so that memory which decays with time need not be waited for. */
static _Atomic long seconds_ahead;

static int hurried_clock_gettime(clockid_t clock, struct timespec *now)
{
    int outcome = clock_gettime(clock, now);
    now->tv_sec += seconds_ahead++;
    return outcome;
}

static int hurried_gettimeofday(struct timeval *now, void *zone)
{
    int outcome = gettimeofday(now, zone);
    now->tv_sec += seconds_ahead++;
    return outcome;
}

static time_t hurried_time(time_t *copy)
{
    time_t now = time(NULL) + seconds_ahead++;
    return copy ? *copy = now : now;
}

/* The heap grew by `grown` bytes in `rounds`. It leaks if that goes on while time flies and it is asked to tidy up. */
static int needs_another_encore(long round, long rounds, long grown)
{
    static long before;
    long start = rounds + (rounds + 7) / 8, end = start + (rounds + 3) / 4;
    if (round != start && round != end)
        return 1;
    notify(heap.maintain);
    if (round == start)
        before = resident_bytes();
    else if (resident_bytes() - before >= grown / 16)
        FAIL("the heap grew by %ld MiB in %ld rounds, and went on growing", grown >> 20, rounds);
    return round == start;
}

/* Ends a round that freed all that it allocated. Says whether the heap is still growing, and so needs another. */
int needs_another_round(void)
{
    static long round, first, highest, first_refusals, suspect_rounds, start;
    if (++round == 1) {
        first = highest = resident_bytes();
        first_refusals = refusals;
        start = time(NULL);
    }
    if (HEAP_IS_EMPTIED && refusals && !first_refusals)
        FAIL("round %ld was refused what round 1 was given, with nothing live in between", round);
    if (suspect_rounds)
        return needs_another_encore(round, suspect_rounds, highest - first);
    if (round < FIRST_BURST || round & (round - 1))
        return 1;
    long now = resident_bytes(), gain = now - highest;
    highest = now;
    if (now - first > ALLOWANCE) {
        suspect_rounds = round;
        redirect("clock_gettime", hurried_clock_gettime);
        redirect("gettimeofday", hurried_gettimeofday);
        redirect("time", hurried_time);
        return 1;
    }
    return (gain > 0 || (round < FIRST_BURST * 256 && time(NULL) < start + 3)) && round < LAST_ROUND;
}
