/* Calls a candidate's functions as their descriptions say, and has the timed loop, which checks nothing.
 *
 * It is written in C so that the static binding can build it again on a machine that has no Rust. That binding defines
 * STATIC_CALLS, with a `case` that calls each function by its name. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define IS_LIKELY(condition) __builtin_expect(!!(condition), 1)

/* These mirror Role, Returns, and the types in calls.rs. */
enum { MALLOC, FREE, CALLOC, REALLOC, FREE_BATCH = 8, MAINTAIN };
enum { RETURNS_BLOCK_OR_ERRNO = 1, MAX_ERRNO = 4095 };
enum { SKIP, RELEASE, CREATE, RESIZE, RELEASE_NULL, RELEASE_BATCH, TIDY_UP };
enum { TIME_MADE = 1, TIME_MOVED = 2, TIME_FLAG_BITS = 2 };
enum { CACHE_LINE = 64, PAGE = 4096, BATCH_FREES = 256 };

/* Each argument is the value with its index plus its number. A constant has index 0, whose value is 0. */
struct function {
    uintptr_t (*address)(uintptr_t, ...);
    uintptr_t numbers[6];
    uint8_t indices[6], returns;
    bool takes_one_value;
};

struct values {
    uintptr_t size, count, align, block, old_size, old_align, heap;
};

struct reply {
    char *block;
    uintptr_t result;
    char *out;
};

INLINE uintptr_t invoke(const struct function *function, unsigned role, struct values given, char **out)
{
#ifdef STATIC_CALLS
    switch (role) { STATIC_CALLS }
    return 0;
#else
    (void)role;
    /* That is a size or a block, and the other one is 0. */
    if (IS_LIKELY(function->takes_one_value))
        return function->address(given.size | given.block);
    const uintptr_t values[] = {0, given.size, given.count, given.align, given.block, given.old_size, given.old_align, given.heap, (uintptr_t)out};
#define ARG(at) values[function->indices[at]] + function->numbers[at]
    return function->address(ARG(0), ARG(1), ARG(2), ARG(3), ARG(4), ARG(5));
#endif
}

INLINE struct reply call(const struct function *functions, unsigned role, struct values given)
{
    char *out = (char *)UINTPTR_MAX;
    uintptr_t result = invoke(&functions[role], role, given, &out);
    char *block = (char *)result;
    if (functions[role].returns == RETURNS_BLOCK_OR_ERRNO)
        block = result >= (uintptr_t)-MAX_ERRNO ? NULL : block;
    else if (functions[role].returns)
        block = (int)result || out == (char *)UINTPTR_MAX ? NULL : out;
    return (struct reply){block, result, out};
}

#ifndef STATIC_CALLS
struct reply lma_call(const struct function *functions, unsigned role, const struct values *given)
{
    return call(functions, role, *given);
}
#endif

struct step {
    uint8_t action, role, role_for_null, emulates;
    uint32_t cell;
    uint64_t size, count, each, align;
    uint32_t align_for_null;
    bool failed;
};

struct cell {
    char *address;
    uint64_t size : 58, log_align : 6;
};

struct run {
    const struct step *steps;
    uint64_t *call_times;
    size_t length;
    struct cell *cells;
    uint64_t fill_limit;
    bool realloc_zero_keeps;
    uint64_t refused;
    /* Not part of what the caller passes. */
    const struct function *functions;
    uintptr_t heap;
};

/* The fences keep the call between its two readings. */
INLINE uint64_t ticks(void)
{
    uint32_t low, high;
    __asm__ volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
    return (uint64_t)high << 32 | low;
}

#define TIMED(call_time, call)                                                                                         \
    do {                                                                                                               \
        uint64_t start = (call_time) ? ticks() : 0;                                                                    \
        call;                                                                                                          \
        if (call_time)                                                                                                 \
            *(call_time) = (ticks() - start) << TIME_FLAG_BITS | TIME_MADE;                                            \
    } while (0)

INLINE void release(const struct run *run, struct cell old)
{
    call(run->functions, FREE, (struct values){0, 0, 0, (uintptr_t)old.address, old.size, 1ul << old.log_align, run->heap});
}

/* Where malloc stands in for calloc or realloc, this clears or copies as a program would have to. */
INLINE char *request(const struct run *run, const struct step *step, unsigned role, uint64_t align, struct cell old)
{
    uintptr_t block = role == REALLOC ? (uintptr_t)old.address : 0;
    char *address = call(run->functions, role, (struct values){step->each, step->count, align, block, old.size, 1ul << old.log_align, run->heap}).block;
    if (IS_LIKELY(!step->emulates) || !address)
        return address;
    if (step->emulates == CALLOC)
        __builtin_memset(address, 0, step->size);
    if (old.address) {
        __builtin_memcpy(address, old.address, old.size < step->size ? old.size : step->size);
        release(run, old);
    }
    return address;
}

