#!/bin/sh
# Stands in for the linker. rustc hides every symbol that is not Rust's, and the worker needs those of the lab's runtime.
for word; do
    case $word in
    -Wl,--version-script=*) sed -i 's/global:/global: lma_*;/' "${word#*=}" ;;
    esac
done
exec @COMPILER@ "$@" @FLAGS@
