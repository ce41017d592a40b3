/* Repeats a cycle that leaks, for as many rounds as the lab did. */
//: needs_another_round
/* With the page tables that its address space would take. */
static long heap_bytes(void) { return memory(1) * 4096 + memory(0) * 8; }

/* An allocator may look at its clock only once in a thousand calls or so. */
static long tidy_heap_bytes(void) {
    for (size_t count = TICKING_BLOCKS, size = TICKING_BYTES; count > 0 && size > 0 && (block = ALLOCATE(size)); count--)
        RELEASE(block, size);
    return MAINTAIN, heap_bytes();
}

/* Each round frees all that it allocates, so the heap must level off. */
static int needs_another_round(void) {
    static long round, before;
    if (round++ % 64 == 0)
        alarm(60);
    if (round == 1)
        before = heap_bytes();
    if (round == WARM_UP - WARM_UP / 8) {
        if (IS_BOUNDED(heap_bytes() - before))
            return 0;
        move_clocks(0, 1000000); /* Memory that decays with time is no leak. */
    }
    if (round == WARM_UP)
        before = tidy_heap_bytes();
    if (round == ROUNDS)
        EXPECT(IS_BOUNDED(tidy_heap_bytes() - before));
    return round < ROUNDS;
}
