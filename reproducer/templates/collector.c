/* What a program needs to call a collector, and what its assertion can ask. */
//: gc
static const struct lma_port_collector *gc;
//: runtime
static const struct lma_port_runtime *runtime;
//: refusal
/* Which of the runtime's requests for memory fail during the next call. */
static __thread struct refusal { long skip, count, every, requests; } refusal;
//: refuse
static void refuse(long skip, long count, long every) { refusal = (struct refusal){skip, count, every}; }
//: go_on_if
/* A sound runtime may need other allocations, so that another call fails. The rest then does not apply to it. */
static void go_on_if(int is_alike) { refusal.count = 0, is_alike ? (void)0 : _exit(77); }
//: open_collector
/* When each object was freed and finalized, by a count of the collector's notices. */
static _Atomic long notices;
static long unknown_ids, freed_at[OBJECTS + 1], finalized_at[OBJECTS + 1], finalizations[OBJECTS + 1];
static long failed_checks, frees[OBJECTS + 1];
/* What each object's data must be. */
static struct { unsigned char *bytes; size_t size; } copies[OBJECTS + 1];

static int is_known(uint64_t id) { return id <= OBJECTS && copies[id].bytes ? 1 : (unknown_ids++, 0); }
static void on_freed(uint64_t id) { if (is_known(id) && !frees[id]++) freed_at[id] = ++notices; }
static void on_finalized(uint64_t id) { if (is_known(id)) finalizations[id]++, finalized_at[id] = ++notices; }
static void on_worked(void) {}
static void on_failed(const char *what) { failed_checks++, warnx("BUG: %s", what), _exit(1); }
static int may_allocate(void) {
    long since = refusal.requests++ - refusal.skip;
    return !refusal.count || since < 0 || since % refusal.every || since / refusal.every >= refusal.count;
}

static void open_collector(void) {
    static const struct lma_host host = {on_freed, on_finalized, on_worked};
    static const struct lma_runtime_host runtime_host = {may_allocate, on_failed, 1};
    NEED(gc = collector_table(find));
    if ((runtime = runtime_table(find)) && runtime->open)
        runtime->open(&runtime_host);
    NEED(!gc->open(&host));
}
//: use
/* A sound collector may have cleared a slot or put off a finalizer, and then the rest does not apply to it. */
static lma_ref use(lma_ref reference) { return reference ?: (_exit(77), NULL); }
//: allocate
static lma_ref allocate(uint64_t id, uint16_t slots, uint32_t size, uint8_t hold, uint8_t form, uint32_t root) {
    copies[id].bytes = malloc((copies[id].size = size) + 1);
    for (uint32_t at = 0; at < size; at++)
        copies[id].bytes[at] = (id * 167 + at * 13) | 1;
    return gc->allocate(&(struct lma_request){id, copies[id].bytes, size, root, slots, hold, form});
}
//: view
static struct lma_view view(lma_ref object) {
    struct lma_view seen;
    return gc->view(object, &seen), seen;
}
//: write_address
/* Plain data that looks like a reference. */
static void write_address(struct lma_view object, struct lma_view target) {
    memcpy(object.data, &target.address, sizeof target.address);
    memcpy(copies[object.id].bytes, &target.address, sizeof target.address);
}
//: has_its_data
static int has_its_data(struct lma_view object) { return !memcmp(object.data, copies[object.id].bytes, copies[object.id].size); }
