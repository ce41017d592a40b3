/* Not 0, since an allocator might exit with that. */
#define FINISHED 77

/* A run that is only slow has not hung. */
static void on_alarm(int number)
{
    if (!has_progressed) {
        signal(number, SIG_DFL);
        raise(number);
    }
    has_progressed = 0;
    alarm(PATIENCE);
}

static void run_once(const char *path)
{
    signal(SIGALRM, on_alarm);
    alarm(1);
    library = dlopen(path, RTLD_NOW | RTLD_DEEPBIND);
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &library_map))
        CANNOT_TEST("%s", dlerror());
    bind_candidate(path);
    shift_layout();
    run_scenario();
    _exit(FINISHED);
}

int main(int argc, char **argv)
{
    /* Some allocators need room for thread-local data, and some read settings, from the start of the process. */
    if (!getenv("REPRO_IS_SET_UP")) {
        setenv("REPRO_IS_SET_UP", "1", 1);
        setenv("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=65536", 0);
        SET_ENVIRONMENT;
        execv("/proc/self/exe", argv);
    }
    char found[4096];
    const char *path = argc > 1 ? argv[1] : LIBRARY;
    path = realpath(path, found) ? found : path;

    /* Each round has a fresh heap. A race may need thousands. */
    time_t end = time(NULL) + (NEEDS_LUCK ? 10 : 2);
    for (round_number = 1;; round_number++) {
        int status = 0;
        srand(round_number);
        pid_t child = fork();
        if (child == 0)
            run_once(path);
        if (child < 0 || waitpid(child, &status, 0) < 0)
            CANNOT_TEST("a process cannot be started");
        if (WIFSIGNALED(status))
            FAIL("%s", WTERMSIG(status) == SIGALRM ? "a call did not return" : strsignal(WTERMSIG(status)));
        if (WEXITSTATUS(status) != FINISHED) {
            dprintf(2, "round %ld ended with exit(%d)\n", round_number, WEXITSTATUS(status));
            return WEXITSTATUS(status) == 2 ? 2 : 1;
        }
        if (time(NULL) >= end || (round_number == 50 && !NEEDS_LUCK))
            return 0;
    }
}
