/* The child uses every size class, since any of them may have been left locked. */
void do_fork(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(PATIENCE);
        for (size_t size = 8; size <= 4 << 20; size += size < 128 ? 8 : size / 8) {
            char *block = heap.malloc(size);
            if (block)
                block[0] = block[size - 1] = 1;
            heap.free(block);
        }
        _exit(0);
    }
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    if (child > 0 && status)
        FAIL("the child of a fork %s", WTERMSIG(status) == SIGALRM ? "hung" : "crashed");
}
