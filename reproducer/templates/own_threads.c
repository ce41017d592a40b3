/* Lets the threads that a collector has started take part in a scenario. */
//: own_threads
#include <dirent.h>

enum { MOST_TASKS = 64 };

static int is_of_scenario(pid_t task) {
#if THREADS > 1
    /* The id of a thread's clock is made from that of the thread. */
    for (clockid_t thread = 1, clock; thread < THREADS; thread++)
        if (handles[thread] && !pthread_getcpuclockid(handles[thread], &clock) && ~(clock >> 3) == task)
            return 1;
#endif
    return task == getpid();
}

/* Lists the threads that the collector has started, and gives their number. */
static int own_threads(pid_t *tasks) {
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; count < MOST_TASKS && (entry = readdir(folder));)
        count += (tasks[count] = atoi(entry->d_name)) && !is_of_scenario(tasks[count]);
    return closedir(folder), count;
}
//: await_own_threads
#include <stdio.h>

static int is_running(pid_t task) {
    char text[256];
    sprintf(text, "/proc/self/task/%d/status", task);
    int file = open(text, O_RDONLY), size = read(file, text, sizeof text);
    return close(file), size > 0 && memmem(text, size, "State:\tR", 8);
}

/* Lets them go on until each waits for something. */
static void await_own_threads(void) {
    pid_t tasks[MOST_TASKS];
    for (int count = own_threads(tasks), tries = 0; count > 0 && tries < 100;)
        is_running(tasks[count - 1]) ? tries++, usleep(20) : count--;
}
//: share_pause
/* One of them may be the thread that stops in a paused call. */
static __typeof__(stepper) shared_stepper;
static _Atomic int has_taken_pause;

static void take_pause(int signal, siginfo_t *info, void *context) {
    ucontext_t *interrupted = context;
    (void)signal, (void)info;
    /* A thread that is paused already has the signal of a step blocked. */
    if (!sigismember(&interrupted->uc_sigmask, SIGTRAP) && (stepper.call = shared_stepper.call, stepper.steps_left = shared_stepper.steps_left) > 0)
        interrupted->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
    has_taken_pause = 1;
}

static void share_pause(void) {
    pid_t tasks[MOST_TASKS];
    set_trap_flag(0);
    sigaction(SIGRTMAX, &(struct sigaction){.sa_sigaction = take_pause, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    /* The stop may be meant for this thread, on a line that the others run too. */
    for (int count = rand() % 4 ? own_threads(tasks) : 0; count-- > 0;) {
        shared_stepper = stepper, has_taken_pause = 0;
        tgkill(getpid(), tasks[count], SIGRTMAX);
        for (int tries = 0; !has_taken_pause && tries < 200; tries++)
            usleep(20);
    }
    set_trap_flag(stepper.steps_left > 0);
}
