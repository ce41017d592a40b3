#include "src/static.c"

#define OWN(name) mi_##name
#include "family.h"
