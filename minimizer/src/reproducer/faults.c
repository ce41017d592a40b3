/* Makes the library's own system calls fail, by pointing its imports at the functions below. */

enum site { MMAP, MREMAP, MUNMAP, MPROTECT, MADVISE, SBRK, GROWTH, SITES };

/* Calls until the one that fails, and whether the later ones fail too. */
static struct { _Atomic long left; _Atomic int lasting; } faults[SITES];

static int counts_down(enum site site)
{
    long left = --faults[site].left;
    return left == 0 || (left < 0 && faults[site].lasting);
}

static int fails(enum site site, int grows)
{
    int failure = counts_down(site) | (grows && counts_down(GROWTH));
    if (failure)
        errno = site == MADVISE ? EINVAL : ENOMEM;
    return failure;
}

static void *faulty_mmap(void *at, size_t size, int access, int flags, int file, off_t offset)
{
    return fails(MMAP, 1) ? MAP_FAILED : mmap(at, size, access, flags, file, offset);
}
static void *faulty_mremap(void *at, size_t old, size_t size, int flags, void *to)
{
    return fails(MREMAP, 1) ? MAP_FAILED : mremap(at, old, size, flags, to);
}
static int faulty_munmap(void *at, size_t size) { return fails(MUNMAP, 0) ? -1 : munmap(at, size); }
static int faulty_mprotect(void *at, size_t size, int access) { return fails(MPROTECT, 0) ? -1 : mprotect(at, size, access); }
static int faulty_madvise(void *at, size_t size, int advice) { return fails(MADVISE, 0) ? -1 : madvise(at, size, advice); }
static void *faulty_sbrk(intptr_t more) { return more > 0 && fails(SBRK, 1) ? (void *)-1 : sbrk(more); }

static long faulty_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    static const long numbers[] = {[MMAP] = 9, [MREMAP] = 25, [MUNMAP] = 11, [MPROTECT] = 10, [MADVISE] = 28};
    for (enum site site = MMAP; site <= MADVISE; site++)
        if (number == numbers[site] && fails(site, site <= MREMAP))
            return -1;
    return syscall(number, a, b, c, d, e, f);
}

static void patch_imports(void)
{
    static const struct { const char *name; void *function; } patches[] = {
        {"mmap", faulty_mmap}, {"mmap64", faulty_mmap}, {"mremap", faulty_mremap}, {"munmap", faulty_munmap},
        {"mprotect", faulty_mprotect}, {"madvise", faulty_madvise}, {"sbrk", faulty_sbrk}, {"__sbrk", faulty_sbrk},
        {"syscall", faulty_syscall},
    };
    for (size_t index = 0; index < sizeof patches / sizeof *patches; index++)
        redirect(patches[index].name, patches[index].function);
}

void do_fault(enum site site, long nth, int lasting)
{
    patch_imports();
    faults[site].left = nth;
    faults[site].lasting = lasting;
}

void do_limit(rlim_t more)
{
    char text[128] = "";
    struct rlimit limit;
    int file = open("/proc/self/statm", O_RDONLY);
    if (read(file, text, sizeof text - 1) < 0 || getrlimit(RLIMIT_AS, &limit))
        CANNOT_TEST("the address space cannot be measured");
    close(file);
    limit.rlim_cur = more == RLIM_INFINITY ? limit.rlim_max : atol(text) * 4096 + more;
    setrlimit(RLIMIT_AS, &limit);
}

void do_recover(void)
{
    for (enum site site = MMAP; site < SITES; site++)
        faults[site].left = faults[site].lasting = 0;
    do_limit(RLIM_INFINITY);
    refusals = 0;
}

void expect_recovery(void)
{
    if (refusals)
        FAIL("a request was refused after memory had come back");
}
