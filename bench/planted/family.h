/* Exports the malloc family of an allocator as dut_malloc and so on, which is all that the lab and its peers get to call.
 * OWN(name) is the allocator's function, and ENTER() runs before each call. */
#include <stddef.h>

#ifndef ENTER
#define ENTER()
#endif
#define EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif
EXPORT void *dut_malloc(size_t size) { ENTER(); return OWN(malloc)(size); }
EXPORT void dut_free(void *block) { OWN(free)(block); }
EXPORT void *dut_calloc(size_t count, size_t size) { ENTER(); return OWN(calloc)(count, size); }
EXPORT void *dut_realloc(void *block, size_t size) { ENTER(); return OWN(realloc)(block, size); }
EXPORT void *dut_aligned_alloc(size_t align, size_t size) { ENTER(); return OWN(aligned_alloc)(align, size); }
EXPORT size_t dut_malloc_usable_size(void *block) { return OWN(malloc_usable_size)(block); }
#ifdef __cplusplus
}
#endif
