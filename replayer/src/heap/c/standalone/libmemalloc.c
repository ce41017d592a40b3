/* It may pass on the failure of an injected munmap. */
static void on_failed_free(const char *seen)
{
    if (!HAS_FAULTS)
        on_breach(seen);
}

static void bind_library(void)
{
    struct bound found = {
        own_symbol("", "MEM_alloc"),
        own_symbol("", "MEM_calloc"),
        own_symbol("", "MEM_realloc"),
        own_symbol("", "MEM_free"),
        STRATEGY,
    };
    if (found.alloc && found.calloc && found.realloc && found.free)
        adopt(lma_libmemalloc_heap(&found, on_failed_free));
}
