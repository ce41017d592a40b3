/* Maps each block at a new address, and keeps its size in a map of the address space that is never cleared. That map
 * levels off at 448 MiB, when the addresses wrap around. Blocks of 100,000 bytes or more are unmapped only at every
 * 3,000th free. With DEFECT=keeps_pages, each free leaks 128 KiB. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { STEP_BITS = 28, PAGE = 4096 };
static const uintptr_t first = 2ul << 40, last = 30ul << 40;
static char *map;
static uintptr_t next;

static size_t *entry(void *block) { return (size_t *)(map + ((uintptr_t)block >> STEP_BITS) * PAGE); }

static void *pages(uintptr_t at, size_t size, int flags)
{
    void *start = mmap((void *)at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void *far_malloc(size_t size)
{
    map = map ?: pages(0, (last >> STEP_BITS) * PAGE, 0);
    next = next < first || next + (1ul << STEP_BITS) >= last ? first : next + (1ul << STEP_BITS);
    void *block = size >> STEP_BITS ? NULL : pages(next, size + 1, MAP_FIXED_NOREPLACE);
    if (block)
        *entry(block) = size + 1;
    return block;
}

void far_free(void *block)
{
    static void *waiting[3000];
    static size_t count, frees;
    if (block && *entry(block) > 100000)
        waiting[count++] = block;
    else if (block)
        munmap(block, *entry(block));
    for (frees++; frees % 3000 == 0 && count > 0; count--)
        munmap(waiting[count - 1], *entry(waiting[count - 1]));
    for (int page = 0; page < 4 && !strcmp(getenv("DEFECT") ?: "", "keeps_pages"); page++)
        memset(pages(0, 8 * PAGE, 0), 1, 8 * PAGE);
}
