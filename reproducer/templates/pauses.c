/* Preempts calls without a special build of the library. */
//: PAUSED stepper
/* A PAUSED call stops at one of its instructions, another in each round, while the next few calls go ahead.
 * Some rounds single-step the call to learn its instructions. The others put a breakpoint on one of them. */

#define BASE ((struct link_map *)library)->l_addr
enum { TRAP_FLAG = 0x100, BREAKPOINT = 0xcc, SYSCALL = 0x050f, MOST_INSTRUCTIONS = 4096, MOST_STEPS = 50000 };

/* Shared by all rounds. */
static struct path { long rounds, steps, count; uint32_t offsets[MOST_INSTRUCTIONS]; } *paths;
static unsigned char *_Atomic breakpoint, covered;
static __thread struct { struct path *path; long step, until, steps_left; int thread, is_armed; } stepper;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void remove_breakpoint(void) {
    unsigned char *place = __atomic_exchange_n(&breakpoint, NULL, __ATOMIC_SEQ_CST);
    if (place)
        *place = covered;
}

static void learn(struct path *path, uintptr_t offset) {
    long index = 0;
    while (index < path->count && path->offsets[index] != offset)
        index++;
    if (index == path->count && index < MOST_INSTRUCTIONS && offset < (uintptr_t)((struct link_map *)library)->l_ld - BASE)
        path->offsets[path->count++] = offset;
    path->steps++;
}

static void on_trap(int signal, siginfo_t *info, void *context) {
    greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    (void)signal;
    if (info->si_code == TRAP_TRACE) {
        /* A step with the signal blocked, as it is while a thread is being started, would end the process. */
        int blocks_signals = *(uint16_t *)*next == SYSCALL && ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] == SYS_rt_sigprocmask;
        if (--stepper.steps_left <= 0 || blocks_signals)
            ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
        return learn(stepper.path, *next - BASE);
    }
    remove_breakpoint();
    --*next;
    if (!stepper.is_armed)
        return;
    stepper.is_armed = 0;
    finish(stepper.thread, stepper.step);
    /* The others may be waiting for a lock that this thread holds. */
    long seen = 0;
    for (double since = 0; turn < stepper.until && (seen != turn || seconds() < since + 0.002); sched_yield())
        if (seen != turn)
            seen = turn, since = seconds();
}

static void set_trap_flag(int is_set) {
    __asm__ volatile("sub $128, %%rsp; pushf; andq $~0x100, (%%rsp); or %0, (%%rsp); popf; lea 128(%%rsp), %%rsp"
                     : : "r"((long)is_set * TRAP_FLAG) : "memory", "cc");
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

static void begin_pause(const struct place *at, long number, long others) {
    struct path *path = &paths[number];
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    stepper.path = path, stepper.thread = at->self, stepper.step = at->step, stepper.until = at->step + others;
    stepper.is_armed = 1;
    /* A step can take as long as a tenth of a round. The path may change with where other calls stopped. */
    if (!path->count || path->rounds++ > path->steps) {
        stepper.steps_left = MOST_STEPS;
        return set_trap_flag(1);
    }
    unsigned char *place = (unsigned char *)BASE + choose_offset(path);
    NEED(!mprotect((void *)((uintptr_t)place & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC));
    covered = *place;
    breakpoint = place;
    *place = BREAKPOINT;
}

static void end_pause(void) {
    set_trap_flag(0);
    stepper.steps_left = 0;
    if (stepper.is_armed) {
        stepper.is_armed = 0;
        remove_breakpoint();
        finish(stepper.thread, stepper.step);
    }
}

__attribute__((constructor)) static void share_paths(void) {
    paths = mmap(NULL, PAUSES * sizeof *paths, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

#define PAUSED(thread, number, others, ...) if (is_mine(&at, thread)) begin_pause(&at, number, others), __VA_ARGS__, end_pause()
