/* Stops a thread at an instruction of a library that was not built for it. */
//: add_breakpoint
#define BASE ((struct link_map *)library)->l_addr
enum { TRAP_FLAG = 0x100, BREAKPOINT = 0xcc, MOST_BREAKPOINTS = 4096 };

/* One is live for as long as its count is above 0. */
static struct { unsigned char *_Atomic place, covered; _Atomic long *visits_left; } breakpoints[MOST_BREAKPOINTS];
static _Atomic int breakpoint_count;

/* Writes the byte that belongs at this place, and says whether it has a live breakpoint. */
static int refresh(unsigned char *place, int is_lifted) {
    int is_live = 0, covered = -1;
    for (int index = 0; index < breakpoint_count; index++)
        if (breakpoints[index].place == place)
            covered = breakpoints[index].covered, is_live |= *breakpoints[index].visits_left > 0;
    if (covered >= 0)
        *place = is_live && !is_lifted ? BREAKPOINT : covered;
    return is_live;
}

static void add_breakpoint(uint32_t offset, _Atomic long *visits_left) {
    unsigned char *place = (unsigned char *)BASE + offset, covered = *(volatile unsigned char *)place;
    static __thread uintptr_t writable;
    if (breakpoint_count > MOST_BREAKPOINTS - THREADS)
        return;
    for (int index = 0; index < breakpoint_count; index++)
        if (breakpoints[index].place == place)
            covered = breakpoints[index].covered;
    if (writable != ((uintptr_t)place & -4096))
        NEED(!mprotect((void *)(writable = (uintptr_t)place & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC));
    int own = breakpoint_count++;
    breakpoints[own].covered = covered, breakpoints[own].visits_left = visits_left, breakpoints[own].place = place;
    *place = BREAKPOINT;
}

static void set_trap_flag(int is_set) {
    __asm__ volatile("sub $128, %%rsp; pushf; andq $~0x100, (%%rsp); or %0, (%%rsp); popf; lea 128(%%rsp), %%rsp"
                     : : "r"((long)is_set * TRAP_FLAG) : "memory", "cc");
}
