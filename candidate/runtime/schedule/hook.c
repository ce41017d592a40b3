/* The runtime that is linked into a candidate in place of ThreadSanitizer's, so that the controlled scheduler can switch
 * threads inside it. The files of this folder are compiled as one, and this one comes first. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

/* These mirror lmatrace's Point, and the values in controlled/points.rs. */
enum { READ, WRITE, LOAD, STORE, ATOMIC, COMPARE_AND_SWAP, CALL, UNLOCKED, YIELD, TIMED_WAIT = 100, BLOCKED };
enum { UNCONTROLLED, CONTROLLED, TIME_PASSES };

/* Stored traces count a call's points with `preempt point=N`. Any point that version 0.1 did not have must carry this
 * flag, which leaves it out of that count. */
enum { UNNUMBERED = 0x100 };

/* A kind can carry the size of a plain access, or the memory order of an atomic. */
#define WITH(kind, detail) ((kind) | (uint8_t)(detail) << 16)

__attribute__((visibility("default"))) int (*lma_schedule_hook)(int point, int is_numbered, uint32_t site,
                                                                const volatile void *address, uint8_t detail);

/* Set for a trace with `preempt point=N`, whose numbers depend on how version 0.1 waited. */
__attribute__((visibility("default"))) int lma_schedule_has_point_numbers;

extern const char __ehdr_start[] __attribute__((visibility("hidden"))), __etext[] __attribute__((visibility("hidden")));

/* The offset of a return address in the candidate's code, or 0 if it lies in another library. */
static inline uint32_t site_of(const char *caller)
{
    return caller >= __ehdr_start && caller < __etext ? caller - __ehdr_start : 0;
}

static inline int ask_scheduler(int kind, uint32_t site, const volatile void *address)
{
    return lma_schedule_hook ? lma_schedule_hook((uint8_t)kind, site && !(kind & UNNUMBERED), site, address, kind >> 16) : UNCONTROLLED;
}

/* These two belong to own_threads.c. */
static struct own_thread *own_threads;
static int at_with_own_threads(int kind, uint32_t site, const volatile void *address);

/* A scheduling point. A thread that is not under control must really wait for what it needs. */
static inline int at(int kind, uint32_t site, const volatile void *address)
{
    return own_threads ? at_with_own_threads(kind, site, address) : ask_scheduler(kind, site, address);
}

#define SITE site_of(__builtin_return_address(0))
#define AT(kind, address) at(kind, SITE, address)

struct wrapper {
    const char *name;
    void *function;
};
extern const struct wrapper __start_lma_wrappers[] __attribute__((visibility("hidden"))),
    __stop_lma_wrappers[] __attribute__((visibility("hidden")));

/* Begins the definition of a function that the candidate calls in place of `name`. The build passes --wrap for each.
 * The real one is weak, since an older C library may not have it. */
#define WRAP(result, name, ...) \
    __attribute__((weak)) result __real_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__); \
    __attribute__((used, section("lma_wrappers"))) static struct wrapper wrapper_##name = {#name, __wrap_##name}; \
    result __wrap_##name(__VA_ARGS__)

static uintptr_t dynamic_entry(const Elf64_Dyn *entry, int tag)
{
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

static void wrap_imports(const struct link_map *library, int table_tag, int size_tag)
{
    const Elf64_Sym *symbols = (void *)dynamic_entry(library->l_ld, DT_SYMTAB);
    const char *names = (void *)dynamic_entry(library->l_ld, DT_STRTAB);
    const Elf64_Rela *relocation = (void *)dynamic_entry(library->l_ld, table_tag);
    for (size_t left = dynamic_entry(library->l_ld, size_tag) / sizeof *relocation; left--; relocation++) {
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
        uintptr_t slot = library->l_addr + relocation->r_offset;
        if (symbol->st_name == 0 || symbol->st_shndx != SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT)
            continue;
        for (const struct wrapper *wrapper = __start_lma_wrappers; wrapper < __stop_lma_wrappers; wrapper++)
            if (!strcmp(wrapper->name, names + symbol->st_name) && !mprotect((void *)(slot & -4096), 1, PROT_READ | PROT_WRITE))
                *(void **)slot = wrapper->function;
    }
}

/* Part of std::thread, std::condition_variable and std::chrono lies in the shared C++ library, which --wrap does not
 * reach. Its imports are pointed at the wrappers before the candidate's own constructors run. */
__attribute__((constructor(101))) static void wrap_cxx_library(void)
{
    const char *names = (void *)dynamic_entry(_DYNAMIC, DT_STRTAB);
    for (const Elf64_Dyn *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED && strstr(names + entry->d_un.d_val, "c++")) {
            const struct link_map *library = dlopen(names + entry->d_un.d_val, RTLD_LAZY | RTLD_NOLOAD);
            wrap_imports(library, DT_JMPREL, DT_PLTRELSZ);
            wrap_imports(library, DT_RELA, DT_RELASZ);
        }
}
