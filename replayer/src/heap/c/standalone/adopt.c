
/* What the adapter above leaves to the lab. A reproducer has no timed loop. */
void (*lma_on_breach)(const char *seen);
void lma_drive(const struct heap *unused, struct run *run) { (void)unused, (void)run; }

static void on_breach(const char *seen) { FAIL("%s", seen); }

static void adopt(struct heap adapter)
{
    heap.malloc = adapter.allocate;
    heap.free = adapter.release;
    heap.calloc = adapter.allocate_zeroed;
    heap.realloc = adapter.resize;
    heap.aligned_alloc = adapter.aligned_alloc;
    heap.usable_size = adapter.usable_size;
    heap.free_batch = adapter.release_all;
    heap.maintain = adapter.maintain;
    heap.attach_thread = adapter.attach_thread;
    heap.detach_thread = adapter.detach_thread;
}

