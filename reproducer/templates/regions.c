/* The memory that a program gives the allocator. It is laid out as in the lab's `sys/src/region.rs`. */
//: regions
static struct { char *start, *end, *limit; } regions[REGIONS];
static int region_count;
#define MARGIN_START(start) ((char *)((address(start) - 4096) & -4096))
#define MARGIN_END(end) ((char *)((address(end) + 8191) & -4096))
//: is_intact_around_regions
static int is_intact_around_regions(void) {
    for (int index = 0; index < region_count; index++)
        for (char *at = MARGIN_START(regions[index].start); at < MARGIN_END(regions[index].end); at++)
            if (*(at = at == regions[index].start ? regions[index].end : at) != (char)0xc3)
                return 0;
    return 1;
}
//: new_region
/* Zeros between two margins, at an address that is aligned to `align` and to nothing larger. */
static char *new_region(size_t size, size_t align) {
    char *map = mmap(NULL, size + (512 << 20), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *start = (char *)((address(map) + 3 * 4096 - 1 + (128 << 20)) & -(128 << 20)) + align, *end = start + size;
    NEED(map != MAP_FAILED && !mprotect(MARGIN_START(start), MARGIN_END(end) - MARGIN_START(start), PROT_READ | PROT_WRITE));
    memset(MARGIN_START(start), 0xc3, start - MARGIN_START(start)), memset(end, 0xc3, MARGIN_END(end) - end);
    regions[region_count].end = end, regions[region_count].limit = end + (256 << 20);
    return regions[region_count++].start = start;
}
//: grow_region
/* Makes the last region longer, if there is one and it has room. */
static int grow_region(size_t more) {
    EXPECT(is_intact_around_regions());
    char *old = region_count ? regions[region_count - 1].end : NULL;
    if (!old || address(regions[region_count - 1].limit - old) < more)
        return 0;
    char *end = regions[region_count - 1].end += more;
    NEED(!mprotect(MARGIN_END(old), MARGIN_END(end) - MARGIN_END(old), PROT_READ | PROT_WRITE));
    memset(old, 0, MARGIN_END(old) - old), memset(end, 0xc3, MARGIN_END(end) - end);
    return 1;
}
//: is_in_a_region
/* Unless the allocator is confined to the regions, a block may also lie well away from them. */
static int is_in_a_region(char *block, size_t size, int is_confined) {
    char *end = block ? block + extent(block, size) : NULL;
    for (int index = 0; block && index < region_count; index++) {
        if (regions[index].start <= block && end <= regions[index].end)
            return 1;
        is_confined |= MARGIN_START(regions[index].start) < end && block < regions[index].limit;
    }
    return !block || !is_confined;
}