/* Writes to each page of a block's new part, and to each cache line at its start, as a program that uses it would. A
 * block above the limit counts as reserved, and only its first byte is written to. */
INLINE void touch(const struct run *run, volatile char *block, size_t from, size_t size)
{
    if (size > run->fill_limit)
        size = run->fill_limit > 0;
    if (from >= size)
        return;
    for (size_t line = from + CACHE_LINE; line < size && line < from + PAGE; line += CACHE_LINE)
        block[line] = 1;
    do
        block[from] = 1;
    while ((from += PAGE) < size);
    if (((uintptr_t)block + from - PAGE) / PAGE != ((uintptr_t)block + size - 1) / PAGE)
        block[size - 1] = 1;
}

INLINE void create(struct run *run, const struct step *step, unsigned role, uint64_t align, uint64_t *call_time)
{
    struct cell new = {NULL, step->size, align ? __builtin_ctzl(align) : 0};
    TIMED(call_time, new.address = request(run, step, role, align, (struct cell){0}));
    if (!IS_LIKELY(new.address)) {
        run->refused += !step->failed && step->size > 0;
    } else if (!IS_LIKELY(!step->failed) && step->action == CREATE) {
        release(run, new);
    } else {
        run->cells[step->cell] = new;
        if (!step->failed)
            touch(run, new.address, 0, step->size);
    }
}

INLINE void resize(struct run *run, const struct step *step, uint64_t *call_time)
{
    struct cell old = run->cells[step->cell];
    char *address;
    if (!old.address)
        return create(run, step, step->role_for_null, step->align_for_null, call_time);
    TIMED(call_time, address = request(run, step, step->role, step->align, old));
    if (address) {
        run->cells[step->cell] = (struct cell){address, step->size, step->align ? __builtin_ctzl(step->align) : old.log_align};
        if (call_time && address != old.address)
            *call_time |= TIME_MOVED;
        if (!step->failed)
            touch(run, address, old.size, step->size);
    } else if (step->size == 0 && !step->emulates && !run->realloc_zero_keeps) {
        run->cells[step->cell].address = NULL;
    } else {
        run->refused += !step->failed && step->size > 0;
    }
}

INLINE struct cell take(struct run *run, const struct step *step)
{
    struct cell cell = run->cells[step->cell];
    run->cells[step->cell].address = NULL;
    return cell;
}

/* Gives the index of the batch's last step. */
INLINE size_t release_batch(struct run *run, size_t index, uint64_t *call_time)
{
    struct cell cells[BATCH_FREES];
    char *addresses[BATCH_FREES];
    size_t count = 0;
    for (; index < run->length && run->steps[index].action == RELEASE_BATCH && count < BATCH_FREES; index++)
        if ((addresses[count] = (cells[count] = take(run, &run->steps[index])).address))
            count++;
    if (run->functions[FREE_BATCH].address)
        TIMED(call_time, call(run->functions, FREE_BATCH, (struct values){.count = count, .block = (uintptr_t)addresses, .heap = run->heap}));
    else
        TIMED(call_time, for (size_t each = 0; each < count; each++) release(run, cells[each]));
    return index - 1;
}

INLINE void play(struct run *run, bool times_calls)
{
    for (size_t index = 0; index < run->length; index++) {
        const struct step *step = &run->steps[index];
        uint64_t *call_time = times_calls ? &run->call_times[index] : NULL;
        if (step->action == RELEASE) {
            struct cell old = take(run, step);
            /* A program reads a block before it frees it, also where the allocator itself would not. */
            if (old.address && old.size && run->fill_limit)
                (void)*(volatile char *)old.address;
            if (old.address)
                TIMED(call_time, release(run, old));
        } else if (IS_LIKELY(step->action == CREATE && step->role == MALLOC)) {
            create(run, step, MALLOC, step->align, call_time);
        } else if (step->action == CREATE) {
            create(run, step, step->role, step->align, call_time);
        } else if (step->action == RESIZE) {
            resize(run, step, call_time);
        } else if (step->action == RELEASE_NULL) {
            TIMED(call_time, release(run, (struct cell){0}));
        } else if (step->action == RELEASE_BATCH) {
            index = release_batch(run, index, call_time);
        } else if (step->action == TIDY_UP) {
            call(run->functions, MAINTAIN, (struct values){.heap = run->heap});
        }
    }
}

void lma_drive(const struct function *functions, struct run *shared, uintptr_t heap)
{
    /* A copy, which no call can change, stays in registers. */
    struct run run = {.functions = functions, .heap = heap};
    __builtin_memcpy(&run, shared, offsetof(struct run, functions));
    if (run.call_times)
        play(&run, true);
    else
        play(&run, false);
    shared->refused = run.refused;
}
