#!/bin/sh
# Stands in for the C or C++ compiler of a build script, and adds flags for the code that goes into the library.
# A test program of autoconf or CMake would not link with them.
case "$OUT_DIR $* " in
*conftest* | *cmTC_*) ;;
*/x86_64-unknown-linux-gnu/lab/*" -c "*) exec @COMPILER@ "$@" @FLAGS@ ;;
esac
exec @COMPILER@ "$@"
