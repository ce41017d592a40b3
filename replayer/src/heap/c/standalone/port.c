static void bind_library(void)
{
    struct bound found = {
        own_symbol("", "lma_port_v1"),
        own_symbol("", "lma_port_realloc_v1"),
        own_symbol("", "lma_port_zeroed_v1"),
        own_symbol("", "lma_port_batch_v1"),
        own_symbol("", "lma_port_threads_v1"),
        own_symbol("", "lma_port_maintenance_v1"),
        own_symbol("", "lma_port_statistics_v1"),
        MIN_ALIGN,
    };
    if (found.port)
        adopt(lma_port_heap(&found, on_breach));
}
