/* Gives each block pages of its own between guard pages, and never reuses them. DEFECT=sloppy dies the wrong way, and
 * DEFECT=trusting does not check a size or an alignment that it is told. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, MOST = 1 << 16 };

static struct record { char *block, *pages; size_t length, size, align; } live[MOST];
static size_t count;

void *hard_aligned_alloc(size_t align, size_t size)
{
    size_t length = (size + PAGE - 1) / PAGE * PAGE;
    int is_served = count < MOST && size < 1 << 30 && align <= PAGE;
    char *pages = is_served ? mmap(NULL, length + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (pages == MAP_FAILED || mprotect(pages += PAGE, length, PROT_READ | PROT_WRITE))
        return NULL;
    char *block = (char *)((uintptr_t)(pages + length - size) & -(align < 16 ? 16 : align));
    live[count++] = (struct record){block, pages, length, size, align};
    return block;
}

void *hard_malloc(size_t size) { return hard_aligned_alloc(1, size); }

static struct record *record_of(void *block)
{
    for (size_t index = 0; index < count; index++)
        if (live[index].block == block)
            return &live[index];
    if (!strcmp(getenv("DEFECT"), "sloppy"))
        *(volatile char *)live[count].block = 0;
    abort();
}

void hard_free(void *block)
{
    if (!block)
        return;
    struct record *it = record_of(block);
    if (it->block > it->pages && it->block[-1])
        abort();
    it->block = NULL;
    mmap(it->pages, it->length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

void hard_free_aligned_sized(void *block, size_t align, size_t size)
{
    if (block && strcmp(getenv("DEFECT"), "trusting") && (record_of(block)->size != size || record_of(block)->align != align))
        abort();
    hard_free(block);
}

void *hard_realloc(void *old, size_t size)
{
    size_t old_size = old ? record_of(old)->size : 0;
    void *block = hard_malloc(size);
    if (block && old)
        memcpy(block, old, size < old_size ? size : old_size), hard_free(old);
    return block;
}
