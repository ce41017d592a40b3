#include <jemalloc/jemalloc.h>

#define OWN(name) je_##name
#include "family.h"
