/* Preempts calls without a special build of the library. */
//: PAUSED plan_round stepper
/* A PAUSED call stops at breakpoints while the next few steps go ahead. In the build that failed, every other round has them
 * on the lines that the trace names. Other rounds single-step the call to learn its instructions, or stop at random ones. */

enum { SYSCALL = 0x050f, MOST_STOPS = 3, MOST_INSTRUCTIONS = 4096, MOST_STEPS = 50000 };

/* For each paused call: after how many steps it goes on, and at which visit to which instructions it stops. */
static const struct plan {
    const int *resumes;
    struct { int nth; const uint32_t *offsets; } stops[MOST_STOPS];
} plans[] = {PLANS};
enum { PAUSES = sizeof plans / sizeof *plans };

/* Shared by all rounds. */
static struct path { long rounds, steps, count; uint32_t offsets[MOST_INSTRUCTIONS]; } *paths;
static struct paused {
    struct path *path;
    const int *resumes;
    int thread;
    /* Its first step, and the one that is to come. */
    _Atomic long first, step, is_stopped, visits_left[MOST_STOPS];
} paused[PAUSES];
static __thread struct { struct paused *call; long steps_left; unsigned char *lifted; } stepper;
static int follows_trace, overtakes, has_overtaken;
static double patience = 0.002;

