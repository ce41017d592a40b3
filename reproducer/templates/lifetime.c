/* The end of the library's life, and the memory that it gives back. */
//: unload
#define unload() (dlclose(library), (void)(library = NULL))
//: resident_at_snapshot
static long resident_at_snapshot;
//: kept_after
/* How much more is resident than at the snapshot, after some steps of time between which calls go on. */
static long kept_after(int steps, long millis, int makes_calls) {
    /* The library may read a clock that cannot be moved, so a few seconds are really waited for. */
    for (int is_real = steps * millis <= 30000; steps > 0; steps--) {
        is_real ? sleep_for(millis) : move_clocks(millis * 1000, 0);
        for (size_t size = 16, count = 1; makes_calls && size <= 1 << 20 && size <= LARGEST; size *= 4)
            for (int call = 0; call < 128; call += count)
                if ((block = ALLOCATE(size)))
                    memset(block, 1, size < 1 << 18 ? size : 1 << 18), RELEASE(block, size);
        MAINTAIN;
    }
    return resident_bytes() - resident_at_snapshot;
}
