/* Headers, and what every kind of program may need. A program gets a part if it uses one of the names after `//:`. */
//: dlopen
#include <dlfcn.h>
//: errx
#include <err.h>
//: errno
#include <errno.h>
//: open
#include <fcntl.h>
//: link_map
#include <link.h>
//: pthread_create
#include <pthread.h>
//: uint64_t uint32_t
#include <stdint.h>
//: sscanf
#include <stdio.h>
//: getenv
#include <stdlib.h>
//: memset memcmp memcpy strcmp memmem
#include <string.h>
//: mmap mprotect
#include <sys/mman.h>
//: setrlimit
#include <sys/resource.h>
//: SYS_futex
#include <sys/syscall.h>
//: timeval
#include <sys/time.h>
//: wait
#include <sys/wait.h>
//: time
#include <time.h>
//: fork
#include <unistd.h>
//: NEED
#define NEED(it) ((it) ? (void)0 : errx(2, "cannot test: %s: %s", #it, dlerror() ?: "it failed"))
//: EXPECT
#define EXPECT(it) ((it) ? (void)0 : (warnx("BUG in line %d: %s is false", __LINE__, #it), _exit(1)))
//: address
#define address(block) ((size_t)(block))
//: library
static void *library;
//: context
void *context;
//: block
static __thread char *block;
//: out
__thread void *out;
//: status
__thread int status;
//: answer
__thread size_t answer;
//: zeros_start
__thread size_t zeros_start;
//: is_exact
__thread int is_exact; /* The new block is used only up to the size that was asked for. */
//: asked_heap
__thread void *asked_heap;
//: OUT_OF
#define OUT_OF(call) (out = (void *)-1, (status = call) || out == (void *)-1 ? NULL : out)
//: OR_NULL
#define OR_NULL(call) (out = call, address(out) >= (size_t)-4095 ? NULL : out)
//: pause_for
#define pause_for(micros) usleep(micros)
//: find
static void *find(const char *name) { /* Unlike dlsym, it never falls through to glibc. */
    void *symbol = dlsym(library, name), *owner;
    return dladdr1(symbol, &(Dl_info){0}, &owner, RTLD_DL_LINKMAP) && owner == library ? symbol : NULL;
}
//: word
static void *word(void **table, int index) { return table ? table[index] : NULL; }
//: preload
/* The C library then allocates from it too. LD_PRELOAD could not name a path with a space. */
static void preload(const char *path) {
    NEED(dup2(open(path, O_RDONLY), 100) == 100);
    setenv("LD_PRELOAD", "/proc/self/fd/100", 1);
}
//: dynamic
/* A value from the library's dynamic section. */
static size_t dynamic(long tag) {
    Elf64_Dyn *entry = ((struct link_map *)library)->l_ld;
    while (entry->d_tag && entry->d_tag != tag)
        entry++;
    return entry->d_un.d_val;
}
//: calls_into
/* Whether the library names a symbol with this in it. */
static int calls_into(const char *part) {
    return memmem((char *)dynamic(DT_STRTAB), dynamic(DT_STRSZ), part, strlen(part)) != NULL;
}
//: redirect
/* Points one of the library's own imports at another function, so that nothing else in the process is affected. */
static void redirect(const char *name, void *function) {
    for (int table = 0; table < 2; table++) {
        Elf64_Rela *import = (Elf64_Rela *)dynamic(table ? DT_JMPREL : DT_RELA);
        for (size_t left = dynamic(table ? DT_PLTRELSZ : DT_RELASZ) / sizeof *import; left > 0; left--, import++) {
            Elf64_Sym *symbol = (Elf64_Sym *)dynamic(DT_SYMTAB) + ELF64_R_SYM(import->r_info);
            void **slot = (void **)(((struct link_map *)library)->l_addr + import->r_offset);
            if (symbol->st_shndx == SHN_UNDEF && !strcmp((char *)dynamic(DT_STRTAB) + symbol->st_name, name)
                && !mprotect((void *)(address(slot) & -4096), 4096, PROT_READ | PROT_WRITE))
                *slot = function;
        }
    }
}
//: memory
/* The pages that the process has mapped (0), or has in memory (1). */
static long memory(int field) {
    char text[128] = "";
    long pages[2];
    int file = open("/proc/self/statm", O_RDONLY);
    NEED(read(file, text, sizeof text - 1) > 0 && sscanf(text, "%ld %ld", &pages[0], &pages[1]) == 2);
    close(file);
    return pages[field];
}