/* Those who wait use the processor, so this clock runs unless the machine is busy with something else. */
static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void stay(struct paused *call) {
    long seen = turn, has_stepped = 0;
    for (double since = seconds();; sched_yield()) {
        /* The others may be waiting for this call. Then it goes on, or later steps overtake the one that waits. */
        int is_stuck = seen == turn && seconds() > since + patience, is_due = turn >= call->step - 1;
        if (is_due && *call->resumes && !has_stepped++)
            finish(call->thread, call->step), call->step = call->first + *call->resumes++;
        else if (is_due ? is_stuck || !has_overtaken : is_stuck && !overtakes)
            return;
        else if (is_stuck)
            has_overtaken = 1, __atomic_compare_exchange_n(&turn, &(long){seen}, seen + 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
        if (seen != turn)
            seen = turn, since = seconds();
    }
}

static void learn(struct path *path, uintptr_t offset) {
    long index = 0;
    while (index < path->count && path->offsets[index] != offset)
        index++;
    if (index == path->count && index < MOST_INSTRUCTIONS && offset < (uintptr_t)((struct link_map *)library)->l_ld - BASE)
        path->offsets[path->count++] = offset;
    path->steps++;
}

static int is_stop(struct paused *call, unsigned char *place) {
    int stops = 0;
    for (int stop = 0; call && stop < MOST_STOPS; stop++)
        for (int index = 0; index < breakpoint_count; index++)
            if (breakpoints[index].place == place && breakpoints[index].visits_left == &call->visits_left[stop]) {
                stops |= --call->visits_left[stop] == 0;
                break;
            }
    return stops;
}

static void on_trap(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    int saved = errno;
    (void)signal;
    if (stepper.lifted)
        refresh(stepper.lifted, 0), stepper.lifted = NULL;
    if (info->si_code == TRAP_TRACE) {
        if (stepper.steps_left > 0)
            learn(stepper.call->path, registers[REG_RIP] - BASE), stepper.steps_left--;
        /* A step with the signal blocked, as it is while a thread is being started, would end the process. */
        if (*(uint16_t *)registers[REG_RIP] == SYSCALL && registers[REG_RAX] == SYS_rt_sigprocmask)
            stepper.steps_left = 0;
    } else {
        unsigned char *place = (unsigned char *)--registers[REG_RIP];
        if (is_stop(stepper.call, place)) {
            stepper.call->is_stopped++;
            stay(stepper.call);
            stepper.call->is_stopped--;
        }
        /* One that is still needed comes back after a single step. */
        stepper.lifted = refresh(place, 1) ? place : NULL;
    }
    registers[REG_EFL] = (registers[REG_EFL] & ~TRAP_FLAG) | (stepper.lifted || stepper.steps_left > 0 ? TRAP_FLAG : 0);
    errno = saved;
}

/* Most races lie just before or after a locked instruction, or an xchg. */
static uint32_t choose_offset(const struct path *path) {
    long index = rand() % path->count;
    for (long tries = rand() % 2 * 4 * path->count; tries > 0; tries--, index = rand() % path->count) {
        const unsigned char *code = (unsigned char *)BASE + path->offsets[index];
        if (code[0] == 0xf0 || (code[(code[0] & 0xf0) == 0x40] & 0xfe) == 0x86)
            return path->offsets[(index + rand() % 2) % path->count];
    }
    return path->offsets[index];
}

static int is_the_build_that_failed(void) {
    uint64_t sum = 0, code;
    int file = open("/proc/self/mem", O_RDONLY);
    for (const struct plan *plan = plans; plan < plans + PAUSES; plan++)
        for (int stop = 0; stop < MOST_STOPS; stop++)
            for (const uint32_t *offset = plan->stops[stop].offsets; offset && *offset; offset++)
                sum = sum * 31 + (pread(file, &code, sizeof code, BASE + *offset) == sizeof code ? code : 1);
    return close(file), sum && sum == CODE_SUM;
}

static void plan_round(long round) {
    cpu_set_t only = {0};
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    if (!(follows_trace = round % 2 == 0 && is_the_build_that_failed()))
        return;
    /* As in the lab, a thread that was waiting goes on only when the running one has stopped. */
    CPU_SET(sched_getcpu(), &only), sched_setaffinity(0, sizeof only, &only);
    overtakes = THREADS <= MOST_SPINNING && rand() % 2, patience = 0.001 * (1 << rand() % 4);
}

static void begin_pause(const struct place *at, int number) {
    const struct plan *plan = &plans[number];
    struct paused *call = stepper.call = &paused[number];
    struct path *path = call->path = &paths[number];
    call->resumes = plan->resumes, call->thread = at->self, call->first = call->step = at->step;
    /* A step can take as long as a tenth of a round. The path may change with where other calls stopped. */
    if (!follows_trace && (!path->count || path->rounds++ > path->steps))
        return stepper.steps_left = MOST_STEPS, set_trap_flag(1);
    for (int stop = 0, nth; stop < MOST_STOPS && (nth = plan->stops[stop].nth); stop++) {
        const uint32_t *offset = plan->stops[stop].offsets;
        if (follows_trace && *offset && rand() % 8) {
            /* This build may have more or fewer accesses on the line. */
            call->visits_left[stop] = rand() % 3 ? nth : 1 + rand() % (nth + 3);
            while (*offset)
                add_breakpoint(*offset++, &call->visits_left[stop]);
        } else if (path->count) {
            call->visits_left[stop] = 1;
            add_breakpoint(choose_offset(path), &call->visits_left[stop]);
        }
    }
}

static void end_pause(void) {
    struct paused *call = stepper.call;
    stepper.steps_left = 0;
    /* A thread of the library's own may have stopped in its place. */
    while (call->is_stopped)
        sched_yield();
    for (int stop = 0; stop < MOST_STOPS; stop++)
        call->visits_left[stop] = 0;
    if (call->step == call->first)
        finish(call->thread, call->step);
}

__attribute__((constructor)) static void share_paths(void) {
    paths = mmap(NULL, PAUSES * sizeof *paths, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

#define PAUSED(thread, number, ...) if (is_mine(&at, thread)) begin_pause(&at, number), __VA_ARGS__, end_pause()
/* Later steps may need its result without an edge, so none overtakes it. */
#define RESUMED(thread, ...) ON(thread, __VA_ARGS__); await_thread(&at, thread)
//: PAUSED_EXIT JOINED
/* The pause of an exit ends in the last round of key destructors. */
static __thread pthread_key_t late_key;

static void end_exit(void *round) {
    if ((long)round < 4)
        return (void)pthread_setspecific(late_key, (char *)round + 1);
    pthread_key_delete(late_key);
    /* This thread never comes to the lines of its further steps. */
    while (*stepper.call->resumes)
        stay(stepper.call);
    end_pause();
}

static void begin_exit(const struct place *at, int number, long round) {
    NEED(!pthread_key_create(&late_key, end_exit) && !pthread_setspecific(late_key, (void *)round));
    begin_pause(at, number);
}

#define PAUSED_EXIT(thread, number, round) if (is_mine(&at, thread)) return begin_exit(&at, number, round), (void)THREAD_DONE
#define JOINED(thread) if (at.self == 0) await_thread_or(&at, at.previous, at.step); EXIT(thread); await_thread(&at, thread)
