// A C++ service to attach to. It answers each byte of its input with three markers and some requests that fail.
#include "marker.h"
#include <new>

int main()
{
    char *old = new char[100];
    volatile size_t huge = size_t(1) << 60;
    say("ready");
    for (; getchar() != EOF; say("done")) {
        delete[] old;
        old = new char[100];
        delete[] new char[MARKER];
        operator delete(operator new(MARKER, std::nothrow));
        operator delete(operator new(MARKER, std::align_val_t(64)), std::align_val_t(64));
        std::set_new_handler([] { throw std::bad_alloc(); });
        CHECK(operator new(huge, std::nothrow) == nullptr);
        try {
            CHECK(!operator new(huge));
        } catch (const std::bad_alloc &) {
        }
    }
    say("finished");
    return 5;
}
