/* Loads a second C library into a namespace of its own, and allocates from that. */
#define _GNU_SOURCE
#include "marker.h"
#include <dlfcn.h>

int main(int argc, char **argv)
{
    (void)argv;
    void *library = dlmopen(argc > 1 ? LM_ID_BASE : LM_ID_NEWLM, "libc.so.6", RTLD_NOW);
    CHECK(library != NULL);
    CHECK(((void *(*)(size_t))dlsym(library, "malloc"))(100) != NULL);
}
