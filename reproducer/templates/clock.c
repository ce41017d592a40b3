/* Moves the library's clocks on, so that nothing has to be waited for. */
//: sleep_for
static void sleep_for(long millis) {
    struct timespec left = {millis / 1000, millis % 1000 * 1000000};
    alarm(alarm(0) + left.tv_sec + 1);
    while (nanosleep(&left, &left))
        continue;
}
//: move_clocks
/* How many microseconds the library's clocks are ahead, and how many more they get with each reading. */
static _Atomic long lead, lead_step;

static int fast_clock_gettime(clockid_t clock, struct timespec *now) {
    long ahead = lead += lead_step, nanos = (clock_gettime(clock, now), now->tv_nsec + ahead % 1000000 * 1000);
    *now = (struct timespec){now->tv_sec + ahead / 1000000 + nanos / 1000000000, nanos % 1000000000};
    return 0;
}
static int fast_timespec_get(struct timespec *now, int base) { return fast_clock_gettime(CLOCK_REALTIME, now), base; }
static int fast_gettimeofday(struct timeval *now) {
    struct timespec exact;
    return fast_clock_gettime(CLOCK_REALTIME, &exact), *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000}, 0;
}
static time_t fast_time(time_t *copy) {
    struct timespec exact;
    return fast_clock_gettime(CLOCK_REALTIME, &exact), *(copy ?: &(time_t){0}) = exact.tv_sec;
}

static void move_clocks(long micros, long with_each_reading) {
    if (library) {
        redirect("clock_gettime", fast_clock_gettime), redirect("timespec_get", fast_timespec_get);
        redirect("gettimeofday", fast_gettimeofday), redirect("time", fast_time);
    }
    lead += micros;
    lead_step += with_each_reading;
}
//: idle_for
/* Only real time wakes a thread of the library's own. If it may have one, the first seconds are really waited for. */
static void idle_for(long millis) {
    static long real_left = 15000;
    long real = library && !calls_into("pthread_create") ? 0 : millis < real_left ? millis : real_left;
    real_left -= real;
    sleep_for(real);
    if (millis > real)
        move_clocks((millis - real) * 1000, 0);
}
//: resident_bytes
/* The anonymous memory of the process, without the pages that the kernel may take back at any time. */
static long resident_bytes(void) {
    char text[4096] = "", *anonymous, *lazy;
    int file = open("/proc/self/smaps_rollup", O_RDONLY);
    NEED(read(file, text, sizeof text - 1) > 0 && (anonymous = strstr(text, "Anonymous:")) && (lazy = strstr(text, "LazyFree:")));
    close(file);
    char *shared = strstr(text, "Pss_Shmem:");
    return (atol(anonymous + 10) - atol(lazy + 9) + (shared ? atol(shared + 10) : 0)) * 1024;
}
