/* A bump allocator over its caller's regions, with a stack of marks and no free. $DEFECT names what is wrong with it. */
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_MARKS = 1 << 16 };

static struct arena {
    char *start, *next, *end;
    size_t depth;
    char *marks[MOST_MARKS];
} the_arena;

static int has(const char *defect)
{
    static const char *wanted;
    wanted = wanted ?: getenv("DEFECT") ?: "";
    return !strcmp(wanted, defect);
}

/* A sentinel ends the usable part of a region. */
static void seal(struct arena *arena, size_t width)
{
    memset(arena->end - 1, 0, width);
}

struct arena *rg_init(char *region, size_t size)
{
    assert(!the_arena.start);
    the_arena.start = the_arena.next = region, the_arena.end = region + size;
    seal(&the_arena, has("init") && size % 8 ? 2 : 1);
    return &the_arena;
}

/* The rest of the earlier region is given up, so the marks in it now stand for the start of this one. */
void rg_add(struct arena *arena, char *region, size_t size)
{
    arena->start = arena->next = region, arena->end = region + size + (has("add") && size < 1 << 20 ? 64 : 0);
    for (size_t index = 0; index < arena->depth; index++)
        arena->marks[index] = region;
}

void rg_extend(struct arena *arena, size_t more)
{
    arena->end += more;
    seal(arena, has("extend") && more < 16 ? 16 : 1);
}

void *rg_alloc(struct arena *arena, size_t size, size_t align)
{
    assert(arena == &the_arena);
    char *block = (char *)(((uintptr_t)arena->next + align - 1) & -align);
    if (block >= arena->end || size >= (size_t)(arena->end - block - 1))
        return NULL;
    arena->next = block + (size ?: 1);
    return block;
}

void rg_push(struct arena *arena) { arena->marks[arena->depth++] = arena->next; }

void rg_pop(struct arena *arena)
{
    assert(arena->depth > 0);
    arena->next = arena->marks[--arena->depth];
    if (has("pop") && arena->next > arena->start)
        arena->next--;
}

void rg_reset(struct arena *arena) { arena->next = arena->start, arena->depth = 0; }
