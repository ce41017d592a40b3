/* Serves every kind of coverage instrumentation that gcc, clang and AFL++ emit, into one map of counters. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The first two are the sizes of `coverage` and `reached` in the replayer's protocol/shared.rs. */
enum { MAP_BYTES = 1 << 16, REACHED_BITS = 1 << 22, MOST_MODULES = 16, AFL_BYTES = 1 << 23, EARLY_SLOTS = 2039 };

static uint8_t *map;
/* A bit for each edge, under the id that edges.rs gives it. Nothing clears it. */
static uint64_t *reached;
/* Constructors run before the worker hands those two over. This hash table keeps the low half of their addresses. */
static uint32_t early[EARLY_SLOTS];
static uintptr_t code_base;
static struct { uint8_t *start, *end; } modules[MOST_MODULES];
static size_t module_count, guard_count;
static __thread uint32_t previous __attribute__((tls_model("initial-exec")));

static uint8_t afl_map[AFL_BYTES];
uint8_t *__afl_area_ptr = afl_map;
uint32_t __afl_final_loc;
__thread uint32_t __afl_prev_loc[16], __afl_prev_caller[32], __afl_prev_ctx;
__thread uintptr_t __sancov_lowest_stack;

static inline void reach(size_t id)
{
    if (id < REACHED_BITS && !(reached[id / 64] >> id % 64 & 1))
        __atomic_fetch_or(&reached[id / 64], 1ul << id % 64, __ATOMIC_RELAXED);
}

static void note_early(uint32_t caller)
{
    for (uint32_t slot = caller % EARLY_SLOTS, tries = 0; tries < 16; slot = (slot + 1) % EARLY_SLOTS, tries++)
        if (!early[slot] || early[slot] == caller) {
            early[slot] = caller;
            return;
        }
}

static inline void count(size_t index, uintptr_t caller)
{
    if (!map)
        return note_early(caller);
    map[index % MAP_BYTES] += map[index % MAP_BYTES] < UINT8_MAX;
    reach((caller - code_base) / 4);
}

void __sanitizer_cov_trace_pc(void)
{
    uintptr_t caller = (uintptr_t)__builtin_return_address(0);
    uint32_t block = (uint32_t)(caller - code_base) * 0x9e3779b1u >> 16;
    count(block ^ previous, caller);
    previous = block >> 1;
}

void __sanitizer_cov_trace_pc_guard_init(uint32_t *start, uint32_t *end)
{
    for (uint32_t *guard = start; guard < end && !*guard; guard++)
        *guard = ++guard_count % AFL_BYTES;
}

void __sanitizer_cov_trace_pc_guard(uint32_t *guard)
{
    count(*guard, (uintptr_t)__builtin_return_address(0));
}

void __sanitizer_cov_8bit_counters_init(uint8_t *start, uint8_t *end)
{
    if (module_count < MOST_MODULES)
        modules[module_count].start = start, modules[module_count++].end = end;
}

void __sanitizer_cov_bool_flag_init(uint8_t *start, uint8_t *end) __attribute__((alias("__sanitizer_cov_8bit_counters_init")));

/* The constants that a library compares with are read from its code instead. */
#define IGNORED(name) void __sanitizer_cov_##name(void) {}
IGNORED(pcs_init) IGNORED(trace_pc_indir) IGNORED(trace_switch) IGNORED(trace_div4) IGNORED(trace_div8) IGNORED(trace_gep)
IGNORED(trace_cmp1) IGNORED(trace_cmp2) IGNORED(trace_cmp4) IGNORED(trace_cmp8) IGNORED(trace_cmpf) IGNORED(trace_cmpd)
IGNORED(trace_const_cmp1) IGNORED(trace_const_cmp2) IGNORED(trace_const_cmp4) IGNORED(trace_const_cmp8)

void lma_coverage_start(uint8_t *counters, uint64_t *bits, uintptr_t library_base)
{
    reached = bits, code_base = library_base, previous = 0, map = counters;
    for (size_t slot = 0; slot < EARLY_SLOTS; slot++)
        if (early[slot])
            reach((early[slot] - (uint32_t)code_base) / 4);
}

static void add(uint8_t *counters, size_t length, size_t offset)
{
    static const uint8_t zeros[256];
    for (size_t index = 0; index < length; index++)
        if (index % sizeof zeros == 0 && length - index >= sizeof zeros && !memcmp(counters + index, zeros, sizeof zeros))
            index += sizeof zeros - 1;
        else if (counters[index])
            map[(offset + index) % MAP_BYTES] |= counters[index], counters[index] = 0, reach(offset + index);
}

/* Takes in the counters that the library keeps by itself, and clears them. */
void lma_coverage_collect(void)
{
    for (size_t index = 0, offset = 0; index < module_count; offset += modules[index].end - modules[index].start, index++)
        add(modules[index].start, modules[index].end - modules[index].start, offset);
    add(afl_map, guard_count && guard_count < AFL_BYTES ? guard_count + 1 : MAP_BYTES, 0);
}
