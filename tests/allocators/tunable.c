/* An allocator with settings. It never uses memory again, and by default gives each block a page too many.
 *
 * $LEFT and $RIGHT together, both `on`, leave that page out. $WAY is `quick`, which takes one more page and spares the
 * loop that $DEFECT=slow adds, or `overlapping`, which is leaner than all and wrong. $IDLE is not read. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ARENA = 1 << 30, PAGE = 4096, HEADER = 16 };

static char *arena;
static size_t used, padding;
static int is_slow, overlaps;

static int is(const char *name, const char *value) { return getenv(name) && strcmp(getenv(name), value) == 0; }

void *aligned_alloc(size_t align, size_t size)
{
    if (!arena) {
        arena = mmap(NULL, ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        is_slow = is("DEFECT", "slow") && !is("WAY", "quick");
        overlaps = is("WAY", "overlapping");
        padding = (!(is("LEFT", "on") && is("RIGHT", "on")) + is("WAY", "quick")) * PAGE;
    }
    for (volatile int turn = 0; turn < 100000 && is_slow; turn++)
        continue;
    align = align < HEADER ? HEADER : align;
    size_t room = HEADER + align + size + padding;
    size_t offset = __atomic_fetch_add(&used, overlaps || size > ARENA ? 0 : room, __ATOMIC_RELAXED);
    if (size > ARENA || offset + room > ARENA)
        return errno = ENOMEM, NULL;
    size_t *block = (void *)(((uintptr_t)arena + offset + HEADER + align - 1) & -align);
    block[-1] = size;
    memset((char *)block + size, 0, padding);
    return block;
}

void *malloc(size_t size) { return aligned_alloc(1, size); }
void *memalign(size_t align, size_t size) { return aligned_alloc(align, size); }
int posix_memalign(void **out, size_t align, size_t size) { return (*out = aligned_alloc(align, size)) ? 0 : ENOMEM; }
void *calloc(size_t count, size_t each) { return aligned_alloc(1, __builtin_mul_overflow(count, each, &each) ? SIZE_MAX : each); }
void free(void *block) { (void)block; }

void *realloc(void *old, size_t size)
{
    size_t had = old ? ((size_t *)old)[-1] : 0;
    void *block = aligned_alloc(1, size);
    return block && old ? memcpy(block, old, had < size ? had : size) : block;
}
