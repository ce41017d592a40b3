int main(int argc, char **argv) {
    const char *path = argc > 1 ? realpath(argv[1], NULL) ?: argv[1] : $LIBRARY$;
    if (!getenv("REPRO_IS_SET_UP")) { /* An allocator may need these from the start of the process. */
        setenv("REPRO_IS_SET_UP", "1", 1), setenv("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=65536", 0);
        $SET_UP$
    }
    /* Each round has a fresh heap, at other addresses. One that passes exits with 77, since an allocator might with 0. */
    for (long round = 0, start = time(NULL); $GOES_ON$; round++) {
        int ending = 0;
        if (fork() == 0) {
            alarm($PATIENCE$), srand(round + 1);
            NEED(library = dlopen(path, $FLAGS$));
            for (char *earlier; round && rand() % 20; free(rand() % 2 ? earlier : NULL)) /* Padding, with holes. */
                earlier = block, block = malloc(rand() % (rand() % 8 ? 200 : 1 << 22));
            $BODY$
            _exit(77);
        }
        NEED(wait(&ending) > 0);
        if ($HAS_FAILED$)
            errx(ending == 2 << 8 ? 2 : 1, "round %ld ended with signal %d, exit code %d", round, ending & 127, ending >> 8);
    }
}
