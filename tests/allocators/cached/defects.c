/* Reads DEFECT when the library loads, so that one build serves every defect. Several are joined by `+`. */
#include "defects.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

unsigned long long chosen_defects;

__attribute__((constructor)) static void choose_defect(void)
{
    const char *wanted = getenv("DEFECT");
    if (!wanted || !*wanted || strcmp(wanted, "none") == 0)
        return;
    for (size_t length; *wanted; wanted += length + (wanted[length] == '+')) {
        unsigned long long named = 0;
        length = strcspn(wanted, "+");
#define MATCH(name) \
    if (length == strlen(#name) && strncmp(wanted, #name, length) == 0) \
        named = 1ull << defect_##name;
        DEFECTS(MATCH)
        /* A misspelt name must not pass for the sound build. */
        if (!named) {
            fprintf(stderr, "cached: DEFECT=%s is not in defects.tsv\n", wanted);
            _Exit(2);
        }
        chosen_defects |= named;
    }
}
