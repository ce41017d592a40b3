#include <snmalloc/snmalloc.h>

#define OWN(name) snmalloc::libc::name
#include "family.h"
